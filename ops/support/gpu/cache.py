"""Keeps tables' hot rows on a device, while that saves the host time.

The tables of a lookup share one tensor, so that its hits take one kernel however many they are.
`store/kernels/caching.py` says which entry holds what.
"""

import statistics
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from operator import is_
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ....core.device.gpu import gpu_of
from ....core.memory.allocator import allocate
from ....core.memory.headroom import require_memory
from ....core.native.arrays import Packed, address, packed
from ....core.profiling import profiled
from ....store.distinct_ids import DistinctIds
from ....store.gathering import Subsets
from ....store.handles import TableHandle
from ....store.kernels import caching
from ....store.kernels.layout import LINE_BYTES
from ....store.lookups import ReadableView, Views
from ....store.threads import run_tasks, threads_for

# A trial times so many lookups with the cache, and a probe so many without.
_TRIAL, _PROBE = 16, 4
_SHORTEST_BYPASS, _LONGEST_BYPASS = 64, 4096
_TRIALS_PER_PROBE = 64
# A large cache that is judged before it has filled would never fill.
_FILLING = 0.25

_making = threading.Lock()


class Referee:
    """Compares the host's time for each distinct id with the cache and without.

    While the cache is the slower it is bypassed, twice as long after each trial that it loses.
    """

    def __init__(self) -> None:
        self._with: list[float] = []
        self._without: deque[float] = deque(maxlen=_TRIAL)
        self._bypass, self._next_bypass, self._wins = 0, _SHORTEST_BYPASS, 0

    @property
    def is_active(self) -> bool:
        return self._bypass == 0

    def note(self, seconds_per_id: float, is_filling: bool = False) -> None:
        if self._bypass:
            self._bypass -= 1
            self._without.append(seconds_per_id)
        elif not is_filling:
            self._with.append(seconds_per_id)
        if self._bypass == 0 and len(self._with) >= _TRIAL:
            self._judge()

    def _judge(self) -> None:
        if not self._without:
            self._bypass = _PROBE
            return
        has_won, self._with = statistics.median(self._with) < statistics.median(self._without), []
        if has_won:
            self._next_bypass, self._wins = _SHORTEST_BYPASS, self._wins + 1
            if self._wins % _TRIALS_PER_PROBE == 0:
                self._without.clear()
        else:
            self._bypass = self._next_bypass
            self._next_bypass = min(2 * self._bypass, _LONGEST_BYPASS)


class _Part:
    """One table's entries."""

    def __init__(self, handle: TableHandle, first_entry: int) -> None:
        ways = min(caching.MOST_WAYS, handle.backend.cache_rows)
        sets = handle.backend.cache_rows // ways
        self.handle, self.entries, self.bypassed = weakref.ref(handle), sets * ways, 0
        require_memory(LINE_BYTES * sets, f"the cache of table {handle.name!r}")
        self.lines = allocate(LINE_BYTES * sets).view(np.int64).reshape(sets, -1)
        self.words = packed([address(self.lines), sets, ways, first_entry])
        self.words.extend([0] * (caching.PART_WORDS - len(self.words)))
        self.clear()

    def clear(self) -> None:
        self.lines[:] = 0
        self._views: list[weakref.ref[ReadableView]] = []

    def reading(self, views: Sequence[ReadableView]) -> int:
        """Its address. States of a table compare only within the same views."""
        if len(views) != len(self._views) or not all(map(is_, views, [x() for x in self._views])):
            self.clear()
            self._listed = packed([view.address for view in views])
            self.words[caching.VIEWS], self.words[caching.SHARDS] = self._listed.address, len(views)
            self._views = list(map(weakref.ref, views))
        return self.words.address


class RowCache:
    """Hold `lock` from `check` to `fill`."""

    @torch.inference_mode(False)
    def __init__(self, handles: Sequence[TableHandle], device: torch.device) -> None:
        self.lock, self.referee = threading.Lock(), Referee()
        # Only the order of one stream keeps an entry from being read and refilled at once.
        self.stream = gpu_of(device).current_handle()
        self.parts: dict[str, _Part] = {}
        entries = caching.SPARE_ENTRIES
        for handle in handles:
            self.parts[handle.key] = part = _Part(handle, entries)
            entries += part.entries
        self._rows = torch.zeros(entries, handles[0].dim, dtype=torch.float32, device=device)
        self._listed: weakref.WeakKeyDictionary[Views, Packed] = weakref.WeakKeyDictionary()
        self._lookups, self._is_filled, self.is_filling = 0, True, False

    @profiled("check the cache")
    def check(
        self,
        handles: Sequence[TableHandle],
        views: Views | None,
        distinct: DistinctIds,
        entries: NDArray[np.int32],
    ) -> Subsets:
        """Gives each distinct id and then padding its entry, and returns the misses."""
        if not self._is_filled:
            for each in self.parts.values():
                each.clear()
            self._listed.clear()
        listed, misses, filled = (
            self._listed_parts(handles, views),
            Subsets(distinct),
            self._filled(),
        )
        starts = misses.starts
        self._lookups, self._is_filled, entries[-1] = self._lookups + 1, False, caching.ZEROS
        work = distinct.lists, listed.address, starts.address, self._lookups, address(entries)
        threads = min(threads_for(starts[-1], 0), len(handles))
        self._checked = listed, caching.states(len(listed), listed.address)
        run_tasks(caching.check, threads, len(handles), *work, misses.lists)
        self.is_filling = self._filled() - filled > _FILLING * starts[-1]
        return misses

    def is_current(self) -> bool:
        """Whether rows that were read since the check are of one state with its hits."""
        listed, states = self._checked
        return bool(caching.states(len(listed), listed.address) == states)

    @profiled("serve from the cache")
    def fill(
        self, entries: torch.Tensor, refilled: torch.Tensor, missed_rows: torch.Tensor
    ) -> torch.Tensor:
        """Returns the rows of `entries`, as they were before the missed ones took their places."""
        rows = self._rows.index_select(0, entries)
        if len(refilled):
            self._rows.index_copy_(0, refilled, missed_rows)
        self._is_filled = True
        return rows

    def note_bypass(self, handles: Sequence[TableHandle], distinct: DistinctIds) -> None:
        for handle, count in zip(handles, distinct.counts(), strict=True):
            if part := self.parts.get(handle.key):
                part.bypassed += count

    def _listed_parts(self, handles: Sequence[TableHandle], views: Views | None) -> Packed:
        """It stays the same for as long as the lookup's own views do, if it has any."""
        if views is not None and views in self._listed:
            return self._listed[views]
        listed = packed()
        for handle in handles:
            part = self.parts.get(handle.key)
            own = handle.backend.shard_views() if part else []
            listed.append(part.reading(own) if part and own else 0)
        if views is not None:
            self._listed[views] = listed
        return listed

    def _filled(self) -> int:
        return sum([part.words[caching.FILLED] for part in self.parts.values()])


def cache_for(handles: Sequence[TableHandle], device: torch.device) -> RowCache | None:
    """The one that holds all of these tables that have `cache_rows`, for the current stream."""
    cached = [handle for handle in handles if handle.backend.cache_rows]
    if not cached:
        return None
    gpu = gpu_of(device)
    found = {handle.caches.get(gpu.index) for handle in cached}
    if len(found) > 1 or None in found:
        with _making:
            cached = [handle for handle in cached if handle.backend.shard_views()]
            found = {handle.caches.get(gpu.index) for handle in cached}
            if len(found) > 1 or None in found:
                found = {_joined(cached, device, gpu.index)}
    cache: RowCache | None = next(iter(found), None)
    return cache if cache is not None and cache.stream == gpu.current_handle() else None


def _joined(handles: Sequence[TableHandle], device: torch.device, index: int) -> RowCache:
    """A table has one cache on a device, so the new one also takes over those that it touches."""
    earlier = [each.caches[index] for each in handles if index in each.caches]
    others = (part.handle() for cache in earlier for part in cache.parts.values())
    members = dict.fromkeys([*handles, *(each for each in others if each and each.caches)])
    cache = RowCache(list(members), device)
    for handle in members:
        handle.caches[index] = cache
    return cache


def cache_stats(handle: TableHandle) -> dict[str, Any]:
    """Over this process's devices, in distinct ids of each lookup."""
    caches = list(handle.caches.values())
    parts = [cache.parts[handle.key] for cache in caches]
    hits, misses = (sum(each.words[n] for each in parts) for n in (caching.HITS, caching.MISSES))
    return {
        "hit_rate": hits / max(hits + misses, 1),
        "hits": hits,
        "misses": misses,
        "bypassed": sum(each.bypassed for each in parts),
        "rows": sum(int(np.count_nonzero(each.lines[:, caching.MOST_WAYS :])) for each in parts),
        "is_active": any(cache.referee.is_active for cache in caches),
    }
