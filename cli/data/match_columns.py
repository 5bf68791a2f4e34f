"""Finds a trained model's columns in new files."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...core.errors import InvalidArgumentError
from ..choices import FileFormat
from ..columns.features import ListFeature, columns_of_numbers, columns_of_times
from ..columns.labels import POSITIVE, UNREADABLE, Kinds, LabelRule
from ..reading.column_names import find, is_positional, names_in, plain
from ..reading.formats.delimited import DelimitedFile
from ..reading.formats.sparse_rows import SparseFile
from ..reading.opening import AnyFile, open_files
from ..reading.options import ReadOptions
from ..reading.text_table import listing
from ..terminal import note
from .schema import Schema
from .spellings import IsKnown, require_dates, settle_dates, settle_lists


def open_like_training_data(
    paths: Sequence[Path],
    schema: Schema,
    keep: Sequence[str],
    options: ReadOptions,
    scratch: Path,
    is_known: IsKnown,
) -> tuple[list[AnyFile], list[str]]:
    """The files, with the model's names for its columns, and the names of those to keep."""
    options = with_habits(options, schema)
    files, used = open_files(paths, schema.columns, options, scratch), schema.used
    for file in files:
        _name_by_position(file, schema, options)
        _fit_optional_columns(file, schema)
        file.adopt_names(used)
    kept = list(dict.fromkeys(map(_resolver(files), names_in(keep, files[0].names))))
    commas = [
        x.column for x in schema.features if isinstance(x, ListFeature) and x.separator == ","
    ]
    for file in files:
        file.fit_to([*file.names, *kept])
        file.adopt_names(list(dict.fromkeys([*used, *kept])))
        file.require_readable({*used, *kept})
        # A model of version 1 reads its lists as it always has, unless the flag says otherwise.
        known = is_known if schema.version > 1 else None
        settle_lists(file, schema.features, options.list_separator, known, note)
        own_commas = [name for name, (own, _) in file.list_separators.items() if own == ","]
        file.take_as_lists([*commas, *own_commas], options.decimal)
        take_marks(file, schema, options)
        file.require_settled(columns_of_numbers(schema.features))
    times = columns_of_times(schema.features)
    require_dates(settle_dates(files, times, options.date_order, schema.date_orders))
    return files, kept


def with_habits(options: ReadOptions, schema: Schema) -> ReadOptions:
    if options.file_format is FileFormat.AUTO and schema.file_format is FileFormat.CRITEO:
        options = replace(options, file_format=FileFormat.CRITEO)
    return replace(options, habits=schema.habits)


def take_marks(file: AnyFile, schema: Schema, options: ReadOptions) -> None:
    """The model's decimal marks hold where the file shows none."""
    file.settle_as(schema.decimal_marks)
    is_alike = isinstance(file, DelimitedFile) and file.layout.separator == schema.habits.separator
    for position, name in enumerate(file.columns if is_alike and not options.decimal else ()):
        if name in schema.decimal_marks:
            file.marks.settled.setdefault(position, schema.decimal_marks[name])


def name_as_before(file: AnyFile, schema: Schema, options: ReadOptions) -> None:
    """For training from an earlier model, some of whose columns the file may lack."""
    if not file.has_header and len(file.columns) != len(schema.columns):
        raise InvalidArgumentError(
            f"{file.name} has {len(file.columns)} columns and no header, so pass --names to say "
            f"which of the earlier model's they are: {listing(schema.columns)}"
        )
    _take_given_names(file, schema, options)
    if not file.has_header:
        file.columns = schema.columns
    if isinstance(file, SparseFile):
        file.fit_to(schema.columns)
    known = dict.fromkeys([*schema.columns, *schema.used])
    file.adopt_names([name for name in known if _has_alone(file, name, list(known))])


def _has_alone(file: AnyFile, name: str, others: Sequence[str]) -> bool:
    """Whether a column of the file is `name`, and is not closer to one of the `others`."""
    found = find(name, file.names)
    return found is not None and find(found, others) == name


def _resolver(files: Sequence[AnyFile]) -> Callable[[str], str]:
    def resolve(name: str) -> str:
        return next((file for file in files if find(name, file.names)), files[0]).resolve(name)

    return resolve


def _fit_optional_columns(file: AnyFile, schema: Schema) -> None:
    lacking = [name for name in schema.used if find(name, file.names) is None]
    if isinstance(file, SparseFile):
        file.fit_to(schema.columns)
    elif file.optional_columns() and 0 < len(lacking) < len(schema.used):
        file.fit_to(lacking)
        note(f"no row of {file.name} has {listing(lacking)}; read as missing")
    elif folders := [name for name in lacking if name in schema.partitions]:
        file.constants |= dict.fromkeys(folders, "")
        note(
            f"{file.name} has no {listing(folders)}, which the model learnt from folders named "
            f"like {folders[0]}=...; read as missing"
        )
    for name in schema.used if file.optional_columns() else ():
        alike = [
            key for key in file.columns if plain(key) == plain(name) and key not in schema.columns
        ]
        if alike and name in file.columns:
            note(f"{file.name} has the keys {name!r} and {alike[0]!r}; only the first is read")


def _take_given_names(file: AnyFile, schema: Schema, options: ReadOptions) -> None:
    """Where --names replaced the training files' header, a file with that header is read alike."""
    header = schema.habits.header
    if isinstance(file, DelimitedFile) and header and options.names is None:
        given = dict(zip(header, schema.columns, strict=False))
        if len(given) == len(header) and set(file.layout.header or [None]) <= given.keys():
            file.columns = tuple(given[cell] for cell in file.layout.header or ())


def _name_by_position(file: AnyFile, schema: Schema, options: ReadOptions) -> None:
    if options.file_format is FileFormat.CRITEO:
        _resolve_empty_last_column(file, schema)
        return
    if not isinstance(file, DelimitedFile) and not all(map(is_positional, schema.columns)):
        return
    _take_given_names(file, schema, options)
    had_no_header = schema.habits.has_no_header or all(map(is_positional, schema.columns))
    if file.has_header:
        named = [find(name, file.names) is not None for name in schema.used]
        is_named = all(named) or (any(named) and not all(map(is_positional, schema.columns)))
        if is_named or not had_no_header or options.names or file.optional_columns():
            return
        if options.header is None:
            raise InvalidArgumentError(
                f"{file.name} seems to start with a header, but the model was trained without one "
                "and finds its columns by position; pass --header to skip that line, or "
                "--no-header if it is a row"
            )
    elif options.header is None and not had_no_header:
        raise InvalidArgumentError(
            f"{file.name} seems to have no header. Pass --no-header if its columns are in the "
            f"order of the training data, with or without the label: {listing(schema.columns)}"
        )
    # Leaving the label out shifts the columns after it.
    forms = [schema.columns, _unlabelled(schema)]
    if isinstance(file, DelimitedFile) and file.layout.may_end_with_separator:
        forms.append((*schema.columns, ""))
    for names in forms:
        if len(names) == len(file.columns):
            file.columns = names
            _resolve_empty_last_column(file, schema)
            return
    raise InvalidArgumentError(
        f"{file.name} has {len(file.columns)} columns and no header, but the model needs these, "
        f"with or without {schema.label.column}: {listing(schema.columns)}"
    )


def _unlabelled(schema: Schema) -> tuple[str, ...]:
    return tuple(name for name in schema.columns if name != schema.label.column)


def _resolve_empty_last_column(file: AnyFile, schema: Schema) -> None:
    """Tells rows with a label from rows with none and a trailing separator, which are as wide."""
    label, last = schema.label, schema.columns[-1]
    if not isinstance(file, DelimitedFile) or not file.layout.may_end_with_separator:
        return
    is_as_wide = file.columns == schema.columns and file.layout.width <= len(file.columns)
    if not is_as_wide or last == label.column:
        return
    kinds = _first_labels(file, label)
    if len(kinds) and (kinds == UNREADABLE).all():
        file.columns = (*_unlabelled(schema), "")
    # Training files with such separators leave a last column that the model does not use.
    elif len(kinds) and any(feature.column == last for feature in schema.features):
        doubt = (
            f"{file.name} has no header and its last column is empty: either {last} is missing, "
            f"or the label {label.column} is left out and each line ends with a separator"
        )
        if not _look_like_labels(kinds, label):
            raise InvalidArgumentError(
                f"{doubt}. Remove those separators, or add a header: {listing(schema.columns)}"
            )
        note(f"{doubt}. It is read as having the label; if not, remove those separators")


def _first_labels(file: DelimitedFile, label: LabelRule) -> Kinds:
    """The kinds of the values in the label's column, in the first block."""
    if (table := file.first_block([label.column])) is None:
        return np.empty(0, np.int8)
    return label.kinds(file.respelled(table).columns[label.column])


def _look_like_labels(kinds: Kinds, label: LabelRule) -> bool:
    if label.needs_numbers:  # any number would pass
        return False
    if label.positive is not None:
        return POSITIVE in kinds
    return UNREADABLE not in kinds and bool((kinds <= POSITIVE).any())
