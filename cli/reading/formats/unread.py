"""Formats that we do not read, so that a message can name them."""

import re

_CONVERT = "save it as Parquet, CSV or JSON Lines"
_BINARY = {
    rb"ORC[\x00-\x08\x0b-\x1f\x80-\xff]|ORC[\s\S]{0,8}\x00": "an ORC file",
    rb"Obj\x01": "an Avro file",
    rb"ARROW1\x00|FEA1\x00|\xff{4}": "an Arrow or Feather file",
    rb"\x93NUMPY": "a NumPy array",
    rb"\x89HDF": "an HDF5 file",
    rb"\x80[\x02-\x05]": "a pickle",
    rb"SQLite format 3\x00": "an SQLite database",
    rb"[\s\S]{8}DUCK[\s\S]\x00": "a DuckDB database",
    rb"[\s\S]{4}\x00{4}[\s\S]{4}\x0a[^\x00]": "a TFRecord file",
    rb"RDX[23]\n|X\n\x00": "R's data",
    rb"<stata_dta>": "a Stata file",
    rb"\$FL[23]@": "an SPSS file",
    rb"MATLAB \d": "a MATLAB file",
    rb"%PDF-": "a PDF document",
}
_ARCHIVES = {
    rb"[\s\S]{257}ustar(\x00|  \x00)": "a tar archive",
    rb"7z\xbc\xaf": "a 7-Zip archive",
    rb"Rar!\x1a": "a RAR archive",
    rb"\xff\x06\x00\x00sNaPpY": "compressed with Snappy",
}
_JSON_DOCUMENT = "one JSON document; save it as JSON Lines, with an object on each line"
_TEXT = {
    rb'\[\s*\{\s*"|\{[ \t]*[\r\n]\s*"': _JSON_DOCUMENT,
    rb"(?i:<!doctype html|<html[\s>])": "a web page; if it is a download, fetch the file itself",
    rb"<\?xml\s": f"XML, which the trainer does not read; {_CONVERT}",
    rb"version https://git-lfs": "a Git LFS pointer; fetch its content with `git lfs pull`",
}
# These can pass for delimited text, given the right flags.
_LIKE_DELIMITED = {
    r"(?i)(\s*%[^\r\n]*+[\r\n])*+\s*@relation\s": "Weka's ARFF",
    r"%%MatrixMarket": "Matrix Market",
    r"([-+\d.]+( [\d.]+)? ('\w+ ?)?\|\w* [^\s|][^\r\n]*+[\r\n]+){2}": "Vowpal Wabbit",
}


def require_text(start: bytes) -> None:
    for pattern, kind in _ARCHIVES.items():
        if re.match(pattern, start):
            raise ValueError(f"it is {kind}; unpack it and name its files or its folder")
    for pattern, kind in _BINARY.items():
        if re.match(pattern, start):
            raise ValueError(f"it is {kind}, which the trainer does not read; {_CONVERT}")
    for pattern, message in _TEXT.items():
        if re.match(pattern, start.removeprefix("\ufeff".encode()).lstrip()):
            raise ValueError(f"it is {message}")
    # One such line below the first is only a bad row.
    has_nul = [b"\0" in line for line in start.splitlines()]
    if any(has_nul[:1]) or sum(has_nul) > 1:
        raise ValueError(
            "it holds NUL bytes, so it is not text; for UTF-16 without a byte-order mark, pass "
            "--encoding utf-16-le"
        )


def refuse_lookalike(text: str) -> None:
    for pattern, kind in _LIKE_DELIMITED.items():
        if re.match(pattern, text):
            raise ValueError(
                f"it is in the format of {kind}, which the trainer does not read; {_CONVERT}, or "
                "pass --format csv to read it as delimited text"
            )


def refuse_json_document() -> None:
    raise ValueError(f"it is {_JSON_DOCUMENT}")
