"""Which tables a checkpoint holds, and under which keys."""

from collections.abc import Iterable, Mapping
from typing import TypeAlias

from ...core.errors import InvalidArgumentError
from ..embedding import OneTableModule
from ..sharing import settle_tables
from ..sparse_optimizer import SparseOptimizer
from ..table import Table
from ..table_module import tables_in
from .rank_state import RankState

MoreTables: TypeAlias = Mapping[str, Table] | Iterable[Table]

# Starts the key of a table outside the model, which a load need not ask for.
OUTSIDE = "@"


def tables_by_key(state: RankState, more: MoreTables) -> dict[str, Table]:
    keys = {table: use.path for table, use in tables_in(state.model).items()}
    if isinstance(state.model, OneTableModule):
        keys[state.model.table] = "table"
    listed = list(more) if isinstance(more, Iterable) else [more]
    named = list(more.items()) if isinstance(more, Mapping) else [(None, each) for each in listed]
    for optimizer in state.optimizers.values():
        if isinstance(optimizer, SparseOptimizer):
            named += [(None, table) for table in optimizer._all_tables()]
    for name, table in named:
        if not isinstance(table, Table):
            raise InvalidArgumentError(f"tables must hold only Tables, got {table!r:.100}")
        keys.setdefault(table, f"{OUTSIDE}{table.name if name is None else name}")
    tables: dict[str, Table] = {}
    for table, key in keys.items():
        if tables.setdefault(key, table) is not table:
            raise InvalidArgumentError(
                f"two tables would be saved as {key!r}; put their modules into the model, or name "
                "them with tables={'name': table}"
            )
    settle_tables(keys)
    return tables
