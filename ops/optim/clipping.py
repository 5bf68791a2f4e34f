"""The ops that measure, scale and clamp the tables' recorded gradients.

A table may be reached through several tensors, here called routes: the anchors of the modules that
use it, and its optimizer's stand-in. A loop over such tensors must count the table once.
"""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch

from ...comm.job import WORLD, current_job
from ...core.dispatch import apply
from ...core.effects import Effects
from ...core.errors import InvalidArgumentError
from ...core.op_def import OpDef
from ...core.tensor_spec import TensorSpec
from ...core.trait import op_trait
from ...store.catalog import resolve
from ...store.handles import TableHandle
from ..distributed.collective_comm import CollectiveComm
from ..support.effects import RANKS, gradients_of, table_op, writes_gradients
from ..support.tensors import Typed, expect

# Odd, with well-mixed bits: a product's upper half spreads any ids evenly over the ranks.
_SPREAD = 0x2545F4914F6CDD1D


class GradientNorms(OpDef):
    """The norm of each table's gradient; 0 if it has none, or another route has measured it."""

    tables: tuple[str, ...]
    norm_type: float = 2.0
    route: int = 0


class GradientRows(OpDef):
    """A copy of a table's gradient: its distinct ids, and their sums."""

    table: str


class ScaleGradients(OpDef):
    """Multiplies the tables' gradients by a float32 scalar.

    With a route for each table, a factor that has come by another route is not applied again.
    """

    tables: tuple[str, ...]
    routes: tuple[int, ...] = ()


class ClampGradients(OpDef):
    """Clamps each value. Given `owners`, all ranks call it and clamp what their step will apply.

    Each id's gradient then lies with one of those ranks.
    """

    tables: tuple[str, ...]
    low: float | None = None
    high: float | None = None
    owners: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if not (self.low or 0) <= 0 <= (self.high or 0):
            raise InvalidArgumentError(
                f"a table's gradient is 0 for most ids, so its bounds must include 0; got "
                f"{self.low} and {self.high}"
            )


def claim_measurement(handle: TableHandle, route: int) -> bool:
    """Whether the gradient is measured through this route. The first route to ask gets it.

    Routes below 0 are those of clipping, which does not go by what logging has measured.
    """
    return not route or handle.gradient.notes.measured_through.setdefault(route < 0, route) == route


def _norm(handle: TableHandle, op: GradientNorms) -> float:
    with handle.lock:
        gradient = handle.gradient
        if len(gradient) == 0 or not claim_measurement(handle, op.route):
            return 0.0
        norm = float(torch.linalg.vector_norm(torch.from_numpy(gradient.sums), op.norm_type))
        return norm * abs(gradient.true_factor) if np.isfinite(norm) else norm


def _norms(op: GradientNorms) -> tuple[torch.Tensor]:
    norms = [_norm(resolve(table), op) for table in op.tables]
    return (torch.tensor(norms, dtype=torch.float32, device="cpu"),)


def _rows(op: GradientRows) -> tuple[torch.Tensor, torch.Tensor]:
    handle = resolve(op.table)
    with handle.lock:
        gradient = handle.gradient
        sums = torch.from_numpy(gradient.sums) * gradient.true_factor
        return torch.from_numpy(gradient.ids.copy()), sums


def _infer_rows(op: GradientRows) -> tuple[TensorSpec, TensorSpec]:
    sums = TensorSpec((None, resolve(op.table).dim), torch.float32)
    return TensorSpec((None,), torch.int64), sums


def _check_scale(op: ScaleGradients, factor: Typed) -> tuple[()]:
    expect("the factor", factor, torch.float32, ())
    if len(op.routes) not in (0, len(op.tables)):
        raise InvalidArgumentError(f"each of the tables needs a route, got {op.routes!r:.100}")
    return ()


def _scale(op: ScaleGradients, factor: torch.Tensor) -> tuple[()]:
    _check_scale(op, factor)
    value = factor.item()
    routes = op.routes or (0,) * len(op.tables)
    for handle, route in dict.fromkeys(zip(map(resolve, op.tables), routes, strict=True)):
        with handle.lock:
            if not route or _is_new(handle, value, route):
                handle.gradient.scale(value)
    return ()


def _is_new(handle: TableHandle, factor: float, route: int) -> bool:
    counts = handle.gradient.notes.scalings.setdefault(factor, Counter())
    applied = max(counts.values(), default=0)
    counts[route] += 1
    return counts[route] > applied


def _clamp(op: ClampGradients) -> tuple[()]:
    low, high = -math.inf if op.low is None else op.low, math.inf if op.high is None else op.high
    tables = list(dict.fromkeys(op.tables))
    if op.owners:
        for table, (ids, rows) in zip(tables, _own_shares(tables, op.owners), strict=True):
            handle, rows = resolve(table), rows.clamp_(low, high).mul_(_divisor(table))
            with handle.lock:
                handle.gradient.replace(ids.numpy(), rows.numpy())
        return ()
    for handle in map(resolve, tables):
        with handle.lock:
            gradient = handle.gradient
            if len(gradient) and gradient.settle():  # an unusable one stays so, for the step
                unit = gradient.notes.unit
                torch.from_numpy(gradient.sums).clamp_(low / unit, high / unit)
    return ()


(
    op_trait(GradientNorms)
    .table_fields("tables")
    .apply_on_physical_tensor(_norms)
    .infer_output_attrs(lambda op: (TensorSpec((len(op.tables),), torch.float32),))
    .effects(lambda op: Effects(reads=gradients_of(*op.tables)))
    .fallback()
)
(
    op_trait(ScaleGradients)
    .table_fields("tables")
    .apply_on_physical_tensor(_scale)
    .infer_output_attrs(_check_scale)
    .effects(writes_gradients)
    .fallback()
)
table_op(GradientRows, lambda op: Effects(reads=gradients_of(op.table)), _rows, _infer_rows)


class SharedGradientNorm(OpDef):
    """The joint norm of the tables' gradients, or with `each` their own, the same on every rank.

    One op, since how much it exchanges depends on the ids.
    """

    tables: tuple[str, ...]
    norm_type: float = 2.0
    each: bool = False


def _run(op: SharedGradientNorm) -> tuple[torch.Tensor]:
    own = [
        torch.linalg.vector_norm(rows, op.norm_type) if len(rows) else rows.new_zeros(())
        for _, rows in _own_shares(list(op.tables), range(current_job().size))
    ]
    norms = _with_all_ranks("all_gather", torch.stack(own)[None])
    return (torch.linalg.vector_norm(norms, op.norm_type, 0 if op.each else None).reshape(-1),)


def _with_all_ranks(mode: str, x: torch.Tensor) -> torch.Tensor:
    job = current_job()
    result: torch.Tensor = apply(CollectiveComm(mode, WORLD, job.size, job.rank), x)[0]
    return result


def _divisor(table: str) -> float:
    return resolve(table).divisor or current_job().size


def _own_shares(
    tables: list[str], owners: Sequence[int]
) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """For each table, the ids that this rank owns, and the gradient that a step would give them."""
    by_dim: dict[int, list[str]] = {}
    for table in dict.fromkeys(tables):
        by_dim.setdefault(resolve(table).dim, []).append(table)
    shares: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
    for group in by_dim.values():
        shares.update(zip(group, _exchange(group, owners), strict=True))
    return [shares[table] for table in tables]


def _exchange(tables: list[str], among: Sequence[int]) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each id's gradients meet on one rank, so no rank receives much more than it sends."""
    ranks, parts = current_job().size, [apply(GradientRows(table)) for table in tables]
    keys = torch.cat(
        [torch.stack([ids, torch.full_like(ids, n)], 1) for n, (ids, _) in enumerate(parts, 1)]
    )
    rows = torch.cat([sums / _divisor(t) for (_, sums), t in zip(parts, tables, strict=True)])
    choices = (keys[:, 0] * _SPREAD >> 32) % len(among)
    owners, order = torch.tensor(among, device="cpu")[choices].sort(stable=True)
    counts = owners.bincount(minlength=ranks)
    longest = int(_with_all_ranks("all_reduce_max", counts.max()))
    places = owners * longest + torch.arange(len(owners)) - (counts.cumsum(0) - counts)[owners]

    def exchanged(values: torch.Tensor) -> torch.Tensor:
        # The padding belongs to table 0, and the tables count from 1.
        padded = values.new_zeros(ranks * longest, values.shape[1])
        return _with_all_ranks("all_to_all", padded.index_copy_(0, places, values[order]))

    keys, rows = exchanged(keys), exchanged(rows)
    ids, numbers = keys[:, 0].unique(return_inverse=True)
    count = max(len(ids), 1)
    pairs, groups = (keys[:, 1] * count + numbers).unique(return_inverse=True)
    sums = rows.new_zeros(len(pairs), rows.shape[1]).index_add_(0, groups, rows)
    sizes = (pairs // count).bincount(minlength=len(tables) + 1).tolist()
    return list(zip(ids[pairs % count].split(sizes), sums.split(sizes), strict=True))[1:]


def _infer_norm(op: SharedGradientNorm) -> tuple[TensorSpec]:
    return (TensorSpec((len(op.tables) if op.each else 1,), torch.float32),)


def _clamp_effects(op: ClampGradients) -> Effects:
    return Effects(writes=[*gradients_of(*op.tables), *[RANKS] * bool(op.owners)])


(
    op_trait(SharedGradientNorm)
    .table_fields("tables")
    .apply_on_physical_tensor(_run)
    .infer_output_attrs(_infer_norm)
    .effects(lambda op: Effects(reads=gradients_of(*op.tables), writes=[RANKS]))
    .fallback()
)
(
    op_trait(ClampGradients)
    .table_fields("tables")
    .apply_on_physical_tensor(_clamp)
    .infer_output_attrs(lambda op: ())
    .effects(_clamp_effects)
    .fallback()
)
