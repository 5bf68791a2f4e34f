"""`train --ranks N`: starts a job on this host. Run as a module, this file is one of its ranks."""

import sys
from collections.abc import Callable
from pathlib import Path

import torch

from ...comm.launch.workspace import Workspace
from ...core.errors import InvalidArgumentError, SparseloomError
from ..failures import message_of
from ..terminal import new_console, note
from .checkpoints import resume_point
from .loop import training_threads
from .ranks import decode_task, encode_task, train_in_job
from .run_folder import tidy_if_finished
from .task import Task, note_how_to_resume, train_and_save

# After so many restarts in a row that reach no new checkpoint, the failure counts as permanent.
MAX_STALLED_RESTARTS = 3
# After Ctrl-C, the time that the ranks get to save. A second Ctrl-C ends it.
_SAVING_SECONDS = 3600
# A rank creates this file beside the task's when it fails with an error that we do not expect.
_BUG_FILE = "bug"


def train_on_local_ranks(make_task: Callable[[], Task], ranks: int) -> None:
    # Read here, so that bad input is refused before any rank starts, and pipes work.
    task = make_task()
    if task.record.finished:
        train_and_save(task)
        return
    with Workspace() as workspace:
        task_file = workspace.folder / "task"
        task_file.write_bytes(encode_task(task))
        threads = training_threads(task.settings.device, ranks)
        reached, stalled = resume_point(task.checkpoints), 0
        while (error := _attempt(task_file, ranks, threads)) and not tidy_if_finished(task.out):
            before, reached = reached, resume_point(task.checkpoints)
            stalled = stalled + 1 if reached == before else 0
            is_final = isinstance(error, InvalidArgumentError) or stalled > MAX_STALLED_RESTARTS
            if task.settings.checkpoint_every is None or is_final:
                note_how_to_resume(task)
                raise error
            note(f"restarting the ranks, because {str(error).splitlines()[0]}")


def _attempt(task_file: Path, ranks: int, threads: int) -> SparseloomError | None:
    # Imported late, because the ranks have no use for torch's agent.
    from ...comm.launch.launcher import run_ranks

    bug_file = task_file.with_name(_BUG_FILE)
    bug_file.unlink(missing_ok=True)
    try:
        run_ranks(
            ["-m", __name__, str(task_file), str(threads)],
            ranks,
            prefix_output=False,  # rank 0's progress bar needs the terminal itself
            search_path=list(map(str, sys.path)),
            stop_seconds=_SAVING_SECONDS,
            quiet=True,
        )
    except SparseloomError as error:
        # The first paragraph names the cause. The traceback below it helps only with a bug.
        return error if bug_file.exists() else type(error)(str(error).partition("\n\n")[0])
    finally:
        new_console(stderr=True).show_cursor()  # a killed rank's bar leaves it hidden
    return None


def _run_rank(task_file: Path, threads: int) -> None:
    torch.set_num_threads(threads)
    try:
        train_in_job(lambda: decode_task(task_file.read_bytes()))
    except SparseloomError:
        raise
    except (OSError, MemoryError) as error:
        raise SparseloomError(message_of(error)) from error
    except Exception:
        task_file.with_name(_BUG_FILE).touch()
        raise


if __name__ == "__main__":
    _run_rank(Path(sys.argv[1]), int(sys.argv[2]))
