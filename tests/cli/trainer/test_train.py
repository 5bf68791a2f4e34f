import json
import shutil

import numpy as np
import pytest
import torch
from matplotlib.image import imread

import sparseloom
from sparseloom.cli.trainer import model_folder
from sparseloom.cli.trainer import step as training
from sparseloom.cli.trainer.metrics import Scores


def test_outputs(clicks_model):
    metrics = json.loads((clicks_model / "metrics.json").read_text())
    assert (metrics["train_rows"], metrics["valid_rows"]) == (800, 200)
    assert metrics["auc"] > 0.87
    assert metrics["log_loss"] < 0.45
    assert [(table["column"], table["role"], table["rows"]) for table in metrics["tables"]] == [
        ("user_id", "categorical", 20),
        ("city", "categorical", 3),
        ("price", "numeric", 9),
    ]
    assert imread(clicks_model / "learning_curve.png").std() > 0


@pytest.mark.parametrize("model", ["fm", "deepfm", "dlrm", "dcn"])
def test_each_model_learns_what_no_single_column_tells(run, train, write_csv, tmp_path, model):
    pairs = np.random.default_rng(0).integers(10, size=(2000, 2))
    rows = [{"a": f"a{a}", "b": f"b{b}", "y": (a + b) % 2} for a, b in pairs]
    data = write_csv(tmp_path / "parity.csv", rows)
    assert train(data, "--label=y", "--model", model, "--epochs=5")["auc"] > 0.99
    probabilities = run("predict", tmp_path / "model", data).out.split()[1:]
    assert [round(float(value)) for value in probabilities] == [row["y"] for row in rows]


def test_the_seed_decides_the_model(train, weights_of, clicks_file, tmp_path):
    for name, seed in (("first", 1), ("again", 1), ("other", 2)):
        train(clicks_file, "--label=clicked", "--epochs=2", "--seed", seed, out=tmp_path / name)
    assert weights_of(tmp_path / "first") == weights_of(tmp_path / "again")
    assert weights_of(tmp_path / "first") != weights_of(tmp_path / "other")


@pytest.mark.parametrize("model", ["fm", "deepfm", "dlrm", "dcn"])
def test_traced_and_eager_training_agree(
    train, weights_of, clicks_file, tmp_path, monkeypatch, model
):
    steps = []

    def trace(*arguments, **options):
        steps.append(sparseloom.trace(*arguments, **options))
        return steps[-1]

    monkeypatch.setattr(training, "trace", trace)
    # Each epoch ends with a batch of one row.
    flags = [clicks_file, "--label=clicked", "--epochs=2", "--batch-size=47", "--model", model]
    train(*flags, "--eager", out=tmp_path / "eager")
    assert steps == []
    train(*flags, out=tmp_path / "traced")
    assert 1 <= steps[0].trace_count <= 4
    assert weights_of(tmp_path / "traced") == weights_of(tmp_path / "eager")


def test_training_stops_early_and_saves_the_best_epoch(run, train, write_csv, clicks, tmp_path):
    parts = [write_csv(tmp_path / f"{i}.csv", clicks[i * 400 : (i + 1) * 400]) for i in range(3)]
    metrics = train(*parts[:2], "--valid", parts[2], "--label=clicked", "--batch-size=8")
    assert (metrics["train_rows"], metrics["valid_rows"]) == (800, 200)
    assert metrics["best_epoch"] < len(metrics["epochs"]) < 30
    assert metrics["auc"] == max(epoch["auc"] for epoch in metrics["epochs"])

    probabilities = run("predict", tmp_path / "model", parts[2]).out.split()[1:]
    logits = torch.tensor(list(map(float, probabilities)), dtype=torch.float64).logit()
    labels = torch.tensor([float(row["clicked"] == "yes") for row in clicks[800:]])
    scores = Scores()
    scores.add(logits, labels)
    assert scores.auc == pytest.approx(metrics["auc"], abs=1e-4)
    assert scores.log_loss == pytest.approx(metrics["log_loss"], abs=1e-5)


def test_flags_set_the_label_and_the_roles(train, clicks_file):
    flags = "--label=price --threshold=20 --drop=city,clicked --numeric=user_id --epochs=1"
    (table,) = train(clicks_file, *flags.split())["tables"]
    assert (table["column"], table["role"]) == ("user_id", "numeric")


def test_rows_without_a_label_are_left_out_with_a_note(run, write_csv, clicks, tmp_path):
    data = write_csv(tmp_path / "gaps.csv", [*clicks[:100], {**clicks[0], "clicked": ""}])
    outcome = run("train", data, "--label=clicked", "--epochs=1", "--out", tmp_path / "model")
    assert "1 of 101 rows have no clicked" in outcome.err
    assert "80 rows to train on, 20 held out" in outcome.out


def test_criteo_format(run, train, tmp_path):
    lines = [[row % 2, *[row % 7] * 12, "", *[f"{row % 2:08x}"] * 26] for row in range(100)]
    for name, start in (("labelled", 0), ("unlabelled", 1)):
        text = "".join("\t".join(map(str, line[start:])) + "\n" for line in lines)
        (tmp_path / name).write_text(text)
    metrics = train(tmp_path / "labelled", "--format=criteo", "--epochs=2")
    assert metrics["auc"] == 1
    assert [table["role"] for table in metrics["tables"]] == ["numeric"] * 13 + ["categorical"] * 26
    labelled = run("predict", tmp_path / "model", tmp_path / "labelled").out
    assert len(labelled.split()) == 101
    assert run("predict", tmp_path / "model", tmp_path / "unlabelled").out == labelled
    (tmp_path / "trailing").write_text(text.replace("\n", "\t\n"))
    in_doubt = run("predict", tmp_path / "model", tmp_path / "trailing")
    assert (in_doubt.code, in_doubt.out) == (1, "") and "Remove those separators" in in_doubt.err


def test_an_unknown_label_gets_the_columns_and_a_suggestion(run, clicks_file, tmp_path):
    outcome = run("train", clicks_file, "--label=clickd", "--out", tmp_path / "model")
    assert outcome.code == 1
    assert outcome.err == (
        f"error: {clicks_file} has no column 'clickd'. Did you mean 'clicked'? "
        "Its columns are: user_id, clicked, city, price\n"
    )
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--label=clicked --model=tree",
        "--label=clicked --epochs=0",
        "--label=price --threshold=nan",
        "--label=price --threshold=1 --positive=1",
        "--label=clicked --shuffle-rows=0",
        "--label=clicked --checkpoint-every=0",
        "--label=clicked --separator=ab",
        "--label=clicked --encoding=klingon",
        "--label=clicked --encoding=hex",
        "--label=clicked --decimal=dot",
        "--label=clicked --skip-lines=-1",
        "--label=clicked --skip-lines=99999999999999",
        "--label=clicked --format=xml",
        "--label=price --regression --threshold=1",
        "--label=price --regression --group=city",
        "--label=clicked --split-at=2024-01-01",
        "--label=clicked --split-by=price --valid=other.csv",
        "--label=clicked --history=city",
        "--label=clicked --date-order=myd",
    ],
)
def test_usage_errors_exit_with_2(run, clicks_file, tmp_path, flags):
    assert run("train", clicks_file, "--out", tmp_path / "model", *flags.split()).code == 2


def test_an_unusable_folder_is_refused_before_training(run, clicks_file):
    outcome = run("train", clicks_file, "--label=clicked", "--out", clicks_file / "model")
    assert outcome == (1, "", f"error: cannot write to {clicks_file / 'model'}: Not a directory\n")


@pytest.mark.parametrize("name", ["model.json", "metrics.json", "learning_curve.png", "run.json"])
def test_another_programs_file_is_not_overwritten(run, clicks_file, tmp_path, name):
    (tmp_path / name).write_text("{}")
    outcome = run("train", clicks_file, "--label=clicked", "--out", tmp_path)
    assert outcome.code == 1
    assert f"{name} exists" in outcome.err
    assert (tmp_path / name).read_text() == "{}"


def test_a_new_run_replaces_only_the_earlier_one(
    train, weights_of, clicks_file, clicks_model, tmp_path
):
    folder = shutil.copytree(clicks_model, tmp_path / "model")
    (folder / "notes.txt").write_text("mine")
    flags = ["--label=clicked", "--model=fm", "--epochs=1", "--overwrite"]
    assert train(clicks_file, *flags)["model"] == "fm"
    assert weights_of(folder) != weights_of(clicks_model)
    assert (folder / "notes.txt").read_text() == "mine"
    assert len(list(folder.iterdir())) == 7


def test_a_run_that_stops_while_saving_leaves_the_earlier_model(
    run, clicks_file, clicks_model, tmp_path, monkeypatch
):
    def fail(path, content):
        raise sparseloom.SparseloomError(f"cannot write {path}")

    folder = shutil.copytree(clicks_model, tmp_path / "model")
    monkeypatch.setattr(model_folder, "write_json", fail)
    flags = ["--label=clicked", "--epochs=1", "--overwrite"]
    outcome = run("train", clicks_file, *flags, "--out", folder)
    assert outcome.code == 1 and "model.json" in outcome.err
    assert run("predict", folder, clicks_file) == run("predict", clicks_model, clicks_file)


def test_inspect_finds_the_graph_in_a_model_folder(run, clicks_model):
    outcome = run("inspect", clicks_model)
    assert outcome.code == 0 and "Lookup" in outcome.out
