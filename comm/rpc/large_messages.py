"""Sends a large message in pieces that the receiver confirms, the same way in both directions.

libzmq takes only a complete frame as a sign of life, and allocates whatever comes. So a piece is
what the link moves in 0.1 s, and only a few are in flight at once. The header goes first, from
which the receiver makes target for the whole payload or refuses it. A piece is a range of the
payload's frames laid end to end, and a receipt counts the bytes that have come without a gap.
"""

import reprlib
import time
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Sequence
from itertools import accumulate

from msgspec.structs import replace

from ...core.errors import InvalidArgumentError
from ...core.limits import MAX_UNCONFIRMED_BYTES
from . import wire
from .wire import Fields, Frame, Header

SMALLEST_PIECE_BYTES = 32 << 10
_LARGEST_PIECE_BYTES = 4 << 20
# libzmq makes two copies of a frame to encrypt it, and aborts the process if it has no memory.
_LARGEST_ENCRYPTED_FRAME_BYTES = 1 << 20
_PIECES_IN_FLIGHT = 4
# So a link may at once become 40 times slower before a frame outlasts the heartbeat timeout.
_FRAME_SECONDS = 0.1
# A quicker receipt may have waited for a busy peer, and is no proof of a slower link.
_SLOW_RECEIPT_SECONDS = 1.0
_MOST_GROWTH = 4
# The time that a peer gets to come back if a large payload may have broken its connection: the new
# handshake waits in the link's queue, behind what is left of that payload.
SLOW_LINK_GRACE_SECONDS = 4.0

# Sends one ZeroMQ message, given its encoded header and its payload.
Transmit = Callable[[bytes, Sequence[Frame]], object]


class LinkSpeed:
    """The largest frame that one direction of a connection has been seen to move in time."""

    def __init__(self, is_encrypted: bool) -> None:
        self._most_bytes = _LARGEST_ENCRYPTED_FRAME_BYTES if is_encrypted else MAX_UNCONFIRMED_BYTES
        self.reset()

    def reset(self) -> None:
        self._frame_bytes = SMALLEST_PIECE_BYTES

    def note(self, size_sent: int, seconds: float) -> None:
        size = int(size_sent * _FRAME_SECONDS / max(seconds, _FRAME_SECONDS / _MOST_GROWTH))
        if size > self._frame_bytes or seconds > _SLOW_RECEIPT_SECONDS:
            self._frame_bytes = min(max(size, SMALLEST_PIECE_BYTES), self._most_bytes)

    @property
    def piece_bytes(self) -> int:
        return min(self._frame_bytes, _LARGEST_PIECE_BYTES)

    def takes_whole(self, sizes: Sequence[int]) -> bool:
        """On a fast link a message goes whole, since joining pieces costs a copy."""
        most = min(_PIECES_IN_FLIGHT * self._frame_bytes, MAX_UNCONFIRMED_BYTES)
        return max(sizes) <= self._frame_bytes and sum(sizes) <= most


class _Payload:
    """Frames laid end to end."""

    def __init__(self, frames: Sequence[Frame]) -> None:
        views = [memoryview(frame) for frame in frames]
        self._views = [view.cast("B") for view in views if view.nbytes]
        self._starts = list(accumulate(map(len, self._views), initial=0))

    def slices(self, start: int, end: int) -> list[memoryview]:
        index, slices = bisect_right(self._starts, start) - 1, []
        while start < end:
            offset = self._starts[index]
            slices.append(self._views[index][start - offset : end - offset])
            start, index = start + len(slices[-1]), index + 1
        return slices


class Outgoing:
    """A message on its way, whole if the link allows. Its frames are not copied.

    Unless the peer `has_caught_up` with all that was sent before, it gets no large payload before
    it has confirmed the header. So payloads do not pile up for a peer that does not read.
    """

    def __init__(
        self, header: Header, frames: Sequence[Frame], speed: LinkSpeed, has_caught_up: bool
    ) -> None:
        self.size = sum(header.sizes)
        self.is_large = self.size > SMALLEST_PIECE_BYTES
        self._in_pieces = self.is_large and not (has_caught_up and speed.takes_whole(header.sizes))
        self._header = replace(header, in_pieces=True) if self._in_pieces else header
        self._encoded = wire.encode_header(self._header)
        self._frames, self._speed, self._has_caught_up = frames, speed, has_caught_up
        self._sent = self._confirmed = 0 if self._in_pieces else self.size

    @property
    def is_sent(self) -> bool:
        """Whether libzmq has all of it, so that no further receipt needs to be read."""
        return self._sent == self.size

    def start(self, transmit: Transmit) -> None:
        if not self._in_pieces:
            transmit(self._encoded, self._frames)
            return
        self._announce(transmit)
        if self._has_caught_up:
            self._send_due(transmit)

    def repeat(self, transmit: Transmit) -> None:
        """After a broken connection, which a large piece may have caused."""
        if not self.is_large:
            transmit(self._encoded, self._frames)
            return
        # From the bytes, since the caller may have changed its fields meanwhile.
        self._encoded = wire.encode_header(
            replace(wire.decode_header(self._encoded), in_pieces=True)
        )
        self._speed.reset()
        self._announce(transmit)

    def take_receipt(self, fields: Fields, transmit: Transmit) -> None:
        received = wire.read_field(fields, "received", int)
        if not self._in_pieces or not self._confirmed <= received <= self.size:
            return
        self._confirmed, self._sent = received, max(self._sent, received)
        while self._in_flight and self._in_flight[0][0] <= received:
            end, confirmed_then, sent_at = self._in_flight.popleft()
            self._speed.note(end - confirmed_then, time.monotonic() - sent_at)
        self._send_due(transmit)

    def _announce(self, transmit: Transmit) -> None:
        self._payload = _Payload(self._frames)
        self._sent = self._confirmed = 0
        # For each piece its end, what was confirmed when it left, and when that was.
        self._in_flight: deque[tuple[int, int, float]] = deque()
        self._in_pieces = True
        transmit(self._encoded, ())

    def _send_due(self, transmit: Transmit) -> None:
        while self._sent < self.size and len(self._in_flight) < _PIECES_IN_FLIGHT:
            start, end = self._sent, min(self._sent + self._speed.piece_bytes, self.size)
            slices, whole = self._payload.slices(start, end), self._header
            sizes = [len(each) for each in slices]
            header = Header(wire.PIECE, whole.number, whole.instance, sizes, {"start": start})
            self._in_flight.append((end, self._confirmed, time.monotonic()))
            self._sent = end
            transmit(wire.encode_header(header), slices)


class Incoming:
    """Collects the payload that `header` announces. Raises MemoryError if there is no target."""

    def __init__(self, header: Header, allocate: Callable[[int], Frame]) -> None:
        if min(header.sizes, default=0) < 0:
            raise InvalidArgumentError(
                f"a message announces frames of {reprlib.repr(header.sizes)} bytes"
            )
        self.header = header
        self.frames = [memoryview(allocate(size)) for size in header.sizes]
        self._payload, self._size, self._received = _Payload(self.frames), sum(header.sizes), 0

    @property
    def missing_bytes(self) -> int:
        return self._size - self._received

    def take_piece(self, fields: Fields, parts: Sequence[memoryview]) -> None:
        """Around a broken connection a piece may come twice, or after a gap and then again."""
        start = wire.read_field(fields, "start", int)
        if not 0 <= start <= min(self._received, self._size - sum(map(len, parts))):
            return
        for part in parts:
            for target in self._payload.slices(start, start + len(part)):
                target[:], part = part[: len(target)], part[len(target) :]
                start += len(target)
        self._received = max(self._received, start)

    def confirm(self, transmit: Transmit) -> None:
        whole, fields = self.header, {"received": self._received}
        receipt = Header(wire.RECEIPT, whole.number, whole.instance, [], fields)
        transmit(wire.encode_header(receipt), ())
