"""Lets the rest of the library ask whether it is being traced, without loading the tracer."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol

import torch

from ...core.errors import TraceError
from ...core.process.locks import fork_safe_lock

# A capture puts hooks into the whole process, changes state that it later restores, and imports
# much of torch. Neither another capture nor a forked child may find any of that half done.
capture_lock = fork_safe_lock()


class Tracing(Protocol):
    """What the library may tell a running capture. `CaptureSession` implements it."""

    uses_rank: bool

    def read_on_each_call(self, read: Callable[[], Sequence[float]]) -> torch.Tensor: ...
    def watch_value(self, read: Callable[[], Any]) -> None: ...
    def run_eagerly(self, reason: str) -> None: ...
    def note_setting(self, optimizer: torch.optim.Optimizer, name: str) -> None: ...
    def begin_step(self, optimizer: torch.optim.Optimizer) -> None: ...


_current: ContextVar[Tracing | None] = ContextVar("sparseloom_tracing", default=None)


def current_capture() -> Tracing | None:
    return None if torch.compiler.is_compiling() else _current.get()


@contextmanager
def capturing(capture: Tracing) -> Iterator[None]:
    token = _current.set(capture)
    try:
        yield
    finally:
        _current.reset(token)


def refuse_in_trace(what: str) -> None:
    if current_capture() is not None:
        raise TraceError(f"{what} would happen only once in a traced function; do it outside")


def run_eagerly(reason: str) -> None:
    """If this is a capture, end it: the function does something that no graph repeats."""
    if (capture := current_capture()) is not None:
        capture.run_eagerly(reason)
