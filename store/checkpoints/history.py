"""A folder of versions: finding them, following their chains, and removing old ones."""

import fcntl
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ...core.errors import CheckpointError
from ...core.files import sync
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


@dataclass(frozen=True)
class Version:
    path: Path
    manifest: Manifest
    checksum: str

    @property
    def row_files(self) -> list[str]:
        return [name for name in self.manifest.files if name.startswith(ROWS_FILE_PREFIX)]

    @property
    def row_bytes(self) -> int:
        return sum(self.manifest.files[name].bytes for name in self.row_files)

    def check_size(self, name: str) -> None:
        path, wanted = self.path / name, self.manifest.files[name].bytes
        try:
            found = path.stat().st_size
        except OSError as error:
            raise unreadable(path, error) from error
        if found != wanted:
            raise damaged(path, f"it has {found:,} bytes in place of {wanted:,}")


def is_version(path: Path) -> bool:
    return os.path.lexists(path / MANIFEST_FILE) or bool(re.fullmatch(VERSION_PATTERN, path.name))


def versions_in(folder: Path) -> list[Path]:
    """Oldest first."""
    try:
        names = [name for name in os.listdir(folder) if re.fullmatch(VERSION_PATTERN, name)]
    except FileNotFoundError:
        return []
    except OSError as error:
        raise CheckpointError(
            f"cannot read {folder}: {error.strerror}; name a folder of checkpoints"
        ) from error
    return [folder / name for name in sorted(names, key=_number)]


def next_version(folder: Path) -> Path:
    latest = max((_number(path.name) for path in versions_in(folder)), default=0)
    return folder / f"checkpoint-{latest + 1:06}"


def chain_to(path: Path) -> list[Version]:
    """The versions that make up this one: a full one first, then its deltas."""
    chain = [_read_version(path)]
    while base := chain[0].manifest.base:
        later = chain[0].path
        wanted = Path(os.path.realpath(later)).parent / base.name
        if not wanted.is_dir():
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


def prune(folder: Path, keep: int) -> None:
    """Keeps the newest versions and their bases. The save has succeeded, so this raises nothing."""
    with suppress(CheckpointError, OSError):
        versions = versions_in(folder)
        needed = {each.path.name for path in versions[-keep:] for each in chain_to(path)}
        # Deltas go before their bases, and each goes whole, so that whatever is left still loads.
        for path in reversed(versions[:-keep]):
            if path.name not in needed:
                path.rename(scrap_path(folder))
                sync(folder)
        remove_scraps(folder)


@contextmanager
def versions_to_read(path: Path) -> Iterator[list[Path]]:
    """One version, or all those in a folder. No save removes any during the block."""
    is_one = is_version(path)
    with holding(Path(os.path.realpath(path)).parent if is_one else path, to_write=False):
        yield [path] if is_one else versions_in(path)


@contextmanager
def holding(folder: Path, *, to_write: bool) -> Iterator[None]:
    """Savers take turns, and remove nothing while another process reads."""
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


def _number(name: str) -> int:
    return int(name.partition("-")[2])


def _read_version(path: Path) -> Version:
    version = Version(path, *read_manifest(path))
    if re.fullmatch(VERSION_PATTERN, path.name) and path.name != version.manifest.name:
        raise CheckpointError(
            f"{path / MANIFEST_FILE} was saved as {version.manifest.name}; give its folder that "
            "name again, or one that is not of the form checkpoint-NUMBER"
        )
    return version
