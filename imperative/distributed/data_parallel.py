"""Keeps the dense weights of all ranks equal."""

from collections.abc import Iterable, Iterator

import torch

from ...core.dispatch import apply, is_recording
from ...core.errors import InvalidArgumentError
from ...core.tensor_spec import TensorSpec
from ...ops.aten.guards import RequireZeros
from ..gradients.overflow import has_unshared_overflow, note_overflow_anywhere
from ..nn.table_module import tables_in
from .agreement import require_same
from .collectives import all_reduce_mean, broadcast
from .membership import Group, get_rank, get_world_size, job_of_all_ranks
from .shared_tables import share_tables

# Small tensors are sent together, in buckets, so that the whole model is never copied.
_BUCKET_BYTES = 16 << 20


def _buckets(tensors: Iterable[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    kinds: dict[tuple[torch.dtype, torch.device], list[torch.Tensor]] = {}
    for tensor in tensors:
        if tensor.numel():
            kinds.setdefault((tensor.dtype, tensor.device), []).append(tensor)
    for kind in kinds.values():
        bucket: list[torch.Tensor] = []
        size = 0
        for tensor in kind:
            if bucket and size + tensor.nbytes > _BUCKET_BYTES:
                yield bucket
                bucket, size = [], 0
            bucket.append(tensor)
            size += tensor.nbytes
        yield bucket


def _overwrite(tensor: torch.Tensor, values: torch.Tensor) -> None:
    # An expanded buffer stores each value once, and torch refuses to write it many times.
    stored = tuple(slice(None if stride else 1) for stride in tensor.stride())
    tensor[stored].copy_(values[stored])


def _check_module(module: torch.nn.Module) -> None:
    if not isinstance(module, torch.nn.Module):
        raise InvalidArgumentError(f"expected the model itself, got {type(module).__name__}")


@torch.no_grad()
def broadcast_parameters(module: torch.nn.Module, group: Group | None = None) -> None:
    """Gives every rank the first rank's parameters and buffers.

    Args:
        module: The model, built alike on every rank.
        group: The ranks that make this call. By default all, which then share its tables too.

    Raises:
        InvalidArgumentError: `module` is no `torch.nn.Module`, or has lazy parameters.
        CollectiveMismatchError: The ranks' models differ in names, shapes or dtypes.
        PeerLostError: A rank has died or left, or did not come in time.
    """
    _check_module(module)
    if group is None:
        job_of_all_ranks()
        share_tables({table: use.path for table, use in tables_in(module).items()})
    if get_world_size(group) == 1:
        return
    named = {**dict(module.named_parameters()), **dict(module.named_buffers())}
    if any(map(torch.nn.parameter.is_lazy, named.values())):
        raise InvalidArgumentError("the model has lazy parameters; run it once to create them")
    specs = [f"{name} {TensorSpec(each.shape, each.dtype)}" for name, each in named.items()]
    require_same("the model", specs, group)
    is_root = get_rank(group) == 0
    for bucket in _buckets(named.values()):
        flat = broadcast(torch.cat([each.flatten() for each in bucket]) if is_root else None, group)
        if not is_root:
            for each, part in zip(bucket, flat.split([t.numel() for t in bucket]), strict=True):
                _overwrite(each, part.view_as(each))


@torch.no_grad()
def average_gradients(module: torch.nn.Module, group: Group | None = None) -> None:
    """Replaces each dense gradient by its mean over the ranks. Call it before `step()`.

    A missing gradient counts as zero, and stays missing only if it is on every rank.

    Args:
        module: The model, after its backward pass.
        group: The ranks that make this call. By default all.

    Raises:
        InvalidArgumentError: `module` is no `torch.nn.Module`, or has a sparse gradient.
        CollectiveMismatchError: The ranks' models differ in size.
        PeerLostError: A rank has died or left, or did not come in time.
    """
    _check_module(module)
    if get_world_size(group) == 1:
        return
    is_eager = not is_recording()
    for bucket in _buckets(each for each in module.parameters() if each.requires_grad):
        if any(each.grad is not None and each.grad.is_sparse for each in bucket):
            raise InvalidArgumentError(
                "a parameter has a sparse gradient; use a sparseloom Embedding, or sparse=False"
            )
        parts = [torch.zeros_like(each) if each.grad is None else each.grad for each in bucket]
        present = [each.grad is not None for each in bucket]
        flags = bucket[0].new_tensor([*present, is_eager and has_unshared_overflow()])
        flat = torch.cat([*(part.flatten() for part in parts), flags])
        # A sum of half-precision gradients can overflow where their mean does not.
        flat = all_reduce_mean(flat.to(torch.promote_types(flat.dtype, torch.float32)), group)
        *means, anywhere, overflow = flat.split([*(t.numel() for t in bucket), len(bucket), 1])
        if is_eager:
            note_overflow_anywhere(overflow)
        used = _used_anywhere(present, anywhere)
        for each, part, mean, is_used in zip(bucket, parts, means, used, strict=True):
            if is_used:
                each.grad = part.copy_(mean.view_as(part))


def _used_anywhere(here: list[bool], anywhere: torch.Tensor) -> list[bool]:
    if all(here):
        return here
    if not is_recording():
        return [bool(share) for share in anywhere.tolist()]
    message = (
        "a parameter that this rank's traced step does not use has a gradient on another rank; "
        "use it on all ranks, if only times zero, or run the step eagerly"
    )
    apply(RequireZeros(message), anywhere * anywhere.new_tensor([not each for each in here]))
    return here
