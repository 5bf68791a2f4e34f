"""Checks of plain arguments. Each returns the value as a standard type."""

import difflib
import math
import numbers
import os
import re
from collections.abc import Collection
from pathlib import Path
from urllib.parse import unquote, urlsplit

from .errors import InvalidArgumentError
from .urls import Url


def suggestion(name: object, known: Collection[str]) -> str:
    """A clause that offers the nearest known name, or nothing."""
    close = difflib.get_close_matches(str(name), known, n=1)
    return f" (did you mean {close[0]!r}?)" if close else ""


def check_choice(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise InvalidArgumentError(
            f"{name} must be one of {', '.join(choices)}, got {value!r}{suggestion(value, choices)}"
        )
    return value


def check_int(name: str, value: object, low: int, high: int) -> int:
    if type(value) is not int:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise InvalidArgumentError(f"{name} must be an int, got {value!r:.100}")
        value = int(value)
    if not low <= value <= high:
        raise InvalidArgumentError(f"{name} must be from {low:,} to {high:,}, got {value:,}")
    return value


def check_word(name: str, value: object) -> int:
    """Any 64 bits, given signed or unsigned, as a signed int."""
    return (check_int(name, value, -(2**63), 2**64 - 1) + 2**63) % 2**64 - 2**63


def check_float(name: str, value: object, *, below: float = 3.4e38) -> float:
    """A number from 0 up to `below`, which by default is what float32 can hold."""
    try:
        number = math.nan if isinstance(value, (bool, str, bytes)) else float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError, RuntimeError):
        number = math.nan
    if not 0 <= number < below:
        raise InvalidArgumentError(
            f"{name} must be a number, at least 0 and under {below:g}, got {value!r:.100}"
        )
    return number


def check_seconds(name: str, value: object) -> float:
    seconds = check_float(name, value, below=1e8)
    if seconds == 0:
        raise InvalidArgumentError(f"{name} must be more than 0 seconds")
    return seconds


def check_folder(name: str, value: object) -> Path:
    if not isinstance(value, (str, os.PathLike)) or value == "" or "\0" in str(value):
        raise InvalidArgumentError(f"{name} must name a folder, got {value!r:.100}")
    return check_local(name, value)


def check_local(name: str, value: str | os.PathLike[str]) -> Path:
    """Refuses a URL, which would otherwise become a folder named `s3:`."""
    if scheme := _scheme_of(value):
        raise InvalidArgumentError(
            f"{name} must be a path on a file system, but is a URL ({scheme}://); only checkpoints "
            "and exports can be in object storage"
        )
    return Path(value)


def check_location(name: str, value: object) -> Path | Url:
    """A folder, or a prefix in a bucket."""
    if isinstance(value, Url):
        return value
    if not isinstance(value, (str, os.PathLike)) or not (scheme := _scheme_of(value)):
        return check_folder(name, value)
    text = os.fspath(value)
    if "://" not in text and scheme != "file":
        raise InvalidArgumentError(
            f"{name} starts with {scheme}:/, as a URL does that has been through pathlib or "
            f"os.path; pass it as a str that starts with {scheme}://"
        )
    if scheme != "file":
        return Url.parse(text, name)
    found = urlsplit(text)
    if found.netloc not in ("", "localhost") or found.query or found.fragment:
        raise InvalidArgumentError(f"{name} must have the form file:///folder, got {text!r:.100}")
    return check_folder(name, unquote(found.path))


def _scheme_of(path: str | os.PathLike[str]) -> str | None:
    """pathlib leaves one slash of the two."""
    found = re.match(r"([a-z][a-z0-9+.-]+):/", os.fsdecode(path), re.IGNORECASE)
    return found[1].lower() if found else None
