"""Opens an export's newest version, and reads its files against their checksums."""

import hashlib
import io
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import numpy as np

from ....core.checks import check_location
from ....core.errors import CheckpointError, SparseloomError
from ....core.files import published
from ....core.memory.headroom import require_scratch
from ....core.memory.huge_pages import map_file
from ....core.urls import Url
from .manifest import (
    MANIFEST_FILE,
    NO_EXPORT_REMEDY,
    FileSummary,
    checksum_of_ends,
    damaged,
    decode_manifest,
    ends_of,
    read_manifest_bytes,
    unreadable,
)

T = TypeVar("T")

_ATTEMPTS = 20
_DOWNLOADED_AT_ONCE = 16 << 20
_File = io.RawIOBase | io.BufferedIOBase


class Export:
    """One version. Files are checked in memory, so no later export can get mixed in."""

    def __init__(self, folder: Path | Url, data: bytes, stamp: object = None) -> None:
        self.folder, self.data, self.manifest = folder, data, decode_manifest(folder, data)
        self.stamp = stamp  # of the manifest in a bucket, from before it was read

    def read(self, name: str) -> memoryview:
        """A private copy."""
        with self._opened(name) as (file, wanted):
            require_scratch(wanted.bytes, f"reading {self.folder / name}")
            content = np.empty(wanted.bytes, np.uint8).data
            file.readinto(content)
        return self._checked(name, content, hashlib.sha256(content).hexdigest() == wanted.sha256)

    def map(self, name: str, *, verify: bool) -> memoryview:
        """Without `verify`, it reads only the file's ends if the manifest has their checksum.

        An object is downloaded to a file without a name, which goes when its mapping does.
        """
        with self._opened(name) as (file, wanted):
            if isinstance(self.folder, Url):
                content, digest = _download(file, self.folder / name)
                return self._checked(name, content, digest == wanted.sha256)
            content = map_file(file.fileno()).data
        if wanted.ends and not verify:
            return self._checked(name, content, checksum_of_ends(content) == wanted.ends)
        return self._checked(name, content, hashlib.sha256(content).hexdigest() == wanted.sha256)

    def outline(self, name: str) -> memoryview:
        """Checked like `map` without `verify`. Only the file's header is sure to be there."""
        listed = self.manifest.files.get(name)
        if isinstance(self.folder, Path) or not (listed and listed.ends):
            return self.map(name, verify=False)
        with self._opened(name) as (file, wanted), tempfile.TemporaryFile() as sparse:
            sparse.truncate(wanted.bytes)
            for part in ends_of(memoryview(file.read(8) or b"")):
                start, end, _ = part.indices(wanted.bytes)
                file.seek(start)
                os.pwrite(sparse.fileno(), file.read(end - start) or b"", start)
            content = map_file(sparse.fileno()).data
        return self._checked(name, content, checksum_of_ends(content) == wanted.ends)

    @contextmanager
    def _opened(self, name: str) -> Iterator[tuple[_File, FileSummary]]:
        path, wanted = self.folder / name, self.manifest.files.get(name)
        if wanted is None:
            raise damaged(self.folder / MANIFEST_FILE, f"it does not list {name}")
        try:
            with path.open("rb") as file:
                if (size := file.seek(0, os.SEEK_END)) != wanted.bytes:
                    raise damaged(path, f"it has {size:,} bytes in place of {wanted.bytes:,}")
                file.seek(0)
                yield file, wanted
        except OSError as error:
            raise unreadable(path, error, "copy the whole folder, or export it again") from error

    def _checked(self, name: str, content: memoryview, matches: bool) -> memoryview:
        if not matches:
            raise damaged(self.folder / name, "it does not match its checksum")
        return content


def _download(file: _File, url: Url) -> tuple[memoryview, str]:
    """A mapping of the copy, and its checksum."""
    digest, buffer = hashlib.sha256(), np.empty(_DOWNLOADED_AT_ONCE, np.uint8).data
    try:
        with tempfile.TemporaryFile() as copy:
            while count := file.readinto(buffer):
                digest.update(buffer[:count])
                copy.write(buffer[:count])
            copy.flush()
            return map_file(copy.fileno()).data, digest.hexdigest()
    except OSError as error:
        if error.filename == str(url):
            raise
        raise CheckpointError(
            f"cannot download {url} to {tempfile.gettempdir()}: {error.strerror}; make room there, "
            "or set TMPDIR to another folder"
        ) from error


def folder_at(path: str | os.PathLike[str] | Url) -> Path | Url:
    folder = check_location("an export's path", path)
    return folder if isinstance(folder, Url) else Path(os.path.realpath(folder))


def sizes_and_times(folder: Path | Url, names: Iterable[str]) -> dict[str, tuple[int, float]]:
    """Each file's size and time of change. In a bucket, one listing gives them all."""
    listing = folder.stats() if isinstance(folder, Url) else {}
    found = {name: listing.get(name) or (folder / name).stat() for name in names}
    return {name: (each.st_size, each.st_mtime) for name, each in found.items()}


def _stamp_of(folder: Path | Url) -> object:
    """One small request tells whether a manifest in a bucket has changed."""
    if isinstance(folder, Path):
        return None
    try:
        return (folder / MANIFEST_FILE).open("rb").stamp
    except OSError as error:
        raise unreadable(folder / MANIFEST_FILE, error, NO_EXPORT_REMEDY) from error


def read_newest(
    path: Path | Url, read: Callable[[Export], T], known: Export | None = None
) -> T | None:
    """Starts again if a new version takes files away meanwhile. None if the newest is `known`."""
    for _ in range(_ATTEMPTS):
        folder, data = published(folder_at(path)), None
        stamp = _stamp_of(folder)
        if known and stamp and stamp == known.stamp:
            return None
        try:
            data = read_manifest_bytes(folder)
            if known and data == known.data:
                known.stamp = stamp
                return None
            return read(Export(folder, data, stamp))
        except SparseloomError:
            present = None
            with suppress(CheckpointError):
                present = read_manifest_bytes(published(folder_at(path)))
            if present == data and published(folder_at(path)) == folder:
                raise
    raise CheckpointError(
        f"{path} was replaced during each of {_ATTEMPTS} attempts to read it; export less often"
    )
