"""Lookup and pooling, for many tables in one call. It takes no lock and writes to no table."""

from ...core.native.emitting import Variable, loop, smaller, when
from ...core.native.intrinsics import (
    fetch_add,
    field,
    free,
    load_u32,
    malloc,
    run,
    set_field,
    zero_bytes,
)
from ...core.native.jit import inlined, kernel
from ...core.native.routines import routine
from . import bags as batch
from . import distinct, layers
from .bags import MAX, SUM, divisor, id_span, table_of
from .distinct import PADDING, marks_of, place_in_list
from .index import find_all, prefetch_bucket
from .lanes import Bits, Floats, Part, blocks, parts
from .layout import ABSENT, DTYPE, FLOAT32, INITIALISE, LAYERS, TIER, WEIGHTS, record
from .row_formats import Row, lookahead, prefetch_row, row_bytes
from .rows import slot_of
from .tier import read_place

# A task that would need more for the first values of absent ids gives up, and sets this word of
# the cursor. Its caller then starts from the distinct ids.
MOST_SPARE_BYTES, GAVE_UP = 4 << 20, 1
_FEW_SAMPLES = 8


def _store(values: Floats, row: int, part: Part, streamed: bool) -> None:
    """The next `fetch_add` makes streamed stores visible."""
    (values.stream if streamed else values.store)(row + 4 * part.first)


def _prefetch_first(rows: int, count: int, size: int) -> None:
    with loop(0, smaller(count, lookahead(size))) as i:
        prefetch_row(field(rows, i), size)


@routine
def copy_rows(
    dim: int, dtype: int, streamed: bool, /, rows: int, count: int, out: int, stride: int
) -> None:
    """For bags of one id. `rows` lists addresses."""
    size = row_bytes(dim, dtype)
    _prefetch_first(rows, count, size)
    with loop(0, count) as i:
        ahead = smaller(i + lookahead(size), count - 1)
        prefetch_row(field(rows, ahead), size)
        if not streamed:
            prefetch_row(out + ahead * stride, 4 * dim)
        source, target = Row(field(rows, i), dtype), out + i * stride
        for part in parts(dim):
            _store(source.load(part), target, part, streamed)


@routine
def pool_bags(
    dim: int,
    dtype: int,
    streamed: bool,
    mode: int,
    weighted: bool,
    /,
    rows: int,
    count: int,
    out: int,
    stride: int,
    samples: int,
    offsets: int,
    weights: int,
    winners: int,
    padding: int,
) -> None:
    """`rows` and `weights` begin with the first bag. The address `padding` is a row of zeros.

    Under MAX, `winners` is laid out like `out`, and gets each maximum's place in its bag.
    """
    size, base = row_bytes(dim, dtype), field(offsets, 0)
    _prefetch_first(rows, count, size)
    with loop(0, samples) as sample:
        start, stop = field(offsets, sample) - base, field(offsets, sample + 1) - base
        pooled = out + sample * stride
        if not streamed:
            prefetch_row(pooled + lookahead(4 * dim) // 2 * stride, 4 * dim)
        for block in blocks(dim):
            totals = [Variable(Floats.of(0.0).spread(part.lanes)) for part in block]
            best = [Variable(Bits.of(0).spread(part.lanes)) for part in block]
            members = Variable(0)
            with loop(start, stop) as i:
                # Each block fetches its own columns.
                ahead = field(rows, smaller(i + lookahead(size), count - 1))
                width = sum(part.lanes for part in block)
                prefetch_row(
                    ahead + row_bytes(block[0].first, dtype), row_bytes(width, dtype), size
                )
                row = Row(field(rows, i), dtype)
                if mode == MAX:
                    with when(row.address != padding):
                        for part, total, winner in zip(block, totals, best, strict=True):
                            _keep_larger(row.load(part), i - start, members.get(), total, winner)
                else:
                    for part, total in zip(block, totals, strict=True):
                        term = row.load(part)
                        term = term * Floats.load(weights + 4 * i) if weighted else term
                        total.set(total.get() + term)
                members.set(members.get() + (row.address != padding))
            for part, total, winner in zip(block, totals, best, strict=True):
                result = total.get()
                if mode == MAX:
                    winner.get().store(winners + sample * stride + 4 * part.first)
                elif mode != SUM:
                    result /= divisor(mode, members.get())
                _store(result, pooled, part, streamed)


def _keep_larger(values: Floats, member: int, seen: int, best: Variable, winner: Variable) -> None:
    wins, place = values.exceeds(best.get()), Bits.low_half(member).spread(values.lanes)
    best.set(values.where(wins, best.get()).where(seen, values))
    winner.set(place.where(wins, winner.get()).where(seen, place))


@inlined
def to_addresses(
    view: int, bags: int, ids: int, step: int, count: int, rows: int, spare: int, absent: int
) -> None:
    """Turn row numbers into addresses, which those of layers are already.

    `spare` has a row of zeros, then room for absent rows.
    """
    size, is_padded = field(view, WEIGHTS), field(bags, batch.IS_PADDED)
    keys = spare + (((absent + 1) * size + 7) & -8)
    targets, new = keys + 8 * absent, 0
    for i in range(count):
        row = field(rows, i)
        if is_padded and field(ids, i * step) == field(bags, batch.PADDING_ID):
            set_field(rows, i, spare)
        elif row == ABSENT:
            set_field(keys, new, field(ids, i * step))
            set_field(targets, new, spare + (new + 1) * size)
            set_field(rows, i, spare + (new + 1) * size)
            new += 1
        elif not field(view, LAYERS):
            set_field(rows, i, record(view, WEIGHTS, slot_of(view, row)))
    run(field(view, INITIALISE), view, new, keys, targets, False)


@kernel
def pool(
    cursor: int,
    bags: int,
    sharing: int,
    sources: int,
    routines: int,
    lists: int,
    marks: int,
    is_fetched: bool,
    dim: int,
    samples_per_task: int,
    by_feature: bool,
    out: int,
    winners: int,
    has_layers: bool | None,
) -> None:
    """Fill `out`, float32 [batch, features, dim], by `copy_rows` or `pool_bags` for each dtype.

    `sources` has each table's view. With `lists` of distinct ids, their rows have been found
    already, or if `is_fetched`, lie in order at the source. If `samples_per_task` is 0, each bag
    is a task, and `out` has a row for each id. `by_feature` swaps its first two axes.
    `has_layers` is None if no table is mapped, and that code is then not compiled.
    """
    features, samples = field(bags, batch.FEATURES), field(bags, batch.BATCH)
    is_flat, samples_per_task = samples_per_task == 0, max(samples_per_task, 1)
    tasks = (samples + samples_per_task - 1) // samples_per_task
    # A few ids of each table would otherwise wait for memory one table after another.
    for feature in range(features if not lists and samples <= _FEW_SAMPLES else 0):
        first, step, count = id_span(bags, feature, 0, samples)
        source, ids = field(sources, table_of(sharing, feature)), field(bags, batch.IDS) + 8 * first
        for i in range(min(count, _FEW_SAMPLES)):
            if has_layers is not None and field(source, LAYERS):
                layers.prefetch_slots(source, field(ids, i * step))
            else:
                prefetch_bucket(source, field(ids, i * step))
    while True:
        task = fetch_add(cursor, 1)
        if task >= tasks * features:
            return
        feature, start = task // tasks, task % tasks * samples_per_task
        stop, table = min(start + samples_per_task, samples), table_of(sharing, feature)
        first, step, count = id_span(bags, feature, start, stop)
        source, ids = field(sources, table), field(bags, batch.IDS) + 8 * first
        rows = malloc(8 * count)
        if not rows:
            raise MemoryError
        own_marks = found = absent = restored = 0
        is_plain = not field(bags, batch.IS_PADDED)
        if lists:
            own = field(lists, table)
            own_marks = marks_of(bags, marks, feature) + 4 * id_span(bags, feature, 0, start)[2]
            found, is_plain = (
                field(own, distinct.ROWS),
                is_plain and not field(own, distinct.ABSENT_IDS),
            )
            set_field(found, -1, 0)
            for i in range(0 if is_fetched or is_plain else count):
                row = field(found, place_in_list(load_u32(own_marks + 4 * i)))
                set_field(rows, i, row)
                absent += row == ABSENT
        elif has_layers is not None and field(source, LAYERS):
            absent = layers.find_places(source, ids, 8 * step, count, rows)
            restored = count - absent if field(field(source, LAYERS), layers.RESTORE) else 0
        else:
            absent = find_all(source, ids, 8 * step, count, rows)
        spare_bytes = 4 * dim + absent * (4 * dim + 16) + 8
        if (absent + restored) * 4 * dim > MOST_SPARE_BYTES:
            set_field(cursor, GAVE_UP, 1)
            free(rows)
            return
        spare = malloc(spare_bytes + restored * 4 * dim)
        if not spare:
            free(rows)
            raise MemoryError
        zero_bytes(spare, 4 * dim)
        if has_layers is not None and not lists and field(source, LAYERS):
            layers.to_rows(source, count, rows, spare + spare_bytes)
            if absent or not is_plain:
                to_addresses(source, bags, ids, step, count, rows, spare, absent)
        elif is_fetched:
            for i in range(count):
                id_mark = load_u32(own_marks + 4 * i)
                row = source + 4 * dim * place_in_list(id_mark)
                set_field(rows, i, spare if id_mark == PADDING else row)
        elif absent or not is_plain:
            to_addresses(source, bags, ids, step, count, rows, spare, absent)
        elif lists and field(source, TIER):
            for i in range(count):
                row = field(found, place_in_list(load_u32(own_marks + 4 * i)))
                set_field(rows, i, record(source, WEIGHTS, read_place(source, row)))
        elif lists:
            for i in range(count):
                row = field(found, place_in_list(load_u32(own_marks + 4 * i)))
                set_field(rows, i, record(source, WEIGHTS, row))
        else:
            for i in range(count):
                set_field(rows, i, record(source, WEIGHTS, field(rows, i)))
        bag = feature * samples + start if by_feature else start * features + feature
        place = 4 * dim * (first if is_flat else bag)
        offsets = field(bags, batch.OFFSETS) + 8 * (feature * samples + start)
        weights = field(bags, batch.WEIGHTS) + 4 * first
        run(
            field(routines, FLOAT32 if is_fetched else field(source, DTYPE)),
            rows,
            count,
            out + place,
            4 * dim * (1 if is_flat or by_feature else features),
            stop - start,
            offsets,
            weights,
            winners + place,
            spare,
        )
        free(spare)
        free(rows)
