"""The reader's compiled shortcuts, against the general code that they stand in for."""

import random

import numpy as np
import pyarrow as pa
import pytest

from sparseloom.cli.columns.categories import category_ids
from sparseloom.cli.columns.features import MISSING_BUCKET, NumericFeature
from sparseloom.cli.columns.numbers import parse_numbers
from sparseloom.cli.reading.formats.delimited import cut_columns
from sparseloom.cli.reading.formats.sniffing import Layout
from sparseloom.cli.reading.kernels.rows import DOUBTED_QUOTES


@pytest.mark.parametrize("width", [1, 2, 7])
def test_rows_without_quotes_are_cut_at_every_separator(width):
    rng, layout = random.Random(width), Layout(";", DOUBTED_QUOTES, width, None, 0)
    for count in range(1, 110):
        sizes = [rng.choices([0, 1, 7, 8, 9, 30], k=width) for _ in range(count)]
        rows = [["".join(rng.choices("abc,dé", k=size)) for size in row] for row in sizes]
        positions = sorted(rng.sample(range(width), rng.randint(1, width)))
        text = "".join(";".join(row) + "\n" for row in rows).encode()
        for position, column in zip(positions, cut_columns(text, layout, positions), strict=True):
            column.validate(full=True)
            assert column.to_pylist() == [row[position] for row in rows]


@pytest.mark.parametrize("count", [0, 1, 2, 3, 8, 127])
def test_buckets_are_those_of_searchsorted(count):
    edges = np.arange(count, dtype=np.float64)
    values = np.array([-np.inf, *np.arange(-1, count + 1, 0.5), np.inf, np.nan])
    buckets = NumericFeature("x", tuple(edges)).buckets(values).tolist()
    assert buckets == [*np.searchsorted(edges, values[:-1], side="right"), MISSING_BUCKET]


@pytest.mark.parametrize("kind", [pa.string(), pa.large_string()])
@pytest.mark.parametrize("last", ["007", "9" * 15, "9" * 25, "-" + "9" * 19, "1.5", "1e3"])
def test_integers_are_those_of_float(kind, last):
    numbers = parse_numbers(pa.array(["skipped", "0", "-12", "", last], kind)[1:])
    np.testing.assert_array_equal(numbers.values, [0, -12, np.nan, float(last)])


@pytest.mark.parametrize(("value", "is_unreadable"), [("-", False), ("1:", True), ("/1", True)])
def test_near_integers_are_no_numbers(value, is_unreadable):
    numbers = parse_numbers(pa.array([value]))
    assert np.isnan(numbers.values[0])
    assert numbers.unreadable.tolist() == [is_unreadable]


@pytest.mark.parametrize("neighbour", ["0a1b2c3d", "a b"])
def test_a_categorys_id_does_not_depend_on_its_neighbours(neighbour):
    ids = category_ids(pa.array(["7.0", neighbour, "NULL", "True", "nan"])[1:])
    assert ids[1:].tolist() == category_ids(pa.array(["", "true", ""])).tolist()
