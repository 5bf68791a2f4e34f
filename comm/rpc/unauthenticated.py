"""Bounds what a server takes from connections that have not shown its token.

libzmq queues whatever comes, and shows a message only once it has ended, which it need never do.
So the bytes are counted where the kernel counts them. That needs Linux.
"""

import contextlib
import socket
import struct
import sys
from collections.abc import Iterator

from ...core.limits import MAX_UNAUTHENTICATED_BYTES
from ..hosts import socket_copy
from .event_loop import Callback, EventLoop

_CHECK_SECONDS = 0.01
# With many connections the checks are rarer, so that they never take much of the server's time.
_EXTRA_SECONDS_EACH = 0.0002
# Linux's struct tcp_info, up to and including tcpi_bytes_received.
_BYTES_RECEIVED = struct.Struct("128xQ")
_NO_LINGER = struct.pack("ii", 1, 0)


class UnauthenticatedConnections:
    """Tracks them by libzmq's descriptors. `refresh` makes any pending `add` and `discard`."""

    def __init__(self, loop: EventLoop, port: int, refresh: Callback) -> None:
        self._loop, self._port, self._refresh = loop, port, refresh
        self._descriptors: set[int] = set()
        self._is_check_due = False

    def add(self, descriptor: int) -> None:
        if sys.platform == "linux":
            self._descriptors.add(descriptor)
            self._schedule_check()

    def discard(self, descriptor: int) -> None:
        self._descriptors.discard(descriptor)

    def _schedule_check(self) -> None:
        if self._descriptors and not self._is_check_due:
            self._is_check_due = True
            delay = _CHECK_SECONDS + _EXTRA_SECONDS_EACH * len(self._descriptors)
            self._loop.call_later(delay, self._close_the_largest)

    def _close_the_largest(self) -> None:
        self._is_check_due = False
        self._refresh()
        sizes = sorted((self._bytes_from(each), each) for each in self._descriptors)
        total = sum(size for size, _ in sizes)
        while total > MAX_UNAUTHENTICATED_BYTES:
            size, descriptor = sizes.pop()
            total -= size
            with contextlib.suppress(OSError), self._borrow(descriptor) as connection:
                # With a reset, or a sender could stay blocked on the closed window.
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGER)
                connection.shutdown(socket.SHUT_RDWR)
        self._schedule_check()

    def _bytes_from(self, descriptor: int) -> int:
        with contextlib.suppress(OSError, struct.error), self._borrow(descriptor) as connection:
            info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_RECEIVED.size)
            return int(_BYTES_RECEIVED.unpack(info)[0])
        return 0

    @contextlib.contextmanager
    def _borrow(self, descriptor: int) -> Iterator[socket.socket]:
        """libzmq may have just closed the descriptor, and the number may mean something else."""
        with socket_copy(descriptor) as connection:
            if connection.family == socket.AF_UNIX or connection.getsockname()[1] != self._port:
                raise ConnectionAbortedError
            yield connection
