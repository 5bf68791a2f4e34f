"""Tells the user's frames from those of this library and of torch."""

import inspect
from types import FrameType

_LIBRARY = __name__.partition(".")[0]


def is_users_module(module: str) -> bool:
    """The library's own commands count as its users."""
    ours = module.partition(".")[0] in (_LIBRARY, "torch", "contextlib", "functools", "sympy", "")
    return not ours or module.startswith(f"{_LIBRARY}.cli.")


def is_users(frame: FrameType) -> bool:
    return is_users_module(frame.f_globals.get("__name__", ""))


def users_line() -> str:
    frame = inspect.currentframe()
    while frame is not None and not is_users(frame):
        frame = frame.f_back
    return "unknown" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"
