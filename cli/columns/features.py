"""Features: each turns one column of text into one id per row, or into a bag of ids."""

from collections.abc import Sequence
from itertools import zip_longest

import msgspec
import numpy as np

from ... import Table
from ...core.native.arrays import Words
from ..reading.text_table import LIST_SEPARATOR, Mask, TextTable
from .categories import category_ids
from .inputs import Inputs
from .kernels.values import find_buckets
from .lists import list_ids, pair_ids
from .numbers import Values, parse_numbers
from .times import Part, Times, parse_times

MISSING_BUCKET = -1
_MISSING_MOMENT = -(2**63)


class _Feature(msgspec.Struct, frozen=True, tag_field="role", omit_defaults=True):
    column: str

    @property
    def role(self) -> str:
        return str(self.__struct_config__.tag)


class CategoricalFeature(_Feature, frozen=True, tag="categorical"):
    """The id is a hash of the text."""


class ListFeature(_Feature, frozen=True, tag="list"):
    """The ids are the hashes of the items."""

    separator: str = LIST_SEPARATOR
    history_of: str | None = None
    """The column whose vectors the items share."""


class PairsFeature(_Feature, frozen=True, tag="pairs"):
    """The ids are those of libsvm's pairs. They stand for columns, so they also interact."""


class NumericFeature(_Feature, frozen=True, tag="numeric"):
    """The id is a bucket: bucket `i` holds the values from `edges[i - 1]` to below `edges[i]`."""

    edges: tuple[float, ...]

    def buckets(self, values: Values) -> Words:
        buckets = np.empty(len(values), np.int64)
        # A copy, since read-only values would have the kernel compiled once more.
        find_buckets(np.array(self.edges, np.float64), values.copy(), MISSING_BUCKET, buckets)
        return buckets


class TimeFeature(NumericFeature, frozen=True, tag="time"):
    """The number is one part of a time, such as its hour."""

    part: Part


class MomentFeature(_Feature, frozen=True, tag="moment"):
    """The id is a time's own second, hour or day, for what was special then."""

    seconds: int

    def ids(self, times: Times) -> Words:
        moments = np.floor(times.clock / self.seconds)
        return np.where(np.isnan(moments), _MISSING_MOMENT, np.nan_to_num(moments).astype(np.int64))


Feature = (
    CategoricalFeature | NumericFeature | TimeFeature | MomentFeature | ListFeature | PairsFeature
)
BagFeature = ListFeature | PairsFeature
AnyTimeFeature = TimeFeature | MomentFeature


def columns_of_numbers(features: Sequence[Feature]) -> list[str]:
    return [feature.column for feature in features if type(feature) is NumericFeature]


def columns_of_times(features: Sequence[Feature]) -> list[str]:
    return list(dict.fromkeys(each.column for each in features if isinstance(each, AnyTimeFeature)))


class StrayWords:
    """Counts the text in columns of numbers or times, which is taken as missing."""

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}
        self._examples: dict[str, str] = {}

    def add(self, table: TextTable, column: str, unreadable: Mask, kind: str) -> None:
        if len(rows := np.flatnonzero(unreadable)):
            example = f"{table.columns[column][rows[0]].as_py()[:40]!r} ({table.place(rows[0])})"
            self._examples.setdefault(column, f"{kind}, such as {example}")
            self._counts[column] = self._counts.get(column, 0) + len(rows)

    def notes(self, rows: int) -> list[str]:
        return [
            f"{column}: {self._counts[column]:,} of {rows:,} values are not {example}; they count "
            "as missing"
            for column, example in self._examples.items()
        ]


def encode(
    table: TextTable,
    features: Sequence[Feature],
    strays: StrayWords | None = None,
    trained: Sequence[Table] = (),
) -> Inputs:
    """Bags come last among `features`. `trained` has a stored model's table for each."""
    ids, places, bags, strays = [], [], [], strays or StrayWords()
    times = {name: parse_times(table.columns[name]) for name in columns_of_times(features)}
    for name, found in times.items():
        strays.add(table, name, found.unreadable, "times")
    for feature, rows in zip_longest(features, trained):
        text = table.columns[feature.column]
        if isinstance(feature, CategoricalFeature):
            ids.append(category_ids(text, rows))
        elif isinstance(feature, MomentFeature):
            ids.append(feature.ids(times[feature.column]))
        elif isinstance(feature, ListFeature):
            bags.append(list_ids(text, rows, feature.separator))
        elif isinstance(feature, PairsFeature):
            bags.append(pair_ids(text))
        else:
            if isinstance(feature, TimeFeature):
                values = times[feature.column].part(feature.part)
            else:
                values = (numbers := parse_numbers(text)).values
                strays.add(table, feature.column, numbers.unreadable, "numbers")
            ids.append(feature.buckets(values))
            count = len(feature.edges) + 1
            place_of_bucket = np.append((2 * np.arange(count) + 1) / count - 1, 0)
            places.append(place_of_bucket.astype(np.float32)[ids[-1]])
    return Inputs(
        np.array(ids, np.int64).reshape(len(ids), len(table)).T.copy(),
        np.array(places, np.float32).reshape(len(places), len(table)).T.copy(),
        tuple(bags),
    )


def bucket_edges(values: Values) -> tuple[float, ...]:
    """Cut `values` into buckets of about equal size; more rows afford more buckets."""
    distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    wanted = int(np.clip(np.cbrt(counts.sum()), 4, 128))
    if len(distinct) <= wanted:
        return tuple(distinct[1:].tolist())
    # Capped, so that one very common value (often 0) does not use up the others' buckets.
    weights = counts.astype(np.float64)
    for _ in range(20):
        weights = np.minimum(weights, weights.sum() / wanted)
    middles = np.cumsum(weights) - weights / 2
    buckets = (middles / weights.sum() * wanted).astype(np.int64)
    return tuple(distinct[1:][np.diff(buckets) > 0].tolist())
