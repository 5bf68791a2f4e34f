"""`GroupBarrier`, and what all ops between ranks share: finding the group and making a call."""

from collections.abc import Sequence
from typing import Any

import torch

from ...comm.collectives.calls import Call
from ...comm.collectives.communicator import Communicator
from ...comm.collectives.modes import BARRIER, MODES
from ...comm.hosts import format_address
from ...comm.job import WORLD, Job, current_job, external_group, joined_job
from ...core.effects import Effects
from ...core.errors import InvalidArgumentError
from ...core.op_def import OpDef
from ...core.tensor_spec import Size, TensorSpec
from ...core.trait import op_trait
from ..support.effects import RANKS
from ..support.tensors import check_has_data


def group_effects(key: str) -> Effects:
    return Effects(writes=(f"group:{key}", RANKS))


def check_comp_node(comp_node: str) -> None:
    """Checked before the exchange, so that a misspelt device does not lose its result."""
    TensorSpec((), torch.float32, comp_node or "cpu")


def group_in(job: Job, key: str) -> Communicator:
    if key not in job.groups:
        raise InvalidArgumentError(
            f"this rank is in no group {key!r}; its groups are {list(job.groups)}. "
            "A group ends when it is dropped, so keep what new_group() returned"
        )
    return job.groups[key]


def communicator_of(op: Any) -> Communicator:
    job = joined_job()
    ours = job is not None and (op.addr, op.port) == (job.host, job.port) and op.key in job.groups
    if op.addr and not ours:
        address = format_address(op.addr, op.port)
        group = external_group(address, op.key, op.nr_devices, op.rank, op.backend)
    else:
        job = job or current_job()
        group = group_in(job, op.key)
        if op.backend not in ("auto", job.backend):
            raise InvalidArgumentError(
                f"the op asks for backend {op.backend!r}, but init() chose {job.backend!r}"
            )
    if op.nr_devices != group.size or op.rank not in (-1, group.rank):
        raise InvalidArgumentError(
            f"the op is for rank {op.rank} of {op.nr_devices}, but in the group {op.key!r} this "
            f"process is rank {group.rank} of {group.size}"
        )
    return group


def _described_input(sends: bool, inputs: Sequence[Any]) -> Any:
    """The input, unless it is absent or is an empty tensor that only carries the gradient."""
    if len(inputs) > 1 or (sends and not inputs):
        raise InvalidArgumentError(f"a rank that sends passes one tensor, got {len(inputs)}")
    return inputs[0] if sends or (inputs and tuple(inputs[0].shape) != (0,)) else None


def expected_input(
    sends: bool,
    inputs: Sequence[TensorSpec],
    dtype: torch.dtype | None,
    shape: tuple[Size, ...] | None,
    comp_node: str,
) -> TensorSpec:
    """The senders' input, as far as this rank knows it, on the output's device."""
    x = _described_input(sends, inputs)
    device = comp_node or (inputs[0].device if inputs else "cpu")
    if x is not None:
        return TensorSpec(x.shape, x.dtype, device)
    if dtype is None:
        raise InvalidArgumentError("in a graph, a rank that only receives must give the op a dtype")
    return TensorSpec((...,) if shape is None else shape, dtype, device)


def exchange(
    group: Communicator,
    call: Call,
    inputs: Sequence[torch.Tensor],
    dtype: torch.dtype | None = None,
    shape: tuple[Size, ...] | None = None,
    comp_node: str = "",
) -> torch.Tensor:
    """Completes the call from the inputs and runs it. An empty tensor stands for no result."""
    sends = MODES[call.mode].sends(call.is_root)
    x, device, wants_gradient = _described_input(sends, inputs), None, False
    known: Any = shape if shape is None or all(type(size) is int for size in shape) else None
    if x is not None:
        check_has_data(x)
        dtype, known = x.dtype, tuple(x.shape)
    if sends:
        device = "cpu" if x.is_cpu else group.device_name(x.device)
        wants_gradient = call.is_root and x.requires_grad
    call = call._replace(dtype=dtype, shape=known, device=device, wants_gradient=wants_gradient)
    result = group.run(call, x if sends else None)
    if result is None:
        result = x.new_empty(0)
    if comp_node:
        return result.to(comp_node)
    # An empty tensor on the CPU stands for no input at all, and leaves the device to the sender.
    has_place = x is not None or (inputs and not inputs[0].is_cpu)
    return result.to(inputs[0].device) if has_place else result


class GroupBarrier(OpDef):
    key: str = WORLD
    timeout: float | None = None


def _run(op: GroupBarrier) -> tuple[()]:
    # Through the transport and not the server, so that it is compared with the others' calls.
    group_in(current_job(), op.key).run(Call(BARRIER), None, op.timeout)
    return ()


def _belongs_to_rank(op: GroupBarrier) -> bool:
    job = current_job()
    return group_in(job, op.key).size != job.size


(
    op_trait(GroupBarrier)
    .apply_on_physical_tensor(_run)
    .infer_output_attrs(lambda op: ())
    .effects(lambda op: group_effects(op.key))
    .belongs_to_rank(_belongs_to_rank)
    .fallback()
)
