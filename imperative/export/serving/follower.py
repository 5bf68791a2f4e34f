"""Holds a folder's version, and moves to the newest: on request, or in a thread."""

import errno
import logging
import os
import threading
import time
import weakref
from pathlib import Path

import torch

from ....core.errors import InvalidArgumentError, SparseloomError
from ....core.memory.headroom import reports_out_of_memory
from ....core.process.cores import give_way
from ....core.process.locks import fork_safe_lock
from ....core.urls import Url
from ..files.folder import read_newest
from .gate import Gate
from .version import Version

_log = logging.getLogger("sparseloom.serving")
# After a failure the thread rests so many times as long, since a damaged base is slow to find out.
_REST_AFTER_FAILURE = 10
_LONGEST_REST_AFTER_OUTAGE = 30


class Follower:
    version: Version

    def __init__(self, path: Path | Url, mmap: bool, verify: bool) -> None:
        # Links are followed anew each time, so a new version may come by pointing one elsewhere.
        self.path, self._options = path.absolute(), (mmap, verify)
        self.gate, self.lock = Gate(), fork_safe_lock()
        self.error: Exception | None = None
        self._refresher: int | None = None
        self._period: float | None = None
        self._stop: weakref.finalize[..., Follower] | None = None
        first = self._read(None)
        assert first is not None
        self.version = first
        _followers.add(self)

    @reports_out_of_memory
    def _read(self, earlier: Version | None) -> Version | None:
        known = earlier.export if earlier else None
        # A call outside inference mode could not write to a buffer that was made in it.
        with torch.inference_mode(False):
            return read_newest(self.path, lambda new: Version(new, earlier, *self._options), known)

    def refresh(self) -> bool:
        if self.gate.is_in_call() or self._refresher == threading.get_ident():
            raise InvalidArgumentError(
                "refresh was called in the middle of this thread's own call or refresh of the "
                "model, as a signal's handler can be; call it from another thread, or use follow="
            )
        with self.lock:
            try:
                self._refresher = threading.get_ident()
                self.gate.change()
                # The old one is freed only after the change, since that can take a while.
                new = self._read(old := self.version)
                if new is not None:
                    steps, new.steps = new.steps, []
                    self.gate.change([*steps, lambda: setattr(self, "version", new)])
            except Exception as error:
                # Without the frames, which would keep a half-loaded version alive.
                self.error = (
                    type(error)(*error.args) if isinstance(error, SparseloomError) else error
                )
                raise
            finally:
                self._refresher = None
            self.error = None
            return self.version is not old

    def follow(self, period: float | None) -> None:
        """None ends the thread."""
        stop, self._period, self._stop = self._stop, period, None
        if stop is not None:
            stop()
        if period is not None:
            stopped = threading.Event()
            work = weakref.ref(self), period, stopped
            thread = threading.Thread(
                target=_follow, args=work, name="sparseloom-follow", daemon=True
            )
            thread.start()
            # Also at exit, when Python would otherwise end the thread inside torch.
            self._stop = weakref.finalize(self, _end, thread, stopped)

    def _after_fork(self) -> None:
        self.gate.forget_other_threads()
        if self._stop is not None:
            self._stop.detach()
            self._stop = None
            # At its first call, since most children never make one.
            self.gate.due.append(self._follow_again)

    def _follow_again(self) -> None:
        if self._stop is None:
            self.follow(self._period)


def _follow(reference: "weakref.ref[Follower]", period: float, stopped: threading.Event) -> None:
    give_way()
    rest, reported = period, None
    while not stopped.wait(rest) and (follower := reference()):
        started = time.monotonic()
        try:
            follower.refresh()
            rest, reported = period, None
        except Exception as error:
            rest = max(period, _REST_AFTER_FAILURE * (time.monotonic() - started))
            if isinstance(error.__cause__, OSError):
                if error.__cause__.errno == errno.ESHUTDOWN:  # Python is exiting
                    return
                # A store's timeouts are long, but cost nothing.
                rest = max(period, min(rest, _LONGEST_REST_AFTER_OUTAGE))
            if reported != (reported := str(error)):
                number = follower.version.export.manifest.number
                _log.warning("staying at version %d of %s: %s", number, follower.path, reported)
        del follower


def _end(thread: threading.Thread, stopped: threading.Event) -> None:
    stopped.set()
    if thread is not threading.current_thread():
        thread.join()


def _after_fork() -> None:
    for follower in _followers:
        follower._after_fork()


_followers: "weakref.WeakSet[Follower]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_after_fork)
