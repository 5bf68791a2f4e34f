"""Parquet files give the ids that the same data gives as CSV."""

import csv
import gzip
import io
import random
import uuid
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from input_files import as_lists, open_one, prepared, read, write

from sparseloom import InvalidArgumentError
from sparseloom.cli.columns.categories import category_ids
from sparseloom.cli.columns.lists import list_ids
from sparseloom.cli.data.dataset import TRAIN, VALID, ExampleReader
from sparseloom.cli.reading.formats import parquet
from sparseloom.cli.reading.text_table import refuse

MOMENT = datetime(2024, 1, 31, 9, 30)
UUID = uuid.UUID(int=2**127 + 5)


def as_parquet(columns, **options):
    pq.write_table(pa.table(columns), buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def as_csv(columns):
    rows = zip(*columns.values(), strict=True)
    csv.writer(buffer := io.StringIO()).writerows([list(columns), *rows])
    return buffer.getvalue()


def ids_in(folder, content, to_ids):
    return to_ids(pa.array(read(folder, content, expected=["x"])["x"], pa.large_string())).tolist()


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        (pa.int8(), [7, -128]),
        (pa.int64(), [2**63 - 1, 2**63 - 2, -(2**63)]),
        (pa.uint64(), [2**64 - 1, 2**64 - 2]),
        (pa.float64(), [7.0, 0.1, 1e15, 1e16, 2.0**53, 1e22, float("inf")]),
        (pa.float32(), [7.0, 0.1]),
        (pa.float16(), list(np.float16([7.0, 0.5]))),
        (pa.decimal128(38, 10), [Decimal(7), Decimal(0), Decimal("1E-10"), Decimal(10**25 + 1)]),
        (pa.bool_(), [True, False]),
        (pa.string(), ["007", " Zürich ", "NA"]),
        (pa.large_string(), ["a", "b"]),
        (pa.string_view(), ["a", "b"]),
        (pa.binary(), ["a", "é"]),
        (pa.dictionary(pa.int8(), pa.string()), ["a", "b"]),
        (pa.date32(), [date(2024, 1, 31)]),
        (pa.time64("us"), [time(9, 30), time(9, 30, 0, 500)]),
        (pa.timestamp("ns"), [MOMENT, MOMENT.replace(microsecond=5000), MOMENT.replace(hour=0)]),
        (pa.timestamp("ms", "UTC"), [MOMENT.replace(tzinfo=UTC)]),
        (pa.timestamp("us", "+01:00"), [MOMENT.replace(tzinfo=timezone(timedelta(hours=1)))]),
        (pa.null(), []),
    ],
    ids=lambda each: str(each) if isinstance(each, pa.DataType) else "",
)
def test_every_type_gives_the_ids_of_its_csv(tmp_path, kind, values):
    values, other = [*values, None], [0] * (len(values) + 1)
    try:
        content = as_parquet({"x": pa.array(values, kind), "y": other})
    except pa.ArrowNotImplementedError:
        pytest.skip(f"pyarrow {pa.__version__} cannot write {kind}")
    ids = ids_in(tmp_path, content, category_ids)
    assert ids == ids_in(tmp_path, as_csv({"x": values, "y": other}), category_ids)
    assert len(set(ids)) == len(values)


def uuids_in_arrows_type():
    mark = {"ARROW:extension:name": "arrow.uuid", "ARROW:extension:metadata": ""}
    field = pa.field("x", pa.binary(16), metadata=mark)
    schema = pa.schema([field, ("list", pa.list_(field))])
    return as_parquet(pa.table([[UUID.bytes, None], [[UUID.bytes] * 2, []]], schema=schema))


# The file holds the same in Parquet's own type, which older versions of pyarrow cannot write.
@pytest.mark.parametrize(
    "content", [uuids_in_arrows_type, Path(__file__).with_name("uuids.parquet").read_bytes]
)
def test_uuids_are_spelled_as_in_csv(tmp_path, content):
    assert read(tmp_path, content()) == {"x": [str(UUID), ""], "list": [f"{UUID}|{UUID}", ""]}


def test_integers_that_became_floats_keep_their_ids(tmp_path):
    floats = as_parquet({"x": [7.0, 1e15, float("nan")], "y": [0, 0, 0]})
    integers = as_csv({"x": [7, 10**15, None], "y": [0, 0, 0]})
    assert ids_in(tmp_path, floats, category_ids) == ids_in(tmp_path, integers, category_ids)


@pytest.mark.parametrize(
    ("kind", "values", "joined"),
    [
        (pa.list_(pa.string()), [["a", "b"], [], None, ["c", None]], ["a|b", "", "", "c"]),
        (pa.large_list(pa.int64()), [[2**63 - 1, 1], [2]], [f"{2**63 - 1}|1", "2"]),
        (pa.list_(pa.float64(), 2), [[1.0, 2.5], [3.0, 4.0]], ["1|2.5", "3|4"]),
    ],
)
def test_lists_give_the_bags_of_their_csv(tmp_path, kind, values, joined):
    other = [0] * len(values)
    bags = ids_in(tmp_path, as_parquet({"x": pa.array(values, kind), "y": other}), list_ids)
    assert bags == ids_in(tmp_path, as_csv({"x": joined, "y": other}), list_ids)


def test_training_sees_the_same_examples_as_from_csv(tmp_path):
    rng = random.Random(0)
    columns = {
        "user_id": [2**62 + rng.randrange(9) for _ in range(200)],
        "price": [rng.choice([None, rng.lognormvariate(0, 9)]) for _ in range(200)],
        "tags": [rng.sample("abcd", rng.randrange(3)) for _ in range(200)],
        "y": [rng.random() < 0.5 for _ in range(200)],
    }

    def examples(content):
        dataset = prepared(tmp_path, content).dataset
        with ExampleReader(dataset, TRAIN) as reader:
            rows = dataset.rows(TRAIN)
            [found] = reader.pieces(dataset.blocks, [rows], range(rows))
        ids = [each.tolist() for each in found.inputs.ids_by_feature()]
        return dataset.features, ids, found.labels.tolist(), dataset.rows(VALID)

    assert examples(as_parquet(columns)) == examples(as_csv(columns))


def test_blocks_of_several_row_groups_are_read_again_in_any_order(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "BLOCK_VALUES", 1)
    columns = {"n": range(2000), "a.b": [[n] * (n % 3) for n in range(2000)], "z": [0] * 2000}
    file = open_one(tmp_path, as_parquet(columns, row_group_size=700))
    blocks = list(file.scan(["n", "a.b"], refuse))
    assert len(blocks) == 9
    assert [n for _, table in blocks for n in as_lists(table)["n"]] == list(map(str, range(2000)))
    assert blocks[3][1].place(0).endswith("part0, row 701")
    with file.reader() as again:
        for span, table in random.Random(0).choices(blocks, k=30):
            assert as_lists(again(span, ["n", "a.b"])) == as_lists(table)


def test_nested_columns_are_left_out_and_lists_of_one_are_lists(tmp_path):
    columns = {
        "record": [{"a": 1}, {"a": 2}] * 10,
        "grid": [[[1]], [[2]]] * 10,
        "pairs": pa.array([[("a", 1)], []] * 10, pa.map_(pa.string(), pa.int64())),
        "tags": [[1], [2]] * 10,
        "y": [0, 1] * 10,
    }
    result = prepared(tmp_path, as_parquet(columns))
    assert [(each.column, each.role) for each in result.dataset.features] == [("tags", "list")]
    assert result.roles[0].reason == "holds struct<a: int64>"


def test_the_index_that_pandas_adds_is_no_column(tmp_path):
    shuffled = as_parquet({"x": [1], "__index_level_0__": [90]})
    assert read(tmp_path, shuffled, as_parquet({"x": [2]})) == {"x": ["1", "2"]}


@pytest.mark.parametrize("compression", ["none", "snappy", "gzip", "zstd"])
def test_compressed_inside_or_outside_and_mixed_with_csv(tmp_path, compression):
    content = as_parquet({"x": [1], "y": ["a"]}, compression=compression)
    columns = read(tmp_path, content, gzip.compress(content), "Y,X\nb,2\n")
    assert columns == {"x": ["1", "1", "2"], "y": ["a", "a", "b"]}


def test_text_that_starts_like_parquet_is_text(tmp_path):
    assert read(tmp_path, "PAR1,PAR2\n1,2\n") == {"PAR1": ["1"], "PAR2": ["2"]}


def test_a_file_without_rows(tmp_path):
    empty = as_parquet({"x": pa.array([], pa.int64()), "y": pa.array([], pa.int64())})
    assert read(tmp_path, empty, as_parquet({"x": [1], "y": [0]})) == {"x": ["1"], "y": ["0"]}
    with pytest.raises(InvalidArgumentError, match="no rows"):
        prepared(tmp_path, empty)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-20],
        lambda data: data[:5] + b"\xff" * 40 + data[45:],
        lambda data: data[:-60] + b"\xff" * 52 + data[-8:],
    ],
)
def test_a_damaged_file_is_named(tmp_path, damage):
    with pytest.raises(InvalidArgumentError, match=r"cannot read .*part0"):
        read(tmp_path, damage(as_parquet({"x": range(100)})))


def test_a_page_that_fails_its_checksum_is_not_read_as_other_values(tmp_path):
    options = {"compression": "none", "use_dictionary": False, "write_page_checksum": True}
    content = as_parquet({"x": ["a", "middle", "z"]}, **options)
    with pytest.raises(InvalidArgumentError, match=r"cannot read .*part0.*checksum"):
        read(tmp_path, content.replace(b"middle", b"muddle"))


def test_a_file_that_changes_between_passes_is_refused(tmp_path):
    file = open_one(tmp_path, as_parquet({"x": [1, 2]}))
    [(span, _)] = file.scan(["x"], refuse)
    write(tmp_path, as_parquet({"x": [1, 3]}))
    with file.reader() as again, pytest.raises(InvalidArgumentError, match="part0 has changed"):
        again(span, ["x"])
