"""Named arrays in the safetensors layout, for files and for messages.

The library copies every array on the way in and out, and has no bfloat16 without torch.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import msgspec
import numpy as np
from numpy.typing import NDArray

from ...core.errors import InvalidArgumentError
from ...core.memory.allocator import LINE_BYTES
from ...core.native.arrays import address
from ..contents import BFLOAT16
from .messages import frame

Tensors: TypeAlias = dict[str, NDArray[Any]]

# Types that numpy lacks are raw bits under torch's name.
DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(np.bool_),
    "BF16": BFLOAT16,
    "F8_E4M3": np.dtype([("float8_e4m3fn", "u1")]),
    "F8_E5M2": np.dtype([("float8_e5m2", "u1")]),
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class _Entry(msgspec.Struct):
    dtype: str
    shape: list[int]
    data_offsets: tuple[int, int]


_METADATA, _decode_entry = "__metadata__", msgspec.json.Decoder(_Entry).decode


def size_of(tensors: Mapping[str, NDArray[Any]]) -> int:
    return sum(array.nbytes for array in tensors.values())


def encode(tensors: Tensors) -> list[memoryview]:
    """The header, then each array's own memory. Joined, they are a safetensors file."""
    header, positions = lay_out(tensors)
    return [memoryview(header), *(frame(np.ascontiguousarray(tensors[name])) for name in positions)]


def lay_out(
    tensors: Tensors, metadata: Mapping[str, str] | None = None
) -> tuple[bytes, dict[str, int]]:
    """A file's header, and where each array starts in it, in rising order. It reads no data.

    With `metadata` it is one to be mapped, whose largest array starts a cache line if it can.
    """
    entries, end = {}, 0
    # The widest first, so that every array is aligned.
    for name, array in sorted(tensors.items(), key=lambda item: -item[1].itemsize):
        entries[name] = _Entry(_NAMES[array.dtype], list(array.shape), (end, end + array.nbytes))
        end += array.nbytes
    header = msgspec.json.encode(entries if metadata is None else {_METADATA: metadata, **entries})
    header += b" " * (-len(header) % 8)
    if metadata is not None and tensors:
        offset = entries[max(tensors, key=lambda name: tensors[name].nbytes)].data_offsets[0]
        header += b" " * (-(8 + len(header) + offset - offset % 8) % LINE_BYTES)
    header = len(header).to_bytes(8, "little") + header
    return header, {name: len(header) + each.data_offsets[0] for name, each in entries.items()}


def header_end(start: memoryview) -> int:
    return 8 + int.from_bytes(start[:8], "little")


def decode(parts: Sequence[memoryview]) -> Tensors:
    """Takes what `encode` gave, joined or not. The arrays share its memory."""
    return decode_with_metadata(parts)[0]


def decode_with_metadata(parts: Sequence[memoryview]) -> tuple[Tensors, dict[str, str]]:
    try:
        start = header_end(parts[0])
        listed = msgspec.json.decode(parts[0][8:start], type=dict[str, msgspec.Raw])
        metadata = msgspec.json.decode(listed.pop(_METADATA, b"{}"), type=dict[str, str])
        entries, data = list(map(_decode_entry, listed.values())), parts[0][start:]
        memories = parts[1:] or [data[slice(*each.data_offsets)] for each in entries]
        return dict(zip(listed, map(_array, entries, memories), strict=True)), metadata
    except (msgspec.DecodeError, ValueError, LookupError, OverflowError) as error:
        raise InvalidArgumentError(f"the bytes are not safetensors: {error}") from error


def _array(entry: _Entry, memory: memoryview) -> NDArray[Any]:
    array = np.frombuffer(memory, DTYPES[entry.dtype])
    if math.prod(entry.shape) != len(array) or min(entry.shape, default=0) < 0:
        raise ValueError(f"{len(array)} values do not have the shape {entry.shape}")
    return (array.copy() if address(array) % array.itemsize else array).reshape(entry.shape)


def nest(groups: Mapping[int, Tensors]) -> Tensors:
    return {f"{n}/{name}": array for n, group in groups.items() for name, array in group.items()}


def unnest(tensors: Tensors) -> dict[int, Tensors]:
    """The groups that `nest` took, by rising number."""
    groups: dict[int, Tensors] = {}
    for key, array in tensors.items():
        number, _, name = key.partition("/")
        if not number.isdecimal():
            raise InvalidArgumentError(f"the tensor {key!r:.100} belongs to no piece")
        groups.setdefault(int(number), {})[name] = array
    return dict(sorted(groups.items()))
