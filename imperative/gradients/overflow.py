"""`GradScaler` on tables: it checks their gradients' factors, and all ranks learn of an overflow.

Ranks that disagreed would go on with different scales, and unscale one averaged dense gradient to
different values.
"""

import math
import warnings
import weakref
from collections.abc import Sequence

import torch

from ...core.device.gpu import wait_for_current_streams
from ...core.torch_private import unsupported
from ...core.torch_private.training import scaler_check
from ...store.gradients import GradientBuffer
from ...store.handles import TableHandle
from ..table import Table
from ..tracing.context import refuse_in_trace
from . import together
from .links import Link, is_joint

# Of optimizers with `synchronous=False` in a job, whose steps carry no news between ranks.
_unsynchronised: "weakref.WeakSet[OverflowCheck]" = weakref.WeakSet()


class OverflowCheck:
    """What `GradScaler` has found in the tables of one optimizer."""

    def __init__(self) -> None:
        self._handles: dict[TableHandle, None] = {}
        # The scaler's own flag, from which `update()` will choose the next scale.
        self._found_inf: torch.Tensor | None = None
        # Whether any rank overflowed, if `average_gradients` has told since the last step.
        self._anywhere: bool | None = None
        # Under a `CombinedOptimizer` the scaler leaves the step out, so ranks must agree before.
        self.is_combined = False

    def link_to(self, table: Table) -> Link:
        self._handles[table._handle] = None
        link = Link((table,), is_strict=True)
        link.overflow = self
        return link

    def listen_to_averaging(self) -> None:
        _unsynchronised.add(self)

    def finds_overflow(self) -> bool:
        """Also a dense NaN that clipping has spread to the tables after the scaler's check."""
        return any(_has_overflowed(handle.gradient) for handle in self._handles)

    def must_skip(self) -> bool:
        if scaler_check is None:
            raise unsupported("GradScaler", "it checks gradients in a new way")
        return bool(self._anywhere) or self.finds_overflow()

    def end_step(self, was_skipped: bool) -> None:
        found_inf, anywhere = self._found_inf, self._anywhere
        self._found_inf = self._anywhere = None
        if was_skipped and found_inf is not None:
            found_inf.fill_(1)
        if was_skipped and anywhere is None and self in _unsynchronised:
            warnings.warn(
                "a table's gradient overflowed, and with synchronous=False only this rank's "
                "GradScaler knows. If the ranks share dense weights, these will drift apart; "
                "use sl.average_gradients, or synchronous=True",
                RuntimeWarning,
                stacklevel=2,
            )


def has_unshared_overflow() -> bool:
    """Whether `average_gradients` has an overflow to tell the other ranks of."""
    return any(check.finds_overflow() for check in _unsynchronised)


def note_overflow_anywhere(share_of_ranks: torch.Tensor) -> None:
    for check in _unsynchronised:
        check._anywhere = bool(share_of_ranks)


def _has_overflowed(gradient: GradientBuffer) -> bool:
    return gradient.recorded and not math.isfinite(gradient.factor[0])


def unscale(links: Sequence[Link], found_inf: torch.Tensor, inverse_scale: torch.Tensor) -> None:
    """`GradScaler` checks and unscales one optimizer's gradients.

    A dense optimizer's anchors leave that to the tables' own optimizer. They only note the scale,
    so that clipping in between measures tables and dense weights alike.
    """
    refuse_in_trace("checking for overflow")
    # A GPU's scaler has sent its scale here with `non_blocking`, and uses it at once.
    wait_for_current_streams()
    inverse, overflowed = float(inverse_scale), False
    for link in links:
        for table in link.tables:
            with table._handle.lock:
                gradient, notes = table._handle.gradient, table._handle.gradient.notes
                if link.is_strict:
                    overflowed |= _has_overflowed(gradient)
                    gradient.scale(inverse)
                    # The scaler passes 1 where it only checks.
                    if inverse != 1:
                        notes.unit, notes.is_unscaled = 1.0, True
                elif inverse != 1 and not notes.is_unscaled:
                    notes.unit = inverse
    stand_ins = [link for link in links if link.is_strict]
    for link in stand_ins:
        link.overflow._found_inf = found_inf
    if overflowed:
        found_inf.fill_(1)
    early = [link.tables[0] for link in stand_ins if link.overflow.is_combined]
    if any(map(is_joint, early)):
        found_inf.copy_(together.largest(early, found_inf.reshape(())))
