"""Turns tables' pieces into their rows sorted by id, one table at a time."""

import mmap
from collections.abc import Collection, Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...core.memory.headroom import require_memory, require_scratch
from ...core.native.arrays import Words
from ..contents import ROW_DTYPES
from ..mapped.stored_rows import StoredRows, last_of_each
from ..options import TableOptions, options_from
from ..protocol.messages import frame
from ..protocol.safetensors_codec import Tensors
from .copier import SMALLEST_PIECE_BYTES
from .pieces import TableFacts

_ERASED, _NONE = -1, np.empty(0, np.int64)
# The ids, their order, and where each one's row lies.
_SCRATCH_BYTES_PER_ID = 48
_PART_BYTES, _MOST_SORTED_BYTES = 8 << 20, 32 << 20


class ChangesUnknownError(Exception):
    """A table can only give all its rows."""


class RowStream(NamedTuple):
    """`parts` gives the ids' rows, which have the dtype and the width of the empty `like`."""

    ids: Words
    counts: Words | None
    erased: Words
    like: NDArray[Any]
    parts: Iterator[NDArray[Any]]


class SortedRows:
    """A `Sink` for `weights_only`. Rows wait in `scratch`, so memory holds only their ids."""

    piece_bytes = SMALLEST_PIECE_BYTES

    def __init__(
        self, scratch: BinaryIO, on_disk: Collection[str] = (), only_changes: bool = False
    ) -> None:
        self._scratch, self._on_disk, self._only_changes = scratch, on_disk, only_changes
        self._is_full: dict[str, bool] = {}
        # In the order in which they apply: ids, and the place of their first row or `_ERASED`.
        self._runs: dict[str, list[tuple[Words, int]]] = {}
        self._counts: dict[str, list[Words]] = {}
        self.options: dict[str, TableOptions] = {}

    def begin(self, key: str, facts: TableFacts, is_full: bool) -> None:
        if is_full and self._only_changes:
            raise ChangesUnknownError
        self._runs[key], self._counts[key], self._is_full[key] = [], [], is_full
        self.options[key] = options_from(facts.options)[0]

    def add(self, key: str, piece: Tensors) -> None:
        # The ids are copied, or they would keep the whole message in memory.
        if "erased" in piece:
            self._runs[key].append((piece["erased"].copy(), _ERASED))
            self._counts[key].append(np.zeros(len(piece["erased"]) * self.options[key].count, int))
        if "ids" in piece:
            row_bytes = piece["rows"][0].nbytes
            first = -(-self._scratch.tell() // row_bytes)
            self._scratch.seek(first * row_bytes)
            self._scratch.write(frame(piece["rows"]))
            self._runs[key].append((piece["ids"].copy(), first))
            self._counts[key].append(piece.get("occurrences", _NONE).copy())

    def items(self, key: str) -> StoredRows:
        """All at once, and always sorted by id. Call this or `stream`, once for each table."""
        stream = self.stream(key, must_sort=True)
        like = stream.like
        require_memory(len(stream.ids) * like.itemsize * like.shape[1], "exporting a table")
        rows = np.empty((len(stream.ids), like.shape[1]), like.dtype)
        start = 0
        for part in stream.parts:
            rows[start : start + len(part)], start = part, start + len(part)
        return StoredRows(stream.ids, rows, None, stream.counts, stream.erased)

    def stream(self, key: str, *, must_sort: bool = False) -> RowStream:
        """Sorted by id, unless that would read more than memory holds in a random order."""
        runs, counts, options = self._runs.pop(key), self._counts.pop(key), self.options[key]
        empty = np.empty((0, options.dim), ROW_DTYPES[options.dtype])
        ids, row_bytes = (
            np.concatenate([_NONE, *(own for own, _ in runs)]),
            empty.itemsize * options.dim,
        )
        spans = [(first, len(own)) for own, first in runs]
        del runs
        own_counts = np.concatenate([_NONE, *counts]) if options.count else None
        is_large = key in self._on_disk and len(ids) * row_bytes > _MOST_SORTED_BYTES
        keeps_order = is_large and not must_sort
        size = max(_PART_BYTES // row_bytes, 1)
        if keeps_order and self._is_full[key]:  # each id comes once
            erased = _NONE
            places: Iterable[Words] = (
                np.arange(start, min(start + size, first + count))
                for first, count in spans
                for start in range(first, first + count, size)
            )
        else:
            require_scratch(len(ids) * _SCRATCH_BYTES_PER_ID, f"sorting {len(ids):,} rows")
            every = np.concatenate(
                [_NONE, *(first + np.arange(count) * (first != _ERASED) for first, count in spans)]
            )
            last = np.sort(last_of_each(ids)) if keeps_order else last_of_each(ids)
            erased, kept = ids[last[every[last] == _ERASED]], last[every[last] != _ERASED]
            ids, own_counts = ids[kept], None if own_counts is None else own_counts[kept]
            places = np.split(every[kept], range(size, len(kept), size)) if len(kept) else ()
        parts = self._read(empty, places, keeps_order)
        return RowStream(ids, own_counts, erased, empty, parts)

    def _read(
        self, like: NDArray[Any], places: Iterable[Words], is_in_order: bool
    ) -> Iterator[NDArray[Any]]:
        self._scratch.flush()
        mapping = None
        for own in places:
            mapping = mapping or mmap.mmap(self._scratch.fileno(), 0, prot=mmap.PROT_READ)
            shape = len(mapping) // (like.itemsize * like.shape[1]), like.shape[1]
            yield np.ndarray(shape, like.dtype, mapping).take(own, 0)
            if is_in_order:
                mapping.madvise(mmap.MADV_DONTNEED)
