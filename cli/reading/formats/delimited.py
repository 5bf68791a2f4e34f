"""Delimited text such as CSV and TSV, read in blocks of whole rows and cut into columns."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ....core.errors import InvalidArgumentError
from ....core.limits import MAX_LINE_BYTES
from ....core.native.arrays import Words
from ...choices import FileFormat
from ..column_names import criteo_names, find, names_from
from ..file import EmptyFileError
from ..kernels import rows as kernel
from ..kernels.columns import SPARE_BYTES, copy_columns, find_ends
from ..kernels.rows import NO_QUOTES, TRUSTED_QUOTES
from ..number_formats import detect_marks
from ..options import Habits, ReadOptions
from ..text_table import BadRow, OnBadRow, TextTable, as_mask, ignore, listing
from .sniffing import STAND_IN, Layout, are_titles, detect_layout
from .text_file import UNDECODABLE, Head, TextFile, check_first_line, encoding_of

_FAULTS = {
    kernel.OPEN_QUOTE: "a quote is not closed (if quotes are ordinary text here, pass --no-quotes)",
    kernel.MERGED_ROWS: "a quoted value runs over lines that look like rows of their own (pass "
    "--quotes if it is one value, or --no-quotes if quotes are ordinary text here)",
    kernel.NUL_BYTE: "it holds a NUL byte",
    kernel.UNDECODABLE: UNDECODABLE,
}


class DelimitedFile(TextFile):
    layout: Layout
    skipped: tuple[int, int] = (0, 0)
    """The lines that were skipped on request, and their checksum."""

    def parse(
        self, text: bytes, is_all: bool, line: int, wanted: Collection[str], on_bad_row: OnBadRow
    ) -> tuple[TextTable, int, int]:
        layout, data = self.layout, np.frombuffer(text, np.uint8)
        if layout.byte != layout.separator:
            data = np.frombuffer(text.replace(*self._substitution()), np.uint8)
        copy = np.empty(len(text) + 1, np.uint8)
        rows = np.empty((len(text) + 1, kernel.ROW_WORDS), np.int64)
        count, size, lines = kernel.split_rows(
            data, is_all, ord(layout.byte), layout.quotes, layout.width, copy, rows
        )
        rows = rows[:count]
        rows[:, kernel.LINE] += line
        for row in rows[np.diff(rows[:, kernel.START], append=size) > MAX_LINE_BYTES]:
            check_first_line(text[row[kernel.START] :], self.name, row[kernel.LINE])
        clean = self._as_utf8(copy[: rows[-1, kernel.CLEAN_END] if count else 0].tobytes(), rows)
        is_good = rows[:, kernel.VALUES] == layout.width
        for row in rows[~is_good]:
            on_bad_row(self._bad_row(text, row))
        # It takes two columns to tell a repeated header from a row.
        columns = self._columns(clean, wanted if len(wanted) > 1 else {*wanted, *self.columns[:2]})
        table = self._without_headers(TextTable(columns, rows[is_good, kernel.LINE], self.origin))
        columns = {name: text for name, text in table.columns.items() if name in wanted}
        return replace(table, columns=columns), size, lines

    def habits(self, options: ReadOptions) -> Habits:
        return replace(
            super().habits(options),
            separator=self.layout.separator,
            header=self.layout.header,
            has_no_header=self.layout.header is None,
            header_flag=options.header,
            quotes={NO_QUOTES: False, TRUSTED_QUOTES: True}.get(self.layout.quotes),
            skipped=self.skipped,
        )

    def take_as_lists(self, names: Collection[str], decimal: str | None) -> None:
        marked = {self.columns[n] for n in (*self.marks.settled, *self.marks.unsettled)}
        if marked.intersection(names) and (first := self.first_block(self.columns)):
            blank = TextTable.empty(marked.intersection(names)).columns
            own = {name: blank.get(name, first.columns[name]) for name in self.columns}
            self.marks = detect_marks(replace(first, columns=own), self.layout.separator, decimal)

    def _substitution(self) -> tuple[bytes, bytes]:
        """A long separator, and the one byte that stands in for it, padded so that no row moves."""
        separator = self.layout.separator.encode(self.encoding or "utf-8", "xmlcharrefreplace")
        return separator, STAND_IN.encode().ljust(len(separator))

    def _as_utf8(self, clean: bytes, rows: Words) -> bytes:
        """Rows that cannot be decoded are marked, and left out."""
        if clean.isascii():
            return clean
        self.encoding = self.encoding or encoding_of(clean)
        try:
            return clean.decode(self.encoding).encode()
        except UnicodeDecodeError:
            decoded, start = [], 0
        for row in rows:
            try:
                decoded.append(clean[start : row[kernel.CLEAN_END]].decode(self.encoding))
            except UnicodeDecodeError:
                row[kernel.VALUES] = kernel.UNDECODABLE
            start = row[kernel.CLEAN_END]
        return "".join(decoded).encode()

    def _bad_row(self, text: bytes, row: Words) -> BadRow:
        cause = _FAULTS.get(row[kernel.VALUES]) or (
            f"expected {self.layout.width} values separated by {self.layout.separator!r} but "
            f"found {row[kernel.VALUES]}"
        )
        start = text[row[kernel.START] : row[kernel.START] + 100].splitlines()[0]
        shown = start.decode(self.encoding or "utf-8", "replace")
        return self.bad_row(row[kernel.LINE], cause, shown)

    def _columns(self, clean: bytes, wanted: Collection[str]) -> dict[str, pa.Array]:
        names = {position: name for position, name in enumerate(self.columns) if name in wanted}
        if not clean:
            return TextTable.empty(names.values()).columns
        columns = cut_columns(clean, self.layout, list(names))
        if self.layout.byte != self.layout.separator and b'"' in clean:
            padded = self._substitution()[1].decode()
            columns = [pc.replace_substring(x, padded, self.layout.separator) for x in columns]
        may_be_padded = (
            not clean.isascii()
            or b" " in clean
            or b'"' in clean
            or (self.layout.separator != "\t" and b"\t" in clean)
        )
        if may_be_padded:
            columns = [pc.utf8_trim_whitespace(column) for column in columns]
        return dict(zip(names.values(), columns, strict=True))

    def _without_headers(self, table: TextTable) -> TextTable:
        """Drops the repeated headers of files that were joined with `cat`."""
        if self.layout.header is None or len(table.columns) < 2:
            return table
        header = dict(zip(self.columns, self.layout.header, strict=True))
        repeats = np.ones(len(table), np.bool_)
        for name, text in table.columns.items():
            # After a byte-order mark, quotes are not taken off.
            repeats &= as_mask(pc.equal(pc.utf8_trim(text, '\ufeff"'), header[name].strip('"')))
            if not repeats.any():
                return table
        return table.take(np.flatnonzero(~repeats))


def open_delimited(
    name: str, path: Path, head: Head, expected: Collection[str], options: ReadOptions
) -> DelimitedFile:
    if options.skip_lines is None and _starts_with_titles_again(head, options.habits):
        options = replace(options, skip_lines=options.habits.skipped[0])
        head = head.below(options.habits.skipped[0])
    layout = detect_layout(head.text(), expected, options)
    if layout is None:
        below = f" below --skip-lines {options.skip_lines}" if options.skip_lines else ""
        raise EmptyFileError(f"{name} is empty{below}")
    rows = head.below(layout.lines_before_data)
    file = DelimitedFile(
        name=name,
        path=path,
        columns=_column_names(name, layout, options),
        has_header=layout.header is not None or options.names is not None,
        layout=replace(layout, lines_before_data=rows.skipped_lines),
        skipped=(head.skipped_lines, head.checksum_of_skipped()),
        **rows.place(),
    )
    first = file.parse(rows.data[rows.start :], True, file.first_line, file.columns, ignore)[0]
    file.first_row = tuple(text[0].as_py()[:20] for text in first.columns.values() if len(text))
    file.marks = detect_marks(first, layout.separator, options.decimal)
    return file


def _starts_with_titles_again(head: Head, habits: Habits) -> bool:
    """Whether the lines that were skipped in the training files are no rows in this one either."""
    lines, checksum = habits.skipped
    if not lines or habits.separator is None:
        return False
    is_the_same = head.below(lines).checksum_of_skipped() == checksum
    return is_the_same or are_titles(head.text(), lines, habits.separator)


def _column_names(file: str, layout: Layout, options: ReadOptions) -> tuple[str, ...]:
    if options.names is None:
        if options.file_format is FileFormat.CRITEO:
            return criteo_names(layout.width, layout.may_end_with_separator, file)
        return names_from(layout.header or [""] * layout.width, file)
    names = list(options.names)
    if len(names) == layout.width - 1 and layout.may_end_with_separator:
        names.append("")
    if len(names) != layout.width:
        raise InvalidArgumentError(
            f"--names gives {len(names)} names, but {file} has {layout.width} columns separated "
            f"by {layout.separator!r} (see --separator)"
        )
    own = [find(cell, names) for cell in layout.header or ()]
    if set(own) == set(names):
        return names_from([str(name) for name in own], file)
    if any(found not in (None, name) for found, name in zip(own, names, strict=False)):
        raise InvalidArgumentError(
            f"{file} has a header with some of these names in other places than --names: "
            f"{listing(layout.header or ())}"
        )
    return names_from(names, file)


def cut_columns(rows: bytes, layout: Layout, positions: Sequence[int]) -> list[pa.Array]:
    if layout.quotes == NO_QUOTES or b'"' not in rows:
        return _cut_at_separators(rows, layout, positions)
    return _parse_quoted(rows, layout, positions)


def _cut_at_separators(rows: bytes, layout: Layout, positions: Sequence[int]) -> list[pa.Array]:
    """A fast path for rows without quotes: pyarrow would take a third of the reader's time."""
    text, ends = np.frombuffer(rows, np.uint8), np.empty(len(rows) + 2, np.int32)
    count = find_ends(text, ord(layout.byte), ends) // layout.width
    data = np.empty(len(rows) + SPARE_BYTES * layout.width, np.uint8)
    offsets = np.empty((layout.width, count + 1), np.int64)
    copy_columns(text, ends, data, offsets)
    return [
        pa.LargeStringArray.from_buffers(count, pa.py_buffer(offsets[each]), pa.py_buffer(data))
        for each in positions
    ]


def _parse_quoted(rows: bytes, layout: Layout, positions: Sequence[int]) -> list[pa.Array]:
    keys = [str(position) for position in range(layout.width)]
    wanted = [keys[position] for position in positions]
    table = pyarrow.csv.read_csv(
        pa.BufferReader(rows),
        pyarrow.csv.ReadOptions(column_names=keys, use_threads=False, block_size=len(rows) + 1),
        pyarrow.csv.ParseOptions(
            delimiter=layout.byte,
            newlines_in_values=True,
            # In a file of one column, an empty line is a row with a missing value.
            ignore_empty_lines=False,
        ),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(wanted, pa.large_string()),
            include_columns=wanted,
            check_utf8=False,
        ),
    )
    return [
        column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        for column in table.columns
    ]
