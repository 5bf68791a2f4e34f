"""A rank's membership of one group on the group server."""

import contextlib
import logging
import math
import os
import threading
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import asdict

from ...core.errors import InvalidArgumentError, PeerLostError, SparseloomError
from ...core.logs import follow_log_variable
from ..rpc import wire
from ..rpc.connection import DEFAULT_TIMEOUT, Check, Connection, Reply, check_timeout
from ..rpc.wire import Fields
from .messages import ANY_RANK, SERVICE_NAME, Stall, WaitReport

# The server ends a wait, since it knows who is missing. The client allows it this much longer.
_SERVER_SLACK_SECONDS = 5.0
_BEST_EFFORT_SECONDS = 2.0

_log = logging.getLogger(__name__)


class Registration(NamedTuple):
    rank: int
    root: int
    group_hash: int
    addresses: list[str]


class GroupClient:
    """Thread-safe. A background thread keeps `failure`, `finished` and `abandoned` current.

    It replaces the two collections instead of changing them, so they can be iterated freely.
    """

    def __init__(
        self, address: str, token: str | None = None, timeout: float = DEFAULT_TIMEOUT
    ) -> None:
        follow_log_variable()
        self.timeout = check_timeout(timeout)
        self.failure: str | None = None
        self.finished: set[int] = set()
        self.abandoned: dict[str, tuple[str, str]] = {}
        self._token = wire.resolve_token(token)
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._size = 0
        self._is_registering = False
        self._has_left = False
        self._server_loss: str | None = None
        self._watcher: threading.Thread | None = None
        connect_timeout = self.timeout + _SERVER_SLACK_SECONDS
        # The server takes the end of this connection for the death of the member.
        self._main = Connection(address, self._token, SERVICE_NAME, connect_timeout)
        self.address = self._main.address
        # Each call borrows a connection, so that one that waits holds up no other.
        self._idle = [self._connect(connect_timeout)]

    def register(
        self, key: str, size: int, rank: int = ANY_RANK, *, is_root: bool = False, address: str = ""
    ) -> Registration:
        """Returns once all `size` members have come."""
        self._check_usable()
        with self._lock:
            if self._is_registering or self._watcher:
                raise InvalidArgumentError(
                    f"this client has registered already; make another one for group {key!r}"
                )
            self._is_registering = True
        own = {"key": key, "size": size, "rank": rank, "is_root": is_root, "address": address}
        try:
            fields, frames = self._main.request(
                "register",
                own | {"timeout": self.timeout},
                timeout=self.timeout + _SERVER_SLACK_SECONDS,
                check=self._check_usable,
            )
            self._size = size
            self._watcher = threading.Thread(
                target=self._watch, name="sparseloom-group", daemon=True
            )
            self._watcher.start()
        except BaseException:
            self._main.abandon()
            raise
        finally:
            self._is_registering = False
        _log.info("joined group %r at %s as rank %d of %d", key, self.address, fields["rank"], size)
        addresses = [each.decode() for each in wire.split_values(fields, frames)]
        return Registration(fields["rank"], fields["root"], fields["group_hash"], addresses)

    def barrier(
        self,
        name: str,
        ranks: Iterable[int] | None = None,
        value: bytes = b"",
        *,
        timeout: float | None = None,
        check: Check | None = None,
    ) -> list[bytes]:
        """Waits for `ranks` (by default all), and returns their values in that order."""
        ranks = list(range(self._size) if ranks is None else ranks)
        reply = self._call("barrier", {"name": name, "ranks": ranks}, [value], timeout, check)
        values = dict(zip(sorted(ranks), wire.split_values(*reply), strict=True))
        return [values[rank] for rank in ranks]

    def abandon(self, channel: str, error: BaseException) -> None:
        """Tells every member, if possible, that `channel` has failed. The first error stands."""
        self._try_request("abandon", {"channel": channel, **wire.error_fields(error)})

    def report_wait(self, report: WaitReport) -> Stall:
        """Tells the server where this rank is stuck, and learns whom it waits for."""
        return wire.parse_fields(self._call("report_wait", asdict(report))[0], Stall)

    def leave(self, error: str | None = None) -> None:
        """Ends the membership, as a failure if `error` is given. Does nothing in a forked child."""
        if os.getpid() != self._pid:
            return
        with self._lock:
            if self._has_left:
                return
            self._has_left = True
        if self._watcher:
            if self._try_request("leave", {"error": error and wire.shorten(error)}):
                self._watcher.join(_BEST_EFFORT_SECONDS)
        elif not self._is_registering:
            self._main.close()
        self._close_idle()

    def set_values(self, keys: Sequence[str], values: Sequence[bytes]) -> None:
        self._call("set", {"keys": list(keys)}, values)

    def get_values(self, keys: Sequence[str], timeout: float | None = None) -> list[bytes]:
        """Waits until all the keys are set."""
        return wire.split_values(*self._call("get", {"keys": list(keys)}, (), timeout))

    def wait_for_keys(self, keys: Sequence[str], timeout: float | None = None) -> None:
        self._call("wait", {"keys": list(keys)}, (), timeout)

    def has_keys(self, keys: Sequence[str]) -> bool:
        return wire.read_field(self._call("check", {"keys": list(keys)})[0], "present", bool)

    def add(self, key: str, amount: int) -> int:
        return wire.read_field(self._call("add", {"key": key, "amount": amount})[0], "total", int)

    def append(self, key: str, value: bytes) -> None:
        self._call("append", {"key": key}, [value])

    def compare_set(self, key: str, expected: bytes, desired: bytes) -> bytes:
        """Returns the value afterwards, or `expected` if unset. An unset key matches `b""`."""
        return wire.split_values(*self._call("compare_set", {"key": key}, [expected, desired]))[0]

    def delete_key(self, key: str) -> bool:
        return wire.read_field(self._call("delete", {"key": key})[0], "deleted", bool)

    def list_keys(self) -> list[str]:
        return [key.decode() for key in wire.split_values(*self._call("keys", {}))]

    def count_keys(self) -> int:
        return wire.read_field(self._call("count", {})[0], "count", int)

    def _call(
        self,
        op: str,
        fields: Fields,
        values: Sequence[bytes] = (),
        timeout: float | None = None,
        check: Check | None = None,
    ) -> Reply:
        self._check_usable()
        if not self._watcher:
            raise InvalidArgumentError(f"{op!r} needs a group; call register first")
        timeout = self.timeout if timeout is None else check_timeout(timeout)
        lengths, frames = wire.join_values(values)
        fields = fields | lengths | {"timeout": timeout}
        return self._request(op, fields, frames, timeout + _SERVER_SLACK_SECONDS, check)

    def _try_request(self, op: str, fields: Fields) -> bool:
        """Whether the server took a request that is not worth a long wait or an error."""
        if os.getpid() == self._pid and self._server_loss is None:
            with contextlib.suppress(SparseloomError):
                self._request(op, fields, (), _BEST_EFFORT_SECONDS, None)
                return True
        return False

    def _request(
        self, op: str, fields: Fields, frames: Sequence[bytes], timeout: float, check: Check | None
    ) -> Reply:
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = self._connect(timeout)
        try:
            fields = fields | {"member": self._main.client}
            return connection.request(op, fields, frames, timeout=timeout, check=check)
        except BaseException:
            connection.abandon()
            raise
        finally:
            if connection.failure is None:
                self._idle.append(connection)
            if self._has_left:
                self._close_idle()

    def _connect(self, timeout: float) -> Connection:
        return Connection(self.address, self._token, SERVICE_NAME, timeout)

    def _close_idle(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().close()

    def _check_usable(self) -> None:
        if os.getpid() != self._pid:
            raise SparseloomError(
                f"process {self._pid} is the member of the group, and its forked child "
                f"{os.getpid()} cannot act for it; make this call in the parent"
            )
        if self._has_left:
            raise InvalidArgumentError("this process has left its group; join one again first")
        if self._server_loss is not None:
            raise PeerLostError(self._server_loss)

    def _watch(self) -> None:
        # The server holds each request until there are events. A reconnection repeats it.
        fields: Fields = {"member": self._main.client, "seen": 0}
        try:
            while events := self._main.request("watch", fields, timeout=math.inf)[0]["events"]:
                fields["seen"] += len(events)
                for event in events:
                    self._note(event)
        except SparseloomError as error:
            if not self._has_left:
                self._server_loss = str(error)
                self.failure = self.failure or str(error)
                _log.info("lost the group server: %s", error)
        finally:
            self._main.close()

    def _note(self, event: Fields) -> None:
        if "finished" in event:
            self.finished = self.finished | {event["finished"]}
        elif "abandoned" in event:
            cause = (event["class"], event["message"])
            self.abandoned = self.abandoned | {event["abandoned"]: cause}
        else:
            self.failure = event["failure"]
            _log.info("the group has failed: %s", self.failure)


def announce_departure(
    address: str, token: str | None, key: str, size: int, rank: int, error: str | None = None
) -> bool:
    """Fails the registrations that would wait for `rank`, unless it did register.

    Returns whether the server answered. A lost server is no error, since no rank waits there.
    """
    fields = {"key": key, "size": size, "rank": rank, "error": error and wire.shorten(error)}
    with (
        contextlib.suppress(PeerLostError),
        Connection(address, token, SERVICE_NAME, _BEST_EFFORT_SECONDS) as connection,
    ):
        connection.request("depart", fields)
        return True
    return False
