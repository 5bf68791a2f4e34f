"""Collectives on CUDA tensors. NCCL does not notice a lost peer, so no wait is left to it."""

import time
from collections.abc import Callable
from typing import Any

import torch

from ..blocking import interruptibly, within
from .torch_transport import POLL, BackendError, TorchTransport, is_done, leak
from .transport import Payload

_POLL_SECONDS = 0.0001
_ENDING_SECONDS = 2.0


class NcclTransport(TorchTransport):
    def finish(self, payload: Payload) -> None:
        tensor = payload.target if payload.source is None else payload.source
        with torch.cuda.device_of(tensor):
            super().finish(payload)

    def close(self) -> None:
        if not self._busy:
            self._end(self._backend.shutdown)
        super().close()

    def _run(self, start: Callable[[], Any], awaits_headers: bool = False) -> None:
        self._busy, work = True, None
        stream = torch.cuda.current_stream()

        def start_on_the_stream() -> Any:
            with torch.cuda.stream(stream):
                try:
                    return start()
                except torch.distributed.DistBackendError as error:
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
