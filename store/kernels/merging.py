"""Sums the gradients of equal ids, in input order, into one row each.

`needs` and `renumber` change no sum, so they may fail, as may the caller when it makes room. `add`
allocates nothing.
"""

from ...core.native.intrinsics import (
    STACK_WORDS,
    copy_bytes,
    fetch_add,
    field,
    free,
    load_u32,
    malloc,
    run,
    set_field,
    stack_words,
    store_u32,
    zero_bytes,
)
from ...core.native.jit import called, inlined, kernel
from . import bags as batch
from .bags import end_feature, first_feature, id_span, table_of
from .distinct import (
    ABSENT_IDS,
    COUNT,
    FIRST,
    FOUND_AT,
    FOUND_IN,
    IDS,
    LIST_WORDS,
    MARKS_BETWEEN_FEATURES,
    PADDING,
    ROWS,
    hash_bits,
    mark_ids,
    marks_of,
    place_in_list,
)
from .layout import DIM, STORAGE, stable_sequence

# A buffer is a list of distinct ids that goes on with these words. IDS, ROWS and SUMS have room
# for CAPACITY. FACTOR is a float32, and IS_LARGE says that the memory is not to be kept. While
# NOTED is set, Python's notes are about this gradient and not an earlier one.
CAPACITY, SUMS, RECORDED, FACTOR, IS_LARGE, NOTED = range(LIST_WORDS, LIST_WORDS + 6)
# For a table that counts, the address of how often each id has come; otherwise 0.
OCCURRENCES, BUFFER_WORDS = range(LIST_WORDS + 6, LIST_WORDS + 8)
# As the bits of a float32.
ONE, _NAN, _INFINITY = 0x3F800000, 0x7FC00000, 0x7F800000

ROOM, RENUMBERING = 1, 2


@inlined
def _scale(buffer: int, dim: int, routine: int, by: int) -> bool:
    """Returns whether a sum is unusable."""
    return bool(run(routine, field(buffer, SUMS), field(buffer, COUNT) * dim, by))


@inlined
def _settle(buffer: int, dim: int, multiply: int) -> None:
    factor = buffer + 8 * FACTOR
    if load_u32(factor) != ONE and load_u32(factor) & _INFINITY != _INFINITY:
        # Checked even for a factor of 0, which may have been NaN before `nan_to_num_` or `zero_`.
        store_u32(factor, _NAN if _scale(buffer, dim, multiply, factor) else ONE)


@kernel
def settle(buffer: int, dim: int, multiply: int) -> None:
    """Multiply the sums by a finite FACTOR, which becomes 1, or NaN if a sum is unusable."""
    _settle(buffer, dim, multiply)


@kernel
def clear(count: int, buffers: int, really: bool) -> int:
    """Returns whether more is left to do: any clearing, or if `really`, freeing a large buffer."""
    left = 0
    for number in range(count):
        buffer = field(buffers, number)
        if really:
            set_field(buffer, FOUND_IN, 0)
            set_field(buffer, COUNT, 0)
            set_field(buffer, RECORDED, 0)
            set_field(buffer, NOTED, 0)
            store_u32(buffer + 8 * FACTOR, ONE)
        left |= field(buffer, RECORDED) | (load_u32(buffer + 8 * FACTOR) ^ ONE)
        left |= field(buffer, IS_LARGE) | field(buffer, NOTED)
    return left


@kernel
def needs(tables: int, buffers: int, lists: int) -> int:
    """What must come before `add`: ROOM, RENUMBERING, both or neither."""
    needed = 0
    for table in range(tables):
        buffer = field(buffers, table)
        if field(buffer, COUNT) + field(field(lists, table), COUNT) > field(buffer, CAPACITY):
            needed |= ROOM
        if field(buffer, COUNT):
            needed |= RENUMBERING
    return needed


@kernel
def renumber(cursor: int, buffers: int, lists: int, bags: int, sharing: int, marks: int) -> None:
    """Where a buffer has ids already, put a list's new ones after them, and let the list and the
    marks refer to all of those."""
    while True:
        table = fetch_add(cursor, 1)
        if table >= field(sharing, batch.TABLES):
            return
        buffer, own = field(buffers, table), field(lists, table)
        known, incoming, ids = field(buffer, COUNT), field(own, COUNT), field(own, IDS)
        if known == 0:
            continue
        bits = hash_bits(known + incoming)
        hashed = malloc((4 << bits) + 4 * max(known, incoming))
        if not hashed:
            raise MemoryError
        zero_bytes(hashed, 4 << bits)
        new_marks = hashed + (4 << bits)
        set_field(own, IDS, field(buffer, IDS))
        set_field(own, COUNT, 0)
        set_field(own, FOUND_IN, 0)
        mark_ids(field(buffer, IDS), 1, known, 0, hashed, bits, own, new_marks, 0)
        mark_ids(ids, 1, incoming, 0, hashed, bits, own, new_marks, 0)
        for feature in range(first_feature(sharing, table), end_feature(sharing, table)):
            if table_of(sharing, feature) == table:
                start = marks_of(bags, marks, feature)
                for i in range(id_span(bags, feature, 0, field(bags, batch.BATCH))[2]):
                    old = load_u32(start + 4 * i)
                    if old != PADDING:
                        new = load_u32(new_marks + 4 * place_in_list(old))
                        store_u32(start + 4 * i, new & (old | ~FIRST))
        free(hashed)


@inlined
def _begin_recording(buffer: int, own: int, dim: int, multiply: int) -> None:
    if field(buffer, RECORDED):
        _settle(buffer, dim, multiply)
    else:
        store_u32(buffer + 8 * FACTOR, ONE)
    if field(own, IDS) != field(buffer, IDS):
        copy_bytes(field(buffer, IDS), field(own, IDS), 8 * field(own, COUNT))
    if field(own, FOUND_IN):
        copy_bytes(field(buffer, ROWS), field(own, ROWS), 8 * field(own, COUNT))
    for each in (COUNT, ABSENT_IDS, FOUND_IN, FOUND_AT):
        set_field(buffer, each, field(own, each))
    set_field(buffer, RECORDED, 1)


@called
def _count(buffer: int, marks: int, count: int, given: int) -> None:
    """Each id counts once, or as often as `given` says."""
    for i in range(count):
        id_mark = load_u32(marks + 4 * i)
        if id_mark != PADDING:
            own = field(buffer, OCCURRENCES) + 8 * place_in_list(id_mark)
            before = field(own, 0) & ((id_mark & FIRST) - 1)
            set_field(own, 0, before + (field(given, i) if given else 1))


@kernel
def add(
    cursor: int,
    buffers: int,
    lists: int,
    bags: int,
    sharing: int,
    marks: int,
    tables_per_task: int,
    dim: int,
    gradients: int,
    sample_stride: int,
    feature_stride: int,
    winners: int,
    apart: int,
    occurrences: int,
    routine: int,
    multiply: int,
) -> None:
    """Add float32 [batch, features, dim] by `add_single_ids` or `add_bags`.

    Or `apart` has three words for each feature: its gradient, the stride of that, and its winners.
    `occurrences` is for a single feature. An unusable sum makes FACTOR NaN.
    """
    tables, samples = field(sharing, batch.TABLES), field(bags, batch.BATCH)
    sums, one, features = stack_words(), stack_words(), field(bags, batch.FEATURES)
    store_u32(one, ONE)
    while True:
        start = fetch_add(cursor, tables_per_task)
        if start >= tables:
            return
        stop, end = min(start + tables_per_task, tables), 0
        for table in range(start, stop):
            _begin_recording(field(buffers, table), field(lists, table), dim, multiply)
            end = max(end, end_feature(sharing, table))
        feature, is_suspect = first_feature(sharing, start), 0
        while feature < end:
            table, width = table_of(sharing, feature), 0
            if not start <= table < stop:
                feature += 1
                continue
            widest = min(min(end - feature, stop - table), 1 if apart else STACK_WORDS)
            own, stride = gradients + feature * feature_stride, sample_stride
            own_winners, winners_stride = winners + 4 * dim * feature, 4 * dim * features
            if apart:
                own, stride = field(apart, 3 * feature), field(apart, 3 * feature + 1)
                own_winners, winners_stride = field(apart, 3 * feature + 2), 4 * dim
            while width < widest and table_of(sharing, feature + width) == table + width:
                set_field(sums, width, field(field(buffers, table + width), SUMS))
                width += 1
            if field(bags, batch.OFFSETS):
                offsets = field(bags, batch.OFFSETS) + 8 * feature * samples
                weights = field(bags, batch.WEIGHTS) + 4 * field(offsets, 0)
                rest = offsets, weights, own_winners
                width = 1
            else:
                rest = width, feature_stride, 4 * (samples + MARKS_BETWEEN_FEATURES)
            is_suspect |= run(
                routine,
                samples,
                own,
                stride,
                marks_of(bags, marks, feature),
                sums,
                rest[0],
                rest[1],
                rest[2],
                winners_stride,
            )
            for each in range(feature, feature + width):
                buffer = field(buffers, table_of(sharing, each))
                if field(buffer, OCCURRENCES):
                    count = id_span(bags, each, 0, samples)[2]
                    _count(buffer, marks_of(bags, marks, each), count, occurrences)
            feature += width
        for table in range(start, stop if is_suspect else start):
            if _scale(field(buffers, table), dim, multiply, one):
                store_u32(field(buffers, table) + 8 * FACTOR, _NAN)


@kernel
def add_sums(
    cursor: int,
    tables: int,
    buffers: int,
    lists: int,
    jobs: int,
    dim: int,
    routine: int,
    multiply: int,
) -> None:
    """Like `add`, for a row for each distinct id. The routine is `add_single_ids`.

    `jobs` is [tables, 4]: the ids' number, and the addresses of their sums, marks and occurrences.
    """
    one = stack_words()
    store_u32(one, ONE)
    while True:
        table = fetch_add(cursor, 1)
        if table >= tables:
            return
        buffer, job = field(buffers, table), jobs + 8 * 4 * table
        count, marks = field(job, 0), field(job, 2)
        _begin_recording(buffer, field(lists, table), dim, multiply)
        is_suspect = run(routine, count, field(job, 1), 4 * dim, marks, buffer + 8 * SUMS, 1, 0, 0)
        if field(buffer, OCCURRENCES):
            _count(buffer, marks, count, field(job, 3))
        if is_suspect and _scale(buffer, dim, multiply, one):
            store_u32(buffer + 8 * FACTOR, _NAN)


@kernel
def merge_ranks(
    cursor: int, tables: int, ranks: int, jobs: int, parts: int, by: int, divide: int
) -> None:
    """Sum each table's parts in order into its empty buffer, which has room for all, and divide.

    `jobs` is [tables, 3]: the buffer, the view in which to find the rows, and `add_single_ids`.
    `parts` is [tables, ranks, 4]: the address of ids, that of their gradients, their count, and the
    address of their occurrences.
    """
    while True:
        table = fetch_add(cursor, 1)
        if table >= tables:
            return
        buffer, view = field(jobs, 3 * table), field(jobs, 3 * table + 1)
        dim, sequence = field(view, DIM), stable_sequence(view)
        own, incoming = parts + 8 * 4 * ranks * table, 0
        for rank in range(ranks):
            incoming += field(own, 4 * rank + 2)
        bits = hash_bits(incoming)
        hashed = malloc((4 << bits) + 4 * incoming)
        if not hashed:
            raise MemoryError
        zero_bytes(hashed, 4 << bits)
        marks, routine = hashed + (4 << bits), field(jobs, 3 * table + 2)
        set_field(buffer, ABSENT_IDS, 0)
        for rank in range(ranks):
            sums, count = field(own, 4 * rank + 1), field(own, 4 * rank + 2)
            mark_ids(field(own, 4 * rank), 1, count, 0, hashed, bits, buffer, marks, view)
            run(routine, count, sums, 4 * dim, marks, buffer + 8 * SUMS, 1, 0, 0)
            if field(buffer, OCCURRENCES):
                _count(buffer, marks, count, field(own, 4 * rank + 3))
        free(hashed)
        # The table is not locked. After any write since then, the update searches again.
        set_field(buffer, FOUND_IN, 0 if sequence & 1 else field(view, STORAGE))
        set_field(buffer, FOUND_AT, sequence)
        set_field(buffer, RECORDED, 1)
        store_u32(buffer + 8 * FACTOR, _NAN if _scale(buffer, dim, divide, by) else ONE)
