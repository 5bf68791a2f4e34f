"""Rank 0's traffic in a save and a load on three hosts, and the load's peak memory.

The hosts are network namespaces, which needs root. Their folder is shared, or only host 0 sees it.
"""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from timing import print_head, print_row
from workload import random_ids

import sparseloom as sl

HOSTS, DIM, SIZES, BATCH = 3, 64, (1_000_000, 4_000_000), 100_000


def network_bytes() -> int:
    counters = Path("/proc/self/net/dev").read_text().partition("wire:")[2].split()
    return int(counters[0]) + int(counters[8])


def traffic_of(action: Callable[[], object]) -> int:
    sl.group_barrier()
    before = network_bytes()
    action()
    sl.group_barrier()
    return network_bytes() - before


def memory_of(pids: list[int], name: str) -> int:
    texts = [Path(f"/proc/{pid}/status").read_text() for pid in pids]
    return sum(1024 * int(text.partition(f"{name}:")[2].split()[0]) for text in texts)


def shared_table(rows: int) -> sl.Embedding:
    model, generator = sl.Embedding(DIM), np.random.default_rng(sl.get_rank())
    sl.SparseRowwiseAdagrad(model)
    for _ in range(sl.get_rank(), rows // BATCH, HOSTS):
        model.table.put(random_ids(generator, BATCH), torch.ones(BATCH, DIM))
    return model


def on_each_rank(phase: str, rows: int, folder: Path) -> None:
    """The load has a job of its own, whose processes have no memory left from before to reuse."""
    sl.init()
    small, model = shared_table(BATCH), shared_table(rows if phase == "save" else 0)
    for action in (sl.save_checkpoint, sl.load_checkpoint):  # loads the kernels
        action(folder / "small", small)
    pids = [os.getpid(), sl.current_store()._catalog._own_server.pid]
    for pid in pids:
        Path(f"/proc/{pid}/clear_refs").write_text("5")
    before = memory_of(pids, "VmRSS")
    action = sl.save_checkpoint if phase == "save" else sl.load_checkpoint
    traffic = traffic_of(lambda: action(folder / "large", model))
    peak = int(sl.all_reduce_sum(torch.tensor(memory_of(pids, "VmHWM") - before)))
    stats = model.table.stats()
    assert stats["rows"] == rows
    if sl.get_rank() == 0:
        print(json.dumps({"traffic": traffic, "copies": peak / stats["bytes"]}))
    sl.group_barrier()


def run_job(hosts: list, phase: str, rows: int, folders: list[Path]) -> dict[str, float]:
    variables = os.environ | {"SPARSELOOM_TOKEN": secrets.token_hex(16)}
    with contextlib.ExitStack() as stack:
        launchers = []
        for number, (host, folder) in enumerate(zip(hosts, folders, strict=True)):
            flags = f"run --nnodes {HOSTS} --node-rank {number} --master-addr {hosts[0].ip}"
            command = [*host.prefix, sys.executable, "-m", "sparseloom", *flags.split()]
            command += [__file__, phase, str(rows), str(folder)]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
            launchers.append(subprocess.Popen(command, env=variables, text=True, **pipes))
            stack.enter_context(launchers[-1])
            stack.callback(launchers[-1].kill)
        outputs = [each.communicate(timeout=600) for each in launchers]
        assert not any(each.returncode for each in launchers), outputs
    return json.loads(outputs[0][0].removeprefix("[rank 0] "))


def main() -> None:
    if os.geteuid():
        print("Skipped: network namespaces need root.")
        return
    sys.path.append(str(Path(__file__).parent.parent / "tests" / "support"))
    from namespaces import linked_hosts

    print_head("Folder", "On disk, MB", "Save, MB", "Load, MB", "Load's peak, in copies")
    with linked_hosts(HOSTS) as hosts:
        for name in ("shared", "only on host 0"):
            for rows in SIZES:
                with tempfile.TemporaryDirectory(dir=Path(__file__).parent) as scratch:
                    folders = [Path(scratch, str(n * (name != "shared"))) for n in range(HOSTS)]
                    save, load = (run_job(hosts, each, rows, folders) for each in ("save", "load"))
                    size = sum(each.stat().st_size for each in folders[0].glob("large/*/*"))
                megabytes = [each / 1e6 for each in (save["traffic"], load["traffic"])]
                print_row(name, f"{size / 1e6:,.0f}", *megabytes, load["copies"])


if __name__ == "__main__":
    on_each_rank(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
