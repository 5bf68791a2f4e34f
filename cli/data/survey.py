"""The first pass over the input: it checks every row, indexes the blocks and keeps a sample.

So a bad row is found before training, not hours into it.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np

from ...core.errors import InvalidArgumentError
from ...core.native.arrays import Words
from ..columns.labels import EMPTY, KINDS, NULL_WORD, POSITIVE, LabelCensus, LabelRule
from ..columns.sample import RowSample
from ..reading.opening import AnyFile
from ..reading.text_table import BadRow, Span, TextTable, matches
from .dataset import TRAIN, VALID, Block
from .splits import TimeSplit, held_out

_BAD_ROWS_SHOWN = 5
_TOTAL = r"(?i)^((grand )?totals?|sum|summe|gesamt(ergebnis)?):?$"


@dataclass(frozen=True)
class _BlockCounts:
    file: int
    span: Span
    counts: Words
    """Rows by `[part, kind of label]`."""
    earlier: tuple[int, ...] | None


class BadRows:
    def __init__(self, skip: bool, notify: Callable[[str], None]) -> None:
        self.count, self._skip, self._notify = 0, skip, notify

    def __call__(self, row: BadRow) -> None:
        if not self._skip:
            raise InvalidArgumentError(f"{row}. To leave such rows out, pass --skip-bad-rows")
        self.count += 1
        if self.count <= _BAD_ROWS_SHOWN:
            self._notify(f"skipped {row}")


class Survey:
    """One pass over files whose rows all belong to `part`, or are to be split if that is None."""

    def __init__(
        self,
        files: Sequence[AnyFile],
        label: LabelRule,
        part: int | None,
        seed: int,
        time_split: TimeSplit | None = None,
    ) -> None:
        self.files, self._part, self._seed, self._time_split = files, part, seed, time_split
        others = f" (and {len(files) - 1:,} more)" if files[1:] else ""
        self.census = LabelCensus(label, files[0].name + others)
        self.rows_of_totals: list[str] = []
        self._found: list[_BlockCounts] = []

    def run(
        self,
        columns: Collection[str],
        bad_rows: BadRows,
        sample: RowSample | None,
        on_rows: Callable[[int], None],
    ) -> None:
        census, bad_before, split = self.census, bad_rows.count, self._time_split
        wanted = {census.rule.column, *columns, *([split.column] if split else [])}
        for number, file in enumerate(self.files):
            place_of_totals = None
            for span, table in file.scan(wanted, bad_rows):
                table, earlier = file.respelled(table), None
                is_held = np.full(len(table), self._part == VALID)
                if split is not None:
                    table, is_held = split.dated(table, bad_rows)
                elif self._part is None:
                    earlier = tuple(census.counts[:EMPTY].tolist())
                kinds, bad_labels = census.add(table)
                for row in bad_labels:
                    bad_rows(row)
                if earlier is not None:
                    is_held = held_out(kinds, earlier, self._seed)
                counts = np.bincount(KINDS * is_held + kinds, minlength=2 * KINDS)
                self._found.append(_BlockCounts(number, span, counts.reshape(2, KINDS), earlier))
                if sample is not None:
                    sample.add(table, kinds, np.flatnonzero(~is_held & (kinds < EMPTY)))
                if len(table):
                    is_used = kinds[-1] < NULL_WORD
                    place_of_totals = _place_of_totals(table) if is_used else None
                on_rows(len(table))
            if place_of_totals:
                self.rows_of_totals.append(place_of_totals)
        bad, good = bad_rows.count - bad_before, int(census.counts[:EMPTY].sum())
        if bad > good:
            raise InvalidArgumentError(
                f"{census.source} has {bad:,} bad rows and {good:,} good ones, so it is probably "
                "misread; see --format, --separator, --skip-lines and --no-quotes"
            )
        if not census.counts.any():
            raise InvalidArgumentError(f"{census.source} has a header but no rows")

    def blocks(self, first_file: int, null_words_are_negative: bool) -> list[Block]:
        self.census.require_variety(null_words_are_negative, 1 if self._part == VALID else 2)
        labelled = NULL_WORD + null_words_are_negative
        if self._part is None:
            self._require_both_parts(self.totals()[:, :labelled])
        blocks = []
        for found in self._found:
            rows = found.counts[:, :labelled].sum(axis=1).tolist()
            own, positive = (rows[TRAIN], rows[VALID]), int(found.counts[TRAIN, POSITIVE])
            blocks.append(Block(first_file + found.file, found.span, own, positive, found.earlier))
        return blocks

    def _require_both_parts(self, totals: Words) -> None:
        rows, positives = totals.sum(axis=1), totals[:, POSITIVE]
        is_enough = (
            rows > 0 if self.census.rule.is_numeric else (positives > 0) & (positives < rows)
        )
        if is_enough.all():
            return
        if (split := self._time_split) is None:
            raise InvalidArgumentError(
                f"{self.census.source} has only one row of one class, too few to both train "
                "and hold out; add rows or pass --valid FILE"
            )
        part = int(is_enough.argmin())
        raise InvalidArgumentError(
            f"{self.census.source} has {'only one class' if rows[part] else 'no rows'} "
            f"{'from' if part == VALID else 'before'} {split.column} {split.shown}; choose another "
            "--split-at"
        )

    def totals(self) -> Words:
        """Rows by `[part, kind of label]`."""
        return np.asarray(np.sum([found.counts for found in self._found], axis=0))


def _place_of_totals(table: TextTable) -> str | None:
    """The last row's file and line, if it alone starts with a word like Total."""
    first = next(iter(table.columns.values()))
    is_alone = matches(first[-1:], _TOTAL)[0] and matches(first, _TOTAL).sum() == 1
    return table.place(len(table) - 1) if is_alone else None
