"""The differentiable collectives, and sending a tensor from one rank to another."""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from ...comm.collectives.communicator import Communicator
from ...comm.collectives.modes import COLLECTIVES
from ...comm.job import current_job
from ...core.checks import check_int
from ...core.dispatch import apply, is_recording
from ...core.errors import InvalidArgumentError, TraceError
from ...core.op_def import OpDef
from ...ops import CollectiveComm, RemoteRecv, RemoteSend
from .membership import Group, communicator, job_of_all_ranks

_Function = TypeVar("_Function", bound=Callable[..., Tensor])

# The parts of the public docstrings that all functions here share.
_ARGUMENTS = {
    "x": "This rank's tensor. In a collective, its shape and dtype are the same on every rank.",
    "group": "The ranks that make this call, and the same in backward. By default all.",
    "root": "A rank, counted within the group.",
    "axis": "The axis to concatenate along, or to split evenly over the ranks.",
    "split_axis": "The axis to split evenly over the ranks.",
    "concat_axis": "The axis along which the received parts are concatenated.",
    "local_grad": "If true, backward does not communicate, and keeps only what this rank's\n"
    "        output contributes. `all_reduce_prod` and functions with a `root` refuse it.",
    "dest_rank": "The receiving rank.",
    "src_rank": "The sending rank.",
    "like": "A tensor of the expected shape and dtype. A traced function must give one.",
}
_OUTCOMES = """
Returns:
    A new, differentiable tensor. It is empty on a rank that receives nothing.

Raises:
    InvalidArgumentError: An argument is out of range, or does not fit the tensor.
    CollectiveMismatchError: The ranks disagree about the call, or wait for each other.
    PeerLostError: A rank has died or left, or did not come within the timeout of `init`.
"""


def _documented(function: _Function) -> _Function:
    """Puts the shared sections into a docstring, after its first paragraph."""
    summary, _, example = inspect.cleandoc(function.__doc__ or "").partition("\n\n")
    names = inspect.signature(function).parameters
    arguments = "".join(f"    {name}: {_ARGUMENTS[name]}\n" for name in names)
    function.__doc__ = f"{summary}\n\nArgs:\n{arguments}{_OUTCOMES}\n{example}".rstrip()
    return function


def _new_op(
    group: Communicator, mode: str, local_grad: bool, average: bool, root: Any, *axes: Any
) -> CollectiveComm:
    job = current_job()
    split_axis, concat_axis = (check_int("axis", axis, -64, 63) for axis in axes)
    root = check_int("root", root, 0, group.size - 1) if COLLECTIVES[mode].rooted else None
    return CollectiveComm(
        mode,
        group.key,
        group.size,
        group.rank,
        is_root=root == group.rank,
        local_grad=bool(local_grad),
        addr=job.host,
        port=job.port,
        backend=job.backend,
        split_axis=split_axis,
        concat_axis=concat_axis,
        root=root,
        average=average,
    )


_cached = functools.lru_cache(maxsize=256, typed=True)
_world_op = _cached(_new_op)
# An op keeps its group alive, so each `Group` has a cache that goes with it.
_op_makers: weakref.WeakKeyDictionary[Group, Callable[..., CollectiveComm]]
_op_makers = weakref.WeakKeyDictionary()


def _op_maker(group: Group | None) -> Callable[..., CollectiveComm]:
    if group is None:
        return _world_op
    return _op_makers.get(group) or _op_makers.setdefault(group, _cached(_new_op))


def _collective(
    mode: str,
    x: Tensor | None,
    group: Group | None,
    local_grad: bool,
    root: int = 0,
    split_axis: int = 0,
    concat_axis: int = 0,
) -> Tensor:
    members = communicator(group)
    try:
        op = _op_maker(group)(members, mode, local_grad, False, root, split_axis, concat_axis)
    except TypeError as error:
        raise InvalidArgumentError(f"root and axis must be ints ({error})") from None
    if COLLECTIVES[mode].sends(op.is_root):
        return _send(op, x)
    return _receive(op, members, x)


def _send(op: OpDef, x: Tensor | None) -> Tensor:
    # The op tells receivers whether a gradient will be expected, which it reads off its input.
    if isinstance(x, Tensor) and x.requires_grad and not torch.is_grad_enabled():
        x = x.detach()
    result: Tensor = apply(op, x)[0]
    return result


def _receive(op: OpDef, members: Communicator, placeholder: Tensor | None) -> Tensor:
    """The result needs a gradient exactly if the sender's input does, so backward matches."""
    if is_recording():
        if placeholder is None:
            raise TraceError(
                "a traced rank that only receives must pass a tensor like the sender's, which "
                "needs a gradient just if that does"
            )
        return _send(op, placeholder)
    x = torch.empty(0) if placeholder is None else placeholder
    if isinstance(x, Tensor) and not x.requires_grad and torch.is_grad_enabled():
        if x.shape == (0,):
            x = torch.empty(0, device=x.device, requires_grad=True)
        elif x.is_floating_point() or x.is_complex():
            x = x.new_empty(()).expand(x.shape).requires_grad_()
    result: Tensor = apply(op, x)[0]
    keeps_gradient = members.sender_wants_gradient or not isinstance(result, Tensor)
    return result if keeps_gradient else result.detach()


@_documented
def all_reduce_sum(x: Tensor, group: Group | None = None, *, local_grad: bool = False) -> Tensor:
    """The sum over ranks, added in rank order. For bools, whether any is true.

    Example:
        >>> sl.all_reduce_sum(torch.tensor([1.0, 2.0])) / sl.get_world_size()
        tensor([1., 2.])
    """
    return _collective("all_reduce_sum", x, group, local_grad)


def all_reduce_mean(x: Tensor, group: Group | None = None) -> Tensor:
    """A single op, so that disabling it in a graph leaves `x` as it is."""
    members = communicator(group)
    return _send(_op_maker(group)(members, "all_reduce_sum", False, True, 0, 0, 0), x)


@_documented
def all_reduce_max(x: Tensor, group: Group | None = None, *, local_grad: bool = False) -> Tensor:
    """The maximum over ranks. Every rank that holds it gets the whole gradient."""
    return _collective("all_reduce_max", x, group, local_grad)


@_documented
def all_reduce_min(x: Tensor, group: Group | None = None, *, local_grad: bool = False) -> Tensor:
    """The minimum over ranks. Every rank that holds it gets the whole gradient."""
    return _collective("all_reduce_min", x, group, local_grad)


@_documented
def all_reduce_prod(x: Tensor, group: Group | None = None, *, local_grad: bool = False) -> Tensor:
    """The product over ranks. For bools, whether all are true."""
    return _collective("all_reduce_prod", x, group, local_grad)


@_documented
def all_gather(
    x: Tensor, group: Group | None = None, *, axis: int = 0, local_grad: bool = False
) -> Tensor:
    """All ranks' tensors, concatenated along `axis`. Scalars give a vector.

    Example:
        >>> sl.all_gather(torch.tensor(sl.get_rank())).tolist() == [*range(sl.get_world_size())]
        True
    """
    return _collective("all_gather", x, group, local_grad, concat_axis=axis)


@_documented
def reduce_scatter_sum(
    x: Tensor, group: Group | None = None, *, axis: int = 0, local_grad: bool = False
) -> Tensor:
    """This rank's part, along `axis`, of the sum over ranks."""
    return _collective("reduce_scatter_sum", x, group, local_grad, split_axis=axis)


@_documented
def all_to_all(
    x: Tensor,
    group: Group | None = None,
    *,
    split_axis: int = 0,
    concat_axis: int = 0,
    local_grad: bool = False,
) -> Tensor:
    """This rank's part of every rank's tensor, split on one axis and concatenated on another."""
    return _collective("all_to_all", x, group, local_grad, 0, split_axis, concat_axis)


@_documented
def broadcast(
    x: Tensor | None, group: Group | None = None, *, root: int = 0, local_grad: bool = False
) -> Tensor:
    """The root's tensor. The other ranks pass None, or a tensor of the same shape and dtype."""
    return _collective("broadcast", x, group, local_grad, root)


@_documented
def reduce_sum(
    x: Tensor, group: Group | None = None, *, root: int = 0, local_grad: bool = False
) -> Tensor:
    """The sum over ranks on the root; elsewhere an empty tensor that carries the gradient."""
    return _collective("reduce_sum", x, group, local_grad, root)


@_documented
def gather(
    x: Tensor, group: Group | None = None, *, root: int = 0, axis: int = 0, local_grad: bool = False
) -> Tensor:
    """All tensors concatenated on the root; elsewhere an empty tensor that carries the gradient."""
    return _collective("gather", x, group, local_grad, root, concat_axis=axis)


@_documented
def scatter(
    x: Tensor | None,
    group: Group | None = None,
    *,
    root: int = 0,
    axis: int = 0,
    local_grad: bool = False,
) -> Tensor:
    """This rank's part of the root's tensor. The others pass None, or one like the root's."""
    return _collective("scatter", x, group, local_grad, root, split_axis=axis)


@_documented
def remote_send(x: Tensor, dest_rank: int) -> Tensor:
    """Sends `x` to a rank, and waits for its `remote_recv`. Backward receives the gradient."""
    return _send(RemoteSend(check_int("dest_rank", dest_rank, 0, job_of_all_ranks().size - 1)), x)


@_documented
def remote_recv(src_rank: int, *, like: Tensor | None = None) -> Tensor:
    """The tensor that a rank passes to `remote_send`. Backward sends the gradient back."""
    job = job_of_all_ranks()
    src_rank = check_int("src_rank", src_rank, 0, job.size - 1)
    return _receive(RemoteRecv(src_rank), job.pair_with(src_rank), like)
