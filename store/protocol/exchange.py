"""Sends requests to shards, whether they are servers or the tables of this process."""

import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from ...comm.rpc.connection import DEFAULT_TIMEOUT
from ...comm.rpc.wire import Fields
from ...core.errors import PeerLostError, SparseloomError, WaitTimeoutError
from .messages import Frames, Reply, Request, WaitedRequest

# Once a shard is lost the others get this long, since each further loss takes seconds to notice.
_SECONDS_AFTER_LOSS = 1.0

Message = tuple[str, Fields, Frames]


class Link(Protocol):
    @property
    def is_idle(self) -> bool:
        """Whether it can take another request: none is open or was cut short."""

    def send(self, op: str, fields: Fields, frames: Frames) -> None: ...
    def receive(self, *, timeout: float) -> Reply: ...
    def close(self) -> None: ...


class Shard(Protocol):
    address: str
    timeout: float

    @property
    def is_mapped(self) -> bool:
        """Whether requests reach it through memory."""

    def owner(self) -> str:
        """This process's name on the shard. A forked child connects to get its own."""

    def acquire(self) -> Link: ...
    def release(self, link: Link, error: BaseException | None = None) -> None: ...


class LocalShard:
    """The embedded tables of this process."""

    address = ""
    timeout = DEFAULT_TIMEOUT
    is_mapped = True

    def __init__(self, handlers: Mapping[str, Callable[[Request], None]]) -> None:
        self._handlers = handlers

    def owner(self) -> str:
        return ""

    def acquire(self) -> Link:
        return LocalLink(self._handlers)

    def release(self, link: Link, error: BaseException | None = None) -> None:
        """A local link is not worth keeping."""


class LocalLink:
    """Runs the handler in the sender's thread."""

    is_idle = True

    def __init__(self, handlers: Mapping[str, Callable[[Request], None]]) -> None:
        self._handlers = handlers

    def send(self, op: str, fields: Fields, frames: Frames) -> None:
        self._request = WaitedRequest(fields, frames)
        try:
            self._handlers[op](self._request)
        except SparseloomError as error:
            self._request.fail(error)

    def receive(self, *, timeout: float) -> Reply:
        request = self._request
        del self._request
        if not request.wait(min(timeout, threading.TIMEOUT_MAX)):
            raise WaitTimeoutError(f"no answer came within {timeout:g} s")
        if request.error is not None:
            raise request.error
        return request.answer

    def close(self) -> None:
        """There is nothing to close."""


class Exchange:
    """Sends a message to each shard now, so that they work in parallel, and collects later."""

    def __init__(self, messages: Sequence[tuple[Shard, Message]]) -> None:
        self._open: list[tuple[Shard, Link]] = []
        try:
            for shard, _ in messages:
                self._open.append((shard, shard.acquire()))
            self.acquired_at = time.perf_counter()
            for place, (shard, message) in enumerate(messages):
                try:
                    self._open[place][1].send(*message)
                except PeerLostError as error:
                    shard.release(self._open.pop(place)[1], error)
                    raise
            self.sent_at = time.perf_counter()
        except BaseException:
            self._release()
            raise

    def replies(self, longest: float = math.inf, *, patient: bool = False) -> list[Reply]:
        """`patient` is for requests that shards park: it has no timeout, and ends at any error."""
        replies: list[Reply] = []
        failure: SparseloomError | None = None
        try:
            while self._open:
                shard, link = self._open[0]
                timeout = math.inf if patient else min(shard.timeout, longest)
                try:
                    replies.append(link.receive(timeout=timeout))
                except SparseloomError as error:
                    if type(error) is PeerLostError and not link.is_idle:
                        longest = min(longest, _SECONDS_AFTER_LOSS)
                    shard.release(self._open.pop(0)[1], error)
                    failure = failure or error
                    if patient or isinstance(error, WaitTimeoutError):
                        break
                else:
                    shard.release(self._open.pop(0)[1])
        finally:
            self._release()
        if failure is not None:
            raise failure
        return replies

    def _release(self) -> None:
        while self._open:
            shard, link = self._open.pop()
            shard.release(link)


def ask(shard: Shard, op: str, fields: Fields, frames: Frames = ()) -> Reply:
    return Exchange([(shard, (op, fields, frames))]).replies()[0]


def ask_all(shards: Sequence[Shard], op: str, fields: Fields) -> list[Fields]:
    """The same request to each, with this client's name there."""
    messages = [(shard, (op, {**fields, "owner": shard.owner()}, ())) for shard in shards]
    return [reply for reply, _ in Exchange(messages).replies()]
