"""Sends the package's log to standard error, in a server or where the operator has asked for it."""

import contextlib
import functools
import logging
import os
import queue
import sys
import threading
from collections.abc import Iterator

from .errors import InvalidArgumentError

LEVEL_VARIABLE = "SPARSELOOM_LOG_LEVEL"
LEVELS = ("debug", "info", "warning", "error", "critical")

_MOST_QUEUED_LINES = 10_000
_LAST_LINES_SECONDS = 2.0
_FORMATTER = logging.Formatter(
    "%(asctime)s %(levelname)s %(name)s[%(process)d]: %(message)s", "%Y-%m-%dT%H:%M:%S%z"
)

_package_log = logging.getLogger(__name__.partition(".")[0])


def check_level(name: str, level: str) -> str:
    if level.lower() not in LEVELS:
        raise InvalidArgumentError(f"{name} must be one of {', '.join(LEVELS)}, got {level!r:.100}")
    return level.lower()


def level_in_environment() -> str | None:
    level = os.environ.get(LEVEL_VARIABLE)
    return check_level(f"the environment variable {LEVEL_VARIABLE}", level) if level else None


class _QueuedStderr(logging.Handler):
    """Writes on a thread of its own, so that a pipe which nobody reads cannot stop a server.

    With `QueueListener` and `sys.stderr`, such a pipe would still hang or abort Python's exit.
    """

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(_FORMATTER)
        self._lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._dropped = 0
        self._writer = threading.Thread(target=self._write, name="sparseloom-log", daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._lines.qsize() >= _MOST_QUEUED_LINES:
            self._dropped += 1
            return
        self._report_dropped()
        try:
            self._lines.put(self.format(record))
        except Exception:
            self.handleError(record)

    def finish(self) -> None:
        self._report_dropped()
        self._lines.put(None)
        self._writer.join(_LAST_LINES_SECONDS)

    def _report_dropped(self) -> None:
        if self._dropped:
            text = f"{self._dropped} lines were dropped, since standard error was not read in time"
            record = logging.LogRecord(__name__, logging.WARNING, "", 0, text, None, None)
            self._lines.put(self.format(record))
            self._dropped = 0

    def _write(self) -> None:
        while (line := self._lines.get()) is not None:
            # In a process that has no standard error, descriptor 2 may be any other file.
            if sys.__stderr__ is not None:
                rest = f"{line}\n".encode(errors="backslashreplace")
                with contextlib.suppress(OSError):  # the reader has left, or the disk is full
                    while rest:
                        rest = rest[os.write(2, rest) :]


@contextlib.contextmanager
def logging_to_stderr(level: str) -> Iterator[None]:
    """For a server, which has its process to itself."""
    handler, level_before = _QueuedStderr(), _package_log.level
    _package_log.setLevel(level.upper())
    _package_log.addHandler(handler)
    try:
        yield
    finally:
        _package_log.removeHandler(handler)
        _package_log.setLevel(level_before)
        handler.finish()


def follow_log_variable() -> None:
    """For a user's program, whose logging is left alone unless SPARSELOOM_LOG_LEVEL is set."""
    if level := level_in_environment():
        _package_log.setLevel(level.upper())
        _package_log.addHandler(_fallback_handler())


@functools.cache
def _fallback_handler() -> logging.Handler:
    """Is silent while the program has a handler of its own, so that no line comes twice."""
    handler = logging.StreamHandler()
    handler.setFormatter(_FORMATTER)
    handler.addFilter(lambda _: [*_package_log.handlers, *logging.root.handlers] == [handler])
    return handler
