"""What a background save costs training, beside a plain save of the same state."""

import os
import secrets
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch
from timing import print_head, print_row
from workload import LR, Shape, batches_and_gradient, filled_collection, raw_ids_of

import sparseloom as sl
from sparseloom.comm.rpc.server_process import start_server

SHAPE = Shape(16, rows=400_000)
ROUNDS, BATCHES = 5, 200
TOKEN = secrets.token_hex(16)


def measure(shape: Shape, folder: Path, **options: object) -> list[float]:
    """Medians of a plain save's seconds, a background one's, its pause, and the speed meanwhile."""
    torch.set_num_threads(1)
    raw_ids, (batches, grad) = raw_ids_of(shape), batches_and_gradient(shape, BATCHES)
    inputs = [raw_ids.gather(1, rows).T.contiguous() for rows in batches]
    model = filled_collection(shape.dim, raw_ids, **options)
    optimizer = sl.SparseRowwiseAdagrad(model, lr=LR)
    sl.broadcast_parameters(model)
    steps, results = 0, []

    def speed_while(goes_on) -> float:
        """Steps a second, slow ones included."""
        nonlocal steps
        first, started = steps, time.perf_counter()
        while steps == first or goes_on(time.perf_counter() - started):
            model(inputs[steps % BATCHES]).backward(grad)
            optimizer.step()
            steps += 1
        optimizer.wait()
        return (steps - first) / (time.perf_counter() - started)

    def save(**how: bool):
        started = time.perf_counter()
        saved = sl.save_checkpoint(folder, model, [optimizer], keep=1, **how)
        return saved, time.perf_counter() - started

    for _ in range(ROUNDS + 1):
        plain = save()[1]
        speed_while(lambda seconds: seconds < 0.2)
        before = speed_while(lambda seconds: seconds < 1)
        expected = model.tables["feature0"].lookup(raw_ids[0])
        started, (saving, pause) = time.perf_counter(), save(background=True)
        meanwhile = speed_while(lambda _: not saving.done())  # noqa: B023
        whole, after = time.perf_counter() - started, speed_while(lambda seconds: seconds < 1)
        results.append((plain, whole, pause, 2 * meanwhile / (before + after)))
    saved = sl.read_table(saving.result(), "tables.feature0")
    assert torch.equal(saved.lookup(raw_ids[0]), expected)
    return [statistics.median(column) for column in zip(*results[1:], strict=True)]


def on_a_server(shape: Shape, folder: Path) -> list[float]:
    server = start_server("store.server.table_server", token=TOKEN)
    os.environ.update(SPARSELOOM_STORE=server.address, SPARSELOOM_TOKEN=TOKEN)
    try:
        sl.init()
        return measure(shape, folder)
    finally:
        sl.shutdown()
        server.stop()


def main() -> None:
    print(f"{SHAPE.tables} tables of {SHAPE.rows:,} rows; {SHAPE}\n")
    print_head(
        "Tables",
        "Plain save, s",
        "In background, s",
        "Pause, ms",
        "Pause / save",
        "Speed meanwhile",
    )
    # Not the system's temporary folder, which may be in memory.
    with tempfile.TemporaryDirectory(dir=Path(__file__).parent) as scratch:
        folder = Path(scratch, "history")
        cases = {
            "in memory": lambda: measure(SHAPE, folder),
            "batch 128": lambda: measure(replace(SHAPE, batch=128), folder),
            "dim 64": lambda: measure(replace(SHAPE, dim=64, rows=150_000), folder),
            "uniform ids": lambda: measure(replace(SHAPE, ids="uniform"), folder),
            "bounded": lambda: measure(SHAPE, folder, max_rows=SHAPE.rows // 2, admit_after=2),
            "on disk": lambda: measure(SHAPE, folder, disk=scratch, memory_rows=SHAPE.rows // 10),
            "on a server": lambda: on_a_server(SHAPE, folder),
        }
        for name, case in cases.items():
            plain, whole, pause, speed = case()
            print_row(name, plain, whole, 1000 * pause, f"{pause / plain:.3f}", speed)
