"""Where a version lies while it is being written, and how it then appears whole."""

import errno
import os
import random
import secrets
import shutil
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from ...core.errors import CheckpointError
from ...core.files import make_folder, sync, write_synced
from ...core.urls import Url
from .history import (
    holding,
    next_name,
    remove_scraps,
    scrap_path,
    sizes_in,
    versions_in,
)
from .manifest import MANIFEST_FILE, Manifest, encode_manifest

_ATTEMPTS_TO_CLAIM = 8
# The state of `random` itself belongs to the program.
_chance = random.SystemRandom()


class Draft(ABC):
    """Files go to `path`. Another host that finds `sign` in its own folder sees the same `path`."""

    name: str
    path: Path | Url
    sign: list[str]

    def publish(self, manifest: Manifest) -> str:
        """Returns the manifest's checksum."""
        data, checksum = encode_manifest(manifest)
        self._require_files(manifest)
        self._commit(manifest, data)
        return checksum

    @abstractmethod
    def close(self) -> None:
        """Removes what was not published."""

    @abstractmethod
    def _commit(self, manifest: Manifest, data: bytes) -> None: ...

    def _require_files(self, manifest: Manifest) -> None:
        found = sizes_in(self.path)
        for name, summary in manifest.files.items():
            if found.get(name) != summary.bytes:
                raise CheckpointError(
                    f"{self.path / name} was written, but is not there in full. Give each job a "
                    "folder of its own, in which all hosts see a file once it is closed"
                )


class _FolderDraft(Draft):
    path: Path

    def __init__(self, folder: Path) -> None:
        remove_scraps(folder)
        self.name, self.path = next_name(folder), scrap_path(folder)
        self.sign = [self.path.name]
        self.path.mkdir()

    def close(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def _commit(self, manifest: Manifest, data: bytes) -> None:
        write_synced(self.path / MANIFEST_FILE, [data])
        sync(self.path)
        self.path.rename(self.path.with_name(self.name))
        sync(self.path.parent)


class _BucketDraft(Draft):
    """Without rename or lock, files go to their final place, and the manifest comes last.

    A number is used once, so that a late upload of a job that was killed spoils no later version.
    """

    path: Url

    def __init__(self, folder: Url) -> None:
        self._may_be_published = False
        self._claim = f".claim-{secrets.token_hex(8)}"
        for _ in range(_ATTEMPTS_TO_CLAIM):
            self.name = next_name(folder)
            self.path, self.sign = folder / self.name, [self.name, self._claim]
            # Of two savers that both do this, at least one sees the other.
            (self.path / self._claim).write([b""])
            if self.path.names() == [self._claim]:
                return
            (self.path / self._claim).unlink(missing_ok=True)
            time.sleep(_chance.random() / 4)
        raise OSError(errno.EBUSY, "other jobs are saving there too")

    def close(self) -> None:
        # A manifest whose upload failed may have arrived all the same.
        if not self._may_be_published:
            with suppress(OSError):
                for name in self.path.sizes().keys() - {self._claim}:
                    (self.path / name).unlink(missing_ok=True)

    def _commit(self, manifest: Manifest, data: bytes) -> None:
        self._may_be_published = True
        (self.path / MANIFEST_FILE).write([data])
        try:
            self._require_files(manifest)
        except CheckpointError:  # a later save of another job has taken it for a failed one
            (self.path / MANIFEST_FILE).unlink(missing_ok=True)
            raise
        with suppress(OSError):
            (self.path / self._claim).unlink(missing_ok=True)


@contextmanager
def drafting(folder: Path | Url) -> Iterator[Draft]:
    """On a disk, no other process saves there during the block, but loads go on."""
    if isinstance(folder, Url):
        with closing(_BucketDraft(folder)) as in_bucket:
            yield in_bucket
        return
    if not versions_in(folder):
        make_folder(folder)
    with holding(folder, to_write=True, only_adds=True), closing(_FolderDraft(folder)) as draft:
        yield draft


def find_draft(folder: Path | Url, sign: list[str]) -> Path | Url | None:
    """Another process's draft, if this one can write to it."""
    path, is_in_bucket = folder / sign[0], len(sign) > 1
    if is_in_bucket != isinstance(path, Url):
        return None
    if isinstance(path, Path):
        return path if os.access(path, os.W_OK | os.X_OK) else None
    with suppress(OSError):
        return path if (path / sign[1]).exists() else None
    return None
