"""Turns the signals that stop a job into the exception that torch's agent expects."""

import signal
import threading
from typing import NoReturn, Self

from torch.distributed.elastic.multiprocessing.api import SignalException

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


class StopSignals:
    """Handles them inside a `with` block. Does nothing outside the main thread, where none come."""

    def __init__(self) -> None:
        on_main_thread = threading.current_thread() is threading.main_thread()
        numbers = _STOP_SIGNALS if on_main_thread else ()
        self._before = {number: signal.getsignal(number) for number in numbers}

    def __enter__(self) -> Self:
        self.install()
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def install(self) -> None:
        """An ignored signal stays ignored, or a job under `nohup` would end with its terminal."""
        for number, handler in self._before.items():
            signal.signal(number, handler if handler is signal.SIG_IGN else _raise_stop)


def _raise_stop(number: int, _: object) -> NoReturn:
    raise SignalException("the job was told to stop", signal.Signals(number))
