"""Collectives through a torch backend: gloo, or in a subclass NCCL.

The backend only moves bytes. Reductions are an all-to-all, our own arithmetic and an all-gather,
which moves no more than a ring does, serves every dtype, and gives the bits of shared memory.
"""

import ctypes
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .calls import HEADER_BYTES
from .reduction import reduce_rows
from .transport import Payload
from .waiting import CallMonitor

POLL = timedelta(milliseconds=50)
# Below this, one trip with everything beats two trips with a share each.
_SHARED_REDUCTION_BYTES = 64 << 10
_ALIGNMENT = 16


class BackendError(Exception):
    """The backend gave up. The communicator finds out which rank is the cause."""


def leak(thing: object) -> None:
    """Keeps it alive for ever. gloo's destructor waits for calls that a lost peer never ends."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


class TorchTransport:
    def __init__(self, backend: Any, waiting: CallMonitor) -> None:
        self._backend, self._waiting = backend, waiting
        self._rank, self._ranks = backend.rank(), backend.size()
        self._busy = False

    def begin(self, header: bytes, source: torch.Tensor | None, blocks: int) -> tuple[bytes, ...]:
        own = torch.frombuffer(bytearray(header), dtype=torch.uint8)
        everyone = own.new_empty(self._ranks, HEADER_BYTES)
        self._all_gather(everyone, own, awaits_headers=True)
        return tuple([row.tobytes() for row in everyone.numpy()])

    def finish(self, payload: Payload) -> None:
        mode, root, dtype, size, source, target = payload
        if size == 0:
            return
        some = source if source is not None else target
        assert some is not None
        nothing = torch.empty(0, dtype=torch.uint8, device=some.device)
        sent, out = (nothing if x is None else _bytes_of(x) for x in payload[-2:])
        if mode.senders == "root" and not mode.splits:
            self._broadcast(sent if source is not None else out, root)
            if source is not None and target is not None:
                out.copy_(sent)
            return
        everywhere = mode.receivers == "all" and not mode.splits
        if mode.reduction and everywhere and size > _SHARED_REDUCTION_BYTES and self._ranks > 2:
            self._reduce_in_shares(mode.reduction, dtype, out, sent)
            return
        arriving = sent.new_empty(self._ranks * len(out)) if mode.reduction else out
        if everywhere:
            self._all_gather(arriving.view(self._ranks, size), sent)
        else:
            ranks = range(self._ranks)
            into = [size * (target is not None and mode.sends(rank == root)) for rank in ranks]
            away = [size * (source is not None and mode.receives(rank == root)) for rank in ranks]
            self._all_to_all(arriving, sent, into, away)
        if mode.reduction and target is not None:
            reduce_rows(mode.reduction, dtype, out, arriving.view(self._ranks, size))

    def close(self) -> None:
        if self._busy:
            leak(self._backend)
        self._backend = None

    def _reduce_in_shares(
        self, reduction: str, dtype: torch.dtype, out: torch.Tensor, sent: torch.Tensor
    ) -> None:
        share = -(-len(sent) // (self._ranks * _ALIGNMENT)) * _ALIGNMENT
        shares = [min(share, max(len(sent) - rank * share, 0)) for rank in range(self._ranks)]
        own = shares[self._rank]
        parts, result = sent.new_empty(self._ranks, own), sent.new_empty(share)
        self._all_to_all(parts.view(-1), sent, [own] * self._ranks, shares)
        reduce_rows(reduction, dtype, result[:own], parts)
        result[own:] = 0
        results = sent.new_empty(self._ranks, share)
        self._all_gather(results, result)
        out.copy_(results.view(-1)[: len(out)])

    def _all_gather(
        self, rows: torch.Tensor, own: torch.Tensor, awaits_headers: bool = False
    ) -> None:
        self._run(lambda: self._backend.allgather([list(rows)], [own]), awaits_headers)

    def _broadcast(self, data: torch.Tensor, root: int) -> None:
        options = dist.BroadcastOptions()
        options.rootRank = root
        self._run(lambda: self._backend.broadcast([data], options))

    def _all_to_all(
        self, out: torch.Tensor, sent: torch.Tensor, into: list[int], away: list[int]
    ) -> None:
        options = dist.AllToAllOptions()
        self._run(lambda: self._backend.alltoall_base(out, sent, into, away, options))

    def _run(self, start: Callable[[], Any], awaits_headers: bool = False) -> None:
        """A peer that has finished is an error only if its header is still awaited."""
        work = start()
        self._busy = True
        try:
            while not is_done(work):
                self._waiting.check(None if awaits_headers else ())
        except BaseException:
            # The work too: the process aborts if gloo's thread frees its tensors during exit.
            leak((self._backend, work))
            raise
        self._busy = False


def _bytes_of(x: torch.Tensor) -> torch.Tensor:
    # One element counts as contiguous whatever its stride, which a plain view would keep.
    return x.as_strided((x.numel(),), (1,)).view(torch.uint8)


def is_done(work: Any) -> bool:
    completed_before = work.is_completed()
    try:
        work.wait() if completed_before else work.wait(POLL)
    except RuntimeError as error:
        if completed_before:
            raise BackendError(str(error).splitlines()[0]) from error
        return False
    return True
