"""One step of a commit on one shard: the contributions, their sum, and applying it."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from ...core.checks import check_float, check_int
from ...core.errors import CommitError, GradientError, InvalidArgumentError
from ...core.limits import MAX_IDS_PER_CALL, MAX_NAME_LENGTH, MAX_WORLD_SIZE
from ...core.memory.headroom import reports_out_of_memory
from ...core.native.arrays import Floats, Words, address, packed
from ...core.process.locks import locked
from ..disk.fetching import bring
from ..disk.storage import TieredStorage
from ..gradients import GradientBuffer
from ..kernels.disk.slots import WRITE
from ..kernels.merging import merge_ranks
from ..kernels.summing import add_single_ids, scale
from ..local import row_access
from ..local.storage import Storage
from ..local.table import ShardTable
from ..local.updates import Update, UpdatePlan, Writable, plan_for, rates_of
from ..protocol.messages import Count, Frames, Request, array_in
from ..remembered import Remembered
from ..threads import run_tasks, threads_for

ABSENT = -1
FindTable = Callable[[str], ShardTable]
_Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e9)]


class Terms(NamedTuple):
    """What all ranks must agree on."""

    world: int
    divisor: float
    tables: list[str]
    rates: list[float]

    def difference(self, other: "Terms") -> tuple[str, str]:
        """How each side reads, in the first field where they differ."""
        if self.tables != other.tables:
            return f"{len(self.tables)} tables", f"another {len(other.tables)}"
        pairs = [("world", self.world, other.world), ("divisor", self.divisor, other.divisor)]
        pairs += [("lr", a, b) for a, b in zip(self.rates, other.rates, strict=True)]
        return next((f"{name}={a}", f"{name}={b}") for name, a, b in pairs if a != b)


def check_divisor(divisor: object) -> float:
    if check_float("divisor", divisor) < 1e-30:
        raise InvalidArgumentError(f"divisor must be above 0, got {divisor!r}")
    return float(divisor)  # type: ignore[arg-type]


class InSession(msgspec.Struct):
    session: Annotated[str, msgspec.Meta(min_length=1, max_length=4 * MAX_NAME_LENGTH)]


class AtStep(InSession):
    step: int


class FromRank(AtStep, kw_only=True):
    rank: int
    world: Annotated[int, msgspec.Meta(ge=1, le=MAX_WORLD_SIZE)]
    coordinator: str = ""  # shard 0's address, in a request to any other shard

    def __post_init__(self) -> None:
        check_int("rank", self.rank, 0, self.world - 1)


class Offer(FromRank, kw_only=True):
    """The fields of a `contribute` request. Each list has an entry for each table."""

    step: Count
    divisor: float
    tables: list[str]
    rates: list[float]
    epochs: list[int]
    counts: list[Annotated[int, msgspec.Meta(ge=ABSENT, le=MAX_IDS_PER_CALL)]]  # of ids
    owner: str = ""
    sharded: bool = False
    digest: int = 0  # of the contribution to all shards, by which a repeat is known
    fault: str = ""  # why the rank's own gradient is unusable
    skip: bool = False  # the step is to count as done and change nothing
    # For metrics only; see `Pace.report`.
    waited: _Seconds = 0.0
    progress_ago: _Seconds | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        lists = self.tables, set(self.tables), self.rates, self.counts, self.epochs
        if not self.tables or len(set(map(len, lists))) > 1:
            raise InvalidArgumentError("a commit needs distinct tables, each with a rate and count")
        for rate in set(self.rates):
            check_float("lr", rate)
        check_divisor(self.divisor)


def occurrences_in(frames: Frames, count: int) -> Words:
    """A copy of the third frame, in which a table that counts gets a number for each id."""
    occurrences: Words = array_in(frames, 2, np.int64, count).copy()
    if count and not 0 <= occurrences.min() <= occurrences.max() < 2**40:
        raise InvalidArgumentError("each id's number of occurrences must be from 0 to below 2**40")
    return occurrences


class Contribution:
    """One rank's part of a step. The arrays hold the ids and sums of all its tables."""

    def __init__(self, offer: Offer, frames: Frames, find: FindTable) -> None:
        self.arrived = time.monotonic()
        self.waited, self.progress_ago = offer.waited, offer.progress_ago
        self.rank, self.epochs, self.counts = offer.rank, offer.epochs, offer.counts
        self.digest, self.fault, self.skip = offer.digest, offer.fault, offer.skip
        self.terms = Terms(offer.world, offer.divisor, offer.tables, offer.rates)
        self.tables = [find(uid) for uid in offer.tables]
        sizes = [max(count, 0) for count in offer.counts]
        floats = sum(size * table.dim for size, table in zip(sizes, self.tables, strict=True))
        self.ids: Words = array_in(frames, 0, np.int64, sum(sizes))
        self.sums: Floats = array_in(frames, 1, np.float32, floats)
        counted = sum(n for n, table in zip(sizes, self.tables, strict=True) if table.is_counted)
        self.occurrences = occurrences_in(frames, counted) if counted else None

    def repeats(self, other: "Contribution") -> bool:
        return (self.terms, self.counts, self.digest) == (other.terms, other.counts, other.digest)


class Workspace:
    """What a session keeps from one step to the next."""

    def __init__(self) -> None:
        self.buffers: dict[str, GradientBuffer] = {}
        self._plan: Remembered[UpdatePlan] = Remembered()

    def plan(self, updates: list[Update]) -> UpdatePlan:
        return self._plan.get(lambda: plan_for(updates), [each[:2] for each in updates])


class Step:
    def __init__(self, first: Contribution, workspace: Workspace) -> None:
        self.first, self._workspace = first, workspace
        self.contributions: dict[int, Contribution] = {}
        self.waiters: list[Request] = []
        self.is_prepared = False
        self._updates: list[tuple[Update, Storage]] = []
        self._promises: list[tuple[Writable, Storage, int]] = []

    @property
    def missing(self) -> list[int]:
        return [rank for rank in range(self.first.terms.world) if rank not in self.contributions]

    @property
    def digest(self) -> int:
        """Equal on all shards, unless they took different versions of a contribution."""
        return (
            sum((2 * rank + 1) * each.digest for rank, each in self.contributions.items()) % 2**62
        )

    @reports_out_of_memory
    def prepare(self, *, reserve: bool) -> None:
        """Sum the contributions. With `reserve`, `apply` cannot fail."""
        ordered = [self.contributions[rank] for rank in sorted(self.contributions)]
        if not any(each.skip for each in ordered):
            self._check(ordered)
            self._merge(ordered, self._workspace.buffers)
        for update, storage in self._updates:
            update.gradient.require_finite(update.table.name)
            if reserve:
                with update.table.lock:
                    storage.reserve(len(update.gradient))
                    storage.promise(len(update.gradient))
                self._promises.append((update.table, storage, len(update.gradient)))
        if reserve:
            self._hold_in_memory()
            self._workspace.plan([update for update, _ in self._updates]).compile()
        self.is_prepared = True

    def _hold_in_memory(self) -> None:
        tiered = [(each, own) for each, own in self._updates if isinstance(own, TieredStorage)]
        with locked(update.table for update, _ in tiered):
            for update, storage in tiered:
                storage.holds[self] = update.gradient.ids
            cold = [own for _, own in tiered if own.is_tiered]
            bring([(own, row_access.find(own.view, own.holds[self])) for own in cold], WRITE)

    def apply(self) -> None:
        with locked(update.table for update, _ in self._updates):
            is_prepared = bool(self._promises)
            self._free_promises()
            # Rows that were replaced since then have nothing to do with this step.
            updates = [each for each, storage in self._updates if each.table.storage is storage]
            self._workspace.plan(updates).apply(rates_of(updates), is_prepared)

    def release(self) -> None:
        self._free_promises()
        for update, _ in self._updates:
            update.gradient.clear()

    def _free_promises(self) -> None:
        while self._promises:
            table, storage, rows = self._promises.pop()
            with table.lock:
                storage.promise(-rows)
                if isinstance(storage, TieredStorage):
                    storage.holds.pop(self, None)

    def _check(self, ordered: list[Contribution]) -> None:
        for each in ordered:
            if each.fault:
                raise GradientError(f"on rank {each.rank}, {each.fault}")
            for table, seen, count in zip(self.first.tables, each.epochs, each.counts, strict=True):
                if seen != table.epoch and count != ABSENT:
                    raise CommitError(
                        f"rank {each.rank}'s gradient predates the load of table {table.name!r}"
                    )

    def _merge(self, ordered: list[Contribution], buffers: dict[str, GradientBuffer]) -> None:
        terms, tables = self.first.terms, self.first.tables
        counts = np.array([each.counts for each in ordered], np.int64).T
        dims, sizes = np.array([[table.dim] for table in tables], np.int64), np.maximum(counts, 0)
        ids = np.array([address(each.ids) for each in ordered]) + 8 * (sizes.cumsum(0) - sizes)
        floats = (sizes * dims).cumsum(0) - sizes * dims
        sums = np.array([address(each.sums) for each in ordered]) + 4 * floats
        counted = sizes * np.array([[table.is_counted] for table in tables])
        occurrences = np.array([address(each.occurrences) for each in ordered])
        occurrences = occurrences + 8 * (counted.cumsum(0) - counted)
        present, totals = np.flatnonzero((counts != ABSENT).any(axis=1)), sizes.sum(axis=1).tolist()
        for name in buffers.keys() - terms.tables:
            del buffers[name]
        for place in present.tolist():
            name, table = terms.tables[place], tables[place]
            if name not in buffers:
                buffers[name] = GradientBuffer(table.dim, table.is_counted)
            self._updates.append((Update(table, buffers[name], terms.rates[place]), table.storage))
            buffers[name].make_room(totals[place])
        parts = np.ascontiguousarray(np.stack([ids, sums, sizes, occurrences], axis=-1)[present])
        by = np.array([terms.divisor], np.float32)
        threads = min(threads_for(sum(totals), int(dims.max())), len(present))
        work = address(parts), address(by), scale(True)
        # The kernel finds the rows too, and a view does not keep the index of a table on disk.
        tiered = [each.table for each, _ in self._updates if each.table.is_tiered]
        with locked(tiered) if tiered else nullcontext():
            filled = [(each.gradient, storage.view) for each, storage in self._updates]
            jobs = packed(
                word
                for buffer, view in filled
                for word in (buffer.address, view.address, add_single_ids(view.dim))
            )
            run_tasks(merge_ranks, threads, len(present), len(ordered), jobs.address, *work)
