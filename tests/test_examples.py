import contextlib
import gzip
import http.client
import itertools
import json
import os
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from scripts import script_runner

import sparseloom as sl
from sparseloom.cli.main import main

EXAMPLES = Path(__file__).parent.parent / "examples"
CLICK_MODEL = str(EXAMPLES / "click_model.py")

# The click model, in which rank 1 dies once, when the job is about to save step 100.
DYING_CLICK_MODEL = f"""
import os, pathlib, runpy, signal
import sparseloom as sl

def die_or_save(*arguments, save=sl.save_checkpoint, **options):
    if sl.get_rank() == 1 and options["extra"] == 100 and not os.path.exists("died"):
        pathlib.Path("died").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    save(*arguments, **options)

sl.save_checkpoint = die_or_save
runpy.run_path({CLICK_MODEL!r}, run_name="__main__")
"""


@pytest.fixture(scope="module")
def run_script():
    with script_runner() as run:
        yield run


def numbers_after(words, output):
    return [float(number) for number in re.findall(rf"{words}:? ([\d.]+)", output)]


def test_two_towers_learn_to_retrieve(run_script, tmp_path):
    output = run_script(EXAMPLES / "two_tower.py", tmp_path)
    without, corrected = numbers_after("correction", output)
    assert 0.1 < without < corrected - 0.1 and corrected > 0.6  # the best possible is 0.68
    assert numbers_after("table", output) == [1000]


def test_sasrec_learns_which_item_comes_next(tmp_path, monkeypatch, capsys):
    lines = [
        [f"user{n}", *(f"item{(n + step) % 100}" for step in range(6 + n % 5))] for n in range(300)
    ]
    with gzip.open(tmp_path / "users.txt.gz", "wt") as file:
        file.write("\n".join(map(" ".join, lines)))
    arguments = [str(tmp_path / "users.txt.gz"), "--epochs", "10", "--batch", "64", "--length", "5"]
    monkeypatch.setattr("sys.argv", ["sasrec.py", *arguments])
    runpy.run_path(str(EXAMPLES / "sasrec.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert numbers_after("HR@10", output) == [1] and numbers_after(", NDCG@10", output)[0] > 0.7


def test_the_custom_op_trains_inside_a_graph(run_script, tmp_path):
    output = run_script(EXAMPLES / "custom_op.py", tmp_path)
    assert "PairwiseDots," in output and "PairwiseDotsGradient," in output
    first, last = numbers_after("loss", output)
    assert first > 0.6 and last < 0.1


def test_a_reader_follows_training_and_outlives_it(run_script, tmp_path):
    output = run_script(EXAMPLES / "serve_while_training.py", tmp_path)
    first, *_, while_training, afterwards = numbers_after("error", output)
    assert first == 3
    assert while_training < 0.1 and afterwards < 0.1


def test_the_click_model_survives_a_kill_and_equals_one_process(tmp_path, monkeypatch, capsys):
    (tmp_path / "dying.py").write_text(DYING_CLICK_MODEL)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit) as stop:
        main(["run", "-n", "2", "--max-restarts", "1", "dying.py", "job"])
    output, errors = capsys.readouterr()
    assert stop.value.code == 0, errors
    assert numbers_after("after step", output) == [0, 50]
    assert numbers_after("accuracy", output) == [pytest.approx(0.9, abs=0.02)]

    example = runpy.run_path(CLICK_MODEL)
    shares = [list(example["read_batches"](rank)) for rank in range(2)]
    assert list(map(len, shares)) == [125, 172]
    steps = itertools.zip_longest(*shares, fillvalue=example["EMPTY_BATCH"])
    joined = [tuple(map(torch.cat, zip(*step, strict=True))) for step in steps]
    expected = example["train"](joined, tmp_path / "alone")
    trained = example["ClickModel"]()
    assert sl.load_checkpoint(tmp_path / "job", trained) == 172
    torch.testing.assert_close(trained.state_dict(), expected.state_dict(), rtol=0, atol=1e-4)


def test_the_service_follows_its_trainer_and_outlives_it(tmp_path):
    def ask(path, body=None):
        client = http.client.HTTPConnection(*listener.getsockname(), timeout=200)
        with contextlib.closing(client):
            headers = {"content-type": "application/json"}
            client.request("POST" if body else "GET", path, body and json.dumps(body), headers)
            reply = client.getresponse()
            return reply.status, json.load(reply)

    def has_learned():
        even, odd = ask("/score", {"ids": [[-(2**63), 2], [5, 3]]})[1]["scores"]
        return even > 0.9 and odd < 0.1

    @contextlib.contextmanager
    def running(*arguments, **options):
        with subprocess.Popen([sys.executable, *arguments], **options) as process:
            try:
                yield process
            finally:
                process.terminate()

    with socket.create_server(("127.0.0.1", 0)) as listener, contextlib.ExitStack() as stack:
        script, descriptor = EXAMPLES / "http_service.py", listener.fileno()
        trainer = stack.enter_context(running(script, tmp_path, stdout=subprocess.PIPE))
        assert trainer.stdout.readline() == b"Exported step 0\n"
        flags = "-m", "uvicorn", "http_service:app", "--workers=2", f"--fd={descriptor}"
        options = {"env": {**os.environ, "MODEL": str(tmp_path)}, "pass_fds": [descriptor]}
        stack.enter_context(
            running(*flags, "--timeout-worker-healthcheck=200", cwd=EXAMPLES, **options)
        )
        first = ask("/health")[1]["version"]
        while ask("/health")[1]["version"] <= first + 1 or not has_learned():
            assert trainer.stdout.readline()
        trainer.kill()
        trainer.wait()
        assert ask("/health")[1]["refresh_error"] is None
        assert len(ask("/score", {"ids": [[1, 2]]})[1]["scores"]) == 1
        assert [ask("/score", {"ids": ids})[0] for ids in ([[1]], [[1, 2], [3]], [])] == [422] * 3
