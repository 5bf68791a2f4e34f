"""Opens an export's newest version, and reads its files against their checksums."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

import numpy as np

from ....core.checks import check_folder
from ....core.errors import CheckpointError, SparseloomError
from ....core.files import published
from ....core.memory.headroom import require_scratch
from ....core.memory.huge_pages import map_file
from .manifest import (
    MANIFEST_FILE,
    FileSummary,
    checksum_of_ends,
    damaged,
    decode_manifest,
    read_manifest_bytes,
)

T = TypeVar("T")

_ATTEMPTS = 20


class Export:
    """One version. Files are checked in memory, so no later export can get mixed in."""

    def __init__(self, folder: Path, data: bytes) -> None:
        self.folder, self.data, self.manifest = folder, data, decode_manifest(folder, data)

    def read(self, name: str) -> memoryview:
        """A private copy."""
        with self._opened(name) as (file, wanted):
            require_scratch(wanted.bytes, f"reading {self.folder / name}")
            content = np.empty(wanted.bytes, np.uint8).data
            file.readinto(content)  # type: ignore[attr-defined]
        return self._checked(name, content, hashlib.sha256(content).hexdigest() == wanted.sha256)

    def map(self, name: str, *, verify: bool) -> memoryview:
        """Without `verify`, it reads only the file's ends if the manifest has their checksum."""
        with self._opened(name) as (file, wanted):
            content = map_file(file.fileno()).data
        if wanted.ends and not verify:
            return self._checked(name, content, checksum_of_ends(content) == wanted.ends)
        return self._checked(name, content, hashlib.sha256(content).hexdigest() == wanted.sha256)

    @contextmanager
    def _opened(self, name: str) -> Iterator[tuple[BinaryIO, FileSummary]]:
        path, wanted = self.folder / name, self.manifest.files.get(name)
        if wanted is None:
            raise damaged(self.folder / MANIFEST_FILE, f"it does not list {name}")
        try:
            with path.open("rb") as file:
                if (size := os.fstat(file.fileno()).st_size) != wanted.bytes:
                    raise damaged(path, f"it has {size:,} bytes in place of {wanted.bytes:,}")
                yield file, wanted
        except OSError as error:
            raise CheckpointError(
                f"cannot read {path}: {error.strerror}; copy the whole folder, or export it again"
            ) from error

    def _checked(self, name: str, content: memoryview, matches: bool) -> memoryview:
        if not matches:
            raise damaged(self.folder / name, "it does not match its checksum")
        return content


def folder_at(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.realpath(check_folder("an export's path", path)))


def read_newest(path: Path, read: Callable[[Export], T], known: bytes | None = None) -> T | None:
    """Starts again if a new version takes files away meanwhile. None if the manifest is `known`."""
    for _ in range(_ATTEMPTS):
        folder, data = published(folder_at(path)), None
        try:
            data = read_manifest_bytes(folder)
            return None if data == known else read(Export(folder, data))
        except SparseloomError:
            present = None
            with suppress(CheckpointError):
                present = read_manifest_bytes(published(folder_at(path)))
            if present == data and published(folder_at(path)) == folder:
                raise
    raise CheckpointError(
        f"{path} was replaced during each of {_ATTEMPTS} attempts to read it; export less often"
    )
