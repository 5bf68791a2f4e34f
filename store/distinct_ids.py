"""Each table's distinct ids in a batch, and which of them stands at each place of the batch."""

import weakref
from collections import deque
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..core.memory.headroom import require_scratch
from ..core.memory.recycling import result_bytes
from ..core.native.arrays import Words, address, packed
from ..core.profiling import profiled
from .bags import Bags, Sharing
from .kernels import distinct
from .threads import run_tasks, threads_for

_IDS_PER_TASK = 2048
_MOST_EXPECTED = 4
# The limit for the process, towards which only lookups of many ids count.
MOST_KEPT_IDS, _MANY_IDS = 1 << 22, 1 << 15


def parts_for(threads: int, most_ids: int) -> int:
    """Into how many tasks to cut each table's ids."""
    return 1 if threads == 1 else min(most_ids // _IDS_PER_TASK + 1, 4 * threads)


class DistinctIds:
    """`lists` and `marks` are addresses; see `kernels/distinct.py`.

    Given the address of a list of each table's view, it also finds the rows.
    """

    # Those of its first table, while it has waited for its own.
    backward_passes = 0
    # What a lookup on a GPU has left there for its backward pass.
    on_device: Any = None
    # A copy of the bags' ids, if someone has made one. It is the quickest to compare with.
    copied: Words | None = None

    @profiled("deduplicate")
    def __init__(self, bags: Bags, sharing: Sharing, views: int = 0) -> None:
        size, tables = bags.size, sharing.tables
        require_scratch(distinct.SCRATCH_BYTES_PER_ID * size, "telling a batch's ids apart")
        self.size, self.sharing, self._offsets, self._form = size, sharing, bags.offsets, bags.form
        self._block = result_bytes(8 * distinct.block_words(tables, bags.features, size))
        self.lists = lists = address(self._block)
        self.marks = distinct.lay_out(lists, bags.address, sharing.address)
        threads, work = threads_for(size, 0), (lists, bags.address, sharing.address, self.marks)
        # With few tables, threads can still share the search.
        apart = views and threads > tables
        run_tasks(distinct.mark, min(threads, tables), *work, 0 if apart else views)
        if apart:
            parts = parts_for(threads, size // tables)
            run_tasks(distinct.locate, threads, tables, lists, views, parts)

    def describes(self, bags: Bags, sharing: Sharing) -> bool:
        """Every id is compared, since the caller's array may have changed."""
        return (
            sharing is self.sharing
            and bags.form == self._form
            and (bags.offsets is None or np.array_equal(bags.offsets, self._offsets))  # type: ignore[arg-type]
            and (
                distinct.still_describes(self.lists, bags.address, sharing.address, self.marks)
                if self.copied is None
                else np.array_equal(bags.ids, self.copied)
            )
        )

    def counts(self) -> list[int]:
        counts: list[int] = self._heads()[:, distinct.COUNT].tolist()
        return counts

    def starts(self) -> list[int]:
        """Where each table's ids begin among those of all tables, and then their number."""
        return list(accumulate(self.counts(), initial=0))

    def list_of(self, table: int) -> int:
        return self.lists + 8 * (self.sharing.tables + table * distinct.LIST_WORDS)

    def forget_rows(self) -> None:
        self._heads()[:, distinct.FOUND_IN] = 0

    def found_counts(self) -> list[int]:
        """Of the ids that have a row."""
        heads = self._heads()
        counts: list[int] = (heads[:, distinct.COUNT] - heads[:, distinct.ABSENT_IDS]).tolist()
        return counts

    def by_table(self) -> list[Words]:
        words = self._block.view(np.int64)
        starts = ((self._heads()[:, distinct.IDS] - self.lists) // 8).tolist()
        return [words[start:][:count] for start, count in zip(starts, self.counts(), strict=True)]

    def with_rows(self, tables: Sequence[int]) -> list[tuple[Words, Words, Words]]:
        """Each of these tables' lists: its words, its ids and their row numbers."""
        words, heads = self._block.view(np.int64), self._heads()[list(tables)]
        starts = ((heads[:, [distinct.IDS, distinct.ROWS]] - self.lists) // 8).tolist()
        return [
            (head, words[ids : ids + count], words[rows : rows + count])
            for head, (ids, rows), count in zip(
                heads, starts, heads[:, distinct.COUNT].tolist(), strict=True
            )
        ]

    def rows_of(self, table: int) -> Words:
        """The row numbers of its ids."""
        count, start = self._heads()[table, [distinct.COUNT, distinct.ROWS]].tolist()
        return self._block.view(np.int64)[(start - self.lists) // 8 :][:count]

    def places(self, bags: Bags, out: NDArray[np.int32] | None = None) -> NDArray[np.int32]:
        """For each id of the bags, its place among all tables' ids. Padding comes after them."""
        places = np.empty(bags.size, np.int32) if out is None else out
        starts = packed(self.starts())
        known = self.lists, bags.address, self.sharing.address, self.marks
        distinct.list_places(*known, starts.address, address(places))
        return places

    def _heads(self) -> Words:
        tables = self.sharing.tables
        words = self._block.view(np.int64)[tables : tables * (1 + distinct.LIST_WORDS)]
        return words.reshape(tables, -1)


class Expected:
    """What the latest lookups that begin with one table have left for their backward passes.

    A backward pass may never come, so only a few are kept, and only so many ids in the process.
    """

    def __init__(self) -> None:
        self._waiting: deque[DistinctIds] = deque(maxlen=_MOST_EXPECTED)

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, distinct_ids: DistinctIds) -> None:
        self._waiting.append(distinct_ids)
        if distinct_ids.size >= _MANY_IDS:
            _keep_within_limit([(weakref.ref(distinct_ids), weakref.ref(self)), *_large])

    def take(self, bags: Bags, sharing: Sharing) -> DistinctIds | None:
        """Each serves once, since merging changes it."""
        found = None
        for each in list(self._waiting)[::-1]:
            each.backward_passes += 1
            if found is None and each.describes(bags, sharing):
                found = each if self.remove(each) else None
            elif each.backward_passes >= _MOST_EXPECTED:
                self.remove(each)
        return found

    def remove(self, distinct_ids: DistinctIds) -> bool:
        try:
            self._waiting.remove(distinct_ids)
        except ValueError:  # another thread's lookups have pushed it out
            return False
        return True


_Kept: TypeAlias = list[tuple[weakref.ref[DistinctIds], weakref.ref[Expected]]]
# Newest first, each with the place where it waits.
_large: _Kept = []


def _keep_within_limit(candidates: _Kept) -> None:
    kept, total = [], 0
    for pair in candidates:
        each, place = pair[0](), pair[1]()
        if each is not None and place is not None:
            total += each.size
            if total > MOST_KEPT_IDS:
                place.remove(each)
            else:
                kept.append(pair)
    _large[:] = kept
