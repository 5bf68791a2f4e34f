"""The ports and the log of the servers that a job starts by itself."""

import re
import socket
import subprocess
import sys

import pytest
import table_servers
from ranks import Ranks, environment
from scrapes import Scrape, free_ports
from servers import TOKEN, eventually, python_process

import sparseloom as sl

SCRIPT = """
import os, signal, sys, torch, sparseloom as sl
from scrapes import Scrape

sl.init()
attempt, port = os.environ["TORCHELASTIC_RESTART_COUNT"], int(sys.argv[1])
model = sl.Embedding(1)
optimizer = sl.SparseSGD(model)
model(torch.tensor([sl.get_rank()])).sum().backward()
optimizer.step()
optimizer.wait()
if sl.get_rank() == 0:
    tables, groups = Scrape(port, "127.0.0.2"), Scrape(port + 1, "127.0.0.2")
    print("seen", attempt, tables["rank_steps_total"], groups["ranks"], flush=True)
sl.group_barrier()
if attempt == "0" and sl.get_rank() == 0:
    os.kill(os.getpid(), signal.SIGKILL)
sl.group_barrier()
"""


@pytest.mark.parametrize("launcher", ["run", "torchrun"])
def test_the_ports_come_back_after_a_restart(launcher, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    port, variables = free_ports(), environment(SPARSELOOM_LOG_LEVEL="info")
    if launcher == "run":
        command = ["sparseloom", "run", f"--metrics-port={port}", "--metrics-host=127.0.0.2"]
    else:
        command = ["torch.distributed.run", "--master-addr=127.0.0.1"]
        command.append(f"--master-port={free_ports()}")
        variables |= {"SPARSELOOM_METRICS_PORT": str(port), "SPARSELOOM_METRICS_HOST": "127.0.0.2"}
    command += ["--nproc-per-node=2", "--max-restarts=1", "train.py", str(port)]
    options = {"env": variables, "cwd": tmp_path, "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, "-m", *command], timeout=240, **options)
    assert done.returncode == 0, done.stderr
    seen = re.findall("seen (.*)", done.stdout)
    assert seen == [f"{attempt} {{'0': 1.0, '1': 1.0}} 2.0" for attempt in range(2)]
    for kind, own in [("table", port), ("group", port + 1)]:
        started = rf"INFO .* the {kind} server has started at .* http://127.0.0.2:{own}/metrics"
        assert len(re.findall(started, done.stderr)) == 2
    assert re.search(r"INFO .* joined group .* as rank 1 of 2", done.stderr)
    if launcher == "run":  # torchrun ends the other rank at once, and with it the servers
        assert re.search(r"WARNING .* rank 0 of group .* died", done.stderr)


def share_a_table(name, kept=[]):  # noqa: B006
    kept.append(sl.current_store().create_table(name, 1, exist_ok=True))
    return sl.current_store().addresses


def share_with_children():
    sl.Embedding(1).share_memory()


def test_a_server_for_child_processes_leaves_the_job_its_port(monkeypatch):
    monkeypatch.setenv("SPARSELOOM_METRICS_PORT", str(port := free_ports()))
    with Ranks(2) as ranks:
        ranks.run(share_a_table, "the job's")
        ranks.run(share_with_children)
        assert list(Scrape(port)["table_rows"]) == [("the job's", "0")]


def test_a_later_job_of_the_same_ranks_takes_over_the_port(monkeypatch):
    monkeypatch.setenv("SPARSELOOM_METRICS_PORT", str(port := free_ports()))
    with Ranks(2) as ranks:
        first = ranks.run(share_a_table, "first")
        ranks.rejoin()
        second = ranks.run(share_a_table, "second")
        assert list(Scrape(port)["table_rows"]) == [("second", "0")]
        for (addresses, of_other_rank), name in [(first, "first"), (second, "second")]:
            with sl.connect(addresses, token=TOKEN) as store:
                assert addresses == of_other_rank and store.table_names() == [name]
        assert "sparseloom." not in ranks.output(0) + ranks.output(1)


def test_a_server_that_outlives_its_owner_gives_up_the_port_and_stderr(monkeypatch):
    monkeypatch.setenv("SPARSELOOM_METRICS_PORT", str(port := free_ports()))
    source = f"""
        from sparseloom.comm.rpc.server_process import start_server
        print(start_server("store.server.table_server", token={TOKEN!r}).address, flush=True)
        sys.stdin.read()
    """
    with (
        python_process(source) as owner,
        sl.connect(owner.stdout.readline().strip(), token=TOKEN) as store,
    ):
        eventually(lambda: Scrape(port)["clients"] == 1)
        assert owner.communicate(timeout=60) == ("", "")
        with table_servers.started(1):
            assert Scrape(port)["clients"] == 0
        assert store.table_names() == []


def test_a_taken_port_and_a_bad_one_are_named(monkeypatch):
    with socket.create_server(("127.0.0.1", port := free_ports())):
        monkeypatch.setenv("SPARSELOOM_METRICS_PORT", str(port))
        message = f"table server cannot offer metrics at 127.0.0.1:{port}.*SPARSELOOM_METRICS_PORT"
        with pytest.raises(sl.InvalidArgumentError, match=message):
            table_servers.start()
    for text in ("0", "65535", "http"):
        monkeypatch.setenv("SPARSELOOM_METRICS_PORT", text)
        with pytest.raises(sl.InvalidArgumentError, match="SPARSELOOM_METRICS_PORT must be"):
            table_servers.start()
