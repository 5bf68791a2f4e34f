"""What the launchers of a job on several hosts tell each other about one start of its ranks.

With it they all restart when any rank fails, and give the new start one name. A launcher that has
just come learns the job's history from the others. Each launcher also increments a heartbeat
counter, and watches that of the next host.
"""

import json
import secrets
import socket
import threading
import time
from dataclasses import asdict, replace
from typing import NamedTuple

from torch.distributed import DistError, PrefixStore, Store  # type: ignore[attr-defined]

from .failures import Failure, lost_host
from .liveness import HEARTBEAT_SECONDS, LOST_SECONDS, StallTimer, StoreMonitor

# How long a launcher whose ranks have finished stays, in case another's fail.
_STAY_SECONDS = 300.0
# The store ends with its launcher, so each gives the others this long to learn of a success.
_LINGER_SECONDS = 2.0
_PREFIX = "sparseloom/round"
_NAME, _GROUP_SERVER, _SUCCESSES, _LEFT = "name", "group server", "successes", "left"
_FAILURE, _LOSS, _INFORMED = "failure", "loss", "informed"


class History(NamedTuple):
    """What a job remembers for as long as any of its launchers lives."""

    first_round: str
    """Its name. Empty in a launcher that has been in none."""
    restarts: int


def count_heartbeats(store: Store, host: int) -> int:
    return PrefixStore(_PREFIX, store).add(f"beats/{host}", 0)


class Round:
    """After construction only a thread of its own uses the store, where any call may block."""

    def __init__(
        self, store: Store, store_monitor: StoreMonitor, host: int, hosts: int, history: History
    ) -> None:
        """Waits for all hosts. `store` must be new to this round."""
        self._store = PrefixStore(_PREFIX, store)
        self._host, self._hosts, self._next_host = host, hosts, (host + 1) % hosts
        self._store_monitor = store_monitor
        self.name = self._store.compare_set(_NAME, "", secrets.token_hex(8)).decode()
        self._store.set(f"host/{host}", json.dumps([socket.gethostname(), *history]))
        everyone = self._store.multi_get([f"host/{each}" for each in range(hosts)])
        self._host_names, first_rounds, restarts = zip(*map(json.loads, everyone), strict=True)
        self.history = History(next(filter(None, first_rounds), self.name), max(restarts))
        store_monitor.note_answer()
        # Its port on host 0, or its address. Host 0 announces it.
        self.group_server: str | None = None
        self.failure: Failure | None = None
        # Every host has succeeded, or one has stopped waiting: nothing more can fail this one.
        self.is_over = False
        self._own_failure: Failure | None = None
        self._succeeded_at: float | None = None
        self._has_published_success = self._is_closed = False
        self._stall_timer = StallTimer()
        self._wake = threading.Event()
        self._watcher = store_monitor.start_client(self._watch, "sparseloom-round")

    @property
    def has_outcome(self) -> bool:
        return self.is_over or self.failure is not None

    def describe_host(self, host: int) -> str:
        return f"host {host} ({self._host_names[host]})"

    def close(self) -> None:
        """Afterwards `failure` names a lost host, if one was the cause of the ranks' errors."""
        self._is_closed = True
        self._wake.set()
        deadline = time.monotonic() + LOST_SECONDS + 2 * _LINGER_SECONDS
        while self._watcher.is_alive() and time.monotonic() < deadline:
            if self._store_monitor.loss():
                break
            self._watcher.join(HEARTBEAT_SECONDS)

    def announce_group_server(self, place: str) -> None:
        self.group_server = place
        self._wake.set()

    def announce_failure(self, failure: Failure) -> None:
        self._own_failure = failure
        self._wake.set()

    def announce_success(self) -> None:
        if self._succeeded_at is None:
            self._succeeded_at = time.monotonic()
            self._wake.set()

    def _watch(self) -> None:
        try:
            has_shared_server = False
            while True:
                # Read first, so that whatever was announced before the close is published.
                is_closed = self._is_closed
                has_shared_server = has_shared_server or self._share_group_server()
                self._publish()
                self._read_outcome()
                self._store_monitor.note_answer()
                if self.has_outcome:
                    return self._linger()
                if is_closed:
                    return
                self._wake.wait(HEARTBEAT_SECONDS)
                self._wake.clear()
        except DistError:
            self._store_monitor.note_loss()

    def _share_group_server(self) -> bool:
        if self.group_server is not None:
            self._store.set(_GROUP_SERVER, self.group_server)
        elif self._store.check([_GROUP_SERVER]):
            self.group_server = self._store.get(_GROUP_SERVER).decode()
        else:
            return False
        return True

    def _publish(self) -> None:
        self._store.add(f"beats/{self._host}", 1)
        self._watch_next_host()
        if self._own_failure:
            self._report(_FAILURE, self._own_failure)
        if self._succeeded_at is not None:
            if not self._has_published_success:
                self._has_published_success = True
                self._store.add(_SUCCESSES, 1)
            if time.monotonic() > self._succeeded_at + _STAY_SECONDS:
                self._store.set(_LEFT, "yes")

    def _watch_next_host(self) -> None:
        beats = self._store.add(f"beats/{self._next_host}", 0)
        is_silent = self._stall_timer.seconds(beats) > LOST_SECONDS
        # One that knows the outcome has stopped its heartbeats.
        if is_silent and not self._store.check([f"{_INFORMED}/{self._next_host}"]):
            who = f"the launcher of {self.describe_host(self._next_host)}"
            self._report(_LOSS, lost_host(f"{who} died, froze or was cut off"))

    def _report(self, key: str, failure: Failure) -> None:
        self._store.compare_set(key, "", json.dumps(asdict(replace(failure, traceback=""))))

    def _read(self, key: str) -> Failure | None:
        if not self._store.check([key]):
            return None
        return replace(Failure(**json.loads(self._store.get(key))), time=time.monotonic())

    def _read_outcome(self) -> None:
        if self._store.add(_SUCCESSES, 0) == self._hosts or self._store.check([_LEFT]):
            self.is_over = True
        else:
            self.failure = self._read(_LOSS) or self._read(_FAILURE)

    def _linger(self) -> None:
        """Ranks notice a dead host before launchers do, so after a failure each must answer."""
        deadline = time.monotonic() + _LINGER_SECONDS + (LOST_SECONDS if self.failure else 0)
        self._store.set(f"{_INFORMED}/{self._host}", "yes")
        informed = self._store.add(_INFORMED, 1)
        while informed < self._hosts and time.monotonic() < deadline:
            if self.failure:
                self._watch_next_host()
                if loss := self._read(_LOSS):
                    self.failure = loss
                    break
            time.sleep(HEARTBEAT_SECONDS / 4)
            informed = self._store.add(_INFORMED, 0)
            self._store_monitor.note_answer()
        time.sleep(2 * HEARTBEAT_SECONDS)  # until the others have read what ended this wait
