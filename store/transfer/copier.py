"""Reads tables as they were at one step, while others may go on writing to them.

Each shard freezes them at that step, as `local/frozen.py` describes, and then gives out pieces.
"""

import contextlib
import itertools
import secrets
import time
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple, Protocol
from weakref import WeakKeyDictionary

import msgspec

from ...comm.rpc.wire import Fields
from ...core.errors import CheckpointError, SparseloomError
from ..backend import TableBackend
from ..local.journal import Mark, are_changes_known
from ..protocol import safetensors_codec as tensor_bytes
from ..protocol.exchange import Exchange, Shard, ask
from ..protocol.safetensors_codec import Tensors
from .copy_out import Moment
from .pieces import TableFacts

Marks = list[Mark]  # one for each shard

# Each piece costs some Python, but a step may have to wait for one, so gentle readers take more.
SMALLEST_PIECE_BYTES, _LARGEST_PIECE_BYTES = 1 << 20, 4 << 20
_PIECES_PER_PART, _GENTLE_PIECES_PER_PART = 256, 4096
_ATTEMPTS_FOR_EDITS, _MOST_ATTEMPTS, _REMEMBERED_VERSIONS = 64, 512, 8
# Shards whose counters differ for this long are not in the middle of a step: one missed a write.
_SETTLING_SECONDS = 1.0
# A gentle reader's share of the tables' locks. While steps come, it is also its share of a core:
# even on a core of its own, it slows them through the GIL and the caches.
_ONE_PART_IN = 4


class Sink(Protocol):
    """Takes tables' pieces, in the order in which they apply."""

    # Large tables get larger ones.
    piece_bytes: int

    def begin(self, key: str, facts: TableFacts, is_full: bool) -> None:
        """Comes before the table's pieces. Unless `is_full`, those are only its changes."""

    def add(self, key: str, piece: Tensors) -> None: ...


class Copied(NamedTuple):
    facts: TableFacts
    is_full: bool
    marks: Marks


class KnownMarks:
    """For each table, its key and its marks in the last few stored versions that it was in."""

    def __init__(self) -> None:
        self._known: WeakKeyDictionary[TableBackend, dict[Hashable, tuple[str, Marks]]]
        self._known = WeakKeyDictionary()

    def remember(self, table: TableBackend, key: str, version: Hashable, marks: Marks) -> None:
        """Note that the table equals a version at these marks, so that a delta can follow."""
        known = self._known.setdefault(table, {})
        known[version] = key, marks
        if len(known) > _REMEMBERED_VERSIONS:
            del known[next(iter(known))]

    def forget(self, version: Hashable) -> None:
        for known in list(self._known.values()):
            known.pop(version, None)

    def of(self, tables: Mapping[str, TableBackend], version: Hashable) -> dict[str, Marks]:
        """For those that the version has under the same keys."""
        found = {key: self._known.get(table, {}).get(version) for key, table in tables.items()}
        return {key: each[1] for key, each in found.items() if each and each[0] == key}


def by_shards(tables: Mapping[str, TableBackend]) -> dict[tuple[Shard, ...], dict[str, str]]:
    """For each list of shards, the keys and uids of the tables that it holds."""
    groups: dict[tuple[Shard, ...], dict[str, str]] = {}
    for key, table in tables.items():
        groups.setdefault(table.shards, {})[key] = table.uid
    return groups


def copy_out(
    tables: Mapping[str, TableBackend],
    sink: Sink,
    bases: Mapping[str, Marks] | None = None,
    *,
    weights_only: bool = False,
) -> dict[str, Copied]:
    """Give the sink the changes since `bases`, and all rows of the tables that have no base.

    The tables of one store are copied at one step.
    """
    with contextlib.closing(Copy(tables, weights_only)) as copy:
        copy.freeze()
        copied, parts = copy.plan(bases or {}, sink.piece_bytes)
        for key, each in copied.items():
            sink.begin(key, each.facts, each.is_full)
        for part in parts:
            for pieces in part.read(tables):
                for key, piece in pieces:
                    sink.add(key, piece)
    return copied


class Part(msgspec.Struct):
    """One shard's share of a copy. Any one process that has the tables can read it, once."""

    copy: str
    keys: list[str]
    shard: int
    shards: int
    since: list[Mark | None]
    piece_bytes: int
    table_bytes: int

    def read(
        self, tables: Mapping[str, TableBackend], gently: bool = False
    ) -> Iterator[list[tuple[str, Tensors]]]:
        """The pieces of each reply, with their tables' keys."""
        shard = tables[self.keys[0]].shards[self.shard]
        request = {"copy": self.copy, "size": self.piece_bytes, "since": self.since}
        earlier: Fields = {"more": True, "locked": 0.0}
        while earlier["more"]:
            began, worked = time.perf_counter(), time.thread_time()
            fields, frames = ask(shard, "pieces", request)
            answered, request = time.perf_counter(), {**request, "since": None}
            pieces = tensor_bytes.unnest(tensor_bytes.decode(frames)).values()
            yield [(self.keys[n], each) for n, each in zip(fields["tables"], pieces, strict=True)]
            if gently and fields["more"]:
                # Locks are not fair, so a reader must leave them alone for a while.
                until = answered + (_ONE_PART_IN - 1) * (fields["locked"] - earlier["locked"])
                if fields["steps"] != earlier.get("steps"):
                    until = max(until, began + _ONE_PART_IN * (time.thread_time() - worked))
                time.sleep(max(until - time.perf_counter(), 0))
            earlier = fields


class Copy:
    """Call `freeze`, then read the parts of a `plan` at any time, and in any case `close`."""

    def __init__(self, tables: Mapping[str, TableBackend], weights_only: bool = False) -> None:
        self.tables, self._weights_only = tables, weights_only
        self._stores = by_shards(tables)
        # Two connections may lead to one server, so each gets its own.
        self._names = {shards: secrets.token_hex(16) for shards in self._stores}
        self._moments: dict[str, list[Moment]] = {}  # from each shard

    def freeze(self) -> None:
        for shards in self._stores:
            self._freeze_at_one_step(shards)

    def plan(
        self,
        bases: Mapping[str, Marks],
        piece_bytes: int = SMALLEST_PIECE_BYTES,
        gently: bool = False,
    ) -> tuple[dict[str, Copied], list[Part]]:
        copied = {key: self._copied(self._moments[key], bases.get(key)) for key in self.tables}
        parts, pieces = [], _GENTLE_PIECES_PER_PART if gently else _PIECES_PER_PART
        for shards, uids in self._stores.items():
            for place in range(len(shards)):
                since = [None if copied[key].is_full else bases[key][place] for key in uids]
                total = sum(self._moments[key][place].bytes for key in uids)
                size = max(piece_bytes, min(total // pieces, _LARGEST_PIECE_BYTES))
                name = self._names[shards]
                parts.append(Part(name, list(uids), place, len(shards), since, size, total))
        return copied, parts

    def close(self) -> None:
        for shards, name in self._names.items():
            for shard in shards:  # one by one, since some may be lost
                with contextlib.suppress(SparseloomError):
                    ask(shard, "thaw", {"copy": name})

    @staticmethod
    def _copied(moments: list[Moment], base: Marks | None) -> Copied:
        facts = msgspec.structs.replace(
            moments[0].facts,
            rows=sum(each.facts.rows for each in moments),
            steps=max(each.facts.steps for each in moments),
            has_usage=any(each.facts.has_usage for each in moments),
        )
        is_delta = base is not None and all(
            are_changes_known(since, each.mark, each.oldest)
            for since, each in zip(base, moments, strict=True)
        )
        return Copied(facts, not is_delta, [each.mark for each in moments])

    def _freeze_at_one_step(self, shards: tuple[Shard, ...]) -> None:
        """Another client's step may have reached only some shards, and then it tries again."""
        uids, counters, counted_at = self._stores[shards], None, 0.0
        fields = {"copy": self._names[shards], "weights_only": self._weights_only}
        fields["uids"] = list(uids.values())
        for attempt in itertools.count():
            asked = [(each, ("freeze", {**fields, "owner": each.owner()}, ())) for each in shards]
            found = [
                msgspec.msgpack.decode(frames[0], type=list[Moment])
                for _, frames in Exchange(asked).replies()
            ]
            moments = list(map(list, zip(*found, strict=True)))
            self._moments.update(zip(uids, moments, strict=True))
            latest = [[(each.facts.steps, each.edits) for each in own] for own in moments]
            if latest != counters:
                counters, counted_at = latest, time.monotonic()
            # Only steps are promised to be atomic, so after many attempts edits may stay uneven.
            compared = slice(1 if attempt > _ATTEMPTS_FOR_EDITS else 2)
            is_level = all(len({shard[compared] for shard in each}) == 1 for each in latest)
            if is_level or time.monotonic() - counted_at > _SETTLING_SECONDS:
                return
            if attempt > _MOST_ATTEMPTS:
                raise CheckpointError(
                    "the tables keep changing, and their shards were never found at the same "
                    "step; pause the other writers while saving"
                )
            if counted_at < time.monotonic() - 0.01:
                time.sleep(0.05)
