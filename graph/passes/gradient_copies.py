"""Drops the copy of each dense gradient, which autograd makes only while it is being recorded."""

from dataclasses import replace

import torch

from ...core.effects import Effects
from ...ops.aten.op import Aten
from ..ir import Node, Program
from .aliasing import Memory, values_under_autograd

_CONTIGUOUS = Aten("aten.contiguous.default", (("tensor", 0),))


def reuse_gradients(program: Program) -> Program:
    """A copy into a new contiguous tensor takes over its source, if nothing else needs that."""
    memory, pinned, nodes = Memory(program), values_under_autograd(program), list(program.nodes)
    if not memory.has_stable_shapes:
        return program
    maker = {value: node for node in nodes for value in node.outputs}
    last_use = {memory.region(v): place for place, node in enumerate(nodes) for v in node.inputs}
    # Only torch's own operators are known to give memory that is new in each call, and keep none.
    not_new = {*program.inputs, *program.constants, *program.outputs}
    not_new.update(v for node in nodes if not _is_torchs(node) for v in node.inputs + node.outputs)
    taken = set(map(memory.region, not_new))
    for place, node in enumerate(nodes):
        if not _is_torchs(node, "copy_.default") or len(node.inputs) != 2:
            continue
        target, source = node.inputs
        region = memory.region(source)
        if (
            region not in taken
            and last_use[region] == place
            and source not in pinned
            and target.spec == source.spec
            and target in maker
            and _makes_contiguous_room(maker[target])
            and sum(target in each.inputs for each in nodes) + (target in program.outputs) == 1
        ):
            nodes[place] = replace(node, op=_CONTIGUOUS, inputs=(source,), effects=Effects())
    return replace(program, nodes=tuple(nodes))


def _is_torchs(node: Node, name: str = "") -> bool:
    return type(node.op) is Aten and node.op.name.startswith(f"aten.{name}") and not node.origins


def _makes_contiguous_room(node: Node) -> bool:
    if not (isinstance(node.op, Aten) and _is_torchs(node, "new_empty_strided.default")):
        return False
    shape = node.outputs[0].shape
    if not all(type(size) is int for size in shape):
        return False
    return node.op.arguments[2:] == (("list", *torch.empty(shape, device="meta").stride()),)
