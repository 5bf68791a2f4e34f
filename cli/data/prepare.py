"""From the files and flags of `train` to a `Dataset`, and the `Schema` that its model keeps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ...core.errors import InvalidArgumentError
from ...core.native.arrays import Floats, Words
from ..choices import FileFormat
from ..columns.features import Feature, ListFeature, StrayWords, columns_of_numbers, encode
from ..columns.labels import EMPTY, NULL_WORD, POSITIVE, LabelRule, LabelScale
from ..columns.lists import list_ids
from ..columns.numbers import parse_numbers
from ..columns.roles import ColumnRole, features_of
from ..columns.sample import RowSample
from ..reading.column_names import LABEL
from ..reading.formats.sparse_rows import SparseFile
from ..reading.opening import AnyFile, align_columns, open_files
from ..reading.text_table import Mask, select
from . import doubts
from .assign_roles import AS_BEFORE, ASKED, Plan, assign_roles, plan_roles
from .dataset import TRAIN, VALID, Dataset
from .doubts import Notify
from .match_columns import name_as_before, take_marks, with_habits
from .request import NoLabelError, Request
from .schema import Schema
from .spellings import settle_lists
from .splits import split_in_time
from .survey import BadRows, Survey

_MOST_NOTES, _MOST_SIGNATURES = 3, 256


@dataclass(frozen=True)
class Prepared:
    dataset: Dataset
    schema: Schema
    roles: list[ColumnRole]
    skipped_rows: int


def prepare(
    request: Request,
    scratch: Path,
    notify: Notify,
    on_rows: Callable[[int], None] = lambda rows: None,
) -> Prepared:
    """Roles and buckets come from the training rows alone, so that no held-out row leaks in."""
    options, earlier = replace(request.options, is_for_training=True), request.earlier
    request = replace(request, options=with_habits(options, earlier) if earlier else options)
    files, valid_files, label = _open_all(request, scratch)
    first, all_files = files[0], [*files, *valid_files]
    plan = plan_roles(files, label.column, request)
    group = request.group and first.resolve(request.group)
    _check_columns(all_files, plan, label, request)
    doubts.note_repeated_files(files, valid_files, notify)
    if earlier is not None and request.split_at is None:
        doubts.note_learnt_files(valid_files or files, earlier.signatures, notify)

    split = None
    if request.split_by is not None:
        column, remembered = first.resolve(request.split_by), earlier.date_orders if earlier else {}
        split = split_in_time(
            files, column, request.split_at, label, options.date_order, remembered
        )
    unused = {*plan.columns_with("label"), *plan.columns_with("drop")}
    used = [name for name in first.names if name not in unused]
    bad_rows, sample = BadRows(request.skip_bad_rows, notify), RowSample(used, request.seed)
    surveys = [Survey(files, label, TRAIN if valid_files else None, request.seed, split)]
    surveys[0].run(used, bad_rows, sample, on_rows)
    null_words_are_negative = surveys[0].census.null_words_are_negative
    blocks = surveys[0].blocks(0, null_words_are_negative)
    if valid_files:
        surveys.append(Survey(valid_files, label, VALID, request.seed))
        surveys[1].run(used, bad_rows, None, on_rows)
        blocks += surveys[1].blocks(len(files), null_words_are_negative)
    labelled = NULL_WORD + null_words_are_negative
    _note_unused_rows(surveys, labelled, bad_rows.count, notify)

    is_labelled = sample.kinds() < labelled
    labels, scale = _labels_of(sample, is_labelled, label, earlier)
    roles = assign_roles(all_files, plan, sample, is_labelled, labels, request, notify)
    features = features_of(roles, surveys[0].census.source)
    _require_settled(all_files, columns_of_numbers(features))
    if not request.resumes_version_1:
        _settle_all_lists(all_files, features, sample, request, notify)
    doubts.note_doubtful_columns(roles, sample, notify)
    doubts.note_absent_columns(valid_files, features, notify)
    trained = surveys[0].totals()[TRAIN, :labelled]
    dataset = Dataset(
        tuple(all_files),
        tuple(blocks),
        label,
        null_words_are_negative,
        features,
        request.seed,
        float(trained[POSITIVE] / trained.sum()),
        _try_features(sample, features, notify),
        scale,
        split,
        group,
    )
    return Prepared(dataset, _schema_of(dataset, files, roles, request), roles, bad_rows.count)


def _open_all(request: Request, scratch: Path) -> tuple[list[AnyFile], list[AnyFile], LabelRule]:
    options, earlier, name, valid_files = request.options, request.earlier, request.label.column, []
    expected = [*filter(None, [name]), *(earlier.columns if earlier else ())]
    files = open_files(request.paths, expected, options, scratch)
    if not (name or options.file_format is FileFormat.CRITEO or isinstance(files[0], SparseFile)):
        raise NoLabelError("name the column to predict with --label")
    if request.valid_paths:
        habits = files[0].habits(options)
        # The held-out files are probably written alike, but only the flags are binding.
        alike = replace(options.habits, file_format=habits.file_format, separator=habits.separator)
        valid_options = replace(options, habits=alike)
        valid_files = open_files(request.valid_paths, files[0].columns, valid_options, scratch)
    for file in (*files, *valid_files):
        if request.resumes_version_1:
            file.constants = {}
        if earlier is not None:
            name_as_before(file, earlier, options)
            take_marks(file, earlier, options)
    if not files[0].optional_columns():
        files[0].resolve(name or LABEL)
    align_columns(files, valid_files)
    return files, valid_files, replace(request.label, column=files[0].resolve(name or LABEL))


def _check_columns(
    files: Sequence[AnyFile], plan: Plan, label: LabelRule, request: Request
) -> None:
    others = map(files[0].resolve, filter(None, [request.split_by, request.group]))
    needed = [label.column, *others]
    if label.column in needed[1:]:
        raise InvalidArgumentError(
            f"{label.column!r} is the label, so it cannot be the column of --split-by or --group"
        )
    kept = [name for name, each in plan.kept.items() if isinstance(each[0], ListFeature)]
    for file in files:
        file.require_readable([*needed, *plan.histories, *plan.histories.values()])
        if not request.resumes_version_1:
            file.take_as_lists([*plan.columns_with("lists"), *kept], request.options.decimal)
    if label.needs_numbers:
        _require_settled(files, [label.column])


def _require_settled(files: Sequence[AnyFile], numeric: Sequence[str]) -> None:
    for file in files:
        file.settle_as(files[0].decimal_marks())
        file.require_settled(numeric)


def _note_unused_rows(surveys: Sequence[Survey], labelled: int, bad: int, notify: Notify) -> None:
    for census in (survey.census for survey in surveys):
        if lacking := census.counts[labelled : EMPTY + 1].sum():
            total, column = census.counts.sum(), census.rule.column
            notify(f"{lacking:,} of {total:,} rows have no {column}; left out")
    if totals := [place for survey in surveys for place in survey.rows_of_totals]:
        notify(f"{totals[0]} looks like a row of totals, but is read as an example; delete it")
    if bad:
        notify(f"skipped {bad:,} bad {'row' if bad == 1 else 'rows'} in all")


def _labels_of(
    sample: RowSample, is_labelled: Mask, label: LabelRule, earlier: Schema | None
) -> tuple[Floats, LabelScale | None]:
    if not label.is_numeric:
        return (sample.kinds()[is_labelled] == POSITIVE).astype(np.float32), None
    values = parse_numbers(select(sample.text(label.column), is_labelled)).values
    scale = (earlier and earlier.label_scale) or LabelScale.of(values)
    return scale.targets(values), scale


def _settle_all_lists(
    files: Sequence[AnyFile],
    features: Sequence[Feature],
    sample: RowSample,
    request: Request,
    notify: Notify,
) -> None:
    """Items are known from the earlier model, or else from the sample, which then follows suit."""
    lists = [each for each in features if isinstance(each, ListFeature)]
    items = {
        each: list_ids(sample.text(each.column), separator=each.separator).flatten().unique()
        for each in lists
        if request.earlier is None or each not in request.earlier.features
    }

    def is_known(feature: ListFeature, ids: Words) -> Mask:
        if request.earlier_knows is not None and feature not in items:
            return request.earlier_knows(feature, ids)
        return np.isin(ids, items[feature].to_numpy())

    notes: list[str] = []
    for file in files:
        settle_lists(file, features, request.options.list_separator, is_known, notes.append)
    for note in notes[:_MOST_NOTES]:
        notify(note)
    by_origin = {file.origin: file for file in files}
    for name in (each.column for each in lists):
        sample.rewrite(name, lambda table, own: by_origin[table.origin].list_text(table, own))


def _try_features(sample: RowSample, features: Sequence[Feature], notify: Notify) -> int:
    """Notes the text among numbers and times, and returns the bytes of an encoded row."""
    strays, rows, size = StrayWords(), 0, 0
    for part in sample.parts:
        inputs = encode(part.table, features, strays)
        rows += len(inputs)
        size += inputs.numbers.nbytes + sum(ids.nbytes for ids in inputs.ids_by_feature())
    for note in strays.notes(rows):
        notify(note)
    return size // rows + 4


def _schema_of(
    dataset: Dataset, files: Sequence[AnyFile], roles: Sequence[ColumnRole], request: Request
) -> Schema:
    first, options, earlier = files[0], request.options, request.earlier
    signatures = [file.signature() for file in files[-_MOST_SIGNATURES:]]
    signatures += earlier.signatures if earlier else ()
    dropped = [x.column for x in roles if not x.features and x.reason in (ASKED, AS_BEFORE)]
    orders = {name: order for name, order in first.date_orders.items() if order is not None}
    return Schema(
        FileFormat.CRITEO if options.file_format is FileFormat.CRITEO else FileFormat.AUTO,
        first.columns,
        dataset.label,
        dataset.features,
        first.decimal_marks(),
        habits=first.habits(options),
        date_orders=(earlier.date_orders if earlier else {}) | orders,
        # A column that must not be used stays out, even after a day on which it was absent.
        dropped=tuple(dict.fromkeys([*dropped, *_still_dropped(earlier, first)])),
        label_scale=dataset.label_scale,
        partitions=tuple(first.constants),
        signatures=tuple(dict.fromkeys(signatures))[:_MOST_SIGNATURES],
    )


def _still_dropped(earlier: Schema | None, file: AnyFile) -> list[str]:
    return [name for name in earlier.dropped if name not in file.names] if earlier else []
