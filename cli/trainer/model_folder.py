"""The model folder: `model.json` says how to read the data, and names the model's export.

The export gets a new name and is published first. Replacing `model.json` is then the one step that
switches from an earlier model to the new one, so a crash leaves one of them whole.
"""

import json
import re
import secrets
import shutil
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
import numpy as np
import pyarrow as pa

from ... import ExportedModel, export, load_model
from ...core.errors import InvalidArgumentError
from ...core.files import is_draft
from ..choices import FileFormat
from ..columns.features import Feature, encode
from ..columns.inputs import Inputs
from ..columns.labels import LabelRule
from ..files import check_writable, write_json
from ..reading.text_table import TextTable
from .models import Model

DESCRIPTION_FILE = "model.json"
FORMAT_VERSION = 1

_EXPORT_FOLDER = re.compile(r"export-[0-9a-f]{16}")

T = TypeVar("T")


class _Header(msgspec.Struct):
    format: Literal["sparseloom-trainer-model"]
    version: Any = None


class _Export(msgspec.Struct):
    export: str

    def __post_init__(self) -> None:
        if not _EXPORT_FOLDER.fullmatch(self.export):
            raise ValueError(f"{self.export!r} is not the name of an export")


@dataclass(frozen=True)
class Schema:
    """How the training files were read, so that new files can be read alike."""

    file_format: FileFormat
    columns: tuple[str, ...]
    label: LabelRule
    features: tuple[Feature, ...]
    decimal_marks: dict[str, str]
    """For new files in which nothing tells what 1,500 means."""


def check_output_folder(folder: Path, other_files: Collection[str]) -> None:
    """Refuse a folder where saving would fail, or would replace what no earlier run wrote."""
    check_writable(folder)
    try:
        _read_description(folder)
    except InvalidArgumentError as error:
        for name in (DESCRIPTION_FILE, *other_files):
            if (folder / name).exists():
                raise InvalidArgumentError(
                    f"{folder / name} exists and is not from an earlier run that this version can "
                    "replace; move it or choose another --out"
                ) from error


def is_model_file(folder: Path, path: Path) -> bool:
    if _EXPORT_FOLDER.fullmatch(path.parent.name):
        return path.parent.parent.resolve() == folder.resolve()
    return path.name == DESCRIPTION_FILE and path.parent.resolve() == folder.resolve()


def save_model(folder: Path, model: Model, schema: Schema) -> None:
    export_name = f"export-{secrets.token_hex(8)}"
    description = {
        **msgspec.to_builtins(_Header("sparseloom-trainer-model", FORMAT_VERSION)),
        "model": model.name,
        "dim": model.dim,
        "export": export_name,
        **msgspec.to_builtins(schema),
    }
    export(model, _example(schema).tensors(), folder / export_name)
    write_json(folder / DESCRIPTION_FILE, description)
    # The replaced export, and any that a killed run left whole or as a draft.
    for path in list(folder.iterdir()):
        is_ours = _EXPORT_FOLDER.fullmatch(path.name) or is_draft(path)
        if is_ours and path.name != export_name:
            shutil.rmtree(path, ignore_errors=True)


def export_folder(folder: Path) -> Path:
    """Where the model in a trainer's folder is."""
    return folder / _parse(_read_description(folder), _Export, folder).export


def load_trained(folder: Path) -> tuple[ExportedModel, Schema]:
    description = _read_description(folder)
    name = _parse(description, _Export, folder).export
    schema = _parse(description, Schema, folder)
    model = load_model(folder / name, mmap=True, verify=True)
    if set(model.tables) != {*table_names(schema, "weights"), *table_names(schema, "vectors")}:
        raise InvalidArgumentError(
            f"the model in {folder} is damaged: the features in {DESCRIPTION_FILE} are not those "
            "of its export"
        )
    return model, schema


def table_names(schema: Schema, collection: Literal["weights", "vectors"]) -> list[str]:
    """The export's name for each feature's table in one of the model's collections."""
    return [f"{collection}.tables.feature{index}" for index in range(len(schema.features))]


def _parse(description: object, kind: type[T], folder: Path) -> T:
    try:
        return msgspec.convert(description, kind)
    except msgspec.ValidationError as error:
        raise InvalidArgumentError(f"the model in {folder} is damaged: {error}") from error


def _read_description(folder: Path) -> object:
    """The content of `model.json`, if its format and version are those that this release reads."""
    path = folder / DESCRIPTION_FILE
    try:
        description = json.loads(path.read_bytes())
        header = msgspec.convert(description, _Header)
    except OSError as error:
        raise InvalidArgumentError(
            f"cannot read {path}: {error.strerror}. Name a folder that `sparseloom train` wrote"
        ) from error
    except msgspec.ValidationError as error:
        raise InvalidArgumentError(f"{path} was not written by `sparseloom train`") from error
    except ValueError as error:
        raise InvalidArgumentError(f"{path} is damaged: {error}") from error
    if header.version != FORMAT_VERSION:
        raise InvalidArgumentError(
            f"{path} has format version {header.version!r}, but this release reads "
            f"version {FORMAT_VERSION}; upgrade sparseloom or train again"
        )
    return description


def _example(schema: Schema) -> Inputs:
    """Inputs to export with. The lists differ in length, so that no two sizes seem tied."""
    text = pa.array(["1", "2|3|4|5", "6|7"], pa.large_string())
    columns = {feature.column: text for feature in schema.features}
    return encode(TextTable(columns, np.arange(len(text)), ""), schema.features)
