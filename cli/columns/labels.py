"""Turns a label column into zeros and ones, or into numbers to regress on."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ...core.errors import InvalidArgumentError
from ...core.native.arrays import Floats
from ..reading.number_formats import is_missing
from ..reading.text_table import BadRow, Mask, TextTable, as_mask, listing, matches
from .numbers import Values, parse_numbers

# What a row's label can be. A NULL_WORD, such as "none", is a class only if there is no other.
# In a regression, every number is NEGATIVE.
NEGATIVE, POSITIVE, NULL_WORD, EMPTY, UNREADABLE, KINDS = range(6)
Kinds = NDArray[np.int8]

_ZERO_DECIMALS = r"([.,]0*)?(e[+-]?0+)?"
_YES = rf"(?i)^(\+?1{_ZERO_DECIMALS}|yes|y|true|t|ja|wahr|oui|vrai|s[ií]|verdadero)$"
_NO = rf"(?i)^((0|[-\x{{2212}}]1){_ZERO_DECIMALS}|no|n|false|f|nein|falsch|non|faux|falso)$"
_MOST_VALUES = 1_000
_ADVICE = "Pass --positive VALUE, or for numbers --threshold X or --regression"
# The model computes in float32.
_LARGEST = 1e30


@dataclass(frozen=True)
class LabelRule:
    column: str
    positive: str | None = None
    threshold: float | None = None
    is_numeric: bool = False

    @property
    def needs_numbers(self) -> bool:
        return self.is_numeric or self.threshold is not None

    def __str__(self) -> str:
        if self.is_numeric:
            return self.column
        if self.threshold is not None:
            return f"{self.column} >= {self.threshold:g}"
        return f"{self.column} is {'true' if self.positive is None else repr(self.positive)}"

    def kinds(self, text: pa.Array) -> Kinds:
        encoded = text.dictionary_encode()
        spellings = encoded.dictionary
        if self.is_numeric:
            numbers, yes = parse_numbers(spellings), np.zeros(len(spellings), np.bool_)
            unreadable = ~(np.abs(numbers.values) < _LARGEST)
        elif self.threshold is not None:
            numbers = parse_numbers(spellings)
            yes, unreadable = numbers.values >= self.threshold, numbers.unreadable
        elif self.positive is not None:
            yes, unreadable = _equals(self.positive, spellings), np.zeros(len(spellings), np.bool_)
        else:
            yes = matches(spellings, _YES)
            unreadable = ~yes & ~matches(spellings, _NO)
        conditions = [yes, matches(spellings, "^$"), is_missing(spellings), unreadable]
        kinds = np.select(conditions, [POSITIVE, EMPTY, NULL_WORD, UNREADABLE], NEGATIVE)
        by_row: Kinds = kinds.astype(np.int8)[encoded.indices.to_numpy()]
        return by_row


class LabelScale(NamedTuple):
    """A numeric label is `mean + unit * target`, and the model learns the target.

    Targets spread like logits, so that the same rates and priors suit both.
    """

    mean: float
    unit: float

    @classmethod
    def of(cls, labels: Values) -> "LabelScale":
        return cls(float(labels.mean()), float(labels.std()) / 2 or 1.0)

    def targets(self, labels: Values) -> Floats:
        return ((labels - self.mean) / self.unit).astype(np.float32)


class LabelCensus:
    """Counts the labels of some files, and refuses those that cannot be learnt from."""

    def __init__(self, rule: LabelRule, source: str) -> None:
        self.rule, self.source = rule, source
        self.counts = np.zeros(KINDS, np.int64)
        self._values: Counter[str] = Counter()

    def add(self, table: TextTable) -> tuple[Kinds, list[BadRow]]:
        text = table.columns[self.rule.column]
        kinds = self.rule.kinds(text)
        self.counts += np.bincount(kinds, minlength=KINDS)
        if len(self._values) < _MOST_VALUES:
            found = pc.value_counts(text)[:_MOST_VALUES].to_pylist()
            self._values.update({each["values"]: each["counts"] for each in found})
        if self.rule.positive is None and not self.rule.needs_numbers:
            self._require_yes_or_no()
        unreadable = np.flatnonzero(kinds == UNREADABLE).tolist()
        return kinds, [self._bad_row(table, row) for row in unreadable]

    @property
    def null_words_are_negative(self) -> bool:
        """As in a column of "fraud" and "none"."""
        if self.rule.positive is None:
            return False
        return not self.counts[NEGATIVE] or bool(is_missing(pa.array([self.rule.positive]))[0])

    def require_variety(self, null_words_are_negative: bool, least_values: int = 2) -> None:
        """Both classes, or so many different numbers."""
        if not self.counts[:EMPTY].any():
            raise InvalidArgumentError(f"{self.source}: {self.rule.column!r} is empty in every row")
        if self.rule.is_numeric:
            values = parse_numbers(pa.array(list(self._values), pa.string())).values
            if len(np.unique(values[np.isfinite(values)])) < least_values:
                raise InvalidArgumentError(
                    f"{self.source}: --regression needs different numbers in "
                    f"{self.rule.column!r}, and its values are: {self._commonest()}"
                )
            return
        negatives = self.counts[NEGATIVE] + null_words_are_negative * self.counts[NULL_WORD]
        for count, word in ((self.counts[POSITIVE], "no"), (negatives, "every")):
            if not count:
                raise InvalidArgumentError(
                    f"{self.source} has only one class: {self.rule} holds for {word} labelled "
                    f"row. The column's values are: {self._commonest()}"
                )

    def _require_yes_or_no(self) -> None:
        """A few other values are bad rows. Many, or three classes, mean another kind of label."""
        numbers = set(parse_numbers(pa.array(list(self._values), pa.string())).values)
        if 10 * self.counts[UNREADABLE] > self.counts.sum() + 10 or numbers >= {-1, 0}:
            raise InvalidArgumentError(
                f"{self.source}: cannot tell which values of {self.rule.column!r} are positive: "
                f"{self._commonest()}. {_ADVICE}"
            )

    def _bad_row(self, table: TextTable, row: int) -> BadRow:
        found = f"{self.rule.column} is {table.columns[self.rule.column][row].as_py()[:40]!r}"
        if self.rule.is_numeric:
            cause = f"--regression needs numbers below {_LARGEST:g}, but {found}"
        elif self.rule.threshold is None:
            cause = f"{found}, which is neither yes nor no (see --positive and --threshold)"
        else:
            cause = f"--threshold needs numbers, but {found} (for text, use --positive VALUE)"
        return BadRow(table.place(row), cause)

    def _commonest(self) -> str:
        return listing((repr(value[:40]) for value, _ in self._values.most_common()), limit=10)


def _equals(value: str, text: pa.Array) -> Mask:
    wanted = pa.array([value.strip()], text.type)
    same = as_mask(pc.equal(_folded(text), _folded(wanted)[0]))
    number = parse_numbers(wanted).values[0]
    if abs(number) < 2**53:  # neighbouring integers are one float from here on
        same = same | (parse_numbers(text).values == number)
    return same


def _folded(text: pa.Array) -> pa.Array:
    return pc.utf8_lower(pc.utf8_normalize(text, "NFC"))
