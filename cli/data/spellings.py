"""Settles what each file means by 01/02/2024, and what separates the items of its lists."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import closing

import pyarrow as pa
import pyarrow.compute as pc

from ...core.errors import InvalidArgumentError
from ...core.native.arrays import Words
from ..choices import DateOrder
from ..columns.features import Feature, ListFeature
from ..columns.lists import MARKS, SURE_MARKS, list_ids
from ..reading.opening import AnyFile
from ..reading.text_table import LIST_SEPARATOR, Mask, ignore
from ..reading.time_formats import FORMS, OrderEvidence

IsKnown = Callable[[ListFeature, Words], Mask]
_ROWS_TRIED, _LEAST_LISTS, _MOSTLY = 2_000, 3, 0.6


def settle_dates(
    files: Sequence[AnyFile],
    columns: Collection[str],
    given: DateOrder | None,
    remembered: Mapping[str, DateOrder],
) -> dict[str, str]:
    """The flag decides, then the model's order if the dates allow it, then what they suggest.

    Returns the columns that stay in doubt, each with the reason.
    """
    doubts: dict[str, str] = {}
    found = [_evidence(file, columns) for file in files] if columns and given is None else []
    for column in columns:
        orders = [given] * len(files)
        if given is None:
            evidence = [each[column] for each in found]
            whole = OrderEvidence.joined(evidence)
            for number, own in enumerate(evidence):
                # Files that contradict each other are each taken by themselves.
                own = whole if whole.possible and own.has_dates else own
                if (known := remembered.get(column)) in own.possible or not own.has_dates:
                    orders[number] = known
                elif len(own.orders) == 1:
                    (orders[number],) = own.orders
                else:
                    doubts.setdefault(column, _doubt(column, own))
        if column not in doubts:
            for file, order in zip(files, orders, strict=True):
                file.date_orders[column] = order
    return doubts


def require_dates(doubts: Mapping[str, str]) -> None:
    for doubt in doubts.values():
        raise InvalidArgumentError(doubt)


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
    file: AnyFile,
    features: Sequence[Feature],
    given: str | None,
    is_known: IsKnown | None,
    notify: Callable[[str], None],
) -> None:
    """Finds where a file separates items otherwise than the model's features do."""
    lists = {each.column: each for each in features if isinstance(each, ListFeature)}
    own = {file.columns[number]: LIST_SEPARATOR for number in file.lists}
    in_text = lists.keys() - own.keys()
    first = file.first_block(in_text) if in_text and (given or is_known) else None
    for name, text in first.columns.items() if first else ():
        feature, values = lists[name], text[:_ROWS_TRIED].unique()
        joined = "\n".join(values.to_pylist())
        if given is not None and (given in joined or feature.separator not in joined):
            own[name] = given
        elif is_known is None or (share := _known_share(feature, values, is_known)) >= _MOSTLY:
            continue
        elif mark := _better_separator(feature, values, joined, is_known, share):
            own[name] = mark
            notify(f"{file.name}: {name} is split at {mark!r}, not at {feature.separator!r}")
        elif feature.separator not in joined and re.search(r"\w[^\w\n]+\w", joined):
            notify(
                f"{file.name}: no value of {name} splits at {feature.separator!r}, and the model "
                "knows few of them; if they are lists, pass --list-separator"
            )
    for name, feature in lists.items():
        if own.get(name, feature.separator) != feature.separator:
            file.list_separators[name] = own[name], feature.separator


def _better_separator(
    feature: ListFeature, values: pa.Array, joined: str, is_known: IsKnown, share: float
) -> str | None:
    """One that gives far more known items. A space may be part of an item, so it takes a few."""
    shares = {
        mark: _known_share(feature, values, is_known, mark)
        for mark in MARKS
        if mark in joined
        and (mark in SURE_MARKS or pc.match_substring(values, mark).true_count >= _LEAST_LISTS)
    }
    best = max(shares, key=shares.__getitem__, default=None)
    return best if best is not None and shares[best] > max(1.5 * share, _MOSTLY / 2) else None


def _known_share(
    feature: ListFeature, values: pa.Array, is_known: IsKnown, mark: str | None = None
) -> float:
    ids = list_ids(values, separator=mark or feature.separator).flatten().to_numpy().copy()
    return float(is_known(feature, ids).mean()) if len(ids) else 1.0
