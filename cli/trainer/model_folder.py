"""The model folder: `model.json` says how to read the data, and names the model's export.

The export and the training state get new names and are published first.
Replacing `model.json` is then the one step that switches from an earlier model to the new one, so
a crash leaves one of them whole.
"""

import json
import re
import secrets
import shutil
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
import numpy as np
import pyarrow as pa

from ... import ExportedModel, export, load_model
from ...core.errors import InvalidArgumentError
from ...core.files import is_draft, sync
from ..choices import ModelName
from ..columns.features import encode
from ..columns.inputs import Inputs
from ..data.schema import FORMAT_VERSION, Schema
from ..data.spellings import IsKnown
from ..files import check_writable, write_json
from ..reading.text_table import TextTable
from .loop import Fit
from .models import table_name
from .warm_start import EarlierModel

DESCRIPTION_FILE = "model.json"

_OWN_FOLDER = re.compile(r"(export|state)-[0-9a-f]{16}")

T = TypeVar("T")


class _Header(msgspec.Struct):
    format: Literal["sparseloom-trainer-model"]
    version: Any = None


class _Stored(msgspec.Struct):
    """What `model.json` has beside the schema. Version 1 has only the first two."""

    model: ModelName
    export: Annotated[str, msgspec.Meta(pattern=r"\Aexport-[0-9a-f]{16}\Z")]
    state: Annotated[str, msgspec.Meta(pattern=r"\Astate-[0-9a-f]{16}\Z")] | None = None
    divisor: Annotated[int, msgspec.Meta(gt=0)] | None = None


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
    if own := next((each for each in path.parents if _OWN_FOLDER.fullmatch(each.name)), None):
        return own.parent.resolve() == folder.resolve()
    return path.name == DESCRIPTION_FILE and path.parent.resolve() == folder.resolve()


def save_model(folder: Path, fit: Fit, schema: Schema, final_checkpoint: Path) -> None:
    model, suffix = fit.model, secrets.token_hex(8)
    export_name, state = f"export-{suffix}", f"state-{suffix}"
    stored = _Stored(model.name, export_name, state, fit.divisor)
    description = {
        **msgspec.to_builtins(_Header("sparseloom-trainer-model", FORMAT_VERSION)),
        **msgspec.to_builtins(stored),
        "dim": model.dim,
        **msgspec.to_builtins(schema),
    }
    export(model, _example(schema).tensors(), folder / export_name)
    final_checkpoint.rename(folder / state)
    sync(folder)
    write_json(folder / DESCRIPTION_FILE, description)
    # Those of the replaced model, and any that a killed run left whole or as a draft.
    for path in list(folder.iterdir()):
        is_ours = _OWN_FOLDER.fullmatch(path.name) or is_draft(path)
        if is_ours and path.name not in (export_name, state):
            shutil.rmtree(path, ignore_errors=True)


def read_earlier_model(folder: Path) -> tuple[EarlierModel, Schema]:
    description = _read_description(folder)
    stored, schema = _parse(description, _Stored, folder), _parse(description, Schema, folder)
    state = None if stored.state is None else folder.absolute() / stored.state
    if state is not None and not state.is_dir():
        raise InvalidArgumentError(
            f"--start-from needs the training state {state}, which is missing; copy the model's "
            "whole folder"
        )
    export = folder.absolute() / stored.export
    return EarlierModel(stored.model, schema.features, export, state, stored.divisor), schema


def export_folder(folder: Path) -> Path:
    """Where the model in a trainer's folder is."""
    return folder / _parse(_read_description(folder), _Stored, folder).export


def load_trained(folder: Path) -> tuple[ExportedModel, Schema]:
    description = _read_description(folder)
    name = _parse(description, _Stored, folder).export
    schema = _parse(description, Schema, folder)
    model = load_model(folder / name, mmap=True, verify=True)
    weights = {name for name in model.tables if name.startswith("weights.")}
    if weights != set(weight_tables(schema)):
        raise InvalidArgumentError(
            f"the model in {folder} is damaged: the features in {DESCRIPTION_FILE} are not those "
            "of its export"
        )
    return model, schema


def knowledge_of(model: ExportedModel, schema: Schema) -> IsKnown:
    tables = dict(zip(schema.features, weight_tables(schema), strict=True))
    return lambda feature, ids: model.tables[tables[feature]].contains(ids).numpy()


def weight_tables(schema: Schema) -> list[str]:
    """The export's name for each feature's table of weights."""
    return [f"weights.tables.{table_name(index)}" for index in range(len(schema.features))]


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
    if header.version not in range(1, FORMAT_VERSION + 1):
        raise InvalidArgumentError(
            f"{path} has format version {header.version!r}, but this release reads "
            f"versions up to {FORMAT_VERSION}; upgrade sparseloom or train again"
        )
    return description


def _example(schema: Schema) -> Inputs:
    """Inputs to export with. The bags differ in length, so that no two sizes seem tied."""
    blank = pa.array([""] * 3, pa.large_string())
    table = TextTable(dict.fromkeys(schema.used, blank), np.arange(len(blank)), "")
    inputs, bag = encode(table, schema.features), [[1], [2, 3, 4, 5], [6, 7]]
    return replace(inputs, bags=(pa.array(bag, pa.large_list(pa.int64())),) * len(inputs.bags))
