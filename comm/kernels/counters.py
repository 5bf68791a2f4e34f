"""Counters in shared memory that processes wait on: a brief spin, then a futex.

A counter is two int64 words: its value, and how many are asleep on it.
"""

import platform
import sys

import numpy as np
from numpy.typing import NDArray

from ...core.native.intrinsics import acquire_word, address_of, fetch_add, keep_alive, system_call
from ...core.native.jit import inlined, kernel

# The numbers of futex, sched_yield and clock_gettime. Both machines are little-endian, so the
# futex's 32 bits are the low half of the value.
_SYSTEM_CALLS = {"x86_64": (202, 24, 228), "aarch64": (98, 124, 113)}
SUPPORTED = sys.platform == "linux" and platform.machine() in _SYSTEM_CALLS
_FUTEX, _YIELD, _READ_CLOCK = _SYSTEM_CALLS.get(platform.machine(), (0, 0, 0))
_MONOTONIC = 1
_FUTEX_WAIT, _FUTEX_WAKE, _EVERYONE = 0, 1, 2**31 - 1

_SPINS = 200
# Yielding lets a peer run on a shared core. It is limited by time and not by count, since on a busy
# core each yield lasts a whole time slice.
_YIELDING_NANOSECONDS = 1_000_000
# After this long asleep a wait returns, so that its caller can see whether the peers are alive.
SLEEP_NANOSECONDS = 50_000_000


@inlined
def advance(counter: int, wake_at: int) -> None:
    """Adds one, which publishes all earlier writes. From `wake_at` on, it wakes the sleepers."""
    if fetch_add(counter, 1) + 1 >= wake_at and fetch_add(counter + 8, 0):
        system_call(_FUTEX, counter, _FUTEX_WAKE, _EVERYONE, 0, 0)


@inlined
def _now(scratch: NDArray[np.int64]) -> int:
    system_call(_READ_CLOCK, _MONOTONIC, address_of(scratch), 0, 0, 0)
    return int(scratch[0] * 1_000_000_000 + scratch[1])


@inlined
def reach(counter: int, target: int, spin: bool, nanoseconds: int) -> bool:
    """Whether the counter reached the target within one sleep, of under a second."""
    for _ in range(_SPINS if spin else 0):
        if acquire_word(counter) >= target:
            return True
    limit = np.empty(2, np.int64)
    deadline = _now(limit) + _YIELDING_NANOSECONDS if spin else 0
    while spin and _now(limit) < deadline:
        system_call(_YIELD, 0, 0, 0, 0, 0)
        if acquire_word(counter) >= target:
            return True
    limit[0], limit[1] = 0, nanoseconds
    fetch_add(counter + 8, 1)
    seen = fetch_add(counter, 0)
    if seen < target:
        system_call(_FUTEX, counter, _FUTEX_WAIT, seen & 0xFFFFFFFF, address_of(limit), 0)
    fetch_add(counter + 8, -1)
    keep_alive(limit)
    return acquire_word(counter) >= target


@kernel
def wait_for(counter: int, target: int, spin: bool, nanoseconds: int) -> bool:
    return reach(counter, target, spin, nanoseconds)


@kernel
def ring(counter: int) -> None:
    """Adds one and wakes every sleeper, like a doorbell."""
    advance(counter, -(2**63))
