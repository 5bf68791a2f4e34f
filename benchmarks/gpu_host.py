"""The host's share of a step on a GPU, beside the CPU path's whole step. It needs no GPU.

The tests' double of the driver plays the device, and the time that it takes is left out. Once the
results have been checked it stops computing and copying, which would flush this core's caches.
"""

import statistics
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from timing import print_head, print_row
from workload import EPS, LR, Shape, filled_collection, module_inputs, raw_ids_of, row_numbers

import sparseloom as sl

SHAPES = [Shape(16), Shape(64), Shape(128), Shape(64, bag=8)]
ROUNDS, STEPS = 6, 8
# Every contender pauses for its dense layers, and `prefetch` works meanwhile.
DENSE_SECONDS = 0.03
CACHED_BATCHES, CACHE_ROWS = 8, 1 << 15


class Clock:
    """The seconds of the training loop itself."""

    def __init__(self, driver: Any) -> None:
        self.driver, self._waited = driver, 0.0

    def now(self) -> float:
        playing = [
            each for name, each in self.driver.seconds.copy().items() if "prefetch" not in name
        ]
        return time.perf_counter() - sum(playing) - self._waited

    def wait(self, seconds: float) -> None:
        start = time.perf_counter()
        time.sleep(seconds)
        self._waited += time.perf_counter() - start


def loop(
    module: torch.nn.Module, inputs: Iterable[Any], grad: torch.Tensor, clock: Clock
) -> Iterator[float]:
    """Yields each step's milliseconds, which include taking its batch."""
    optimizer, batches = sl.SparseRowwiseAdagrad(module, lr=LR, eps=EPS), iter(inputs)
    while True:
        start = clock.now()
        pooled = module(next(batches))
        clock.wait(DENSE_SECONDS)
        pooled.backward(grad)
        optimizer.step()
        del pooled
        yield 1e3 * (clock.now() - start)


def compare_steps(shape: Shape, device: torch.device, clock: Clock, rounds: int) -> None:
    raw_ids, batches = raw_ids_of(shape), row_numbers(shape, (rounds + 1) * STEPS + 1, seed=0)
    inputs = module_inputs(shape, [raw_ids.gather(1, rows) for rows in batches])
    grad = torch.randn(shape.batch, shape.tables, shape.dim)
    here, plain, ahead = (filled_collection(shape.dim, raw_ids) for _ in range(3))
    loops = [
        loop(here, inputs, grad, clock),
        loop(plain.to(device), inputs, grad.to(device), clock),
        loop(ahead.to(device), sl.prefetch(inputs, ahead), grad.to(device), clock),
    ]
    times: list[list[float]] = [[] for _ in loops]
    moved = [{"to device": 0.0, "to host": 0.0} for _ in loops]
    for own in loops * STEPS:
        next(own)
    cpu_rows, plain_rows, ahead_rows = (each(inputs[0]).cpu() for each in (here, plain, ahead))
    torch.testing.assert_close(plain_rows, cpu_rows, rtol=0, atol=1e-5)
    assert torch.equal(ahead_rows, plain_rows)
    with clock.driver.idle():
        for own, samples, megabytes in list(zip(loops, times, moved, strict=True)) * rounds:
            clock.driver.reset()
            # The first of a turn pays for the caches that the previous contender left.
            samples += [next(own) for _ in range(STEPS)][1:]
            for direction, size, _ in clock.driver.copies:
                megabytes[direction] += size / (1e6 * rounds * STEPS)
    cpu, without, with_prefetch = map(statistics.median, times)
    distinct = statistics.mean(sum(len(rows.unique()) for rows in each) for each in batches)
    print_row(
        *(shape, cpu, without, without / cpu, with_prefetch, with_prefetch / cpu),
        *(4e-6 * shape.dim * distinct, moved[1]["to host"]),
        *(each["to device"] for each in moved[1:]),
    )


def phases_of(module: torch.nn.Module, ids: Any) -> dict[str, float]:
    with sl.profile() as profile:
        module(ids)
    return {row["phase"]: row["cpu_ms"] for row in profile.rows()}


@torch.no_grad()
def compare_cache(shape: Shape, device: torch.device, driver: Any, rounds: int) -> None:
    """Frozen tables, and batches that the cache has seen. Gathering includes finding the rows."""
    raw_ids = raw_ids_of(shape)
    batches = row_numbers(shape, CACHED_BATCHES, seed=0)
    inputs = module_inputs(shape, [raw_ids.gather(1, rows) for rows in batches])
    cached, plain = (
        filled_collection(shape.dim, raw_ids, cache_rows=rows).to(device)
        for rows in (CACHE_ROWS * shape.bag, 0)
    )
    checks, gathers = [], []
    for ids in inputs * 2:
        assert torch.equal(cached(ids), plain(ids))
    with driver.idle():
        for _ in range(rounds):
            turns = [[phases_of(module, ids) for ids in inputs][1:] for module in (cached, plain)]
            for ours, theirs in zip(*turns, strict=True):
                if "check the cache" in ours:  # now and then it steps aside, to compare
                    checks.append(ours["check the cache"])
                    finding = theirs["deduplicate"] - ours["deduplicate"]
                    gathers.append(finding + theirs["gather rows"])
    check, gather = map(statistics.median, (checks, gathers))
    print_row(shape, check, gather, check / gather)


def report(driver: Any, device: torch.device, shapes: list[Shape], rounds: int) -> None:
    print("Targets: 1 of the CPU path's time, and 0.6 with `prefetch`\n")
    print_head(
        *("Shape", "CPU path, ms", "Host, ms", "Share", "With `prefetch`, ms", "Share"),
        *("Distinct rows, MB", "Down", "Up", "Up with `prefetch`"),
    )
    for shape in shapes:
        compare_steps(shape, device, Clock(driver), rounds)
    print("\nTarget: 0.25\n")
    print_head("Shape", "The cache's check, ms", "The gather that it saves, ms", "Share")
    for shape in shapes:
        compare_cache(shape, device, driver, rounds)


def main() -> None:
    sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
    import fake_device

    torch.set_num_threads(1)
    report(*fake_device.stand_in_for_cuda(), SHAPES, ROUNDS)
