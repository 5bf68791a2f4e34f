"""Replaces those of the exporter's nodes that onnxruntime would get wrong without a word.

Its int64 kernels compare some values by their halves, and compute others in doubles. That does no
harm to sizes, but a model may also compute with ids.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, helper

from .builder import DOUBLE, INT64, Builder, Value
from .initial import shift_right


def repaired(g: Builder, node: NodeProto, inputs: Sequence[Value]) -> Value | None:
    kind = node.op_type
    fields = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    if kind == "ScatterND" and fields.get("reduction", b"none") != b"none":
        return _scatter(g, fields["reduction"], *inputs)
    if not inputs:
        return None
    x, *others = inputs
    # Older releases pass over a negative axis if the tensor is empty.
    is_reduction = kind.startswith(("Reduce", "Arg")) and bool(x.shape)
    if is_reduction:
        others = [g.Mod(axes, len(x.shape)) for axes in others if axes.name]
        fields |= {"axis": fields["axis"] % len(x.shape)} if "axis" in fields else {}

    def again(first: Value, **changes: Any) -> Value:
        return g.node(kind, first, *others, **fields | changes)

    def larger(a: Value, b: Value) -> Value:
        return g.Where(a < b, b, a)

    def smaller(a: Value, b: Value) -> Value:
        return g.Where(a < b, a, b)

    match kind if x.dtype == INT64 else None:
        case "Max" | "Min":
            return functools.reduce(larger if kind == "Max" else smaller, inputs)
        case "Clip":
            for limit, bound in zip((larger, smaller), others, strict=False):
                x = limit(x, bound) if bound.name else x
            return x
        case "Sign":
            return g.Less(0, x).to(INT64) - (x < 0).to(INT64)
        case "Mod" if fields.get("fmod"):
            return x - x / others[0] * others[0]
        case "ReduceSum":  # doubles hold the sums of these thirds exactly
            thirds = {n: g.BitwiseAnd(shift_right(g, x, n), 2**22 - 1) for n in (0, 22, 44)}
            return functools.reduce(g.Add, [g.Mul(again(e), 2**n) for n, e in thirds.items()])
        case "ReduceMax" | "ReduceMin":
            return _extreme(g, again, x, -1 if kind == "ReduceMax" else 2**32)
        case "Pow" | "ReduceProd":
            is_inexact = g.any(g.Abs(again(x.to(DOUBLE))).reshape(-1) >= np.float64(2**53))
            check = g.refuse(is_inexact, f"{kind} on int64 is exact only below 2**53")
            return g.Add(again(x), check)
    return again(x) if is_reduction else None


def _extreme(g: Builder, reduce: Callable[..., Value], x: Value, loser: int) -> Value:
    """By the high halves, and among the best of those by the low ones."""
    low = g.BitwiseAnd(x, 2**32 - 1)
    high = ((x - low) / 2**32).to(DOUBLE)
    low = g.Where(g.Equal(high, reduce(high, keepdims=1)), low, loser).to(DOUBLE)
    return reduce(high).to(INT64) * 2**32 + reduce(low).to(INT64)


def _scatter(g: Builder, reduction: bytes, data: Value, places: Value, updates: Value) -> Value:
    """The threads of `ScatterND` race where places repeat. Those of `ScatterElements` do not."""
    numbers = g.range(g.Size(data)).reshape(g.Shape(data))
    flat = (each.reshape(-1) for each in (data, g.GatherND(numbers, places), updates))
    return g.ScatterElements(*flat, reduction=reduction).reshape(g.Shape(data))
