"""Locks that a fork waits for.

A child has only the thread that forked. A lock that another thread held would stay taken for ever,
over data that was left half written.
"""

import os
import threading
import weakref
from itertools import takewhile
from operator import methodcaller

from numba.core.compiler_lock import global_compiler_lock

_FIRST_PATIENCE_SECONDS = 0.05

# numba holds its lock while it compiles or loads a kernel, which even a lookup may make it do.
_locks: "weakref.WeakSet[threading.RLock]" = weakref.WeakSet([global_compiler_lock._lock])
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
        # These loops run in C, so that Ctrl-C cannot fall between taking a lock and noting it.
        held.extend(filter(methodcaller("acquire"), [_registry_lock]))
        locks = list(_locks)
        held.extend(takewhile(methodcaller("acquire", timeout=patience), locks))
        if not (untaken := locks[len(held) - 1 :]):
            return
        _release_all()
        with untaken[0]:
            patience *= 2


def _release_all() -> None:
    try:
        list(map(methodcaller("release"), _forking.held))
    finally:
        _forking.held.clear()


os.register_at_fork(before=_take_all, after_in_parent=_release_all, after_in_child=_release_all)
