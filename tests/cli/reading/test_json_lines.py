import gzip
import json

import pytest
from input_files import open_one, prepared, read, write

from sparseloom import InvalidArgumentError
from sparseloom.cli.choices import FileFormat
from sparseloom.cli.reading.formats import json_lines, text_file

CLEAN = (
    '{"id": 18446744073709551615, "city": "Zürich", "price": 1.50, "y": true}\n'
    '{"id": "007", "city": null, "price": 2e3, "y": false}\n'
)
COLUMNS = {
    "id": ["18446744073709551615", "007"],
    "city": ["Zürich", ""],
    "price": ["1.50", "2e3"],
    "y": ["true", "false"],
}
SAME_ROWS = {
    "clean": CLEAN,
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "joined files": b"".join(line.encode("utf-8-sig") for line in CLEAN.splitlines(True)),
    "utf-16": CLEAN.encode("utf-16"),
    "windows-1252": CLEAN.encode("cp1252"),
    "escaped": CLEAN.replace("ü", r"\u00fc"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "blank lines": "\n \n" + CLEAN.replace("\n", "\n\n"),
    "no last newline": CLEAN.rstrip(),
    "missing key": CLEAN.replace('"city": null, ', ""),
    "other order": CLEAN.replace('"id": "007", "city": null', '"city": null, "id": "007"'),
    "gzip": gzip.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("block_bytes", [7, 1 << 21])
@pytest.mark.parametrize("form", SAME_ROWS)
def test_every_form_gives_the_values_as_they_are_written(tmp_path, monkeypatch, form, block_bytes):
    monkeypatch.setattr(text_file, "BLOCK_BYTES", max(block_bytes, 80 * (form == "blank lines")))
    assert list(read(tmp_path, SAME_ROWS[form]).items()) == list(COLUMNS.items())


def test_a_key_may_first_occur_in_the_last_row_or_in_another_file(tmp_path, small_blocks):
    first = '{"b": 1, "y": 0}\n' * 500 + '{"a": "x", "b": 2, "c": 3, "y": 1}\n'
    columns = read(tmp_path, first, '{"y": 1, "d": 4}\n')
    assert list(columns) == ["a", "b", "c", "y", "d"]
    assert [each[-3:] for each in columns.values()] == [
        ["", "x", ""],
        ["1", "2", ""],
        ["", "3", ""],
        ["0", "1", "1"],
        ["", "", "4"],
    ]


def test_inner_objects_lists_and_what_python_writes(tmp_path):
    rows = [
        {"user": {"id": 1, "home": {"zip": "01"}}, "seen": [1, "a", None], "x": float("nan")},
        {"user": None, "seen": [], "x": "\ud83d"},
    ]
    assert read(tmp_path, "\n".join(map(json.dumps, rows))) == {
        "user.id": ["1", ""],
        "user.home.zip": ["01", ""],
        "seen": ["1|a|", ""],
        "x": ["NaN", r"\ud83d"],
    }


def test_what_is_no_column_is_left_out_by_name(tmp_path):
    rows = [
        {"a": n % 3, "ads": [{"id": n}], "by_id": {f"k{n}": 1}, "tags": [n % 2], "y": n % 2}
        for n in range(300)
    ]
    roles = prepared(tmp_path, "\n".join(map(json.dumps, rows))).roles
    assert {role.column: role.reason for role in roles} == {
        "a": "numbers",
        "ads": "holds nested lists",
        "by_id": "holds objects with too many keys",
        "tags": "lists",
    }


def test_ids_as_keys_are_refused_before_they_fill_the_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(json_lines, "MAX_COLUMNS", 10)
    with pytest.raises(InvalidArgumentError, match="more than 10 different keys"):
        open_one(tmp_path, "".join(f'{{"k{n}": 1}}\n' for n in range(20)))


@pytest.mark.parametrize(
    "line",
    [b'{"a": 1, "y"', b"[1, 2]", b"7", b'{"a": 1}{"a": 2}', b'{"a": "\xff"}', b"[" * 100_000],
    ids=["cut off", "list", "number", "two", "encoding", "deep"],
)
def test_a_bad_row_is_named_by_file_and_line(tmp_path, small_blocks, line):
    good = '{"a": "é", "y": 0}\r\n\r\n{"a": "b", "y": 1}\r\n'.encode() * 100
    content, notes = good + line + b"\n" + good, []
    with pytest.raises(InvalidArgumentError, match=r"part0, line 301: it is not"):
        prepared(tmp_path, content)
    assert prepared(tmp_path, content, notes=notes, skip_bad_rows=True).skipped_rows == 1


def test_a_damaged_first_line_does_not_hide_the_format(tmp_path):
    with pytest.raises(InvalidArgumentError, match="line 1: it is not a JSON object"):
        read(tmp_path, 'ty": 1}\n' + CLEAN)
    with pytest.raises(InvalidArgumentError, match="no line of .* is a JSON object"):
        open_one(tmp_path, "a,b\n1,2\n", file_format=FileFormat.JSONL)


def test_it_trains_the_model_of_its_csv(run, train, weights_of, clicks, clicks_file, tmp_path):
    (data,) = write(tmp_path, "\n".join(map(json.dumps, clicks)))
    for name, source in (("json", data), ("csv", clicks_file)):
        train(source, "--label=clicked", "--epochs=1", "--eager", out=tmp_path / name)
    assert weights_of(tmp_path / "json") == weights_of(tmp_path / "csv")
    assert run("predict", tmp_path / "csv", data) == run("predict", tmp_path / "json", clicks_file)


def test_predict_says_which_keys_no_row_has(run, clicks_model, tmp_path):
    gap, blank, other = write(
        tmp_path, '{"price": 5, "City": "Oslo"}', "user_id,city,price\n,Oslo,5", '{"x": 1}'
    )
    outcome = run("predict", clicks_model, gap)
    assert outcome.out == run("predict", clicks_model, blank).out
    assert f"no row of {gap} has user_id" in outcome.err
    assert "has no column 'user_id'" in run("predict", clicks_model, other).err


def test_a_key_keeps_its_plain_values_beside_an_object(tmp_path):
    content = '{"item": 12}\n{"item": {"id": 3}}\n'
    assert read(tmp_path, content) == {"item.id": ["", "3"], "item": ["12", ""]}


def test_predict_says_which_of_two_spellings_it_reads(run, clicks_model, tmp_path):
    (data,) = write(tmp_path, '{"price": 5, "city": "Oslo"}\n{"price": 5, "City": "Oslo"}')
    assert "'city' and 'City'; only the first is read" in run("predict", clicks_model, data).err
