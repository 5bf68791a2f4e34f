"""A storage's rows by their numbers, for its writer."""

from contextlib import suppress

import numpy as np

from ...core.memory.headroom import require_scratch
from ...core.native.arrays import Floats, Words, address
from ..kernels import layout, writing
from ..kernels import rows as kernels
from .storage import Storage, View

# An id and a row number, and what callers compute from them.
_BYTES_PER_LISTED_ROW = 48
_NO_IDS: Words = np.empty(0, np.int64)


def find(view: View, ids: Words) -> Words:
    rows = np.empty(ids.size, np.int64)
    kernels.find_rows(view.address, address(ids), rows)
    return rows


def live_rows(view: View, start: int, size: int) -> tuple[Words, Words]:
    """The ids and numbers of up to `size` rows, from row `start` on."""
    require_scratch(_BYTES_PER_LISTED_ROW * size, f"going through {size:,} rows")
    ids, rows = np.empty(size, np.int64), np.empty(size, np.int64)
    count = kernels.list_rows(view.address, start, ids, rows)
    return ids[:count], rows[:count]


def counts_of(view: View, rows: Words) -> Words:
    """An absent row gives 0."""
    counts = np.empty(len(rows), np.int64)
    kernels.gather(view.address, layout.COUNTS, 2, rows, address(counts))
    return counts


def set_counts(storage: Storage, ids: Words, counts: Words) -> None:
    rows = find(storage.view, ids)
    rows, counts = rows[rows != layout.ABSENT], counts[rows != layout.ABSENT]
    storage.note_touched(ids)
    _before_write(storage, ids)
    with storage.between_steps():
        kernels.write_records(storage.view.address, layout.COUNTS, rows, address(counts))


def reserve_for(storage: Storage, ids: Words) -> None:
    rows = find(storage.view, ids)
    storage.reserve(int(np.count_nonzero(rows == layout.ABSENT)))
    storage.prepare_write(rows)


def claim_room(storage: Storage, ids: Words) -> Words:
    """Make room for the ids' rows. Returns a copy of the ids for `write` or `put`, since ids that
    changed after they were counted could overrun that room."""
    ids = ids.flatten()
    reserve_for(storage, ids)
    return ids


def write(storage: Storage, claimed: Words, rows: Floats | None, state: Floats) -> None:
    """For loads, which end with `evict_excess`."""
    storage.forget_shortlist()
    _write(storage, claimed, rows, address(state), writing.KEEP_USAGE, None)


def put(storage: Storage, claimed: Words, rows: Floats, pin: bool, keep_state: bool) -> None:
    """Set rows and their pins, and evict. It overwrites `claimed`."""
    _write(storage, claimed, rows, writing.KEEP_STATE if keep_state else 0, int(pin), claimed)


def evict_excess(storage: Storage) -> None:
    """End a load. It does not fail, though the journal may miss it."""
    storage.forget_shortlist()
    if storage.excess:
        victims = _NO_IDS
        with suppress(MemoryError):
            victims = np.empty(storage.excess, np.int64)
        _write(storage, _NO_IDS, None, 0, writing.KEEP_USAGE, victims)


def erase(storage: Storage, ids: Words) -> int:
    before = storage.erasures
    _before_write(storage, ids)
    with storage.between_steps():
        try:
            kernels.erase_rows(storage.view.address, address(ids), ids.size)
        finally:
            for each in storage.frozen:
                each.after_erasing(storage.erasures - before)
            storage.journal.note_erased(ids, storage.erasures - before)
            storage.note_touched(ids, storage.erasures - before)
    return storage.erasures - before


def _before_write(storage: Storage, ids: Words) -> None:
    if storage.frozen:
        rows = find(storage.view, ids)
        for each in storage.frozen:
            each.before_write(address(rows), len(rows))


def _write(
    storage: Storage,
    ids: Words,
    rows: Floats | None,
    state: int,
    pin: int,
    victims: Words | None,
) -> None:
    view, before = storage.view, storage.erasures
    storage.note_touched(ids)
    _before_write(storage, ids)
    listed: tuple[int | None, int] = None, 0
    if victims is not None and view.max_rows is not None:
        listed = address(victims), len(victims)
    with storage.between_steps():
        try:
            writing.write_rows(
                view.address, address(ids), len(ids), address(rows), state, pin, *listed
            )
        finally:
            if victims is not None:
                storage.note_evicted(victims, before)
