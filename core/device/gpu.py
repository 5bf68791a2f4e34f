"""What this process keeps for one GPU: two side streams, pinned buffers, and copies under way."""

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from ..native.arrays import Block
from .driver import STREAM_LEGACY, STREAM_NON_BLOCKING, Driver, devices_in_use, torch_module
from .pinned import PinnedPool, pinned_limit


class Gpu:
    def __init__(self, index: int) -> None:
        self.driver = driver = Driver(index)
        self.pool = PinnedPool(driver, pinned_limit())
        self.index = index
        with driver.current():
            # Copies to the host wait for kernels, and would hold up those to the device.
            self.to_host = int(driver.call("cuStreamCreate", STREAM_NON_BLOCKING))
            self.to_device = int(driver.call("cuStreamCreate", STREAM_NON_BLOCKING))
        self.to_device_in_torch = torch_module().ExternalStream(self.to_device, index)
        self._lock = threading.RLock()
        self._uploads: deque[tuple[Any, list[Block], list[Any]]] = deque()
        self._lent: dict[int, tuple[Any, Callable[[], None]]] = {}
        self._returned: deque[Any] = deque()
        # The buffers of failed copies. The GPU may still use them, so they are never freed.
        self.leaked: list[Any] = []

    def current_stream(self) -> Any:
        return torch_module().current_stream(self.index)

    def current_handle(self) -> int:
        """The current stream. Not 0, which cuda-bindings may read as the per-thread stream."""
        return self.current_stream().cuda_stream or STREAM_LEGACY

    def pinned(self, size: int) -> Block | None:
        """A pinned buffer, or None. It may wait for uploads to end, but never for other callers."""
        with self._lock:
            while self._returned:
                self._lent.pop(id(self._returned.popleft()))[1]()
            if not size or not self.pool.could_hold(size):
                return None
            while self._uploads and self.driver.is_complete(self._uploads[0][0]):
                self._end_upload()
            while (block := self.pool.take(size)) is None and self._uploads:
                self.driver.call("cuEventSynchronize", self._uploads[0][0])
                self._end_upload()
            return block

    def hold_until(self, event: Any, blocks: list[Block], sources: list[Any]) -> None:
        """Keep an upload's buffers until `event` completes, then free them and the event."""
        self._uploads.append((event, blocks, sources))

    def close_after(self, owner: object, close: Callable[[], None]) -> None:
        """Calls `close` when buffers are next asked for after the owner has gone."""
        # A C function, since Python swallows a Ctrl-C that arrives in a weak reference's callback.
        reference = weakref.ref(owner, self._returned.append)
        self._lent[id(reference)] = reference, close

    def _end_upload(self) -> None:
        event, blocks, _ = self._uploads.popleft()
        for block in blocks:
            self.pool.put_back(block)
        self.driver.call("cuEventDestroy", event)


_gpus: dict[int, Gpu] = {}
_lock = threading.Lock()
os.register_at_fork(after_in_child=_gpus.clear)


def gpu_of(device: torch.device | None = None) -> Gpu:
    """The state of a GPU, by default the current one."""
    index = (
        torch_module().current_device() if device is None or device.index is None else device.index
    )
    if index not in _gpus:
        with _lock:
            if index not in _gpus:
                _gpus[index] = Gpu(index)
    return _gpus[index]


def wait_for_current_streams() -> None:
    """Wait on every GPU that torch has used. This never initialises CUDA."""
    module = torch_module()
    if module.is_initialized():
        for index in [module.current_device()] if torch.version.hip else devices_in_use():
            module.current_stream(index).synchronize()
