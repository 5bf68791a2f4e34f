"""Drops the copy of each dense gradient, which autograd makes only while it is being recorded."""

import math
from dataclasses import replace

import torch

from ...core.effects import Effects
from ...ops.aten.op import Aten
from ..ir import Node, Program, Value
from .aliasing import Memory, is_training_step

_CONTIGUOUS = Aten("aten.contiguous.default", (("tensor", 0),))


def reuse_gradients(program: Program) -> Program:
    """A copy into a new contiguous tensor takes over its source, if nothing else needs that."""
    memory, nodes = Memory(program), list(program.nodes)
    # In any other program, the caller's autograd may have saved the source.
    if not (memory.has_stable_shapes and is_training_step(program)):
        return program
    maker = {value: node for node in nodes for value in node.outputs}
    last_use = {memory.region(v): place for place, node in enumerate(nodes) for v in node.inputs}
    # Only torch's own operators are known to give memory that is new in each call, and keep none.
    others = (v for node in nodes if not _is_torchs(node) for v in node.inputs + node.outputs)
    taken = set(
        map(memory.region, [*program.inputs, *program.constants, *program.outputs, *others])
    )
    # A part of its memory would not lie where a copy does.
    taken.update(memory.region(v) for v in maker if _size(v) != _size(memory.region(v)))
    for place, node in enumerate(nodes):
        if not _is_torchs(node, "copy_.default") or len(node.inputs) != 2:
            continue
        target, source = node.inputs
        region = memory.region(source)
        if (
            region not in taken
            and last_use[region] == place
            and target.spec == source.spec
            and target in maker
            and _makes_plain_room(maker[target])
            and sum(target in each.inputs for each in nodes) + (target in program.outputs) == 1
        ):
            nodes[place] = replace(node, op=_CONTIGUOUS, inputs=(source,), effects=Effects())
    return replace(program, nodes=tuple(nodes))


def _size(value: Value | None) -> int:
    """0 if it is not known."""
    return math.prod(size if type(size) is int else 0 for size in value.shape) if value else 0


def _is_torchs(node: Node, name: str = "") -> bool:
    return type(node.op) is Aten and node.op.name.startswith(f"aten.{name}") and not node.origins


def _makes_plain_room(node: Node) -> bool:
    """Unlike a copy, `contiguous` keeps a lazy conjugation, and a lone element's stride."""
    if not (isinstance(node.op, Aten) and _is_torchs(node, "new_empty_strided.default")):
        return False
    (room,) = node.outputs
    if _size(room) < 2 or room.dtype.is_complex:
        return False
    sizes = [int(size or 0) for size in room.shape]
    return node.op.arguments[2:] == (("list", *torch.empty(sizes, device="meta").stride()),)
