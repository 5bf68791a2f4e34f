"""The failures of ranks, and the one error that reports them all with the cause first."""

import json
import signal
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ...core.errors import SparseloomError
from ..rpc.wire import make_error
from .worker import REPORT_SUFFIX

_NO_RANK = -1
_MOST_OTHERS_SHOWN = 8
_BRIEF_CHARACTERS = 300


@dataclass(frozen=True)
class Failure:
    rank: int
    time: float
    summary: str
    traceback: str = ""
    error_class: str = "SparseloomError"
    secondary: bool = False  # it only says that another rank was lost
    final: bool = False  # a restart would not help

    @property
    def is_of_a_host(self) -> bool:
        return self.rank == _NO_RANK

    def __str__(self) -> str:
        return self.summary if self.is_of_a_host else f"rank {self.rank} failed: {self.summary}"


def lost_host(summary: str) -> Failure:
    return Failure(_NO_RANK, time.monotonic(), summary, error_class="PeerLostError")


def unfit_host(summary: str, error: SparseloomError) -> Failure:
    """A launcher cannot start its ranks, for a reason that the user has to remove."""
    return Failure(_NO_RANK, time.monotonic(), summary, "", type(error).__name__, final=True)


def reported_failures(folder: Path) -> list[Failure]:
    """The exceptions that ranks have reported in files. Those ranks may still be running."""
    return [
        Failure(int(path.stem), **json.loads(path.read_text()))
        for path in folder.glob(f"*{REPORT_SUFFIX}")
    ]


def silent_failure(rank: int, status: int, last_seen_alive: float) -> Failure:
    """A death with no report. It is dated early, so that it precedes the errors it caused."""
    if status > 0:
        return Failure(rank, last_seen_alive, f"exited with status {status}")
    names = {member.value: member.name for member in signal.Signals}
    summary = f"killed by {names.get(-status, f'signal {-status}')}"
    if -status == signal.SIGKILL:
        summary += "; if nobody sent it, the host probably ran out of memory"
    return Failure(rank, last_seen_alive, summary)


def cause_first(failures: Iterable[Failure]) -> list[Failure]:
    return sorted(
        failures, key=lambda each: (not each.is_of_a_host, each.secondary, each.time, each.rank)
    )


def job_error(failures: Iterable[Failure]) -> SparseloomError:
    first, *others = cause_first(failures)
    if first.is_of_a_host:  # the ranks' errors are only its echoes
        remedy = (
            "" if first.final else "; look at its output, and start the job again on every host"
        )
        return make_error(first.error_class, first.summary + remedy)
    briefly = [f"then {other}".splitlines()[0][:_BRIEF_CHARACTERS] for other in others]
    if len(briefly) > _MOST_OTHERS_SHOWN:
        briefly[_MOST_OTHERS_SHOWN:] = [f"and {len(briefly) - _MOST_OTHERS_SHOWN} more"]
    message = "\n\n".join(filter(None, [str(first), first.traceback, "\n".join(briefly)]))
    return make_error(first.error_class, message)
