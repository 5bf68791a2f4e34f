"""Writing a row's record into the open extent, and checking one that has been read."""

from ....core.native.intrinsics import (
    copy_bytes,
    field,
    load_byte,
    load_u32,
    load_word,
    set_field,
    shift_right,
    signed,
    store_u32,
    zero_bytes,
)
from ....core.native.jit import called, inlined
from ..hashing import mix, wrapping_multiply
from ..layout import STATE_WIDTH, TAGS, TIER, WEIGHTS, record
from ..tier import (
    BUFFER,
    EXTENT_BITS,
    FILLED,
    GENERATION,
    HAS_STATE,
    OPEN,
    RECORD_BYTES,
    TRAILER_BYTES,
    count_record,
    extent_of,
)

_ODD = signed(0x9E3779B97F4A7C15)


@called
def _checksum(key: int, extent: int, start: int) -> int:
    """Each step is one to one, so a changed word always changes the 64 bits."""
    end = start + field(extent, RECORD_BYTES) - 4
    state = mix(key) ^ field(extent, GENERATION)
    while start + 8 <= end:
        state = wrapping_multiply(state ^ load_word(start), _ODD)
        state, start = state ^ shift_right(state, 29), start + 8
    while start < end:
        state, start = wrapping_multiply(state ^ load_byte(start), _ODD), start + 1
    return mix(state) & 0xFFFFFFFF


@inlined
def is_full(tier: int) -> bool:
    return field(tier, FILLED) >> field(tier, EXTENT_BITS) != 0


@inlined
def row_in(extent: int, start: int) -> int:
    return load_u32(start + field(extent, RECORD_BYTES) - TRAILER_BYTES)


@inlined
def is_record_of(key: int, row: int, extent: int, start: int) -> bool:
    stored = load_u32(start + field(extent, RECORD_BYTES) - 4)
    return row_in(extent, start) == row and stored == _checksum(key, extent, start)


@inlined
def is_intact(view: int, row: int, extent: int, start: int) -> bool:
    return is_record_of(load_word(record(view, TAGS, row)), row, extent, start)


@inlined
def state_in(view: int, extent: int, start: int) -> int:
    """Its address, or 0 for zeros."""
    return (start + field(view, WEIGHTS)) * field(extent, HAS_STATE)


@called
def copy_row(view: int, weights: int, state: int, from_weights: int, from_state: int) -> None:
    """With no `state` it copies only the weights."""
    copy_bytes(weights, from_weights, field(view, WEIGHTS))
    if state and from_state:
        copy_bytes(state, from_state, 4 * field(view, STATE_WIDTH))
    elif state:
        zero_bytes(state, 4 * field(view, STATE_WIDTH))


@called
def append(view: int, row: int, weights: int, state: int) -> int:
    """Returns the record's number. The open extent must have room."""
    tier = field(view, TIER)
    number = field(tier, OPEN) << field(tier, EXTENT_BITS) | field(tier, FILLED)
    extent = extent_of(tier, number)
    size = field(extent, RECORD_BYTES)
    start = field(tier, BUFFER) + size * field(tier, FILLED)
    copy_row(view, start, start + field(view, WEIGHTS), weights, state)
    store_u32(start + size - TRAILER_BYTES, row)
    store_u32(start + size - 4, _checksum(load_word(record(view, TAGS, row)), extent, start))
    set_field(tier, FILLED, field(tier, FILLED) + 1)
    count_record(tier, number, 1)
    return number
