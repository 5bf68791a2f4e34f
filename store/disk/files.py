"""The scratch files of tables on disk, and reclaiming those of processes that have died.

A file begins with `_MAGIC`, and its process holds an exclusive `flock` on it from before then.
"""

import contextlib
import ctypes
import fcntl
import os
import re
import secrets
import weakref
from collections.abc import Iterator
from pathlib import Path

from ...core.errors import DiskError
from ...core.memory.allocator import libc
from ...core.native.arrays import Block, aligned_bytes
from .reads import PAGE, can_read_directly

_NAME = re.compile(r"sparseloom-[0-9a-f]{16}\.rows")
_MAGIC = b"Sparseloom keeps a table's rows here. Once its process has ended, this may be deleted.\n"
_PUNCH_HOLE = 0x01 | 0x02  # and keep the size
_REMEDIES = {
    "create": "The table needs a folder that it can write to, with free space",
    "write": "Free some space there, or save a checkpoint and give the table another disk",
    "read": "Check that disk, and load the table from a checkpoint",
}

_own_files: "weakref.WeakValueDictionary[str, RowFile]" = weakref.WeakValueDictionary()


class RowFile:
    """Extents of one size, after a page that says whose it is. It is deleted with this object."""

    def __init__(self, folder: str) -> None:
        self.path = Path(folder, f"sparseloom-{secrets.token_hex(8)}.rows")
        self._process, self.end, self.alignment = os.getpid(), PAGE, 1
        with self.reporting("create"):
            with contextlib.suppress(FileExistsError):  # `open` then says that it is no folder
                self.path.parent.mkdir(parents=True)
            self.descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
            weakref.finalize(self, _delete, self.path, self._process)
            # At exit a thread or a handler may still use the descriptor, so it stays open.
            weakref.finalize(self, _close, self.descriptor, self._process).atexit = False
            _own_files[self.path.name] = self
            with contextlib.suppress(OSError):  # then nobody can reclaim it either
                fcntl.flock(self.descriptor, fcntl.LOCK_EX)
            self.write(memoryview(_MAGIC.ljust(PAGE, b"\0")), 0)
        if can_read_directly():
            self._go_direct()

    @property
    def is_direct(self) -> bool:
        return self.alignment > 1

    @property
    def size(self) -> int:
        return 512 * os.fstat(self.descriptor).st_blocks

    def _go_direct(self) -> None:
        """Past the page cache, if the file system can, and in the smallest units that it takes."""
        flags, page = fcntl.fcntl(self.descriptor, fcntl.F_GETFL), aligned_bytes(PAGE, PAGE)
        for size in (512, PAGE):
            with contextlib.suppress(OSError):
                fcntl.fcntl(self.descriptor, fcntl.F_SETFL, flags | os.O_DIRECT)
                os.preadv(self.descriptor, [page[PAGE - size :].data], PAGE - size)
                self.alignment = size
                return
        fcntl.fcntl(self.descriptor, fcntl.F_SETFL, flags)

    def write(self, data: memoryview, position: int) -> None:
        with self.reporting("write"):
            while data:
                written = os.pwrite(self.descriptor, data, position)
                data, position = data[written:], position + written

    def read(self, target: Block, position: int) -> None:
        with self.reporting("read"):
            count = os.preadv(self.descriptor, [target.data], position)
        if count < len(target):
            raise self.damaged(f"it ends before byte {position + len(target):,}")

    def free(self, position: int, size: int) -> None:
        """Give the space back, if the system can."""
        if hasattr(libc, "fallocate"):
            libc.fallocate(self.descriptor, _PUNCH_HOLE, *map(ctypes.c_int64, (position, size)))

    def damaged(self, cause: str) -> DiskError:
        return DiskError(f"{self.path} is damaged: {cause}; load the table from a checkpoint")

    @contextlib.contextmanager
    def reporting(self, action: str) -> Iterator[None]:
        try:
            yield
        except DiskError:
            raise
        except OSError as error:
            raise DiskError(
                f"cannot {action} {self.path}: {error.strerror}; nothing was changed. "
                + _REMEDIES[action]
            ) from error


def _delete(path: Path, process: int) -> None:
    if os.getpid() == process:
        with contextlib.suppress(OSError):
            path.unlink()


def _close(descriptor: int, process: int) -> None:
    if os.getpid() == process:
        # A forked process, such as a DataLoader's worker, would keep the space taken.
        with contextlib.suppress(OSError):
            os.ftruncate(descriptor, PAGE)
    os.close(descriptor)


def reclaim(folder: str) -> None:
    """Delete the files that no process holds."""
    with contextlib.suppress(OSError):
        for name in filter(_NAME.fullmatch, set(os.listdir(folder)).difference(_own_files)):
            with contextlib.suppress(OSError):
                descriptor = os.open(Path(folder, name), os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
                try:
                    if os.read(descriptor, len(_MAGIC)) == _MAGIC:
                        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        Path(folder, name).unlink()
                finally:
                    os.close(descriptor)
