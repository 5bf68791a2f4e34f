"""A storage with only some rows in memory. `kernels/tier.py` describes what is in it."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from ...core.errors import DiskError
from ...core.memory.allocator import HUGE_PAGE, advise, allocate
from ...core.memory.headroom import require_memory
from ...core.native.arrays import Floats, Words, address, packed
from ...core.process.locks import fork_safe_lock
from ..contents import ROW_DTYPES, widened
from ..kernels import layout
from ..kernels import tier as words
from ..kernels.copying import EVERY_ROW
from ..kernels.disk import hooks, reading, slots
from ..local.row_access import find
from ..local.storage import Plane, Storage, View, segments_for
from ..options import TableOptions
from ..remembered import forget_all
from ..threads import in_background
from .fetching import bring
from .log import Log
from .reads import PAGE, Reads

_FIRST_INDEX_LOAD, _HIGHEST_INDEX_LOAD = 0.55, 0.8
# The share of dead records from which a thread compacts, and from which writers do it themselves.
_TOLERATED_WASTE, _MOST_WASTE = 0.45, 0.7
_SLOTS_WORTH_FREEING, _KEPT_ORDERS, _READ_BYTES = 4096, 4, 16 << 20
# Tables that fill alike would all compact at once, and take the cores from training.
_TURN = fork_safe_lock()


Method = TypeVar("Method", bound=Callable[..., Any])


def _once_tiered(method: Method) -> Method:
    """Until then, the plain storage's method runs."""
    plain = getattr(Storage, method.__name__)

    @functools.wraps(method)
    def either(self: Storage, *args: Any, **keywords: Any) -> Any:
        return (method if self.is_tiered else plain)(self, *args, **keywords)

    return cast(Method, either)


class TieredStorage(Storage):
    """It is a plain storage, and as fast, until it first needs room for more than `memory_rows`.

    From then on, `fetching.bring` must give rows slots before a kernel touches weights or state.
    """

    def __init__(self, options: TableOptions, state_width: int, shard: tuple[int, int]) -> None:
        assert isinstance(options.disk, str) and options.memory_rows is not None
        self.tier = packed([each() for each in hooks.ALL] + [0] * (words.TIER_WORDS - layout.HOOKS))
        self.tier[words.FREE_SLOT] = words.NONE
        # No other process maps it.
        super().__init__(options, state_width, allocate, shard)
        self.memory_rows = self._most_room = -(-options.memory_rows // shard[1])
        self.log = Log(options.disk, self.tier, self._record_bytes(state_width), self.memory_rows)
        self._index_room, self._slot_room = 0, 0
        self._indexes: list[Any] = []
        self._owners = allocate(0)
        # The ids that prepared commits need in memory.
        self.holds: dict[object, Words] = {}
        self.hits = self.misses = self.prefetched = 0
        self._compactor = threading.Lock()
        self._orders: dict[tuple[int, int], tuple[int, NDArray[np.uint32]]] = {}
        self._order_count = 0

    def _record_bytes(self, state_width: int) -> int:
        return self.view.weights.record_bytes + 4 * state_width + words.TRAILER_BYTES

    @property
    def resident(self) -> int:
        return int(self.tier[words.RESIDENT]) if self.is_tiered else len(self)

    @property
    def used_bytes(self) -> int:
        """In memory."""
        if not self.is_tiered:
            return super().used_bytes
        view = self.view
        in_slot = view.weights.record_bytes + view.state.record_bytes
        rows = int(self.header[layout.USED_ROWS]) * (view.row_bytes - in_slot)
        used: int = self.tier[words.USED_SLOTS] * (in_slot + words.OWNER_BYTES)
        return used + rows + len(self._indexes[-1])

    def disk_stats(self) -> dict[str, int]:
        return {
            "rows_in_memory": self.resident,
            "rows_on_disk": len(self) - self.resident,
            "bytes": self.log.size,
            "hits": self.hits,
            "misses": self.misses,
            "prefetched": self.prefetched,
        }

    @_once_tiered
    def touch_ahead(self, new_rows: int, share: float) -> None:
        """A tag is so small that few writes take a new page."""

    def _grow(self, rows: int) -> None:
        self.check_size(rows)
        if not self.is_tiered and rows <= self.memory_rows:
            super()._grow(rows)
            return
        if not self.is_tiered:
            self._become_tiered(rows)
        view, segments = self.view, segments_for(rows)
        if rows > self._index_room:
            self._grow_index(view, rows)
        room = min(rows + min(rows // 8, 1 << 20), self._index_room, Plane.rows_in(segments))
        size = sum(each.record_bytes for each in (view.tags, view.usage, view.counts))
        require_memory((room - len(self)) * size, f"growing a table to {rows:,} rows")
        if segments > len(view.tags.segments):
            self._publish(self._with_segments(segments, ("tags", "usage", "counts")))
        self.room[layout.RESERVED] = room

    def _become_tiered(self, rows: int) -> None:
        """No row moves or changes its number."""
        plain, segments = self.view, len(self.view.weights.segments)
        # Prepared commits count on all the room that there is.
        room = max(self.room[layout.RESERVED], int(self.header[layout.USED_ROWS]))
        require_memory(room * (words.OWNER_BYTES + 4), f"growing a table to {rows:,} rows")
        view = replace(
            plain,
            generation=plain.generation + 1,
            state=Plane(4).extended(segments, allocate) if plain.state_width == 1 else plain.state,
            tier=self.tier,
            index=allocate(2 * layout.LINE_BYTES),
            next_index=None,
            moved=None,
        )
        self._grow_index(view, max(rows, room, 64))
        self._owners = allocate(words.OWNER_BYTES * Plane.rows_in(segments))
        self.tier[words.OWNERS], self._slot_room = address(self._owners), room
        forget_all()
        try:
            slots.adopt_rows(view.address)
        finally:
            # Without a call, at which Ctrl-C could leave tags that do not fit the view.
            if self.header[layout.GENERATION] == view.generation:
                self.view, self._rows_in_use = view, 0

    def _grow_index(self, view: View, rows: int) -> None:
        size = int(rows / _FIRST_INDEX_LOAD)
        room = min(int(size * _HIGHEST_INDEX_LOAD), words.NONE - 1)
        require_memory(4 * size, f"growing a table to {rows:,} rows")
        # Both stay alive until the kernel has surely switched.
        self._indexes.append(allocate(4 * size))
        mask = (1 << room.bit_length()) - 1
        hooks.rebuild_index(view.address, address(self._indexes[-1]), size, mask)
        self._indexes, self._index_room = self._indexes[-1:], room

    def reset_state(self, width: int) -> None:
        log, before, size = self.log, self.view, self._record_bytes(width)
        log.seal()
        try:
            super().reset_state(width)
        finally:
            # Without a call, at which Ctrl-C could leave records that do not fit the view.
            if self.view is not before:
                log.extents[:, words.HAS_STATE], log.record_bytes = 0, size

    @_once_tiered
    def _new_state_plane(self, width: int) -> Plane:
        require_memory(4 * width * self.resident, "the optimizer's state")
        return Plane(4 * width).extended(len(self.view.weights.segments), allocate)

    @_once_tiered
    def _clear_state(self, width: int) -> None:
        """The tags hold none."""

    def begin_call(self, size: int) -> None:
        """Before a call stamps its rows, of which there are so many."""
        self.tier[words.STAMP] = self.tier[words.STAMP] + 1 & words.NONE
        for ids in self.holds.values():
            self.touch(find(self.view, ids), slots.PREFETCH)
        needed = max(self.memory_rows, size) + self.room[layout.PROMISED]
        if self.tier[words.USED_SLOTS] > 2 * needed + _SLOTS_WORTH_FREEING:
            with contextlib.suppress(DiskError):
                self._free_slots(needed)

    def touch(self, rows: Words, purpose: int) -> tuple[Words, int]:
        """Returns the rows on disk, each once, and the number of absent ones."""
        cold = np.empty(len(rows), np.int64)
        count, absent = slots.touch(self.view.address, rows, purpose, cold)
        return np.unique(cold[:count]), absent

    def needs_nothing(self, new_rows: int) -> bool:
        """Whether all rows are in memory, with no record to drop, and so many more will fit."""
        if not self.is_tiered:
            return True
        tier = self.tier
        rows = tier[words.RESIDENT] + new_rows + self.room[layout.PROMISED]
        return not tier[words.LIVE_RECORDS] and self._slot_room >= rows <= self.memory_rows

    def make_room(self, incoming: int, purpose: int, may_write: bool = True) -> None:
        """For so many more rows. Only stamped ones may take it beyond `memory_rows`."""
        view, limit = self.view.address, max(self.memory_rows - incoming, 0)
        if may_write and self.resident > limit:
            try:
                self._while_full(lambda: slots.evict(view, limit, False))
            except DiskError:
                if purpose != slots.READ:
                    raise
                slots.evict(view, limit, True)  # lookups go on with a full disk
        needed = self.resident + incoming + self.room[layout.PROMISED]
        if needed > self._slot_room:
            self._grow_slots(needed)

    @_once_tiered
    def prepare_write(self, rows: Words) -> None:
        bring([(self, rows)], slots.WRITE)

    @_once_tiered
    def trim(self) -> None:
        with contextlib.suppress(DiskError, MemoryError):
            self.begin_call(0)
            self.make_room(0, slots.WRITE)
            self._compact_soon()

    def _grow_slots(self, needed: int) -> None:
        view, segments = self.view, segments_for(needed)
        room = min(needed + min(needed // 8 + 16, 1 << 18), Plane.rows_in(segments))
        size = view.weights.record_bytes + view.state.record_bytes + 2 * words.OWNER_BYTES
        require_memory((room - self._slot_room) * size, f"keeping {needed:,} rows in memory")
        if segments > len(view.weights.segments):
            self._publish(self._with_segments(segments, ("weights", "state")))
        if len(self._owners) < words.OWNER_BYTES * room:
            owners = allocate(words.OWNER_BYTES * Plane.rows_in(segments))
            used = words.OWNER_BYTES * self.tier[words.USED_SLOTS]
            owners[:used] = self._owners[:used]
            self.tier[words.OWNERS], self._owners = address(owners), owners
        self._slot_room = room

    def _free_slots(self, first: int) -> None:
        """Those that one large call has taken."""
        before = self.tier[words.USED_SLOTS]
        self._while_full(lambda: slots.vacate(self.view.address, first))
        for plane in (self.view.weights, self.view.state):
            for part in plane.parts(self.tier[words.USED_SLOTS], before):
                whole = part[-address(part) % PAGE :]
                if len(whole) >= HUGE_PAGE:
                    advise(whole[: len(whole) - len(whole) % PAGE], "MADV_DONTNEED")

    def _while_full(self, evict: Callable[[], int]) -> None:
        while evict() == slots.IS_FULL:
            self.log.open_next()
            while self._compact(_MOST_WASTE):
                pass
            self._compact_soon()

    def _compact_soon(self) -> None:
        if self.lock is not None and self.log.emptiest(_TOLERATED_WASTE) is None:
            self.log.free_space()
        elif self.lock is not None and self._compactor.acquire(blocking=False):
            try:
                in_background(self._compact_in_background)
            except RuntimeError:  # no thread can be made, so writers will compact
                self._compactor.release()

    def _compact_in_background(self) -> None:
        try:
            # The next write meets the same fault, and reports it.
            with contextlib.suppress(DiskError, MemoryError):
                is_wasteful = True
                while is_wasteful:
                    with _TURN:
                        is_wasteful = self._compact(_TOLERATED_WASTE)
        finally:
            self._compactor.release()

    def _compact(self, waste: float) -> bool:
        """One extent, unless there is too little waste. Only its reading needs no lock."""
        log, lock = self.log, self.lock or contextlib.nullcontext()
        with lock:
            if (number := log.emptiest(waste)) is None:
                return False
            generation = log.extents[number, words.GENERATION]
            file, content, position = log.place_of(number)
        try:
            file.read(content, position)
        except DiskError:
            content = content[:0]  # a call that needs one of its rows will report that
        with lock:
            if log.extents[number, words.GENERATION] != generation:
                return True
            first, start = number * log.records, 0 if len(content) else -1
            while start >= 0:
                start = slots.relocate(self.view.address, first, address(content), start)
                if start >= 0:
                    log.open_next()
            log.extents[number, words.IS_STUCK] = log.extents[number, words.LIVE] > 0
            log.free_space()
        return True

    def sorted_places(self, rows: Words) -> tuple[Words, Words]:
        """The order in which the rows' places rise, without absent rows, and those places."""
        places = np.empty(len(rows), np.int64)
        slots.find_places(self.view.address, rows, places)
        order = np.argsort(places)[np.count_nonzero(places < 0) :]
        return order, places[order]

    def damaged(self, key: int, place: int) -> DiskError:
        file = self.log.file_of(place - words.ON_DISK)
        return file.damaged(f"the record of id {key} does not match its checksum")

    def copy_rows(self, rows: Words, ids: Words, weights: NDArray[Any], state: Floats) -> None:
        """Once tiered: fill the arrays as the rows are stored, and leave the rows where they are.

        The last write may have evicted them. `state` may have no columns.
        """
        view, out = self.view.address, (address(weights), address(state) if state.size else 0)
        order, places = self.sorted_places(rows)
        with Reads() as reads:
            while len(order):
                reads.clear()
                sources = reads.add(self.tier.address, list(self.log.files), places)
                reads.run()
                own = order[: len(sources)]
                if (bad := slots.copy_out(view, rows, ids, places, sources, own, *out)) >= 0:
                    raise self.damaged(ids[own[bad]], places[bad])
                order, places = order[len(sources) :], places[len(sources) :]

    @_once_tiered
    def gather(self, plane: int, rows: Words) -> Floats:
        view, width = self.view, self.view.state_width * (plane == layout.STATE)
        require_memory(len(rows) * self._record_bytes(width), f"a copy of {len(rows):,} rows")
        weights = np.zeros((len(rows), view.dim), ROW_DTYPES[view.options.dtype])
        state = np.zeros((len(rows), width), np.float32)
        self.copy_rows(rows, self.tags_of(rows)["id"].copy(), weights, state)
        return state if plane == layout.STATE else widened(weights)

    @_once_tiered
    def changed_rows(
        self, since: int, moment: int, used: int, start: int, most: int
    ) -> tuple[Words, int | None]:
        """In the order of the disk, which is listed once for a `moment`. A position names that
        list. A pass whose list has gone starts again by row number, which no other can disturb."""
        key = moment, since
        if start and (key not in self._orders or self._orders[key][0] != start >> 32):
            return super().changed_rows(since, moment, used, 0 if start >> 32 else start, most)
        if key not in self._orders:
            self._order_count = self._order_count % (1 << 20) + 1
            order = self._disk_order(since)
            has_grown = used < self.header[layout.USED_ROWS]
            self._orders[key] = self._order_count, order[order < used] if has_grown else order
            if len(self._orders) > _KEPT_ORDERS:
                del self._orders[next(iter(self._orders))]
        (serial, order), first = self._orders[key], start & words.NONE
        rows = order[first : first + most].astype(np.int64)
        rows = rows[self.tags_of(rows)["version"] & 1 == 0]
        if first + most < len(order):
            return rows, serial << 32 | first + most
        del self._orders[key]
        return rows, None

    @_once_tiered
    def all_rows(self, size: int) -> Iterator[Words]:
        order = self._disk_order(EVERY_ROW)
        size *= max(_READ_BYTES // (4 * self.view.dim * size), 1)
        for start in range(0, len(order), size):
            yield order[start : start + size].astype(np.int64)

    def _disk_order(self, since: int) -> NDArray[np.uint32]:
        sizes = np.zeros(len(self.log.extents) + 1, np.int64)
        reading.sort_by_extent(self.view.address, since, sizes, np.empty(0, np.uint32))
        require_memory(4 * int(sizes.sum()), "listing a table's rows")
        order = np.empty(sizes.sum(), np.uint32)
        reading.sort_by_extent(self.view.address, since, sizes.cumsum() - sizes, order)
        return order
