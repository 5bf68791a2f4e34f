"""Fills numba's cache before pytest's workers start.

Otherwise several processes would compile each kernel at once, while their peers' timeouts run.
A kernel that is missed here is still compiled on first use.
"""

import contextlib
import io
import multiprocessing
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numba
import numpy as np
import table_servers
import torch

import sparseloom as sl
from sparseloom.cli.columns.kernels.values import find_buckets
from sparseloom.cli.reading.kernels.rows import split_rows
from sparseloom.cli.trainer.regression.kernels.products import multiply
from sparseloom.comm.collectives import reduction
from sparseloom.comm.kernels import counters, rounds
from sparseloom.core.native.arrays import address
from sparseloom.store.kernels.merging import merge_ranks

IDS = torch.arange(5000)
DTYPES = [
    torch.float32,
    torch.float64,
    torch.uint8,
    torch.int8,
    torch.int16,
    torch.int32,
    torch.int64,
]


def is_cached(kernel):
    return any(Path(kernel.stats.cache_path).glob(f"*.{kernel.__qualname__}-*.nbc"))


def in_parallel():
    # The name of each holds a digest of its whole folder.
    if all(map(is_cached, (merge_ranks, rounds.all_reduce, split_rows, find_buckets, multiply))):
        return
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        # The last two also use the kernels of the first two, which are ready by then.
        parts = (updates, lookups, collectives, on_disk, trainer, servers)
        for part in [pool.submit(part) for part in parts]:
            if error := part.exception():  # the tests of that part will say more
                warnings.warn(f"some kernels were not compiled ahead: {error!r}", stacklevel=1)


def updates():
    with sl.Store() as store:
        table = store.create_table("t", 2, admit_after=2, max_rows=2000)
        for _ in range(3):
            table.update(IDS, torch.ones(len(IDS), 2))


def lookups():
    sl.hash_ids(["text"])
    with sl.Store() as store:
        table = store.create_table("t", 2)
        table.put(IDS[:2], table.lookup(IDS[:2]), pin=True)
        table.items()
    with tempfile.TemporaryDirectory() as folder:
        sl.export(sl.Embedding(2), IDS, folder)
        sl.load_model(folder, mmap=True)(IDS)


def on_disk():
    with sl.Store() as store, tempfile.TemporaryDirectory() as folder:
        table = store.create_table("t", 2, disk=folder, memory_rows=100)
        for ids in (IDS, IDS[:50], IDS[::2]):
            table.put(ids, table.lookup(ids))
        table.topk(table.items()[1][:1], 1)


def collectives():
    """A group of one, in this process's own memory."""
    if not counters.SUPPORTED:
        return
    memory = np.zeros(1024, np.int64)
    base = address(memory)
    counters.ring(base)
    counters.wait_for(base, 1, False, 1)
    rounds.arrive(base, base + 64, 1, 1)
    rounds.all_equal(base, 0, 1, 0)
    rounds.copy_blocks(base, 0, base, 0, 0, 0)
    header = np.frombuffer(bytes(8), np.uint8)
    for dtype in DTYPES:
        like, _ = reduction.for_kernel("sum", dtype)
        rounds.reduce_blocks(like, 0, base, base, 0, 2, 0)
        types = map(numba.typeof, (memory, header, like, 0, 0, 0, 0))
        rounds.all_reduce.compile(tuple(types))


def servers():
    with (
        table_servers.started(2) as started,
        table_servers.connect(started, "shm-shards" if counters.SUPPORTED else "shards") as store,
        tempfile.TemporaryDirectory() as folder,
    ):
        table = store.create_table("t", 2, admit_after=2, max_rows=2000)
        model = sl.EmbeddingBag(2, table=table)
        optimizer = sl.SparseSGD(model)
        for step in range(3):
            model(IDS[step:, None]).sum().backward()
            optimizer.step()
            table.lookup(IDS)
            sl.save_checkpoint(folder, model)
        sl.load_checkpoint(folder, model)


def trainer():
    from sparseloom.cli.main import main

    rows = [f'{row % 2},{row},{row / 7},"c {row % 3}"\n' for row in range(200)]
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("quoted.csv").write_text("".join(["y,n,x,c\n", *rows]))
        Path("plain.csv").write_text(Path("quoted.csv").read_text().replace('"', ""))
        flags = "quoted.csv plain.csv --label=y --epochs=1 --eager --out=model"
        with (
            contextlib.suppress(SystemExit),
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            main(["train", *flags.split()])
