"""A layer of a mapped table: rows and their index. `kernels/layers.py` reads it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...core.checks import check_int
from ...core.errors import InvalidArgumentError
from ...core.memory.headroom import require_memory
from ...core.native.arrays import Words, address, packed
from ..kernels.layers import MASK, index_entries
from .stored_rows import StoredRows

Index = NDArray[np.uint32]


def index_slots(entries: int) -> int:
    return entries + entries // 2 + 1


def _words(ids: Words, index: Index, *others: NDArray[Any] | None) -> list[int]:
    """`others` are the rows, the scales and the marks of erased ids."""
    mask = (1 << len(ids).bit_length()) - 1
    return [*map(address, (ids, *others, index)), len(index), mask, len(ids)]


def build_index(ids: Words, count: int | None = None) -> Index:
    """With room for all `ids`, of which it has the first `count`."""
    check_int("the rows of an exported table", len(ids), 0, 2**32 - 1)
    require_memory(4 * index_slots(len(ids)), f"the index of {len(ids):,} rows")
    index = np.zeros(index_slots(len(ids)), np.uint32)
    layer = packed(_words(ids, index, None, None, None))
    index_entries(layer.address, 0, len(ids) if count is None else count, 0)
    return index


class Layer:
    def __init__(
        self, stored: StoredRows, index: Index, is_erased: NDArray[np.bool_] | None = None
    ) -> None:
        if index.dtype != np.uint32 or index.shape != (index_slots(len(stored.ids)),):
            raise InvalidArgumentError(f"the index is not one of {len(stored.ids):,} rows")
        self.stored, self.index, self.is_erased = stored, index, is_erased
        self.words = packed(_words(stored.ids, index, stored.rows, stored.scales, is_erased))


class Overlay(Layer):
    """Entries are only added at the end, and count once they are in the index."""

    is_erased: NDArray[np.bool_]

    def __init__(self, like: StoredRows, room: int = 0, earlier: "Overlay | None" = None) -> None:
        """It takes over the entries of `earlier` that no later ones have replaced."""
        kept = np.empty(0, np.int64) if earlier is None else earlier.indexed()
        self.used, size = len(kept), 2 * len(kept) + room
        sources = [*like[:4], np.empty(0, np.bool_)] if earlier is None else earlier._arrays()
        require_memory(size * (like.rows.itemsize * like.rows.shape[1] + 21), "a delta's rows")
        arrays: list[Any] = [
            None if each is None else np.empty((size, *each.shape[1:]), each.dtype)
            for each in sources
        ]
        for source, target in zip(sources, arrays, strict=True):
            if source is not None:
                source.take(kept, 0, target[: self.used], "clip")
        super().__init__(StoredRows(*arrays[:4]), build_index(arrays[0], self.used), arrays[4])

    def indexed(self) -> Words:
        slots: Words = self.index[self.index != 0].astype(np.int64)
        return (slots & int(self.words[MASK])) - 1

    def with_entries(self, delta: StoredRows) -> tuple["Overlay", int]:
        """Itself or a larger one, with the delta after `used`, and where that ends.

        Lookups see no change.
        """
        count = len(delta.ids) + len(delta.erased)
        has_room = self.used + count <= len(self.stored.ids)
        own = self if has_room else Overlay(self.stored, 2 * count, self)
        middle, stop = own.used + len(delta.ids), own.used + count
        for target, source in zip(own._arrays(), (*delta[:4], False), strict=True):
            if target is not None:
                target[own.used : middle] = source
        own.stored.ids[middle:stop], own.is_erased[middle:stop] = delta.erased, True
        return own, stop

    def _arrays(self) -> list[Any]:
        return [*self.stored[:4], self.is_erased]
