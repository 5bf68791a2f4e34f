"""A layer of a mapped table: entries and their index. `kernels/layers.py` reads it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...core.checks import check_int
from ...core.errors import InvalidArgumentError
from ...core.memory.headroom import require_scratch
from ...core.native.arrays import Floats, Words, address, packed
from ..kernels.layers import MASK, index_entries
from .stored_rows import NO_IDS, StoredRows, last_of_each

Index = NDArray[np.uint32]

_BYTES_PER_ENTRY = 34


class Entries(NamedTuple):
    """An overlay's `rows` are addresses, and 0 for an erased id."""

    ids: Words
    rows: NDArray[Any]
    scales: Floats | None
    counts: Words | None

    @classmethod
    def of_deltas(cls, deltas: Sequence[StoredRows]) -> "Entries":
        """Each id's last change. The caller keeps the deltas' rows alive."""
        parts = []
        for each in deltas:
            places = address(each.rows) + each.rows.strides[0] * np.arange(len(each.ids))
            own = cls(each.ids, places, each.scales, each.counts)
            erased = (None if e is None else np.zeros(len(each.erased), e.dtype) for e in own[1:])
            parts += [own, (each.erased, *erased)]
        columns: list[Any] = [
            None if each[0] is None else np.concatenate(each) for each in zip(*parts, strict=True)
        ]
        joined = cls(*columns)
        return joined.take(last_of_each(joined.ids)) if len(deltas) > 1 else joined

    def each(self, make: Callable[[NDArray[Any]], NDArray[Any]]) -> "Entries":
        arrays: list[Any] = [None if array is None else make(array) for array in self]
        return Entries(*arrays)

    def take(self, chosen: Words) -> "Entries":
        return self.each(lambda array: array[chosen])


def index_slots(entries: int) -> int:
    return entries + entries // 2 + 1


def _words(ids: Words, rows: NDArray[Any] | None, scales: Floats | None, index: Index) -> list[int]:
    mask = (1 << len(ids).bit_length()) - 1
    return [*map(address, (ids, rows, scales, index)), len(index), mask, len(ids)]


def build_index(ids: Words, count: int | None = None) -> Index:
    """With room for all `ids`, of which it has the first `count`."""
    check_int("the rows of an exported table", len(ids), 0, 2**32 - 1)
    require_scratch(4 * index_slots(len(ids)), f"the index of {len(ids):,} rows")
    index = np.zeros(index_slots(len(ids)), np.uint32)
    layer = packed(_words(ids, None, None, index))
    index_entries(layer.address, 0, len(ids) if count is None else count, 0)
    return index


class Layer:
    def __init__(self, entries: Entries, index: Index) -> None:
        if index.dtype != np.uint32 or index.shape != (index_slots(len(entries.ids)),):
            raise InvalidArgumentError(f"the index is not one of {len(entries.ids):,} rows")
        self.entries, self.index = entries, index
        self.words = packed(_words(*entries[:3], index))


class Overlay(Layer):
    """Entries are only added at the end, and count once they are in the index."""

    def __init__(self, first: Entries, room: int) -> None:
        self.used, size = len(first.ids), len(first.ids) + room
        require_scratch(_BYTES_PER_ENTRY * size, "the ids that deltas have changed")
        entries = first.each(lambda array: np.zeros(size, array.dtype))
        _copy(first, entries, 0)
        super().__init__(entries, build_index(entries.ids, self.used))

    @classmethod
    def over(cls, base: Entries) -> "Overlay":
        return cls(base.take(NO_IDS)._replace(rows=NO_IDS), 0)

    def with_entries(self, new: Entries) -> "Overlay":
        """Itself or a larger one, with these after `used`. Lookups see no change."""
        own = self
        if self.used + len(new.ids) > len(self.entries.ids):
            slots = self.index[self.index != 0].astype(np.int64)
            kept = self.entries.take((slots & self.words[MASK]) - 1)
            own = Overlay(kept, len(kept.ids) + 2 * len(new.ids))
        _copy(new, own.entries, own.used)
        return own


def _copy(source: Entries, target: Entries, start: int) -> None:
    for own, other in zip(source, target, strict=True):
        if own is not None and other is not None:
            other[start : start + len(own)] = own
