"""A ZeroMQ socket with a monitor, for both ends of a connection. A server may end its pings."""

import atexit
import math
import os
import secrets
import struct
from collections.abc import Sequence
from typing import cast

import zmq
import zmq.utils.garbage

from .wire import FILLER, Frame

# libzmq's own thread sends and answers these, so they go on while Python holds the GIL.
HEARTBEAT_INTERVAL_MS = 1_000
HEARTBEAT_TIMEOUT_MS = 4_000
HANDSHAKE_EVENTS = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED

# Plain ints, because arithmetic on pyzmq's enums costs more than sending a frame.
_LAST_FRAME = int(zmq.DONTWAIT)
_MORE_FRAMES = int(zmq.DONTWAIT | zmq.SNDMORE)
_EVENTS, _READABLE = int(zmq.EVENTS), int(zmq.POLLIN)
_LONGEST_POLL_SECONDS = 3_600
_EVENT = struct.Struct("=HI")


class _LastingContext(zmq.Context[zmq.Socket[bytes]]):
    def __del__(self) -> None:
        """Never terminated: that would close sockets under daemon threads, or wait for them."""


_contexts: dict[int, _LastingContext] = {}

# pyzmq's exit handler ends its sending without a copy. This one runs just before, so that a
# program's own exit handlers can still take a step.
_is_exiting: list[bool] = []
atexit.register(_is_exiting.append, True)


def process_context() -> zmq.Context[zmq.Socket[bytes]]:
    """This process's context. A forked child gets its own, and leaves the inherited one alone."""
    pid = os.getpid()
    return _contexts.get(pid) or _contexts.setdefault(pid, _LastingContext())


def poll_milliseconds(seconds: float) -> int:
    return math.ceil(min(max(seconds, 0), _LONGEST_POLL_SECONDS) * 1000)


def descriptor_of(part: memoryview) -> int:
    """The descriptor of the TCP connection on which `MonitoredSocket.receive` got this frame."""
    return cast(zmq.Frame, part.obj).get(zmq.SRCFD)


class MonitoredSocket:
    """Reports the chosen connection `events`. For one thread at a time."""

    def __init__(self, context: zmq.Context[zmq.Socket[bytes]], kind: int, events: int) -> None:
        self._pid = os.getpid()
        self._is_mid_send = False
        self._is_mid_receive = False
        # pyzmq starts threads for its first uncopied frame, and later there may be no memory.
        zmq.Frame(FILLER, copy=bool(_is_exiting))
        self.socket = context.socket(kind)
        self.socket.linger = 0
        self.socket.heartbeat_ivl = HEARTBEAT_INTERVAL_MS
        self.socket.heartbeat_timeout = HEARTBEAT_TIMEOUT_MS
        # A full queue stops libzmq reading heartbeats, and version 4.3 then aborts the process.
        self.socket.rcvhwm = 0
        endpoint = f"inproc://monitor-{secrets.token_hex(8)}"
        self.socket.monitor(endpoint, events)
        self.monitor = context.socket(zmq.PAIR)
        self.monitor.linger = 0
        # libzmq's thread would block on a full monitor.
        self.monitor.rcvhwm = 0
        self.monitor.connect(endpoint)
        self.poller = zmq.Poller()
        self.poller.register(self.socket, zmq.POLLIN)
        self.poller.register(self.monitor, zmq.POLLIN)

    def connect(self, address: str) -> None:
        self.socket.ipv6 = address.startswith("[")
        self.socket.connect(f"tcp://{address}")

    def send(self, parts: Sequence[Frame]) -> None:
        if self._is_mid_send:
            # An error cut the last message short. Ended here, it is refused and spoils no other.
            self.socket.send(FILLER, _LAST_FRAME)
        self._is_mid_send = True
        try:
            for part in parts[:-1]:
                self.socket.send(part, _MORE_FRAMES, copy=bool(_is_exiting))
            self.socket.send(parts[-1], _LAST_FRAME, copy=bool(_is_exiting))
        except zmq.ZMQError:
            # Only a first frame is ever refused.
            self._is_mid_send = False
            raise
        self._is_mid_send = False

    def receive(self) -> list[memoryview] | None:
        """The next message, if one has come."""
        while self._is_mid_receive and self.socket.rcvmore:
            self.socket.recv()
        self._is_mid_receive = True
        try:
            frames = [self.socket.recv(_LAST_FRAME, copy=False)]
        except zmq.Again:
            frames = []
        while frames and frames[-1].more:
            frames.append(self.socket.recv(copy=False))
        self._is_mid_receive = False
        return [frame.buffer for frame in frames] or None

    def has_message(self) -> bool:
        """Cheaper than a `receive` that finds nothing."""
        return bool(cast(int, self.socket.get(_EVENTS)) & _READABLE)

    def take_events(self) -> list[tuple[int, int]]:
        """Each event's kind, and its value: for most kinds the connection's descriptor."""
        events = []
        while self.monitor.poll(0):
            events.append(_EVENT.unpack(self.monitor.recv_multipart()[0]))
        return events

    def close(self, linger_ms: int = 0) -> None:
        if os.getpid() == self._pid and not self.socket.closed:
            # First, or libzmq's thread could block on an event that nobody will read.
            self.socket.disable_monitor()
            self.monitor.close()
            self.socket.close(linger_ms)
