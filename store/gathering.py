"""The distinct rows of a batch in one array, for a device that pools them itself."""

import time
from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np

from ..core.memory.headroom import reports_out_of_memory
from ..core.memory.recycling import result_bytes
from ..core.native.arrays import Floats, Words, address, packed
from ..core.profiling import profiled
from .bags import Bags
from .distinct_ids import DistinctIds
from .kernels import gathering
from .kernels.distinct import COUNT, stable_sequences
from .lookups import Readers, Views, copying_routines, fetch_rows, ids_per_task
from .threads import run_tasks, threads_for

# Gives memory for so many rows.
NewRows = Callable[[int], Floats]
# A step's write takes milliseconds, and a reader that is ahead of its batch can wait that out.
_PAUSE_SECONDS, _MOST_PAUSES = 0.0002, 250


class Subsets:
    """Room for some of each table's distinct ids, which a kernel chooses."""

    def __init__(self, distinct: DistinctIds) -> None:
        *self._starts, total = distinct.starts()
        self._columns = result_bytes(24 * total).view(np.int64).reshape(3, total)
        self._block = np.empty((1 + gathering.SUBSET_WORDS) * len(self._starts), np.int64)
        self.lists, self.starts = address(self._block), packed([*self._starts, total])
        work = len(self._starts), self.starts.address, address(self._columns)
        gathering.lay_out_subsets(self.lists, *work)

    def counts(self) -> list[int]:
        first = len(self._starts) + COUNT
        counts: list[int] = self._block[first :: gathering.SUBSET_WORDS].tolist()
        return counts

    def ids(self) -> list[Words]:
        return self._by_table(self._columns[0])

    def rows(self, out: Words) -> Words:
        return np.concatenate(self._by_table(self._columns[1]), out=out)

    def places(self, out: Words) -> Words:
        """Among all tables' distinct ids."""
        return np.concatenate(self._by_table(self._columns[2]), out=out)

    def _by_table(self, column: Words) -> list[Words]:
        pairs = zip(self._starts, self.counts(), strict=True)
        return [column[start : start + count] for start, count in pairs]


@reports_out_of_memory
def gather_distinct(readers: Readers, bags: Bags, new_rows: NewRows) -> tuple[DistinctIds, Floats]:
    """The rows are followed by one of zeros, for padding."""
    views, before = _plain_views(readers)
    distinct = DistinctIds(bags, readers.sharing, views.address if views else 0)
    rows = _with_zeros(distinct, new_rows)
    if views is not None:
        _gather(readers, views, distinct.lists, distinct.counts(), bags, rows)
        if stable_sequences(len(readers.tables), views.address, distinct.lists) == before:
            return distinct, rows
    _fetch(readers, distinct, rows)
    return distinct, rows


@reports_out_of_memory
def gather_again(readers: Readers, distinct: DistinctIds, new_rows: NewRows) -> Floats:
    """For ids that have been told apart already."""
    _fetch(readers, distinct, rows := _with_zeros(distinct, new_rows))
    return rows


class EarlyRows:
    """Rows that are gathered before their batch's turn, while steps still change the tables.

    `rows` is None for tables whose versions this process cannot read.
    """

    @reports_out_of_memory
    def __init__(self, readers: Readers, bags: Bags, new_rows: NewRows) -> None:
        self.distinct, self.rows = DistinctIds(bags, readers.sharing), None
        self._views: Views | None
        for _ in range(_MOST_PAUSES):
            self._views, _ = readers.stable_views()
            if self._views is None or readers.tiered or self._views.has_layers:
                break
            # This notes each table's sequence, after which any write shows in a row's version.
            if stable_sequences(len(readers.tables), self._views.address, self.distinct.lists) >= 0:
                self.rows, counts = _with_zeros(self.distinct, new_rows), self.distinct.counts()
                _gather(readers, self._views, self.distinct.lists, counts, bags, self.rows, True)
                return
            time.sleep(_PAUSE_SECONDS)
        self._views = None

    @profiled("find changed rows")
    @reports_out_of_memory
    def changes(
        self, readers: Readers, bags: Bags, new_rows: NewRows
    ) -> tuple[Subsets, Floats] | None:
        """The ids whose rows are no longer as they were gathered, and those rows. Call it once.

        None if all must be gathered again.
        """
        distinct, tables, (views, before) = (
            self.distinct,
            len(readers.tables),
            _plain_views(readers),
        )
        if views is None or self._views is None or not views.are_those_of(self._views):
            return None
        changed = Subsets(distinct)
        starts = changed.starts
        work = tables, distinct.lists, views.address, starts.address, changed.lists
        run_tasks(gathering.find_changed, min(threads_for(starts[-1], 0), tables), *work)
        counts = changed.counts()
        _gather(readers, views, changed.lists, counts, bags, rows := new_rows(sum(counts)))
        is_whole = stable_sequences(tables, views.address, distinct.lists) == before
        return (changed, rows) if is_whole else None


def _plain_views(readers: Readers) -> tuple[Views | None, int]:
    """None unless the kernels here can read all tables, and none is being written."""
    views, before = readers.stable_views()
    is_plain = views is not None and before >= 0 and not readers.tiered and not views.has_layers
    return views if is_plain else None, before


def _with_zeros(distinct: DistinctIds, new_rows: NewRows) -> Floats:
    rows = new_rows(distinct.starts()[-1] + 1)
    rows[-1] = 0
    return rows


def _fetch(readers: Readers, distinct: DistinctIds, rows: Floats) -> None:
    distinct.forget_rows()
    fetch_rows(zip(readers.tables, distinct.by_table(), strict=True), rows[:-1])


@profiled("gather rows")
def _gather(
    readers: Readers,
    views: Views,
    lists: int,
    counts: Sequence[int],
    bags: Bags,
    out: Floats,
    finds_rows: bool = False,
) -> None:
    dim, starts = readers.dim, packed(accumulate(counts, initial=0))
    routines, per_task = copying_routines(dim, views.dtypes, out), ids_per_task(dim)
    sources = len(counts), lists, views.address, starts.address, bags.address, routines.address
    tasks = dim, -(-max(counts) // per_task), per_task, finds_rows, address(out)
    run_tasks(gathering.gather, threads_for(starts[-1], dim), *sources, *tasks)
