"""One batch of reads, for any tables. Planning takes their locks; reading needs none."""

import contextlib
import functools
import os
from typing import Protocol

import numpy as np

from ...core.native.arrays import Block, Words, address, aligned_bytes
from ..kernels.disk import reading
from ..kernels.disk.reading import FILE, IS_DONE, POSITION, REQUEST_WORDS, SIZE, TARGET

PAGE, _BATCH_BYTES = 4096, 8 << 20
# Installing a record that has moved meanwhile may look at this much before it finds that out.
_SLACK_BYTES = 1 << 20

# Both are slow to make, so they are kept. A forked child inherits no context.
_idle_contexts: list[int] = []
_idle_buffers: list[Block] = []
os.register_at_fork(after_in_child=_idle_contexts.clear)


class Readable(Protocol):
    descriptor: int
    alignment: int

    def read(self, target: Block, position: int) -> None: ...


@functools.cache
def can_read_directly() -> bool:
    """Without asynchronous I/O, only the page cache can read several places at once."""
    context = reading.HAS_AIO and reading.new_context()
    _idle_contexts.extend([context] if context else [])
    return bool(context)


class Reads(contextlib.AbstractContextManager["Reads"]):
    """The records' bytes are valid until `clear`, or the end of the block."""

    def __init__(self) -> None:
        try:
            self._buffer = _idle_buffers.pop()
        except IndexError:
            self._buffer = aligned_bytes(_BATCH_BYTES + _SLACK_BYTES, PAGE)
        self.clear()

    def __exit__(self, *_: object) -> None:
        if len(_idle_buffers) < 2:
            _idle_buffers.append(self._buffer)

    def clear(self) -> None:
        self._requests: list[Words] = []
        self._files: dict[int, Readable] = {}
        self._taken = 0

    def add(self, tier: int, files: list[Readable], places: Words) -> Words:
        """Where the records at as many of these rising places will be as there is room for."""
        places = places[: _BATCH_BYTES // 64]
        sources = np.empty(len(places), np.int64)
        requests = np.empty((len(places), REQUEST_WORDS), np.int64)
        alignment = max(each.alignment for each in files)
        start = self._taken + -self._taken % alignment
        room = address(self._buffer) + start, _BATCH_BYTES - start
        done, count, taken = reading.plan_reads(tier, places, alignment, *room, sources, requests)
        self._requests.append(requests[:count])
        self._files.update((each.descriptor, each) for each in files)
        self._taken = start + taken
        return sources[:done]

    def run(self) -> None:
        requests = np.concatenate(self._requests)
        if len(requests) and all(each.alignment > 1 for each in self._files.values()):
            try:
                context = _idle_contexts.pop()
            except IndexError:
                context = reading.new_context()
            if context:
                reading.read_all(context, address(requests), len(requests))
                _idle_contexts.append(context)
        left = requests[requests[:, IS_DONE] == 0][:, [FILE, TARGET, SIZE, POSITION]].tolist()
        if len(left) > 1 and hasattr(os, "posix_fadvise"):
            with contextlib.suppress(OSError):
                for file, _, size, position in left:
                    os.posix_fadvise(file >> 32, position, size, os.POSIX_FADV_WILLNEED)
        for file, target, size, position in left:
            start = target - address(self._buffer)
            self._files[file >> 32].read(self._buffer[start : start + size], position)
