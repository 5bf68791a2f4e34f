"""What `SPARSELOOM_ENCRYPT=1` costs: a clear and an encrypted table server, in turns, over TCP."""

import contextlib
import os
import secrets
import statistics
import time
from pathlib import Path

import numpy as np
import torch
from timing import Step, median_ms, print_head, print_row
from workload import random_ids

import sparseloom as sl
from sparseloom.comm.rpc.server_process import start_server

ROWS, BATCH, BATCHES = 200_000, 50_000, 8
DIMS = (16, 128)
ROUNDS = 9


class Server:
    """A table server with a full table of each dim, and the calls that are timed on it."""

    def __init__(self, setting: str, ids: torch.Tensor, stack: contextlib.ExitStack) -> None:
        self._setting, token = setting, secrets.token_hex(32)
        self._choose()
        self._process = start_server("store.server.table_server", token=token)
        stack.callback(self._process.stop)
        store = stack.enter_context(sl.connect(self._process.address, token=token, transport="tcp"))
        self.tables = {dim: store.create_table(f"dim {dim}", dim, seed=0) for dim in DIMS}
        for dim, table in self.tables.items():
            table.put(ids, torch.ones(ROWS, dim))

    def lookup(self, dim: int, batches: list[torch.Tensor]) -> Step:
        def run(number: int) -> torch.Tensor:
            self._choose()
            return self.tables[dim].lookup(batches[number % len(batches)])

        return run

    def step(self, dim: int, batches: list[torch.Tensor]) -> Step:
        lookup, gradients = self.lookup(dim, batches), torch.ones(BATCH, dim)

        def run(number: int) -> None:
            lookup(number)
            self.tables[dim].update(batches[number % len(batches)], gradients)

        return run

    def megabytes_per_cpu_second(self, dim: int, batches: list[torch.Tensor]) -> float:
        """Ids and rows, against the CPU time of both ends, which includes finding the rows."""
        lookup, start = self.lookup(dim, batches), self._cpu_seconds()
        for number in range(BATCHES):
            lookup(number)
        return BATCHES * BATCH * (8 + 4 * dim) / 1e6 / (self._cpu_seconds() - start)

    def _choose(self) -> None:
        """A store opens connections as it needs them, and each reads the variable."""
        os.environ["SPARSELOOM_ENCRYPT"] = self._setting

    def _cpu_seconds(self) -> float:
        threads = Path(f"/proc/{self._process.pid}/task").glob("*/schedstat")
        return time.process_time() + sum(int(each.read_text().split()[0]) for each in threads) / 1e9


def main(rounds: int = ROUNDS) -> None:
    torch.set_num_threads(1)
    ids = random_ids(np.random.default_rng(0), ROWS)
    batches = [ids[torch.randperm(ROWS)[:BATCH]] for _ in range(BATCHES)]
    with contextlib.ExitStack() as stack:
        servers = {"clear": Server("0", ids, stack), "encrypted": Server("1", ids, stack)}

        def compare(label: str, steps: int, calls: dict[str, Step]) -> None:
            clear, encrypted = (each[1] for each in median_ms(calls, (1,), rounds, steps).values())
            print_row(label, f"{clear:.3f}", f"{encrypted:.3f}", encrypted / clear)

        print_head("Call", "Clear, ms", "Encrypted, ms", "Encrypted / clear")
        one_id = [ids[:1]]
        compare("lookup of one id", 200, {n: s.lookup(DIMS[0], one_id) for n, s in servers.items()})
        for dim in DIMS:
            calls = {name: server.step(dim, batches) for name, server in servers.items()}
            compare(f"lookup and update of {BATCH:,} ids, dim {dim}", 4, calls)
        for dim in DIMS:
            assert torch.equal(*(server.lookup(dim, [ids])(0) for server in servers.values()))

        print()
        print_head("MB per CPU-second, both ends together", "Clear", "Encrypted", "CURVE alone")
        for dim in DIMS:
            turns = [
                [server.megabytes_per_cpu_second(dim, batches) for server in servers.values()]
                for _ in range(rounds)
            ]
            clear, encrypted = map(statistics.median, zip(*turns, strict=True))
            rates = clear, encrypted, 1 / (1 / encrypted - 1 / clear)
            print_row(f"lookups of {BATCH:,} ids, dim {dim}", *(f"{each:,.0f}" for each in rates))
