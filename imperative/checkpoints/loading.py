"""`load_checkpoint`."""

import contextlib
import json
import os
import signal
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from ...comm.job import current_job
from ...core.checks import check_location
from ...core.errors import CheckpointError, SparseloomError
from ...core.urls import Url
from ...store.checkpoints.background import settle_saves
from ...store.checkpoints.loading import PieceReader, TableLoad, check_fit
from ...store.checkpoints.manifest import MANIFEST_FILE, damaged
from ...store.checkpoints.reading import Checkpoint, no_checkpoint, opened
from ...store.commit.pending import finish_steps
from ...store.protocol.safetensors_codec import Tensors
from ..distributed.agreement import on_every_rank, on_first_rank, require_same
from ..distributed.shared_tables import share_tables
from ..table import Table
from ..tracing.context import refuse_in_trace
from .matching import Match, TableOutline
from .optimizer_matching import OptimizerMatch
from .rank_files import hand_out, rank_file
from .rank_state import (
    OUTSIDE,
    MoreTables,
    RankState,
    State,
    join_if_collective,
    named_tables,
    tables_by_key,
)
from .renaming import Rename, check_rename
from .team import JobTeam
from .trees import unflatten


@contextmanager
def interrupt_delayed() -> Iterator[None]:
    """The first Ctrl-C arrives when the block ends. A second arrives at once, in case it hangs."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    is_pending = False

    def hold(number: int, frame: FrameType | None) -> None:
        nonlocal is_pending
        if is_pending:
            handler(number, frame)
        is_pending = True

    try:
        signal.signal(signal.SIGINT, hold)
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if is_pending:
            handler(signal.SIGINT, None)


def load_checkpoint(
    path: str | os.PathLike[str],
    model: torch.nn.Module,
    optimizers: Iterable[Any] = (),
    *,
    missing_ok: bool = False,
    tables: MoreTables = (),
    strict: bool = True,
    rename: Rename | None = None,
) -> Any:
    """Load a checkpoint, at any number of ranks and shards. Every rank calls this.

    Args:
        path: One version, or a folder of them for the newest. It may be a URL.
        model: Gets its dense weights, and its rows with their optimizer state.
        optimizers: Those that are to get their settings and dense state back.
        missing_ok: Return None if nothing has been saved yet.
        tables: As given to `save_checkpoint`.
        strict: If False, load what fits by name and leave the rest as it is. One `RuntimeWarning`
            then lists what was missing, left over or of another shape.
        rename: From saved names to the model's, or to None to leave something out. A name is the
            start of a path, such as a module's, or else an inner part, such as a feature's name.

    Returns:
        The `extra` that was saved.

    Raises:
        CheckpointError: It is missing, is damaged or does not fit, or `rename` leads from or to
            nowhere or gives two things one name. Nothing has changed.

    Example:
        >>> old, new = (sl.EmbeddingCollection([name], 4) for name in ("user", "buyer"))
        >>> old.tables["user"].put([7], torch.ones(1, 4))
        >>> version = sl.save_checkpoint("yesterday", old)
        >>> sl.load_checkpoint("yesterday", new, rename={"user": "buyer"})
        >>> len(new.tables["buyer"])
        1
    """
    refuse_in_trace("loading a checkpoint")
    join_if_collective(model)
    with contextlib.ExitStack() as resources:
        load = on_every_rank(
            lambda: _Load(path, model, optimizers, tables, strict, rename, resources)
        )
        notes = on_first_rank(lambda: load.open(missing_ok))
        if notes is not None:
            load.run(notes["name"], notes["ranks"], notes["tables"])
    return notes and json.loads(notes["extra"])


class _Load:
    def __init__(
        self,
        path: str | os.PathLike[str],
        model: torch.nn.Module,
        optimizers: Iterable[Any],
        tables: MoreTables,
        strict: bool,
        rename: Rename | None,
        resources: contextlib.ExitStack,
    ) -> None:
        settle_saves()
        self._path, self._resources = check_location("a checkpoint's path", path), resources
        self._state = RankState(model, optimizers)
        named = named_tables(tables)
        self._tables, self._asked_for = tables_by_key(self._state, named), dict(named)
        self._is_strict, self._rename = bool(strict), check_rename(rename)
        self._is_exact = self._is_strict and not self._rename
        self._files: list[Tensors] = []

    def open(self, missing_ok: bool) -> dict[str, Any] | None:
        """On rank 0. Returns what the others need to know."""
        checkpoint = self._resources.enter_context(opened(self._path))
        if checkpoint is None:
            if missing_ok:
                return None
            raise no_checkpoint(self._path)
        self._checkpoint, notes = checkpoint, _notes_of(checkpoint)
        if self._is_exact:
            _check_tables(checkpoint, self._tables)
        checkpoint.verify_superseded()
        self._files = [checkpoint.read(rank_file(rank)) for rank in range(notes["ranks"])]
        name = None if checkpoint.path == self._path else checkpoint.path.name
        return {**notes, "name": name, "tables": _outlines(checkpoint)}

    def run(self, name: str | None, saved_ranks: int, tables: dict[str, TableOutline]) -> None:
        """`name` is the version's in the folder, unless the path is the version itself."""
        version = self._path if name is None else self._path / name
        file = version / rank_file(0)
        first, own = hand_out(self._files, saved_ranks)
        self._files = []

        def choose() -> State:
            saved: State = unflatten(own if own and saved_ranks == current_job().size else first)
            if saved_ranks != current_job().size:
                saved["random"] = own and unflatten(own)["random"]
            return self._fitted(saved, tables)

        saved = on_every_rank(_blaming(file, choose))
        if current_job().size > 1:
            require_same("the tables to load", [f"{k} from {e}" for k, e in self._sources.items()])
        share_tables({table: key for key, table in self._tables.items()})
        self._prepare_tables(version)
        # Before any change, since a filter may turn the warning into an error.
        on_every_rank(lambda: self._warn(version))
        before = on_every_rank(self._state.backup)
        with interrupt_delayed():
            with self._undone_on_error(before):
                on_every_rank(_blaming(file, lambda: self._state.write(saved)))
                on_first_rank(lambda: self._table_load.install())
            self._accept_tables()

    def _fitted(self, saved: State, tables: dict[str, TableOutline]) -> State:
        """The saved state under the model's names. Raises a ValueError if it does not fit."""
        if self._is_exact:
            self._state.check(saved)
        match = Match(
            self._state, self._tables, self._asked_for, saved, tables, self._rename, self._is_strict
        )
        optimizers = OptimizerMatch(self._state, self._tables, saved, match).states()
        self._sources, self._differences = match.sources, match.describe()
        if self._is_strict and self._differences:
            raise ValueError(f"{self._differences:.2000}. With strict=False the rest would load")
        weights = {"model": match.weights, "module_versions": match.module_versions}
        return {**weights, "optimizers": optimizers, "random": saved["random"]}

    def _warn(self, version: Path | Url) -> None:
        if self._differences:
            message = f"{version} fits this model only in part; {self._differences}"
            warnings.warn(message, RuntimeWarning, stacklevel=6)

    def _accept_tables(self) -> None:
        for table in [self._tables[key] for key in self._sources]:
            with table._handle.lock:
                table._handle.gradient.clear()
            table._handle.settled().accept_load()

    def _prepare_tables(self, version: Path | Url) -> None:
        finish_steps()
        backends = {key: self._tables[key]._handle.settled() for key in self._sources}
        team = JobTeam("a load", backends)

        def lead() -> None:
            self._table_load = TableLoad(self._checkpoint, backends, self._sources)
            self._resources.callback(self._table_load.close)
            self._table_load.prepare(team=team)

        team.run(lead, PieceReader(version, backends, self._sources, team).read)

    @contextlib.contextmanager
    def _undone_on_error(self, before: State) -> Iterator[None]:
        try:
            yield
        except BaseException:
            # What refused the saved state may refuse its own too, and that must not hide the cause.
            with contextlib.suppress(Exception):
                self._state.write(before)
            raise


def _blaming(file: Path | Url, action: Callable[[], Any]) -> Callable[[], Any]:
    """Modules and optimizers refuse a state with errors of any kind."""

    def run() -> Any:
        try:
            return action()
        except MemoryError:
            raise
        except Exception as error:
            is_plain = isinstance(error, (SparseloomError, ValueError, RuntimeError))
            cause = str(error) if is_plain else repr(error)
            raise CheckpointError(f"{file} does not fit this model: {cause}") from error

    return run


def _notes_of(checkpoint: Checkpoint) -> dict[str, Any]:
    notes, path = checkpoint.manifest.notes, checkpoint.path / MANIFEST_FILE
    if notes.get("kind") == "server":
        raise CheckpointError(f"{path} is a table server's snapshot; give it to serve --data-dir")
    try:
        json.loads(notes["extra"])
        if type(notes["ranks"]) is not int or notes["ranks"] < 1:
            raise ValueError("it has no ranks")
    except (KeyError, TypeError, ValueError) as error:
        raise damaged(path, repr(error)) from error
    return notes


def _outlines(checkpoint: Checkpoint) -> dict[str, TableOutline]:
    outlines = {}
    for key, paths in checkpoint.paths().items():
        options = checkpoint.options_of(key)[0]
        outlines[key] = TableOutline(paths=paths, dim=options.dim, count=options.count)
    return outlines


def _check_tables(checkpoint: Checkpoint, tables: dict[str, Table]) -> None:
    check_fit(checkpoint, {key: table._handle.settled() for key, table in tables.items()})
    for key in checkpoint.manifest.tables:
        if key not in tables and not key.startswith(OUTSIDE):
            raise CheckpointError(
                f"{checkpoint.path / MANIFEST_FILE} has a table {key!r}, which the model lacks; "
                "build the same model, or pass strict=False"
            )
