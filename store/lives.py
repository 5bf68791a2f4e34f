"""Each row's record in the life plane, which exists only once a table has needed it."""

import numpy as np
from numpy.typing import NDArray

from ..core.arrays import Words, address
from .kernels import layout
from .kernels import rows as kernels
from .rows import gather, live_rows
from .storage import Storage

Lives = NDArray[np.void]
LIFE = np.dtype([("shows", "f4"), ("clicks", "f4"), ("last_step", "u4"), ("uses", "u4")])


def read_lives(storage: Storage, rows: Words) -> Lives:
    if storage.has_lives:
        # Without asking for the memory, so that a table that has run out of it can still be saved.
        lives, words = np.empty(len(rows), LIFE), layout.LIFE_BYTES // 4
        kernels.gather(storage.view.address, layout.LIFE, words, rows, address(lives))
        return lives
    # A row's version tells when it was last written, so idleness counts from before the plane too.
    versions = gather(storage.view, layout.TAGS, rows).view(np.uint32)[:, layout.TAG_VERSION // 4]
    lives = np.zeros(len(rows), LIFE)
    lives["last_step"] = storage.steps_at(versions) & 0xFFFFFFFF
    return lives


def write_lives(storage: Storage, rows: Words, lives: Lives) -> None:
    if not storage.has_lives:
        start_lives(storage)
    kernels.write_lives(storage.view.address, rows, address(lives))


def idle_steps(storage: Storage, lives: Lives) -> Words:
    return (storage.steps - lives["last_step"].astype(np.int64)) & 0xFFFFFFFF


def is_pinned(lives: Lives) -> NDArray[np.bool_]:
    return lives["uses"] >= layout.PINNED


def start_lives(storage: Storage) -> None:
    _, rows = live_rows(storage.view, 0, len(storage))
    lives = read_lives(storage, rows)
    storage.add_lives()
    write_lives(storage, rows, lives)
