"""Holds the locks of several objects at once, always in the same order."""

import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from operator import attrgetter
from typing import Any, Protocol


class Lockable(Protocol):
    @property
    def lock(self) -> "threading.RLock": ...


_LockType: Any = type(threading.RLock())
_lock_of = attrgetter("lock")


class _Block:
    __slots__ = ("__enter__", "__exit__")


def locked(owners: Iterable[Lockable]) -> AbstractContextManager[None]:
    """Leaves no lock taken, wherever Ctrl-C falls.

    It can fall on entering `__exit__`. The generator's `finally` then runs when the generator is
    freed, so only the `with` statement may hold it, and no frame that a traceback would keep.
    """
    holder = _holding(sorted(set(map(_lock_of, owners)), key=id))
    block: Any = _Block()
    block.__enter__, block.__exit__ = holder.__next__, partial(_leave, weakref.proxy(holder))
    block.__exit__.holder = holder
    return block  # type: ignore[no-any-return]


def _holding(locks: "list[threading.RLock]") -> Iterator[None]:
    # The loops run in C: a step takes many locks, and Ctrl-C cannot fall between two of them.
    held: list[threading.RLock] = []
    releases = map(_LockType.release, held)  # made now, since Ctrl-C can fall after any call
    try:
        held.extend(filter(_LockType.acquire, locks))
        yield
    finally:
        list(releases)


def _leave(holder: Iterator[None], *exception: object) -> None:
    next(holder, None)
