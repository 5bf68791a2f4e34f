"""Column names, and how a name that a user typed finds its column."""

import difflib
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from ...core.errors import InvalidArgumentError

# The label's name in formats that have no header.
LABEL = "label"
CRITEO_NUMERIC = tuple(f"I{number}" for number in range(1, 14))
CRITEO_CATEGORICAL = tuple(f"C{number}" for number in range(1, 27))
CRITEO_WIDTH = 1 + len(CRITEO_NUMERIC) + len(CRITEO_CATEGORICAL)
_TYPED = re.compile(r"(.+):(token|float|token_seq|float_seq)", re.IGNORECASE)
_ROLE_OF_TYPE = {"token": "categorical", "float": "numeric", "token_seq": "lists"}


class GivenRole(NamedTuple):
    """A column's role as a flag would name it, and who gave it."""

    flag: str
    reason: str


def role_in_name(name: str) -> GivenRole | None:
    """That of a typed name, such as RecBole's `user_id:token`."""
    found = _TYPED.fullmatch(name.lower())
    return found and GivenRole(_ROLE_OF_TYPE.get(found[2], "drop"), f"of type {found[2]}")


def bare(name: str) -> str:
    return found[1] if (found := _TYPED.fullmatch(name)) else name


def plain(name: str) -> str:
    """What two spellings of a name share, whatever their letter case, spacing and type."""
    return re.sub(r"[\s_\ufeff-]+", "", unicodedata.normalize("NFKC", bare(name)).casefold())


def find(name: str, columns: Sequence[str]) -> str | None:
    alike = [column for column in columns if plain(column) == plain(name)]
    return name if name in columns else alike[0] if len(alike) == 1 else None


def nearest(name: str, columns: Sequence[str]) -> str | None:
    by_plain = {plain(column): column for column in columns}
    guess = f"column{name}" if name.isdigit() else plain(name)
    close = difflib.get_close_matches(guess, by_plain, n=1, cutoff=0.55)
    return by_plain[close[0]] if close else None


def is_positional(name: str) -> bool:
    return re.fullmatch(r"column\d+", name) is not None


def names_from(header: Sequence[str], file: str) -> tuple[str, ...]:
    """A column with no name gets its position."""
    names = [name or f"column{position}" for position, name in enumerate(header, start=1)]
    if len(set(names)) < len(names):
        repeated = next(name for name in names if names.count(name) > 1)
        raise InvalidArgumentError(
            f"{file} has two columns named {repeated!r}; rename one, or pass --no-header if that "
            "line is data"
        )
    return tuple(names)


def criteo_names(width: int, may_end_with_separator: bool, file: str) -> tuple[str, ...]:
    features = (*CRITEO_NUMERIC, *CRITEO_CATEGORICAL)
    if may_end_with_separator and width == CRITEO_WIDTH + 1:
        width -= 1
    if width not in (len(features), CRITEO_WIDTH):
        raise InvalidArgumentError(
            f"{file} has {width} columns, but Criteo's format has a label, "
            f"{len(CRITEO_NUMERIC)} integers and {len(CRITEO_CATEGORICAL)} categories"
        )
    return features if width == len(features) else (LABEL, *features)


def names_in(values: Sequence[str], columns: Sequence[str]) -> list[str]:
    """Commas separate names, unless a whole value is one, as `Weight, kg` may be."""
    names: list[str] = []
    for value in values:
        names += [value] if find(value, columns) else value.split(",")
    return [name.strip() for name in names if name.strip()]
