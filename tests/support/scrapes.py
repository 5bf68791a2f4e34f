"""Reads servers' metrics on loopback, and runs `sparseloom serve` with them."""

import contextlib
import http.client
import itertools
import os
import socket
import sys
import tempfile
from pathlib import Path
from subprocess import PIPE
from types import SimpleNamespace
from urllib.parse import urlsplit

from forking import PopenWithoutTorch
from prometheus_client.parser import text_string_to_metric_families
from ranks import TOKEN, environment

_candidates = itertools.count(20_000 + os.getpid() % 200 * 50, 2)


def free_ports():
    """The first of two in a row, below those that the system hands out by itself."""
    for port in _candidates:
        with (
            contextlib.suppress(OSError),
            socket.create_server(("127.0.0.1", port)),
            socket.create_server(("127.0.0.1", port + 1)),
        ):
            return port


class Scrape:
    """`scrape[name]` is a number, or a dict by the labels' values. Names lack `sparseloom_`."""

    def __init__(self, port, host="127.0.0.1"):
        with contextlib.closing(http.client.HTTPConnection(host, port, timeout=60)) as connection:
            connection.request("GET", "/metrics")
            text = connection.getresponse().read().decode()
        self.families = list(text_string_to_metric_families(text))
        self.samples = [sample for family in self.families for sample in family.samples]
        series = {(each.name, *sorted(each.labels.items())) for each in self.samples}
        assert len(series) == len(self.samples), "Prometheus refuses a series that comes twice"

    def __getitem__(self, name):
        values = {}
        for sample in self.samples:
            if sample.name.removeprefix("sparseloom_") == name:
                # So "table" comes before "number", and "op" before "le".
                key = tuple(value for _, value in sorted(sample.labels.items(), reverse=True))
                values[key[0] if len(key) == 1 else key] = sample.value
        return values.get((), values)


@contextlib.contextmanager
def serving(*flags, **variables):
    """Gives its `address`, its metrics' `host` and `port`, `scrape()` and `log()`."""
    command = [sys.executable, "-m", "sparseloom", "serve", "--metrics-port=0", *map(str, flags)]
    options = {
        "env": environment(SPARSELOOM_TOKEN=TOKEN, **variables),
        "stdout": PIPE,
        "text": True,
    }
    with (
        tempfile.NamedTemporaryFile() as log,
        PopenWithoutTorch(command, stderr=log, **options) as process,
    ):
        try:
            address = process.stdout.readline().split()[-1]
            url = urlsplit(process.stdout.readline().removeprefix("Serving metrics at "))
            yield SimpleNamespace(
                process=process,
                address=address,
                host=url.hostname,
                port=url.port,
                scrape=lambda: Scrape(url.port, url.hostname),
                log=Path(log.name).read_text,
            )
        finally:
            process.terminate()
