"""Plans reads of records, and makes them through Linux's asynchronous I/O."""

import platform
import sys

import numpy as np
from numpy.typing import NDArray

from ....core.native.arrays import Words
from ....core.native.intrinsics import (
    STACK_WORDS,
    address_of,
    copy_bytes,
    field,
    load_u32,
    set_field,
    stack_words,
    system_call,
)
from ....core.native.jit import kernel
from ..copying import is_changed
from ..layout import HEADER, TAG_VERSION, TAGS, TIER, USED_ROWS, record
from ..tier import (
    BUFFER,
    DESCRIPTOR,
    EXTENT_BITS,
    OFFSET,
    ON_DISK,
    OPEN,
    RECORD_BYTES,
    extent_of,
    read_place,
)

# io_setup, io_submit and io_getevents. Containers often forbid io_uring, and allow these.
_CALLS = {"x86_64": (206, 209, 208), "aarch64": (0, 2, 4)}
HAS_AIO = sys.platform == "linux" and platform.machine() in _CALLS
_SETUP, _SUBMIT, _GET_EVENTS = _CALLS.get(platform.machine(), (0, 0, 0))
# Many disks queue 128 requests. Beyond that, Linux's own threads take a core to feed them.
DEPTH = 112

# A request is Linux's `struct iocb`, in int64 words. FILE has the descriptor in its upper half.
# The first word comes back with its event; afterwards it says whether the read was whole.
IS_DONE, FILE, TARGET, SIZE, POSITION, REQUEST_WORDS = 0, 2, 3, 4, 5, 8
_EVENT_WORDS, _EVENT_REQUEST, _EVENT_RESULT = 4, 1, 2
# A gap costs less than another request, up to this size.
_LARGEST_GAP, _LARGEST_READ = 4096, 1 << 19


@kernel
def plan_reads(
    tier: int,
    places: Words,
    alignment: int,
    buffer: int,
    room: int,
    sources: Words,
    requests: Words,
) -> tuple[int, int, int]:
    """For places in rising order, give each record an address in the buffer, while it has room.

    Records of the open extent are copied there now. Returns the number of places that it has
    dealt with, of requests, and of bytes taken.
    """
    count = taken = 0
    last_extent = -1
    for i in range(len(places)):
        if places[i] < ON_DISK:
            continue
        number, bits = places[i] - ON_DISK, field(tier, EXTENT_BITS)
        extent = extent_of(tier, number)
        size = field(extent, RECORD_BYTES)
        within = size * (number & (1 << bits) - 1)
        if taken + size + 2 * alignment + _LARGEST_GAP > room:
            return i, count, taken
        if number >> bits == field(tier, OPEN):
            copy_bytes(buffer + taken, field(tier, BUFFER) + within, size)
            sources[i], last_extent = buffer + taken, -1
            taken += -(-size // alignment) * alignment
            continue
        position = field(extent, OFFSET) + within
        last = address_of(requests) + 8 * REQUEST_WORDS * (count - 1)
        if (
            extent != last_extent
            or position - field(last, POSITION) - field(last, SIZE) > _LARGEST_GAP
            or field(last, SIZE) >= _LARGEST_READ
        ):
            last, count, last_extent = last + 8 * REQUEST_WORDS, count + 1, extent
            for word in range(REQUEST_WORDS):
                set_field(last, word, 0)
            set_field(last, FILE, field(extent, DESCRIPTOR) << 32)
            set_field(last, TARGET, buffer + taken)
            set_field(last, POSITION, position // alignment * alignment)
        whole = -(-(position + size) // alignment) * alignment - field(last, POSITION)
        taken += whole - field(last, SIZE)
        set_field(last, SIZE, whole)
        sources[i] = field(last, TARGET) + position - field(last, POSITION)
    return len(places), count, taken


@kernel
def new_context() -> int:
    """0 if the system gives none."""
    context = stack_words()
    set_field(context, 0, 0)
    return 0 if system_call(_SETUP, DEPTH, context, 0, 0, 0) else field(context, 0)


@kernel
def read_all(context: int, requests: int, count: int) -> None:
    """It leaves to the caller those that fail, and all that remain if Linux refuses one."""
    pointers, events = stack_words(), stack_words()
    sent = waiting = 0
    while sent < count or waiting:
        ready = min(DEPTH - waiting, count - sent)
        for i in range(ready):
            set_field(pointers, i, requests + 8 * REQUEST_WORDS * (sent + i))
        accepted = system_call(_SUBMIT, context, ready, pointers, 0, 0) if ready else 0
        if accepted < 0 or (accepted == 0 and ready):
            accepted, count = 0, sent
        sent, waiting = sent + accepted, waiting + accepted
        # Only a signal makes this fail, and the loop then asks again.
        least, most = min(waiting, DEPTH // 4), STACK_WORDS // _EVENT_WORDS
        for i in range(system_call(_GET_EVENTS, context, least, most, events, 0) if least else 0):
            event = events + 8 * _EVENT_WORDS * i
            request = field(event, _EVENT_REQUEST)
            set_field(request, IS_DONE, field(event, _EVENT_RESULT) == field(request, SIZE))
            waiting -= 1


@kernel
def sort_by_extent(view: int, since: int, starts: Words, rows: NDArray[np.uint32]) -> None:
    """List the rows that were written after `since`: those in memory, then each extent's.

    `starts` has a place for each such group, which moves on. With no `rows` it only counts.
    """
    bits = field(field(view, TIER), EXTENT_BITS)
    for row in range(field(field(view, HEADER), USED_ROWS)):
        if is_changed(view, load_u32(record(view, TAGS, row) + TAG_VERSION), since):
            place = read_place(view, row)
            group = 0 if place < ON_DISK else 1 + (place - ON_DISK >> bits)
            if len(rows):
                rows[starts[group]] = row
            starts[group] += 1
