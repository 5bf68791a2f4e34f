"""Regression, splits in time, AUC within groups, histories, and the refit."""

import json
from datetime import datetime, timedelta

import numpy as np
import pytest

import sparseloom as sl
from sparseloom.cli.data import batches


@pytest.fixture
def predict(run, tmp_path):
    def predict(data, folder=tmp_path / "model"):
        outcome = run("predict", folder, data)
        assert outcome.code == 0, outcome.err
        return np.array(outcome.out.split()[1:], float)

    return predict


@pytest.mark.parametrize(("mean", "unit"), [(3, 1), (250_000, 40_000), (0, 1e-6), (1.7e9, 10)])
def test_a_regression_predicts_in_the_labels_unit(
    run, train, predict, write_csv, tmp_path, mean, unit
):
    rng = np.random.default_rng(0)
    a, b = rng.integers(6, size=(2, 1500))
    labels = mean + unit * (a / 3 + (a + b) % 2 + rng.normal(0, 0.1, 1500))
    rows = [{"a": f"a{x}", "b": f"b{y}", "y": z} for x, y, z in zip(a, b, labels, strict=True)]
    data, valid = write_csv(tmp_path / "a", rows[:1200]), write_csv(tmp_path / "b", rows[1200:])
    metrics = train(data, "--valid", valid, "--label=y", "--regression", "--epochs=6")
    errors = predict(valid) - labels[1200:]
    assert metrics["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-3)
    assert metrics["mae"] == pytest.approx(np.mean(np.abs(errors)), rel=1e-3)
    assert metrics["rmse"] < 0.15 * unit and "auc" not in metrics
    assert run("predict", tmp_path / "model", valid).out.startswith("prediction\n")


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([1, 2, "many"], "line 4: --regression needs numbers below 1e+30, but y is 'many'"),
        ([1, 2, "inf"], "line 4: --regression needs numbers below"),
        ([5, "5.0", ""], "--regression needs different numbers in 'y'"),
    ],
)
def test_labels_that_are_no_numbers_are_refused(run, write_csv, tmp_path, labels, message):
    data = write_csv(tmp_path / "a", [{"a": n % 2, "y": y} for n, y in enumerate(labels * 9)])
    assert message in run("train", data, "--label=y", "--regression", "--out", tmp_path / "m").err


@pytest.fixture
def days():
    """Ten days in a shuffled order. On the last two, the other shop has the clicks."""
    numbers = np.random.default_rng(0).permutation(400).tolist()
    return [
        {
            "day": datetime(2024, 3, 8) + timedelta(n // 40),
            "shop": f"s{n % 2}",
            "y": (n + (n >= 320)) % 2,
        }
        for n in numbers
    ]


@pytest.mark.parametrize(
    ("spell", "shown"),
    [
        (str, "2024-03-16T00:00:00"),
        (lambda day: f"{day:%m/%d/%Y}", "2024-03-16T00:00:00"),
        (lambda day: f"{day:%Y%m%d}", "20240316"),
        (lambda day: day.day - 8, "8"),
        (lambda day: f"2024-{day.day - 7:02}", "2024-09-01T00:00:00"),
    ],
)
def test_a_split_in_time_holds_out_the_latest_fifth(
    train, write_csv, days, tmp_path, small_blocks, spell, shown
):
    data = write_csv(tmp_path / "a", [{**row, "day": spell(row["day"])} for row in days])
    metrics = train(data, "--label=y", "--split-by=day", "--drop=day", "--epochs=1")
    assert (metrics["train_rows"], metrics["valid_rows"], metrics["auc"]) == (320, 80, 0)
    assert metrics["held_out_from"] == shown


def test_a_split_at_a_given_time_and_what_cannot_be_split(run, train, write_csv, days, tmp_path):
    data, flags = write_csv(tmp_path / "a", days), ["--label=y", "--split-by=day", "--epochs=1"]
    assert train(data, *flags, "--split-at=2024-03-13")["valid_rows"] == 200
    gap = write_csv(tmp_path / "gap", [days[0], {**days[1], "day": ""}, *days[2:]])
    assert train(gap, *flags, "--skip-bad-rows", "--overwrite")["skipped_rows"] == 1
    for source, flag, message in [
        (data, "--split-at=2025-01-01", "has no rows from day 2025-01-01"),
        (data, "--split-at=01/02/2024", "--split-at needs a time such as"),
        (data, "--split-by=shop", "needs different times or numbers in 'shop'"),
        (data, "--split-by=y", "'y' is the label"),
        (gap, "--seed=0", "gap, line 3: --split-by needs a time, but day is ''"),
    ]:
        assert message in run("train", source, *flags, flag, "--out", tmp_path / "other").err


def test_auc_within_groups_leaves_out_what_the_group_alone_tells(
    train, predict, write_csv, clicks, tmp_path, small_blocks
):
    rows = [
        {**row, "visit": "" if n % 9 == 0 else f"v{row['user_id']}"} for n, row in enumerate(clicks)
    ]
    data, valid = write_csv(tmp_path / "a", rows[:600]), write_csv(tmp_path / "b", rows[600:])
    flags = ["--label=clicked", "--group=visit", "--drop=visit", "--batch-size=8"]
    metrics = train(data, "--valid", valid, *flags)
    assert metrics["best_epoch"] < len(metrics["epochs"])
    scores, labels = predict(valid), np.array([row["clicked"] == "yes" for row in rows[600:]])
    groups, aucs, sizes = np.array([row["visit"] for row in rows[600:]]), [], []
    for own in (groups == group for group in set(groups) - {""}):
        if (signs := np.sign(scores[own & labels, None] - scores[own & ~labels])).size:
            aucs.append((signs.mean() + 1) / 2)
            sizes.append(own.sum())
    assert (metrics["groups"], metrics["group_rows"]) == (len(sizes), sum(sizes))
    assert metrics["group_auc"] == pytest.approx(np.average(aucs, weights=sizes), abs=1e-3)


def test_groups_of_one_class_get_a_note(run, clicks, write_csv, tmp_path):
    data = write_csv(tmp_path / "a", [{**row, "n": n} for n, row in enumerate(clicks)])
    outcome = run("train", data, "--label=clicked", "--group=n", "--epochs=1", "--out", tmp_path)
    assert "no n has held-out rows of both classes" in outcome.err
    assert json.loads((tmp_path / "metrics.json").read_text())["group_auc"] is None


def test_a_history_shares_its_items_vectors(run, train, predict, write_csv, tmp_path):
    """An item is clicked if it was seen before, which a shared table learns sooner."""
    rng, rows = np.random.default_rng(0), []
    for n in range(4000):
        seen = rng.choice(40, 3, replace=False)
        item = seen[0] if n % 2 else rng.choice(np.setdiff1d(range(40), seen))
        rows.append({"seen": " ".join(map(str, seen)), "ad": item, "y": n % 2})
    data, flags = (
        write_csv(tmp_path / "a", rows),
        ["--label=y", "--model=fm", "--epochs=9", "--no-refit"],
    )
    shared = train(data, *flags, "--history=seen=ad")
    apart = train(data, *flags, "--categorical=ad", out=tmp_path / "apart")
    assert shared["auc"] > max(0.85, apart["auc"] + 0.02)
    assert [table["role"] for table in shared["tables"]] == ["categorical", "history"]
    tables = sl.load_model(next(tmp_path.glob("model/export-*"))).tables
    assert len({table for name, table in tables.items() if name.startswith("vectors")}) == 1
    assert np.mean(predict(data).round() == [row["y"] for row in rows]) > 0.8
    outcome = run(
        "train", data, *flags, "--history=seen=ad", "--numeric=ad", "--out", tmp_path / "x"
    )
    assert "'ad' is also named by --numeric" in outcome.err


@pytest.mark.parametrize(("window_rows", "blend"), [(1 << 20, True), (100, True), (100, False)])
def test_the_refit_learns_every_row_and_leaves_the_scores_alone(
    train, write_csv, clicks, tmp_path, monkeypatch, window_rows, blend
):
    monkeypatch.setattr(batches, "MOST_WINDOW_ROWS", window_rows)
    data = write_csv(tmp_path / "a", [{**row, "n": n} for n, row in enumerate(clicks[:500])])
    flags = ["--label=clicked", "--categorical=n", "--epochs=1", "--eager"]
    flags += [] if blend else ["--no-blend"]
    refitted, plain = train(data, *flags), train(data, *flags, "--no-refit", out=tmp_path / "plain")
    assert [each["tables"][-1]["rows"] for each in (refitted, plain)] == [500, 400]
    assert refitted["auc"] == plain["auc"] > 0.8
    assert ("network_loss" in refitted["epochs"][0]) == blend


def test_a_file_of_held_out_rows_is_trained_on_only_when_asked(train, write_csv, clicks, tmp_path):
    valid = write_csv(tmp_path / "b", [{**row, "city": "Rome"} for row in clicks[:50]])
    flags = [
        write_csv(tmp_path / "a", clicks[50:]),
        "--valid",
        valid,
        "--label=clicked",
        "--epochs=1",
    ]
    assert train(*flags)["tables"][1]["rows"] == 3
    assert train(*flags, "--refit", "--overwrite")["tables"][1]["rows"] == 4
