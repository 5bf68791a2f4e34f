"""Finds ids in an export's rows: a base that never changes, under an overlay of later changes.

A layer has arrays with one item for each entry, and an index that docs/formats.md gives to the bit.
An id's place is its entry in the base, or the base's size plus its entry in the overlay. A damaged
index can give a wrong answer, but leads nowhere outside the arrays.
"""

import numpy as np
from numpy.typing import NDArray

from ...core.native.emitting import emitted
from ...core.native.intrinsics import (
    address_of,
    field,
    load_byte,
    load_u32,
    prefetch,
    run,
    set_field,
    shift_right,
    store_u32,
)
from ...core.native.jit import called, inlined, kernel
from ...core.native.routines import routine
from .hashing import mix
from .lanes import Floats, parts
from .layout import ABSENT, DIM, DTYPES, LAYERS, LINE_BYTES, WEIGHTS, WIDEN, begin_write, end_write
from .row_formats import Row

# How an export may store rows. Those of INT8 have a scale each.
STORED_DTYPES = (*DTYPES, "int8")
INT8 = len(DTYPES)

# A layer, in int64 words. MASK covers the bits of a slot that hold an entry's number plus one.
IDS, ROWS, SCALES, ERASED, INDEX, SLOTS, MASK, ENTRIES, LAYER_WORDS = range(9)
# What a view's LAYERS leads to. RESTORE is 0 if rows are stored in the table's own dtype.
BASE, OVERLAY, ROW_BYTES, RESTORE = 0, LAYER_WORDS, 2 * LAYER_WORDS, 2 * LAYER_WORDS + 1

_BLOCK = 32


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
def _home(layer: int, key: int) -> int:
    slot = shift_right(shift_right(mix(key), 33) * field(layer, SLOTS), 31)
    return field(layer, INDEX) + 4 * slot


@emitted
def _tag(layer: int, key: int) -> int:
    return mix(key) & 0xFFFFFFFF & (field(layer, MASK) ^ -1)


@emitted
def _entry(layer: int, slot: int) -> int:
    return (load_u32(slot) & field(layer, MASK)) - 1


@inlined
def _slot_of(layer: int, key: int, is_guess: bool) -> int:
    """The address of the id's slot or of a free one, else 0. A guess does not compare the id."""
    slot, tag, mask = _home(layer, key), _tag(layer, key), field(layer, MASK)
    for _ in range(field(layer, SLOTS)):
        if load_u32(slot) == 0:
            return slot
        entry = _entry(layer, slot)
        is_candidate = load_u32(slot) & ~mask == tag and 0 <= entry < field(layer, ENTRIES)
        if is_candidate and (is_guess or field(field(layer, IDS), entry) == key):
            return slot
        slot += 4
        if slot == field(layer, INDEX) + 4 * field(layer, SLOTS):
            slot = field(layer, INDEX)
    return 0


@inlined
def _find(layer: int, key: int, is_guess: bool) -> int:
    slot = _slot_of(layer, key, is_guess)
    return _entry(layer, slot) if slot else ABSENT


@inlined
def _place(layers: int, key: int, is_guess: bool) -> int:
    """That of an erased id is its overlay's entry."""
    entry = _find(layers + 8 * OVERLAY, key, is_guess)
    if entry == ABSENT:
        return _find(layers, key, is_guess)
    return field(layers, ENTRIES) + entry


@inlined
def _layer_and_entry(layers: int, place: int) -> tuple[int, int]:
    if place < field(layers, ENTRIES):
        return layers, place
    return layers + 8 * OVERLAY, place - field(layers, ENTRIES)


@emitted
def prefetch_slots(view: int, key: int) -> None:
    prefetch(_home(field(view, LAYERS), key))
    prefetch(_home(field(view, LAYERS) + 8 * OVERLAY, key))


@called
def find_places(view: int, ids: int, id_stride: int, count: int, places: int) -> int:
    """Fill `places`, and start to fetch the rows. Returns how many ids are absent."""
    layers, absent = field(view, LAYERS), 0
    size = field(layers, ROW_BYTES)
    # Three stages, a block apart, so that each finds the memory that the one before asked for.
    for start in range(-2 * _BLOCK, count, _BLOCK):
        for i in range(start + 2 * _BLOCK, min(start + 3 * _BLOCK, count)):
            prefetch_slots(view, field(ids + i * id_stride, 0))
        for i in range(max(start + _BLOCK, 0), min(start + 2 * _BLOCK, count)):
            place = _place(layers, field(ids + i * id_stride, 0), True)
            set_field(places, i, place)
            layer, entry = _layer_and_entry(layers, max(place, 0))
            prefetch(field(layer, IDS) + 8 * entry)
            prefetch(field(layer, ROWS) + size * entry)
            prefetch(field(layer, ROWS) + size * entry + min(size - 1, LINE_BYTES))
            if field(layer, SCALES):
                prefetch(field(layer, SCALES) + 4 * entry)
        for i in range(max(start, 0), min(start + _BLOCK, count)):
            key, place = field(ids + i * id_stride, 0), field(places, i)
            layer, entry = _layer_and_entry(layers, place)
            if place != ABSENT and field(field(layer, IDS), entry) != key:
                place = _place(layers, key, False)
                layer, entry = _layer_and_entry(layers, place)
            if layer != layers and load_byte(field(layer, ERASED) + entry):
                place = ABSENT
            set_field(places, i, place)
            absent += place == ABSENT
    return absent


@inlined
def row_at(view: int, place: int, spare: int) -> int:
    """The address of a row in the table's dtype, which may be `spare`."""
    layers = field(view, LAYERS)
    layer, entry = _layer_and_entry(layers, place)
    stored = field(layer, ROWS) + field(layers, ROW_BYTES) * entry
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
        found = _find(layers + 8 * OVERLAY, field(field(layer, IDS), entry), False)
        if layer == layers:
            is_newest[i] = found == ABSENT
        else:
            is_newest[i] = found == entry and not load_byte(field(layer, ERASED) + entry)


@kernel
def index_entries(layer: int, start: int, stop: int, view: int) -> None:
    """Put entries into the index, in place of earlier ones of their ids. It must have room.

    If lookups may be reading the layer, `view` is theirs.
    """
    ids, writing = field(layer, IDS), begin_write(view) if view else 0
    for entry in range(start, stop):
        prefetch(_home(layer, field(ids, min(entry + _BLOCK, stop - 1))))
        key = field(ids, entry)
        store_u32(_slot_of(layer, key, False), _tag(layer, key) | (entry + 1))
    if view:
        end_write(view, writing)
