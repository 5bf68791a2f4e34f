"""Delivers errors from exit handlers and other hooks, where Python would only print them."""

import _thread
import atexit
import ctypes
import functools
import multiprocessing.util
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable

from ..errors import SparseloomError

# multiprocessing flushes its queues at -5.
_AFTER_QUEUES = -100
# Newer Pythons run a forked worker's exit handlers too, first, but not those of the C library.
_failed_processes: set[int] = set()


def at_exit(action: Callable[[], None]) -> None:
    """Run `action` before the exit handlers that exist so far. Its error makes the status 1."""
    handler = _handler_for(action)
    atexit.unregister(handler)
    atexit.register(handler)


def at_worker_exit(action: Callable[[], None]) -> None:
    """`at_exit` for a process that `multiprocessing` has forked, which skips exit handlers."""

    def handler() -> None:
        if _fails(action) or os.getpid() in _failed_processes:
            sys.stdout.flush()
            os._exit(1)

    if multiprocessing.parent_process() is not None:
        multiprocessing.util.Finalize(None, handler, exitpriority=_AFTER_QUEUES)


def may_end_without_notice() -> bool:
    """Whether exit handlers cannot be relied on: they have run, or this is a daemon process."""
    return multiprocessing.util.is_exiting() or multiprocessing.current_process().daemon


@functools.cache
def _handler_for(action: Callable[[], None]) -> Callable[[], None]:
    def handler() -> None:
        if _fails(action):
            # Not `os._exit`, which would skip the program's own handlers and leave its files
            # unflushed. The C library calls these two after all that, the last first.
            libc = ctypes.CDLL(None)
            libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)
            libc["__cxa_atexit"](libc["fflush"], None, None)

    return handler


def _fails(action: Callable[[], None]) -> bool:
    try:
        action()
    except SparseloomError:
        traceback.print_exc()
        _failed_processes.add(os.getpid())
        return True
    return False


def raise_soon(error: BaseException) -> None:
    """For a hook that must not raise: raise an interrupt here once the hook's caller goes on."""
    # The call takes only a class, so this one gives the original error when it is instantiated.
    kind = type(type(error).__name__, (type(error),), {"__new__": lambda _: error})
    thread, caller = threading.get_ident(), sys._getframe(2)
    place = caller.f_lasti

    def deliver() -> None:
        # Inside this hook or a later one, Python would swallow it.
        while caller.f_lasti == place and sys._current_frames().get(thread) not in (caller, None):
            time.sleep(0.001)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(kind))

    _thread.start_new_thread(deliver, ())
