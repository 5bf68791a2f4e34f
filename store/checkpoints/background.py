"""Saves that run beside training, and who hears of their errors."""

import logging
import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

from ...core.errors import CheckpointError, SparseloomError
from ...core.process.cores import give_way
from ...core.process.exit_status import at_exit, at_worker_exit

_log = logging.getLogger(__name__)


class _Outcome(Future[Any]):
    """An error that somebody has asked it for is not raised again."""

    def __init__(self, what: str, shards: Iterable[object]) -> None:
        super().__init__()
        self.what, self.shards, self.was_seen = what, set(shards), False

    def result(self, timeout: float | None = None) -> Any:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.was_seen = True
        return error


# Oldest first. A dict, since each of its operations is atomic under Ctrl-C and threads.
_unsettled: dict[_Outcome, threading.Thread] = {}


def start_in_background(
    what: str, shards: Iterable[object], save: Callable[[], Any]
) -> Future[Any]:
    # In a list, so that the tables are let go before anybody learns the outcome.
    outcome, saves = _Outcome(what, shards), [save]
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        give_way()
        try:
            result = saves.pop()()
        except BaseException as error:
            _log.error("the background save to %s failed: %s", what, error)
            outcome.set_exception(error)
        else:
            outcome.set_result(result)

    # Not a daemon: it must end before the exit handlers close the libraries that it uses.
    thread = threading.Thread(target=run, name="sparseloom-save", daemon=False)
    _watch_exit()
    _unsettled[outcome] = thread
    thread.start()
    return outcome


def wait_for_saves(shard: object = None) -> None:
    """For those that read from this shard, or for all."""
    for outcome, thread in list(_unsettled.items()):
        if thread.ident is None:  # it could not be started, and its caller knows
            _unsettled.pop(outcome, None)
        elif thread is not threading.current_thread() and shard in (None, *outcome.shards):
            Future.exception(outcome)


def settle_saves() -> None:
    """Wait for every save, and raise the error of a failed one, unless somebody has seen it."""
    wait_for_saves()
    for outcome in list(_unsettled):
        is_ours = outcome.done() and _unsettled.pop(outcome, None) is not None
        if is_ours and not outcome.was_seen:
            error = outcome.exception()
            if error is not None:
                kind = type(error) if isinstance(error, SparseloomError) else CheckpointError
                cause = error if isinstance(error, SparseloomError) else repr(error)
                raise kind(f"the background save to {outcome.what} failed: {cause}") from error


_watching: set[int] = set()


def _watch_exit() -> None:
    at_exit(settle_saves)
    if os.getpid() not in _watching:
        _watching.add(os.getpid())
        at_worker_exit(settle_saves)


os.register_at_fork(after_in_child=_unsettled.clear)
