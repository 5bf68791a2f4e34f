import contextlib
import os
import signal
from pathlib import Path

import pytest
from servers import TOKEN, eventually, is_running, members, python_process

from sparseloom.comm.hosts import parse_address
from sparseloom.comm.rpc import server_process
from sparseloom.comm.rpc.connection import Connection
from sparseloom.comm.rpc.server_process import start_server
from sparseloom.core.errors import InvalidArgumentError, PeerLostError

PACKAGE = Path(server_process.__file__).parents[2]


@pytest.fixture
def server():
    server = start_server("comm.group.server", token=TOKEN)
    yield server
    server.stop()


@pytest.mark.real_start
def test_the_server_stands_apart_without_torch_or_a_visible_token(server):
    assert os.getsid(server.pid) == server.pid
    assert "libtorch" not in Path(f"/proc/{server.pid}/maps").read_text()
    assert TOKEN not in Path(f"/proc/{server.pid}/cmdline").read_text()
    # It lets go of the pipe only after it has answered through it.
    wanted = [os.devnull, os.readlink("/proc/self/fd/2")]
    eventually(lambda: [os.readlink(f"/proc/{server.pid}/fd/{fd}") for fd in (1, 2)] == wanted)


def test_a_released_server_ends_with_its_last_member_and_is_reaped(server):
    with members(server.address, 1) as (client,):
        server.release()
        with pytest.raises(TimeoutError):
            client.wait_for_keys(["never"], timeout=0.4)
        assert client.add("count", 1) == 1
    eventually(lambda: not Path(f"/proc/{server.pid}").exists())


def test_a_dead_owners_forked_child_does_not_keep_the_server():
    source = """
        import os, sys
        from sparseloom.comm.rpc.server_process import start_server
        server = start_server("comm.group.server")
        if os.fork() == 0:
            server.stop()
            print(server.pid, flush=True)
        sys.stdin.read()
    """
    with python_process(source) as owner:
        pid = int(owner.stdout.readline())
        assert is_running(pid)
        owner.kill()
        eventually(lambda: not is_running(pid))


@contextlib.contextmanager
def owned_server(module="comm.group.server", package=PACKAGE):
    """Yields an owner that ends with its input, and its server's process id and address."""
    source = f"""
        import sys
        sys.modules["sparseloom"].__path__ = [{str(package)!r}]
        from sparseloom.comm.rpc.server_process import start_server
        server = start_server({module!r}, token={TOKEN!r})
        print(server.pid, server.address, flush=True)
        sys.stdin.read()
    """
    with python_process(source) as owner:
        pid, address = owner.stdout.readline().split()
        (guard,) = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        try:
            yield owner, int(pid), address
            eventually(lambda: not is_running(pid) and not is_running(guard), 60)
        finally:
            if is_running(pid):
                os.kill(int(pid), signal.SIGKILL)


@pytest.mark.parametrize("module", ["comm.group.server", "store.server.table_server"])
def test_a_stopped_server_ends_with_its_killed_owner(module):
    with owned_server(module) as (owner, pid, _):
        os.kill(pid, signal.SIGSTOP)
        owner.kill()


def test_a_server_that_is_stopped_after_its_owner_has_ended_serves_its_last_member():
    with owned_server() as (owner, pid, address), members(address, 1) as (client,):
        owner.communicate()
        os.kill(pid, signal.SIGSTOP)
        assert client.add("count", 1) == 1
        os.kill(pid, signal.SIGSTOP)


def test_a_stuck_server_is_killed_once_it_has_neither_owner_nor_clients(tmp_path):
    """Its module lies in a stand-in for the package, whose other parts are the real ones."""
    (tmp_path / "stuck.py").write_text(
        "import threading\n"
        "from sparseloom.comm.group.server import GroupServer\n"
        "class make_service(GroupServer):\n"
        "    def in_use(self):\n"
        "        threading.Event().wait()\n"
    )
    for part in PACKAGE.iterdir():
        (tmp_path / part.name).symlink_to(part)
    with (
        owned_server("stuck", tmp_path) as (owner, pid, address),
        Connection(address, TOKEN, "group"),
    ):
        owner.kill()
        # A client may be waiting for a long request, so the guard's 5 s pass unused.
        with pytest.raises(AssertionError):
            eventually(lambda: not is_running(pid), 7)


def test_a_failed_start_says_why(server):
    with pytest.raises(InvalidArgumentError, match="cannot listen"):
        start_server("comm.group.server", port=parse_address(server.address)[1])
    with pytest.raises(PeerLostError, match="No module named"):
        start_server("comm.absent")


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_a_foreground_server_prints_its_address_and_ends_cleanly(ending, monkeypatch):
    monkeypatch.setenv("SPARSELOOM_TOKEN", TOKEN)
    source = "from sparseloom.cli.commands.serve import serve_group; serve_group('127.0.0.1', 0)"
    with python_process(source) as process:
        with members(process.stdout.readline().split()[-1], 2):
            pass
        process.send_signal(ending)
        assert process.communicate(timeout=10) == ("", "")
        assert process.returncode == 0
