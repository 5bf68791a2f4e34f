"""An update of many tables. `survey` and `locate` only read, and `update` cannot fail.

That also admits and evicts, so that no exception and no Ctrl-C can come between those.
"""

from ...core.native.emitting import larger, loop, smaller, when
from ...core.native.intrinsics import (
    STACK_WORDS,
    fetch_add,
    field,
    load_u32,
    prefetch,
    run,
    set_field,
    stack_words,
    store_u32,
)
from ...core.native.jit import inlined, kernel
from ...core.native.routines import routine
from .admission import admit
from .distinct import ABSENT_IDS, COUNT, FOUND_AT, FOUND_IN, IDS, ROWS
from .eviction import evict
from .hashing import mix
from .index import insert
from .lanes import Double, Floats, parts, row_sum
from .layout import (
    ABSENCES,
    ABSENT,
    ADMISSIONS,
    ADMIT_AFTER,
    COUNTS,
    DIM,
    FLOAT32,
    HEADER,
    INITIALISE,
    LIFETIME_STEPS,
    LIVE_ROWS,
    MAX_NORM,
    NEXT_INDEX,
    OPTIMIZER_STEPS,
    PINNED,
    PROMISED,
    RESERVED,
    ROOM,
    SEED,
    SHORTLIST,
    STATE,
    STORAGE,
    TAG_BYTES,
    TAG_STATE,
    TAGS,
    USAGE,
    USAGE_BYTES,
    USAGE_LAST_STEP,
    USAGE_USES,
    WEIGHTS,
    begin_write,
    close_row,
    end_write,
    open_row,
    record,
    segment_base,
    stable_sequence,
)
from .merging import FACTOR, OCCURRENCES, ONE, RECORDED, SUMS
from .optimizers import OPTIMIZERS, Step
from .row_formats import Row, lookahead, prefetch_row, row_bytes
from .rows import slot_of, take_row

# One table's job, in int64 words: its `update_rows`, the address of its optimizer's options, and
# that of its admission counter or 0.
ROUTINE, OPTIONS, ADMISSION, JOB_WORDS = range(4)

# What `survey` finds, in int64 words.
ALL_IDS, MOST_IDS, UNLOCATED, UNSETTLED, LACKS_ROOM, SURVEY_WORDS = range(6)
# With so many in one step, a table also prepares for the steps to come.
MANY_NEW_ROWS = 512


def _limit_norm(dim: int, row: Row, limit: Floats) -> None:
    """In units of the limit, so that the squares of a long row do not overflow so soon."""
    squares = row_sum(dim, lambda part: (values := row.load(part) / limit) * values)
    excess = (squares - 1.0).if_positive(squares.sqrt(), 1.0)
    for part in parts(dim):
        row.store(part, row.load(part) / excess)


@routine
def update_rows(
    optimizer: str,
    dim: int,
    dtype: int,
    state_width: int,
    has_usage: bool,
    is_counted: bool,
    has_max_norm: bool,
    is_tiered: bool,
    /,
    view: int,
    rate: int,
    options: int,
    writing: int,
    count: int,
    rows: int,
    ids: int,
    sums: int,
    occurrences: int,
) -> None:
    """Passes over negative row numbers. `rate` and `options` are addresses of float64."""
    header, rule = field(view, HEADER), OPTIMIZERS[optimizer].rule
    steps, lifetime = field(header, OPTIMIZER_STEPS), field(header, LIFETIME_STEPS)
    decay, *own = (Double.load(options + 8 * n) for n in range(rule.__code__.co_argcount))
    update_row = rule(Step(dim, Double.load(rate), decay, Double.of_word(steps)), *own)
    seed, sizes = field(view, SEED), {WEIGHTS: row_bytes(dim, dtype), TAGS: TAG_BYTES}
    if state_width > 1 - is_tiered:
        sizes[STATE] = 4 * state_width
    if has_usage:
        sizes[USAGE] = USAGE_BYTES
    if is_counted:
        sizes[COUNTS] = 8

    def at_row(plane: int, row: int) -> int:
        return segment_base(view, plane, row) + row * sizes[plane]

    def records(row: int) -> dict[int, int]:
        slot = load_u32(at_row(TAGS, row) + TAG_STATE) if is_tiered else row
        return {each: at_row(each, slot if each in (WEIGHTS, STATE) else row) for each in sizes}

    def fetch(i: int) -> None:
        for plane, address in records(larger(field(rows, i), 0)).items():
            prefetch_row(address, sizes[plane])

    lead = lookahead(sizes[WEIGHTS])
    with loop(0, smaller(lead, count)) as i:
        fetch(i)
    with loop(0, count) as i:
        fetch(smaller(i + lead, count - 1))
        if is_tiered:  # the tag leads to the rest
            prefetch(at_row(TAGS, larger(field(rows, smaller(i + 4 * lead, count - 1)), 0)))
        prefetch_row(sums + 4 * dim * (i + lead), 4 * dim)
        with when(field(rows, i) >= 0):
            at = records(field(rows, i))
            stream = None if dtype == FLOAT32 else mix(mix(mix(field(ids, i)) ^ seed) ^ steps)
            state = Row(at.get(STATE, at[TAGS] + TAG_STATE))
            open_row(at[TAGS], writing)
            update_row(Row(at[WEIGHTS], dtype, stream), state, Row(sums + 4 * dim * i))
            if has_max_norm:
                _limit_norm(dim, Row(at[WEIGHTS], dtype), Floats.load(view + 8 * MAX_NORM))
            close_row(at[TAGS], writing)
            if is_counted:
                set_field(at[COUNTS], 0, field(at[COUNTS], 0) + field(occurrences, i))
            if has_usage:
                uses = load_u32(at[USAGE] + USAGE_USES)
                store_u32(at[USAGE] + USAGE_USES, uses + ((uses + 1) & (PINNED - 1) != 0))
                store_u32(at[USAGE] + USAGE_LAST_STEP, lifetime + 1)


@kernel
def survey(tables: int, buffers: int, views: int, found: int, is_located: bool) -> None:
    """Sum up what the update needs. Unless `locate` has just run, forget outdated row numbers."""
    all_ids = most_ids = unlocated = unsettled = lacks_room = 0
    for table in range(tables):
        buffer, view = field(buffers, table), field(views, table)
        is_same_table = field(buffer, FOUND_IN) == field(view, STORAGE)
        if not (is_located or (is_same_table and field(buffer, FOUND_AT) == stable_sequence(view))):
            set_field(buffer, FOUND_IN, 0)
            set_field(buffer, ABSENT_IDS, 0)
            unlocated += field(buffer, COUNT)
        all_ids += field(buffer, COUNT)
        most_ids = max(most_ids, field(buffer, COUNT))
        unsettled |= field(buffer, RECORDED) * (load_u32(buffer + 8 * FACTOR) ^ ONE)
        if field(buffer, ABSENT_IDS):
            room, rows = field(view, ROOM), field(field(view, HEADER), LIVE_ROWS)
            rows += field(room, PROMISED) + field(buffer, ABSENT_IDS)
            lacks_room |= (rows > field(room, RESERVED)) | field(view, NEXT_INDEX)
            lacks_room |= field(buffer, ABSENT_IDS) >= MANY_NEW_ROWS
    set_field(found, ALL_IDS, all_ids)
    set_field(found, MOST_IDS, most_ids)
    set_field(found, UNLOCATED, unlocated)
    set_field(found, UNSETTLED, unsettled)
    set_field(found, LACKS_ROOM, lacks_room)


@inlined
def _add_rows(view: int, job: int, rate: int, writing: int, buffer: int) -> None:
    """Create and update the absent rows, in blocks that stay in the first cache."""
    count, ids, found = field(buffer, COUNT), field(buffer, IDS), field(buffer, ROWS)
    rows, keys, addresses, start = stack_words(), stack_words(), stack_words(), 0
    while start < count:
        size, new = min(STACK_WORDS, count - start), 0
        for i in range(size):
            row = ABSENT
            if field(found, start + i) == ABSENT:
                row = take_row(view, field(ids, start + i), writing)
                set_field(keys, new, field(ids, start + i))
                set_field(addresses, new, record(view, WEIGHTS, slot_of(view, row)))
                prefetch(field(addresses, new))
                new += 1
            set_field(rows, i, row)
        if new:
            run(field(view, INITIALISE), view, new, keys, addresses, True)
            for i in range(size):
                if field(rows, i) != ABSENT:
                    insert(view, field(ids, start + i), field(rows, i))
            sums = field(buffer, SUMS) + 4 * field(view, DIM) * start
            routine, options, own = field(job, ROUTINE), field(job, OPTIONS), ids + 8 * start
            occurrences = field(buffer, OCCURRENCES) + 8 * start
            run(routine, view, rate, options, writing, size, rows, own, sums, occurrences)
        start += size


@kernel
def update(
    cursor: int,
    tables: int,
    buffers: int,
    views: int,
    jobs: int,
    rates: int,
    pieces: int,
    tasks_done: int,
    retains: bool | None,
) -> None:
    """Each table with a recorded gradient has one task that adds its new rows, and `pieces` that
    share the others. `tasks_done` has a zero for each table.

    The ids that it evicts take the place of the buffer's row numbers. `retains` is None if no table
    admits or evicts, and that code is then not compiled.
    """
    while True:
        task = fetch_add(cursor, 1)
        if task >= tables * (pieces + 1):
            return
        # The last sums that were written are the likeliest to be in the cache.
        table, part = tables - 1 - task // (pieces + 1), task % (pieces + 1) - 1
        buffer, view, job = field(buffers, table), field(views, table), jobs + 8 * JOB_WORDS * table
        if not field(buffer, RECORDED):
            continue
        header, rate, writing = field(view, HEADER), rates + 8 * table, begin_write(view)
        ids, rows, count = field(buffer, IDS), field(buffer, ROWS), field(buffer, COUNT)
        steps = field(header, LIFETIME_STEPS)
        if part < 0 and field(buffer, ABSENT_IDS):
            if retains is not None and field(job, ADMISSION):
                admit(field(job, ADMISSION), field(view, ADMIT_AFTER), steps, ids, rows, count)
            rows_before = field(header, LIVE_ROWS)
            _add_rows(view, job, rate, writing, buffer)
            admitted = field(header, LIVE_ROWS) - rows_before
            set_field(header, ADMISSIONS, field(header, ADMISSIONS) + admitted)
            set_field(header, ABSENCES, field(header, ABSENCES) + field(buffer, ABSENT_IDS))
        elif part >= 0 and field(buffer, ABSENT_IDS) < count:
            start, stop = count * part // pieces, count * (part + 1) // pieces
            run(
                field(job, ROUTINE),
                view,
                rate,
                field(job, OPTIONS),
                writing,
                stop - start,
                rows + 8 * start,
                ids + 8 * start,
                field(buffer, SUMS) + 4 * field(view, DIM) * start,
                field(buffer, OCCURRENCES) + 8 * start,
            )
        if fetch_add(tasks_done + 8 * table, 1) == pieces:
            set_field(header, OPTIMIZER_STEPS, field(header, OPTIMIZER_STEPS) + 1)
            set_field(header, LIFETIME_STEPS, steps + 1)
            end_write(view, writing)
            if retains is not None and field(view, SHORTLIST):
                evict(view, ids, count, rows, count)
