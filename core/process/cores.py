"""Keeps a helping thread off the core of the thread that it helps, where the system allows that."""

import contextlib
import ctypes
import os

_libc = ctypes.PyDLL(None)


def other_cores() -> set[int]:
    """Those that this thread may use, but for the one on which it runs now."""
    if not hasattr(os, "sched_getaffinity"):
        return set()
    return os.sched_getaffinity(0) - {_libc.sched_getcpu()}


def move_to(cores: set[int]) -> None:
    """Only the calling thread."""
    if cores:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, cores)
