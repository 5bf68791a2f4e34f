"""Launchers end, and name the cause, when another host vanishes or freezes."""

import contextlib
import os
import signal
import subprocess
import sys

import pytest
from namespaces import linked_hosts
from servers import TOKEN, eventually, freeze, python_process
from torch.distributed import HashStore, TCPStore

import sparseloom as sl
from sparseloom.comm.blocking import interruptibly
from sparseloom.comm.launch import liveness as launch_liveness
from sparseloom.comm.launch import round as launch_round
from sparseloom.comm.launch.failures import Failure
from sparseloom.comm.launch.liveness import StallTimer, StoreMonitor
from sparseloom.comm.launch.round import Round

pytestmark = pytest.mark.timeout(300)

# The ranks never talk to each other, so only the launchers can notice anything.
SCRIPT = """
import sys, time
print("started")
time.sleep(float(sys.argv[1]))
"""


@pytest.fixture
def hosts():
    with linked_hosts() as hosts:
        yield hosts


@pytest.fixture
def launch(hosts, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    with contextlib.ExitStack() as stack:

        def launch(number, flags, seconds):
            command = [sys.executable, "-m", "sparseloom", "run", "--nnodes", "2", *flags.split()]
            launcher = subprocess.Popen(
                [*hosts[number].prefix, *command, "script.py", str(seconds)],
                cwd=tmp_path,
                env={**os.environ, "SPARSELOOM_TOKEN": TOKEN},
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            stack.enter_context(launcher)
            stack.callback(launcher.kill)
            return launcher

        yield launch


def failure_of(launcher):
    errors = launcher.communicate(timeout=120)[1]
    assert launcher.returncode == 1, errors
    assert "restarting" not in errors
    return errors.partition("error: ")[2]


def test_both_sides_of_a_cut_cable_end_and_name_the_other(hosts, launch):
    meeting = f"--master-addr {hosts[0].ip}"
    first = launch(0, meeting, 1000)
    second = launch(1, f"{meeting} --node-rank 1 --max-restarts 2", 1000)
    assert all("started" in each.stdout.readline() for each in (first, second))
    hosts[0].configure("link set wire down")
    assert failure_of(first).startswith("the launcher of host 1 (")
    assert failure_of(second).startswith(f"the host at {hosts[0].ip}:29500, where the job's")


def test_a_host_that_has_finished_does_not_wait_for_a_frozen_one(hosts, launch):
    """Both run on one host, where c10d can tell by the address who keeps the store."""
    meeting = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1 --local-addr 127.0.0.1"
    first = launch(0, meeting, 1000)
    with_port = f"/proc/{hosts[0].pid}/net/tcp6", f"/proc/{hosts[0].pid}/net/tcp"
    eventually(lambda: any(f":{29400:04X} " in read(table) for table in with_port), 120)
    second = launch(0, f"{meeting} --max-restarts 2", 0)
    assert all("started" in each.stdout.readline() for each in (first, second))
    freeze(first.pid)
    assert failure_of(second).startswith("the host at 127.0.0.1:29400, where the job's")


def read(path):
    with contextlib.suppress(FileNotFoundError), open(path) as file:
        return file.read()
    return ""


@pytest.fixture
def store_process():
    source = """
        import socket, sys
        from torch.distributed import TCPStore
        listener = socket.create_server(("127.0.0.1", 0))
        host, port = listener.getsockname()
        store = TCPStore(host, port, is_master=True, master_listen_fd=listener.detach())
        print(port, flush=True)
        sys.stdin.read()
    """
    with python_process(source, prelude="") as process:
        process.port = int(process.stdout.readline())
        yield process


@pytest.mark.parametrize("ending", [signal.SIGSTOP, signal.SIGKILL])
def test_a_wait_for_other_hosts_ends_with_the_store(store_process, ending, monkeypatch):
    monkeypatch.setattr(launch_liveness, "LOST_SECONDS", 0.5)
    address = "127.0.0.1", store_process.port
    store = TCPStore(*address)
    with StoreMonitor(address) as store_monitor:
        eventually(lambda: store_monitor._answers, 60)
        store_process.send_signal(ending)
        with pytest.raises((sl.PeerLostError, RuntimeError)):
            interruptibly(lambda: store.get("a host that has yet to come"), store_monitor.check)
        eventually(store_monitor.loss, 60)


def test_a_store_that_is_lost_before_the_first_ping_is_not_waited_for(monkeypatch):
    monkeypatch.setattr(launch_liveness, "LOST_SECONDS", 0.5)
    never_pinged = StoreMonitor(("127.0.0.1", 1))
    Round(HashStore(), never_pinged, 1, 0, 1).close()
    eventually(never_pinged.loss, 60)


def test_a_round_that_ends_late_does_not_stop_the_watch_over_the_next(monkeypatch):
    monkeypatch.setattr(launch_liveness, "LOST_SECONDS", 0.5)
    silent = StoreMonitor(("127.0.0.1", 1))
    silent.begin_round()
    late = Round(HashStore(), silent, 1, 0, 1)
    silent.begin_round()
    late.announce_success()
    late._watcher.join(60)
    assert late.is_over
    eventually(silent.loss, 60)


def test_init_keeps_its_timeout_when_rank_0_is_frozen(store_process, monkeypatch, run_python):
    freeze(store_process.pid)
    monkeypatch.delenv("SPARSELOOM_GROUP", raising=False)
    monkeypatch.setenv("SPARSELOOM_TOKEN", TOKEN)
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", str(store_process.port))
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    printed = run_python("""
        import sparseloom as sl
        try:
            sl.init(timeout=0.5)
        except sl.WaitTimeoutError as error:
            print(error)
    """)
    assert printed.startswith("rank 1 did not meet rank 0 at 127.0.0.1")


def test_time_in_which_the_watcher_was_stopped_too_is_no_silence(monkeypatch):
    clock = iter([0.0, 0.5, 1000.0, 1000.25, 1000.5])
    monkeypatch.setattr(launch_liveness, "time", type("Clock", (), {"monotonic": clock.__next__}))
    silence = StallTimer()
    assert [silence.seconds(count) for count in (0, 0, 0, 1)] == [0.5, 1.5, 1.75, 0]


@pytest.fixture
def join():
    """Makes the launchers of three hosts, which share a store."""
    store = HashStore()
    with contextlib.ExitStack() as stack:

        def join(number, *hosts):
            rounds = [Round(store, StoreMonitor(None), number, host, 3) for host in hosts]
            for each in rounds:
                stack.callback(each.close)
            return rounds

        yield join


def test_a_host_that_vanished_while_the_others_came_is_named_to_all(join, monkeypatch):
    monkeypatch.setattr(launch_round, "LOST_SECONDS", 2)
    rounds = join(1, 0, 1)
    eventually(lambda: all(each.failure for each in rounds), 60)
    assert all("the launcher of host 2 did not come" in str(each.failure) for each in rounds)


def test_a_restart_waits_for_a_host_that_is_being_replaced(join, monkeypatch, capsys):
    monkeypatch.setattr(launch_round, "LOST_SECONDS", 2)
    rounds = join(2, 0, 1)
    eventually(lambda: "host 2 is missing; waiting 300 s" in capsys.readouterr().err, 60)
    rounds += join(2, 2)
    for each in rounds:
        each.announce_success()
    eventually(lambda: all(each.is_over for each in rounds), 60)


def test_a_host_that_stops_waiting_is_not_taken_for_lost(join, monkeypatch):
    monkeypatch.setattr(launch_round, "_STAY_SECONDS", 0)
    rounds = join(1, 0, 1, 2)
    rounds[0].announce_success()
    eventually(lambda: all(each.is_over for each in rounds), 60)


def test_a_failure_is_told_even_if_its_launcher_leaves_at_once(join):
    first, *others = join(1, 0, 1, 2)
    first.announce_failure(Failure(0, 0, "KeyError: 1"))
    first.close()
    eventually(lambda: all(each.failure for each in others), 60)
    assert {str(each.failure) for each in others} == {"rank 0 failed: KeyError: 1"}
