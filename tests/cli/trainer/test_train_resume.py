import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from ranks import environment, holding_ranks

import sparseloom
from sparseloom.cli.data import batches
from sparseloom.cli.data.batches import BatchReader
from sparseloom.cli.main import main
from sparseloom.cli.trainer import checkpoints, loop, run_folder
from sparseloom.cli.trainer.regression import model as regression
from sparseloom.store.disk import requests

# 20 steps an epoch, in several windows.
FLAGS = ["--label=clicked", "--batch-size=40", "--epochs=4", "--shuffle-rows=300", "--eager"]
CHAOS = Path(__file__).parents[3] / "benchmarks" / "chaos.py"


class Crash(BaseException):
    """Stands for a kill: the command does not handle it."""


@pytest.fixture(scope="module")
def command(tmp_path_factory, clicks_file, write_csv, clicks):
    """Held-out labels that contradict the training rows make an early epoch the best."""
    flipped = [{**row, "clicked": "no" if row["clicked"] == "yes" else "yes"} for row in clicks]
    folder = tmp_path_factory.mktemp("data")
    data, valid = write_csv(folder / "a.csv", clicks[:800]), folder / "valid.csv"
    return ["train", data, "--valid", write_csv(valid, flipped[800:]), *FLAGS]


@pytest.fixture(scope="module")
def finished(tmp_path_factory, command):
    folder = tmp_path_factory.mktemp("finished")
    with pytest.raises(SystemExit, match="0"):
        main([*map(str, command), f"--out={folder}"])
    assert json.loads((folder / "metrics.json").read_text())["best_epoch"] < 4
    return folder


@pytest.fixture
def result_of(weights_of):
    def result_of(folder):
        epochs = json.loads((folder / "metrics.json").read_text())["epochs"]
        return weights_of(folder), [{**epoch, "train_seconds": 0} for epoch in epochs]

    return result_of


@pytest.fixture
def before_step(monkeypatch):
    """Calls an action, once, before that step of the whole run."""
    actions, rest_of_epoch = {}, BatchReader.rest_of_epoch

    def watched(reader):
        for batch in rest_of_epoch(reader):
            step = (reader.position.epoch - 1) * reader.steps + reader.position.step
            actions.pop(step, lambda: None)()
            yield batch

    monkeypatch.setattr(BatchReader, "rest_of_epoch", watched)
    yield actions.__setitem__
    assert not actions


@pytest.fixture
def stopped(run, command, before_step, tmp_path):
    before_step(30, ctrl_c)
    assert run(*command, "--out", tmp_path / "stopped").code == 130
    return tmp_path / "stopped"


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def crash(*_):
    raise Crash


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("number", "step", "place"),
    [(signal.SIGINT, 30, "step 12 of epoch 2"), (signal.SIGTERM, 58, "the end of epoch 3")],
)
def test_a_signal_saves_and_the_resumed_run_matches_to_the_bit(
    run, command, finished, result_of, before_step, tmp_path, number, step, place
):
    handler = signal.getsignal(number)
    before_step(step, lambda: signal.raise_signal(number))
    outcome = run(*command, "--out", tmp_path, "--overwrite")
    assert outcome.code == 128 + number
    assert f"as of {place}; to go on, repeat the command with --resume" in outcome.err
    assert signal.getsignal(number) is handler

    traced = [flag for flag in command if flag != "--eager"]
    outcome = run(*traced, "--out", tmp_path, "--overwrite", "--resume")
    assert outcome.err.startswith(f"note: resuming from {place}\n")
    assert result_of(tmp_path) == result_of(finished)
    assert not list(tmp_path.glob("checkpoints-*"))


def test_a_second_ctrl_c_stops_at_once(run, command, before_step, tmp_path):
    before_step(3, lambda: (ctrl_c(), ctrl_c()))
    assert run(*command, "--out", tmp_path).code == 130
    assert not list(tmp_path.glob("checkpoints-*"))
    assert run(*command, "--out", tmp_path, "--epochs=1").code == 0  # there was nothing to lose


def test_a_crash_after_every_save_keeps_the_best_epoch_and_the_place_together(
    run, clicks_file, result_of, tmp_path, monkeypatch
):
    command = ["train", clicks_file, *FLAGS, "--epochs=3"]
    run(*command, "--out", tmp_path / "whole")
    saves = []

    def save_and_crash(path, *arguments, **options):
        sparseloom.save_checkpoint(path, *arguments, **options)
        saves.append(path.name)
        if saves.count("final") < 2:
            crash()

    monkeypatch.setattr(checkpoints, "save_checkpoint", save_and_crash)
    for _ in range(20):
        try:
            run(*command, "--out", tmp_path / "cut", "--checkpoint-every=10", "--resume")
        except Crash:
            continue
        break
    assert saves[:6] == ["latest", "latest", "best"] * 2
    assert saves[-4:] == ["latest", "latest", "final", "final"]
    assert result_of(tmp_path / "cut") == result_of(tmp_path / "whole")


def test_the_best_epoch_is_never_held_beside_the_last(run, command, tmp_path, monkeypatch):
    rows = []

    def load(path, model, optimizers):
        rows.append(sum(size.rows for size in model.table_sizes()))
        sparseloom.load_checkpoint(path, model, optimizers)
        rows.append(sum(size.rows for size in model.table_sizes()))

    monkeypatch.setattr(checkpoints, "load_checkpoint", load)
    assert run(*command, "--out", tmp_path).code == 0
    assert rows[0] == 0 < rows[1]


def test_changed_flags_and_data_are_refused_by_name(
    run, command, stopped, finished, result_of, tmp_path
):
    before, resume = files_in(stopped), ["--out", stopped, "--resume"]
    for flag, message in {
        "--seed=1": "--seed was 0 and is now 1",
        "--epochs=9": "--epochs was 4 and is now 9",
        "--model=fm": "--model was 'deepfm' and is now 'fm'",
        "--drop=city": "--drop was not given and is now 'city'",
        "--batch-size=8": "--batch-size was 40 and is now 8",
    }.items():
        outcome = run(*command, flag, *resume)
        assert outcome.code == 1 and message in outcome.err

    _, data, *rest = command
    copy = tmp_path / "copy.csv"
    copy.write_text(data.read_text().replace("Oslo", "Bern", 1))
    assert f"{copy} differs from its {data}" in run("train", copy, *rest, *resume).err
    assert "and the files are now" in run("train", data, copy, *rest, *resume).err
    assert files_in(stopped) == before

    shutil.copy(data, copy)
    assert run("train", copy, *rest, *resume).code == 0
    assert result_of(stopped) == result_of(finished)


def test_an_earlier_run_is_replaced_only_when_asked(run, command, stopped, finished):
    for folder, message in ((stopped, "add --resume"), (finished, "add --overwrite")):
        before = files_in(folder)
        outcome = run(*command, "--out", folder)
        assert (outcome.code, outcome.out) == (1, "") and message in outcome.err
        assert files_in(folder) == before
    outcome = run(*command, "--out", stopped, "--overwrite", "--model=fm", "--epochs=1")
    assert outcome.code == 0 and "resuming" not in outcome.err
    assert not list(stopped.glob("checkpoints-*"))


@pytest.mark.parametrize("ranks", [1, 2])
def test_resuming_a_finished_run_changes_nothing(run, command, finished, ranks):
    before = files_in(finished)
    outcome = run(*command, "--out", finished, "--resume", "--ranks", ranks)
    assert outcome.code == 0 and "has finished already" in outcome.out
    assert files_in(finished) == before


def test_a_run_that_crashed_after_writing_its_model_finishes(
    run, command, finished, result_of, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(run_folder, "finish", crash)
        run(*command, "--out", tmp_path)
    assert run(*command, "--out", tmp_path, "--resume").code == 0
    assert result_of(tmp_path) == result_of(finished)
    assert len(list(tmp_path.iterdir())) == 6


def test_a_folder_of_data_may_hold_the_stopped_run(run, clicks_file, before_step, tmp_path):
    shutil.copy(clicks_file, tmp_path)
    command = ["train", tmp_path, *FLAGS, "--epochs=1", "--out", tmp_path / "model"]
    before_step(3, ctrl_c)
    assert run(*command).code == 130
    assert "resuming from step 8" in run(*command, "--resume").err


def test_a_damaged_checkpoint_is_named(run, command, stopped):
    (path,) = stopped.glob("checkpoints-*/latest/*/rows-*")
    path.write_bytes(path.read_bytes()[:-1])
    outcome = run(*command, "--out", stopped, "--resume")
    assert outcome.code == 1 and f"{path} is damaged" in outcome.err


def test_two_runs_cannot_share_a_folder(run, command, stopped):
    descriptor = os.open(stopped, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    outcome = run(*command, "--out", stopped, "--overwrite")
    os.close(descriptor)
    assert outcome.code == 1 and "another run is training" in outcome.err
    assert list(stopped.glob("checkpoints-*"))


def test_a_restarted_rank_resumes_only_its_own_launch(
    run, command, finished, result_of, before_step, tmp_path, monkeypatch
):
    folder = shutil.copytree(finished, tmp_path / "model")
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
    assert "add --overwrite" in run(*command, "--out", folder).err

    command = [*command, "--out", folder, "--overwrite", "--checkpoint-every=7"]
    before_step(30, crash)
    with pytest.raises(Crash):
        run(*command)
    assert "resuming from step 8 of epoch 2" in run(*command).err
    assert result_of(folder) == result_of(finished)
    assert "has finished already" in run(*command).out


def test_ranks_that_keep_failing_are_given_up(run, command, tmp_path, monkeypatch):
    from sparseloom.comm.launch import launcher

    starts = []

    def fail(*arguments, **options):
        starts.append(arguments)
        raise sparseloom.SparseloomError("rank 1 failed: killed by SIGSEGV")

    monkeypatch.setattr(launcher, "run_ranks", fail)
    outcome = run(*command, "--out", tmp_path, "--ranks=2", "--checkpoint-every=5")
    assert (outcome.code, len(starts)) == (1, 4)
    assert outcome.err.endswith("error: rank 1 failed: killed by SIGSEGV\n")


@pytest.mark.skipif(sys.platform != "linux", reason="ranks share memory")
def test_ctrl_c_saves_on_ranks_and_one_process_can_go_on(run, clicks_file, tmp_path):
    command = ["train", clicks_file, "--label=clicked", "--batch-size=8", "--model=fm", "--eager"]
    command += ["--epochs=3", "--out", tmp_path]
    with subprocess.Popen(
        [sys.executable, "-m", "sparseloom", *command, "--ranks=2"],
        env=holding_ranks(),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    ) as launcher:
        try:
            assert launcher.stderr.readline().startswith("epoch  1")
            launcher.send_signal(signal.SIGINT)
            said = launcher.stderr.read()
            assert launcher.wait(60) == 130
        finally:
            launcher.kill()
    assert said.count("repeat the command with --resume") == 1
    assert "Traceback" not in said

    outcome = run(*command, "--resume")
    assert outcome.code == 0 and "the number of ranks was 2 and is now 1" in outcome.err
    losses = [
        epoch["train_log_loss"]
        for epoch in json.loads((tmp_path / "metrics.json").read_text())["epochs"]
    ]
    assert len(losses) == 3 and losses == sorted(losses, reverse=True)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_few_moments_of_the_chaos_benchmark():
    command = [
        sys.executable,
        CHAOS,
        "--fork",
        "--runs=1",
        "--kills=3",
        "--parallel=2",
        "--seed=43",
    ]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    for victim in ("rank 0", "table server", "launcher"):
        assert f"{victim} at " in done.stdout
    assert "at sync of" in done.stdout


def test_a_memory_budget_changes_no_bit_even_across_a_resume(
    run, command, finished, result_of, before_step, tmp_path, monkeypatch
):
    reads, prefetch = [], requests.prefetch
    monkeypatch.setattr(requests, "prefetch", lambda wanted: reads.append(prefetch(wanted)))
    small = "--out", tmp_path, "--table-memory=0.00001"
    before_step(30, ctrl_c)
    assert run(*command, *small).code == 130
    assert run(*command, *small, "--resume").code == 0
    assert result_of(tmp_path) == result_of(finished) and len(reads) >= 80
    assert not list(tmp_path.rglob("*.rows"))


@pytest.mark.parametrize(("window_rows", "epochs"), [(1 << 20, 3), (300, 1)])
def test_a_run_that_is_stopped_in_its_refit_resumes_to_the_bit(
    run, clicks_file, result_of, tmp_path, monkeypatch, window_rows, epochs
):
    monkeypatch.setattr(batches, "MOST_WINDOW_ROWS", window_rows)
    command = [
        "train",
        clicks_file,
        *FLAGS,
        f"--epochs={epochs}",
        "--batch-size=16",
        "--group=city",
    ]
    run(*command, "--out", tmp_path / "whole")
    refit = loop._Training._refit
    with monkeypatch.context() as patch:
        patch.setattr(loop._Training, "_refit", lambda self: (ctrl_c(), refit(self)))
        assert "step 8 of epoch 1 of the refit" in run(*command, "--out", tmp_path / "cut").err
    assert run(*command, "--out", tmp_path / "cut", "--resume").code == 0
    assert result_of(tmp_path / "cut") == result_of(tmp_path / "whole")
    whole, cut = (json.loads((tmp_path / x / "metrics.json").read_text()) for x in ("whole", "cut"))
    assert cut["group_auc"] == whole["group_auc"] > 0.5


def test_a_stop_is_heard_between_the_regressions_windows(run, command, tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "MOST_WINDOW_ROWS", 100)
    solve, solved = regression.solve, []
    monkeypatch.setattr(regression, "solve", lambda *x: solved.append(ctrl_c()) or solve(*x))
    assert run(*command, "--out", tmp_path).code == 130 and len(solved) == 1
