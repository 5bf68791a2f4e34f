"""How dates and times are spelt, and which of 01/02/2024 is the day."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...core.errors import InvalidArgumentError
from ..choices import DateOrder
from .text_table import Mask, TextTable, as_mask, matches, rewrite, select

MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")

_CLOCK = (
    r"(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d+)?))?"
    r"[\s\x{202f}\x{a0}]*(?:(?P<half>[ap])\.?m\.?)?"
)
_ZONE = (
    r"\s*(?:z|utc?|gmt|[a-z]{1,3}t)?(?:(?P<zone_hour>[+-]\d\d?):?(?P<zone_minute>\d\d)?)?"
    r"(?:\s*(?:\(?[a-z]{2,3}[tc]\)?|\[[\w/+-]+\]))?"
)
_THEN_CLOCK = rf"(?:(?:[t:_-]|,?\s+(?:at\s+)?){_CLOCK}{_ZONE})?"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,?\s+)?"
_MONTH = (
    r"(?P<month>jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)\.?"
)
_DAY, _YEAR = r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?", r"(?P<year>\d{4}|\d\d)"
# Dates of numbers alone have the day first here: `with_day_first` has turned the others round.
SPELLINGS = tuple(
    f"(?i)^{pattern}$"
    for pattern in (
        rf"(?P<year>\d{{4}})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?){_THEN_CLOCK}",
        rf"(?P<day>\d\d?)[-/.](?P<month>\d\d?)[-/.]{_YEAR}{_THEN_CLOCK}",
        rf"\[?{_WEEKDAY}{_DAY}[-/ ]?{_MONTH},?[-/ ]?{_YEAR}{_THEN_CLOCK}\]?",
        rf"{_WEEKDAY}{_MONTH}[-/ ]+{_DAY},?[-/ ]+{_YEAR}{_THEN_CLOCK}",
        rf"{_WEEKDAY}{_MONTH} +{_DAY} {_CLOCK}{_ZONE} *(?P<year>\d{{4}})",
        r"(?P<year>\d{4})(?P<month>\d\d)(?P<day>\d\d)[t _]"
        rf"(?P<hour>\d\d):?(?P<minute>\d\d):?(?P<second>\d\d(?:\.\d+)?)?{_ZONE}",
        f"{_CLOCK}{_ZONE}",
        r"(?P<year>(?:19|20)\d\d)-(?P<month>\d\d)",
    )
)

_THREE_NUMBERS = (
    r"(?i)^(?P<a>\d\d?)(?P<mark>[-/.])(?P<b>\d\d?)[-/.](?P<c>\d{4}|\d\d)"
    f"(?P<rest>{re.sub(r'P<[a-z_]+>', ':', _THEN_CLOCK)})$"
)
FORMS = {
    DateOrder.DMY: "day/month/year",
    DateOrder.MDY: "month/day/year",
    DateOrder.YMD: "year/month/day",
}


@dataclass
class OrderEvidence:
    """What a column's dates of three numbers say about their order."""

    has_values: bool = False
    has_dates: bool = False
    possible: frozenset[DateOrder] = frozenset(DateOrder)
    example: str | None = None
    """The first date that depends on the order, and its place."""
    has_only_dots: bool = True
    outer_numbers: tuple[frozenset[int], frozenset[int]] = (frozenset(), frozenset())

    def add(self, table: TextTable, column: str) -> None:
        text = table.columns[column]
        rows = np.flatnonzero(matches(text, _THREE_NUMBERS))
        self.has_values |= bool(matches(text, r"\d").any())
        self.has_dates |= len(rows) > 0
        if not len(rows):
            return
        parts = pc.extract_regex(text.take(rows), _THREE_NUMBERS)
        fits, (first, second, last) = _possible_orders(parts)
        # A date that no order explains, such as 00/00/0000, says nothing.
        is_a_date = np.any(list(fits.values()), axis=0)
        self.possible -= {order for order, fit in fits.items() if not fit[is_a_date].all()}
        self.has_only_dots &= bool(as_mask(pc.equal(parts.field("mark"), ".")).all())
        firsts, lasts = self.outer_numbers
        self.outer_numbers = firsts.union(first[is_a_date]), lasts.union(last[is_a_date])
        depends = is_a_date & ((first != second) | fits[DateOrder.YMD])
        if self.example is None and depends.any():
            row = int(rows[depends.argmax()])
            self.example = f"{table.place(row)}: {text[row].as_py()!r}"

    @classmethod
    def joined(cls, parts: Sequence["OrderEvidence"]) -> "OrderEvidence":
        firsts, lasts = zip(*(each.outer_numbers for each in parts), strict=True)
        return cls(
            any(each.has_values for each in parts),
            any(each.has_dates for each in parts),
            frozenset.intersection(*(each.possible for each in parts)),
            next(filter(None, (each.example for each in parts)), None),
            all(each.has_only_dots for each in parts),
            (frozenset.union(*firsts), frozenset.union(*lasts)),
        )

    @property
    def orders(self) -> frozenset[DateOrder]:
        """Those that remain, less the ones that no one would have meant."""
        orders, (firsts, lasts) = self.possible, self.outer_numbers
        if self.example is None:
            return frozenset({DateOrder.DMY})
        if self.has_only_dots and DateOrder.DMY in orders:
            orders -= {DateOrder.MDY}
        # Days vary more than years do.
        if len(orders) > 1 and len(lasts) < len(firsts):
            orders -= {DateOrder.YMD}
        return orders


def depends_on_order(text: pa.Array) -> Mask:
    """Marks the values that are dates of three numbers in some order."""
    return np.asarray(np.any(list(_fits(text).values()), axis=0))


def _fits(text: pa.Array) -> dict[DateOrder, Mask]:
    is_found = matches(text, _THREE_NUMBERS)
    found, _ = _possible_orders(pc.extract_regex(select(text, is_found), _THREE_NUMBERS))
    fits = {order: is_found.copy() for order in DateOrder}
    for order, fit in fits.items():
        fit[is_found] = found[order]
    return fits


def with_day_first(table: TextTable, column: str, order: DateOrder | None) -> pa.Array:
    """Raises for a date that only another order explains: those around it may be misread too."""
    text = table.columns[column]
    fits = _fits(text)
    is_affected = np.any(list(fits.values()), axis=0)
    if (is_other := is_affected if order is None else is_affected & ~fits[order]).any():
        row = int(is_other.argmax())
        others = "spelt like" if order is None else f"{FORMS[order]}, as was assumed of"
        raise InvalidArgumentError(
            f"{table.place(row)}: {text[row].as_py()!r} is not {others} the other dates in "
            f"{column!r}; spell them alike, or pass the right --date-order"
        )
    if order in (None, DateOrder.DMY):
        return text
    turned = r"\3/\1/\4\5" if order is DateOrder.MDY else r"\4/\3/\1\5"
    return rewrite(
        text, is_affected, lambda some: pc.replace_substring_regex(some, _THREE_NUMBERS, turned)
    )


def _possible_orders(parts: pa.StructArray) -> tuple[dict[DateOrder, Mask], list[np.ndarray]]:
    numbers = [parts.field(name).cast(pa.int64()).to_numpy() for name in "abc"]
    is_day = [(each >= 1) & (each <= 31) for each in numbers]
    is_month = [(each >= 1) & (each <= 12) for each in numbers]
    is_short = pc.binary_length(parts.field("c")).to_numpy() == 2
    fits = {
        DateOrder.DMY: is_day[0] & is_month[1],
        DateOrder.MDY: is_month[0] & is_day[1],
        DateOrder.YMD: is_month[1] & is_day[2] & is_short,
    }
    return fits, numbers
