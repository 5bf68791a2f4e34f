"""Finds the dicts and keyed batches whose order a model reads, as `cat(batch.values())` does.

A graph takes its inputs in the example's order, so for those it must refuse any other.
"""

from collections.abc import Iterator
from typing import Any

import torch

from ...core.torch_private import pytree
from ...graph.graph import Graph
from ..nn.inputs import is_keyed
from .batch_sizes import COMPARISONS, isolated
from .example import ExampleCall
from .keyed import keyed_like, keyed_tensors
from .nesting import Layout, layout_of, take_apart


def layout_with_order(graph: Graph, model: torch.nn.Module, arguments: tuple[Any, ...]) -> Layout:
    """The arguments' layout, with each container marked whose order changes the result."""

    def result_for(container: Any, other: Any) -> dict[str, torch.Tensor]:
        leaves, nesting = pytree.tree_flatten(
            arguments, is_leaf=lambda each: each is container or is_keyed(each)
        )
        given = pytree.tree_unflatten([other if e is container else e for e in leaves], nesting)
        result = isolated(graph, ExampleCall(model, given), list(_tensors_in(given).values()))
        return _tensors_in(result)

    def agree(container: Any, first: Any, second: Any) -> bool:
        try:
            expected = result_for(container, first)
        except Exception:  # values that the model does not take show nothing
            return True
        try:
            torch.testing.assert_close(result_for(container, second), expected, equal_nan=True)
        except Exception:  # also if the model does not take that order
            return False
        return True

    def ignores_order(container: Any) -> bool:
        # Another process may update a row between the two calls, but hardly each time.
        return all(
            any(agree(container, sample, other) for _ in range(COMPARISONS))
            for sample in _samples(container)
            for other in _reorderings(sample)
        )

    ordered = [each for each in _containers_in(arguments) if not ignores_order(each)]
    return layout_of(arguments, "arguments", ordered)


def _tensors_in(nested: Any) -> dict[str, torch.Tensor]:
    return {
        label: tensor.detach() for label, tensor in take_apart(layout_of(nested, ""), nested, "")
    }


def _containers_in(nested: Any) -> Iterator[Any]:
    if (is_keyed(nested) or isinstance(nested, dict)) and len(nested.keys()) > 1:
        yield nested
    if isinstance(nested, (tuple, list, dict)):
        for item in nested.values() if isinstance(nested, dict) else nested:
            yield from _containers_in(item)


def _samples(container: Any) -> Iterator[Any]:
    """An example may have the same values under each key, such as zeros, which hides the order."""
    yield container
    if not is_keyed(container):
        shifted = container.copy()
        for place, (key, item) in enumerate(container.items()):
            if torch.is_tensor(item) and item.dtype != torch.bool:
                shifted[key] = item + place
        yield shifted


def _reorderings(container: Any) -> Iterator[Any]:
    """A swap and a rotation, of which every other order is a product."""
    first, second, *rest = container.keys()
    for keys in dict.fromkeys([(second, first, *rest), (second, *rest, first)]):
        if is_keyed(container):
            yield keyed_like(container, iter(keyed_tensors(container, keys, "").values()), keys)
        else:
            other = container.copy()
            for key in keys:
                other[key] = other.pop(key)
            yield other
