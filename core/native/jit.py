"""How kernels are compiled: by numba, on first use, without the GIL, cached on disk."""

import functools
import hashlib
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core.ccallback import CFunc

from .kernel_cache import KernelCache

F = TypeVar("F", bound=Callable[..., Any])

# No fastmath: results must not depend on how the compiler reorders or fuses arithmetic.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}


@functools.cache
def _source_digest(folder: Path) -> str:
    folders = [Path(__file__).parent, folder, *[folder.parent] * (folder.parent.name == "kernels")]
    sources = [path for each in folders for path in sorted(each.glob("*.py"))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


def cache_for(function: Callable[..., Any]) -> KernelCache | None:
    """None if no folder is writable. The function may use this folder, its own, and a
    `kernels` folder above that."""
    # numba notices edits to the function's own file only. It names the cache after the function,
    # so a digest in the name keeps an edited helper or layout from meeting stale machine code.
    digest = _source_digest(Path(inspect.getfile(function)).parent)
    function.__qualname__ = f"{function.__name__}_{digest}"
    try:
        return KernelCache(function)
    except RuntimeError:
        return None


def kernel(function: F) -> F:
    """Compile a function that Python calls."""
    cache = cache_for(function)
    compiled: Any = numba.njit(**_OPTIONS)(function)
    compiled._cache = cache or compiled._cache
    return cast(F, compiled)


def hook(function: Callable[..., int]) -> Callable[[], int]:
    """Compile a function of words that kernels `run` by its address, which the result gives.

    So a kernel pays no compile for what only some tables need.
    """

    @functools.cache
    def compiled() -> Any:
        signature = (numba.int64,) * function.__code__.co_argcount, numba.int64
        callback: Any = CFunc(function, signature, {}, {"error_model": "numpy"})
        callback._cache = cache_for(function) or callback._cache
        callback.compile()
        kept.append(callback)  # where two threads fill the cache at once, it keeps only one's
        return callback

    kept: list[Any] = []
    return lambda: int(compiled().address)


def inlined(function: F) -> F:
    """Compile a function that only kernels call."""
    options = {"forceinline": True, "no_cpython_wrapper": True, **_OPTIONS}
    return cast(F, numba.njit(**options)(function))


def called(function: F) -> F:
    """Like `inlined`, for a function so large that one copy should serve all its callers."""
    options = {"no_cpython_wrapper": True, **_OPTIONS}
    return cast(F, numba.njit(**options)(function))
