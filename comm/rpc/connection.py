"""The client end of a `Service`."""

import _thread
import contextlib
import math
import os
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NoReturn

import msgspec
import zmq

from ...core.errors import (
    AuthenticationError,
    InvalidArgumentError,
    PeerLostError,
    SparseloomError,
    WaitTimeoutError,
)
from ...core.memory.recycling import result_bytes
from ..hosts import format_address, parse_address
from . import wire
from .encryption import encryption_keys
from .large_messages import SLOW_LINK_GRACE_SECONDS, Incoming, LinkSpeed, Outgoing
from .refusals import explain_refusal
from .sockets import HANDSHAKE_EVENTS, MonitoredSocket, poll_milliseconds, process_context
from .wire import Fields, Frame, Header

Check = Callable[[], object]
Reply = tuple[Fields, list[memoryview]]

DEFAULT_TIMEOUT = 300.0
_CHECK_INTERVAL_SECONDS = 0.05
_CONNECT_SECONDS = 6.0
# With the 5 s that heartbeats take to notice a frozen server, this stays under 10 s.
_RECONNECT_SECONDS = 2.0
_RETRY_MS = 25
_BACKGROUND_POLL_SECONDS = 0.02
_HANDOVER_POLL_SECONDS = 0.0002

_connections: "weakref.WeakValueDictionary[bytes, Connection]" = weakref.WeakValueDictionary()


def check_timeout(timeout: float) -> float:
    if isinstance(timeout, bool) or not isinstance(timeout, (int, float)) or not timeout >= 0:
        raise InvalidArgumentError(f"timeout must be 0 or more seconds, got {timeout!r:.100}")
    return float(timeout)


class _Greeting(msgspec.Struct):
    service: str
    max_frame_bytes: int


@dataclass(slots=True)
class _Call:
    op: str
    number: int
    request: Outgoing
    arriving: Incoming | None = None
    answer: Reply | Fields | None = None  # bare fields are those of an error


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
        self._encryption = encryption_keys(token)
        self._number = 0
        self._call: _Call | None = None
        self._speed = LinkSpeed(is_encrypted=self._encryption is not None)
        self._was_connected = self._is_closed = self._gets_large_replies = False
        # Set while a message or an event is processed, so it stays set if Ctrl-C interrupts that.
        self._needs_new_socket = False
        # Between the caller's calls, a background thread may take the lock and use the socket.
        self._is_released = False
        self._background = threading.Lock()
        self._connect_by = time.monotonic() + min(self.timeout, _CONNECT_SECONDS)
        self._give_up_at = self._connect_by
        # The last is in use, and any others are about to be closed.
        self._dealers: list[MonitoredSocket] = []
        # At exit a daemon thread may still be using the socket, so that is left to the system.
        weakref.finalize(self, _close_all, self._dealers).atexit = False
        _connections[self.client] = self
        try:
            self._connect()
            self._handshake(token, service)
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
        self._send(op, fields, frames)
        return self.receive(timeout=timeout, check=check)

    def send(self, op: str, fields: Fields | None = None, frames: Sequence[Frame] = ()) -> None:
        """Abandons any earlier request. Frames are not copied: keep them as they are meanwhile."""
        self._send(op, fields, frames)
        self._release_socket()

    def receive(self, *, timeout: float | None = None, check: Check | None = None) -> Reply:
        """The reply to the last `send`. May be called again after a wait that was cut short."""
        self._claim_socket()
        call = self._call
        if call is None:
            raise InvalidArgumentError(f"no request to {self._server} is open; call send first")
        try:
            answer = self._wait_for_answer(call, timeout, check)
        except Exception:
            self._release_socket()
            raise
        self._call = None
        if isinstance(answer, dict):
            raise wire.error_from(answer)
        return answer

    def check_alive(self) -> None:
        """Raises PeerLostError if the server is lost. Never blocks, and needs no open request.

        Poll it: the time allowed for a reconnection counts from the call that sees the break.
        """
        self._claim_socket()
        self._poll(0)
        self._release_socket()

    @property
    def is_idle(self) -> bool:
        return self._open_call() is None and self.failure is None

    def abandon(self) -> None:
        """Lets the server know that nobody waits for the open request, if there is one."""
        if self._open_call() and self.failure is None:
            self.send(wire.PING)

    def close(self) -> None:
        self._is_closed = True
        if os.getpid() == self._pid:
            self._end_background_work()
            _close_all(self._dealers)

    def __enter__(self) -> "Connection":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _dealer(self) -> MonitoredSocket:
        return self._dealers[-1]

    def _connect(self) -> None:
        """Replaces any earlier socket, and thereby whatever was half sent or half read."""
        self._dealers.append(MonitoredSocket(process_context(), zmq.DEALER, HANDSHAKE_EVENTS))
        dealer = self._dealer.socket
        # A fixed id lets the server recognise a reconnection, also one that libzmq makes alone.
        dealer.routing_id = self.client
        dealer.sndhwm = 0
        dealer.reconnect_ivl = _RETRY_MS
        if self._encryption:
            self._encryption.secure_client(dealer)
        try:
            self._dealer.connect(self.address)
        except zmq.ZMQError as error:
            raise InvalidArgumentError(
                f"cannot connect to {self._server} ({error}); check the address"
            ) from None
        _close_all(self._dealers[:-1])
        del self._dealers[:-1]

    def _reconnect(self) -> None:
        self._connect()
        # The old socket's last events are unread, so an earlier deadline may be out of date.
        self._give_up_at = self._reconnect_deadline()
        self._needs_new_socket = False

    def _reconnect_deadline(self) -> float:
        call = self._open_call()
        is_large = call is not None and (call.request.is_large or self._gets_large_replies)
        return time.monotonic() + (SLOW_LINK_GRACE_SECONDS if is_large else _RECONNECT_SECONDS)

    def _handshake(self, token: str, service: str) -> None:
        greeting = wire.parse_fields(self.request(wire.HELLO)[0], _Greeting)
        if greeting.service != service:
            raise InvalidArgumentError(
                f"{self.address} is a {greeting.service:.100} server; "
                f"give the address of a {service} server"
            )
        self.max_frame_bytes = greeting.max_frame_bytes
        self._key = wire.signing_key(token, self.instance, self.client)
        self.request(wire.ATTACH)

    def _claim_socket(self) -> None:
        """Makes the socket the calling thread's, or raises why it cannot be used."""
        if os.getpid() != self._pid:
            raise SparseloomError(
                f"the connection to {self._server} belongs to process {self._pid}, and its forked "
                f"child {os.getpid()} cannot use it; make this call in the parent"
            )
        self._end_background_work()
        if self.failure is not None:
            raise PeerLostError(self.failure)
        if self._is_closed:
            raise InvalidArgumentError(f"the connection to {self._server} is closed; connect again")

    def _open_call(self) -> _Call | None:
        call = self._call
        return call if call and call.answer is None else None

    def _send(self, op: str, fields: Fields | None, frames: Sequence[Frame]) -> None:
        self._claim_socket()
        sizes = wire.frame_sizes(frames)
        wire.check_frame_limits(sizes, self.max_frame_bytes)
        number, caught_up = self._number + 1, self._open_call() is None
        header = Header(op, number, self.instance, sizes, fields or {}, False, caught_up)
        request = Outgoing(header, tuple(frames), self._speed, caught_up)
        if self._needs_new_socket:
            self._reconnect()
        self._needs_new_socket = True
        self._number = number
        self._call = _Call(op, number, request)
        request.start(self._transmit)
        self._needs_new_socket = False

    def _transmit(self, header: bytes, frames: Sequence[Frame]) -> None:
        # Refused only after a break, whose event leads to a new socket and a repeat.
        with contextlib.suppress(zmq.Again):
            self._dealer.send([header, wire.sign(self._key, header), *frames])

    def _wait_for_answer(
        self, call: _Call, timeout: float | None, check: Check | None
    ) -> Reply | Fields:
        timeout = self.timeout if timeout is None else check_timeout(timeout)
        now = time.monotonic()
        deadline = now + timeout
        next_check = now + _CHECK_INTERVAL_SECONDS if check else math.inf
        while call.answer is None:
            if self._poll(min(deadline, next_check) - time.monotonic()):
                continue
            now = time.monotonic()
            if now >= deadline:
                raise WaitTimeoutError(
                    f"{self._server} did not answer {call.op!r} within {timeout:g} s; "
                    "if it is only busy or the network slow, raise the timeout"
                )
            if check and now >= next_check:
                check()
                next_check = time.monotonic() + _CHECK_INTERVAL_SECONDS
        return call.answer

    def _poll(self, seconds: float) -> bool:
        """Waits this long for anything to happen, and says whether the awaited answer came."""
        if self._needs_new_socket:
            self._reconnect()
        dealer = self._dealer
        ready = dealer.poller.poll(
            poll_milliseconds(min(seconds, self._give_up_at - time.monotonic()))
        )
        # With the deadline past, another thread may have held the GIL since the poll.
        is_overdue = time.monotonic() >= self._give_up_at
        if not ready and not is_overdue:
            return False
        self._needs_new_socket = True
        has_broken = (is_overdue or dealer.monitor in dict(ready)) and self._follow_events()
        # An answer that has come counts, whatever has happened to the server since.
        is_answered = False
        while not is_answered and (parts := dealer.receive()):
            is_answered = self._accept(parts)
        if has_broken and not self._was_connected:
            self._check_for_refusal()
        if has_broken and self._was_connected and self._give_up_at < math.inf:
            # libzmq does not come back by itself if it had no memory for a frame.
            self._connect()
            has_broken = False
        # libzmq would send the large pieces that it still holds, and each could break the link.
        call = self._open_call()
        self._needs_new_socket = has_broken and call is not None and call.request.is_large
        if is_overdue and not is_answered and time.monotonic() >= self._give_up_at:
            if self._was_connected:
                self._fail("died or cannot be reached; restart it and the job")
            self._fail("does not answer; check the address and that the server runs")
        return is_answered

    def _check_for_refusal(self) -> None:
        """For a first handshake. A server that refuses a later one has replaced a lost server."""
        if cause := explain_refusal(self.address, self._encryption, self._connect_by):
            raise AuthenticationError(f"{self._server} {cause}")

    def _follow_events(self) -> bool:
        """Whether the connection broke."""
        has_broken = False
        for event, _ in self._dealer.take_events():
            if event == zmq.EVENT_DISCONNECTED:
                self._give_up_at = min(self._give_up_at, self._reconnect_deadline())
                has_broken = True
                continue
            if self._was_connected and self._key:
                # Under number 0, which only a server that does not know this client answers.
                self._transmit(wire.encode_header(Header(wire.PING, 0, self.instance, [], {})), ())
            if self._was_connected and (call := self._open_call()):
                # The request or its reply may have gone down with the old connection.
                call.request.repeat(self._transmit)
            self._was_connected, self._give_up_at = True, math.inf
        return has_broken

    def _accept(self, parts: list[memoryview]) -> bool:
        """Whether this message completes the awaited answer."""
        if parts == [wire.FILLER]:
            return False
        header = wire.decode_header(parts[0])
        self.instance = self.instance or header.instance
        if header.instance != self.instance:
            self._fail("was restarted and no longer knows this process; restart the job")
        if header.op == wire.DROPPED:
            self._fail("gave this process up while it was stopped or cut off; connect again")
        call = self._open_call()
        # A request that the server could not even read is refused under number 0.
        if call and header.op == wire.ERROR and header.number in (call.number, 0):
            call.answer = header.fields
        elif call and header.number == call.number:
            frames = wire.payload_of(header, parts)
            if header.op == wire.RECEIPT:
                call.request.take_receipt(header.fields, self._transmit)
            elif header.op == wire.REPLY and not header.in_pieces:
                call.answer = header.fields, frames
            else:
                self._collect_reply(call, header, frames)
        return call is not None and call.answer is not None

    def _collect_reply(self, call: _Call, header: Header, frames: list[memoryview]) -> None:
        if header.op == wire.REPLY and call.arriving is None:
            self._gets_large_replies = True  # later ones may come whole and unannounced
            try:
                call.arriving = Incoming(header, lambda size: result_bytes(size).data)
            except MemoryError as error:
                refusal = wire.no_room_for(sum(header.sizes), "this process", error)
                call.answer = wire.error_fields(refusal)
                return
            _receive_others_in_background()
        if call.arriving:
            if header.op == wire.PIECE:
                call.arriving.take_piece(header.fields, frames)
            call.arriving.confirm(self._transmit)
            if not call.arriving.missing_bytes:
                call.answer = call.arriving.header.fields, call.arriving.frames

    def _release_socket(self) -> None:
        if call := self._open_call():
            self._is_released = True
            if not call.request.is_sent:
                self._start_background_work()

    def _start_background_work(self) -> None:
        """Pieces move only while their receipts are read, and the caller has other things to do."""
        if self._is_released and self._pid == os.getpid() and not self._background.locked():
            # Without memory for a thread, the rest moves in `receive`. Unlike a Thread's start,
            # this one call cannot be cut in two by Ctrl-C.
            with contextlib.suppress(RuntimeError):
                _thread.start_new_thread(self._work_in_background, ())

    def _work_in_background(self) -> None:
        deadline = time.monotonic() + self.timeout
        # The caller meets any error again, when it goes on from here.
        with self._background, contextlib.suppress(Exception):
            while self._is_released and not self._is_closed and self._open_call():
                self._poll(_BACKGROUND_POLL_SECONDS)
                if time.monotonic() > deadline:
                    return

    def _end_background_work(self) -> None:
        self._is_released = False
        # Polled and not acquired, since Ctrl-C could leave the lock held.
        while self._background.locked():
            time.sleep(_HANDOVER_POLL_SECONDS)

    def _fail(self, cause: str) -> NoReturn:
        self.failure = f"{self._server} {cause}"
        self._is_closed = True
        _close_all(self._dealers)
        raise PeerLostError(self.failure)


def _close_all(dealers: Sequence[MonitoredSocket]) -> None:
    for dealer in dealers:
        dealer.close()


def _receive_others_in_background() -> None:
    """A caller reads several servers' replies in turn, and a slow one must not stall the rest."""
    for reference in _connections.valuerefs():
        if connection := reference():
            connection._start_background_work()
