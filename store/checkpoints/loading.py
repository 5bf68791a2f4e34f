"""Loads a checkpoint's tables."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from ...core.errors import CheckpointError
from ...core.process.locks import cached_attribute
from ...core.urls import Url
from ..backend import TableBackend
from ..options import options_from
from ..transfer.copier import Marks
from ..transfer.loader import Loader
from .manifest import MANIFEST_FILE, damaged
from .reading import Checkpoint, files_with
from .saving import saved_marks
from .team import ALONE, Task, Team


class _Reading(msgspec.Struct):
    """Files of one version of the chain, which apply in this order."""

    load: str
    checksum: str  # of the newest version
    version: int
    files: list[str]


def check_fit(checkpoint: Checkpoint, tables: Mapping[str, TableBackend]) -> None:
    path, saved = checkpoint.path / MANIFEST_FILE, checkpoint.manifest.tables
    for key, table in tables.items():
        if key not in saved:
            raise CheckpointError(
                f"{path} has no table {key!r}, only {list(saved)!r:.300}; build the same model"
            )
        if (dim := checkpoint.options_of(key)[0].dim) != table.dim:
            raise CheckpointError(
                f"{path} has table {key!r} with dim {dim}, but the model's has dim {table.dim}"
            )


class PieceReader:
    """Does a load's tasks. `sources` has each table's key in the checkpoint."""

    def __init__(
        self,
        checkpoint: Checkpoint | Path | Url,
        tables: Mapping[str, TableBackend],
        sources: Mapping[str, str],
        team: Team,
    ) -> None:
        """A rank that helps has only a path, where it may find another checkpoint, or none."""
        self._checkpoint, self._tables, self._team = checkpoint, tables, team
        self._targets: dict[str, list[str]] = {}
        for key in tables:
            self._targets.setdefault(sources[key], []).append(key)

    @cached_attribute
    def wanted(self) -> list[dict[int, str]]:
        """For each version of the chain, once the checkpoint is open."""
        assert isinstance(self._checkpoint, Checkpoint)
        return self._checkpoint.pieces_of(self._targets)

    def read(self, details: Any) -> int | None:
        """Returns the number of pieces."""
        task = msgspec.convert(details, _Reading)
        if not isinstance(self._checkpoint, Checkpoint):
            try:
                self._checkpoint = Checkpoint(self._checkpoint)
            except CheckpointError:
                return None
        checkpoint, loader, count = self._checkpoint, Loader(self._tables, task.load), 0
        if checkpoint.newest.checksum != task.checksum:
            return None
        wanted = self.wanted[task.version]
        for pieces in checkpoint.read_pieces(checkpoint.chain[task.version], task.files, wanted):
            for source, piece in pieces:
                for key in self._targets[source]:
                    loader.add(key, piece)
            count += len(pieces)
            self._team.report_progress()
        return count


class TableLoad:
    """Call `prepare`, then `install`, and in any case `close`.

    `sources` has each table's key in the checkpoint, by default its own. Several may have the same.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        tables: Mapping[str, TableBackend],
        sources: Mapping[str, str] | None = None,
    ) -> None:
        self._sources = sources or {key: key for key in tables}
        check_fit(checkpoint, {self._sources[key]: table for key, table in tables.items()})
        self._checkpoint, self._tables, self._loader = checkpoint, tables, Loader(tables)
        self._facts = {key: checkpoint.manifest.tables[self._sources[key]].facts for key in tables}
        self._marks: dict[str, Marks] = {}

    def prepare(self, verify_all: bool = True, team: Team = ALONE) -> None:
        """With `verify_all` it also reads the files that hold none of these tables."""
        checkpoint = self._checkpoint
        reader = PieceReader(checkpoint, self._tables, self._sources, team)
        for key, facts in self._facts.items():
            self._loader.begin(key, facts)
        for number, wanted in enumerate(reader.wanted):
            version = checkpoint.chain[number]
            # The files of two shards have no id in common, so they can be read side by side.
            by_shard: dict[tuple[int, int] | None, list[str]] = {}
            for name in version.row_files if verify_all else files_with(version, wanted):
                by_shard.setdefault(version.manifest.files[name].shard, []).append(name)
            tasks = [
                self._task(
                    shard, _Reading(self._loader.name, checkpoint.newest.checksum, number, names)
                )
                for shard, names in by_shard.items()
            ]
            checkpoint.require_all_pieces(sum(team.share(tasks, reader.read)), wanted)
        for key, facts in self._facts.items():
            rows, self._marks[key] = self._loader.finish(key)
            if rows != facts.rows:
                cause = f"table {key!r} has {rows:,} rows in place of {facts.rows:,}"
                raise damaged(self._checkpoint.path / MANIFEST_FILE, cause)

    def install(self) -> None:
        self._loader.install()
        for key, table in self._tables.items():
            facts, marks = self._facts[key], self._marks[key]
            # A delta can follow only if the table is now exactly the saved one.
            is_same = options_from(facts.options)[0] == table.read_options().in_memory()
            if is_same and facts.shards == len(marks):
                saved_marks.remember(
                    table, self._sources[key], self._checkpoint.newest.checksum, marks
                )

    def close(self) -> None:
        self._loader.close()

    def _task(self, shard: tuple[int, int] | None, reading: _Reading) -> Task:
        place, shards = shard or (0, 1)
        key = next((key for key, facts in self._facts.items() if facts.shards == shards), "")
        return Task(key, place, msgspec.to_builtins(reading))
