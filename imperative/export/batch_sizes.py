"""Makes sure that a captured forward pass holds at every batch size and length that it takes."""

import contextlib
import dataclasses
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...core.errors import TraceError
from ...core.limits import MAX_IDS_PER_CALL
from ...core.torch_private import pytree
from ...core.torch_private.autograd import version_of
from ...graph.graph import Graph
from ...graph.ir import Program
from ...ops.aten.arguments import Template
from ...ops.aten.guards import RequireSizes
from .example import first_rows

_MIRRORED = {"eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}
_SIGNS = {"ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
# "This size is not 0 or 1". torch asks that of derived sizes, only to work out strides.
_NOT_TINY = {("ne", 0), ("ne", 1), ("gt", 0), ("gt", 1), ("ge", 0), ("ge", 1), ("ge", 2)}
# An open-ended slice compares sizes with the largest integer.
_UNREACHED_SIZE = 2**31 - 1

COMPARISONS = 30

_Call = Callable[[list[torch.Tensor]], Any]
_Size = tuple[int, int, int]  # an input's place, an axis and its size


def for_any_batch(
    program: Program, labels: Sequence[str], places: Mapping[Template, str]
) -> Program:
    """Drop what the size check says about 0 and 1, and refuse its other bounds on a first axis."""
    check, *nodes = program.nodes
    assert isinstance(check.op, RequireSizes)
    shapes = check.op.description[: check.op.description.rfind("]") + 1]
    kept = [each for each in check.op.condition[1:] if not _is_idle(_as_bound(each))]
    if ties := [each for each in kept if _tied_input(each) is not None]:
        tie = next((each for each in places if each in ties), ties[0])
        where = f" at {places[tie]}" if places.get(tie) else ""
        raise TraceError(
            f"the model is tied to the example's batch size, the first axis of "
            f"{labels[_tied_input(tie) or 0]}{where}: it needs {check.op.description}. Use "
            "x.shape[0] in place of len(x) or int(...), do not branch on it, keep inputs of a "
            "fixed size as buffers, and give an example of two rows or more"
        )
    for relation, size, number in filter(None, map(_as_bound, kept)):
        if relation != "eq" and size[0] == "size" and size[1] < len(labels):
            shapes += f", axis {size[2]} of {labels[size[1]]} {_SIGNS[relation]} {number}"
    relaxed = dataclasses.replace(check, op=RequireSizes(("all", *kept), shapes))
    return dataclasses.replace(program, nodes=(relaxed, *nodes))


def _is_idle(bound: tuple[str, Template, int] | None) -> bool:
    return bound is not None and ((bound[0], bound[2]) in _NOT_TINY or bound[2] >= _UNREACHED_SIZE)


def _tied_input(condition: Template) -> int | None:
    """The input whose first axis the condition bounds, other than by the limit of any call."""
    bound = _as_bound(condition)
    if bound is None or bound[1][0] == "mod" or (bound[0], bound[2]) == ("le", MAX_IDS_PER_CALL):
        return None
    return next(_inputs_sized_by_first_axis(bound[1]), None)


def check_tiny_sizes(graph: Graph, call: _Call, tensors: Mapping[str, torch.Tensor]) -> Graph:
    """Compare model and graph where a size is 0 or 1. A capture assumes 2 or more.

    A branch that it missed is an error for a dense batch. Otherwise the graph refuses that size.
    """
    whole, special = list(tensors.values()), []
    is_even = len({len(tensor) for tensor in whole if tensor.ndim}) == 1
    has_batch = is_even
    for rows in (1, 0):
        if is_even:
            few = [tensor[:rows] if tensor.ndim else tensor for tensor in whole]
            if difference := _lasting_difference(graph, call, few):
                _refuse_if_unlike(graph, call, whole)
                raise TraceError(
                    f"the model does something else for a batch of {rows} than for larger ones, "
                    "which one graph cannot; remove that special case "
                    f"({difference.splitlines()[0]})"
                )
        if (cut := first_rows(tensors, rows)) is not None:
            (few, place), has_batch = cut, True
            if _lasting_difference(graph, call, few):
                special.append((place, 0, len(few[place])))
    special += _special_lengths(graph, call, whole, first_axis=int(has_batch))
    return _refusing(graph, list(dict.fromkeys(special)), list(tensors)) if special else graph


def _refuse_if_unlike(graph: Graph, call: _Call, example: list[torch.Tensor]) -> None:
    if difference := _lasting_difference(graph, call, example):
        raise TraceError(
            "the graph does not give the model's result for the example itself "
            f"({difference.splitlines()[0]}). That happens where a fused layer of torch's, such "
            "as a transformer's, runs under autocast; run it with autocast off"
        )


def _special_lengths(
    graph: Graph, call: _Call, tensors: list[torch.Tensor], first_axis: int
) -> Iterator[_Size]:
    by_size: dict[int, list[tuple[int, int]]] = {}
    for place, tensor in enumerate(tensors):
        for axis, size in enumerate(tensor.shape):
            if axis >= first_axis and size > 1:
                by_size.setdefault(size, []).append((place, axis))
    # Axes of one size may have to stay equal, as those of ids and their mask do.
    choices = [[each] for axes in by_size.values() for each in axes]
    choices += [axes for axes in by_size.values() if len(axes) > 1]
    refused: set[_Size] = set()
    for axes, length in itertools.product(choices, (1, 0)):
        short = list(tensors)
        for place, axis in axes:
            short[place] = short[place].narrow(axis, 0, length)
        try:
            isolated(graph, lambda given: graph(*given), short)
        except Exception:  # the graph is loud about this length already
            continue
        sizes = {(place, axis, length) for place, axis in axes}
        if not sizes & refused and _lasting_difference(graph, call, short):
            refused |= sizes
            yield from sorted(sizes)


def _refusing(graph: Graph, sizes: list[_Size], labels: Sequence[str]) -> Graph:
    words = " or ".join(f"axis {axis} of {labels[place]} is {n}" for place, axis, n in sizes)
    warnings.warn(
        f"the model does something else where {words}, which one graph cannot. The export raises "
        "an error for such inputs; remove that special case, such as a squeeze() with no axis",
        stacklevel=6,
    )
    check, *nodes = graph._program.nodes
    assert isinstance(check.op, RequireSizes)
    conditions = [("ne", ("size", place, axis), n) for place, axis, n in sizes]
    op = RequireSizes(
        (*check.op.condition, *conditions), f"{check.op.description}, except where {words}"
    )
    nodes.insert(0, dataclasses.replace(check, op=op))
    return Graph._from_program(dataclasses.replace(graph._program, nodes=tuple(nodes)))


def _lasting_difference(graph: Graph, call: _Call, few: list[torch.Tensor]) -> str:
    """Another process may update a row between the two calls, but hardly each time."""
    differences = (_difference(graph, call, few) for _ in range(COMPARISONS))
    found = list(itertools.takewhile(bool, differences))
    return found[0] if len(found) == COMPARISONS else ""


def _difference(graph: Graph, call: _Call, few: list[torch.Tensor]) -> str:
    has_values = all(tensor.numel() for tensor in few)
    try:
        # torch 2.11's fused attention kills the process if the empty size is that of the heads.
        with contextlib.nullcontext() if has_values else sdpa_kernel(SDPBackend.MATH):
            leaves = pytree.tree_leaves(isolated(graph, call, few))
    except Exception:  # the model itself does not take such a batch
        return ""
    try:
        replayed = isolated(graph, lambda given: graph(*given), few)
        expected = tuple(leaf for leaf in leaves if isinstance(leaf, torch.Tensor))
        if not has_values and len(expected) < len(replayed):
            # torch's attention gives None for the weights of an empty batch.
            replayed, expected = (
                tuple(e for e in own if e.numel()) for own in (replayed, expected)
            )
        for found, wanted in zip(replayed, expected, strict=True):
            tolerance = 0.05 if wanted.element_size() < 4 else 1e-3
            tolerance *= wanted.is_floating_point() or wanted.is_complex()
            torch.testing.assert_close(
                found, wanted, rtol=tolerance, atol=tolerance, equal_nan=True
            )
    except (AssertionError, RuntimeError, IndexError, ValueError) as error:
        return str(error) or repr(error)
    return ""


def isolated(graph: Graph, call: _Call, tensors: Sequence[torch.Tensor]) -> Any:
    """Call without a lasting change to the arguments, the buffers or the random generator."""
    buffers = [each for each in graph._program.constants.values() if not each.requires_grad]
    saved = [(each, each.clone()) for each in buffers if not each.is_inference()]
    versions = [version_of(each) for each, _ in saved]
    devices = list({tensor.device for tensor in tensors if tensor.is_cuda})
    try:
        with torch.random.fork_rng(devices):
            result = call([tensor.clone() for tensor in tensors])
        return pytree.tree_map_only(torch.Tensor, torch.clone, result)
    finally:
        for (buffer, copy), version in zip(saved, versions, strict=True):
            if version_of(buffer) != version:
                buffer.copy_(copy)


def _as_bound(condition: Template) -> tuple[str, Template, int] | None:
    """For a comparison of a size with a number: the relation, the size and the number."""
    if condition[0] in _MIRRORED:
        relation, left, right = condition
        if isinstance(right, int):
            return relation, left, right
        if isinstance(left, int):
            return _MIRRORED[relation], right, left
    return None


def _inputs_sized_by_first_axis(size: Template) -> Iterator[int]:
    if isinstance(size, tuple):
        if size[0] == "size" and size[2] == 0:
            yield size[1]
        for operand in size[1:]:
            yield from _inputs_sized_by_first_axis(operand)
