"""Writes files and replaces folders so that they survive a loss of power.

Readers find a whole folder at every moment. One rename replaces it, or one exchange if a folder is
there already; then the parent is synced. Where folders cannot be exchanged, the earlier one first
moves to `.NAME.previous`, which readers use for as long as the target is missing.
"""

import ctypes
import os
import re
import secrets
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from .urls import Url

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_synced(path: Path, parts: Iterable[bytes | memoryview]) -> None:
    """Create a file. It survives a loss of power only once its folder is synced too."""
    with path.open("xb") as file:
        file.writelines(parts)
        file.flush()
        os.fsync(file.fileno())


def names_in(folder: Path | Url) -> list[str]:
    return folder.names() if isinstance(folder, Url) else os.listdir(folder)


def make_folder(path: Path) -> None:
    """Create a folder and sync all its parents, since whoever made those may not have."""
    path.mkdir(parents=True, exist_ok=True)
    device = path.stat().st_dev
    for parent in path.resolve().parents:
        with suppress(PermissionError):
            if parent.stat().st_dev == device:
                sync(parent)


def draft_beside(target: Path) -> Path:
    """An unused temporary name in the folder of `target`, so that one rename can replace it."""
    return target.parent / f".sparseloom-{secrets.token_hex(8)}.tmp"


def is_draft(path: Path | Url) -> bool:
    return re.fullmatch(r"\.sparseloom-[0-9a-f]{16}\.tmp", path.name) is not None


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file. If the block succeeds, it replaces `path`, following links."""
    target = Path(os.path.realpath(path))
    draft = draft_beside(target)
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
    with suppress(PermissionError):  # a folder that may be written to, but not read
        sync(target.parent)


def put_in_place(draft: Path, folder: Path) -> None:
    """Replace `folder` with `draft`. The caller removes `draft`, which may hold the old folder."""
    previous = _previous(folder)
    if not folder.exists() or not any(folder.iterdir()):
        draft.replace(folder)
    elif not _exchange(draft, folder):
        shutil.rmtree(previous, ignore_errors=True)
        folder.rename(previous)
        try:
            draft.rename(folder)
        except BaseException:
            previous.rename(folder)
            raise
    sync(folder.parent)
    shutil.rmtree(previous, ignore_errors=True)


def published(folder: Path | Url) -> Path | Url:
    """Where to read `folder`: itself, or its backup while a replacement is under way."""
    if isinstance(folder, Url):
        return folder
    previous = _previous(folder)
    return previous if not os.path.lexists(folder) and previous.is_dir() else folder


def _previous(folder: Path) -> Path:
    return folder.parent / f".{folder.name}.previous"


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, if the system and the file system can."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return swap is not None and not swap(
        _AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE
    )
