"""Adds a version to a folder of checkpoints."""

import contextlib
import datetime
import logging
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from ...core.errors import CheckpointError, InvalidArgumentError
from ...core.urls import Url
from ..backend import TableBackend
from ..protocol.safetensors_codec import Tensors
from ..transfer.copier import Copy, KnownMarks, Marks, Part
from .background import raise_if_broken_off
from .draft import Draft, drafting, find_draft
from .history import Version, chain_to, is_version, prune, versions_in
from .manifest import Base, Manifest, SavedTable, read_manifest
from .team import ALONE, Task, Team
from .writing import Files, RowFiles, WrittenPart

_LONGEST_CHAIN = 16

_log = logging.getLogger(__name__)
saved_marks = KnownMarks()


class _Writing(msgspec.Struct):
    sign: list[str]  # of the draft
    number: int
    part: Part


def choose_base(
    folder: Path | Url, tables: Mapping[str, TableBackend]
) -> tuple[Version | None, dict[str, Marks]]:
    """The newest version and the tables' marks in it, unless it is time for a full one."""
    try:
        chain = [each for newest in versions_in(folder)[-1:] for each in chain_to(newest)]
        for version in chain:
            version.check_sizes()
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
    *,
    incremental: bool,
    keep: int,
) -> Path:
    """By this process alone. Returns the new version's path."""
    with contextlib.closing(Copy(tables)) as copy:
        copy.freeze()
        return folder / Save(folder, tables).lead(copy, notes, (), incremental, keep)


@dataclass
class Save:
    """One process of the team leads it. A failure leaves the earlier versions as they were."""

    folder: Path | Url
    tables: Mapping[str, TableBackend]
    team: Team = ALONE
    is_beside_training: bool = False

    def lead(
        self,
        frozen: Copy,
        notes: dict[str, Any],
        files: Iterable[tuple[str, Tensors]],
        incremental: bool,
        keep: int,
    ) -> str:
        """Returns the new version's name."""
        started = time.monotonic()
        with self._reporting():
            if is_version(self.folder):
                raise InvalidArgumentError(
                    f"{self.folder} is itself one checkpoint or an export; name the folder for "
                    "the whole history"
                )
            with drafting(self.folder) as draft:
                _refuse_other_kind(self.folder, notes)
                manifest = self._write(draft, frozen, notes, files, incremental)
            prune(self.folder, keep)
        size, seconds = sum(e.bytes for e in manifest.files.values()), time.monotonic() - started
        _log.info("saved %s: %s bytes in %.2f s", self.folder / draft.name, f"{size:,}", seconds)
        return draft.name

    def write_part(self, details: Any) -> Any:
        """The `Work` of its tasks."""
        task = msgspec.convert(details, _Writing)
        if (path := find_draft(self.folder, task.sign)) is None:
            return None
        with self._reporting():
            return self._write_part(path, task)

    def _write_part(self, path: Path | Url, task: _Writing) -> Any:
        with contextlib.closing(Files(path, not self.is_beside_training)) as files:
            rows = RowFiles(files, task.part, task.number)
            for pieces in task.part.read(self.tables, gently=self.is_beside_training):
                for key, piece in pieces:
                    rows.add(key, piece)
                self.team.report_progress()
                raise_if_broken_off()
            return msgspec.to_builtins(rows.finish())

    def _write(
        self,
        draft: Draft,
        frozen: Copy,
        notes: dict[str, Any],
        whole_files: Iterable[tuple[str, Tensors]],
        incremental: bool,
    ) -> Manifest:
        base, marks = choose_base(self.folder, self.tables) if incremental else (None, {})
        copies, parts = frozen.plan(marks, gently=self.is_beside_training)
        tasks = [
            Task(part.keys[0], part.shard, msgspec.to_builtins(_Writing(draft.sign, number, part)))
            for number, part in enumerate(parts)
        ]
        with contextlib.closing(Files(draft.path, not self.is_beside_training)) as own:
            for name, tensors in whole_files:
                own.add(name, tensors)
                self.team.report_progress()
            results = self.team.share(
                tasks, lambda each: self._write_part(draft.path, msgspec.convert(each, _Writing))
            )
            files = own.finish()
        tables = {key: SavedTable(each.facts, each.is_full, []) for key, each in copies.items()}
        for written in msgspec.convert(results, list[WrittenPart]):
            files |= written.files
            for key, numbers in written.pieces.items():
                tables[key].pieces += numbers
        is_delta = not all(each.is_full for each in copies.values())
        manifest = Manifest(
            name=draft.name,
            created=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            base=Base(base.path.name, base.checksum) if base and is_delta else None,
            files=files,
            tables=tables,
            notes=notes,
        )
        checksum = draft.publish(manifest)
        for key, table in self.tables.items():
            saved_marks.remember(table, key, checksum, copies[key].marks)
        return manifest

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CheckpointError(
                f"cannot save a checkpoint in {self.folder}: {error.strerror or error}; "
                "the earlier ones are intact"
            ) from error


def _refuse_other_kind(folder: Path | Url, notes: dict[str, Any]) -> None:
    """A model's checkpoints and a server's snapshots would prune each other away."""
    for path in reversed(versions_in(folder)):
        with contextlib.suppress(CheckpointError):
            if (kind := read_manifest(path)[0].notes.get("kind")) != notes.get("kind"):
                raise InvalidArgumentError(
                    f"{folder} holds the checkpoints of a {kind}; choose another folder"
                )
            return
