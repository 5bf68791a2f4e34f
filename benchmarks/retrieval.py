"""`topk` beside faiss's flat index, and `sample` beside a training step."""

import time
from pathlib import Path

import numpy as np
import torch
from contenders import sparseloom_step
from memory import status_bytes
from timing import median_ms, print_head, print_row
from workload import Shape, batches_and_gradient, random_ids

import sparseloom as sl

DRAWS, STEPS = 8192, 1000


def topk(rows: int = 3_000_000, dim: int = 64, k: int = 10) -> None:
    import faiss

    # By default it would score 256 queries one by one, which takes ten times as long.
    faiss.cvar.distance_compute_blas_threshold = 1
    ids, values = random_ids(np.random.default_rng(0), rows), torch.randn(rows, dim)
    table, index = sl.Store().create_table("items", dim), faiss.IndexFlatIP(dim)
    table.put(ids, values)
    index.add(values.numpy())
    queries = torch.randn(256, dim)
    scores, places = index.search(queries.numpy(), k)
    torch.testing.assert_close(table.topk(queries, k)[0], torch.from_numpy(scores))
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    before = status_bytes("VmRSS")
    assert (table.topk(queries, k)[1] == ids[places]).float().mean() > 0.999
    extra = (status_bytes("VmHWM") - before) / 1e6
    searches = {
        "ours": lambda _: table.topk(queries, k),
        "faiss": lambda _: index.search(queries.numpy(), k),
    }
    ours, theirs = (each[1] for each in median_ms(searches, (1,), 2, 1).values())
    print_head("Work", "Sparseloom, ms", "faiss, ms", "x faiss", "Extra memory, MB")
    print_row("The best 10 of 3 million rows for 256 queries", ours, theirs, theirs / ours, extra)


def sample(rows: int = 10_000_000) -> None:
    """Between two draws, a step counts a batch of 4,096 ids and the ids that were drawn."""
    generator = np.random.default_rng(0)
    ids, table = random_ids(generator, rows), sl.Store().create_table("items", 4, count=True)
    for some in ids.split(1 << 20):
        table.update(some, torch.zeros(len(some), 4))
    popularity = np.arange(1, rows + 1) ** -1.05
    batches = ids[generator.choice(rows, (STEPS, 4096), p=popularity / popularity.sum())]
    shape, grads = Shape(64), torch.zeros(4096 + DRAWS, 4)
    step = sparseloom_step(shape, *batches_and_gradient(shape, 20))
    warm = sl.Embedding(4, count=True).table  # compiles the kernels, outside the timing
    warm.update(ids[:4096], grads[:4096])
    warm.sample(1)
    draws, steps = [], []
    for number, batch in enumerate(batches):
        started = time.perf_counter()
        drawn = table.sample(DRAWS)[0]
        draws.append(1000 * (time.perf_counter() - started))
        table.update(torch.cat([batch, drawn]), grads)
        if number % 100 == 0:
            steps.append(median_ms({"": lambda n: step(n % 20)}, (1,), 1, 4)[""][1])
    mean, whole = float(np.mean(draws)), float(np.median(steps))
    print_head("Work", "Mean, ms", "First call, ms", "Dim-64 step, ms", "Share of the step")
    print_row("8,192 draws from 10 million rows", mean, draws[0], whole, mean / whole)


def main() -> None:
    topk()
    print()
    sample()
