"""A storage's rows as they were at one moment, while it goes on changing.

Nothing is copied at first. Each writer tells of the rows that it is about to change, and those are
copied then, unless the reader has had them. Whatever goes wrong with that fails the reader, and
never the writer. Callers hold the table's lock.
"""

import functools
import os
from collections import deque
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec

import numpy as np

from ...core.errors import CheckpointError
from ...core.memory.headroom import require_memory
from ...core.native.arrays import Words, address, packed
from ..contents import ROW_DTYPES
from ..kernels import freezing, layout
from ..kernels.copying import EVERY_ROW
from .storage import Storage
from .usage import USAGE, AdmissionCounter, FrozenCounter, Sightings, Usage, read_usage

P = ParamSpec("P")

_FIRST_BATCH_BYTES, _BATCHES_PER_MEMORY_CHECK = 1 << 20, 8
# A write to the usage records of more than one row in so many copies all of those, and no rows.
_ROWS_PER_USAGE_WRITE = 8
_USAGE_AT_ONCE = 1 << 16
_NOT_KEPT = "the old values of rows that changed could not be kept: {}"

# Those that writers must still tell.
frozen_now: "set[FrozenRows]" = set()


class Batch:
    """Copies of rows. The arrays' first `len` entries are filled."""

    def __init__(self, frozen: "FrozenRows", room: int) -> None:
        view, whole = frozen.storage.view, not frozen.weights_only
        self.rows, self.ids = np.empty(room, np.int64), np.empty(room, np.int64)
        self.versions = np.empty(room, np.uint32)
        self.weights = np.empty((room, view.dim), ROW_DTYPES[view.options.dtype])
        self.state = np.empty((room, view.state_width * whole), np.float32)
        has_usage = whole and (frozen.storage.has_usage or frozen.kept_usage is not None)
        self.usage = np.empty(room, USAGE) if has_usage else None
        self.counts = np.empty(room, np.int64) if view.options.count else None
        state = self.state if self.state.size else None
        arrays = self.rows, self.ids, self.versions, self.weights, state, self.usage, self.counts
        source = address(frozen.bits), frozen.used_rows, address(frozen.kept_usage)
        self.words = packed([0, 0, room, *source, *map(address, arrays)])
        self.address = self.words.address

    def __len__(self) -> int:
        size: int = self.words[freezing.SIZE]
        return size

    @property
    def room(self) -> int:
        room: int = self.words[freezing.ROOM] - self.words[freezing.SIZE]
        return room


def _for_writers(
    method: Callable[Concatenate["FrozenRows", P], None],
) -> Callable[Concatenate["FrozenRows", P], None]:
    @functools.wraps(method)
    def guarded(self: "FrozenRows", /, *arguments: P.args, **options: P.kwargs) -> None:
        try:
            method(self, *arguments, **options)
        except Exception as error:
            self.close(_NOT_KEPT.format(error))

    return guarded


class FrozenRows:
    """Call `start`, then `read_on` and `take_batch` to the end, and in any case `close`."""

    def __init__(
        self, storage: Storage, admission: AdmissionCounter | None, weights_only: bool
    ) -> None:
        self.storage, self.weights_only = storage, weights_only
        self.used_rows = int(storage.header[layout.USED_ROWS])
        self.bits = np.zeros(self.used_rows // 64 + 1, np.int64)
        self.kept_usage: Usage | None = None
        # The reader sets these. Rows that have not changed after `since` may come all the same.
        self.since, self.batch_bytes = EVERY_ROW, _FIRST_BATCH_BYTES
        self._counter = FrozenCounter(admission) if admission and not weights_only else None
        self._moment, self._erasures = storage.sequence, storage.erasures
        self._position: int | None = 0
        self.is_finished = False
        # The last one is being filled.
        self._batches: deque[Batch] = deque()
        self._filling = self._without_room = Batch(self, 0)
        self._failure: str | None = None

    def start(self) -> None:
        frozen_now.add(self)
        self.storage.frozen += (self,)

    def close(self, failure: str = "the copy was ended") -> None:
        self._failure = self._failure or failure
        self._stop_listening()
        self._batches, self._filling = deque(), self._without_room
        self._counter = self.kept_usage = None

    @property
    def has_batch(self) -> bool:
        return len(self._batches) > (not self.is_finished)

    def take_sightings(self, first_step: int | None, steps: int) -> Sightings | None:
        """Before any row is read. This needs no lock."""
        counter = self._counter
        found = None if counter is None else counter.since(first_step, steps)
        self._counter = None
        self._raise_failure()
        return found

    def read_on(self) -> None:
        """Look at the next few rows. At the end it `is_finished`."""
        self._check()
        if self._position is not None:
            self._advance()
        if self._position is None:
            self._complete()
            self._stop_listening()
            self.is_finished = True

    def take_batch(self) -> Batch | None:
        """One that nobody fills any more. This needs no lock."""
        batches = self._batches
        self._raise_failure()
        return batches.popleft() if len(batches) > (not self.is_finished) else None

    def before_step(self, gradient: int) -> None:
        """Takes a `GradientBuffer`'s address, once its rows have been found."""
        try:  # not `_for_writers`, since a small step would feel that call
            if (counter := self._counter) is not None:
                counter.before_step(gradient)
            view = self.storage.view
            start = freezing.copy_rows_of_step(view.address, self._filling.address, gradient, 0)
            while start != freezing.DONE:
                batch = self._open_batch()
                start = freezing.copy_rows_of_step(view.address, batch.address, gradient, start)
            if view.tier is not None:
                self._complete()
        except Exception as error:
            self.close(_NOT_KEPT.format(error))

    @_for_writers
    def before_write(self, rows: int, count: int) -> None:
        self._copy(rows, 0, count)

    def after_erasing(self, count: int) -> None:
        """For rows that `before_write` was told of."""
        self._erasures += count

    @_for_writers
    def after_eviction(self, victims: Words, erasures_before: int) -> None:
        """A write chooses its victims as it ends, and only the next one could reuse their rows.

        It may be repeated.
        """
        count = self.storage.erasures - erasures_before
        if self._erasures == erasures_before and count <= len(victims):
            rows = np.empty(count, np.int64)
            freezing.list_freed(self.storage.view.address, rows)
            self._copy(address(rows), address(victims), count)
            self._erasures += count

    @_for_writers
    def before_usage_write(self, rows: Words) -> None:
        if len(rows) > len(self.storage) // _ROWS_PER_USAGE_WRITE:
            self.keep_usage()
        elif self.kept_usage is None and not self.weights_only:
            self._copy(address(rows), 0, len(rows))

    @_for_writers
    def keep_usage(self) -> None:
        """Before most rows get new usage records, and with them new versions."""
        if self.kept_usage is not None or self.weights_only:
            return
        require_memory(self.used_rows * USAGE.itemsize, "a copy of the rows' usage")
        kept = np.empty(self.used_rows, USAGE)
        for start in range(0, self.used_rows, _USAGE_AT_ONCE):
            rows = np.arange(start, min(start + _USAGE_AT_ONCE, self.used_rows))
            kept[start : start + len(rows)] = read_usage(self.storage, rows)
        # This one reads the table's own records, so it must take no more rows.
        self._filling.words[freezing.ROOM] = len(self._filling)
        self.kept_usage = kept

    @_for_writers
    def before_reset(self) -> None:
        """The optimizer's state changes in every row."""
        if not self.weights_only:
            while self._position is not None:
                self._advance()
            self.bits[:] = -1  # the rest are not wanted, and their state would not fit a batch

    def _check(self) -> None:
        if self in frozen_now and self.storage.erasures != self._erasures:
            self.close("a write that erased rows was interrupted")
        self._raise_failure()

    def _raise_failure(self) -> None:
        if self._failure is not None:
            raise CheckpointError(self._failure)

    def _advance(self) -> None:
        assert self._position is not None
        wanted = self.since, self._moment, self.used_rows, self._position, self._batch_rows()
        rows, following = self.storage.changed_rows(*wanted)
        self._copy(address(rows), 0, len(rows))
        self._position = following

    def _copy(self, rows: int, ids: int, count: int) -> None:
        view = self.storage.view.address
        start = freezing.copy_rows(view, self._filling.address, rows, ids, 0, count)
        while start != freezing.DONE:
            start = freezing.copy_rows(view, self._open_batch().address, rows, ids, start, count)
        self._complete()

    def _open_batch(self) -> Batch:
        self._complete()  # in case of Ctrl-C, which then also stopped the write
        if not self._filling.room:
            if len(self._batches) % _BATCHES_PER_MEMORY_CHECK == _BATCHES_PER_MEMORY_CHECK - 1:
                require_memory(_BATCHES_PER_MEMORY_CHECK * self.batch_bytes, "keeping them")
            self._batches.append(batch := Batch(self, self._batch_rows()))
            self._filling = batch
        return self._filling

    def _batch_rows(self) -> int:
        return min(self.batch_bytes // self.storage.view.row_bytes, self.used_rows) + 1

    def _complete(self) -> None:
        """The kernel leaves out the weights and state of a table on disk."""
        batch = self._filling
        complete, size = batch.words[freezing.COMPLETE], batch.words[freezing.SIZE]
        if complete < size:
            arrays = batch.rows, batch.ids, batch.weights, batch.state
            tiered: Any = self.storage
            tiered.copy_rows(*(each[complete:size] for each in arrays))
            batch.words[freezing.COMPLETE] = size

    def _stop_listening(self) -> None:
        # One that `is_finished` is closed without the lock, while another may be starting.
        if self in self.storage.frozen:
            self.storage.frozen = tuple(each for each in self.storage.frozen if each is not self)
        frozen_now.discard(self)


def _after_fork() -> None:
    """Their readers have stayed in the parent."""
    for each in list(frozen_now):
        each.close()


os.register_at_fork(after_in_child=_after_fork)
