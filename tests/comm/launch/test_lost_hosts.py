"""Launchers wait for a host that is lost, or end and name it."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from namespaces import linked_hosts
from servers import TOKEN, eventually, freeze, in_background, python_process
from torch.distributed import DistError, HashStore, TCPStore

from sparseloom.comm.launch import liveness as launch_liveness
from sparseloom.comm.launch import round as launch_round
from sparseloom.comm.launch.failures import Failure
from sparseloom.comm.launch.liveness import StallTimer, StoreMonitor
from sparseloom.comm.launch.round import History, Round

pytestmark = pytest.mark.timeout(300)

# The ranks never talk to each other, so only the launchers can notice anything.
IDLE = """
import os, sys, time
assert os.environ["TORCHELASTIC_RUN_ID"] == "none"  # as under torchrun; scripts name folders by it
print("started", os.environ["SPARSELOOM_ATTEMPT"], os.environ["TORCHELASTIC_RESTART_COUNT"])
while not os.path.exists("finish") and sys.argv[1:] != ["--brief"]:
    time.sleep(0.02)
"""
# These ranks fail, with torch's own error, before any launcher knows why.
TALKING = """
import os, time, torch, sparseloom as sl
sl.init()
print("started", os.environ["SPARSELOOM_ATTEMPT"], os.environ["TORCHELASTIC_RESTART_COUNT"])
while True:
    finish = torch.tensor(int(os.path.exists("finish")))
    torch.distributed.all_reduce(finish)
    if finish:
        break
    time.sleep(0.05)
"""
RAW = """
import os, sys, torch
assert os.environ["SPARSELOOM_GROUP"].startswith(os.environ["MASTER_ADDR"])
torch.distributed.init_process_group("gloo")
print("started", os.environ["SPARSELOOM_ATTEMPT"], os.environ["TORCHELASTIC_RESTART_COUNT"])
torch.distributed.barrier()
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    sys.exit(3)
"""
# The command, with threads that are slow to wake. It lists those that a launch leaves behind.
LISTING_THREADS = """
import runpy, threading, time
from sparseloom.comm.launch import launcher, liveness
def slow_note_loss(monitor, note_loss=liveness.StoreMonitor.note_loss):
    time.sleep(0.3)
    note_loss(monitor)
def list_threads(meeting, *error, leave=launcher.Meeting.__exit__):
    leave(meeting, *error)
    print(*[each.name for each in threading.enumerate() if "zmq" not in each.__module__])
liveness.StoreMonitor.note_loss, launcher.Meeting.__exit__ = slow_note_loss, list_threads
runpy.run_module("sparseloom", run_name="__main__")
"""
C10D = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1 --local-addr 127.0.0.1"


class Launcher(subprocess.Popen):
    def next_start(self):
        """The attempt's name and its count of restarts, once the host's rank runs."""
        line = self.stdout.readline()
        assert "started" in line, self.stderr.read()
        name, restarts = line.split()[-2:]
        return name, int(restarts)

    def next_news(self):
        return next(filter(is_news, self.stderr), "")

    def ending(self, status):
        """The lines that it has still to say."""
        self.wait(120)
        lines = list(filter(is_news, self.stderr))
        assert self.returncode == status, lines
        return lines


def is_news(line):
    """Leaves out where the servers are, their log, and what a slow start makes a launcher say."""
    return not any(e in line for e in ("sparseloom status", " sparseloom.", "is missing; waiting"))


@pytest.fixture
def hosts():
    with linked_hosts(3) as hosts:
        yield hosts


@pytest.fixture
def launch(hosts, tmp_path):
    """Starts a launcher on a host. At the end, no process may be left on any."""
    (tmp_path / "idle.py").write_text(IDLE)
    (tmp_path / "talking.py").write_text(TALKING)
    with contextlib.ExitStack() as stack:

        def launch(number, flags="", program="idle.py", command="sparseloom", **variables):
            place = f"--nnodes 2 --master-addr {hosts[0].ip} --node-rank {number}"
            arguments = f"-m {command} run {place} {flags} {program}".split()
            launcher = Launcher(
                [*hosts[number].prefix, sys.executable, *arguments],
                cwd=tmp_path,
                env={**os.environ, "SPARSELOOM_TOKEN": TOKEN, **variables},
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            stack.enter_context(launcher)
            stack.callback(launcher.kill)
            return launcher

        yield launch
    eventually(lambda: all(host.processes() == [] for host in hosts))


def common_start(*launchers):
    (start,) = {each.next_start() for each in launchers}
    return start


def finish(folder, *launchers):
    (folder / "finish").touch()
    assert [each.ending(0) for each in launchers] == [[]] * len(launchers)


def test_both_sides_of_a_cut_cable_end_and_name_the_other(hosts, launch):
    first = launch(0)
    eventually(lambda: listens(hosts[0], 29500), 120)
    second = launch(1, "--max-restarts 2", SPARSELOOM_HOST_TIMEOUT="4")
    common_start(first, second)
    hosts[0].configure("link set wire down")
    (error,) = first.ending(1)
    assert error.startswith("error: the launcher of host 1 (")
    waiting, error = second.ending(1)
    host_0 = f"the host at {hosts[0].ip}:29500, where the job's launchers meet,"
    assert waiting.startswith(f"{host_0} has ended")
    assert waiting.endswith("waiting up to 4 s for it to come back (restart 1 of 2)\n")
    assert error.startswith(f"error: {host_0} did not come within 4 s")


def test_a_job_outlives_each_launcher_and_keeps_its_count_of_restarts(hosts, launch, tmp_path):
    flags = "--nnodes 3 --max-restarts 3"
    launchers = [launch(number, flags) for number in range(3)]
    starts = [common_start(*launchers)]

    def expect_news(cause, lost):
        for each in launchers[:lost] + launchers[lost + 1 :]:
            news = each.next_news()
            assert news.startswith(cause) and f"come back (restart {len(starts)} of 3)" in news

    launchers[0].kill()
    expect_news(f"the host at {hosts[0].ip}:29500", 0)
    launchers[0] = launch(0, flags)
    starts.append(common_start(*launchers))

    # The new launcher is there before the others have missed the old one.
    new = launch(2, flags)
    freeze(launchers[2].pid)
    expect_news("the launcher of host 2 (", 2)
    old, launchers[2] = launchers[2], new
    old.kill()
    starts.append(common_start(*launchers))

    hosts[0].configure("link set wire down")
    expect_news(f"the host at {hosts[0].ip}:29500", 0)
    assert launchers[0].next_news().startswith("the launcher of host 1 (")
    hosts[0].configure("link set wire up")
    starts.append(common_start(*launchers))

    names, restarts = zip(*starts, strict=True)
    assert len(set(names)) == 4 and restarts == (0, 1, 2, 3)
    finish(tmp_path, *launchers)


@pytest.mark.parametrize("lost", [0, 1])
def test_a_lost_launcher_is_the_one_cause_whatever_the_ranks_raise(hosts, launch, lost):
    def start(number):
        return launch(number, "--max-restarts 1", "talking.py")

    launchers = [start(0), start(1)]
    survivor = launchers[1 - lost]
    cause = [f"the host at {hosts[0].ip}:29500", "the launcher of host 1 ("][lost]
    common_start(*launchers)
    told = [next(line for line in each.stderr if "status" in line) for each in launchers]
    assert told[0] == told[1] and f"group server is at {hosts[0].ip}:" in told[0]
    shards = told[0].partition("sparseloom status ")[2].split()
    assert [shard.partition(":")[0] for shard in shards] == [hosts[0].ip, hosts[1].ip]

    launchers[lost].kill()
    launchers[lost] = start(lost)
    assert survivor.next_news().startswith(cause)
    assert common_start(*launchers)[1] == 1
    launchers[lost].kill()
    (error,) = survivor.ending(1)
    assert error.startswith(f"error: {cause}")


@pytest.mark.parametrize("lost", [0, 1])
def test_hosts_that_are_numbered_as_they_come_wait_too(hosts, launch, tmp_path, lost):
    def start(number):
        meeting = f"--rdzv-backend c10d --rdzv-endpoint {hosts[0].ip}"
        return launch(number, f"{meeting} --local-addr {hosts[number].ip} --max-restarts 1")

    launchers = [start(0), start(1)]
    common_start(*launchers)
    launchers[lost].kill()
    launchers[lost] = start(lost)
    assert launchers[1 - lost].next_news().endswith("to come back (restart 1 of 1)\n")
    assert common_start(*launchers)[1] == 1
    finish(tmp_path, *launchers)


def test_a_launcher_that_does_not_belong_is_refused_and_ctrl_c_ends_a_wait(launch):
    first, second = launch(0, "--max-restarts 1"), launch(1)
    common_start(first, second)
    strangers = {
        "host 1 of this job is running already": launch(2, "--node-rank 1"),
        "this host has --nnodes 3 --rdzv-id none, but": launch(2, "--nnodes 3"),
        "host 0 cannot listen on port 29500": launch(0),
    }
    for message, stranger in strangers.items():
        (error,) = stranger.ending(1)
        assert error.startswith(f"error: {message}")
    second.send_signal(signal.SIGINT)
    assert second.ending(130) == []
    assert "to come back (restart 1 of 1)" in first.next_news()
    first.send_signal(signal.SIGINT)
    assert first.ending(130) == []


def test_raw_torch_distributed_meets_anew_although_host_0_has_another_name(launch, tmp_path):
    (tmp_path / "raw.py").write_text(RAW)
    launchers = [
        launch(number, f"--max-restarts 1 {flags}", "raw.py", GLOO_SOCKET_IFNAME="wire")
        for number, flags in enumerate(["--master-addr 0.0.0.0", ""])
    ]
    assert [common_start(*launchers)[1] for _ in range(2)] == [0, 1]
    assert [each.wait(120) for each in launchers] == [0, 0]


def test_a_launcher_that_dies_while_it_waits_costs_no_restart(hosts, launch, tmp_path):
    first, lost = launch(0, "--nnodes 3"), launch(1, "--nnodes 3")
    assert "the launcher of host 2 is missing; waiting up to 600 s" in lost.stderr.readline()
    lost.kill()
    launchers = [first, launch(2, "--nnodes 3")]
    # Host 0 has begun without knowing, has given that up, and waits again.
    assert any("the launcher of host 1 is missing" in line for line in launchers[1].stderr)
    launchers.append(launch(1, "--nnodes 3"))
    assert common_start(*launchers)[1] == 0
    finish(tmp_path, *launchers)


def test_every_host_names_the_one_that_never_came(launch):
    second = launch(1, "--nnodes 3")
    first = launch(0, "--nnodes 3", SPARSELOOM_HOST_TIMEOUT="8")
    (error,) = first.ending(1)
    assert error.startswith("error: the launcher of host 2 did not come within 8 s")
    assert second.ending(1) == [error]


@pytest.mark.parametrize("variable", ["SPARSELOOM_TOKEN", "SPARSELOOM_ENCRYPT"])
def test_hosts_that_disagree_on_a_secret_end_without_a_restart(launch, variable):
    first = launch(0, "--max-restarts 5")
    second = launch(1, "--max-restarts 5", **{variable: "1"})
    (error,) = second.ending(1)
    assert error.startswith("error: host 1 (") and variable in error
    assert first.ending(1) == [error]


def test_the_servers_of_each_start_get_the_settings_for_logs_and_metrics(hosts, launch, tmp_path):
    def start(number):
        flags = f"--max-restarts 1 --metrics-port 9100 --metrics-host {hosts[number].ip}"
        variables = {"SPARSELOOM_LOG_LEVEL": "info", "SPARSELOOM_ENCRYPT": "1"}
        return launch(number, flags, "talking.py", **variables)

    def next_metrics(number, count):
        said = (line for line in launchers[number].stderr if "with metrics at" in line)
        return [next(said).split()[-1] for _ in range(count)]

    urls = [f"http://{hosts[n].ip}:{port}/metrics" for n, port in [(0, 9101), (0, 9100), (1, 9100)]]
    launchers = [start(0), start(1)]
    for restarts in range(2):
        assert common_start(*launchers)[1] == restarts
        assert next_metrics(0, 2) + next_metrics(1, 1) == urls
        assert listens(hosts[0], 9101) and all(listens(host, 9100) for host in hosts[:2])
        if restarts == 0:
            launchers[0].kill()
            launchers[0] = start(0)
    (tmp_path / "finish").touch()
    assert [each.wait(120) for each in launchers] == [0, 0]


def test_a_host_that_has_finished_does_not_wait_for_a_frozen_one(hosts, launch):
    """Both run on one host, where the first to come keeps the store."""
    first = launch(0, C10D)
    eventually(lambda: listens(hosts[0], 29400), 120)
    second = launch(0, C10D, "idle.py --brief")
    common_start(first, second)
    freeze(first.pid)
    (error,) = second.ending(1)
    assert error.startswith("error: the host at 127.0.0.1:29400, where the job's")


def test_no_thread_that_uses_the_store_outlives_its_launch(hosts, launch, tmp_path):
    """One would log after the launcher's last word, or abort Python while that ends."""
    (tmp_path / "listing_threads.py").write_text(LISTING_THREADS)
    first = launch(0, C10D)
    eventually(lambda: listens(hosts[0], 29400), 120)
    second = launch(0, C10D, command="listing_threads")
    common_start(first, second)
    freeze(first.pid)
    assert second.stdout.readline().split() == ["MainThread"]
    assert second.wait(120) == 1


def listens(host, port):
    return any(
        f":{port:04X} " in each.read_text() for each in Path(f"/proc/{host.pid}/net").glob("tcp*")
    )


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
def test_a_lost_store_is_noticed_and_no_call_waits_on_for_it(store_process, ending, monkeypatch):
    monkeypatch.setattr(launch_liveness, "LOST_SECONDS", 0.5)
    address = "127.0.0.1", store_process.port
    store, monitor = TCPStore(*address), StoreMonitor(address)
    monitor.start_pings()
    eventually(lambda: monitor.has_answered)
    waiting = in_background(store.get, "a host that has yet to come")
    store_process.send_signal(ending)
    eventually(monitor.loss)
    monitor.close()
    assert isinstance(waiting.exception(60), DistError)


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
def rounds():
    """Those of three hosts, of which the first is new."""
    store = HashStore()
    joining = [
        in_background(Round, store, StoreMonitor(None), host, 3, History(*history))
        for host, history in enumerate([("", 0), ("first", 2), ("first", 1)])
    ]
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(contextlib.closing(each.result(60))) for each in joining]


def test_a_host_that_stops_waiting_is_not_taken_for_lost(rounds, monkeypatch):
    monkeypatch.setattr(launch_round, "_STAY_SECONDS", 0)
    rounds[0].announce_success()
    eventually(lambda: all(each.is_over for each in rounds), 60)


def test_a_failure_is_told_even_if_its_launcher_leaves_at_once(rounds):
    first, *others = rounds
    first.announce_failure(Failure(0, 0, "KeyError: 1"))
    first.close()
    eventually(lambda: all(each.failure for each in others), 60)
    assert {str(each.failure) for each in others} == {"rank 0 failed: KeyError: 1"}


def test_a_new_launcher_learns_the_history_of_its_job(rounds):
    assert {each.history for each in rounds} == {("first", 2)}
