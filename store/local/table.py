"""One shard's rows of a table, in this process's memory. Any thread may call any method.

A method that runs out of memory has changed nothing.
"""

import dataclasses
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...core.errors import InvalidArgumentError
from ...core.memory.allocator import Allocator
from ...core.memory.headroom import reports_out_of_memory
from ...core.native.arrays import Floats, Words
from ...core.process.locks import fork_safe_lock
from ..contents import OptimizerState, check_rows, refuse_other_state, with_hit_rate
from ..disk.storage import TieredStorage
from ..gradients import merged
from ..kernels import layout
from ..lookups import THIS_PROCESS, RowSource
from ..options import OptimizerSettings, TableOptions
from ..remembered import forget_all
from .retention import Retention
from .row_access import (
    claim_room,
    counts_of,
    erase,
    evict_excess,
    find,
    live_rows,
    put,
    set_counts,
    write,
)
from .storage import Storage, View
from .updates import Update, apply_updates
from .usage import start_usage

# Long jobs go in pieces of about this size, so that their scratch memory stays small.
_PIECE_BYTES = 16 << 20


class RowUsage(NamedTuple):
    """Each row's usage record as `Retention.portable` gives it, or none if the table keeps none."""

    ids: Words
    records: Floats
    has_counts: bool


class ShardTable:
    source: RowSource = THIS_PROCESS
    is_served = False

    def __init__(
        self,
        name: str,
        options: TableOptions,
        optimizer: OptimizerSettings,
        memory: Allocator,
        shard: tuple[int, int],
    ) -> None:
        self.name, self.dim, self.optimizer = name, options.dim, optimizer
        self.cache_rows, self.is_counted = options.cache_rows, options.count
        self.lock = fork_safe_lock()
        self.retention, self.shard, self.is_tiered = Retention(options), shard, bool(options.disk)
        self.storage = self._new_storage(options, optimizer.state_width(self.dim), memory)
        # Counts writes other than optimizer steps. Every shard gets each of them, so a copy that
        # finds unequal counts knows that one is under way.
        self.edits = 0
        # Counts the times that all rows were replaced.
        self.epoch = 0

    def _new_storage(self, options: TableOptions, state_width: int, memory: Allocator) -> Storage:
        if options.disk is None:
            return Storage(options, state_width, memory, self.shard)
        if options.disk is True:
            raise InvalidArgumentError(
                "disk=True is for a server that was started with --disk-dir; name a folder"
            )
        storage = TieredStorage(options, state_width, self.shard)
        storage.lock = self.lock
        return storage

    @property
    def view(self) -> View:
        return self.storage.view

    def readable_view(self) -> View:
        return self.storage.view

    @property
    def options(self) -> TableOptions:
        return self.view.options

    def __len__(self) -> int:
        with self.lock:
            return len(self.storage)

    def stats(self) -> dict[str, Any]:
        with self.lock:
            stats = {
                "rows": len(self.storage),
                "dim": self.dim,
                "bytes": self.storage.used_bytes,
                "optimizer": self.optimizer.name,
                "steps": self.storage.steps,
                **{name: int(self.storage.header[word]) for name, word in layout.COUNTERS.items()},
            }
            if isinstance(self.storage, TieredStorage):
                stats["disk"] = with_hit_rate(self.storage.disk_stats())
            return stats

    @reports_out_of_memory
    def contains(self, ids: Words) -> NDArray[np.bool_]:
        with self.lock:
            found: NDArray[np.bool_] = find(self.view, ids) != layout.ABSENT
        return found.reshape(ids.shape)

    def counts(self, ids: Words) -> Words:
        return counts_of(self.view, find(self.view, ids))

    def storage_to_sample(self) -> Storage:
        return self.storage

    @reports_out_of_memory
    def update(
        self,
        ids: Words,
        gradients: Floats,
        lr: float | None = None,
        occurrences: Words | None = None,
    ) -> dict[str, float]:
        started = time.perf_counter()
        with merged(ids, gradients, self.is_counted, occurrences) as gradient:
            apply_updates([Update(self, gradient, lr)])
        return {"server_backend": time.perf_counter() - started}

    @reports_out_of_memory
    def put(self, ids: Words, rows: Floats, pin: bool = False, keep_state: bool = False) -> None:
        check_rows(self.name, "rows", ids, rows, self.dim)
        with self.lock:
            self.edits += 1
            ids = claim_room(self.storage, ids)
            if pin and not self.storage.has_usage:
                start_usage(self.storage)
            put(self.storage, ids, rows, pin, keep_state)
            self.storage.trim()

    def erase(self, ids: Words) -> int:
        with self.lock:
            self.edits += 1
            count = erase(self.storage, ids)
            self.storage.trim()
            return count

    @reports_out_of_memory
    def record(self, ids: Words, counts: Floats) -> None:
        with self.lock:
            self.edits += 1
            self.retention.record(self.storage, ids, counts)

    @reports_out_of_memory
    def shrink(self, decay: float, min_score: float | None, max_idle_steps: int | None) -> int:
        with self.lock:
            self.edits += 1
            count = self.retention.shrink(self.storage, decay, min_score, max_idle_steps)
            self.storage.trim()
            return count

    @reports_out_of_memory
    def usage(self) -> RowUsage:
        with self.lock:
            if not self.storage.has_usage:
                return RowUsage(np.empty(0, np.int64), np.empty((0, 4), np.float32), False)
            return RowUsage(*self._sorted(layout.USAGE), self.retention.has_counts)

    @reports_out_of_memory
    def load_usage(self, usage: RowUsage) -> None:
        check_rows(self.name, "records", usage.ids, usage.records, 4, finite=False)
        with self.lock:
            if len(usage.ids):
                self.retention.restore(self.storage, usage.ids, usage.records)
            self.retention.has_counts |= usage.has_counts
            evict_excess(self.storage)

    @reports_out_of_memory
    def scan(self, start: int, size: int, plane: int = layout.WEIGHTS) -> tuple[Words, Floats, int]:
        """Up to `size` rows from position `start` on, and the position to go on from."""
        with self.lock:
            ids, rows = live_rows(self.view, start, min(size, len(self.storage)))
            following = int(rows[-1]) + 1 if len(rows) else start
            return ids, self._gather(plane, rows), following

    def blocks(self, size: int) -> Iterator[tuple[Words, Floats]]:
        """All ids and rows, in the order that is quickest to read. The caller holds the lock."""
        storage = self.storage
        for rows in storage.all_rows(size):
            ids = np.ascontiguousarray(storage.tags_of(rows)["id"])
            values = storage.gather(layout.WEIGHTS, rows)
            for first in range(0, len(ids), size):
                yield ids[first : first + size], values[first : first + size]

    @reports_out_of_memory
    def items(self) -> tuple[Words, Floats]:
        return self._sorted(layout.WEIGHTS)

    @reports_out_of_memory
    def replace(self, ids: Words, rows: Floats, seed: int) -> None:
        """Keep exactly these rows. As in torch, all else about a row that stays is kept."""
        check_rows(self.name, "rows", ids, rows, self.dim)
        with self.lock:
            old = self.storage
            options = dataclasses.replace(self.options, seed=seed)
            new = self._new_storage(options, old.view.state_width, old.allocate)
            for counter in (
                layout.OPTIMIZER_STEPS,
                layout.LIFETIME_STEPS,
                *layout.COUNTERS.values(),
            ):
                new.header[counter] = old.header[counter]
            new.reserve(len(ids))
            piece = _PIECE_BYTES // old.view.row_bytes
            for start in range(0, len(ids), piece):
                some = claim_room(new, ids[start : start + piece])
                before = find(old.view, some)
                write(new, some, rows[start : start + piece], old.gather(layout.STATE, before))
                if self.is_counted:
                    set_counts(new, some, counts_of(old.view, before))
            if old.has_usage:
                self.retention.restore(new, *self._sorted(layout.USAGE))
            evict_excess(new)
            new.trim()
            admission = self.retention.admission
            if admission and old.frozen:  # steps on the new rows would not tell those of a change
                admission = admission.copy()
            forget_all()
            self.retention.admission = admission
            self.storage, self.epoch = new, self.epoch + 1
            old.abandon()

    def adopt(self, other: "ShardTable") -> None:
        """Take over the contents of a newly built table, which must not be used afterwards."""
        with self.lock:
            old, same_kind = self.storage, other.optimizer.name == self.optimizer.name
            for counter in layout.COUNTERS.values():
                other.storage.header[counter] = old.header[counter]
            forget_all()
            other.storage.lock = self.lock
            vars(self).update(
                storage=other.storage,
                retention=other.retention,
                optimizer=self.optimizer if same_kind else other.optimizer,
                epoch=self.epoch + 1,
                edits=0,
            )
            old.abandon()

    @reports_out_of_memory
    def configure(self, optimizer: OptimizerSettings, reset_state: bool = False) -> None:
        with self.lock:
            if not reset_state:
                self.check_configurable(optimizer.name)
            if reset_state or optimizer.name != self.optimizer.name:
                self.storage.reset_state(optimizer.state_width(self.dim))
            forget_all()
            self.optimizer = optimizer
            forget_all()  # a stepper looks at it without the lock

    @property
    def optimizer_steps(self) -> int:
        return int(self.storage.header[layout.OPTIMIZER_STEPS])

    def check_configurable(self, optimizer: str) -> None:
        refuse_other_state(self.name, self.optimizer.name, self.optimizer_steps, optimizer)

    @reports_out_of_memory
    def optimizer_state(self) -> OptimizerState:
        with self.lock:
            steps = self.optimizer_steps
            if self.view.state_width == 0:
                return OptimizerState(np.empty(0, np.int64), np.empty((0, 0), np.float32), steps)
            return OptimizerState(*self._sorted(layout.STATE), steps)

    @reports_out_of_memory
    def load_optimizer_state(self, state: OptimizerState) -> None:
        """Other rows get fresh state, and an id with no row gets one."""
        with self.lock:
            width = self.view.state_width
            check_rows(self.name, "state", state.ids, state.values, width, finite=False)
            ids = claim_room(self.storage, state.ids)
            surplus = self.retention.surplus_after_loading(self.storage, ids)
            self.storage.reset_state(width)
            write(self.storage, ids, None, state.values)
            self.storage.header[layout.OPTIMIZER_STEPS] = state.steps
            if len(surplus):
                erase(self.storage, surplus)
            evict_excess(self.storage)
            self.storage.trim()

    def _sorted(self, plane: int) -> tuple[Words, Floats]:
        with self.lock:
            ids, rows = live_rows(self.view, 0, len(self.storage))
            order = np.argsort(ids)
            return ids[order], self._gather(plane, rows[order])

    def _gather(self, plane: int, rows: Words) -> Floats:
        if plane == layout.USAGE:
            return self.retention.portable(self.storage, rows)
        return self.storage.gather(plane, rows)
