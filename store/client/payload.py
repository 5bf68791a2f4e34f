"""A request channel of its own for flat updates, into which a GPU can copy directly."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ...core.native.arrays import Block
from ..protocol.exchange import Link
from .links import ShmLink
from .shards import ServerShard


class PayloadRegion:
    """Stands in for its shard in an `Exchange`."""

    is_mapped = True

    def __init__(self, shard: ServerShard) -> None:
        link = shard.acquire()
        assert isinstance(link, ShmLink)
        self.link, self._shard, self._lock = link, shard, threading.Lock()
        self.address, self.timeout = shard.address, shard.timeout
        self.is_usable = True

    @property
    def memory(self) -> Block:
        return self.link.channel.memory

    @contextmanager
    def borrowed(self) -> Iterator[bool]:
        """Whether this thread has the region for the block."""
        if not self._lock.acquire(blocking=False):
            yield False
            return
        try:
            yield self.is_usable
        finally:
            self._lock.release()

    def owner(self) -> str:
        return self._shard.owner()

    def acquire(self) -> Link:
        self._shard.check_alive()
        return self.link

    def release(self, link: Link, error: BaseException | None = None) -> None:
        if not link.is_idle:
            self.is_usable = False
            self._shard.release(link, error)

    def close(self) -> None:
        self.is_usable = False
        self.link.close()
