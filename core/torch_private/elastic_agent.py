"""torch's elastic agent, whose only hooks are protected methods, with public ones in their place.

Only a launcher imports this file.
"""

import abc
import contextlib
import ctypes
import logging
import os
import signal
import subprocess
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch.distributed.elastic.agent.server.api import (
    RunResult,
    WorkerGroup,
    WorkerSpec,
    WorkerState,
)
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.events.api import Event, EventSource
from torch.distributed.elastic.multiprocessing.api import LogsDest, LogsSpecs, SubprocessContext
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import DynamicRendezvousHandler

from . import unsupported

# An override that torch no longer calls would be skipped silently, so these are checked.
_NEEDED = (
    *("_rendezvous", "_initialize_workers", "_start_workers", "_monitor_workers", "_stop_workers"),
    *("_restart_workers", "_shutdown", "_exit_barrier", "_pcontext", "_remaining_restarts"),
)
_LOGGING_CLASSES = (WorkerSpec, LocalElasticAgent, LogsSpecs, DynamicRendezvousHandler)
_NATIVE_LOG_LEVEL, _FATAL = "FLAGS_caffe2_log_level", 3


@contextlib.contextmanager
def agent_logs_dropped() -> Iterator[None]:
    # A filter of its own, unlike a level, is safe when launches overlap.
    def drop(_: logging.LogRecord) -> bool:
        return False

    with contextlib.ExitStack() as filters:
        for logger in (logging.getLogger(each.__module__) for each in _LOGGING_CLASSES):
            logger.addFilter(drop)
            filters.callback(logger.removeFilter, drop)
        yield


def silence_native_warnings() -> None:
    """A store's client prints C++ stack frames for each error that it also raises.

    This sets what TORCH_CPP_LOG_LEVEL sets. That variable is read only while torch is imported,
    and the ranks would inherit it.
    """
    if "TORCH_CPP_LOG_LEVEL" not in os.environ:
        with contextlib.suppress(ValueError):  # a torch without the flag only stays noisy
            library = ctypes.CDLL(torch._C.__file__)
            ctypes.c_int.in_dll(library, _NATIVE_LOG_LEVEL).value = _FATAL


def forget_master(rendezvous: object) -> None:
    """Makes the next round choose MASTER_ADDR and MASTER_PORT anew, with an empty store there.

    torch keeps the first round's, whose host may be gone, and never tells them to a new host.
    """
    if isinstance(rendezvous, DynamicRendezvousHandler):
        rendezvous._bootstrap_store_info = None


def stop_heartbeats(rendezvous: object) -> None:
    """Waits for their thread. The public `shutdown` would end the job for the other hosts too."""
    if isinstance(rendezvous, DynamicRendezvousHandler):
        getattr(rendezvous, "_stop_heartbeats", lambda: None)()  # without it, they only log


class HookedAgent(LocalElasticAgent):
    """Runs the workers as subprocesses. It does not wait for other hosts at the end."""

    def __init__(self, spec: WorkerSpec) -> None:
        super().__init__(spec, _OutputHook(self.prepare_worker_output))
        known = {*dir(LocalElasticAgent), *vars(self)}
        if missing := [name for name in _NEEDED if name not in known]:
            raise unsupported("launching ranks", f"it has no LocalElasticAgent.{missing[0]}")

    @abc.abstractmethod
    def meet_hosts(self, rendezvous: Callable[[], None]) -> None:
        """Must call `rendezvous`, which fills in the worker group and may block for ever."""

    @abc.abstractmethod
    def worker_arguments(self) -> list[str]: ...

    @abc.abstractmethod
    def prepare_worker_output(self, environments: list[dict[str, str]]) -> list[Sequence[str]]:
        """May add to the environments. Returns each worker's paths for stdout and stderr."""

    @abc.abstractmethod
    def on_started(self, pids: Iterable[int]) -> None:
        """Each worker leads a process group, and torch has just replaced the signal handlers."""

    @abc.abstractmethod
    def monitor(self, statuses: dict[int, int | None]) -> WorkerState:
        """Gets each rank's exit status, or None. FAILED leads to a restart, if any is left."""

    @abc.abstractmethod
    def stop_workers(self, number: signal.Signals) -> None:
        """Must call `signal_workers` and `reap_workers`. Also called if none has started."""

    @abc.abstractmethod
    def on_restart(self) -> None: ...

    @property
    def restarts_used(self) -> int:
        return self._worker_group.spec.max_restarts - self._remaining_restarts

    @restarts_used.setter
    def restarts_used(self, count: int) -> None:
        self._remaining_restarts = max(self._worker_group.spec.max_restarts - count, 0)

    def forbid_restarts(self) -> None:
        self._remaining_restarts = 0

    def signal_workers(self, number: signal.Signals, seconds: int) -> None:
        """Kills those that outlast `seconds`."""
        if self._pcontext is not None:
            self._pcontext.close(number, seconds)

    def reap_workers(self) -> None:
        for handler in self._handlers().values():
            # torch leaves open the output files of a worker that ended by itself.
            for name in ("_stdout", "_stderr"):
                if file := getattr(handler, name, None):
                    file.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                handler.proc.wait(1)

    def _handlers(self) -> dict[int, Any]:
        processes = self._pcontext
        return processes.subprocess_handlers if isinstance(processes, SubprocessContext) else {}

    def _rendezvous(self, worker_group: WorkerGroup) -> None:
        self.meet_hosts(partial(super()._rendezvous, worker_group))

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        # torch expands `$` in arguments as a template would.
        worker_group.spec.args = tuple(part.replace("$", "$$") for part in self.worker_arguments())
        pids: dict[int, Any] = super()._start_workers(worker_group)
        self.on_started(pids.values())
        return pids

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        handlers, workers = self._handlers(), worker_group.workers
        statuses = {each.global_rank: handlers[each.local_rank].proc.poll() for each in workers}
        state = self.monitor(statuses)
        results = dict.fromkeys(statuses if state is WorkerState.SUCCEEDED else ())
        return RunResult(state, return_values=results)

    def _restart_workers(self, worker_group: WorkerGroup) -> None:
        self._stop_workers(worker_group)
        self.on_restart()
        self._initialize_workers(worker_group)

    def _shutdown(self, death_sig: signal.Signals = signal.SIGTERM, timeout: int = 0) -> None:
        self.stop_workers(death_sig)
        super()._shutdown(death_sig)

    def _exit_barrier(self) -> None:
        pass

    def _construct_event(self, state: str, source: EventSource, *_: Any, **__: Any) -> Event:
        """Nothing reads the events, and each full one costs a DNS query."""
        return Event(state, source)


class _OutputHook(LogsSpecs):
    """The agent's one hook between choosing the workers' environments and starting them."""

    root_log_dir = os.devnull

    def __init__(self, prepare: Callable[[list[dict[str, str]]], list[Sequence[str]]]) -> None:
        super().__init__()
        self._prepare = prepare

    def reify(self, envs: dict[int, dict[str, str]]) -> LogsDest:
        paths = LogsDest()
        for local_rank, output in zip(envs, self._prepare(list(envs.values())), strict=True):
            paths.stdouts[local_rank], paths.stderrs[local_rank] = output
        return paths
