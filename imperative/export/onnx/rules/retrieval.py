"""Counts, their probabilities and top-k. `TableSample` has no rule: a file has no generator."""

import math

import numpy as np

from .....ops.table.retrieval import TableCounts, TableLogProbabilities, TableTopK
from .....store.catalog import resolve
from .....store.kernels.ranking import SHORTEST
from .....store.retrieval import asking
from ..builder import BOOL, DOUBLE, FLOAT, INT64, Builder, Value
from ..lowering import writes
from ..rows import Rows
from .guards import checked_offsets
from .lookups import bag_of_each

_LARGEST = np.float64(np.finfo(np.float32).max)
_NUMBERS_AT_ONCE, _FEWEST_ROWS = 1 << 20, 16


@writes(TableCounts)
def _counts(op: TableCounts, rows: Rows, ids: Value) -> list[Value]:
    handle = resolve(op.table)
    counts = rows.column(handle, "counts", lambda own: asking.counts(handle.settled(), own))
    entries, is_found = rows.find(handle, ids)
    return [rows.g.Where(is_found, rows.g.Gather(counts, entries), 0)]


@writes(TableLogProbabilities)
def _logarithms(op: TableLogProbabilities, rows: Rows, ids: Value) -> list[Value]:
    handle = resolve(op.table)
    known = rows.column(
        handle, op.power, lambda own: asking.log_probabilities(handle.settled(), own, op.power)
    )
    entries, is_found = rows.find(handle, ids)
    return [rows.g.Where(is_found, rows.g.Gather(known, entries), -math.inf)]


def _scores(g: Builder, metric: str, queries: Value, block: Value) -> Value:
    """As `store/kernels/ranking.py` has them: in float64, rounded once, and higher is better."""
    if metric == "l2":
        squares = g.ReduceSumSquare(queries.unsqueeze(1) - block, [2], keepdims=0)
        scores = g.Neg(g.Sqrt(squares))
    else:
        scores = g.Gemm(queries, block, transB=1)
    if metric == "cosine":
        lengths = (g.Sqrt(g.ReduceSumSquare(each, [1])) for each in (queries, block))
        first, second = (g.Max(each, np.float64(SHORTEST)) for each in lengths)
        scores /= first * g.Transpose(second)
    return g.Clip(scores, -_LARGEST, _LARGEST).to(FLOAT)


@writes(TableTopK)
def _topk(
    op: TableTopK, rows: Rows, queries: Value, excluded: Value, offsets: Value
) -> list[Value]:
    """Rows come in blocks by rising id, and of equal scores ONNX's `TopK` takes the first."""
    g, handle = rows.g, resolve(op.table)
    bank, number, ids = rows.place(handle)
    offsets = checked_offsets(g, offsets.unsqueeze(0), excluded.size(), 1, "the offsets of exclude")
    is_wrong = g.any(g.IsNaN(queries - queries)) | ~g.Equal(offsets.size(1), queries.size() + 1)
    check = g.refuse(is_wrong, "the queries of topk must be finite, with one exclude for each")
    owners = bag_of_each(g, offsets.reshape(-1).cut(1), excluded.size())
    banned, is_found = rows.find(handle, excluded)
    # One more query, so that no batch is empty. It takes the exclusions of the other blocks.
    spare = queries.size() + check
    queries, count = g.join([queries, g.full(0.0, 1, handle.dim)]).to(DOUBLE), spare + 1
    per_row = count * handle.dim if op.metric == "l2" else count + handle.dim
    size = g.Div(_NUMBERS_AT_ONCE, per_row) + max(op.k, _FEWEST_ROWS)

    def step(turn: Value, go_on: Value, best: Value, entries: Value) -> list[Value]:
        start = size * turn
        width = g.Where(start + size < len(ids), size, len(ids) - start)
        own = g.range(width) + start
        scores = _scores(g, op.metric, queries, rows.at(bank, number, own).to(DOUBLE))
        is_here = is_found & (banned >= start) & (banned < start + width)
        places = g.Where(is_here, owners * width + banned - start, spare * width)
        scores = g.ScatterElements(scores.reshape(-1), places, g.full(-math.inf, places.size()))
        scores = g.join([best, scores.reshape(count, width)], 1)
        best, winners = g.several("TopK", 2, scores, [op.k], axis=1)
        entries = g.join([entries, g.full(own, count, width)], 1)
        return [go_on, best, g.GatherElements(entries, winners, axis=1)]

    body = g.subgraph(step, [INT64, BOOL, FLOAT, INT64], [BOOL, FLOAT, INT64])
    for each in body.input[:2]:
        each.type.tensor_type.shape.SetInParent()  # scalars
    turns = ((size + (len(ids) - 1)) / size).reshape()
    first = g.full(-math.inf, count, op.k), g.full(0, count, op.k)
    best, entries = (e.cut(0, -1) for e in g.several("Loop", 2, turns, True, *first, body=body))
    message = f"k is {op.k}, but a query of topk excludes too many rows for that; lower k"
    check = g.refuse(g.any(g.IsInf(best)), message)
    found = g.Gather(rows.column(handle, "ids", lambda own: own), entries)
    return [g.after(check, each) for each in (0.0 - best if op.metric == "l2" else best, found)]
