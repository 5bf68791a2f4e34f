"""Supervises a host's ranks: keeps the cause of a failure, and leaves no process behind."""

import contextlib
import os
import shutil
import signal
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from torch.distributed.elastic.agent.server.api import WorkerSpec, WorkerState

from ...core.errors import AuthenticationError, PeerLostError, SparseloomError
from ...core.torch_private.elastic_agent import HookedAgent
from ..environment import ATTEMPT_VARIABLE, FIRST_ATTEMPT_VARIABLE, GROUP_VARIABLE
from ..group.messages import SERVICE_NAME
from ..hosts import format_address, is_loopback
from ..rpc.connection import Connection
from . import worker
from .attempt import Attempt, RankOptions
from .failures import Failure, cause_first, job_error, lost_host, unfit_host
from .liveness import HEARTBEAT_SECONDS, LOST_SECONDS
from .meeting import BrokenMeeting, Meeting
from .rendezvous import UNNAMED
from .round import History, Round
from .workspace import Workspace

# The survivors of a failure have nothing left to save.
_FAILED_STOP_SECONDS = 3


class Agent(HookedAgent):
    def __init__(
        self,
        spec: WorkerSpec,
        options: RankOptions,
        workspace: Workspace,
        restore_signal_handlers: Callable[[], None],
    ) -> None:
        super().__init__(spec)
        self.attempt = Attempt(options, workspace.folder)
        self._options, self._workspace = options, workspace
        self._restore_signal_handlers = restore_signal_handlers
        self._program = spec.args
        self._round: Round | None = None
        self._first_round = ""
        self._meeting = spec.rdzv_handler if isinstance(spec.rdzv_handler, Meeting) else None
        if self._meeting:
            self._meeting.admits_hosts = lambda: bool(self._round and not self._round.has_outcome)

    def meet_hosts(self, rendezvous: Callable[[], None]) -> None:
        if self._meeting:
            self._meeting.hold(partial(self._begin_round, self._meeting, rendezvous))
        else:
            rendezvous()

    def worker_arguments(self) -> list[str]:
        return ["-u", "-P", worker.__file__, str(self.attempt.folder), *self._program]

    def prepare_worker_output(self, environments: list[dict[str, str]]) -> list[Sequence[str]]:
        self.attempt.prepare(environments)
        return [self.attempt.output_paths(int(each["RANK"])) for each in environments]

    def on_started(self, pids: Iterable[int]) -> None:
        self._workspace.own_groups(pids)
        self._restore_signal_handlers()

    def monitor(self, statuses: dict[int, int | None]) -> WorkerState:
        self.attempt.observe(statuses)
        self._workspace.forget_empty_groups()
        running, failures = None in statuses.values(), self.attempt.failures
        self._note_failure_elsewhere()
        if failures and (not running or self.attempt.is_grace_period_over()):
            if self._round:
                self._round.announce_failure(cause_first(failures.values())[0])
            if any(failure.final for failure in failures.values()):
                self.forbid_restarts()
            return WorkerState.FAILED
        if self._round and not running:
            self._round.announce_success()
        if running or (self._round and not self._round.is_over):
            return WorkerState.HEALTHY
        if self._round:
            self.attempt.release_group_server()
        return WorkerState.SUCCEEDED

    def stop_workers(self, number: signal.Signals) -> None:
        seconds = _FAILED_STOP_SECONDS if self.attempt.failures else self._options.stop_seconds
        try:
            self.signal_workers(number, seconds)
        finally:  # a second Ctrl-C comes straight here
            self._workspace.kill_groups()
            self.reap_workers()
            self.attempt.close()
            if self._round:
                self._round.close()
                self._note_failure_elsewhere()
                self._round = None

    def on_restart(self) -> None:
        if failures := cause_first(self.attempt.failures.values()):
            count = f"{self.restarts_used} of {self.get_worker_group().spec.max_restarts}"
            if self._meeting and failures[0].is_of_a_host:
                self._meeting.is_wait_announced = True
                waiting = f"waiting up to {self._meeting.timeout:g} s for it to come back"
                news = f"{failures[0]}; {waiting} (restart {count})"
            else:
                news = f"{job_error(failures)}\n\nrestarting the ranks ({count})"
            print(news, file=sys.stderr, flush=True)
        shutil.rmtree(self.attempt.folder, ignore_errors=True)
        self.attempt = Attempt(self._options, self._workspace.folder)

    def _begin_round(self, meeting: Meeting, rendezvous: Callable[[], None]) -> None:
        meeting.call(rendezvous)
        group = self.get_worker_group()
        store, host, hosts = group.store, group.group_rank, group.group_world_size
        assert store is not None and host is not None and hosts is not None
        history = History(self._first_round, self.restarts_used)
        begin = partial(Round, store, meeting.monitor, host, hosts, history)
        self._round = current = meeting.call(begin)
        self._first_round, self.restarts_used = current.history
        try:
            address = self._find_group_server(current, host, hosts, str(group.master_addr))
            if address is not None:
                _check_token(address)
        except SparseloomError as error:
            failure = unfit_host(_cannot_start(current.describe_host(host), error), error)
            current.announce_failure(failure)
            raise job_error([failure]) from error
        # Once the server is known, others may have started ranks, and will count a restart.
        if address is None:
            cause = self._failure_elsewhere()
            assert cause is not None
            self._round = None
            current.close()
            is_last = cause.final or self.restarts_used == group.spec.max_restarts
            raise job_error([cause]) if is_last else BrokenMeeting
        self.attempt.variables |= {ATTEMPT_VARIABLE: current.name, GROUP_VARIABLE: address}
        if meeting.get_run_id() == UNNAMED:
            # By it the trainer tells a restart on a new host 0 from another job in its folder.
            self.attempt.variables[FIRST_ATTEMPT_VARIABLE] = self._first_round

    def _find_group_server(self, current: Round, host: int, hosts: int, master: str) -> str | None:
        """Host 0 starts it, unless the user names one. None if the round fails first."""
        named = os.environ.get(GROUP_VARIABLE)
        if host == 0:
            is_alone = hosts == 1 or is_loopback(master)
            address = self.attempt.start_group_server(None if is_alone else master)
            # Only the port, since each host has its own name for host 0.
            current.announce_group_server(named or address.rpartition(":")[2])
            return address
        while (told := current.group_server) is None:
            if self._failure_elsewhere():
                return None
            time.sleep(HEARTBEAT_SECONDS / 4)
        return named or (format_address(master, int(told)) if told.isdecimal() else told)

    def _note_failure_elsewhere(self) -> None:
        if failure := self._failure_elsewhere():
            self.attempt.failures.setdefault(failure.rank, failure)

    def _failure_elsewhere(self) -> Failure | None:
        # Read first, because the store may end as soon as the round has its outcome.
        loss = self._meeting and self._meeting.monitor.loss()
        if self._round is None or self._round.is_over:
            return None
        return self._round.failure or (lost_host(loss) if loss else None)


def _check_token(group_server: str) -> None:
    """Before the ranks start, each of which would fail by itself, and again at each restart."""
    with contextlib.suppress(PeerLostError):  # the ranks report a lost server themselves
        Connection(group_server, None, SERVICE_NAME, LOST_SECONDS).close()


def _cannot_start(host: str, error: SparseloomError) -> str:
    if isinstance(error, AuthenticationError):
        return f"{host} was refused by the job's group server: {error}"
    return f"{host} cannot start its ranks: {error}"
