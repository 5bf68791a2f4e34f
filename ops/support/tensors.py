"""Checks that serve tensors and specs alike, and the passage between tensors and the store."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from ...core.device.driver import is_staged
from ...core.device.transfers import Download, Upload
from ...core.errors import InvalidArgumentError
from ...core.tensor_spec import Size, TensorSpec
from ...store.bags import check_id_count

Typed: TypeAlias = torch.Tensor | TensorSpec


def expect(name: str, value: Typed, dtype: torch.dtype, shape: Sequence[Size] | None) -> None:
    """Sizes are compared where both are numbers; a name or None in `shape` stands for any."""
    if value.dtype != dtype:
        raise InvalidArgumentError(f"{name} must be {dtype}, got {value.dtype}; convert it")
    if shape is None:
        return
    found = value.shape
    fits = len(shape) == len(found)
    for wanted, size in zip(shape, found, strict=False):
        if type(wanted) is type(size) is int and wanted != size:
            fits = False
    if not fits:
        sizes = ", ".join("?" if size is None else str(size) for size in shape)
        raise InvalidArgumentError(f"{name} must have shape [{sizes}], got {list(found)}")


def expect_ids_and_rows(ids: Typed, name: str, rows: Typed, dim: int) -> None:
    expect("ids", ids, torch.int64, None)
    expect(name, rows, torch.float32, (*ids.shape, dim))


def to_array(tensor: torch.Tensor, *, contiguous: bool = True) -> NDArray[Any]:
    """The tensor's data in host memory, shared with it where possible."""
    check_has_data(tensor)
    if not tensor.is_cpu and is_staged(tensor.device):
        return to_arrays(tensor)[0]
    if tensor.requires_grad or not tensor.is_cpu or tensor.is_neg():
        tensor = tensor.detach().cpu().resolve_neg()
    # Not .numpy(), which would forbid the caller ever to resize this tensor.
    return np.from_dlpack(tensor.contiguous() if contiguous else tensor)


def to_arrays(*tensors: torch.Tensor) -> list[NDArray[Any]]:
    """`to_array` of each, with one wait for each GPU."""
    if all(tensor.is_cpu for tensor in tensors):
        return list(map(to_array, tensors))
    with on_host(*tensors) as arrays:
        # Those that lie in a pinned buffer are views of it.
        return [
            a if t.is_cpu or a.base is None else a.copy()
            for t, a in zip(tensors, arrays, strict=True)
        ]


@contextmanager
def on_host(*tensors: torch.Tensor, contiguous: bool = True) -> Iterator[list[NDArray[Any]]]:
    """Like `to_arrays`, but saves a copy: the arrays are valid only in the block."""
    with Staging() as staging:
        arrays = [
            to_array(each, contiguous=contiguous) if each.is_cpu else staging.start(each)
            for each in tensors
        ]
        staging.wait()
        yield arrays


class Staging(ExitStack):
    """Tensors of any devices on their way to the host. See `Download`."""

    def __init__(self, *, off_thread: bool = False) -> None:
        super().__init__()
        self._off_thread = off_thread
        self._downloads: dict[torch.device, Download] = {}

    def start(self, tensor: torch.Tensor, out: NDArray[Any] | None = None) -> NDArray[Any]:
        """Only a tensor on a GPU goes to `out`."""
        device = tensor.device
        if not is_staged(device):
            array = to_array(tensor)
            return array.copy() if self._off_thread else array
        check_has_data(tensor)
        if device not in self._downloads:
            download = Download(device, off_thread=self._off_thread)
            self._downloads[device] = self.enter_context(download)
        return self._downloads[device].start(tensor, out)

    def wait(self) -> None:
        for download in self._downloads.values():
            download.wait()


def check_has_data(tensor: torch.Tensor) -> None:
    """Call this before anything reads the tensor, a cast included."""
    if tensor.is_meta or tensor.is_nested or tensor.layout != torch.strided:
        kind = "a meta" if tensor.is_meta else "a nested" if tensor.is_nested else "a sparse"
        raise InvalidArgumentError(f"a dense tensor that holds data is needed, got {kind} tensor")
    # torch lets a storage be shrunk under its tensor, as FSDP does.
    if count := tensor.numel():
        if not tensor.is_contiguous():
            steps = zip(tensor.shape, tensor.stride(), strict=True)
            count = 1 + sum((size - 1) * step for size, step in steps)
        needed = (tensor.storage_offset() + count) * tensor.element_size()
        if tensor.untyped_storage().nbytes() < needed:
            raise InvalidArgumentError(
                f"a tensor of shape {list(tensor.shape)} has lost its storage; pass one with data"
            )


def is_plain_ids(tensor: torch.Tensor, columns: int) -> bool:
    """Whether a kernel may read it by its address, as int64 [n, columns]."""
    shape = tensor.shape
    return (
        tensor.dtype is torch.int64
        and len(shape) == 2
        and shape[1] == columns
        and tensor.is_cpu
        and tensor.is_contiguous()
        and not tensor.is_neg()
        and tensor.untyped_storage().nbytes() >= 8 * (tensor.storage_offset() + shape[0] * columns)
    )


def check_ids(tensor: torch.Tensor) -> None:
    expect("ids", tensor, torch.int64, None)
    check_id_count(tensor.numel())


def to_ids(tensor: torch.Tensor) -> NDArray[np.int64]:
    check_ids(tensor)
    return to_array(tensor)


def to_tensor(array: NDArray[Any], beside: torch.Tensor) -> torch.Tensor:
    """Hand an array over to torch, on the device of another tensor."""
    if beside.is_cpu:
        return torch.from_numpy(array)
    if not is_staged(beside.device):
        return torch.from_numpy(array).to(beside.device)
    with Upload(beside.device) as upload:
        return upload.send(array)[0]
