"""Keeps a deep copy that averages a model's weights from going on with the rows of long ago.

Such code copies the model once, and then updates the copy's parameters after every few steps. That
reaches only the empty anchors. A copy that is treated so is given the original's tables instead.
"""

import functools
import warnings
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch.nn.modules.module import register_module_module_registration_hook
from torch.optim.swa_utils import AveragedModel

from ...core.torch_private.autograd import HAS_VERSIONS, version_of
from ...ops.optim.sparse_step import step_observers
from ..table import Table

# Pruning or initialising a copy writes to it too, but not again after further training.
_WRITES_OF_AN_AVERAGE = 2


class CopyWatch:
    """Counts after how many of the original's steps a copied module's weights were written."""

    def __init__(self, module: Any, originals: dict[Table, "weakref.ref[Table]"]) -> None:
        self._module, self._originals = weakref.ref(module, self._stop), originals
        # Once it has been written, the copy may need the originals.
        self._kept: list[Table | None] = []
        self._handed_out: list[torch.Tensor] = []
        self._version, self._writes, self._has_seen_step = 0, 0, False
        step_observers[self._before_step] = None
        _watch_torchs_averaging()

    @classmethod
    def of(cls, module: Any, tables: Iterable[Table]) -> "CopyWatch | None":
        originals = {table: table._original for table in tables if table._original is not None}
        return cls(module, originals) if originals and HAS_VERSIONS else None

    def restart(self) -> None:
        """After a load or a conversion, which write to the anchor too."""
        self._version, self._writes = self._present_version(), 0

    def hand_out(self, rows: list[torch.Tensor]) -> None:
        """Writes to a state dict's tensors reach a dense module's weights, but no table."""
        self._version -= sum(map(version_of, self._handed_out))
        self._handed_out = [each.detach() for each in rows if not each.is_inference()]
        for witness in self._handed_out:
            witness.data = torch.empty(0, device="cpu")  # it still shares their count of writes

    def check(self) -> None:
        """Before the copy's tables are used."""
        is_written = self._has_seen_step and self._present_version() != self._version
        if self._writes + is_written >= _WRITES_OF_AN_AVERAGE:
            self.follow_originals(only_trained=True)

    def follow_originals(self, only_trained: bool = False) -> None:
        module, originals = self._module(), self._stale_tables(only_trained)
        if module is None or not originals:
            return
        self._stop()
        module._replace_tables(originals)
        warnings.warn(
            f"a copy of a model averages its parameters, which leaves out the tables "
            f"{[table.name for table in originals]!r:.200}. It now uses the model's own tables, "
            "with their latest rows. sl.AveragedModel averages the rows too",
            RuntimeWarning,
            stacklevel=2,
        )

    def _stale_tables(self, only_trained: bool) -> dict[Table, Table]:
        pairs = [(table, original()) for table, original in self._originals.items()]
        return {
            table: original
            for table, original in pairs
            if original is not None and table._original is not None
            if original._handle.unclaimed_passes is None or not only_trained
        }

    def _before_step(self) -> None:
        module = self._module()
        if module is None:
            return
        # A backward pass has been through it, so it is being trained itself.
        if module.anchor.grad is not None:
            return self._stop()
        version = self._present_version()
        if version != self._version:
            self._kept = [original() for original in self._originals.values()]
            self._version, self._writes = version, self._writes + self._has_seen_step
        self._has_seen_step = True
        if self._writes >= _WRITES_OF_AN_AVERAGE and self._stale_tables(True):
            vars(module)["_is_averaged"] = True  # which compiled and traced code notices

    def _present_version(self) -> int:
        module = self._module()
        anchors = [] if module is None or module.anchor.is_inference() else [module.anchor]
        return sum(map(version_of, [*anchors, *self._handed_out]))

    def _stop(self, _: object = None) -> None:
        step_observers.pop(self._before_step, None)
        if (module := self._module()) is not None:
            vars(module).update(_watch=None, _is_averaged=False)


def watches_in(model: torch.nn.Module) -> list[CopyWatch]:
    found = [vars(each).get("_watch") for each in model.modules()]
    return [each for each in found if isinstance(each, CopyWatch)]


@functools.cache
def _watch_torchs_averaging() -> None:
    def on_assignment(parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
        is_torchs = isinstance(parent, AveragedModel) and not hasattr(parent, "averages_rows")
        if is_torchs and child is not None:
            for watch in watches_in(child):
                watch.follow_originals()

    register_module_module_registration_hook(on_assignment)
