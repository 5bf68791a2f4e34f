"""Table servers on loopback, and every way to reach them."""

import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from servers import TOKEN

import sparseloom as sl
from sparseloom.comm.kernels.counters import SUPPORTED
from sparseloom.comm.rpc.connection import Connection
from sparseloom.comm.rpc.server_process import start_server
from sparseloom.store.client import shards

# The transport and the number of servers. Of the mixed shards only the middle one is mapped.
KINDS = {
    "shm": ("shm", 1),
    "tcp": ("tcp", 1),
    "shards": ("tcp", 3),
    "shm-shards": ("shm", 3),
    "mixed": ("auto", 3),
}

needs_shared_memory = pytest.mark.skipif(not SUPPORTED, reason="needs memfd and futex")


def on_stores(*kinds):
    """Runs a test once with each of these kinds as its `store`."""
    return pytest.mark.parametrize("store", kinds, indirect=True)


on_every_store = on_stores("embedded", "shm", "tcp", "shards", "disk:embedded")
on_servers = on_stores("shm", "tcp", "shards")


def start(port=0):
    return start_server("store.server.table_server", port=port, token=TOKEN)


@contextlib.contextmanager
def started(count):
    with ThreadPoolExecutor(count) as pool:
        starts = [pool.submit(start) for _ in range(count)]
    try:
        yield [each.result() for each in starts]
    finally:
        for each in starts:
            if each.exception() is None:
                each.result().stop()


def kill(server):
    os.kill(server.pid, signal.SIGKILL)
    server.stop()


def connect(servers, kind, **options):
    transport, count = KINDS[kind]
    if transport != "tcp" and not SUPPORTED:
        pytest.skip("needs memfd and futex")
    addresses, here = [server.address for server in servers[:count]], shards.host_identity()
    hosts = ["elsewhere", here, "elsewhere"] if kind == "mixed" else [here] * count
    with mock.patch.object(shards, "host_identity", side_effect=hosts):
        store = sl.connect(
            addresses, token=TOKEN, transport=transport, **{"timeout": 60, **options}
        )

    def allow_folder(options):  # as each host's first rank would
        for server in servers[:count] if isinstance(options.disk, str) else ():
            server.tell(options.disk)

    store._catalog.allow_folder = allow_folder
    return store


def status(server):
    with Connection(server.address, TOKEN, "table", 60) as connection:
        return connection.request("status")[0]


def drop_every_table(servers):
    for server in servers:
        with Connection(server.address, TOKEN, "table", 60) as connection:
            for name in connection.request("list")[0]["dims"]:
                uid = connection.request("open", {"name": name})[0]["uid"]
                connection.request("drop", {"uid": uid})
