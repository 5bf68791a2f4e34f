"""`--start-from`: gives a new model what an earlier one has learnt of their common columns."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from ... import EmbeddingCollection, get_rank, group_barrier, load_checkpoint, load_model
from ..choices import ModelName
from ..columns.features import Feature, NumericFeature
from .interactions import DIM, INTERACTIONS
from .models import ROWS_AT_ONCE, Model, table_name


@dataclass(frozen=True)
class EarlierModel:
    name: ModelName
    features: tuple[Feature, ...]
    export: Path
    state: Path | None
    """A checkpoint of its training state. A model of version 1 has none."""
    divisor: int | None
    """What its summed loss was divided by, which sets the unit of Adagrad's sums."""


def start_from(earlier: EarlierModel, model: Model, features: Sequence[Feature]) -> None:
    """Every rank calls this. The model's tables must be empty."""
    places = {
        n: features.index(each) for n, each in enumerate(earlier.features) if each in features
    }
    if earlier.state is None:
        _copy_exported_rows(earlier, model, places)
        return
    # A model with the earlier names and layers, around this one's tables.
    before, numbers, own = nn.Module(), _numbers(earlier.features), model.interaction
    before.bias = model.bias
    before.interaction = learnt = INTERACTIONS[earlier.name](
        len(earlier.features), len(numbers), DIM
    )

    def renamed(collection: EmbeddingCollection) -> EmbeddingCollection:
        tables = {table_name(n): collection.tables[table_name(at)] for n, at in places.items()}
        return EmbeddingCollection(tables, collection.dim)

    if places:
        before.weights, before.vectors = renamed(model.weights), renamed(model.vectors)
    if places and model.regression is not None:
        before.regression = nn.ModuleDict({"estimates": renamed(model.regression.estimates)})
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # of lost columns
        load_checkpoint(earlier.state, before, strict=False)
    weights = learnt.state_dict()
    inputs = own.inputs(features, _numbers(features))
    for name, (axis, keys) in learnt.inputs(earlier.features, numbers).items():
        # New inputs get zeros, so that the network begins with the outputs that it had.
        padded = torch.cat([weights[name], 0 * weights[name].narrow(axis, 0, 1)], axis)
        place_of = {key: place for place, key in enumerate(keys)}
        chosen = [place_of.get(key, len(keys)) for key in inputs[name][1]]
        weights[name] = padded.index_select(axis, torch.tensor(chosen))
    own.load_state_dict(weights)


def _numbers(features: Sequence[Feature]) -> list[Feature]:
    return [feature for feature in features if isinstance(feature, NumericFeature)]


def _copy_exported_rows(earlier: EarlierModel, model: Model, places: dict[int, int]) -> None:
    """An export's dense weights have no names, so those layers begin anew."""
    if get_rank() == 0:
        tables = load_model(earlier.export, mmap=True, verify=True).tables
        for collection in ("weights", "vectors"):
            for number, place in places.items():
                target = getattr(model, collection).tables[table_name(place)]
                source = tables[f"{collection}.tables.{table_name(number)}"]
                for ids, rows in source.chunks(ROWS_AT_ONCE):
                    target.put(ids, rows)
    group_barrier()
