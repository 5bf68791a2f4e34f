"""Copies the rows of lists of distinct ids, and finds which of them have changed since.

Like a lookup, this takes no lock. No table may be mapped or on disk.
"""

from ...core.native.intrinsics import (
    fetch_add,
    field,
    free,
    load_u32,
    load_word,
    malloc,
    prefetch,
    run,
    set_field,
    zero_bytes,
)
from ...core.native.jit import inlined, kernel
from .distinct import ABSENT_IDS, COUNT, FOUND_AT, IDS, LIST_WORDS, ROWS
from .index import find, find_all, prefetch_bucket
from .layout import (
    ABSENT,
    CAPACITY,
    DTYPE,
    LOOKAHEAD,
    TAG_VERSION,
    TAGS,
    WEIGHTS,
    record,
    stable_sequence,
)
from .pooling import to_addresses

# A subset is a list with one more word: the address of each id's place among all tables' ids.
PLACES, SUBSET_WORDS = LIST_WORDS, LIST_WORDS + 1


@kernel
def gather(
    cursor: int,
    tables: int,
    lists: int,
    views: int,
    starts: int,
    bags: int,
    routines: int,
    dim: int,
    tasks: int,
    per_task: int,
    finds_rows: bool,
    out: int,
) -> None:
    """Fill `out` with each list's rows as float32, from row `starts[table]` on, by `copy_rows`."""
    while True:
        task = fetch_add(cursor, 1)
        if task >= tables * tasks:
            return
        table, first = task // tasks, task % tasks * per_task
        own, view = field(lists, table), field(views, table)
        count = min(field(own, COUNT) - first, per_task)
        if count <= 0:
            continue
        ids, found = field(own, IDS) + 8 * first, field(own, ROWS) + 8 * first
        if finds_rows:
            fetch_add(own + 8 * ABSENT_IDS, find_all(view, ids, 8, count, found))
        absent = 0
        for i in range(count):
            absent += field(found, i) == ABSENT
        rows = malloc(8 * count + 4 * dim + absent * (4 * dim + 16) + 8)
        if not rows:
            raise MemoryError
        if absent:
            for i in range(count):
                set_field(rows, i, field(found, i))
            to_addresses(view, bags, ids, 1, count, rows, rows + 8 * count, absent)
        else:
            for i in range(count):
                set_field(rows, i, record(view, WEIGHTS, field(found, i)))
        target = out + 4 * dim * (field(starts, table) + first)
        run(field(routines, field(view, DTYPE)), rows, count, target, 4 * dim)
        free(rows)


@kernel
def lay_out_subsets(block: int, tables: int, starts: int, columns: int) -> None:
    """Begin the block with the address of each table's subset. `columns` is [3, all ids]."""
    total = field(starts, tables)
    for table in range(tables):
        subset, own = (
            block + 8 * (tables + table * SUBSET_WORDS),
            columns + 8 * field(starts, table),
        )
        set_field(block, table, subset)
        zero_bytes(subset, 8 * SUBSET_WORDS)
        set_field(subset, IDS, own)
        set_field(subset, ROWS, own + 8 * total)
        set_field(subset, PLACES, own + 16 * total)


@inlined
def add_to_subset(subset: int, number: int, key: int, row: int, place: int) -> None:
    set_field(field(subset, IDS), number, key)
    set_field(field(subset, ROWS), number, row)
    set_field(field(subset, PLACES), number, place)


@kernel
def find_changed(
    cursor: int, tables: int, lists: int, views: int, starts: int, subsets: int
) -> None:
    """List the ids whose rows were written, made or erased after their list's FOUND_AT.

    It also corrects the lists' row numbers, which the reader may have found during a write.
    """
    while True:
        table = fetch_add(cursor, 1)
        if table >= tables:
            return
        own, view, subset = field(lists, table), field(views, table), field(subsets, table)
        ids, rows, since = field(own, IDS), field(own, ROWS), field(own, FOUND_AT)
        count, changed = field(own, COUNT) * (stable_sequence(view) != since), 0
        for i in range(count):
            if i & (LOOKAHEAD - 1) == 0:
                for ahead in range(i + LOOKAHEAD * (i > 0), min(i + 2 * LOOKAHEAD, count)):
                    if field(rows, ahead) == ABSENT:
                        prefetch_bucket(view, field(ids, ahead))
                    else:
                        prefetch(record(view, TAGS, field(rows, ahead)))
            key, row, is_own, is_changed = field(ids, i), field(rows, i), False, False
            if row != ABSENT:
                tag = record(view, TAGS, row)
                version = load_u32(tag + TAG_VERSION)
                is_own = (load_word(tag) == key) & (version & 1 == 0)
                # Versions wrap round, so a very old one may count as new. That only costs a copy.
                is_changed = (version - since - 1) & 0x80000000 == 0
            if not is_own:
                before, row = row, find(view, key)
                row = row if row < field(view, CAPACITY) else ABSENT
                is_changed = (before != ABSENT) | (row != ABSENT)
                set_field(rows, i, row)
                absent = int(row == ABSENT) - int(before == ABSENT)
                set_field(own, ABSENT_IDS, field(own, ABSENT_IDS) + absent)
            # Written either way, since no branch predictor could tell which rows were updated.
            add_to_subset(subset, changed, key, row, field(starts, table) + i)
            changed += is_changed
        set_field(subset, COUNT, changed)
