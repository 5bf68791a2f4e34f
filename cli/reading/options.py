"""The flags that say how files are written. Each one left at None is detected."""

import codecs
from dataclasses import dataclass, field
from typing import ClassVar

from ...core.errors import InvalidArgumentError
from ..choices import DateOrder, FileFormat

_SEPARATOR_NAMES = {"tab": "\t", r"\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}


@dataclass(frozen=True)
class Habits:
    """How a model's training files were written. Flags, and what a new file shows, come first."""

    file_format: FileFormat = FileFormat.AUTO
    separator: str | None = None
    encoding: str | None = None
    header: tuple[str, ...] | None = None
    has_no_header: bool = False
    header_flag: bool | None = None
    quotes: bool | None = None
    skipped: tuple[int, int] = (0, 0)
    """The lines of --skip-lines, and their checksum."""


@dataclass(frozen=True)
class ReadOptions:
    file_format: FileFormat = FileFormat.AUTO
    separator: str | None = None
    encoding: str | None = None
    header: bool | None = None
    skip_lines: int | None = None
    quotes: bool | None = None
    decimal: str | None = None
    names: tuple[str, ...] | None = None
    list_separator: str | None = None
    date_order: DateOrder | None = None
    habits: Habits = field(default_factory=Habits)
    is_for_training: bool = False

    NO_FLAGS: ClassVar = ("habits", "is_for_training")


def parse_separator(text: str) -> str:
    separator = _SEPARATOR_NAMES.get(text.lower(), text.replace(r"\t", "\t"))
    # A word is more likely a name that we do not know than a separator.
    is_a_word = len(separator) > 1 and separator.isalpha()
    if not separator or is_a_word or not set(separator).isdisjoint('"\r\n\0'):
        raise InvalidArgumentError(f"give the characters themselves, or tab or space; not {text!r}")
    return separator


def parse_names(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(","))


def parse_encoding(text: str) -> str:
    try:
        "".encode(text)
    except (LookupError, ValueError):
        raise InvalidArgumentError(f"{text!r} is not a text encoding that Python knows") from None
    return codecs.lookup(text).name


def parse_decimal(text: str) -> str:
    mark = {"point": ".", "comma": ","}.get(text.lower(), text)
    if mark not in (".", ","):
        raise InvalidArgumentError(f"give point or comma; got {text!r}")
    return mark
