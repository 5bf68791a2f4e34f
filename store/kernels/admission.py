"""Counts the steps in which each id without a row was seen, in a hash table of fixed size.

A bucket is one cache line of four entries: an id (int64), its count and the step in which it was
last seen (uint32 each). A new id in a full bucket replaces the one that was seen longest ago.
"""

from ...core.native.intrinsics import (
    field,
    load_u32,
    load_word,
    prefetch,
    set_field,
    shift_right,
    store_u32,
    store_word,
)
from ...core.native.jit import called, inlined, kernel
from .hashing import mix
from .layout import ABSENT, LINE_BYTES, LOOKAHEAD, REFUSED

_BUCKET_BITS, _ENTRY_BYTES, _COUNT, _SEEN = 18, 16, 8, 12
BUCKET_ENTRIES = LINE_BYTES // _ENTRY_BYTES
COUNTER_BYTES = LINE_BYTES << _BUCKET_BITS


@inlined
def bucket_of(counter: int, key: int) -> int:
    return counter + LINE_BYTES * shift_right(mix(key), 64 - _BUCKET_BITS)


@inlined
def _entry(bucket: int, key: int, step: int) -> int:
    oldest, greatest_age = bucket, -1
    for entry in range(bucket, bucket + LINE_BYTES, _ENTRY_BYTES):
        in_use = load_u32(entry + _COUNT) > 0
        if in_use and load_word(entry) == key:
            return entry
        age = (step - load_u32(entry + _SEEN)) & 0xFFFFFFFF if in_use else 1 << 32
        if age > greatest_age:
            oldest, greatest_age = entry, age
    store_word(oldest, key)
    store_u32(oldest + _COUNT, 0)
    return oldest


@called
def admit(counter: int, needed: int, step: int, ids: int, rows: int, count: int) -> None:
    """Count each absent id once more, and mark as REFUSED those that are not seen enough yet."""
    for i in range(count):
        prefetch(bucket_of(counter, field(ids, min(i + LOOKAHEAD, count - 1))))
        if field(rows, i) == ABSENT:
            entry = _entry(bucket_of(counter, field(ids, i)), field(ids, i), step)
            seen = load_u32(entry + _COUNT) + 1
            store_u32(entry + _COUNT, seen if seen < needed else 0)
            store_u32(entry + _SEEN, step)
            if seen < needed:
                set_field(rows, i, REFUSED)


@kernel
def restore(counter: int, step: int, ids: int, saved: int, count: int, exact: bool) -> None:
    """`saved` has three uint32 for each id: its count, its step and its place in its bucket."""
    for i in range(count):
        bucket, details = bucket_of(counter, field(ids, i)), saved + 12 * i
        if exact:
            entry = bucket + _ENTRY_BYTES * (load_u32(details + 8) % BUCKET_ENTRIES)
        else:
            entry = _entry(bucket, field(ids, i), step)
        store_word(entry, field(ids, i))
        store_u32(entry + _COUNT, load_u32(details))
        store_u32(entry + _SEEN, load_u32(details + 4))
