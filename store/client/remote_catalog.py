"""The tables of a store on servers."""

import secrets
import time
import warnings
import weakref
from collections.abc import Callable, Sequence

from ...comm.rpc.server_process import ServerProcess
from ...comm.rpc.wire import Fields
from ...core.errors import InvalidArgumentError
from ...core.native.arrays import Block
from ..catalog import Catalog
from ..commit.pending import sent, settle_steps
from ..handles import TableHandle
from ..names import check_table_name
from ..options import OptimizerSettings, TableOptions, flat_options
from ..protocol.exchange import Exchange, Message, Shard, ask, ask_all
from .cluster import Cluster
from .payload import PayloadRegion
from .remote_table import RemoteTable

# A step that is under way reaches every shard within this.
_STEP_SECONDS = 0.2
_FOLDER_POLL_SECONDS = 0.02


def find_other_parts(cluster: Cluster, first: Fields) -> list[Fields]:
    """What the other shards say about a named table, given what shard 0 says."""
    others = ask_all(cluster.shards[1:], "open", {"name": first["name"]})
    for shard, other in zip(cluster.shards[1:], others, strict=True):
        if other.get("uid") != first["uid"]:
            cluster.current_names.discard(first["name"])
            raise InvalidArgumentError(
                f"the shard at {shard.address} lacks its part of table {first['name']!r}: it was "
                "dropped there, or that shard came back from a snapshot older than the table; "
                "call drop_table, and create it again"
            )
    return others


def warn_if_uneven(table: RemoteTable, descriptions: Sequence[Fields]) -> None:
    before = _steps(descriptions)
    if min(before) == max(before) or not any(each["is_restored"] for each in descriptions):
        return
    time.sleep(_STEP_SECONDS)
    if min(_steps(table.describe())) < max(before):
        warnings.warn(
            f"the shards of table {table.name!r} have taken {before} steps, since some came back "
            "from an earlier snapshot. It can be used as it is; load_checkpoint brings all to one "
            "step",
            RuntimeWarning,
            stacklevel=2,
        )


def _steps(descriptions: Sequence[Fields]) -> list[int]:
    return [each["stats"]["steps"] for each in descriptions]


class RemoteCatalog(Catalog):
    """Shard 0 decides which names exist."""

    is_served = True

    def __init__(self, cluster: Cluster, own_server: ServerProcess | None = None) -> None:
        super().__init__()
        self.cluster, self._own_server = cluster, own_server

    def allow_folder(self, options: TableOptions) -> None:
        """Let the server that this process has started keep such a table's files."""
        if self._own_server is not None and isinstance(options.disk, str):
            self._own_server.tell(options.disk)

    def create(
        self, name: str, options: TableOptions, optimizer: OptimizerSettings, exist_ok: bool
    ) -> TableHandle:
        self._open()
        return self._handle_for(self._create(name, options, optimizer, exist_ok, held=False))

    def create_held(
        self, name: str, options: TableOptions, optimizer: OptimizerSettings
    ) -> RemoteTable:
        """A table with no name in the store, which lasts until every holder has let go."""
        return self._held(self._create(name, options, optimizer, False, held=True))

    def hold(self, uid: str) -> RemoteTable:
        return self._held(ask_all(self.cluster.shards, "hold", {"uid": uid}))

    def get(self, name: str, *, fresh: bool = False) -> TableHandle:
        is_current = isinstance(name, str) and name in self.cluster.current_names
        return super().get(name, fresh=fresh or not is_current)

    def refresh(self, name: str) -> None:
        first = self._find(name)
        if "uid" in first:
            self._handle_for([first, *find_other_parts(self.cluster, first)])
        else:
            self._forget(name)

    def dims(self) -> dict[str, int]:
        self._open()
        self.cluster.send_deferred()
        return dict(ask(self.cluster.shards[0], "list", {})[0]["dims"])

    def drop(self, name: str) -> None:
        self.cluster.require_writable()
        first = self._find(check_table_name(name))
        if "uid" not in first:
            self._forget(name)
            raise self._no_table(name)
        settle_steps((first["uid"],), of_any_thread=True)
        # Shard 0 last, so that a drop that fails halfway can be repeated.
        for shards in (self.cluster.shards[1:], self.cluster.shards[:1]):
            ask_all(shards, "drop", {"uid": first["uid"]})
        self._forget(name)

    def pin_region(self, pin: Callable[[Block, object], None]) -> bool:
        cluster = self.cluster
        # With several shards, gradients are summed and split on the host before they are sent.
        if len(cluster.shards) > 1 or not cluster.shards[0].is_mapped:
            return False
        with self._lock:
            if cluster.region is None or not cluster.region.is_usable:
                region = PayloadRegion(cluster.shards[0])
                try:
                    pin(region.memory, region)
                except BaseException:
                    region.close()
                    raise
                cluster.region = region
        return True

    def close(self) -> None:
        """The tables stay on the servers."""
        try:
            ours = [step for step in list(sent) if step.goes_to(self.cluster.shards[0])]
            settle_steps({uid for step in ours for uid in step.tables}, of_any_thread=True)
        finally:
            self.cluster.send_deferred()
            super().close()
            self.cluster.close()

    def _find(self, name: str) -> Fields:
        """What shard 0 says about the table, which is nothing if there is none."""
        self._open()
        first = ask(self.cluster.shards[0], "open", {"name": name})[0]
        self.cluster.check_placement(0, first.get("placement"))
        return first

    def _create(
        self,
        name: str,
        options: TableOptions,
        optimizer: OptimizerSettings,
        exist_ok: bool,
        held: bool,
    ) -> list[Fields]:
        cluster = self.cluster
        cluster.require_writable()
        cluster.send_deferred()
        self.allow_folder(options)

        def message(number: int, uid: str) -> tuple[Shard, Message]:
            shard = cluster.shards[number]
            fields = {"name": name, "uid": uid, "options": flat_options(options, optimizer)}
            place = {"placement": str(cluster.placements[number]), "follows": number > 0}
            place.update(shard=number, shards=len(cluster.shards))
            life = {"exist_ok": bool(exist_ok), "holder": shard.owner() if held else ""}
            return shard, ("create", {**fields, **place, **life}, ())

        def created(numbers: range, uid: str) -> list[Fields]:
            deadline = time.monotonic() + cluster.timeout
            while time.monotonic() < deadline:
                replies = Exchange([message(number, uid) for number in numbers]).replies()
                if all("uid" in fields for fields, _ in replies):
                    return [fields for fields, _ in replies]
                folder = str(options.disk)
                if folder.encode(errors="replace").decode() != folder:  # so no request can name it
                    raise InvalidArgumentError(
                        f"in a job, disk must be a path in UTF-8, got {folder!r}; name another"
                    )
                time.sleep(_FOLDER_POLL_SECONDS)
            raise InvalidArgumentError(
                f"a job's server opens only the folders of its host's first rank, and one has not "
                f"named {options.disk} in {cluster.timeout:g} s; create table {name!r} on every "
                "rank, with exist_ok=True"
            )

        (first,) = created(range(1), f"{secrets.token_hex(8)}:{name}")
        if first["stats"]["steps"] or first["stats"]["rows"]:
            # The table was in use, so a shard that lacks it has lost its part. Do not hide that.
            return [first, *find_other_parts(cluster, first)]
        return [first, *created(range(1, len(cluster.shards)), first["uid"])]

    def _held(self, descriptions: list[Fields]) -> RemoteTable:
        table = RemoteTable(self.cluster, descriptions)
        request = ("release", {"uid": table.uid})
        weakref.finalize(table, self.cluster.deferred.append, request).atexit = False
        return table

    def _handle_for(self, descriptions: list[Fields]) -> TableHandle:
        name, table = descriptions[0]["name"], RemoteTable(self.cluster, descriptions)
        if (known := self._open().get(name)) is None or known.uid != table.uid:
            warn_if_uneven(table, descriptions)
        with self._lock:
            known = self._open().get(name)
            if known is None or known.uid != table.uid:
                self._forget(name)
                known = self._open()[name] = TableHandle(table)
            self.cluster.current_names.add(name)
            return known
