"""The memory of one table and its growth. `kernels/layout.py` describes what is in it."""

import secrets
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...core.errors import OutOfMemoryError
from ...core.limits import MAX_ROWS_PER_TABLE
from ...core.memory.allocator import HUGE_PAGE, Allocator
from ...core.memory.headroom import require_memory
from ...core.native.arrays import Block, Floats, Packed, Words, address, packed
from ..kernels import copying, eviction, layout
from ..kernels.index import move_buckets
from ..kernels.initial import describe_rows
from ..kernels.rows import gather
from ..options import TableOptions
from ..remembered import forget_all
from .journal import Clock, Journal, Mark

_FIRST_SEGMENT_ROWS = 1 << layout.FIRST_SEGMENT_BITS
# An index starts to grow at the first load. One bucket moves for each new row, which adds a fifth
# to the load, so it is done before the second.
_GROWING_LOAD, _HIGHEST_LOAD = 0.6, 0.85
# A small one moves at once, and can therefore wait longer.
_FEWEST_BUCKETS_MOVED, _SMALL_INDEX_LOAD = 1024, 0.75
_MOST_WRITES_AHEAD = 8
# An array takes as much memory as this many more ids.
_IDS_PER_LIST = 16
# Edit spans are folded into the rows' versions once they exceed this many, and one in so many rows.
_MOST_EDIT_SPANS, _ROWS_PER_EDIT_SPAN = 512, 128
_VERSIONS_AT_ONCE, _MOST_SCANNED = 1 << 16, 1 << 19
MOST_IDLE_STEPS = 1 << 30
_TAG = np.dtype([("id", "i8"), ("version", "u4"), ("state", "u4")])


def _rows_in(segments: int) -> int:
    return _FIRST_SEGMENT_ROWS * ((1 << segments) - 1)


def segments_for(rows: int) -> int:
    return ((rows - 1) // _FIRST_SEGMENT_ROWS + 1).bit_length()


def _index_room(index_bytes: int, load: float = _GROWING_LOAD) -> int:
    buckets = index_bytes // layout.LINE_BYTES
    least = _SMALL_INDEX_LOAD if buckets <= _FEWEST_BUCKETS_MOVED else 0
    return int(buckets * layout.BUCKET_ENTRIES * max(load, least))


def _index_bits(index: Block) -> int:
    return (len(index) // layout.LINE_BYTES).bit_length() - 1


def _first_block(allocate: Allocator, size: int) -> Block:
    """For memory that even a table of one row has. On a huge page, all of it would be resident."""
    return allocate(size) if size < HUGE_PAGE // 8 else allocate.on_small_pages(size)


@dataclass(frozen=True)
class Plane:
    record_bytes: int
    segments: tuple[Block, ...] = ()

    rows_in = staticmethod(_rows_in)

    def extended(self, count: int, allocate: Allocator) -> "Plane":
        if self.record_bytes == 0:
            return self
        segments = list(self.segments)
        for k in range(len(segments), count):
            size = (_FIRST_SEGMENT_ROWS << k) * self.record_bytes
            segments.append(allocate(size) if k else _first_block(allocate, size))
        return Plane(self.record_bytes, tuple(segments))

    def parts(self, start: int, stop: int) -> Iterator[Block]:
        """The memory of these rows."""
        for k, segment in enumerate(self.segments):
            first, last = (max(row - _rows_in(k), 0) * self.record_bytes for row in (start, stop))
            yield segment[first:last]

    def touch(self, unused_row: int) -> None:
        k = (unused_row // _FIRST_SEGMENT_ROWS + 1).bit_length() - 1
        if k < len(self.segments):
            self.segments[k][(unused_row - _rows_in(k)) * self.record_bytes] = 0

    def describe(self, words: Words, plane: int, offset: int = 0) -> None:
        words[plane] = self.record_bytes
        for k, segment in enumerate(self.segments):
            words[plane + 1 + k] = address(segment) + offset - _rows_in(k) * self.record_bytes


@dataclass(frozen=True)
class View:
    """One generation of a table's memory. Whoever holds it keeps that memory mapped."""

    is_layered = False

    options: TableOptions
    state_width: int
    generation: int
    header: Words
    index: Block
    weights: Plane
    tags: Plane
    state: Plane
    usage: Plane
    counts: Plane
    max_rows: int | None  # this shard's share
    shortlist: Block | None
    storage: int
    room: Packed  # see `layout.ROOM`
    tier: Packed | None = None  # see `layout.TIER`
    # While the index grows: the larger one, and one word that counts the buckets moved to it.
    next_index: Block | None = None
    moved: Words | None = None
    words: Words = field(init=False)  # those that another process needs
    address: int = field(init=False)
    dtype: int = field(init=False)
    kind: tuple[int, ...] = field(init=False)  # the constants of `update_rows`

    def __post_init__(self) -> None:
        words = np.zeros(layout.WRITER_VIEW_WORDS, np.int64)
        words[layout.HEADER] = address(self.header)
        words[layout.VIEW_GENERATION] = self.generation
        words[layout.INDEX] = address(self.index)
        words[layout.INDEX_BITS] = _index_bits(self.index)
        words[layout.CAPACITY] = _rows_in(len(self.tags.segments))
        words[layout.STATE_WIDTH] = self.state_width
        words[layout.STORAGE] = self.storage
        options, dtype = self.options, layout.DTYPES.index(self.options.dtype)
        describe_rows(words, options.dim, dtype, options.init, options.init_scale, options.seed)
        self.usage.describe(words, layout.USAGE)
        self.counts.describe(words, layout.COUNTS)
        words[layout.MAX_NORM :].view(np.float32)[0] = self.options.max_norm or 0
        self.weights.describe(words, layout.WEIGHTS)
        self.tags.describe(words, layout.TAGS)
        if self.state_width > 1 or self.tier is not None:
            self.state.describe(words, layout.STATE)
        else:
            self.tags.describe(words, layout.STATE, layout.TAG_STATE)
        if self.next_index is not None:
            words[layout.NEXT_INDEX] = address(self.next_index)
            words[layout.NEXT_INDEX_BITS] = _index_bits(self.next_index)
            words[layout.MOVED] = address(self.moved)
        words[layout.TIER] = 0 if self.tier is None else self.tier.address
        words[layout.ROOM] = self.room.address
        words[layout.ADMIT_AFTER] = self.options.admit_after
        if self.shortlist is not None and self.max_rows is not None:
            words[layout.SHORTLIST] = address(self.shortlist)
            words[layout.HEAP_ENTRIES] = eviction.heap_entries(len(self.shortlist))
            words[layout.MAX_ROWS] = self.max_rows
            words[layout.BY_USES] = self.options.evict == "lfu"
        extras = self.usage.record_bytes > 0, self.options.count, bool(self.options.max_norm)
        kind = self.dim, dtype, self.state_width, *extras, self.tier is not None
        shared = words[: layout.SHARED_WORDS]
        vars(self).update(words=shared, address=address(words), dtype=dtype, kind=kind)

    @property
    def dim(self) -> int:
        return self.options.dim

    def blocks_for_readers(self) -> dict[int, Block]:
        """For each word of the view that a lookup follows, the block that it leads to."""
        blocks = {layout.HEADER: self.header.view(np.uint8), layout.INDEX: self.index}
        for first, plane in ((layout.WEIGHTS + 1, self.weights), (layout.TAGS + 1, self.tags)):
            blocks.update(enumerate(plane.segments, first))
        return blocks

    @property
    def planes(self) -> tuple[Plane, ...]:
        return self.weights, self.tags, self.state, self.usage, self.counts

    @property
    def row_bytes(self) -> int:
        return sum(plane.record_bytes for plane in self.planes)


class Touched:
    """The ids whose rows may have come, gone or been counted since its owner last looked."""

    def __init__(self, erasures: int) -> None:
        self.ids: list[Words] = []
        # Their number, and what the table's count of erasures is if all of those are among them.
        self.count, self.erasures = 0, erasures


def _state_plane(width: int) -> Plane:
    # A single float lives in the tag, which an update touches anyway.
    return Plane(4 * width if width > 1 else 0)


def _share_of(max_rows: int | None, shard: tuple[int, int]) -> int | None:
    return None if max_rows is None else len(range(shard[0], max_rows, shard[1]))


class Storage:
    """Changed by one writer at a time. `view` may be read by any thread at any time.

    It holds all the memory that a write needs, so a write for which room was reserved cannot fail.
    `shard` is the table's place among the shards and their number, which split `max_rows`.
    """

    _most_room = MAX_ROWS_PER_TABLE
    # Its table's, once other threads may use that.
    lock: "threading.RLock | None" = None

    def __init__(
        self,
        options: TableOptions,
        state_width: int,
        allocate: Allocator,
        shard: tuple[int, int],
    ) -> None:
        self.allocate = allocate
        self.room = packed((0, 0))
        self.header: Words = allocate(8 * layout.HEADER_WORDS).view(np.int64)
        # Not 0, which is what a reader finds in a header that has been freed.
        self.header[layout.GENERATION] = 1
        self.view = View(
            options,
            state_width,
            generation=1,
            header=self.header,
            index=allocate(2 * layout.LINE_BYTES),
            weights=Plane((4 if options.dtype == "float32" else 2) * options.dim),
            tags=Plane(layout.TAG_BYTES),
            state=_state_plane(state_width),
            usage=Plane(0 if options.max_rows is None else layout.USAGE_BYTES),
            counts=Plane(8 * options.count),
            max_rows=_share_of(options.max_rows, shard),
            storage=secrets.randbits(62) + 1,
            room=self.room,
            shortlist=None if options.max_rows is None else allocate(eviction.shortlist_bytes(0)),
        )
        self._rows_in_use = 0
        self.samplers: dict[float, Touched] = {}  # by power
        # (sequence, steps) at the start and end of each run of edits, such as puts and erasures.
        self._edit_spans: list[tuple[int, int]] = []
        self.journal = Journal(self.header)
        # The `FrozenRows` that must hear of each write before it is made.
        self.frozen: tuple[Any, ...] = ()

    def __len__(self) -> int:
        return int(self.header[layout.LIVE_ROWS])

    @property
    def is_tiered(self) -> bool:
        """Whether rows may be on disk."""
        return self.view.tier is not None

    @property
    def used_bytes(self) -> int:
        view, index = self.view, len(self.view.index)
        if view.next_index is not None and view.moved is not None:
            index += len(view.next_index) * int(view.moved[0]) * layout.LINE_BYTES // index
        return index + int(self.header[layout.USED_ROWS]) * view.row_bytes

    @property
    def steps(self) -> int:
        return int(self.header[layout.LIFETIME_STEPS])

    @property
    def sequence(self) -> int:
        return int(self.header[layout.SEQUENCE])

    @property
    def erasures(self) -> int:
        return int(self.header[layout.ERASURES])

    @property
    def excess(self) -> int:
        """The rows beyond the table's limit."""
        return 0 if self.view.max_rows is None else max(len(self) - self.view.max_rows, 0)

    @property
    def has_usage(self) -> bool:
        return self.view.usage.record_bytes > 0

    @contextmanager
    def between_steps(self) -> Iterator[None]:
        """Wraps an edit, so that the `clock` does not count it as an optimizer step."""
        before = self._moment()
        try:
            yield
        finally:
            if self._edit_spans[-1:] == [before]:
                self._edit_spans[-1] = self._moment()
            elif not self.has_usage:
                self._edit_spans += [before, self._moment()]
        most = max(_MOST_EDIT_SPANS, len(self) // _ROWS_PER_EDIT_SPAN)
        if len(self._edit_spans) > most and not self.frozen:
            with suppress(MemoryError):  # the write is done, and the next one tries again
                self._fold_edit_spans()

    def clock(self) -> Clock:
        return Clock(self._edit_spans, self._moment())

    def add_usage(self) -> None:
        view = self.view
        require_memory(self.room[layout.RESERVED] * layout.USAGE_BYTES, "counting the uses of rows")
        plane = Plane(layout.USAGE_BYTES).extended(len(view.tags.segments), self.allocate)
        self._publish(replace(view, generation=view.generation + 1, usage=plane))
        self._edit_spans.clear()
        self.journal = Journal(self.header)

    def _fold_edit_spans(self) -> None:
        """Give the rows new versions, as if every write since their last one had been a step."""
        sequence, steps = self._moment()
        span = min(steps, MOST_IDLE_STEPS)
        # All are above the old ones, so that no reader meets a version twice. With these spans,
        # old and new ones can stand side by side, should Ctrl-C fall into the loop.
        latest = sequence + 2 + 2 * span
        self.header[layout.SEQUENCE] = latest
        self._edit_spans += [(sequence, steps), (sequence + 2, steps - span)]
        used, clock = int(self.header[layout.USED_ROWS]), self.clock()
        for k, segment in enumerate(self.view.tags.segments):
            tags = segment.view(np.uint32).reshape(-1, layout.TAG_BYTES // 4)
            in_use = tags[: max(used - _rows_in(k), 0), layout.TAG_VERSION // 4]
            for start in range(0, len(in_use), _VERSIONS_AT_ONCE):
                versions = in_use[start : start + _VERSIONS_AT_ONCE]
                is_live = versions & 1 == 0
                idle = np.minimum(steps - clock.steps_at(versions[is_live]), span)
                versions[is_live] = (latest - 2 * idle) & 0xFFFFFFFF
        self._edit_spans.clear()

    def _moment(self) -> tuple[int, int]:
        return self.sequence, self.steps

    def mark(self) -> Mark:
        """From now on, the changes since this moment can be listed."""
        return self.journal.mark(self.sequence, self.steps)

    def note_evicted(self, victims: Words, erasures_before: int) -> None:
        if count := self.erasures - erasures_before:
            for each in self.frozen:
                each.after_eviction(victims, erasures_before)
            self.journal.note_erased(victims[:count], count)
            self.note_touched(victims[:count], min(count, len(victims)))

    def note_touched(self, ids: Words, erased: int = 0) -> None:
        """Call this before a write, and after an erasure. It does not fail."""
        for power, each in list(self.samplers.items()):
            try:
                each.ids.append(ids.flatten())
                each.count += ids.size + _IDS_PER_LIST
                each.erasures += erased
            except MemoryError:
                each.count = MAX_ROWS_PER_TABLE
            if each.count > len(self):  # building it again is quicker
                del self.samplers[power]

    def forget_shortlist(self) -> None:
        """Call this before changing rows' usage records in any way but by an update or a put."""
        if self.view.shortlist is not None:
            eviction.forget(self.view.shortlist)

    def promise(self, rows: int) -> None:
        """Keep room for so many more of the rows that prepared commits may add, or for fewer."""
        self.room[layout.PROMISED] += rows

    def has_room(self, new_rows: int) -> bool:
        return bool(len(self) + self.room[layout.PROMISED] + new_rows <= self.room[layout.RESERVED])

    def reserve(self, new_rows: int) -> None:
        """Make room for that many more rows, or raise and leave the table as it was."""
        rows = len(self) + self.room[layout.PROMISED] + new_rows
        if rows > self.room[layout.RESERVED]:
            self._grow(rows)
        if self.view.next_index is not None:
            self._move_index(max(new_rows, _FEWEST_BUCKETS_MOVED))

    def touch_ahead(self, new_rows: int, share: float) -> None:
        """After `reserve`: pay now for the pages of a share of the next few such writes."""
        page_rows = HUGE_PAGE // self.view.row_bytes
        if new_rows > page_rows:  # each such write takes new pages anyway
            return
        new_rows += int(share * min(_MOST_WRITES_AHEAD * new_rows, page_rows))
        rows = len(self) + self.room[layout.PROMISED] + new_rows
        if rows > min(self.view.max_rows or rows, self._most_room):
            return
        with suppress(MemoryError):
            if rows > self.room[layout.RESERVED]:
                self._grow(rows)
            row = int(self.header[layout.USED_ROWS]) + new_rows - 1
            for plane in self.view.planes:
                plane.touch(row)

    @staticmethod
    def check_size(rows: int) -> None:
        if rows > MAX_ROWS_PER_TABLE:
            raise OutOfMemoryError(
                f"a table holds at most {MAX_ROWS_PER_TABLE:,} rows, and this would make {rows:,}; "
                "erase rows, or split the feature over several tables"
            )

    def _with_segments(self, segments: int, planes: Sequence[str]) -> View:
        view, list_bytes = self.view, eviction.shortlist_bytes(_rows_in(segments))
        changes = {name: getattr(view, name).extended(segments, self.allocate) for name in planes}
        if "tags" in planes and view.shortlist is not None and list_bytes > len(view.shortlist):
            changes["shortlist"] = self.allocate(list_bytes)
        return replace(view, generation=view.generation + 1, **changes)

    def _grow(self, rows: int) -> None:
        self.check_size(rows)
        view, segments = self.view, max(len(self.view.tags.segments), segments_for(rows))
        largest = view.index if view.next_index is None else view.next_index
        index_bytes = len(largest)
        while _index_room(index_bytes) < rows:
            index_bytes *= 2
        # A segment costs memory only as it fills, so the system is asked again every few rows.
        stride = min(rows // 8, (64 << 20) // view.row_bytes)
        room = min(rows + stride, _rows_in(segments), _index_room(index_bytes), self._most_room)
        needed = (room - len(self)) * view.row_bytes + (index_bytes > len(view.index)) * index_bytes
        list_bytes = eviction.shortlist_bytes(_rows_in(segments))
        new_list = view.shortlist is not None and list_bytes > len(view.shortlist)
        require_memory(needed + new_list * list_bytes, f"growing a table to {rows:,} rows")
        # Whole huge pages would multiply a small table's memory.
        in_use = rows if rows * view.row_bytes >= HUGE_PAGE // 2 else 0
        grown = view
        if segments > len(view.tags.segments):
            grown = self._with_segments(segments, ("weights", "tags", "state", "usage", "counts"))
        if index_bytes > len(largest):
            moved = np.zeros(1, np.int64)
            grown = replace(grown, next_index=self.allocate(index_bytes), moved=moved)
        if grown is not view:
            self._publish(grown)
        if grown.next_index is not None:
            if rows > _index_room(len(grown.index), _HIGHEST_LOAD):
                self._move_index(len(grown.index))
            room = min(room, _index_room(len(self.view.index), _HIGHEST_LOAD))
        for plane in self.view.planes:
            for part in plane.parts(self._rows_in_use, in_use):
                self.allocate.put_to_use(part)
        self.room[layout.RESERVED], self._rows_in_use = room, in_use

    def _move_index(self, buckets: int) -> None:
        view = self.view
        assert view.next_index is not None and view.moved is not None
        total, start = len(view.index) // layout.LINE_BYTES, int(view.moved[0])
        stop, pitch = min(start + buckets, total), len(view.next_index) // total
        if len(view.next_index) >= HUGE_PAGE // 8:
            self.allocate.put_to_use(view.next_index[start * pitch : stop * pitch])
        move_buckets(view.address, stop)
        if stop == total:
            done = {"index": view.next_index, "next_index": None, "moved": None}
            self._publish(replace(view, generation=view.generation + 1, **done))  # type: ignore[arg-type]

    def reset_state(self, width: int) -> None:
        """Give every row fresh optimizer state of a new width."""
        for each in self.frozen:
            each.before_reset()
        view, plane = self.view, self._new_state_plane(width)
        fresh = replace(view, generation=view.generation + 1, state_width=width, state=plane)
        self._clear_state(width)
        self.header[layout.OPTIMIZER_STEPS] = 0
        for part in plane.parts(0, self._rows_in_use):
            self.allocate.put_to_use(part)
        self.journal = Journal(self.header)
        self._publish(fresh)

    def _new_state_plane(self, width: int) -> Plane:
        plane = _state_plane(width)
        require_memory(self.room[layout.RESERVED] * plane.record_bytes, "the optimizer's state")
        return plane.extended(len(self.view.tags.segments), self.allocate)

    def _clear_state(self, width: int) -> None:
        """That which is not in the plane."""
        used = int(self.header[layout.USED_ROWS])
        for k, segment in enumerate(self.view.tags.segments):
            tags = segment.reshape(-1, layout.TAG_BYTES)
            tags[: max(used - _rows_in(k), 0), layout.TAG_STATE :] = 0

    def trim(self) -> None:
        """After a write, move rows out of memory that were only there for it. It does not fail."""

    def prepare_write(self, rows: Words) -> None:
        """After `reserve`: these rows, and as many new ones as are absent, will be written."""

    def tags_of(self, rows: Words) -> NDArray[np.void]:
        tags = np.empty(len(rows), _TAG)
        gather(self.view.address, layout.TAGS, layout.TAG_BYTES // 4, rows, address(tags))
        return tags

    def gather(self, plane: int, rows: Words) -> Floats:
        """Weights or state. An absent row gives zeros."""
        width = self.view.dim if plane == layout.WEIGHTS else self.view.state_width
        require_memory(4 * width * len(rows), f"a copy of {len(rows):,} rows")
        out = np.empty((len(rows), width), np.float32)
        gather(self.view.address, plane, width, rows, address(out))
        return out

    def changed_rows(
        self, since: int, moment: int, used: int, start: int, most: int
    ) -> tuple[Words, int | None]:
        """Rows that were written after the sequence `since`, from a position on, and the next one.

        The calls of one pass give the same `moment`, and the row numbers that were `used` then:
        a table may grow faster than it is read. A row that stays comes at least once. Each call
        looks at few rows, so it may find none.
        """
        rows, stop = np.empty(most, np.int64), min(start + max(most, _MOST_SCANNED), used)
        count = copying.list_changed(self.view.address, since, start, stop, rows)
        following = int(rows[-1]) + 1 if count == most else stop
        return rows[:count], following if following < used else None

    def all_rows(self, size: int) -> Iterator[Words]:
        """In the order that is quickest to read, and in parts of `size` or a multiple of it."""
        start: int | None = 0
        while start is not None:
            used = int(self.header[layout.USED_ROWS])
            rows, start = self.changed_rows(copying.EVERY_ROW, self.sequence, used, start, size)
            yield rows

    def abandon(self) -> None:
        """Tell readers that the table now lies in another storage."""
        forget_all()
        self.header[layout.GENERATION] = -1

    def _publish(self, view: View) -> None:
        forget_all()
        self.header[layout.GENERATION] = view.generation
        self.view = view
