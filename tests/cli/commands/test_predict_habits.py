"""`predict` reads new files as the training files were written, unless it is told otherwise."""

import pytest

CITIES = ["東京", "大阪", '"Osaka" City']
ROWS = [[CITIES[n % 3], f"{n % 4}.500", int(n % 3 == 0)] for n in range(60)]
HEADER = ["city", "price", "y"]


def text_of(rows, separator=",", above=""):
    return above + "".join(separator.join(map(str, row)) + "\n" for row in rows)


PLAIN = [[city.replace('"', "").replace(" ", ""), *rest] for city, *rest in ROWS]
TABLE = text_of([HEADER, *PLAIN])
HABITS = {
    "separator": (text_of([HEADER, *PLAIN], "~"), "--separator=~"),
    "spaces": (text_of([HEADER, *PLAIN], " "), ""),
    "encoding": (TABLE.encode("shift_jis"), "--encoding=shift_jis"),
    "wide encoding": (TABLE.encode("utf-16-le"), "--encoding=utf-16-le"),
    "names": (text_of(PLAIN, "::"), "--names=city,price,y"),
    "replaced header": (text_of([["a", "b", "c"], *PLAIN]), "--names=city,price,y --header"),
    "long titles": (text_of([HEADER, *PLAIN], above="note\n" * 40), "--skip-lines=40"),
    "titles without a header": (
        text_of(PLAIN, above="made,on,1\n"),
        "--skip-lines=1 --names=city,price,y",
    ),
}


def save(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.fixture
def trained_on(run, train, tmp_path):
    def trained_on(content, flags, label="y"):
        data = save(tmp_path / "data", content)
        train(data, f"--label={label}", "--epochs=1", "--model=fm", "--eager", *flags.split())

        def predict(content, *flags):
            outcome = run("predict", tmp_path / "model", save(tmp_path / "new", content), *flags)
            assert (outcome.code, outcome.err) == (0, "")
            return [float(each) for each in outcome.out.split()[1:]]

        return predict

    return trained_on


@pytest.mark.parametrize("habit", HABITS)
def test_the_training_file_needs_no_flags_and_a_clean_one_overrides(trained_on, habit):
    predict = trained_on(*HABITS[habit])
    own = predict(HABITS[habit][0])
    assert list(map(round, own)) == [row[2] for row in ROWS]
    assert predict(TABLE) == own
    assert (
        predict(
            text_of([row[::-1] for row in [HEADER, *PLAIN]], ";").encode("utf-16"),
            "--decimal=point",
        )
        == own
    )
    assert predict(text_of(PLAIN, "!"), "--separator=!", "--names=city,price,y") == own


def test_rows_are_never_skipped_as_titles(trained_on):
    predict = trained_on(*HABITS["titles without a header"])
    own = predict(text_of(PLAIN, above="made,on,1\n"))
    assert predict(text_of(PLAIN)) == predict(text_of(PLAIN, above="another title\n")) == own
    assert predict(text_of([row[:2] for row in PLAIN])) == own


def test_quotes_stay_text_until_the_header_has_them(trained_on):
    predict = trained_on(text_of([HEADER, *ROWS]), "--no-quotes")
    own = predict(text_of([HEADER, ROWS[2]]))
    assert predict('"city","price"\n"""Osaka"" City","2.500"\n') == own


def test_a_header_that_was_given_or_denied_by_flag(trained_on):
    assert len(trained_on(text_of([[1, 2, 3], *PLAIN]), "--header", "3")("1,2\n東京,1\n")) == 1


def test_a_first_row_that_looks_like_a_header_stays_a_row(trained_on):
    content = text_of([["東京", "free", "yes"], *PLAIN])
    predict = trained_on(content, "--no-header --categorical=column2", "column3")
    assert len(predict(content)) == 61


def test_decimal_commas_hold_where_a_file_shows_no_mark(trained_on):
    rows = [[f"{n % 4}.500", int(n % 4 > 1)] for n in range(1, 80) if n % 4]
    predict = trained_on(text_of([["price", "y"], *rows], "\t"), "--decimal=comma")
    assert predict("price\tx\n1.500\t\n3.500\t\n") == predict("price\n1500\n3500\n")
    assert predict("price\tx\n3.500\t\n", "--decimal=point") == predict("price\n3.5\n")
