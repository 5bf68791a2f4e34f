"""A sample of the training rows, in bounded memory, from which the columns' roles are inferred."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from ... import hash_ids
from ...core.native.arrays import Words
from ..reading.text_table import TextTable
from .labels import Kinds

MOST_VALUES, MOST_BYTES = 1 << 22, 1 << 27
_MOST_HASHES = 1 << 13
_FEW_REPEATS = 0.9


class Repeats:
    """Estimates how often a column's values repeat, by counting those with the lowest hashes.

    A sample of rows cannot tell: in a large file, ids that come ten times each look unique.
    """

    def __init__(self) -> None:
        self._hashes = np.empty(0, np.uint64)
        self._counts = np.empty(0, np.int64)
        self._limit = np.uint64(2**64 - 1)

    def add(self, text: pa.Array) -> None:
        new = hash_ids(text).numpy().view(np.uint64)
        new = new[new <= self._limit]
        hashes, places = np.unique(np.concatenate([self._hashes, new]), return_inverse=True)
        counts = np.bincount(places, np.concatenate([self._counts, np.ones(len(new))]))
        self._hashes, self._counts = hashes[:_MOST_HASHES], counts[:_MOST_HASHES].astype(np.int64)
        if len(hashes) >= _MOST_HASHES:
            self._limit = self._hashes[-1]

    @property
    def distinct_share(self) -> float:
        return float(len(self._counts) / max(self._counts.sum(), 1))


@dataclass(frozen=True)
class _Part:
    table: TextTable
    kinds: Kinds
    draws: Words

    def below(self, limit: int) -> "_Part":
        rows = np.flatnonzero(self.draws < limit)
        return _Part(self.table.take(rows), self.kinds[rows], self.draws[rows])

    @property
    def bytes(self) -> int:
        return sum(text.nbytes for text in self.table.columns.values())


class RowSample:
    """A seeded, uniform sample of rows. It is halved whenever it outgrows its limits."""

    def __init__(self, columns: list[str], seed: int) -> None:
        self.rows_seen = 0
        self.parts: list[_Part] = []
        self._repeats = {name: Repeats() for name in columns}
        self._rng = np.random.default_rng(seed)
        self._most_rows = max(MOST_VALUES // max(len(columns), 8), 1_000)
        self._limit, self._rows, self._bytes = 1 << 62, 0, 0

    def add(self, table: TextTable, kinds: Kinds, rows: Words) -> None:
        self.rows_seen += len(rows)
        for name, repeats in list(self._repeats.items()):
            repeats.add(table.columns[name].take(rows))
            if repeats.distinct_share < _FEW_REPEATS:
                del self._repeats[name]
        draws = np.full(len(table), 1 << 62)
        draws[rows] = self._rng.integers(1 << 62, size=len(rows))
        self._keep(_Part(table, kinds, draws))
        while self._rows > self._most_rows or self._bytes > MOST_BYTES:
            parts, self.parts = self.parts, []
            self._limit, self._rows, self._bytes = self._limit // 2, 0, 0
            for part in parts:
                self._keep(part)

    def distinct_share(self, column: str) -> float:
        """Over all rows, not only those kept; 0 where values clearly repeat."""
        return self._repeats[column].distinct_share if column in self._repeats else 0.0

    def text(self, column: str) -> pa.Array:
        return pa.concat_arrays([part.table.columns[column] for part in self.parts])

    def rewrite(self, column: str, respell: Callable[[TextTable, str], pa.Array]) -> None:
        """Replaces a column. `respell` gets the rows of one file at a time."""
        for part in self.parts:
            part.table.columns[column] = respell(part.table, column)

    def kinds(self) -> Kinds:
        return np.concatenate([part.kinds for part in self.parts])

    def _keep(self, part: _Part) -> None:
        part = part.below(self._limit)
        if not len(part.table):
            return
        self._rows, self._bytes = self._rows + len(part.table), self._bytes + part.bytes
        last = self.parts[-1] if self.parts else None
        # Joined, or a huge file would leave a part with its overhead for each row.
        if last and last.table.origin == part.table.origin and len(last.table) < 1_000:
            part = _joined(self.parts.pop(), part)
        self.parts.append(part)


def _joined(first: _Part, second: _Part) -> _Part:
    columns = {
        name: pa.concat_arrays([text, second.table.columns[name]])
        for name, text in first.table.columns.items()
    }
    lines = np.concatenate([first.table.lines, second.table.lines])
    return _Part(
        TextTable(columns, lines, first.table.origin),
        np.concatenate([first.kinds, second.kinds]),
        np.concatenate([first.draws, second.draws]),
    )
