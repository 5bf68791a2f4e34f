"""What the passes must know before they move or share a node: aliasing, effects and autograd."""

from bisect import bisect_right
from collections import defaultdict

import torch

from ...core.effects import Effects
from ...core.torch_private.operators import can_decompose
from ...core.trait import trait_of
from ...ops.aten.arguments import input_indices
from ...ops.aten.op import Aten
from ...ops.optim.dense_step import AdamStep, OptimizerStep, SGDStep
from ...ops.support.effects import MEMORY, ORDER, RANKS
from ..ir import Node, Program, Value

# Values that may share memory form a region, named by one of them. None is the caller's memory.
Region = Value | None

# Nothing moves past these. A check protects the nodes after it, and during a collective other
# ranks may change a table.
_FENCES = frozenset({ORDER, RANKS})


class Memory:
    """Which values may share memory, which nodes write it, and which of it outlives a call."""

    def __init__(self, program: Program) -> None:
        given = (*program.inputs, *program.constants)
        self._parents: dict[Region, Region] = {v: None for v in given if v not in program.fixed}
        for node in program.nodes:
            for source in _aliased_inputs(node):
                for output in node.outputs:
                    if _can_share(node, source, output):
                        self._join(source, output)
        self._writers: dict[Region, list[int]] = defaultdict(list)
        for position, node in enumerate(program.nodes):
            for region in self.written_by(node):
                self._writers[region].append(position)
        self._escaping = {None, *map(self.region, program.outputs)}
        # After `t_` or `resize_`, two equal views of one tensor are no longer interchangeable.
        self.has_stable_shapes = not any(map(_may_reshape, program.nodes))

    def region(self, value: Region) -> Region:
        while value in self._parents:
            value = self._parents[value]
        return value

    def written_by(self, node: Node) -> set[Region]:
        if MEMORY not in node.effects.writes:
            return set()
        if type(node.op) is Aten and node.op.schema.is_mutable:
            return set(map(self.region, _annotated_inputs(node, node.op)))
        return {None, *map(self.region, node.inputs)}

    def is_written(self, value: Value, after: int = -1, before: float = float("inf")) -> bool:
        """Whether a node strictly between two positions may change the value."""
        writers = self._writers.get(self.region(value), [])
        first = bisect_right(writers, after)
        return first < len(writers) and writers[first] < before

    def is_private(self, value: Value) -> bool:
        """Whether the value never changes, and is never seen outside the graph."""
        return self.region(value) not in self._escaping and not self.is_written(value)

    def _join(self, source: Value, output: Value) -> None:
        kept, joined = self.region(source), self.region(output)
        if joined is None:
            kept, joined = joined, kept
        if kept is not joined:
            self._parents[joined] = kept


def is_always_view(node: Node) -> bool:
    """Whether the node never copies. `reshape`, for one, copies when it must."""
    op = node.op
    return type(op) is Aten and op.is_view and not node.effects and not _is_composite(op)


def _is_composite(op: Aten) -> bool:
    """Such an operator may return its input without saying so, as `dropout` does."""
    return bool(can_decompose(op.operator))


def _may_reshape(node: Node) -> bool:
    op = node.op
    return type(op) is Aten and (
        torch.Tag.inplace_view in op.operator.tags
        or any(argument.is_out for argument in op.schema.arguments)
    )


def _annotated_inputs(node: Node, op: Aten) -> list[Value]:
    """The inputs that the operator's schema marks as viewed or written."""
    schema = op.schema.arguments
    given = dict(zip((each.name for each in schema), op.arguments, strict=False))
    given.update(op.keywords)
    marked = tuple(given.get(each.name) for each in schema if each.alias_info)
    return [node.inputs[index] for index in input_indices(marked, ("tensor",))]


def _aliased_inputs(node: Node) -> list[Value]:
    op = node.op
    if type(op) is not Aten or not op.name.startswith("aten."):
        return list(node.inputs)
    if "unsafe_" in op.name or _is_composite(op) or _may_reshape(node):
        return [node.inputs[p] for p in input_indices((op.arguments, op.keywords), ("tensor",))]
    return _annotated_inputs(node, op) if op.is_view else []


def _can_share(node: Node, source: Value, output: Value) -> bool:
    return type(node.op) is Aten or (source.dtype == output.dtype and 0 not in source.shape)


def may_cross(moved: Effects, crossed: Effects) -> bool:
    return not (moved.conflicts_with(crossed) or crossed.writes & _FENCES)


def is_training_step(program: Program) -> bool:
    """Such a program holds its own backward pass."""
    return any(isinstance(node.op, (AdamStep, SGDStep, OptimizerStep)) for node in program.nodes)


def values_under_autograd(program: Program) -> set[Value]:
    """The values through which autograd may reach a parameter or a table when the graph is run.

    Sharing or moving their nodes would change the order in which gradients are added up.
    """
    if is_training_step(program):
        return set()
    found = {value for value, tensor in program.constants.items() if tensor.requires_grad}
    for node in program.nodes:
        if trait_of(node.op).anchored or not found.isdisjoint(node.inputs):
            found.update(v for v in node.outputs if v.dtype.is_floating_point or v.dtype.is_complex)
    return found
