"""A trainer's folder with each role of version 2. Never write these again: add new ones."""

import json
from pathlib import Path

import pytest

from sparseloom.cli.main import main

HERE = Path(__file__).parent / "trainer_version_2"


def run(*arguments):
    with pytest.raises(SystemExit, match="0"):
        main(list(map(str, arguments)))


@pytest.mark.parametrize(
    ("name", "rows", "expected"),
    [
        ("regression", "3::03/04/2024 18:00::1^2\n0::03/05/2024 06:00::\n", [140.42467, 105.66818]),
        ("libsvm", "0:1 7:0.5\n7:-8\n7:2\n", [0.9326913, 0.05692064, 0.1656343]),
    ],
)
def test_it_predicts_as_it_did(tmp_path, capsys, name, rows, expected):
    (tmp_path / "new").write_text(rows)
    run("predict", HERE / name, tmp_path / "new")
    assert list(map(float, capsys.readouterr().out.split()[1:])) == pytest.approx(
        expected, rel=1e-5
    )


def test_training_starts_from_its_state(tmp_path):
    """No item comes twice, so only the earlier model can know what the held-out one is worth."""
    rows = [f"{item}::03/04/2024 18:00::1^2::{110 + 10 * item}" for item in range(4)]
    (tmp_path / "new").write_text("\n".join(rows))
    run("train", tmp_path / "new", "--start-from", HERE / "regression", "--out", tmp_path / "model")
    assert json.loads((tmp_path / "model" / "metrics.json").read_text())["rmse"] < 3
