"""Tables in `model.onnx.data`, and the nodes that find and read their rows.

Tables whose rows are alike lie end to end in one bank, so the same few nodes read any number of
them. A table's rows are sorted by id. Its index lists the ids again, by the top bits of
`id * multiplier`, so a lookup compares a short window of them from where the id's bucket starts.
"""

import os
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper

from ....core.errors import InvalidArgumentError
from ....core.native.arrays import Words
from ....store.handles import TableHandle
from ....store.mapped.layer import build_index
from ....store.mapped.stored_rows import dtype_of
from ....store.mapped.table import MappedTable
from ....store.options import TableOptions
from ....store.protocol.messages import frame
from ....store.transfer.sorted_rows import SortedRows
from ...table import Table, table_for
from ..files.tables import as_stored
from .builder import FLOAT, INT32, INT64, Builder, Value
from .initial import initial_rows, rounded, shift_right

# onnxruntime may merge a small tensor with one that gives a shape, which cannot be external.
LARGEST_INLINE_BYTES = 1024
_ROW_TYPES = {
    "float32": FLOAT,
    "float16": TensorProto.FLOAT16,
    "bfloat16": TensorProto.BFLOAT16,
    "int8": TensorProto.INT8,
}
_ALIGNMENT, _SHORT_WINDOW, _MULTIPLIERS_TRIED = 4096, 16, 16


class _Member(NamedTuple):
    """A table's place in its bank."""

    first: int
    end: int
    first_bucket: int
    multiplier: int
    shift: np.uint64
    seed: int
    scale: np.float32


@dataclass(eq=False)
class Bank:
    options: TableOptions
    members: list[_Member] = field(default_factory=list)
    arrays: dict[str, Value] = field(default_factory=dict)
    window: int = 1


class Place(NamedTuple):
    bank: Bank
    number: int
    ids: Words


def _index(ids: Words) -> tuple[int, int, NDArray[np.uint32], NDArray[np.uint32], int]:
    """The multiplier, the buckets' bits and starts, the ids' order, and the fullest one's size."""
    bits, draw = max(len(ids).bit_length() - 1, 1), random.Random(0)

    def buckets_for(multiplier: int) -> Words:
        return ((ids * multiplier).view(np.uint64) >> np.uint64(64 - bits)).view(np.int64)

    widths = {}
    for _ in range(_MULTIPLIERS_TRIED):
        multiplier = draw.getrandbits(63) | 1
        widths[multiplier] = int(np.bincount(buckets_for(multiplier)).max(initial=1))
        if widths[multiplier] <= _SHORT_WINDOW:
            break
    best = min(widths, key=widths.__getitem__)
    sizes = np.bincount(buckets := buckets_for(best), minlength=1 << bits)
    starts, order = sizes.cumsum() - sizes, buckets.argsort(kind="stable")
    return best, bits, starts.astype(np.uint32), order.astype(np.uint32), widths[best]


class Rows:
    def __init__(self, g: Builder, file: BinaryIO) -> None:
        self.g, self._file, self.file_name = g, file, os.path.basename(file.name)
        # Over the file's own rows, so that they tell exactly what the ONNX model must answer.
        self.tables: dict[str, Table] = {}
        self._places: dict[TableHandle, Place] = {}
        self._columns: dict[Any, Value] = {}

    def append(self, data: Any) -> int:
        """Returns its offset in the file."""
        offset = self._file.seek(-self._file.tell() % _ALIGNMENT, 1)
        self._file.write(data)
        return offset

    def _since(self, offset: int, dtype: int, shape: Sequence[int]) -> Value:
        tensor, length = TensorProto(data_type=dtype, dims=shape), self._file.tell() - offset
        if length <= LARGEST_INLINE_BYTES:
            self._file.seek(offset)
            tensor.raw_data = self._file.read(length)
        else:
            tensor.data_location = TensorProto.EXTERNAL
            place = {"location": self.file_name, "offset": offset, "length": length}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
        return self.g.initializer(tensor)

    def _store(self, parts: Sequence[NDArray[Any]], spare: int = 1) -> Value:
        """The zeros after them are what a search for an absent id may read."""
        offset, dtype = self.append(b""), parts[0].dtype
        self._file.writelines(map(frame, [*parts, np.zeros(spare, dtype)]))
        size = sum(map(len, parts)) + spare
        return self._since(offset, helper.np_dtype_to_tensor_dtype(dtype), [size])

    def write(self, rows: SortedRows, names: dict[str, str], dtype: str | None) -> None:
        """Memory holds one table's rows at a time."""
        alike: dict[Any, dict[str, str]] = {}
        for key, name in names.items():
            options = rows.options[key]
            alike.setdefault((options.dim, options.dtype, options.init), {})[key] = name
        for own in alike.values():
            self._write_bank(rows, own, dtype)

    def _write_bank(self, rows: SortedRows, names: dict[str, str], dtype: str | None) -> None:
        bank, offset = Bank(rows.options[next(iter(names))]), self.append(b"")
        parts: dict[str, list[NDArray[Any]]] = {}
        end = buckets = 0
        for key, name in names.items():
            options, stored = rows.options[key], as_stored(rows.items(key), dtype)
            start, ids = self._file.tell(), stored.ids
            self._file.write(frame(stored.rows))
            self._file.flush()
            if len(ids):
                mapped = np.memmap(
                    self._file.name, stored.rows.dtype, "r", start, stored.rows.shape
                )
                stored = stored._replace(rows=np.asarray(mapped))
            handle = TableHandle(
                MappedTable(name, options, stored, build_index(ids)), is_private=True
            )
            self.tables[key] = table_for(handle)
            self._places[handle] = Place(bank, len(bank.members), ids)
            multiplier, bits, starts, order, width = _index(ids)
            own: dict[str, Any] = {"starts": starts, "keys": ids[order], "entries": order}
            for part, array in (own | {"scales": stored.scales}).items():
                if array is not None:
                    parts.setdefault(part, []).append(array)
            hashing = buckets, multiplier, np.uint64(64 - bits)
            first_values = options.seed, np.float32(options.init_scale)
            bank.members.append(_Member(end, end + len(ids), *hashing, *first_values))
            end, buckets = end + len(ids), buckets + len(starts)
            bank.window = max(bank.window, width)
        self._file.write(bytes(options.dim * stored.rows.itemsize))
        kind = _ROW_TYPES[dtype_of(stored.rows)]
        bank.arrays["rows"] = self._since(offset, kind, [end + 1, options.dim])
        bank.arrays |= {name: self._store(own, bank.window) for name, own in parts.items()}

    def place(self, handle: TableHandle) -> Place:
        if handle not in self._places:
            raise InvalidArgumentError(
                f"it reads the table {handle.name!r}, which no op names; declare its table_fields"
            )
        return self._places[handle]

    def column(self, handle: TableHandle, name: Any, compute: Callable[[Words], Any]) -> Value:
        """An array with an item for each of the table's rows. It is stored once, if it is used."""
        if (handle, name) not in self._columns:
            self._columns[handle, name] = self._store([compute(self.place(handle).ids)])
        return self._columns[handle, name]

    def _facts(self, bank: Bank, which: Any, *names: str) -> list[Value]:
        columns = ([getattr(each, name) for each in bank.members] for name in names)
        return [self.g.Gather(np.array(each), which) for each in columns]

    def _find(self, bank: Bank, which: Any, ids: Value) -> tuple[Value, Value]:
        g, keys = self.g, bank.arrays["keys"]
        first, end, first_bucket, multiplier, shift = self._facts(bank, which, *_Member._fields[:5])
        bucket = shift_right(g, ids * multiplier, shift) + first_bucket
        start = g.Gather(bank.arrays["starts"], bucket).to(INT64) + first
        window = g.Gather(keys, start.unsqueeze(2) + np.arange(bank.window))
        slot = start + g.ArgMax(g.Equal(window, ids.unsqueeze(2)).to(INT32), axis=2, keepdims=0)
        # A window may reach into the next table, which may have the same id.
        is_found = g.Equal(g.Gather(keys, slot), ids) & (slot < end)
        return g.Where(is_found, g.Gather(bank.arrays["entries"], slot).to(INT64), 0), is_found

    def find(self, handle: TableHandle, ids: Value) -> tuple[Value, Value]:
        """Each id's number among the table's rows or else 0, and whether it has a row."""
        bank, number, _ = self.place(handle)
        entries, is_found = self._find(bank, number, ids.reshape(-1, 1))
        shape = self.g.Shape(ids)
        return entries.reshape(shape), is_found.reshape(shape)

    def at(self, bank: Bank, which: Any, entries: Value) -> Value:
        """These rows of the bank's tables `which`, as float32."""
        g, places = self.g, entries + self._facts(bank, which, "first")[0]
        rows = g.Gather(bank.arrays["rows"], places).to(FLOAT)
        if "scales" in bank.arrays:
            rows *= g.Gather(bank.arrays["scales"], places).unsqueeze(-1)
        return rounded(g, rows, bank.options.dtype)

    def read(self, handles: Sequence[TableHandle], features: Any, ids: Value) -> Value:
        """The rows of a matrix of ids. `features` broadcasts to it, and picks among `handles`."""
        g, places, rows = self.g, list(map(self.place, handles)), None
        for bank in dict.fromkeys(each.bank for each in places):
            is_own = [each.bank is bank for each in places]
            which = g.Gather([each.number * (each.bank is bank) for each in places], features)
            own = self._read(bank, which, ids)
            rows = g.Where(g.Gather(is_own, features).unsqueeze(-1), own, rows) if rows else own
        assert rows is not None
        return rows

    def _read(self, bank: Bank, which: Value, ids: Value) -> Value:
        g, options = self.g, bank.options
        entries, is_found = self._find(bank, which, ids)
        rows, absent = self.at(bank, which, entries), g.NonZero(~is_found)

        def with_initial_rows() -> list[Value]:
            places = g.Transpose(absent)
            keys, own = (g.GatherND(e, places) for e in (ids, g.Expand(which, g.Shape(ids))))
            seeds, scales = self._facts(bank, own.unsqueeze(1), "seed", "scale")
            first = initial_rows(g, keys.unsqueeze(1), seeds, scales, options.dim, options.init)
            return [g.ScatterND(rows, places, rounded(g, first, options.dtype))]

        return g.If(
            g.Less(0, g.Size(absent)),
            then_branch=g.subgraph(with_initial_rows, [], [FLOAT]),
            else_branch=g.subgraph(lambda: [rows], [], [FLOAT]),
        )
