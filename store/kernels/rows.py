"""Creating, copying and erasing rows. The caller is the table's only writer and has made room."""

import numpy as np
from numpy.typing import NDArray

from ...core.native.intrinsics import (
    address_of,
    copy_bytes,
    field,
    load_u32,
    load_word,
    prefetch,
    run,
    set_field,
    stack_words,
    store_u32,
    store_word,
    zero_bytes,
)
from ...core.native.jit import inlined, kernel
from .index import find, find_all, insert, prefetch_bucket, remove
from .layout import (
    ABSENT,
    COUNTS,
    ERASURES,
    FIRST_FREE,
    HEADER,
    INITIALISE,
    LIFETIME_STEPS,
    LINE_BYTES,
    LIVE_ROWS,
    LOOKAHEAD,
    START_ROW,
    STATE,
    STATE_WIDTH,
    TAG_STATE,
    TAG_VERSION,
    TAGS,
    TIER,
    USAGE,
    USAGE_BYTES,
    USAGE_LAST_STEP,
    USED_ROWS,
    WEIGHTS,
    WIDEN,
    begin_write,
    close_row,
    end_write,
    open_row,
    record,
)


@inlined
def slot_of(view: int, row: int) -> int:
    """Its number in the planes of weights and state. A row of a table on disk must have one."""
    return load_u32(record(view, TAGS, row) + TAG_STATE) if field(view, TIER) else row


@inlined
def take_row(view: int, key: int, writing: int) -> int:
    """An open row for an absent id, with fresh state. It has no weights and no index entry yet."""
    header = field(view, HEADER)
    row = field(header, FIRST_FREE) - 1
    if row >= 0:
        set_field(header, FIRST_FREE, load_word(record(view, TAGS, row)))
    else:
        row = field(header, USED_ROWS)
        set_field(header, USED_ROWS, row + 1)
    set_field(header, LIVE_ROWS, field(header, LIVE_ROWS) + 1)
    tag = record(view, TAGS, row)
    open_row(tag, writing)
    store_word(tag, key)
    store_u32(tag + TAG_STATE, 0)
    if field(view, TIER):
        run(field(field(view, TIER), START_ROW), view, row)
    elif field(view, STATE_WIDTH) > 1:
        zero_bytes(record(view, STATE, row), 4 * field(view, STATE_WIDTH))
    if field(view, USAGE):
        zero_bytes(record(view, USAGE, row), USAGE_BYTES)
        store_u32(record(view, USAGE, row) + USAGE_LAST_STEP, field(header, LIFETIME_STEPS))
    if field(view, COUNTS):
        store_word(record(view, COUNTS, row), 0)
    return row


@inlined
def create_row(view: int, key: int, writing: int) -> int:
    row = take_row(view, key, writing)
    insert(view, key, row)
    return row


@inlined
def initialise_row(view: int, key: int, stored: int) -> None:
    pair = stack_words()
    set_field(pair, 0, key)
    set_field(pair, 1, stored)
    run(field(view, INITIALISE), view, 1, pair, pair + 8, False)


@inlined
def free_row(view: int, key: int, row: int, writing: int) -> None:
    header, tag = field(view, HEADER), record(view, TAGS, row)
    remove(view, key)
    open_row(tag, writing)
    store_word(tag, field(header, FIRST_FREE))
    set_field(header, FIRST_FREE, row + 1)
    set_field(header, LIVE_ROWS, field(header, LIVE_ROWS) - 1)
    set_field(header, ERASURES, field(header, ERASURES) + 1)


@inlined
def prefetch_record(view: int, plane: int, row: int) -> None:
    """Its first two lines and its last; the CPU follows a longer one by itself."""
    start, size = record(view, plane, row), field(view, plane)
    prefetch(start)
    prefetch(start + min(LINE_BYTES, size - 1))
    prefetch(start + size - 1)


@kernel
def find_rows(view: int, ids: int, rows: NDArray[np.int64]) -> int:
    return find_all(view, ids, 8, len(rows), address_of(rows))


@kernel
def erase_rows(view: int, ids: int, count: int) -> None:
    writing = begin_write(view)
    for i in range(count):
        prefetch_bucket(view, field(ids, min(i + LOOKAHEAD, count - 1)))
        key = field(ids, i)
        row = find(view, key)
        if row != ABSENT:
            free_row(view, key, row, writing)
    end_write(view, writing)


@kernel
def list_rows(view: int, start: int, ids: NDArray[np.int64], rows: NDArray[np.int64]) -> int:
    """List live rows from row `start` on, until the arrays are full. Returns how many."""
    count = 0
    for row in range(start, field(field(view, HEADER), USED_ROWS)):
        tag = record(view, TAGS, row)
        if count == len(ids):
            break
        if load_u32(tag + TAG_VERSION) & 1 == 0:
            ids[count], rows[count] = load_word(tag), row
            count += 1
    return count


@kernel
def gather(view: int, plane: int, width: int, rows: NDArray[np.int64], out: int) -> None:
    """Copy each row's record of one plane; an absent row gives zeros."""
    for i in range(len(rows)):
        ahead = rows[min(i + LOOKAHEAD, len(rows) - 1)]
        if ahead != ABSENT:
            prefetch_record(view, plane, ahead)
        if rows[i] == ABSENT:
            zero_bytes(out + 4 * width * i, 4 * width)
        elif plane == WEIGHTS:
            run(field(view, WIDEN), out + 4 * width * i, record(view, plane, rows[i]))
        else:
            copy_bytes(out + 4 * width * i, record(view, plane, rows[i]), 4 * width)


@kernel
def write_records(view: int, plane: int, rows: NDArray[np.int64], records: int) -> None:
    """For records of 8 or 16 bytes. One that changes gives its row a new version, for deltas."""
    writing, size = begin_write(view), field(view, plane)
    for i in range(len(rows)):
        old, new, last = record(view, plane, rows[i]), records + size * i, size - 8
        if load_word(old) != load_word(new) or load_word(old + last) != load_word(new + last):
            copy_bytes(old, new, size)
            close_row(record(view, TAGS, rows[i]), writing)
    end_write(view, writing)
