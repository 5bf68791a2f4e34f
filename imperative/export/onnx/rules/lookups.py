"""The ops that read rows by id. Features that are alike share their nodes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .....core.dispatch import apply
from .....core.trait import op_trait
from .....ops.embedding.features import FeatureLookups, SplitFeatures
from .....ops.embedding.gpups import AnchoredPullGpupsSparse
from .....ops.embedding.gpups_slots import PADDING_ID
from .....ops.embedding.lookup import PooledLookup
from .....ops.embedding.merged import LookupResult, MergedLookups
from .....ops.table.flat import LocalLookupFlat
from .....ops.table.rows import TableContains, TableLookup
from .....store.catalog import resolve
from .....store.handles import TableHandle
from ..builder import FLOAT, Builder, Value
from ..lowering import writes
from ..rows import Rows
from .guards import checked_offsets


class _Request(NamedTuple):
    """As for `PooledLookup`, with `bags` in either of its forms."""

    handles: Sequence[TableHandle]
    bags: Sequence[Value]
    mode: str = "sum"
    padding_id: int | None = None


def _look_up(rows: Rows, requests: Sequence[_Request]) -> list[Value]:
    """Each one's [batch, features, dim]."""
    alike: dict[Any, list[int]] = {}
    for number, (handles, bags, mode, padding_id) in enumerate(requests):
        banks = frozenset(rows.place(each).bank for each in handles)
        form = (bags[1].shape, len(handles), len(bags), mode) if bags[1:] else bags[0].shape[0]
        alike.setdefault((banks, padding_id, form), []).append(number)
    results: dict[int, Value] = {}
    for numbers in alike.values():
        own = [requests[n] for n in numbers]
        pooled = (_pool if own[0].bags[1:] else _read)(rows, own)
        parts = rows.g.split(pooled, [len(each.handles) for each in own], 1)
        results.update(zip(numbers, parts, strict=True))
    return [results[n] for n in range(len(requests))]


def _read(rows: Rows, requests: Sequence[_Request]) -> Value:
    g, handles = rows.g, [handle for each in requests for handle in each.handles]
    ids, padding_id = g.join([each.bags[0] for each in requests], 1), requests[0].padding_id
    found = rows.read(handles, np.arange(len(handles)), ids)
    if padding_id is None:
        return found
    return g.Where(g.Equal(ids, padding_id).unsqueeze(2), 0.0, found)


def bag_of_each(g: Builder, ends: Value, count: Value) -> Value:
    """For `count` ids in bags that end at `ends`."""
    marks = g.ScatterElements(g.full(0, count + 1), ends, g.full(1, ends.size()), reduction="add")
    return g.CumSum(marks, 0).cut(0, -1)


def _pool(rows: Rows, requests: Sequence[_Request]) -> Value:
    g, handles = rows.g, [handle for each in requests for handle in each.handles]
    (own, _, mode, padding_id), dim = requests[0], handles[0].dim
    by_kind = list(zip(*(each.bags for each in requests), strict=True))
    ids, offsets, *weights = map(g.join, by_kind)
    sizes = g.join([each.size() for each in by_kind[0]])
    offsets = offsets.reshape(len(requests), by_kind[1][0].size())
    offsets = checked_offsets(g, offsets, sizes, len(own), "offsets")
    ends = (offsets.cut(1, axis=1) + g.CumSum(sizes, 0, exclusive=1).unsqueeze(1)).reshape(-1)
    bags, bag = ends.size(), bag_of_each(g, ends, ids.size())
    batch, ids, bag = bags / len(handles), ids.unsqueeze(1), bag.unsqueeze(1)
    features = bag / g.Where(batch < 1, 1, batch) if len(set(handles)) > 1 else [0]
    found = g.Squeeze(rows.read(handles, features, ids), [1])
    if weights:
        is_wrong = g.any(~g.Equal(sizes, g.join([each.size() for each in by_kind[2]])))
        check = g.refuse(is_wrong, "each id needs one weight")
        found *= g.after(check, weights[0]).unsqueeze(1)
    if padding_id is not None:
        bag = g.Where(g.Equal(ids, padding_id), bags, bag)  # one more bag, which is dropped

    def reduced(start: float, terms: Value, width: int, reduction: str) -> Value:
        places, totals = g.Expand(bag, g.Shape(terms)), g.full(start, bags + 1, width)
        return g.ScatterElements(totals, places, terms, reduction=reduction).cut(0, -1)

    pooled = (
        reduced(-math.inf, found, dim, "max") if mode == "max" else reduced(0.0, found, dim, "add")
    )
    if mode != "sum":
        members = reduced(0, g.full(1, g.Shape(bag)), 1, "add").to(FLOAT)
        if mode != "max":
            pooled /= g.Sqrt(members) if mode == "sqrtn" else members
        pooled = g.Where(members < 1.0, 0.0, pooled)
    return g.Transpose(pooled.reshape(len(handles), batch, dim), perm=[1, 0, 2])


def _request(op: PooledLookup, bags: Sequence[Value]) -> _Request:
    return _Request(op.table_set().handles, bags, op.mode, op.padding_id)


def _column(ids: Value) -> Value:
    """Ids of any shape as [n, 1]. Those of equal shapes are known to have the same n."""
    return Value(ids.builder, ids.reshape(-1, 1).name, (str(ids.shape), 1))


@writes(PooledLookup, lambda op: 1)
def _pooled(op: PooledLookup, rows: Rows, anchor: Value, *bags: Value) -> list[Value]:
    return _look_up(rows, [_request(op, bags)])


@writes(MergedLookups)
def _merged(op: MergedLookups, rows: Rows, *inputs: Value) -> list[Value]:
    return _look_up(rows, list(map(_request, op.members, op.split(inputs))))


@writes(FeatureLookups, lambda op: len(op.tables))
def _features(op: FeatureLookups, rows: Rows, anchor: Value, *inputs: Value) -> list[Value]:
    g, handles, shares = rows.g, op.table_set().handles, op.split(inputs)
    requests = [
        _Request([handle], bags if bags[1:] else [_column(bags[0])], mode, id if padded else None)
        for handle, bags, mode, padded, id in zip(
            handles, shares, op.modes, op.padded, op.padding_ids, strict=True
        )
    ]
    return [
        g.Squeeze(found, [1])
        if bags[1:] or len(bags[0].shape) == 1
        else found.reshape(g.Shape(bags[0]), handle.dim)
        for found, handle, bags in zip(_look_up(rows, requests), handles, shares, strict=True)
    ]


@writes(AnchoredPullGpupsSparse)
def _pull(op: AnchoredPullGpupsSparse, rows: Rows, anchor: Value, *slots: Value) -> list[Value]:
    pairs = list(zip(op.handles(), slots, strict=True))
    requests = [_Request([handle], [_column(ids)], "sum", PADDING_ID) for handle, ids in pairs]
    return [
        found.reshape(rows.g.Shape(ids, end=-1), handle.dim)
        for found, (handle, ids) in zip(_look_up(rows, requests), pairs, strict=True)
    ]


@writes(TableLookup)
def _lookup(op: TableLookup, rows: Rows, ids: Value) -> list[Value]:
    handle = resolve(op.table)
    return [rows.read([handle], [0], _column(ids)).reshape(rows.g.Shape(ids), handle.dim)]


@writes(TableContains)
def _contains(op: TableContains, rows: Rows, ids: Value) -> list[Value]:
    return [rows.find(resolve(op.table), ids)[1]]


@writes(SplitFeatures)
def _split(op: SplitFeatures, rows: Rows, values: Value, offsets: Value) -> list[Value]:
    g = rows.g
    checked = checked_offsets(g, offsets.unsqueeze(0), values.size(), op.features, "offsets")
    places = (offsets.size() - 1) / op.features * np.arange(op.features + 1)
    starts = g.Gather(checked.reshape(-1), places)
    return g.several("Split", op.features, values, starts.cut(1) - starts.cut(0, -1))


op_trait(LookupResult).as_onnx(lambda op, *inputs: inputs[-1:])
op_trait(LocalLookupFlat).as_onnx(lambda op, keys: apply(TableLookup(op.table or ""), keys))
