"""A model's forward pass as a graph that holds for any call of an export."""

import copy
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
    """The graph may hold the model's own weights, and then follows their training."""

    graph: Graph
    arguments: Layout
    result: Layout
    example: dict[str, torch.Tensor]  # the graph's inputs, by their labels


class _Kept:
    """The last capture, with a traced function's guards. It refers to the model, so only the
    model can hold it without keeping itself alive."""

    last: tuple[object, Variant, Forward, Captured] | None = None

    def reusable(self, key: object, tensors: list[torch.Tensor]) -> tuple[Forward, Captured] | None:
        if self.last is not None:
            known, variant, forward, captured = self.last
            if known == (key, _strides(captured)) and variant.fits(tensors):
                return forward, captured
        self.last = None
        return None

    def keep(self, key: object, forward: Forward, captured: Captured) -> None:
        # The checks call the model, and only a new capture can undo what such calls change.
        if not (captured.fallback or captured.counts or captured.before or captured.after):
            variant = Variant(captured, optimize=False)
            self.last = (key, _strides(captured)), variant, forward, captured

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
    example = {name: each.detach() for name, each in take_apart(layout, arguments, "arguments")}
    tensors = list(example.values())
    with _evaluating(model), torch.inference_mode(False), torch.no_grad():
        # A shallow copy of the model has the same `kept`.
        key = id(model), repr(layout), current_modes(), *map(describe, tensors)
        reused = kept.reusable(key, tensors)
        forward, captured = reused or _capture(model, call, example, layout)
        try:
            checked = _checked(forward._replace(example=example), captured, call, model, arguments)
        finally:
            if not reused:
                captured.undo()  # what those calls of the model have changed
        if keep and not reused:
            kept.keep(key, forward, captured)
        if any(type(each).train is not torch.nn.Module.train for each in model.modules()):
            return checked._replace(graph=_with_copied_weights(checked.graph))
        return checked


def _strides(captured: Captured) -> list[tuple[int, ...]]:
    """A graph's views hold for these alone."""
    return [each.stride() for each in captured.program.constants.values()]


def _with_copied_weights(graph: Graph) -> Graph:
    """A module's own `train` may change them, as one that merges a LoRA update in `eval` does."""
    constants = graph._program.constants
    copies = copy.deepcopy([each.detach() for each in constants.values()])
    copied = dict(zip(constants, copies, strict=True))
    return Graph._from_program(dataclasses.replace(graph._program, constants=copied))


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
    model: torch.nn.Module, call: ExampleCall, example: dict[str, torch.Tensor], layout: Layout
) -> tuple[Forward, Captured]:
    captured = load_capture()(call, list(example.values()), [model], force=True, for_export=True)
    _refuse_outside_effects(captured.program)
    result_layout = _layout_of_result(captured.result, captured.result_layout)
    program = for_any_batch(captured.program, list(example), captured.condition_places)
    graph = Graph._from_program(_without_folders(program)).optimized()
    return Forward(graph, layout, result_layout, example), captured


def _checked(
    forward: Forward,
    captured: Captured,
    call: ExampleCall,
    model: torch.nn.Module,
    arguments: tuple[Any, ...],
) -> Forward:
    """For each export, since these compare results, and an untrained model's may all be zeros."""
    graph, example = forward.graph, forward.example
    if captured.fallback is not None:
        _check_stateless(graph, call, list(example.values()), captured.fallback.reason)
    graph = check_tiny_sizes(graph, call, example)
    return forward._replace(graph=graph, arguments=layout_with_order(graph, model, arguments))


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
