"""Builds a table from pieces, on one shard and beside the table that it is to replace."""

import dataclasses

import numpy as np

from ...core.checks import check_int
from ...core.limits import MAX_ROWS_PER_TABLE
from ...core.memory.headroom import reports_out_of_memory
from ...core.native.arrays import address
from ..contents import widened
from ..kernels import copying, layout
from ..kernels.rows import erase_rows
from ..local.journal import Mark
from ..local.row_access import evict_excess, reserve_for
from ..local.storage import MOST_IDLE_STEPS
from ..local.table import ShardTable
from ..local.usage import USAGE
from ..options import options_from
from ..protocol.safetensors_codec import Tensors
from .pieces import TableFacts, check_piece


class Restoration:
    """The target keeps its options, except for the seed and the kind of optimizer."""

    @reports_out_of_memory
    def __init__(self, target: ShardTable, facts: TableFacts) -> None:
        self._target, self._facts, self.is_finished = target, facts, False
        self._saved, optimizer = options_from(facts.options)
        check_int(f"the dim saved for {target.name!r}", self._saved.dim, target.dim, target.dim)
        options = dataclasses.replace(target.options, seed=self._saved.seed)
        memory, shards = target.storage.allocate, target.shard[1]
        self._new = ShardTable(target.name, options, optimizer, memory, target.shard)
        self._storage = storage = self._new.storage
        storage.lock = None  # it is filled without that, so no thread may compact it yet
        self._new.retention.has_counts = facts.has_counts
        storage.header[layout.LIFETIME_STEPS] = facts.steps
        storage.header[layout.OPTIMIZER_STEPS] = facts.optimizer_steps
        # Versions are made up as if every write had been a step, so they tell a row's age.
        self._span = min(facts.steps, MOST_IDLE_STEPS)
        if facts.has_usage and not storage.has_usage:
            storage.add_usage()
        storage.reserve(check_int("rows", facts.rows // shards, 0, MAX_ROWS_PER_TABLE))

    @reports_out_of_memory
    def add(self, piece: Tensors) -> None:
        """Several threads may add pieces that have no id in common."""
        check_piece(piece, self._saved, self._storage.view.state_width)
        with self._new.lock:
            view, facts = self._storage.view, self._facts
            self.is_finished = False
            if "erased" in piece:
                erase_rows(view.address, address(piece["erased"]), len(piece["erased"]))
            if "ids" in piece:
                self._set_rows(piece)
            if "sighted" in piece and (admission := self._new.retention.admission):
                exact = facts.shards == self._target.shard[1]
                admission.restore(piece["sighted"], piece["sightings"], facts.steps, exact)

    def finish(self) -> tuple[int, Mark]:
        """Returns the number of rows and the mark from before any eviction."""
        with self._new.lock:
            rows = len(self._storage)
            self._storage.header[layout.SEQUENCE] = 2 * self._span
            mark = self._storage.mark()
            evict_excess(self._storage)
            self._storage.trim()
            self.is_finished = True
        return rows, mark

    def install(self) -> None:
        self._target.adopt(self._new)

    def _set_rows(self, piece: Tensors) -> None:
        storage, ids, rows = self._storage, piece["ids"], piece["rows"]
        if storage.is_tiered or not storage.has_room(len(ids)):
            reserve_for(storage, ids)
        converts = self._saved.dtype != storage.view.options.dtype
        rows = widened(rows) if converts else rows
        idle = np.uint32(self._facts.steps & 0xFFFFFFFF) - piece["last_steps"]
        versions = 2 * (np.uint32(self._span) - np.minimum(idle, np.uint32(self._span)))
        usage = np.zeros(len(ids), USAGE) if storage.has_usage else None
        if usage is not None:
            usage["last_step"] = piece["last_steps"]
            if "uses" in piece:
                usage["shows"], usage["clicks"] = piece["counts"].T
                usage["uses"] = piece["uses"]
        counts = piece.get("occurrences") if storage.view.options.count else None
        weights, state = address(rows), address(piece["state"])
        copying.restore_rows(
            storage.view.address,
            address(ids),
            versions,
            weights,
            converts,
            state,
            address(usage),
            address(counts),
        )
