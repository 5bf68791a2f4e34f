"""A shard's side of counting, sampling and top-k. Every argument is checked again here."""

from collections.abc import Callable
from typing import Annotated, Any

import msgspec
import numpy as np

from ...core.checks import check_choice, check_float, check_int
from ...core.errors import InvalidArgumentError
from ...core.limits import MAX_ROWS_PER_TABLE, MAX_TABLE_FRAME_BYTES
from ...core.memory.headroom import reports_out_of_memory
from ...core.native.arrays import Floats, Words
from ..bags import checked_offsets
from ..kernels.ranking import METRICS
from ..local.row_access import find, set_counts
from ..local.table import ShardTable
from ..protocol.messages import Count, Request, array_in, frame, parse
from .sampler import Sampler, sampler_for
from .search import Searchable, search


class _OfTable(msgspec.Struct):
    uid: str


class _AtPower(msgspec.Struct):
    power: float


class _Draw(_AtPower):
    total: Count


class _Search(msgspec.Struct):
    k: Annotated[int, msgspec.Meta(ge=1, le=MAX_ROWS_PER_TABLE << 10)]
    metric: str
    queries: Count


def check_queries(queries: Floats) -> None:
    if not np.isfinite(queries).all():
        bad = np.flatnonzero(~np.isfinite(queries).all(axis=1))[0]
        raise InvalidArgumentError(f"query {bad} is NaN or infinite, so no row is nearest to it")


def retrieval_handlers(find_table: Callable[[str], Any]) -> dict[str, Callable[[Request], None]]:
    def on_table(handler: Callable[[Request, Any], Any]) -> Callable[[Request], None]:
        @reports_out_of_memory
        def handle(request: Request) -> None:
            table = find_table(parse(request, _OfTable).uid)
            with table.lock:
                fields, *arrays = handler(request, table)
            request.reply(fields, list(map(frame, arrays)))

        return handle

    handlers = {"counts": _counts, "set_counts": _set_counts, "weights": _weights, "draw": _draw}
    return {op: on_table(each) for op, each in {**handlers, "topk": _topk}.items()}


def _words(request: Request) -> Words:
    return array_in(request.frames, 0, np.int64).copy()


def _require_counted(table: Searchable, remedy: str = "") -> None:
    if not table.is_counted:
        raise InvalidArgumentError(
            f"table {table.name!r} does not count its ids; make it with count=True{remedy}"
        )


def _counts(request: Request, table: Searchable) -> tuple[Any, ...]:
    _require_counted(table)
    return {}, table.counts(_words(request))


def _set_counts(request: Request, table: ShardTable) -> tuple[Any, ...]:
    _require_counted(table)
    ids = _words(request)
    counts = array_in(request.frames, 1, np.int64, len(ids)).copy()
    check_int("each count", int(counts.min(initial=0)), 0, 2**62)
    table.edits += 1
    set_counts(table.storage, ids, counts)
    return ({},)


def _sampler(table: Searchable, power: float) -> Sampler:
    if check_float("power", power):
        _require_counted(table, ", or sample uniformly with power=0")
    return sampler_for(table.storage_to_sample(), power, table.shard[1])


def _weights(request: Request, table: Searchable) -> tuple[Any, ...]:
    sampler = _sampler(table, parse(request, _AtPower).power)
    storage = table.storage_to_sample()
    weights = sampler.weights(storage, find(storage.view, _words(request)))
    return {"total": sampler.total, "rows": len(table)}, weights


def _draw(request: Request, table: Searchable) -> tuple[Any, ...]:
    asked, places = parse(request, _Draw), _words(request)
    sampler = _sampler(table, asked.power)
    if len(places) and not 0 <= places.min() <= places.max() < asked.total:
        raise InvalidArgumentError(f"each place must be from 0 to below {asked.total}")
    if not sampler.total:
        places = places[:0]
    elif sampler.total != asked.total and len(places):  # another client has written since it asked
        places = (places * (sampler.total / asked.total)).astype(np.int64)
        places = np.minimum(places, sampler.total - 1)
    return {"total": sampler.total}, *sampler.draw(places)


def _topk(request: Request, table: Searchable) -> tuple[Any, ...]:
    asked, frames = parse(request, _Search), request.frames
    metric = METRICS.index(check_choice("metric", asked.metric, METRICS))
    queries = array_in(frames, 0, np.float32, asked.queries, table.dim).copy()
    check_queries(queries)
    excluded = array_in(frames, 1, np.int64).copy()
    offsets = checked_offsets(array_in(frames, 2, np.int64, asked.queries + 1), 1, len(excluded))
    k = max(min(asked.k, len(table)), 1)
    check_int("the bytes of one shard's reply", 8 * k * asked.queries, 0, MAX_TABLE_FRAME_BYTES)
    found = search(table, queries, k, metric, excluded, offsets)
    return {"k": k, "rows": len(table)}, *found
