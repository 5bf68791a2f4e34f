"""`--start-from`."""

import shutil

import numpy as np
import pyarrow as pa
import pytest
import torch

import sparseloom as sl
from sparseloom.cli.choices import ModelName
from sparseloom.cli.columns.features import CategoricalFeature, ListFeature, NumericFeature
from sparseloom.cli.columns.inputs import Inputs
from sparseloom.cli.main import main
from sparseloom.cli.trainer.models import Model, score
from sparseloom.cli.trainer.warm_start import EarlierModel, start_from


def day(seed, count):
    """Users and items matter alone and together. `leak` must never be used."""
    truth, rng = np.random.default_rng(0), np.random.default_rng(seed)
    own, tastes = truth.normal(0, 1, (2, 60)), truth.choice([-1, 1], (2, 60))
    rows = []
    for user, item in rng.integers(60, size=(count, 2)):
        logit = own[0, user] + own[1, item] + 2 * tastes[0, user] * tastes[1, item]
        y = int(rng.random() < 1 / (1 + np.exp(-logit)))
        row = {"noise": rng.random(), "user": user, "item": item, "leak": y}
        rows.append({**row, "y": ["lost", "won"][y]})
    return rows


@pytest.fixture(scope="module")
def yesterday(tmp_path_factory, write_csv):
    folder = tmp_path_factory.mktemp("yesterday")
    data = write_csv(folder / "data.csv", day(1, 6000))
    flags = ["--label=y", "--positive=won", "--drop=leak", "--epochs=5", f"--out={folder}/model"]
    with pytest.raises(SystemExit, match="0"):
        main(["train", str(data), *flags])
    return folder / "model"


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_small_day_keeps_what_was_learnt_with_columns_added_and_dropped(
    run, train, write_csv, yesterday, tmp_path, ranks
):
    rows = [{"city": f"c{n % 3}", **row} for n, row in enumerate(day(2, 1400))]
    columns = ["item", "city", "leak", "user", "y"]
    today = write_csv(tmp_path / "today.csv", rows[:400], columns)
    flags = [today, "--valid", write_csv(tmp_path / "valid.csv", rows[400:], columns), "--epochs=2"]
    warm = train(*flags, "--start-from", yesterday, "--ranks", ranks)
    cold = train(*flags, "--label=y", "--positive=won", "--drop=leak", out=tmp_path / "cold")
    assert warm["auc"] > 0.87 > 0.75 > cold["auc"]
    assert [table["column"] for table in warm["tables"]] == ["item", "city", "user"]


def test_a_model_may_replace_the_one_that_it_starts_from(run, write_csv, yesterday, tmp_path):
    folder = shutil.copytree(yesterday, tmp_path / "model")
    for seed, columns, said in [
        (2, ["user", "item", "y"], "No longer used: noise"),
        (3, ["user", "item", "noise", "leak", "y"], "New: noise\n"),
    ]:
        data = write_csv(tmp_path / "today.csv", day(seed, 300), columns)
        command = ["train", data, "--start-from", folder, "--epochs=1", "--out", folder]
        outcome = run(*command, "--overwrite")
        assert outcome.code == 0 and said in outcome.out
        assert "has finished already" in run(*command, "--resume").out
    assert len(list(folder.glob("state-*"))) == 1
    rows = day(4, 1000)
    scores = run("predict", folder, write_csv(tmp_path / "new.csv", rows)).out.split()[1:]
    assert np.mean(np.array(scores, float).round() == [row["leak"] for row in rows]) > 0.78


def test_what_cannot_be_taken_over_is_refused(run, write_csv, yesterday, tmp_path):
    data, copy = (
        write_csv(tmp_path / "a", day(2, 50)),
        shutil.copytree(yesterday, tmp_path / "copy"),
    )
    shutil.rmtree(next(copy.glob("state-*")))
    short = write_csv(tmp_path / "b", day(2, 50), ["user", "item", "y"], header=False)
    for source, start, flags, message in [
        (data, yesterday, ["--model=fm"], "is deepfm for a yes-or-no label"),
        (data, yesterday, ["--label=noise", "--regression"], "cannot change that"),
        (data, copy, [], "needs the training state"),
        (data, tmp_path, [], "Name a folder that `sparseloom train` wrote"),
        (short, yesterday, [], "pass --names"),
    ]:
        outcome = run("train", source, "--start-from", start, *flags, "--out", tmp_path / "model")
        assert outcome.code == 1 and message in outcome.err


@pytest.mark.parametrize("name", ModelName)
def test_the_new_network_begins_with_the_outputs_of_the_earlier_one(tmp_path, name):
    """Where the columns that it lost told nothing, and whatever the new ones hold."""
    user, item, city = map(CategoricalFeature, ("user", "item", "city"))
    price, age, size = (NumericFeature(each, (1.0,)) for each in ("price", "age", "size"))
    seen = ListFeature("seen", history_of="item")
    before, now = (user, age, item, price, seen), (size, price, city, user, seen)
    old, ids = Model.for_features(name, before), np.arange(5)
    for collection in (old.weights, old.vectors):
        for table in collection.tables.values():
            table.put(ids, torch.randn(5, table.dim))
            table.put([9], torch.zeros(1, table.dim))
    sl.save_checkpoint(tmp_path, old)
    new = Model.for_features(name, now)
    start_from(EarlierModel(name, before, tmp_path, tmp_path, 1), new, now)
    for number in (0, 2):  # or their small first vectors would show in the pairs' products
        new.vectors.tables[f"feature{number}"].put(ids, torch.zeros(5, new.dim))

    bags = (pa.array([[1, 2], [], [0], [3, 4, 4], [2]], pa.large_list(pa.int64())),)
    nothing, numbers = np.full(5, 9), np.linspace(-1, 1, 5, dtype=np.float32)
    old_inputs = np.stack([ids, nothing, nothing, ids], 1), np.stack([0 * numbers, numbers], 1)
    new_inputs = np.stack([ids] * 4, 1), np.stack([numbers + 1, numbers], 1)
    expected = score(old, Inputs(*old_inputs, bags))
    torch.testing.assert_close(
        score(new, Inputs(*new_inputs, bags)), expected, atol=1e-4, rtol=1e-4
    )


def test_rows_that_were_learnt_before_get_a_note(run, write_csv, yesterday, tmp_path):
    for rows, is_noted in ((day(1, 6000)[:100] + day(2, 100), True), (day(2, 200), False)):
        flags = ["--start-from", yesterday, "--epochs=1", "--out", tmp_path / "m", "--overwrite"]
        outcome = run("train", write_csv(tmp_path / "a", rows), *flags)
        assert outcome.code == 0 and ("scores will be too good" in outcome.err) == is_noted


@pytest.mark.parametrize("dropped", ["liked", "seen", "seen,item", "seen,liked,item"])
def test_any_sharers_of_a_table_may_be_dropped(train, write_csv, tmp_path, dropped):
    def rows(first):
        lists = {"seen": f"{first}|1", "liked": f"{first}|2"}
        return [{"x": n % 3, "item": first + n % 2, **lists, "y": n % 2} for n in range(40)]

    flags = ["--label=y", "--history=seen=item,liked=item", "--epochs=1", "--eager"]
    train(write_csv(tmp_path / "a", rows(10)), *flags, out=tmp_path / "old")
    flags = ["--start-from", tmp_path / "old", "--drop", dropped, "--epochs=1", "--eager"]
    tables = train(write_csv(tmp_path / "b", rows(20)), *flags)["tables"]
    columns = [table["column"] for table in tables]
    assert columns == [x for x in ("x", "item", "seen", "liked") if x not in dropped.split(",")]
    old, new = (next(tmp_path.glob(f"{name}/export-*")) for name in ("old", "model"))
    key, item = "vectors.tables.feature1", sl.hash_ids(["11"])
    for _ in columns[1:2]:
        assert sl.read_table(new, key).lookup(item).equal(sl.read_table(old, key).lookup(item))
