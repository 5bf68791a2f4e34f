"""Saves that run beside training, and who hears of their errors."""

import logging
import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from typing import Any

from ...core.errors import CheckpointError, InvalidArgumentError, SparseloomError
from ...core.process.cores import give_way
from ...core.process.exit_status import at_exit, at_worker_exit

# A rank that fails lets a save go on for this long, since its peers must hear of it soon.
GRACE_SECONDS = 5.0

_log = logging.getLogger(__name__)


class _Outcome(Future[Any]):
    """An error that somebody has asked it for is not raised again."""

    def __init__(self, what: str, shards: Iterable[object], locks: Iterable[Any]) -> None:
        super().__init__()
        self.what, self.shards, self._locks = what, set(shards), list(locks)
        self.was_seen = self.is_broken_off = False

    def result(self, timeout: float | None = None) -> Any:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if timeout is None:
            self.refuse_endless_wait()
        error = super().exception(timeout)
        self.was_seen = True
        return error

    def refuse_endless_wait(self) -> None:
        if not self.done() and any(lock._is_owned() for lock in self._locks):
            raise InvalidArgumentError(
                f"cannot wait for the background save to {self.what} in the middle of a call that "
                "holds its tables, as a signal handler may be; set a flag there, and act on it "
                "between steps"
            )


# Oldest first. A dict, since each of its operations is atomic under Ctrl-C and threads.
_unsettled: dict[threading.Thread, _Outcome] = {}
_watched_processes: set[int] = set()


def start_in_background(
    what: str, shards: Iterable[object], locks: Iterable[Any], save: Callable[[], Any]
) -> Future[Any]:
    """`save` reads from these shards, and takes these re-entrant locks."""
    # In a list, so that the tables are let go before anybody learns the outcome.
    outcome, saves = _Outcome(what, shards, locks), [save]
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        give_way()
        try:
            result = saves.pop()()
        except BaseException as error:
            if not outcome.is_broken_off:
                _log.error("the background save to %s failed: %s", what, error)
            outcome.set_exception(error)
        else:
            outcome.set_result(result)

    caller = threading.current_thread()
    if caller is threading.main_thread() and not caller.is_alive():
        # In an exit handler, where nothing would wait for a thread.
        outcome.set_result(save())
        return outcome
    at_exit(_settle_at_exit)
    if os.getpid() not in _watched_processes:
        _watched_processes.add(os.getpid())
        at_worker_exit(settle_saves)
    # Not a daemon: it must end before the exit handlers close the libraries that it uses.
    thread = threading.Thread(target=run, name="sparseloom-save", daemon=False)
    try:
        _unsettled[thread] = outcome
        thread.start()
    except RuntimeError:
        del _unsettled[thread]
        raise
    except BaseException:
        # After Ctrl-C the thread may run. The caller has this error, and no later save needs one.
        outcome.is_broken_off = outcome.was_seen = True
        raise
    return outcome


def wait_for_saves(shard: object = None, seconds: float | None = None) -> None:
    """For those that read from this shard, or for all."""
    outcomes = [each for each in _of_other_threads() if shard is None or shard in each.shards]
    for each in outcomes if seconds is None else ():
        each.refuse_endless_wait()
    wait(outcomes, seconds)


def settle_saves() -> None:
    """Wait for every save, and raise the error of a failed one, unless somebody has seen it."""
    wait_for_saves()
    for thread, outcome in list(_unsettled.items()):
        is_ours = outcome.done() and _unsettled.pop(thread, None) is not None
        if is_ours and not outcome.was_seen and (error := outcome.exception()) is not None:
            kind = type(error) if isinstance(error, SparseloomError) else CheckpointError
            cause = error if isinstance(error, SparseloomError) else repr(error)
            raise kind(f"the background save to {outcome.what} failed: {cause}") from error


def break_off_saves(after_seconds: float = 0.0) -> None:
    """For a program that is failing, so their errors would only hide the cause."""
    wait_for_saves(seconds=after_seconds)
    for outcome in _of_other_threads():
        outcome.is_broken_off = outcome.was_seen = True


def raise_if_broken_off() -> None:
    """A save calls this between its pieces."""
    outcome = _unsettled.get(threading.current_thread())
    if outcome is not None and outcome.is_broken_off:
        raise CheckpointError("the save was broken off, since the program is ending")


def pools_take_work() -> bool:
    """Python stops them when the main thread ends, before other threads and exit handlers do."""
    return threading.main_thread().is_alive()


def _of_other_threads() -> list[_Outcome]:
    own = threading.current_thread()
    return [each for t, each in list(_unsettled.items()) if t is not own and t.ident is not None]


def _settle_at_exit() -> None:
    """Python has waited for the threads by now, unless Ctrl-C has ended that wait."""
    for outcome in _of_other_threads():
        outcome.is_broken_off |= not outcome.done()
    settle_saves()


os.register_at_fork(after_in_child=_unsettled.clear)
