"""Reads one shard of a table straight from the server's memory, mapped read-only."""

import mmap
import os
import time
import weakref
from collections.abc import Callable

import numpy as np

from ...core.errors import InvalidArgumentError, WaitTimeoutError
from ...core.memory.huge_pages import map_aligned
from ...core.native.arrays import Floats, Words, address
from ..kernels import layout
from ..kernels.initial import add_routines
from ..kernels.validating import read_whole_rows
from ..protocol.exchange import ask
from ..protocol.messages import array_in
from .links import ShmLink
from .shards import ServerShard

_RETRY_SECONDS = 0.0002
_PROBE_SECONDS = 1.0

# The arenas that views hold, by server and number.
_arenas: "weakref.WeakValueDictionary[tuple[bytes, int], Words]" = weakref.WeakValueDictionary()


def _map_arena(shard: ServerShard, number: int) -> Words:
    arena = _arenas.get((shard.instance, number))
    if arena is None:
        link = shard.acquire()
        try:
            assert isinstance(link, ShmLink)
            descriptor = link.open_arena(number)
        finally:
            shard.release(link)
        try:
            arena = map_aligned(descriptor, mmap.PROT_READ).view(np.int64)
        finally:
            os.close(descriptor)
        _arenas[shard.instance, number] = arena
    return arena


class MappedView:
    """The server's view, with its addresses turned into this process's."""

    is_layered = False

    def __init__(self, shard: ServerShard, words: Words, places: list[list[int]]) -> None:
        self._arenas = {number: _map_arena(shard, number) for _, number in places}
        header = self._arenas[next(number for word, number in places if word == layout.HEADER)]
        self._header = header[words[layout.HEADER] // 8 :].data
        self._words = np.zeros(layout.VIEW_WORDS, np.int64)
        self._words[: len(words)] = words
        add_routines(self._words)
        self.dtype = int(words[layout.DTYPE])
        for word, number in places:
            self._words[word] += address(self._arenas[number])
        self._generation, self.address = int(words[layout.VIEW_GENERATION]), address(self._words)

    @property
    def is_current(self) -> bool:
        return self._header[layout.GENERATION] == self._generation


class MappedShard:
    def __init__(self, shard: ServerShard, uid: str, on_epoch: Callable[[int], None]) -> None:
        self._shard, self._uid, self._on_epoch = shard, uid, on_epoch
        self._view: MappedView | None = None

    def view(self) -> MappedView:
        self._shard.check_alive()
        return self.current_view()

    def current_view(self) -> MappedView:
        """The caller checks that the server lives."""
        view = self._view
        while view is None or not view.is_current:
            self._view = view = None
            fields, frames = ask(self._shard, "view", {"uid": self._uid})
            words = array_in(frames, 0, np.int64, layout.SHARED_WORDS)
            try:
                self._view = view = MappedView(self._shard, words, fields["places"])
            except InvalidArgumentError:  # the table has moved on, and that arena is gone
                continue
            self._on_epoch(fields["epoch"])
        return view

    def read(self, ids: Words, out: Floats) -> None:
        """Each row is whole and the id's own, whatever the server writes meanwhile."""
        done, deadline = 0, time.monotonic() + self._shard.timeout
        probe_at = time.monotonic() + _PROBE_SECONDS
        spare = np.empty(out.shape[1], np.float32)
        while True:
            view = self.view()
            rest = address(ids[done:]), len(ids) - done, address(out[done:])
            read = read_whole_rows(view.address, *rest, address(spare))
            if view.is_current:
                done += read
                if done == len(ids):
                    return
                time.sleep(_RETRY_SECONDS)
            if time.monotonic() > deadline:
                raise WaitTimeoutError(
                    f"the table server at {self._shard.address} stopped in the middle of a write"
                )
            if time.monotonic() > probe_at:
                ask(self._shard, "list", {})  # fails if the server is frozen
                probe_at = time.monotonic() + _PROBE_SECONDS
