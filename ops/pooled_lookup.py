"""`PooledLookup`: many features' bags to [batch, features, dim], in one call."""

from typing import Any

import torch

from ..core.device.driver import is_staged
from ..core.dispatch import apply
from ..core.errors import InvalidArgumentError
from ..core.tensor_spec import TensorSpec
from ..core.trait import Values, op_trait
from ..store.lookups import pool, pool_distinct_rows
from .device_pooling import pool_on_device
from .pooled_gradient import PooledWeightsGradient, RecordGradient
from .pooling import Pooling
from .resources import reads_rows
from .tensors import Typed, expect, to_tensor


class PooledLookup(Pooling):
    """Takes an empty anchor, through which autograd reaches it, and then the bags.

    Results are on the anchor's device, or if that is the CPU, on that of the ids.
    Backward records the tables' gradients unless `frozen`, and gives the weights theirs if
    `weights_grad`. A second output holds what it needs for that: with `weights_grad` each id's
    row, and under max pooling the place in its bag of each maximum. With `distinct_rows` as well,
    it holds each distinct id's row once, and a third gives each id's place in it.
    """

    frozen: bool = False
    weights_grad: bool = False
    distinct_rows: bool = False


def _check_inputs(op: PooledLookup, anchor: Typed, inputs: tuple[Typed, ...]) -> None:
    expect("the anchor", anchor, anchor.dtype, (0,))
    if op.weights_grad and len(inputs) < 3:
        raise InvalidArgumentError("weights_grad needs ids, offsets and weights")
    if op.distinct_rows and not op.weights_grad:
        raise InvalidArgumentError("distinct_rows is only for weights_grad; set that too")


def _run(op: PooledLookup, anchor: torch.Tensor, *inputs: torch.Tensor) -> list[torch.Tensor]:
    _check_inputs(op, anchor, inputs)
    handles, bags = op.handles(), op.bags(inputs)
    beside = inputs[0] if anchor.is_cpu else anchor
    if not beside.is_cpu and is_staged(beside.device):
        outputs = pool_on_device(handles, bags, beside.device, op.weights_grad)
    else:
        tables = [handle.table for handle in handles]
        arrays = pool_distinct_rows(tables, bags) if op.weights_grad else pool(tables, bags)
        outputs = [to_tensor(array, beside) for array in arrays if array is not None]
    if op.weights_grad and not op.distinct_rows:
        pooled, rows, places = outputs
        return [pooled, rows.index_select(0, places)]
    return outputs


def _infer(op: PooledLookup, anchor: TensorSpec, *inputs: TensorSpec) -> list[TensorSpec]:
    _check_inputs(op, anchor, inputs)
    dim = op.handles()[0].dim
    shape, ids = (op.check_bags(inputs), len(op.tables), dim), inputs[0]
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
        record = RecordGradient(op.tables, op.mode, op.padding_id, anchor.dtype, str(anchor.device))
        winners = outputs[1:] if op.has_winners(bags) else ()
        (result[0],) = apply(record, grads[0], *bags, *winners)
    return result


(
    op_trait(PooledLookup)
    .apply_on_physical_tensor(_run)
    .infer_output_attrs(_infer)
    .backward(
        _backward, saves=lambda op, inputs, outputs: (*inputs[1:], *outputs[1:]), anchored=True
    )
    .effects(lambda op: reads_rows(*op.tables))
    .torch_op(
        "pooled_lookup",
        *("anchor", "*bags", "tables", "mode", "padding_id", "frozen", "weights_grad"),
        "distinct_rows",
        returns="Tensor[]",
    )
    .fallback()
)
