"""`save_checkpoint`."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from ...comm.job import current_job
from ...core.checks import check_folder, check_int
from ...core.errors import InvalidArgumentError
from ...store.checkpoints.saving import save_version
from ..distributed.agreement import on_every_rank, on_first_rank, require_same
from ..distributed.sharded_tensors import gathered
from ..table import Table
from ..tracing.context import refuse_in_trace
from .rank_files import collect, rank_file
from .rank_state import (
    MoreTables,
    RankState,
    State,
    join_if_collective,
    named_tables,
    other_paths,
    tables_by_key,
    trained_names,
)
from .trees import flatten


def save_checkpoint(
    path: str | os.PathLike[str],
    model: torch.nn.Module,
    optimizers: Iterable[Any] = (),
    *,
    extra: Any = None,
    incremental: bool = False,
    keep: int = 3,
    tables: MoreTables = (),
) -> Path:
    """Add a version to a folder of checkpoints. Every rank calls this.

    Args:
        path: The folder.
        model: Its tables and dense weights are saved, and with them each rank's random state.
        optimizers: Also schedulers, and anything else with a state dict.
        extra: Rank 0's is saved as JSON.
        incremental: Write only the rows that changed since the version before.
        keep: This many of the newest versions stay, with those that they build on.
        tables: Further tables, as a list or by name.

    Returns:
        The version's path.

    Raises:
        CheckpointError: It could not be written. The earlier versions are intact.

    Example:
        >>> model = sl.Embedding(4)
        >>> optimizer = sl.SparseAdam(model)
        >>> version = sl.save_checkpoint("run", model, [optimizer], extra={"epoch": 3})
        >>> sl.load_checkpoint("run", model, [optimizer])
        {'epoch': 3}
    """
    refuse_in_trace("saving a checkpoint")
    join_if_collective(model)

    def read() -> tuple[Path, dict[str, Table], State, dict[str, Any]]:
        check_int("keep", keep, 1, 2**62)
        state = RankState(model, optimizers)
        notes: dict[str, Any] = {
            "kind": "model",
            "ranks": current_job().size,
            "optimizers": list(state.optimizers),
            "extra": _as_json(extra if current_job().rank == 0 else None),
        }
        folder = check_folder("a checkpoint's path", path)
        found, dense = _savable(tables_by_key(state, named_tables(tables))), state.read()
        dense["parameter_names"] = trained_names(state, found, dense["model"])
        dense["scheduled"] = state.scheduled()
        if others := other_paths(state.model, found):
            notes["other_paths"] = others
        return folder, found, dense, notes

    folder, found, state, notes = on_every_rank(read)
    whole = gathered(state)
    own = on_every_rank(lambda: flatten(whole))
    if current_job().size > 1:
        require_same("the tables to save", list(found))
    files = [(rank_file(rank), arrays) for rank, arrays in enumerate(collect(own))]

    def write() -> str:
        backends = {key: table._handle.settled() for key, table in found.items()}
        return save_version(folder, backends, notes, files, incremental=incremental, keep=keep).name

    name: str = on_first_rank(write)
    return folder / name


def _as_json(extra: Any) -> str:
    try:
        return json.dumps(extra)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidArgumentError(
            f"extra must be JSON: numbers, strings, lists and dicts. {error}"
        ) from error


def _savable(tables: dict[str, Table]) -> dict[str, Table]:
    for key, table in tables.items():
        if not table._handle.backend.is_served and current_job().size > 1:
            raise InvalidArgumentError(
                f"each rank has a table {key!r} of its own, and a checkpoint holds one; share it "
                "first, with broadcast_parameters(model)"
            )
    return tables
