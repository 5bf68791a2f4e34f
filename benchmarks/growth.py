"""Steps of new ids while tables grow to 40 million rows, beside the first release."""

import gc
import statistics
import sys

import numpy as np
import torch
from elsewhere import Elsewhere, first_release_variables
from timing import Step, print_head, print_row
from workload import EPS, LR, Shape, filled_collection, random_ids

import sparseloom as sl

TOTAL_ROWS, RUNS, WARM_UP = 40_000_000, 3, 2
SHAPES = [Shape(16), Shape(16, batch=26 * 4096, tables=1)]


def growing_step(shape: Shape, steps: int) -> Step:
    collection = filled_collection(shape.dim, torch.empty(shape.tables, 0, dtype=torch.int64))
    optimizer = sl.SparseRowwiseAdagrad(collection, lr=LR, eps=EPS)
    inputs = random_ids(np.random.default_rng(0), steps, shape.batch, shape.tables)
    grad = torch.randn(shape.batch, shape.tables, shape.dim)

    def step(number: int) -> int:
        collection(inputs[number]).backward(grad)
        optimizer.step()
        if number == WARM_UP - 1:
            gc.collect()  # loading kernels makes a full collection due, which takes 0.2 s
        return sum(map(len, collection.tables.values())) if number == steps - 1 else 0

    return step


def writing_step(shape: Shape, steps: int) -> Step:
    """Only writes as many rows, each with its id and state, to fresh memory on huge pages."""
    # Not at the top, since the first release imports this file too.
    from sparseloom.core.memory.allocator import map_pages

    size = shape.tables * shape.batch
    rows = map_pages(steps * size * (4 * shape.dim + 12)).reshape(steps, size, -1)

    def step(number: int) -> int:
        rows[number] = 1
        return int(rows[:, :, 0].sum()) if number == steps - 1 else 0

    return step


def run(shape: Shape, variables: dict[str, str], maker: str) -> tuple[float, float, float]:
    """The mean, the median and the slowest, in a new process. The first steps load kernels."""
    size = shape.tables * shape.batch
    steps = TOTAL_ROWS // size + WARM_UP
    step = Elsewhere(sys.executable, variables, f"growth:{maker}", shape, steps)
    times = step.times(range(steps - 1), 1)[WARM_UP:]
    assert step(steps - 1) == steps * size
    return statistics.mean(times), statistics.median(times), max(times)


def main() -> None:
    print_head("Tables", "Contender", "Mean, ms", "Median, ms", "Slowest, ms", "Slowest / median")
    contenders = {
        "Sparseloom": ({}, "growing_step"),
        "first release": (first_release_variables(), "growing_step"),
        "bytes alone": ({}, "writing_step"),
    }
    for shape in SHAPES:
        runs = [{name: run(shape, *how) for name, how in contenders.items()} for _ in range(RUNS)]
        for name in contenders:
            mean, median, slowest = min((each[name] for each in runs), key=lambda times: times[2])
            print_row(str(shape.tables), name, mean, median, slowest, slowest / median)
