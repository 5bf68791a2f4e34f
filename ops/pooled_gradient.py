"""The gradients of a pooled lookup: `RecordGradient` and `PooledWeightsGradient`."""

import warnings
from itertools import pairwise

import torch

from ..core.errors import InvalidArgumentError
from ..core.op_def import OpDef
from ..core.tensor_spec import TensorSpec
from ..core.trait import op_trait
from ..store.bags import checked_offsets
from ..store.gradients import accumulate
from ..store.handles import TableHandle
from ..store.locking import locked
from .pooling import Pooling
from .resources import writes_gradients
from .tensors import Typed, expect, on_host, to_array, to_ids

_PASSES_BEFORE_WARNING = 50
# The weights' gradient is computed in pieces of about this many products.
_PIECE_FLOATS = 1 << 20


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


def warn_if_never_trained(handle: TableHandle) -> None:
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
    handles = op.handles()
    count = _count_bag_inputs(op, handles[0].dim, grad, inputs)
    bags, buffers = op.checked_bags(inputs[:count]), [handle.gradient for handle in handles]
    winners = to_array(inputs[count]) if count < len(inputs) else None
    if grad.is_cpu:
        with locked(handles):
            accumulate(buffers, bags, to_array(grad, contiguous=False), winners)
    else:
        # Summed on the host too: a GPU would add in any order, and reruns would differ.
        with on_host(grad) as (gradients,), locked(handles):
            accumulate(buffers, bags, gradients, winners)
    warn_if_never_trained(handles[0])
    return (torch.empty(0, dtype=op.anchor_dtype, device=op.anchor_device),)


def _infer_record(op: RecordGradient, grad: TensorSpec, *inputs: TensorSpec) -> tuple[TensorSpec]:
    _count_bag_inputs(op, op.handles()[0].dim, grad, inputs)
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
