"""Writes ONNX nodes directly, for what torch's exporter cannot express or would get wrong."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

BOOL, FLOAT, DOUBLE = TensorProto.BOOL, TensorProto.FLOAT, TensorProto.DOUBLE
INT32, INT64, UINT64 = TensorProto.INT32, TensorProto.INT64, TensorProto.UINT64
END = 2**63 - 1


def _operator(kind: str, is_reflected: bool = False) -> Callable[["Value", Any], "Value"]:
    return lambda a, b: a.builder.node(kind, *((b, a) if is_reflected else (a, b)))


@dataclass(eq=False)
class Value:
    """A tensor in the ONNX graph. Only those that come from torch have a `shape` and a `dtype`."""

    builder: "Builder"
    name: str
    shape: tuple[int | str, ...] = ()
    dtype: int = 0

    __add__, __sub__, __mul__, __truediv__ = map(_operator, ("Add", "Sub", "Mul", "Div"))
    __lt__, __ge__, __and__, __or__ = map(_operator, ("Less", "GreaterOrEqual", "And", "Or"))
    __rsub__, __invert__ = _operator("Sub", True), lambda self: self.builder.Not(self)

    def to(self, dtype: int) -> "Value":
        return self.builder.node("Cast", self, to=dtype)

    def size(self, axis: int = 0) -> "Value":
        """As a list of one number."""
        return self.builder.node("Shape", self, start=axis, end=axis + 1)

    def cut(self, start: Any, stop: Any = END, axis: int = 0) -> "Value":
        bounds = (each if isinstance(each, Value) else [each] for each in (start, stop, axis))
        return self.builder.node("Slice", self, *bounds)

    def reshape(self, *sizes: Any) -> "Value":
        shape = self.builder.shape(*sizes)
        return self.builder.node("Reshape", self, shape, allowzero=int(-1 not in sizes))

    def unsqueeze(self, axis: int) -> "Value":
        return self.builder.node("Unsqueeze", self, [axis])


class Builder:
    """`builder.Gather(a, b, axis=1)` adds a node. Python's numbers become int64 or float32."""

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.initializers: list[TensorProto] = []
        self._constants: dict[Any, Value] = {}
        self._numbers = itertools.count()

    def __getattr__(self, kind: str) -> Callable[..., Value]:
        return lambda *inputs, **attributes: self.node(kind, *inputs, **attributes)

    def fresh(self) -> Value:
        return Value(self, f"sparseloom/{next(self._numbers)}")

    def node(self, kind: str, /, *inputs: Any, **attributes: Any) -> Value:
        return self.several(kind, 1, *inputs, **attributes)[0]

    def several(self, kind: str, count: int, /, *inputs: Any, **attributes: Any) -> list[Value]:
        names = [self.value(each).name for each in inputs]
        outputs = [self.fresh() for _ in range(count)]
        self.nodes.append(helper.make_node(kind, names, [e.name for e in outputs], **attributes))
        return outputs

    def rename(self, value: Value, name: str) -> None:
        self.nodes.append(helper.make_node("Identity", [value.name], [name]))

    def value(self, given: Any) -> Value:
        if isinstance(given, Value):
            return given
        array = np.asarray(given, np.float32 if type(given) is float else None)
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._constants:
            self._constants[key] = self.initializer(numpy_helper.from_array(array))
        return self._constants[key]

    def initializer(self, tensor: TensorProto) -> Value:
        tensor.name = self.fresh().name
        self.initializers.append(tensor)
        return Value(self, tensor.name)

    def shape(self, *sizes: Any) -> Value:
        if not any(isinstance(each, Value) for each in sizes):
            return self.value(np.array(sizes, np.int64))
        return self.join([each if isinstance(each, Value) else [each] for each in sizes])

    def full(self, fill: Any, *sizes: Any) -> Value:
        return self.node("Expand", fill, self.shape(*sizes))

    def range(self, size: Value) -> Value:
        return self.node("Range", 0, size.reshape(), 1)

    def join(self, parts: Sequence[Any], axis: int = 0) -> Value:
        return self.node("Concat", *parts, axis=axis) if parts[1:] else self.value(parts[0])

    def split(self, whole: Value, sizes: Sequence[int], axis: int) -> list[Value]:
        return self.several("Split", len(sizes), whole, sizes, axis=axis) if sizes[1:] else [whole]

    def any(self, flags: Value) -> Value:
        return self.node("Less", 0, self.node("Size", self.node("NonZero", flags)))

    def refuse(self, is_wrong: Value, message: str) -> Value:
        """Gives 0, or fails with the message as its node's name. Some result must depend on it."""
        name = f"{message} ({next(self._numbers)})"
        return self.node("Gather", [0], is_wrong.to(INT64).reshape(), name=name)

    def after(self, check: Value, value: Value) -> Value:
        return self.node("Reshape", value, self.node("Shape", value) + check, allowzero=1)

    def subgraph(
        self, body: Callable[..., Sequence[Value]], takes: Sequence[int], gives: Sequence[int]
    ) -> GraphProto:
        """For `If`, `Loop` and `Scan`. The lists have dtypes."""
        outer, self.nodes = self.nodes, []
        inputs = [self.fresh() for _ in takes]
        outputs = [self.node("Identity", each) for each in body(*inputs)]
        nodes, self.nodes = self.nodes, outer
        before, after = (
            [helper.make_tensor_value_info(v.name, t, None) for v, t in zip(*side, strict=True)]
            for side in ((inputs, takes), (outputs, gives))
        )
        return helper.make_graph(nodes, self.fresh().name, before, after)
