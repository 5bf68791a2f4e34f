"""Reads what has changed in one shard's table since a mark. The table's lock is held."""

import numpy as np

from ..kernels import copying
from ..local.journal import Mark
from ..local.row_access import counts_of
from ..local.table import ShardTable
from ..local.usage import read_usage
from ..options import flat_options
from ..protocol.safetensors_codec import Tensors
from .pieces import TableFacts


def facts_of(table: ShardTable) -> TableFacts:
    return TableFacts(
        options=flat_options(table.options.in_memory(), table.optimizer),
        rows=len(table.storage),
        steps=table.storage.steps,
        optimizer_steps=table.optimizer_steps,
        has_usage=table.storage.has_usage,
        has_counts=table.retention.has_counts,
        shards=table.shard[1],
    )


def changed_rows(
    table: ShardTable, now: Mark, since: Mark | None, start: int, size: int, weights_only: bool
) -> tuple[Tensors, int | None]:
    """Up to `size` bytes of rows from position `start` on, and where more may follow."""
    storage, view = table.storage, table.view
    if not len(storage) or (since is not None and since.sequence == storage.sequence):
        return {}, None
    most = min(size // view.row_bytes, len(storage)) + 1
    sequence = copying.EVERY_ROW if since is None else since.sequence
    rows, following = storage.changed_rows(sequence, now.sequence, start, most)
    if not len(rows):
        return {}, following
    tags, (weights, state) = storage.tags_of(rows), storage.stored(rows, not weights_only)
    piece: Tensors = {"ids": tags["id"].copy(), "rows": weights}
    if view.options.count:
        piece["occurrences"] = counts_of(view, rows)
    if weights_only:
        return piece, following
    piece["state"] = state
    if storage.has_usage:
        usage = read_usage(storage, rows)
        piece["counts"] = np.stack([usage["shows"], usage["clicks"]], axis=1)
        piece.update(last_steps=usage["last_step"].copy(), uses=usage["uses"].copy())
    else:
        piece["last_steps"] = storage.steps_at(tags["version"]).astype(np.uint32)
    return piece, following


def other_changes(table: ShardTable, since: Mark | None, weights_only: bool) -> Tensors:
    """Erased ids and admission counts, which come before the rows of the same moment."""
    piece: Tensors = {}
    if since is not None and len(erased := table.storage.journal.erased_since(since)):
        piece["erased"] = erased
    admission, steps = table.retention.admission, table.storage.steps
    if admission and not weights_only and (since is None or since.steps != steps):
        ids, details = admission.since(None if since is None else since.steps, steps)
        piece.update({"sighted": ids, "sightings": details} if len(ids) else {})
    return piece
