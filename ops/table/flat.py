"""The flat ops: a lookup and a timed update of one table, and the pinning of their buffer."""

import threading
import time
from typing import Any

import torch

from ...core.checks import check_int
from ...core.device.driver import has_gpu, is_staged
from ...core.device.gpu import gpu_of
from ...core.device.pinned import pin
from ...core.dispatch import emit
from ...core.effects import Effects
from ...core.errors import InvalidArgumentError
from ...core.limits import MAX_DIM
from ...core.native.arrays import Floats, Words
from ...core.op_def import OpDef
from ...core.tensor_spec import TensorSpec
from ...core.trait import Values, op_trait
from ...store.backend import TableBackend
from ...store.catalog import current_catalog, resolve
from ...store.handles import TableHandle
from ..support.effects import reads_rows, table_op, writes_table
from ..support.pooling import lookup_beside
from ..support.tensors import Staging, Typed, check_ids, expect, to_array

_PHASES = (
    "total",
    "keys_stage",
    "grads_stage",
    "stage_wait",
    "shm_call",
    "slot_acquire",
    "copy_enqueue",
    "wait",
    "server_queue_wait",
    "server_backend",
)
_last = threading.local()


class LocalLookupFlat(OpDef):
    """Takes int64 keys `[n]`, and gives float32 `[n, embedding_dim]`.

    Args:
        embedding_dim, table: As for `local_lookup_flat`.
    """

    embedding_dim: int
    table: str | None = None


def _handle(op: LocalLookupFlat) -> TableHandle:
    dim = check_int("embedding_dim", op.embedding_dim, 1, MAX_DIM)
    handle = current_catalog().only_table_of_dim(dim) if op.table is None else resolve(op.table)
    if handle.dim != dim:
        raise InvalidArgumentError(
            f"table {handle.name!r} has dim {handle.dim}, but embedding_dim is {dim}"
        )
    return handle


def _checked_lookup(op: LocalLookupFlat, keys: Typed) -> TableHandle:
    expect("keys", keys, torch.int64, ("n",))
    return _handle(op)


def _lookup(op: LocalLookupFlat, keys: torch.Tensor) -> tuple[torch.Tensor]:
    return (lookup_beside(_checked_lookup(op, keys), keys),)


def _infer_lookup(op: LocalLookupFlat, keys: TensorSpec) -> tuple[TensorSpec]:
    return (TensorSpec((*keys.shape, _checked_lookup(op, keys).dim), torch.float32, keys.device),)


def _lower_lookup(op: LocalLookupFlat, keys: Any) -> Values:
    """A node names its table, or files and exports would not know that it has one."""
    named = LocalLookupFlat(op.embedding_dim, _handle(op).name) if op.table is None else op
    return emit(named, keys)


(
    table_op(LocalLookupFlat, lambda op: reads_rows(_handle(op).key), _lookup, _infer_lookup)
    .apply_on_var_node(_lower_lookup)
    .torch_op("local_lookup_flat", "keys", "embedding_dim", "table")
)


class WarmupLocalLookupFlatCudaRegion(OpDef):
    """Gives a bool scalar: whether the current store has a region, and it is pinned."""


def _pin_region() -> bool:
    return has_gpu() and current_catalog().pin_region(lambda *what: pin(gpu_of().driver, *what))


(
    op_trait(WarmupLocalLookupFlatCudaRegion)
    .apply_on_physical_tensor(lambda op: (torch.tensor(_pin_region(), device="cpu"),))
    .infer_output_attrs(lambda op: (TensorSpec((), torch.bool),))
    .effects(lambda op: Effects(writes=["payload region"]))
    .torch_op("warmup_local_lookup_flat_cuda_region")
    .fallback()
)


class LocalUpdateFlat(OpDef):
    """Takes contiguous int64 keys [n] and float32 gradients [n, dim].

    Args:
        table: A table's name in the current store.
    """

    table: str


def last_update_profile() -> dict[str, float]:
    """Time this thread's last flat update.

    Returns:
        The milliseconds of each phase; 0 for one that did not take place.
    """
    seconds = getattr(_last, "seconds", {})
    return {phase: 1000 * seconds.get(phase, 0.0) for phase in _PHASES}


def _checked_update(op: LocalUpdateFlat, keys: Typed, grads: Typed) -> TableHandle:
    handle = resolve(op.table)
    expect("keys", keys, torch.int64, ("n",))
    expect(f"grads for table {handle.name!r}", grads, torch.float32, (*keys.shape, handle.dim))
    return handle


def _update(op: LocalUpdateFlat, keys: torch.Tensor, grads: torch.Tensor) -> tuple[()]:
    start = time.perf_counter()
    table = _checked_update(op, keys, grads).settled()
    if not table.is_on_this_host:
        raise InvalidArgumentError(
            f"local_update_flat needs an embedded or shared-memory store, and table {table.name!r} "
            "is reached over TCP; use its update()"
        )
    for name, tensor in (("keys", keys), ("grads", grads)):
        if tensor.layout == torch.strided and not tensor.is_contiguous():
            raise InvalidArgumentError(
                f"{name} must be contiguous, got strides {tensor.stride()}; call .contiguous()"
            )
    if keys.numel() == 0:
        return ()
    check_ids(keys)
    phases: dict[str, float] = {}
    if keys.is_cpu and grads.is_cpu:
        checked = time.perf_counter()
        ids = to_array(keys)
        keys_staged = time.perf_counter()
        gradients = to_array(grads)
        phases.update(
            keys_stage=keys_staged - checked, grads_stage=time.perf_counter() - keys_staged
        )
        phases |= table.update(ids, gradients)
    elif not _update_in_region(table, keys, grads, phases):
        with Staging() as staging:
            phases |= table.update(*_stage(staging, keys, grads, None, None, phases))
    _last.seconds = {"total": time.perf_counter() - start, **phases}
    return ()


def _stage(
    staging: Staging,
    keys: torch.Tensor,
    grads: torch.Tensor,
    ids: Words | None,
    gradients: Floats | None,
    phases: dict[str, float],
) -> tuple[Words, Floats]:
    """From one device both are copied, and waited for once; from two, one after the other."""
    start = time.perf_counter()
    ids = staging.start(keys, ids)
    if keys.device != grads.device:
        staging.wait()
    keys_staged = time.perf_counter()
    gradients = staging.start(grads, gradients)
    grads_staged = time.perf_counter()
    staging.wait()
    phases.update(
        keys_stage=keys_staged - start,
        grads_stage=grads_staged - keys_staged,
        stage_wait=time.perf_counter() - grads_staged,
    )
    return ids, gradients


def _update_in_region(
    table: TableBackend, keys: torch.Tensor, grads: torch.Tensor, phases: dict[str, float]
) -> bool:
    """Copy straight into the server's pinned region, if there is one and they fit."""
    if not is_staged(grads.device):
        return False

    def fill(ids: Words, gradients: Floats) -> None:
        with Staging() as staging:
            staged, _ = _stage(staging, keys, grads, ids, gradients, phases)
            if staged is not ids:
                ids[:] = staged

    sent = table.update_in_region(len(keys), fill)
    phases |= sent or {}
    return sent is not None


def _infer_update(op: LocalUpdateFlat, keys: TensorSpec, grads: TensorSpec) -> tuple[()]:
    _checked_update(op, keys, grads)
    return ()


table_op(LocalUpdateFlat, writes_table, _update, _infer_update).torch_op(
    "local_update_flat", "table", "keys", "grads", returns="()"
)
