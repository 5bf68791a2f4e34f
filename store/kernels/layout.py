"""A table's memory, to the byte, and the order of writes that lets readers go without locks.

Header, int64 words: see `SEQUENCE` and the names after it.

Index: 2**n buckets of 64 bytes.
    0   five ids, int64
    40  their five row numbers, uint32
    60  control, uint32: bits 0-4 say which entries are in use; bits 8-31 count the ids that
        found this bucket full and went on to a later one
Entries never move, and no id value is reserved.

Rows: planes with one fixed-size record per row. A plane is a list of segments, of which number k
holds 256 * 2**k rows, so a row never moves either.
    weights  dim float32, float16 or bfloat16
    tags     id int64, version uint32, and one float32 for an optimizer that needs only one
    state    the optimizer's float32s, if it needs more
    usage    only if the table has needed it: shows and clicks float32, then as uint32 the step of
             the last update and the number of updates, whose top bit says that the row is pinned
    counts   only with `count`: how often the id has come in steps, int64
A row whose version is odd is being written or is free. A free row's id holds the next free row's
number plus one.

The one writer makes `SEQUENCE` odd, changes rows, and makes it even again. Each changed row gets
the odd number as its version before the change and the even one after it, so a version never
comes back when a row is reused. Before it abandons an index or a plane it raises `GENERATION`.

A reader that finds the same even `SEQUENCE` before and after, and the `GENERATION` of its view,
has read one state of the table. One that does not can still trust each row whose id matches and
whose version is the same even number before and after the copy.

A view is one process's map of all this, int64 words: see `HEADER` and the names after it.
"""

from ...core.native.emitting import choose, emitted
from ...core.native.intrinsics import (
    acquire_fence,
    acquire_word,
    field,
    highest_bit,
    release_fence,
    release_u32,
    release_word,
)

SEQUENCE, GENERATION, LIVE_ROWS, USED_ROWS, FIRST_FREE, OPTIMIZER_STEPS, LIFETIME_STEPS = range(7)
ERASURES = 7  # counts the rows that were ever erased
# Only for `stats()`: the ids that steps found without a row, the rows that steps made, and the rows
# that steps and puts evicted.
ABSENCES, ADMISSIONS, EVICTIONS, HEADER_WORDS = range(8, 12)
COUNTERS = {"absent_ids": ABSENCES, "admissions": ADMISSIONS, "evictions": EVICTIONS}

LINE_BYTES = 64
BUCKET_ENTRIES, BUCKET_ROWS, BUCKET_CONTROL = 5, 40, 60
TAG_BYTES, TAG_VERSION, TAG_STATE = 16, 8, 12
USAGE_BYTES, USAGE_LAST_STEP, USAGE_USES, PINNED = 16, 8, 12, 1 << 31
DTYPES = ("float32", "float16", "bfloat16")
FLOAT32, FLOAT16, BFLOAT16 = range(len(DTYPES))
FIRST_SEGMENT_BITS, MAX_SEGMENTS = 8, 24

HEADER, VIEW_GENERATION, INDEX, INDEX_BITS, CAPACITY, DIM, STATE_WIDTH = range(7)
SEED, INIT, INIT_SCALE, DTYPE = range(7, 11)
# A random number that all views of one storage share. With `SEQUENCE` it names a state of a table.
STORAGE = 11
# A plane is its record size, then for each segment the address that row 0 would have in it.
WEIGHTS, TAGS, STATE, USAGE, SHARED_WORDS = (12 + plane * (1 + MAX_SEGMENTS) for plane in range(5))
# Each process adds its own routines; see `add_routines`.
INITIALISE, WIDEN, NARROW = range(SHARED_WORDS, SHARED_WORDS + 3)
# A mapped table has no index and no planes. This word leads to its rows; see `layers`.
LAYERS = SHARED_WORDS + 3
# A table on disk has an index of its own. This word leads to the addresses of these hooks, and on
# to what `tier.py` describes.
TIER, VIEW_WORDS = range(SHARED_WORDS + 4, SHARED_WORDS + 6)
FIND, FIND_ALL, GUESS, CONFIRM, INSERT, REMOVE, START_ROW, HOOKS = range(8)
# Only the writer's view goes on. A table with a limit has a shortlist, which `eviction` describes.
ADMIT_AFTER, SHORTLIST, HEAP_ENTRIES, MAX_ROWS, BY_USES = range(VIEW_WORDS, VIEW_WORDS + 5)
# While the index grows: the larger one, and the address of its progress. See `index`.
NEXT_INDEX, NEXT_INDEX_BITS, MOVED = range(VIEW_WORDS + 5, VIEW_WORDS + 8)
# The address of two words: the rows that there is room for, and those promised to commits.
ROOM = VIEW_WORDS + 8
# A float32, and a plane.
MAX_NORM, COUNTS = range(VIEW_WORDS + 9, VIEW_WORDS + 11)
WRITER_VIEW_WORDS = COUNTS + 1 + MAX_SEGMENTS
RESERVED, PROMISED = range(2)

# In place of a row number: the id has no row, or has none and is not to get one yet.
ABSENT, REFUSED = -1, -2
# Ids ahead of the one in hand whose memory is already on its way.
LOOKAHEAD = 32


@emitted
def segment_base(view: int, plane: int, row: int) -> int:
    return field(view + 8 * (plane + 1), highest_bit((row >> FIRST_SEGMENT_BITS) + 1))


@emitted
def record(view: int, plane: int, row: int) -> int:
    """The address of a row's record in a plane."""
    return segment_base(view, plane, row) + row * field(view, plane)


@emitted
def begin_write(view: int) -> int:
    """Returns the odd version. Threads that share one write may each call it."""
    header = field(view, HEADER)
    writing = acquire_word(header + 8 * SEQUENCE) | 1
    release_word(header + 8 * SEQUENCE, writing)
    release_fence()
    return writing


@emitted
def end_write(view: int, writing: int) -> None:
    release_word(field(view, HEADER) + 8 * SEQUENCE, writing + 1)


@emitted
def open_row(tag: int, writing: int) -> None:
    release_u32(tag + TAG_VERSION, writing)
    release_fence()


@emitted
def close_row(tag: int, writing: int) -> None:
    release_u32(tag + TAG_VERSION, writing + 1)


@emitted
def stable_sequence(view: int) -> int:
    """The table's sequence, or an odd number if it is being written or the view is out of date."""
    acquire_fence()
    header = field(view, HEADER)
    sequence = acquire_word(header + 8 * SEQUENCE)
    is_current = acquire_word(header + 8 * GENERATION) == field(view, VIEW_GENERATION)
    return choose(is_current, sequence, 1)
