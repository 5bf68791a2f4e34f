"""Loads a checkpoint's tables."""

from collections.abc import Mapping

from ...core.errors import CheckpointError
from ..backend import TableBackend
from ..options import options_from
from ..transfer.copier import Marks
from ..transfer.loader import Loader
from .manifest import MANIFEST_FILE, damaged
from .reading import Checkpoint
from .saving import saved_marks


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

    def prepare(self, verify_all: bool = True) -> None:
        targets: dict[str, list[str]] = {}
        for key, facts in self._facts.items():
            self._loader.begin(key, facts)
            targets.setdefault(self._sources[key], []).append(key)
        for source, piece in self._checkpoint.pieces(targets, verify_all):
            for key in targets[source]:
                self._loader.add(key, piece)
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
