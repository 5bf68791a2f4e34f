"""Runs collectives for one group of ranks, one at a time."""

import functools
import math
import threading
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from ...core.errors import InvalidArgumentError, PeerLostError, SparseloomError
from ...core.memory.recycling import SMALLEST_RECYCLED, result_bytes
from ...core.text import name_ranks
from .calls import Call, agree, encode
from .modes import MODES, Mode, Shape, normal_axis, result_shape, split_shape
from .reduction import check_reducible, for_kernel
from .setup import HOST, GroupLinks
from .shm_transport import SharedMemoryTransport
from .torch_transport import BackendError, leak
from .transport import Payload

# Keeps alive the groups that have no `GroupKey` yet. A loaded graph may name one by a plain str.
_kept_alive: set["Communicator"] = set()


class _Plan(NamedTuple):
    block: Shape
    block_bytes: int
    result: Shape


@functools.lru_cache(maxsize=1024)
def _plan(call: Call, ranks: int) -> _Plan:
    mode, shape = MODES[call.mode], call.shape
    assert shape is not None and call.dtype is not None
    if mode.reduction:
        check_reducible(mode.reduction, call.dtype)
    result = result_shape(mode, shape, call.split_axis, call.concat_axis, ranks)
    block = split_shape(shape, call.split_axis, ranks) if mode.splits else shape
    return _Plan(block, math.prod(block) * call.dtype.itemsize, result)


@functools.lru_cache(maxsize=1024)
def _plan_all_reduce(mode: str, local_grad: bool, dtype: torch.dtype, shape: Shape) -> Any:
    """The call and the kernel's first arguments, or None if there is no kernel for it."""
    call = Call(mode, dtype=dtype, shape=tuple(shape), device="cpu", local_grad=local_grad)
    compiled = for_kernel(MODES[mode].reduction or "", dtype)
    return compiled and (call, np.frombuffer(encode(call), np.uint8), *compiled)


class GroupKey(str):
    """Names a group and keeps it alive, for graphs and backward passes that outlast a `Group`."""

    group: "Communicator"

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str.__str__(self),)


class Communicator:
    """`ranks` are the members' ranks in the job, and `rank` is this process's index among them.

    Its shared memory and connections are freed with it.
    """

    def __init__(
        self, key: str, ranks: tuple[int, ...], rank: int, timeout: float, links: GroupLinks | None
    ) -> None:
        self._key, self.ranks, self.rank, self.size = key, ranks, rank, len(ranks)
        # Whether the sender in the last rooted call will take part in a backward pass.
        self.sender_wants_gradient = False
        self._timeout, self._links = timeout, links
        self._lock = threading.Lock()
        # Known once the first call has connected the ranks.
        self._shared_memory: SharedMemoryTransport | None = None
        self._unusable: tuple[type[SparseloomError], str] | None = None
        _kept_alive.add(self)

    @property
    def key(self) -> GroupKey:
        key = GroupKey(self._key)
        key.group = self
        _kept_alive.discard(self)
        return key

    def device_name(self, device: torch.device) -> str:
        """Where a call's data travels: tensors that NCCL does not take pass through the host."""
        links = self._links
        return "cuda" if device.type == "cuda" and links and links.uses_nccl else "cpu"

    def run(
        self, call: Call, x: torch.Tensor | None, timeout: float | None = None
    ) -> torch.Tensor | None:
        """Returns a new tensor, or None on a rank that receives nothing."""
        if self._unusable is not None:
            raise self._unusable[0](self._unusable[1])
        mode, header, links = MODES[call.mode], encode(call), self._links
        if links is None:
            return self._run_alone(call, mode, x)
        source = None if x is None else self._outgoing(call, mode, x)
        with self._lock:
            links.waiting.start(call, self._timeout if timeout is None else timeout)
            in_sync = False
            try:
                early = source if call.device == "cpu" else None
                transport = links.host_transport()
                if isinstance(transport, SharedMemoryTransport):
                    self._shared_memory = transport
                headers = transport.begin(header, early, self.size if mode.splits else 1)
                # All ranks have the same headers, so they fail alike and the group stays usable.
                in_sync = True
                agreed = agree(headers, self.ranks)
                if mode.senders == "none":
                    return None
                plan = _plan(agreed, self.size)
                in_sync = False
                device = HOST if agreed.device == "cpu" else _gpu_beside(x)
                if device != HOST and (sharing := links.ranks_on_one_gpu(device)):
                    in_sync = True
                    raise InvalidArgumentError(
                        f"{name_ranks(sharing)} use the same GPU, which NCCL does not allow; call "
                        "torch.cuda.set_device with each one's local rank, or share the GPU with "
                        "init(backend='shm')"
                    )
                self.sender_wants_gradient = agreed.wants_gradient
                return self._exchange(links, agreed, plan, call.is_root, source, device)
            except BaseException as error:
                if in_sync and isinstance(error, SparseloomError):
                    raise
                self._fail(links, call, error)
                raise
            finally:
                links.waiting.end_collective()

    def all_reduce(self, mode: str, local_grad: bool, x: torch.Tensor) -> torch.Tensor | None:
        """The fast path of `run` for plain tensors on one host. None where it does not apply."""
        links, transport, size = self._links, self._shared_memory, x.nbytes
        if not (links and transport and transport.can_fuse_all_reduce(size)) or self._unusable:
            return None
        plan = _plan_all_reduce(mode, local_grad, x.dtype, x.shape)
        if plan is None or not x.is_cpu or not x.is_contiguous() or x.is_neg():
            return None
        call, header, like, reduction = plan
        # `empty_like` is the quickest, but would pass a subclass on to the result.
        like_input = size < SMALLEST_RECYCLED and type(x) is torch.Tensor
        with self._lock:
            links.waiting.start(call, self._timeout)
            try:
                out = torch.empty_like(x) if like_input else _new_tensor(call.shape, x.dtype, HOST)
                source, target = x.data_ptr(), out.data_ptr()
                headers = transport.all_reduce(header, like, reduction, source, target, size)
            except BaseException as error:
                self._fail(links, call, error)
                raise
            links.waiting.end_collective()
        if headers is not None:
            agree(headers, self.ranks)
            raise AssertionError("ranks that agree on an all-reduce send equal headers")
        return out

    def close(self, reason: str, *, release: bool = True) -> None:
        self._unusable, self._shared_memory = (InvalidArgumentError, reason), None
        _kept_alive.discard(self)
        if not release:
            leak(self)
        elif self._links is not None:
            self._links.close()

    def _run_alone(self, call: Call, mode: Mode, x: torch.Tensor | None) -> torch.Tensor | None:
        if mode.senders == "none":
            return None
        if x is None or (mode.rooted and not call.is_root):
            raise InvalidArgumentError(f"{call} has no root, since this is the group's only rank")
        shape = _plan(call, 1).result
        return x.detach().reshape(shape).clone(memory_format=torch.contiguous_format)

    def _outgoing(self, call: Call, mode: Mode, x: torch.Tensor) -> torch.Tensor | None:
        if mode.splits:
            try:
                _plan(call, self.size)
            except InvalidArgumentError:
                return None  # raised again once the others know, or they would wait for ever
            axis = normal_axis(call.split_axis, x.shape)
            if axis:
                x = x.unflatten(axis, (self.size, x.shape[axis] // self.size)).movedim(axis, 0)
        if not x.is_cpu and call.device == "cpu":
            x = x.cpu()
        if x.is_conj() or x.is_neg():
            x = x.resolve_conj().resolve_neg()
        return x.contiguous()

    def _exchange(
        self,
        links: GroupLinks,
        call: Call,
        plan: _Plan,
        is_root: bool,
        source: torch.Tensor | None,
        device: torch.device,
    ) -> torch.Tensor | None:
        mode, target = MODES[call.mode], None
        assert call.dtype is not None
        axis = normal_axis(call.concat_axis, plan.result) if mode.joins else 0
        if mode.receives(is_root):
            shape = (self.size, *plan.block) if axis else plan.result
            target = _new_tensor(shape, call.dtype, device)
        transport = links.host_transport() if device == HOST else links.device_transport(device)
        transport.finish(
            Payload(mode, call.root or 0, call.dtype, plan.block_bytes, source, target)
        )
        if target is not None and axis:
            return target.movedim(0, axis).reshape(plan.result).contiguous()
        return target

    def _fail(self, links: GroupLinks, call: Call, error: BaseException) -> None:
        """This rank is out of sync with its peers for good, so the group is closed for all."""
        own, symptom = self.ranks[self.rank], error
        self._unusable = PeerLostError, f"the group is unusable, since {call} was cut short"
        if isinstance(error, BackendError):
            try:
                error = links.waiting.explain(error)
            except SparseloomError as cause:
                error = cause
        if isinstance(error, SparseloomError):
            self._unusable = type(error), f"the group is unusable after an earlier error: {error}"
            links.abandon(error)
        else:
            links.abandon(PeerLostError(f"rank {own} broke off {call} with {error!r}"))
        if error is not symptom:
            raise error from None


def _gpu_beside(x: torch.Tensor | None) -> torch.device:
    if x is not None and x.is_cuda:
        return x.device
    return torch.device("cuda", torch.cuda.current_device())


def _new_tensor(shape: Shape, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    size = math.prod(shape) * dtype.itemsize
    if device == HOST and size >= SMALLEST_RECYCLED:
        return torch.from_numpy(result_bytes(size)).view(dtype).view(shape)
    return torch.empty(shape, dtype=dtype, device=device)
