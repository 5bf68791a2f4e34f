"""The CUDA driver, with every return code checked, in the context that torch uses."""

import functools
import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from ..errors import DeviceError, OutOfMemoryError, SparseloomError

# ROCm also calls itself cuda. Like other accelerators, it is served by torch's own copies.
DEVICE_TYPE = None if torch.version.hip else "cuda"

# The driver's flags, as cuda.h defines them.
STREAM_NON_BLOCKING, STREAM_LEGACY, HOST_PORTABLE = 1, 1, 1
EVENT_TIMED, EVENT_BLOCKING_SYNC, EVENT_DISABLE_TIMING = 0, 1, 2
_OUT_OF_MEMORY, _NOT_INITIALIZED, _NOT_READY = 2, 3, 600
_STREAM_CAPTURE_ERRORS = (*range(900, 909), 918)
_CAPTURE_ADVICE = "Tables are read and written on the host; keep their ops out of a CUDA graph"


def is_staged(device: torch.device) -> bool:
    """Whether copies to and from the device go through our pinned buffers and streams."""
    return device.type == DEVICE_TYPE


def torch_module() -> Any:
    """`torch.cuda`."""
    return getattr(torch, DEVICE_TYPE or "cuda")


@functools.cache
def bindings() -> Any:
    """The initialised `cuda.bindings.driver`."""
    try:
        module = importlib.import_module("cuda.bindings.driver")
    except ImportError as error:
        raise DeviceError("CUDA needs the package cuda-bindings; install it with pip") from error
    try:
        (code,) = module.cuInit(0)
    except RuntimeError as error:  # with no driver to ask, there is no code either
        raise DeviceError(
            f"CUDA needs NVIDIA's driver, which could not be loaded; install it, or use the CPU. "
            f"{error}"
        ) from error
    if code:
        raise DeviceError(
            f"NVIDIA's driver could not start: {code.name}; check nvidia-smi and "
            "CUDA_VISIBLE_DEVICES, or use the CPU"
        )
    return module


def has_gpu() -> bool:
    return DEVICE_TYPE is not None and bool(torch_module().is_available())


def require_cuda() -> None:
    """Raises a `DeviceError` that says what is missing."""
    if DEVICE_TYPE is not None:
        bindings()
    if not torch_module().is_available():
        raise DeviceError(
            f"torch {torch.__version__} cannot use a GPU here; install a CUDA build of torch that "
            "suits the driver, or use the CPU"
        )


def refuse_capture() -> None:
    """Before any call of the driver, whose refusal would spoil the capture and hide this error."""
    torch_module().current_device()  # in a forked child, this fails with a clearer message
    if torch_module().is_current_stream_capturing():
        raise DeviceError(f"this stream is being captured. {_CAPTURE_ADVICE}")


def devices_in_use() -> list[int]:
    """The GPUs on which this process has a context. Using another would create one there."""
    indices = range(torch_module().device_count())
    return [n for n in indices if _call("cuDevicePrimaryCtxGetState", _call("cuDeviceGet", n))]


def _call(name: str, *arguments: Any) -> Any:
    """Call a driver function, check its return code, and return its last result."""
    function = getattr(bindings(), name)
    try:
        code, *results = function(*arguments)
    except RuntimeError as error:  # the installed driver lacks the function
        raise DeviceError(
            f"NVIDIA's driver has no {name} that suits cuda-bindings; update it. {error}"
        ) from error
    if code:
        raise _failure(name, code)
    return results[-1] if results else None


class Driver:
    """One device's primary context, which is torch's. Calls belong inside `current()`."""

    call = staticmethod(_call)

    def __init__(self, index: int) -> None:
        self._pid = os.getpid()
        self._context = _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", index))

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make the context current. The calling thread may have none, or another device's."""
        _call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            _call("cuCtxPopCurrent")

    def is_complete(self, event: Any) -> bool:
        (code,) = bindings().cuEventQuery(event)
        if code and code != _NOT_READY:
            raise _failure("cuEventQuery", code)
        return not code

    def release(self, name: str, handle: Any) -> None:
        """Free `handle` with the function `name`, in any thread. Later calls report failures."""
        if os.getpid() == self._pid:  # a forked child may not use CUDA, even to clean up
            with suppress(SparseloomError), self.current():
                _call(name, handle)


def _failure(call: str, code: Any) -> Exception:
    if code == _OUT_OF_MEMORY:
        return OutOfMemoryError(
            f"CUDA's {call} ran out of memory; free some, or use smaller batches"
        )
    if code == _NOT_INITIALIZED:
        advice = "A forked process cannot use its parent's CUDA; start it with 'spawn'"
    elif code in _STREAM_CAPTURE_ERRORS:
        advice = _CAPTURE_ADVICE
    else:
        advice = "The cause may be an earlier kernel; to find it, run with CUDA_LAUNCH_BLOCKING=1"
    return DeviceError(f"CUDA's {call} failed with {code.name}. {advice}")
