"""A server's folder of snapshots: claiming it, and bringing back the tables in its newest."""

import contextlib
import dataclasses
import fcntl
import os
from pathlib import Path
from typing import BinaryIO

from ...core.errors import CheckpointError, InvalidArgumentError
from ...core.files import make_folder
from ..checkpoints.history import is_version, versions_in
from ..checkpoints.loading import TableLoad
from ..checkpoints.manifest import MANIFEST_FILE, damaged, read_manifest
from ..checkpoints.reading import Checkpoint, opened
from ..checkpoints.saving import saved_marks
from ..embedded import EmbeddedTable
from ..options import options_from
from .directory import Directory, Entry
from .snapshot_notes import SnapshotNotes, notes_of

_CLAIM_FILE = ".server.lock"


def claim(folder: Path) -> BinaryIO:
    """The folder is this server's until the returned file is closed, or the process ends."""
    try:
        _refuse_other_uses(folder)
        make_folder(folder)
        file = (folder / _CLAIM_FILE).open("ab")
    except OSError as error:
        raise CheckpointError(
            f"cannot keep snapshots in {folder}: {error.strerror}; name a folder that you can write"
        ) from error
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        file.close()
        if isinstance(error, BlockingIOError):
            raise CheckpointError(
                f"another server is using {folder}; wait until it has ended, or give each server "
                "a folder of its own"
            ) from None
        raise CheckpointError(
            f"cannot lock {folder}: {error.strerror}; name a folder on a file system with locks"
        ) from error
    return file


def restore(folder: Path, directory: Directory) -> tuple[Path, str] | None:
    """Returns the snapshot's path and the server's identity, if there is one. Writes nothing."""
    try:
        with opened(folder) as checkpoint:
            if checkpoint is None:
                return None
            notes = notes_of(checkpoint)
            for entry in _load(checkpoint, notes, directory):
                directory.add(entry)
            return folder / checkpoint.path.name, notes.identity
    except CheckpointError as error:
        raise CheckpointError(
            f"{error}. A server starts from its newest snapshot: to use an earlier one, move the "
            f"later ones out of {folder}"
        ) from error


def _refuse_other_uses(folder: Path) -> None:
    if os.path.lexists(folder) and not folder.is_dir():
        raise CheckpointError(f"{folder} is not a folder; name one for the server's snapshots")
    if is_version(folder):
        raise CheckpointError(
            f"{folder} is itself one checkpoint or an export; name the folder for all snapshots"
        )
    for path in versions_in(folder):
        try:
            kind = read_manifest(path)[0].notes.get("kind")
        except CheckpointError:
            continue  # `restore` reports it, if it is needed
        if kind != "server":
            raise CheckpointError(
                f"{path} is a model's checkpoint, which is for load_checkpoint; give the server "
                "a folder of its own"
            )


def _load(checkpoint: Checkpoint, notes: SnapshotNotes, directory: Directory) -> list[Entry]:
    tables = {}
    for name, saved in checkpoint.manifest.tables.items():
        try:
            options, optimizer = options_from(saved.facts.options)
        except InvalidArgumentError as error:
            raise damaged(checkpoint.path / MANIFEST_FILE, error) from error
        place = notes.tables[name].shard, saved.facts.shards
        if memory_rows := notes.tables[name].memory_rows:
            if directory.disk_folder is None:
                raise InvalidArgumentError(
                    f"table {name!r} of {checkpoint.path} was on disk, and this server has no "
                    "folder for its rows; start it with --disk-dir"
                )
            on_disk = dataclasses.replace(options, disk=True, memory_rows=memory_rows)
            options = directory.with_folder(on_disk, is_moved=False)
        tables[name] = EmbeddedTable(name, options, optimizer, directory.memory, place)
    with contextlib.closing(TableLoad(checkpoint, tables)) as load:
        load.prepare()
        load.install()
    entries = []
    for name, table in tables.items():
        own = notes.tables[name]
        table.edits = own.edits
        # A load takes one shard of several for a change of layout, after which no delta can follow.
        if len(table) == checkpoint.manifest.tables[name].facts.rows:
            saved_marks.remember(table, name, checkpoint.newest.checksum, [table.storage.mark()])
        entries.append(
            Entry(
                own.uid,
                table,
                own.placement,
                None,
                restored_epoch=table.epoch,
                is_on_own_disk=table.is_tiered,
            )
        )
    return entries
