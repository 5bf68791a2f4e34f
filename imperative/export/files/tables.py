"""The files that hold an export's rows: a base's tables and index, and deltas."""

import itertools
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ....core.urls import Url
from ....store.contents import ROW_DTYPES
from ....store.embedded import EmbeddedTable
from ....store.local.row_access import reserve_for
from ....store.mapped.layer import build_index
from ....store.mapped.stored_rows import NO_IDS, StoredRows, dtype_of
from ....store.mapped.table import MappedTable
from ....store.options import OptimizerSettings, TableOptions
from ....store.protocol import safetensors_codec as tensor_bytes
from ....store.protocol.messages import frame
from ....store.protocol.safetensors_codec import Tensors
from ....store.transfer.sorted_rows import RowStream
from .folder import Export
from .manifest import damaged

LoadedTable = EmbeddedTable | MappedTable

# A scale must not be 0, and 127 times it must stay finite however that rounds.
_SCALE_RANGE = torch.finfo(torch.float32).tiny, torch.finfo(torch.float32).max / 127.0001
# A larger delta is mapped, so that workers share its rows too.
_MOST_COPIED_BYTES, _DELTAS_AT_ONCE = 1 << 18, 16
_IN_PARTS = "rows", "scales"


def as_stored(own: StoredRows, dtype: str | None) -> StoredRows:
    """Takes rows in their table's dtype, which it may overwrite."""
    if dtype in (None, dtype_of(own.rows)):
        return own
    rows = torch.from_numpy(own.widened(slice(None)))
    if dtype != "int8":
        kind = getattr(torch, str(dtype))
        narrowed = rows.clamp_(-torch.finfo(kind).max, torch.finfo(kind).max).to(kind)
        bits = narrowed.view(torch.int32 if dtype == "float32" else torch.int16)
        return own._replace(rows=bits.numpy().view(ROW_DTYPES[str(dtype)]))
    if rows.shape[1] == 1:  # its scale alone would be as large as the row
        return own._replace(rows=rows.numpy())
    scales = rows.abs().amax(dim=1).div_(127).clamp_(*_SCALE_RANGE)
    small = rows.div_(scales[:, None]).round_().to(torch.int8)
    return own._replace(rows=small.numpy(), scales=scales.numpy())


def write_table(path: Path, options: TableOptions, stream: RowStream, dtype: str | None) -> None:
    kept = {"init": options.init, "init_scale": options.init_scale, "dtype": options.dtype}
    if options.cache_rows:
        kept["cache_rows"] = options.cache_rows
    streams, seed = {"": stream._replace(erased=NO_IDS)}, np.array(options.seed, np.int64)
    write_arrays(path, {"seed": seed}, streams, dtype, options=json.dumps(kept))


def write_arrays(
    path: Path,
    tensors: Tensors,
    streams: Mapping[str, RowStream],
    dtype: str | None = None,
    **metadata: str,
) -> None:
    """`streams` are tables' rows, by the prefix of their names, to be stored as `dtype`.

    The header gets a sum of the data, so that it tells this file from another version's.
    """
    whole, streamed, total = dict(tensors), {}, 0
    for prefix, stream in streams.items():
        like = as_stored(
            StoredRows(stream.ids, stream.like, None, stream.counts, stream.erased), dtype
        )
        for name, array in like.tensors().items():
            if name in _IN_PARTS:
                shape = len(stream.ids), *array.shape[1:]
                streamed[prefix + name] = np.broadcast_to(np.zeros((), array.dtype), shape)
            else:
                whole[prefix + name] = array
    arrays = whole | streamed
    _, positions = tensor_bytes.lay_out(arrays, {**metadata, "sum": "0" * 16})
    with path.open("xb") as file:
        for name, array in itertools.chain(whole.items(), _parts_of(streams, dtype)):
            file.seek(positions[name])
            positions[name] += file.write(frame(array))
            total += _word_sum(array)
        file.seek(0)
        file.write(tensor_bytes.lay_out(arrays, {**metadata, "sum": f"{total % 2**64:016x}"})[0])


def _parts_of(
    streams: Mapping[str, RowStream], dtype: str | None
) -> Iterator[tuple[str, NDArray[Any]]]:
    for prefix, stream in streams.items():
        for rows in stream.parts:
            for name, array in as_stored(StoredRows(NO_IDS, rows), dtype).tensors().items():
                if name in _IN_PARTS:
                    yield prefix + name, array


def _word_sum(array: NDArray[Any]) -> int:
    data = np.frombuffer(frame(array), np.uint8)
    whole = len(data) // 8 * 8
    return int(data[:whole].view(np.uint64).sum()) + int(data[whole:].sum())


def read_tables(
    export: Export, numbers: list[int], *, mmap: bool = False, verify: bool = True
) -> dict[int, LoadedTable]:
    """These tables, with all deltas applied. Only mapped ones may go without `verify`."""
    manifest, indexes = export.manifest, {}
    # On a disk a damaged index is reported even if it is not needed, since checking it is cheap.
    if manifest.index and (mmap or isinstance(export.folder, Path)):
        with _blaming(export.folder / manifest.index):
            indexes = tensor_bytes.decode([export.map(manifest.index, verify=verify)])
    tables: dict[int, LoadedTable] = {}
    for number in numbers:
        entry = manifest.tables[number]
        with _blaming(export.folder / entry.file):
            options, stored = read_table_file(export.map(entry.file, verify=verify))
            if mmap:
                index = indexes[str(number)] if manifest.index else build_index(stored.ids)
                tables[number] = MappedTable(entry.table, options, stored, index)
            else:
                tables[number] = table = EmbeddedTable(entry.table, options, OptimizerSettings())
                table.storage.reserve(len(stored.ids))
                stored.write_to(table)
    for start in range(0, len(manifest.deltas), _DELTAS_AT_ONCE):
        for change in prepare_deltas(export, manifest.deltas[start:][:_DELTAS_AT_ONCE], tables):
            change()
    return tables


def read_table_file(content: memoryview) -> tuple[TableOptions, StoredRows]:
    tensors, metadata = tensor_bytes.decode_with_metadata([content])
    kept = json.loads(metadata["options"])
    options = TableOptions(
        tensors["rows"].shape[1],
        int(tensors["seed"]),
        kept["init"],
        kept["init_scale"],
        # The table's own dtype, since its initial values are rounded to that.
        kept.get("dtype", "float32"),
        cache_rows=kept.get("cache_rows", 0),
        count="counts" in tensors,
    )
    return options, StoredRows.checked(tensors, options)


def prepare_deltas(
    export: Export, names: list[str], tables: Mapping[int, LoadedTable]
) -> list[Callable[[], None]]:
    """Checks them, and takes the memory that they need. Each result then changes one table."""
    changes: dict[int, list[StoredRows]] = {}
    for name in names:
        listed = export.manifest.files.get(name)
        is_large = listed is not None and listed.bytes > _MOST_COPIED_BYTES
        with _blaming(export.folder / name):
            content = export.map(name, verify=True) if is_large else export.read(name)
            for number, part in tensor_bytes.unnest(tensor_bytes.decode([content])).items():
                if number in tables:
                    delta = StoredRows.checked(part, tables[number].options)
                    changes.setdefault(number, []).append(delta)
    return [prepare_change(tables[number], own) for number, own in changes.items()]


def prepare_change(table: LoadedTable, deltas: list[StoredRows]) -> Callable[[], None]:
    """The result may be called again."""
    if isinstance(table, MappedTable):
        return table.prepare(deltas)
    ids = np.unique(np.concatenate([each.ids for each in deltas])) if deltas[1:] else deltas[0].ids
    with table.lock:
        reserve_for(table.storage, ids)
        table.erase(NO_IDS)  # so that the change, for which calls wait, has nothing to compile

    def change() -> None:
        for each in deltas:
            each.write_to(table)

    return change


def describe_table(export: Export, name: str) -> dict[str, Any]:
    with _blaming(export.folder / name):
        options, stored = read_table_file(export.outline(name))
    return {"dim": options.dim, "dtype": dtype_of(stored.rows), "rows": len(stored.ids)}


def count_changes(export: Export, name: str) -> dict[str, int]:
    with _blaming(export.folder / name):
        parts = tensor_bytes.unnest(tensor_bytes.decode([export.outline(name)])).values()
        return {
            "rows": sum(each["ids"].size for each in parts),
            "erased": sum(each.get("erased", NO_IDS).size for each in parts),
        }


@contextmanager
def _blaming(path: Path | Url) -> Iterator[None]:
    """For a file that matches its checksum, and still is not what it should be."""
    try:
        yield
    except (LookupError, TypeError, ValueError) as error:
        raise damaged(path, repr(error)) from error
