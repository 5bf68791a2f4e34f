"""Replaces those of the exporter's nodes that onnxruntime would get wrong without a word."""

import functools
from collections.abc import Sequence

from onnx import NodeProto, helper

from .builder import INT64, Builder, Value


def repaired(g: Builder, node: NodeProto, inputs: Sequence[Value]) -> Value | None:
    kind = node.op_type
    if kind not in ("ScatterND", "Max", "Min", "Clip", "Sign", "Mod"):
        return None
    fields = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    if kind == "ScatterND":
        reduction = fields.get("reduction", b"none")
        return None if reduction == b"none" else _scatter(g, reduction, *inputs)
    if inputs[0].dtype != INT64:
        return None

    # Its int64 kernels for these compare some values by their halves, and fmod uses doubles.
    def larger(a: Value, b: Value) -> Value:
        return g.Where(a < b, b, a)

    def smaller(a: Value, b: Value) -> Value:
        return g.Where(a < b, a, b)

    x = inputs[0]
    if kind == "Mod":
        return x - x / inputs[1] * inputs[1] if fields.get("fmod") else None
    if kind == "Sign":
        return g.Less(0, x).to(INT64) - (x < 0).to(INT64)
    if kind == "Clip":
        for limit, bound in zip((larger, smaller), inputs[1:], strict=False):
            x = limit(x, bound) if bound.name else x
        return x
    return functools.reduce(larger if kind == "Max" else smaller, inputs)


def _scatter(g: Builder, reduction: bytes, data: Value, places: Value, updates: Value) -> Value:
    """The threads of `ScatterND` race where places repeat. Those of `ScatterElements` do not."""
    numbers = g.range(g.Size(data)).reshape(g.Shape(data))
    flat = (each.reshape(-1) for each in (data, g.GatherND(numbers, places), updates))
    return g.ScatterElements(*flat, reduction=reduction).reshape(g.Shape(data))
