"""Tells the user's frames from those of this library and of torch."""

import inspect
import traceback
from collections.abc import Iterable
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


Step = tuple[FrameType, int]  # a frame and its line


def blame(inside_out: Iterable[Step]) -> tuple[Step | None, str]:
    """The user's innermost line, and the class of the library's layer that it runs, if any."""
    layer = ""
    for frame, line in inside_out:
        module = frame.f_globals.get("__name__", "")
        if module == f"{_LIBRARY}.imperative.tracing.capture":  # the rest called the tracer
            break
        if is_users(frame) and module.partition(".")[0] != "torchrec":
            return (frame, line), layer
        if frame.f_code.co_name == "forward":
            owner = frame.f_code.co_qualname.rpartition(".")[0]
            layer = layer if layer and owner == "Sequential" else owner
    return None, layer


def current_place() -> str:
    step, layer = blame(traceback.walk_stack(inspect.currentframe()))
    line = "" if step is None else f"{step[0].f_code.co_filename}:{step[1]}"
    return f"{line} (in {layer})" if line and layer else line or layer
