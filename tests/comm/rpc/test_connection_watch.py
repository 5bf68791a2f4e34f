"""A server hangs up on silent connections, and on no others."""

import contextlib
import os
import queue
import signal
import socket
import time
from unittest import mock

import pytest
from servers import TOKEN, freeze, python_process, raw_dealer, running

from sparseloom.comm.hosts import parse_address
from sparseloom.comm.rpc import connection_watch
from sparseloom.comm.rpc.connection import Connection
from sparseloom.comm.rpc.service import Service
from sparseloom.comm.rpc.wire import PING

pytestmark = pytest.mark.timeout(120)
needs_counts = pytest.mark.skipif(
    not connection_watch.kernel_counts_bytes(), reason="needs the kernel's byte counts"
)

PRELUDE = f"""
import sys
from sparseloom.comm.rpc.connection import Connection
from sparseloom.comm.rpc.service import Service
TOKEN = {TOKEN!r}
"""
SERVER = """
import contextlib, os, resource
def use_every_descriptor(request):
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
    with contextlib.suppress(OSError):
        while True:
            os.dup(0)
    request.reply()
service = Service("test", token=TOKEN)
service.handlers["use every descriptor"] = use_every_descriptor
service.on_client_lost.append(lambda client: print(client.decode(), flush=True))
print(service.address, flush=True)
service.run()
"""
CLIENT = """
connection = Connection(sys.argv[1], TOKEN, "test")
print(connection.client.decode(), flush=True)
sys.stdin.read()
connection.request("ping")
print("answered")
"""


@pytest.fixture
def server():
    with python_process(SERVER, prelude=PRELUDE) as server:
        server.address = server.stdout.readline().strip()
        yield server


@contextlib.contextmanager
def client_process(address):
    with python_process(CLIENT, address, prelude=PRELUDE) as client:
        client.name = client.stdout.readline().strip()
        yield client


@contextlib.contextmanager
def answered_dealer(address):
    with raw_dealer(address, routing_id=b"one client", linger=10_000, rcvtimeo=60_000) as dealer:
        dealer.send(b"not a request")
        dealer.recv_multipart()
        yield dealer


@needs_counts
def test_a_late_message_on_a_replaced_connection_does_not_abort_the_server(server):
    with answered_dealer(server.address) as old, answered_dealer(server.address):
        old.send(b"late")
    # The server ends this one after several of a heartbeat's intervals.
    with (
        socket.create_connection(parse_address(server.address), 60) as silent,
        contextlib.suppress(ConnectionError),
    ):
        while silent.recv(100):
            pass
    with Connection(server.address, TOKEN, "test") as connection:
        assert connection.request(PING) == ({}, [])


@pytest.mark.parametrize("counts", [pytest.param(True, marks=needs_counts), False])
def test_a_frozen_client_is_lost_and_an_idle_one_is_not(counts, monkeypatch):
    for module in ("connection_watch", "service"):
        monkeypatch.setattr(f"sparseloom.comm.rpc.{module}.kernel_counts_bytes", lambda: counts)
    lost = queue.Queue()
    with (
        running(Service("test", token=TOKEN)) as service,
        Connection(service.address, TOKEN, "test") as idle,
        client_process(service.address) as client,
    ):
        service.on_client_lost.append(lost.put)
        dealer = idle._dealer
        freeze(client.pid)
        assert lost.get(timeout=60) == client.name.encode()
        assert idle.request(PING) == ({}, []) and idle._dealer is dealer


@needs_counts
def test_a_server_without_a_free_descriptor_notices_a_frozen_client(server):
    with (
        client_process(server.address) as client,
        Connection(server.address, TOKEN, "test") as other,
    ):
        other.request("use every descriptor")
        freeze(client.pid)
        assert server.stdout.readline().strip() == client.name


@needs_counts
def test_a_client_that_was_stopped_with_its_server_may_go_on_later_than_it(server):
    with client_process(server.address) as client:
        for process in (client, server):
            freeze(process.pid)
        for process, seconds in ((server, 5), (client, 2)):
            time.sleep(seconds)
            os.kill(process.pid, signal.SIGCONT)
        assert client.communicate("") == ("answered\n", "")


@pytest.mark.parametrize(("cpu_seconds", "awake"), [(0, 0), (7.5, 8.5)])
def test_a_process_that_computed_was_not_stopped(monkeypatch, cpu_seconds, awake):
    clocks = mock.Mock()
    clocks.monotonic.side_effect = [100, 100.5, 108.5]
    clocks.process_time.side_effect = [0, 0, cpu_seconds]
    monkeypatch.setattr(connection_watch, "time", clocks)
    clock = connection_watch._AwakeClock()
    assert [clock.seconds(), clock.seconds()] == [0.5, awake]
