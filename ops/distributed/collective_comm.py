"""`CollectiveComm`: all collectives as modes of one op, and the ops that their gradients need."""

from dataclasses import replace
from typing import Any

import torch

from ...comm.collectives.calls import Call
from ...comm.collectives.modes import COLLECTIVES, joined_shape, result_shape, split_shape
from ...comm.collectives.reduction import check_reducible
from ...comm.collectives.setup import BACKENDS
from ...comm.job import current_job
from ...core.checks import check_choice, check_int
from ...core.dispatch import apply
from ...core.errors import InvalidArgumentError
from ...core.limits import MAX_WORLD_SIZE
from ...core.op_def import OpDef
from ...core.tensor_spec import Size, TensorSpec
from ...core.trait import Values, op_trait
from ..aten.op import Aten
from ..support.tensors import check_has_data
from .groups import check_comp_node, communicator_of, exchange, expected_input, group_effects

_ALL_REDUCES = {mode for mode in COLLECTIVES if mode.startswith("all_reduce")}
_ADJOINTS = {
    "all_gather": "reduce_scatter_sum",
    "reduce_scatter_sum": "all_gather",
    "all_to_all": "all_to_all",
    "broadcast": "reduce_sum",
    "reduce_sum": "broadcast",
    "gather": "scatter",
    "scatter": "gather",
}


class CollectiveComm(OpDef):
    """One rank's part in a collective. Functions such as `all_reduce_sum` build it for you.

    It takes one tensor and gives one. A rank that only receives passes nothing, an empty tensor
    to carry the gradient, or a placeholder like the root's input.

    Args:
        mode: The name of one of those functions, in upper or lower case.
        key: The group's name.
        nr_devices: The number of ranks in the group.
        rank: This process's rank within the group, or -1 for whichever it has.
        is_root: Whether this rank is the root, in a mode that has one.
        local_grad: Whether backward keeps to this rank, without communication.
        addr: The host of a group server, where the group is joined on first use. By default the
            group is one of this job's.
        port: That server's port.
        dtype: That of the root's input, on a rank that passes no placeholder. It never casts.
        backend: "auto", "shm", "gloo", "nccl" or "ordered".
        comp_node: The output's device. By default the input's.
        split_axis: The axis that is split over the ranks.
        concat_axis: The axis along which the ranks' parts are concatenated.
        root: If given, it is checked against the rank that says `is_root`.
        shape: That of the root's input, like `dtype`.
        average: Divides an `all_reduce_sum` of floats by the number of ranks.

    Raises:
        InvalidArgumentError: A field is out of range, or does not go with `mode`.
    """

    mode: str
    key: str = "world"
    nr_devices: int = 1
    rank: int = 0
    is_root: bool = False
    local_grad: bool = False
    addr: str = ""
    port: int = 0
    dtype: torch.dtype | None = None
    backend: str = "auto"
    comp_node: str = ""
    split_axis: int = 0
    concat_axis: int = 0
    root: int | None = None
    shape: tuple[Size, ...] | None = None
    average: bool = False

    def __post_init__(self) -> None:
        name = self.mode.lower() if isinstance(self.mode, str) else self.mode
        vars(self)["mode"] = check_choice("mode", name, COLLECTIVES)
        check_choice("backend", self.backend, BACKENDS)
        check_int("nr_devices", self.nr_devices, 1, MAX_WORLD_SIZE)
        check_int("rank", self.rank, -1, self.nr_devices - 1)
        check_comp_node(self.comp_node)
        check_int("port", self.port, 0, 65535)
        for axis in (self.split_axis, self.concat_axis):
            check_int("axis", axis, -64, 63)
        if self.root is not None:
            check_int("root", self.root, 0, self.nr_devices - 1)
        if self.average and (name != "all_reduce_sum" or self.local_grad):
            raise InvalidArgumentError("average is only for all_reduce_sum without local_grad")
        if self.local_grad and (COLLECTIVES[name].rooted or name == "all_reduce_prod"):
            raise InvalidArgumentError(
                f"{name} has no gradient without communication; drop local_grad"
            )


def _run(op: CollectiveComm, *inputs: torch.Tensor) -> tuple[torch.Tensor]:
    group, result = communicator_of(op), None
    if op.mode in _ALL_REDUCES and len(inputs) == 1 and not op.comp_node:
        check_has_data(inputs[0])
        result = group.all_reduce(op.mode, bool(op.local_grad), inputs[0])
    if result is None:
        result = exchange(group, _call_of(op), inputs, op.dtype, op.shape, op.comp_node)
    return (result.div_(op.nr_devices) if op.average else result,)


def _call_of(op: CollectiveComm) -> Call:
    mode = COLLECTIVES[op.mode]
    return Call(
        op.mode,
        bool(op.is_root) and mode.rooted,
        op.root if mode.rooted else None,
        split_axis=op.split_axis if mode.splits else 0,
        concat_axis=op.concat_axis if mode.joins else 0,
        local_grad=bool(op.local_grad),
    )


def _disabled(op: CollectiveComm, *inputs: Any) -> Values:
    if op.mode not in _ALL_REDUCES:
        raise InvalidArgumentError(f"{op.mode} has no result without the other ranks; enable it")
    return apply(Aten("aten.clone.default", (("tensor", 0),)), *inputs)


def _infer(op: CollectiveComm, *inputs: TensorSpec) -> tuple[TensorSpec]:
    mode = COLLECTIVES[op.mode]
    x = expected_input(mode.sends(op.is_root), inputs, op.dtype, op.shape, op.comp_node)
    if mode.reduction:
        check_reducible(mode.reduction, x.dtype)
    shape = result_shape(mode, x.shape, op.split_axis, op.concat_axis, op.nr_devices)
    return (TensorSpec(shape if mode.receives(op.is_root) else (0,), x.dtype, x.device),)


def _backward(op: CollectiveComm, inputs: Values, outputs: Values, grads: Values) -> Values:
    (x,), (grad,), mode = inputs, grads, COLLECTIVES[op.mode]
    rank = op.rank if op.rank >= 0 else communicator_of(op).rank
    adjoint = replace(
        op,
        mode=_ADJOINTS.get(op.mode, "all_reduce_sum"),
        split_axis=op.concat_axis,
        concat_axis=op.split_axis,
        comp_node=str(x.device) if op.comp_node else "",
        dtype=None,
        shape=None,
    )
    if not mode.receives(op.is_root):
        sent = tuple(x.shape)
        shape = joined_shape(sent, op.concat_axis, op.nr_devices) if mode.joins else sent
        adjoint = replace(adjoint, dtype=x.dtype, shape=shape)
    if not op.local_grad:
        (grad,) = apply(adjoint, grad)
    elif mode.splits or mode.joins:
        axes = (op.concat_axis if mode.joins else None, op.split_axis if mode.splits else None)
        (grad,) = apply(OwnChunk(rank, op.nr_devices, *axes), grad)
    if mode.reduction in ("max", "min"):
        return apply(MaskEqual(), grad, x, outputs[0])
    if mode.reduction == "prod":
        (everyone,) = apply(replace(adjoint, mode="all_gather", concat_axis=0), x)
        return apply(ProductGradient(rank, op.nr_devices), grad, everyone)
    return (grad if mode.sends(op.is_root) else None,)


def _saves(op: CollectiveComm, inputs: Values, outputs: Values) -> tuple[Any, ...]:
    reduction = COLLECTIVES[op.mode].reduction
    if reduction in ("max", "min"):
        return inputs + outputs
    return inputs if reduction == "prod" else ()


def _belongs_to_rank(op: CollectiveComm) -> bool:
    return COLLECTIVES[op.mode].rooted or op.nr_devices != current_job().size


def _unbind(op: CollectiveComm, memo: object) -> CollectiveComm:
    job = current_job()
    if op.addr and (op.addr, op.port) != (job.host, job.port):
        raise InvalidArgumentError(
            f"its group is at {op.addr}:{op.port}, and a file holds no address; "
            "use the groups of this job, and save before shutdown()"
        )
    own = replace(op, addr="", port=0)
    communicator_of(own)  # or the file would record the size of the wrong job
    return own if _belongs_to_rank(own) else replace(own, rank=-1)


def _bind(op: CollectiveComm, memo: object) -> CollectiveComm:
    own = replace(op, addr="", port=0)
    return replace(own, rank=communicator_of(own).rank)


(
    op_trait(CollectiveComm)
    .apply_on_physical_tensor(_run)
    .when_disabled(_disabled)
    .infer_output_attrs(_infer)
    .backward(_backward, saves=_saves)
    .effects(lambda op: group_effects(op.key))
    .bound_at_load(_unbind, _bind)
    .belongs_to_rank(_belongs_to_rank)
    .fallback()
)


class MaskEqual(OpDef):
    """From (gradient, x, y): the gradient where x equals y, and zero elsewhere."""


class OwnChunk(OpDef):
    """Takes this rank's part along `take_axis`, then puts it among zeros along `place_axis`."""

    rank: int
    ranks: int
    take_axis: int | None
    place_axis: int | None


class ProductGradient(OpDef):
    """From a gradient and all ranks' inputs, joined: that times the product of the others'."""

    rank: int
    ranks: int


def _own_chunk(op: OwnChunk, x: torch.Tensor) -> tuple[torch.Tensor]:
    if op.take_axis is not None:
        size = split_shape(tuple(x.shape), op.take_axis, op.ranks)[op.take_axis]
        x = x.narrow(op.take_axis, op.rank * size, size)
    if op.place_axis is None:
        return (x.clone(),)
    parts = [x if rank == op.rank else torch.zeros_like(x) for rank in range(op.ranks)]
    return (torch.cat(parts, op.place_axis),)


def _infer_own_chunk(op: OwnChunk, x: TensorSpec) -> tuple[TensorSpec]:
    shape = x.shape if op.take_axis is None else split_shape(x.shape, op.take_axis, op.ranks)
    shape = shape if op.place_axis is None else joined_shape(shape, op.place_axis, op.ranks)
    return (TensorSpec(shape, x.dtype, x.device),)


def _product(op: ProductGradient, grad: torch.Tensor, joined: torch.Tensor) -> tuple[torch.Tensor]:
    # Not the output over the own input, which fails at zero.
    everyone = joined.view(op.ranks, *grad.shape).to(grad.device)
    others = torch.cat([everyone[: op.rank], everyone[op.rank + 1 :]])
    return (grad * others.prod(0).conj(),)


(
    op_trait(MaskEqual)
    .apply_on_physical_tensor(lambda op, grad, x, y: (grad.where(x == y.to(x.device), 0),))
    .infer_output_attrs(lambda op, grad, x, y: (grad,))
    .backward(lambda op, inputs, outputs, grads: (*apply(op, grads[0], *inputs[1:]), None, None))
    .fallback()
)
(
    op_trait(OwnChunk)
    .apply_on_physical_tensor(_own_chunk)
    .infer_output_attrs(_infer_own_chunk)
    .backward(
        lambda op, inputs, outputs, grads: apply(
            OwnChunk(op.rank, op.ranks, op.place_axis, op.take_axis), grads[0]
        ),
        saves=lambda *_: (),
    )
    .fallback()
)
(
    op_trait(ProductGradient)
    .apply_on_physical_tensor(_product)
    .infer_output_attrs(lambda op, grad, joined: (grad,))
    .fallback()
)
