"""A sum tree over a shard's ids, from which a number picks an id in proportion to its weight.

`slots` is [n, 2]: an id, and twice its weight plus one, or 0 if the slot is free. Ids lie in the
order of their `shard_hash`, each at its home or as soon after it as that order allows. A shard owns
one range of that hash, so the shards' slots in a row have the order that a single shard would.

`sums` has the tree's levels, the root first, which begin at `starts`. Each number is the sum of
`FAN` on the next level, and those of the last are sums of slots.
"""

import numpy as np
from numpy.typing import NDArray

from ...core.native.intrinsics import address_of, prefetch, shift_right
from ...core.native.jit import inlined, kernel
from .hashing import shard_hash

Words = NDArray[np.int64]

_FAN_BITS = 3
FAN = 1 << _FAN_BITS
# Weights are integers, so that their sums do not depend on the order or on the shards.
UNIT, MOST_WEIGHT = 1 << 20, 1 << 61
_AHEAD, _SIGN = 24, -(1 << 63)


@kernel
def weigh(counts: Words, power: float, known: Words) -> None:
    """Turns counts into weights. `known` remembers those of small counts."""
    for i in range(len(counts)):
        count = counts[i]
        if 0 <= count < len(known) and known[count]:
            counts[i] = known[count]
        else:
            counts[i] = int(min(float(count) ** power * UNIT + 0.5, MOST_WEIGHT))
            if 0 <= count < len(known):
                known[count] = counts[i]


@inlined
def _home(key: int, shards: int, homes: int) -> int:
    within_shard = shift_right(shard_hash(key), 32) * shards & 0xFFFFFFFF
    return (within_shard >> 1) * homes >> 31


@inlined
def _add(sums: Words, starts: Words, slot: int, amount: int) -> None:
    for level in range(len(starts) - 1, -1, -1):
        slot >>= _FAN_BITS
        sums[starts[level] + slot] += amount


@kernel
def set_weights(
    slots: Words, sums: Words, starts: Words, shards: int, homes: int, ids: Words, weights: Words
) -> int:
    """Returns the number of slots that it took, or -1 if it ran out of them or the sum is too high.

    With no `starts`, it leaves the sums to `add_up`.
    """
    taken, size = 0, len(slots)
    for i in range(len(ids)):
        ahead = _home(ids[min(i + _AHEAD, len(ids) - 1)], shards, homes)
        prefetch(address_of(slots) + 16 * ahead)
        prefetch(address_of(slots) + 16 * ahead + 48)
        for level in range(len(starts) - 1, max(len(starts) - 4, 0), -1):
            ahead >>= _FAN_BITS
            prefetch(address_of(sums) + 8 * (starts[level] + ahead))
        key, weight = ids[i], weights[i]
        at, order = _home(key, shards, homes), shard_hash(key) ^ _SIGN
        while at < size and slots[at, 1] and shard_hash(slots[at, 0]) ^ _SIGN < order:
            at += 1
        if at == size or slots[at, 1] == 0 or slots[at, 0] != key:
            if weight == 0:
                continue
            free = at
            while free < size and slots[free, 1]:
                free += 1
            if free == size:
                return -1
            for place in range(free, at, -1):
                slots[place, 0], slots[place, 1] = slots[place - 1, 0], slots[place - 1, 1]
                if place % FAN == 0:
                    _add(sums, starts, place - 1, -(slots[place, 1] >> 1))
                    _add(sums, starts, place, slots[place, 1] >> 1)
            slots[at, 0], slots[at, 1], taken = key, 1, taken + 1
        _add(sums, starts, at, weight - (slots[at, 1] >> 1))
        slots[at, 1] = 2 * weight + 1
        if sums[0] >= MOST_WEIGHT:
            return -1
    return taken


@kernel
def add_up(slots: Words, sums: Words, starts: Words) -> None:
    """The sums come as zeros. One that would pass `MOST_WEIGHT` stays there."""
    for slot in range(len(slots)):
        at = starts[-1] + slot // FAN
        sums[at] = min(sums[at] + (slots[slot, 1] >> 1), MOST_WEIGHT)
    end = len(sums)
    for level in range(len(starts) - 1, 0, -1):
        for child in range(end - starts[level]):
            at = starts[level - 1] + child // FAN
            sums[at] = min(sums[at] + sums[starts[level] + child], MOST_WEIGHT)
        end = starts[level]


@kernel
def draw(slots: Words, sums: Words, starts: Words, places: Words, ids: Words) -> None:
    """Each of `places`, from 0 to below the total, picks an id, and is replaced by its weight.

    All go down one level together, so that the memory of several is on its way at once.
    """
    count = len(places)
    ids[:] = 0
    for level in range(1, len(starts)):
        for i in range(count):
            prefetch(address_of(sums) + 8 * (starts[level] + FAN * ids[min(i + _AHEAD, count - 1)]))
            first, place, total, passed, child = starts[level] + FAN * ids[i], places[i], 0, 0, 0
            for k in range(FAN - 1):
                total += sums[np.uint64(first + k)]
                passed = total if total <= place else passed
                child += total <= place
            ids[i], places[i] = FAN * ids[i] + child, place - passed
    for i in range(count):
        ahead = address_of(slots) + 16 * FAN * ids[min(i + _AHEAD, count - 1)]
        prefetch(ahead)
        prefetch(ahead + 64)
        slot, total, child = FAN * ids[i], 0, 0
        for k in range(FAN - 1):
            total += slots[np.uint64(slot + k), 1] >> 1
            child += total <= places[i]
        ids[i], places[i] = slots[slot + child, 0], slots[slot + child, 1] >> 1
