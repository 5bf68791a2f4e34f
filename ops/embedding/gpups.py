"""`PullGpupsSparse` and `PushGpupsSparse`: many feature slots, with one call for each table."""

import itertools
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from ...core.dispatch import apply, is_recording
from ...core.effects import Effects
from ...core.errors import GradientError, InvalidArgumentError
from ...core.tensor_spec import TensorSpec
from ...core.torch_private.fake_tensors import active_fake_mode
from ...core.torch_private.training import compile_context
from ...core.trait import Values, op_trait
from ...store.backend import StepPlan, TableBackend
from ...store.gradients import GradientBuffer, Gradients, merged
from ...store.handles import TableHandle, TableReference
from ...store.local.updates import apply_updates
from ...store.table_set import TableSet
from ..support.effects import ANY_COMMIT, reads_rows, rows_of
from ..support.pooling import pool_each
from ..support.tensors import Typed, expect, on_host
from .gpups_slots import (
    SlotOp,
    check_one_per_slot,
    joined_ids,
    offer_to_torch,
    rows_spec,
    slots_by_table,
    split_rows,
)

# One for all pulls: it is never given a gradient, so it holds no state.
_ANCHOR = torch.empty(0, dtype=torch.float32, device="cpu", requires_grad=True)


class PushGpupsSparse(SlotOp):
    """Takes every slot's ids, then every slot's gradient, and gives copies of the gradients.

    Runs each table's optimizer once. Id 0 gets no update.

    Args:
        tables: The `w` of `pull_gpups_sparse`, by name.
        size, is_sparse, is_distributed: As there.
    """


def _checked_push(op: PushGpupsSparse, inputs: Sequence[Typed]) -> list[TableHandle]:
    count = next((n for n, each in enumerate(inputs) if each.dtype.is_floating_point), len(inputs))
    ids, grads = inputs[:count], inputs[count:]
    handles = op.checked(ids)
    check_one_per_slot("out_grads", len(grads), count)
    for slot, (own, grad) in enumerate(zip(ids, grads, strict=True)):
        spec = rows_spec(own, op.size[slot])
        is_open = spec.is_open or any(size is ... for size in tuple[Any, ...](grad.shape))
        expect(f"the gradient of slot {slot}", grad, spec.dtype, None if is_open else spec.shape)
    return handles


def _infer_push(op: PushGpupsSparse, *inputs: TensorSpec) -> tuple[TensorSpec, ...]:
    ids = inputs[: len(_checked_push(op, inputs))]
    return tuple(map(rows_spec, ids, op.size))


def _push(op: PushGpupsSparse, *inputs: torch.Tensor) -> list[torch.Tensor]:
    handles = _checked_push(op, inputs)
    ids, grads = inputs[: len(handles)], inputs[len(handles) :]
    outputs: dict[int, torch.Tensor] = {}
    with ExitStack() as buffers:
        sums: list[tuple[TableBackend, GradientBuffer]] = []
        for handle, slots in slots_by_table(handles).items():
            table, bags = handle.settled(), joined_ids(ids, slots)
            with on_host(*(grads[slot] for slot in slots)) as arrays:
                rows = np.concatenate([each.reshape(-1, 1, table.dim) for each in arrays])
            if all(ids[slot].is_cpu for slot in slots):
                outputs |= split_rows(rows, ids, slots)
            else:
                outputs |= {s: grads[s].detach().to(ids[s].device, copy=True) for s in slots}
            gradient = buffers.enter_context(merged(bags.ids[:0], rows[:0], table.is_counted))
            Gradients([gradient]).add(bags, rows)
            if not gradient.settle():
                _refuse(table.name, gradient, {s: (ids[s].cpu(), grads[s].cpu()) for s in slots})
            if len(gradient):
                sums.append((table, gradient))
        _update(sums)
    return [outputs[slot] for slot in range(len(ids))]


def _refuse(table: str, gradient: GradientBuffer, slots: dict[int, Any]) -> None:
    try:
        gradient.require_finite(table)
    except GradientError as error:
        # With none to blame, finite gradients were too large or added up to too much.
        blamed = [s for s, (ids, grad) in slots.items() if (~grad.isfinite() & (ids != 0)).any()]
        where = ", ".join(f"slot {slot}" for slot in blamed or slots)
        raise GradientError(f"{where:.200}: {error}") from error


def _update(sums: Sequence[tuple[TableBackend, GradientBuffer]]) -> None:
    plan = StepPlan()
    for table, gradient in sums:
        table.add_to_step(plan, gradient)
    apply_updates([(table, gradient, None) for table, gradient in plan.local])
    for table, gradient in itertools.chain(*plan.served.values()):
        table.update(gradient.ids, gradient.sums, None, gradient.occurrences)


def _push_effects(op: PushGpupsSparse) -> Effects:
    return Effects(reads=[ANY_COMMIT], writes=rows_of(*op.named_tables()))


(
    op_trait(PushGpupsSparse)
    .table_fields("tables")
    .apply_on_physical_tensor(_push)
    .infer_output_attrs(_infer_push)
    .effects(_push_effects)
    .older_names(
        "push_gpups_sparse",
        inputs=["Ids", "Out@GRAD"],
        outputs=["Out@GRAD"],
        fields={"W": "tables"},
    )
    .fallback()
)
offer_to_torch(PushGpupsSparse, "push_gpups_sparse", "*ids", "*out_grads")


class PullGpupsSparse(SlotOp):
    """Each slot's int64 [..., 1] to float32 [..., size]. Id 0 reads zeros. Backward pushes.

    Args:
        tables: The `w` of `pull_gpups_sparse`, by name.
        size, is_sparse, is_distributed: As there.
    """


class AnchoredPullGpupsSparse(SlotOp):
    """What a pull lowers to: it takes an empty anchor, through which autograd reaches it, first."""


def _infer_pull(op: SlotOp, *ids: TensorSpec) -> list[TensorSpec]:
    return [rows_spec(own, handle.dim) for own, handle in zip(ids, op.checked(ids), strict=True)]


def _lower(op: PullGpupsSparse, *ids: Any) -> Values:
    handles, anchor = op.checked(ids), _ANCHOR
    if type(ids[0]) is torch.Tensor and not is_recording():
        # By reference, since the current store may be another by the time of backward.
        tables: tuple[str, ...] = tuple(map(TableReference, handles))
    else:
        tables = op.named_tables()
    if active_fake_mode() is not None:
        _refuse_compiled_training()
        anchor = torch.empty(0, device="cpu")  # torch's tracers take no real tensor
    anchored = AnchoredPullGpupsSparse(tables, op.size, op.is_sparse, op.is_distributed)
    return apply(anchored, anchor, *ids)


def _refuse_compiled_training() -> None:
    # Not `is_compiling()`, which in torch 2.11 is false while dynamo runs an op on fake tensors.
    is_compiling = compile_context() is not None
    if torch.is_grad_enabled() and is_compiling and not torch.compiler.is_exporting():
        raise InvalidArgumentError(
            "torch.compile would drop the push of torch.ops.sparseloom.pull_gpups_sparse; "
            "call sparseloom.pull_gpups_sparse instead, or run under torch.no_grad()"
        )


def _infer_anchored(op: SlotOp, anchor: TensorSpec, *ids: TensorSpec) -> list[TensorSpec]:
    expect("the anchor", anchor, anchor.dtype, (0,))
    return _infer_pull(op, *ids)


def _pull(op: SlotOp, anchor: torch.Tensor, *ids: torch.Tensor) -> list[torch.Tensor]:
    grouped = slots_by_table(op.checked(ids))
    # Slots on several devices are pooled on the host, and each gets its part from there.
    beside = ids[0] if len({own.device for own in ids}) == 1 else _ANCHOR
    requests = [
        (beside, TableSet([handle]), joined_ids(ids, slots), False)
        for handle, slots in grouped.items()
    ]
    outputs: dict[int, torch.Tensor] = {}
    for slots, rows in zip(grouped.values(), pool_each(requests), strict=True):
        outputs |= split_rows(rows.numpy() if rows.is_cpu else rows, ids, slots)
    return [outputs[slot] for slot in range(len(ids))]


def _backward(op: SlotOp, inputs: Values, outputs: Values, grads: Values) -> Sequence[None]:
    anchor, *ids = inputs
    if anchor is not None:
        apply(PushGpupsSparse(op.tables, op.size, op.is_sparse, op.is_distributed), *ids, *grads)
    return [None] * len(inputs)


(
    op_trait(PullGpupsSparse)
    .table_fields("tables")
    .apply_on_var_node(_lower)
    .infer_output_attrs(_infer_pull)
    .older_names("pull_gpups_sparse", inputs=["Ids"], outputs=["Out"], fields={"W": "tables"})
    .fallback()
)
(
    op_trait(AnchoredPullGpupsSparse)
    .table_fields("tables")
    .apply_on_physical_tensor(_pull)
    .infer_output_attrs(_infer_anchored)
    .backward(_backward, saves=lambda op, inputs, outputs: inputs[1:], anchored=True)
    .effects(lambda op: reads_rows(*op.named_tables()))
    .fallback()
)
offer_to_torch(PullGpupsSparse, "pull_gpups_sparse", "*ids")
