"""Reads dates and times out of text columns, and takes them apart."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...core.native.arrays import Words
from ..reading.number_formats import is_missing
from ..reading.text_table import Mask, as_mask, matches, select
from ..reading.time_formats import MONTHS, SPELLINGS
from .numbers import Values, parse_numbers

Part = Literal["time", "hour", "weekday", "day", "month"]

HOUR, DAY = 3_600, 86_400
# From 1979 to 2128. Smaller and larger numbers are more likely something else.
_FIRST_SECOND, _LAST_SECOND = 3e8, 5e9
# As in POSIX, the years 69 to 99 are in the last century.
_FIRST_OLD_YEAR = 69
# As pandas and MySQL write it.
_NO_TIME = r"^(NaT|0000-00-00( 00:00:00)?)$"
_A_NUMBER = r"^\d+(\.\d*)?([eE]\+?\d+)?$"


@dataclass(frozen=True)
class Times:
    clock: Values
    """Seconds from 1970 to the time as it is written. NaN where it is missing or unreadable."""
    offsets: Values
    """The seconds by which that clock is ahead of UTC."""
    unreadable: Mask

    def part(self, part: Part) -> Values:
        """The hour and the calendar are the writer's own, since habits follow the local clock."""
        if part == "time":
            return self.clock - self.offsets
        if part == "hour":
            return np.asarray(np.floor(self.clock / HOUR) % 24)
        days = np.floor(self.clock / DAY)
        if part == "weekday":
            return np.asarray((days + 3) % 7)  # from Monday
        dates = np.nan_to_num(days).astype(np.int64).astype("datetime64[D]")
        months = dates.astype("datetime64[M]")
        numbers = (dates - months).astype(np.int64) if part == "day" else months.astype(int) % 12
        return np.where(np.isnan(days), np.nan, numbers)


def parse_times(text: pa.Array) -> Times:
    """Takes the `SPELLINGS`, time since 1970 in seconds to nanoseconds, and 20240301."""
    encoded = text.dictionary_encode()
    spellings, indices = encoded.dictionary, encoded.indices.to_numpy()
    clock, offsets = np.full(len(spellings), np.nan), np.zeros(len(spellings))
    is_present = ~is_missing(spellings) & ~matches(spellings, _NO_TIME)
    is_number = matches(spellings, _A_NUMBER)
    clock[is_number] = _from_numbers(parse_numbers(select(spellings, is_number)).values)
    left = np.flatnonzero(is_present & ~is_number)
    if (plain := _plain_iso(spellings.take(left))) is not None:
        clock[left], left = plain, left[:0]
    for pattern in SPELLINGS:
        if not len(left):
            break
        parts = pc.extract_regex(spellings.take(left), pattern)
        is_match = as_mask(parts.is_valid())
        clock[left[is_match]], offsets[left[is_match]] = _from_parts(select(parts, is_match))
        left = left[~is_match]
    return Times(clock[indices], offsets[indices], (np.isnan(clock) & is_present)[indices])


def _plain_iso(text: pa.Array) -> Values | None:
    """A fast path for the commonest spelling."""
    try:
        pc.utf8_rtrim(text[:8], "Z").cast(pa.timestamp("us"))  # a cast is slow to fail
        moments = pc.utf8_rtrim(text, "Z").cast(pa.timestamp("us"))
    except pa.ArrowInvalid:
        return None
    seconds, millionths = np.divmod(moments.cast(pa.int64()).to_numpy(), 10**6)
    return np.asarray(seconds + millionths / 1e6)


def _from_parts(parts: pa.StructArray) -> tuple[Values, Values]:
    blank = pa.repeat(pa.scalar("", pa.large_string()), len(parts))
    texts = {field.name: pc.utf8_lower(parts.field(field.name)) for field in parts.type}

    def number(name: str, absent: int = 0) -> Values:
        digits = pc.replace_substring(texts.get(name, blank), ",", ".")
        return np.nan_to_num(parse_numbers(digits).values, nan=absent)

    def starts(name: str, prefix: str) -> Mask:
        return as_mask(pc.starts_with(texts.get(name, blank), prefix))

    named = pc.index_in(pc.utf8_slice_codeunits(texts.get("month", blank), 0, 3), pa.array(MONTHS))
    month = np.where(
        as_mask(named.is_valid()), named.fill_null(0).to_numpy() + 1, number("month", 1)
    )
    year, hour = number("year", 1970), number("hour")
    is_short = pc.binary_length(texts.get("year", blank)).to_numpy() == 2
    year = year + is_short * np.where(year < _FIRST_OLD_YEAR, 2000, 1900)
    hour = np.where(starts("half", "a") & (hour == 12), 0, hour)
    hour = np.where(starts("half", "p") & (hour < 12), hour + 12, hour)
    clock = _seconds(year, month, number("day", 1), hour, number("minute"), number("second"))
    minutes = 60 * np.abs(number("zone_hour")) + number("zone_minute")
    return clock, np.where(starts("zone_hour", "-"), -60, 60) * minutes


def _from_numbers(numbers: Values) -> Values:
    clock = np.full(len(numbers), np.nan)
    numbers = np.where(numbers < 1e19, numbers, 0)
    for per_second in (1, 1e3, 1e6, 1e9):
        seconds = numbers / per_second
        clock = np.where((seconds >= _FIRST_SECOND) & (seconds < _LAST_SECOND), seconds, clock)
    # Digits alone: 20240301, perhaps with the hour, minute and second, or 24030118 as Avazu has.
    for scale, century in ((1e4, 2e13), (1e6, 0), (1e4, 0), (1e2, 0), (1, 0)):
        digits = numbers * scale + century
        is_meant = (digits >= 1.9e13) & (digits < 2.1e13) & (numbers == np.floor(numbers))
        # Not the hours of 2019 and 2020, which look like dates.
        is_short = (numbers < 1e8) & ((numbers < 1.9e7) | (numbers >= 2.1e7))
        is_meant &= (numbers >= 1e7) & (is_short | (century == 0))
        whole: Words = np.where(is_meant, digits, 0).astype(np.int64)
        found = _seconds(whole // 10**10, *(whole // 10**n % 100 for n in (8, 6, 4, 2, 0)))
        is_valid = is_meant & ~np.isnan(found)
        # Ten digits are also the seconds of the years 2030 to 2036, unless all of them fit.
        if (scale, century) != (1e4, 0) or (is_valid == is_meant).all():
            clock = np.where(is_valid, found, clock)
    return clock


def _seconds(year: np.ndarray, month: np.ndarray, day: np.ndarray, *time: np.ndarray) -> Values:
    """NaN for a date or a time that does not exist."""
    hour, minute, second = time
    months = ((year - 1970) * 12 + month - 1).astype(np.int64)
    starts = np.stack([months, months + 1]).astype("datetime64[M]").astype("datetime64[D]")
    first, after = starts.astype(np.int64)
    exists = (month >= 1) & (month <= 12) & (day >= 1) & (day <= after - first)
    exists &= ((hour < 24) | (hour + minute + second == 24)) & (minute < 60) & (second < 61)
    return np.where(exists, (first + day - 1) * DAY + hour * HOUR + minute * 60 + second, np.nan)
