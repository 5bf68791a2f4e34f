"""libsvm and libfm (`label index:value ...`), and libffm (`label field:index:value ...`).

The pairs of a row, or of each field, form one column. An index that is common and takes many
values is a measurement, and gets a numeric column of its own. scikit-learn's reader knows no
fields, and does not tell a bad row's line.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ....core.errors import InvalidArgumentError
from ....core.limits import MAX_COLUMNS
from ....core.native.arrays import Words
from ...choices import FileFormat
from ..column_names import LABEL, GivenRole
from ..file import EmptyFileError
from ..options import Habits, ReadOptions
from ..text_table import OnBadRow, TextTable, as_mask, ignore, matches, select
from .text_file import Head, LineFile

QUERY, PAIRS = "qid", "features"
ANY_INDEX = r"[^\s:]+"
_TEXT = pa.large_string()
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_VALUE = rf"(?:{_NUMBER}|[-+]?(?i:nan|inf|infinity))"
_FIELD = re.compile(r"field\d+")
_MEASUREMENT = re.compile(r"feature_(\S+)|field(\d+)_(\S+)")
_TRIAL_LINES = 200
_LEAST_SHARE_OF_ROWS, _LEAST_VALUES, _MOST_MEASUREMENTS = 0.05, 4, 128


def _row_pattern(has_fields: bool, index: str = ANY_INDEX) -> str:
    pair = r"\d{1,9}:" * has_fields + rf"{index}:{_VALUE}"
    return rf"^(?:[^\s:]+(?:\s+|$))?(?:qid:[^\s:]+(?:\s+|$))?(?:{pair}(?:\s+|$))*$"


class _Entries(NamedTuple):
    """The pairs of some rows. Without fields, each pair's is 0."""

    rows: Words
    fields: Words
    indices: pa.Array
    values: pa.Array


class SparseFile(LineFile):
    has_fields: bool
    keys: tuple[str, ...] = ()
    """The columns' own names, which say what each holds."""

    def rows_of(
        self, lines: list[str], numbers: Words, wanted: Collection[str], on_bad_row: OnBadRow
    ) -> TextTable:
        text, numbers = self._good_rows(lines, numbers, on_bad_row)
        labels, queries, entries = self._cut(text)
        columns = {LABEL: labels, QUERY: queries}
        pairs = zip(self.keys, self.columns, strict=True)
        names = {key: name for key, name in pairs if name in wanted}
        if names.keys() - columns.keys():
            columns |= self._gather(entries, len(text), names)
        return TextTable({name: columns[key] for key, name in names.items()}, numbers, self.origin)

    def given_role(self, name: str) -> GivenRole | None:
        key = dict(zip(self.columns, self.keys, strict=True)).get(name)
        if key is None:
            return None
        if key == QUERY:
            return GivenRole("drop", "names the query")
        if _MEASUREMENT.fullmatch(key):
            return GivenRole("numeric", "an index with many values")
        return GivenRole("pairs", "indices and values")

    def habits(self, options: ReadOptions) -> Habits:
        kind = FileFormat.LIBFFM if self.has_fields else FileFormat.LIBSVM
        return replace(super().habits(options), file_format=kind)

    def optional_columns(self) -> Sequence[str]:
        return [key for key in self.keys if not _MEASUREMENT.fullmatch(key)]

    def fit_to(self, names: Sequence[str]) -> None:
        """Which indices have columns of their own must be the same in all files."""
        keys = [LABEL, *filter(self._could_hold, names), *self.optional_columns()]
        self.keys = self.columns = tuple(dict.fromkeys(keys))

    def _could_hold(self, name: str) -> bool:
        found = _FIELD.fullmatch(name) or _MEASUREMENT.fullmatch(name)
        return name == QUERY or (bool(found) and name.startswith("field") == self.has_fields)

    def _good_rows(
        self, lines: list[str], numbers: Words, on_bad_row: OnBadRow
    ) -> tuple[pa.Array, Words]:
        text = pa.array([line.partition("#")[0].rstrip() for line in lines], _TEXT)
        # Or a row of delimited text would pass for a label.
        is_good = matches(text, _row_pattern(self.has_fields)) & ~matches(
            text, r"^[^:]*[,;|][^:]*$"
        )
        form = "field:index:value" if self.has_fields else "index:value"
        for row in np.flatnonzero(~is_good):
            on_bad_row(self.bad_row(numbers[row], f"expected a label, then {form} ...", lines[row]))
        is_good = is_good & (pc.binary_length(text).to_numpy() > 0)
        return select(text, is_good), numbers[is_good]

    def _cut(self, text: pa.Array) -> tuple[pa.Array, pa.Array, _Entries]:
        """Each row's label and query, and its pairs."""
        words = pc.ascii_split_whitespace(text)
        rows, words = pc.list_parent_indices(words).to_numpy(), words.flatten()
        parts = pc.split_pattern(words, ":")
        starts, parts = parts.offsets.to_numpy(), parts.flatten()
        is_label, is_query = np.diff(starts) == 1, as_mask(pc.starts_with(words, "qid:"))
        ends, is_pair = starts[1:], ~is_label & ~is_query
        labels, queries = (
            _by_row(parts.take(ends[each] - 1), rows[each], len(text), "")
            for each in (is_label, is_query)
        )
        ends, fields = ends[is_pair], np.zeros(is_pair.sum(), np.int64)
        if self.has_fields:
            fields = parts.take(ends - 3).cast(pa.int64()).to_numpy()
        entries = _Entries(rows[is_pair], fields, parts.take(ends - 2), parts.take(ends - 1))
        return labels, queries, entries

    def _gather(self, entries: _Entries, rows: int, keys: Collection[str]) -> dict[str, pa.Array]:
        columns, is_left = {}, np.ones(len(entries.rows), np.bool_)
        measured = {
            key: (int(found[2] or 0), found[1] or found[3])
            for key in self.keys
            if (found := _MEASUREMENT.fullmatch(key))
        }
        if measured:
            indices = list(dict.fromkeys(index for _, index in measured.values()))
            codes = pc.index_in(entries.indices, pa.array(indices, _TEXT)).fill_null(-1).to_numpy()
            for key, (field, index) in measured.items():
                own = np.flatnonzero(codes == indices.index(index))
                own = own[entries.fields[own] == field]
                is_left[own] = False
                columns[key] = _by_row(entries.values.take(own), entries.rows[own], rows, "0")
        left = np.flatnonzero(is_left)
        left = left[np.argsort(entries.fields[left], kind="stable")]
        colon, space = pa.scalar(":", _TEXT), pa.scalar(" ", _TEXT)
        pairs = pc.binary_join_element_wise(entries.indices, entries.values, colon).take(left)
        fields = entries.fields[left]
        for key in set(keys) - {LABEL, QUERY, *measured}:
            field = int(key.removeprefix("field")) if self.has_fields else 0
            start, stop = np.searchsorted(fields, [field, field + 1])
            offsets = start + np.searchsorted(entries.rows[left[start:stop]], np.arange(rows + 1))
            columns[key] = pc.binary_join(pa.LargeListArray.from_arrays(offsets, pairs), space)
        return columns


class _ColumnFinder(SparseFile):
    """A pass that only notes the columns, since a field may first occur in the last row."""

    fields: frozenset[int] = frozenset()
    has_queries: bool = False
    measurements: list[str] | None = None

    def rows_of(
        self, lines: list[str], numbers: Words, wanted: Collection[str], on_bad_row: OnBadRow
    ) -> TextTable:
        text, numbers = self._good_rows(lines, numbers, on_bad_row)
        _, queries, entries = self._cut(text)
        self.fields |= set(np.unique(entries.fields).tolist())
        self.has_queries |= bool(matches(queries, ".").any())
        if len(self.fields) > MAX_COLUMNS:
            raise InvalidArgumentError(f"{self.name} has more than {MAX_COLUMNS:,} fields")
        if self.measurements is None and len(text):
            self.measurements = self._find_measurements(entries, len(text))
        return TextTable({}, numbers, self.origin)

    def _find_measurements(self, entries: _Entries, rows: int) -> list[str]:
        pairs = {"field": entries.fields, "index": entries.indices, "value": entries.values}
        groups = pa.table(pairs).group_by(["field", "index"], use_threads=False)
        found = groups.aggregate([("value", "count"), ("value", "count_distinct")])
        is_common = found["value_count"].to_numpy() >= _LEAST_SHARE_OF_ROWS * rows
        found = found.filter(
            is_common & (found["value_count_distinct"].to_numpy() >= _LEAST_VALUES)
        )
        chosen = found.sort_by([("value_count", "descending")])[:_MOST_MEASUREMENTS].to_pylist()
        chosen.sort(key=lambda each: (each["field"], len(each["index"]), each["index"]))
        name = "field{field}_{index}" if self.has_fields else "feature_{index}"
        return [name.format(**each) for each in chosen]


def sparse_format(text: str, index: str = r"\d+") -> FileFormat | None:
    """The format that most of the first lines have, if any."""
    lines = (line.partition("#")[0].strip() for line in text.splitlines())
    rows = pa.array(islice(filter(None, lines), _TRIAL_LINES), _TEXT)
    is_numeric = matches(rows, rf"^(\+?{_NUMBER}(,\d+)*(\s|$)|\d+:)")
    # Rows such as `1 18:05` are a label and a time of day.
    tell = matches(rows, ":") & ~matches(rows, r"^(\S+\s+)?\d\d?(:[0-5]\d){1,2}$")
    for kind in (FileFormat.LIBSVM, FileFormat.LIBFFM):
        fits = is_numeric & matches(rows, _row_pattern(kind is FileFormat.LIBFFM, index))
        if 2 * fits.sum() > len(rows) and (fits & tell).any():
            return kind
    return None


def open_sparse(name: str, path: Path, head: Head, has_fields: bool) -> SparseFile:
    if not head.text().strip():
        raise EmptyFileError(f"{name} is empty")
    found = _ColumnFinder(name=name, path=path, columns=(), has_fields=has_fields, **head.place())
    for _ in found.scan((), ignore):
        if not has_fields and found.measurements is not None:
            break
    pairs = [f"field{field}" for field in sorted(found.fields)] if has_fields else [PAIRS]
    keys = (LABEL, *[QUERY] * found.has_queries, *(found.measurements or ()), *pairs)
    return SparseFile(
        name=name, path=path, columns=keys, keys=keys, has_fields=has_fields, **head.place()
    )


def _by_row(values: pa.Array, own_rows: Words, rows: int, absent: str) -> pa.Array:
    places = np.full(rows, len(values))
    places[own_rows] = np.arange(len(values))
    return pa.concat_arrays([values, pa.array([absent], _TEXT)]).take(places)
