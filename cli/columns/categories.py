"""The ids of categories. Spellings of one value get one id."""

from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ... import Table, hash_ids
from ...core.native.arrays import Words
from ..reading.text_table import (
    bytes_and_offsets,
    matches,
    normalize,
    rewrite,
    select,
)
from .kernels.values import mark_doubtful

# With a point or a plus sign, since 1e5 may be a hexadecimal id.
SCIENTIFIC = r"^-?\d(\.\d+[eE]\+?|[eE]\+)\d\d?$"
_DAY, _TIME = r"\d{4}-\d\d-\d\d", r"\d\d:\d\d:\d\d"

# A stored model holds the hashes of what these give, so changing one needs a new format version.
_RESPELLINGS = (
    # What programs write for a missing value. Not NA or None, which can be a country or a choice.
    (r"(?i)^(null|nan|\\N|#N/A|<NA>)$", ""),
    (r"(?i)^true$", "true"),
    (r"(?i)^false$", "false"),
    # Exports write 7 as 7.0 as soon as the column has a gap.
    (r"^(-?\d+|-?\d{1,3}(,\d{3})+)\.0+$", r"\1"),
    (r"^0E-\d+$", "0"),
    ("\N{NO-BREAK SPACE}", " "),
    (rf"^({_DAY})[T ]({_TIME})(\.0+|(\.\d*[1-9])0*)?(Z|\+00:?00)?$", r"\1 \2\4"),
    (rf"^({_DAY})[T ]({_TIME})(\.0+|(\.\d*[1-9])0*)?([+-]\d\d):?(\d\d)$", r"\1 \2\4\5:\6"),
    (rf"^({_TIME})(\.0+|(\.\d*[1-9])0*)$", r"\1\3"),
    (rf"^({_DAY}) 00:00:00$", r"\1"),
)
_GROUPED = r"^-?[1-9]\d{0,2}(,\d{3})+$"
_ANY_RESPELLING = "|".join(
    f"(?:{pattern})" for pattern in (*dict(_RESPELLINGS), _GROUPED, SCIENTIFIC, r"[^\x00-\x7f]")
)


def category_ids(text: pa.Array, trained: Table | None = None) -> Words:
    """`trained` is the feature's table in a stored model."""
    ids: Words = hash_ids(text).numpy()
    doubtful = np.zeros(len(text), np.bool_)
    mark_doubtful(*bytes_and_offsets(text), doubtful)
    if doubtful.any():
        encoded = select(text, doubtful).dictionary_encode()
        spellings = encoded.dictionary
        spellings = rewrite(spellings, matches(spellings, _ANY_RESPELLING), _respell)
        ids[doubtful] = _ids_of(spellings, trained)[encoded.indices.to_numpy()]
    return ids


def _ids_of(spellings: pa.Array, trained: Table | None) -> Words:
    ids = hash_ids(spellings)
    if trained is not None:
        # The first release, with pyarrow 25 or older, hashed text with its accents decomposed.
        split = hash_ids(normalize(spellings, "NFD"))
        ids = split.where(trained.contains(split), ids)
    result: Words = ids.numpy()
    return result


def _respell(text: pa.Array) -> pa.Array:
    text = rewrite(normalize(text, "NFC"), matches(text, SCIENTIFIC), _written_out)
    for pattern, replacement in _RESPELLINGS:
        text = pc.replace_substring_regex(text, pattern, replacement)
    return rewrite(text, matches(text, _GROUPED), lambda some: pc.replace_substring(some, ",", ""))


def _written_out(text: pa.Array) -> pa.Array:
    """R writes the id 100000 as 1e+05, NumPy as 1.000000000000000000e+05, Spark 10**7 as 1.0E7."""
    return pa.array([f"{Decimal(each).normalize():f}" for each in text.to_pylist()], text.type)
