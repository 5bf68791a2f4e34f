"""A sum tree over a shard's ids, from which a number picks an id in proportion to its weight.

A slot is two words: an id, and twice its weight plus one, or 0 if the slot is free. Ids lie in the
order of their `shard_hash`, each at its home or as soon after it as that order allows. A shard owns
one range of that hash, so the shards' slots in a row have the order that a single shard would.

A node is one cache line, with the running sums of its `FAN` children. The children of the last
level are groups of `FAN` slots.
"""

import numpy as np
from numpy.typing import NDArray

from ...core.native.emitting import emitted
from ...core.native.intrinsics import (
    add_to_words,
    address_of,
    copy_bytes,
    field,
    load_u32,
    load_word,
    prefetch,
    prefetch_near,
    set_field,
    shift_right,
    words_up_to,
    zero_bytes,
)
from ...core.native.jit import inlined, kernel
from .hashing import shard_hash
from .layout import ABSENT, COUNTS, HEADER, LINE_BYTES, TAG_VERSION, TAGS, USED_ROWS, record

Words = NDArray[np.int64]

# A tree, in int64 words. After LEVELS comes the address of each level, the root's first.
SLOTS, SIZE, HOMES, SHARDS, LEVELS = range(5)
_FAN_BITS = 3
FAN = 1 << _FAN_BITS
# Weights are integers, so that their sums do not depend on the order or on the shards.
UNIT, MOST_WEIGHT = 1 << 20, 1 << 61
# A tree is built in parts of so many homes, which fit the second cache.
PART_HOMES = 1 << 14
_AHEAD, _SIGN = 16, -(1 << 63)


@inlined
def _weight(view: int, row: int, power: float, known: Words) -> int:
    """`known` remembers the weights of small counts."""
    if power == 0:
        return UNIT
    count = load_word(record(view, COUNTS, row))
    is_small = 0 <= count < len(known)
    if is_small and known[count]:
        return int(known[count])
    weight = int(min(float(count) ** power * UNIT + 0.5, MOST_WEIGHT))
    if is_small:
        known[count] = weight
    return weight


@kernel
def weigh(view: int, rows: Words, power: float, known: Words) -> None:
    """Turns row numbers into weights."""
    for i in range(len(rows)):
        if power:
            prefetch(record(view, COUNTS, max(rows[min(i + 2 * _AHEAD, len(rows) - 1)], 0)))
        rows[i] = 0 if rows[i] == ABSENT else _weight(view, rows[i], power, known)


@emitted
def _home(tree: int, key: int) -> int:
    within_shard = shift_right(shard_hash(key), 32) * field(tree, SHARDS) & 0xFFFFFFFF
    return (within_shard >> 1) * field(tree, HOMES) >> 31


@emitted
def _order(key: int) -> int:
    return shard_hash(key) ^ _SIGN


@emitted
def _level(tree: int, number: int) -> int:
    return field(tree, LEVELS + 1 + number)


@emitted
def _copy_slot(slots: int, target: int, source: int) -> None:
    copy_bytes(slots + 16 * target, slots + 16 * source, 16)


@inlined
def _add(tree: int, slot: int, amount: int) -> None:
    child = slot >> _FAN_BITS
    for level in range(field(tree, LEVELS) - 1, -1, -1):
        node = child >> _FAN_BITS
        add_to_words(_level(tree, level) + LINE_BYTES * node, child & (FAN - 1), amount)
        child = node


@kernel
def set_weights(tree: int, ids: Words, weights: Words) -> int:
    """Returns the number of slots that it took; -1 if it ran out of them or the sum is too high."""
    taken, slots, size, last = 0, field(tree, SLOTS), field(tree, SIZE), field(tree, LEVELS) - 1
    for i in range(len(ids)):
        ahead = _home(tree, ids[min(i + _AHEAD, len(ids) - 1)])
        prefetch_near(slots + 16 * ahead)
        prefetch_near(slots + 16 * ahead + 48)
        prefetch_near(_level(tree, last) + 8 * (ahead >> _FAN_BITS))
        prefetch_near(_level(tree, max(last - 1, 0)) + 8 * (ahead >> 2 * _FAN_BITS))
        key, weight = ids[i], weights[i]
        at = _home(tree, key)
        # Most ids are there already, and near their home. Finding those takes no branch.
        near = 0
        for k in range(1, 4):
            near += k * (field(slots, 2 * (at + k)) == key) * (field(slots, 2 * (at + k) + 1) & 1)
        at += near
        if field(slots, 2 * at) != key or not field(slots, 2 * at + 1):
            while at < size and field(slots, 2 * at + 1):
                if _order(field(slots, 2 * at)) >= _order(key):
                    break
                at += 1
        if at == size or field(slots, 2 * at) != key or not field(slots, 2 * at + 1):
            if weight == 0:
                continue
            if not _free_slot(tree, at):
                return -1
            set_field(slots, 2 * at, key)
            taken += 1
        _add(tree, at, weight - (field(slots, 2 * at + 1) >> 1))
        set_field(slots, 2 * at + 1, 2 * weight + 1)
        if field(_level(tree, 0), FAN - 1) >= MOST_WEIGHT:
            return -1
    return taken


@inlined
def _free_slot(tree: int, at: int) -> bool:
    """Moves ids up by one."""
    slots, free = field(tree, SLOTS), at
    while free < field(tree, SIZE) and field(slots, 2 * free + 1):
        free += 1
    if free == field(tree, SIZE):
        return False
    for place in range(free, at, -1):
        _copy_slot(slots, place, place - 1)
        if place % FAN == 0:
            _add(tree, place - 1, -(field(slots, 2 * place + 1) >> 1))
            _add(tree, place, field(slots, 2 * place + 1) >> 1)
    set_field(slots, 2 * at + 1, 0)
    return True


@kernel
def deal(tree: int, view: int, places: Words, is_trial: bool, power: float, known: Words) -> None:
    """Give each row the slot at its part's place, which then moves on. A trial only moves it."""
    slots = field(tree, SLOTS)
    for row in range(field(field(view, HEADER), USED_ROWS)):
        tag = record(view, TAGS, row)
        if load_u32(tag + TAG_VERSION) & 1 == 0:
            part = np.uint64(_home(tree, load_word(tag))) // np.uint64(PART_HOMES)
            at = places[part]
            places[part] = at + 1
            if not is_trial:
                prefetch(slots + 16 * at + LINE_BYTES)
                set_field(slots, 2 * at, load_word(tag))
                set_field(slots, 2 * at + 1, 2 * _weight(view, row, power, known) + 1)


@kernel
def arrange(tree: int, ends: Words, sizes: Words, scratch: Words) -> bool:
    """Put the parts, which were dealt to the last slots, in order. False if they do not fit.

    `scratch` has two words for each of a part's homes, and then three for each of its ids.
    """
    slots, firsts, position = field(tree, SLOTS), address_of(scratch), 0
    nexts, waiting = firsts + 8 * PART_HOMES, firsts + 16 * PART_HOMES
    for part in range(len(ends)):
        count, base = sizes[part], part * PART_HOMES
        dealt, homes = slots + 16 * (ends[part] - count), waiting + 16 * count
        copy_bytes(waiting, dealt, 16 * count)
        zero_bytes(dealt, 16 * count)
        zero_bytes(nexts, 8 * PART_HOMES)
        for i in range(count):
            home = _home(tree, field(waiting, 2 * i)) - base
            set_field(homes, i, home)
            set_field(nexts, home, field(nexts, home) + 1)
        for home in range(min(PART_HOMES, field(tree, HOMES) - base)):
            first = max(position, base + home)
            position = first + field(nexts, home)
            set_field(firsts, home, first)
            set_field(nexts, home, first)
        if position > ends[part]:
            return False
        for i in range(count):
            key, home = field(waiting, 2 * i), field(homes, i)
            at = field(nexts, home)
            set_field(nexts, home, at + 1)
            while at > field(firsts, home) and _order(field(slots, 2 * at - 2)) > _order(key):
                _copy_slot(slots, at, at - 1)
                at -= 1
            copy_bytes(slots + 16 * at, waiting + 16 * i, 16)
    return True


@kernel
def add_up(tree: int) -> None:
    """A sum that would pass `MOST_WEIGHT` stays there."""
    children, last = field(tree, SIZE) >> _FAN_BITS, field(tree, LEVELS) - 1
    for level in range(last, -1, -1):
        nodes = (children + FAN - 1) >> _FAN_BITS
        total = 0
        for child in range(FAN * nodes):
            own = 0
            if child < children and level == last:
                for slot in range(FAN * child, FAN * (child + 1)):
                    own = min(own + (field(field(tree, SLOTS), 2 * slot + 1) >> 1), MOST_WEIGHT)
            elif child < children:
                own = field(_level(tree, level + 1), FAN * child + FAN - 1)
            total = min(total * (child & (FAN - 1) != 0) + own, MOST_WEIGHT)
            set_field(_level(tree, level), child, total)
        children = nodes


@kernel
def draw(tree: int, count: int, places: int, ids: int) -> None:
    """Each of `places`, from 0 to below the total, picks an id, and is replaced by its weight.

    Each level works some draws behind the one above, so that its memory has time to arrive.
    """
    slots, levels = field(tree, SLOTS), field(tree, LEVELS)
    zero_bytes(ids, 8 * count)
    for start in range(0, count + _AHEAD * (levels + 1), _AHEAD):
        for level in range(levels):
            first, nodes = start - _AHEAD * level, _level(tree, level)
            below = slots if level == levels - 1 else _level(tree, level + 1)
            for i in range(max(first, 0), min(first + _AHEAD, count)):
                node = nodes + LINE_BYTES * field(ids, i)
                child = words_up_to(node, field(places, i))
                passed = field(node, max(child - 1, 0)) * (child > 0)
                child += FAN * field(ids, i)
                set_field(ids, i, child)
                set_field(places, i, field(places, i) - passed)
                if level == levels - 1:
                    prefetch(below + 16 * FAN * child)
                    prefetch(below + 16 * FAN * child + LINE_BYTES)
                else:
                    prefetch(below + LINE_BYTES * child)
        first = start - _AHEAD * (levels + 1)
        _pick(slots, max(first, 0), min(first + _AHEAD, count), places, ids)


@inlined
def _pick(slots: int, start: int, stop: int, places: int, ids: int) -> None:
    for i in range(start, stop):
        slot, total, child = FAN * field(ids, i), 0, 0
        for k in range(FAN - 1):
            total += field(slots, 2 * (slot + k) + 1) >> 1
            child += total <= field(places, i)
        set_field(ids, i, field(slots, 2 * (slot + child)))
        set_field(places, i, field(slots, 2 * (slot + child) + 1) >> 1)
