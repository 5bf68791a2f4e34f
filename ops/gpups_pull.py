"""`PullGpupsSparse`: the rows of many slots, with one lookup for each table."""

from collections.abc import Sequence
from typing import Any

import torch

from ..core.device.driver import is_staged
from ..core.dispatch import apply, is_recording
from ..core.errors import InvalidArgumentError
from ..core.tensor_spec import TensorSpec
from ..core.trait import Values, op_trait
from ..store.handles import TableReference
from ..store.lookups import pool_together
from .device_pooling import pool_on_device
from .gpups_push import PushGpupsSparse
from .gpups_signature import offer_to_torch
from .gpups_slots import SlotOp, joined_ids, rows_spec, slots_by_table, split_rows
from .resources import reads_rows
from .tensors import expect

# One for all pulls: it is never given a gradient, so it holds no state.
_ANCHOR = torch.empty(0, dtype=torch.float32, device="cpu", requires_grad=True)


class PullGpupsSparse(SlotOp):
    """Each slot's int64 [..., 1] to float32 [..., size]. Id 0 reads zeros. Backward pushes."""


class AnchoredPullGpupsSparse(SlotOp):
    """What a pull lowers to: it takes an empty anchor, through which autograd reaches it, first."""


def _infer(op: SlotOp, *ids: TensorSpec) -> list[TensorSpec]:
    return [rows_spec(own, handle.dim) for own, handle in zip(ids, op.checked(ids), strict=True)]


def _lower(op: PullGpupsSparse, *ids: Any) -> Values:
    handles, anchor = op.checked(ids), _ANCHOR
    if type(ids[0]) is torch.Tensor and not is_recording():
        # By reference, since the current store may be another by the time of backward.
        tables: tuple[str, ...] = tuple(map(TableReference, handles))
    else:
        tables = op.named_tables()
    if torch._guards.active_fake_mode() is not None:
        _refuse_compiled_training()
        anchor = torch.empty(0, device="cpu")  # torch's tracers take no real tensor
    anchored = AnchoredPullGpupsSparse(tables, op.size, op.is_sparse, op.is_distributed)
    return apply(anchored, anchor, *ids)


def _refuse_compiled_training() -> None:
    # Not `is_compiling()`, which in torch 2.11 is false while dynamo runs an op on fake tensors.
    is_compiling = torch._guards.CompileContext.try_get() is not None
    if torch.is_grad_enabled() and is_compiling and not torch.compiler.is_exporting():
        raise InvalidArgumentError(
            "torch.compile would drop the push of torch.ops.sparseloom.pull_gpups_sparse; "
            "call sparseloom.pull_gpups_sparse instead, or run under torch.no_grad()"
        )


def _infer_anchored(op: SlotOp, anchor: TensorSpec, *ids: TensorSpec) -> list[TensorSpec]:
    expect("the anchor", anchor, anchor.dtype, (0,))
    return _infer(op, *ids)


def _run(op: SlotOp, anchor: torch.Tensor, *ids: torch.Tensor) -> list[torch.Tensor]:
    grouped = slots_by_table(op.checked(ids))
    outputs: dict[int, torch.Tensor] = {}
    device = ids[0].device
    if is_staged(device) and all(own.device == device for own in ids):
        for handle, slots in grouped.items():
            (joined,) = pool_on_device([handle], joined_ids(ids, slots), device)
            for slot, part in zip(
                slots, joined.split([ids[s].numel() for s in slots]), strict=True
            ):
                outputs[slot] = part.view(*ids[slot].shape[:-1], handle.dim)
    else:
        requests = [([handle.table], joined_ids(ids, slots)) for handle, slots in grouped.items()]
        for slots, rows in zip(grouped.values(), pool_together(requests), strict=True):
            outputs |= split_rows(rows, ids, slots)
    return [outputs[slot] for slot in range(len(ids))]


def _backward(op: SlotOp, inputs: Values, outputs: Values, grads: Values) -> Sequence[None]:
    anchor, *ids = inputs
    if anchor is not None:
        apply(PushGpupsSparse(op.tables, op.size, op.is_sparse, op.is_distributed), *ids, *grads)
    return [None] * len(inputs)


(
    op_trait(PullGpupsSparse)
    .apply_on_var_node(_lower)
    .infer_output_attrs(_infer)
    .older_names("pull_gpups_sparse", inputs=["Ids"], outputs=["Out"], fields={"W": "tables"})
    .fallback()
)
(
    op_trait(AnchoredPullGpupsSparse)
    .apply_on_physical_tensor(_run)
    .infer_output_attrs(_infer_anchored)
    .backward(_backward, saves=lambda op, inputs, outputs: inputs[1:], anchored=True)
    .effects(lambda op: reads_rows(*op.named_tables()))
    .fallback()
)
offer_to_torch(PullGpupsSparse, "pull_gpups_sparse", "*ids")
