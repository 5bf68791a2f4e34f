"""The host's side of the hot-row cache: which entry on the device holds an id's row.

A table's part is a list of sets, each one line of 64 bytes: four ids, and then a word for each.
    bits 0-2    credit: a hit raises it, and a miss lowers the set's lowest or replaces one of 0
    bits 3-23   the number of the last lookup that used the entry, in which it is not replaced
    bits 24-63  the state of the table in which the row was read; 0 if the entry was never used
An entry counts only while the table is in that state, so a check never reads the table's rows.
"""

from ...core.native.intrinsics import (
    equal_words,
    fetch_add,
    field,
    load_u32,
    lowest_bit,
    prefetch,
    set_field,
    shift_right,
    signed,
    store_u32,
)
from ...core.native.jit import called, inlined, kernel
from .distinct import COUNT, IDS
from .gathering import PLACES, add_to_subset
from .layout import LINE_BYTES, LOOKAHEAD, stable_sequence

# A part, in int64 words. VIEWS is the address of a list of its SHARDS' views.
LINES, SETS, WAYS, FIRST_ENTRY, VIEWS, SHARDS, HITS, MISSES, FILLED, PART_WORDS = range(10)
MOST_WAYS = 4
# The device has a row of zeros, which misses and padding read, and one that takes what is not kept.
ZEROS, DISCARD, SPARE_ENTRIES = range(3)

_CREDIT, _LOOKUP_SHIFT, _LOOKUPS, _STATE_SHIFT = 7, 3, (1 << 21) - 1, 24
_SPREAD = signed(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio


@inlined
def _state_of(part: int) -> int:
    """Changes with every write to any shard. 0 during one."""
    total = 0
    for shard in range(field(part, SHARDS)):
        sequence = stable_sequence(field(field(part, VIEWS), shard))
        if sequence & 1:
            return 0
        total += sequence
    return shift_right((total | 1) << _STATE_SHIFT, _STATE_SHIFT)


@kernel
def states(tables: int, parts: int) -> int:
    """Changes with every write to any of the parts' tables."""
    total = 0
    for table in range(tables):
        if field(parts, table):
            total = total * _SPREAD + _state_of(field(parts, table))
    return total


@inlined
def _set_of(key: int, sets: int) -> int:
    return shift_right(shift_right(key * _SPREAD, 33) * sets, 31)


@inlined
def _way_to_replace(line: int, ways: int, now: int) -> int:
    """One that is stale or out of credit, or else -1."""
    chosen, lowest = -1, _CREDIT + 1
    for way in range(ways):
        word = field(line, MOST_WAYS + way)
        credit = word & _CREDIT if shift_right(word ^ now, _STATE_SHIFT) == 0 else -1
        if word & ~_CREDIT != now and credit < lowest:
            chosen, lowest = way, credit
    if chosen >= 0 and lowest > 0:
        set_field(line, MOST_WAYS + chosen, field(line, MOST_WAYS + chosen) - 1)
        return -1
    return chosen


@called
def _find_hits(part: int, ids: int, count: int, now: int, entries: int, missed: int) -> int:
    """Lists the places of the misses, and returns their number. Their `entries` name their sets."""
    lines, sets, ways = field(part, LINES), field(part, SETS), field(part, WAYS)
    first_entry, all_ways, misses = field(part, FIRST_ENTRY), (1 << ways) - 1, 0
    for i in range(count):
        store_u32(entries + 4 * i, _set_of(field(ids, i), sets))
    for i in range(count):
        prefetch(lines + LINE_BYTES * load_u32(entries + 4 * min(i + 2 * LOOKAHEAD, count - 1)))
        number = load_u32(entries + 4 * i)
        line = lines + LINE_BYTES * number
        way = lowest_bit((equal_words(line, field(ids, i)) & all_ways) | (1 << MOST_WAYS))
        word = field(line, MOST_WAYS + (way & (MOST_WAYS - 1)))
        if (way < MOST_WAYS) & (shift_right(word ^ now, _STATE_SHIFT) == 0):
            set_field(line, MOST_WAYS + way, now | min((word & _CREDIT) + 1, _CREDIT))
            store_u32(entries + 4 * i, first_entry + ways * number + way)
        else:
            set_field(missed, misses, i)
            misses += 1
    return misses


@inlined
def _enter(part: int, key: int, number: int, now: int) -> int:
    """The entry that a missed id gets in the set of this number, or DISCARD."""
    line, ways = field(part, LINES) + LINE_BYTES * number, field(part, WAYS)
    found = equal_words(line, key) & ((1 << ways) - 1)
    way = lowest_bit(found) if found else _way_to_replace(line, ways, now)
    if way < 0:
        return DISCARD
    set_field(part, FILLED, field(part, FILLED) + (field(line, MOST_WAYS + way) == 0))
    set_field(line, way, key)
    set_field(line, MOST_WAYS + way, now | 1)
    return field(part, FIRST_ENTRY) + ways * number + way


@kernel
def check(
    cursor: int,
    tables: int,
    lists: int,
    parts: int,
    starts: int,
    lookup: int,
    entries: int,
    subsets: int,
) -> None:
    """Give each id its entry, as an int32, and list the misses with the entries that they get.

    Those entries count at once, so the caller must fill them, or else clear the parts.
    """
    while True:
        table = fetch_add(cursor, 1)
        if table >= tables:
            return
        part, subset, start = field(parts, table), field(subsets, table), field(starts, table)
        ids, count = field(field(lists, table), IDS), field(field(lists, table), COUNT)
        state = _state_of(part) if part else 0
        if not state:
            for i in range(count):
                store_u32(entries + 4 * (start + i), ZEROS)
                add_to_subset(subset, i, field(ids, i), DISCARD, start + i)
            set_field(subset, COUNT, count)
            continue
        now = (state << _STATE_SHIFT) | ((lookup & _LOOKUPS) << _LOOKUP_SHIFT)
        own, places = entries + 4 * start, field(subset, PLACES)
        missed = _find_hits(part, ids, count, now, own, places)
        for number in range(missed):
            i = field(places, number)
            entry = _enter(part, field(ids, i), load_u32(own + 4 * i), now)
            store_u32(own + 4 * i, ZEROS)
            add_to_subset(subset, number, field(ids, i), entry, start + i)
        set_field(subset, COUNT, missed)
        set_field(part, HITS, field(part, HITS) + count - missed)
        set_field(part, MISSES, field(part, MISSES) + missed)
