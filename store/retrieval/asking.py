"""Asks a table's shards, wherever they are, and merges their answers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...comm.rpc.wire import Fields
from ...core.errors import InvalidArgumentError
from ...core.native.arrays import Floats, Words
from ..backend import TableBackend
from ..bags import checked_offsets
from ..protocol.exchange import Exchange
from ..protocol.messages import Reply, array_in, frame
from ..protocol.sharding import Places, split_by_shard
from .requests import check_queries

_NO_IDS: Words = np.empty(0, np.int64)
# Of all shards' answers to one request.
_ANSWER_BYTES, _MOST_QUERIES = 32 << 20, 4096


def _ask(
    table: TableBackend, op: str, fields: Sequence[Fields], arrays: Sequence[Sequence[NDArray[Any]]]
) -> list[Reply]:
    return Exchange(
        [
            (shard, (op, {"uid": table.uid, **own}, list(map(frame, parts))))
            for shard, own, parts in zip(table.shards, fields, arrays, strict=True)
        ]
    ).replies()


def _ask_owners(
    table: TableBackend, op: str, fields: Fields, ids: Words, *more: Words
) -> tuple[list[Places], list[Reply]]:
    places = split_by_shard(ids, len(table.shards))
    arrays = [[each[own] for each in (ids, *more)] for own in places]
    return places, _ask(table, op, [fields] * len(places), arrays)


def _collected(places: Sequence[Places], replies: Sequence[Reply], count: int, at: int) -> Words:
    words = np.empty(count, np.int64)
    for own, (_, frames) in zip(places, replies, strict=True):
        words[own] = array_in(frames, at, np.int64)
    return words


def counts(table: TableBackend, ids: Words) -> Words:
    return _collected(*_ask_owners(table, "counts", {}, ids), len(ids), 0)


def set_counts(table: TableBackend, ids: Words, values: Words) -> None:
    """Passes over ids that have no row."""
    table.require_writable()
    _ask_owners(table, "set_counts", {}, ids, values)


def log_probabilities(table: TableBackend, ids: Words, power: float) -> Floats:
    places, replies = _ask_owners(table, "weights", {"power": power}, ids)
    total = sum(fields["total"] for fields, _ in replies)
    return _logarithms(_collected(places, replies, len(ids), 0) / float(max(total, 1)))


def _logarithms(probabilities: NDArray[np.float64]) -> Floats:
    with np.errstate(divide="ignore"):
        return np.log(probabilities).astype(np.float32)


def sample(
    table: TableBackend, fractions: NDArray[np.float64], power: float
) -> tuple[Words, Floats]:
    """Each fraction, from 0 to below 1, picks an id. Returns those and their log-probabilities."""
    if len(fractions) and not 0 <= fractions.min() <= fractions.max() < 1:
        raise InvalidArgumentError("each of the random numbers must be from 0 to below 1")
    while True:
        totals = _totals(table, power)
        total, ends = sum(totals), np.cumsum(totals)
        spots = np.minimum((fractions * total).astype(np.int64), total - 1)
        places: Sequence[Places] = [slice(None)]
        if len(totals) > 1:
            owners = ends.searchsorted(spots, "right")
            places = [np.flatnonzero(owners == number) for number in range(len(totals))]
        arrays = [[spots[own] - (ends[n] - totals[n])] for n, own in enumerate(places)]
        replies = _ask(table, "draw", [{"power": power, "total": t} for t in totals], arrays)
        present = [fields["total"] for fields, _ in replies]
        if all(now or not before for now, before in zip(present, totals, strict=True)):
            break
    ids, weights = (_collected(places, replies, len(spots), at) for at in (0, 1))
    probabilities = weights / float(total)
    for own, before, now in zip(places, totals, present, strict=True):
        if now and now != before:
            probabilities[own] *= before / now
    return ids, _logarithms(probabilities)


def _totals(table: TableBackend, power: float) -> list[int]:
    shards = len(table.shards)
    replies = [
        each
        for each, _ in _ask(table, "weights", [{"power": power}] * shards, [[_NO_IDS]] * shards)
    ]
    totals: list[int] = [each["total"] for each in replies]
    if not any(each["rows"] for each in replies):
        raise InvalidArgumentError(
            f"table {table.name!r} has no rows to sample; train it first, or put rows into it"
        )
    if not any(totals):
        raise InvalidArgumentError(
            f"table {table.name!r} has counted no id yet; train it first, or sample with power=0"
        )
    if sum(totals) >= 2**63:
        raise InvalidArgumentError(f"the counts to the power {power:g} are too large; lower it")
    return totals


def topk(
    table: TableBackend, queries: Floats, k: int, metric: str, excluded: Words, offsets: Words
) -> tuple[Floats, Words]:
    """The best first, and of equal scores the lower id. l2 scores the distance, so lowest first."""
    check_queries(queries)
    offsets = checked_offsets(offsets, 1, len(excluded))
    owners = np.repeat(np.arange(len(queries)), np.diff(offsets))
    excluded = excluded[np.lexsort((excluded, owners))]
    size = max(min(_ANSWER_BYTES // (12 * k * len(table.shards)), _MOST_QUERIES), 1)
    parts = []
    for start in range(0, max(len(queries), 1), size):
        own, some = offsets[start : start + size + 1], queries[start : start + size]
        arrays: list[NDArray[Any]] = [some, excluded[own[0] : own[-1]], own - own[0]]
        parts.append(_best(table, {"k": k, "metric": metric, "queries": len(some)}, arrays))
    scores, ids = map(np.concatenate, zip(*parts, strict=True))
    for query in np.flatnonzero(scores[:, -1] == -np.inf)[:1]:
        raise InvalidArgumentError(
            f"k is {k:,}, but query {query} excludes all except "
            f"{np.isfinite(scores[query]).sum():,} rows of table {table.name!r}; lower k"
        )
    return (0 - scores if metric == "l2" else scores), ids


def _best(table: TableBackend, fields: Fields, arrays: list[NDArray[Any]]) -> tuple[Floats, Words]:
    shards, count, k = len(table.shards), fields["queries"], fields["k"]
    replies = _ask(table, "topk", [fields] * shards, [arrays] * shards)
    if k > (rows := sum(each["rows"] for each, _ in replies)):
        raise InvalidArgumentError(
            f"k is {k:,}, but table {table.name!r} has only {rows:,} rows; lower k"
        )
    scores, ids = (
        np.concatenate([array_in(frames, at, dtype, count, own["k"]) for own, frames in replies], 1)
        for at, dtype in enumerate((np.float32, np.int64))
    )
    order = np.lexsort((ids, -scores))[:, :k]
    return np.take_along_axis(scores, order, 1), np.take_along_axis(ids, order, 1)
