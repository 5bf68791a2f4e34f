"""A table on disk, to the byte. Only the holder of the table's lock reads or writes any of it.

Every row keeps its number, tag, usage and count in memory, as `layout.py` describes. The planes
of weights and state are numbered by slot instead, and the tag's last uint32 is the row's place:
its slot, or `ON_DISK` plus the number of its record.

The index is an array of uint32 with linear probing, as in `layers.py`. Its entries are rows.

An owner is 16 bytes for each slot, uint32 each:
    0   the row, or NONE if the slot is free
    4   a record that equals the slot, or NONE; in a free slot, the next free one or NONE
    8   the stamp of the last call that needed it
    12  its credit: how often the clock's hand must pass before it goes

An extent is 2**EXTENT_BITS records that are written together, once. Record r lies in extent
r >> EXTENT_BITS. It holds the weights, the state, the row's number as uint32, and a uint32
checksum of those, of the row's id and of the extent's generation. The open extent is in memory.
An extent is free for its next generation once none of its records is live.
"""

from ...core.native.emitting import emitted
from ...core.native.intrinsics import field, load_u32, set_field
from .layout import HOOKS, TAG_STATE, TAGS, TIER, record

# What a view's TIER leads to, in int64 words, after the addresses of its hooks.
INDEX, INDEX_SLOTS, INDEX_MASK = range(HOOKS, HOOKS + 3)
OWNERS, USED_SLOTS, FREE_SLOT, RESIDENT, HAND, STAMP = range(HOOKS + 3, HOOKS + 9)
# OPEN is the open extent's number, and FILLED counts the records in its BUFFER.
EXTENTS, EXTENT_BITS, OPEN, FILLED, BUFFER, LIVE_RECORDS = range(HOOKS + 9, HOOKS + 15)
TIER_WORDS = HOOKS + 15

OWNER_BYTES, OWNER_RECORD, OWNER_STAMP, OWNER_CREDIT = 16, 4, 8, 12
NONE, ON_DISK = 0xFFFFFFFF, 1 << 31

# An extent, in int64 words. Unless HAS_STATE, the state was reset since, and reads as zeros.
# IS_STUCK marks one that compaction could not empty.
LIVE, GENERATION, DESCRIPTOR, OFFSET, RECORD_BYTES, HAS_STATE, IS_STUCK, IS_HOLE = range(8)
EXTENT_WORDS, TRAILER_BYTES = 8, 8


@emitted
def place_of(view: int, row: int) -> int:
    """Its address."""
    return record(view, TAGS, row) + TAG_STATE


@emitted
def owner_of(view: int, slot: int) -> int:
    return field(field(view, TIER), OWNERS) + OWNER_BYTES * slot


@emitted
def extent_of(tier: int, number: int) -> int:
    return field(tier, EXTENTS) + 8 * EXTENT_WORDS * (number >> field(tier, EXTENT_BITS))


@emitted
def count_record(tier: int, number: int, change: int) -> None:
    extent = extent_of(tier, number)
    set_field(extent, LIVE, field(extent, LIVE) + change)
    set_field(tier, LIVE_RECORDS, field(tier, LIVE_RECORDS) + change)


@emitted
def read_place(view: int, row: int) -> int:
    return load_u32(place_of(view, row))
