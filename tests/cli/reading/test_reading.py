"""Delimited text in the forms that people save it in, and folders and pipes of it."""

import bz2
import gzip
import io
import lzma
import os
import tarfile
import zipfile
from pathlib import Path

import pyarrow as pa
import pytest
from input_files import as_lists, open_one, read, read_paths, write

from sparseloom import InvalidArgumentError
from sparseloom.cli.choices import FileFormat
from sparseloom.cli.reading.options import parse_decimal, parse_encoding, parse_separator
from sparseloom.cli.reading.text_table import refuse

CLEAN = "id,city,y\n9007199254740993,Zürich,1\n007,New York,0\n"
COLUMNS = {"id": ["9007199254740993", "007"], "city": ["Zürich", "New York"], "y": ["1", "0"]}


def zipped(**members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def tarred():
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("data.csv"))
    return buffer.getvalue()


SAME_TABLE = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "spaces": CLEAN.replace(",", ", "),
    "spaces and quotes": CLEAN.replace(",", ", ").replace("New York", '"New York"'),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "blank lines": "\n" + CLEAN.replace("\n", "\n\n") + "  \n",
    "no last newline": CLEAN.rstrip(),
    "title": "Clicks by city\n\n" + CLEAN,
    "padded title": "Clicks by city,,\n,,\n" + CLEAN,
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "windows-1252": CLEAN.encode("cp1252"),
    "gzip": gzip.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "zstd": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "lz4": pa.compress(CLEAN.encode(), "lz4", asbytes=True),
    "zip": zipped(**{"data.csv": CLEAN, "__MACOSX/._data.csv": ""}),
    "big-endian utf-16": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "compressed utf-16": gzip.compress(CLEAN.encode("utf-16")),
    "utf-32": CLEAN.encode("utf-32"),
    "big-endian utf-32": ("\ufeff" + CLEAN).encode("utf-32-be"),
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "comments": "# made today\n# by a, b, c and d\n" + CLEAN,
    "hive": CLEAN.replace(",", "\x01"),
    "separator after the header": CLEAN.replace("y\n", "y,\n"),
}


@pytest.mark.parametrize("form", SAME_TABLE)
def test_every_form_gives_the_same_text(tmp_path, form):
    assert read(tmp_path, SAME_TABLE[form], expected=["y"]) == COLUMNS


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ["£", "é", "±°µ½™", "“5 €”", "charset=cp1252 é"])
def test_the_encoding_does_not_depend_on_how_likely_the_text_is(tmp_path, text, encoding):
    assert read(tmp_path, f"y\n{text}\n".encode(encoding), expected=["y"]) == {"y": [text]}


def test_a_mark_may_be_followed_by_a_character_of_several_bytes(tmp_path):
    for encoding in ("utf-8-sig", "utf-16"):
        assert read(tmp_path, "😀,y\n1,2\n".encode(encoding)) == {"😀": ["1"], "y": ["2"]}


def test_quotes_protect_separators_and_line_ends(tmp_path):
    assert read(tmp_path, 'a,b\n"x,,""y""\nz",1\n') == {"a": ['x,,"y"\nz'], "b": ["1"]}


def test_bare_quotes_in_a_tab_separated_file_are_text(tmp_path):
    assert read(tmp_path, 'a\tb\n"x\t1\ny\t2\n"z\t3\n') == {
        "a": ['"x', "y", '"z'],
        "b": ["1", "2", "3"],
    }


def test_decimal_commas_do_not_pass_for_the_separator(tmp_path):
    assert read(tmp_path, "1,5;0\n2,5;1\n") == {"column1": ["1.5", "2.5"], "column2": ["0", "1"]}


@pytest.mark.parametrize("text", ["3,red\n4,blue\n", "a,red\nb,blue\nc,red\n"])
def test_a_file_without_a_header_keeps_its_first_row(tmp_path, text):
    columns = read(tmp_path, text)
    assert list(columns) == ["column1", "column2"]
    assert columns["column2"][0] == "red"


def test_an_expected_name_marks_a_header_of_numbers(tmp_path):
    assert read(tmp_path, "2023,2024,y\n5,6,a\n", expected=["y"]) == {
        "2023": ["5"],
        "2024": ["6"],
        "y": ["a"],
    }


def test_an_empty_line_is_a_row_when_there_is_one_column(tmp_path):
    assert read(tmp_path, "city\nOslo\n\nLima\n") == {"city": ["Oslo", "", "Lima"]}


def test_files_are_joined_by_column_name(tmp_path):
    assert read(tmp_path, "a,b\n1,2\n", "B;A\n4;3\n") == {"a": ["1", "3"], "b": ["2", "4"]}


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ([""], "part0 is empty"),
        (["\ufeff \r\n\n"], "part0 is empty"),
        (["a,b\n1,2\n3,4\n5,6,7\n"], "line 4: expected 2 values .* found 3"),
        (['a,b\n1,x\n2,"y\n3,z\n'], "line 3: a quote is not closed"),
        (["a,a\n1,2\n"], "two columns named 'a'"),
        (["a,b\n1,2\n", "a,c\n1,2\n"], "part1 has no column 'b'"),
        (["a,b\n1,2\n", "a,b,c\n1,2,3\n"], "part1 has 3 columns"),
        ([gzip.compress(CLEAN.encode())[:-12]], "cannot read .*part0"),
        ([b"\x89PNG\x00\x00"], "not text"),
        ([CLEAN.encode("utf-16-le")], "--encoding utf-16-le"),
        ([CLEAN.encode("utf-16")[:-1]], "cannot read .*part0"),
        ([zipped(a=CLEAN, b=CLEAN)], "holds 2 files"),
        ([zipped(**{"[Content_Types].xml": ""})], "save the sheet as CSV"),
        ([tarred()], "tar archive"),
    ],
)
def test_bad_files_are_refused(tmp_path, contents, message):
    with pytest.raises(InvalidArgumentError, match=message):
        read(tmp_path, *contents)


def test_criteo_format_checks_the_width(tmp_path):
    with pytest.raises(InvalidArgumentError, match="has 3 columns, but Criteo's format"):
        read(tmp_path, CLEAN, file_format=FileFormat.CRITEO)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (CLEAN.replace(",", ":"), {"separator": ":"}),
        (CLEAN.encode("utf-16-le"), {"encoding": "utf-16-le"}),
        (CLEAN.encode("mac-roman"), {"encoding": "mac-roman"}),
        (CLEAN.encode("utf-8-sig"), {"encoding": "utf-8-sig"}),
        ("from,to,by\nMay,June,us\n" + CLEAN, {"skip_lines": 2}),
    ],
)
def test_flags_settle_what_is_not_detected(tmp_path, content, options):
    assert read(tmp_path, content, **options) == COLUMNS


def test_flags_overrule_the_guess_about_a_header(tmp_path):
    assert read(tmp_path, "1,2\n3,4\n", header=True) == {"1": ["3"], "2": ["4"]}
    assert read(tmp_path, "a\n3\n", header=False) == {"column1": ["a", "3"]}


def test_skipping_every_line_names_the_flag(tmp_path):
    with pytest.raises(InvalidArgumentError, match="empty below --skip-lines"):
        read(tmp_path, CLEAN, skip_lines=10**12)


@pytest.mark.parametrize(
    ("parse", "good", "meaning", "bad"),
    [
        (parse_separator, "TAB", "\t", "pipe"),
        (parse_encoding, "UTF8", "utf-8", "base64"),
        (parse_decimal, "comma", ",", ";"),
    ],
)
def test_values_of_flags(parse, good, meaning, bad):
    assert parse(good) == meaning
    with pytest.raises(InvalidArgumentError, match=bad.replace("|", r"\|")):
        parse(bad)


def test_a_column_may_hold_its_own_name(tmp_path):
    columns = read(tmp_path, "from,spam\nann,spam\nbo,ham\n", expected=["spam"])
    assert columns == {"from": ["ann", "bo"], "spam": ["spam", "ham"]}


def test_semicolons_in_every_quoted_value_are_not_the_separator(tmp_path):
    columns = read(tmp_path, '1,"X11; Linux",5\n0,"iPad; iOS",6\n', expected=["column1"])
    assert columns["column2"] == ["X11; Linux", "iPad; iOS"]


def test_row_names_from_r_get_a_column(tmp_path):
    columns = read(tmp_path, '"x","y"\n"1",5,0\n"2",6,1\n"3",7,0\n', expected=["y"])
    assert columns == {"column1": ["1", "2", "3"], "x": ["5", "6", "7"], "y": ["0", "1", "0"]}


def test_only_a_full_row_of_separators_is_a_row(tmp_path):
    assert read(tmp_path, "a,b,c\n1,2,3\n,,\n,\n4,5,6\n")["a"] == ["1", "", "4"]


@pytest.mark.parametrize("wanted", [["a"], ["b"], ["a", "b"]])
@pytest.mark.parametrize("header", ["a,b", "\ufeffa,b", '\ufeff"a","b"'])
def test_joined_files_lose_their_repeated_headers(tmp_path, header, wanted):
    file = open_one(tmp_path, f"{header}\n1,b\n{header}\na,4\n", expected=["a", "b"], header=True)
    [(_, table)] = file.scan(wanted, refuse)
    assert as_lists(table) == {name: {"a": ["1", "a"], "b": ["b", "4"]}[name] for name in wanted}
    assert table.lines.tolist() == [2, 4]


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("x;z\n1,500;2,5\n", {}, "1.500"),
        ("x;z\n1.500;2,5\n", {}, "1,500"),
        ("x;z\n1.500;2.5\n", {}, "1.500"),
        ("x;z\n1.234,5;2\n", {}, "1,234.5"),
        ("x;z\n1,500;2\n", {"decimal": ","}, "1.500"),
        ("x;z\nOslo, NO;2,5\n", {}, "Oslo, NO"),
    ],
)
def test_decimal_commas_become_points(tmp_path, text, options, expected):
    assert read(tmp_path, text, **options)["x"] == [expected]


@pytest.mark.parametrize("text", ['x,z\n"1,500",1\n', "x;z\n1.500;1\n", "x\tz\n1.500\t1\n750\t1\n"])
def test_a_mark_that_may_group_thousands_needs_a_flag_or_another_file(tmp_path, text):
    file = open_one(tmp_path, text)
    with pytest.raises(InvalidArgumentError, match=r"line 2: '1.500' in 'x' .*--decimal point"):
        file.require_settled(["x"])
    file.settle_as({"x": ","})
    assert (file.decimal_marks(), file.marks.unsettled) == ({"x": ","}, {})


@pytest.mark.parametrize("text", ["x,z\n1.500,1\n750,1\n", "x\tz\n1.500\t1\n2.250\t1\n0\t1\n"])
def test_three_decimals_alone_raise_no_doubt(tmp_path, text):
    assert open_one(tmp_path, text).marks.unsettled == {}


def test_a_folder_stands_for_its_parts_less_markers_and_empty_ones(tmp_path):
    (folder := tmp_path / "export" / "day=1").mkdir(parents=True)
    empty = [b"", "a,b\n", gzip.compress(b""), bz2.compress(b""), lzma.compress(b"")]
    write(folder, "a,b\n1,2\n", *empty, gzip.compress(b"b,a\n4,3\n"), "5,6\n")
    (folder / "_SUCCESS").write_text("done")
    (folder / ".part0.crc").write_bytes(b"crc\0")
    columns = {"a": ["1", "3", "5"], "b": ["2", "4", "6"], "day": ["1"] * 3}
    assert read_paths([folder.parent], tmp_path) == columns


@pytest.mark.parametrize(("name", "message"), [("", "holds no files"), ("gone", "No such file")])
def test_nothing_to_read(tmp_path, name, message):
    with pytest.raises(InvalidArgumentError, match=message):
        read_paths([tmp_path / name], tmp_path)


@pytest.mark.parametrize("form", ["clean", "gzip", "zip", "utf-16"])
def test_a_pipe_is_read_like_a_file(tmp_path, form):
    content, (source, sink) = SAME_TABLE[form], os.pipe()
    with open(source, "rb"):
        with open(sink, "wb") as pipe:
            pipe.write(content if isinstance(content, bytes) else content.encode())
        assert read_paths([Path(f"/dev/fd/{source}")], tmp_path) == COLUMNS


@pytest.mark.parametrize("title", ["Report\n", "Report,,\n,,\n", "Report\n\nMay\n"])
def test_a_title_above_numbers_needs_no_header(tmp_path, title):
    assert read(tmp_path, title + "1,a,0\n2,b,1\n3,a,1\n")["column1"] == ["1", "2", "3"]


@pytest.mark.parametrize(("first", "below"), [("ann", "bo"), ("7", "8"), ("NA", "8")])
def test_a_sparse_first_row_is_no_title(tmp_path, first, below):
    columns = read(tmp_path, f"{first},,\n{below},a,0\n{below},a,1\n")
    assert columns["column1"] == [first, below, below]


def test_criteo_rows_may_end_with_a_separator(tmp_path):
    row = "\t".join(map(str, range(1, 41)))
    columns = read(tmp_path, f"{row}\t\n" * 2, file_format=FileFormat.CRITEO)
    assert (len(columns), columns["label"], columns["C26"]) == (40, ["1", "1"], ["40", "40"])
    with pytest.raises(InvalidArgumentError, match="has 41 columns"):
        read(tmp_path, f"{row}\tx\n" * 2, file_format=FileFormat.CRITEO)
    with pytest.raises(InvalidArgumentError, match="pass --format criteo"):
        open_one(tmp_path, f"{row}\n" * 2).resolve("label")
