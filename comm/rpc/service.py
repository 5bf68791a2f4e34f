"""A single-threaded request server: authentication, at-most-once handling and client liveness."""

import hmac
import logging
import secrets
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import zmq

from ...core.checks import check_int
from ...core.errors import AuthenticationError, InvalidArgumentError, SparseloomError
from ...core.limits import MAX_HEADER_BYTES, MAX_UNCONFIRMED_BYTES
from ...core.memory.headroom import require_memory
from ..hosts import format_address, is_loopback, parse_address
from . import wire
from .connection_watch import ConnectionWatch, kernel_counts_bytes
from .encryption import FRAME_OVERHEAD_BYTES, encryption_keys
from .event_loop import Callback, EventLoop, Timer, call_guarded
from .large_messages import (
    SLOW_LINK_GRACE_SECONDS,
    SMALLEST_PIECE_BYTES,
    Incoming,
    LinkSpeed,
    Outgoing,
    Transmit,
)
from .sockets import MonitoredSocket, descriptor_of
from .wire import Fields, Frame, Header, T

# An error that there was no memory to send is tried again after this long.
_SECONDS_WITHOUT_MEMORY = 0.05
# Disconnections this close together share one round of probes.
_PROBE_DELAY_SECONDS = 0.1
# A living client's libzmq thread reconnects well within this.
_RECONNECT_GRACE_SECONDS = 0.4
_MESSAGES_PER_TURN = 64
_LAST_REPLIES_LINGER_MS = 200
_BACKLOG = 4_096

_log = logging.getLogger(__name__)


class Request:
    """One request. Its handler answers at once, or keeps it and answers later."""

    def __init__(
        self, service: "Service", client: bytes, header: Header, frames: list[memoryview]
    ) -> None:
        self.client = client
        self.fields = header.fields
        self.frames = frames
        self.is_open = True
        # Called if, before the answer, the client sends its next request or is lost.
        self.on_abandoned: Callback | None = None
        self._service = service
        self._number, self._caught_up = header.number, header.caught_up
        self._arrival = time.monotonic()
        self._timer: Timer | None = None

    def parse(self, kind: type[T]) -> T:
        """The fields as the msgspec struct `kind`; see `wire.parse_fields`."""
        return wire.parse_fields(self.fields, kind)

    def values(self, count: int) -> list[bytes]:
        """The byte strings that the client sent with `wire.join_values`."""
        return wire.split_values(self.fields, self.frames, count)

    def reply(self, fields: Fields | None = None, frames: Sequence[Frame] = ()) -> None:
        """Frames are not copied, and must stay unchanged until the client's next request."""
        self._answer(wire.REPLY, fields or {}, frames)

    def fail(self, error: BaseException) -> None:
        try:
            self._answer(wire.ERROR, wire.error_fields(error), ())
        except MemoryError:  # pieces that are on their way may hold the last of it
            self._service.call_later(_SECONDS_WITHOUT_MEMORY, partial(self.fail, error))

    def expire_after(self, seconds: float, callback: Callback) -> None:
        """Calls `callback()` if the request is still open this long after it came."""
        if self._timer:
            self._timer.cancel()
        self._timer = self._service.call_later(self._arrival + seconds - time.monotonic(), callback)

    def _answer(self, op: str, fields: Fields, frames: Sequence[Frame]) -> None:
        if self.is_open:
            message = self._service._compose_answer(self, op, fields, frames)
            self._close()
            self._service._deliver_answer(self.client, message)

    def _abandon(self) -> None:
        callback = self.on_abandoned
        self._close()
        if callback:
            call_guarded(callback)

    def _close(self) -> None:
        self.is_open = False
        self.on_abandoned = None
        if self._timer:
            self._timer.cancel()


@dataclass
class _Client:
    """A client has one request at a time, so only its latest is remembered."""

    key: bytes
    transmit: Transmit
    speed: LinkSpeed
    number: int = 0
    # Counted, so that a client that reconnected between two probes is not dropped.
    signs_of_life: int = 0
    # The request's three stages: its pieces arrive, its handler has it, and it is answered.
    arriving: Incoming | None = None
    pending: Request | None = None
    answer: Outgoing | None = None
    has_payload: bool = False


class Service(EventLoop):
    """Listens from construction on. Fill `handlers`, then `run`.

    `allocate` gives the memory for a frame that comes in pieces.
    """

    def __init__(
        self,
        name: str,
        host: str = "127.0.0.1",
        port: int = 0,
        token: str | None = None,
        max_frame_bytes: int = MAX_HEADER_BYTES,
        allocate: Callable[[int], Frame] = bytearray,
    ) -> None:
        self._token = wire.resolve_token(token)
        port = check_int("port", port, 0, 65_535)
        self._encryption = encryption_keys(self._token)
        _check_exposure(host, bool(self._token))
        super().__init__()
        self.name = name
        self.instance = secrets.token_bytes(16)
        self.handlers: dict[str, Callable[[Request], None]] = {
            wire.ATTACH: Request.reply,
            wire.PING: Request.reply,
        }
        self.on_client_lost: list[Callable[[bytes], object]] = []
        self._max_frame_bytes, self._allocate = max_frame_bytes, allocate
        self._clients: dict[bytes, _Client] = {}
        self._is_probe_due = False
        self._context = zmq.Context()
        events = zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED
        self._router = MonitoredSocket(self._context, zmq.ROUTER, events)
        try:
            self.address = self._bind(host, port)
        except (OSError, UnicodeError, zmq.ZMQError) as error:
            self.close()
            raise InvalidArgumentError(
                f"cannot listen on {format_address(host, port)} ({error}); "
                "choose an address of this machine and a free port, or port 0 for any"
            ) from None
        _, port = parse_address(self.address)
        self._connections = ConnectionWatch(self, port, self._follow_events)
        self.watch(self._router.socket, self._read_messages)
        self.watch(self._router.monitor, self._follow_events)

    def run(self) -> None:
        with self._connections.running():
            super().run()

    def close(self) -> None:
        self._router.close(_LAST_REPLIES_LINGER_MS)
        self._context.term()
        super().close()

    def _bind(self, host: str, port: int) -> str:
        ip = host if ":" in host else socket.gethostbyname(host)
        router = self._router.socket
        router.ipv6 = ":" in ip
        router.backlog = _BACKLOG
        largest_frame = min(max(self._max_frame_bytes, MAX_HEADER_BYTES), MAX_UNCONFIRMED_BYTES)
        if self._encryption:
            self._encryption.secure_server(router)
            largest_frame += FRAME_OVERHEAD_BYTES
        # libzmq drops a connection that announces a larger frame, before it allocates.
        router.maxmsgsize = largest_frame
        router.router_mandatory = True
        router.router_handover = True
        if kernel_counts_bytes():
            router.heartbeat_ivl = 0  # `ConnectionWatch` notices silence instead
        router.bind(f"tcp://{format_address(ip, port)}")
        _, port = parse_address(router.getsockopt_string(zmq.LAST_ENDPOINT))
        return format_address(socket.gethostname() if ip in ("0.0.0.0", "::") else ip, port)

    def _read_messages(self) -> None:
        for _ in range(_MESSAGES_PER_TURN):
            parts = self._router.receive()
            if parts is None:
                return
            if parts[1:] != [wire.FILLER]:
                self._receive(bytes(parts[0]), parts[1:])
            if not self._router.has_message():
                return

    def _receive(self, client: bytes, parts: list[memoryview]) -> None:
        number = 0
        try:
            header = wire.decode_header(parts[0])
            number = header.number
            frames = wire.payload_of(header, parts)
            wire.check_frame_limits(header.sizes, self._max_frame_bytes)
            if header.op == wire.HELLO:
                greeting = {"service": self.name, "max_frame_bytes": self._max_frame_bytes}
                self._send_once(client, wire.REPLY, number, greeting)
                return
            state = self._authenticate(client, header, parts)
            if state is None:
                self._send_once(client, wire.DROPPED, number, {})
                return
            if header.op in (wire.ATTACH, wire.PING):
                # A client begins each connection with one of these.
                self._follow_events()
                keep_alive = partial(self._send, client, [wire.FILLER])
                self._connections.note_token(descriptor_of(parts[0]), keep_alive)
            state.signs_of_life += 1
            if number > state.number and header.op not in (wire.PIECE, wire.RECEIPT):
                self._begin_request(client, state, header, frames)
            elif number == state.number:
                self._continue_request(client, state, header, frames)
        except SparseloomError as error:
            self._send_once(client, wire.ERROR, number, wire.error_fields(error))

    def _authenticate(
        self, client: bytes, header: Header, parts: list[memoryview]
    ) -> _Client | None:
        """None for a client that this server has forgotten, whose request may be a repeat."""
        if header.instance != self.instance:
            return None
        state = self._clients.get(client)
        key = state.key if state else wire.signing_key(self._token, self.instance, client)
        if self._token and not hmac.compare_digest(wire.sign(key, parts[0]), parts[1]):
            raise AuthenticationError(
                f"the {self.name} server at {self.address} was given a wrong token or none; "
                f"set {wire.TOKEN_VARIABLE} to the token that it was started with"
            )
        if state is None and header.op == wire.ATTACH:
            speed = LinkSpeed(is_encrypted=self._encryption is not None)
            state = self._clients[client] = _Client(key, partial(self._transmit, client), speed)
        return state

    def _begin_request(
        self, client: bytes, state: _Client, header: Header, frames: list[memoryview]
    ) -> None:
        if state.pending:
            state.pending._abandon()
        state.number, state.arriving, state.pending, state.answer = header.number, None, None, None
        size = sum(header.sizes)
        state.has_payload = size > SMALLEST_PIECE_BYTES
        if not header.in_pieces:
            self._handle(state, header, Request(self, client, header, frames))
            return
        # The unwritten parts of other arriving requests still count as free memory.
        promised = sum(c.arriving.missing_bytes for c in self._clients.values() if c.arriving)
        try:
            require_memory(size + promised, "receiving")
            state.arriving = Incoming(header, self._allocate)
        except MemoryError as error:
            server = f"the {self.name} server at {self.address}"
            Request(self, client, header, []).fail(wire.no_room_for(size, server, error))
        else:
            self._confirm_arrival(client, state, state.arriving)

    def _continue_request(
        self, client: bytes, state: _Client, header: Header, frames: list[memoryview]
    ) -> None:
        """The message is a piece, a receipt, or the request again after a broken connection."""
        if state.arriving:
            if header.op == wire.PIECE:
                state.arriving.take_piece(header.fields, frames)
            self._confirm_arrival(client, state, state.arriving)
        elif state.answer and header.op == wire.RECEIPT:
            state.answer.take_receipt(header.fields, state.transmit)
        elif state.answer and header.op != wire.PIECE:
            state.answer.repeat(state.transmit)

    def _confirm_arrival(self, client: bytes, state: _Client, arriving: Incoming) -> None:
        arriving.confirm(state.transmit)
        if not arriving.missing_bytes:
            state.arriving, header = None, arriving.header
            self._handle(state, header, Request(self, client, header, arriving.frames))

    def _handle(self, state: _Client, header: Header, request: Request) -> None:
        state.pending = request
        try:
            if header.op not in self.handlers:
                raise InvalidArgumentError(
                    f"a {self.name} server has no request {header.op!r:.100}; "
                    f"it has {', '.join(sorted(self.handlers))}"
                )
            self.handlers[header.op](request)
        except Exception as error:
            if not isinstance(error, SparseloomError):
                _log.exception("the handler of %r failed", header.op)
            request.fail(error)

    def _send_once(self, client: bytes, op: str, number: int, fields: Fields) -> None:
        """A reply that is not kept for a repeat, so its receiver need not have attached."""
        self._send(client, [wire.encode_header(Header(op, number, self.instance, [], fields)), b""])

    def _compose_answer(
        self, request: Request, op: str, fields: Fields, frames: Sequence[Frame]
    ) -> Outgoing:
        header = Header(op, request._number, self.instance, wire.frame_sizes(frames), fields)
        speed = self._clients[request.client].speed
        return Outgoing(header, tuple(frames), speed, request._caught_up)

    def _deliver_answer(self, client: bytes, answer: Outgoing) -> None:
        state = self._clients[client]
        state.pending, state.answer = None, answer
        state.has_payload |= answer.is_large
        answer.start(state.transmit)

    def _transmit(self, client: bytes, header: bytes, frames: Sequence[Frame]) -> None:
        if not self._send(client, [header, b"", *frames]):
            # Its disconnection may have been noted before its first message was read.
            self._schedule_probes()

    def _send(self, client: bytes, message: Sequence[Frame]) -> bool:
        """Whether the client is connected. One that does not read loses the message."""
        try:
            self._router.send([client, *message])
        except zmq.ZMQError as error:
            return error.errno == zmq.EAGAIN
        return True

    def _follow_events(self) -> None:
        for event, descriptor in self._router.take_events():
            if event == zmq.EVENT_ACCEPTED:
                self._connections.add(descriptor)
            else:
                self._connections.discard(descriptor)
                # An event does not say whose connection ended, so every client is probed.
                self._schedule_probes()

    def _schedule_probes(self) -> None:
        if not self._is_probe_due:
            self._is_probe_due = True
            self.call_later(_PROBE_DELAY_SECONDS, self._probe_clients)

    def _probe_clients(self) -> None:
        self._is_probe_due = False
        for client, state in self._clients.items():
            if self._send(client, [wire.FILLER]):
                state.signs_of_life += 1
            else:
                check = partial(self._drop_if_disconnected, client, state.signs_of_life)
                grace = SLOW_LINK_GRACE_SECONDS if state.has_payload else _RECONNECT_GRACE_SECONDS
                self.call_later(grace, check)

    def _drop_if_disconnected(self, client: bytes, signs_of_life: int) -> None:
        if client not in self._clients or self._send(client, [wire.FILLER]):
            return
        if self._clients[client].signs_of_life != signs_of_life:
            self._schedule_probes()
            return
        if pending := self._clients[client].pending:
            pending._abandon()
        del self._clients[client]
        for callback in self.on_client_lost:
            call_guarded(partial(callback, client))


def _check_exposure(host: str, has_token: bool) -> None:
    if not isinstance(host, str) or not host:
        raise InvalidArgumentError(f"host must be a name or an IP address, got {host!r:.100}")
    if not is_loopback(host) and not has_token:
        raise AuthenticationError(
            f"a server on {host!r:.100} can be reached from other machines and needs a token; "
            f"set {wire.TOKEN_VARIABLE} to a long random secret, or listen on 127.0.0.1"
        )
