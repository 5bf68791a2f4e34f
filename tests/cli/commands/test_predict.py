import gzip
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sparseloom.cli.columns import categories
from sparseloom.cli.trainer.prediction_files import CsvWriter


@pytest.fixture
def predict(run, clicks_model):
    def predict(data, folder=clicks_model):
        outcome = run("predict", folder, data)
        assert outcome.code == 0, outcome.err
        header, *values = outcome.out.splitlines()
        assert header == "probability"
        return list(map(float, values))

    return predict


def test_rows_keep_their_order_and_columns_may_move(predict, write_csv, clicks, tmp_path):
    expected = predict(write_csv(tmp_path / "plain.csv", clicks))
    moved = write_csv(tmp_path / "moved.csv", clicks[::-1], ["price", "extra", "city", "user_id"])
    assert len(expected) == len(clicks)
    assert predict(moved) == pytest.approx(expected[::-1], abs=1e-6)


def test_unseen_and_missing_values_get_a_row_each(run, predict, clicks_model, tmp_path):
    data = tmp_path / "new.csv"
    data.write_text("user_id,city,price\n5,Quito,0.01\n,,\n5,Quito,1e30\n5,Quito,cheap\n5,Quito,\n")
    cheap, empty, dear, unreadable, missing = predict(data)
    assert 0 < dear < 0.5 < cheap < 1
    assert dear < empty < cheap
    assert unreadable == pytest.approx(missing)
    notes = run("predict", clicks_model, data).err
    assert f"such as 'cheap' ({data}, line 5); they count as missing" in notes


def test_a_header_alone_gives_a_header_alone(predict, tmp_path):
    (tmp_path / "none.csv").write_text("user_id,city,price\n")
    assert predict(tmp_path / "none.csv") == []


def test_files_without_a_header_may_omit_the_label(run, predict, write_csv, clicks, tmp_path):
    labelled = write_csv(tmp_path / "a.csv", clicks, header=False)
    unlabelled = write_csv(tmp_path / "b.csv", clicks, ["user_id", "city", "price"], header=False)
    folder = tmp_path / "model"
    refusal = run("train", labelled, "--label=clicked", "--out", folder)
    assert f"column2 ({clicks[0]['clicked']})" in refusal.err
    assert run("train", labelled, "--label=column2", "--epochs=1", "--out", folder).code == 0
    assert len(predict(labelled, folder)) == len(clicks)
    assert predict(unlabelled, folder) == predict(labelled, folder)
    (trailing := tmp_path / "c.csv").write_text(labelled.read_text().replace("\n", ",\n"))
    assert predict(trailing, folder) == predict(labelled, folder)


def test_output_file(run, clicks_model, clicks_file, tmp_path):
    assert run("predict", clicks_model, clicks_file, "-o", tmp_path / "p.csv") == (0, "", "")
    assert (tmp_path / "p.csv").read_text() == run("predict", clicks_model, clicks_file).out


@pytest.mark.parametrize("name", ["p.csv.gz", "P.XLSX"])
def test_csv_is_not_written_under_another_formats_name(
    run, clicks_model, clicks_file, tmp_path, name
):
    outcome = run("predict", clicks_model, clicks_file, "-o", tmp_path / name)
    assert outcome.code == 1 and "predict writes CSV or Parquet" in outcome.err
    assert list(tmp_path.iterdir()) == []


def test_the_output_may_not_replace_an_input(run, clicks_model, clicks_file):
    for target in (clicks_file, clicks_model / "model.json", *clicks_model.glob("*/graph.msgpack")):
        before = target.read_bytes()
        outcome = run("predict", clicks_model, clicks_file, "-o", target)
        assert (outcome.code, target.read_bytes()) == (1, before)


def test_a_missing_column_leaves_the_output_alone(run, write_csv, clicks, clicks_model, tmp_path):
    data = write_csv(tmp_path / "short.csv", clicks, ["user_id", "city"])
    (tmp_path / "p.csv").write_text("earlier")
    outcome = run("predict", clicks_model, data, "-o", tmp_path / "p.csv")
    assert outcome.code == 1
    assert "has no column 'price'" in outcome.err
    assert (tmp_path / "p.csv").read_text() == "earlier"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "has format version 3, but this release reads versions up to 2"),
        ({"format": "other"}, "was not written by `sparseloom train`"),
        ({"export": "../other"}, "at `$.export`"),
        ({"state": "../other"}, "at `$.state`"),
        ({"features": [{}]}, "is damaged: Object missing required field `role`"),
        ({"features": []}, "are not those of its export"),
    ],
)
def test_a_wrong_description_is_refused(run, clicks_model, clicks_file, tmp_path, change, message):
    description = shutil.copytree(clicks_model, tmp_path / "model") / "model.json"
    description.write_text(json.dumps(json.loads(description.read_text()) | change))
    outcome = run("predict", description.parent, clicks_file)
    assert (outcome.code, outcome.out) == (1, "")
    assert message in outcome.err


def test_damaged_weights_are_refused(run, clicks_model, clicks_file, tmp_path):
    (weights,) = shutil.copytree(clicks_model, tmp_path / "model").glob("*/table-0.safetensors")
    content = bytearray(weights.read_bytes())
    content[-1] ^= 1
    weights.write_bytes(content)
    outcome = run("predict", tmp_path / "model", clicks_file)
    assert outcome.code == 1
    assert "does not match its checksum" in outcome.err


def test_a_row_reads_the_same_alone_and_among_others(run, predict, tmp_path):
    rows = "".join(f"{i % 9},{i % 1000:03};{'yes' if i % 9 > 3 else 'no'}\n" for i in range(900))
    (tmp_path / "train.csv").write_text("price;y\n" + rows)
    folder = tmp_path / "model"
    assert (
        run("train", tmp_path / "train.csv", "--label=y", "--epochs=2", "--out", folder).code == 0
    )
    (tmp_path / "one.csv").write_text("price;y\n7,500;\n")
    (tmp_path / "two.csv").write_text("price;y\n7,500;\n0,100;\n")
    alone, among_others = (predict(tmp_path / name, folder)[0] for name in ("one.csv", "two.csv"))
    assert alone == pytest.approx(among_others) and alone > 0.7


def test_an_open_descriptor_is_appended_to(run, clicks_model, clicks_file, tmp_path):
    with (tmp_path / "all.csv").open("a") as file:
        print("earlier", file=file, flush=True)
        assert run("predict", clicks_model, clicks_file, "-o", f"/dev/fd/{file.fileno()}").code == 0
    assert (tmp_path / "all.csv").read_text().startswith("earlier\nprobability\n")


def test_a_column_of_only_unseen_values_gets_a_note(run, clicks_model, tmp_path):
    (tmp_path / "new.csv").write_text(f"user_id,city,price\n{2**62},OSLO,1\n")
    notes = run("predict", clicks_model, tmp_path / "new.csv").err
    assert notes.strip() == "note: city: none of its values was seen in training"


def test_a_model_trained_without_a_header_refuses_one(run, write_csv, clicks, tmp_path):
    bare, folder = write_csv(tmp_path / "a.csv", clicks, header=False), tmp_path / "model"
    assert run("train", bare, "--label=column2", "--epochs=1", "--out", folder).code == 0
    outcome = run("predict", folder, write_csv(tmp_path / "b.csv", clicks[:2]))
    assert (outcome.code, outcome.out) == (1, "") and "start with a header" in outcome.err


def test_several_files_of_any_kind_keep_their_rows_in_order(
    run, predict, write_csv, clicks, clicks_file, clicks_model, tmp_path, small_blocks
):
    first = write_csv(tmp_path / "c.csv", clicks[:300], ["price", "city", "user_id"])
    first.write_text(first.read_text().replace("price,city", "Price, CITY", 1))
    second = write_csv(tmp_path / "b.gz", clicks[300:600])
    second.write_bytes(gzip.compress(second.read_bytes()))
    none = write_csv(tmp_path / "none.csv", [], list(clicks[0]))
    pq.write_table(pa.Table.from_pylist(clicks[600:]), third := tmp_path / "a.parquet")
    outcome = run("predict", clicks_model, first, none, second, third, "--keep=user_id")
    header, *rows = (line.split(",") for line in outcome.out.splitlines())
    assert (header, outcome.err) == (["user_id", "probability"], "")
    assert [int(user) for user, _ in rows] == [row["user_id"] for row in clicks]
    assert [float(value) for _, value in rows] == pytest.approx(predict(clicks_file), abs=1e-6)


def test_a_repeated_header_is_no_row_even_for_a_model_of_one_column(
    train, predict, clicks_file, tmp_path
):
    train(clicks_file, "--label=clicked", "--drop=user_id,price", "--epochs=1", "--eager")
    (tmp_path / "joined.csv").write_text(clicks_file.read_text() * 2)
    assert len(predict(tmp_path / "joined.csv", tmp_path / "model")) == 2000


def test_an_unreadable_label_costs_no_row(predict, write_csv, clicks, clicks_file, tmp_path):
    rows = [{**row, "clicked": ["", "?", "maybe"][n % 3]} for n, row in enumerate(clicks)]
    assert predict(write_csv(tmp_path / "odd.csv", rows)) == predict(clicks_file)


def test_a_late_bad_row_leaves_the_output_alone(
    run, clicks_model, clicks_file, tmp_path, small_blocks
):
    (data := tmp_path / "bad.csv").write_bytes(clicks_file.read_bytes() + b"1,yes\r\n")
    (output := tmp_path / "p.csv").write_text("earlier")
    outcome = run("predict", clicks_model, data, "-o", output)
    assert outcome.code == 1
    assert outcome.err.startswith(f"error: {data}, line 1002: expected 4 values")
    assert "--skip-bad-rows" not in outcome.err
    assert output.read_text() == "earlier"
    assert sorted(tmp_path.iterdir()) == [data, output]


def test_sigterm_leaves_no_draft_and_no_scratch_folder(
    run, clicks_model, clicks_file, tmp_path, monkeypatch
):
    def terminate(writer):
        assert len(list(tmp_path.glob("*sparseloom-*"))) == 2
        signal.getsignal(signal.SIGTERM)(signal.SIGTERM, None)

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(CsvWriter, "finish", terminate)
    assert run("predict", clicks_model, clicks_file, "-o", tmp_path / "p.csv") == (143, "", "")
    assert list(tmp_path.glob("*sparseloom-*")) == list(tmp_path.glob("*.csv")) == []
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_a_later_file_without_a_column_is_found_before_any_output(
    run, write_csv, clicks, clicks_file, clicks_model, tmp_path
):
    short = write_csv(tmp_path / "short.csv", clicks, ["user_id", "city"])
    outcome = run("predict", clicks_model, clicks_file, short)
    assert (outcome.code, outcome.out) == (1, "")
    assert f"{short} has no column 'price'" in outcome.err


@pytest.mark.parametrize(("column", "flags"), [("price", []), ("extra", ["--keep=extra"])])
def test_a_nested_column_is_not_read_as_empty(run, clicks, clicks_model, tmp_path, column, flags):
    table = pa.Table.from_pylist([{**clicks[0], column: {"amount": 1}}])
    pq.write_table(table, data := tmp_path / "nested.parquet")
    outcome = run("predict", clicks_model, data, *flags)
    assert (outcome.code, outcome.out) == (1, "")
    assert f"'{column}' holds struct" in outcome.err


def test_the_output_may_not_replace_a_file_in_an_input_folder(
    run, clicks_model, clicks_file, tmp_path
):
    copy = shutil.copy(clicks_file, tmp_path)
    outcome = run("predict", clicks_model, tmp_path, "-o", copy)
    assert outcome.code == 1 and "would overwrite an input" in outcome.err


def test_a_pipeline_whose_reader_has_left_ends_quietly(clicks_model, clicks_file):
    read_end, write_end = os.pipe()
    os.close(read_end)
    command = [sys.executable, "-m", "sparseloom", "predict", clicks_model, "-", "-o", "-"]
    with open(write_end, "wb") as pipe:
        done = subprocess.run(
            command, input=clicks_file.read_bytes(), stdout=pipe, stderr=subprocess.PIPE
        )
    assert (done.returncode, done.stderr) == (1, b"")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_device_is_named(run, clicks_model, clicks_file):
    outcome = run("predict", clicks_model, clicks_file, "-o", "/dev/full")
    assert outcome == (1, "", "error: cannot write /dev/full: No space left on device\n")


def test_a_separator_at_the_end_does_not_pass_for_the_label(
    run, clicks_model, clicks_file, clicks, tmp_path
):
    def predict_lines(pattern):
        (bare := tmp_path / "bare.csv").write_text("".join(pattern.format(**row) for row in clicks))
        return run("predict", clicks_model, bare, "--no-header")

    expected = run("predict", clicks_model, clicks_file)
    assert predict_lines("{user_id},{city},{price},\n") == expected
    no_prices = predict_lines("{user_id},{clicked},{city},\n")
    assert no_prices.out == predict_lines("{user_id},{clicked},{city},NA\n").out != ""
    assert "It is read as having the label" in no_prices.err
    in_doubt = predict_lines("{user_id},,{price},\n")
    assert (in_doubt.code, in_doubt.out) == (1, "")
    assert "Remove those separators, or add a header" in in_doubt.err


def test_a_model_that_has_its_accents_split_off_still_knows_them(run, predict, tmp_path):
    data, new = tmp_path / "train.csv", tmp_path / "new.csv"
    data.write_text("y,city,tags\n" + "1,Zürich,é|a\n0,Genève,ñ|a\n" * 100, "utf-8")
    new.write_text("city,tags\nZürich,é\nGenève,ñ\nZürich,a\nGenève,a\n", "utf-8")
    normalize, flags = categories.normalize, [data, "--label=y", "--lists=tags", "--eager", "--out"]
    with pytest.MonkeyPatch.context() as patch:  # as the first release with pyarrow 25
        patch.setattr(categories, "normalize", lambda text, form: normalize(text, "NFD"))
        assert run("train", *flags, tmp_path / "old").code == 0
        expected = predict(new, tmp_path / "old")
    assert len(set(expected)) == 4
    assert predict(new, tmp_path / "old") == expected


def test_parquet_output_keeps_text_as_it_is_and_parquets_own_types(run, clicks_model, tmp_path):
    rows = {"user_id": pa.array([2**63 + 1, None], pa.uint64()), "city": ["=1+1", "007"]}
    rows |= {"price": [1.5, None], "at": pa.array([10**9, None], pa.timestamp("ms", "Asia/Tokyo"))}
    pq.write_table(table := pa.table(rows), data := tmp_path / "new.parquet")
    output, keep = tmp_path / "p.parquet", f"--keep={','.join(rows)}"
    assert run("predict", clicks_model, data, keep, "-o", output).code == 0
    found = pq.read_table(output)
    assert found.drop_columns("probability").equals(table)
    expected = [float(each) for each in run("predict", clicks_model, data).out.split()[1:]]
    assert found["probability"].to_pylist() == pytest.approx(expected, rel=1e-6)

    (text := tmp_path / "new.csv").write_text("user_id,city,price\n007,Oslo,1\n")
    run("predict", clicks_model, text, "--keep=user_id", "-o", output)
    assert pq.read_table(output)["user_id"].to_pylist() == ["007"]
    text.write_text("user_id,city,price\n1,Oslo,1\n2\n")
    assert run("predict", clicks_model, text, "-o", output).code == 1
    assert pq.read_table(output)["user_id"].to_pylist() == ["007"]
    text.write_text("user_id,city,price\n")
    run("predict", clicks_model, text, "-o", output)
    assert pq.read_table(output).to_pydict() == {"probability": []}
