"""Finds ids in an export's rows: a base that never changes, under an overlay of later changes.

A layer has arrays with one item for each entry, and an index that docs/formats.md gives to the bit.
An id's place is its entry in the base, or the base's size plus its entry in the overlay. A damaged
index can give a wrong answer, but leads nowhere outside the arrays.
"""

import numpy as np
from numpy.typing import NDArray

from ...core.native.emitting import I8, builder, emitted, word
from ...core.native.intrinsics import (
    STACK_WORDS,
    address_of,
    field,
    load_u32,
    load_word,
    lowest_bit,
    prefetch,
    run,
    set_field,
    shift_right,
    stack_words,
    store_u32,
)
from ...core.native.jit import called, inlined, kernel
from ...core.native.routines import routine
from .hashing import mix
from .lanes import Bits, Floats, parts
from .layout import (
    ABSENT,
    DIM,
    DTYPES,
    LAYERS,
    LINE_BYTES,
    LOOKAHEAD,
    WEIGHTS,
    WIDEN,
    begin_write,
    end_write,
)
from .row_formats import Row

# How an export may store rows. Those of INT8 have a scale each.
STORED_DTYPES = (*DTYPES, "int8")
INT8 = len(DTYPES)

# A layer, in int64 words. MASK covers the bits of a slot that hold an entry's number plus one.
# An overlay's ROWS are addresses, and 0 for an erased id.
IDS, ROWS, SCALES, INDEX, SLOTS, MASK, ENTRIES, LAYER_WORDS = range(8)
# What a view's LAYERS leads to. RESTORE is 0 if rows are stored in the table's own dtype.
BASE, OVERLAY, ROW_BYTES, RESTORE = 0, LAYER_WORDS, 2 * LAYER_WORDS, 2 * LAYER_WORDS + 1

WINDOW = 8


@routine
def restore(dim: int, stored: int, dtype: int, /, target: int, source: int, scale: int) -> None:
    """Turn a stored row into what a table of this dtype would hold."""
    for part in parts(dim):
        if stored == INT8:
            values = Floats.load_int8(source + part.first, part.lanes) * Floats.load(scale)
        else:
            values = Row(source, stored).load(part)
        Row(target, dtype).store(part, values)


@emitted
def home_slot(index: int, slots: int, hashed: int) -> int:
    return index + 4 * shift_right(shift_right(hashed, 33) * slots, 31)


@emitted
def tag_bits(hashed: int, mask: int) -> int:
    return hashed & 0xFFFFFFFF & (mask ^ -1)


@emitted
def first_candidate(slot: int, tag: int, mask: int) -> int:
    """The address of the first of `WINDOW` slots that is free or has the tag; else the last's."""
    slots = Floats.load(slot, WINDOW).bits()
    has_tag = (slots & Bits.low_half(mask ^ -1)).equals(Bits.low_half(tag))
    found = builder().bitcast(builder().or_(has_tag, slots.equals(Bits.of(0))), I8)
    return slot + 4 * lowest_bit(word(found) | 1 << WINDOW - 1)


@called
def _slot_of(layer: int, key: int) -> int:
    """The address of the id's slot or of a free one, else 0."""
    index, slots, mask = field(layer, INDEX), field(layer, SLOTS), field(layer, MASK)
    slot, tag = home_slot(index, slots, mix(key)), tag_bits(mix(key), mask)
    for _ in range(slots):
        if load_u32(slot) == 0:
            return slot
        entry = (load_u32(slot) & mask) - 1
        is_candidate = load_u32(slot) & ~mask == tag and 0 <= entry < field(layer, ENTRIES)
        if is_candidate and field(field(layer, IDS), entry) == key:
            return slot
        slot = slot + 4 if slot + 4 < index + 4 * slots else index
    return 0


@inlined
def _find(layer: int, key: int) -> int:
    slot = _slot_of(layer, key)
    return (load_u32(slot) & field(layer, MASK)) - 1 if slot else ABSENT


@inlined
def _layer_and_entry(layers: int, place: int) -> tuple[int, int]:
    if place < field(layers, ENTRIES):
        return layers, place
    return layers + 8 * OVERLAY, place - field(layers, ENTRIES)


@emitted
def prefetch_slots(view: int, key: int) -> None:
    for layer in (field(view, LAYERS), field(view, LAYERS) + 8 * OVERLAY):
        prefetch(home_slot(field(layer, INDEX), field(layer, SLOTS), mix(key)))


@called
def _find_in(layer: int, size: int, ids: int, stride: int, count: int, entries: int) -> None:
    """Fill `entries`, and start to fetch their rows, which have this size.

    Each loop finds the memory that the one before asked for, and has no unpredictable branch.
    """
    index, slots, mask = field(layer, INDEX), field(layer, SLOTS), field(layer, MASK)
    keys, rows, scales = field(layer, IDS), field(layer, ROWS), field(layer, SCALES)
    last_window, known = index + 4 * (slots - WINDOW), field(layer, ENTRIES)
    for i in range(count):
        hashed = mix(load_word(ids + i * stride))
        set_field(entries, i, hashed)
        prefetch(home_slot(index, slots, hashed))
    for i in range(count):
        slot, entry = home_slot(index, slots, field(entries, i)), known
        if slot <= last_window:
            content = load_u32(first_candidate(slot, tag_bits(field(entries, i), mask), mask))
            entry = (content & mask) - 1
        set_field(entries, i, entry)
        prefetch(keys + 8 * entry)
        prefetch(rows + size * entry)
        prefetch(scales + 4 * entry if scales else rows + size * entry + min(size - 1, LINE_BYTES))
    for i in range(count):
        key, entry = load_word(ids + i * stride), field(entries, i)
        if entry >= known or (entry != ABSENT and field(keys, entry) != key):
            set_field(entries, i, _find(layer, key))


@called
def find_places(view: int, ids: int, stride: int, count: int, places: int) -> int:
    """Fill `places`, and start to fetch the rows. Returns how many ids are absent."""
    base, changed, absent, start = field(view, LAYERS), stack_words(), 0, 0
    overlay, size = base + 8 * OVERLAY, field(base, ROW_BYTES)
    while start < count:
        own, found = ids + start * stride, places + 8 * start
        block = min(STACK_WORDS, count - start)
        _find_in(base, size, own, stride, block, found)
        if field(overlay, ENTRIES):
            _find_in(overlay, 8, own, stride, block, changed)
            for i in range(block):
                entry = field(changed, i)
                is_erased = field(field(overlay, ROWS), max(entry, 0)) == 0
                place = ABSENT if is_erased else field(base, ENTRIES) + entry
                set_field(found, i, field(found, i) if entry == ABSENT else place)
        for i in range(block):
            absent += field(found, i) == ABSENT
        start += block
    return absent


@inlined
def row_at(view: int, place: int, spare: int) -> int:
    """The address of a row in the table's dtype, which may be `spare`."""
    layers = field(view, LAYERS)
    layer, entry = _layer_and_entry(layers, place)
    stored = field(layer, ROWS) + field(layers, ROW_BYTES) * entry
    if layer != layers:
        stored = field(field(layer, ROWS), entry)
    if not field(layers, RESTORE):
        return stored
    run(field(layers, RESTORE), spare, stored, field(layer, SCALES) + 4 * entry)
    return spare


@inlined
def to_rows(view: int, count: int, places: int, spare: int) -> None:
    """Turn places into addresses. `spare` has room for the rows that must be restored."""
    for i in range(count):
        if field(places, i) != ABSENT:
            set_field(places, i, row_at(view, field(places, i), spare))
            spare += field(view, WEIGHTS)


@kernel
def locate(view: int, ids: int, places: NDArray[np.int64]) -> None:
    find_places(view, ids, 8, len(places), address_of(places))


@kernel
def gather(view: int, places: NDArray[np.int64], out: int, spare: int) -> None:
    """As float32. None may be absent."""
    for i in range(len(places)):
        run(field(view, WIDEN), out + 4 * field(view, DIM) * i, row_at(view, places[i], spare))


@kernel
def mark_newest(view: int, start: int, is_newest: NDArray[np.bool_]) -> None:
    """Tell for the places from `start` on whether each has its id's present row."""
    layers = field(view, LAYERS)
    for i in range(len(is_newest)):
        layer, entry = _layer_and_entry(layers, start + i)
        found = _find(layers + 8 * OVERLAY, field(field(layer, IDS), entry))
        if layer == layers:
            is_newest[i] = found == ABSENT
        else:
            is_newest[i] = found == entry and field(field(layer, ROWS), entry) != 0


@kernel
def index_entries(layer: int, start: int, stop: int, view: int) -> None:
    """Put entries into the index, in place of earlier ones of their ids. It must have room.

    If lookups may be reading the layer, `view` is theirs.
    """
    ids, writing = field(layer, IDS), begin_write(view) if view else 0
    for entry in range(start, stop):
        ahead = mix(field(ids, min(entry + LOOKAHEAD, stop - 1)))
        prefetch(home_slot(field(layer, INDEX), field(layer, SLOTS), ahead))
        key = field(ids, entry)
        store_u32(_slot_of(layer, key), tag_bits(mix(key), field(layer, MASK)) | (entry + 1))
    if view:
        end_write(view, writing)
