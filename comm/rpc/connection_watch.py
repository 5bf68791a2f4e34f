"""Hangs up on a server's connections that fall silent, or send too much without the token.

Both go by the kernel's count of the bytes received, which needs Linux. libzmq queues whatever
comes, and shows a message only once it has ended, which it need never do. And its own pings are
unsafe in a server: if a client reconnects and its old connection then delivers a message and
breaks, version 4.3 aborts the process at the next ping there. Without pings it only keeps that
descriptor open.
"""

import contextlib
import functools
import socket
import struct
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from ...core.limits import MAX_UNAUTHENTICATED_BYTES
from ..hosts import socket_copy
from .event_loop import Callback, EventLoop
from .sockets import HEARTBEAT_TIMEOUT_MS

_SIZE_CHECK_SECONDS = 0.01
_SILENCE_CHECK_SECONDS = 0.5
# With many connections the checks are rarer, so that they never take much of the server's time.
_EXTRA_SECONDS_EACH = 0.0002
_SILENT_SECONDS = HEARTBEAT_TIMEOUT_MS / 1000 + _SILENCE_CHECK_SECONDS
# Together longer than a client's pause between pings, for a job that was stopped as a whole.
_FEWEST_SILENT_CHECKS = 4
# More than pings amount to between two checks.
_UPLOAD_BYTES = 1_024
# Linux's struct tcp_info, up to and including tcpi_bytes_received.
_BYTES_RECEIVED = struct.Struct("128xQ")
_NO_LINGER = struct.pack("ii", 1, 0)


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
            return _bytes_received(connection) > 0
    return False


def _bytes_received(connection: socket.socket) -> int:
    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_RECEIVED.size)
    return int(_BYTES_RECEIVED.unpack(info)[0])


@dataclass
class _Peer:
    received: int = 0
    heard_at: float = field(default_factory=time.monotonic)
    silent_checks: int = 0
    keep_alive: Callback | None = None


class ConnectionWatch:
    """Tracks them by libzmq's descriptors. `refresh` makes any pending `add` and `discard`."""

    def __init__(self, loop: EventLoop, port: int, refresh: Callback) -> None:
        self._loop, self._port, self._refresh = loop, port, refresh
        self._peers: dict[int, _Peer] = {}
        self._unauthenticated: set[int] = set()
        self._due_checks: set[Callback] = set()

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
                delay = max(seconds, _EXTRA_SECONDS_EACH * count)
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
        sizes = sorted((self._bytes_from(each), each) for each in self._unauthenticated)
        total = sum(size for size, _ in sizes)
        while total > MAX_UNAUTHENTICATED_BYTES:
            size, descriptor = sizes.pop()
            total -= size
            self._hang_up(descriptor)

    def _close_the_silent(self) -> None:
        now = time.monotonic()
        for descriptor, peer in list(self._peers.items()):
            received = self._bytes_from(descriptor)
            if peer.keep_alive and received > peer.received + _UPLOAD_BYTES:
                peer.keep_alive()
            if received != peer.received:
                peer.received, peer.heard_at, peer.silent_checks = received, now, 0
                continue
            peer.silent_checks += 1
            is_overdue = now - peer.heard_at >= _SILENT_SECONDS
            if is_overdue and peer.silent_checks >= _FEWEST_SILENT_CHECKS:
                self._hang_up(descriptor)

    def _hang_up(self, descriptor: int) -> None:
        with contextlib.suppress(OSError), self._borrow(descriptor) as connection:
            # No event will come for one that libzmq has stopped reading.
            self.discard(descriptor)
            # With a reset, or a sender could stay blocked on the closed window.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGER)
            connection.shutdown(socket.SHUT_RDWR)

    def _bytes_from(self, descriptor: int) -> int:
        with contextlib.suppress(OSError), self._borrow(descriptor) as connection:
            return _bytes_received(connection)
        return 0

    @contextlib.contextmanager
    def _borrow(self, descriptor: int) -> Iterator[socket.socket]:
        """libzmq may have just closed the descriptor, and the number may mean something else."""
        with socket_copy(descriptor) as connection:
            if connection.family == socket.AF_UNIX or connection.getsockname()[1] != self._port:
                raise ConnectionAbortedError
            yield connection
