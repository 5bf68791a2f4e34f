import csv
import json
from typing import NamedTuple

import numpy as np
import pytest

from sparseloom.cli.main import main
from sparseloom.cli.reading.formats import parquet, text_file
from sparseloom.cli.trainer.learning_curve import learning_curve_png


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture(scope="session")
def pictures():
    return {}


@pytest.fixture(autouse=True)
def draw_each_kind_of_curve_once(pictures, monkeypatch):
    """Drawing is a fifth of a small run, and few runs give it anything new to draw."""

    def draw(epochs, best, title):
        kind = min(len(epochs), 2), title.rpartition(":")[0]  # without the score
        if kind not in pictures:
            pictures[kind] = learning_curve_png(epochs, best, title)
        return pictures[kind]

    monkeypatch.setattr("sparseloom.cli.trainer.task.learning_curve_png", draw)


@pytest.fixture
def run(capsys):
    """Run the command in this process; any exception that would be a traceback fails the test."""

    def run(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        return Outcome(exit_info.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def train(run, tmp_path):
    def train(*arguments, out=tmp_path / "model"):
        outcome = run("train", *arguments, "--out", out)
        assert outcome.code == 0, outcome.err
        return json.loads((out / "metrics.json").read_text())

    return train


@pytest.fixture(scope="session")
def weights_of():
    def weights_of(folder):
        (export,) = folder.glob("export-*")
        return {path.name: path.read_bytes() for path in export.iterdir()}

    return weights_of


@pytest.fixture
def small_blocks(monkeypatch):
    """Of about a hundred short lines, or of 256 Parquet rows."""
    monkeypatch.setattr(text_file, "BLOCK_BYTES", 1024)
    monkeypatch.setattr(parquet, "BLOCK_VALUES", 1)


@pytest.fixture(scope="session")
def write_csv():
    def write_csv(path, rows, columns=None, header=True):
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, columns or list(rows[0]), extrasaction="ignore")
            if header:
                writer.writeheader()
            writer.writerows(rows)
        return path

    return write_csv


@pytest.fixture(scope="session")
def clicks():
    """Rows in which even users and low prices make a click likely. The best AUC is about 0.93."""
    rng = np.random.default_rng(0)
    rows = []
    for _ in range(1000):
        user, price = int(rng.integers(20)), float(rng.lognormal(3, 1))
        logit = (2 if user % 2 == 0 else -2) - 2 * (np.log(price) - 3)
        rows.append(
            {
                "user_id": 2**62 + user,
                "clicked": "yes" if rng.random() < 1 / (1 + np.exp(-logit)) else "no",
                "city": rng.choice(["Oslo", "Lima", "Pune"]),
                "price": round(price, 2),
            }
        )
    return rows


@pytest.fixture(scope="session")
def clicks_file(tmp_path_factory, write_csv, clicks):
    return write_csv(tmp_path_factory.mktemp("data") / "clicks.csv", clicks)


@pytest.fixture(scope="session")
def clicks_model(tmp_path_factory, clicks_file):
    folder = tmp_path_factory.mktemp("model")
    with pytest.raises(SystemExit, match="0"):
        main(["train", str(clicks_file), "--label=clicked", f"--out={folder}", "--epochs=4"])
    return folder
