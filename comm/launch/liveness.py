"""Notices that the store through which a job's launchers meet is lost, and lets go of it.

A call to a torch store whose host has vanished or frozen never returns, whatever its timeout.
"""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable
from datetime import timedelta

from torch.distributed import DistError, TCPStore  # type: ignore[attr-defined]

from ..blocking import start_thread
from ..hosts import format_address, socket_copy

HEARTBEAT_SECONDS = 0.2
LOST_SECONDS = 6.0
# Longer, because torch asks for the names of both ends, which a resolver may be slow to give.
CONNECT_SECONDS = 60.0
# For the store's clients to end, once cut off. c10d's rendezvous sleeps a second between looks.
LAST_CALL_SECONDS = 2.5
_LONGEST_STEP_SECONDS = 1.0


class StallTimer:
    """Measures how long a counter has not changed, except while this process was stopped."""

    def __init__(self) -> None:
        self._count, self._seconds, self._polled_at = 0, 0.0, time.monotonic()

    def seconds(self, count: int) -> float:
        now = time.monotonic()
        passed = min(now - self._polled_at, _LONGEST_STEP_SECONDS)
        self._seconds = self._seconds + passed if count == self._count else 0.0
        self._count, self._polled_at = count, now
        return self._seconds


class StoreMonitor:
    """Follows one life of the store at `address`, by the answers that its clients report."""

    def __init__(self, address: tuple[str, int] | None) -> None:
        self.address = address
        self.place = "the host where the job's launchers meet"
        if address is not None:
            self.place = f"the host at {format_address(*address)}, where the job's launchers meet,"
        self._answers, self._stall_timer = 0, StallTimer()
        self._is_lost = False
        self._closed = threading.Event()
        self._clients: list[threading.Thread] = []

    @property
    def has_answered(self) -> bool:
        return self._answers > 0

    @property
    def is_closed(self) -> bool:
        return self._closed.is_set()

    def start_pings(self) -> None:
        """For a rendezvous that does not report the store's answers."""
        self.start_client(self._ping, "sparseloom-ping")

    def start_client(self, run: Callable[[], object], name: str) -> threading.Thread:
        """Starts a thread that uses the store, and that `close` waits for."""
        client = start_thread(run, name)
        self._clients = [*filter(threading.Thread.is_alive, self._clients), client]
        return client

    def note_answer(self) -> None:
        self._answers += 1

    def note_loss(self) -> None:
        self._is_lost = True

    def loss(self) -> str | None:
        """What to tell the user, once the store is lost. Must be polled: it drives the timer."""
        limit = LOST_SECONDS if self._answers else CONNECT_SECONDS
        if self.address is not None and self._stall_timer.seconds(self._answers) > limit:
            self._is_lost = True
        return f"{self.place} has ended, is frozen or cannot be reached" if self._is_lost else None

    def connect(self) -> TCPStore:
        """Waits for the store to listen, until closed. torch's own tries get ever rarer."""
        assert self.address is not None
        while not self.is_closed:
            try:
                socket.create_connection(self.address, 1).close()
            except (OSError, UnicodeError):
                self._closed.wait(HEARTBEAT_SECONDS)
                continue
            timeout = timedelta(seconds=LOST_SECONDS)
            store = TCPStore(*self.address, timeout=timeout, wait_for_workers=False)
            if not self.is_closed:
                return store
        raise DistError("nobody waits for this store any more")

    def close(self) -> None:
        """Also ends each call that waits for the store, so that none acts on it later."""
        self._closed.set()
        if self.address is not None:
            _hang_up(self.address[1])
        # A thread that comes back from torch while Python ends would abort the process.
        deadline = time.monotonic() + LAST_CALL_SECONDS
        for client in self._clients:
            client.join(max(deadline - time.monotonic(), 0))

    def _ping(self) -> None:
        try:
            # A client of its own, since a client's calls wait for each other.
            store = self.connect()
            while not self._closed.wait(HEARTBEAT_SECONDS):
                store.check(["sparseloom/ping"])
                self.note_answer()
        except DistError:
            self.note_loss()


def _hang_up(port: int) -> None:
    """Ends this process's connections to that port. torch's clients have no `close`."""
    for descriptor in map(int, os.listdir("/dev/fd")):
        # It may be closed by now, or be no connected socket.
        with contextlib.suppress(OSError), socket_copy(descriptor) as connection:
            is_internet = connection.family in (socket.AF_INET, socket.AF_INET6)
            if is_internet and connection.getpeername()[1] == port:
                connection.shutdown(socket.SHUT_RDWR)
