"""Keeps a module that averages a model's weights from going on with the rows of long ago.

Such code copies the model once, and then updates the copy's parameters after every few steps. That
reaches only the empty anchors. A copy that is treated so gets the original's latest rows when it is
next used, and a module with no original refuses to be used with empty tables.
"""

import contextlib
import functools
import warnings
import weakref
from typing import Any

import torch
from torch.nn.modules.module import register_module_module_registration_hook
from torch.optim.swa_utils import AveragedModel

from ...core.errors import InvalidArgumentError
from ...core.torch_private.autograd import HAS_VERSIONS, version_of
from ...core.torch_private.compiler import hidden_from_compile
from ...ops.optim.sparse_step import step_observers
from ...store.transfer.loader import copy_table
from ..table import Table
from ..tracing.context import run_eagerly

# Pruning or initialising a copy writes to it too, but not again after further training.
_WRITES_OF_AN_AVERAGE = 2


class AveragingWatch:
    """Counts after how many steps a module's weights were written, until it is trained itself."""

    def __init__(self, module: Any) -> None:
        self._module = weakref.ref(module, self.stop)
        # Once it has been written, a copy may need its originals.
        self._kept: list[Table | None] = []
        self._handed_out: list[torch.Tensor] = []
        self._writes, self._has_seen_step, self._has_warned = 0, False, False
        # Of the anchor: at the last step, and when the rows were last known to be right.
        self._version = self._version_of_rows = 0
        if HAS_VERSIONS:
            step_observers[self._before_step] = None
            _watch_torchs_averaging()

    def __reduce__(self) -> tuple[Any, ...]:
        """However the module is copied or pickled, the copy makes a watch of its own."""
        return type(None), ()

    def restart(self) -> None:
        """After a load or a conversion, which write to the anchor too."""
        if self._before_step in step_observers:
            self._version = self._version_of_rows = self._present_version()
            for table in self._tables():
                table._before_reading = weakref.WeakMethod(self.check)

    def know_as_average(self) -> None:
        self._writes = _WRITES_OF_AN_AVERAGE
        self._note_writes()

    def hand_out(self, rows: list[torch.Tensor]) -> None:
        """Writes to a state dict's tensors reach a dense module's weights, but no table."""
        if self._before_step not in step_observers or not self._originals():
            return
        gone = sum(map(version_of, self._handed_out))
        self._version, self._version_of_rows = self._version - gone, self._version_of_rows - gone
        self._handed_out = [each.detach() for each in rows if not each.is_inference()]
        for witness in self._handed_out:
            witness.data = torch.empty(0, device="cpu")  # it still shares their count of writes

    @hidden_from_compile
    def check(self) -> None:
        """Before the module's tables are used."""
        if self._before_step not in step_observers:
            return
        if self._writes >= _WRITES_OF_AN_AVERAGE:
            run_eagerly("uses an average of a model, whose rows follow that model's")
        if (version := self._present_version()) == self._version_of_rows:
            return
        is_written = self._has_seen_step and version != self._version
        is_average = self._writes + is_written >= _WRITES_OF_AN_AVERAGE
        pairs = self._originals().items()
        trained = {own: table for own, table in pairs if table._handle.unclaimed_passes is None}
        if is_average and trained:
            for own, table in trained.items():
                copy_table(table._handle.settled(), own._handle.settled(), as_new=True)
            self._version_of_rows = version
            self._warn("It takes the model's latest rows whenever it is used after an update")
        elif is_average and not pairs and not any(map(_has_rows, self._tables())):
            raise InvalidArgumentError(
                "this module's parameters are updated like an average of another model's, but rows "
                "are not among the parameters, so its tables are empty; use sl.AveragedModel"
            )
        elif is_written and any(_has_rows(t) and not _has_rows(own) for own, t in trained.items()):
            self._warn("Its own are still empty")

    def _warn(self, outcome: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "the parameters of a model's copy were updated, which leaves out the tables "
                f"{[table.name for table in self._tables()]!r:.200}. {outcome}. sl.AveragedModel "
                "averages the rows too",
                RuntimeWarning,
                stacklevel=3,
            )

    def _tables(self) -> list[Table]:
        module = self._module()
        return [] if module is None else list(module._tables_by_prefix().values())

    def _originals(self) -> dict[Table, Table]:
        pairs = [(table, table._original()) for table in self._tables() if table._original]
        return {table: original for table, original in pairs if original is not None}

    def _before_step(self) -> None:
        module = self._module()
        if module is None:
            return
        if module.anchor.grad is not None or not (self._has_seen_step or self._can_be_average()):
            return self.stop()
        if (version := self._present_version()) != self._version:
            self._version, self._writes = version, self._writes + self._has_seen_step
            self._note_writes()
        self._has_seen_step = True

    def _can_be_average(self) -> bool:
        module, tables = self._module(), self._tables()
        if module is None or self._originals():
            return True
        has_optimizer = all(table._handle.unclaimed_passes is None for table in tables)
        return not (has_optimizer and module.anchor.requires_grad) and not any(
            map(_has_rows, tables)
        )

    def _note_writes(self) -> None:
        self._kept = list(self._originals().values())
        if self._writes >= _WRITES_OF_AN_AVERAGE and (module := self._module()) is not None:
            vars(module)["_is_averaged"] = True  # which compiled and traced code notices

    def _present_version(self) -> int:
        module = self._module()
        anchors = [] if module is None or module.anchor.is_inference() else [module.anchor]
        return sum(map(version_of, [*anchors, *self._handed_out]))

    def stop(self, _: object = None) -> None:
        step_observers.pop(self._before_step, None)
        self._kept, self._handed_out = [], []


def _has_rows(table: Table) -> bool:
    """Without asking servers, whose tables are not a forgotten copy's."""
    with contextlib.suppress(InvalidArgumentError):  # it was dropped
        return table._handle.is_served or len(table._handle.backend) > 0
    return True


@functools.cache
def _watch_torchs_averaging() -> None:
    def on_assignment(parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
        is_torchs = isinstance(parent, AveragedModel) and not hasattr(parent, "averages_rows")
        for module in child.modules() if is_torchs and child is not None else ():
            if isinstance(watch := vars(module).get("_watch"), AveragingWatch):
                watch.know_as_average()

    register_module_module_registration_hook(on_assignment)
