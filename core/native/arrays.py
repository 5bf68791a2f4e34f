"""The array types that kernels take, and the address of an array's data."""

import ctypes
from array import array
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..errors import SparseloomError

# Always C-contiguous: kernels take them by address.
Words: TypeAlias = NDArray[np.int64]
Floats: TypeAlias = NDArray[np.float32]
Block: TypeAlias = NDArray[np.uint8]

# In numpy's ABI the data pointer follows the object's header. `.ctypes` is ten times slower.
_POINTER_OFFSET = object.__basicsize__
_word_at = ctypes.c_size_t.from_address


def address(data: NDArray[Any] | None) -> int:
    """Where the data starts, or 0 for None. The caller keeps the array alive."""
    if data is not None and not isinstance(data, np.ndarray):
        raise TypeError(f"expected an array, got {type(data).__name__}")
    return 0 if data is None else _word_at(id(data) + _POINTER_OFFSET).value


def aligned_bytes(size: int, alignment: int) -> Block:
    """Uninitialised."""
    block = np.empty(size + alignment, np.uint8)
    return block[-address(block) % alignment :][:size]


class Packed(array):  # type: ignore[type-arg]
    """A few numbers for a kernel. Making one is several times faster than through numpy."""

    __slots__ = ()

    @property
    def address(self) -> int:
        """The caller keeps this object alive."""
        return self.buffer_info()[0]

    def __deepcopy__(self, memo: object) -> "Packed":
        return Packed(self.typecode, self)  # the base class would give one of its own


# Each takes an iterable of numbers.
packed, packed_doubles = partial(Packed, "q"), partial(Packed, "d")


def _check_pointer_offset() -> None:
    """A wrong address would let kernels overwrite other memory, so refuse to start."""
    whole = np.zeros(4, np.int64)
    if any(address(each) != each.ctypes.data for each in (whole, whole[1:])):
        raise SparseloomError(
            f"numpy {np.__version__} on this Python lays its arrays out in a way that Sparseloom "
            "does not know; upgrade Sparseloom, or install an earlier numpy"
        )


_check_pointer_offset()
