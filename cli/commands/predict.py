"""The `predict` command: one prediction for each row of some files, in order."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch

from ... import Table
from ...core.errors import InvalidArgumentError
from ..columns.features import AnyTimeFeature, NumericFeature, StrayWords, encode
from ..columns.inputs import Inputs
from ..data.match_columns import open_like_training_data
from ..data.schema import Schema
from ..files import check_writable, is_stream, scratch_folder
from ..reading.options import ReadOptions
from ..reading.streams import files_in
from ..reading.text_table import refuse
from ..terminal import note
from ..trainer.model_folder import is_model_file, knowledge_of, load_trained, weight_tables
from ..trainer.models import score
from ..trainer.prediction_files import prediction_writer

_NOT_WRITTEN = {".xlsx", ".xls", ".gz", ".bz2", ".xz", ".zst", ".lz4", ".zip"}


def predict_files(
    folder: Path,
    paths: Sequence[Path],
    output: Path | None,
    keep: Sequence[str],
    options: ReadOptions,
) -> None:
    if output is not None:
        _check_output(output, folder, paths)
    model, schema = load_trained(folder)
    trained = [model.tables[name] for name in weight_tables(schema)]
    is_known = knowledge_of(model, schema)
    strays, unknown, rows = StrayWords(), _UnknownColumns(trained, schema), 0
    is_numeric = schema.label.is_numeric
    with scratch_folder() as scratch:
        files, kept = open_like_training_data(paths, schema, keep, options, scratch, is_known)
        name = "prediction" if is_numeric else "probability"
        with prediction_writer(output, files, kept, name, _digits(schema)) as writer:
            for file in files:
                # It takes two columns to tell a repeated header from a row.
                for _, table in file.scan({*kept, *schema.used, *file.columns[:2]}, refuse):
                    inputs = encode(file.respelled(table), schema.features, strays, trained)
                    unknown.add(inputs)
                    outputs = score(model, inputs).double()
                    writer.write(table, (outputs if is_numeric else torch.sigmoid(outputs)).numpy())
                    rows += len(table)
    for text in (*strays.notes(rows), *unknown.notes()):
        note(text)


def _digits(schema: Schema) -> int:
    """Those of a float32, and for a regression also those that all its labels share."""
    mean, unit = schema.label_scale or (0, 1)
    return min(7 + int(math.log10(max(abs(mean) / unit, 1))), 17)


class _UnknownColumns:
    """Finds columns with no value that the model knows, which suggests that they are mixed up."""

    def __init__(self, tables: Sequence[Table], schema: Schema) -> None:
        self._features, self._tables = schema.features, tables
        self._has_known: dict[int, bool | None] = {
            number: None
            for number, feature in enumerate(schema.features)
            if not isinstance(feature, NumericFeature | AnyTimeFeature)
        }

    def add(self, inputs: Inputs) -> None:
        ids = inputs.ids_by_feature()
        for number, has_known in self._has_known.items():
            if not has_known and len(ids[number]):
                found = self._tables[number].contains(ids[number].copy())
                self._has_known[number] = bool(found.any())

    def notes(self) -> list[str]:
        return [
            f"{self._features[number].column}: none of its values was seen in training"
            for number, has_known in self._has_known.items()
            if has_known is False
        ]


def _check_output(output: Path, folder: Path, paths: Sequence[Path]) -> None:
    if output.is_dir():
        raise InvalidArgumentError(f"{output} is a folder; -o takes the name of a file")
    if is_stream(output):
        return
    if output.suffix.lower() in _NOT_WRITTEN:
        raise InvalidArgumentError(
            f"-o {output}: predict writes CSV or Parquet, not {output.suffix}; choose another name"
        )
    is_data = output.exists() and any(
        path.exists() and output.samefile(path) for path in files_in(paths)
    )
    if is_data or is_model_file(folder, output.resolve()):
        raise InvalidArgumentError(f"-o {output} would overwrite an input; choose another name")
    check_writable(output.parent)
