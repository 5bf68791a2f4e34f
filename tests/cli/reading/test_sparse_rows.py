"""libsvm, libfm and libffm."""

import json

import numpy as np
import pyarrow as pa
import pytest
from input_files import open_one, prepared, read, write

from sparseloom import InvalidArgumentError, hash_ids
from sparseloom.cli.choices import FileFormat
from sparseloom.cli.columns.lists import pair_ids

CLEAN = "+1 3:1 17:0.5\n-1\n-1 2:-1e-3\n"
COLUMNS = {"label": ["+1", "-1", "-1"], "features": ["3:1 17:0.5", "", "2:-1e-3"]}
SAME_ROWS = {
    "clean": CLEAN,
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "crlf": CLEAN.replace("\n", " \r\n"),
    "blank lines": "\n" + CLEAN.replace("\n", "\n\n"),
    "tabs and runs of spaces": CLEAN.replace(" 3", "\t3").replace(" 17", "   17"),
    "comments": "# from: scikit-learn\n#\n" + CLEAN.replace("\n", " # doc 5:1\n"),
}


@pytest.mark.parametrize("form", SAME_ROWS)
def test_every_form_gives_the_same_rows(tmp_path, form):
    assert read(tmp_path, SAME_ROWS[form]) == COLUMNS


def test_each_field_is_a_column_even_if_it_comes_late_or_in_another_file(tmp_path, small_blocks):
    first = "1 0:5:1 2:7:1 0:6:2\n" * 200 + "0 10:1:1\n"
    columns = read(tmp_path, first, "1 3:4:1\n")
    assert {name: values[-3:] for name, values in columns.items()} == {
        "label": ["1", "0", "1"],
        "field0": ["5:1 6:2", "", ""],
        "field2": ["7:1", "", ""],
        "field10": ["", "1:1", ""],
        "field3": ["", "", "4:1"],
    }


@pytest.mark.parametrize(("field", "name"), [("", "feature_4"), ("2:", "field2_4")])
def test_an_index_with_many_values_is_a_number_in_all_files(tmp_path, field, name):
    rows = "".join(f"1 {field}4:{n}.5 {field}9:1\n" for n in range(5))
    columns = read(tmp_path, rows + f"0 {field}8:1\n", f"0 {field}4:7\n")
    assert columns[name] == ["0.5", "1.5", "2.5", "3.5", "4.5", "0", "7"]
    assert list(columns.values())[-1] == ["9:1"] * 5 + ["8:1", ""]


def test_an_index_gives_an_id_and_its_value_another():
    values = ["3:1", "3:1.0", "3:0", "", "3:2", "3:2.2", "3:-2", "3:1e300", "3:1e-300", "3:nan 4:1"]
    one, same, zero, empty, two, near, *others, nan = pair_ids(pa.array(values)).to_pylist()
    assert one == same == hash_ids(["3"]).tolist() and zero == empty == []
    assert two == near and two[0] == one[0] and nan == hash_ids(["4"]).tolist()
    assert len({each[1] for each in (two, *others)}) == 4


@pytest.mark.parametrize("line", ["1 3:1 4", "1 3:x", "1 3:", "1 1:2:3", "1 1 3:1"])
def test_a_bad_row_is_named_by_file_and_line(tmp_path, small_blocks, line):
    good = "1 3:1\n\n0 4:1 # fine\n" * 100
    with pytest.raises(InvalidArgumentError, match="part0, line 301: expected a label, then index"):
        prepared(tmp_path, f"{good}{line}\n{good}", "")
    assert prepared(tmp_path, f"{good}{line}\n{good}", "", skip_bad_rows=True).skipped_rows == 1


def test_what_only_looks_like_it_is_delimited_text(tmp_path):
    for content in ("1\t18:05\n0\t09:30\n", "1,3:1\n0,4:1\n", "1::2::3\n4::5::6\n"):
        assert open_one(tmp_path, content, is_for_training=True).columns[0] == "column1"
    named = open_one(tmp_path, "1 city=Oslo:1\n", file_format=FileFormat.LIBFM)
    assert named.columns == ("label", "features")


def test_pairs_interact_and_values_count(run, train, tmp_path):
    rng = np.random.default_rng(0)
    users, items, sizes = rng.integers(8, size=1500), rng.integers(8, size=1500), rng.random(1500)
    labels = ((users + items) % 2 == 0) & (sizes > 0.3)
    rows = zip(labels.astype(int), users, items, sizes * 1e6, strict=True)
    lines = [f"{y} qid:{user} {user}:1 {10 + item}:1 99:{size:.0f}" for y, user, item, size in rows]
    unlabelled = [line.partition(" ")[2] for line in lines]
    data, new = write(tmp_path, "\n".join(lines), "\n".join(unlabelled))
    metrics = train(data, "--epochs=8", "--group=qid")
    assert [table["column"] for table in metrics["tables"]] == ["feature_99", "features"]
    assert metrics["auc"] > 0.97 and metrics["groups"] == 8
    outcome = run("predict", tmp_path / "model", new)
    assert outcome == run("predict", tmp_path / "model", data)
    assert np.mean(np.round(list(map(float, outcome.out.split()[1:]))) == labels) > 0.93
    # One row does not show that 99 has many values, or that the file is libsvm.
    new.write_text(lines[0] + "\n0\n")
    alone = run("predict", tmp_path / "model", new).out.split()
    assert float(alone[1]) == pytest.approx(float(outcome.out.split()[1]), abs=1e-6)
    assert len(alone) == 3


def test_ratings_get_advice_that_works(run, tmp_path):
    (data,) = write(tmp_path, "".join(f"{1 + n % 5} {n % 5}:1 {9 + n % 3}:1\n" for n in range(200)))
    flags = ["train", data, "--epochs=2", "--out", tmp_path / "model"]
    assert "--regression" in run(*flags).err
    assert run(*flags, "--regression").code == 0
    assert json.loads((tmp_path / "model/metrics.json").read_text())["rmse"] < 0.1


def test_indices_may_be_words_and_delimited_text_is_no_label(run, train, tmp_path):
    data, table = write(tmp_path, "1 user_a:1 age:0.3\n0 user_b:1\n" * 20, "label,a\n1,0.5\n")
    assert train(data, "--epochs=1")["auc"] == 1
    assert "line 1: expected a label, then" in run("predict", tmp_path / "model", table).err
