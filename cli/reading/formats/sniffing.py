"""Works out a text table's separator, header and title lines from its first lines."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ..column_names import is_positional, plain
from ..kernels.rows import DOUBTED_QUOTES, NO_QUOTES, TRUSTED_QUOTES
from ..number_formats import AMOUNT, MISSING
from ..options import Habits, ReadOptions

SAMPLE_ROWS = 200
# In order of preference: commas also occur inside values, as decimal marks, and bars in lists.
SEPARATORS = ("\t", ";", ",", "|", "\x01", "::")
# The parsers take one byte as the separator, so this one replaces a longer one.
STAND_IN = "\x1f"

_NUMBER = re.compile(AMOUNT)
_MOST_TITLE_ROWS = 30
_EVEN_SHARE = 0.9
_BARE_QUOTE = re.compile(r'(?m)(?:^|\t)"(?!(?:[^"]|"")*+" *(?:[\t\r\n]|\Z))')


@dataclass(frozen=True)
class Layout:
    separator: str
    quotes: int
    width: int
    header: tuple[str, ...] | None
    lines_before_data: int
    may_end_with_separator: bool = False
    """There is no header, and the last column is empty as far as was seen."""

    @property
    def byte(self) -> str:
        return _byte_for(self.separator)


@dataclass(frozen=True)
class _Row:
    cells: list[str]
    first_line: int
    last_line: int


def detect_layout(sample: str, expected: Collection[str], options: ReadOptions) -> Layout | None:
    """Return the layout of a text that begins with `sample`, or None if it has no rows.

    A row that holds one of the `expected` names is the header. Failing that, the first row is one
    unless it resembles those below it, or the expected names are positions.
    """
    habits = options.habits
    names = {plain(name) for name in (*expected, *(options.names or ()), *(habits.header or ()))}
    names.discard("")
    # In files that were joined, a byte-order mark would make the second header seem another row.
    sample = sample.replace("\ufeff", "")
    separator = options.separator or _detect_separator(sample, names, options)
    quotes = _quotes(sample, separator, options)
    rows = _split(sample, separator, quotes)
    if not rows:
        return None
    width = _usual_width(rows)
    named = _row_with_a_name(rows, names)
    first = next((index for index, row in enumerate(rows) if not _is_title(row, width)), 0)
    first = 0 if options.skip_lines is not None else first if named is None else named
    top, body = rows[first], rows[first + 1 :]
    has_header = options.header
    if has_header is None and (named is not None or _is_as_remembered(top, habits)):
        has_header = True
    elif has_header is None and habits.header_flag is not False:
        by_position = bool(expected) and all(map(is_positional, expected))
        by_position |= habits.has_no_header or options.names is not None
        has_header = _looks_like_a_header(top, body, names, by_position)
    if has_header:
        header = _fit_header(top.cells, body)
        return Layout(separator, quotes, len(header), tuple(header), top.last_line)
    skipped = _title_lines(rows[:first], rows[first:])
    return Layout(separator, quotes, width, None, skipped, not any(_column(rows, width - 1)))


def are_titles(sample: str, lines: int, separator: str) -> bool:
    """Whether none of the first `lines` is as wide as the row below them."""
    rows = _split(sample, separator, DOUBTED_QUOTES)
    below = next((len(row.cells) for row in rows if row.first_line > lines), None)
    return below is not None and all(
        len(row.cells) != below for row in rows if row.first_line <= lines
    )


def _detect_separator(sample: str, names: Collection[str], options: ReadOptions) -> str:
    remembered = options.habits.separator
    candidates = {
        separator: _split(sample, separator, _quotes(sample, separator, options))
        for separator in (remembered, *SEPARATORS)
        if separator is not None and (len(separator) == 1 or separator in sample)
    }

    def fitness(separator: str) -> tuple[int, ...]:
        # Twice in every row, it is not part of an address or a name.
        is_telling = separator == "::" and _usual_width(candidates[separator]) > 2
        return *_fitness(candidates[separator], names), is_telling

    separator = max(candidates, key=fitness)
    rows = candidates[separator]
    if _usual_width(rows) > 1 or any(len(row.cells) > 1 for row in rows[:1]):
        return separator
    # Rows to score may be one column of words, but there is nothing to learn from such a file.
    rows = _split(sample, " ", DOUBTED_QUOTES) if options.is_for_training else []
    width = _usual_width(rows)
    if width > 1 and sum(len(row.cells) == width for row in rows) >= _EVEN_SHARE * len(rows):
        return " "
    return ","


def _is_as_remembered(top: _Row, habits: Habits) -> bool:
    """For a header that no other rule would know, such as one of numbers."""
    cells = set(top.cells)
    return (
        habits.header_flag is True
        and len(cells) == len(top.cells)
        and (cells <= set(habits.header or ()))
    )


def _byte_for(separator: str) -> str:
    return separator if len(separator) == 1 and separator.isascii() else STAND_IN


def _title_lines(titles: Sequence[_Row], body: Sequence[_Row]) -> int:
    """The title lines of a table with no header: comments, or words above a column of numbers."""
    starts = [row.cells[0] for row in titles]
    if not starts:
        return 0
    if all(cell.startswith(("#", "sep=")) for cell in starts):
        return titles[-1].last_line
    are_words = not any(_NUMBER.match(cell) or cell.casefold() in MISSING for cell in starts)
    return body[0].first_line - 1 if are_words and _all_numbers(_column(body, 0)) else 0


def _quotes(sample: str, separator: str, options: ReadOptions) -> int:
    given, habits = options.quotes, options.habits
    if given is None and separator == habits.separator:
        # A header that has gained quotes shows that the file was saved anew.
        was_bare = habits.header is not None and '"' not in "".join(habits.header)
        given = None if was_bare and sample.lstrip().startswith('"') else habits.quotes
    if given is not None:
        return TRUSTED_QUOTES if given else NO_QUOTES
    # Tab-separated logs hold bare quotes, which would swallow the rows after them.
    bare = _BARE_QUOTE.search(sample) if separator == "\t" else None
    is_cut_off = bare is not None and len(sample) - bare.end() < len(sample) // 100
    return NO_QUOTES if bare and not is_cut_off else DOUBTED_QUOTES


def _split(sample: str, separator: str, quotes: int) -> list[_Row]:
    byte = _byte_for(separator)
    reader = csv.reader(
        io.StringIO(sample.replace(separator, byte), newline=""),
        delimiter=byte,
        skipinitialspace=separator != " ",
        quoting=csv.QUOTE_NONE if quotes == NO_QUOTES else csv.QUOTE_MINIMAL,
    )
    csv.field_size_limit(max(csv.field_size_limit(), len(sample)))
    rows: list[_Row] = []
    first_line = 1
    for cells in reader:
        if "".join(cells).strip():
            cells = [cell.replace(byte, separator) for cell in cells]
            rows.append(_Row([cell.strip() for cell in cells], first_line, reader.line_num))
        if len(rows) == SAMPLE_ROWS:
            break
        first_line = reader.line_num + 1
    return rows


def _usual_width(rows: Sequence[_Row]) -> int:
    """The commonest width. A tie goes to a width above 1, since a title has one cell."""
    counts = Counter(len(row.cells) for row in rows)
    return max(counts, key=lambda width: (counts[width], width > 1), default=1)


def _fitness(rows: Sequence[_Row], names: Collection[str]) -> tuple[bool, bool, int, int]:
    width = _usual_width(rows)
    is_named = _row_with_a_name(rows, names) is not None
    # A separator that occurs only inside quoted values cuts them in two.
    cut = sum(any(cell.count('"') % 2 for cell in row.cells) for row in rows)
    return is_named, width > 1, sum(len(row.cells) == width for row in rows), -cut


def _is_title(row: _Row, width: int) -> bool:
    filled = sum(bool(cell) for cell in row.cells)
    if len(row.cells) < width:
        return filled <= max(1, width // 2) or row.cells[0].startswith("#")
    return width > 2 and filled == 1 and bool(row.cells[0])


def _row_with_a_name(rows: Sequence[_Row], names: Collection[str]) -> int | None:
    """Of the rows that hold the most names, the first that is as wide as the table."""
    width = _usual_width(rows)
    found = [
        (-count, len(row.cells) != width or _is_title(row, width), index)
        for index, row in enumerate(rows[:_MOST_TITLE_ROWS])
        if (count := _count_names(row, rows, names))
    ]
    return min(found)[2] if found else None


def _count_names(top: _Row, rows: Sequence[_Row], names: Collection[str]) -> int:
    others = [row for row in rows if row.cells != top.cells]
    return sum(
        plain(cell) in names and not _NUMBER.match(cell) and cell not in _column(others, index)
        for index, cell in enumerate(top.cells)
    )


def _looks_like_a_header(
    top: _Row, body: Sequence[_Row], names: Collection[str], by_position: bool
) -> bool:
    if len(top.cells) > 2 and top.cells == [str(n) for n in range(len(top.cells))]:
        return True  # what pandas writes for columns without names
    evidence = 0
    for index, cell in enumerate(top.cells):
        # A column named "spam" may well hold "spam".
        if cell.casefold() in MISSING or (plain(cell) in names and not _NUMBER.match(cell)):
            continue
        below = _column(body, index)
        if _NUMBER.match(cell) or cell in below:
            evidence -= 1
        elif _all_numbers(below):
            evidence += 1
    return evidence > 0 or (evidence == 0 and not by_position)


def _fit_header(header: list[str], body: Sequence[_Row]) -> list[str]:
    """Allows for a separator that ends only the header or only the rows, and for R's row names."""
    width = _usual_width(body) if body else len(header)
    if len(header) > width and not any(header[width:]):
        return header[:width]
    if len(header) < width and not any(any(row.cells[len(header) :]) for row in body):
        return header + [""] * (width - len(header))
    if len(header) == width - 1 and _column(body, 0) == [str(n + 1) for n in range(len(body))]:
        return ["", *header] if len(body) > 2 else header
    return header


def _column(rows: Sequence[_Row], index: int) -> list[str]:
    return [row.cells[index] for row in rows if index < len(row.cells)]


def _all_numbers(cells: Sequence[str]) -> bool:
    present = [cell for cell in cells if cell.casefold() not in MISSING]
    return bool(present) and all(_NUMBER.match(cell) for cell in present)
