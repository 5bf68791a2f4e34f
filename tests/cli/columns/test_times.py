import json
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from input_files import prepared, write

from sparseloom import InvalidArgumentError
from sparseloom.cli.choices import DateOrder
from sparseloom.cli.columns.labels import LabelRule
from sparseloom.cli.columns.times import parse_times
from sparseloom.cli.data.batches import whole_windows
from sparseloom.cli.data.dataset import ALL
from sparseloom.cli.data.prepare import prepare
from sparseloom.cli.data.request import Request

RNG = np.random.default_rng(0)
TIMES = [
    datetime(2023, 12, 1, tzinfo=UTC) + timedelta(minutes=int(minutes))
    for minutes in RNG.integers(400 * 24 * 60, size=400)
]
SPELLINGS = [
    "%Y-%m-%dT%H:%M:%SZ",
    "%Y-%m-%d %H:%M:%S.%f+00:00",
    "%Y-%m-%d %H:%M:%S.000000000 UTC",
    "%Y/%m/%d %H:%M",
    "%d/%m/%Y %H:%M",
    "%-m/%-d/%y %-I:%M %p",
    "%m-%d-%Y, %I:%M:%S\N{NARROW NO-BREAK SPACE}%p",
    "%d.%m.%Y %H:%M:%S",
    "%d-%b-%y %H:%M",
    "%-d %B %Y %H:%M",
    "%b %-d, %Y %-I:%M %p",
    "%A, %B %d, %Y at %I:%M%p",
    "%a, %d %b %Y %H:%M:%S GMT",
    "%a %b %d %H:%M:%S +0000 %Y",
    "%a %b %e %H:%M:%S %Y",
    "%d/%b/%Y:%H:%M:%S +0000",
    "%d%b%Y:%H:%M:%S",
    "%Y%m%dT%H%M%SZ",
    "%Y%m%d%H%M%S",
    "%Y%m%d%H%M",
]


def seconds_of(text):
    return parse_times(pa.array(text, pa.large_string())).part("time").tolist()


def table_of(values, name="time"):
    return f"{name};y\n" + "".join(f"{value};{n % 2}\n" for n, value in enumerate(values))


def ids_of(tmp_path, values, **options):
    dataset = prepared(tmp_path, table_of(values), **options).dataset
    (examples,) = whole_windows(dataset, ALL)
    parts = [getattr(feature, "part", feature.role) for feature in dataset.features]
    return dict(zip(parts, examples.inputs.ids.T.tolist(), strict=True))


@pytest.mark.parametrize("spelling", [*SPELLINGS, 1, 10**3, 10**6, 10**9])
def test_every_spelling_gives_the_calendars_parts(tmp_path, spelling):
    if isinstance(spelling, int):
        found = ids_of(tmp_path, [int(each.timestamp()) * spelling for each in TIMES])
    else:
        found = ids_of(tmp_path, [each.strftime(spelling) for each in TIMES])
    assert found["hour"] == [each.hour for each in TIMES]
    assert found["weekday"] == [each.weekday() for each in TIMES]
    assert found["day"] == [each.day - 1 for each in TIMES]
    assert found["month"] == [each.month - 1 for each in TIMES]
    in_order = [bucket for _, bucket in sorted(zip(TIMES, found["time"], strict=True))]
    assert in_order == sorted(in_order) and in_order[-1] > 3


def test_an_offset_moves_the_instant_and_not_the_hour():
    text = ["2024-03-01T18:00:00+05:30", "2024-03-01 18:00-0330", "2024-03-01 18:00:00-00:30"]
    times = parse_times(pa.array(text, pa.large_string()))
    assert times.part("time").tolist() == [datetime.fromisoformat(x).timestamp() for x in text]
    assert times.part("hour").tolist() == [18] * 3


def test_short_forms_and_what_is_no_time():
    evening = datetime(2014, 10, 21, 18, tzinfo=UTC).timestamp()
    assert seconds_of(["14102118", "20141021"]) == [evening, evening - 18 * 3600]
    assert seconds_of(["2014102118"]) == [evening]
    assert seconds_of(["12:30 AM", "12:00 pm", "18:05:01.5"]) == [1800, 43200, 65101.5]
    assert seconds_of(["1969-12-31", "31/12/69", "1st Jan 1970"]) == [-86400, -86400, 0]
    wrong = ["2023-02-29", "2024-13-01", "2024-03-01 25:00", "Maybe 1 2024", "17", "1e30", "x"]
    times = parse_times(pa.array([*wrong, "", "NaT", "null"], pa.large_string()))
    assert np.isnan(times.part("month")).all()
    assert times.unreadable.tolist() == [True] * len(wrong) + [False] * 3


@pytest.mark.parametrize(
    ("name", "values", "roles"),
    [
        ("x", ["1.2.10", "3.11.12", "1.4.20"], ["categorical"]),
        ("x", ["10-20-30", "45-50-61", "70-80-90"], ["categorical"]),
        ("x", ["13-02-11-A", "01-02-11-B", "02-03-11-B"], ["categorical"]),
        ("x", ["10.1.10.1", "10.2.10.7", "10.3.11.7"], ["categorical"]),
        ("x", ["30/02/2024", "31/02/2024"], ["categorical"]),
        ("hour", [20011012, 20011708, 20011809], ["numeric"]),
        ("x", [1709316000, 1709416000], ["numeric"]),
        ("hour", [3, 18], ["numeric"]),
        ("time_spent", [120.5, 99000], ["numeric"]),
        ("x", ["2024-03-01", "2024-03-02"], ["time"]),
        ("x", ["09:30", "18:05"], ["time", "hour"]),
        ("x", [f"2024-03-{day:02}" for day in range(1, 11)], ["time", "weekday", "moment"]),
    ],
)
def test_only_times_are_taken_apart_and_only_into_parts_that_vary(tmp_path, name, values, roles):
    (role,) = prepared(tmp_path, table_of(values * 21, name)).roles
    assert [getattr(each, "part", each.role) for each in role.features] == roles


@pytest.mark.parametrize(
    ("values", "advice"),
    [
        (["01/02/2024", "03/02/2024"], "pass --date-order dmy or --date-order mdy"),
        ([f"24-03-{day}" for day in range(13, 30)], "pass --date-order dmy or --date-order ymd"),
        (["24-03-05 10:00", "24-03-05 11:00"], "pass --date-order dmy or --date-order ymd"),
        ([f"0{d}/02/2024 1{h}:00" for d in (1, 3, 4, 5, 6) for h in range(6)], "--date-order dmy"),
        (["25/02/2024", "02/25/2024"], "mixes dates of different orders"),
    ],
)
def test_an_ambiguous_date_gets_a_message_and_no_guess(tmp_path, values, advice):
    content, notes = table_of(values * 21), []
    (role,) = prepared(tmp_path, content, notes=notes).roles
    assert [each.role for each in role.features] == ["categorical"]
    assert advice in notes[0] and f"part0, line 2: '{values[0]}'" in notes[0]
    with pytest.raises(InvalidArgumentError, match=advice):
        prepared(tmp_path, content, overrides={"times": ["time"]})


def test_the_flag_or_one_late_date_settles_the_order(tmp_path, small_blocks):
    values = ["01/02/24", "09/02/24"] * 300
    for order, weekdays in {"dmy": [3, 4], "mdy": [1, 0], "ymd": [5, 1]}.items():
        assert ids_of(tmp_path, values, date_order=DateOrder(order))["weekday"][:2] == weekdays
    assert ids_of(tmp_path, [*values, "02/25/24"])["weekday"][:2] == [1, 0]
    with pytest.raises(InvalidArgumentError, match="'25/02/24' is not month/day/year"):
        ids_of(tmp_path, [*values, "25/02/24"], date_order=DateOrder.MDY)


def test_weekends_are_learnt_and_predicted_in_any_spelling(run, train, tmp_path):
    rows = [f"{each:%m/%d/%Y %H:%M},{int(each.weekday() > 4)}" for each in TIMES]
    (data := tmp_path / "data.csv").write_text("\n".join(["seen,y", *rows]))
    assert train(data, "--label=y", "--epochs=2")["auc"] > 0.99

    def predict(content, *flags):
        (path,) = write(tmp_path, content)
        return run("predict", tmp_path / "model", path, *flags)

    days = [datetime(2025, 2, 1, 18), datetime(2025, 2, 17, 9)]
    expected = predict(f"seen\n{days[0]}\n{days[1]}\n")
    assert [round(float(each)) for each in expected.out.split()[1:]] == [1, 0]
    # In the model's order, unless a date or the flag says otherwise.
    assert predict("seen\n02/01/2025 18:00\n").out.split() == expected.out.split()[:2]
    assert predict("seen\n01/02/2025 18:00\n17/02/2025 9:00\n") == expected
    assert (
        predict("seen\n1/2/25 18:00\n", "--date-order=dmy").out.split() == expected.out.split()[:2]
    )
    in_ms = [json.dumps({"seen": int(day.replace(tzinfo=UTC).timestamp()) * 1000}) for day in days]
    assert predict("\n".join(in_ms)) == expected
    pq.write_table(pa.table({"seen": days}), tmp_path / "new.parquet")
    assert run("predict", tmp_path / "model", tmp_path / "new.parquet") == expected
    assert "1 of 1 values are not times, such as 'soon'" in predict("seen\nsoon\n").err


def test_a_model_that_knows_no_order_asks_for_one(run, train, tmp_path):
    data, new = write(tmp_path, table_of(TIMES), "time\n01/02/2025\n")
    train(data, "--label=y", "--epochs=1")
    outcome = run("predict", tmp_path / "model", new)
    assert (outcome.code, outcome.out) == (1, "") and "--date-order dmy or" in outcome.err


@pytest.mark.parametrize(("spelling", "order"), [("%y/%m/%d", "ymd"), ("%m.%d.%Y", "mdy")])
def test_the_models_order_holds_against_what_is_merely_usual(run, train, tmp_path, spelling, order):
    rows = [f"{each.strftime(spelling)},{int(each.weekday() > 4)}" for each in TIMES]
    saturday = datetime(2024, 3, 9)
    contents = "\n".join(["seen,y", *rows]), *(f"seen\n{saturday:{x}}" for x in (spelling, "%F"))
    data, own, iso = write(tmp_path, *contents)
    train(data, "--label=y", "--epochs=1", "--date-order", order)
    assert run("predict", tmp_path / "model", own) == run("predict", tmp_path / "model", iso)


def test_files_of_one_day_each_settle_the_order_together(tmp_path):
    paths = write(tmp_path, *(table_of([f"{day:02}/03/24"] * 10) for day in (1, 2, 13)))
    dataset = prepare(Request(paths, LabelRule("y")), tmp_path, pytest.fail).dataset
    assert [file.date_orders for file in dataset.files] == [{"time": "dmy"}] * 3
