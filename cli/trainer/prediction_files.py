"""Writes predictions as CSV or Parquet, after the columns that are kept."""

import csv
import io
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from ...core.errors import InvalidArgumentError
from ..files import appended_stream, atomic_file, is_stream
from ..reading.formats.parquet import ParquetFile
from ..reading.opening import AnyFile
from ..reading.text_table import TextTable, matches, rewrite

PARQUET_SUFFIXES = (".parquet", ".pq")
_FORMULA = r"^[=+\-@\x{ff1d}\x{ff0b}\x{ff0d}\x{ff20}]"
_SIGNED_NUMBER = r"^[+-]([\d.,]*\d[\d.,]*([eE][+-]?\d+)?)?$"
# Values of these types come back whole from their text.
_RESTORED = (
    pa.types.is_integer,
    pa.types.is_float32,
    pa.types.is_float64,
    pa.types.is_boolean,
    pa.types.is_date32,
    pa.types.is_timestamp,
    pa.types.is_decimal,
)


class CsvWriter:
    """Writes nothing before the first rows are ready, so that an early error leaves no output."""

    def __init__(self, stream: IO[str], kept: Sequence[str], name: str, digits: int = 7) -> None:
        self._stream, self._kept, self._digits = stream, kept, digits
        self._writer = csv.writer(stream, lineterminator="\n")
        # An iterator, so that it is written only once.
        self._header = iter([[*escape_formulas(pa.array(kept, pa.large_string())), name]])

    def write(self, table: TextTable, predictions: NDArray[np.float64]) -> None:
        columns = [escape_formulas(table.columns[name]) for name in self._kept]
        numbers = (f"{prediction:.{self._digits}g}" for prediction in predictions.tolist())
        self._writer.writerows(chain(self._header, zip(*columns, numbers, strict=True)))

    def finish(self) -> None:
        self._writer.writerows(self._header)
        self._stream.flush()


class ParquetWriter:
    def __init__(self, file: IO[bytes], kept: Mapping[str, pa.DataType], name: str) -> None:
        self._kept, self._schema = kept, pa.schema({**kept, name: pa.float64()})
        self._writer = pq.ParquetWriter(file, self._schema)

    def write(self, table: TextTable, predictions: NDArray[np.float64]) -> None:
        texts = {name: table.columns[name].to_numpy(zero_copy_only=False) for name in self._kept}
        columns = [pa.array(x, pa.string(), x == "").cast(self._kept[n]) for n, x in texts.items()]
        self._writer.write_batch(pa.record_batch([*columns, predictions], schema=self._schema))

    def close(self) -> None:
        self._writer.close()


@contextmanager
def prediction_writer(
    output: Path | None, files: Sequence[AnyFile], kept: Sequence[str], name: str, digits: int
) -> Iterator[CsvWriter | ParquetWriter]:
    """`name` is that of the predictions' column. No `output` means standard output."""
    if name in kept:
        raise InvalidArgumentError(f"--keep {name} would clash with the output's column")
    if output is None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")
        yield (writer := CsvWriter(sys.stdout, kept, name, digits))
        writer.finish()
        return
    with appended_stream(output) if is_stream(output) else atomic_file(output) as file:
        if output.suffix.lower() in PARQUET_SUFFIXES:
            with closing(ParquetWriter(file, _types_of(kept, files), name)) as parquet:
                yield parquet
            return
        text = io.TextIOWrapper(file, encoding="utf-8", newline="")
        try:
            yield (writer := CsvWriter(text, kept, name, digits))
            writer.finish()
        finally:
            text.detach()


def _types_of(kept: Sequence[str], files: Sequence[AnyFile]) -> dict[str, pa.DataType]:
    """Text, unless all files are Parquet and agree on a type, so that a join finds its keys."""
    by_file = [file.types() if isinstance(file, ParquetFile) else {} for file in files]
    types = {}
    for name in kept:
        kind, *others = {each.get(name, pa.string()) for each in by_file}
        is_restored = not others and any(is_one(kind) for is_one in _RESTORED)
        types[name] = kind if is_restored else pa.string()
    return types


def escape_formulas(text: pa.Array) -> list[str]:
    """A spreadsheet runs a cell like =1+1 or @SUM(A1), unless an apostrophe stands before it."""
    is_formula = matches(text, _FORMULA) & ~matches(text, _SIGNED_NUMBER)
    guarded = rewrite(text, is_formula, lambda some: pc.utf8_replace_slice(some, 0, 0, "'"))
    # The csv module quotes only the line end that it writes itself, and a bare CR would end a row.
    cells: list[str] = pc.replace_substring_regex(guarded, r"\r\n?", "\n").to_pylist()
    return cells
