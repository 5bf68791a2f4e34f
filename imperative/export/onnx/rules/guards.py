"""A graph's checks, as nodes that fail with the reason in their name."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from .....core.torch_private.sizes import assume
from .....core.trait import op_trait
from .....ops.aten.arguments import Template
from .....ops.aten.guards import RequireOffsets, RequireSizes, RequireZeros
from ..builder import BOOL, DOUBLE, Builder, Value
from ..lowering import require
from ..rows import Rows
from .aten import evaluate

_SIZE_NODES = {
    **{"add": "Add", "mul": "Mul", "truediv": "Div", "pow": "Pow", "max": "Max", "min": "Min"},
    **{"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"},
    **{"not_": "Not", "floor": "Floor", "ceil": "Ceil", "round": "Round", "abs": "Abs"},
    "to_float": "Identity",
}


def _computed(g: Builder, template: Template, inputs: Sequence[Value]) -> Value:
    """In doubles, which hold any size exactly."""
    if not isinstance(template, tuple) or template[0] in ("bool", "float"):
        number = evaluate(template, ())
        return g.value(number if isinstance(number, bool) else np.float64(number))
    kind, *operands = template
    if kind == "size":
        return inputs[operands[0]].size(operands[1]).to(DOUBLE)
    x = [_computed(g, each, inputs) for each in operands]
    if kind in ("all", "any"):
        return functools.reduce(g.And if kind == "all" else g.Or, x or [g.value(kind == "all")])
    if kind in ("floordiv", "mod"):
        quotient = g.Floor(x[0] / x[1])
        return quotient if kind == "floordiv" else x[0] - quotient * x[1]
    if kind == "to_int":
        return g.Floor(g.Abs(x[0])) * g.Sign(x[0])
    return g.Not(g.Equal(*x)) if kind == "ne" else g.node(_SIZE_NODES[kind], *x)


def _sizes(op: RequireSizes, *inputs: torch.Tensor) -> tuple[()]:
    conditions = op.condition[1:] if op.condition[0] == "all" else [op.condition]
    for each in conditions:
        if each[0] == "eq":  # the nodes that follow were traced on this knowledge
            assume(evaluate(each, inputs))

    def write(rows: Rows, *values: Value) -> Value:
        holds = _computed(rows.g, op.condition, values)
        return rows.g.refuse(~holds, f"this model needs inputs with {op.description}")

    return require(write, inputs) if conditions else ()


def _bad_offsets(what: str, features: int) -> str:
    wanted = "batch + 1" if features == 1 else f"{features} x batch + 1"
    return f"{what} must be {wanted} numbers from 0 to the number of ids, and never decrease"


def checked_offsets(g: Builder, offsets: Value, sizes: Value, features: int, what: str) -> Value:
    """`offsets` has a row for each of `sizes`, which count ids."""
    bounds = g.join([g.full(0, sizes.size(), 1), offsets, sizes.unsqueeze(1)], 1)
    steps = bounds.cut(0, -1, 1), bounds.cut(1, axis=1)
    ends = (g.Gather(each, [0, -1], axis=1) for each in steps)
    is_wrong = g.any(g.join([steps[1] < steps[0], ~g.Equal(*ends)], 1))
    count: Any = offsets.size(1) - 1
    is_wrong |= (count < 0) | g.Mod(count, features).to(BOOL)
    return offsets + g.refuse(is_wrong, _bad_offsets(what, features))


def _offsets(op: RequireOffsets, *inputs: torch.Tensor) -> tuple[()]:
    def write(rows: Rows, offsets: Value, ids: Value) -> Value:
        # Each feature has this check, so it does with fewer nodes than `checked_offsets`.
        g, count = rows.g, ids.size()
        lower = g.join([[0], offsets, g.Gather(offsets, [0]), count])
        upper = g.join([offsets, count, [0], g.Gather(offsets, [-1])])
        return g.refuse(g.any(upper < lower), _bad_offsets(f"the offsets of {op.feature!r}", 1))

    return require(write, inputs)


op_trait(RequireSizes).as_onnx(_sizes)
op_trait(RequireOffsets).as_onnx(_offsets)
op_trait(RequireZeros).as_onnx(
    lambda op, x: require(lambda rows, own: rows.g.refuse(rows.g.any(own), op.message), [x != 0])
)
