"""Copies on the side streams, ordered against torch's current stream by events.

Each is a context manager. Its arrays are pinned buffers, which return to the pool after the block.
If the pool is used up they are ordinary memory, which is only slower.
"""

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

from ..errors import SparseloomError
from ..native.arrays import Block, address
from ..profiling import profiled
from .driver import EVENT_BLOCKING_SYNC, EVENT_DISABLE_TIMING, refuse_capture, torch_module
from .gpu import gpu_of
from .timing import timed_on


class _Transfer:
    def __init__(self, device: torch.device, to_host: bool, event_flags: int = 0) -> None:
        refuse_capture()
        self._device, self._gpu = device, gpu_of(device)
        self._driver, self._flags = self._gpu.driver, EVENT_DISABLE_TIMING | event_flags
        self._stream = self._gpu.to_host if to_host else self._gpu.to_device
        self._event: Any = None
        self._blocks: list[Block] = []
        # Both ends of each copy, which must stay where they are until it is done.
        self._held: list[Any] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def array(self, shape: Sequence[int], dtype: DTypeLike) -> NDArray[Any]:
        pinned = self._pinned_array(shape, dtype)
        return np.empty(shape, dtype) if pinned is None else pinned

    def _pinned_array(self, shape: Sequence[int], dtype: DTypeLike) -> NDArray[Any] | None:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        with self._driver.current():
            block = self._gpu.pinned(size)
            if block is None:
                return None
            self._blocks.append(block)
        return block[:size].view(dtype).reshape(shape)

    def close(self) -> None:
        """Free the buffers. After an error, first wait for any copies that are still running."""
        event, self._event = self._event, None
        blocks, held, self._blocks, self._held = self._blocks, self._held, [], []
        try:
            if held:
                with self._driver.current():
                    self._driver.call("cuStreamSynchronize", self._stream)
        except BaseException as error:
            self._gpu.leaked.append((blocks, held))
            if not isinstance(error, SparseloomError):
                raise
        else:
            for block in blocks:
                self._gpu.pool.put_back(block)
        if event is not None:
            # Must not hide the first error, or fail a call whose work is done.
            self._driver.release("cuEventDestroy", event)

    def _order(self, first: int, then: int | None) -> None:
        """Record an event on the stream `first`, and make the stream `then` wait for it."""
        if self._event is None:
            self._event = self._driver.call("cuEventCreate", self._flags)
        self._driver.call("cuEventRecord", self._event, first)
        if then is not None:
            self._driver.call("cuStreamWaitEvent", then, self._event, 0)


class Download(_Transfer):
    """With `off_thread`, another thread will wait, and the tensors may change at once."""

    def __init__(self, device: torch.device, *, off_thread: bool = False) -> None:
        # A background thread should sleep while it waits; the caller's own should spin.
        super().__init__(device, True, EVENT_BLOCKING_SYNC * off_thread)
        self._off_thread = off_thread

    @profiled("start copies to the host")
    def start(self, tensor: torch.Tensor, out: NDArray[Any] | None = None) -> NDArray[Any]:
        """The array has the tensor's values once `wait` has returned."""
        source = tensor.detach().resolve_neg()
        if self._off_thread or not source.is_contiguous():
            source = source.clone(memory_format=torch.contiguous_format)
        if out is None:
            out = self.array(source.shape, str(source.dtype).removeprefix("torch."))
        if source.nbytes:
            with self._driver.current():
                self._order(self._gpu.current_handle(), self._stream)
                self._held.append((source, out))
                with timed_on(self._gpu, self._stream, "copy to the host"):
                    ends = address(out), source.data_ptr()
                    self._driver.call("cuMemcpyDtoHAsync", *ends, source.nbytes, self._stream)
                self._order(self._stream, None)
        return out

    def start_lasting(self, tensor: torch.Tensor) -> NDArray[Any]:
        """In place of `with`: the transfer is closed once the array and its views are gone."""
        try:
            pinned = self.start(tensor)
        except BaseException:
            self.close()
            raise
        # Through a memoryview, so that views keep this very array alive.
        whole = np.frombuffer(pinned.data, pinned.dtype)
        self._gpu.close_after(whole, self.close)
        return whole.reshape(pinned.shape)

    @profiled("wait for copies")
    def wait(self) -> None:
        if self._held:
            with self._driver.current():
                self._driver.call("cuEventSynchronize", self._event)
                self._held = []


class Upload(_Transfer):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device, False)

    def send(
        self, *arrays: NDArray[Any], earlier: Sequence[torch.Tensor] = ()
    ) -> list[torch.Tensor]:
        """Upload arrays for the current stream. Call it once, and do not use them afterwards.

        That stream may then also use the `earlier` results of `send_ahead`, which came first.
        """
        tensors, consumer = (
            self._start(arrays, self._gpu.current_handle()),
            self._gpu.current_stream(),
        )
        for tensor in (*tensors, *earlier):
            tensor.record_stream(consumer)
        return tensors

    def send_ahead(self, *arrays: NDArray[Any]) -> list[torch.Tensor]:
        """Like `send`, but no stream waits for them yet."""
        return self._start(arrays, None)

    @profiled("start copies to the device")
    def _start(self, arrays: Sequence[NDArray[Any]], consumer: int | None) -> list[torch.Tensor]:
        sources = list(map(self._pinned, arrays))
        # Allocate on the copy stream: the current stream's memory may still be in use by its
        # kernels, and waiting for them would end the overlap. Without `device`, leaving `stream`
        # would select this thread's own device and create a context there.
        cuda = torch_module()
        with cuda.device(self._gpu.index), cuda.stream(self._gpu.to_device_in_torch):
            tensors = [
                torch.empty(each.shape, dtype=getattr(torch, each.dtype.name), device=self._device)
                for each in sources
            ]
        self._held.append((sources, tensors))
        with self._driver.current():
            with timed_on(self._gpu, self._stream, "copy to the device"):
                for source, tensor in zip(sources, tensors, strict=True):
                    if source.nbytes:
                        ends = tensor.data_ptr(), address(source)
                        self._driver.call("cuMemcpyHtoDAsync", *ends, source.nbytes, self._stream)
            self._order(self._stream, consumer)
        event, blocks = self._event, self._blocks
        self._event, self._blocks, self._held = None, [], []
        self._gpu.hold_until(event, blocks, sources)
        return tensors

    def _pinned(self, array: NDArray[Any]) -> NDArray[Any]:
        is_pinned = any(address(block) == address(array) for block in self._blocks)
        if is_pinned and array.flags.c_contiguous:
            return array
        if (copy := self._pinned_array(array.shape, array.dtype)) is None:
            return np.asarray(array, order="C")
        copy[...] = array
        return copy
