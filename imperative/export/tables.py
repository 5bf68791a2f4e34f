"""An export's table files.

Each is safetensors: `ids` int64 [n], sorted; `rows` [n, dim]; with int8 rows, `scales` float32 [n];
`seed` int64 []; for a table that counts, `counts` int64 [n]; and the metadata `options`, a JSON
object with `init`, `init_scale`, `dtype` and, unless it is 0, `cache_rows`.
"""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from numpy.typing import NDArray

from ...core.dispatch import apply
from ...core.native.arrays import Words
from ...core.process.locks import locked
from ...ops.table.retrieval import TableSetCounts
from ...store.options import TableOptions
from ...store.transfer.copier import copy_out
from ...store.transfer.sorted_rows import SortedRows
from ..table import Table, private_table
from .folder import damaged, table_file

ROW_DTYPES = ("float32", "float16", "bfloat16", "int8")
# A scale must not be 0, and 127 times it must stay finite however that rounds.
_SCALE_RANGE = torch.finfo(torch.float32).tiny, torch.finfo(torch.float32).max / 127.0001


def write_tables(tables: Sequence[Table], folder: Path, dtype: str | None) -> None:
    """Write the rows of one step, whoever trains the tables meanwhile."""
    backends = {table_file(n): table._handle.settled() for n, table in enumerate(tables)}
    with tempfile.TemporaryFile(dir=folder) as scratch:
        copied = SortedRows(scratch)
        with locked(backends.values()):
            copy_out(backends, copied, weights_only=True)
        for name, options in copied.options.items():
            _write_table(folder / name, options, *copied.items(name), dtype or options.dtype)


def read_table_file(path: Path, name: str) -> Table:
    try:
        with safetensors.safe_open(path, "pt") as file:
            options = json.loads(file.metadata()["options"])
            ids, rows, seed = map(file.get_tensor, ("ids", "rows", "seed"))
            counts = file.get_tensor("counts") if "counts" in file.keys() else None  # noqa: SIM118
            if rows.dtype == torch.int8:
                rows = rows * file.get_tensor("scales")[:, None]
        init = {key: options[key] for key in ("init", "init_scale")}
        # The table's own dtype, since its initial values are rounded to that.
        dtype = options.get("dtype", "float32")
        init["cache_rows"] = options.get("cache_rows", 0)
        init["count"] = counts is not None
        table = private_table(name, rows.shape[1], seed=int(seed), dtype=dtype, **init)
        table.put(ids, rows)
        if counts is not None:
            apply(TableSetCounts(table._reference), ids, counts)
    except (safetensors.SafetensorError, OSError, LookupError, TypeError, ValueError) as error:
        raise damaged(path, repr(error)) from error
    return table


def _stored_rows(rows: torch.Tensor, dtype: str) -> dict[str, torch.Tensor]:
    if dtype != "int8":
        largest = torch.finfo(getattr(torch, dtype)).max
        return {"rows": rows.clamp_(-largest, largest).to(getattr(torch, dtype))}
    if rows.shape[1] == 1:  # its scale alone would be as large as the row
        return {"rows": rows}
    scales = rows.abs().amax(dim=1).div_(127).clamp_(*_SCALE_RANGE)
    return {"rows": rows.div_(scales[:, None]).round_().to(torch.int8), "scales": scales}


def _write_table(
    path: Path, options: TableOptions, ids: Words, stored: NDArray[Any], counts: Words, dtype: str
) -> None:
    rows = torch.from_numpy(stored.view(f"i{stored.itemsize}")).view(getattr(torch, options.dtype))
    tensors = {"ids": torch.from_numpy(ids), "seed": torch.tensor(options.seed, device="cpu")}
    tensors |= _stored_rows(rows if dtype == options.dtype else rows.float(), dtype)
    if options.count:
        tensors["counts"] = torch.from_numpy(counts)
    kept = {"init": options.init, "init_scale": options.init_scale, "dtype": options.dtype}
    if options.cache_rows:
        kept["cache_rows"] = options.cache_rows
    safetensors.torch.save_file(tensors, path, {"options": json.dumps(kept)})
