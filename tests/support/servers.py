"""Servers, members and a TCP relay for tests of the control plane. All stay on loopback."""

import collections
import contextlib
import os
import queue
import select
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import zmq
from forking import PopenWithoutTorch

from sparseloom.comm.group.client import GroupClient
from sparseloom.comm.hosts import parse_address
from sparseloom.comm.rpc.encryption import encryption_keys
from sparseloom.comm.rpc.sockets import process_context

TOKEN = "a token for tests"
# Runs a test of tests/comm/rpc in clear and encrypted.
in_both_modes = pytest.mark.usefixtures("encrypts")


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"not within {seconds} s"
        time.sleep(0.01)


def _state(folder):
    """The letter for a process or thread in /proc. One that is gone counts as a zombie."""
    with contextlib.suppress(OSError):
        return (folder / "stat").read_text().rpartition(") ")[2][0]
    return "Z"


def is_running(pid):
    return _state(Path(f"/proc/{pid}")) != "Z"


def thread_states(pid):
    return {_state(each) for each in Path(f"/proc/{pid}/task").iterdir()}


def open_files(pid):
    """What each of its links in /proc leads to. Leaves out those that it closes meanwhile."""
    targets = {}
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            targets[link] = os.readlink(link)
    return targets


def freeze(pid):
    """Waits for every thread, since they can still answer after the signal has been sent."""
    os.kill(pid, signal.SIGSTOP)
    eventually(lambda: thread_states(pid) <= {"T", "Z"})


def in_background(function, *args, **kwargs):
    pool = ThreadPoolExecutor(1)
    future = pool.submit(function, *args, **kwargs)
    pool.shutdown(wait=False)
    return future


@contextlib.contextmanager
def running(service):
    thread = threading.Thread(target=service.run, daemon=True)
    thread.start()
    try:
        yield service
    finally:
        service.stop()
        thread.join()


@contextlib.contextmanager
def members(address, size, key="job", timeout=20):
    clients = [GroupClient(address, TOKEN, timeout) for _ in range(size)]
    try:
        calls = [in_background(each.register, key, size, rank) for rank, each in enumerate(clients)]
        for call in calls:
            call.result()
        yield clients
    finally:
        for client in clients:
            client.leave()


@contextlib.contextmanager
def python_process(source, *args, prelude="import sys, sparseloom\n"):
    command = [sys.executable, "-c", prelude + textwrap.dedent(source), *map(str, args)]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with PopenWithoutTorch(command, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def raw_dealer(address, **options):
    """A client's bare socket, encrypted if the test is. `options` are ZeroMQ's."""
    dealer = process_context().socket(zmq.DEALER)
    for name, value in options.items():
        setattr(dealer, name, value)
    if keys := encryption_keys(TOKEN):
        keys.secure_client(dealer)
    dealer.connect(f"tcp://{address}")
    return dealer


class Relay:
    """Forwards connections to a server, and can cut them or swallow what the server says.

    `capture` holds what each direction of each connection has carried, if `records` is set. While
    the server is not up, connections are accepted and closed, as a container's port proxy does.
    """

    def __init__(self, address, records=False):
        self.capture = collections.defaultdict(bytearray) if records else None
        self.connections = 0
        # Gets each chunk, and whether the server sent it. Returns what to pass on.
        self.alter = lambda data, is_reply: data
        self.swallows_replies = False
        self.handshake_seconds = 0
        self._target = parse_address(address)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._must_cut = threading.Event()
        self._is_closing = False
        self._thread = threading.Thread(target=self._forward, daemon=True)
        self._thread.start()

    def cut(self):
        self._must_cut.set()
        eventually(lambda: not self._must_cut.is_set())

    def close(self):
        self.cut()
        self._is_closing = True
        self._thread.join()
        self._listener.close()

    def _forward(self):
        partner, to_server = {}, set()
        while not self._is_closing:
            for source in select.select([self._listener, *partner], [], [], 0.01)[0]:
                if source is self._listener:
                    time.sleep(self.handshake_seconds)
                    near = source.accept()[0]
                    self.connections += 1
                    try:
                        far = socket.create_connection(self._target)
                    except ConnectionError:
                        near.close()
                        continue
                    partner |= {near: far, far: near}
                    to_server.add(far)
                elif source in partner and not self._pass_on(source, partner[source], to_server):
                    partner.pop(partner[source]).close()
                    partner.pop(source).close()
            if self._must_cut.is_set():
                while partner:
                    partner.popitem()[0].close()
                self.swallows_replies = False
                self._must_cut.clear()
        for each in partner:
            each.close()

    def _pass_on(self, source, sink, to_server):
        with contextlib.suppress(OSError):
            data = source.recv(65_536)
            if self.capture is not None:
                self.capture[source] += data
            if not (self.swallows_replies and source in to_server):
                sink.sendall(self.alter(data, source in to_server))
            return bool(data)
        return False


class SlowLink:
    """Forwards connections to a server at `rate` bytes a second, in one queue for each direction.

    The queues have no limit, so whatever one client sends holds up every other's heartbeats.
    """

    def __init__(self, address, rate):
        self.rate, self.connections, self.bytes_moved = rate, 0, 0
        self._target = parse_address(address)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._sockets, self._queues = [self._listener], [queue.SimpleQueue(), queue.SimpleQueue()]
        self._ended = set()
        for each in self._queues:
            _in_daemon(self._deliver, each)
        _in_daemon(self._accept)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for each in self._queues:
            each.put(None)
        for each in self._sockets:
            self._end(each)
            each.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, far = self._listener.accept()[0], socket.create_connection(self._target)
                self._sockets += [near, far]
                self.connections += 1
                _in_daemon(self._collect, near, far, self._queues[0])
                _in_daemon(self._collect, far, near, self._queues[1])

    def _collect(self, source, sink, waiting):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            while data := source.recv(65_536):
                waiting.put((sink, data))
        self._end(source)
        self._end(sink)

    def _deliver(self, waiting):
        for sink, data in iter(waiting.get, None):
            if sink not in self._ended:
                time.sleep(len(data) / self.rate)
                self.bytes_moved += len(data)
                with contextlib.suppress(OSError):
                    sink.sendall(data)

    def _end(self, connection):
        self._ended.add(connection)
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)


def _in_daemon(function, *args):
    threading.Thread(target=function, args=args, daemon=True).start()


def memory_of(pid, name):
    """A line of /proc's status, such as VmRSS, in bytes."""
    with open(f"/proc/{pid}/status") as lines:
        return next(1024 * int(line.split()[1]) for line in lines if line.startswith(name))
