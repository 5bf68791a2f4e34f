"""Notices a loader that writes a batch over one that `prefetch` has taken and not yet yielded."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from ...core.errors import InvalidArgumentError
from ...core.torch_private.pytree import tree_leaves


class Contents:
    """Where a batch's tensors and arrays lie, and copies of those that may be overwritten.

    Those are the ones whose memory a waiting batch has too. Given `read_ids`, they are all, and so
    are the ids that it returns, which may come from a list or from an object that hides them.
    """

    def __init__(
        self,
        parts: Any,
        waiting: Iterable["Contents"],
        read_ids: Callable[[], list[torch.Tensor]] | None,
    ) -> None:
        self._read_ids: Callable[[], list[torch.Tensor]] = read_ids or list
        self._ids = list(map(_copy_of, self._read_ids()))
        found = [(start, each) for each in tree_leaves(parts) if (start := _start_of(each))]
        self._starts = {start for start, _ in found}
        shared = set().union(*(self._starts & each._starts for each in waiting))
        suspects = {id(each): each for start, each in found if read_ids or start in shared}
        self._copies = [(each, _copy_of(each)) for each in suspects.values()]

    def require_unchanged(self) -> None:
        pairs = [*self._copies, *zip(self._read_ids(), self._ids, strict=False)]
        if not all(_is_like(*pair) for pair in pairs):
            raise InvalidArgumentError(
                "a batch was overwritten before its turn, since prefetch takes several ahead; "
                "have the loader yield a copy of its buffer, or pass depth=0"
            )


def _start_of(leaf: Any) -> int:
    if type(leaf) is torch.Tensor and leaf.layout is torch.strided and not leaf.is_nested:
        return leaf.data_ptr()
    return leaf.ctypes.data if type(leaf) is np.ndarray else 0


def _copy_of(leaf: Any) -> Any:
    return leaf.detach().clone() if type(leaf) is torch.Tensor else leaf.tobytes()


def _is_like(leaf: Any, copy: Any) -> bool:
    if type(leaf) is np.ndarray:
        return bool(leaf.tobytes() == copy)
    if torch.equal(leaf, copy):
        return True
    return leaf.shape == copy.shape and bool(((leaf == copy) | copy.isnan()).all())
