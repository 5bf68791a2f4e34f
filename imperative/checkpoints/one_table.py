"""`read_table`."""

import contextlib
import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

from ...core.checks import check_location, suggestion
from ...core.errors import CheckpointError, InvalidArgumentError
from ...core.files import published
from ...core.urls import Url
from ...store.checkpoints.background import wait_for_saves
from ...store.checkpoints.loading import TableLoad
from ...store.checkpoints.reading import no_checkpoint, opened
from ...store.embedded import EmbeddedTable
from ...store.handles import TableHandle
from ..export.files.folder import Export, folder_at, read_newest
from ..export.files.manifest import is_export
from ..export.files.tables import read_tables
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
    folder = check_location("a checkpoint's or an export's path", path)
    if not isinstance(key, str):
        raise InvalidArgumentError(f"key must be a table's path in the model, got {key!r:.100}")
    if is_export(published(folder_at(folder))):
        table = read_newest(folder, lambda export: _from_export(export, key))
        assert table is not None
        return table
    wait_for_saves()
    return _from_checkpoint(folder, key)


def _from_checkpoint(path: Path | Url, key: str) -> Table:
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


def _from_export(export: Export, key: str) -> Table:
    numbers = {each.name: number for number, each in enumerate(export.manifest.tables)}
    (table,) = read_tables(export, [_choose(export.folder, numbers, key)]).values()
    return table_for(TableHandle(table, is_private=True))


def _choose(path: Path | Url, tables: Mapping[str, T], key: str) -> T:
    if key not in tables:
        raise CheckpointError(
            f"{path} has no table {key!r}{suggestion(key, list(tables))}; its keys are {[*tables]}"
        )
    return tables[key]
