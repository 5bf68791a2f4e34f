"""Numbers, labels, roles and ids: what becomes of a column of text."""

import csv
import io

import numpy as np
import pyarrow as pa
import pytest
from input_files import prepared

import sparseloom as sl
from sparseloom.cli.columns import sample
from sparseloom.cli.columns.categories import category_ids
from sparseloom.cli.columns.features import MISSING_BUCKET, NumericFeature, bucket_edges
from sparseloom.cli.columns.labels import NULL_WORD, POSITIVE, LabelCensus, LabelRule
from sparseloom.cli.columns.lists import list_ids
from sparseloom.cli.columns.numbers import parse_numbers
from sparseloom.cli.reading.text_table import TextTable, refuse

NAN = float("nan")


def text(values):
    return pa.array([str(value) for value in values], pa.large_string())


def table_of(first_line=2, **columns):
    lines = first_line + np.arange(len(next(iter(columns.values()))))
    return TextTable({name: text(values) for name, values in columns.items()}, lines, "data, line")


@pytest.fixture
def roles_of(tmp_path):
    def roles_of(values, name="x", labels=None, notes=None, **overrides):
        rows = np.arange(len(values))
        labels = rows % 2 if labels is None else labels
        lines = [(name, "other", "y"), *zip(values, rows % 3, labels, strict=True)]
        csv.writer(content := io.StringIO()).writerows(lines)
        role = prepared(tmp_path, content.getvalue(), notes=notes, overrides=overrides).roles[0]
        return [feature.role for feature in role.features]

    return roles_of


def labels_of(values, **options):
    census = LabelCensus(LabelRule("y", **options), "data")
    kinds, bad_rows = census.add(table_of(y=values))
    for row in bad_rows:
        refuse(row)
    census.require_variety(census.null_words_are_negative)
    return np.where(kinds < NULL_WORD + census.null_words_are_negative, kinds == POSITIVE, NAN)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["1", "-2.5", "+3", "1e3", ".5", "-inf"], [1, -2.5, 3, 1000, 0.5, -np.inf]),
        (["", "NA", "?", "null", "7"], [NAN, NAN, NAN, NAN, 7]),
        (["1,5", "2,25", "1.234,5", "3"], [1.5, 2.25, 1234.5, 3]),
        (["$1,200", "1'200.5", "1\xa0200 €", "12,34,567"], [1200, 1200.5, 1200, 1234567]),
        (["(5)", "5-", "\u22125", "-$5", "$-5", "5.-"], [-5, -5, -5, -5, -5, 5]),
        (["7%", "-0.5 %", "1e2%", "\uff11\uff12", "#N/A"], [0.07, -0.005, 1, 12, NAN]),
        ([*range(40), "n/a"], [*range(40), NAN]),
    ],
)
def test_numbers(values, expected):
    numbers = parse_numbers(text(values))
    np.testing.assert_array_equal(numbers.values, expected)
    assert not numbers.unreadable.any()


def test_ids_beyond_a_floats_precision_stay_distinct():
    spellings = [str(2**63 - 1), str(2**63 - 2), "007", "7"]
    ids = category_ids(text([*spellings, "7.0"])).tolist()
    assert ids[:4] == sl.hash_ids(spellings).tolist()
    assert len(set(ids)) == 4
    assert ids[4] == ids[3]


def test_buckets_are_even_for_a_heavy_tail():
    values = np.random.default_rng(0).lognormal(0, 5, 1001)
    counts = np.bincount(NumericFeature("x", bucket_edges(values)).buckets(values))
    assert len(counts) == 10
    assert set(counts) == {100, 101}


def test_a_very_common_value_takes_only_one_bucket():
    edges = bucket_edges(np.concatenate([np.zeros(910), np.arange(1.0, 92.0)]))
    assert edges[0] == 1
    assert len(edges) == 9


def test_missing_and_extreme_numbers_have_buckets():
    buckets = NumericFeature("x", (0.0, 10.0)).buckets(np.array([-np.inf, 0, 9.9, 1e300, NAN]))
    assert buckets.tolist() == [0, 1, 1, 2, MISSING_BUCKET]


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("price", [1.5, 2, "", 40], ["numeric"]),
        ("paid", [1, 2, 3, 4], ["numeric"]),
        ("price", [*range(30), "unknown"], ["numeric"]),
        ("city", ["Oslo", "Lima", "3"], ["categorical"]),
        ("userId", [1, 2, 3], ["categorical"]),
        ("ITEM_ID", [1, 2, ""], ["categorical"]),
        ("x", ["01067", "10115"], ["categorical"]),
        ("x", [2**62, 2**62 + 1], ["categorical"]),
        ("x", ["same"], []),
        ("x", [7, "7.0"], []),
        ("price", ["$5", "$6"], ["numeric"]),
        ("created_at", [2**60, 2**60 + 10**9], ["time"]),
        ("zip", [10115, 80331], ["categorical"]),
        ("tags", ["a|b", "a", ""], ["list"]),
        ("tags", ["['a', 'b']", "[]"], ["list"]),
    ],
)
def test_inferred_roles(roles_of, name, values, expected):
    assert roles_of(values * 10, name) == expected


def test_a_column_that_is_unique_per_row_is_left_out_unless_asked_for(roles_of):
    values = [f"row{index}" for index in range(50)]
    assert roles_of(values) == []
    assert roles_of(values, categorical=["x"]) == ["categorical"]


def test_an_unnamed_integer_id_is_told_from_a_quantity_by_its_labels(roles_of):
    rng = np.random.default_rng(0)
    values, chance = rng.integers(200, size=4000), rng.random(4000)
    assert roles_of(values, labels=chance < rng.random(200)[values]) == ["numeric", "categorical"]
    assert roles_of(values, labels=chance < values / 200) == ["numeric"]


@pytest.mark.parametrize(
    ("values", "overrides", "message"),
    [
        (["1,200", "350"], {}, "'1,200' in 'x' .*--decimal point"),
        ([1, 2], {"lists": ["otter"]}, "Did you mean 'other'"),
        (["a", "b"], {"numeric": ["x"]}, "cannot be numeric"),
        ([1, 2], {"numeric": ["x"], "drop": ["x"]}, "both --drop and --numeric"),
        ([1, 2], {"categorical": ["y"]}, "both --label and --categorical"),
        ([1, 2], {"drop": ["x", "other"]}, "no column to learn from"),
    ],
)
def test_unclear_roles_are_refused(roles_of, values, overrides, message):
    with pytest.raises(sl.InvalidArgumentError, match=message):
        roles_of(values * 10, **overrides)


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        (["1", "0", "1.0", ""], {}, [1, 0, 1, NAN]),
        (["+1", "-1"], {}, [1, 0]),
        (["1.000000000000000000e+00", "0E+00"], {}, [1, 0]),
        (["None", "mild", ""], {"positive": "none"}, [1, 0, NAN]),
        ([2**62, 2**62 + 1], {"positive": str(2**62)}, [1, 0]),
        (["Yes", "NO", "true", "False"], {}, [1, 0, 1, 0]),
        (["cat", "dog", "fox", "NA"], {"positive": "dog"}, [0, 1, 0, NAN]),
        (["fraud", "none", ""], {"positive": "fraud"}, [1, 0, NAN]),
        (["2.0", "3"], {"positive": "2"}, [1, 0]),
        (["3.5", "4", "5", "?"], {"threshold": 4}, [0, 1, 1, NAN]),
    ],
)
def test_labels(values, options, expected):
    labels = labels_of(values, **options)
    np.testing.assert_array_equal(labels, expected)


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        (["cat", "dog"], {}, "'cat', 'dog'. Pass --positive"),
        (["-1", "0", "1"], {}, "cannot tell which values"),
        (["1", "1"], {}, "only one class"),
        (["", ""], {}, "'y' is empty in every row"),
        (["1", "0", "1e1"], {}, "line 4: y is '1e1', which is neither yes nor no"),
        (["cat", "dog"], {"positive": "dgo"}, "holds for no labelled row.*'cat', 'dog'"),
        (["1", "high"], {"threshold": 1}, "line 3: --threshold needs numbers"),
    ],
)
def test_unclear_labels_are_refused(values, options, message):
    with pytest.raises(sl.InvalidArgumentError, match=message):
        labels_of(values, **options)


@pytest.mark.parametrize("last", ["7", ""])
def test_numbers_are_read_from_their_own_part_of_a_shared_buffer(last, monkeypatch):
    # Or it would make up for any garbage that does not happen to be digits.
    monkeypatch.delattr("sparseloom.cli.columns.numbers._parse_spellings")
    numbers = parse_numbers(text(["9999", "9999", "9", "8.62", "2.12", last])[3:])
    np.testing.assert_array_equal(numbers.values, [8.62, 2.12, float(last or "nan")])


def test_other_text_is_unreadable_not_a_number():
    numbers = parse_numbers(text(["about 5", "1.2.3", "18-25", "2024-01-31", "0x10", "1,2,3", "$"]))
    assert numbers.unreadable.all()
    assert np.isnan(numbers.values).all()


@pytest.mark.parametrize(
    "spellings",
    [
        ["7", "7.0", "7.000", "7e+00", "7.000000000000000000e+00"],
        ["10000000", "1e+07", "1.0E7", "10,000,000", "10,000,000.00"],
        ["0", "0.0", "0E-10", "0.000e+00"],
        ["2.5", "2.500000e+00"],
        ["", "NULL", "NaN", r"\N", "#N/A"],
        ["true", "True", "TRUE"],
        ["São Paulo", "Sa\u0303o Paulo", "São\xa0Paulo"],
        ["2024-01-31", "2024-01-31T00:00:00Z", "2024-01-31 00:00:00.000"],
        ["2024-01-31 09:30:00.5", "2024-01-31T09:30:00.500+00:00"],
        ["2024-01-31 09:30:00+01:00", "2024-01-31T09:30:00.000+0100"],
        ["09:30:00", "09:30:00.000000"],
    ],
)
def test_spellings_of_one_value_get_the_id_of_the_first(spellings):
    assert set(category_ids(text(spellings)).tolist()) == set(sl.hash_ids(spellings[:1]).tolist())


def test_values_that_only_look_alike_keep_their_own_ids():
    spellings = ["", "NA", "None", "1e5", "100000", "1.10", "1.1", "oslo", "Oslo"]
    assert category_ids(text(spellings)).tolist() == sl.hash_ids(spellings).tolist()


@pytest.mark.parametrize(
    ("items", "spellings"),
    [
        (["a", "b c"], ["a|b c", "a | b c||", "['a', 'b c']", '["a","b c"]', "['a'\n 'b c']"]),
        (["a", "b c"], ["[a, b c]"]),
        (["1", "20"], ["1|20.0", "[1, 20]", "[ 1 20]"]),
        (["it's", "a, b"], ["""["it's", 'a, b']"""]),
        ([], ["", "[]", "|", "NULL"]),
    ],
)
def test_lists(items, spellings):
    expected = category_ids(text(items)).tolist()
    assert list_ids(text(spellings)).to_pylist() == [expected] * len(spellings)


def test_row_numbers_are_left_out_but_amounts_that_never_repeat_are_not(roles_of):
    notes = []
    assert roles_of(range(100), notes=notes) == []
    assert "--categorical x" in notes[0]
    assert roles_of([n**3 for n in range(100)]) == ["numeric"]


def test_words_among_numbers_get_a_note(roles_of):
    notes = []
    assert roles_of([*range(30), "unknown"] * 10, notes=notes) == ["numeric"]
    assert "not numbers, such as 'unknown'" in notes[0]


@pytest.mark.parametrize("times", [1, 2, 10])
def test_repeats_are_seen_however_far_apart(times):
    repeats = sample.Repeats()
    for block in np.array_split(np.tile(np.arange(30_000), times), 7):
        repeats.add(pa.array(block).cast(pa.large_string()))
    assert repeats.distinct_share == 1 / times


def test_ids_that_repeat_only_outside_the_sample_are_kept(roles_of, monkeypatch):
    monkeypatch.setattr(sample, "MOST_BYTES", 3_000)
    assert roles_of([f"u{n % 20_000}" for n in range(40_000)]) == ["categorical"]
    assert roles_of([f"u{n}" for n in range(40_000)]) == []


@pytest.mark.parametrize(("limit", "value"), [("MOST_VALUES", 8_000), ("MOST_BYTES", 13_000)])
def test_the_sample_is_bounded_even_and_seeded(monkeypatch, limit, value):
    monkeypatch.setattr(sample, limit, value)

    def kept(seed):
        rows = sample.RowSample(["x"], seed)
        for start in range(0, 40_000, 2_000):
            values = np.arange(start, start + 2_000)
            rows.add(
                table_of(start, x=values), (values % 3).astype(np.int8), np.arange(0, 2_000, 2)
            )
        values = rows.text("x").cast(pa.int64()).to_numpy()
        assert rows.rows_seen == 20_000
        assert rows.kinds().tolist() == (values % 3).tolist()
        assert [line for part in rows.parts for line in part.table.lines] == values.tolist()
        return values

    values = kept(0)
    assert 400 < len(values) <= 1_000
    assert not (values % 2).any()
    assert np.histogram(values, 4, (0, 40_000))[0].min() > len(values) / 5
    assert values.tolist() == kept(0).tolist() != kept(1).tolist()


@pytest.mark.parametrize(("last", "count"), [("Total,,99", 1), ("Total,99,", 0), ("a,1,5", 0)])
def test_a_row_of_totals_that_has_a_label_gets_a_note(tmp_path, last, count):
    notes, rows = [], "".join(f"{'ab'[n % 2]},{n % 3},{n % 5}\n" for n in range(30))
    prepared(tmp_path, f"shop,x,y\n{rows}{last}\n", LabelRule("y", threshold=3), notes)
    assert sum("line 32 looks like a row of totals" in note for note in notes) == count
