"""A table's contents as arrays, and the checks that every kind of table makes on them."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..core.errors import InvalidArgumentError
from ..core.native.arrays import Floats, Words

# numpy lacks it, so it is raw bits under torch's name.
BFLOAT16 = np.dtype([("bfloat16", "u2")])
ROW_DTYPES: dict[str, np.dtype[Any]] = {
    "float32": np.dtype(np.float32),
    "float16": np.dtype(np.float16),
    "bfloat16": BFLOAT16,
}


def widened(rows: NDArray[Any]) -> Floats:
    if rows.dtype == BFLOAT16:
        return (rows.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return rows.astype(np.float32, copy=False)


class OptimizerState(NamedTuple):
    """Each row's optimizer state, sorted by id, and the steps that led to it."""

    ids: Words
    values: Floats
    steps: int


def check_rows(
    table: str, what: str, ids: Words, rows: Floats, width: int, finite: bool = True
) -> None:
    if rows.shape != (*ids.shape, width):
        raise InvalidArgumentError(
            f"{what} for table {table!r} must have shape {(*ids.shape, width)}, got {rows.shape}"
        )
    # min and max pass NaN on, and need no scratch array.
    if finite and rows.size and not np.isfinite([rows.min(), rows.max()]).all():
        bad = ids[~np.isfinite(rows).all(axis=-1)].flat[0]
        raise InvalidArgumentError(
            f"the row given for id {bad} of table {table!r} is NaN or infinite; nothing was changed"
        )


def refuse_other_state(table: str, current: str, steps: int, wanted: str) -> None:
    if wanted != current and steps:
        raise InvalidArgumentError(
            f"table {table!r} was trained with {current}, not {wanted}; "
            "pass reset_state=True to the optimizer to keep the rows and drop that state"
        )


def check_counts(counts: Floats) -> None:
    if not ((counts >= 0) & (counts <= np.finfo(np.float32).max)).all():
        raise InvalidArgumentError("shows and clicks must be finite and at least 0")


def with_hit_rate(counts: dict[str, Any]) -> dict[str, Any]:
    """Completes the statistics of a table on disk."""
    return {**counts, "hit_rate": 1 - counts["misses"] / max(counts["hits"] + counts["misses"], 1)}
