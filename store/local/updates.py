"""Runs the optimizers of several tables as one update: all of them change, or none."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from ...core.memory.headroom import reports_out_of_memory, with_one_reading
from ...core.native.arrays import packed, packed_doubles
from ...core.process.locks import Lockable, LockSet
from ...core.profiling import profiled
from ..disk.fetching import bring
from ..distinct_ids import parts_for
from ..gradients import GradientBuffer
from ..kernels import updating
from ..kernels.disk.slots import WRITE
from ..kernels.distinct import locate
from ..options import OptimizerSettings
from ..remembered import Remembered
from ..threads import run_tasks, threads_for
from .frozen import frozen_now
from .retention import Retention
from .storage import Storage


class Writable(Lockable, Protocol):
    name: str
    dim: int
    is_tiered: bool
    storage: Storage
    retention: Retention
    optimizer: OptimizerSettings


class Update(NamedTuple):
    table: Writable
    gradient: GradientBuffer
    lr: float | None


Updates: TypeAlias = Sequence[tuple[Writable, GradientBuffer, float | None]]


@functools.cache
def _load_kernels(retains: bool | None) -> None:
    """Compiling can fail, so it must not happen in one thread while another already updates."""
    found = packed([0] * updating.SURVEY_WORDS)
    updating.survey(0, 0, 0, found.address, False)
    run_tasks(updating.update, 1, 0, 0, 0, 0, 0, 1, 0, retains)


class _Jobs:
    """The kernels' arguments that stay the same while no table changes shape."""

    def __init__(self, tables: Sequence[Writable], gradients: Sequence[GradientBuffer]) -> None:
        words: list[int] = []
        optimizer = kind = None
        routine = options = 0
        self.retains: bool | None = None
        for table in tables:
            if table.optimizer is not optimizer or table.storage.view.kind != kind:
                optimizer = table.optimizer
                # They differ only if Ctrl-C fell into the middle of a change of optimizer.
                if table.storage.view.state_width != optimizer.state_width(table.dim):
                    table.storage.reset_state(optimizer.state_width(table.dim))
                kind, options = table.storage.view.kind, optimizer.values.address
                routine = updating.update_rows(optimizer.name, *kind)
            admission = table.retention.admission
            if admission or table.storage.view.max_rows is not None:
                self.retains = True
            words += routine, options, admission.address if admission else 0
        _load_kernels(self.retains)
        views = [table.storage.view for table in tables]
        self.bounded = [n for n, view in enumerate(views) if view.max_rows is not None]
        self.tiered = [n for n, table in enumerate(tables) if table.storage.is_tiered]
        self.sampled = [n for n, table in enumerate(tables) if table.storage.samplers]
        self._listed = packed([each.address for each in (*gradients, *views)] + words)  # type: ignore[attr-defined]
        count, start = len(tables), self._listed.address
        # The number of tables, and the addresses of their buffers and of their views.
        self.lists, self.jobs = (count, start, start + 8 * count), start + 16 * count


class UpdatePlan:
    """Tables with their gradients' buffers, ready for any number of updates.

    Each table may appear once. The caller keeps others away from the gradients.
    """

    def __init__(self, tables: Sequence[Writable], gradients: Sequence[GradientBuffer]) -> None:
        self.tables, self._gradients, self.locks = tables, gradients, LockSet(tables)
        self._dim = max([table.dim for table in tables], default=0)
        self._jobs: Remembered[_Jobs] = Remembered()

    def has_gradients(self) -> bool:
        return any(gradient.recorded for gradient in self._gradients)

    def compile(self) -> None:
        run_tasks(locate, 1, 0, 0, 0, 1)
        with self.locks.held():
            self._jobs.get(self._new_jobs)

    @profiled("update rows")
    @reports_out_of_memory
    def apply(self, rates: Sequence[float], is_prepared: bool = False) -> None:
        """Update each table that has a recorded gradient, at its rate.

        One kernel call makes every change, so whatever is raised, Ctrl-C included, all tables have
        taken the step or none has. Where `Storage.reserve` has made room for a gradient's ids and
        `compile` has run, it needs no memory that grows with the gradient or the table. With
        `is_prepared`, tables on disk hold the rows in memory already, and it writes to no file.
        """
        if not self.tables:
            return
        # The survey's results, and then `tasks_done`.
        found = packed(bytes(8 * (updating.SURVEY_WORDS + len(self.tables))))
        results, listed_rates = found.address, packed_doubles(rates)
        with self.locks.held():
            jobs = self._jobs.get(self._new_jobs)
            updating.survey(*jobs.lists, results, False)
            if found[updating.UNSETTLED]:
                for table, gradient in zip(self.tables, self._gradients, strict=True):
                    if gradient.recorded:
                        gradient.require_finite(table.name)
            threads = threads_for(found[updating.ALL_IDS], self._dim)
            parts = parts_for(threads, found[updating.MOST_IDS])
            if found[updating.UNLOCATED]:
                run_tasks(locate, threads, *jobs.lists, parts)
                updating.survey(*jobs.lists, results, True)
            if found[updating.LACKS_ROOM]:
                with_one_reading(self._make_room)
                jobs = self._jobs.get(self._new_jobs)
            if jobs.tiered:
                self._bring(jobs.tiered, may_write=not is_prepared)
                jobs = self._jobs.get(self._new_jobs)
            for n in jobs.sampled:
                self.tables[n].storage.note_touched(self._gradients[n].ids)
            if frozen_now:
                self._keep_old_rows()
            bounded = [(n, self.tables[n].storage.erasures) for n in jobs.bounded]
            work = jobs.jobs, listed_rates.address, parts, results + 8 * updating.SURVEY_WORDS
            try:
                run_tasks(updating.update, threads, *jobs.lists, *work, jobs.retains)
            finally:
                try:
                    for n, erasures in bounded:
                        self.tables[n].storage.note_evicted(self._gradients[n].rows, erasures)
                except BaseException:  # Ctrl-C, which a save in flight should outlast
                    for n, erasures in bounded:
                        for each in self.tables[n].storage.frozen:
                            each.after_eviction(self._gradients[n].rows, erasures)
                    raise

    def _new_jobs(self) -> _Jobs:
        return _Jobs(self.tables, self._gradients)

    def _keep_old_rows(self) -> None:
        for table, gradient in zip(self.tables, self._gradients, strict=True):
            for each in table.storage.frozen:
                each.before_step(gradient.address)

    def _bring(self, numbers: list[int], may_write: bool) -> None:
        pairs: list[Any] = [(self.tables[n].storage, self._gradients[n]) for n in numbers]
        wanted = [
            (storage, gradient.rows[: len(gradient)])
            for storage, gradient in pairs
            if gradient.recorded and not storage.needs_nothing(gradient.absent_ids)
        ]
        if wanted:
            bring(wanted, WRITE, may_write)

    def _make_room(self) -> None:
        growing = [
            (table.storage, gradient.absent_ids)
            for table, gradient in zip(self.tables, self._gradients, strict=True)
            if gradient.absent_ids
        ]
        for storage, new_rows in growing:
            storage.reserve(new_rows)
        # Tables that grow alike would all take their next huge pages in one step.
        fast = [each for each in growing if each[1] >= updating.MANY_NEW_ROWS]
        for number, (storage, new_rows) in enumerate(fast[1:], 1):
            storage.touch_ahead(new_rows, number / len(fast))


def plan_for(updates: Updates) -> UpdatePlan:
    return UpdatePlan([each[0] for each in updates], [each[1] for each in updates])


def rates_of(updates: Updates) -> list[float]:
    """Without a rate, a table steps at its optimizer's own."""
    return [table.optimizer.lr if lr is None else lr for table, _, lr in updates]


def apply_updates(updates: Updates) -> None:
    plan_for(updates).apply(rates_of(updates))
