"""Runs a graph's nodes in order: node by node, or as one generated function."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ..core import profiling
from ..core.dispatch import emit
from ..core.errors import InvalidArgumentError
from ..core.trait import trait_of
from .ir import Node, Program, Value, can_be_disabled
from .passes.aliasing import Memory, is_always_view

Runner = Callable[..., tuple[Any, ...]]


def execute(
    nodes: Sequence[Node], bound: Mapping[Value, Any], outputs: Sequence[Value]
) -> tuple[Any, ...]:
    """Pass each node to the current interpreter. The values may be tensors or graph values."""
    known = dict(bound)
    for node in nodes:
        try:
            results = _run_node(node, *[known[value] for value in node.inputs])
        except Exception as error:
            error.add_note(f"while running the graph node {node}")
            raise
        known.update(zip(node.outputs, results, strict=True))
    return tuple(known[value] for value in outputs)


def _run_node(node: Node, *inputs: Any) -> tuple[Any, ...]:
    if node.disable:
        return trait_of(node.op).run_disabled(node.op, inputs)
    # Not `apply`: an op that its own lowering kept as a node must not be lowered a second time.
    results = emit(node.op, *inputs)
    if len(results) != len(node.outputs):
        raise InvalidArgumentError(
            f"{node.op!r} gave {len(results)} outputs where its inference rule gave "
            f"{len(node.outputs)}; make the two rules agree, and test them with check_op"
        )
    return results


class Compiled:
    """A program as a function with one line for each node. No text from a file gets into it.

    With `is_serving` it takes no gradients, and makes views of constants only once.
    """

    def __init__(self, program: Program, is_serving: bool = False) -> None:
        self._program, early = program, _views_of_constants(program) if is_serving else []
        self._nodes = [*early, *(node for node in program.nodes if node not in early)]
        kept = {*program.constants, *(value for node in early for value in node.outputs)}
        names: dict[Value, str] = {}

        def listed(values: Iterable[Value]) -> str:
            return "".join(f"{names.setdefault(value, f'v{len(names)}')}, " for value in values)

        scope: dict[str, Any] = {}
        lines = []
        for number, node in enumerate(self._nodes):
            scope[f"f{number}"] = _function_for(node, is_serving)
            freed = listed(value for value in node.frees if value not in kept)
            call = f"({listed(node.outputs)}) = f{number}({listed(node.inputs)})"
            lines.append(f"{call}; del {freed}" if freed else call)
        source = [
            f"def bind({listed(program.constants)}):",
            *(f" {line}" for line in lines[: len(early)]),
            f" def run({listed(program.inputs)}):",
            *(f"  {line}" for line in lines[len(early) :]),
            f"  return ({listed(program.outputs)})",
            " return run",
        ]
        exec(compile("\n".join(source), "<sparseloom graph>", "exec"), scope)
        self._bind = scope.pop("bind")

    def with_constants(self, constants: Mapping[Value, Any]) -> Runner:
        """A function of tensors, which trusts them to fit."""
        program, nodes = self._program, self._nodes
        body: Runner = self._bind(*[constants[value] for value in program.constants])

        def run(*tensors: Any) -> tuple[Any, ...]:
            if profiling.recording is not None:
                bound = {**constants, **dict(zip(program.inputs, tensors, strict=True))}
                return execute(program.nodes, bound, program.outputs)
            try:
                return body(*tensors)
            except Exception as error:
                inner = error.__traceback__ and error.__traceback__.tb_next
                if inner is not None and 3 <= inner.tb_lineno < len(nodes) + 3:
                    error.add_note(f"while running the graph node {nodes[inner.tb_lineno - 3]}")
                raise

        return run


def _function_for(node: Node, is_serving: bool) -> Runner:
    trait = trait_of(node.op)
    prepare = (is_serving and trait.serving_rule) or trait.function_rule
    if prepare is None or can_be_disabled(node):
        return functools.partial(_run_node, node)
    function: Runner = prepare(node.op)
    return function


def _views_of_constants(program: Program) -> list[Node]:
    """The nodes that only make views of constants, as `nn.Linear` transposes its weight."""
    if not Memory(program).has_stable_shapes:
        return []
    known, found = set(program.constants), []
    for node in program.nodes:
        is_inner = {*node.outputs}.isdisjoint(program.outputs)
        if is_always_view(node) and is_inner and known.issuperset(node.inputs):
            known.update(node.outputs)
            found.append(node)
    return found
