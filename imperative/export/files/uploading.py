"""Makes new files the newest version of an export in a bucket, which has no rename and no lock.

The files are written locally and uploaded under names that are never used twice. The manifest goes
last, and its arrival is the commit. A name holds its version's number. Once that number has been
committed, its other claimants give up, so their files can be deleted without a lock.
"""

import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from ....core.errors import CheckpointError, SparseloomError
from ....core.urls import Url
from .manifest import (
    CHAIN_FORMAT,
    MANIFEST_FILE,
    Manifest,
    decode_manifest,
    encode_manifest,
    number_in,
)
from .publishing import check_replaceable, present_manifest, summaries

_DRAFT_PREFIX = "sparseloom-upload-"
_BYTES_AT_ONCE = 1 << 20
_ABANDONED_SECONDS = 24 * 3600
_REMEDY = "give each exporter its own URL"


@contextmanager
def uploading(folder: Url, manifest: Manifest) -> Iterator[Path]:
    """Yield a local folder to write files in. `manifest` lists the old ones to keep."""
    _remove_unneeded(folder, manifest)
    new: list[str] = []
    try:
        with _local_draft() as draft:
            yield draft
            manifest.files |= summaries(draft, os.listdir(draft))
            for path in sorted(draft.iterdir()):
                new.append(path.name)
                with path.open("rb") as file:
                    (folder / path.name).write(iter(partial(file.read, _BYTES_AT_ONCE), b""))
        if lost := _lost_file(folder, manifest):
            raise CheckpointError(f"{lost} was removed during the export; {_REMEDY}")
        if _newest_number(folder) != manifest.number - 1:
            raise CheckpointError(f"another process has exported to {folder} meanwhile; {_REMEDY}")
    except BaseException:
        with suppress(OSError):
            for name in new:
                (folder / name).unlink(missing_ok=True)
        raise
    # After a failure from here on the files stay, since the manifest may have arrived.
    (folder / MANIFEST_FILE).write([data := encode_manifest(manifest, CHAIN_FORMAT)])
    if (lost := _lost_file(folder, manifest)) and present_manifest(folder) == data:
        raise CheckpointError(
            f"{lost} was removed during the export, so {folder} cannot be loaded until the next "
            f"one; {_REMEDY}"
        )


def _remove_unneeded(folder: Url, manifest: Manifest) -> None:
    for name in check_replaceable(folder) - {MANIFEST_FILE, *manifest.files, *manifest.retired}:
        with suppress(FileNotFoundError):
            is_settled = (number_in(name) or 0) < manifest.number
            if is_settled or time.time() - (folder / name).stat().st_mtime > _ABANDONED_SECONDS:
                (folder / name).unlink()


def _newest_number(folder: Url) -> int:
    with suppress(CheckpointError):
        return decode_manifest(folder, present_manifest(folder)).number
    return 0


def _lost_file(folder: Url, manifest: Manifest) -> Url | None:
    sizes = folder.sizes()
    return next((folder / n for n, e in manifest.files.items() if sizes.get(n) != e.bytes), None)


@contextmanager
def _local_draft() -> Iterator[Path]:
    """It is locked while in use, so the next exporter can tell one that a killed process left."""
    parent = Path(tempfile.gettempdir())
    for path in parent.glob(f"{_DRAFT_PREFIX}*"):
        # An empty one may be new, and not locked yet.
        with suppress(OSError):
            if os.listdir(path):
                with _locked(path):
                    shutil.rmtree(path)
    try:
        with tempfile.TemporaryDirectory(prefix=_DRAFT_PREFIX) as name, _locked(Path(name)):
            yield Path(name)
    except OSError as error:
        if isinstance(error, SparseloomError) or "://" in str(error.filename):
            raise
        raise CheckpointError(
            f"cannot write an export's files to {parent}, where they wait for their upload: "
            f"{error.strerror}; make room there, or set TMPDIR to another folder"
        ) from error


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
