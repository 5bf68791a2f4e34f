"""Which rows are held out: a seeded fifth of each class, or the latest."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from ...core.errors import InvalidArgumentError
from ..choices import DateOrder
from ..columns.labels import NULL_WORD, Kinds, LabelRule
from ..columns.numbers import Values, parse_numbers
from ..columns.sample import RowSample
from ..columns.times import parse_times
from ..reading.opening import AnyFile
from ..reading.text_table import BadRow, Mask, OnBadRow, TextTable, ignore
from ..reading.time_formats import depends_on_order
from .spellings import require_dates, settle_dates

HELD_OUT_ONE_IN = 5


def held_out(kinds: Kinds, earlier: Sequence[int], seed: int) -> Mask:
    """Marks one of every five rows of each class, so that even a rare class is in both parts.

    `earlier` counts the rows of each kind before these.
    """
    chosen = np.zeros(len(kinds), np.bool_)
    for kind, before in enumerate(earlier):
        rows = np.flatnonzero(kinds == kind)
        if len(rows):
            groups, places = np.divmod(before + np.arange(len(rows)), HELD_OUT_ONE_IN)
            # This generator can jump to any group's draw.
            bits = np.random.PCG64([seed, kind]).advance(int(groups[0]))
            draws = bits.random_raw(int(groups[-1] - groups[0]) + 1) % HELD_OUT_ONE_IN
            picks = draws.astype(np.int64)[groups - groups[0]]
            chosen[rows] = places == np.where(groups == 0, picks % 2, picks)
    return chosen


@dataclass(frozen=True)
class TimeSplit:
    """Holds out the rows from one time on. The column may also hold numbers that grow with time."""

    column: str
    holds_times: bool
    start: float
    shown: str

    def dated(self, table: TextTable, on_bad_row: OnBadRow = ignore) -> tuple[TextTable, Mask]:
        """The rows that have a time, and which of them are held out."""
        text = table.columns[self.column]
        moments = _moments(text, self.holds_times)
        is_dated = ~np.isnan(moments)
        for row in np.flatnonzero(~is_dated).tolist():
            cause = f"--split-by needs a time, but {self.column} is {text[row].as_py()[:40]!r}"
            on_bad_row(BadRow(table.place(row), cause))
        dated = table if is_dated.all() else table.take(np.flatnonzero(is_dated))
        return dated, moments[is_dated] >= self.start


def split_in_time(
    files: Sequence[AnyFile],
    column: str,
    start: str | None,
    label: LabelRule,
    order: DateOrder | None,
    remembered: dict[str, DateOrder],
) -> TimeSplit | None:
    """At `start`, or where about a fifth of the rows follow. Rows of one time stay together."""
    require_dates(settle_dates(files, [column], order, remembered))
    sample = RowSample([], 0)
    for file in files:
        for _, table in file.scan({column, label.column}, ignore):
            table = file.respelled(table)
            kinds = label.kinds(table.columns[label.column])
            sample.add(table, kinds, np.flatnonzero(kinds <= NULL_WORD))
    if not sample.parts:  # the first pass says what is wrong with the labels
        return None
    text = sample.text(column)
    as_times, as_numbers = (_moments(text, each) for each in (True, False))
    holds_times = bool(np.isnan(as_times).sum() <= np.isnan(as_numbers).sum())
    moments = as_times if holds_times else as_numbers
    distinct, first_rows, counts = np.unique(moments, return_index=True, return_counts=True)
    first_rows, counts = first_rows[~np.isnan(distinct)], counts[~np.isnan(distinct)]
    if len(counts) < 2:
        raise InvalidArgumentError(
            f"--split-by needs different times or numbers in {column!r}, which holds "
            f"{'only' if len(counts) else 'text like'} {text[0].as_py()[:40]!r}"
        )
    if start is not None:
        return TimeSplit(column, holds_times, _parse_start(start, holds_times), start)
    later = 1 - counts.cumsum()[:-1] / counts.sum()
    row = first_rows[1 + np.abs(later - 1 / HELD_OUT_ONE_IN).argmin()]
    is_text = np.isnan(as_numbers[row])
    shown = str(np.datetime64(round(moments[row]), "s")) if is_text else text[row].as_py()
    return TimeSplit(column, holds_times, float(moments[row]), shown)


def _parse_start(start: str, holds_times: bool) -> float:
    text = pa.array([start.strip()], pa.large_string())
    (moment,) = _moments(text, holds_times)
    if np.isnan(moment) or depends_on_order(text)[0]:
        wanted = "a time such as 2024-03-01 or 2024-03-01T18:00" if holds_times else "a number"
        raise InvalidArgumentError(f"--split-at needs {wanted}, not {start!r}")
    return float(moment)


def _moments(text: pa.Array, holds_times: bool) -> Values:
    return parse_times(text).part("time") if holds_times else parse_numbers(text).values
