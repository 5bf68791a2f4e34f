"""Products with a matrix in CSR form. torch's are in beta, and their sums depend on threads."""

import numpy as np
from numpy.typing import NDArray

from .....core.native.arrays import Floats, Words
from .....core.native.jit import kernel

Places = NDArray[np.int32]
Values = NDArray[np.float64]


@kernel
def multiply(offsets: Words, places: Places, values: Floats, vector: Values, out: Values) -> None:
    for row in range(len(out)):
        total = 0.0
        for at in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
            total += values[at] * vector[np.uint32(places[at])]
        out[row] = total


@kernel
def add_transposed(
    offsets: Words, places: Places, values: Floats, vector: Values, out: Values
) -> None:
    for row in range(len(vector)):
        factor = vector[row]
        for at in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
            out[np.uint32(places[at])] += values[at] * factor
