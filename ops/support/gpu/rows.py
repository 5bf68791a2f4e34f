"""Brings a batch's distinct rows to the device: now, ahead of their use, or from the cache."""

import time
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ....core.device.transfers import Upload
from ....core.native.arrays import Floats
from ....store.bags import Bags
from ....store.distinct_ids import DistinctIds
from ....store.gathering import EarlyRows, NewRows, Subsets, gather_again, gather_distinct
from ....store.lookups import Readers, fetch_rows
from ....store.table_set import TableSet
from .cache import RowCache, cache_for

# More than one, since a harness or a second `prefetch` may take batches before it uses them.
_MOST_OFFERS = 8


class DeviceRows(NamedTuple):
    distinct: DistinctIds
    rows: torch.Tensor
    """One for each distinct id, and then zeros for padding."""
    places: torch.Tensor
    """Where each id of the bags has its row."""
    more: list[torch.Tensor]


class Ahead:
    """A lookup whose rows are sent before its turn. Any thread may make one.

    Nothing may change the bags' arrays.
    """

    def __init__(self, tables: TableSet, bags: Bags, device: torch.device) -> None:
        self.tables, readers = tables, tables.present_readers()
        with Upload(device) as upload:
            self.early = early = EarlyRows(readers, bags, _rows_in(upload, readers))
            arrays = places_in(upload, early.distinct, bags), early.rows
            self.sent = upload.send_ahead(*(each for each in arrays if each is not None))
            early.rows = None  # the buffer goes back to the pool
        early.distinct.copied = bags.ids

    def offer(self) -> None:
        """The first lookup of the same ids takes it, unless later offers have pushed it out."""
        offers = self.tables.handles[0].lookups_ahead
        offers.append(self)
        del offers[:-_MOST_OFFERS]

    def withdraw(self) -> bool:
        """Returns whether it was still on offer."""
        with suppress(ValueError):
            self.tables.handles[0].lookups_ahead.remove(self)
            return True
        return False


def rows_on_device(
    tables: TableSet, bags: Bags, device: torch.device, *more: NDArray[Any]
) -> DeviceRows:
    """`more` arrays are sent along."""
    readers = tables.readers()
    with Upload(device) as upload:
        if ahead := _take_ahead(tables, readers, bags, device):
            return _patched(ahead, readers, bags, upload, more)
        cache = cache_for(tables.distinct, device) if readers.has_caches and bags.size else None
        if cache is None or not cache.lock.acquire(blocking=False):
            return _gathered(readers, bags, upload, more)
        try:
            started, is_active = time.perf_counter(), cache.referee.is_active
            if is_active:
                found = _cached(cache, tables, readers, bags, upload, more)
            else:
                found = _gathered(readers, bags, upload, more)
            seconds = time.perf_counter() - started
            cache.referee.note(seconds / len(found.rows), cache.is_filling)
            if not is_active:
                cache.note_bypass(tables.distinct, found.distinct)
            return found
        finally:
            cache.lock.release()


def places_in(upload: Upload, distinct: DistinctIds, bags: Bags) -> NDArray[np.int32]:
    return distinct.places(bags, upload.array((bags.size,), np.int32))


def _rows_in(upload: Upload, readers: Readers) -> NewRows:
    return lambda count: upload.array((count, readers.dim), np.float32)


def _gathered(readers: Readers, bags: Bags, upload: Upload, more: Any) -> DeviceRows:
    distinct, host_rows = gather_distinct(readers, bags, _rows_in(upload, readers))
    rows, places, *others = upload.send(host_rows, places_in(upload, distinct, bags), *more)
    return DeviceRows(distinct, rows, places, others)


def _take_ahead(
    tables: TableSet, readers: Readers, bags: Bags, device: torch.device
) -> Ahead | None:
    offers: list[Ahead] = list(tables.handles[0].lookups_ahead)
    for ahead in offers:
        is_alike = ahead.tables.distinct == tables.distinct and ahead.sent[0].device == device
        if is_alike and ahead.early.distinct.describes(bags, readers.sharing) and ahead.withdraw():
            return ahead
    return None


def _patched(ahead: Ahead, readers: Readers, bags: Bags, upload: Upload, more: Any) -> DeviceRows:
    early, sent, new_rows = ahead.early, ahead.sent, _rows_in(upload, readers)
    if (changes := early.changes(readers, bags, new_rows)) is None:
        host_rows = gather_again(readers, early.distinct, new_rows)
        rows, *others = upload.send(host_rows, *more, earlier=sent)
    else:
        changed, patch, *others = upload.send(*_with_places(upload, *changes), *more, earlier=sent)
        rows = sent[1].index_copy_(0, changed, patch) if len(changed) else sent[1]
    return DeviceRows(early.distinct, rows, sent[0], others)


def _cached(
    cache: RowCache, tables: TableSet, readers: Readers, bags: Bags, upload: Upload, more: Any
) -> DeviceRows:
    views, distinct = readers.stable_views()[0], DistinctIds(bags, readers.sharing)
    host_entries = upload.array((distinct.starts()[-1] + 1,), np.int32)
    misses = cache.check(tables.distinct, views, distinct, host_entries)
    host_rows = _rows_in(upload, readers)(count := sum(misses.counts()))
    fetch_rows(
        [each for each in zip(readers.tables, misses.ids(), strict=True) if len(each[1])], host_rows
    )
    if not cache.is_current():
        return _gathered(readers, bags, upload, more)
    missed, missed_rows, refilled, entries, places, *others = upload.send(
        *_with_places(upload, misses, host_rows),
        misses.rows(upload.array((count,), np.int64)),
        host_entries,
        places_in(upload, distinct, bags),
        *more,
    )
    rows = cache.fill(entries, refilled, missed_rows)
    return DeviceRows(
        distinct, rows.index_copy_(0, missed, missed_rows) if count else rows, places, others
    )


def _with_places(upload: Upload, some: Subsets, rows: Floats) -> tuple[NDArray[Any], Floats]:
    return some.places(upload.array((len(rows),), np.int64)), rows
