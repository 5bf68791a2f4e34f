"""Keeps a background thread out of the way of others, where the system allows that."""

import contextlib
import ctypes
import os
import platform
import struct
import sys

_libc = ctypes.PyDLL(None)
_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}
# With less priority still, a thread could hold the GIL while it waits for a core.
_NICENESS = 10
# Linux 6.12 and later let a waking thread in at once only if its slice is the shorter one.
_SLICE_NANOSECONDS = 10_000_000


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


def give_way() -> None:
    """Let other threads on the calling thread's core go first."""
    if sys.platform != "linux":  # elsewhere it would be for the whole process
        return
    with contextlib.suppress(OSError):
        niceness, policy = os.nice(_NICENESS), os.sched_getscheduler(0)
        if policy == os.SCHED_OTHER and (call := _SCHED_SETATTR.get(platform.machine())):
            settings = struct.pack("IIQiIQQQ", 48, policy, 0, niceness, 0, _SLICE_NANOSECONDS, 0, 0)
            _libc.syscall(call, 0, settings, 0)
