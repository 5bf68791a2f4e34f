"""Turns one shard's tables, as they were at one moment, into pieces."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

import msgspec
import numpy as np

from ...core.errors import CheckpointError, InvalidArgumentError
from ...core.process.locks import locked
from ..local.frozen import Batch, FrozenRows
from ..local.journal import Mark, are_changes_known
from ..local.table import ShardTable
from ..options import flat_options
from ..protocol import safetensors_codec as tensor_bytes
from ..protocol.safetensors_codec import Tensors
from .pieces import TableFacts

# Steps on a table on disk hold its lock nearly all the time.
_TURN_PER_WAIT, _MOST_BATCHES_IN_A_TURN = 0.3, 16


class Moment(msgspec.Struct):
    """A table on one shard when it was frozen."""

    mark: Mark
    # Changes are known from this sequence on.
    oldest: int
    facts: TableFacts
    edits: int
    bytes: int


def facts_of(table: ShardTable) -> TableFacts:
    return TableFacts(
        options=flat_options(table.options.in_memory(), table.optimizer),
        rows=len(table.storage),
        steps=table.storage.steps,
        optimizer_steps=table.optimizer_steps,
        has_usage=table.storage.has_usage,
        has_counts=table.retention.has_counts,
        shards=table.shard[1],
    )


class _FrozenTable:
    def __init__(self, table: ShardTable, weights_only: bool) -> None:
        storage, self.lock, self._name = table.storage, table.lock, table.name
        mark, self._erasures = storage.mark(), storage.journal.erasures()
        size = len(storage) * table.view.row_bytes
        self.moment = Moment(mark, self._erasures.oldest, facts_of(table), table.edits, size)
        self.rows = FrozenRows(storage, table.retention.admission, weights_only)
        self._clock, self._given, self.seconds_locked = storage.clock(), 0, 0.0
        self._since: Mark | None = None

    def choose(self, since: Mark | None) -> None:
        if since is not None:
            if not are_changes_known(since, self.moment.mark, self.moment.oldest):
                raise InvalidArgumentError(f"the changes of {self._name!r} since then are unknown")
            self._since, self.rows.since = since, since.sequence

    def first_piece(self) -> Tensors:
        """Erased ids and admission counts, which come before the rows."""
        piece: Tensors = {}
        since, steps = self._since, self.moment.mark.steps
        if since is not None and len(erased := self._erasures.since(since)):
            piece["erased"] = erased
        if since is None or since.steps != steps:
            found = self.rows.take_sightings(None if since is None else since.steps, steps)
            if found is not None and len(found[0]):
                piece.update(sighted=found[0], sightings=found[1])
        return piece

    def next_piece(self, size: int) -> Tensors | None:
        """It may be empty."""
        rows = self.rows
        if self._since == self.moment.mark:
            return None
        if not rows.has_batch and not rows.is_finished:
            with self._turn() as until:
                rows.batch_bytes = size
                for _ in range(_MOST_BATCHES_IN_A_TURN):
                    rows.read_on()
                    if rows.is_finished or time.perf_counter() > until:
                        break
        if (batch := rows.take_batch()) is not None:
            self._given += len(batch)
            return self._piece_of(batch) if len(batch) else {}
        if not rows.is_finished:
            return {}
        if self._since is None and self._given != self.moment.facts.rows:
            raise CheckpointError(
                f"{self._given:,} rows of table {self._name!r} were found in place of "
                f"{self.moment.facts.rows:,}"
            )
        return None

    def close(self) -> None:
        with nullcontext() if self.rows.is_finished else self.lock:
            self.rows.close()

    @contextmanager
    def _turn(self) -> Iterator[float]:
        """Holds the lock, and yields until when it should. A long wait earns a longer turn."""
        asked = time.perf_counter()
        with self.lock:
            began = time.perf_counter()
            yield began + _TURN_PER_WAIT * (began - asked)
            self.seconds_locked += time.perf_counter() - began

    def _piece_of(self, batch: Batch) -> Tensors:
        size = len(batch)
        piece: Tensors = {"ids": batch.ids[:size], "rows": batch.weights[:size]}
        if batch.counts is not None:
            piece["occurrences"] = batch.counts[:size]
        if not self.rows.weights_only:
            piece["state"] = batch.state[:size]
            if batch.usage is None:
                piece["last_steps"] = self._clock.steps_at(batch.versions[:size]).astype(np.uint32)
            else:
                usage = batch.usage[:size]
                piece["last_steps"] = usage["last_step"].copy()
                if self.moment.facts.has_usage:
                    piece["counts"] = np.stack([usage["shows"], usage["clicks"]], axis=1)
                    piece["uses"] = usage["uses"].copy()
        if self._since is not None:
            # Writers keep each row that they touch, and an evicted one counts as changed.
            first = self._since.sequence + 1
            span = min(self.rows.storage.sequence + 1 - first, 0xFFFFFFFF)
            is_changed = batch.versions[:size] - np.uint32(first & 0xFFFFFFFF) < np.uint32(span)
            if not is_changed.all():
                return (
                    {n: each[is_changed] for n, each in piece.items()} if is_changed.any() else {}
                )
        return piece


class FrozenTables:
    """Call `start`, `choose`, then `read` while `has_more`, and in any case `close`."""

    def __init__(self) -> None:
        self._tables: list[_FrozenTable] = []
        # By their numbers: those whose first piece is due, and those whose rows are.
        self._unbegun: list[int] = []
        self._unfinished: list[int] = []
        self._is_chosen, self._reading = False, threading.Lock()

    def start(self, tables: Sequence[ShardTable], weights_only: bool) -> list[Moment]:
        with locked(tables):
            self._tables = [_FrozenTable(table, weights_only) for table in tables]
            for each in self._tables:
                each.rows.start()
        return [each.moment for each in self._tables]

    def choose(self, since: Sequence[Mark | None]) -> None:
        """For each table, the mark whose changes are wanted, or None for all rows."""
        with self._reading:
            if self._is_chosen or len(since) != len(self._tables):
                raise InvalidArgumentError("only a copy's first read has marks, one for each table")
            self._is_chosen = True
            for table, mark in zip(self._tables, since, strict=True):
                table.choose(mark)
            numbers = range(len(since))
            self._unbegun, self._unfinished = list(numbers), list(numbers)

    @property
    def has_more(self) -> bool:
        return bool(self._unfinished)

    @property
    def seconds_locked(self) -> float:
        """For how long its reads have kept writers waiting so far."""
        return sum(each.seconds_locked for each in self._tables)

    @property
    def steps(self) -> int:
        """It rises for as long as the tables are trained."""
        return sum(each.rows.storage.steps for each in self._tables)

    def read(self, size: int) -> list[tuple[int, Tensors]]:
        """Pieces of about `size` bytes in all, or none, each with its table's number."""
        pieces, room = [], size
        with self._reading:
            if not self._is_chosen:
                raise InvalidArgumentError("a copy's first read must have marks")
            while self._unfinished and room > size // 2:
                number, piece = self._next_piece(size)
                if piece is None:
                    self._unfinished.remove(number)
                    self._tables[number].close()
                elif piece:
                    pieces.append((number, piece))
                    room -= tensor_bytes.size_of(piece)
                elif self._tables[number].moment.bytes > size:
                    break  # a long search must not hold up the server
        return pieces

    def close(self) -> None:
        for each in self._tables:
            each.close()

    def _next_piece(self, size: int) -> tuple[int, Tensors | None]:
        tables = self._tables
        if self._unbegun:
            number = self._unbegun.pop(0)
            return number, tables[number].first_piece()
        # What writers have kept goes first, since it takes memory.
        kept = (number for number in self._unfinished if tables[number].rows.has_batch)
        number = next(kept, self._unfinished[0])
        return number, tables[number].next_piece(size)
