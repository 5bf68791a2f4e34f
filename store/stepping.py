"""An optimizer's step over tables of any store."""

import os
import secrets
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from ..core.errors import InvalidArgumentError, OutOfMemoryError
from ..core.exit_status import may_end_without_notice
from .client.cluster import Cluster
from .client.commits import Commit
from .client.remote_table import RemoteTable
from .committers import Committer, StepWatch, fault_in
from .embedded import EmbeddedTable
from .handles import TableHandle
from .locking import locked
from .pending import SentStep, settle_steps
from .updates import Updates, apply_updates

_steppers: "weakref.WeakValueDictionary[str, Stepper]" = weakref.WeakValueDictionary()

_RatesByStore = dict[Cluster, dict[TableHandle, float]]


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
        self.key, self.divisor = secrets.token_hex(6), divisor
        self._session, self._place = session, (rank, world, watch)
        self._committers: dict[Cluster, Committer] = {}
        self._pid = os.getpid()
        # Its optimizer's method that brings the tables' settings up to date.
        self.before_step: weakref.WeakMethod[Callable[[], None]] | None = None
        _steppers[self.key] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return Stepper, ()  # a copy has private tables

    @property
    def is_synchronous(self) -> bool:
        return self._session is not None

    def follow_settings(self) -> None:
        if follow := self.before_step and self.before_step():
            follow()

    def step(self, rates: Mapping[TableHandle, float], skip: bool) -> None:
        """Embedded tables change now, which is a commit with nobody to wait for."""
        updates = []
        by_store: _RatesByStore = {}
        for handle, rate in rates.items():
            table = handle.backend
            if isinstance(table, EmbeddedTable):
                if handle.gradient.recorded and not skip:
                    updates.append((table, handle.gradient, rate))
            elif isinstance(table, RemoteTable):
                by_store.setdefault(table.remote, {})[handle] = rate
        if by_store:
            self._step_with_servers(updates, by_store, skip)
        else:
            apply_updates(updates)

    def was_skipped(self) -> bool:
        """Waits for the last step, and says whether any rank had it skipped."""
        return any(committer.was_skipped() for committer in self._committers.values())

    def _step_with_servers(self, updates: Updates, by_store: _RatesByStore, skip: bool) -> None:
        served = [handle for rates in by_store.values() for handle in rates]
        used = [] if skip else [handle for handle in served if handle.gradient.recorded]
        fault = next(filter(None, [fault_in(each.gradient, each.name) for each in used]), "")
        commits = self._commits(by_store, {"divisor": self.divisor, "fault": fault, "skip": skip})
        step = SentStep(commits, [handle.uid for handle in served], self)
        updates = [] if fault else updates
        tables = [table for table, _, _ in updates]
        with locked(tables):
            steps_before = [table.storage.steps for table in tables]
            try:
                apply_updates(updates)
                step.send()
            except BaseException:
                # Wherever Ctrl-C fell, the servers get the step if any table may have it.
                if not tables or steps_before != [table.storage.steps for table in tables]:
                    step.send()
                raise
        if not self.is_synchronous and may_end_without_notice():
            settle_steps(step.tables)

    def _commits(self, by_store: _RatesByStore, details: dict[str, Any]) -> list[Commit]:
        committers = {self._committer(cluster): rates for cluster, rates in by_store.items()}
        for committer in committers:
            committer.begin()
        try:
            return [each.commit(rates, details) for each, rates in committers.items()]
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
            name = self._session and f"{self._session}-{len(self._committers)}"
            self._committers[cluster] = Committer(cluster, name, *self._place)
        return self._committers[cluster]


def stepper_named(key: str) -> Stepper:
    stepper = _steppers.get(key) if key else Stepper()
    if stepper is None:
        raise InvalidArgumentError("the optimizer that this step belongs to no longer exists")
    return stepper
