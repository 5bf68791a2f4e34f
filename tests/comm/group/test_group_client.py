"""Liveness and forks, with members and servers in processes of their own."""

import contextlib
import os
import signal
import time

import pytest
from servers import TOKEN, eventually, freeze, in_background, members, python_process

from sparseloom.comm.group.client import GroupClient
from sparseloom.comm.rpc.server_process import start_server
from sparseloom.core.errors import PeerLostError

MEMBER = f"""
import ctypes, os, sys
from sparseloom.comm.group.client import GroupClient
from sparseloom.core.errors import SparseloomError
client = GroupClient(sys.argv[1], {TOKEN!r}, 30)
client.register("job", 2, 1)
"""


@contextlib.contextmanager
def group_server():
    server = start_server("comm.group.server", token=TOKEN)
    try:
        yield server
    finally:
        server.stop()


@contextlib.contextmanager
def pair(source):
    """Rank 0 here, and rank 1 in a process that goes on with `source`."""
    with group_server() as server, python_process(MEMBER + source, server.address) as process:
        client = GroupClient(server.address, TOKEN, 30)
        try:
            client.register("job", 2, 0)
            yield client, process
        finally:
            client.leave()


def assert_lost_within(seconds, client, message):
    start = time.monotonic()
    with pytest.raises(PeerLostError, match=message):
        client.barrier("never")
    eventually(lambda: client.failure)
    assert message in client.failure
    assert time.monotonic() - start < seconds


def frozen_member():
    with pair("input(); client.barrier('alone', [1])") as (client, process):
        freeze(process.pid)
        assert_lost_within(10, client, "rank 1 died")
        process.send_signal(signal.SIGCONT)
        assert "PeerLostError" in process.communicate("\n", timeout=20)[1]


def killed_member_whose_child_holds_the_socket():
    source = "if os.fork() == 0: print('forked', flush=True)\nsys.stdin.read()"
    with pair(source) as (client, process):
        assert process.stdout.readline() == "forked\n"
        process.kill()
        assert_lost_within(10, client, "rank 1 died")


def member_that_holds_the_gil():
    with pair("ctypes.PyDLL(None).sleep(7); client.barrier('b', value=b'alive')") as (client, _):
        assert client.barrier("b") == [b"", b"alive"]


def lost_server(how):
    with group_server() as server, members(server.address, 2) as (client, idle):
        os.kill(server.pid, how)
        assert_lost_within(10, client, f"{server.address} died")
        eventually(lambda: idle.failure)
        if how == signal.SIGSTOP:
            os.kill(server.pid, signal.SIGKILL)


def server_that_never_answers():
    with group_server() as server:
        freeze(server.pid)
        start = time.monotonic()
        with pytest.raises(PeerLostError, match=f"{server.address} does not answer"):
            GroupClient(server.address, TOKEN)
        assert time.monotonic() - start < 10
        os.kill(server.pid, signal.SIGKILL)


SLOW_CASES = {
    "frozen member": frozen_member,
    "orphaned socket": killed_member_whose_child_holds_the_socket,
    "busy member": member_that_holds_the_gil,
    "killed server": lambda: lost_server(signal.SIGKILL),
    "frozen server": lambda: lost_server(signal.SIGSTOP),
    "silent server": server_that_never_answers,
}


@pytest.fixture(scope="module")
def slow_cases():
    """Each waits out a heartbeat timeout, so they run side by side."""
    return {name: in_background(case) for name, case in SLOW_CASES.items()}


@pytest.mark.parametrize("name", SLOW_CASES)
def test_heartbeats(slow_cases, name):
    slow_cases[name].result()


def test_a_killed_member_is_noticed_without_waiting_for_heartbeats():
    with pair("input()") as (client, process):
        process.kill()
        assert_lost_within(3, client, "rank 1 died")


def test_a_forked_child_neither_uses_nor_harms_the_connections():
    source = """
import warnings
warnings.filterwarnings("ignore", "This process .* is multi-threaded")  # from Python 3.12 on
if os.fork() == 0:
    try:
        client.barrier("b")
    except SparseloomError as error:
        print(error)
    client.leave("from the child")
    own = GroupClient(sys.argv[1], client._token)
    own.register("the child's", 1)
    del client
    sys.exit()
assert os.wait()[1] == 0
client.barrier("b", value=b"parent")
"""
    with pair(source) as (client, process):
        assert client.barrier("b") == [b"", b"parent"]
        output, errors = process.communicate(timeout=20)
        assert "make this call in the parent" in output
        assert (process.returncode, errors) == (0, "")
