"""The kind of table that lies in this process's memory."""

import secrets
import weakref
from collections.abc import Sequence
from typing import Any

from ..core.errors import InvalidArgumentError
from ..core.memory.allocator import Allocator, allocate
from .backend import StepPlan, TableBackend
from .commit.sessions import Sessions
from .disk.requests import prefetch_handlers
from .gradients import GradientBuffer
from .local.table import ShardTable
from .options import OptimizerSettings, TableOptions
from .protocol.exchange import LocalShard, Shard
from .retrieval.requests import retrieval_handlers
from .transfer.loader import copy_table
from .transfer.requests import CopyRequests

_tables: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()


def _find_any(uid: str) -> Any:
    table = _tables.get(uid)
    if table is None:
        raise InvalidArgumentError(
            f"table {uid.partition(':')[2]!r} was dropped, or has moved to a server; "
            "start a new session"
        )
    return table


def _find(uid: str) -> ShardTable:
    table: ShardTable = _find_any(uid)
    table.require_writable()  # type: ignore[attr-defined]
    return table


# Answers the same requests as a server, so that commits and copies have one path for both.
_THIS_PROCESS = LocalShard(
    Sessions(_find).handlers
    | CopyRequests(_find).handlers
    | retrieval_handlers(_find_any)
    | prefetch_handlers(_find)
)


def register_local(table: TableBackend) -> tuple[tuple[Shard, ...], str]:
    """Let requests find a table of this process. Returns its `shards` and its `uid`."""
    uid = f"{secrets.token_hex(8)}:{table.name}"
    _tables[uid] = table
    return (_THIS_PROCESS,), uid


class EmbeddedTable(ShardTable, TableBackend):
    def __init__(
        self,
        name: str,
        options: TableOptions,
        optimizer: OptimizerSettings,
        memory: Allocator = allocate,
        shard: tuple[int, int] = (0, 1),
    ) -> None:
        super().__init__(name, options, optimizer, memory, shard)
        self.shards, self.uid = register_local(self)

    def read_options(self) -> TableOptions:
        return self.options

    def require_writable(self) -> None:
        """It always is."""

    def add_to_step(self, plan: StepPlan, gradient: GradientBuffer) -> None:
        plan.local.append((self, gradient))

    def seen_epochs(self) -> Sequence[int]:
        return [self.epoch]

    def accept_load(self) -> None:
        """Nobody else can load it."""

    def release(self) -> None:
        _tables.pop(self.uid, None)


def embedded_copy(table: TableBackend, *, as_new: bool = False) -> EmbeddedTable:
    options = table.read_options()
    options = options.in_memory() if options.disk is True else options
    copy = EmbeddedTable(table.name, options, table.optimizer)
    copy_table(table, copy, as_new=as_new)
    return copy


def as_embedded(table: TableBackend) -> EmbeddedTable:
    """The table itself if that saves a copy."""
    return table if isinstance(table, EmbeddedTable) else embedded_copy(table)
