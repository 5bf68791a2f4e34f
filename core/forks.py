"""Locks that a fork waits for.

A child has only the thread that forked. A lock that another thread held would stay taken for ever,
over data that was left half written.
"""

import os
import threading
import weakref

_FIRST_PATIENCE_SECONDS = 0.05

_locks: "weakref.WeakSet[threading.RLock]" = weakref.WeakSet()
_registry_lock = threading.RLock()
_forking = threading.local()


def fork_safe_lock() -> "threading.RLock":
    """A re-entrant lock that no other thread holds at the moment of a fork."""
    lock = threading.RLock()
    with _registry_lock:
        _locks.add(lock)
    return lock


def _take_all() -> None:
    # Threads nest these locks in an order that is not known here. So a wait that drags on may be
    # a deadlock, and is ended by letting go of everything and starting again.
    held = _forking.held = []
    patience = _FIRST_PATIENCE_SECONDS
    while True:
        _registry_lock.acquire()
        held.append(_registry_lock)
        for lock in list(_locks):
            if not lock.acquire(timeout=patience):
                break
            held.append(lock)
        else:
            return
        _release_all()
        with lock:
            patience *= 2


def _release_all() -> None:
    while _forking.held:
        _forking.held.pop().release()


os.register_at_fork(before=_take_all, after_in_parent=_release_all, after_in_child=_release_all)
