"""Keeps each query's best rows, as blocks of rows go by.

A matrix product, whose rounding depends on the library and on a row's place, only tells which rows
may be among the best. Those are scored again here, in float64 and in a fixed order.
"""

import numpy as np
from numpy.typing import NDArray

from ...core.native.jit import inlined, kernel

Floats = NDArray[np.float32]
Words = NDArray[np.int64]

METRICS = ("dot", "cosine", "l2")
DOT, COSINE, L2 = range(len(METRICS))
# As in `torch.nn.functional.normalize`.
SHORTEST = 1e-12
_LARGEST = float(np.finfo(np.float32).max)


@inlined
def _score(metric: int, query: Floats, row: Floats) -> np.float32:
    """Higher is better, so a distance is negated."""
    total = query_squares = row_squares = 0.0
    for j in range(len(row)):
        q, r = np.float64(query[j]), np.float64(row[j])
        total += (q - r) * (q - r) if metric == L2 else q * r
        query_squares, row_squares = query_squares + q * q, row_squares + r * r
    if metric == COSINE:
        total /= max(np.sqrt(query_squares), SHORTEST) * max(np.sqrt(row_squares), SHORTEST)
    elif metric == L2:
        total = -np.sqrt(total)
    return np.float32(min(max(total, -_LARGEST), _LARGEST))


@inlined
def _is_worse(score: np.float32, key: int, other_score: np.float32, other_key: int) -> bool:
    return bool(score < other_score or (score == other_score and key > other_key))


@inlined
def _replace_worst(scores: Floats, ids: Words, score: np.float32, key: int) -> None:
    """In a heap that has the worst first."""
    at = 0
    while 2 * at + 1 < len(ids):
        child = 2 * at + 1
        if child + 1 < len(ids) and _is_worse(
            scores[child + 1], ids[child + 1], scores[child], ids[child]
        ):
            child += 1
        if not _is_worse(scores[child], ids[child], score, key):
            break
        scores[at], ids[at], at = scores[child], ids[child], child
    scores[at], ids[at] = score, key


@inlined
def _has(ordered: Words, start: int, stop: int, key: int) -> bool:
    while start < stop:
        middle = (start + stop) >> 1
        if ordered[middle] == key:
            return True
        start, stop = (middle + 1, stop) if ordered[middle] < key else (start, middle)
    return False


@kernel
def keep_best(
    metric: int,
    queries: Floats,
    lengths: Floats,
    excluded: Words,
    offsets: Words,
    rows: Floats,
    ids: Words,
    squares: Floats,
    products: Floats,
    bars: Floats,
    best_scores: Floats,
    best_ids: Words,
) -> None:
    """`products` is [rows, queries], of the queries that have these `lengths`, and `squares` has
    the rows' squared lengths. `bars` has what each query's estimate must reach.

    An estimate is too high by at least all that float32 can have lost. One that is NaN passes.
    """
    dim = rows.shape[1]
    error = np.float32((dim + 8) * 2.0**-22)
    for r in range(len(ids)):
        length = np.sqrt(squares[r]) + np.float32(1e-18 * dim)
        gain, shift = np.float32(1), np.float32(0)
        if metric == COSINE:
            gain = np.float32(1) / max(np.sqrt(squares[r]), np.float32(SHORTEST))
        elif metric == L2:
            gain, shift = np.float32(2), squares[r] * (error - np.float32(1))
        reach, own, failing = length * gain, products[r], np.int32(0)
        for q in range(len(bars)):
            estimate = own[q] * gain + shift + reach * lengths[q] * error
            failing = np.int32(failing + np.int32(estimate < bars[q]))
        if failing == len(bars):
            continue
        for q in range(len(bars)):
            if own[q] * gain + shift + reach * lengths[q] * error < bars[q]:
                continue
            score = _score(metric, queries[q], rows[r])
            if _is_worse(best_scores[q, 0], best_ids[q, 0], score, ids[r]) and not _has(
                excluded, offsets[q], offsets[q + 1], ids[r]
            ):
                _replace_worst(best_scores[q], best_ids[q], score, ids[r])
                worst = np.float64(best_scores[q, 0])
                if metric == L2:
                    bar = np.float64(lengths[q]) ** 2 * (1 - error) - worst * worst * (1 + error)
                else:
                    bar = worst - abs(worst) * error
                bars[q] = min(bar - 1e-36, _LARGEST) if worst > -_LARGEST else -np.inf
