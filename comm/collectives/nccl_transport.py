"""Collectives on CUDA tensors. NCCL does not notice a lost peer, so no wait is left to it."""

import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ..blocking import interruptibly, within
from .torch_transport import POLL, BackendError, TorchTransport, is_done, leak
from .transport import Payload
from .waiting import CallMonitor

_POLL_SECONDS = 0.0001
_ENDING_SECONDS = 2.0
# Not maxima and minima: they do not depend on the order, and NCCL's would drop a NaN.
_NCCL_REDUCTIONS = {"sum": dist.ReduceOp.SUM, "prod": dist.ReduceOp.PRODUCT}
_NCCL_DTYPES = {
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.int8, torch.uint8, torch.int32, torch.int64),
}


class NcclTransport(TorchTransport):
    def __init__(self, backend: Any, waiting: CallMonitor, in_rank_order: bool) -> None:
        super().__init__(backend, waiting)
        self._in_rank_order = in_rank_order

    def finish(self, payload: Payload) -> None:
        tensor = payload.target if payload.source is None else payload.source
        with torch.cuda.device_of(tensor):
            if self._in_rank_order or not self._all_reduce(payload):
                super().finish(payload)

    def close(self) -> None:
        if not self._busy:
            self._end(self._backend.shutdown)
        super().close()

    def _all_reduce(self, payload: Payload) -> bool:
        """Returns whether NCCL's own all-reduce could do it."""
        mode, _, dtype, size, source, target = payload
        is_all_reduce = mode.reduction in _NCCL_REDUCTIONS and not (mode.rooted or mode.splits)
        if not (is_all_reduce and dtype in _NCCL_DTYPES and size):
            return False
        assert source is not None and target is not None and mode.reduction is not None
        options: Any = dist.AllreduceOptions()
        options.reduceOp = _NCCL_REDUCTIONS[mode.reduction]
        in_place = target.detach().copy_(source.detach()).view(-1)
        self._run(lambda: self._backend.allreduce([in_place], options))
        return True

    def _run(self, start: Callable[[], Any], awaits_headers: bool = False) -> None:
        self._busy, work = True, None
        stream = torch.cuda.current_stream()

        def start_on_the_stream() -> Any:
            with torch.cuda.stream(stream):
                try:
                    return start()
                except dist.DistBackendError as error:
                    raise BackendError(str(error).splitlines()[0]) from error

        try:
            # Starting waits for the peers whenever NCCL needs a connection that it has not made.
            work = interruptibly(start_on_the_stream, lambda: self._waiting.check(()))
            while not _completes_soon(work):
                self._waiting.check(())
        except BaseException:
            leak((self._backend, work))
            self._end(self._backend.abort)  # or its kernel holds the device for ever
            raise
        self._busy = False

    def _end(self, end: Callable[[], None]) -> None:
        try:
            within(_ENDING_SECONDS, end, TimeoutError())
        except (TimeoutError, RuntimeError):
            leak(self._backend)


def _completes_soon(work: Any) -> bool:
    # NCCL treats a wait that times out as a failure of the whole group.
    deadline = time.monotonic() + POLL.total_seconds()
    while not work.is_completed():
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return is_done(work)
