"""Finds the dense weights that a model ties, and checks that a checkpoint gives them one value."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import Any

import torch


def tied_weights(model: torch.nn.Module) -> list[dict[str, torch.Tensor]]:
    """Each group of parameters and buffers that are the same memory, by their keys."""
    groups: dict[Hashable, dict[str, torch.Tensor]] = defaultdict(dict)
    for key, weight in itertools.chain(
        model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False)
    ):
        groups[_memory_of(weight)][key] = weight
    return [group for group in groups.values() if len(group) > 1]


def have_one_value(group: Mapping[str, torch.Tensor], given: Mapping[str, Any]) -> bool:
    """Whether those of a group that are given would all write the same."""
    values = [
        _in_memory_order(given[key], weight)
        for key, weight in group.items()
        if isinstance(given.get(key), torch.Tensor)
    ]
    # As bytes, so that NaN equals itself.
    contents = (each.reshape(-1).contiguous().view(torch.uint8) for each in values)
    return all(itertools.starmap(torch.equal, itertools.pairwise(contents)))


def _has_address(weight: torch.Tensor) -> bool:
    """Lazy, sharded, sparse, empty and meta tensors have none."""
    is_plain = type(weight) in (torch.Tensor, torch.nn.Parameter) and weight.layout == torch.strided
    return is_plain and weight.data_ptr() != 0


def _memory_of(weight: torch.Tensor) -> Hashable:
    if not _has_address(weight):
        return id(weight)
    ordered = _in_memory_order(weight.detach(), weight)
    return weight.device, weight.data_ptr(), ordered.shape, ordered.stride()


def _in_memory_order(value: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """So that a weight and its transpose are alike."""
    if not _has_address(weight) or value.shape != weight.shape:
        return value
    return value.permute(sorted(range(weight.ndim), key=weight.stride, reverse=True))
