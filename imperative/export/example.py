"""An export's example: the model's call on other tensors, and those tensors with fewer rows."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ...core.torch_private import pytree
from ..nn.inputs import is_keyed, offsets_from
from ..tracing.arguments import Call
from .keyed import LENGTHS_LABEL, keyed_like


class ExampleCall(Call):
    """The model's call, as a function of the tensors that `take_apart` finds in the arguments."""

    def __init__(self, model: torch.nn.Module, arguments: tuple[Any, ...]) -> None:
        super().__init__(model, *pytree.tree_flatten(arguments, is_leaf=is_keyed))

    def __call__(self, tensors: Sequence[torch.Tensor]) -> Any:
        given = iter(tensors)
        filled = [
            next(given) if torch.is_tensor(e) else keyed_like(e, given) if is_keyed(e) else e
            for e in self.leaves
        ]
        return self.function(*pytree.tree_unflatten(filled, self._layout))


def first_rows(
    tensors: Mapping[str, torch.Tensor], rows: int
) -> tuple[list[torch.Tensor], int] | None:
    """Cut a ragged example to its first samples, or give None if it is not clear which those are.

    Also gives the place of a tensor whose first axis follows the batch size.
    """
    whole = list(tensors.values())
    few = [tensor[:rows] if tensor.ndim else tensor for tensor in whole]
    lengths, ragged = {}, {}  # by the place of offsets or of keyed lengths
    for place, label in enumerate(tensors):
        is_keyed_part = label.endswith(LENGTHS_LABEL)
        if is_keyed_part or (place and _are_bags(whole[place - 1], whole[place])):
            lengths[place] = whole[place].T if is_keyed_part else whole[place].diff()
            after = whole[place + 1 : place + 2]
            has_weights = any(
                e.is_floating_point() and e.shape == whole[place - 1].shape for e in after
            )
            ragged[place] = [place - 1, place + 1][: 1 + has_weights]
    taken = {*lengths, *itertools.chain(*ragged.values())}
    sizes = {len(each) for place, each in enumerate(whole) if each.ndim and place not in taken}
    size = min(sizes or {each.shape[-1] for each in lengths.values()}, default=0)
    if not lengths or not size or len(sizes) > 1 or any(e.numel() % size for e in lengths.values()):
        return None
    for place, own in lengths.items():
        by_feature = own.reshape(-1, size)
        is_kept = (torch.arange(size, device=own.device) < rows).expand_as(by_feature)
        for each in ragged[place]:
            few[each] = whole[each][is_kept.flatten().repeat_interleave(own.flatten())]
        if own.ndim == 1:
            few[place] = offsets_from(by_feature[:, :rows].flatten()).to(own.dtype)
    return few, min(lengths)


def _are_bags(values: torch.Tensor, offsets: torch.Tensor) -> bool:
    return (
        values.ndim == offsets.ndim == 1
        and offsets.dtype in (torch.int32, torch.int64)
        and offsets[:1].tolist() + offsets[-1:].tolist() == [0, len(values)]
        and bool((offsets.diff() >= 0).all())
    )
