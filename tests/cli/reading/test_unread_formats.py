import gzip
import io
import json
import pickle
import sqlite3
from contextlib import closing

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.orc
import pytest
from input_files import open_one, read

from sparseloom import InvalidArgumentError
from sparseloom.cli.choices import FileFormat

ROWS = [{"a": 1, "y": 0}, {"a": 2, "y": 1}]
ARFF = "% credit\n@relation r\n@attribute a numeric\n@attribute y {0,1}\n@data\n1,0\n2,1\n"


def written(write):
    write(buffer := io.BytesIO())
    return buffer.getvalue()


def database():
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.execute("create table t (a)")
        return connection.serialize()


FORMATS = [
    ("an ORC file", written(lambda to: pyarrow.orc.write_table(pa.Table.from_pylist(ROWS), to))),
    ("Feather", written(lambda to: pyarrow.feather.write_feather(pa.Table.from_pylist(ROWS), to))),
    ("a NumPy array", written(lambda to: np.save(to, np.ones(3)))),
    ("NumPy's or torch's arrays", written(lambda to: np.savez(to, a=np.ones(3)))),
    ("a pickle", gzip.compress(pickle.dumps(ROWS))),
    ("an SQLite database", database()),
    ("an Avro file", b"Obj\x01\x04\x16avro.schema"),
    ("a TFRecord file", (20).to_bytes(8, "little") + b"crc!\x0a\x12"),
    ("one JSON document", json.dumps(ROWS)),
    ("one JSON document", json.dumps({"rows": ROWS}, indent=2)),
    ("one JSON document", json.dumps({"a": {"0": 1, "1": 2}, "y": {"0": 0, "1": 1}})),
    ("one JSON document", json.dumps({"columns": ["a", "y"], "data": [[1, 0], [2, 1]]})),
    ("a web page", "\n<!DOCTYPE html>\n<title>Sign in</title>"),
    ("XML", '<?xml version="1.0"?>\n<rows/>'),
    ("a Git LFS pointer", "version https://git-lfs.github.com/spec/v1\noid sha256:4d\nsize 1\n"),
    ("ARFF", ARFF),
    ("Vowpal Wabbit", "1 |user a b:0.5 |item c\n-1 |user d |item e\n"),
]


@pytest.mark.parametrize(("name", "content"), FORMATS, ids=[name for name, _ in FORMATS])
def test_a_format_that_is_not_read_is_named(tmp_path, name, content):
    with pytest.raises(InvalidArgumentError, match=f"cannot read .*part0: it .*{name}"):
        open_one(tmp_path, content, ["y"], is_for_training=True)


def test_text_that_only_starts_alike_is_read(tmp_path):
    for header in ("ORCID", "X", "Object", "[a]", "{a}", "<b>", "€"):
        content = f"{header},y\n1,0\n".encode("cp1252")
        assert read(tmp_path, content, expected=["y"]) == {header: ["1"], "y": ["0"]}
    options = {"file_format": FileFormat.CSV, "skip_lines": 5, "names": ("a", "y")}
    assert read(tmp_path, ARFF, **options) == {"a": ["1", "2"], "y": ["0", "1"]}
