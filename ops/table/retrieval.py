"""Ops that find ids in a table: by their counts, at random, or by their rows' scores."""

import torch

from ...core.checks import check_choice, check_float, check_int
from ...core.errors import InvalidArgumentError
from ...core.limits import MAX_IDS_PER_CALL
from ...core.op_def import OpDef
from ...core.tensor_spec import TensorSpec
from ...store.catalog import resolve
from ...store.kernels.ranking import METRICS
from ...store.retrieval import asking
from ..support.effects import reads_table, table_op, writes_table
from ..support.tensors import Typed, expect, to_array, to_arrays, to_ids, to_tensor


class TableCounts(OpDef):
    """Takes ids, and gives how often each has come in the steps that were applied.

    Args:
        table: A table's name in the current store.
    """

    table: str


class TableSetCounts(OpDef):
    """Takes ids and their counts. It passes over an id that has no row."""

    table: str


class _AtPower(OpDef):
    table: str
    power: float = 0.75

    def __post_init__(self) -> None:
        vars(self)["power"] = check_float("power", self.power)


class TableSample(_AtPower):
    """Takes float64 numbers from 0 to below 1, and gives the id that each picks and the logarithm
    of its probability.

    Args:
        table: A table's name in the current store.
        power: As for `Table.sample`.
    """


class TableLogProbabilities(_AtPower):
    """Takes ids, and gives the logarithm of the probability with which each would be sampled.

    Args:
        table: A table's name in the current store.
        power: As for `Table.sample`.
    """


class TableTopK(OpDef):
    """Takes queries, the ids that they exclude and `queries + 1` offsets; gives scores and ids.

    Args:
        table: A table's name in the current store.
        k, metric: As for `Table.topk`.
    """

    table: str
    k: int
    metric: str = "dot"

    def __post_init__(self) -> None:
        vars(self)["k"] = check_int("k", self.k, 1, MAX_IDS_PER_CALL)
        check_choice("metric", self.metric, METRICS)


def _like(ids: Typed, dtype: torch.dtype) -> TensorSpec:
    return TensorSpec(tuple(ids.shape), dtype, str(ids.device))


def _infer_counts(op: TableCounts, ids: Typed) -> tuple[TensorSpec]:
    expect("ids", ids, torch.int64, None)
    return (_like(ids, torch.int64),)


def _counts(op: TableCounts, ids: torch.Tensor) -> tuple[torch.Tensor]:
    found = asking.counts(resolve(op.table).settled(), to_ids(ids).reshape(-1))
    return (to_tensor(found.reshape(ids.shape), ids),)


def check_counts(ids: Typed, counts: Typed) -> tuple[()]:
    expect("ids", ids, torch.int64, ("n",))
    expect("the counts", counts, torch.int64, ids.shape)
    if isinstance(counts, torch.Tensor) and (counts < 0).any():
        raise InvalidArgumentError(f"counts must be at least 0, got {int(counts.min())}")
    return ()


def _set_counts(op: TableSetCounts, ids: torch.Tensor, counts: torch.Tensor) -> tuple[()]:
    check_counts(ids, counts)
    asking.set_counts(resolve(op.table).settled(), *to_arrays(ids, counts))
    return ()


def _infer_sample(op: TableSample, fractions: Typed) -> tuple[TensorSpec, TensorSpec]:
    expect("the random numbers", fractions, torch.float64, ("n",))
    return _like(fractions, torch.int64), _like(fractions, torch.float32)


def _sample(op: TableSample, fractions: torch.Tensor) -> list[torch.Tensor]:
    _infer_sample(op, fractions)
    drawn = asking.sample(resolve(op.table).settled(), to_array(fractions), op.power)
    return [to_tensor(each, fractions) for each in drawn]


def _infer_logarithms(op: TableLogProbabilities, ids: Typed) -> tuple[TensorSpec]:
    expect("ids", ids, torch.int64, None)
    return (_like(ids, torch.float32),)


def _logarithms(op: TableLogProbabilities, ids: torch.Tensor) -> tuple[torch.Tensor]:
    found = asking.log_probabilities(resolve(op.table).settled(), to_ids(ids).reshape(-1), op.power)
    return (to_tensor(found.reshape(ids.shape), ids),)


def _infer_topk(op: TableTopK, queries: Typed, excluded: Typed, offsets: Typed) -> list[TensorSpec]:
    expect("queries", queries, torch.float32, ("queries", resolve(op.table).dim))
    count = queries.shape[0]
    expect("the excluded ids", excluded, torch.int64, ("n",))
    expect(
        "the offsets of exclude", offsets, torch.int64, (count + 1 if type(count) is int else None,)
    )
    device = str(queries.device)
    return [TensorSpec((count, op.k), dtype, device) for dtype in (torch.float32, torch.int64)]


def _topk(op: TableTopK, *inputs: torch.Tensor) -> list[torch.Tensor]:
    _infer_topk(op, *inputs)
    queries, excluded, offsets = to_arrays(*inputs)
    best = asking.topk(resolve(op.table).settled(), queries, op.k, op.metric, excluded, offsets)
    return [to_tensor(each, inputs[0]) for each in best]


table_op(TableCounts, reads_table, _counts, _infer_counts).torch_op("table_counts", "table", "ids")
table_op(TableSetCounts, writes_table, _set_counts, lambda op, *specs: check_counts(*specs))
table_op(TableSample, reads_table, _sample, _infer_sample).torch_op(
    "table_sample", "table", "fractions", "power", returns="(Tensor, Tensor)"
)
table_op(TableLogProbabilities, reads_table, _logarithms, _infer_logarithms).torch_op(
    "table_log_probabilities", "table", "ids", "power"
)
table_op(TableTopK, reads_table, _topk, _infer_topk).torch_op(
    "table_topk",
    *("table", "queries", "excluded", "offsets", "k", "metric"),
    returns="(Tensor, Tensor)",
)
