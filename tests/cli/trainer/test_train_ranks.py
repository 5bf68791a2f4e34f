import contextlib
import gzip
import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from namespaces import linked_hosts
from ranks import TOKEN, environment, holding_ranks

import sparseloom
from sparseloom.cli.main import main
from sparseloom.cli.trainer import local_ranks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

SPARSELOOM = [sys.executable, "-m", "sparseloom"]
# Of 800 rows, batches of 47 leave a last one with a single row, and never divide evenly.
FLAGS = ["--label=clicked", "--batch-size=47", "--epochs=3"]


def command(*arguments, **options):
    arguments = [*SPARSELOOM, *map(str, arguments)]
    return subprocess.run(arguments, env=environment(), capture_output=True, text=True, **options)


def metrics_of(folder):
    return json.loads((folder / "metrics.json").read_text())


def weights_of(folder):
    (path,) = folder.glob("export-*")
    model = sparseloom.load_model(path)
    rows = {name: table.items() for name, table in model.tables.items()}
    return rows, list(model.graph._program.constants.values())


def assert_same_within_rounding(folder, reference):
    torch.testing.assert_close(weights_of(folder), weights_of(reference), rtol=0, atol=1e-4)
    ours, theirs = metrics_of(folder), metrics_of(reference)
    assert ours["best_epoch"] == theirs["best_epoch"]
    for name, tolerance in (("train_log_loss", 1e-5), ("log_loss", 1e-5), ("auc", 1e-3)):
        expected = pytest.approx([epoch[name] for epoch in theirs["epochs"]], abs=tolerance)
        assert [epoch[name] for epoch in ours["epochs"]] == expected


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory, clicks_file):
    folder = tmp_path_factory.mktemp("one")
    with pytest.raises(SystemExit, match="0"):
        main(["train", str(clicks_file), *FLAGS, f"--out={folder}"])
    return folder


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory, clicks_file):
    folder = tmp_path_factory.mktemp("two")
    flags = [*FLAGS, "--ranks=2", "--out", folder]
    done = command("train", "-", *flags, input=clicks_file.read_text())
    assert done.returncode == 0, done.stderr
    return folder, done


def test_two_ranks_match_one_and_speak_once(one_rank, two_ranks):
    folder, done = two_ranks
    assert_same_within_rounding(folder, one_rank)
    metrics = metrics_of(folder)
    assert (metrics["ranks"], metrics["batch_size"], metrics["train_rows"]) == (2, 47, 800)
    assert [line.split()[1] for line in done.stderr.splitlines()] == ["1", "2", "3"]
    assert done.stdout.count("rows to train on") == done.stdout.count("Saved the model") == 1


def test_an_eager_rerun_in_a_launcher_matches_to_the_bit(run, two_ranks, clicks_file, tmp_path):
    launcher = ["run", "-n2", "-m", "sparseloom"]
    outcome = run(
        *launcher, "train", clicks_file, *FLAGS, "--ranks=2", "--eager", "--out", tmp_path
    )
    assert outcome.code == 0, outcome.err
    assert "[rank 1]" not in outcome.out + outcome.err
    torch.testing.assert_close(weights_of(tmp_path), weights_of(two_ranks[0]), rtol=0, atol=0)


def test_ranks_stream_lists_stop_early_together_and_keep_the_best_epoch(
    run, write_csv, clicks, tmp_path, small_blocks
):
    clicks = [{**row, "tags": "|".join("abc"[: n % 4])} for n, row in enumerate(clicks)]
    # Held-out labels that contradict the training rows make an early epoch the best.
    flipped = [{**row, "clicked": "no" if row["clicked"] == "yes" else "yes"} for row in clicks]
    data = write_csv(tmp_path / "data.csv", clicks[:401])
    data.write_bytes(gzip.compress(data.read_bytes()))
    pq.write_table(pa.Table.from_pylist(flipped[401:]), valid := tmp_path / "valid.parquet")
    flags = [data, "--valid", valid, "--label=clicked", "--drop=price", "--batch-size=2"]
    flags.append("--shuffle-rows=150")
    for ranks in ("1", "3"):  # each batch leaves a rank without a row
        outcome = run("train", *flags, "--model=fm", "--ranks", ranks, "--out", tmp_path / ranks)
        assert outcome.code == 0, outcome.err
    metrics = metrics_of(tmp_path / "3")
    assert metrics["best_epoch"] + 2 == len(metrics["epochs"])
    assert_same_within_rounding(tmp_path / "3", tmp_path / "1")


def test_two_hosts_under_torchrun_give_the_one_host_result(one_rank, clicks_file, tmp_path):
    with linked_hosts() as hosts, contextlib.ExitStack() as stack:
        log, agents = stack.enter_context(open(tmp_path / "log", "w")), []
        for node, host in enumerate(hosts):
            torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
            torchrun += [f"--node-rank={node}", f"--master-addr={hosts[0].ip}", "-m", "sparseloom"]
            data = clicks_file if node == 0 else "only-rank-0-names-the-files.csv"
            flags = [*FLAGS, f"--out=host{node}", "--table-memory=0.00001"]
            (start := tmp_path / f"start{node}").mkdir()
            agent = subprocess.Popen(
                [*host.prefix, *torchrun, "train", data, *flags],
                cwd=start,
                env=environment(SPARSELOOM_TOKEN=TOKEN),
                stdout=log,
                stderr=log,
            )
            stack.callback(agent.wait, 60)
            stack.callback(agent.terminate)  # which it passes on to its rank
            agents.append(agent)
        assert not any(agent.wait(120) for agent in agents), (tmp_path / "log").read_text()
    assert metrics_of(tmp_path / "start0" / "host0")["ranks"] == 2
    assert_same_within_rounding(tmp_path / "start0" / "host0", one_rank)
    assert not list((tmp_path / "start1").iterdir())


def test_bad_input_gives_the_message_of_one_process(run, clicks_file, tmp_path):
    arguments = ["train", clicks_file, "--label=clickd", "--out", tmp_path / "model"]
    alone = run(*arguments)
    assert alone.code == 1
    assert run(*arguments, "--ranks=2") == alone

    launched = run("run", "-n2", "-m", "sparseloom", *arguments)
    assert launched.code == 1
    said = [line for line in launched.err.splitlines(True) if "sparseloom status" not in line]
    assert "".join(said).startswith(f"[rank 0] {alone.err}")
    assert launched.err.count("clickd") == 1
    assert "[rank 1]" not in launched.err
    assert "Traceback" not in launched.err


@pytest.mark.parametrize(("world_size", "ranks"), [("4", "2"), ("1", "2"), ("2", "1")])
def test_ranks_may_not_contradict_the_launcher(run, monkeypatch, tmp_path, world_size, ranks):
    monkeypatch.setenv("WORLD_SIZE", world_size)
    outcome = run("train", "data.csv", "--label=y", "--ranks", ranks, "--out", tmp_path)
    assert outcome.code == 2
    assert f"WORLD_SIZE={world_size}" in outcome.err


def process_of_rank(launcher, rank):
    threads = Path(f"/proc/{launcher}/task").glob("*/children")
    children = [int(child) for thread in threads for child in thread.read_text().split()]
    variables = {pid: Path(f"/proc/{pid}/environ").read_bytes().split(b"\0") for pid in children}
    (pid,) = (pid for pid in children if f"RANK={rank}".encode() in variables[pid])
    return pid


def test_a_terminal_shows_the_bar_and_then_names_a_killed_rank(clicks_file, tmp_path):
    flags = ["--label=clicked", "--batch-size=4", "--ranks=2", f"--out={tmp_path / 'model'}"]
    screen, terminal = pty.openpty()
    launcher = subprocess.Popen(
        [*SPARSELOOM, "train", clicks_file, *flags],
        env=holding_ranks(TERM="xterm"),
        stdout=subprocess.DEVNULL,
        stderr=terminal,
    )
    os.close(terminal)
    shown = b""
    try:
        while b"epoch  1  training" not in shown:
            shown += os.read(screen, 65_536)
        os.kill(process_of_rank(launcher.pid, 1), signal.SIGKILL)
        with contextlib.suppress(OSError):  # how a terminal's output ends
            while more := os.read(screen, 65_536):
                shown += more
        assert launcher.wait(60) == 1
    finally:
        launcher.kill()
        launcher.wait()
        os.close(screen)
    assert b"/800" in shown
    assert b"error: rank 1 failed: killed by SIGKILL" in shown.splitlines()[-1]
    assert shown.count(b"error:") == 1
    assert b"Traceback" not in shown
    assert not (tmp_path / "model" / "model.json").exists()


@pytest.mark.parametrize(("error", "is_bug"), [("KeyError", True), ("OSError", False)])
def test_only_a_bug_in_a_rank_shows_its_traceback(
    run, clicks_file, tmp_path, monkeypatch, error, is_bug
):
    (tmp_path / "failing_rank.py").write_text(
        "import os, runpy\n"
        "from sparseloom.cli.trainer import loop\n"
        f"def fail(*_): raise {error}('planted')\n"
        "if os.environ['RANK'] == '1': loop._Training.run = fail\n"
        f"runpy.run_module({local_ranks.__name__!r}, run_name='__main__')\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(local_ranks, "__name__", "failing_rank")  # the module that ranks run
    outcome = run("train", clicks_file, *FLAGS, "--ranks=2", "--out", tmp_path / "model")
    assert outcome.code == 1 and "error: rank 1 failed" in outcome.err
    assert "planted" in outcome.err and ("Traceback" in outcome.err) == is_bug
