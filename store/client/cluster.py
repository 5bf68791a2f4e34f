"""The servers of one store, in order."""

import contextlib
import hashlib
import logging
import operator
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...comm.rpc.wire import Fields
from ...core.checks import check_int
from ...core.errors import InvalidArgumentError, SparseloomError
from ...core.limits import MAX_SHARDS
from ...core.logs import follow_log_variable
from ...core.native.arrays import Floats, Words
from ..checkpoints.background import wait_for_saves
from ..lookups import new_floats
from ..protocol.exchange import Exchange, Message, Shard, ask_all
from ..protocol.messages import array_in
from ..protocol.sharding import Deal, Placement
from .payload import PayloadRegion
from .shards import ServerShard

_log = logging.getLogger(__name__)


class Cluster:
    def __init__(
        self,
        addresses: Sequence[str],
        token: str | None,
        transport: str,
        timeout: float,
        read_only: bool,
    ) -> None:
        check_int("the number of addresses", len(addresses), 1, MAX_SHARDS)
        follow_log_variable()
        self.read_only, self.timeout = read_only, timeout
        self.shards: list[ServerShard] = []
        # A finalizer must not block, so its request waits here until another one is sent.
        self.deferred: deque[tuple[str, Fields]] = deque()
        self.region: PayloadRegion | None = None
        # Names whose handles are known to be current. A refused request empties this, since another
        # client may have dropped the table.
        self.current_names: set[str] = set()
        try:
            for address in addresses:
                shard = ServerShard(address, token, transport, timeout, self.current_names.clear)
                self.shards.append(shard)
            self.placements = self._placements()
            for number, shard in enumerate(self.shards):
                self.check_placement(number, shard.placement)
        except BaseException:
            self.close()
            raise
        _log.info("connected to the tables at %s", ",".join(each.address for each in self.shards))

    def close(self) -> None:
        for shard in self.shards:
            wait_for_saves(shard)
        if self.region is not None:
            self.region.close()
            self.region = None
        for shard in self.shards:
            shard.close()

    def check_alive(self) -> None:
        for shard in self.shards:
            shard.check_alive()

    def require_writable(self) -> None:
        if self.read_only:
            raise InvalidArgumentError("this store was connected with read_only=True")

    def send_deferred(self) -> None:
        while self.deferred:
            with contextlib.suppress(SparseloomError, IndexError):
                ask_all(self.shards, *self.deferred.popleft())

    def fetch(self, wanted: Sequence[tuple[Any, Words]], out: Floats) -> None:
        """One request for all tables goes to each distant shard, while mapped ones are read."""
        tables, ids = zip(*wanted, strict=True)
        dims = [table.dim for table in tables]
        deal = Deal(ids, _rows_in(out, list(map(len, ids)), dims), len(self.shards))
        floats = [sum(map(operator.mul, counts, dims)) for counts in deal.counts]
        dealt, uids = deal.ids(), [table.uid for table in tables]
        # Only a server can tell a row on its disk from none, and read it.
        is_tiered = any(table.is_tiered for table in tables)
        messages: list[tuple[Shard, Message]] = [
            (shard, ("lookup", {"uids": uids, "counts": counts}, [own.data]))
            for shard, counts, own in zip(self.shards, deal.counts, dealt, strict=True)
            if is_tiered or not shard.is_mapped
        ]
        exchange, answers = Exchange(messages), {}
        for number, counts in enumerate(deal.counts):
            if self.shards[number].is_mapped and not is_tiered:
                own = dealt[number].view(np.int64)
                rows = out if len(self.shards) == 1 else new_floats(floats[number])
                for table, some, part in zip(
                    tables, _cut(own, counts), _rows_in(rows, counts, dims), strict=True
                ):
                    table.mapped[number].read(some, part)
                answers[number] = rows
        distant = [number for number in range(len(self.shards)) if number not in answers]
        for number, (fields, frames) in zip(distant, exchange.replies(), strict=True):
            answers[number] = array_in(frames, 0, np.float32, floats[number])
            for table, epoch in zip(tables, fields["epochs"], strict=True):
                table.epochs[number] = epoch
        if answers[0] is not out:
            deal.collect([answers[number] for number in range(len(self.shards))])

    def check_placement(self, number: int, actual: str | None) -> None:
        """An id's shard follows from the list, so every client must give the same one."""
        wanted = self.placements[number]
        if actual is None or (found := Placement.parse(actual)) == wanted:
            return
        address = self.shards[number].address
        if found.servers != wanted.servers and found.shards == wanted.shards:
            raise InvalidArgumentError(
                f"the tables at {address} were made together with other servers; one of the "
                "shards was restarted without its snapshots, or the list has a wrong address"
            )
        raise InvalidArgumentError(
            f"the server at {address} is shard {found.position}, but the list makes it shard "
            f"{wanted.position}; give all addresses, in the order that the tables were made with"
        )

    def _placements(self) -> list[Placement]:
        identities = [shard.identity for shard in self.shards]
        if len(set(identities)) < len(identities):
            raise InvalidArgumentError(
                "the list of shards names one server twice, or two with copies of one --data-dir"
            )
        servers = hashlib.sha256("".join(sorted(identities)).encode()).hexdigest()[:16]
        return [Placement(n, len(identities), servers) for n in range(len(identities))]


def _cut(array: NDArray[Any], counts: Iterable[int]) -> list[NDArray[Any]]:
    return [array[start:stop] for start, stop in pairwise(accumulate(counts, initial=0))]


def _rows_in(floats: Floats, counts: Sequence[int], dims: Sequence[int]) -> list[Floats]:
    parts = _cut(floats, map(operator.mul, counts, dims))
    return [part.reshape(-1, dim) for part, dim in zip(parts, dims, strict=True)]
