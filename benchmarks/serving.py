"""A served model of 26 tables: requests, loads, memory and deltas. `service.py` adds HTTP."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from timing import median_ms, print_head, print_row
from torch import nn
from workload import FEATURES, random_ids

import sparseloom as sl

ROWS, DIM = 10_000_000, 32

WORKER = """
import sys, torch, sparseloom as sl

def kilobytes():
    return next(int(l.split()[1]) for l in open("/proc/self/smaps_rollup") if l.startswith("Pss:"))

def read_all(folder):
    model = sl.load_model(folder, mmap=True)
    for table in model.tables.values():
        for ids, _ in table.chunks(1000):
            table.lookup(ids)
    return model

for folder in sys.argv[1:]:
    model = read_all(folder)
    for _ in range(2):  # every worker has loaded, and then every worker has measured
        print(kilobytes(), flush=True)
        input()
"""


class Ranker(nn.Module):
    def __init__(self, features: nn.Module, head: nn.Module | None = None) -> None:
        super().__init__()
        self.features = features
        layers = nn.Linear(len(FEATURES) * DIM, 256), nn.ReLU(), nn.Linear(256, 64), nn.ReLU()
        self.head = head or nn.Sequential(*layers, nn.Linear(64, 1))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.head(self.features(ids).flatten(1)).squeeze(1)


class Trained:
    """A model with so many rows, and its ids as [tables, rows]."""

    def __init__(self, rows: int) -> None:
        self.model, self._generator = (
            Ranker(sl.EmbeddingCollection(FEATURES, DIM)),
            np.random.default_rng(0),
        )
        self.ids = torch.stack(
            [random_ids(self._generator, rows // len(FEATURES)) for _ in FEATURES]
        )
        self.tables = list(self.model.features.tables.values())  # type: ignore[union-attr]
        for table, own in zip(self.tables, self.ids, strict=True):
            table.put(own, torch.randn(len(own), DIM))

    def change_one_percent(self) -> None:
        count = self.ids.shape[1] // 100
        for table, own in zip(self.tables, self.ids, strict=True):
            chosen = own[self._generator.choice(len(own), count, replace=False)]
            table.update(chosen, torch.ones(count, DIM))

    def export(self, folder: Path, **options: object) -> float:
        return seconds(lambda: sl.export(self.model, self.ids[:, :4].T, folder, **options))

    def requests(self, count: int, batch: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Zipf ids, raw and as the row numbers of one large table."""
        tables, rows = self.ids.shape
        popularity = np.arange(1, rows + 1) ** -1.05
        ranks = self._generator.choice(
            rows, (count, batch, tables), p=popularity / popularity.sum()
        )
        numbers = torch.from_numpy(self._generator.permutation(rows)[ranks])
        numbers += rows * torch.arange(tables)
        return self.ids.flatten()[numbers], numbers


def seconds(work) -> float:
    started = time.perf_counter()
    result = work()  # freed after the clock has stopped
    elapsed = time.perf_counter() - started
    del result
    return elapsed


@torch.no_grad()
def requests(trained: Trained, root: Path) -> None:
    rows = torch.cat([t.lookup(own) for t, own in zip(trained.tables, trained.ids, strict=True)])
    plain = Ranker(nn.Embedding.from_pretrained(rows), trained.model.head).eval()
    loaded = {
        "private": sl.load_model(root / "float32"),
        "mapped": sl.load_model(root / "float32", mmap=True),
        "mapped int8": sl.load_model(root / "int8", mmap=True),
    }
    for model in loaded.values():  # every page is mapped, as in a worker that has run for a while
        for table, own in zip(model.tables.values(), trained.ids, strict=True):
            table.lookup(own)
    print_head("Rows in a request", "Plain torch, µs", *(f"{name}, x its time" for name in loaded))
    for batch, steps in ((1, 300), (200, 30)):
        raw, numbers = (list(each) for each in trained.requests(21 * (steps + 1) + 1, batch))
        for name, model in loaded.items():
            error = 0.05 if "int8" in name else 1e-5
            torch.testing.assert_close(model(raw[0]), plain(numbers[0]), atol=error, rtol=0)
        calls = {name: lambda n, m=model, ids=raw: m(ids[n]) for name, model in loaded.items()}
        calls["plain"] = lambda n, ids=numbers: plain(ids[n])
        times = {name: each[1] for name, each in median_ms(calls, (1,), 20, steps).items()}
        print_row(batch, 1000 * times["plain"], *(times[name] / times["plain"] for name in loaded))


def loads(root: Path) -> float:
    print_head("Rows", "Full load, ms", "Mapped load, ms", "Full / mapped")
    for name, rows in (("tenth", ROWS // 10), ("float32", ROWS)):
        calls = [lambda m=mmap, f=root / name: sl.load_model(f, mmap=m) for mmap in (False, True)]
        full, mapped = (statistics.median(seconds(call) for _ in range(3)) for call in calls)
        print_row(f"{rows:,}", 1000 * full, 1000 * mapped, full / mapped)
    return full


def memory(root: Path) -> None:
    """Each worker first reads small exports, so that its kernels are not counted."""
    folders = [str(root / name) for name in ("tiny", "float32", "tiny", "int8")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    workers = [
        subprocess.Popen([sys.executable, "-c", WORKER, *folders], **pipes) for _ in range(4)
    ]
    totals = []
    for _ in range(2 * len(folders)):
        totals.append(1024 * sum(int(each.stdout.readline()) for each in workers))
        for each in workers:
            print(file=each.stdin, flush=True)
    assert [each.wait() for each in workers] == [0] * 4
    floats, bytes_ = totals[3] - totals[1], totals[7] - totals[5]
    print_head("Four workers that have read every row", "MB in all", "x the float32 rows")
    for name, size in (("float32", floats), ("int8", bytes_)):
        print_row(name, size / 1e6, size / (4 * DIM * ROWS))


def deltas(trained: Trained, folder: Path, full_load: float) -> None:
    full = statistics.median(trained.export(folder) for _ in range(3))
    trained.export(folder, incremental=True)
    models = [sl.load_model(folder, mmap=mmap) for mmap in (False, True)]
    times, ids = [], trained.ids[:, :2000].T
    for _ in range(9):
        trained.change_one_percent()
        times.append(
            [trained.export(folder, incremental=True), *(seconds(m.refresh) for m in models)]
        )
    assert all(torch.equal(model(ids), trained.model(ids)) for model in models)
    print_head("Work", "All rows, ms", "A delta of 1%, ms", "Share")
    names = "Export", "Apply to private tables", "Apply to mapped tables"
    for name, whole, own in zip(
        names, (full, full_load, full_load), np.median(times, 0), strict=True
    ):
        print_row(name, 1000 * whole, 1000 * float(own), f"{own / whole:.1%}")
    follower, delays = sl.load_model(folder, mmap=True, follow=0.1), []
    for _ in range(9):
        trained.change_one_percent()
        wanted, started = trained.model(ids[:200]), time.perf_counter()
        trained.export(folder, incremental=True)
        while not torch.equal(follower(ids[:200]), wanted):
            time.sleep(0.002)
        delays.append(1000 * (time.perf_counter() - started))
    print(
        f"\nFrom the call of export to the answer of a follower that looks every 0.1 s: "
        f"{statistics.median(delays):.0f} ms, at most {max(delays):.0f}"
    )


def main() -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        Trained(2600).export(root / "tiny")
        Trained(ROWS // 10).export(root / "tenth")
        trained = Trained(ROWS)
        for dtype in ("float32", "int8"):
            trained.export(root / dtype, dtype=dtype)
        requests(trained, root)
        print()
        full_load = loads(root)
        print()
        memory(root)
        print()
        deltas(trained, root / "float32", full_load)
