"""Copying rows out of a table and into a new one, as they are stored."""

import numpy as np
from numpy.typing import NDArray

from ...core.native.intrinsics import copy_bytes, field, load_u32, release_u32, run
from ...core.native.jit import inlined, kernel
from .index import find, prefetch_bucket
from .layout import (
    ABSENT,
    COUNTS,
    DIM,
    HEADER,
    LOOKAHEAD,
    NARROW,
    SEQUENCE,
    STATE,
    STATE_WIDTH,
    TAG_VERSION,
    TAGS,
    USAGE,
    USAGE_BYTES,
    WEIGHTS,
    record,
)
from .rows import create_row, slot_of

Words = NDArray[np.int64]
Versions = NDArray[np.uint32]

EVERY_ROW = -1


@inlined
def is_changed(view: int, version: int, since: int) -> bool:
    """Whether a row is live, and was written after that sequence."""
    span = field(field(view, HEADER), SEQUENCE) - since
    return version & 1 == 0 and (since == EVERY_ROW or (version - since - 1) & 0xFFFFFFFF < span)


@kernel
def list_changed(view: int, since: int, start: int, stop: int, rows: Words) -> int:
    """List such rows until the array is full. Returns how many."""
    count = 0
    for row in range(start, stop):
        if count == len(rows):
            break
        if is_changed(view, load_u32(record(view, TAGS, row) + TAG_VERSION), since):
            rows[count] = row
            count += 1
    return count


@kernel
def restore_rows(
    view: int,
    ids: int,
    versions: Versions,
    weights: int,
    converts: bool,
    state: int,
    usage: int,
    counts: int,
) -> None:
    """For a table that nobody reads yet. If it `converts`, the weights are float32."""
    count = len(versions)
    size, state_size = field(view, WEIGHTS), 4 * field(view, STATE_WIDTH)
    for i in range(count):
        prefetch_bucket(view, field(ids, min(i + 2 * LOOKAHEAD, count - 1)))
        row = find(view, field(ids, i))
        if row == ABSENT:
            row = create_row(view, field(ids, i), 1)
        slot = slot_of(view, row)
        if converts:
            run(
                field(view, NARROW), record(view, WEIGHTS, slot), weights + 4 * field(view, DIM) * i
            )
        else:
            copy_bytes(record(view, WEIGHTS, slot), weights + size * i, size)
        copy_bytes(record(view, STATE, slot), state + state_size * i, state_size)
        if usage:
            copy_bytes(record(view, USAGE, row), usage + USAGE_BYTES * i, USAGE_BYTES)
        if counts:
            copy_bytes(record(view, COUNTS, row), counts + 8 * i, 8)
        release_u32(record(view, TAGS, row) + TAG_VERSION, versions[i])
