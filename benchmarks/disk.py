"""Tables of which a tenth is in memory, beside fio, RocksDB and the same tables in memory.

It needs fio, 14 GB of memory, and 40 GB in the temporary folder, which must allow direct I/O.
"""

import ctypes
import json
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from contenders import check_agreement, sparseloom_step
from memory import status_bytes
from rocksdb_peer import RocksTables
from timing import median_ms, print_head, print_row
from torch import nn
from workload import EPS, FEATURES, LR, TABLES, Shape, batches_and_gradient, initial_rows

import sparseloom as sl

DIM, BATCH, PIECE = 64, 4096, 1 << 14
ROW_BYTES = 4 * (DIM + 1)  # with row-wise Adagrad's state
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def ids_of(rows: np.ndarray) -> torch.Tensor:
    """A function, since a list of all ids would count as the tables' memory."""
    return torch.from_numpy(rows * np.int64(-0x61C8864680B583EB))


def pieces(rows: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    values = initial_rows(DIM, PIECE)
    for start in range(0, rows, PIECE):
        ids = ids_of(np.arange(start, min(start + PIECE, rows)))
        yield ids, values[: len(ids)]


def zipf_batches(rows: int) -> Iterator[torch.Tensor]:
    generator = np.random.default_rng(0)
    bounds, places = (np.arange(1, rows + 1) ** -1.05).cumsum(), generator.permutation(rows)
    while True:
        yield ids_of(places[bounds.searchsorted(generator.random((BATCH, TABLES)) * bounds[-1])])


class Tables:
    def __init__(self, rows: int, **tier: object) -> None:
        self.module = sl.EmbeddingCollection(FEATURES, DIM, seed=0, **tier)
        self.optimizer = sl.SparseRowwiseAdagrad(self.module, lr=LR, eps=EPS)
        for table in self.module.tables.values():
            for piece in pieces(rows):
                table.put(*piece)

    def step(self, ids: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
        found = self.module(ids)
        found.backward(grad)
        self.optimizer.step()
        return found

    def total(self, name: str) -> int:
        return sum(table.stats()["disk"][name] for table in self.module.tables.values())


def dlrm_step(tables: Tables) -> Callable[[torch.Tensor], None]:
    """The layers of `models.py`, at dim 64."""
    pairs = torch.triu_indices(TABLES + 1, TABLES + 1, 1)
    bottom = nn.Sequential(nn.Linear(13, 64), nn.ReLU(), nn.Linear(64, DIM), nn.ReLU())
    layers = nn.Linear(DIM + pairs.shape[1], 256), nn.ReLU(), nn.Linear(256, 64), nn.ReLU()
    top = nn.Sequential(*layers, nn.Linear(64, 1))
    optimizer = torch.optim.SGD([*bottom.parameters(), *top.parameters()], 0.1)
    numbers, labels = torch.randn(BATCH, 13), (torch.rand(BATCH, 1) < 0.1).float()

    def step(ids: torch.Tensor) -> None:
        optimizer.zero_grad()
        dense = bottom(numbers)
        vectors = torch.cat([dense[:, None], tables.module(ids)], 1)
        products = torch.bmm(vectors, vectors.mT)[:, pairs[0], pairs[1]]
        logits = top(torch.cat([dense, products], 1))
        nn.functional.binary_cross_entropy_with_logits(logits, labels).backward()
        optimizer.step()
        tables.optimizer.step()

    return step


def mean_ms(step: Callable[[torch.Tensor], object], batches: Iterator[torch.Tensor]) -> float:
    """The mean, since writes and compaction come in bursts. The first two steps fill the queue."""
    ends = []
    for ids in batches:
        step(ids)
        ends.append(time.perf_counter())
    return 1000 * (ends[-1] - ends[1]) / (len(ends) - 2)


def fio_reads_a_second(folder: str) -> float:
    """On the tables' own files."""
    files = ":".join(map(str, Path(folder).glob("*.rows")))
    flags = "--rw=randread --bs=512 --direct=1 --ioengine=libaio --iodepth=128 --runtime=5"
    more = "--name=reads --readonly --time_based --file_service_type=random --output-format=json"
    printed = subprocess.check_output(["fio", f"--filename={files}", *f"{flags} {more}".split()])
    return json.loads(printed)["jobs"][0]["read"]["iops"]


def larger_than_memory(folder: str, rows: int, warming: int) -> None:
    def some(count: int) -> Iterator[torch.Tensor]:
        return iter([next(batches) for _ in range(count)])

    def peak() -> str:
        return f"{(status_bytes('VmHWM') - idle) / (TABLES * rows * ROW_BYTES):.3f}"

    batches, grad = zipf_batches(rows), torch.randn(BATCH, TABLES, DIM)
    small = Tables(1000, disk=folder, memory_rows=100)  # loads the kernels and the tracer
    small.step(next(batches), grad)
    sl.export(small.module, next(batches), f"{folder}/export")
    del small
    idle, started = status_bytes("VmRSS"), time.perf_counter()
    tables = Tables(rows, disk=folder, memory_rows=rows // 10)
    filling = time.perf_counter() - started
    first = [(ids, tables.step(ids, grad).detach()[:8].clone()) for ids in some(3)]
    for _ in range(warming):
        tables.step(next(batches), grad)
    before, bare = tables.total("misses"), mean_ms(lambda ids: tables.step(ids, grad), some(40))
    misses, fio = (tables.total("misses") - before) / 40, fio_reads_a_second(folder)
    print_head("Work", "Seconds", "Peak memory so far, over the rows and state")
    print_row(f"Filling {TABLES * rows:,} rows, and training", filling, peak())
    memory = status_bytes("VmHWM") - idle
    for name, work in (
        ("A checkpoint", lambda path: sl.save_checkpoint(path, tables.module)),
        ("An export", lambda path: sl.export(tables.module, next(batches), path)),
    ):
        with tempfile.TemporaryDirectory(dir=folder) as path:
            started = time.perf_counter()
            work(path)
            print_row(name, time.perf_counter() - started, peak())

    with tempfile.TemporaryDirectory() as path, RocksTables(path, pieces, rows, memory) as peer:
        for ids, expected in first:
            torch.testing.assert_close(peer.step(ids, grad)[:8], expected)
        mean_ms(lambda ids: peer.step(ids, grad), some(warming // 8))
        rocks = mean_ms(lambda ids: peer.step(ids, grad), some(12))
    print()
    print_head(
        "Bare step, ms", "Ids that miss", "Misses a second", "x fio", "RocksDB, ms", "x RocksDB"
    )
    rate, share = 1000 * misses / bare, f"{misses / (TABLES * BATCH):.1%}"
    print_row(bare, share, f"{rate:,.0f}", rate / fio, rocks, rocks / bare)

    in_memory, on_disk = dlrm_step(Tables(rows)), dlrm_step(tables)
    ways = (
        lambda: mean_ms(in_memory, some(14)),
        lambda: mean_ms(on_disk, some(14)),
        # Without the last steps, during which there is nothing more to read.
        lambda: mean_ms(on_disk, islice(sl.prefetch(some(17), tables.module), 14)),
    )

    def compare(case: str) -> None:
        times = np.median([[way() for way in ways] for _ in range(5)], axis=0).tolist()
        print_row(case, times[0], *(times[0] / own for own in times[1:]))

    print()
    print_head("DLRM", "In memory, ms", "On disk, x that speed", "With `prefetch`")
    compare("malloc as it comes")
    # As `FAIR_ALLOCATOR` does, but only now, since it would hide in the figures for memory.
    for option in (M_TRIM_THRESHOLD, M_MMAP_THRESHOLD):
        ctypes.CDLL(None).mallopt(option, 1 << 30)
    compare("malloc keeps torch's memory")
    for _ in range(2 * warming):
        tables.step(next(batches), grad)
    compare("The same, while compaction runs")
    print(
        f"\nOn disk by then: {tables.total('bytes') / (TABLES * rows * ROW_BYTES):.2f} x the rows"
    )


def all_rows_fit(folder: str) -> None:
    shape, name = Shape(DIM), "SparseRowwiseAdagrad"
    work = shape, *batches_and_gradient(shape, 81)
    tier = {"disk": folder, "memory_rows": shape.rows}
    steps = {"disk": sparseloom_step(*work, name, tier), "memory": sparseloom_step(*work)}
    check_agreement(*steps.values())
    disk, memory = (each[1] for each in median_ms(steps, (1,), 15, 4).values())
    print(f"All rows fit: {disk:.2f} ms, {memory / disk:.2f} of the speed of a table in memory")


def rewritten(folder: str, rows: int = 1_000_000) -> None:
    options = {"optimizer": "rowwise_adagrad", "disk": folder, "memory_rows": rows // 10}
    table, sizes = sl.Store().create_table("rewritten", DIM, **options), []
    for piece in pieces(rows):
        table.put(*piece)
    for _ in range(5):
        for ids in ids_of(np.random.default_rng(len(sizes)).permutation(rows)).split(PIECE):
            table.update(ids, torch.ones(len(ids), DIM))
            sizes.append(table.stats()["disk"]["bytes"] / (rows * ROW_BYTES))
    print(f"Five rewrites: {sizes[-1]:.2f} x the live bytes on disk, and at most {max(sizes):.2f}")


def main(rows: int = 40_000_000 // TABLES, warming: int = 320) -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        larger_than_memory(folder, rows, warming)  # first, since it reads the process's peak
        print()
        all_rows_fit(folder)
        rewritten(folder)
