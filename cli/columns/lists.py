"""The ids of lists: what separates their items, and libsvm's pairs of an index and a value."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ... import Table, hash_ids
from ...core.native.arrays import Words
from ..reading.number_formats import is_missing
from ..reading.text_table import LIST_SEPARATOR, matches, rewrite, select
from .categories import category_ids
from .numbers import parse_numbers

_BRACKETED = r"(?s)^\[.*\]$"
# PostgreSQL's arrays, and Python's sets and tuples.
_ENCLOSED = r"(?s)^(\[.*\]|\{.*\}|\([^()]*\))$"
# These hardly occur in other text. \x02 is Hive's.
SURE_MARKS = (LIST_SEPARATOR, "^", "\x02")
# These also occur in names, so in order of preference.
_LIKELY_MARKS = (";", ",", "\t", " ")
# These are parts of single values as a rule, so only for a column that is known to hold lists.
_OTHER_MARKS = ("#", "/", "~", "&", "+", ":", "_", "-")
MARKS = (*SURE_MARKS, *_LIKELY_MARKS, *_OTHER_MARKS)
_MIN_LIST_SHARE = 0.01
_MOST_ROWS_TRIED = 20_000
_STEP_OF_LEVEL = np.int64(0x1E3779B97F4A7C15)


def list_ids(
    text: pa.Array, trained: Table | None = None, separator: str = LIST_SEPARATOR
) -> pa.LargeListArray:
    """From `a|b|c`, or `['a', 'b', 'c']` as pandas writes it. An empty item is no item."""
    is_enclosed = matches(text, _ENCLOSED if separator == "," else _BRACKETED)
    text = rewrite(text, is_enclosed, lambda some: _without_brackets(some, separator))
    lists = pc.split_pattern(text, separator)
    ids = category_ids(pc.utf8_trim_whitespace(lists.flatten()), trained)
    return _bags(lists.offsets.to_numpy(), ids[:, None], ids[:, None] != int(hash_ids([""])))


def pair_ids(text: pa.Array) -> pa.LargeListArray:
    """From `3:1 17:0.5`. Each index gives an id, and a value other than 1 gives one more.

    That one tells the value's sign and its nearest power of two, so values need no scaling.
    """
    pairs = pc.split_pattern(text, " ")
    parts = pc.split_pattern(pairs.flatten(), ":")
    starts, words = parts.offsets.to_numpy(), parts.flatten()
    indices = hash_ids(words.take(starts[:-1])).numpy()
    values = np.nan_to_num(parse_numbers(words.take(starts[1:] - 1)).values)
    values = values * (np.diff(starts) == 2)
    powers = np.frexp(values * np.sqrt(0.5))[1].astype(np.int64)
    levels = 2 * (powers + 1_075) + (values < 0)
    ids = np.stack([indices, indices + levels * _STEP_OF_LEVEL], axis=1)
    counts = np.stack([values != 0, (values != 0) & (values != 1)], axis=1)
    return _bags(pairs.offsets.to_numpy(), ids, counts)


def has_bars_or_brackets(text: pa.Array) -> bool:
    return _count(text, f"{re.escape(LIST_SEPARATOR)}|{_BRACKETED}") > _least_lists(text)


def infer_separator(text: pa.Array, given: str | None, are_unique: bool) -> str | None:
    """The separator of a column that no one has called a list, or None if it is none."""
    if given is not None and _holding(text, [given])[0] > _least_lists(text):
        return given
    if sure := _sure_separator(text, _least_lists(text)):
        return sure
    mark = _likely_separator(text, _LIKELY_MARKS)
    if mark is None:
        return None
    values, items, all_items = _count_items(text, mark)
    # Otherwise it is a category with a space in it, like New York.
    return mark if 2 * items <= values or (are_unique and 2 * items <= all_items) else None


def find_separator(text: pa.Array, usual: str | None = None) -> str | None:
    """The separator of a column of lists, or None if none of its values splits."""
    least = _least_lists(text)
    if usual is not None and not _sure_separator(text, least):
        own, *others = _holding(text, [usual, *_LIKELY_MARKS])
        if own >= max(1, *others):
            return usual
    if mark := _sure_separator(text, least) or _likely_separator(text, _LIKELY_MARKS, least):
        return mark
    if mark := _sure_separator(text, 0):
        return mark
    spellings = text[:_MOST_ROWS_TRIED].unique()
    for mark in _OTHER_MARKS:
        sizes = pc.count_substring(spellings, mark).to_numpy()
        if sizes.max(initial=0) > 1 and len(np.unique(sizes)) > 2:
            return mark
        if sizes.any() and 2 * (counts := _count_items(text, mark))[1] <= counts[0]:
            return mark
    return _likely_separator(text, _LIKELY_MARKS)


def _sure_separator(text: pa.Array, least: float) -> str | None:
    counts = _holding(text, SURE_MARKS)
    counts[0] += _count(text, _BRACKETED)
    return SURE_MARKS[int(np.argmax(counts))] if max(counts) > least else None


def _likely_separator(text: pa.Array, marks: Sequence[str], least: float = 0) -> str | None:
    """The first that is not much rarer than the commonest, as the comma in `a, b`."""
    counts = _holding(text, marks)
    pairs = zip(marks, counts, strict=True)
    return next((mark for mark, count in pairs if count > least and 3 * count > max(counts)), None)


def _count_items(text: pa.Array, mark: str) -> tuple[int, int, int]:
    """The distinct values, their distinct items, and all of their items."""
    spellings = text[:_MOST_ROWS_TRIED].unique()
    items = list_ids(spellings, separator=mark).flatten()
    return len(spellings), len(items.unique()), len(items)


def _holding(text: pa.Array, marks: Sequence[str]) -> list[int]:
    return [pc.sum(pc.match_substring(text, mark)).as_py() or 0 for mark in marks]


def _count(text: pa.Array, pattern: str) -> int:
    return int(matches(text, pattern).sum())


def _least_lists(text: pa.Array) -> float:
    return _MIN_LIST_SHARE * len(select(text, ~is_missing(text)))


def _bags(offsets: Words, ids: Words, counts: np.ndarray) -> pa.LargeListArray:
    """Each item has a row of `ids`, of which those that `counts` marks are kept."""
    ends = np.concatenate([[0], np.cumsum(counts.sum(axis=1))])
    return pa.LargeListArray.from_arrays(ends[offsets], ids[counts])


def _without_brackets(text: pa.Array, separator: str) -> pa.Array:
    """pandas makes NumPy arrays of Parquet's lists, which have no commas: `['a' 'b']`, `[1 2]`."""
    item = r"""\s*(?:(?:'([^']*)'|"([^"]*)")(?:\s*,|\s+|$)|([^,]*)(?:,|$))"""
    inside = pc.utf8_slice_codeunits(text, 1, -1)
    spaced = matches(inside, r"^\s*-?\d[\d.e+-]*(\s+-?\d[\d.e+-]*)+\s*$")
    inside = rewrite(inside, spaced, lambda some: pc.replace_substring_regex(some, r"\s+", ","))
    return pc.replace_substring_regex(inside, item, r"\1\2\3" + separator.replace("\\", r"\\"))
