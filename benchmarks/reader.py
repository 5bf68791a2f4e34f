"""The trainer's reader alone, on one core, beside pyarrow splitting the same text into columns."""

import gzip
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from click_logs import write_click_log

from sparseloom.cli.choices import FileFormat
from sparseloom.cli.columns.labels import LabelRule
from sparseloom.cli.data.batches import BatchReader
from sparseloom.cli.data.dataset import TRAIN, Dataset
from sparseloom.cli.data.prepare import prepare
from sparseloom.cli.data.request import Request
from sparseloom.cli.reading.column_names import CRITEO_CATEGORICAL, CRITEO_NUMERIC, LABEL
from sparseloom.cli.reading.options import ReadOptions

ROWS, BATCH_SIZE, ROUNDS = 1_000_000, 1024, 3
NAMES = [LABEL, *CRITEO_NUMERIC, *CRITEO_CATEGORICAL]


def parse(path: Path, text_columns: list[str]) -> pa.Table:
    return pyarrow.csv.read_csv(
        path,
        pyarrow.csv.ReadOptions(column_names=NAMES, use_threads=False),
        pyarrow.csv.ParseOptions(delimiter="\t"),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(text_columns, pa.string())),
    )


def read_epoch(dataset: Dataset) -> None:
    rows = sum(len(batch.labels) for batch, _ in BatchReader(dataset, BATCH_SIZE).rest_of_epoch())
    assert rows == dataset.rows(TRAIN) == ROWS


def seconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def compare(path: Path, valid: Path, peer: Callable[[], object]) -> None:
    request = Request([path], LabelRule(LABEL), [valid], options=ReadOptions(FileFormat.CRITEO))
    dataset = prepare(request, path.parent, print).dataset
    actions = (lambda: prepare(request, path.parent, print), lambda: read_epoch(dataset), peer)
    rounds = [[seconds(action) for action in actions] for _ in range(ROUNDS)]
    survey, epoch, theirs = (ROWS / statistics.median(each) for each in zip(*rounds, strict=True))
    print(f"| {path.name} | {survey:,.0f} | {epoch:,.0f} | {theirs:,.0f} | {epoch / theirs:.2f} |")


def main() -> None:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    with tempfile.TemporaryDirectory() as scratch:
        plain = write_click_log(Path(scratch, "log.tsv"), ROWS)
        valid = write_click_log(Path(scratch, "valid.tsv"), 1_000)
        packed, parquet = plain.with_suffix(".tsv.gz"), plain.with_suffix(".parquet")
        with plain.open("rb") as source, gzip.open(packed, "wb", compresslevel=1) as target:
            shutil.copyfileobj(source, target)
        pyarrow.parquet.write_table(parse(plain, list(CRITEO_CATEGORICAL)), parquet)
        print("Rows a second (target for batches: 200,000)\n")
        print("| File | First pass | Batches | pyarrow alone | Batches / pyarrow |")
        print("|---|---|---|---|---|")
        compare(plain, valid, lambda: parse(plain, NAMES))
        compare(packed, valid, lambda: parse(packed, NAMES))
        compare(parquet, valid, lambda: pyarrow.parquet.read_table(parquet, use_threads=False))
