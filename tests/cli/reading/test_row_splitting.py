"""Random tables, cut into tiny blocks, against Python's csv module."""

import bz2
import csv
import gzip
import io
import lzma
import random
import zipfile

import pyarrow as pa
import pytest
from input_files import as_lists, open_one

from sparseloom.cli.reading.formats import text_file


def zipped(data):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("data.csv", data)
    return buffer.getvalue()


FORMS = {
    "plain": str.encode,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode(), preset=0),
    "zstd": lambda text: pa.compress(text.encode(), "zstd", asbytes=True),
    "lz4": lambda text: pa.compress(text.encode(), "lz4", asbytes=True),
    "zip": lambda text: zipped(text.encode()),
    "utf-16 in zstd": lambda text: pa.compress(text.encode("utf-16"), "zstd", asbytes=True),
}
LINE_ENDS = ["\n", "\r", "\r\n"]
NAMES = ["a", "b", "c"]


def random_table(rng, separator):
    def value():
        pieces = rng.choices(["x", "7", "é", " ", '"', separator, *LINE_ENDS], k=rng.randrange(5))
        text = "".join(pieces)
        if rng.random() < 0.3 or set(text) & {separator, "\r", "\n"} or text.strip()[:1] == '"':
            return " " * rng.randrange(2) + '"' + text.replace('"', '""') + '"'
        return text

    lines = [separator.join(NAMES)]
    for _ in range(rng.randrange(1, 20)):
        width = rng.choice([3] * 8 + [0, 2, 4])
        values = [value() for _ in range(width)]
        if width in (2, 4):
            values[-1] = "x"  # or it might be a blank line, or end with a separator
        lines.append(separator.join(values))
    text = "".join(line + rng.choice(LINE_ENDS) for line in lines)
    return text.rstrip("\r\n") if rng.random() < 0.3 else text


def by_csv_module(text, separator):
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    next(reader)
    good, bad, line = [], [], 2
    for row in reader:
        if len(row) == len(NAMES):
            good.append((line, *(value.strip() for value in row)))
        elif row:
            bad.append(line)
        line = reader.line_num + 1
    return good, bad


def rows_of(table):
    return list(zip(table.lines.tolist(), *as_lists(table).values(), strict=True))


def scan_and_read_again(file, rng):
    bad = []
    blocks = list(file.scan(NAMES, bad.append))
    with file.reader() as read:
        for span, table in rng.sample(blocks, len(blocks)):
            assert rows_of(read(span, NAMES)) == rows_of(table)
    good = [row for _, table in blocks for row in rows_of(table)]
    return good, [int(row.place.split()[-1]) for row in bad]


@pytest.mark.parametrize("form", FORMS)
def test_rows_and_lines_are_those_of_the_csv_module(tmp_path, monkeypatch, form):
    rng = random.Random(form)
    for _ in range(100 if form == "plain" else 15):
        monkeypatch.setattr(text_file, "BLOCK_BYTES", rng.choice([1, 2, 3, 7, 16, 50, 1000]))
        separator = rng.choice(",;\t")
        text = random_table(rng, separator)
        file = open_one(tmp_path, FORMS[form](text), NAMES, separator=separator, quotes=True)
        assert scan_and_read_again(file, rng) == by_csv_module(text, separator), repr(text)


@pytest.mark.parametrize("quotes", [None, True, False])
def test_any_text_gives_the_same_rows_in_blocks_of_any_size(tmp_path, monkeypatch, quotes):
    rng = random.Random(0)
    for _ in range(100):
        pieces = rng.choices(["x", ",", ",", "x,x,x", '"', ',"', " ", "\0", *LINE_ENDS], k=60)
        text = "a,b,c\n" + "1,2,3\n" * 200 + "".join(pieces)
        file = open_one(tmp_path, text, NAMES, quotes=quotes)
        whole = scan_and_read_again(file, rng)
        with monkeypatch.context() as patch:
            patch.setattr(text_file, "BLOCK_BYTES", rng.randrange(1200, 1200 + len(pieces) * 2))
            assert scan_and_read_again(file, rng) == whole, repr(pieces)
