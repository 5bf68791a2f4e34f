"""A private folder and a set of process groups that do not outlive their owner, even if killed.

A small watcher process, which is this file run by path, cleans up after an owner that cannot.
It imports only the standard library, and so starts in milliseconds.
"""

import contextlib
import fcntl
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Self

_OWNER_CHECK_SECONDS = 1.0


class Workspace:
    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="sparseloom-"))
        # systemd-tmpfiles removes what has lain there for days, unless its folder is locked.
        self._lock = os.open(self.folder, os.O_RDONLY)
        with contextlib.suppress(OSError):  # the file system has no locks
            fcntl.flock(self._lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        self._groups: set[int] = set()
        self._watcher = subprocess.Popen(
            [sys.executable, "-I", "-S", __file__, str(self.folder), str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill_groups()
        shutil.rmtree(self.folder, ignore_errors=True)
        os.close(self._lock)
        self._watcher.kill()
        self._watcher.communicate()

    def own_groups(self, groups: Iterable[int]) -> None:
        """Replaces the set of process groups that end with the workspace."""
        self._groups = set(groups)
        assert self._watcher.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._watcher.stdin.write(" ".join(map(str, self._groups)).encode() + b"\n")

    def forget_empty_groups(self) -> None:
        """The id of an empty group may be reused for an unrelated one."""
        living = {group for group in self._groups if _signal_group(group, 0)}
        if living != self._groups:
            self.own_groups(living)

    def kill_groups(self) -> None:
        for group in self._groups:
            _signal_group(group, signal.SIGKILL)
        self.own_groups(())


def _signal_group(group: int, number: int) -> bool:
    try:
        os.killpg(group, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def _watch(folder: str, owner: int) -> None:
    """Each line of input lists the groups to kill; the last whole line counts."""
    lines = [b"", b""]
    while True:
        if select.select([0], [], [], _OWNER_CHECK_SECONDS)[0]:
            if not (received := os.read(0, 1 << 16)):
                break
            lines = (b"\n".join(lines) + received).split(b"\n")[-2:]
        elif os.getppid() != owner:  # a fork of the owner may be keeping the pipe open
            break
    for group in lines[0].split():
        _signal_group(int(group), signal.SIGKILL)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _watch(sys.argv[1], int(sys.argv[2]))
