"""Decides when a rank should stop waiting for the others, and says why."""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from ...core.errors import CollectiveMismatchError, PeerLostError, WaitTimeoutError
from ...core.text import name_ranks
from ..group.client import GroupClient
from ..group.messages import WaitReport
from ..pace import pace
from ..rpc.wire import make_error

_REPORT_SECONDS = 2.0
# A rank may finish while its last bytes are still on their way to us.
_GRACE_SECONDS = 1.0
# The group server needs up to about this long to notice a death.
_EXPLANATION_SECONDS = 7.0


@dataclass
class CallLog:
    """What this process has called, from which the group server works out who waits for whom."""

    entered: dict[str, int] = field(default_factory=dict)  # the number of calls on each channel
    threads: set[int] = field(default_factory=set)


class CallMonitor:
    """Watches the current call on one channel, which is a sequence of calls that `ranks` share."""

    def __init__(
        self, client: GroupClient, log: CallLog, channel: str, ranks: Sequence[int], own: int
    ) -> None:
        self._client, self._log, self._channel, self._ranks = client, log, channel, ranks
        self._peers = [rank for rank in ranks if rank != own]

    def start(self, call: object, timeout: float) -> None:
        self._call, self.timeout = call, timeout
        self._started = self._reported = time.monotonic()
        self._finished_since: dict[int, float] = {}
        self._absent: Sequence[int] = self._peers
        self._raise_if_broken()
        log = self._log
        log.entered[self._channel] = log.entered.get(self._channel, 0) + 1
        log.threads.add(threading.get_ident())

    def end_collective(self) -> None:
        pace.note_wait(self._started)

    def check(self, missing: Sequence[int] | None = None) -> None:
        """Raises if waiting on is pointless. `missing` indexes `ranks`; None means any peer."""
        now = time.monotonic()
        self._log.threads.add(threading.get_ident())
        self._raise_if_broken()
        needed = self._peers if missing is None else [self._ranks[index] for index in missing]
        for rank in self._client.finished.intersection(needed):
            if now - self._finished_since.setdefault(rank, now) > _GRACE_SECONDS:
                raise self._finished(rank)
        timed_out = now - self._started > self.timeout
        # Before any rank times out, or one that is only waiting too would be named as late.
        if timed_out or now - self._reported > min(_REPORT_SECONDS, self.timeout / 4):
            self._report()
        if timed_out:
            late = needed if missing else self._absent or self._peers
            raise WaitTimeoutError(
                f"{self._call} waited {self.timeout:g} s for {name_ranks(late)}, which is alive "
                "but has not got there; if it is only slow, raise the timeout of init()"
            )

    def explain(self, symptom: Exception) -> Exception:
        """Turns a broken connection into an error that names the rank which caused it."""
        deadline = time.monotonic() + _EXPLANATION_SECONDS
        while time.monotonic() < deadline:
            self._raise_if_broken()
            for rank in sorted(self._client.finished.intersection(self._peers)):
                return self._finished(rank)
            time.sleep(0.01)
        return PeerLostError(f"{self._call} lost touch with {name_ranks(self._peers)}: {symptom}")

    def _finished(self, rank: int) -> PeerLostError:
        return PeerLostError(f"rank {rank} finished without taking part in {self._call}")

    def _raise_if_broken(self) -> None:
        client = self._client
        if client.failure is not None:
            raise PeerLostError(f"{self._call} cannot complete: {client.failure}")
        if self._channel in client.abandoned:
            raise make_error(*client.abandoned[self._channel])

    def _report(self) -> None:
        entered, alone = dict(self._log.entered), len(self._log.threads) == 1
        # The server returns only the descriptions of a deadlock, so each starts with its channel.
        what = f"{self._channel} {self._call} with {name_ranks(self._peers)}"
        stall = self._client.report_wait(
            WaitReport(self._channel, entered[self._channel], what, self._peers, entered, alone)
        )
        self._reported, self._absent = time.monotonic(), stall.missing
        if stall.cycle:
            stuck = [(rank, *text.partition(" ")) for rank, text in stall.cycle]
            sides = "; ".join(f"rank {rank} is in {call}" for rank, _, _, call in stuck)
            error = CollectiveMismatchError(
                f"ranks are waiting for each other in different calls: {sides}. They must make "
                "their calls in the same order, and a send waits for its receive"
            )
            # Once this rank moves on there is no cycle left for the others to find.
            for _, channel, _, _ in stuck:
                self._client.abandon(channel, error)
            raise error
