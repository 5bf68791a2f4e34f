"""The names and shapes of an ONNX model's inputs and outputs."""

import functools
import inspect
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from onnx import ModelProto, NodeProto, helper

from ....core.errors import TraceError
from ....graph.ir import Program
from ....ops.aten.guards import RequireSizes
from ..nesting import Layout
from .builder import INT64, Builder, Value


class Port(NamedTuple):
    name: str
    keys: Sequence[str] = ()  # only for the lengths of a `KeyedJaggedTensor`


def _ports(layout: Layout, name: str) -> Iterator[Port]:
    if layout == "tensor":
        yield Port(name)
        return
    ((kind, content),) = layout.items()
    if kind in ("tuple", "list", "dict"):
        for key, item in content if kind == "dict" else enumerate(content):
            yield from _ports(item, f"{name}.{key}")
    elif kind == "ordered":
        yield from _ports(content, name)
    elif kind == "keyed":
        ports = Port(f"{name}.values"), Port(f"{name}.lengths", content[0]), Port(f"{name}.weights")
        yield from ports[: 2 + content[1]]


def ports_of(model: torch.nn.Module, arguments: Layout, result: Layout) -> list[Port]:
    """The inputs, named after the parameters of `forward`, and then the outputs."""
    names: list[str] = []
    for each in inspect.signature(model.forward).parameters.values():
        is_many = each.kind is each.VAR_POSITIONAL
        names += (
            [f"{each.name}.{n}" for n in range(len(arguments["tuple"]))] if is_many else [each.name]
        )
    found: dict[str, Port] = {}
    for port in itertools.chain(*map(_ports, arguments["tuple"], names), _ports(result, "output")):
        while port.name in found:
            port = port._replace(name=f"{port.name}_")
        found[port.name] = port
    return list(found.values())


def require_open_sizes(model: ModelProto, program: Program, ports: Sequence[Port]) -> None:
    """torch's exporter fixes a size without a word if some operator needs that."""
    check = program.nodes[0].op
    assert isinstance(check, RequireSizes)
    fixed = {each[1] for each in check.condition[1:] if each[0] == "eq" and type(each[2]) is int}
    for place, each in enumerate(model.graph.input):
        for axis, size in enumerate(each.type.tensor_type.shape.dim):
            if size.HasField("dim_value") and ("size", place, axis) not in fixed:
                raise TraceError(
                    f"torch's exporter ties axis {axis} of {ports[place].name} to the example's "
                    f"{size.dim_value}; simplify what uses that size, or export without "
                    "format='onnx'"
                )


def _needed_nodes(nodes: Sequence[NodeProto], needed: set[str]) -> list[NodeProto]:
    """Adds what they read to `needed`. onnxruntime warns of every tensor that nothing reads."""
    kept = []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.output):
            kept.append(node)
            needed.update(filter(None, node.input))
            for attribute in node.attribute:
                needed.update(name for each in attribute.g.node for name in each.output)
                _needed_nodes(attribute.g.node, needed)
    return kept[::-1]


def with_interface(inner: ModelProto, g: Builder, ports: Sequence[Port]) -> ModelProto:
    """The whole model, with nothing of torch's but its nodes and weights."""
    graph, taken = inner.graph, {port.name for port in ports}

    def apart(name: str) -> str:
        return f"torch/{name}" if name in taken else name

    def keep_apart(nodes: Sequence[NodeProto]) -> None:
        for node in nodes:
            node.input[:], node.output[:] = map(apart, node.input), map(apart, node.output)
            for attribute in node.attribute:
                keep_apart(attribute.g.node)
                for each in (*attribute.g.output, *attribute.g.value_info):
                    each.name = apart(each.name)

    keep_apart(g.nodes)
    for tensor in graph.initializer:
        tensor.name = apart(tensor.name)
    body, g.nodes = g.nodes, []
    symbols: dict[str, str] = {}
    sides, keys = [], {}
    for place, (port, old) in enumerate(zip(ports, (*graph.input, *graph.output), strict=False)):
        kind, is_input = old.type.tensor_type, place < len(graph.input)
        for axis, size in enumerate(kind.shape.dim if is_input else ()):
            symbols.setdefault(size.dim_param, f"{port.name}:{axis}")
        shape = [
            e.dim_value or (e.dim_param and symbols.get(e.dim_param)) or None
            for e in kind.shape.dim
        ]
        sides.append(helper.make_tensor_value_info(port.name, kind.elem_type, shape))
        if port.keys:  # they come as TorchRec has them, and the graph takes [batch, keys]
            sides[-1] = helper.make_tensor_value_info(port.name, INT64, [None])
            keys[f"{port.name.removesuffix('lengths')}keys"] = json.dumps(port.keys)
        if is_input:
            given = Value(g, port.name)
            given = g.Transpose(given.reshape(len(port.keys), -1)) if port.keys else given
            g.rename(given, apart(old.name))
    g.nodes += body
    count, results = len(graph.input), [Value(g, apart(each.name)) for each in graph.output]
    checks = results[len(ports) - count :]
    passed = functools.reduce(g.Add, checks) if checks else None
    for port, result in zip(ports[count:], results, strict=False):
        g.rename(g.after(passed, result) if passed else result, port.name)
    needed = {port.name for port in ports}
    nodes = _needed_nodes(g.nodes, needed)
    weights = [each for each in (*graph.initializer, *g.initializers) if each.name in needed]
    model = helper.make_model(
        helper.make_graph(nodes, "model", sides[:count], sides[count:], weights),
        opset_imports=inner.opset_import,
        ir_version=inner.ir_version,
        producer_name="sparseloom",
    )
    helper.set_model_props(model, keys)
    return model
