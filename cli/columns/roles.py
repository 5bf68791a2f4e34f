"""Infers which columns are categories, numbers, times, lists or of no use."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from ...core.errors import InvalidArgumentError
from ...core.native.arrays import Floats, Words
from ..reading.column_names import GivenRole, bare
from ..reading.number_formats import is_missing
from ..reading.text_table import LIST_SEPARATOR, matches, select
from ..reading.time_formats import depends_on_order
from .categories import category_ids
from .features import (
    BagFeature,
    CategoricalFeature,
    Feature,
    ListFeature,
    MomentFeature,
    NumericFeature,
    PairsFeature,
    TimeFeature,
    bucket_edges,
)
from .lists import find_separator, has_bars_or_brackets, infer_separator, list_ids
from .numbers import Numbers, Values, parse_numbers
from .times import DAY, HOUR, Part, parse_times

_ID_WORDS = frozenset({"id", "uid", "key", "code", "sku", "zip", "zipcode", "postcode", "hash"})
_ID_NAME = re.compile(
    "(user|item|movie|product|customer)(id)?|(session|ad|campaign|device|account|shop|site|row)id"
)
_TIME_WORDS = frozenset({"time", "timestamp", "ts", "date", "datetime", "at", "epoch"})
# A leading zero, or more digits than a float holds.
_ID_SPELLING = r"^(0\d+|-?\d{16,})(\.0+)?$"
_MAX_STRAY_SHARE = 0.1
_UNIQUE_SHARE = 0.99
_MIN_ROWS_PER_ID = 4
_MIN_Z_SCORE = 10
_MOST_TIMES_TRIED = 10_000
_VERSION = r"^(\d\.\d+|\d+\.\d)\.\d\d$"
# How many values each part of a time has, and how long the data must last for them to come round.
_CYCLES: dict[Part, tuple[int, int]] = {
    "hour": (24, 0),
    "weekday": (7, 6 * DAY),
    "day": (31, 58 * DAY),
    "month": (12, 366 * DAY),
}
UNIQUE, _CONSTANT = "different in every row", "the same in every row"


@dataclass(frozen=True)
class RoleOverrides:
    drop: Sequence[str] = ()
    categorical: Sequence[str] = ()
    numeric: Sequence[str] = ()
    lists: Sequence[str] = ()
    times: Sequence[str] = ()

    def flags_by_column(self, label: str, resolve: Callable[[str], str]) -> dict[str, str]:
        flags: dict[str, str] = {}
        for flag, names in {"label": [label], **vars(self)}.items():
            for name in map(resolve, names):
                if flags.setdefault(name, flag) != flag:
                    raise InvalidArgumentError(
                        f"{name!r} is named by both --{flags[name]} and --{flag}"
                    )
        return flags


@dataclass(frozen=True)
class ColumnRole:
    column: str
    features: tuple[Feature, ...]
    """Empty for a column that is left out."""
    reason: str


@dataclass(frozen=True)
class Evidence:
    """A column's values in a sample of the rows, and what else is known of it."""

    name: str
    text: pa.Array
    labels: Floats
    all_rows: int
    distinct_share: float
    list_separator: str | None = None
    is_forecast: bool = False
    """The held-out rows are the latest."""


def forced_role(column: Evidence, given: GivenRole) -> ColumnRole:
    name, text, (flag, reason) = column.name, column.text, given
    if flag == "categorical":
        return ColumnRole(name, (CategoricalFeature(name),), reason)
    if flag == "pairs":
        is_empty = not matches(text, ".").any()
        return (
            ColumnRole(name, (), _CONSTANT)
            if is_empty
            else ColumnRole(name, (PairsFeature(name),), reason)
        )
    if flag == "lists":
        usual = " " if name.lower().endswith(":token_seq") else None
        separator = column.list_separator or find_separator(text, usual) or LIST_SEPARATOR
        return ColumnRole(name, (ListFeature(name, separator),), reason)
    if flag == "times":
        if (role := time_role(column, reason)) is None:
            example = text[int((~is_missing(text)).argmax())].as_py()[:40]
            raise InvalidArgumentError(
                f"{name!r} holds no date or time, only text like {example!r}"
            )
        return role
    numbers = parse_numbers(text)
    if numbers.unreadable.any() and np.isnan(numbers.values).all():
        example = text[int(numbers.unreadable.argmax())].as_py()
        raise InvalidArgumentError(
            f"{name!r} cannot be numeric: it holds no number, only text like {example[:40]!r}"
        )
    return ColumnRole(name, (NumericFeature(name, bucket_edges(numbers.values)),), reason)


def infer_role(column: Evidence, only_bars: bool = False) -> ColumnRole:
    """For a column that does not hold times. With `only_bars`, nothing else separates a list."""
    name, text = column.name, column.text
    distinct = len(np.unique(category_ids(text)))
    if distinct == 1:
        return ColumnRole(name, (), _CONSTANT)
    is_unique = min(distinct / len(text), column.distinct_share) >= _UNIQUE_SHARE
    spellings = text.unique()
    reason = _reason_to_be_categorical(name, spellings)
    separator = LIST_SEPARATOR if has_bars_or_brackets(text) else None
    if not only_bars and (separator or reason):
        separator = infer_separator(text, column.list_separator, 2 * distinct > len(text))
    if separator is not None:
        items = list_ids(text, separator=separator).flatten()
        if is_unique and len(items.unique()) >= _UNIQUE_SHARE * len(items):
            return ColumnRole(name, (), UNIQUE)
        return ColumnRole(name, (ListFeature(name, separator),), "lists")
    if reason is not None:
        features = () if is_unique else (CategoricalFeature(name),)
        return ColumnRole(name, features, UNIQUE if is_unique else reason)
    numbers = parse_numbers(text)
    if is_unique and _is_a_counter(numbers.values, column.all_rows):
        return ColumnRole(name, (), UNIQUE)
    return _numeric_role(name, numbers, column.labels)


def features_of(roles: Sequence[ColumnRole], source: str) -> tuple[Feature, ...]:
    """The features of all columns, with the bags last, as `encode` needs them."""
    features = [feature for role in roles for feature in role.features]
    if not features:
        reasons = "".join(f"; {role.column} is left out ({role.reason})" for role in roles)
        raise InvalidArgumentError(f"{source} has no column to learn from{reasons}")
    return tuple(sorted(features, key=lambda feature: isinstance(feature, BagFeature)))


def holds_times(name: str, text: pa.Array) -> bool:
    """Numbers only count as times under a name like `timestamp`, and so does 1.2.10."""
    spellings = text[:_MOST_TIMES_TRIED].unique()
    spellings = select(spellings, ~is_missing(spellings))
    is_named = not (_TIME_WORDS | {"day", "hour", "dt"}).isdisjoint(_words(bare(name)))
    is_time = ~np.isnan(parse_times(spellings).clock) | depends_on_order(spellings)
    if not is_named:
        is_time &= np.isnan(parse_numbers(spellings).values) & ~matches(spellings, _VERSION)
    return len(spellings) > 0 and bool(is_time.mean() >= 1 - _MAX_STRAY_SHARE)


def time_role(column: Evidence, reason: str) -> ColumnRole | None:
    """None if no value is a time."""
    name, times = column.name, parse_times(column.text)
    moments = times.part("time")
    if np.isnan(moments).all():
        return None
    if len(np.unique(moments)) == 1:
        return ColumnRole(name, (), _CONSTANT)
    edges = bucket_edges(moments)
    features: list[Feature] = [TimeFeature(name, edges, "time")]
    span = np.nanmax(moments) - np.nanmin(moments)
    for part, (values, least_span) in _CYCLES.items():
        found = times.part(part)
        if span >= least_span and np.nanmin(found) < np.nanmax(found):
            features.append(TimeFeature(name, tuple(map(float, range(1, values))), part))
    # The rows to predict come later, so their own day has never been seen.
    for seconds in () if column.is_forecast else (1, HOUR, DAY):
        moment = MomentFeature(name, seconds)
        distinct = len(np.unique(moment.ids(times)))
        if len(edges) + 1 < distinct <= len(moments) / _MIN_ROWS_PER_ID:
            features.append(moment)
            break
    return ColumnRole(name, tuple(features), reason)


def _reason_to_be_categorical(name: str, spellings: pa.Array) -> str | None:
    numbers = parse_numbers(spellings)
    readable, words = ~np.isnan(numbers.values), _words(name)
    if not readable.any():
        return "text"
    if _is_named_like_an_id(words) and (_are_whole(numbers.values) or numbers.unreadable.any()):
        return "named like an id"
    is_a_time = not _TIME_WORDS.isdisjoint(words)
    if _are_whole(numbers.values) and not is_a_time and matches(spellings, _ID_SPELLING).any():
        return "written like an id"
    return "text" if numbers.unreadable.sum() > _MAX_STRAY_SHARE * len(spellings) else None


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def _is_named_like_an_id(words: list[str]) -> bool:
    if not words:
        return False
    is_a_thing = _ID_NAME.fullmatch("".join(words)) is not None
    return words[0] == "id" or words[-1] in _ID_WORDS or is_a_thing


def _are_whole(values: Values) -> bool:
    return bool((np.isnan(values) | (values == np.floor(values))).all())


def _is_a_counter(values: Values, rows: int) -> bool:
    """Row numbers, as opposed to amounts that merely never repeat."""
    return _are_whole(values) and bool(np.nanmax(values) - np.nanmin(values) < 3 * rows)


def _numeric_role(name: str, numbers: Numbers, labels: Floats) -> ColumnRole:
    values = numbers.values
    numeric = NumericFeature(name, bucket_edges(values))
    if _are_whole(values) and _exact_values_matter(values, numeric.buckets(values), labels):
        return ColumnRole(name, (numeric, CategoricalFeature(name)), "exact values matter too")
    return ColumnRole(name, (numeric,), "numbers")


def _exact_values_matter(values: Values, buckets: Words, labels: Floats) -> bool:
    """Find ids that nothing else gives away, such as a column `who` of 1, 2, 3...

    Neighbouring quantities behave alike and neighbouring ids do not, so this is a chi-squared
    test of whether the values within each bucket share one mean label.
    """
    _, first_rows, value_of_row, counts = np.unique(
        values, return_index=True, return_inverse=True, return_counts=True
    )
    if len(values) < _MIN_ROWS_PER_ID * len(counts):
        return False
    _, bucket_of_row = np.unique(buckets, return_inverse=True)
    bucket_rates = np.bincount(bucket_of_row, labels) / np.bincount(bucket_of_row)
    rates = bucket_rates[bucket_of_row[first_rows]]
    surplus = np.bincount(value_of_row, labels) - counts * rates
    squares = np.bincount(bucket_of_row, labels**2) / np.bincount(bucket_of_row)
    variances = squares[bucket_of_row[first_rows]] - rates**2
    chi_squared = (surplus**2 / np.maximum(counts * variances, 1e-9)).sum()
    freedom = len(counts) - len(bucket_rates)
    return freedom > 0 and bool(chi_squared - freedom > _MIN_Z_SCORE * np.sqrt(2 * freedom))
