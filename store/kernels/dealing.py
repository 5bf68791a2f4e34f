"""Deals several tables' ids and rows out to their shards, and collects rows that come back.

A pile is one table's part, in int64 words: the address of its ids, their count, and the address
and size of a row for each. Each shard gets its ids in their order, one table after another.
"""

from ...core.native.intrinsics import (
    copy_bytes,
    equal_words,
    field,
    lowest_bit,
    set_field,
    stack_words,
    store_word,
)
from ...core.native.jit import inlined, kernel
from .hashing import shard_of
from .layout import LINE_BYTES

IDS, COUNT, ROWS, ROW_BYTES, PILE_WORDS = range(5)
# So many ids are dealt together, with one bit of a positive word for each.
_HAND = 56


@kernel
def count_by_shard(tables: int, piles: int, shards: int, counts: int) -> None:
    """`counts` is [shards, tables], and comes as zeros."""
    for table in range(tables):
        pile = piles + 8 * PILE_WORDS * table
        for i in range(field(pile, COUNT)):
            place = shard_of(field(field(pile, IDS), i), shards) * tables + table
            set_field(counts, place, field(counts, place) + 1)


@inlined
def _bits_of(owners: int, shard: int) -> int:
    bits = 0
    for start in range(0, _HAND, 8):
        bits |= equal_words(owners + 8 * start, shard) << start
    return bits


@kernel
def deal(tables: int, piles: int, shards: int, ids: int, rows: int, collects: bool) -> None:
    """`ids` and `rows` list where each shard's go, and are used up. Either may be 0.

    If it `collects`, rows are copied from there to the piles.
    """
    owners = (stack_words() + LINE_BYTES) & -LINE_BYTES
    for table in range(tables):
        pile = piles + 8 * PILE_WORDS * table
        size, count = field(pile, ROW_BYTES), field(pile, COUNT)
        for start in range(0, count, _HAND):
            keys, own = field(pile, IDS) + 8 * start, field(pile, ROWS) + size * start
            held = min(count - start, _HAND)
            for i in range(held):
                set_field(owners, i, shard_of(field(keys, i), shards))
            # Shard by shard, since a CPU stalls on stores whose places it must first read.
            left = (1 << held) - 1
            while left:
                shard = field(owners, lowest_bit(left))
                bits = _bits_of(owners, shard) & left
                left ^= bits
                their_id = field(ids, shard) if ids else 0
                theirs = field(rows, shard) if rows else 0
                while bits:
                    i = lowest_bit(bits)
                    bits &= bits - 1
                    if ids:
                        store_word(their_id, field(keys, i))
                    if rows:
                        row = own + size * i
                        copy_bytes(row if collects else theirs, theirs if collects else row, size)
                    their_id, theirs = their_id + 8, theirs + size
                if ids:
                    set_field(ids, shard, their_id)
                if rows:
                    set_field(rows, shard, theirs)
