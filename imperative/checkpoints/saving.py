"""`save_checkpoint`."""

import contextlib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from ...comm.job import current_job
from ...core.checks import check_int, check_location
from ...core.errors import InvalidArgumentError
from ...core.urls import Url
from ...store.checkpoints.background import settle_saves, start_in_background
from ...store.checkpoints.saving import Save
from ...store.transfer.copier import Copy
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
from .team import JobTeam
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
    background: bool = False,
) -> Any:
    """Add a version to a folder of checkpoints. Every rank calls this.

    Args:
        path: The folder, or a URL such as `s3://bucket/run`.
        model: Its tables and dense weights are saved, and with them each rank's random state.
        optimizers: Also schedulers, and anything else with a state dict.
        extra: Rank 0's is saved as JSON.
        incremental: Write only the rows that changed since the version before.
        keep: This many of the newest versions stay, with those that they build on.
        tables: Further tables, as a list or by name.
        background: Return once the dense state is copied, and write in a thread while training
            goes on. The version holds the state at the call. A later save or load, `shutdown` and
            the program's end wait for it, and raise an error that nobody has asked for.

    Returns:
        The version's path, or its URL as a string. With `background`, a
        `concurrent.futures.Future` of that.

    Raises:
        CheckpointError: It could not be written, or the background save before it could not.
            The earlier versions are intact.

    Example:
        >>> model = sl.Embedding(4)
        >>> optimizer = sl.SparseAdam(model)
        >>> version = sl.save_checkpoint("run", model, [optimizer], extra={"epoch": 3})
        >>> sl.load_checkpoint("run", model, [optimizer])
        {'epoch': 3}
    """
    refuse_in_trace("saving a checkpoint")
    join_if_collective(model)

    def read() -> tuple[Path | Url, dict[str, Table], State, dict[str, Any]]:
        settle_saves()
        check_int("keep", keep, 1, 2**62)
        state = RankState(model, optimizers)
        notes: dict[str, Any] = {
            "kind": "model",
            "ranks": current_job().size,
            "optimizers": list(state.optimizers),
            "extra": _as_json(extra if current_job().rank == 0 else None),
        }
        folder = check_location("a checkpoint's path", path)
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
        require_same("the tables to save", [*found, f"background={bool(background)}"])
    files = [(rank_file(rank), arrays) for rank, arrays in enumerate(collect(own))]
    backends = {key: table._handle.settled() for key, table in found.items()}
    team, frozen = JobTeam("a save", backends), Copy(backends)
    save = Save(folder.absolute() if background else folder, backends, team, bool(background))

    def freeze() -> None:
        resources.callback(frozen.close)
        frozen.freeze()
        if background:
            files[0] = rank_file(0), {name: array.copy() for name, array in own.items()}

    def write(resources: contextlib.ExitStack) -> Path | str:
        def lead() -> str:
            with resources:  # so that the shards are thawed before any rank goes on
                return save.lead(frozen, notes, files, incremental, keep)

        version: Path | Url = folder / team.run(lead, save.write_part)
        return version.text if isinstance(version, Url) else version

    with contextlib.ExitStack() as resources:
        on_first_rank(freeze)
        if not background:
            return write(resources)
        threads_own = contextlib.ExitStack()
        threads_own.callback(frozen.close)
        shards = [shard for table in backends.values() for shard in table.shards]
        locks = [table.lock for table in backends.values() if not table.is_served]
        future = start_in_background(str(folder), shards, locks, lambda: write(threads_own))
        resources.pop_all()
        return future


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
