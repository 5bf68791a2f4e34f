import numpy as np
import pytest
from input_files import prepared, write

from sparseloom import hash_ids
from sparseloom.cli.data.batches import whole_windows
from sparseloom.cli.data.dataset import ALL

RNG = np.random.default_rng(0)
LISTS = [[str(x) for x in RNG.choice(30, RNG.integers(1, 7), False) + 90] for _ in range(400)]
LABELS = [int("91" in each or "100" in each) for each in LISTS]


def table_of(values, labels=LABELS):
    return "h,x,y\n" + "".join(f'"{v}",1.500,{y}\n' for v, y in zip(values, labels, strict=False))


def bags_of(tmp_path, values, **options):
    (examples,) = whole_windows(prepared(tmp_path, table_of(values), **options).dataset, ALL)
    return [bag.to_pylist() for bag in examples.inputs.bags]


@pytest.mark.parametrize(
    "mark", ["|", "^", "\x02", ";", ",", ", ", " ", "  ", "\t", "#", "/", "::"]
)
def test_the_separator_is_found(tmp_path, mark):
    values, expected = list(map(mark.join, LISTS)), [[hash_ids(each).tolist() for each in LISTS]]
    assert bags_of(tmp_path, values, overrides={"lists": ["h"]}) == expected
    if mark not in ("#", "/", "::"):
        assert bags_of(tmp_path, values) == expected


def test_the_flag_decides_and_postgres_braces_are_no_part_of_an_item(tmp_path):
    values = ["a|1 b|2", "c|3"] * 20
    (bags,) = bags_of(tmp_path, values, overrides={"lists": ["h"]}, list_separator=" ")
    assert bags[0] == hash_ids(["a|1", "b|2"]).tolist()
    (bags,) = bags_of(tmp_path, [f"{{{','.join(each)}}}" for each in LISTS])
    assert bags == [hash_ids(each).tolist() for each in LISTS]


def test_commas_in_a_list_are_no_decimal_marks(tmp_path):
    content = "h\tx\ty\n" + "".join(f"{n % 7},{n % 5}\t{n % 4}.500\t{n % 2}\n" for n in range(50))
    dataset = prepared(tmp_path, content, overrides={"lists": ["h"]}).dataset
    assert dataset.features[0].edges == (1.5, 2.5, 3.5)
    assert next(whole_windows(dataset, ALL)).inputs.bags[0][1].as_py() == [int(hash_ids(["1"]))] * 2


@pytest.mark.parametrize(
    "values",
    [
        ["New York", "Los Angeles", "Oslo", "San Jose"],
        ["Smith, Ann", "Jones, Bo"],
        [f"item_{n}" for n in range(40)],
        ["1,200.5", "13,400.25", "7"],
        ["a/b", "c/d"],
    ],
)
def test_categories_and_numbers_with_such_marks_stay_whole(tmp_path, values):
    assert bags_of(tmp_path, values * 40) == []


@pytest.mark.parametrize("value", ["a{0}", "item_{0}", "{0}@x{0}@y", "{0}a-{0}b-{0}c-{0}d"])
def test_a_list_that_never_splits_gets_a_note(tmp_path, value):
    notes, values = [], [value.format(n % 30) for n in range(90)]
    prepared(tmp_path, table_of(values), notes=notes, overrides={"lists": ["h"]})
    (note,) = notes
    assert "h is read as lists, but no value splits" in note and "--list-separator" in note


def test_predict_and_held_out_files_may_use_another_separator(run, train, tmp_path):
    marks = ("^", " ", ",", "|", "@")
    contents = [table_of(map(mark.join, LISTS)) for mark in marks]
    carets, *others, unusual = write(tmp_path, *contents)
    assert train(carets, "--valid", others[0], "--label=y", "--epochs=2")["auc"] > 0.99
    expected = run("predict", tmp_path / "model", carets)
    for path in others:
        outcome = run("predict", tmp_path / "model", path)
        assert outcome.out == expected.out and "not at '^'" in outcome.err
    assert "no value of h splits at '^'" in run("predict", tmp_path / "model", unusual).err
    assert run("predict", tmp_path / "model", unusual, "--list-separator=@") == expected


def test_one_new_item_with_a_space_is_not_split(run, train, tmp_path):
    data, alone, among = write(
        tmp_path, table_of(map("|".join, LISTS)), table_of(["91 92"]), table_of(["91 92", "93|94"])
    )
    train(data, "--label=y", "--epochs=1")
    first, second = (run("predict", tmp_path / "model", x).out.split()[1] for x in (alone, among))
    assert float(first) == pytest.approx(float(second), abs=1e-6) and float(first) < 0.5


def test_a_warm_start_finds_the_new_separator(run, train, tmp_path):
    monday, tuesday = write(tmp_path, *(table_of(map(mark.join, LISTS)) for mark in "|;"))
    train(monday, "--label=y", "--epochs=1", out=tmp_path / "monday")
    metrics = train(tuesday, "--start-from", tmp_path / "monday", "--epochs=1")
    assert metrics["tables"][0]["rows"] == 30
