"""Latencies of examples/http_service.py under steady load, with and without a delta each second.

The one worker has a core to itself. The client shares the other with the exporter.
"""

import http.client
import json
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import torch
from serving import ROWS, Trained
from timing import print_head, print_row

EXAMPLES = Path(__file__).parent.parent / "examples"
RATE, SECONDS, ROUNDS = 500, 8, 3
CASES = {False: "At rest", True: "A delta of 1% each second"}


def exporter(folder: Path, pipe: Connection) -> None:
    """While it is told to, it exports a delta of 1% each second."""
    os.nice(19)
    torch.set_num_threads(1)
    trained, work = Trained(ROWS), False
    trained.export(folder, incremental=True)
    pipe.send([json.dumps({"ids": each.tolist()}) for each in trained.requests(5000, 1)[0]])
    while True:
        started = time.monotonic()
        if work:
            trained.change_one_percent()
            trained.export(folder, incremental=True)
        if pipe.poll(max(started + 1 - time.monotonic(), 0)):
            pipe.send(work := pipe.recv())


def latencies(client: http.client.HTTPConnection, bodies: list[str]) -> list[float]:
    """Each counts from when its request was due, so one slow answer delays those behind it."""
    found, start = [], time.perf_counter()
    for number in range(RATE * SECONDS):
        due = start + number / RATE
        time.sleep(max(due - time.perf_counter(), 0))
        body = bodies[number % len(bodies)].encode()
        client.request("POST", "/score", body, {"content-type": "application/json"})
        assert b"scores" in client.getresponse().read()
        found.append(1000 * (time.perf_counter() - due))
    return found


def version_of(client: http.client.HTTPConnection) -> int:
    client.request("GET", "/health")
    return json.load(client.getresponse())["version"]


def main() -> None:
    first, *_, last = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {last})
    with tempfile.TemporaryDirectory() as root, socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        pipe, other_end = multiprocessing.Pipe()
        job = multiprocessing.Process(target=exporter, args=(Path(root), other_end), daemon=True)
        job.start()
        bodies = pipe.recv()
        flags = f"http_service:app --fd {listener.fileno()} --log-level warning"
        server = subprocess.Popen(
            [sys.executable, "-m", "uvicorn", "--app-dir", EXAMPLES, *flags.split()],
            env={**os.environ, "MODEL": root},
            pass_fds=[listener.fileno()],
            preexec_fn=lambda: os.sched_setaffinity(0, {first}),
        )
        try:
            client = http.client.HTTPConnection(*listener.getsockname(), timeout=120)
            version_of(client)
            found: dict[str, list[float]] = {name: [] for name in CASES.values()}
            for number, work in enumerate([True, *[False, True] * ROUNDS]):
                pipe.send(work)
                pipe.recv()
                time.sleep(0.3)
                before, own = version_of(client), latencies(client, bodies)
                assert not work or version_of(client) >= before + SECONDS - 1
                found[CASES[work]] += own if number else []  # the first warms up
        finally:
            server.terminate()
            job.terminate()
            server.wait()
    print_head(f"{RATE} requests a second", "Median, ms", "p99, ms", "p99 over that at rest")
    for name, own in found.items():
        median, tail = map(float, np.percentile(own, [50, 99]))
        print_row(name, median, tail, tail / float(np.percentile(found["At rest"], 99)))
