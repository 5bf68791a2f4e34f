"""Sends the package's log to standard error, in a server or where the operator has asked for it."""

import contextlib
import functools
import logging
import os
from collections.abc import Iterator

from .errors import InvalidArgumentError

LEVEL_VARIABLE = "SPARSELOOM_LOG_LEVEL"
LEVELS = ("debug", "info", "warning", "error", "critical")

_package_log = logging.getLogger(__name__.partition(".")[0])


def check_level(name: str, level: str) -> str:
    if level.lower() not in LEVELS:
        raise InvalidArgumentError(f"{name} must be one of {', '.join(LEVELS)}, got {level!r:.100}")
    return level.lower()


def level_in_environment() -> str | None:
    level = os.environ.get(LEVEL_VARIABLE)
    return check_level(f"the environment variable {LEVEL_VARIABLE}", level) if level else None


@contextlib.contextmanager
def logging_to_stderr(level: str) -> Iterator[None]:
    """For a server, which has its process to itself."""
    handler, level_before = _new_handler(), _package_log.level
    _package_log.setLevel(level.upper())
    _package_log.addHandler(handler)
    try:
        yield
    finally:
        _package_log.removeHandler(handler)
        _package_log.setLevel(level_before)


def follow_log_variable() -> None:
    """For a user's program, whose logging is left alone unless SPARSELOOM_LOG_LEVEL is set."""
    if level := level_in_environment():
        _package_log.setLevel(level.upper())
        _package_log.addHandler(_fallback_handler())


@functools.cache
def _fallback_handler() -> logging.Handler:
    """Is silent while the program has a handler of its own, so that no line comes twice."""
    handler = _new_handler()
    handler.addFilter(lambda _: [*_package_log.handlers, *logging.root.handlers] == [handler])
    return handler


def _new_handler() -> logging.Handler:
    handler = logging.StreamHandler()
    line = "%(asctime)s %(levelname)s %(name)s[%(process)d]: %(message)s"
    handler.setFormatter(logging.Formatter(line, "%Y-%m-%dT%H:%M:%S%z"))
    return handler
