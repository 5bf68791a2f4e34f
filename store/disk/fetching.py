"""Brings rows of several tables into memory, with all their reads in flight together."""

import contextlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from ...core.errors import DiskError
from ...core.native.arrays import Words
from ...core.process.locks import Lockable, fork_safe_lock
from ...core.profiling import profiled
from ..kernels.disk import slots
from ..kernels.disk.slots import PREFETCH, WRITE
from ..kernels.tier import ON_DISK
from ..local.row_access import find
from ..local.storage import Storage
from .reads import Reads

# A `TieredStorage`, which uses this file for its own writes.
Tiered = Any
Wanted = Sequence[tuple[Tiered, Words]]

_ROWS_AT_ONCE = 1 << 15
# Two prefetches at once would overfill the disk's queue, and delay the rows that are needed first.
_PREFETCH_TURN = fork_safe_lock()


class HasStorage(Lockable, Protocol):
    storage: Storage


class _Part(NamedTuple):
    storage: Tiered
    rows: Words
    places: Words
    sources: Words


@profiled("read from disk")
def bring(wanted: Wanted, purpose: int, may_write: bool = True) -> None:
    """Give slots to these rows, and for a `WRITE` keep some for the absent ones.

    The caller holds the tables' locks from now until it has used them. Whatever this raises, no
    row has changed. Without `may_write` no row leaves memory, so rows that are there cannot fail.
    """
    cold = []
    for storage, rows in wanted:
        if may_write:
            storage.begin_call(len(rows))
        own, absent = storage.touch(rows, purpose)
        storage.make_room(len(own) + absent * (purpose == WRITE), purpose, may_write)
        storage.misses += len(own)
        storage.hits += (len(rows) - absent - len(own)) * (purpose != WRITE)
        cold.append((storage, own))
    _read(cold, purpose, lambda _: contextlib.nullcontext())


def prefetch(wanted: Sequence[tuple[HasStorage, Words]]) -> None:
    """A hint about ids, which holds no lock while it reads. Their use reports any fault."""
    cold, locks = [], {}
    with contextlib.suppress(DiskError, MemoryError):
        for table, ids in wanted:
            with table.lock:
                storage: Tiered = table.storage
                if storage.is_tiered and storage.resident < len(storage):
                    storage.begin_call(len(ids))
                    own, _ = storage.touch(find(storage.view, ids), PREFETCH)
                    # More would push out the rows of the step that is running.
                    cold.append((storage, own[: storage.memory_rows // 2]))
                    locks[storage] = table.lock
        _read(cold, PREFETCH, locks.__getitem__)


def _read(
    cold: Wanted, purpose: int, lock_of: Callable[[Tiered], AbstractContextManager[object]]
) -> None:
    waiting = [each for each in cold if len(each[1])]
    while waiting:
        with Reads() as reads:
            parts: list[_Part] = []
            while waiting:
                storage, rows = waiting.pop()
                with lock_of(storage):
                    if purpose == PREFETCH:  # some may have come or gone meanwhile
                        rows = rows[storage.tags_of(rows)["version"] & 1 == 0]
                    order, places = storage.sorted_places(rows)
                    rows, places = rows[order[places >= ON_DISK]], places[places >= ON_DISK]
                    sources = reads.add(storage.tier.address, list(storage.log.files), places)
                parts.append(_Part(storage, rows[: len(sources)], places, sources))
                if len(sources) < len(rows):
                    # In parts, or each batch of a large call would sort all the rest again.
                    starts = range(len(sources), len(rows), _ROWS_AT_ONCE)
                    waiting += [(storage, rows[n : n + _ROWS_AT_ONCE]) for n in reversed(starts)]
                    break
            with _PREFETCH_TURN if purpose == PREFETCH else contextlib.nullcontext():
                reads.run()
            for storage, rows, places, sources in parts:
                with lock_of(storage):
                    if purpose == PREFETCH:
                        storage.make_room(len(rows), purpose)
                        storage.prefetched += len(rows)
                    bad = slots.install(storage.view.address, rows, places, sources, purpose)
                    if bad >= 0 and purpose != PREFETCH:
                        raise storage.damaged(storage.tags_of(rows)["id"][bad], places[bad])
