"""What all kinds of input file have in common."""

from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from ...core.errors import InvalidArgumentError
from ..choices import DateOrder
from .column_names import CRITEO_WIDTH, GivenRole, find, nearest
from .number_formats import DecimalMarks, with_points
from .options import Habits, ReadOptions
from .text_table import OnBadRow, Span, TextTable, ignore, listing
from .time_formats import with_day_first


class EmptyFileError(InvalidArgumentError):
    pass


class BlockReader(Protocol):
    def __call__(self, span: Span, wanted: Collection[str]) -> TextTable: ...


class File(msgspec.Struct, kw_only=True, tag=True):
    name: str
    """As the user gave it; `path` may be a copy."""
    path: Path
    columns: tuple[str, ...]
    has_header: bool = True
    first_row: tuple[str, ...] = ()
    marks: DecimalMarks = msgspec.field(default_factory=DecimalMarks)
    lists: frozenset[int] = frozenset()
    unusable: dict[int, str] = {}
    """The columns, by position, that hold neither text nor numbers, and what they hold."""
    constants: dict[str, str] = {}
    """More columns, with one value in all rows: partitions, and keys that no row has."""
    date_orders: dict[str, DateOrder | None] = {}
    """By column of times. None where no date is expected to depend on an order."""
    list_separators: dict[str, tuple[str, str]] = {}
    """By column: this file's separator and the model's, where they differ."""

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.columns, *self.constants)

    @property
    def origin(self) -> str:
        """What a row's number follows in a message."""
        raise NotImplementedError

    def scan(
        self, wanted: Collection[str], on_bad_row: OnBadRow
    ) -> Generator[tuple[Span, TextTable], None, None]:
        """All blocks, in order."""
        for span, table in self._scan(wanted, on_bad_row):
            yield span, self._with_constants(table, wanted)

    @contextmanager
    def reader(self) -> Iterator[BlockReader]:
        """Reads again the blocks that `scan` found."""
        with self._reader() as read:
            yield lambda span, wanted: self._with_constants(read(span, wanted), wanted)

    def first_block(self, wanted: Collection[str]) -> TextTable | None:
        with closing(self.scan(wanted, ignore)) as blocks:
            return next((table for _, table in blocks if len(table)), None)

    def _scan(
        self, wanted: Collection[str], on_bad_row: OnBadRow
    ) -> Iterator[tuple[Span, TextTable]]:
        raise NotImplementedError

    def _reader(self) -> AbstractContextManager[BlockReader]:
        raise NotImplementedError

    def _with_constants(self, table: TextTable, wanted: Collection[str]) -> TextTable:
        constants = {
            name: pa.repeat(pa.scalar(value, pa.large_string()), len(table))
            for name, value in self.constants.items()
            if name in wanted
        }
        return replace(table, columns=table.columns | constants)

    def signature(self) -> int:
        """A checksum that the file keeps when it is moved, and if it is text, when it grows."""
        raise NotImplementedError

    def given_role(self, name: str) -> GivenRole | None:
        """The role that the file itself gives a column."""
        if name in (self.columns[position] for position in self.lists):
            return GivenRole("lists", "lists")
        return None

    def habits(self, options: ReadOptions) -> Habits:
        return Habits(encoding=options.encoding or options.habits.encoding)

    def optional_columns(self) -> Sequence[str]:
        """Those that another file of this format may lack only because no row uses them."""
        return ()

    def fit_to(self, names: Sequence[str]) -> None:
        """Adds the columns that this file lacks, in formats where a row may leave any out."""

    def take_as_lists(self, names: Collection[str], decimal: str | None) -> None:
        """Keeps the commas in these columns from being taken for decimal marks."""

    def respelled(self, table: TextTable) -> TextTable:
        """With decimal points, the day before the month, and the model's list separators."""
        marks = self.decimal_marks()
        table = with_points(table, {name for name in marks if marks[name] == ","})
        columns = dict(table.columns)
        for name in self.date_orders.keys() & columns.keys():
            columns[name] = with_day_first(table, name, self.date_orders[name])
        for name in self.list_separators.keys() & columns.keys():
            columns[name] = self.list_text(table, name)
        return replace(table, columns=columns)

    def list_text(self, table: TextTable, column: str) -> pa.Array:
        text, separators = table.columns[column], self.list_separators.get(column)
        return text if separators is None else pc.replace_substring(text, *separators)

    def decimal_marks(self) -> dict[str, str]:
        return {self.columns[position]: mark for position, mark in self.marks.settled.items()}

    def settle_as(self, marks: Mapping[str, str]) -> None:
        """Takes another file's decimal marks for the columns that are ambiguous in this one."""
        for position in [each for each in self.marks.unsettled if self.columns[each] in marks]:
            self.marks.settled[position] = marks[self.columns[position]]
            del self.marks.unsettled[position]

    def require_settled(self, numeric: Collection[str]) -> None:
        for position, example in self.marks.unsettled.items():
            if self.columns[position] in numeric:
                raise InvalidArgumentError(
                    f"{example} in {self.columns[position]!r} may have a decimal mark or group "
                    "thousands, and no other value tells; pass --decimal point or --decimal comma, "
                    "or --lists if they are lists"
                )

    def require_readable(self, wanted: Collection[str]) -> None:
        """Refuses nested columns, which would be read as empty."""
        for position, kind in self.unusable.items():
            if self.columns[position] in wanted:
                raise InvalidArgumentError(
                    f"{self.name}: {self.columns[position]!r} holds {kind[:60]}, which is neither "
                    "text, numbers nor a list of them"
                )

    def resolve(self, name: str) -> str:
        """Return the file's own spelling of `name`, forgiving letter case and spacing."""
        if (found := find(name, self.names)) is not None:
            return found
        message = f"{self.name} has no column {name!r}."
        if (close := nearest(name, self.names)) is not None:
            message += f" Did you mean {close!r}?"
        if len(self.columns) == 1:
            message += " If its separator is an unusual one, pass --separator."
        if self.has_header:
            raise InvalidArgumentError(
                f"{message} Its columns are: {listing(name[:60] for name in self.names)}"
            )
        if len(self.columns) == CRITEO_WIDTH:
            message += " If it is in Criteo's format, pass --format criteo."
        examples = zip(self.columns, self.first_row, strict=False)
        raise InvalidArgumentError(
            f"{message} It seems to have no header (pass --header if it has, or --names A,B), so "
            "its columns are named by position: "
            f"{listing(f'{column} ({text})' for column, text in examples)}"
        )

    def adopt_names(self, names: Sequence[str]) -> None:
        """Spell these columns as given, so that all files agree."""
        renamed = {self.resolve(name): name for name in names}
        if len(renamed) < len(names):
            lost = next(name for name in names if name not in renamed.values())
            raise InvalidArgumentError(f"{self.name} has no column of its own for {lost!r}")
        self.columns = tuple(renamed.get(column, column) for column in self.columns)
        self.constants = {renamed.get(key, key): value for key, value in self.constants.items()}

    def changed(self) -> InvalidArgumentError:
        return InvalidArgumentError(f"{self.name} has changed since it was first read")
