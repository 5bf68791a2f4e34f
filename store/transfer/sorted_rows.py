"""Turns tables' pieces into their rows sorted by id, one table at a time."""

import mmap
from typing import BinaryIO

import numpy as np

from ...core.memory.headroom import require_memory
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


class ChangesUnknownError(Exception):
    """A table can only give all its rows."""


class SortedRows:
    """A `Sink` for `weights_only`. Rows wait in `scratch`, so memory holds one table's at most."""

    piece_bytes = SMALLEST_PIECE_BYTES

    def __init__(self, scratch: BinaryIO, only_changes: bool = False) -> None:
        self._scratch, self._only_changes = scratch, only_changes
        # In the order in which they apply: ids, and the place of their first row or `_ERASED`.
        self._runs: dict[str, list[tuple[Words, int]]] = {}
        self._counts: dict[str, list[Words]] = {}
        self.options: dict[str, TableOptions] = {}

    def begin(self, key: str, facts: TableFacts, is_full: bool) -> None:
        if is_full and self._only_changes:
            raise ChangesUnknownError
        if is_full or key not in self.options:
            self._runs[key], self.options[key] = [], options_from(facts.options)[0]
            self._counts[key] = []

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
        """Sorted by id, in the table's dtype. Once for each table."""
        counts = np.concatenate([_NONE, *self._counts.pop(key)])
        runs, options = self._runs.pop(key), self.options[key]
        dim, dtype = options.dim, ROW_DTYPES[options.dtype]
        count, row_bytes = sum(len(ids) for ids, _ in runs), dim * dtype.itemsize
        require_memory(count * (row_bytes + _SCRATCH_BYTES_PER_ID), f"sorting {count:,} rows")
        ids = np.concatenate([_NONE, *(ids for ids, _ in runs)])
        places = np.concatenate(
            [_NONE, *(first + np.arange(len(own)) * (first != _ERASED) for own, first in runs)]
        )
        last = last_of_each(ids)
        is_erased = places[last] == _ERASED
        kept, rows = last[~is_erased], np.empty((0, dim), dtype)
        if len(kept):
            self._scratch.flush()
            mapping = mmap.mmap(self._scratch.fileno(), 0, prot=mmap.PROT_READ)
            rows = np.ndarray((len(mapping) // row_bytes, dim), dtype, mapping)
        own_counts = counts[kept] if options.count else None
        return StoredRows(
            ids[kept], rows.take(places[kept], 0), None, own_counts, ids[last[is_erased]]
        )
