"""Setting rows, with their pins and the eviction that follows, in one call that cannot fail."""

from ...core.native.intrinsics import (
    copy_bytes,
    field,
    load_u32,
    release_word,
    run,
    store_u32,
    zero_bytes,
)
from ...core.native.jit import kernel
from .eviction import evict
from .index import find, prefetch_for_write
from .layout import (
    ABSENT,
    DIM,
    HEADER,
    LIFETIME_STEPS,
    LOOKAHEAD,
    NARROW,
    PINNED,
    SEQUENCE,
    STATE,
    STATE_WIDTH,
    TAG_VERSION,
    TAGS,
    USAGE,
    USAGE_LAST_STEP,
    USAGE_USES,
    WEIGHTS,
    begin_write,
    close_row,
    end_write,
    open_row,
    record,
)
from .rows import create_row, initialise_row, slot_of

# In place of a pin: the rows' usage records stay as they are.
KEEP_USAGE = -1
# In place of the address of a state: so does their optimizer state.
KEEP_STATE = -1


@kernel
def write_rows(
    view: int,
    ids: int,
    count: int,
    weights: int,
    state: int,
    pin: int,
    victims: int | None,
    room: int,
) -> None:
    """Set rows in order. Without `weights` they keep their value; without `state` it is reset.

    With `victims`, which has `room` for so many ids, it then evicts. With None, that code is not
    compiled.
    """
    dim, width = field(view, DIM), field(view, STATE_WIDTH)
    writing = begin_write(view)
    for i in range(count):
        prefetch_for_write(view, field(ids, min(i + LOOKAHEAD, count - 1)))
        key = field(ids, i)
        row = find(view, key)
        if row == ABSENT:
            row = create_row(view, key, writing)
            if not weights:
                initialise_row(view, key, record(view, WEIGHTS, slot_of(view, row)))
        tag = record(view, TAGS, row)
        if load_u32(tag + TAG_VERSION) == (writing + 1) & 0xFFFFFFFF:
            # The id is repeated, and a reader must not see one version around two values.
            writing += 2
            release_word(field(view, HEADER) + 8 * SEQUENCE, writing)
        open_row(tag, writing)
        if weights:
            run(
                field(view, NARROW),
                record(view, WEIGHTS, slot_of(view, row)),
                weights + 4 * dim * i,
            )
        if state > 0:
            copy_bytes(record(view, STATE, slot_of(view, row)), state + 4 * width * i, 4 * width)
        elif state != KEEP_STATE:
            zero_bytes(record(view, STATE, slot_of(view, row)), 4 * width)
        if pin != KEEP_USAGE and field(view, USAGE):
            usage = record(view, USAGE, row)
            store_u32(usage + USAGE_LAST_STEP, field(field(view, HEADER), LIFETIME_STEPS))
            store_u32(
                usage + USAGE_USES, load_u32(usage + USAGE_USES) & (PINNED - 1) | pin * PINNED
            )
        close_row(tag, writing)
    end_write(view, writing)
    if victims is not None:
        evict(view, ids, count, victims, room)
