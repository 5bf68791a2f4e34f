"""Moves rows between slots and records. A clock chooses those that leave memory."""

from ....core.native.arrays import Words
from ....core.native.intrinsics import field, load_u32, prefetch, set_field, store_u32
from ....core.native.jit import called, inlined, kernel
from ..layout import (
    GENERATION,
    HEADER,
    LOOKAHEAD,
    STATE,
    STATE_WIDTH,
    TAG_VERSION,
    TAGS,
    TIER,
    USED_ROWS,
    VIEW_GENERATION,
    WEIGHTS,
    record,
)
from ..tier import (
    EXTENT_BITS,
    FREE_SLOT,
    HAND,
    LIVE,
    NONE,
    ON_DISK,
    OWNER_CREDIT,
    OWNER_RECORD,
    OWNER_STAMP,
    RECORD_BYTES,
    RESIDENT,
    STAMP,
    USED_SLOTS,
    count_record,
    extent_of,
    owner_of,
    place_of,
    read_place,
)
from .records import append, copy_row, is_full, is_intact, is_record_of, row_in, state_in

# Why a call needs its rows. Only lookups add credit, so that a step counts once.
PREFETCH, READ, WRITE = range(3)
_FIRST_CREDIT, _MOST_CREDIT = 2, 8
# A prefetched row has a second credit in the upper half, until it is used. It outlasts all others.
_UPPER = 1 << 16
_AWAITED = (_MOST_CREDIT + 1) * _UPPER
# In place of a number of rows: the open extent must be written first.
IS_FULL = -1


@called
def take_slot(view: int, row: int, number: int, credit: int) -> int:
    tier = field(view, TIER)
    slot = field(tier, FREE_SLOT)
    if slot == NONE:
        slot = field(tier, USED_SLOTS)
        set_field(tier, USED_SLOTS, slot + 1)
    else:
        set_field(tier, FREE_SLOT, load_u32(owner_of(view, slot) + OWNER_RECORD))
    owner = owner_of(view, slot)
    store_u32(owner, row)
    store_u32(owner + OWNER_RECORD, number)
    store_u32(owner + OWNER_STAMP, field(tier, STAMP))
    store_u32(owner + OWNER_CREDIT, credit)
    store_u32(place_of(view, row), slot)
    set_field(tier, RESIDENT, field(tier, RESIDENT) + 1)
    return slot


@called
def free_slot(view: int, slot: int) -> None:
    tier = field(view, TIER)
    store_u32(owner_of(view, slot), NONE)
    store_u32(owner_of(view, slot) + OWNER_RECORD, field(tier, FREE_SLOT))
    set_field(tier, FREE_SLOT, slot)
    set_field(tier, RESIDENT, field(tier, RESIDENT) - 1)


@kernel
def adopt_rows(view: int) -> None:
    """Give each row of a plain table the slot of its number, and make this view the valid one."""
    used = field(field(view, HEADER), USED_ROWS)
    for row in range(used):
        if field(view, STATE_WIDTH) == 1:  # it lies where the place belongs
            store_u32(record(view, STATE, row), read_place(view, row))
        take_slot(view, row, NONE, _FIRST_CREDIT)
    for row in range(used):
        if load_u32(record(view, TAGS, row) + TAG_VERSION) & 1:
            free_slot(view, row)
    set_field(field(view, HEADER), GENERATION, field(view, VIEW_GENERATION))


@inlined
def _drop_record(view: int, owner: int) -> None:
    if load_u32(owner + OWNER_RECORD) != NONE:
        count_record(field(view, TIER), load_u32(owner + OWNER_RECORD), -1)
        store_u32(owner + OWNER_RECORD, NONE)


@kernel
def touch(view: int, rows: Words, purpose: int, cold: Words) -> tuple[int, int]:
    """Stamp the rows that are in memory, and list the others. Counts those, and the absent ones."""
    count = absent = 0
    stamp = field(field(view, TIER), STAMP)
    for i in range(len(rows)):
        prefetch(record(view, TAGS, max(rows[min(i + LOOKAHEAD, len(rows) - 1)], 0)))
        ahead = rows[min(i + LOOKAHEAD // 2, len(rows) - 1)]
        if ahead >= 0:
            prefetch(owner_of(view, read_place(view, ahead) * (read_place(view, ahead) < ON_DISK)))
        if rows[i] < 0:
            absent += 1
        elif read_place(view, rows[i]) >= ON_DISK:
            cold[count] = rows[i]
            count += 1
        else:
            owner = owner_of(view, read_place(view, rows[i]))
            credit = load_u32(owner + OWNER_CREDIT) & _UPPER - 1
            if purpose == PREFETCH:
                credit += _AWAITED
            else:
                credit = min(max(credit + (purpose == READ), _FIRST_CREDIT), _MOST_CREDIT)
            store_u32(owner + OWNER_STAMP, stamp)
            store_u32(owner + OWNER_CREDIT, credit)
            if purpose == WRITE:
                _drop_record(view, owner)
    return count, absent


@called
def _move_out(view: int, slot: int) -> bool:
    """False if it needs a record, for which there is no room."""
    row, number = load_u32(owner_of(view, slot)), load_u32(owner_of(view, slot) + OWNER_RECORD)
    if number == NONE:
        if is_full(field(view, TIER)):
            return False
        number = append(view, row, record(view, WEIGHTS, slot), record(view, STATE, slot))
    store_u32(place_of(view, row), ON_DISK + number)
    free_slot(view, slot)
    return True


@inlined
def _may_go(view: int, owner: int) -> bool:
    is_needed = load_u32(owner + OWNER_STAMP) == field(field(view, TIER), STAMP)
    return load_u32(owner) != NONE and not is_needed


@kernel
def evict(view: int, most_resident: int, only_clean: bool) -> int:
    """Until so many rows are in memory, or only those with the present stamp. May give IS_FULL."""
    tier, in_vain = field(view, TIER), 0
    used = field(tier, USED_SLOTS)
    while field(tier, RESIDENT) > most_resident and in_vain < used:
        slot = field(tier, HAND) if field(tier, HAND) < used else 0
        owner, ahead = owner_of(view, slot), owner_of(view, min(slot + LOOKAHEAD, used - 1))
        if load_u32(ahead) != NONE and not load_u32(ahead + OWNER_CREDIT):
            prefetch(record(view, TAGS, load_u32(ahead)))
            prefetch(record(view, WEIGHTS, min(slot + LOOKAHEAD, used - 1)))
        in_vain += 1
        if _may_go(view, owner) and not (only_clean and load_u32(owner + OWNER_RECORD) == NONE):
            in_vain = 0
            credit = load_u32(owner + OWNER_CREDIT)
            if credit:
                store_u32(owner + OWNER_CREDIT, credit - (_UPPER if credit >= _UPPER else 1))
            elif not _move_out(view, slot):
                return IS_FULL
        set_field(tier, HAND, slot + 1)
    return 0


@kernel
def vacate(view: int, first: int) -> int:
    """Give up the slots from `first` on, as far as their stamps allow. May give IS_FULL."""
    tier, used = field(view, TIER), first
    for slot in range(first, field(tier, USED_SLOTS)):
        if _may_go(view, owner_of(view, slot)) and not _move_out(view, slot):
            return IS_FULL
        used = used if load_u32(owner_of(view, slot)) == NONE else slot + 1
    set_field(tier, USED_SLOTS, used)
    set_field(tier, FREE_SLOT, NONE)
    for slot in range(used - 1, -1, -1):
        if load_u32(owner_of(view, slot)) == NONE:
            store_u32(owner_of(view, slot) + OWNER_RECORD, field(tier, FREE_SLOT))
            set_field(tier, FREE_SLOT, slot)
    return 0


@kernel
def find_places(view: int, rows: Words, places: Words) -> None:
    for i in range(len(rows)):
        prefetch(record(view, TAGS, max(rows[min(i + LOOKAHEAD, len(rows) - 1)], 0)))
        places[i] = rows[i] if rows[i] < 0 else read_place(view, rows[i])


@kernel
def install(view: int, rows: Words, places: Words, sources: Words, purpose: int) -> int:
    """Give slots to the rows that still have these places, from their records at `sources`.

    Returns the position of a damaged record, which it has passed over, or -1.
    """
    tier, damaged = field(view, TIER), -1
    for i in range(len(rows)):
        is_live = load_u32(record(view, TAGS, rows[i]) + TAG_VERSION) & 1 == 0
        if not is_live or read_place(view, rows[i]) != places[i]:
            continue
        extent = extent_of(tier, places[i] - ON_DISK)
        if not is_intact(view, rows[i], extent, sources[i]):
            damaged = i
            continue
        credit = _AWAITED if purpose == PREFETCH else _FIRST_CREDIT
        slot = take_slot(view, rows[i], places[i] - ON_DISK, credit)
        weights, state = record(view, WEIGHTS, slot), record(view, STATE, slot)
        copy_row(view, weights, state, sources[i], state_in(view, extent, sources[i]))
        if purpose == WRITE:
            _drop_record(view, owner_of(view, slot))
    return damaged


@kernel
def copy_out(
    view: int,
    rows: Words,
    ids: Words,
    places: Words,
    sources: Words,
    targets: Words,
    weights: int,
    state: int,
) -> int:
    """Copy rows from slots or records to two arrays, of which `state` may be 0.

    `targets` index those, and `rows` and `ids`. Returns the position of a damaged record, or -1.
    """
    for i in range(len(targets)):
        own = weights + field(view, WEIGHTS) * targets[i]
        own_state = (state + field(view, STATE) * targets[i]) * (state != 0)
        if places[i] < ON_DISK:
            slot = places[i]
            copy_row(view, own, own_state, record(view, WEIGHTS, slot), record(view, STATE, slot))
            continue
        extent = extent_of(field(view, TIER), places[i] - ON_DISK)
        if not is_record_of(ids[targets[i]], rows[targets[i]], extent, sources[i]):
            return i
        copy_row(view, own, own_state, sources[i], state_in(view, extent, sources[i]))
    return -1


@kernel
def relocate(view: int, first: int, content: int, start: int) -> int:
    """Empty the extent of record `first`, whose bytes are at `content`, from record `start` on.

    Returns where to go on once the open extent has room, or -1 at the end.
    """
    tier = field(view, TIER)
    extent = extent_of(tier, first)
    for i in range(start, 1 << field(tier, EXTENT_BITS)):
        if field(extent, LIVE) == 0:
            break
        source = content + i * field(extent, RECORD_BYTES)
        row = row_in(extent, source)
        if row >= field(field(view, HEADER), USED_ROWS):
            continue
        if load_u32(record(view, TAGS, row) + TAG_VERSION) & 1:
            continue
        place = read_place(view, row)
        if place < ON_DISK and load_u32(owner_of(view, place) + OWNER_RECORD) == first + i:
            _drop_record(view, owner_of(view, place))
        elif place == ON_DISK + first + i and is_intact(view, row, extent, source):
            if is_full(tier):
                return i
            number = append(view, row, source, state_in(view, extent, source))
            store_u32(place_of(view, row), ON_DISK + number)
            count_record(tier, first + i, -1)
    return -1
