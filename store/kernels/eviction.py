"""Erases exactly the least recently or least often updated rows, and allocates nothing.

Rows go in the order of (key, id), where a key holds the step of the row's last update and, under
LFU, its updates above that. Rows of the latest step go after all earlier ones.

A table keeps a shortlist of candidates for eviction, so that it need not scan its rows each time.
That is the step at which it was last used, int64, and two `heaps`: one for rows of earlier steps
and one for those of the latest. A heap has an entry for every unpinned row of its kind up to its
bound, so every write offers it the rows that it changed. The entry of a row that has changed again
or gone is dropped when its turn comes. The table is scanned only when a heap runs out, which
takes a number of written rows in proportion to the table's size. All zeros is a valid shortlist,
which knows no row.
"""

from ...core.native.arrays import Block
from ...core.native.emitting import emitted
from ...core.native.intrinsics import (
    field,
    highest_bit,
    load_u32,
    load_word,
    prefetch,
    set_field,
    store_word,
)
from ...core.native.jit import called, inlined
from .heaps import (
    BOUND_ID,
    BOUND_KEY,
    HEADER_BYTES,
    PAIR_BYTES,
    SIZE,
    bound_of,
    copy_pair,
    offer,
    pair_at,
    precedes,
    put_in_order,
    set_pair,
    take_lowest,
)
from .index import find, prefetch_bucket, prefetch_for_write
from .layout import (
    ABSENT,
    BY_USES,
    EVICTIONS,
    FIRST_SEGMENT_BITS,
    HEADER,
    HEAP_ENTRIES,
    LIFETIME_STEPS,
    LIVE_ROWS,
    LOOKAHEAD,
    MAX_ROWS,
    PINNED,
    SHORTLIST,
    TAG_BYTES,
    TAG_VERSION,
    TAGS,
    USAGE,
    USAGE_BYTES,
    USAGE_LAST_STEP,
    USAGE_USES,
    USED_ROWS,
    begin_write,
    end_write,
    record,
)
from .rows import free_row

_FIRST_HEAP = 16
_USES_SHIFT, _MOST_USES = 41, 2**20 - 1
# The bound of a heap that has all rows of its kind, and the key of a pinned row.
_BEYOND_ALL = 2**63 - 1
_ROWS_PER_ENTRY, _FEWEST_ENTRIES = 16, 16
_BLOCK_ROWS = 1 << FIRST_SEGMENT_BITS


def shortlist_bytes(rows: int) -> int:
    entries = max(rows // _ROWS_PER_ENTRY, _FEWEST_ENTRIES)
    return _FIRST_HEAP + 2 * (HEADER_BYTES + PAIR_BYTES * entries)


def heap_entries(shortlist_size: int) -> int:
    return ((shortlist_size - _FIRST_HEAP) // 2 - HEADER_BYTES) // PAIR_BYTES


def forget(shortlist: Block) -> None:
    """Leaves a shortlist that knows no row."""
    for heap in (_FIRST_HEAP, (len(shortlist) + _FIRST_HEAP) // 2):
        shortlist[heap : heap + HEADER_BYTES] = 0


@emitted
def _heap(view: int, is_latest: int) -> int:
    heap_bytes = HEADER_BYTES + PAIR_BYTES * field(view, HEAP_ENTRIES)
    return field(view, SHORTLIST) + _FIRST_HEAP + is_latest * heap_bytes


@inlined
def _key(view: int, usage: int, steps: int) -> int:
    """A row's key, which is above 0. Usage records keep only the low 32 bits of a step."""
    uses = load_u32(usage + USAGE_USES)
    if uses >= PINNED:
        return _BEYOND_ALL
    idle = (steps - load_u32(usage + USAGE_LAST_STEP)) & 0xFFFFFFFF
    return (field(view, BY_USES) * min(uses, _MOST_USES) << _USES_SHIFT) | steps + 2**32 - idle


@inlined
def _consider(view: int, usage: int, row_id: int, steps: int, keeps_order: int) -> None:
    key = _key(view, usage, steps)
    heap = _heap(view, load_u32(usage + USAGE_LAST_STEP) == steps & 0xFFFFFFFF)
    if key != _BEYOND_ALL and not precedes(bound_of(heap), key, row_id):
        offer(heap, field(view, HEAP_ENTRIES), key, row_id, keeps_order)


@inlined
def _scan(view: int, steps: int) -> None:
    for is_latest in range(2):
        set_field(_heap(view, is_latest), SIZE, 0)
        set_pair(bound_of(_heap(view, is_latest)), _BEYOND_ALL, _BEYOND_ALL)
    used = field(field(view, HEADER), USED_ROWS)
    # Blocks are taken in strides of the golden ratio. In their own order, keys might fall all the
    # way, and then every row would pass through a heap.
    blocks = 2 << highest_bit(used >> FIRST_SEGMENT_BITS | 1)
    stride = blocks * 618 // 1000 | 1
    for turn in range(blocks):
        first = (turn * stride & (blocks - 1)) * _BLOCK_ROWS
        if first < used:
            tags, usage = record(view, TAGS, first), record(view, USAGE, first)
            for i in range(min(_BLOCK_ROWS, used - first)):
                tag = tags + TAG_BYTES * i
                if load_u32(tag + TAG_VERSION) & 1 == 0:
                    _consider(view, usage + USAGE_BYTES * i, load_word(tag), steps, 0)
    for is_latest in range(2):
        put_in_order(_heap(view, is_latest))


@inlined
def _follow_step(view: int, steps: int) -> None:
    """After a step, the rows that were the latest are earlier ones."""
    earlier, latest = _heap(view, 0), _heap(view, 1)
    if precedes(bound_of(latest), field(earlier, BOUND_KEY), field(earlier, BOUND_ID)):
        copy_pair(bound_of(earlier), bound_of(latest))
    for place in range(field(latest, SIZE)):
        key, row_id = load_word(pair_at(latest, place)), load_word(pair_at(latest, place) + 8)
        if not precedes(bound_of(earlier), key, row_id):
            offer(earlier, field(view, HEAP_ENTRIES), key, row_id, 1)
    set_field(latest, SIZE, 0)
    copy_pair(bound_of(latest), bound_of(earlier))
    store_word(field(view, SHORTLIST), steps)


@inlined
def _fetch_ahead(view: int, pairs: int, i: int, count: int) -> None:
    """A later pair's bucket, and the records of one whose bucket has come."""
    if i + LOOKAHEAD < count:
        prefetch_for_write(view, load_word(pairs + PAIR_BYTES * (i + LOOKAHEAD) + 8))
    if 0 <= i + LOOKAHEAD // 2 < count:
        row = find(view, load_word(pairs + PAIR_BYTES * (i + LOOKAHEAD // 2) + 8))
        if row != ABSENT:
            prefetch(record(view, USAGE, row))
            prefetch(record(view, TAGS, row))


@inlined
def _erase(view: int, heap: int, pair: int, steps: int, writing: int) -> bool:
    """Unless the entry is out of date, or a row that the heap does not know might be lower."""
    key, row_id = load_word(pair), load_word(pair + 8)
    row = ABSENT if precedes(bound_of(heap), key, row_id) else find(view, row_id)
    if row == ABSENT or _key(view, record(view, USAGE, row), steps) != key:
        return False
    free_row(view, row_id, row, writing)
    return True


@called
def evict(view: int, ids: int, count: int, victims: int, most_listed: int) -> None:
    """End a write of `ids`: erase rows until the limit holds, or only pinned ones are left.

    The first `most_listed` erased ids go to `victims`, which may be the memory of `ids`.
    """
    header = field(view, HEADER)
    steps = field(header, LIFETIME_STEPS)
    if load_word(field(view, SHORTLIST)) != steps:
        _follow_step(view, steps)
    heap, latest = _heap(view, 0), _heap(view, 1)
    if field(latest, BOUND_KEY) >= steps + 2**32:  # the lowest key that a written row can have
        for i in range(count):
            prefetch_bucket(view, field(ids, min(i + LOOKAHEAD, count - 1)))
            row = find(view, field(ids, i))
            if row != ABSENT:
                _consider(view, record(view, USAGE, row), field(ids, i), steps, 1)
    excess, erased = field(header, LIVE_ROWS) - field(view, MAX_ROWS), 0
    if excess <= 0:
        return
    writing = begin_write(view)
    while erased < excess:
        key, row_id = load_word(pair_at(heap, 0)), load_word(pair_at(heap, 0) + 8)
        if field(heap, SIZE) and not precedes(bound_of(heap), key, row_id):
            # Each entry erases one row at most, so all of these are due.
            taken = min(excess - erased, field(heap, SIZE))
            take_lowest(heap, taken)
            first = pair_at(heap, field(heap, SIZE))
            for i in range(-LOOKAHEAD, taken):
                _fetch_ahead(view, first, i, taken)
                if i >= 0 and _erase(view, heap, first + PAIR_BYTES * i, steps, writing):
                    if erased < most_listed:
                        set_field(victims, erased, load_word(first + PAIR_BYTES * i + 8))
                    erased += 1
        elif field(heap, BOUND_KEY) != _BEYOND_ALL:
            _scan(view, steps)
        elif heap != latest:
            heap = latest
        else:
            break
    if count:  # the end of a load has no ids, and its surplus is not counted
        set_field(header, EVICTIONS, field(header, EVICTIONS) + erased)
    end_write(view, writing)
