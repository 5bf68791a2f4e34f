"""Waits for a call that has no bound of its own, such as one to a torch store on a lost host."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

_CHECK_SECONDS = 0.05

_Result = TypeVar("_Result")
_Start = Callable[[Callable[[], object], str], threading.Thread]


def start_thread(run: Callable[[], object], name: str) -> threading.Thread:
    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    return thread


def interruptibly(
    call: Callable[[], _Result], check: Callable[[], object], start: _Start = start_thread
) -> _Result:
    """Runs `call` on another thread. A signal's handler or `check` may raise to give up on it."""
    outcome: Future[_Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    start(run, "sparseloom-rendezvous")
    while not wait([outcome], _CHECK_SECONDS).done:
        check()
    return outcome.result()


def within(
    seconds: float, call: Callable[[], _Result], error: Exception, start: _Start = start_thread
) -> _Result:
    """Like `interruptibly`, and raises `error` if `call` takes longer."""
    deadline = time.monotonic() + seconds

    def check() -> None:
        if time.monotonic() > deadline:
            raise error

    return interruptibly(call, check, start)
