"""Saves a server's named tables on a timer, and once more at its end."""

import logging
import secrets
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from ...comm.metrics import Metric, counter, gauge
from ...comm.rpc.wire import Fields
from ...core.errors import CheckpointError, SparseloomError
from ..checkpoints.history import versions_in
from ..checkpoints.saving import save_version
from ..transfer.copy_out import facts_of
from .data_dir import claim, restore
from .directory import Directory, Entry
from .snapshot_notes import SnapshotNotes, TableNotes

_KEPT = 3

_log = logging.getLogger(__name__)


class Snapshots:
    """Fills an empty directory from the folder. Call `start`, and `finish` after the last write."""

    def __init__(self, folder: Path, seconds: float, directory: Directory) -> None:
        self._folder, self._seconds, self._directory = folder.absolute(), seconds, directory
        self._is_finishing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="sparseloom-snapshots", daemon=True)
        self._error: str | None = None
        self._written, self._failures, self._last_seconds = 0, 0, 0.0
        self._claim = claim(self._folder)
        try:
            found = restore(self._folder, directory)
            if found:
                _log.info("restored %d tables from %s", len(directory.named()), found[0])
            # The first snapshot fixes the identity, before any client has built on it.
            self.identity = found[1] if found else secrets.token_hex(16)
            self._newest = found[0] if found else self._write([])
        except BaseException:
            self._claim.close()
            raise
        self._saved_state, self._saved_at = _state_of(directory.named()), time.monotonic()

    def start(self) -> None:
        self._thread.start()

    def finish(self) -> None:
        self._is_finishing.set()
        with self._claim:
            self._thread.join()
            self._try_to_save()
        if self._error is not None:
            raise CheckpointError(
                f"the last snapshot failed, so the changes since {self._newest.name} are lost: "
                f"{self._error}"
            )

    def describe(self) -> Fields:
        is_behind = _state_of(self._directory.named()) != self._saved_state
        return {
            "folder": str(self._folder),
            "every_seconds": self._seconds,
            "newest": self._newest.name,
            "unsaved_seconds": time.monotonic() - self._saved_at if is_behind else None,
            "error": self._error,
        }

    def metrics(self) -> Iterator[Metric]:
        unsaved = self.describe()["unsaved_seconds"] or 0.0
        yield counter("snapshots", "Snapshots written.", self._written)
        yield counter("snapshot_failures", "Snapshots that failed.", self._failures)
        yield gauge("snapshot_seconds", "Time that the latest snapshot took.", self._last_seconds)
        yield gauge("snapshot_unsaved_seconds", "How far back unsaved changes may go.", unsaved)

    def _run(self) -> None:
        while not self._is_finishing.wait(min(self._seconds, threading.TIMEOUT_MAX)):
            self._try_to_save()
            if self._error is not None:
                _log.error(
                    "a snapshot failed, and is tried again in %g s: %s", self._seconds, self._error
                )

    def _try_to_save(self) -> None:
        try:
            self._save_if_changed()
            self._error = None
        except Exception as error:
            if not isinstance(error, SparseloomError):
                _log.exception("unexpected error in a snapshot")
            self._failures += 1
            self._error = str(error) or type(error).__name__

    def _save_if_changed(self) -> None:
        # Read before the copy, so that a write during it leads to another snapshot.
        began, entries = time.monotonic(), self._directory.named()
        state = _state_of(entries)
        if state != self._saved_state or versions_in(self._folder)[-1:] != [self._newest]:
            self._newest = self._write(entries)
        self._saved_state, self._saved_at = state, began

    def _write(self, entries: list[Entry]) -> Path:
        began = time.monotonic()
        tables = {entry.table.name: entry.table for entry in entries}
        described = {
            each.table.name: TableNotes(
                each.uid,
                each.placement,
                each.table.shard[0],
                each.table.edits,
                each.table.options.memory_rows,
            )
            for each in entries
        }
        notes = msgspec.to_builtins(SnapshotNotes("server", self.identity, described))
        path = save_version(self._folder, tables, notes, incremental=True, keep=_KEPT)
        self._written, self._last_seconds = self._written + 1, time.monotonic() - began
        _log.info("wrote the snapshot %s in %.2f s", path, self._last_seconds)
        return path


def _state_of(entries: list[Entry]) -> dict[str, object]:
    """Differs after any change that a snapshot would hold."""
    state: dict[str, object] = {}
    for entry in entries:
        table = entry.table
        with table.lock:
            state[entry.uid] = table.storage.mark(), table.edits, facts_of(table)
    return state
