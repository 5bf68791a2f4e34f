"""What the common kernels call for a table on disk: its index, and taking a slot for a new row."""

from ....core.native.emitting import emitted
from ....core.native.intrinsics import (
    STACK_WORDS,
    field,
    load_u32,
    load_word,
    prefetch,
    set_field,
    store_u32,
    zero_bytes,
)
from ....core.native.jit import called, hook, kernel
from ..hashing import mix
from ..layers import WINDOW, first_candidate, home_slot, tag_bits
from ..layout import (
    ABSENT,
    HEADER,
    LOOKAHEAD,
    STATE,
    STATE_WIDTH,
    TAG_VERSION,
    TAGS,
    TIER,
    USED_ROWS,
    record,
)
from ..tier import (
    INDEX,
    INDEX_MASK,
    INDEX_SLOTS,
    NONE,
    ON_DISK,
    OWNER_RECORD,
    count_record,
    owner_of,
    read_place,
)
from .slots import free_slot, take_slot


@emitted
def _home(tier: int, key: int) -> int:
    return home_slot(field(tier, INDEX), field(tier, INDEX_SLOTS), mix(key))


@emitted
def _id_of(view: int, row: int) -> int:
    return load_word(record(view, TAGS, row))


@called
def _probe(view: int, key: int) -> int:
    """The address of the id's entry, or of the free one where it belongs."""
    tier = field(view, TIER)
    index, mask, entry = field(tier, INDEX), field(tier, INDEX_MASK), _home(tier, key)
    while load_u32(entry):
        has_tag = load_u32(entry) & ~mask == tag_bits(mix(key), mask)
        if has_tag and _id_of(view, (load_u32(entry) & mask) - 1) == key:
            break
        entry = entry + 4 if entry + 4 < index + 4 * field(tier, INDEX_SLOTS) else index
    return entry


@called
def _find(view: int, key: int) -> int:
    return (load_u32(_probe(view, key)) & field(field(view, TIER), INDEX_MASK)) - 1


@called
def _insert(view: int, key: int, row: int) -> None:
    store_u32(_probe(view, key), tag_bits(mix(key), field(field(view, TIER), INDEX_MASK)) | row + 1)


@hook
def find(view: int, key: int) -> int:
    return _find(view, key)


@called
def _guess(view: int, ids: int, stride: int, count: int, rows: int) -> None:
    """The first row whose entry has the id's bits. Its tag sets out for the cache."""
    tier = field(view, TIER)
    index, slots, mask = field(tier, INDEX), field(tier, INDEX_SLOTS), field(tier, INDEX_MASK)
    for i in range(count):
        hashed = mix(load_word(ids + i * stride))
        entry = home_slot(index, slots, hashed)
        if entry <= index + 4 * (slots - WINDOW):
            entry = first_candidate(entry, tag_bits(hashed, mask), mask)
        set_field(rows, i, (load_u32(entry) & mask) - 1)
        prefetch(record(view, TAGS, max(field(rows, i), 0)))


@called
def _confirm(view: int, ids: int, stride: int, count: int, rows: int) -> int:
    """Correct the guesses, and count the absent ids."""
    absent = 0
    for i in range(count):
        key = load_word(ids + i * stride)
        if field(rows, i) != ABSENT and _id_of(view, field(rows, i)) != key:
            set_field(rows, i, _find(view, key))
        absent += field(rows, i) == ABSENT
    return absent


@hook
def find_all(view: int, ids: int, stride: int, count: int, rows: int) -> int:
    absent = start = 0
    while start < count:
        size, own = min(STACK_WORDS, count - start), ids + start * stride
        for i in range(size):
            prefetch(_home(field(view, TIER), load_word(own + i * stride)))
        _guess(view, own, stride, size, rows + 8 * start)
        absent += _confirm(view, own, stride, size, rows + 8 * start)
        start += size
    return absent


@hook
def guess(view: int, ids: int, count: int, rows: int) -> int:
    _guess(view, ids, 8, count, rows)
    return 0


@hook
def confirm(view: int, ids: int, count: int, rows: int) -> int:
    return _confirm(view, ids, 8, count, rows)


@hook
def insert(view: int, key: int, row: int) -> int:
    _insert(view, key, row)
    return 0


@hook
def remove(view: int, key: int) -> int:
    """It also frees the row's slot and its record."""
    tier, gap = field(view, TIER), _probe(view, key)
    index, size, mask = field(tier, INDEX), 4 * field(tier, INDEX_SLOTS), field(tier, INDEX_MASK)
    place = read_place(view, (load_u32(gap) & mask) - 1)
    if place >= ON_DISK:
        count_record(tier, place - ON_DISK, -1)
    else:
        if load_u32(owner_of(view, place) + OWNER_RECORD) != NONE:
            count_record(tier, load_u32(owner_of(view, place) + OWNER_RECORD), -1)
        free_slot(view, place)
    entry = gap
    while True:
        entry = entry + 4 if entry + 4 < index + size else index
        if not load_u32(entry):
            break
        home = _home(tier, _id_of(view, (load_u32(entry) & mask) - 1))
        if (entry - home) % size >= (entry - gap) % size:
            store_u32(gap, load_u32(entry))
            gap = entry
    store_u32(gap, 0)
    return 0


@hook
def start_row(view: int, row: int) -> int:
    """Returns its slot, which has fresh state."""
    slot = take_slot(view, row, NONE, 2)
    if field(view, STATE_WIDTH):
        zero_bytes(record(view, STATE, slot), 4 * field(view, STATE_WIDTH))
    return slot


# In the order of `layout.FIND` and the names after it.
ALL = find, find_all, guess, confirm, insert, remove, start_row


@kernel
def rebuild_index(view: int, index: int, slots: int, mask: int) -> None:
    """Into zeros, from the rows' tags."""
    tier, used = field(view, TIER), field(field(view, HEADER), USED_ROWS)
    set_field(tier, INDEX, index)
    set_field(tier, INDEX_SLOTS, slots)
    set_field(tier, INDEX_MASK, mask)
    for row in range(used):
        prefetch(_home(tier, _id_of(view, min(row + LOOKAHEAD, used - 1))))
        if load_u32(record(view, TAGS, row) + TAG_VERSION) & 1 == 0:
            _insert(view, _id_of(view, row), row)
