"""Columns that are named by a flag, with a type, or by a folder."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from input_files import prepared, read, read_paths, write

from sparseloom import InvalidArgumentError

NAMES = ("user", "title", "y")
COLUMNS = {"user": ["1", "2"], "title": ["Up", "Alien: 3"], "y": ["1", "0"]}


@pytest.mark.parametrize(
    ("content", "separator"),
    [
        ("1::Up::1\n2::Alien: 3::0\n", None),
        ("\ufeff1::Up::1\r\n\r\n2 :: Alien: 3 :: 0", None),
        ('"1"::"Up"::1\n2::"Alien: 3"::0\n', None),
        ("user::title::y\n1::Up::1\n2::Alien: 3::0\n", None),
        ("y,user,title\n1,1,Up\n0,2,Alien: 3\n", None),
        ("who,what,liked\n1,Up,1\n2,Alien: 3,0\n", None),
        ("1~|~Up~|~1\n2~|~Alien: 3~|~0\n", "~|~"),
        ("1§Up§1\n2§Alien: 3§0\n", "§"),
        ("1§Up§1\n2§Alien: 3§0\n".encode("cp1252"), "§"),
        ('1 Up 1\n2 "Alien: 3" 0\n', None),
    ],
)
def test_any_separator_with_names_from_the_flag(tmp_path, content, separator):
    assert read(tmp_path, content, names=NAMES, separator=separator) == COLUMNS


def test_colons_win_over_a_mark_that_every_row_has_too(tmp_path):
    assert read(tmp_path, "1::a|b::0\n2::c|d::1\n", names=NAMES)["title"] == ["a|b", "c|d"]
    assert read(tmp_path, "fe80::1,a,0\nfe80::2,b,1\n", names=NAMES)["title"] == ["a", "b"]


def test_a_long_separator_stays_inside_quotes_and_shows_in_messages(tmp_path, small_blocks):
    rows = '1::"a::b"::\n' * 300
    assert read(tmp_path, rows, names=NAMES)["title"] == ["a::b"] * 300
    message = "line 301: expected 3 values separated by '::' but found 2: '1::a'"
    with pytest.raises(InvalidArgumentError, match=message):
        read(tmp_path, rows + "1::a\n", names=NAMES)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1,2\n3,4\n", "--names gives 3 names, but .* has 2 columns"),
        ("title,user,z\nUp,1,1\n", "some of these names in other places"),
        ('{"user": 1}\n', "has names of its own"),
    ],
)
def test_names_that_do_not_fit_are_refused(tmp_path, content, message):
    with pytest.raises(InvalidArgumentError, match=message):
        read(tmp_path, content, names=NAMES)


def test_a_type_gives_the_role_and_flags_take_either_name(tmp_path):
    header = "WHO:TOKEN\tzip:float\tgenres:token_seq\tw:float_seq\tx:float\tv:token\ty:float\n"
    rows = "".join(f"{n % 7}\t0{n % 3}\ta,b c{n % 2}\t1 2\t{n}\tv\t{n % 2}\n" for n in range(40))
    overrides = {"categorical": ["x"], "drop": ["v:token"]}
    roles = prepared(tmp_path, header + rows, "Y", overrides=overrides).roles
    assert [[each.role for each in role.features] for role in roles] == [
        ["categorical"],
        ["numeric"],
        ["list"],
        [],
        ["categorical"],
        [],
    ]
    assert roles[2].features[0].separator == " "


def test_partitions_are_columns(tmp_path):
    sites = ["a/b", "São Paulo", None, "007"]
    table = pa.table({"n": [1, 2, 3, 4], "site": sites, "_day": [5, 5, 6, 6]})
    pq.write_to_dataset(table, tmp_path / "t", partition_cols=["_day", "site"])
    expected = [("1", "5", "a/b"), ("2", "5", "São Paulo"), ("3", "6", ""), ("4", "6", "007")]
    for paths in ([tmp_path / "t"], list(tmp_path.glob("t/*/*/*.parquet"))):
        columns = read_paths(paths, tmp_path)
        assert list(columns) == ["n", "_day", "site"]
        assert sorted(zip(*columns.values(), strict=True)) == expected


def test_a_partition_may_be_a_real_column_elsewhere_or_absent(tmp_path):
    for name, text in {"s=a/1": "n\n1\n", "s=b/1": "n,s\n2,own\n", "z": "n\n3\n"}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert read_paths([tmp_path], tmp_path) == {"n": ["1", "2", "3"], "s": ["a", "own", ""]}


def test_partitions_are_learnt_from_predicted_with_and_may_be_the_label(run, train, tmp_path):
    table = pa.table({"site": ["a", "b"] * 50, "n": list("xyzw") * 25, "y": [1, 0] * 50})
    pq.write_to_dataset(table, data := tmp_path / "t", partition_cols=["site", "y"])
    assert train(data, "--label=y", "--drop=n", "--epochs=1")["auc"] == 1
    lines = run("predict", tmp_path / "model", data, "--keep=site").out.split()[1:]
    assert {(line[0], round(float(line[2:]))) for line in lines} == {("a", 1), ("b", 0)}
    flat, without = write(tmp_path, "n,site\nx,a\n", "n,y\nx,1\n")
    assert run("predict", tmp_path / "model", flat).out.split()[1] == lines[0][2:]
    outcome = run("predict", tmp_path / "model", without)
    assert outcome.code == 0 and "from folders named like site=...; read as missing" in outcome.err


def test_a_delta_table_gets_a_note(run, clicks_file, tmp_path):
    (tmp_path / "t/_delta_log").mkdir(parents=True)
    (tmp_path / "t/part").write_bytes(clicks_file.read_bytes())
    outcome = run("train", tmp_path / "t", "--label=none", "--out", tmp_path / "model")
    assert "is a Delta Lake table, whose log is not read" in outcome.err
