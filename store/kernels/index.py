"""The hash index from ids to row numbers. `layout` describes its buckets.

It grows a little with each write. The larger index is filled bucket by bucket, in order, and gets
every change to a bucket that has moved already. Readers use the old one until all have.
"""

from ...core.native.emitting import choose, emitted, when
from ...core.native.intrinsics import (
    acquire_u32,
    equal_words,
    field,
    load_u32,
    load_word,
    lowest_bit,
    prefetch,
    release_u32,
    run,
    set_field,
    shift_right,
    store_u32,
    store_word,
)
from ...core.native.jit import called, inlined, kernel
from . import tier
from .hashing import mix
from .layout import (
    ABSENT,
    BUCKET_CONTROL,
    BUCKET_ENTRIES,
    BUCKET_ROWS,
    CAPACITY,
    CONFIRM,
    FIND,
    FIND_ALL,
    GUESS,
    HEADER,
    INDEX,
    INDEX_BITS,
    INSERT,
    LINE_BYTES,
    LIVE_ROWS,
    LOOKAHEAD,
    MOVED,
    NEXT_INDEX,
    NEXT_INDEX_BITS,
    REMOVE,
    TIER,
)

_ALL_IN_USE = (1 << BUCKET_ENTRIES) - 1
_ONE_PASSED = 1 << 8
_BUCKET_LOOKAHEAD = 2 * LOOKAHEAD


@emitted
def _home(index: int, bits: int, key: int) -> int:
    return index + shift_right(mix(key), 64 - bits) * LINE_BYTES


@emitted
def _next(index: int, bits: int, bucket: int) -> int:
    return index + ((bucket + LINE_BYTES - index) & ((LINE_BYTES << bits) - 1))


@inlined
def _search(index: int, bits: int, bucket: int, key: int) -> int:
    # Bounded, so that no state that a racing writer leaves can hold a reader for ever.
    left = 1 << bits
    while left:
        control = acquire_u32(bucket + BUCKET_CONTROL)
        hits = equal_words(bucket, key) & control & _ALL_IN_USE
        if hits:
            return load_u32(bucket + BUCKET_ROWS + 4 * lowest_bit(hits))
        if control < _ONE_PASSED:
            break
        bucket, left = _next(index, bits, bucket), left - 1
    return ABSENT


@emitted
def prefetch_bucket(view: int, key: int) -> None:
    prefetch(_home(field(view, INDEX), field(view, INDEX_BITS), key))


@emitted
def spills_often(view: int) -> int:
    """Whether many ids have gone on to the next bucket."""
    return 2 * field(field(view, HEADER), LIVE_ROWS) > BUCKET_ENTRIES << field(view, INDEX_BITS)


@inlined
def find(view: int, key: int) -> int:
    if field(view, TIER):
        return int(run(field(field(view, TIER), FIND), view, key))
    index, bits = field(view, INDEX), field(view, INDEX_BITS)
    return _search(index, bits, _home(index, bits, key), key)


@called
def find_all(view: int, ids: int, id_stride: int, count: int, rows: int) -> int:
    """Fill `rows` with the row number of each id, or ABSENT. Returns how many are absent."""
    if field(view, TIER):
        return int(run(field(field(view, TIER), FIND_ALL), view, ids, id_stride, count, rows))
    index, bits, capacity = field(view, INDEX), field(view, INDEX_BITS), field(view, CAPACITY)
    is_crowded = spills_often(view)
    absent = hashed = 0
    for i in range(count):
        if i & (LOOKAHEAD - 1) == 0:
            start, hashed = hashed, min(i + _BUCKET_LOOKAHEAD, count)
            for ahead in range(start, hashed):
                prefetch(ids + (ahead + LOOKAHEAD) * id_stride)
                set_field(rows, ahead, _home(index, bits, load_word(ids + ahead * id_stride)))
            # In a short loop the CPU walks several page tables at once.
            for ahead in range(start, hashed):
                prefetch(field(rows, ahead))
                if is_crowded:
                    prefetch(field(rows, ahead) + LINE_BYTES)
        row = _search(index, bits, field(rows, i), load_word(ids + i * id_stride))
        # A row beyond the view was added after it was made; the reader will find that out.
        row = row if row < capacity else ABSENT
        set_field(rows, i, row)
        absent += row == ABSENT
    return absent


@inlined
def find_fetched(view: int, ids: int, count: int, rows: int) -> int:
    """`find_all` for ids whose buckets have been prefetched. `confirm` must follow."""
    if field(view, TIER):
        return int(run(field(field(view, TIER), GUESS), view, ids, count, rows))
    index, bits, capacity = field(view, INDEX), field(view, INDEX_BITS), field(view, CAPACITY)
    absent = 0
    for i in range(count):
        row = _search(index, bits, _home(index, bits, field(ids, i)), field(ids, i))
        row = row if row < capacity else ABSENT
        set_field(rows, i, row)
        absent += row == ABSENT
    return absent


@inlined
def confirm(view: int, ids: int, count: int, rows: int) -> int:
    """The index of a table on disk has no whole ids, so its answers are checked against the tags,
    once those have arrived. Returns the absent ids that `find_fetched` has not counted."""
    if field(view, TIER):
        return int(run(field(field(view, TIER), CONFIRM), view, ids, count, rows))
    return 0


@inlined
def places_of(view: int) -> tuple[int, int, int]:
    """For prefetching: where the index lies, its number of places, and log2 of their size."""
    if field(view, TIER):
        return field(field(view, TIER), tier.INDEX), field(field(view, TIER), tier.INDEX_SLOTS), 2
    return field(view, INDEX), 1 << field(view, INDEX_BITS), 6


@inlined
def _insert(index: int, bits: int, key: int, row: int) -> int:
    """Returns the number of the bucket."""
    bucket = _home(index, bits, key)
    control = load_u32(bucket + BUCKET_CONTROL)
    while control & _ALL_IN_USE == _ALL_IN_USE:
        release_u32(bucket + BUCKET_CONTROL, control + _ONE_PASSED)
        bucket = _next(index, bits, bucket)
        control = load_u32(bucket + BUCKET_CONTROL)
    entry = lowest_bit(~control)
    set_field(bucket, entry, key)
    store_u32(bucket + BUCKET_ROWS + 4 * entry, row)
    release_u32(bucket + BUCKET_CONTROL, control | (1 << entry))
    return shift_right(bucket - index, 6)


@inlined
def _remove(index: int, bits: int, key: int) -> int:
    bucket = _home(index, bits, key)
    while True:
        control = load_u32(bucket + BUCKET_CONTROL)
        hits = equal_words(bucket, key) & control & _ALL_IN_USE
        if hits:
            release_u32(bucket + BUCKET_CONTROL, control ^ hits)
            return shift_right(bucket - index, 6)
        release_u32(bucket + BUCKET_CONTROL, control - _ONE_PASSED)
        bucket = _next(index, bits, bucket)


@emitted
def prefetch_for_write(view: int, key: int) -> None:
    index, bits = field(view, INDEX), field(view, INDEX_BITS)
    home = _home(index, bits, key)
    prefetch(home)
    prefetch(home + LINE_BYTES)
    with when(field(view, NEXT_INDEX)):
        has_moved = home < index + LINE_BYTES * load_word(field(view, MOVED))
        next_home = _home(field(view, NEXT_INDEX), field(view, NEXT_INDEX_BITS), key)
        prefetch(choose(has_moved, next_home, home))


@inlined
def insert(view: int, key: int, row: int) -> None:
    """Add an id that is not there, to an index that has room."""
    if field(view, TIER):
        run(field(field(view, TIER), INSERT), view, key, row)
        return
    bucket = _insert(field(view, INDEX), field(view, INDEX_BITS), key, row)
    if field(view, NEXT_INDEX) and bucket < load_word(field(view, MOVED)):
        _insert(field(view, NEXT_INDEX), field(view, NEXT_INDEX_BITS), key, row)


@inlined
def remove(view: int, key: int) -> None:
    """Take out an id that is there."""
    if field(view, TIER):
        run(field(field(view, TIER), REMOVE), view, key)
        return
    bucket = _remove(field(view, INDEX), field(view, INDEX_BITS), key)
    if field(view, NEXT_INDEX) and bucket < load_word(field(view, MOVED)):
        _remove(field(view, NEXT_INDEX), field(view, NEXT_INDEX_BITS), key)


@kernel
def move_buckets(view: int, stop: int) -> None:
    """Fill the next index up to this bucket of the present one. Both are gone through in order."""
    index, bits = field(view, NEXT_INDEX), field(view, NEXT_INDEX_BITS)
    for number in range(load_word(field(view, MOVED)), stop):
        bucket = field(view, INDEX) + number * LINE_BYTES
        left = load_u32(bucket + BUCKET_CONTROL) & _ALL_IN_USE
        while left:
            entry, left = lowest_bit(left), left & (left - 1)
            _insert(index, bits, field(bucket, entry), load_u32(bucket + BUCKET_ROWS + 4 * entry))
    store_word(field(view, MOVED), stop)
