"""A table's extents: where each lies, writing the open one, and which to compact."""

import os

import numpy as np

from ...core.errors import DiskError
from ...core.native.arrays import Block, Packed, Words, address, aligned_bytes
from ..kernels import tier as words
from ..kernels.tier import (
    DESCRIPTOR,
    GENERATION,
    HAS_STATE,
    IS_HOLE,
    IS_STUCK,
    LIVE,
    OFFSET,
    RECORD_BYTES,
)
from .files import RowFile, reclaim
from .reads import PAGE

# An extent waits in memory, so a small budget gets small ones.
_SMALLEST_EXTENT, _LARGEST_EXTENT, _EXTENTS_PER_BUDGET = 1 << 12, 1 << 20, 8
# Free extents that keep their space, since writing over it is quicker.
_SPARE_EXTENTS = 4


class Log:
    """The table's lock is held for every call."""

    def __init__(self, folder: str, tier: Packed, record_bytes: int, memory_rows: int) -> None:
        self._folder, self._tier, self._process = folder, tier, os.getpid()
        wanted = memory_rows * record_bytes // _EXTENTS_PER_BUDGET
        size = min(max(wanted, _SMALLEST_EXTENT), _LARGEST_EXTENT)
        self._bits = tier[words.EXTENT_BITS] = max((size // record_bytes).bit_length() - 1, 0)
        self.records = tier[words.FILLED] = 1 << self._bits
        tier[words.OPEN] = -1
        self.extents: Words = np.zeros((0, words.EXTENT_WORDS), np.int64)
        self._buffer = aligned_bytes(0, PAGE)
        reclaim(folder)
        # By the size of their records. The first is made now, so that a bad folder shows.
        self._files = {record_bytes: RowFile(folder)}
        # The size of new records may change only after `seal`.
        self.record_bytes, self._alignment = record_bytes, self._files[record_bytes].alignment

    @property
    def files(self) -> list[RowFile]:
        self._require_own()
        return list(self._files.values())

    @property
    def size(self) -> int:
        return sum(each.size for each in self._files.values())

    def file_of(self, number: int) -> RowFile:
        """That of a record."""
        return self._files[self.extents[number >> self._bits, RECORD_BYTES]]

    def _require_own(self) -> None:
        if os.getpid() != self._process:
            raise DiskError(
                f"the table's rows in {self._folder} belong to the process that this one was "
                "forked from; put the table on a server, or start processes with spawn"
            )

    def _extent_bytes(self, record_bytes: int) -> int:
        size = record_bytes * self.records
        # Whole pages are written faster, but would pad a small extent too much.
        return size + -size % (PAGE if size > 16 * PAGE else self._alignment)

    def seal(self) -> None:
        """Write the open extent. If that fails, its records stay readable in memory."""
        tier = self._tier
        if tier[words.OPEN] >= 0:
            self._require_own()
            extent = self.extents[tier[words.OPEN]]
            self._files[extent[RECORD_BYTES]].write(self._buffer.data, int(extent[OFFSET]))
            tier[words.OPEN], tier[words.FILLED] = -1, self.records

    def open_next(self) -> None:
        self._require_own()
        self.seal()
        tier, size = self._tier, self.record_bytes
        if len(self._buffer) != self._extent_bytes(size):
            buffer = aligned_bytes(self._extent_bytes(size), PAGE)
            buffer[:] = 0
            tier[words.BUFFER], self._buffer = address(buffer), buffer
        is_free = (self.extents[:, LIVE] == 0) & (self.extents[:, RECORD_BYTES] == size)
        number = int(is_free.argmax()) if is_free.any() else self._add_extent()
        self.extents[number, GENERATION] += 1
        self.extents[number, [HAS_STATE, IS_STUCK, IS_HOLE]] = 1, 0, 0
        tier[words.OPEN], tier[words.FILLED] = number, 0

    def _add_extent(self) -> int:
        size, most = self.record_bytes, words.ON_DISK >> self._bits
        if size not in self._files:
            self._files[size] = RowFile(self._folder)
        file, is_unused = self._files[size], self.extents[:, RECORD_BYTES] == 0
        number = int(is_unused.argmax()) if is_unused.any() else len(self.extents)
        if number >= most:
            raise DiskError(f"{file.path} is full at 2**31 records; spread the table over shards")
        if number == len(self.extents):
            more = np.zeros((min(number // 4 + 4, most - number), words.EXTENT_WORDS), np.int64)
            extents = np.concatenate([self.extents, more])
            self._tier[words.EXTENTS], self.extents = address(extents), extents
        file.end += self._extent_bytes(size)
        place = file.descriptor, file.end - self._extent_bytes(size), size
        self.extents[number, [DESCRIPTOR, OFFSET, RECORD_BYTES]] = place
        return number

    def emptiest(self, waste: float) -> int | None:
        """The extent to compact, if written ones have so much more room than live records."""
        live = self.extents[:, LIVE] * (self.extents[:, IS_STUCK] == 0)
        live[self._tier[words.OPEN] :][: self._tier[words.OPEN] >= 0] = 0
        if (np.count_nonzero(live) - 2) * self.records <= (1 + waste) * live.sum():
            return None
        return int(np.where(live, live, self.records + 1).argmin())

    def place_of(self, number: int) -> tuple[RowFile, Block, int]:
        """For reading an extent: its file, room for it, and its position."""
        size, position = self.extents[number, [RECORD_BYTES, OFFSET]].tolist()
        return self._files[size], aligned_bytes(self._extent_bytes(size), PAGE), position

    def free_space(self) -> None:
        """That of free extents, and the files of an earlier optimizer once they are empty."""
        self._require_own()
        is_free = self.extents[:, LIVE] == 0
        is_free[self._tier[words.OPEN] :][: self._tier[words.OPEN] >= 0] = False
        for size, file in list(self._files.items()):
            is_own = self.extents[:, RECORD_BYTES] == size
            if size != self.record_bytes and is_free[is_own].all() and len(self._files) > 1:
                self.extents[is_own, RECORD_BYTES] = 0
                del self._files[size]
                continue
            holes, length = (
                np.flatnonzero(is_own & is_free)[_SPARE_EXTENTS:],
                self._extent_bytes(size),
            )
            holes = holes[np.argsort(self.extents[holes, OFFSET])]
            # Neighbours go together, since only whole pages can be given back.
            gaps = np.flatnonzero(np.diff(self.extents[holes, OFFSET]) != length) + 1
            for run in np.split(holes, gaps) if not self.extents[holes, IS_HOLE].all() else ():
                if not self.extents[run, IS_HOLE].all():
                    file.free(int(self.extents[run[0], OFFSET]), length * len(run))
                    self.extents[run, IS_HOLE] = 1
