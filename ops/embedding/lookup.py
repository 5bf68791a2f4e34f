"""`PooledLookup`, and the ops of its backward pass."""

import warnings
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch

from ...comm.pace import pace
from ...core.checks import check_choice, check_int
from ...core.dispatch import apply
from ...core.errors import InvalidArgumentError
from ...core.op_def import OpDef
from ...core.tensor_spec import Size, TensorSpec
from ...core.trait import Values, op_trait
from ...store.bags import Bags, check_id_count, checked_offsets
from ...store.handles import TableHandle
from ...store.kernels.bags import MODES
from ...store.lookups import SmallLookups
from ...store.table_set import TableSet
from ..support.effects import reads_rows, writes_gradients
from ..support.gpu.downloaded import downloaded_bags, remember_download
from ..support.on_tables import OnTables
from ..support.pooling import pool_beside, record_gradient
from ..support.tensors import Typed, expect, is_plain_ids, to_array, to_arrays, to_ids

_PASSES_BEFORE_WARNING = 50
# The weights' gradient is computed in pieces of about this many products.
_PIECE_FLOATS = 1 << 20


class Pooling(OnTables):
    """`tables` has one entry for each feature, and all have one dim.

    Bags come as `ids` [batch, features] with one id each, or as `ids` [n], `offsets`
    [features * batch + 1] feature by feature, and optionally `weights` [n].
    """

    mode: str = "sum"
    padding_id: int | None = None

    def __post_init__(self) -> None:
        check_choice("mode", self.mode, MODES)
        if self.padding_id is not None:
            check_int("padding_id", self.padding_id, -(2**63), 2**63 - 1)
        if not isinstance(self.tables, tuple) or not self.tables:
            raise InvalidArgumentError(f"tables must list a table or more, got {self.tables!r}")

    def checked_tables(self) -> TableSet:
        tables = self.table_set()
        if len(tables.dims) > 1:
            dims = {handle.name: handle.dim for handle in tables.handles}
            raise InvalidArgumentError(f"one lookup needs tables of one dim, got {dims}")
        return tables

    @property
    def dim(self) -> int:
        return self.checked_tables().handles[0].dim

    def check_bags(self, inputs: Sequence[Typed]) -> Size:
        """Returns the batch size."""
        if not 1 <= len(inputs) <= 3:
            raise InvalidArgumentError(
                f"bags are ids, then optionally offsets and weights; got {len(inputs)} tensors"
            )
        ids, features = inputs[0], len(self.tables)
        if len(inputs) == 1:
            expect("ids", ids, torch.int64, ("batch", features))
            return ids.shape[0]
        expect("ids with offsets", ids, torch.int64, ("n",))
        expect("offsets", inputs[1], torch.int64, ("features * batch + 1",))
        if len(inputs) == 3:
            expect("per_sample_weights", inputs[2], torch.float32, ids.shape)
            if self.mode != "sum":
                raise InvalidArgumentError(
                    f"per_sample_weights need mode='sum', as in torch; the mode is {self.mode!r}"
                )
        count = inputs[1].shape[0]
        return None if count is None or isinstance(count, str) else max(count - 1, 0) // features

    def pooled_shape(self, inputs: Sequence[Typed]) -> tuple[Size, int, int]:
        return self.check_bags(inputs), len(self.tables), self.dim

    def recording(self, anchor_dtype: torch.dtype, anchor_device: str) -> "RecordGradient":
        """The op that records this one's gradient."""
        op: RecordGradient | None = self.__dict__.get("_recording")
        if op is None or op.anchor_dtype != anchor_dtype or op.anchor_device != anchor_device:
            op = RecordGradient(
                self.tables, self.mode, self.padding_id, anchor_dtype, anchor_device
            )
            self.__dict__["_recording"] = op
        return op

    def has_winners(self, inputs: Sequence[object]) -> bool:
        return self.mode == "max" and len(inputs) > 1

    def bags(self, inputs: Sequence[torch.Tensor]) -> Bags:
        self.check_bags(inputs)
        return self.checked_bags(inputs)

    def checked_bags(self, inputs: Sequence[torch.Tensor]) -> Bags:
        """`bags`, for inputs that have passed `check_bags`."""
        check_id_count(inputs[0].numel())
        if len(inputs) == 1:
            return Bags(to_array(inputs[0]), len(self.tables), padding_id=self.padding_id)
        check_id_count(inputs[1].numel())
        ids, offsets, weights = (*to_arrays(*inputs), None)[:3]
        assert ids is not None
        return Bags(ids, len(self.tables), offsets, weights, self.mode, self.padding_id)


class RecordGradient(Pooling):
    """Adds the gradient of pooled rows to what the tables' next step will apply.

    Takes that gradient, the bags and, under max pooling, the winners. Gives the anchor's gradient,
    which is empty but tells `DistributedDataParallel` that backward has passed.
    """

    anchor_dtype: torch.dtype = torch.float32
    anchor_device: str = "cpu"


class PooledWeightsGradient(OpDef):
    """From the gradient of pooled rows, the offsets and rows: each weight's gradient.

    There is a row for each id, unless a fourth input gives each id's place among them.
    """

    weights_device: str = "cpu"


def _count_bag_inputs(op: RecordGradient, dim: int, grad: Typed, inputs: tuple[Typed, ...]) -> int:
    count = len(inputs) - op.has_winners(inputs)
    shape = (op.check_bags(inputs[:count]), len(op.tables), dim)
    expect("the gradient", grad, torch.float32, shape)
    if count < len(inputs):
        expect("winners", inputs[count], torch.int32, shape)
    return count


def note_backward(handle: TableHandle) -> None:
    """Backward has recorded a gradient for the table. Warns if nothing ever applies them."""
    pace.note_progress()
    if handle.unclaimed_passes is not None:
        handle.unclaimed_passes += 1
        if handle.unclaimed_passes == _PASSES_BEFORE_WARNING:
            warnings.warn(
                f"table {handle.name!r} gets gradients, but no sparse optimizer applies them, and "
                "torch's optimizers cannot; add one such as sl.SparseAdagrad(model), or freeze "
                "the module with requires_grad_(False)",
                stacklevel=1,
            )


def _record(op: RecordGradient, grad: torch.Tensor, *inputs: torch.Tensor) -> tuple[torch.Tensor]:
    tables = op.checked_tables()
    count = _count_bag_inputs(op, tables.handles[0].dim, grad, inputs)
    bags = None if grad.is_cpu else downloaded_bags(tables, op, inputs[:count])
    bags = bags or op.checked_bags(inputs[:count])
    record_gradient(tables, bags, grad, inputs[count] if count < len(inputs) else None)
    note_backward(tables.handles[0])
    return (torch.empty(0, dtype=op.anchor_dtype, device=op.anchor_device),)


def _infer_record(op: RecordGradient, grad: TensorSpec, *inputs: TensorSpec) -> tuple[TensorSpec]:
    _count_bag_inputs(op, op.dim, grad, inputs)
    return (TensorSpec((0,), op.anchor_dtype, op.anchor_device),)


def _infer_weights(
    op: PooledWeightsGradient, grad: Typed, offsets: Typed, rows: Typed, places: Typed | None = None
) -> tuple[TensorSpec]:
    expect("the gradient", grad, torch.float32, ("batch", "features", "dim"))
    expect("offsets", offsets, torch.int64, ("features * batch + 1",))
    expect("rows", rows, torch.float32, ("n", grad.shape[2]))
    if places is not None:
        expect("places", places, torch.int32, ("n",))
    shape = (rows if places is None else places).shape[:1]
    return (TensorSpec(tuple(shape), torch.float32, op.weights_device),)


def _weights(
    op: PooledWeightsGradient,
    grad: torch.Tensor,
    offsets: torch.Tensor,
    rows: torch.Tensor,
    places: torch.Tensor | None = None,
) -> tuple[torch.Tensor]:
    _infer_weights(op, grad, offsets, rows, places)
    by_bag, count = grad.transpose(0, 1).flatten(0, 1), len(rows if places is None else places)
    expect("offsets", offsets, torch.int64, (len(by_bag) + 1,))
    if places is not None and places.is_cpu and ((places < 0) | (places >= len(rows))).any():
        raise InvalidArgumentError(f"places must lie among the {len(rows)} rows")
    lengths = torch.from_numpy(checked_offsets(to_ids(offsets), 1, count)).diff()
    bag_of = torch.repeat_interleave(lengths.to(grad.device), output_size=count)
    result = rows.new_empty(count)
    # Even pieces, since torch would sum a lone wide row in another order.
    pieces = count * grad.shape[2] // _PIECE_FLOATS + 1
    for start, stop in pairwise(count * piece // pieces for piece in range(pieces + 1)):
        own = rows[start:stop] if places is None else rows.index_select(0, places[start:stop])
        result[start:stop] = by_bag.index_select(0, bag_of[start:stop]).mul_(own).sum(1)
    return (result.to(op.weights_device),)


(
    op_trait(RecordGradient)
    .table_fields("tables")
    .apply_on_physical_tensor(_record)
    .infer_output_attrs(_infer_record)
    .effects(writes_gradients)
    .fallback()
)
(
    op_trait(PooledWeightsGradient)
    .apply_on_physical_tensor(_weights)
    .infer_output_attrs(_infer_weights)
    .fallback()
)


class PooledLookup(Pooling):
    """Takes an empty anchor, through which autograd reaches it, and then the bags (see `Pooling`).

    It gives `[batch, features, dim]` on the anchor's device, or if that is the CPU, on that of the
    ids. Further outputs serve backward; under max pooling, the place in its bag of each maximum.

    Args:
        tables: Each feature's table; all have one dim.
        mode, padding_id: As for `EmbeddingBag`.
        frozen: Backward records no gradient for the tables.
        weights_grad: Backward gives the weights their gradient, and a second output has each
            id's row for that.
        distinct_rows: That output has each distinct id's row once, and a third each id's place.
        trains: A hint that backward will follow. The lookup then tells its ids apart and finds
            their rows once, for itself, for backward and for the step.
    """

    frozen: bool = False
    weights_grad: bool = False
    distinct_rows: bool = False
    trains: bool = False

    def requests(self, inputs: Sequence[torch.Tensor]) -> list[tuple[TableSet, Bags]]:
        return [(self.checked_tables(), self.bags(inputs))]


def _check_inputs(op: PooledLookup, anchor: Typed, inputs: tuple[Typed, ...]) -> None:
    expect("the anchor", anchor, anchor.dtype, (0,))
    if op.weights_grad and len(inputs) < 3:
        raise InvalidArgumentError("weights_grad needs ids, offsets and weights")
    if op.distinct_rows and not op.weights_grad:
        raise InvalidArgumentError("distinct_rows is only for weights_grad; set that too")


def _run(op: PooledLookup, anchor: torch.Tensor, *inputs: torch.Tensor) -> list[torch.Tensor]:
    _check_inputs(op, anchor, inputs)
    tables, bags = op.checked_tables(), op.bags(inputs)
    beside = inputs[0] if anchor.is_cpu else anchor
    if op.trains and not beside.is_cpu:
        remember_download(tables, op, inputs, bags)
    outputs = pool_beside(beside, tables, bags, op.weights_grad, op.trains)
    if op.weights_grad and not op.distinct_rows:
        pooled, rows, places = outputs
        return [pooled, rows.index_select(0, places)]
    return outputs


def _when_serving(op: PooledLookup) -> Callable[..., Sequence[torch.Tensor]]:
    """For a few samples, the general way's Python would take several times the lookup."""
    tables, features, dim = op.checked_tables(), len(op.tables), op.dim
    small = SmallLookups(features, dim, op.padding_id)

    def run(anchor: torch.Tensor, ids: torch.Tensor, *more: torch.Tensor) -> Sequence[torch.Tensor]:
        if not more and anchor.is_cpu and is_plain_ids(ids, features):
            pooled = small.pool(tables.readers(), ids.data_ptr(), ids.shape[0])
            if pooled is not None:
                return (torch.from_numpy(pooled),)
        return _run(op, anchor, ids, *more)

    return run


def _infer(op: PooledLookup, anchor: TensorSpec, *inputs: TensorSpec) -> list[TensorSpec]:
    _check_inputs(op, anchor, inputs)
    dim = op.dim
    shape, ids = op.pooled_shape(inputs), inputs[0]
    device = ids.device if torch.device(anchor.device).type == "cpu" else anchor.device
    specs = [TensorSpec(shape, torch.float32, device)]
    if op.distinct_rows:
        specs.append(TensorSpec((None, dim), torch.float32, device))
        specs.append(TensorSpec(ids.shape, torch.int32, device))
    elif op.weights_grad:
        specs.append(TensorSpec((*ids.shape, dim), torch.float32, device))
    elif op.has_winners(inputs):
        specs.append(TensorSpec(shape, torch.int32, device))
    return specs


def _backward(op: PooledLookup, inputs: Values, outputs: Values, grads: Values) -> list[Any]:
    anchor, *bags = inputs
    result: list[Any] = [None] * len(inputs)
    # This comes first, so that nothing is recorded if it runs out of memory.
    if op.weights_grad:
        gradient = PooledWeightsGradient(str(bags[2].device))
        (result[3],) = apply(gradient, grads[0], bags[1], *outputs[1:])
    if anchor is not None and not op.frozen:
        record = op.recording(anchor.dtype, str(anchor.device))
        winners = outputs[1:] if op.has_winners(bags) else ()
        (result[0],) = apply(record, grads[0], *bags, *winners)
    return result


(
    op_trait(PooledLookup)
    .table_fields("tables")
    .apply_on_physical_tensor(_run)
    .when_serving(_when_serving)
    .infer_output_attrs(_infer)
    .backward(
        _backward, saves=lambda op, inputs, outputs: (*inputs[1:], *outputs[1:]), anchored=True
    )
    .effects(lambda op: reads_rows(*op.tables))
    .torch_op(
        "pooled_lookup",
        *("anchor", "*bags", "tables", "mode", "padding_id", "frozen", "weights_grad"),
        *("distinct_rows", "trains"),
        returns="Tensor[]",
    )
    .fallback()
)
