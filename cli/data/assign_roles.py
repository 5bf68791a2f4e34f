"""Gives each column its role: from a flag, an earlier model, the file's format, or its values."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec
import pyarrow as pa

from ...core.errors import InvalidArgumentError
from ...core.native.arrays import Floats
from ..choices import FileFormat
from ..columns.features import Feature, ListFeature, columns_of_times
from ..columns.roles import (
    ColumnRole,
    Evidence,
    RoleOverrides,
    forced_role,
    holds_times,
    infer_role,
    time_role,
)
from ..columns.sample import RowSample
from ..reading.column_names import CRITEO_NUMERIC, GivenRole, names_in, role_in_name
from ..reading.opening import AnyFile
from ..reading.text_table import LIST_SEPARATOR, Mask, TextTable, select
from ..reading.time_formats import with_day_first
from .doubts import Notify
from .request import Request
from .spellings import require_dates, settle_dates

ASKED, AS_BEFORE = "as asked", "as in the earlier model"


@dataclass(frozen=True)
class Plan:
    """The roles that are known before any row is read."""

    given: dict[str, GivenRole]
    kept: dict[str, tuple[Feature, ...]]
    """An earlier model's features, by column."""
    histories: dict[str, str]

    def columns_with(self, flag: str) -> list[str]:
        return [name for name, role in self.given.items() if role.flag == flag]


def plan_roles(files: Sequence[AnyFile], label: str, request: Request) -> Plan:
    first = files[0]
    named = {flag: names_in(each, first.names) for flag, each in vars(request.overrides).items()}
    flags = RoleOverrides(**named).flags_by_column(label, first.resolve)
    histories = {first.resolve(own): first.resolve(item) for own, item in request.histories}
    for own, item in histories.items():
        if item in histories:
            raise InvalidArgumentError(f"--history {own}={item} needs single items in {item!r}")
        for name, flag in ((own, "lists"), (item, "categorical")):
            if flags.setdefault(name, flag) != flag:
                raise InvalidArgumentError(
                    f"--history {own}={item} needs lists in {own!r} and categories in {item!r}, "
                    f"but {name!r} is also named by --{flags[name]}"
                )
    given = {name: GivenRole(flag, ASKED) for name, flag in flags.items()}
    kept = {}
    for name in first.names:
        before = (
            [x for x in request.earlier.features if x.column == name] if request.earlier else []
        )
        if before and _agrees(before, flags.get(name), histories.get(name)):
            kept[name] = tuple(before)
        elif name not in given and (role := _role_without_flag(name, files, request)):
            given[name] = role
    for file in files:
        for position, kind in file.unusable.items():
            if flags.get(name := file.columns[position]) != "drop":
                given[name] = GivenRole("drop", f"holds {kind[:60]}")
                kept.pop(name, None)
    return Plan(given, kept, histories)


def _agrees(features: Sequence[Feature], flag: str | None, history_of: str | None) -> bool:
    """Whether a flag asks for what a column's features are already, as a daily command would."""
    first = features[0]
    if history_of is not None:
        return isinstance(first, ListFeature) and first.history_of == history_of
    roles = {"categorical": "categorical", "numeric": "numeric", "lists": "list", "times": "time"}
    return flag is None or (roles.get(flag) == first.role and (flag == "times" or not features[1:]))


def _role_without_flag(name: str, files: Sequence[AnyFile], request: Request) -> GivenRole | None:
    if request.earlier is not None and request.earlier.was_dropped(name):
        return GivenRole("drop", AS_BEFORE)
    if request.options.file_format is FileFormat.CRITEO and name in files[0].columns:
        return GivenRole("numeric" if name in CRITEO_NUMERIC else "categorical", "Criteo's format")
    roles = (file.given_role(name) for file in files)
    return next(filter(None, roles), None if request.resumes_version_1 else role_in_name(name))


def assign_roles(
    files: Sequence[AnyFile],
    plan: Plan,
    sample: RowSample,
    is_labelled: Mask,
    labels: Floats,
    request: Request,
    notify: Notify,
) -> list[ColumnRole]:
    """Also settles the order of dates in `files`, of which the first is a training file."""
    times = _settle_times(files, plan, sample, request, notify)
    split_by = request.split_by and files[0].resolve(request.split_by)

    def role_of(name: str) -> ColumnRole:
        given = plan.given.get(name)
        if name in plan.kept:
            return ColumnRole(name, plan.kept[name], AS_BEFORE)
        if given is not None and given.flag == "drop":
            return ColumnRole(name, (), given.reason)
        text = select(sample.text(name), is_labelled)
        separator = request.options.list_separator
        if request.resumes_version_1 or all(_has_own_lists(file, name) for file in files):
            separator = LIST_SEPARATOR
        column = Evidence(
            name,
            text,
            labels,
            sample.rows_seen,
            sample.distinct_share(name),
            separator,
            name == split_by,
        )
        if given is None and times.get(name) and (role := time_role(column, "times")):
            return role
        if given is None:
            return infer_role(column, only_bars=request.resumes_version_1 or name in times)
        role = forced_role(column, given)
        if name in plan.histories:
            shared = msgspec.structs.replace(role.features[0], history_of=plan.histories[name])
            return replace(role, features=(shared,))
        return role

    return [role_of(name) for name in files[0].names if name not in plan.columns_with("label")]


def _has_own_lists(file: AnyFile, name: str) -> bool:
    return any(file.columns[position] == name for position in file.lists)


def _settle_times(
    files: Sequence[AnyFile], plan: Plan, sample: RowSample, request: Request, notify: Notify
) -> dict[str, bool]:
    """The columns of times, and whether each can be read. Only an inferred one may be in doubt."""
    kept = columns_of_times([feature for each in plan.kept.values() for feature in each])
    needed = list(dict.fromkeys([*plan.columns_with("times"), *kept]))
    free = [name for name in files[0].names if name not in plan.given | plan.kept]
    found = [name for name in free if holds_times(name, sample.text(name))]
    found = [] if request.resumes_version_1 else found
    # The column that splits the rows was settled before the first pass.
    unsettled = [name for name in (*needed, *found) if name not in files[0].date_orders]
    remembered = request.earlier.date_orders if request.earlier else {}
    doubts = settle_dates(files, unsettled, request.options.date_order, remembered)
    require_dates({name: doubt for name, doubt in doubts.items() if name in needed})
    by_origin = {file.origin: file for file in files}

    def respell(table: TextTable, name: str) -> pa.Array:
        return with_day_first(table, name, by_origin[table.origin].date_orders[name])

    for name in unsettled:
        if name in doubts:
            notify(f"{doubts[name]}. Until then it is read as text, without hour or weekday")
        else:
            sample.rewrite(name, respell)
    return {name: name not in doubts for name in (*needed, *found)}
