"""A table's rows as an export stores them, in a base or in a delta."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...core.errors import InvalidArgumentError
from ...core.native.arrays import Floats, Words
from ..contents import ROW_DTYPES, widened
from ..kernels.layers import STORED_DTYPES
from ..local.row_access import set_counts
from ..local.table import ShardTable
from ..options import TableOptions
from ..protocol.safetensors_codec import Tensors

_DTYPES = dict(zip([*ROW_DTYPES.values(), np.dtype(np.int8)], STORED_DTYPES, strict=True))
_FLOATS_AT_ONCE = 1 << 20
NO_IDS: Words = np.empty(0, np.int64)


def dtype_of(rows: NDArray[Any]) -> str:
    return _DTYPES[rows.dtype]


class StoredRows(NamedTuple):
    """No id comes twice, in `ids` and `erased` together."""

    ids: Words
    rows: NDArray[Any]
    scales: Floats | None = None
    counts: Words | None = None
    erased: Words = NO_IDS

    @classmethod
    def checked(cls, tensors: Tensors, options: TableOptions) -> "StoredRows":
        """Kernels take these arrays by address, so they must be exactly as expected."""
        count, rows = tensors["ids"].size, tensors["rows"]
        wanted: dict[str, tuple[Any, ...]] = {
            "ids": (np.int64, count),
            "rows": (rows.dtype if rows.dtype in _DTYPES else np.float32, count, options.dim),
        }
        wanted |= {"scales": (np.float32, count)} if rows.dtype == np.int8 else {}
        wanted |= {"counts": (np.int64, count)} if options.count else {}
        wanted |= {"erased": (np.int64, tensors["erased"].size)} if "erased" in tensors else {}
        for name, (dtype, *shape) in wanted.items():
            if (tensors[name].dtype, list(tensors[name].shape)) != (dtype, shape):
                raise InvalidArgumentError(f"{name} must be {np.dtype(dtype)} of shape {shape}")
        return cls(**{name: tensors[name] for name in wanted})

    def tensors(self) -> Tensors:
        found = {name: each for name, each in self._asdict().items() if each is not None}
        return {name: each for name, each in found.items() if len(each) or name != "erased"}

    def widened(self, part: slice) -> Floats:
        rows = self.rows[part]
        if self.scales is not None:
            rows = rows * self.scales[part, None]
        return widened(rows)

    def write_to(self, table: ShardTable) -> None:
        """Doing this twice has the same result."""
        size = _FLOATS_AT_ONCE // table.dim + 1
        with table.lock:
            if len(self.erased):
                table.erase(self.erased)
            for start in range(0, len(self.ids), size):
                part = slice(start, start + size)
                table.put(self.ids[part], self.widened(part))
                if self.counts is not None:
                    set_counts(table.storage, self.ids[part], self.counts[part])


def last_of_each(ids: Words) -> Words:
    """The last place of each distinct id, in the order of the ids."""
    if not len(ids):
        return NO_IDS
    order = np.argsort(ids)
    ordered = ids[order]
    is_first = np.append(True, ordered[1:] != ordered[:-1])
    return order if is_first.all() else np.maximum.reduceat(order, np.flatnonzero(is_first))
