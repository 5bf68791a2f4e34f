"""Files that earlier releases wrote must keep loading. Never write these again: add new ones.

The graph file, the export and a server's snapshot have theirs beside their own tests.
"""

import pickle
import shutil
from pathlib import Path

import pytest
import torch
from helpers import assert_equal
from ranks import run_on_ranks
from safetensors.torch import load_file
from stored_job import StoredJob, draws

import sparseloom as sl
from sparseloom.cli.main import main
from sparseloom.cli.trainer.run_folder import read_record

HERE = Path(__file__).parent
HISTORY = HERE / "checkpoint_version_1"
EXTRAS = {"checkpoint-000001": {"step": 3}, "checkpoint-000002": {"step": 4, "note": "é"}}


def load_and_compare(name):
    """With what the job that saved it had in memory."""
    stored = load_file(HERE / "checkpoint_version_1.safetensors")
    expected = {key.partition("/")[2]: each for key, each in stored.items() if key.startswith(name)}
    job, rank = StoredJob(seed=99), sl.get_rank()
    assert sl.load_checkpoint(HISTORY / name, job.model, job.parts) == EXTRAS[name]
    assert_equal(draws(), [expected.pop("draws0"), expected.pop("draws1")][rank])
    assert_equal(job.values(), expected)
    assert job.model.own == 10 + rank
    assert [each.param_groups[0]["lr"] for each in job.sparse] == [0.11] * 5
    assert job.parts[-1].last_epoch == EXTRAS[name]["step"]
    return job


@pytest.mark.parametrize("name", EXTRAS)
def test_a_checkpoint_in_one_process(name):
    tables, is_delta = load_and_compare(name).tables, name == "checkpoint-000002"
    assert tables["plain"].contains([100, 30]).tolist() == [not is_delta, is_delta]
    assert tables["admitting"].lookup([119]).tolist() == [[4.75, 4.875]]
    # 5 was sighted before the full version, 30 before the delta, and 77 never.
    tables["admitting"].update([5, 30, 77], torch.ones(3, 2))
    assert tables["admitting"].contains([5, 30, 77]).tolist() == [True, is_delta, False]
    tables["counted"].shrink(min_score=2)
    assert tables["counted"].items()[0].tolist() == [-(2**63), 1]  # pinned, and clicked


def load_each_version():
    return [load_and_compare(name).dense.param_groups[0]["lr"] for name in EXTRAS]


def test_a_checkpoint_on_two_ranks():
    assert run_on_ranks(load_each_version, 2) == [[0.005, 0.0025]] * 2


def test_a_pickled_table():
    table = pickle.loads((HERE / "table_version_1.pickle").read_bytes())
    assert (table.name, table.seed) == ("users", 5)
    assert table.items()[0].tolist() == [-(2**63), 7, 9]
    assert table.items()[1].tolist() == [[1.5, -2.0], [0.5, 1.5], [2.0, 2.0]]
    assert table.lookup([12345]).tolist() == [[-0.0015964508056640625, -0.0022792816162109375]]
    table.update([7], [[4.0, 0.0]])  # Adagrad at the rate 0.5, with a sum of 9 so far
    assert_equal(table.lookup([7]), torch.tensor([[0.1, 1.5]]).half().float())
    table.shrink(min_score=2)
    assert table.items()[0].tolist() == [-(2**63), 7]


def test_a_trainers_folder(tmp_path, capsys):
    folder, data = HERE / "trainer_version_1", tmp_path / "new.csv"
    data.write_text("city,price,tags\nLima,5.5,a|b\nOslo,90,c\nParis,,\n")
    with pytest.raises(SystemExit, match="0"):
        main(["predict", str(folder), str(data)])
    probabilities = [float(line) for line in capsys.readouterr().out.split()[1:]]
    assert probabilities == pytest.approx([0.9544341, 0.09545841, 0.4526057], abs=1e-6)
    record = read_record(folder)
    assert (record.finished, record.flags["--positive"]) == (True, "won")


def command_output(capsys, *arguments):
    with pytest.raises(SystemExit, match="0"):
        main(list(map(str, arguments)))
    return capsys.readouterr()


def test_a_stopped_run_of_the_trainer_ends_as_it_would_have(tmp_path, capsys):
    """Its times, typed header, carets and partition are all read otherwise in a new run."""
    folder = shutil.copytree(HERE / "trainer_stopped_version_1", tmp_path / "copy")
    flags = ["--label=y", "--model=fm", "--epochs=3", "--batch-size=8", "--resume"]
    command = ["train", folder / "data", *flags, "--out", folder / "run"]
    assert "resuming from step 2 of epoch 2" in command_output(capsys, *command).err
    lines = command_output(capsys, "predict", folder / "run", folder / "data").out.split()
    assert list(map(float, lines[1:4])) == pytest.approx([0.8451, 0.858005, 0.831217], abs=1e-5)
    assert "has finished already" in command_output(capsys, *command).out


def test_training_starts_from_a_trainers_folder(tmp_path, capsys):
    rows = [f"Paris,5.5,new,{'won' if row % 2 else 'lost'}" for row in range(20)]
    (data := tmp_path / "today.csv").write_text("\n".join(["city,price,tags,clicked", *rows]))
    folder = HERE / "trainer_version_1"
    flags = ["--start-from", folder, "--epochs=1", "--out", tmp_path / "model"]
    assert "dense layers begin anew" in command_output(capsys, "train", data, *flags).err
    key, lima = "vectors.tables.feature0", sl.hash_ids(["Lima"])
    before, now = (next(each.glob("export-*")) for each in (folder, tmp_path / "model"))
    assert sl.read_table(now, key).contains(lima).all()
    assert_equal(sl.read_table(now, key).lookup(lima), sl.read_table(before, key).lookup(lima))
