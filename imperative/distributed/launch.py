"""`launch`: runs a function on several ranks of this host."""

import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from ...comm.collectives.setup import BACKENDS
from ...comm.launch import pickling
from ...comm.launch.workspace import Workspace
from ...comm.rpc.connection import DEFAULT_TIMEOUT
from ...core.checks import check_choice, check_int, check_seconds
from ...core.errors import InvalidArgumentError, SparseloomError
from ...core.limits import MAX_WORLD_SIZE
from .membership import init, shutdown

_Result = TypeVar("_Result")

_CALL_FILE = "call"
_RANK_SCRIPT = f"""
import sys
from {__name__} import run_rank
if __name__ == "__main__":
    run_rank(sys.argv[1])
"""

_importing_function = False


def launch(
    function: Callable[..., _Result],
    world_size: int,
    args: Sequence[Any] = (),
    *,
    timeout: float = DEFAULT_TIMEOUT,
    backend: str = "auto",
) -> list[_Result]:
    """Calls `function(*args)` on each rank of a new job on this host.

    A script must call this under `if __name__ == "__main__":`.

    Args:
        function: Is pickled, like `args` and its result, so define it at a module's top level.
        world_size: The number of processes.
        args: A tuple or list of arguments.
        timeout: For `init`, which each rank has called before `function`.
        backend: For `init` too.

    Returns:
        The results, in rank order.

    Raises:
        InvalidArgumentError: An argument is invalid, or cannot be pickled.
        SparseloomError: A rank failed, and the others were stopped. The message starts with that
            rank's exception, whose class is kept if it is one of Sparseloom's.

    Example:
        >>> sl.launch(sl.get_rank, 2)  # doctest: +SKIP
        [0, 1]
    """
    if _importing_function:
        raise InvalidArgumentError(
            "launch was called again while a rank imported the function's file; put the call "
            'under `if __name__ == "__main__":`'
        )
    if not callable(function):
        raise InvalidArgumentError(f"function must be callable, got {function!r:.100}")
    if not isinstance(args, (tuple, list)):
        raise InvalidArgumentError(f"args must be a tuple, such as (value,), got {args!r:.100}")
    world_size = check_int("world_size", world_size, 1, MAX_WORLD_SIZE)
    settings = {
        "timeout": check_seconds("timeout", timeout),
        "backend": check_choice("backend", backend, BACKENDS),
    }

    # Imported late, to keep torch's agent out of `import sparseloom`.
    from ...comm.launch.launcher import run_ranks

    with Workspace() as workspace:
        folder = workspace.folder
        pickling.write_call(folder / _CALL_FILE, (function, args, settings))
        script = folder / "rank.py"
        script.write_text(_RANK_SCRIPT)
        program, search_path = [str(script), str(folder)], list(map(str, sys.path))
        run_ranks(program, world_size, search_path=search_path, quiet=True)
        return [_result_of(rank, folder) for rank in range(world_size)]


def run_rank(folder: str) -> None:
    """What each process of `launch` runs."""
    global _importing_function
    result_path = Path(folder, os.environ["RANK"])
    _importing_function = True
    function, args, settings = pickling.read_call(Path(folder, _CALL_FILE))
    _importing_function = False
    init(**settings)
    pickling.write_result(result_path, function(*args))
    shutdown()


def _result_of(rank: int, folder: Path) -> Any:
    path = folder / str(rank)
    if not path.exists():
        raise SparseloomError(
            f"rank {rank} failed: it exited without a result; return from the function instead"
        )
    return pickling.read_result(path)
