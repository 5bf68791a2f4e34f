"""A model's forward pass as a graph that holds for any call of an export."""

import dataclasses
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from ...core.errors import GraphFileError, InvalidArgumentError, TraceError
from ...core.torch_private import pytree
from ...graph.file.allowed import check_allowed
from ...graph.graph import Graph
from ...graph.ir import Program
from ...ops.aten.op import Aten
from ...ops.support.effects import ANY_COMMIT, RANKS
from ..nn.inputs import is_keyed
from ..tracing.arguments import Call, describe
from ..tracing.captured import Captured
from ..tracing.trace import current_modes, load_capture
from ..tracing.variant import Variant
from .batch_sizes import check_tiny_sizes, for_any_batch, isolated
from .example import ExampleCall
from .key_order import layout_with_order
from .nesting import Layout, layout_of, take_apart

_REFUSED_WRITES = {
    RANKS: "communicates with other ranks",
    **dict.fromkeys(("table", "gradient", ANY_COMMIT), "writes to a table"),
}
_KEPT = "_sparseloom_forward"


class Forward(NamedTuple):
    """The graph holds the model's own weights, so it follows their training."""

    graph: Graph
    arguments: Layout
    result: Layout
    example: dict[str, torch.Tensor]  # the graph's inputs, by their labels


class _Kept:
    """The last capture, with a traced function's guards. It refers to the model, so only the
    model can hold it without keeping itself alive."""

    last: tuple[object, Variant, Forward] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()


def capture_forward(model: torch.nn.Module, arguments: tuple[Any, ...], keep: bool) -> Forward:
    """With `keep`, a later call reuses the capture for as long as the model's state allows."""
    layout, call = layout_of(arguments, "arguments"), ExampleCall(model, arguments)
    if not all(map(_is_whole, call.leaves)):
        raise InvalidArgumentError(
            "the example holds a container of a class of its own; use tuples, lists and dicts"
        )
    kept = vars(model).get(_KEPT) if keep else None
    if not isinstance(kept, _Kept):
        kept = _Kept()
        vars(model).update({_KEPT: kept} if keep else {})
    tensors = [tensor.detach() for _, tensor in take_apart(layout, arguments, "arguments")]
    with _evaluating(model), torch.inference_mode(False), torch.no_grad():
        key = repr(layout), current_modes(), *map(describe, tensors)
        if kept.last and kept.last[0] == key and kept.last[1].fits(tensors):
            return kept.last[2]
        kept.last = None
        forward, captured = _capture(model, call, arguments, layout)
        if keep and captured.fallback is None:
            kept.last = key, Variant(captured, optimize=False), forward
        return forward


@contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        yield
    finally:
        # A module's own `train` may do more than set the flag. Parents come before their children.
        for module, training in modes:
            if module.training != training:
                module.train(training)


def _capture(
    model: torch.nn.Module, call: ExampleCall, arguments: tuple[Any, ...], layout: Layout
) -> tuple[Forward, Captured]:
    found = {name: each.detach() for name, each in take_apart(layout, arguments, "arguments")}
    tensors = list(found.values())
    captured = load_capture()(call, tensors, [model], force=True, for_export=True)
    _refuse_outside_effects(captured.program)
    result_layout = _layout_of_result(captured.result, captured.result_layout)
    program = for_any_batch(captured.program, list(found), captured.condition_places)
    graph = Graph._from_program(_without_folders(program)).optimized()
    try:
        if captured.fallback is not None:
            _check_stateless(graph, call, tensors, captured.fallback.reason)
        graph = check_tiny_sizes(graph, call, found)
        layout = layout_with_order(graph, model, arguments)
    finally:
        captured.undo()  # what those calls of the model have changed
    return Forward(graph, layout, result_layout, found), captured


def _is_whole(leaf: object) -> bool:
    """False for a container that torch does not take apart, if tensors are hidden in it."""
    is_container = isinstance(leaf, (tuple, list, dict))
    return not is_container or not any(take_apart(layout_of(leaf, ""), leaf, ""))


def _layout_of_result(leaves: list[Any], nesting: pytree.TreeSpec) -> Layout:
    filled = [torch.empty(0, dtype=torch.int64) if e is torch.Tensor else e for e in leaves]
    result = pytree.tree_unflatten(filled, nesting)
    for leaf in pytree.tree_leaves(result, is_leaf=_is_torchrecs):
        if _is_torchrecs(leaf):
            raise InvalidArgumentError(
                f"the model's result holds a {type(leaf).__name__}, which an export cannot give; "
                "return its tensors, alone or in tuples, lists and dicts"
            )
    return layout_of(result, "the model's result")


def _is_torchrecs(value: object) -> bool:
    return is_keyed(value) or type(value).__module__.startswith("torchrec.")


def _check_stateless(graph: Graph, call: Call, tensors: list[torch.Tensor], reason: str) -> None:
    """A model may count or time its calls, but an export cannot follow that in its results."""
    first, second = (pytree.tree_leaves(isolated(graph, call, tensors)) for _ in range(2))
    try:
        first, second = ([e for e in each if torch.is_tensor(e)] for each in (first, second))
        torch.testing.assert_close(first, second, equal_nan=True)
    except AssertionError as error:
        raise TraceError(
            f"the model {reason}, and so gives another result on each call, which an export "
            "cannot; do that only while self.training, or keep the state in a buffer"
        ) from error
    warnings.warn(
        f"the model {reason}. The export does not: it always computes what this call did",
        stacklevel=5,
    )


def _refuse_outside_effects(program: Program) -> None:
    for node in program.nodes:
        if isinstance(node.op, Aten):
            try:
                check_allowed(node.op)
            except GraphFileError as error:
                raise GraphFileError(f"at {node.source}: {error}") from error
        written = {resource.partition(":")[0] for resource in node.effects.writes}
        for resource, action in _REFUSED_WRITES.items():
            if resource in written:
                raise TraceError(
                    f"the model {action} at {node.source} ({type(node.op).__name__}), which an "
                    "export cannot; do that only while self.training"
                )
    if program.uses_rank:
        raise TraceError(
            "the model asks for its rank, which an export lacks; do that only while self.training"
        )


def _without_folders(program: Program) -> Program:
    """Keep only file names in the nodes, so that an export does not reveal local paths."""
    nodes = [dataclasses.replace(n, source=os.path.basename(n.source)) for n in program.nodes]
    return dataclasses.replace(program, nodes=tuple(nodes))
