"""An optimizer's step over tables of any store."""

import copy
import os
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any

from ...comm.pace import pace
from ...core.errors import InvalidArgumentError, OutOfMemoryError
from ...core.process.exit_status import may_end_without_notice
from ..backend import ServedUpdate
from ..client.cluster import Cluster
from ..handles import TableHandle
from ..kernels.optimizers import OPTIMIZERS
from ..options import OptimizerSettings, settings_of
from ..remembered import Remembered
from ..table_set import Route, TableSet
from .committer import Committer, StepWatch
from .pending import SentStep, settle_steps
from .rank_side import Commit, fault_in

_OPTIONS_OF = {kind: itemgetter(*each.options) for kind, each in OPTIMIZERS.items()}


class Stepper:
    """Steps together with the `world` ranks that use the same `session`, or by default alone.

    Its caller holds the handles' locks, so threads that share it step one after another.
    """

    def __init__(
        self,
        session: str | None = None,
        rank: int = 0,
        world: int = 1,
        divisor: float = 1.0,
        watch: StepWatch | None = None,
    ) -> None:
        self.divisor = divisor
        self.session, self._place = session, (rank, world, watch)
        self._committers: dict[Cluster, Committer] = {}
        self._pid = os.getpid()
        # Its optimizer's kind, groups of options and each group's tables. Without groups, as in a
        # loaded graph, tables step with their own settings.
        self.kind = ""
        self.groups: Sequence[Mapping[str, Any]] = ()
        self.handles: Sequence[Sequence[TableHandle]] = ()
        # By group: the options as last seen, and the settings made of them.
        self._settings: dict[int, tuple[Any, OptimizerSettings]] = {}
        self._unconfigured: Remembered[list[tuple[TableHandle, OptimizerSettings]]] = Remembered()
        # Whether a table's first step may drop the state of another kind of optimizer.
        self.may_reset_state = False
        self.stepped: set[TableHandle] = set()

    @property
    def is_synchronous(self) -> bool:
        return self.session is not None

    def take_on(self, handle: TableHandle) -> None:
        handle.divisor, handle.is_synchronous = self.divisor, self.is_synchronous
        handle.unclaimed_passes = None

    def configure_tables(self) -> None:
        """Give the groups' present options to the tables that are about to step.

        Only to those, since a frozen table keeps another optimizer's state, and two optimizers may
        take turns on one table.
        """
        for number, group in enumerate(self.groups):
            values = _OPTIONS_OF[self.kind](group)
            if number not in self._settings or self._settings[number][0] != values:
                self._unconfigured.forget()
                self._settings[number] = copy.deepcopy(values), settings_of(self.kind, group)
        for handle, settings in self._unconfigured.get(self._find_unconfigured, self.handles):
            if handle.gradient.recorded:
                self._configure(handle, settings)

    def _find_unconfigured(self) -> list[tuple[TableHandle, OptimizerSettings]]:
        return [
            (handle, self._settings[number][1])
            for number, handles in enumerate(self.handles[: len(self.groups)])
            for handle in handles
            if handle.backend.optimizer is not self._settings[number][1]
        ]

    def _configure(self, handle: TableHandle, settings: OptimizerSettings) -> None:
        try:
            handle.backend.configure(settings)
        except InvalidArgumentError:
            # A load may have brought another kind's state since the optimizer was made.
            if not self.may_reset_state or handle in self.stepped:
                raise
            handle.backend.configure(settings, reset_state=True)
        self.stepped.add(handle)

    def step(self, tables: TableSet, rates: Sequence[float], skip: bool) -> None:
        """Tables in this process change now, and servers get a commit."""
        route = tables.route()
        local = rates if route.local_places is None else [rates[n] for n in route.local_places]
        if route.served:
            self._step_with_servers(route, rates, local, skip)
        elif not skip:
            route.local.apply(local)

    def was_skipped(self) -> bool:
        """Waits for the last step, and says whether any rank had it skipped."""
        return any(committer.was_skipped() for committer in self._committers.values())

    def _step_with_servers(
        self, route: Route, rates: Sequence[float], local_rates: Sequence[float], skip: bool
    ) -> None:
        # Also those without a gradient, since the other ranks wait for this one's contribution.
        by_store = {
            cluster: [ServedUpdate(table, gradient, rates[n]) for table, gradient, n in own]
            for cluster, own in route.served.items()
        }
        served = [update for updates in by_store.values() for update in updates]
        used = [] if skip else [each for each in served if each.gradient.recorded]
        fault = next(filter(None, [fault_in(each.gradient, each.table.name) for each in used]), "")
        commits = self._commits(by_store, {"divisor": self.divisor, "fault": fault, "skip": skip})
        step = SentStep(commits, [each.table.uid for each in served], self)
        local = route.local
        with local.locks.held():
            steps_before = [table.storage.steps for table in local.tables]
            is_needed = not (fault or skip) and local.has_gradients()
            try:
                if is_needed:
                    local.apply(local_rates)
                step.send()
            except BaseException:
                # Wherever Ctrl-C fell, the servers get the step if any table may have it.
                if not is_needed or steps_before != [each.storage.steps for each in local.tables]:
                    step.send()
                raise
        if not self.is_synchronous and may_end_without_notice():
            settle_steps(step.tables)

    def _commits(
        self, by_store: dict[Cluster, list[ServedUpdate]], details: dict[str, Any]
    ) -> list[Commit]:
        committers = {self._committer(cluster): own for cluster, own in by_store.items()}
        for committer in committers:
            committer.begin()
        if self.is_synchronous:
            details = details | pace.report()
        try:
            return [each.commit(own, details) for each, own in committers.items()]
        except MemoryError as error:
            failure = OutOfMemoryError(f"no memory is left to send the step's gradients: {error}")
            if not self.is_synchronous:
                raise failure from None
            # It must fail on all ranks, or this one's next step would join the others' present one.
            return [each.failed_commit(failure) for each in committers]

    def _committer(self, cluster: Cluster) -> Committer:
        if self._pid != os.getpid():
            if self.is_synchronous:
                raise InvalidArgumentError(
                    "a forked process cannot step in the place of its parent, a rank of a job; "
                    "step in the rank itself, or give the optimizer synchronous=False"
                )
            self._committers, self._pid = {}, os.getpid()
        if cluster not in self._committers:
            # Two connections may lead to the same servers, where their sessions must differ.
            name = self.session and f"{self.session}-{len(self._committers)}"
            self._committers[cluster] = Committer(cluster, name, *self._place)
        return self._committers[cluster]
