"""Makes new files an export's newest version, so that readers and a crash find a whole one.

A whole export is written to a draft beside its folder, and then takes that folder's place, as
`core/files.py` describes. An incremental one adds files of new names, syncs them and the folder,
and then replaces the manifest. It deletes old files first, and only such as the manifest does not
need. So every file in the folder is known to be ours, by the manifest or by its name.
`uploading.py` does the same in a bucket.
"""

import hashlib
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

from ....core.errors import CheckpointError, InvalidArgumentError
from ....core.files import (
    draft_beside,
    is_draft,
    make_folder,
    names_in,
    published,
    put_in_place,
    replacing,
    sync,
    write_synced,
)
from ....core.memory.huge_pages import map_file
from ....core.urls import Url
from ....store.checkpoints.history import LOCK_FILE, holding
from .folder import Export
from .manifest import (
    CHAIN_FORMAT,
    MANIFEST_FILE,
    STORE_REMEDY,
    WHOLE_FORMAT,
    FileSummary,
    Manifest,
    checksum_of_ends,
    encode_manifest,
    is_store_failure,
    number_in,
    parse_manifest,
)


def check_replaceable(folder: Path | Url) -> set[str]:
    """Files get deleted, so it must hold nothing but an export's own. Returns their names."""
    # An exporter that changes the folder meanwhile can make one look foreign.
    for _ in range(3):
        own, foreign = _own_and_foreign(folder)
        if not foreign:
            return own
    raise InvalidArgumentError(
        f"{folder} holds {min(foreign)}, which is not part of a readable export; "
        "choose another path, or move that away"
    )


def _own_and_foreign(folder: Path | Url) -> tuple[set[str], set[str]]:
    try:
        # NFS renames a deleted file for as long as a process has it mapped.
        names = {name for name in names_in(folder) if not name.startswith(".nfs")}
        data = present_manifest(folder) if MANIFEST_FILE in names else b""
        own = {LOCK_FILE, *filter(number_in, names)}
        own |= {name for name in names if is_draft(folder / name) and not (folder / name).is_dir()}
    except FileNotFoundError:
        return set(), set()
    except OSError as error:
        if is_store_failure(folder, error):
            raise _unwritable(folder, error) from error
        raise InvalidArgumentError(
            f"cannot export to {folder}: {error.strerror}; choose another path"
        ) from error
    with suppress(CheckpointError, KeyError, TypeError):
        content = parse_manifest(folder, data)
        own |= {MANIFEST_FILE, *content["files"], *content.get("retired", ())}
    return names & own, names - own


def present_manifest(folder: Path | Url) -> bytes:
    """Empty if there is none. A store's failure is raised, or live files would look left over."""
    try:
        return (folder / MANIFEST_FILE).read_bytes()
    except OSError as error:
        if is_store_failure(folder, error):
            raise
        return b""


@contextmanager
def exporting_to(folder: Path | Url, incremental: bool) -> Iterator[Export | None]:
    """Exporters of a chain on a disk take turns. Yields the version there, if it is readable."""
    try:
        with nullcontext() if isinstance(folder, Url) else _turn_in(folder, incremental):
            earlier = None
            with suppress(CheckpointError):
                source = published(folder)
                earlier = Export(source, present_manifest(source))
            yield earlier
    except OSError as error:
        raise _unwritable(folder, error) from error


def _turn_in(folder: Path, incremental: bool) -> AbstractContextManager[None]:
    if incremental and not (folder / MANIFEST_FILE).exists():
        make_folder(folder)
    is_chain = incremental or (folder / LOCK_FILE).exists()
    return holding(folder, to_write=True) if is_chain else nullcontext()


def _unwritable(folder: Path | Url, error: OSError) -> CheckpointError:
    cause = f"{error.strerror}; {STORE_REMEDY}" if "://" in str(error.filename) else error
    return CheckpointError(f"cannot write the export {folder}: {cause}")


@contextmanager
def replacing_folder(folder: Path, manifest: Manifest) -> Iterator[Path]:
    """Yield a draft to write files in. If the block succeeds, it takes the place of `folder`."""
    draft = draft_beside(folder)
    try:
        draft.mkdir(parents=True)
        yield draft
        manifest.files = summaries(draft, os.listdir(draft))
        write_synced(draft / MANIFEST_FILE, [encode_manifest(manifest, WHOLE_FORMAT)])
        sync(draft)
        check_replaceable(folder)
        put_in_place(draft, folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def adding_files(folder: Path, manifest: Manifest, suffix: str) -> Iterator[Path]:
    """The block writes files whose names have the suffix. `manifest` lists the old ones to keep."""
    for name in check_replaceable(folder) - {MANIFEST_FILE, LOCK_FILE}:
        if name not in manifest.files and name not in manifest.retired:
            (folder / name).unlink(missing_ok=True)
    try:
        yield folder
        manifest.files |= summaries(folder, [e.name for e in folder.glob(f"*{suffix}.*")])
        sync(folder)
    except BaseException:
        for path in folder.glob(f"*{suffix}.*"):
            path.unlink(missing_ok=True)
        raise
    with replacing(folder / MANIFEST_FILE) as file:
        file.write(encode_manifest(manifest, CHAIN_FORMAT))


def summaries(folder: Path, names: Collection[str]) -> dict[str, FileSummary]:
    """It also syncs the files."""
    found = {}
    for name in sorted(names):
        with (folder / name).open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
            content = map_file(file.fileno()).data
            ends = checksum_of_ends(content) if name.endswith(".safetensors") else None
            found[name] = FileSummary(len(content), digest, ends)
            os.fsync(file.fileno())
    return found
