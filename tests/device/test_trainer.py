"""`sparseloom train --device cuda`, and the GPU benchmark's code."""

import json
import random

import pytest
import torch

from sparseloom.cli.main import main
from sparseloom.cli.trainer import loop as training
from sparseloom.cli.trainer.loop import StopRequests
from sparseloom.core.device.driver import torch_module
from sparseloom.ops.support.gpu import rows as device_rows


@pytest.fixture
def run(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main(list(map(str, arguments)))
        return exit_info.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def data(tmp_path):
    draw, lines = random.Random(0).randrange, ["user,price,tags,y"]
    for _ in range(200):
        user = draw(10)
        lines.append(f"u{user},{draw(1000) / 7},t{draw(4)}|t{draw(4)},{(user + (not draw(9))) % 2}")
    (tmp_path / "data.csv").write_text("\n".join(lines))
    return tmp_path / "data.csv"


def flags(data, out):
    return ["train", data, "--label=y", "--epochs=2", "--batch-size=64", "--out", data.parent / out]


def predictions(run, data, out):
    code, text, error = run("predict", data.parent / out, data)
    assert code == 0, error
    return [float(each) for each in text.split()[1:]]


@pytest.mark.parametrize("more", [["--lists=tags"], ["--model=dlrm", "--drop=tags", "--eager"]])
def test_it_trains_the_cpus_model_which_predicts_on_the_cpu(device, run, data, more, monkeypatch):
    devices, make_step = [], training.make_step
    monkeypatch.setattr(
        training,
        "make_step",
        lambda m, *rest: devices.append(m.bias.device) or make_step(m, *rest),
    )
    for name in ("cpu", "cuda"):
        code, _, error = run(*flags(data, name), *more, "--device", name)
        assert code == 0, error
    assert list(dict.fromkeys(devices)) == [torch.device("cpu"), device]
    assert json.loads((data.parent / "cuda/metrics.json").read_text())["auc"] > 0.7
    (graph,) = data.parent.glob("cuda/export-*/graph.msgpack")
    assert b"cuda" not in graph.read_bytes()
    assert predictions(run, data, "cuda") == pytest.approx(predictions(run, data, "cpu"), abs=1e-3)


@pytest.mark.parametrize(("first", "then"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_run_resumes_on_another_device(device, run, data, first, then, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(StopRequests, "agreed", lambda self: 15)
        assert run(*flags(data, "moved"), "--eager", "--device", first)[0] == 143
    code, _, error = run(*flags(data, "moved"), "--eager", "--device", then, "--resume")
    assert code == 0 and "resuming from the end of epoch 1" in error
    run(*flags(data, "whole"), "--eager")
    expected = predictions(run, data, "whole")
    assert predictions(run, data, "moved") == pytest.approx(expected, abs=1e-3)


def test_beside_a_gpu_it_uses_all_cores_and_sends_rows_ahead(device, run, data, monkeypatch):
    threads, patched = [], device_rows._patched
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(training, "usable_cores", lambda: 3)
    monkeypatch.setattr(
        device_rows, "_patched", lambda *a: threads.append(torch.get_num_threads()) or patched(*a)
    )
    assert run(*flags(data, "model"), "--device=cuda", "--no-refit")[0] == 0
    # Two epochs of three steps, each with a lookup of weights and one of vectors.
    assert set(threads) == {3} and len(threads) >= 10
    assert training.training_threads(training.DeviceName.CUDA, ranks=2) == 1


def test_each_rank_needs_a_gpu(device, run, data):
    gpus = torch_module().device_count()
    code, _, error = run(*flags(data, "model"), "--device=cuda", "--ranks", gpus + 1)
    assert code == 1 and f"{gpus + 1} ranks, and finds {gpus}" in error
    assert not (data.parent / "model").exists()


def test_the_benchmark_runs_and_its_contenders_agree(device, benchmarks, capsys):
    import gpu

    shapes = [gpu.Shape(4, bag, 8, rows=100, tables=2) for bag in (1, 3)]
    gpu.report(device, sizes=[4096], shapes=shapes, rounds=1)
    rows = [
        line
        for line in capsys.readouterr().out.splitlines()
        if "met |" in line or "missed |" in line
    ]
    assert len(rows) == 4
