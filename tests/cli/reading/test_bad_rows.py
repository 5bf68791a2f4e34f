"""Rows and files that cannot be trained on, and what the user is told about them."""

import gzip

import pytest
from input_files import open_one, prepared, read, write

from sparseloom import InvalidArgumentError
from sparseloom.cli.data.dataset import TRAIN, VALID
from sparseloom.cli.reading.formats import text_file
from sparseloom.cli.reading.text_table import refuse
from sparseloom.core.limits import MAX_LINE_BYTES

GOOD = "Köln,1\nLima,0\n".encode() * 10


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (b"Oslo", "expected 2 values separated by ',' but found 1: 'Oslo'"),
        (b"Oslo,NO,1", "found 3"),
        (b'"Oslo,1', "a quote is not closed .*--no-quotes"),
        (b"Oslo\0,1", "NUL byte"),
        (b"K\xf6ln,1", "--encoding"),
        (b"Oslo,maybe", "neither yes nor no"),
    ],
)
def test_a_bad_row_is_refused_or_skipped_with_its_line(tmp_path, row, cause):
    content, notes = b"Clicks\n\ncity,y\n" + GOOD + row + b"\n" + GOOD, []
    with pytest.raises(InvalidArgumentError, match=f"part0, line 24: .*{cause}.*--skip-bad-rows"):
        prepared(tmp_path, content)
    result = prepared(tmp_path, content, notes=notes, skip_bad_rows=True)
    assert result.skipped_rows == 1
    assert result.dataset.rows(TRAIN) + result.dataset.rows(VALID) == 40
    assert "line 24" in notes[0]


def test_two_stray_quotes_do_not_silently_merge_rows(tmp_path):
    text = 'a,b\n1,"x\n2,y\n3,z"\n'
    with pytest.raises(InvalidArgumentError, match=r"line 2: .*--quotes.*--no-quotes"):
        read(tmp_path, text)
    assert read(tmp_path, text, quotes=True)["b"] == ["x\n2,y\n3,z"]
    assert read(tmp_path, text, quotes=False)["b"] == ['"x', "y", 'z"']


def test_blocks_stay_whole_and_bounded_after_a_quote_that_is_never_closed(tmp_path, monkeypatch):
    monkeypatch.setattr(text_file, "BLOCK_BYTES", 100)
    monkeypatch.setattr(text_file, "MAX_LINE_BYTES", 400)
    file, bad = open_one(tmp_path, "a,b\n" + "1,2\n" * 50 + '3,"4\n' + "5,6\n" * 1000), []
    blocks = list(file.scan(["a", "b"], bad.append))
    assert [row.place.split()[-1] for row in bad] == ["52"]
    assert sum(len(table) for _, table in blocks) == 1050
    assert len(blocks) < 50
    assert max(span.size for span, _ in blocks) <= 700


@pytest.mark.parametrize("rows_before", [0, 10])
@pytest.mark.parametrize("size", [MAX_LINE_BYTES, 2 * MAX_LINE_BYTES])
def test_an_overlong_line_is_refused(tmp_path, rows_before, size):
    message = f"line {rows_before + 2} is longer than the limit of 16 MiB"
    with pytest.raises(InvalidArgumentError, match=message):
        read(tmp_path, "a,b\n" + "1,2\n" * rows_before + "3," + "x" * size + "\n4,5\n")


@pytest.mark.parametrize(
    ("content", "label", "message"),
    [
        ("", "y", "part0 is empty"),
        ("x,y\n", "y", "part0 has a header but no rows"),
        ("x,clicked\n1,0\n", "clickd", "no column 'clickd'. Did you mean 'clicked'"),
        ("5,0\n6,1\n", "y", r"--header.*column1 \(5\), column2 \(0\)"),
        ("x~y\n5~0\n", "y", "--separator"),
        ("x,y\n1,1\n2,1\n", "y", "only one class: y is true holds for every labelled row"),
        ("x,y\n1,0\n2,\n", "y", "only one class: y is true holds for no labelled row"),
        ("x,y\n1,0\n2,1\n" + "3\n" * 3, "y", "3 bad rows and 2 good ones"),
    ],
)
def test_a_file_that_cannot_be_learnt_from_gives_one_message(tmp_path, content, label, message):
    with pytest.raises(InvalidArgumentError, match=message):
        prepared(tmp_path, content, label, skip_bad_rows=True)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("later", [b"a,b\n1,2\n3,5\n", b"a,b\n1,2\n", b""])
def test_a_file_that_changes_between_passes_is_refused(tmp_path, pack, later):
    file = open_one(tmp_path, pack(b"a,b\n1,2\n3,4\n"))
    [(span, _)] = file.scan(["a"], refuse)
    write(tmp_path, pack(later))
    with file.reader() as again, pytest.raises(InvalidArgumentError, match="part0 has changed"):
        again(span, ["a"])


def test_rows_that_are_appended_between_passes_are_not_read(tmp_path):
    file = open_one(tmp_path, "a,b\n1,2\n")
    [(span, _)] = file.scan(["a"], refuse)
    write(tmp_path, "a,b\n1,2\n3,4\n")
    with file.reader() as again:
        assert again(span, ["a"]).columns["a"].to_pylist() == ["1"]
