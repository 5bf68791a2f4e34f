"""Copies each row of a frozen table once: when its turn comes, or just before it changes.

A frozen table has one bit for each row number that was in use at that moment. It is set once the
row has been copied, or is known to hold an id that came later.
"""

import numpy as np
from numpy.typing import NDArray

from ...core.native.intrinsics import (
    copy_bytes,
    field,
    load_u32,
    load_word,
    prefetch,
    release_fence,
    release_word,
    set_field,
    store_u32,
)
from ...core.native.jit import called, inlined, kernel
from .admission import bucket_of
from .distinct import COUNT, IDS, ROWS
from .layout import (
    ABSENT,
    COUNTS,
    FIRST_FREE,
    HEADER,
    LINE_BYTES,
    STATE,
    STATE_WIDTH,
    TAG_VERSION,
    TAGS,
    TIER,
    USAGE,
    USAGE_BYTES,
    WEIGHTS,
    record,
)
from .merging import RECORDED
from .rows import prefetch_record

# The copies, in int64 words: how many there are, how many have their weights and state, and how
# many fit; then the address of the bits, and their number. KEPT_USAGE is 0, or leads to the rows'
# usage records in place of the table's own.
SIZE, COMPLETE, ROOM, BITS, FROZEN_ROWS, KEPT_USAGE = range(6)
# The address of an array with an entry for each copy. The last three may be 0.
OUT_ROWS, OUT_IDS, OUT_VERSIONS, OUT_WEIGHTS, OUT_STATE, OUT_USAGE, OUT_COUNTS = range(6, 13)
# In place of the position to go on from, once all rows are copied.
DONE = -1
_AHEAD = 16


@inlined
def _set_bit(bits: int, number: int) -> int:
    """Returns 1 if it was not set yet."""
    word = field(bits, number >> 6)
    set_field(bits, number >> 6, word | 1 << (number & 63))
    return ~word >> (number & 63) & 1


@inlined
def _rule_out_free_rows(view: int, copies: int, count: int) -> None:
    """Those that the next new ids will get."""
    row = field(field(view, HEADER), FIRST_FREE) - 1
    while row >= 0 and count:
        if row < field(copies, FROZEN_ROWS):
            _set_bit(field(copies, BITS), row)
        row, count = load_word(record(view, TAGS, row)) - 1, count - 1


@inlined
def _fill(view: int, copies: int, first: int, has_ids: bool) -> None:
    """The weights and state of a table on disk are left to the caller."""
    size, rows, in_memory = field(copies, SIZE), field(copies, OUT_ROWS), not field(view, TIER)
    weights, state = field(view, WEIGHTS), 4 * field(view, STATE_WIDTH)
    for i in range(first - _AHEAD, size):
        if i + _AHEAD < size:
            prefetch(record(view, TAGS, field(rows, i + _AHEAD)))
            if field(view, USAGE):
                prefetch(record(view, USAGE, field(rows, i + _AHEAD)))
            if in_memory:
                prefetch_record(view, WEIGHTS, field(rows, i + _AHEAD))
                if state > 4:
                    prefetch_record(view, STATE, field(rows, i + _AHEAD))
        if i < first:
            continue
        row = field(rows, i)
        tag = record(view, TAGS, row)
        if not has_ids:
            set_field(field(copies, OUT_IDS), i, load_word(tag))
        store_u32(field(copies, OUT_VERSIONS) + 4 * i, load_u32(tag + TAG_VERSION))
        if in_memory:
            target = field(copies, OUT_WEIGHTS) + weights * i
            copy_bytes(target, record(view, WEIGHTS, row), weights)
            if field(copies, OUT_STATE):
                copy_bytes(field(copies, OUT_STATE) + state * i, record(view, STATE, row), state)
        if field(copies, OUT_USAGE):
            kept = field(copies, KEPT_USAGE)
            usage = kept + USAGE_BYTES * row if kept else record(view, USAGE, row)
            copy_bytes(field(copies, OUT_USAGE) + USAGE_BYTES * i, usage, USAGE_BYTES)
        if field(copies, OUT_COUNTS):
            set_field(field(copies, OUT_COUNTS), i, load_word(record(view, COUNTS, row)))


@called
def _copy(view: int, copies: int, rows: int, ids: int, start: int, count: int) -> int:
    first = size = field(copies, SIZE)
    room, bits, frozen_rows = field(copies, ROOM), field(copies, BITS), field(copies, FROZEN_ROWS)
    if not start and field(field(view, HEADER), FIRST_FREE):
        absent = 0
        for i in range(count):
            absent += field(rows, i) == ABSENT
        _rule_out_free_rows(view, copies, absent)
    while start < count:
        row = field(rows, start)
        if 0 <= row < frozen_rows:
            if size == room:
                break
            set_field(field(copies, OUT_ROWS), size, row)
            if ids:
                set_field(field(copies, OUT_IDS), size, field(ids, start))
            size += _set_bit(bits, row)
        start += 1
    set_field(copies, SIZE, size)
    if size > first:
        _fill(view, copies, first, ids != 0)
    if not field(view, TIER):
        set_field(copies, COMPLETE, size)
    return start if start < count else DONE


@kernel
def copy_rows(view: int, copies: int, rows: int, ids: int, start: int, count: int) -> int:
    """Those from `start` on that are still due. Returns where to go on once there is room.

    Each absent one is about to be created. `ids` is 0 unless the rows have just been freed.
    """
    return _copy(view, copies, rows, ids, start, count)


@kernel
def copy_rows_of_step(view: int, copies: int, gradient: int, start: int) -> int:
    count = field(gradient, COUNT) * (field(gradient, RECORDED) != 0)
    return _copy(view, copies, field(gradient, ROWS), 0, start, count)


@kernel
def list_freed(view: int, rows: NDArray[np.int64]) -> None:
    """The rows that were freed last, in that order. They are intact but for id and version."""
    row = field(field(view, HEADER), FIRST_FREE) - 1
    for i in range(len(rows) - 1, -1, -1):
        rows[i], row = row, load_word(record(view, TAGS, row)) - 1


@kernel
def keep_buckets(
    counter: int, gradient: int, size: int, bits: int, numbers: int, buckets: int
) -> None:
    """Append the admission counter's buckets that a step is the first to change."""
    first = kept = field(size, 0)
    for i in range(field(gradient, COUNT) * (field(gradient, RECORDED) != 0)):
        if field(field(gradient, ROWS), i) == ABSENT:
            bucket = bucket_of(counter, field(field(gradient, IDS), i))
            if _set_bit(bits, (bucket - counter) // LINE_BYTES):
                prefetch(bucket)
                set_field(numbers, kept, (bucket - counter) // LINE_BYTES)
                kept += 1
    for i in range(first, kept):
        copy_bytes(buckets + LINE_BYTES * i, counter + LINE_BYTES * field(numbers, i), LINE_BYTES)
    release_word(size, kept)  # for a reader without the lock
    release_fence()
