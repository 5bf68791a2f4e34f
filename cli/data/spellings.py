"""Settles what each file means by 01/02/2024, and what separates the items of its lists."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import closing

import numpy as np
import pyarrow as pa

from ...core.errors import InvalidArgumentError
from ...core.native.arrays import Words
from ..choices import DateOrder
from ..columns.features import Feature, ListFeature
from ..columns.lists import MARKS, list_ids
from ..reading.opening import AnyFile
from ..reading.text_table import LIST_SEPARATOR, Mask, ignore
from ..reading.time_formats import FORMS, OrderEvidence

IsKnown = Callable[[ListFeature, Words], Mask]
_ROWS_TRIED = 2_000


def settle_dates(
    files: Sequence[AnyFile],
    columns: Collection[str],
    given: DateOrder | None,
    remembered: Mapping[str, DateOrder],
) -> dict[str, str]:
    """The flag decides, then a file's own dates, then the other files', then the model's.

    Returns the columns that stay in doubt, each with the reason.
    """
    doubts: dict[str, str] = {}
    found = [_evidence(file, columns) for file in files] if columns and given is None else []
    for column in columns:
        evidence = [each[column] for each in found]
        shown = {min(each.orders) for each in evidence if each.example and len(each.orders) == 1}
        usual = given or (shown.pop() if len(shown) == 1 else remembered.get(column))
        orders = [usual] * len(files)
        for number, own in enumerate(evidence):
            if own.has_dates and usual not in _allowed(own):
                orders[number] = min(own.orders, default=None)
                if len(own.orders) != 1:
                    doubts.setdefault(column, _doubt(column, own))
        if column not in doubts:
            for file, order in zip(files, orders, strict=True):
                file.date_orders[column] = order
    return doubts


def require_dates(doubts: Mapping[str, str]) -> None:
    for doubt in doubts.values():
        raise InvalidArgumentError(doubt)


def _allowed(evidence: OrderEvidence) -> Collection[DateOrder]:
    """Dots speak for the day first, whatever other files do. Few dates say little else."""
    return evidence.orders if evidence.has_only_dots else evidence.possible


def _doubt(column: str, evidence: OrderEvidence) -> str:
    if not evidence.orders:
        return f"{column!r} mixes dates of different orders ({evidence.example}); spell them alike"
    orders = sorted(evidence.orders)
    return (
        f"{evidence.example} in {column!r} may be {' or '.join(FORMS[each] for each in orders)}, "
        f"and no other date tells; pass {' or '.join(f'--date-order {each}' for each in orders)}"
    )


def _evidence(file: AnyFile, columns: Collection[str]) -> dict[str, OrderEvidence]:
    """From the whole file, unless its first dates are spelt so that no order matters."""
    found, open_columns = {name: OrderEvidence() for name in columns}, set(columns)
    with closing(file.scan(columns, ignore)) as blocks:
        for _, table in blocks:
            for name in sorted(open_columns):
                found[name].add(table, name)
                if found[name].has_values and not found[name].has_dates:
                    open_columns.remove(name)
            if not open_columns:
                break
    return found


def settle_lists(
    file: AnyFile, features: Sequence[Feature], given: str | None, is_known: IsKnown | None
) -> None:
    """Notes where a file separates items otherwise than the model's features do.

    Without the flag, that is where another separator gives far more items that the model knows.
    """
    lists = {each.column: each for each in features if isinstance(each, ListFeature)}
    own = {file.columns[number]: LIST_SEPARATOR for number in file.lists}
    in_text = lists.keys() - own.keys()
    first = file.first_block(in_text) if in_text and (given or is_known) else None
    for name, text in first.columns.items() if first else ():
        feature, text = lists[name], text[:_ROWS_TRIED]
        joined = "\n".join(text.to_pylist())
        if given is not None and (given in joined or feature.separator not in joined):
            own[name] = given
        elif is_known is not None:
            marks = [feature.separator, *(mark for mark in MARKS if mark in joined)]
            shares = [_known_share(feature, text, mark, is_known) for mark in marks]
            if max(shares) > 2 * shares[0] or feature.separator not in joined:
                own[name] = marks[int(np.argmax(shares))]
    for name, feature in lists.items():
        if own.get(name, feature.separator) != feature.separator:
            file.list_separators[name] = own[name], feature.separator


def _known_share(feature: ListFeature, text: pa.Array, mark: str, is_known: IsKnown) -> float:
    ids = list_ids(text, separator=mark).flatten().to_numpy().copy()
    return float(is_known(feature, ids).mean()) if len(ids) else 0.0
