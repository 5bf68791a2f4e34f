"""`SPARSELOOM_ENCRYPT=1`: ZeroMQ's CURVE, with keys that follow from the token.

A CURVE client must know the server's public key before it connects, and neither end ever sends
that key in clear. So only those who have the token complete a handshake, and the server needs no
list of clients. Each connection is then encrypted with temporary keys of its own.
"""

import functools
import hmac
import os

import zmq
from zmq.utils import z85

from ...core.errors import AuthenticationError, InvalidArgumentError
from .wire import TOKEN_VARIABLE

ENCRYPT_VARIABLE = "SPARSELOOM_ENCRYPT"
# One captured handshake lets anyone try tokens offline. Only the length can be checked here.
_SHORTEST_TOKEN = 16
# What CURVE adds to each frame: a command's name, a nonce, flags and an authenticator.
FRAME_OVERHEAD_BYTES = 33

_SALT = b"sparseloom curve 1"


class Keys:
    """The long-term keys that a server and all its clients share, in Z85."""

    def __init__(self, token: str) -> None:
        self._server_secret = z85.encode(derive_key(token, b"server"))
        self._client_secret = z85.encode(derive_key(token, b"client"))
        self._server_public = zmq.curve_public(self._server_secret)
        self._client_public = zmq.curve_public(self._client_secret)

    def secure_server(self, socket: zmq.Socket[bytes]) -> None:
        socket.curve_secretkey = self._server_secret
        socket.curve_server = True

    def secure_client(self, socket: zmq.Socket[bytes]) -> None:
        socket.curve_secretkey = self._client_secret
        socket.curve_publickey = self._client_public
        socket.curve_serverkey = self._server_public


_keys_of = functools.cache(Keys)


def derive_key(token: str, purpose: bytes, salt: bytes = _SALT) -> bytes:
    """32 bytes of HKDF-SHA256 (RFC 5869)."""
    extracted = hmac.digest(salt, token.encode(errors="surrogateescape"), "sha256")
    return hmac.digest(extracted, purpose + b"\x01", "sha256")


def is_encryption_on() -> bool:
    # An empty value is refused too, since it may come from a shell variable that was never set.
    value = os.environ.get(ENCRYPT_VARIABLE, "0")
    if value not in ("0", "1"):
        raise InvalidArgumentError(
            f"the environment variable {ENCRYPT_VARIABLE} is {value!r:.100}; "
            "set it to 1 to encrypt traffic, or to 0 to send it in clear"
        )
    return value == "1"


def encryption_keys(token: str) -> Keys | None:
    """None if the environment does not ask for encryption."""
    if not is_encryption_on():
        return None
    if not zmq.has("curve"):
        raise InvalidArgumentError(
            f"{ENCRYPT_VARIABLE} is 1, but this pyzmq's libzmq was built without CURVE; install "
            "a wheel with `pip install --force-reinstall --only-binary pyzmq pyzmq`"
        )
    if len(token) < _SHORTEST_TOKEN:
        raise AuthenticationError(
            f"{ENCRYPT_VARIABLE}=1 needs a token of {_SHORTEST_TOKEN} or more characters, and "
            f"{'this one is shorter' if token else 'there is none'}; give servers and clients the "
            f"same random {TOKEN_VARIABLE}, such as one from `openssl rand -hex 32`"
        )
    return _keys_of(token)
