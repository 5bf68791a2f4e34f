"""A server hangs up on silent connections, and on no others."""

import contextlib
import queue
import socket
import time
from unittest import mock

import pytest
import zmq
from servers import TOKEN, freeze, python_process, running

from sparseloom.comm.hosts import parse_address
from sparseloom.comm.rpc import connection_watch
from sparseloom.comm.rpc.connection import Connection
from sparseloom.comm.rpc.encryption import encryption_keys
from sparseloom.comm.rpc.service import Service
from sparseloom.comm.rpc.sockets import process_context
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
service = Service("test", token=TOKEN)
print(service.address, flush=True)
service.run()
"""


@contextlib.contextmanager
def answered_dealer(address):
    with process_context().socket(zmq.DEALER) as dealer:
        dealer.routing_id, dealer.linger, dealer.rcvtimeo = b"one client", 10_000, 60_000
        if keys := encryption_keys(TOKEN):
            keys.secure_client(dealer)
        dealer.connect(f"tcp://{address}")
        dealer.send(b"not a request")
        dealer.recv_multipart()
        yield dealer


@needs_counts
def test_a_late_message_on_a_replaced_connection_does_not_abort_the_server():
    with python_process(SERVER, prelude=PRELUDE) as server:
        address = server.stdout.readline().strip()
        with answered_dealer(address) as old, answered_dealer(address):
            old.send(b"late")
        # The server ends this one after several of a heartbeat's intervals.
        with (
            socket.create_connection(parse_address(address), 60) as silent,
            contextlib.suppress(ConnectionError),
        ):
            while silent.recv(100):
                pass
        with Connection(address, TOKEN, "test") as connection:
            assert connection.request(PING) == ({}, [])


@pytest.mark.parametrize("counts", [pytest.param(True, marks=needs_counts), False])
def test_a_frozen_client_is_lost_and_an_idle_one_is_not(counts, monkeypatch):
    for module in ("connection_watch", "service"):
        monkeypatch.setattr(f"sparseloom.comm.rpc.{module}.kernel_counts_bytes", lambda: counts)
    source = """
        connection = Connection(sys.argv[1], TOKEN, "test")
        print(connection.client.decode(), flush=True)
        sys.stdin.read()
    """
    lost = queue.Queue()
    with (
        running(Service("test", token=TOKEN)) as service,
        Connection(service.address, TOKEN, "test") as idle,
        python_process(source, service.address, prelude=PRELUDE) as client,
    ):
        service.on_client_lost.append(lost.put)
        dealer, name = idle._dealer, client.stdout.readline().strip()
        freeze(client.pid)
        assert lost.get(timeout=60) == name.encode()
        assert idle.request(PING) == ({}, []) and idle._dealer is dealer


@needs_counts
def test_time_in_which_the_server_was_stopped_too_is_no_silence(monkeypatch):
    timers, clock = [], mock.Mock(monotonic=time.monotonic)
    loop = mock.Mock(call_later=lambda _, callback: timers.append(callback))
    monkeypatch.setattr(connection_watch, "time", clock)
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as client,
        listener.accept()[0] as accepted,
    ):
        watch = connection_watch.ConnectionWatch(loop, listener.getsockname()[1], lambda: None)
        watch.add(accepted.fileno())
        watch.note_token(accepted.fileno(), lambda: None)
        clock.monotonic = lambda: time.monotonic() + 1000
        for _ in range(4):  # one check of sizes, and three of silence
            timers.pop(0)()
        accepted.sendall(b"still there")
        assert client.recv(100) == b"still there"
        timers.pop(0)()
        assert client.recv(100) == b"" and not timers
