"""`read_table`."""

import contextlib
import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

from ...core.checks import check_folder, suggestion
from ...core.errors import CheckpointError, InvalidArgumentError
from ...core.files import published
from ...store.checkpoints.loading import TableLoad
from ...store.checkpoints.reading import no_checkpoint, opened
from ...store.embedded import EmbeddedTable
from ...store.handles import TableHandle
from ..export import folder as exports
from ..export.tables import read_table_file
from ..table import Table, table_for
from ..tracing.context import refuse_in_trace

T = TypeVar("T")


def read_table(path: str | os.PathLike[str], key: str) -> Table:
    """Read one table of a checkpoint or an export, without its model.

    In a job, any rank that can reach the folder may call this alone.

    Args:
        path: An export, one version of a checkpoint, or a folder of versions for the newest.
        key: The table's path in the model, or `@` and the name of a table outside it.

    Returns:
        A private table in this process, with the saved rows, seed and counts. From a checkpoint
        it also has all options and the rows' optimizer state.

    Raises:
        CheckpointError: It is missing or damaged, or has no such table. The message lists the keys.

    Example:
        >>> model = sl.EmbeddingCollection(["user", "item"], 2)
        >>> model.tables["item"].put([7], [[1.0, 2.0]])
        >>> version = sl.save_checkpoint("saved", model)
        >>> sl.read_table("saved", "tables.item").items()
        (tensor([7]), tensor([[1., 2.]]))
    """
    refuse_in_trace("reading a saved table")
    folder = check_folder("a checkpoint's or an export's path", path)
    if not isinstance(key, str):
        raise InvalidArgumentError(f"key must be a table's path in the model, got {key!r:.100}")
    export = published(exports.folder_at(folder))
    if os.path.exists(export / exports.GRAPH_FILE):
        return _from_export(export, key)
    return _from_checkpoint(folder, key)


def _from_checkpoint(path: Path, key: str) -> Table:
    with opened(path) as checkpoint:
        if checkpoint is None:
            raise no_checkpoint(path)
        owners = {each: saved for saved, paths in checkpoint.paths().items() for each in paths}
        source = _choose(checkpoint.path, owners, key)
        options, optimizer = checkpoint.options_of(source)
        facts = checkpoint.manifest.tables[source].facts
        if options.max_rows and facts.shards > 1:  # pins may have taken one past its share
            options = dataclasses.replace(options, max_rows=max(options.max_rows, facts.rows))
        table = EmbeddedTable(key.lstrip("@"), options, optimizer)
        with contextlib.closing(TableLoad(checkpoint, {source: table})) as load:
            load.prepare(verify_all=False)
            load.install()
    return table_for(TableHandle(table, is_private=True))


def _from_export(folder: Path, key: str) -> Table:
    manifest = exports.read_manifest(folder)
    number = _choose(folder, {each.name: n for n, each in enumerate(manifest.tables)}, key)
    file = exports.checked_file(folder, exports.table_file(number), manifest)
    table = read_table_file(file, manifest.tables[number].table)
    if exports.read_manifest(folder) != manifest:
        raise CheckpointError(f"{folder} was replaced while it was read; read it again")
    return table


def _choose(path: Path, tables: Mapping[str, T], key: str) -> T:
    if key not in tables:
        raise CheckpointError(
            f"{path} has no table {key!r}{suggestion(key, list(tables))}; its keys are {[*tables]}"
        )
    return tables[key]
