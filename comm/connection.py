"""The client end of a `Service`."""

import math
import os
import secrets
import time
import weakref
from collections.abc import Callable, Sequence
from typing import NoReturn

import zmq

from ..core.errors import InvalidArgumentError, PeerLostError, SparseloomError, WaitTimeoutError
from . import wire
from .hosts import format_address, parse_address
from .sockets import MonitoredSocket, poll_milliseconds, process_context
from .wire import Fields, Frame, Header

Check = Callable[[], object]
Reply = tuple[Fields, list[memoryview]]

DEFAULT_TIMEOUT = 300.0
_CHECK_INTERVAL_SECONDS = 0.05
_CONNECT_SECONDS = 6.0
# With the 5 s that heartbeats take to notice a frozen server, this stays under 10 s.
_RECONNECT_SECONDS = 2.0
_RETRY_MS = 25


def check_timeout(timeout: float) -> float:
    if isinstance(timeout, bool) or not isinstance(timeout, (int, float)) or not timeout >= 0:
        raise InvalidArgumentError(f"timeout must be 0 or more seconds, got {timeout!r:.100}")
    return float(timeout)


class Connection:
    """Carries one request at a time, for one thread at a time. Connects on construction.

    `failure` is None until the server is lost or has dropped this client, which is final.
    """

    def __init__(
        self, address: str, token: str | None, service: str, timeout: float = DEFAULT_TIMEOUT
    ) -> None:
        host, port = parse_address(address)
        token = wire.resolve_token(token)
        self.address = format_address(host, port)
        self.timeout = check_timeout(timeout)
        self.client = secrets.token_hex(16).encode()
        self.instance = b""
        self.max_frame_bytes = 0
        self.failure: str | None = None
        self._server = f"the {service} server at {self.address}"
        self._pid = os.getpid()
        self._key = b""
        self._number = 0
        self._op = ""
        self._unanswered: list[Frame] | None = None
        self._reply: Reply | Fields | None = None  # bare fields are those of an error
        self._was_connected = False
        self._give_up_at = time.monotonic() + min(self.timeout, _CONNECT_SECONDS)
        events = zmq.EVENT_DISCONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED
        self._dealer = MonitoredSocket(process_context(), zmq.DEALER, events)
        # At exit a daemon thread may still be using the socket, so that is left to the system.
        weakref.finalize(self, self._dealer.close).atexit = False
        try:
            self._connect(host)
            self._introduce(token, service)
        except BaseException:
            self.close()
            raise

    def request(
        self,
        op: str,
        fields: Fields | None = None,
        frames: Sequence[Frame] = (),
        *,
        timeout: float | None = None,
        check: Check | None = None,
    ) -> Reply:
        if timeout is not None:
            check_timeout(timeout)
        self.send(op, fields, frames)
        return self.receive(timeout=timeout, check=check)

    def send(self, op: str, fields: Fields | None = None, frames: Sequence[Frame] = ()) -> None:
        """Abandons any earlier request. Frames are not copied: keep them as they are meanwhile."""
        self._check_usable()
        sizes = wire.frame_sizes(frames)
        wire.check_frame_limits(sizes, self.max_frame_bytes)
        header = wire.encode_header(
            Header(op, self._number + 1, self.instance, sizes, fields or {})
        )
        self._number += 1
        self._op, self._reply = op, None
        self._unanswered = [header, wire.sign(self._key, header), *frames]
        self._dealer.send(self._unanswered)

    def receive(self, *, timeout: float | None = None, check: Check | None = None) -> Reply:
        """The reply to the last `send`. May be called again after a timeout or a failed `check`."""
        self._check_usable()
        if self._unanswered is None and self._reply is None:
            raise InvalidArgumentError(f"no request to {self._server} is open; call send first")
        self._wait_for_reply(timeout, check)
        reply, self._reply = self._reply, None
        assert reply is not None
        if isinstance(reply, dict):
            raise wire.error_from(reply)
        return reply

    def check_alive(self) -> None:
        """Raises PeerLostError if the server is lost. Never blocks, and needs no open request.

        The server's time to come back runs from the call that first finds it away, so poll.
        """
        self._check_usable()
        self._take_news(0)

    @property
    def is_idle(self) -> bool:
        return self._unanswered is None and self.failure is None

    def abandon(self) -> None:
        """Lets the server know that nobody waits for the open request, if there is one."""
        if self._unanswered is not None and self.failure is None:
            self.send(wire.PING)

    def close(self) -> None:
        self._dealer.close()

    def __enter__(self) -> "Connection":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _connect(self, host: str) -> None:
        dealer = self._dealer.socket
        # A fixed id lets the server recognise a reconnection that libzmq makes without Python.
        dealer.routing_id = self.client
        dealer.ipv6 = ":" in host
        dealer.sndhwm = 0
        dealer.reconnect_ivl = _RETRY_MS
        try:
            dealer.connect(f"tcp://{self.address}")
        except zmq.ZMQError as error:
            raise InvalidArgumentError(
                f"cannot connect to {self._server} ({error}); check the address"
            ) from None

    def _introduce(self, token: str, service: str) -> None:
        greeting, _ = self.request(wire.HELLO)
        found = wire.read_field(greeting, "service", str)
        if found != service:
            raise InvalidArgumentError(
                f"{self.address} is a {found:.100} server; give the address of a {service} server"
            )
        self.max_frame_bytes = wire.read_field(greeting, "max_frame_bytes", int)
        self._key = wire.signing_key(token, self.instance, self.client)
        self.request(wire.ATTACH)

    def _check_usable(self) -> None:
        if os.getpid() != self._pid:
            raise SparseloomError(
                f"the connection to {self._server} belongs to process {self._pid}, and its forked "
                f"child {os.getpid()} cannot use it; make this call in the parent"
            )
        if self.failure is not None:
            raise PeerLostError(self.failure)
        if self._dealer.socket.closed:
            raise InvalidArgumentError(f"the connection to {self._server} is closed; connect again")

    def _wait_for_reply(self, timeout: float | None, check: Check | None) -> None:
        timeout = self.timeout if timeout is None else check_timeout(timeout)
        now = time.monotonic()
        deadline = now + timeout
        next_check = now + _CHECK_INTERVAL_SECONDS if check else math.inf
        while self._reply is None:
            wake_at = min(deadline, next_check, self._give_up_at)
            if self._take_news(wake_at - time.monotonic()):
                return
            now = time.monotonic()
            if now >= deadline:
                raise WaitTimeoutError(
                    f"{self._server} did not answer {self._op!r} within {timeout:g} s; "
                    "if it is only busy, raise the timeout"
                )
            if check and now >= next_check:
                check()
                next_check = time.monotonic() + _CHECK_INTERVAL_SECONDS

    def _take_news(self, seconds: float) -> bool:
        """Waits this long for anything to happen, and says whether the awaited reply came."""
        ready = dict(self._dealer.poller.poll(poll_milliseconds(seconds)))
        if self._dealer.monitor in ready:
            self._follow_events()
        # A reply that has come counts, whatever has happened to the server since.
        while parts := self._dealer.receive():
            if self._accept(parts):
                return True
        if time.monotonic() >= self._give_up_at:
            self._give_up_unless_reconnected()
        return False

    def _follow_events(self) -> None:
        for event in self._dealer.take_events():
            if event == zmq.EVENT_DISCONNECTED:
                self._give_up_at = min(self._give_up_at, time.monotonic() + _RECONNECT_SECONDS)
                continue
            if self._was_connected and self._unanswered:
                # The request or its reply may have gone down with the old connection.
                self._dealer.send(self._unanswered)
            elif self._was_connected:
                # Under number 0, which only a server that does not know this client answers.
                header = wire.encode_header(Header(wire.PING, 0, self.instance, [], {}))
                self._dealer.send([header, wire.sign(self._key, header)])
            self._was_connected, self._give_up_at = True, math.inf

    def _give_up_unless_reconnected(self) -> None:
        # Another thread may have held the GIL since the last poll.
        self._follow_events()
        if time.monotonic() < self._give_up_at:
            return
        if self._was_connected:
            self._fail("died or cannot be reached; restart it and the job")
        self._fail("does not answer; check the address and that the server runs")

    def _accept(self, parts: list[memoryview]) -> bool:
        if parts == [wire.FILLER]:
            return False
        header = wire.decode_header(parts[0])
        self.instance = self.instance or header.instance
        if header.instance != self.instance:
            self._fail("was restarted and no longer knows this process; restart the job")
        if header.op == wire.DROPPED:
            self._fail("gave this process up while it was stopped or cut off; connect again")
        # A request that the server could not even read is refused under number 0.
        if self._unanswered and header.op == wire.ERROR and header.number in (self._number, 0):
            self._reply, self._unanswered = header.fields, None
        elif self._unanswered and header.op == wire.REPLY and header.number == self._number:
            self._reply, self._unanswered = (header.fields, wire.payload_of(header, parts)), None
        else:
            return False
        return True

    def _fail(self, cause: str) -> NoReturn:
        self.failure = f"{self._server} {cause}"
        self.close()
        raise PeerLostError(self.failure)
