"""Differentiates a program by adding the nodes that its ops' backward rules make."""

from collections.abc import Sequence

from ..core.dispatch import apply, emit
from ..core.errors import MissingRuleError
from ..core.trait import trait_of
from ..ops.aten.op import Aten
from ..ops.support.effects import MEMORY
from .ir import Node, Program, Value

_ADD = Aten("aten.add.Tensor", (("tensor", 0), ("tensor", 1)))
_ZEROS_LIKE = Aten("aten.zeros_like.default", (("tensor", 0),))


def is_floating(value: Value) -> bool:
    return value.dtype.is_floating_point


def add_gradient_nodes(
    program: Program, given: dict[Value, Value], output_grads: Sequence[Value]
) -> list[Value]:
    """Inside a graph's block: copy the program's nodes, then add its backward pass.

    `given` has this graph's value for each of the program's inputs and constants. Returns the
    gradient of each floating input.
    """
    sources = [value for value in program.inputs if is_floating(value)]
    # A loaded constant never requires a gradient, but an empty one is still an anchor.
    trained = [
        value
        for value, tensor in program.constants.items()
        if tensor.requires_grad or (is_floating(value) and tensor.shape == (0,))
    ]
    known, varying = dict(given), {*sources, *trained}
    path: list[Node] = []
    for node in program.nodes:
        inputs = [known[value] for value in node.inputs]
        known.update(zip(node.outputs, emit(node.op, *inputs), strict=True))
        if varying.intersection(node.inputs):
            if MEMORY in node.effects.writes:
                raise MissingRuleError(f"a node that works in place has no gradient graph: {node}")
            varying.update(filter(is_floating, node.outputs))
            path.append(node)

    grads: dict[Value, Value] = {}

    def add(value: Value, grad: Value) -> None:
        grads[value] = apply(_ADD, grads[value], grad)[0] if value in grads else grad

    def total(value: Value) -> Value:
        return grads.get(value) or apply(_ZEROS_LIKE, known[value])[0]

    for value, grad in zip(filter(is_floating, program.outputs), output_grads, strict=True):
        add(value, grad)
    for node in reversed(path):
        if grads.keys() & node.outputs:
            get = grads.get if trait_of(node.op).skips_unused else total
            incoming = tuple(get(value) if is_floating(value) else None for value in node.outputs)
            ins, outs = (tuple(map(known.get, side)) for side in (node.inputs, node.outputs))
            outgoing = trait_of(node.op).gradients(node.op, ins, outs, incoming)
            for value, grad in zip(node.inputs, outgoing, strict=True):
                if grad is not None and value in varying:
                    add(value, grad)
    return [total(value) for value in sources]
