"""Finds out why a server hung up during ZeroMQ's handshake.

libzmq gives no reason: a server with another key, or with encryption set the other way, just closes
the connection. So does a server that is dying, or a proxy whose server is not up yet, and those
must be waited for. To tell them apart, a plain TCP connection exchanges the start of a ZMTP 3
greeting, then handshakes are tried, and then that connection asks for the rest of the greeting.
An answer shows that one server was alive throughout, and names its security mechanism.

Nothing learnt here is authenticated, so it only ever chooses an error's text.
"""

import contextlib
import socket
import time

import zmq

from ..hosts import parse_address
from .encryption import ENCRYPT_VARIABLE, Keys
from .sockets import HANDSHAKE_EVENTS, MonitoredSocket, poll_milliseconds, process_context
from .wire import TOKEN_VARIABLE

# A peer answers the signature with its own and its major version, and the major version with its
# minor version and mechanism. It waits for ours before it compares them.
_SIGNATURE = b"\xff" + bytes(8) + b"\x7f"
_MAJOR_VERSION = b"\x03"
_MECHANISM_BYTES = 20
# More than one, since the network may break a single connection.
_HANDSHAKES = 2


def explain_refusal(address: str, keys: Keys | None, deadline: float) -> str | None:
    """The cause and remedy, to follow the server's name. None if waiting may still help."""
    mechanism = None
    with contextlib.suppress(OSError):
        mechanism = _mechanism_of_refusing_server(address, keys, deadline)
    if mechanism == b"CURVE" and keys:
        return (
            "refused this process's encryption key, so it has another token; "
            f"set {TOKEN_VARIABLE} to the token that it was started with"
        )
    if mechanism == b"CURVE":
        return (
            "encrypts its traffic and this process does not; "
            f"set {ENCRYPT_VARIABLE}=1 here too, and on every host of a job"
        )
    if mechanism == b"NULL" and keys:
        return (
            f"does not encrypt its traffic and this process has {ENCRYPT_VARIABLE}=1; "
            "set that for the server too, and on every host of a job"
        )
    return None


def _mechanism_of_refusing_server(address: str, keys: Keys | None, deadline: float) -> bytes | None:
    with socket.create_connection(parse_address(address), _seconds_until(deadline)) as witness:
        witness.sendall(_SIGNATURE)
        start = _read(witness, len(_SIGNATURE) + 1, deadline)
        if start[0] != _SIGNATURE[0]:
            return None
        if keys and not all(_is_refused(address, keys, deadline) for _ in range(_HANDSHAKES)):
            return None
        witness.sendall(_MAJOR_VERSION)
        return _read(witness, 1 + _MECHANISM_BYTES, deadline)[1:].rstrip(b"\0")


def _is_refused(address: str, keys: Keys, deadline: float) -> bool:
    # Without a server, libzmq would try again until the deadline.
    events = HANDSHAKE_EVENTS | zmq.EVENT_CLOSED
    with contextlib.closing(MonitoredSocket(process_context(), zmq.DEALER, events)) as dealer:
        keys.secure_client(dealer.socket)
        dealer.connect(address)
        if not dealer.monitor.poll(poll_milliseconds(_seconds_until(deadline))):
            return False
        return dealer.take_events()[0][0] == zmq.EVENT_DISCONNECTED


def _read(connection: socket.socket, size: int, deadline: float) -> bytes:
    data = b""
    while len(data) < size:
        connection.settimeout(_seconds_until(deadline))
        if not (chunk := connection.recv(size - len(data))):
            raise ConnectionResetError
        data += chunk
    return data


def _seconds_until(deadline: float) -> float:
    if (seconds := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return seconds
