"""A graph file as text, data or a drawing, whether or not its ops, tables and job exist."""

import math
from typing import Any

import msgspec

from ...core.text import printable
from ..drawing import Box, to_dot
from ..ir import format_call, format_graph
from .container import VERSION, PathLike
from .schema import NodeRecord, read_contents


class Outline:
    def __init__(self, path: PathLike, content: memoryview | None = None) -> None:
        self._contents = contents = read_contents(path, content)
        self._description = description = contents.description
        self._inputs = contents.pick(description.inputs)
        self._constants = contents.pick([each.value for each in description.constants])
        self._outputs = contents.pick(description.outputs)
        self._boxes = [self._box(node) for node in description.nodes]

    def to_dot(self) -> str:
        return to_dot(self._inputs, self._constants, self._boxes, self._outputs)

    def to_dict(self) -> dict[str, Any]:
        """The description as strict JSON can carry it, with each node's op written out."""
        parts = msgspec.to_builtins(self._description)
        ops = parts.pop("ops")
        for op in ops:
            op["fields"] = {name: _finite(item) for name, item in op["fields"].items()}
        for node in parts["nodes"]:
            node.update(ops[node["op"]], origins=[ops[number] for number in node["origins"]])
        return {"version": VERSION, **parts}

    def __str__(self) -> str:
        size, rank = self._description.world_size, self._description.rank
        who = "any rank" if rank is None else f"rank {rank}"
        tables = [f"{name} (dim {dim})" for name, dim in self._description.tables.items()]
        facts = {
            "Version": VERSION,
            "Runs in": "any process" if size is None else f"{who} of a job of {size}",
            "Nodes": f"{len(self._boxes):,}",
            "Constants": f"{len(self._constants):,} ({len(self._contents.data):,} bytes)",
            "Tables": ", ".join(tables) or "none",
        }
        lines = [f"{name:<11}{fact}" for name, fact in facts.items()]
        lines += [
            "",
            *format_graph(self._inputs, self._constants, map(_line, self._boxes), self._outputs),
        ]
        return "\n".join(map(printable, lines))

    def _box(self, node: NodeRecord) -> Box:
        op, pick = self._description.ops[node.op], self._contents.pick
        fields = {name: _shown(item) for name, item in op.fields.items()}
        sides = pick(node.inputs), pick(node.outputs)
        return Box(op.op.rpartition(".")[2], fields, *sides, node.source, node.disable)


def _line(box: Box) -> str:
    call = format_call(box.op, box.fields, box.inputs, box.outputs)
    return f"{call}  # {'disabled; ' * box.disable}{box.source}"


def _shown(item: Any) -> object:
    if isinstance(item, list):
        return tuple(map(_shown, item))
    return next(iter(item.values())) if isinstance(item, dict) else item


def _finite(item: object) -> object:
    if isinstance(item, list):
        return list(map(_finite, item))
    return str(item) if isinstance(item, float) and not math.isfinite(item) else item
