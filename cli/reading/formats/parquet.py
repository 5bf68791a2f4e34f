"""Parquet files. Values become the text that a CSV export would hold, so both give the same ids."""

import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ..column_names import names_from
from ..file import BlockReader, File
from ..streams import reading
from ..text_table import LIST_SEPARATOR, OnBadRow, Span, TextTable

SIGNATURE = b"PAR1"
BLOCK_VALUES = 1 << 19
_TEXT = pa.large_string()


class ParquetFile(File):
    block_rows: int

    @property
    def origin(self) -> str:
        return f"{self.name}, row"

    def signature(self) -> int:
        with reading(self.name):
            return _footer_checksum(self.path)

    def types(self) -> dict[str, pa.DataType]:
        with reading(self.name):
            kinds = _own_columns(pq.read_schema(self.path)).types
        return dict(zip(self.columns, kinds, strict=True))

    def _scan(
        self, wanted: Collection[str], on_bad_row: OnBadRow
    ) -> Iterator[tuple[Span, TextTable]]:
        with reading(self.name):
            metadata, checksum = pq.read_metadata(self.path), _footer_checksum(self.path)
        line = 1
        with self._reader() as read:
            for group in range(metadata.num_row_groups):
                rows = metadata.row_group(group).num_rows
                for start in range(0, rows, self.block_rows):
                    span = Span(group, start, min(self.block_rows, rows - start), line, checksum)
                    yield span, read(span, wanted)
                    line += span.size

    @contextmanager
    def _reader(self) -> Iterator[BlockReader]:
        with reading(self.name):
            # With a buffer, a row group is streamed and not loaded whole.
            file = pq.ParquetFile(
                self.path, buffer_size=1 << 16, pre_buffer=False, page_checksum_verification=True
            )
            checksum, own_names = _footer_checksum(self.path), _own_columns(file.schema_arrow).names
            uuids = _uuid_columns(file)
        batches: Iterator[pa.RecordBatch] = iter(())
        opened: tuple[int, list[str]] | None = None
        position = 0

        def read(span: Span, wanted: Collection[str]) -> TextTable:
            nonlocal batches, opened, position
            if span.checksum != checksum:
                raise self.changed()
            names = {
                own: name
                for number, (own, name) in enumerate(zip(own_names, self.columns, strict=True))
                if name in wanted and number not in self.unusable
            }
            with reading(self.name):
                if opened != (span.run, list(names)) or span.start < position:
                    opened, position = (span.run, list(names)), 0
                    batches = file.iter_batches(
                        self.block_rows, [span.run], list(names), use_threads=False
                    )
                while position <= span.start:
                    batch = next(batches)
                    position += len(batch)
                columns = {
                    name: as_text(batch.column(own), own in uuids) for own, name in names.items()
                }
            absent = pa.repeat(pa.scalar("", _TEXT), span.size)
            columns = {name: columns.get(name, absent) for name in self.columns if name in wanted}
            return TextTable(columns, span.line + np.arange(span.size), self.origin)

        with file:
            yield read


def open_parquet(name: str, path: Path) -> ParquetFile:
    schema = _own_columns(pq.read_schema(path))
    return ParquetFile(
        name=name,
        path=path,
        columns=names_from([name.strip() for name in schema.names], name),
        lists=frozenset(n for n, kind in enumerate(schema.types) if _is_list(kind)),
        unusable={n: str(kind) for n, kind in enumerate(schema.types) if not _is_usable(kind)},
        block_rows=max(BLOCK_VALUES // max(len(schema), 8), 256),
    )


def as_text(values: pa.Array, are_uuids: bool = False) -> pa.Array:
    kind = values.type
    if pa.types.is_dictionary(kind):
        return as_text(values.dictionary_decode(), are_uuids)
    if _is_list(kind):
        sizes = pc.list_value_length(values).fill_null(0).to_numpy()
        offsets = np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])
        lists = pa.LargeListArray.from_arrays(offsets, as_text(values.flatten(), are_uuids))
        return pc.binary_join(lists, pa.scalar(LIST_SEPARATOR, _TEXT))
    if pa.types.is_floating(kind):
        text = _floats_as_text(values.cast(pa.float32()) if kind == pa.float16() else values)
    elif pa.types.is_integer(kind):
        text = values.cast(_TEXT)
    elif pa.types.is_decimal(kind):
        # Older versions of pyarrow write 1E-10 as 1.E-10.
        text = pc.replace_substring(values.cast(_TEXT), ".E", "E")
    elif are_uuids and kind == pa.binary(16):
        text = pa.array([each and str(UUID(bytes=each)) for each in values.to_pylist()], _TEXT)
    else:
        text = pc.utf8_trim_whitespace(_cast_to_text(values))
    return text.fill_null("")


def _own_columns(schema: pa.Schema) -> pa.Schema:
    """The schema without the index that pandas saves with a filtered or shuffled frame."""
    return pa.schema(field for field in schema if not field.name.startswith("__index_level_"))


def _uuid_columns(file: pq.ParquetFile) -> set[str]:
    """Older versions of pyarrow read these as plain bytes, which would give other ids."""
    paths = [column.path for column in file.schema if column.logical_type.type == "UUID"]

    def holds_uuids(field: pa.Field) -> bool:
        if _is_list(field.type):
            inside = any(path.startswith(f"{field.name}.") for path in paths)
            return inside or _is_marked_as_uuid(field.type.value_field)
        return field.name in paths or _is_marked_as_uuid(field)

    return {field.name for field in file.schema_arrow if holds_uuids(field)}


def _is_marked_as_uuid(field: pa.Field) -> bool:
    """Some writers leave out Parquet's own type, and give only Arrow's."""
    return bool((field.metadata or {}).get(b"ARROW:extension:name") == b"arrow.uuid")


def _floats_as_text(values: pa.Array) -> pa.Array:
    """Whole numbers get all of their digits, which a cast would cut down to 1e+15."""
    is_whole = pc.and_(pc.equal(pc.floor(values), values), pc.less(pc.abs(values), 2.0**63))
    whole = values.cast(pa.int64(), safe=False).cast(_TEXT)
    return pc.if_else(is_whole, whole, values.cast(_TEXT))


def _cast_to_text(values: pa.Array) -> pa.Array:
    if not isinstance(values.type, pa.BaseExtensionType):
        try:
            return values.cast(_TEXT)
        except pa.ArrowInvalid:
            pass  # bytes that are not UTF-8
    return pa.array([_spell(value) for value in values.to_pylist()], _TEXT)


def _spell(value: object) -> str | None:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return None if value is None else str(value)


def _is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, (pa.ListType, pa.LargeListType, pa.FixedSizeListType))


def _is_usable(kind: pa.DataType) -> bool:
    return not pa.types.is_nested(kind.value_type if _is_list(kind) else kind)


def _footer_checksum(path: Path) -> int:
    """The footer has the size and the range of values of every column in every row group."""
    with path.open("rb") as file:
        file.seek(-8, 2)
        file.seek(-8 - int.from_bytes(file.read(4), "little"), 2)
        return zlib.crc32(file.read())
