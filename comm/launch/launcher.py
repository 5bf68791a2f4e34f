"""Starts this host's ranks of a job, and stays until they have ended."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Sequence
from typing import NoReturn, Self

from torch.distributed.elastic.agent.server.api import WorkerSpec
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.rendezvous import RendezvousError

from ...core.checks import check_int
from ...core.errors import InvalidArgumentError, PeerLostError, SparseloomError
from ...core.limits import MAX_WORLD_SIZE
from ...core.logs import follow_log_variable
from ...core.torch_private.elastic_agent import agent_logs_dropped
from ..rpc.encryption import encryption_keys
from ..rpc.wire import TOKEN_VARIABLE
from .agent import Agent
from .attempt import RankOptions
from .failures import job_error
from .meeting import Meeting
from .rendezvous import Hosts, OneHost
from .workspace import Workspace

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_MONITOR_SECONDS = 0.05


class StopSignals:
    """Turns stop signals into exceptions inside a `with` block, if that is on the main thread."""

    def __init__(self) -> None:
        on_main_thread = threading.current_thread() is threading.main_thread()
        numbers = _STOP_SIGNALS if on_main_thread else ()
        self._before = {number: signal.getsignal(number) for number in numbers}

    def __enter__(self) -> Self:
        self.install()
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def install(self) -> None:
        """An ignored signal stays ignored, or a job under `nohup` would end with its terminal."""
        for number, handler in self._before.items():
            signal.signal(number, handler if handler is signal.SIG_IGN else _raise_stop)


def _raise_stop(number: int, _: object) -> NoReturn:
    raise SignalException("the job was told to stop", signal.Signals(number))


def run_ranks(
    program: Sequence[str],
    ranks: int,
    *,
    hosts: Hosts | None = None,
    max_restarts: int = 0,
    prefix_output: bool = True,
    search_path: Sequence[str] | None = None,
    stop_seconds: int = 3,
    quiet: bool = False,
) -> None:
    """Runs `program`, which is `[SCRIPT, *ARGS]` or `["-m", MODULE, *ARGS]`, in `ranks` processes.

    Raises the first failing rank's error. Without `prefix_output` the ranks write straight to this
    process's descriptors. `search_path` replaces their `sys.path`. A signal such as Ctrl-C goes to
    the ranks, which are killed if they outlast `stop_seconds`, and then to the caller's handler.
    With `quiet`, the addresses of the job's servers are logged instead of printed.
    """
    hosts = hosts or Hosts()
    most_hosts = hosts.bounds()[1]
    check_int("the number of ranks on a host", ranks, 1, MAX_WORLD_SIZE // most_hosts)
    if most_hosts > 1 and not os.environ.get(TOKEN_VARIABLE):
        raise InvalidArgumentError(
            f"a job on several hosts (--nnodes {hosts.nnodes}) needs a shared secret: set "
            "SPARSELOOM_TOKEN to the same value on each, such as one from `openssl rand -hex 32`"
        )
    if most_hosts > 1:
        hosts.check_rendezvous()
        encryption_keys(os.environ[TOKEN_VARIABLE])  # refuses a short token before any wait
    follow_log_variable()
    options = RankOptions(most_hosts == 1, prefix_output, search_path, stop_seconds, quiet)
    try:
        with (
            StopSignals() as signals,
            agent_logs_dropped(),
            Workspace() as workspace,
            contextlib.nullcontext(OneHost()) if options.one_host else Meeting(hosts) as rendezvous,
        ):
            spec = WorkerSpec(
                role="default",
                local_world_size=ranks,
                rdzv_handler=rendezvous,
                entrypoint=sys.executable,
                args=tuple(program),
                max_restarts=max_restarts,
                monitor_interval=_MONITOR_SECONDS,
                local_addr=hosts.local_addr,
            )
            agent = Agent(spec, options, workspace, signals.install)
            try:
                agent.run()
            except SignalException:
                if options.one_host:  # other hosts may go on without this one
                    rendezvous.shutdown()
                raise
            rendezvous.shutdown()
    except SignalException as stop:
        stopped_by = stop.sigval
    except RendezvousError as error:
        reason = str(error).partition("\n")[0] or type(error).__name__
        raise PeerLostError(
            f"the job's hosts could not meet at {hosts.endpoint} ({reason}); "
            "check that each runs with the same flags and can reach that address"
        ) from error
    else:
        if agent.attempt.failures:
            raise job_error(agent.attempt.failures.values())
        return
    signal.raise_signal(stopped_by)
    raise SparseloomError(f"the job was stopped by {stopped_by.name}")
