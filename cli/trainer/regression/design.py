"""Turns rows into the solver's problem: a weight for each id, and what is expected of them.

Besides its own weight, a bucket gets a share of a smooth curve over its column, and an id a share
of one slope over the logarithm of its count. Both let ids with few rows borrow from the others.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .... import Table
from ....core.native.arrays import Words
from ...columns.features import Feature, MomentFeature, NumericFeature
from ...data.dataset import Examples
from .kernels.products import Values
from .solver import Matrix, Problem, Solution

# Each feature's unknowns are in three groups: those of new ids, of ids with an earlier estimate,
# and of its curve or slope.
_NEW, _KNOWN, _TREND, _GROUPS = range(4)
# The spreads that are expected before any row is seen, in logits.
_ID_SPREAD, _BUCKET_SPREAD, _CURVE_SPREAD, _SLOPE_SPREAD = 0.5, 0.15, 0.4, 0.15
_WAVES = 8
_LEAST_IDS_FOR_A_SLOPE = 20
# With this share of rows whose id is the only one of its kind, an unseen id is taken to be rare.
_RARE_SHARE = 0.02


def usual_strengths(features: Sequence[Feature]) -> Values:
    spreads = [
        (_BUCKET_SPREAD, 1, _CURVE_SPREAD)
        if isinstance(feature, NumericFeature)
        else (_ID_SPREAD, 1, _SLOPE_SPREAD)
        for feature in features
    ]
    return np.array(spreads, np.float64).ravel() ** -2


def strongest(features: Sequence[Feature]) -> Values:
    """An earlier estimate may have gone stale, but cannot have become surer."""
    return np.where(np.arange(len(features) * _GROUPS) % _GROUPS == _KNOWN, 1.0, np.inf)


def without_ageing(strengths: Values) -> Values:
    return np.where(np.arange(len(strengths)) % _GROUPS == _KNOWN, 1.0, strengths)


class _Column(NamedTuple):
    ids: Words
    means: Values
    precisions: Values
    """0 for an id without an earlier estimate."""
    trends: Values
    """`[ids, unknowns]`, for the rows at hand."""
    later_trends: Values
    """The same for rows to come."""


@dataclass(frozen=True)
class Design:
    problem: Problem
    columns: list[_Column]

    def store(self, solution: Solution, tables: Sequence[Table]) -> None:
        """Each id's row becomes its weight and that weight's precision."""
        problem, place, trend = self.problem, 0, self.problem.rows.width
        ridge = solution.penalties.strengths[problem.groups] * problem.scales
        for column, table in zip(self.columns, tables, strict=True):
            own = slice(place, place := place + len(column.ids))
            shared = solution.unknowns[trend : (trend := trend + column.trends.shape[1])]
            means = (
                column.means + solution.unknowns[own] + (column.later_trends * shared).sum(axis=1)
            )
            rows = np.stack([means, ridge[own] + solution.information[own]], axis=1)
            table.put(column.ids, rows.astype(np.float32))


def design(examples: Examples, features: Sequence[Feature], tables: Sequence[Table]) -> Design:
    """`tables` hold the earlier estimates."""
    inputs, columns, width = examples.inputs, [], 0
    singles = inputs.ids.shape[1]
    bag_sizes = [np.diff(bag.offsets.to_numpy()) for bag in inputs.bags]
    offsets = np.concatenate([[0], np.cumsum(sum(bag_sizes, np.full(len(inputs), singles)))])
    places, values = np.empty(offsets[-1], np.int32), np.ones(offsets[-1], np.float32)
    free = offsets[:-1].copy()
    for number, ids in enumerate(inputs.ids_by_feature()):
        encoded = pc.dictionary_encode(pa.array(ids))
        codes, distinct = encoded.indices.to_numpy(), encoded.dictionary.to_numpy().copy()
        if number < singles:
            places[free] = width + codes
            free += 1
        else:
            sizes = bag_sizes[number - singles]
            entries = np.repeat(free - (sizes.cumsum() - sizes), sizes) + np.arange(len(ids))
            # As the tables pool them.
            places[entries], values[entries] = width + codes, np.repeat(sizes, sizes) ** -0.5
            free += sizes
        counts = np.bincount(codes, minlength=len(distinct))
        columns.append(_column(features[number], tables[number], distinct, counts))
        width += len(distinct)
    groups = [_GROUPS * n + _KNOWN * (each.precisions > 0) for n, each in enumerate(columns)]
    groups += [
        np.full(each.trends.shape[1], _GROUPS * n + _TREND) for n, each in enumerate(columns)
    ]
    basis, scales = _basis(columns, width), np.concatenate([each.precisions for each in columns])
    problem = Problem(
        Matrix(offsets, places, values, width),
        basis,
        np.concatenate([each.means for each in columns]),
        examples.labels,
        np.concatenate(groups),
        np.concatenate([np.where(scales > 0, scales, 1), np.ones(basis.width - width)]),
    )
    return Design(problem, columns)


def _column(feature: Feature, table: Table, ids: Words, counts: Words) -> _Column:
    means, precisions = table.lookup(ids).double().numpy().T
    trends = later = np.empty((len(ids), 0))
    # An earlier estimate includes the trend. A time to come is unseen, but not therefore quiet.
    if precisions.any() or isinstance(feature, MomentFeature):
        pass
    elif isinstance(feature, NumericFeature):
        trends = later = _waves(ids, len(feature.edges) + 1)
    elif len(ids) > _LEAST_IDS_FOR_A_SLOPE:
        # The count is that of the other rows, plus one. A row to come is not among those counted.
        trends, later = (np.log(counts + more)[:, None] - _unseen_level(counts) for more in (0, 1))
    return _Column(ids, means, precisions, trends, later)


def _waves(buckets: Words, count: int) -> Values:
    """The slowest components of a random walk over the buckets. The missing bucket has none."""
    waves = np.arange(1, min(_WAVES + 1, count) if count > 2 else 1)
    angles = np.pi * np.outer(buckets + 0.5, waves) / count
    return np.asarray(np.cos(angles) / waves * (buckets >= 0)[:, None])


def _unseen_level(counts: Words) -> float:
    """The logarithm of the count that an unseen id stands for, since its weight is 0."""
    rarity = min((counts == 1).sum() / counts.sum() / _RARE_SHARE, 1)
    return float((1 - rarity) * np.average(np.log(counts), weights=counts))


def _basis(columns: Sequence[_Column], ids: int) -> Matrix:
    places, values, place, trend = [], [], 0, ids
    for column in columns:
        count, shared = column.trends.shape
        own = np.arange(place, place := place + count)[:, None]
        others = np.arange(trend, trend := trend + shared)
        places.append(np.hstack([own, np.broadcast_to(others, (count, shared))]).astype(np.int32))
        values.append(np.hstack([np.ones((count, 1)), column.trends]).astype(np.float32))
    sizes = np.concatenate([[0], *(np.full(*each.shape) for each in places)])
    return Matrix(sizes.cumsum(), np.concatenate(places, None), np.concatenate(values, None), trend)
