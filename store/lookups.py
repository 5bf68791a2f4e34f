"""Pooled lookups: straight from the tables' memory where possible, else from fetched rows."""

import functools
import math
import threading
from collections.abc import Iterable, Sequence
from itertools import accumulate, groupby
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ..core.memory.headroom import reports_out_of_memory
from ..core.memory.recycling import result_bytes
from ..core.native.arrays import Floats, Packed, Words, address, packed
from ..core.process.locks import LockSet, cached_attribute
from ..core.profiling import profiled
from .bags import Bags, sharing_of
from .disk.fetching import bring
from .distinct_ids import MOST_KEPT_IDS, DistinctIds, Expected
from .kernels import pooling
from .kernels.bags import MAX
from .kernels.disk import slots
from .kernels.distinct import stable_sequences
from .kernels.layout import DTYPES, FLOAT32, LINE_BYTES
from .threads import one_thread_ids, run_tasks, threads_for

# A task's row addresses should stay in the first two caches.
_IDS_PER_TASK = 4096
# Beyond this a round trip costs nothing by comparison, and a message might pass its limit.
_BYTES_PER_SHARED_REQUEST = 64 << 20
_TABLES_PER_SHARED_REQUEST = 1024
_STREAMED_BYTES = 4 << 20

_ONLY_FLOAT32 = frozenset([FLOAT32])


class ReadableView(Protocol):
    """A view of `kernels/layout.py`. Holding it keeps its memory mapped."""

    @property
    def address(self) -> int: ...
    @property
    def dtype(self) -> int: ...
    @property
    def is_layered(self) -> bool: ...


class RowSource(Protocol):
    """Tables with the same source get their rows in one call."""

    def check_alive(self) -> None:
        """Raise if the rows' owner is gone, which a view of its memory would not show."""

    def fetch(self, wanted: Sequence[tuple[Any, Words]], out: Floats) -> None:
        """Fill the vector `out` with the rows of these tables' ids, one table after another."""


class Readable(Protocol):
    """The part of `TableBackend` that a lookup needs."""

    dim: int
    lock: "threading.RLock"
    source: RowSource
    is_served: bool
    is_tiered: bool
    cache_rows: int

    def readable_view(self) -> ReadableView | None: ...


class _ThisProcess:
    def check_alive(self) -> None:
        """It is."""

    def fetch(self, wanted: Sequence[tuple[Readable, Words]], out: Floats) -> None:
        tables, ids = zip(*wanted, strict=True)
        read_lists(tables, list(map(len, ids)), np.concatenate(ids), out)


THIS_PROCESS = _ThisProcess()
_ONLY_THIS_PROCESS = {THIS_PROCESS}


def new_floats(*shape: int) -> Floats:
    return np.ndarray(shape, np.float32, result_bytes(4 * math.prod(shape)))


@functools.cache
def ids_per_task(dim: int) -> int:
    """So few that the first values of all would fit."""
    return min(_IDS_PER_TASK, pooling.MOST_SPARE_BYTES // (8 * dim))


class Views:
    """Each table's view, which stays mapped for as long as this object lives."""

    def __init__(self, views: Sequence[Any]) -> None:
        self._views, self._listed = views, packed([view.address for view in views])
        self.address, self.dtypes = self._listed.address, frozenset(view.dtype for view in views)
        self.has_layers = any(view.is_layered for view in views) or None

    def are_those_of(self, other: "Views") -> bool:
        return other is self or list(map(id, self._views)) == list(map(id, other._views))


class Readers:
    """Each feature's table, ready for any number of lookups. All have one dim."""

    def __init__(self, tables: Sequence[Readable]) -> None:
        self.sharing, self.dim = sharing_of(tables), tables[0].dim
        self.tables = self.sharing.distinct(tables)
        self.sources = {table.source for table in self.tables}
        self.views: Views | None = None
        self.tiered = [n for n, table in enumerate(self.tables) if table.is_tiered]

    @cached_attribute
    def locks(self) -> LockSet:
        return LockSet(self.tables)

    @cached_attribute
    def has_caches(self) -> bool:
        return any(table.cache_rows for table in self.tables)

    def stable_views(self) -> tuple[Views | None, int]:
        """The present views, and their `stable_sequences`."""
        views, count = self.views, len(self.tables)
        for source in self.sources:
            source.check_alive()
        before = stable_sequences(count, views.address, 0) if views else -1
        if before < 0 and (views := self.find_views()):
            before = stable_sequences(count, views.address, 0)
        return views, before

    def find_views(self) -> Views | None:
        """None unless all can be read in place."""
        self.views, views = None, [table.readable_view() for table in self.tables]
        self.views = found = Views(views) if all(views) else None
        return found


@functools.cache
def _routines(dim: int, dtypes: frozenset[int], *how: Any) -> Packed:
    """The routine for each of these dtypes, by its number. Hold on to it: where two threads fill
    the cache at once, it keeps only one's result."""
    routine = pooling.copy_rows if len(how) == 1 else pooling.pool_bags
    return packed(routine(dim, n, *how) if n in dtypes else 0 for n in range(len(DTYPES)))


def _is_streamed(out: Floats, dim: int) -> bool:
    """A large result goes past the cache, which saves reading it first."""
    return out.nbytes >= _STREAMED_BYTES and (address(out) | 4 * dim) % LINE_BYTES == 0


def copying_routines(dim: int, dtypes: frozenset[int], out: Floats) -> Packed:
    return _routines(dim, dtypes, _is_streamed(out, dim))


class _Lookup:
    """One pooled lookup: its result, and the kernel that fills it.

    Given `out`, it pools nothing: that gets each id's row, and the bags only cut up the work.
    `by_feature` makes the result [features, batch, dim].
    """

    # Set by a lookup that has had to tell its ids apart, or was asked to.
    distinct: DistinctIds | None = None

    def __init__(
        self,
        readers: Readers,
        bags: Bags,
        expected: Expected | None = None,
        out: Floats | None = None,
        by_feature: bool = False,
    ) -> None:
        self.readers, self.bags, self._is_flat = readers, bags, out is not None
        sizes = (bags.features, bags.batch) if by_feature else (bags.batch, bags.features)
        self.out = new_floats(*sizes, readers.dim) if out is None else out
        self._by_feature = by_feature
        self.winners = np.zeros(self.out.shape, np.int32) if bags.mode == MAX else None
        self._expected = expected if bags.size <= MOST_KEPT_IDS else None

    def run_in_place(self) -> bool:
        """Read the tables' own memory. Returns False if rows must be fetched instead."""
        # Readers do not wait for each other. Only one that met a write takes the writers' locks,
        # and one that may have to move rows into memory.
        readers = self.readers
        if not readers.tiered and self._read():
            return True
        if any(table.is_served for table in readers.tables):
            return False
        with readers.locks.held():
            return self._read_tiered() if readers.tiered else self._read(is_locked=True)

    def run_on(self, rows: Floats) -> None:
        """`rows` has those of the distinct ids, one table after another."""
        assert self.distinct is not None
        sizes = [4 * self.readers.dim * count for count in self.distinct.counts()]
        sources = packed(accumulate(sizes, initial=address(rows)))
        self._pool(sources.address, _ONLY_FLOAT32, True)

    def finish(self) -> Floats:
        if self._expected is not None and self.distinct:
            self._expected.add(self.distinct)
        return self.out

    def _read(self, is_locked: bool = False) -> bool:
        """Returns whether it has read one state of the tables."""
        readers = self.readers
        (views, before), count, lists = readers.stable_views(), len(readers.tables), 0
        if views is None or (before < 0 and not is_locked):
            return False
        if self._expected is not None and not views.has_layers:
            self.distinct = DistinctIds(self.bags, readers.sharing, views.address)
            lists = self.distinct.lists
        gave_up = self._pool(views.address, views.dtypes, False, views.has_layers)
        if gave_up or (stable_sequences(count, views.address, lists) != before and not is_locked):
            self.distinct = None
            return False
        return True

    def _read_tiered(self) -> bool:
        readers, views, count = self.readers, self.readers.views, len(self.readers.tables)
        if views is None or stable_sequences(count, views.address, 0) < 0:
            views = readers.find_views()
        if views is None or views.has_layers:
            return False
        distinct = self.distinct = DistinctIds(self.bags, readers.sharing, views.address)
        stable_sequences(count, views.address, distinct.lists)
        counts, wanted = distinct.found_counts(), []
        for n in readers.tiered:
            storage = readers.tables[n].storage  # type: ignore[attr-defined]
            if not storage.needs_nothing(0):
                wanted.append((storage, distinct.rows_of(n)))
            else:
                storage.hits += counts[n]
        if wanted:
            bring(wanted, slots.READ)
            if stable_sequences(count, views.address, 0) < 0:
                views = readers.find_views() or views
        return not self._pool(views.address, views.dtypes, False)

    @profiled("read and pool")
    def _pool(
        self, sources: int, dtypes: frozenset[int], is_fetched: bool, has_layers: bool | None = None
    ) -> int:
        bags, dim, out, distinct = self.bags, self.readers.dim, address(self.out), self.distinct
        streamed = _is_streamed(self.out, dim)
        size, samples_per_task = bags.size, ids_per_task(dim)
        if bags.offsets is None or self._is_flat:
            routines = _routines(dim, dtypes, streamed)
        else:
            routines = _routines(dim, dtypes, streamed, bags.mode, bags.weights is not None)
            size = max(size, bags.batch * bags.features, 1)
            samples_per_task = max(samples_per_task * bags.batch * bags.features // size, 1)
        return run_tasks(
            pooling.pool,
            threads_for(size, dim),
            bags.address,
            self.readers.sharing.address,
            sources,
            routines.address,
            distinct.lists if distinct else 0,
            distinct.marks if distinct else 0,
            is_fetched,
            dim,
            0 if self._is_flat else samples_per_task,
            self._by_feature,
            out,
            0 if self.winners is None else address(self.winners),
            has_layers,
        )


class SmallLookups:
    """`pool` for one id in each bag, with the least Python."""

    def __init__(self, features: int, dim: int, padding_id: int | None) -> None:
        self._features, self._dim, self._samples_per_task = features, dim, ids_per_task(dim)
        self._padding = padding_id is not None, padding_id or 0
        self._most_samples = one_thread_ids(dim) // features

    def pool(self, readers: Readers, ids: int, samples: int) -> Floats | None:
        """`ids` is an address. None if it takes more: threads, a server, a lock or new views."""
        views, count, dim = (
            None if readers.tiered else readers.views,
            len(readers.tables),
            self._dim,
        )
        if views is None or samples > self._most_samples or readers.sources != _ONLY_THIS_PROCESS:
            return None
        if (before := stable_sequences(count, views.address, 0)) < 0:
            return None
        out = np.empty((samples, self._features, dim), np.float32)
        # The cursor, and then the bags.
        words = packed((0, 0, ids, 0, 0, self._features, samples, *self._padding))
        cursor, routines = words.address, _routines(dim, views.dtypes, False)
        sources = readers.sharing.address, views.address, routines.address
        how = 0, 0, False, dim, self._samples_per_task, False, address(out), 0, views.has_layers
        pooling.pool(*(cursor, cursor + 16, *sources, *how))
        return out if stable_sequences(count, views.address, 0) == before else None


@profiled("fetch rows")
def fetch_rows(wanted: Iterable[tuple[Readable, Words]], out: Floats) -> None:
    """Fill `out` with the rows of these tables' ids, one table after another."""
    done, floats = 0, out.reshape(-1)
    for source, group in groupby(wanted, lambda pair: pair[0].source):
        pairs = list(group)
        start, done = done, done + sum(len(ids) * table.dim for table, ids in pairs)
        source.fetch(pairs, floats[start:done])


@reports_out_of_memory
def read_lists(tables: Sequence[Readable], counts: Sequence[int], ids: Words, out: Floats) -> None:
    """Fill the vector `out` with the rows of `ids`, of which so many belong to each table of this
    process."""
    pairs = zip(tables, counts, strict=True)
    for (dim, _), group in groupby(pairs, lambda pair: (pair[0].dim, pair[0].is_tiered)):
        alike, own = zip(*group, strict=True)
        sizes, most, total = np.array(own, np.int64), ids_per_task(dim), sum(own)
        steps = most * np.arange(max(own) // most + 1)
        starts = (sizes.cumsum() - sizes)[:, None] + np.minimum(steps, sizes[:, None])
        bags = Bags(ids[:total], len(alike), np.append(starts, total))
        was_read = _Lookup(Readers(alike), bags, out=out[: total * dim]).run_in_place()
        assert was_read
        ids, out = ids[total:], out[total * dim :]


def lookup(table: Readable, ids: Words) -> Floats:
    return pool(Readers([table]), Bags(ids))[0].reshape(*ids.shape, table.dim)


@reports_out_of_memory
def pool(
    readers: Readers, bags: Bags, expected: Expected | None = None
) -> tuple[Floats, NDArray[np.int32] | None]:
    """Look up each feature in its table.

    Returns [batch, features, dim] and, for max pooling, the place in its bag of each maximum.
    """
    each = _Lookup(readers, bags, expected)
    if not each.run_in_place():
        _run_on_fetched_rows([each])
    return each.finish(), each.winners


@reports_out_of_memory
def pool_distinct_rows(readers: Readers, bags: Bags) -> tuple[Floats, Floats, NDArray[np.int32]]:
    """The pooled rows, the distinct rows that they were pooled from, and each id's place among
    those. The last of those rows is zeros, for padding."""
    each = _Lookup(readers, bags)
    rows = _run_on_fetched_rows([each]).reshape(-1, readers.dim)
    assert each.distinct is not None
    places = each.distinct.places(bags)
    rows[-1] = 0
    return each.out, rows, places


@reports_out_of_memory
def pool_together(
    requests: Sequence[tuple[Readers, Bags, Expected | None]], by_feature: bool = False
) -> list[tuple[Floats, NDArray[np.int32] | None]]:
    """Several of `pool`, with one request to each shard."""
    lookups = [_Lookup(*request, by_feature=by_feature) for request in requests]
    waiting: dict[int, list[_Lookup]] = {}
    for each in lookups:
        if not each.run_in_place():
            waiting.setdefault(id(each.readers.tables[0].source), []).append(each)
    for alike in waiting.values():
        for group in _within_request_size(alike):
            _run_on_fetched_rows(group)
    return [(each.finish(), each.winners) for each in lookups]


def _within_request_size(lookups: list[_Lookup]) -> list[list[_Lookup]]:
    groups: list[list[_Lookup]] = []
    bytes_left = tables_left = 0
    for each in lookups:
        size = each.bags.ids.size * (8 + 4 * each.readers.dim)
        if size > bytes_left or len(each.readers.tables) > tables_left:
            groups.append([])
            bytes_left, tables_left = _BYTES_PER_SHARED_REQUEST, _TABLES_PER_SHARED_REQUEST
        groups[-1].append(each)
        bytes_left, tables_left = bytes_left - size, tables_left - len(each.readers.tables)
    return groups


def _run_on_fetched_rows(lookups: Sequence[_Lookup]) -> Floats:
    """Returns the rows as a vector, with one to spare."""
    wanted: list[tuple[Readable, Words]] = []
    starts = [0]
    for each in lookups:
        each.distinct = DistinctIds(each.bags, each.readers.sharing)
        wanted += zip(each.readers.tables, each.distinct.by_table(), strict=True)
        starts.append(starts[-1] + sum(each.distinct.counts()) * each.readers.dim)
    rows = new_floats(starts[-1] + lookups[0].readers.dim)
    fetch_rows(wanted, rows)
    for each, start in zip(lookups, starts, strict=False):
        each.run_on(rows[start:])
    return rows
