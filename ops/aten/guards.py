"""Checks that stay in a graph: `RequireSizes`, `RequireZeros` and `RequireOffsets`."""

from collections.abc import Callable
from typing import Any

import torch

from ...core.effects import Effects
from ...core.errors import InvalidArgumentError, SizeGuardError, TraceError
from ...core.op_def import OpDef
from ...core.trait import op_trait
from ..support.effects import ORDER
from ..support.tensors import to_array
from .arguments import Source, Template


class RequireSizes(OpDef):
    """What a trace assumed about the sizes of its inputs, as a template and in words."""

    condition: Template
    description: str


class RequireZeros(OpDef):
    """Raises `TraceError` unless its input is all zeros."""

    message: str


class RequireOffsets(OpDef):
    """Takes a feature's offsets and ids, of which the first must run from 0 to the end."""

    feature: str


def _prepare_sizes(op: RequireSizes) -> Callable[..., Any]:
    source = Source()
    holds = source.function(source.expression(op.condition))

    def check(*tensors: torch.Tensor) -> tuple[()]:
        if not holds(*tensors):
            raise SizeGuardError(
                f"this graph needs inputs with {op.description}, "
                f"but got the shapes {[list(tensor.shape) for tensor in tensors]}"
            )
        return ()

    return check


def _check_zeros(op: RequireZeros, values: torch.Tensor) -> tuple[()]:
    if values.any():
        raise TraceError(op.message)
    return ()


def _check_offsets(op: RequireOffsets, offsets: torch.Tensor, ids: torch.Tensor) -> tuple[()]:
    own = to_array(offsets)
    if len(own) == 0 or own[0] != 0 or own[-1] != len(ids) or (own[1:] < own[:-1]).any():
        raise InvalidArgumentError(
            f"the offsets of {op.feature!r} must be batch + 1 numbers from 0 to its {len(ids)} "
            f"ids, none below the one before, got {offsets.tolist()!r:.100}"
        )
    return ()


op_trait(RequireOffsets).torch_op("require_offsets", "offsets", "ids", "feature", returns="()")
for _trait in (
    op_trait(RequireSizes).as_torch_function(_prepare_sizes),
    op_trait(RequireZeros).apply_on_physical_tensor(_check_zeros),
    op_trait(RequireOffsets).apply_on_physical_tensor(_check_offsets),
):
    _trait.infer_output_attrs(lambda *_: ()).effects(lambda op: Effects(writes=[ORDER])).fallback()
