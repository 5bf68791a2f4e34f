"""Numbers each table's distinct ids in a batch, in the order in which they first come, and finds
their rows. A lookup does this once, for itself, for its backward pass and for the update.
"""

from ...core.native.emitting import emitted, smaller
from ...core.native.intrinsics import (
    fetch_add,
    field,
    free,
    highest_bit,
    load_u32,
    malloc,
    prefetch,
    prefetch_near,
    set_field,
    shift_right,
    stack_words,
    store_u32,
    zero_bytes,
)
from ...core.native.jit import called, inlined, kernel
from . import bags as batch
from .bags import end_feature, first_feature, id_span, table_of
from .hashing import mix
from .index import confirm, find_all, find_fetched, places_of, spills_often
from .layout import LINE_BYTES, STORAGE, TIER, stable_sequence

# A list of distinct ids, in int64 words. ROWS has their row numbers, of which ABSENT_IDS are
# ABSENT, for as long as the table is the storage FOUND_IN with the sequence FOUND_AT. Otherwise
# FOUND_IN is 0.
COUNT, IDS, ROWS, ABSENT_IDS, FOUND_IN, FOUND_AT, LIST_WORDS = range(7)

# An id's mark is a uint32: twice its number in the list, counted from 1, plus FIRST where it comes
# for the first time. Padding has number 0, and always counts as first.
FIRST = PADDING = 1
# Lists of marks that lie a power of two apart would push each other out of the cache.
MARKS_BETWEEN_FEATURES = 16
_BLOCK_IDS = 128
# At most: 16 in the hash table, 4 for its mark, and 8 each in the list and for its row number.
SCRATCH_BYTES_PER_ID = 36


def block_words(tables: int, features: int, ids: int) -> int:
    """The size of what `lay_out` arranges."""
    return tables * (LIST_WORDS + 3) + 2 * ids + (ids + MARKS_BETWEEN_FEATURES * features) // 2 + 2


@emitted
def place_in_list(mark: int) -> int:
    """-1 for padding."""
    return (mark >> 1) - 1


@inlined
def marks_of(bags: int, marks: int, feature: int) -> int:
    samples = field(bags, batch.BATCH)
    if field(bags, batch.OFFSETS):
        return marks + 4 * field(field(bags, batch.OFFSETS), feature * samples)
    return marks + 4 * feature * (samples + MARKS_BETWEEN_FEATURES)


@kernel
def lay_out(block: int, bags: int, sharing: int) -> int:
    """Begin the block with the address of each table's list. Returns that of the marks.

    Until `mark` has run, a list's COUNT is the number of the table's ids with their repeats.
    """
    tables = field(sharing, batch.TABLES)
    lists = block + 8 * tables
    zero_bytes(lists, 8 * tables * LIST_WORDS)
    for feature in range(field(bags, batch.FEATURES)):
        own = lists + 8 * LIST_WORDS * table_of(sharing, feature)
        ids = id_span(bags, feature, 0, field(bags, batch.BATCH))[2]
        set_field(own, COUNT, field(own, COUNT) + ids)
    unused = lists + 8 * tables * LIST_WORDS
    for table in range(tables):
        own = lists + 8 * LIST_WORDS * table
        # Each array has a word before it, which is read for padding.
        size = 8 * (field(own, COUNT) + 1)
        set_field(block, table, own)
        set_field(own, IDS, unused + 8)
        set_field(own, ROWS, unused + size + 8)
        unused += 2 * size
    return unused


@emitted
def hash_bits(ids: int) -> int:
    """The size of a hash table for so many ids. Its entries are uint32, and 0 is an empty one."""
    return smaller(highest_bit(ids + 1) + 2, 31)


@called
def mark_ids(
    ids: int,
    step: int,
    count: int,
    bags: int,
    hashed: int,
    bits: int,
    own: int,
    marks: int,
    view: int,
) -> None:
    """Add ids to a list, whose hash table is `hashed`. `bags`, unless 0, says what is padding.

    With a `view` it finds the rows too. Their buckets then arrive while it is busy with later ids.
    """
    unique, keys, hashes = field(own, IDS) - 8, stack_words(), stack_words()
    is_padded = bags != 0 and field(bags, batch.IS_PADDED) != 0
    padding = field(bags, batch.PADDING_ID) if is_padded else 0
    index, places, place_bits = places_of(view) if view else (hashed, 0, 0)
    is_crowded = view != 0 and field(view, TIER) == 0 and spills_often(view) != 0
    known = located = first = field(own, COUNT)
    start = 0
    while start < count:
        size, before = min(_BLOCK_IDS, count - start), known
        for i in range(size):
            prefetch(ids + 8 * (start + i + _BLOCK_IDS) * step)
            key = field(ids, (start + i) * step)
            set_field(keys, i, key)
            set_field(hashes, i, mix(key))
            prefetch_near(hashed + 4 * shift_right(mix(key), 64 - bits))
        for i in range(size):
            key, place = field(keys, i), shift_right(field(hashes, i), 64 - bits)
            if is_padded and key == padding:
                store_u32(marks + 4 * (start + i), PADDING)
                continue
            # Whether an id is new cannot be predicted, so it is written first, and both cases then
            # end in the same comparison.
            set_field(unique, known + 1, key)
            while True:
                entry = load_u32(hashed + 4 * place)
                number = _or_else(entry, known + 1)
                if field(unique, number) == key:
                    break
                place = (place + 1) & ((1 << bits) - 1)
            store_u32(hashed + 4 * place, number)
            store_u32(marks + 4 * (start + i), 2 * number + (entry == 0))
            known += entry == 0
            home = shift_right(shift_right(field(hashes, i), 33) * places, 31) & (0 - (entry == 0))
            prefetch(index + (home << place_bits))
            if is_crowded:
                prefetch(index + (home << place_bits) + LINE_BYTES)
        start += size
        if view:
            ready = before if start < count else known
            absent = find_fetched(
                view, unique + 8 + 8 * located, ready - located, field(own, ROWS) + 8 * located
            )
            set_field(own, ABSENT_IDS, field(own, ABSENT_IDS) + absent)
            located = ready
    set_field(own, COUNT, known)
    if view:
        absent = confirm(view, unique + 8 + 8 * first, known - first, field(own, ROWS) + 8 * first)
        set_field(own, ABSENT_IDS, field(own, ABSENT_IDS) + absent)


@emitted
def _or_else(entry: int, otherwise: int) -> int:
    """Without a branch."""
    return smaller((entry - 1) & 0xFFFFFFFF, otherwise - 1) + 1


@kernel
def mark(cursor: int, lists: int, bags: int, sharing: int, marks: int, views: int) -> None:
    """With `views`, it also does the work of `locate`."""
    while True:
        table = fetch_add(cursor, 1)
        if table >= field(sharing, batch.TABLES):
            return
        own, view = field(lists, table), field(views, table) if views else 0
        bits = hash_bits(field(own, COUNT))
        hashed = malloc(4 << bits)
        if not hashed:
            raise MemoryError
        zero_bytes(hashed, 4 << bits)
        set_field(own, COUNT, 0)
        for feature in range(first_feature(sharing, table), end_feature(sharing, table)):
            if table_of(sharing, feature) == table:
                first, step, count = id_span(bags, feature, 0, field(bags, batch.BATCH))
                ids, own_marks = field(bags, batch.IDS) + 8 * first, marks_of(bags, marks, feature)
                mark_ids(ids, step, count, bags, hashed, bits, own, own_marks, view)
        free(hashed)


@kernel
def still_describes(lists: int, bags: int, sharing: int, marks: int) -> bool:
    """Whether these ids, in bags of the same sizes, are those that were marked."""
    features, samples = field(bags, batch.FEATURES), field(bags, batch.BATCH)
    is_padded, padding = field(bags, batch.IS_PADDED), field(bags, batch.PADDING_ID)
    # Ids that lie sample by sample are taken in blocks, which stay in the cache for all features.
    block = max(samples if field(bags, batch.OFFSETS) else 512, 1)
    start = 0
    while start < samples:
        for feature in range(features):
            unique = field(field(lists, table_of(sharing, feature)), IDS)
            if is_padded:
                set_field(unique, -1, padding)
            first, step, count = id_span(bags, feature, start, min(start + block, samples))
            ids, own = (
                field(bags, batch.IDS) + 8 * first,
                marks_of(bags, marks, feature) + 4 * start,
            )
            # Without the early exit this would be compiled to gathers, which are much slower.
            for i in range(count):
                if field(ids, i * step) != field(unique, place_in_list(load_u32(own + 4 * i))):
                    return False
        start += block
    return True


@kernel
def list_places(lists: int, bags: int, sharing: int, marks: int, starts: int, places: int) -> None:
    """Give each id its place, as an int32, in the lists joined at `starts`.

    Padding gets the place after the last.
    """
    end = field(starts, field(sharing, batch.TABLES))
    for feature in range(field(bags, batch.FEATURES)):
        first, step, count = id_span(bags, feature, 0, field(bags, batch.BATCH))
        own, start = marks_of(bags, marks, feature), field(starts, table_of(sharing, feature))
        for i in range(count):
            place = place_in_list(load_u32(own + 4 * i))
            store_u32(places + 4 * (first + i * step), end if place < 0 else start + place)


@kernel
def locate(cursor: int, tables: int, lists: int, views: int, parts: int) -> None:
    """Find the rows of each list whose FOUND_IN and ABSENT_IDS are 0."""
    while True:
        task = fetch_add(cursor, 1)
        if task >= tables * parts:
            return
        own, view = field(lists, task // parts), field(views, task // parts)
        if not field(own, FOUND_IN):
            start = field(own, COUNT) * (task % parts) // parts
            stop = field(own, COUNT) * (task % parts + 1) // parts
            ids, rows = field(own, IDS) + 8 * start, field(own, ROWS) + 8 * start
            fetch_add(own + 8 * ABSENT_IDS, find_all(view, ids, 8, stop - start, rows))


@kernel
def stable_sequences(tables: int, views: int, lists: int) -> int:
    """A number that changes with every write to these tables; -1 if they cannot be read now.

    With `lists`, it notes this moment as the one at which their rows were found.
    """
    total = 0
    for table in range(tables):
        view = field(views, table)
        sequence = stable_sequence(view)
        if sequence & 1:
            return -1
        total += sequence
        if lists:
            set_field(field(lists, table), FOUND_IN, field(view, STORAGE))
            set_field(field(lists, table), FOUND_AT, sequence)
    return total
