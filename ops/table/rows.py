"""Ops that read and write the rows of int64 ids of any shape."""

import torch

from ...core.checks import check_float
from ...core.errors import InvalidArgumentError
from ...core.op_def import OpDef
from ...core.tensor_spec import TensorSpec
from ...core.trait import op_trait
from ...store.catalog import resolve
from ...store.disk.requests import ask_to_prefetch
from ..support.effects import reads_rows, reads_table, table_op, writes_table
from ..support.on_tables import OnTables
from ..support.pooling import lookup_beside
from ..support.tensors import (
    Typed,
    check_ids,
    expect,
    expect_ids_and_rows,
    on_host,
    to_array,
    to_ids,
    to_tensor,
)


class TableLookup(OpDef):
    """Takes ids, and gives each one's row or initial value.

    Args:
        table: A table's name in the current store.
    """

    table: str


class TableContains(OpDef):
    """Takes ids, and tells whether each has a row.

    Args:
        table: A table's name in the current store.
    """

    table: str


def _infer_lookup(op: TableLookup, ids: TensorSpec) -> tuple[TensorSpec]:
    expect("ids", ids, torch.int64, None)
    return (TensorSpec((*ids.shape, resolve(op.table).dim), torch.float32, ids.device),)


def _infer_contains(op: TableContains, ids: TensorSpec) -> tuple[TensorSpec]:
    expect("ids", ids, torch.int64, None)
    return (TensorSpec(ids.shape, torch.bool, ids.device),)


table_op(
    TableLookup,
    reads_table,
    lambda op, ids: (lookup_beside(resolve(op.table), ids),),
    _infer_lookup,
).torch_op("table_lookup", "table", "ids")
table_op(
    TableContains,
    reads_table,
    lambda op, ids: (to_tensor(resolve(op.table).settled().contains(to_ids(ids)), ids),),
    _infer_contains,
).torch_op("table_contains", "table", "ids")


class TableUpdate(OpDef):
    """Takes ids and gradients, sums those of equal ids, and runs the optimizer.

    Args:
        table: A table's name in the current store.
        lr: By default the table's rate.
    """

    table: str
    lr: float | None = None

    def __post_init__(self) -> None:
        if self.lr is not None:
            check_float("lr", self.lr)


class TablePut(OpDef):
    """Takes ids and rows, and sets them as `Table.put` does.

    Args:
        table: A table's name in the current store.
        pin: Never evict or shrink away the rows; without it, they may be again.
        keep_state: Leave the optimizer's state of rows that exist.
    """

    table: str
    pin: bool = False
    keep_state: bool = False


class TableErase(OpDef):
    """Takes ids, removes their rows, and gives how many there were.

    Args:
        table: A table's name in the current store.
    """

    table: str


def _check_update(op: TableUpdate, ids: Typed, grads: Typed) -> tuple[()]:
    expect_ids_and_rows(ids, "grads", grads, resolve(op.table).dim)
    return ()


def _update(op: TableUpdate, ids: torch.Tensor, grads: torch.Tensor) -> tuple[()]:
    _check_update(op, ids, grads)
    table = resolve(op.table).settled()
    if ids.numel():
        check_ids(ids)
        with on_host(ids, grads) as (keys, gradients):
            table.update(keys, gradients, op.lr)
    return ()


def _check_put(op: TablePut, ids: Typed, rows: Typed) -> tuple[()]:
    expect_ids_and_rows(ids, "rows", rows, resolve(op.table).dim)
    return ()


def _put(op: TablePut, ids: torch.Tensor, rows: torch.Tensor) -> tuple[()]:
    _check_put(op, ids, rows)
    resolve(op.table).settled().put(to_ids(ids), to_array(rows), bool(op.pin), bool(op.keep_state))
    return ()


def _erase(op: TableErase, ids: torch.Tensor) -> tuple[torch.Tensor]:
    return (torch.tensor(resolve(op.table).settled().erase(to_ids(ids)), device="cpu"),)


def _infer_erase(op: TableErase, ids: TensorSpec) -> tuple[TensorSpec]:
    expect("ids", ids, torch.int64, None)
    return (TensorSpec((), torch.int64),)


table_op(TableUpdate, writes_table, _update, _check_update).torch_op(
    "table_update", "table", "ids", "grads", "lr", returns="()"
)
table_op(TablePut, writes_table, _put, _check_put).torch_op(
    "table_put", "table", "ids", "rows", "pin", "keep_state", returns="()"
)
table_op(TableErase, writes_table, _erase, _infer_erase).torch_op("table_erase", "table", "ids")


class PrefetchRows(OnTables):
    """Takes ids for each table, and has their rows read from disk. It changes no result."""


def _check_prefetch(op: PrefetchRows, *inputs: Typed) -> tuple[()]:
    if len(inputs) != len(op.tables):
        raise InvalidArgumentError(f"it takes ids for {len(op.tables)} tables, got {len(inputs)}")
    for ids in inputs:
        expect("ids", ids, torch.int64, None)
    return ()


def _prefetch(op: PrefetchRows, *inputs: torch.Tensor) -> tuple[()]:
    _check_prefetch(op, *inputs)
    pairs = zip((handle.backend for handle in op.table_set().handles), inputs, strict=True)
    ask_to_prefetch([(table, to_ids(ids).reshape(-1)) for table, ids in pairs if table.is_tiered])
    return ()


(
    op_trait(PrefetchRows)
    .table_fields("tables")
    .apply_on_physical_tensor(_prefetch)
    .infer_output_attrs(_check_prefetch)
    .effects(lambda op: reads_rows(*op.tables))
    .fallback()
)
