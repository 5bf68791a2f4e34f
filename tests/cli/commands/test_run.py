import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from servers import eventually, is_running, open_files

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

PRELUDE = """\
import json, os, signal, subprocess, sys, time
rank = int(os.environ["RANK"])
def rank_one_waits_for_rank_zero():
    if rank == 0:
        open("rank 0 was here", "w").close()
    while not os.path.exists("rank 0 was here"):
        time.sleep(0.01)
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("OMP_NUM_THREADS", "SPARSELOOM_TOKEN", "SPARSELOOM_GROUP"):
        monkeypatch.delenv(name, raising=False)

    def write(source):
        Path("script.py").write_text(PRELUDE + textwrap.dedent(source))
        return "script.py"

    return write


@pytest.fixture
def start(tmp_path):
    """Starts the command as a process, with a temporary folder of its own."""
    started = []

    def start(*arguments):
        (tmp_path / "temporary").mkdir(exist_ok=True)
        process = subprocess.Popen(
            [sys.executable, "-m", "sparseloom", *map(str, arguments)],
            env={**os.environ, "TMPDIR": str(tmp_path / "temporary")},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        started.append(process)
        return process

    yield start
    for process in started:
        process.kill()
        process.communicate()


def descendants(pid):
    threads = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for thread in threads for child in thread.read_text().split()]
    return children + [each for child in children for each in descendants(child)]


def listening_hosts(pids):
    """As the kernel prints them, in hexadecimal."""
    names = {name for pid in pids for name in open_files(pid).values()}
    tables = Path("/proc/net").glob("tcp*")
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return {
        row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in names
    }


def lines_of(rank, text):
    prefix = f"[rank {rank}] "
    return [line.removeprefix(prefix) for line in text.splitlines() if line.startswith(prefix)]


@pytest.mark.parametrize("target", [["script.py"], ["-m", "script"]])
@pytest.mark.real_start
def test_a_program_gets_its_arguments_and_cores_and_loses_no_output(run, script, target):
    script("""
        import neighbour
        print(json.dumps([__name__, sys.argv[1:], os.environ["OMP_NUM_THREADS"]]))
        for number in range(5000):
            print("line", number)
        print("no newline", end="", file=sys.stderr)
        os._exit(0)
    """)
    Path("neighbour.py").touch()
    arguments = ["-n", "5", "--help", "--", "$$ ${local_rank}", ""]
    code, out, err = run("run", "-n", 2, *target, *arguments)
    assert code == 0
    threads = str(max(1, len(os.sched_getaffinity(0)) // 2))
    for rank in range(2):
        first, *rest = lines_of(rank, out)
        assert json.loads(first) == ["__main__", arguments, threads]
        assert rest == [f"line {number}" for number in range(5000)]
    assert sorted(err.splitlines()) == ["[rank 0] no newline", "[rank 1] no newline"]


@pytest.mark.real_start
def test_an_exception_is_shown_first_and_a_stubborn_rank_is_killed(run, script):
    path = script("""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        print(os.getpid())
        rank_one_waits_for_rank_zero()
        if rank == 0:
            time.sleep(100)
        raise KeyError("user")
    """)
    code, out, err = run("run", "-n", 2, path)
    assert code == 1
    assert err.splitlines() == [
        "error: rank 1 failed: KeyError: 'user'",
        "",
        "Traceback (most recent call last):",
        f'  File "{Path(path).absolute()}", line 14, in <module>',
        '    raise KeyError("user")',
        "KeyError: 'user'",
    ]
    assert not is_running(lines_of(0, out)[0])


def test_a_rank_killed_before_joining_is_the_cause_and_is_not_waited_for(run, script):
    path = script("""
        from sparseloom import init  # loads the library now, since a survivor gets only 2 s
        rank_one_waits_for_rank_zero()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        init()
    """)
    code, _, err = run("run", "-n", 2, path)
    assert code == 1
    assert err.startswith("error: rank 1 failed: killed by SIGKILL")
    assert "then rank 0 failed: PeerLostError" in err


def test_a_job_keeps_only_the_files_of_its_latest_start_and_locks_them(run, script):
    path = script("""
        import fcntl, pathlib
        if os.environ["TORCHELASTIC_RESTART_COUNT"] != "2":
            sys.exit(3)
        workspace = pathlib.Path(os.environ["SPARSELOOM_SERVERS_FILE"]).parents[1]
        try:  # as systemd-tmpfiles does before it removes old files
            fcntl.flock(os.open(workspace, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print("locked", len(list(workspace.iterdir())))
    """)
    assert run("run", "--max-restarts", 2, path)[:2] == (0, "[rank 0] locked 1\n")


def test_a_failed_job_restarts_and_raw_torch_distributed_works(run, script):
    path = script("""
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            sys.exit(3 * rank)
        import torch
        torch.distributed.init_process_group("gloo")
        total = torch.tensor(rank + 1)
        torch.distributed.all_reduce(total)
        print(total.item())
        torch.distributed.destroy_process_group()
    """)
    code, out, err = run("run", "--nproc-per-node", 2, "--max-restarts", 1, path)
    assert code == 0
    assert sorted(out.splitlines()) == ["[rank 0] 3", "[rank 1] 3"]
    assert err.startswith("rank 1 failed: SystemExit: 3\n")
    assert "restarting the ranks (1 of 1)\n" in err


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, -15), (signal.SIGKILL, -9)]
)
def test_a_job_is_private_and_ends_with_its_launcher(start, script, tmp_path, number, status):
    path = script("""
        subprocess.Popen(["sh", "-c", "trap '' INT TERM; sleep 100"])
        print(os.environ["SPARSELOOM_TOKEN"])
        time.sleep(100)
    """)
    launcher = start("run", "-n", 2, path)
    (token,) = {launcher.stdout.readline().split()[-1] for _ in range(2)}
    family = descendants(launcher.pid)
    assert len(family) >= 5
    assert not any(token in Path(f"/proc/{pid}/cmdline").read_text() for pid in family)
    assert listening_hosts([launcher.pid, *family]) == {"0100007F"}

    launcher.send_signal(number)
    assert launcher.wait(10) == status
    eventually(lambda: not any(map(is_running, family)))
    assert launcher.stderr.read() == ""
    assert list((tmp_path / "temporary").glob("sparseloom*")) == []


def test_each_attempt_gives_a_status_command_that_works_and_shows_no_token(
    start, script, monkeypatch
):
    path = script("""
        import torch, sparseloom as sl
        sl.init()
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            sl.group_barrier()
            sys.exit(3)
        model = torch.nn.ModuleDict({"users": sl.Embedding(4)})
        sl.broadcast_parameters(model)
        print(os.environ["SPARSELOOM_TOKEN"], os.environ["SPARSELOOM_GROUP"])
        while not os.path.exists("finish"):
            time.sleep(0.01)
    """)
    with monkeypatch.context() as only_the_job:
        only_the_job.setenv("SPARSELOOM_ENCRYPT", "1")
        launcher = start("run", "-n", 2, "--max-restarts", 1, path)
    token, group = launcher.stdout.readline().split()[-2:]
    notices = (line for line in launcher.stderr if "sparseloom status" in line)
    earlier, notice = next(notices), next(notices)
    assert notice.startswith(f"the job's group server is at {group};") and notice != earlier
    assert token not in notice

    command = notice.partition("servers: ")[2].replace(
        "sparseloom status", '"$0" -m sparseloom status'
    )
    status = subprocess.run(["sh", "-c", command, sys.executable], capture_output=True, text=True)
    assert status.returncode == 0 and "users" in status.stdout, status.stderr
    token_file = Path(command.partition("$(cat ")[2].partition(")")[0])
    assert token_file.stat().st_mode & 0o077 == 0

    Path("finish").touch()
    assert list(notices) == [] and launcher.wait(60) == 0
    assert not token_file.exists()


@pytest.mark.parametrize(
    "meeting", ["--node-rank {}", "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:29400"]
)
def test_two_launchers_form_one_job_and_restart_together(script, meeting):
    path = script("""
        # Rank 0 has no reason of its own to restart: first it waits, and then it has finished.
        with open(f"starts-{rank}", "a") as starts:
            starts.write(".")
            start = starts.tell()
        if start < 3:
            while rank == 1 and os.stat("starts-0").st_size < start:
                time.sleep(0.01)
            time.sleep(100 if (start, rank) == (1, 0) else 0)
            sys.exit(3 * rank)
        import sparseloom as sl
        sl.init()
        sl.group_barrier()
        print(sl.get_rank(), "of", sl.get_world_size())
    """)
    Path("starts-0").touch()
    # Host 0 listens on every interface, so the job gets a network of its own.
    isolate = ["unshare", "--map-root-user", "--net", "sh", "-ec"]
    if subprocess.run(["env", *isolate, "ip link set lo up"], capture_output=True).returncode:
        pytest.skip("network namespaces cannot be made here")
    flags = f"--nnodes 2 --max-restarts 2 --local-addr 127.0.0.1 {meeting}"
    command = f'timeout 200 "$0" -m sparseloom run {flags} {path}'
    both = f"ip link set lo up; {command.format(1)} & {command.format(0)}; wait $!"
    done = subprocess.run(
        [*isolate, both, sys.executable],
        env={
            **os.environ,
            "SPARSELOOM_TOKEN": "a secret for this test",
            "GLOO_SOCKET_IFNAME": "lo",
        },
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert sorted(done.stdout.splitlines()) == ["[rank 0] 0 of 2", "[rank 1] 1 of 2"]
    assert "rank 1 failed: SystemExit: 3" in done.stderr


def test_serve_prints_an_address_that_a_job_can_use(start, run, script, monkeypatch):
    server = start("serve", "--group")
    address = server.stdout.readline().split()[-1]
    monkeypatch.setenv("SPARSELOOM_GROUP", address)
    path = script("""
        import sparseloom as sl
        sl.init()
        print(os.environ["SPARSELOOM_GROUP"], sl.get_world_size())
    """)
    assert run("run", path) == (0, f"[rank 0] {address} 1\n", "")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.py", "there is no script 'absent.py'"),
        ("-m absent", "rank 0 failed: ImportError: No module named absent"),
        ("-n 5000 script.py", "from 1 to 4,096, got 5,000"),
        ("--nnodes two script.py", "--nnodes must be a number or a range such as 2:4, got 'two'"),
        ("--node-rank 1 script.py", "--node-rank, with --nnodes 1, must be from 0 to 0, got 1"),
        ("--nnodes 2 script.py", "set SPARSELOOM_TOKEN to the same value on each"),
    ],
)
def test_bad_input_gives_one_message(run, script, arguments, message):
    script("")
    code, _, err = run("run", *arguments.split())
    assert code == 1
    assert message in err.splitlines()[0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--nnodes 1:2", "is a range, which needs --rdzv-backend c10d"),
        ("--nnodes 2 --rdzv-endpoint localhost", "at 'localhost': it has no port"),
        ("--nnodes 2 --rdzv-backend c10d", "needs --rdzv-endpoint HOST:PORT"),
        ("--nnodes 2 --rdzv-backend x --rdzv-endpoint localhost:1", "cannot use --rdzv-backend x"),
    ],
)
def test_hosts_that_could_never_meet_are_refused(run, script, monkeypatch, flags, message):
    monkeypatch.setenv("SPARSELOOM_TOKEN", "a secret for this test")
    code, _, err = run("run", *flags.split(), script(""))
    assert code == 1
    assert message in err


@pytest.mark.parametrize("seconds", ["soon", "0", "-1", "nan"])
def test_a_bad_host_timeout_is_refused(run, script, monkeypatch, seconds):
    monkeypatch.setenv("SPARSELOOM_TOKEN", "a secret for this test")
    monkeypatch.setenv("SPARSELOOM_HOST_TIMEOUT", seconds)
    code, _, err = run("run", "--nnodes", 2, script(""))
    assert code == 1
    assert err.startswith("error: the environment variable SPARSELOOM_HOST_TIMEOUT must be")
