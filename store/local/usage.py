"""What retention goes by: each row's usage record, and the counts of ids that await admission.

A table has usage records only once it has needed them.
"""

import numpy as np
from numpy.typing import NDArray

from ...core.memory.allocator import allocate
from ...core.memory.headroom import require_memory
from ...core.native.arrays import Words, address, packed
from ..kernels import admission, freezing, layout
from ..kernels import rows as kernels
from .row_access import live_rows
from .storage import Storage

Usage = NDArray[np.void]
USAGE = np.dtype([("shows", "f4"), ("clicks", "f4"), ("last_step", "u4"), ("uses", "u4")])


def read_usage(storage: Storage, rows: Words) -> Usage:
    if storage.has_usage:
        # Without asking for the memory, so that a table that has run out of it can still be saved.
        usage, words = np.empty(len(rows), USAGE), layout.USAGE_BYTES // 4
        kernels.gather(storage.view.address, layout.USAGE, words, rows, address(usage))
        return usage
    # A row's version tells when it was last written, so idleness counts from before the plane too.
    versions = storage.tags_of(rows)["version"]
    usage = np.zeros(len(rows), USAGE)
    usage["last_step"] = storage.clock().steps_at(versions) & 0xFFFFFFFF
    return usage


def write_usage(storage: Storage, rows: Words, usage: Usage) -> None:
    if not storage.has_usage:
        start_usage(storage)
    for each in storage.frozen:
        each.before_usage_write(rows)
    kernels.write_records(storage.view.address, layout.USAGE, rows, address(usage))


def idle_steps(storage: Storage, usage: Usage) -> Words:
    return (storage.steps - usage["last_step"].astype(np.int64)) & 0xFFFFFFFF


def is_pinned(usage: Usage) -> NDArray[np.bool_]:
    return usage["uses"] >= layout.PINNED


def start_usage(storage: Storage) -> None:
    _, rows = live_rows(storage.view, 0, len(storage))
    usage = read_usage(storage, rows)
    for each in storage.frozen:
        each.keep_usage()
    storage.add_usage()
    write_usage(storage, rows, usage)


_ENTRY = np.dtype([("id", "i8"), ("count", "u4"), ("seen", "u4")])
Sightings = tuple[Words, NDArray[np.uint32]]


class AdmissionCounter:
    """How often each id without a row was seen. The update kernel counts, at `address`."""

    def __init__(self) -> None:
        require_memory(admission.COUNTER_BYTES, "counting ids for admission")
        self.entries = allocate(admission.COUNTER_BYTES).view(_ENTRY)
        self.address = address(self.entries)

    def copy(self) -> "AdmissionCounter":
        twin = AdmissionCounter()
        twin.entries[:] = self.entries
        return twin

    def restore(self, ids: Words, entries: NDArray[np.uint32], steps: int, exact: bool) -> None:
        """With `exact`, each takes its old place, which needs the same number of shards."""
        admission.restore(self.address, steps, address(ids), address(entries), len(ids), exact)


class FrozenCounter:
    """An `AdmissionCounter` as it is now."""

    def __init__(self, counter: AdmissionCounter) -> None:
        self._counter, self._size = counter, packed([0])
        self._addresses: tuple[int, ...] = ()

    def before_step(self, gradient: int) -> None:
        if not self._addresses:  # pages that are never written take no memory
            buckets = admission.COUNTER_BYTES // layout.LINE_BYTES
            self._numbers = np.empty(buckets, np.int64)
            self._buckets = np.empty((buckets, admission.BUCKET_ENTRIES), _ENTRY)
            self._is_kept = np.zeros(buckets // 64, np.int64)
            arrays = self._is_kept, self._numbers, self._buckets
            self._addresses = self._size.address, *map(address, arrays)
        freezing.keep_buckets(self._counter.address, gradient, *self._addresses)

    def since(self, first_step: int | None, steps: int) -> Sightings:
        """The ids seen from `first_step` on, each with its count, step and place in its bucket.

        It needs no lock: a bucket that changes while it is read has been kept by then.
        """
        places, ids, details = _seen(self._counter.entries, first_step, steps)
        if kept := self._size[0]:
            is_live = ~np.isin(places // admission.BUCKET_ENTRIES, self._numbers[:kept])
            _, old_ids, old_details = _seen(self._buckets[:kept].reshape(-1), first_step, steps)
            ids = np.concatenate([ids[is_live], old_ids])
            details = np.concatenate([details[is_live], old_details])
        return ids, details


def _seen(
    entries: NDArray[np.void], first_step: int | None, steps: int
) -> tuple[Words, Words, NDArray[np.uint32]]:
    count, seen = entries["count"], entries["seen"]
    if first_step is None:
        places = np.flatnonzero(count != 0)
    else:
        # A count of 0 is a change too: the id got its row.
        is_recent = seen - np.uint32(first_step & 0xFFFFFFFF) < min(steps - first_step, 2**31)
        places = np.flatnonzero(is_recent & ((count | seen) != 0))
    columns = [count[places], seen[places], places % admission.BUCKET_ENTRIES]
    return places, entries["id"][places], np.stack(columns, axis=1).astype(np.uint32)
