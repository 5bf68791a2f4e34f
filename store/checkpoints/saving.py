"""Adds a version to a folder of checkpoints."""

import contextlib
import datetime
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ...core.errors import CheckpointError, InvalidArgumentError
from ...core.files import make_folder
from ..backend import TableBackend
from ..protocol.safetensors_codec import Tensors
from ..transfer.copier import KnownMarks, Marks, copy_out
from .draft import Draft
from .history import (
    Version,
    chain_to,
    holding,
    is_version,
    next_version,
    prune,
    remove_scraps,
    versions_in,
)
from .manifest import Base, Manifest, SavedTable, read_manifest

_LONGEST_CHAIN = 16

saved_marks = KnownMarks()


def choose_base(
    folder: Path, tables: Mapping[str, TableBackend]
) -> tuple[Version | None, dict[str, Marks]]:
    """The newest version and the tables' marks in it, unless it is time for a full one."""
    try:
        chain = [each for newest in versions_in(folder)[-1:] for each in chain_to(newest)]
        for version in chain:
            for name in version.manifest.files:
                version.check_size(name)
    except CheckpointError:
        return None, {}
    if not 0 < len(chain) < _LONGEST_CHAIN:
        return None, {}
    if 2 * sum(delta.row_bytes for delta in chain[1:]) > chain[0].row_bytes:
        return None, {}
    return chain[-1], saved_marks.of(tables, chain[-1].checksum)


def save_version(
    folder: Path,
    tables: Mapping[str, TableBackend],
    notes: dict[str, Any],
    files: Iterable[tuple[str, Tensors]] = (),
    *,
    incremental: bool,
    keep: int,
) -> Path:
    """Returns the new version's path. A failure leaves the earlier versions as they were."""
    if is_version(folder):
        raise InvalidArgumentError(
            f"{folder} is itself one checkpoint or an export; name the folder for the whole history"
        )
    try:
        if not versions_in(folder):
            make_folder(folder)
        with holding(folder, to_write=True):
            _refuse_other_kind(folder, notes)
            remove_scraps(folder)
            path = next_version(folder)
            with contextlib.closing(Draft(folder)) as draft:
                for name, tensors in files:
                    draft.add_file(name, tensors)
                _write_version(draft, path, tables, notes, incremental)
            prune(folder, keep)
    except OSError as error:
        raise CheckpointError(
            f"cannot save a checkpoint in {folder}: {error.strerror or error}; "
            "the earlier ones are intact"
        ) from error
    return path


def _refuse_other_kind(folder: Path, notes: dict[str, Any]) -> None:
    """A model's checkpoints and a server's snapshots would prune each other away."""
    for path in reversed(versions_in(folder)):
        with contextlib.suppress(CheckpointError):
            if (kind := read_manifest(path)[0].notes.get("kind")) != notes.get("kind"):
                raise InvalidArgumentError(
                    f"{folder} holds the checkpoints of a {kind}; choose another folder"
                )
            return


def _write_version(
    draft: Draft,
    path: Path,
    tables: Mapping[str, TableBackend],
    notes: dict[str, Any],
    incremental: bool,
) -> None:
    base, marks = choose_base(path.parent, tables) if incremental else (None, {})
    copies = copy_out(tables, draft, marks)
    is_delta = not all(each.is_full for each in copies.values())
    manifest = Manifest(
        name=path.name,
        created=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        base=Base(base.path.name, base.checksum) if base and is_delta else None,
        files=draft.files(),
        tables={key: SavedTable(*copies[key][:2], draft.pieces[key]) for key in tables},
        notes=notes,
    )
    checksum = draft.publish(manifest)
    for key, table in tables.items():
        saved_marks.remember(table, key, checksum, copies[key].marks)
