"""Hangs up on a server's connections that fall silent, or send too much without the token.

Both go by what the kernel has received, which needs Linux. libzmq queues whatever comes, and shows
a message only once it has ended, which it need never do. And its own pings are unsafe in a server:
if a client reconnects and its old connection then delivers a message and breaks, version 4.3
aborts the process at the next ping there. Without pings it only keeps that descriptor open.
"""

import contextlib
import functools
import os
import socket
import struct
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ...core.limits import MAX_UNAUTHENTICATED_BYTES
from ..blocking import start_thread
from .event_loop import Callback, EventLoop
from .sockets import HEARTBEAT_TIMEOUT_MS

_SIZE_CHECK_SECONDS = 0.01
_SILENCE_CHECK_SECONDS = 0.5
# With many connections the checks are rarer, so that they never take much of the server's time.
_SECONDS_EACH = 0.0002
_SILENT_SECONDS = HEARTBEAT_TIMEOUT_MS / 1000 + _SILENCE_CHECK_SECONDS
# A thread that wakes this late, in a process that has not been computing, was stopped.
_STOPPED_SECONDS = 1.5
# More than pings amount to between two checks.
_UPLOAD_BYTES = 1_024
# tcpi_last_data_recv and tcpi_bytes_received, in Linux's struct tcp_info.
_TCP_INFO = struct.Struct("52xI72xQ")
_NO_LINGER = struct.pack("ii", 1, 0)


class _Received(NamedTuple):
    milliseconds_ago: int
    size: int


def _received_by(connection: socket.socket) -> _Received:
    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    return _Received(*_TCP_INFO.unpack(info))


@functools.cache
def kernel_counts_bytes() -> bool:
    """Tried out, because a sandbox may pass for Linux and leave the count at 0."""
    if sys.platform == "linux":
        with (
            contextlib.suppress(OSError, struct.error),
            socket.create_server(("127.0.0.1", 0)) as listener,
            socket.create_connection(listener.getsockname(), 1) as connection,
        ):
            with listener.accept()[0] as peer:
                peer.sendall(b"x")
            connection.recv(1)
            return _received_by(connection).size > 0
    return False


class _AwakeClock:
    """Tells a process that was stopped, perhaps with its clients, from one that was only busy."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._awake_since = self._asked_at = time.monotonic()
        self._cpu_seconds = time.process_time()

    def seconds(self) -> float:
        """Since the last stop. Must be polled, by a thread that does nothing else."""
        with self._lock:
            now, cpu_seconds = time.monotonic(), time.process_time()
            if now - self._asked_at - (cpu_seconds - self._cpu_seconds) > _STOPPED_SECONDS:
                self._awake_since = now
            self._asked_at, self._cpu_seconds = now, cpu_seconds
            return now - self._awake_since

    def poll_until(self, ended: threading.Event) -> None:
        while not ended.wait(_SILENCE_CHECK_SECONDS):
            with contextlib.suppress(MemoryError):
                self.seconds()


@dataclass
class _Peer:
    size_received: int = 0
    keep_alive: Callback | None = None


class ConnectionWatch:
    """Tracks them by libzmq's descriptors. `refresh` makes any pending `add` and `discard`."""

    def __init__(self, loop: EventLoop, port: int, refresh: Callback) -> None:
        self._loop, self._port, self._refresh = loop, port, refresh
        self._peers: dict[int, _Peer] = {}
        self._unauthenticated: set[int] = set()
        self._due_checks: set[Callback] = set()
        self._awake = _AwakeClock()
        self._spare = self._nothing = -1

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Must surround the loop's run."""
        ended = threading.Event()
        # Held from the start, so that a server without a free descriptor can still look.
        with open(os.devnull, "rb") as spare, open(os.devnull, "rb") as nothing:
            self._spare, self._nothing = spare.fileno(), nothing.fileno()
            poller = start_thread(lambda: self._awake.poll_until(ended), "sparseloom-awake")
            try:
                yield
            finally:
                ended.set()
                poller.join()

    def add(self, descriptor: int) -> None:
        if kernel_counts_bytes():
            self._peers[descriptor] = _Peer()
            self._unauthenticated.add(descriptor)
            self._schedule_checks()

    def note_token(self, descriptor: int, keep_alive: Callback) -> None:
        """`keep_alive` sends the client a sign of life, for when its pings wait behind its data."""
        self._unauthenticated.discard(descriptor)
        if peer := self._peers.get(descriptor):
            peer.keep_alive = keep_alive

    def discard(self, descriptor: int) -> None:
        self._peers.pop(descriptor, None)
        self._unauthenticated.discard(descriptor)

    def _schedule_checks(self) -> None:
        for check, seconds, count in (
            (self._close_the_largest, _SIZE_CHECK_SECONDS, len(self._unauthenticated)),
            (self._close_the_silent, _SILENCE_CHECK_SECONDS, len(self._peers)),
        ):
            if count and check not in self._due_checks:
                delay = max(seconds, _SECONDS_EACH * count)
                self._loop.call_later(delay, functools.partial(self._run, check))
                self._due_checks.add(check)

    def _run(self, check: Callback) -> None:
        try:
            self._refresh()
            check()
        finally:
            self._due_checks.discard(check)
            self._schedule_checks()

    def _close_the_largest(self) -> None:
        sizes = sorted((self._received_on(each).size, each) for each in self._unauthenticated)
        total = sum(size for size, _ in sizes)
        while total > MAX_UNAUTHENTICATED_BYTES:
            size, descriptor = sizes.pop()
            total -= size
            self._hang_up(descriptor)

    def _close_the_silent(self) -> None:
        for descriptor, peer in list(self._peers.items()):
            received = self._received_on(descriptor)
            if peer.keep_alive and received.size > peer.size_received + _UPLOAD_BYTES:
                peer.keep_alive()
            peer.size_received = received.size
            is_silent = received.milliseconds_ago / 1000 >= _SILENT_SECONDS
            if is_silent and self._awake.seconds() >= _SILENT_SECONDS:
                self._hang_up(descriptor)

    def _hang_up(self, descriptor: int) -> None:
        # Now, since no event will come for one that libzmq has stopped reading.
        self.discard(descriptor)
        with contextlib.suppress(OSError), self._borrow(descriptor) as connection:
            # With a reset, or a sender could stay blocked on the closed window.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGER)
            connection.shutdown(socket.SHUT_RDWR)

    def _received_on(self, descriptor: int) -> _Received:
        with contextlib.suppress(OSError), self._borrow(descriptor) as connection:
            return _received_by(connection)
        return _Received(0, 0)

    @contextlib.contextmanager
    def _borrow(self, descriptor: int) -> Iterator[socket.socket]:
        """libzmq may have just closed the descriptor, and the number may mean something else."""
        with contextlib.ExitStack() as undo:
            undo.callback(os.dup2, self._nothing, self._spare, inheritable=False)
            connection = socket.socket(fileno=os.dup2(descriptor, self._spare, inheritable=False))
            undo.callback(connection.detach)
            if connection.family == socket.AF_UNIX or connection.getsockname()[1] != self._port:
                raise ConnectionAbortedError
            yield connection
