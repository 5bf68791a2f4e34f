"""What rows' versions alone cannot tell: which ids were erased, and which writes were steps."""

import secrets
from collections import deque
from typing import Annotated, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from ...core.native.arrays import Words
from ...core.process.locks import cached_attribute
from ..kernels import layout

_FEWEST_KEPT = 1 << 16
# What an entry costs beside its ids, counted in ids.
_ENTRY_COST = 32
_Word = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class Mark(NamedTuple):
    """A moment in the life of a table on one shard."""

    journal: _Word
    sequence: _Word
    steps: _Word


def are_changes_known(since: Mark, now: Mark, oldest: int) -> bool:
    """`oldest` is the sequence from which the journal has all erasures. Versions have 32 bits."""
    is_in_reach = oldest <= since.sequence <= now.sequence < since.sequence + 2**31
    return since.journal == now.journal and is_in_reach


class Erasures(NamedTuple):
    """A journal's contents at one moment: all ids that were erased after the sequence `oldest`."""

    oldest: int
    entries: tuple[tuple[int, Words], ...]

    def since(self, mark: Mark) -> Words:
        later = [ids for sequence, ids in self.entries if sequence > mark.sequence]
        return np.concatenate(later) if later else np.empty(0, np.int64)


class Journal:
    """Starts at the first mark, so that a table that is never saved keeps none.

    Kernels count erasures in the table's `header`. If one was not noted here, for want of memory or
    because of Ctrl-C, the counts differ, and the next copy is a full one.
    """

    def __init__(self, header: Words) -> None:
        self._key, self._header = secrets.randbits(62), header
        self._erased: deque[tuple[int, Words]] = deque()
        self._size = 0
        self._start: int | None = None
        self._noted = -1

    @property
    def _is_complete(self) -> bool:
        return self._noted == int(self._header[layout.ERASURES])

    def mark(self, sequence: int, steps: int) -> Mark:
        if not self._is_complete:
            self._start, self._erased, self._size = sequence, deque(), 0
            self._noted = int(self._header[layout.ERASURES])
        return Mark(self._key, sequence, steps)

    def erasures(self) -> Erasures:
        """Call it right after `mark`."""
        assert self._start is not None and self._is_complete
        return Erasures(self._start, tuple(self._erased))

    def note_erased(self, ids: Words, count: int) -> None:
        """The last write erased `count` rows. `ids` has them all, unless it is shorter than that.

        Forgets the oldest once a delta would save little over a full copy.
        """
        if self._start is None or not 0 < count <= ids.size:
            return
        try:
            self._erased.append((int(self._header[layout.SEQUENCE]), ids.flatten()))
        except MemoryError:
            return
        self._size += ids.size + _ENTRY_COST
        while self._size > max(int(self._header[layout.LIVE_ROWS]) // 2, _FEWEST_KEPT):
            self._start, oldest = self._erased.popleft()
            self._size -= oldest.size + _ENTRY_COST
        self._noted += count


class Clock:
    """Tells how many steps a table had taken when its rows got their versions.

    Each moment is (sequence, steps). `edits` has the start and end of each run of other writes.
    """

    def __init__(self, edits: list[tuple[int, int]], now: tuple[int, int]) -> None:
        self._moments = [*edits, now]

    @cached_attribute
    def _points(self) -> NDArray[np.float64]:
        sequence, steps = self._moments[0]
        return np.array([(0, steps - sequence // 2), *self._moments], np.float64).T.copy()

    def steps_at(self, versions: NDArray[np.uint32]) -> Words:
        now = self._moments[-1][0]
        written = now - (np.uint32(now & 0xFFFFFFFF) - versions).astype(np.int64)
        return np.asarray(np.rint(np.interp(written, *self._points)), np.int64)
