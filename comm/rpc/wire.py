"""The messages that servers and their clients exchange. docs/protocol.md describes them.

A message is the ZeroMQ frames `header, signature, *payload`. The header is a msgpack map of
`version` and the attributes of `Header`.
"""

import functools
import hmac
import os
import reprlib
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Annotated, Any, TypeVar, cast

import msgpack
import msgspec

from ...core import errors
from ...core.errors import InvalidArgumentError, OutOfMemoryError, SparseloomError
from ...core.limits import MAX_FRAMES, MAX_HEADER_BYTES, MAX_HEADER_ITEMS, MAX_REASON_LENGTH

PROTOCOL_VERSION = 3
TOKEN_VARIABLE = "SPARSELOOM_TOKEN"

HELLO, ATTACH, PING = "hello", "attach", "ping"
REPLY, ERROR, DROPPED = "reply", "error", "dropped"
PIECE, RECEIPT = "piece", "receipt"

# Carries nothing. Servers probe with it, and close a message that was cut short with it.
FILLER = b""

Fields = dict[str, Any]
Frame = bytes | bytearray | memoryview
T = TypeVar("T")

_ERROR_CLASSES = {
    name: value
    for name, value in vars(errors).items()
    if isinstance(value, type) and issubclass(value, SparseloomError)
}


class Header(msgspec.Struct, tag_field="version", tag=PROTOCOL_VERSION):
    op: str  # what a client asks for; from a server REPLY, ERROR or DROPPED
    number: int  # counts a client's requests from 1; 0 where no request is meant
    instance: bytes  # the random id of the server process
    sizes: list[int]  # the bytes in each payload frame
    fields: dict[Any, Any]  # the op's arguments or results, which only its handler checks
    in_pieces: bool = False  # the payload follows in messages of its own; see large_messages.py
    caught_up: bool = False  # the client has the answer to its previous request


class _Failure(msgspec.Struct):
    class_name: str = msgspec.field(name="class")
    message: str


class _JoinedValues(msgspec.Struct):
    lengths: list[Annotated[int, msgspec.Meta(ge=0)]]


def parse_fields(fields: Fields, kind: type[T]) -> T:
    """Checks a message's fields against the msgspec struct `kind`, and ignores any others.

    Only a field declared with `| None` may be nil. A ValueError from the struct's `__post_init__`
    is reported like a wrong type.
    """
    try:
        # Without `builtin_types`, a str would pass for base64-encoded bytes.
        return msgspec.convert(fields, kind, builtin_types=(bytes,))
    except msgspec.ValidationError as error:
        raise InvalidArgumentError(f"a message has a missing or invalid field: {error}") from None


def read_field(fields: Fields, name: str, kind: type[T]) -> T:
    """`parse_fields` for a message that has one field."""
    return cast(T, getattr(parse_fields(fields, _struct_of(name, cast(Any, kind))), name))


@functools.cache
def _struct_of(name: str, kind: Any) -> type[msgspec.Struct]:
    return msgspec.defstruct("Message", [(name, kind)])


def encode_header(header: Header) -> bytes:
    content = {"version": PROTOCOL_VERSION, **msgspec.structs.asdict(header)}
    try:
        # The default buffer is 256 KiB, which may not be there when memory is what went wrong.
        data: bytes = msgpack.packb(content, unicode_errors="backslashreplace", buf_size=512)
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidArgumentError(
            f"the fields of {header.op!r} cannot be sent ({error}); use plain built-in values"
        ) from None
    _check_header_size(len(data))
    return data


def decode_header(data: Frame) -> Header:
    _check_header_size(len(data))
    try:
        # msgspec's own decoder cannot limit the items in `fields`.
        content = msgpack.unpackb(
            data, max_array_len=MAX_HEADER_ITEMS, max_map_len=MAX_HEADER_ITEMS, max_ext_len=0
        )
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise InvalidArgumentError(
            f"a message's header cannot be read ({type(error).__name__}: {error!s:.100}); "
            "check that both ends are Sparseloom"
        ) from None
    if type(content) is not dict:
        raise InvalidArgumentError(f"a message's header must be a map, got {reprlib.repr(content)}")
    if (version := content.get("version")) != PROTOCOL_VERSION:
        raise InvalidArgumentError(
            f"one end speaks protocol version {reprlib.repr(version)} and the other "
            f"{PROTOCOL_VERSION}; install the same Sparseloom release on both"
        )
    return parse_fields(content, Header)


def _check_header_size(size: int) -> None:
    if size > MAX_HEADER_BYTES:
        raise InvalidArgumentError(
            f"a message's header may have {MAX_HEADER_BYTES:,} bytes, got {size:,}; "
            "send large values as frames"
        )


def frame_sizes(frames: Sequence[Frame]) -> list[int]:
    views = [memoryview(frame) for frame in frames]
    if not all(view.c_contiguous for view in views):
        raise InvalidArgumentError("a frame is not contiguous in memory; send a contiguous copy")
    return [view.nbytes for view in views]


def check_frame_limits(sizes: Sequence[int], max_frame_bytes: int) -> None:
    if len(sizes) > MAX_FRAMES:
        raise InvalidArgumentError(
            f"a message may have {MAX_FRAMES:,} frames, got {len(sizes):,}; split the request"
        )
    if max(sizes, default=0) > max_frame_bytes:
        raise InvalidArgumentError(
            f"this server takes {max_frame_bytes:,} bytes in a frame, got {max(sizes):,}; "
            "split the request"
        )


def payload_of(header: Header, parts: Sequence[memoryview]) -> list[memoryview]:
    """The payload frames of a message, which must be those that its header announces."""
    announced = [] if header.in_pieces else header.sizes
    frames = list(parts[2:])
    sizes = [frame.nbytes for frame in frames]
    if len(parts) < 2 or sizes != announced:
        raise InvalidArgumentError(
            f"a message announces a signature and frames of {reprlib.repr(announced)} bytes, "
            f"but {reprlib.repr([part.nbytes for part in parts[1:]])} follow; send it whole"
        )
    return frames


def join_values(values: Sequence[bytes]) -> tuple[Fields, list[bytes]]:
    """Any number of byte strings as one field and one frame."""
    return {"lengths": [len(value) for value in values]}, [b"".join(values)]


def split_values(
    fields: Fields, frames: Sequence[memoryview], count: int | None = None
) -> list[bytes]:
    """Undoes `join_values`. There must be `count` values, if that is given."""
    lengths = parse_fields(fields, _JoinedValues).lengths
    if count not in (None, len(lengths)):
        raise InvalidArgumentError(f"this request takes {count} values, got {len(lengths)}")
    if len(frames) != 1 or sum(lengths) != frames[0].nbytes:
        raise InvalidArgumentError(
            f"values of lengths {reprlib.repr(lengths)} need one frame of their total size, "
            f"got frames of {reprlib.repr([frame.nbytes for frame in frames])} bytes"
        )
    return [bytes(frames[0][start:end]) for start, end in pairwise(accumulate(lengths, initial=0))]


def shorten(text: str, length: int = MAX_REASON_LENGTH) -> str:
    """Drops the middle, since a traceback says most at its end."""
    if len(text) <= length:
        return text
    half = (length - 5) // 2
    return f"{text[:half]} ... {text[-half:]}"


def error_fields(error: BaseException) -> Fields:
    """An error as the nearest class in `core.errors` and a message."""
    for ancestor in type(error).__mro__:
        if _ERROR_CLASSES.get(ancestor.__name__) is ancestor:
            return {"class": ancestor.__name__, "message": shorten(str(error))}
    name = "OutOfMemoryError" if isinstance(error, MemoryError) else "SparseloomError"
    return {"class": name, "message": shorten(f"{type(error).__name__}: {error}")}


def no_room_for(size: int, receiver: str, cause: MemoryError) -> OutOfMemoryError:
    """The error for a message that was refused unread."""
    return OutOfMemoryError(
        f"{receiver} has no memory for a message of {size / 2**20:,.1f} MiB; use smaller batches, "
        f"or give it more memory ({str(cause) or 'an allocation failed'})"
    )


def make_error(class_name: str, message: str) -> SparseloomError:
    return _ERROR_CLASSES.get(class_name, SparseloomError)(message)


def error_from(fields: Fields) -> SparseloomError:
    failure = parse_fields(fields, _Failure)
    return make_error(failure.class_name, failure.message)


def resolve_token(token: str | None) -> str:
    """The given token, else the environment's, else the empty string."""
    if token is not None and not isinstance(token, str):
        raise InvalidArgumentError(f"token must be a str, got a {type(token).__name__}")
    return token or os.environ.get(TOKEN_VARIABLE, "")


def signing_key(token: str, instance: bytes, client: bytes) -> bytes:
    return hmac.digest(token.encode(errors="surrogateescape"), instance + client, "sha256")


def sign(key: bytes, header: Frame) -> bytes:
    return hmac.digest(key, header, "sha256")
