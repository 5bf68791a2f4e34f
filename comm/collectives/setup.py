"""Sets up torch's default process group, and the transports of Sparseloom's own groups.

From torch 2.15 on, NCCL connects as soon as it is made, to a GPU that torch guesses from the rank.
Two ranks cannot connect through one GPU, so here it always waits for the first CUDA tensor.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]

from ...core.errors import InvalidArgumentError, SparseloomError
from ...core.torch_private.process_groups import set_timeout_option
from .. import shared_memory
from ..group.client import GroupClient
from ..group.torch_store import GroupStore
from ..kernels.counters import SUPPORTED
from .nccl_transport import NcclTransport
from .shm_transport import SharedMemoryTransport, memory_size
from .torch_transport import BackendError, TorchTransport
from .transport import Transport
from .waiting import CallLog, CallMonitor

BACKENDS = ("auto", "shm", "gloo", "nccl", "ordered")
BACKENDS_WITH_NCCL = ("auto", "nccl", "ordered")
HOST = torch.device("cpu")
# `CallMonitor` ends a wait first, and with a better message.
_CALL_TIMEOUT = timedelta(days=7)


def _new_backend(
    device: torch.device, store: Store, rank: int, size: int, timeout: timedelta
) -> Any:
    """A gloo or NCCL backend of our own. `timeout` bounds gloo's connecting."""
    make: Any = getattr(dist, "ProcessGroupGloo" if device == HOST else "ProcessGroupNCCL")
    newer_nccl: Any = getattr(dist, "ProcessGroupNCCL2", None)
    if device == HOST:
        backend = make(store, rank, size, timeout)
    else:
        more = [device] if make is newer_nccl else []  # from torch 2.16 on
        # Or torch's watchdog ends a process whose peer is lost, though it has caught our error.
        with _variable("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0"):
            backend = make(store, rank, size, _nccl_options(timeout), *more)
    backend.set_timeout(_CALL_TIMEOUT)
    return backend


@contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    before, os.environ[name] = os.environ.get(name), value
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before


def init_default_group(
    store: Store, rank: int, size: int, timeout: timedelta, *, with_nccl: bool
) -> None:
    """Sets up torch's default group so that only CUDA tensors need a GPU."""
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if with_nccl else "gloo",
        store=store,
        rank=rank,
        world_size=size,
        timeout=timeout,
        pg_options=_nccl_options(timeout) if with_nccl else None,
    )
    # torch ties the group to the GPU that it guessed, and `dist.barrier()` would then use NCCL.
    assert dist.group.WORLD is not None
    dist.group.WORLD.bound_device_id = None


def _nccl_options(timeout: timedelta) -> Any:
    options: Any = dist.distributed_c10d.ProcessGroupNCCL.Options()
    set_timeout_option(options, timeout)
    if hasattr(options, "lazy_init"):
        options.lazy_init = True
    return options


@dataclass
class Membership:
    """This process as a member at a group server. `hosts` has each rank's `host_identity`."""

    client: GroupClient
    rank: int
    hosts: tuple[str, ...]
    backend: str
    store: GroupStore
    call_log: CallLog = field(default_factory=CallLog)


class GroupLinks:
    """How one group reaches its peers. Each transport connects on first use."""

    def __init__(self, member: Membership, key: str, ranks: tuple[int, ...]) -> None:
        self._member, self._key, self._ranks = member, key, ranks
        self._rank = ranks.index(member.rank)
        self.waiting = CallMonitor(member.client, member.call_log, key, ranks, member.rank)
        self.uses_nccl = member.backend in BACKENDS_WITH_NCCL and dist.is_nccl_available()
        one_host = SUPPORTED and len({member.hosts[rank] for rank in ranks}) == 1
        if member.backend == "shm" and not one_host:
            raise InvalidArgumentError(
                "backend='shm' needs Linux and all ranks on one host; use backend='auto'"
            )
        self._shares_memory = one_host and member.backend != "gloo"
        self._on_host: Transport | None = None
        self._on_device: Transport | None = None

    def host_transport(self) -> Transport:
        if self._on_host is None:
            self._on_host = self._share_memory() if self._shares_memory else self._connect(HOST)
        return self._on_host

    def device_transport(self, gpu: torch.device) -> Transport:
        if self._on_device is None:
            self._on_device = self._connect(gpu)
        return self._on_device

    def ranks_on_one_gpu(self, gpu: torch.device) -> list[int]:
        """Members that NCCL cannot connect. Until it has connected, all must ask together."""
        if self._on_device is not None:
            return []
        # NCCL takes ranks with different values of this variable to be on different hosts.
        own = f"{os.environ.get('NCCL_HOSTID')} {torch.cuda.get_device_properties(gpu).uuid}"
        gpus = self._barrier("gpus", own)
        shared = max(gpus, key=gpus.count)
        ranks = [rank for rank, own in zip(self._ranks, gpus, strict=True) if own == shared]
        return ranks if len(ranks) > 1 else []

    def abandon(self, error: SparseloomError) -> None:
        self._member.client.abandon(self._key, error)

    def close(self) -> None:
        for transport in (self._on_host, self._on_device):
            if transport is not None:
                transport.close()
        self._on_host = self._on_device = None

    def _check(self) -> None:
        self.waiting.check(())

    def _barrier(self, purpose: str, value: str = "") -> list[str]:
        """Waits for all members, and returns their values."""
        values = self._member.client.barrier(
            f"{purpose}/{self._key}",
            list(self._ranks),
            value.encode(),
            timeout=self.waiting.timeout + 1,
            check=self._check,
        )
        return [each.decode() for each in values]

    def _share_memory(self) -> Transport:
        size = len(self._ranks)
        if self._rank:
            sender = f"rank {self._ranks[0]}"
            _, (descriptor,) = shared_memory.take(self._barrier("shm")[0], sender, self._check)
        else:
            descriptor = shared_memory.new_memory("collectives", memory_size(size))
        try:
            if not self._rank:
                listener, name = shared_memory.listen()
                with listener:
                    self._barrier("shm", name)
                    shared_memory.hand_out(listener, size - 1, b"m", [descriptor], self._check)
            return SharedMemoryTransport(descriptor, self._rank, size, self.waiting)
        finally:
            os.close(descriptor)

    def _connect(self, device: torch.device) -> Transport:
        kind = "gloo" if device == HOST else "nccl"
        self._barrier(kind)
        store = PrefixStore(f"sparseloom/{kind}/{self._key}", self._member.store)
        # Nothing can interrupt connecting, so it has a timeout of its own.
        timeout = timedelta(seconds=self.waiting.timeout)
        try:
            backend = _new_backend(device, store, self._rank, len(self._ranks), timeout)
        except RuntimeError as error:
            raise BackendError(str(error).splitlines()[0]) from error
        if device == HOST:
            return TorchTransport(backend, self.waiting)
        return NcclTransport(backend, self.waiting, self._member.backend == "ordered")
