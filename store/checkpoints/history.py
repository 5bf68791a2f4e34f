"""A folder of versions: finding them, following their chains, and removing old ones."""

import errno
import fcntl
import logging
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar, cast

from ...core.errors import CheckpointError
from ...core.files import names_in, sync
from ...core.urls import Url
from .manifest import (
    MANIFEST_FILE,
    ROWS_FILE_PREFIX,
    VERSION_PATTERN,
    Manifest,
    damaged,
    read_manifest,
    unreadable,
)

LOCK_FILE, _LOCK_SECONDS = ".lock", 300
_SCRAP = ".checkpoint-{}.tmp"

Place = TypeVar("Place", bound=Path | Url)
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Version:
    path: Path | Url
    manifest: Manifest
    checksum: str

    @property
    def row_files(self) -> list[str]:
        return [name for name in self.manifest.files if name.startswith(ROWS_FILE_PREFIX)]

    @property
    def row_bytes(self) -> int:
        return sum(self.manifest.files[name].bytes for name in self.row_files)

    def check_sizes(self) -> None:
        try:
            sizes = sizes_in(self.path)
        except OSError as error:
            raise unreadable(self.path, error) from error
        for name, summary in self.manifest.files.items():
            if name not in sizes:
                raise unreadable(self.path / name, OSError(errno.ENOENT, os.strerror(errno.ENOENT)))
            if sizes[name] != summary.bytes:
                cause = f"it has {sizes[name]:,} bytes in place of {summary.bytes:,}"
                raise damaged(self.path / name, cause)


def sizes_in(folder: Path | Url) -> dict[str, int]:
    if isinstance(folder, Url):
        return folder.sizes()
    return {entry.name: entry.stat().st_size for entry in os.scandir(folder) if entry.is_file()}


def is_version(path: Path | Url) -> bool:
    return bool(re.fullmatch(VERSION_PATTERN, path.name)) or _has_manifest(path)


def is_there(version: Path | Url) -> bool:
    """In a bucket, files without a manifest are a save that has not ended, or never will."""
    return _has_manifest(version) if isinstance(version, Url) else os.path.lexists(version)


def versions_in(folder: Place) -> list[Place]:
    """Oldest first."""
    found = [cast(Place, folder / name) for name in _numbered_in(folder)]
    return found if isinstance(folder, Path) else list(filter(_has_manifest, found))


def next_name(folder: Path | Url) -> str:
    return f"checkpoint-{max(map(_number, _numbered_in(folder)), default=0) + 1:06}"


def chain_to(path: Path | Url) -> list[Version]:
    """The versions that make up this one: a full one first, then its deltas."""
    chain = [_read_version(path)]
    while base := chain[0].manifest.base:
        later = chain[0].path
        wanted = _folder_of(later) / base.name
        if not (wanted.is_dir() if isinstance(wanted, Path) else _has_manifest(wanted)):
            raise CheckpointError(
                f"the chain is broken: {later} holds only changes to {wanted}, which is missing; "
                "keep them in one folder"
            )
        chain.insert(0, _read_version(wanted))
        if chain[0].checksum != base.sha256:
            raise CheckpointError(
                f"the chain is broken: {later} holds changes to another {base.name} than the one "
                f"at {wanted / MANIFEST_FILE}; restore the right one"
            )
    return chain


def scrap_path(folder: Path) -> Path:
    """A name for a folder that is no version yet, or no longer. The next save removes it."""
    return folder / _SCRAP.format(secrets.token_hex(6))


def remove_scraps(folder: Path) -> None:
    for path in folder.glob(_SCRAP.format("*")):
        shutil.rmtree(path, ignore_errors=True)


def prune(folder: Path | Url, keep: int) -> None:
    """Keeps the newest versions and their bases. The save has succeeded, so this raises nothing."""
    try:
        with holding(folder, to_write=True) if isinstance(folder, Path) else nullcontext():
            _prune(folder, keep)
    except (CheckpointError, OSError) as error:
        _log.warning("old checkpoints in %s could not be removed: %s", folder, error)


def _prune(folder: Path | Url, keep: int) -> None:
    versions = versions_in(folder)
    needed = {each.path.name for path in versions[-keep:] for each in chain_to(path)}
    # Deltas go before their bases, and each goes whole, so that whatever is left still loads.
    old = [path.name for path in reversed(versions[:-keep]) if path.name not in needed]
    if isinstance(folder, Path):
        for name in old:
            (folder / name).rename(scrap_path(folder))
            sync(folder)
        remove_scraps(folder)
        return
    for name in old:
        (folder / name / MANIFEST_FILE).unlink(missing_ok=True)
    # Also what failed saves have left, but no save that has begun since.
    newest = max(map(_number, needed), default=0)
    for name in _numbered_in(folder):
        if _number(name) < newest and name not in needed and not _has_manifest(folder / name):
            (folder / name).remove_tree()


@contextmanager
def versions_to_read(path: Place) -> Iterator[list[Place]]:
    """One version, or all those in a folder. On a disk, no save removes any during the block."""
    is_one = is_version(path)
    folder = _folder_of(path) if is_one else path
    with holding(folder, to_write=False) if isinstance(folder, Path) else nullcontext():
        yield [path] if is_one else versions_in(path)


@contextmanager
def holding(folder: Path, *, to_write: bool, only_adds: bool = False) -> Iterator[None]:
    """Savers take turns, and remove nothing while another process reads.

    One that `only_adds` then holds the lock as a reader does, which still keeps savers out.
    """
    try:
        flags = os.O_RDWR | os.O_CREAT if to_write else os.O_RDONLY
        descriptor = os.open(folder / LOCK_FILE, flags, 0o666)
    except OSError:
        if to_write:
            raise
        descriptor = None
    try:
        if descriptor is not None:
            _wait_for_lock(descriptor, fcntl.LOCK_EX if to_write else fcntl.LOCK_SH, folder)
            if only_adds:
                _wait_for_lock(descriptor, fcntl.LOCK_SH, folder)
        yield
    finally:
        if descriptor is not None:
            # A child that was forked meanwhile shares the lock, and closing would not end it.
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)


def _wait_for_lock(descriptor: int, kind: int, folder: Path) -> None:
    deadline = time.monotonic() + _LOCK_SECONDS
    while time.monotonic() < deadline:
        try:
            return fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.02)
        except OSError:  # the file system has no locks
            return None
    raise CheckpointError(
        f"another process has been using {folder} for {_LOCK_SECONDS} s; give each job its own"
    )


def _folder_of(version: Path | Url) -> Path | Url:
    return version.parent if isinstance(version, Url) else Path(os.path.realpath(version)).parent


def _has_manifest(path: Path | Url) -> bool:
    if isinstance(path, Path):
        return os.path.lexists(path / MANIFEST_FILE)
    try:
        return (path / MANIFEST_FILE).exists()
    except OSError as error:
        raise _cannot_list(path, error) from error


def _numbered_in(folder: Path | Url) -> list[str]:
    try:
        names = names_in(folder)
    except OSError as error:
        if isinstance(folder, Path) and isinstance(error, FileNotFoundError):
            return []
        raise _cannot_list(folder, error) from error
    return sorted((name for name in names if re.fullmatch(VERSION_PATTERN, name)), key=_number)


def _cannot_list(folder: Path | Url, error: OSError) -> CheckpointError:
    remedy = "check the URL and access to it" if isinstance(folder, Url) else None
    return CheckpointError(
        f"cannot read {folder}: {error.strerror}; {remedy or 'name a folder of checkpoints'}"
    )


def _number(name: str) -> int:
    return int(name.partition("-")[2])


def _read_version(path: Path | Url) -> Version:
    version = Version(path, *read_manifest(path))
    if re.fullmatch(VERSION_PATTERN, path.name) and path.name != version.manifest.name:
        raise CheckpointError(
            f"{path / MANIFEST_FILE} was saved as {version.manifest.name}; give its folder that "
            "name again, or one that is not of the form checkpoint-NUMBER"
        )
    return version
