"""Counts samples a second, without the steps that had to wait for a compiler."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from numba.core import event

# A table server compiles its kernels unseen, in the first step and the lookups of the second.
_WARM_UP_STEPS = 2


class _Compilations(event.Listener):
    """Hears of every kernel that any thread compiles or loads."""

    started = ended = 0

    def on_start(self, _: Any) -> None:
        self.started += 1

    def on_end(self, _: Any) -> None:
        self.ended += 1


class Stopwatch:
    def __init__(self) -> None:
        self._compilations, self._steps, self._traces = _Compilations(), 0, 0

    @contextmanager
    def listening(self) -> Iterator[None]:
        with event.install_listener("numba:compiler_lock", self._compilations):
            yield

    def start(self) -> None:
        self._started, self._ended = time.perf_counter(), self._compilations.ended

    def stop(self, traces: int) -> tuple[float, bool]:
        """The step's seconds, and whether it ran at full speed. `traces` counts all so far."""
        was_compiling = self._compilations.started > self._ended or traces != self._traces
        self._steps, self._traces = self._steps + 1, traces
        return (
            time.perf_counter() - self._started,
            self._steps > _WARM_UP_STEPS and not was_compiling,
        )
