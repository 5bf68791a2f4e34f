"""A table in a module's state dict: `ids` int64 [n], `rows` float32 [n, dim] and `seed` int64.

A table that counts also has `counts` int64 [n].
"""

import functools
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

from ...core.dispatch import apply
from ...core.errors import InvalidArgumentError
from ...ops.support.tensors import expect, to_array
from ...ops.table.contents import TableReplace
from ...ops.table.retrieval import TableSetCounts, check_counts
from ...store.contents import check_rows
from ..conversion import as_floats, as_ids
from ..distributed.shared_tables import change_together, settle_tables
from ..optim.state_matching import note_row_load
from ..table import Table

KEYS = ("ids", "rows", "seed", "counts")

# Where each table was last saved. Met again in the same state dict, it gives the same tensors, as
# tied weights do, and `torch.save` writes them once.
_saved: "weakref.WeakKeyDictionary[Table, tuple[str, weakref.ref[torch.Tensor]]]"
_saved = weakref.WeakKeyDictionary()

_left_out = ContextVar("sparseloom_tables_left_out", default=False)


@contextmanager
def tables_left_out() -> Iterator[None]:
    """State dicts hold only the dense weights meanwhile, for callers that stream the rows."""
    token = _left_out.set(True)
    try:
        yield
    finally:
        _left_out.reset(token)


def _keys_of(table: Table) -> tuple[str, ...]:
    return KEYS if table._handle.buffer.is_counted else KEYS[:-1]


def _tensors_of(table: Table, destination: dict[str, Any], prefix: str) -> list[torch.Tensor]:
    if table in _saved:
        earlier, saved_rows = _saved[table]
        same = earlier + "rows" in destination and destination[earlier + "rows"] is saved_rows()
        if same and earlier != prefix:
            return [destination[earlier + key] for key in _keys_of(table)]
    ids, rows = table.items()
    _saved[table] = prefix, weakref.ref(rows)
    counts = [table.counts(ids)] if "counts" in _keys_of(table) else []
    return [ids, rows, torch.tensor(table.seed, device="cpu"), *counts]


def save_tables(
    tables: Mapping[str, Table], destination: dict[str, Any], prefix: str
) -> list[torch.Tensor]:
    """Returns the tensors of rows."""
    if _left_out.get():
        return []
    for own, table in tables.items():
        tensors = _tensors_of(table, destination, prefix + own)
        if len(tensors) == len(KEYS) and prefix + own + "counts" in destination:
            raise InvalidArgumentError(
                f"{prefix + own}counts is the key of the table's counts; rename the module's own"
            )
        destination.update(zip([prefix + own + key for key in KEYS], tensors, strict=False))
    return [destination[prefix + own + "rows"] for own in tables]


def _take(
    table: Table, source: dict[str, Any], prefix: str
) -> tuple[TableReplace, torch.Tensor, torch.Tensor, torch.Tensor | None]:
    counts = None
    if prefix + "rows" in source:
        ids, rows, seed = (source.pop(prefix + key) for key in KEYS[:-1])
        ids, seed, key = as_ids(ids, prefix + "ids"), as_ids(seed, prefix + "seed"), prefix + "rows"
        expect(prefix + "ids", ids, torch.int64, ("n",))
        expect(prefix + "seed", seed, torch.int64, ())
        rows = as_floats(rows, key)
        if "counts" in _keys_of(table) and prefix + "counts" in source:
            counts = as_ids(source.pop(prefix + "counts"), prefix + "counts")
            check_counts(ids, counts)
    else:
        key = prefix + "weight"
        rows, seed = as_floats(source.pop(key), key), table.seed
        ids = torch.arange(len(rows) if rows.ndim else 0, device="cpu")
    expect(key, rows, torch.float32, (len(ids), table.dim))
    check_rows(table.name, key, to_array(ids), to_array(rows), table.dim)
    return TableReplace(table._reference, int(seed)), ids, rows.detach(), counts


def _replace(
    op: TableReplace, ids: torch.Tensor, rows: torch.Tensor, counts: torch.Tensor | None = None
) -> None:
    apply(op, ids, rows)
    if counts is not None:
        apply(TableSetCounts(op.table), ids, counts)


class _Visit(NamedTuple):
    """What one `load_state_dict` has found for a table, in the modules that it has been through."""

    missing: list[str]  # torch's own list, by which the load is known
    was_empty: bool
    lacking: list[str]  # prefixes
    loaded: list[str]


_visits: "weakref.WeakKeyDictionary[Table, _Visit]" = weakref.WeakKeyDictionary()


def _visit(table: Table, missing: list[str]) -> _Visit:
    if table not in _visits or _visits[table].missing is not missing:
        _visits[table] = _Visit(missing, len(table) == 0, [], [])
    return _visits[table]


def _report_missing(visit: _Visit, keys: tuple[str, ...]) -> None:
    """safetensors saves tied tensors once, and on loading expects exactly those keys to be missing
    that share memory in the model's state dict. An empty table's `ids` and `rows` have none."""
    for prefix in visit.lacking:
        for key in keys:
            is_missing = key == "seed" or not (visit.was_empty and visit.loaded)
            if is_missing and prefix + key not in visit.missing:
                visit.missing.append(prefix + key)
            elif not is_missing and prefix + key in visit.missing:
                visit.missing.remove(prefix + key)


def load_tables(
    tables: Mapping[str, Table], source: dict[str, Any], prefix: str, missing: list[str]
) -> None:
    """Check every table's keys, take them out of `source` and load them, or add to `missing`."""
    if _left_out.get():
        return
    settle_tables(tables.values())
    loads, visits = {}, {table: _visit(table, missing) for table in tables.values()}
    for own, table in tables.items():
        start = prefix + own
        keys = _keys_of(table)
        absent = [key for key in keys if start + key not in source]
        if absent == ["seed"] and not len(source[start + "ids"]):  # saved empty, and tied
            absent = list(keys)
            for key in keys:
                source.pop(start + key, None)
        if absent == ["counts"]:  # it keeps those that it has
            missing.append(start + "counts")
        if absent in ([], ["counts"]) or (len(absent) == len(keys) and start + "weight" in source):
            loads[table] = _take(table, source, start)
            visits[table].loaded.append(start)
        elif len(absent) == len(keys):
            visits[table].lacking.append(start)
        else:
            raise InvalidArgumentError(
                f"the state dict has only a part of table {table.name!r}: it lacks "
                f"{[start + key for key in absent]}"
            )
    for table, load in loads.items():
        change_together([table], functools.partial(_replace, *load))
    for table, visit in visits.items():
        _report_missing(visit, _keys_of(table))
        op, ids = loads[table][:2] if table in loads else (None, None)
        if op is not None or not visit.loaded:
            note_row_load(table, ids, None if op is None else op.seed)


def empty_table(table: Table, seed: int) -> None:
    ids = torch.empty(0, dtype=torch.int64, device="cpu")
    rows = torch.empty(0, table.dim, dtype=torch.float32, device="cpu")
    _replace(TableReplace(table._reference, seed), ids, rows)
