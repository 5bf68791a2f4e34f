"""What connects one anchor or stand-in with the gradients of its tables."""

import itertools
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from ...comm.job import joined_job
from ...core.dispatch import apply, is_recording
from ...core.errors import InvalidArgumentError
from ...core.torch_private.autograd import HAS_VERSIONS, version_of
from ...ops.optim.clipping import (
    ClampGradients,
    GradientNorms,
    GradientRows,
    ScaleGradients,
    claim_measurement,
)
from ...ops.optim.sparse_step import DiscardGradients
from ..distributed.sharded_tensors import gathered
from ..table import Table, references
from . import together
from .callers import CLIPPERS, PROGRAMS, Caller

_routes = itertools.count(1)


def is_joint(table: Table) -> bool:
    """Whether this rank holds only a part of the gradient that the table's next step will apply."""
    job, handle = joined_job(), table._handle
    return job is not None and job.size > 1 and handle.is_served and handle.divisor is not None


class Link:
    """What cannot be done to the tables raises through a stand-in, which `is_strict`.

    Through an anchor it only warns, and is done to the empty tensor, since programs loop over
    `model.parameters()` for ends that concern only the dense weights.
    """

    def __init__(
        self, tables: tuple[Table, ...], is_strict: bool, is_sharded: bool = False
    ) -> None:
        self.is_sharded = is_sharded  # by FSDP, under which every norm needs all ranks
        self.tables, self.is_strict, self.route = tables, is_strict, next(_routes)
        # As of the latest use of `.grad`: who it was, and the anchor's own empty gradient.
        self.caller = Caller.PROGRAM
        self.own: torch.Tensor | None = None
        # Of a stand-in: its optimizer's record of what `GradScaler` has found.
        self.overflow: Any = None
        # The program updates the dense weights itself, so its edits of `.grad` are meant for those.
        self.updates_by_hand = False
        # What it has done to the tables since the last backward pass, until that was known.
        self._by_hand: tuple[Any, float] = None, 1.0
        self._used: tuple[torch.Tensor, int] | None = None
        self._discard = DiscardGradients(references(tables))

    def may_have_gradient(self, anchor: torch.Tensor) -> bool:
        """Ranks must agree on this, and a graph must not depend on it."""
        if anchor.requires_grad and (is_recording() or any(map(is_joint, self.tables))):
            return True
        return any(table._handle.has_gradient for table in self.tables)

    def note_use(self, own: torch.Tensor | None) -> None:
        """A dense update has read the gradient. The next backward pass changes its version."""
        if own is not None and HAS_VERSIONS and not own.is_inference():
            self._used = own, version_of(own)

    def note_update_by_hand(self) -> None:
        if self.updates_by_hand or self.is_strict:
            return
        self.updates_by_hand, (own, factor) = True, self._by_hand
        if own is self.own and factor not in (0, 1):
            apply(ScaleGradients(references(self.tables)), torch.tensor(1 / factor, device="cpu"))
        if own is self.own and own is not None and factor == 0:
            warnings.warn(
                "this loop clears a gradient before it updates the weight with it, and so has "
                "cleared the tables' for this step. From now on it leaves them alone",
                RuntimeWarning,
                stacklevel=5,
            )

    def note_by_hand(self, factor: Any) -> None:
        if self.caller in PROGRAMS and isinstance(factor, (int, float)):
            own, before = self._by_hand
            self._by_hand = self.own, factor * (before if own is self.own else 1)

    def clear(self) -> None:
        # A loop that updates the dense weights and clears as it goes, with the sparse step to come.
        used, own = self._used, self.own
        was_used = used is not None and used[0] is own and used[1] == version_of(own)
        if self.caller in PROGRAMS and (was_used or self.updates_by_hand):
            return
        self._by_hand = None, 1.0
        self.note_by_hand(0.0)
        apply(self._discard)

    def fall_short(self, what: str, remedy: str) -> None:
        names = f"{[table.name for table in self.tables]!r:.200}"
        if self.is_strict:
            raise InvalidArgumentError(f"{what} cannot reach the table {names}; {remedy}")
        warnings.warn(f"{what} leaves out the tables {names}; {remedy}", RuntimeWarning, 5)

    def reachable(self, what: str, is_change: bool = True) -> Sequence[Table]:
        """The tables that this call is meant for. In a job, one rank may be logging alone, or the
        program averaging the dense gradients itself."""
        joint = [table for table in self.tables if is_joint(table)]
        if is_change and self.updates_by_hand and self.caller in PROGRAMS:
            remedy = "since this program updates its weights by hand. Use sl.clip_grad_norm_"
            self.fall_short(what, remedy + ", or scale the loss")
            return ()
        if self.is_strict or not joint:
            return self.tables
        is_on_all_ranks = self.caller in CLIPPERS or self.is_sharded
        if is_on_all_ranks and all(table._handle.is_synchronous for table in joint):
            return self.tables
        self.fall_short(
            f"in a job, {what} through the model's parameters",
            "their step averages them by itself. To clip or measure them, call on every rank "
            "sl.clip_grad_norm_, or use the sparse optimizer's param_groups",
        )
        return ()

    def values(self, may_be_part: bool) -> torch.Tensor | None:
        """A flat copy of the gradients of the ids that have one. None if ranks share them."""
        if not may_be_part and any(map(is_joint, self.tables)):
            return None
        route = 0 if self.is_strict else self.route
        counted = [table for table in self.tables if claim_measurement(table._handle, route)]
        parts = [apply(GradientRows(table._reference))[1].flatten() for table in counted]
        return torch.cat(parts) if any(map(len, parts)) else torch.zeros(1, device="cpu")


def norms(links: Sequence[Link], norm_type: float, is_alone: bool) -> list[torch.Tensor]:
    """One for each link, with each table in only one. `is_alone` may be one turn of a loop."""
    owners: dict[Table, Link] = {}
    for link in links:
        for table in link.reachable("a norm", is_change=False):
            owners.setdefault(table, link)
    route = links[0].route if is_alone and not links[0].is_strict else 0
    route *= -1 if links[0].caller in CLIPPERS else 1
    joint = [table for table in owners if is_joint(table)]
    local = [table for table in owners if not is_joint(table)]
    found: dict[Table, torch.Tensor] = {}
    if joint:
        shared = together.norms(joint, norm_type, each=True)
        for table, norm in zip(joint, shared.unbind(), strict=True):
            found[table] = norm if claim_measurement(table._handle, route) else norm * 0
    if local:
        (own,) = apply(GradientNorms(references(local), norm_type, route))
        found.update(zip(local, own.unbind(), strict=True))
    results = []
    for link in links:
        parts = [found.pop(table) for table in link.tables if table in found]
        parts = parts or [torch.zeros((), dtype=torch.float32, device="cpu")]
        joined = parts[0] if len(parts) == 1 else torch.stack(parts).norm(norm_type)
        results.append(joined)
    return results


def clear(links: Sequence[Link]) -> None:
    for link in links:
        link.clear()


def scale(links: Sequence[Link], factor: Any) -> None:
    pairs = [(table, link.route) for link in links for table in link.reachable("scaling")]
    for link in links:
        link.note_by_hand(factor)
    if not isinstance(factor, torch.Tensor):
        factor = torch.tensor(float(factor), device="cpu")
    factor = gathered(factor)
    if pairs:
        tables, routes = zip(*pairs, strict=True)
        apply(ScaleGradients(references(tables), routes), factor.detach().reshape(()).float())


def clamp(links: Sequence[Link], low: float | None, high: float | None) -> None:
    tables = dict.fromkeys(table for link in links for table in link.reachable("clamping"))
    if joint := [table for table in tables if is_joint(table)]:
        together.clamp(joint, low, high)
    if local := [table for table in tables if not is_joint(table)]:
        apply(ClampGradients(references(local), low, high))
