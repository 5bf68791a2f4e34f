"""JSON Lines: an object on each line. Values become the text that a CSV export would hold.

pyarrow's reader turns ids above 2**63 into floats, refuses a key whose type varies, and does not
tell a bad row's line. So Python's parser reads each line, and leaves the numbers as text.
"""

import json
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from ....core.errors import InvalidArgumentError
from ....core.limits import MAX_COLUMNS
from ....core.native.arrays import Words
from ..column_names import find
from ..file import EmptyFileError
from ..text_table import LIST_SEPARATOR, OnBadRow, TextTable, ignore
from .text_file import Head, LineFile
from .unread import refuse_json_document

Row = dict[str, Any]

# An inner object with more keys than this maps ids to values, and its keys are no columns.
_MOST_INNER_KEYS = 256
_TRIAL_LINES = 20
_decode = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str).decode


class JsonLinesFile(LineFile):
    keys: tuple[str, ...] = ()
    """The columns' names in the file. Those of inner objects are joined with a dot."""
    has_inner_objects: bool = False

    def rows_of(
        self, lines: list[str], numbers: Words, wanted: Collection[str], on_bad_row: OnBadRow
    ) -> TextTable:
        rows, is_good = [], [True] * len(lines)
        for index, line in enumerate(lines):
            try:
                row = _parse_object(line)
                rows.append(dict(_flattened(row)) if self.has_inner_objects else row)
            except (json.JSONDecodeError, RecursionError) as error:
                is_good[index] = False
                cause = f"it is not a JSON object ({getattr(error, 'msg', error)})"
                on_bad_row(self.bad_row(numbers[index], cause, line))
        columns = {
            name: _as_text([row.get(key) for row in rows])
            for key, name in zip(self.keys, self.columns, strict=True)
            if name in wanted
        }
        return TextTable(columns, numbers[is_good], self.origin)

    def optional_columns(self) -> Sequence[str]:
        return self.columns

    def fit_to(self, names: Sequence[str]) -> None:
        self.constants |= {name: "" for name in names if find(name, self.names) is None}


class _KeyFinder(LineFile):
    """A pass that only notes the keys, since one may first occur in the last row."""

    keys: list[str] = msgspec.field(default_factory=list)
    kinds: dict[str, str | None] = msgspec.field(default_factory=dict)
    """For each key, "list", or what it holds that cannot be used."""
    maps: set[str] = msgspec.field(default_factory=set)
    always_null: set[str] = msgspec.field(default_factory=set)
    has_inner_objects: bool = False
    rows: int = 0

    def rows_of(
        self, lines: list[str], numbers: Words, wanted: Collection[str], on_bad_row: OnBadRow
    ) -> TextTable:
        for line in lines:
            with suppress(json.JSONDecodeError, RecursionError):
                self._add(_parse_object(line))
        return TextTable.empty(())

    def _add(self, row: Row) -> None:
        self.rows += 1
        types = set(map(type, row.values()))
        if dict in types:
            self.has_inner_objects, row = True, dict(_flattened(row, self.maps))
            types = set(map(type, row.values()))
        if not row.keys() <= self.kinds.keys():
            self._add_keys(row)
        if self.always_null:
            self.always_null -= {key for key in self.always_null if row.get(key) is not None}
        if list in types:
            for key, value in row.items():
                if type(value) is list and key in self.kinds:
                    is_nested = not {list, dict}.isdisjoint(map(type, value))
                    self.kinds[key] = "nested lists" if is_nested else self.kinds[key] or "list"

    def _add_keys(self, row: Row) -> None:
        """Each goes after its neighbour, so that rows which lack one do not change the order."""
        place, parents = 0, set()
        for key in row:
            if key not in self.kinds:
                self.keys.insert(place, key)
                self.kinds[key] = None
                self.always_null.add(key)
                parents.add(key.rpartition(".")[0])
            place = self.keys.index(key) + 1
        for parent in sorted(parents - {""}) if self.has_inner_objects else ():
            inner = [key for key in self.keys if key.startswith(f"{parent}.")]
            if len(inner) > _MOST_INNER_KEYS:
                self.maps.add(parent)
                self.kinds = {key: self.kinds[key] for key in self.kinds.keys() - set(inner)}
                self.kinds[parent] = "objects with too many keys"
                self.keys = [*(key for key in self.keys if key not in {*inner, parent}), parent]
        if len(self.keys) > MAX_COLUMNS:
            raise InvalidArgumentError(
                f"{self.name} has more than {MAX_COLUMNS:,} different keys, such as "
                f"{self.keys[-1][:40]!r}; write ids as values, not as keys"
            )


def is_json_lines(text: str) -> bool:
    """If the first line is an object, or most of the first few are."""
    lines = islice(filter(None, map(str.strip, text.splitlines())), _TRIAL_LINES)
    are_objects = list(map(_is_object, lines))
    return any(are_objects[:1]) or 2 * sum(are_objects) > len(are_objects)


def open_json_lines(name: str, path: Path, head: Head) -> JsonLinesFile:
    place: dict[str, Any] = {"name": name, "path": path, **head.place()}
    found = _KeyFinder(columns=(), **place)
    for _ in found.scan((), ignore):
        pass
    if not head.text().strip():
        raise EmptyFileError(f"{name} is empty")
    if not found.rows:
        raise InvalidArgumentError(f"no line of {name} is a JSON object; check --format")
    # A key that is null in one row and an object in another stands for its inner keys.
    keys = [
        key
        for key in found.keys
        if key not in found.always_null - found.maps
        or not any(other.startswith(f"{key}.") for other in found.keys)
    ]
    kinds = [found.kinds[key] for key in keys]
    if found.rows == 1 and _is_a_whole_table(found):
        refuse_json_document()
    return JsonLinesFile(
        columns=tuple(keys),
        keys=tuple(keys),
        has_inner_objects=found.has_inner_objects,
        lists=frozenset(n for n, kind in enumerate(kinds) if kind == "list"),
        unusable={n: kind for n, kind in enumerate(kinds) if kind not in (None, "list")},
        **place,
    )


def _is_a_whole_table(found: _KeyFinder) -> bool:
    """As pandas writes a frame without `lines=True`: rows in a list, or by their numbers."""
    is_by_number = all(key.rpartition(".")[2].isdigit() or key[:1].isdigit() for key in found.keys)
    has_rows = found.kinds.get("data") == "nested lists" or found.maps == set(found.keys)
    return has_rows or (found.has_inner_objects and is_by_number)


def _parse_object(line: str) -> Row:
    row = _decode(line)
    if not isinstance(row, dict):
        raise json.JSONDecodeError("Expecting an object", line, 0)
    return row


def _is_object(line: str) -> bool:
    with suppress(json.JSONDecodeError, RecursionError):
        return bool(_parse_object(line))
    return False


def _flattened(row: Row, maps: Collection[str] = (), prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in row.items():
        if type(value) is not dict:
            yield prefix + key, value
        elif prefix + key not in maps:
            yield from _flattened(value, maps, f"{prefix}{key}.")


def _as_text(values: list[Any]) -> pa.Array:
    try:
        text = pa.array(values, pa.large_string())
    except (pa.ArrowTypeError, UnicodeEncodeError):
        # JSON can hold half of a surrogate pair, which UTF-8 cannot.
        spelt = [_spell(value).encode(errors="backslashreplace") for value in values]
        text = pa.array(spelt, pa.large_string())
    return pc.utf8_trim_whitespace(text.fill_null(""))


def _spell(value: Any) -> str:
    if type(value) is list:
        return LIST_SEPARATOR.join(map(_spell, value))
    return value if type(value) is str else "" if value is None else str(value).lower()
