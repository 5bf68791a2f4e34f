"""The ready-made models. Each maps a batch of ids and numbers to one output a row."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from ... import EmbeddingCollection, Table
from ..choices import ModelName
from ..columns.features import (
    BagFeature,
    CategoricalFeature,
    Feature,
    ListFeature,
    NumericFeature,
    PairsFeature,
)
from ..columns.inputs import Ids, Inputs
from ..columns.labels import LabelScale
from .interactions import DIM, INTERACTIONS
from .regression.model import Regression

INIT_SCALE = 0.01
SCORING_BATCH_SIZE = 4096
ROWS_AT_ONCE = 1 << 16
# With Adagrad's state, and what a table on disk notes for each row in memory.
_BYTES_PER_VECTOR = 8 * DIM + 16


class Budget(NamedTuple):
    """The memory for the ids' vectors, and where the others go."""

    bytes: int
    folder: Path


class TableSize(NamedTuple):
    rows: int
    bytes: int


def table_name(feature: int) -> str:
    """By position, because a column's name may be any text and may feed two features."""
    return f"feature{feature}"


class Model(nn.Module):
    """A network: a weight for each id, plus one kind of interaction between the ids' vectors.

    The weights find each id's own effect within an epoch. That leaves the interaction with only
    the rest to learn, and makes one set of defaults work on small and large data. `regression` is
    a second model of the same rows, which `blend` finally adds to the weights.
    """

    def __init__(
        self,
        name: ModelName,
        features: int,
        numbers: int,
        has_lists: bool = False,
        owners: Sequence[int] = (),
        crossed: int = 0,
        has_regression: bool = False,
        **tier: Any,
    ) -> None:
        """Each feature reads the vectors of its owner. The last `crossed` hold pairs."""
        super().__init__()
        names = list(map(table_name, range(features)))
        self.name, self.dim, self.crossed, self.gain = name, DIM, crossed, 1.0
        self.label_scale: LabelScale | None = None
        # A long list's sum would outweigh the other features, and its mean would be near zero.
        mode = "sqrtn" if has_lists else "sum"
        self.weights = EmbeddingCollection(names, 1, mode=mode, init="zeros")
        sources = dict(zip(names, map(table_name, owners or range(features)), strict=True))
        self.vectors = EmbeddingCollection(sources, DIM, mode=mode, init_scale=INIT_SCALE, **tier)
        self.bias = nn.Parameter(torch.zeros(()))
        self.interaction = INTERACTIONS[name](features, numbers, DIM)
        self.regression = Regression(names, mode) if has_regression else None

    @classmethod
    def for_features(
        cls,
        name: ModelName,
        features: Sequence[Feature],
        budget: Budget | None = None,
        has_regression: bool = False,
    ) -> "Model":
        def count(kind: Any) -> int:
            return sum(isinstance(feature, kind) for feature in features)

        items = list(map(_items_of, features))
        owners, numbers, tier = list(map(items.index, items)), count(NumericFeature), {}
        if budget is not None:
            # A number's few buckets take next to nothing.
            rows = budget.bytes // (_BYTES_PER_VECTOR * max(len(set(owners)) - numbers, 1))
            tier = {"disk": budget.folder, "memory_rows": min(max(rows, 1), 2**31 - 1)}
        has_lists, crossed = count(BagFeature) > 0, count(PairsFeature)
        return cls(name, len(features), numbers, has_lists, owners, crossed, has_regression, **tier)

    def forward(
        self, ids: Ids, numbers: torch.Tensor, mask: torch.Tensor | None = None
    ) -> torch.Tensor:
        """In training, `mask` is a batch's feature dropout."""
        vectors = self.vectors(ids)
        if mask is not None:
            vectors = vectors * mask
        linear = self.weights(ids).sum(dim=(1, 2)) + self.bias
        interaction: torch.Tensor = self.interaction(vectors, numbers)
        if self.crossed:
            # The square of a sum holds the products of all its pairs.
            interaction = interaction + vectors[:, -self.crossed :].square().sum(dim=(1, 2)) / 2
        outputs: torch.Tensor = linear + (
            interaction if self.gain == 1 else self.gain * interaction
        )
        if self.label_scale is None:
            return outputs
        # In float32, a label such as a timestamp would lose all that was predicted.
        return self.label_scale.mean + self.label_scale.unit * outputs.double()

    @torch.no_grad()
    def blend(self, network_share: float, scale: LabelScale | None) -> None:
        """Becomes the model to serve: both parts in one, and a numeric label in its own unit."""
        regression, self.regression = self.regression, None
        self.gain, self.label_scale = network_share, scale
        self.bias.mul_(self.gain)
        for table in self.weights.tables.values() if self.gain != 1 else ():
            for ids, rows in table.chunks(ROWS_AT_ONCE):
                table.put(ids, self.gain * rows)
        if regression is not None:
            self.bias.add_((1 - self.gain) * regression.bias)
            for name, table in self.weights.tables.items():
                for ids, rows in regression.estimates.tables[name].chunks(ROWS_AT_ONCE):
                    table.put(ids, table.lookup(ids) + (1 - self.gain) * rows[:, :1])

    def table_sizes(self) -> list[TableSize]:
        """Each feature's count of ids, and its memory. Shared vectors count once."""
        sizes, counted = [], set[Table]()
        for name, weights in self.weights.tables.items():
            own = {weights, self.vectors.tables[name]} - counted
            sizes.append(TableSize(len(weights), sum(int(each.stats()["bytes"]) for each in own)))
            counted |= own
        return sizes


def _items_of(feature: Feature) -> Feature:
    """The same for all features that share their vectors."""
    if isinstance(feature, ListFeature) and feature.history_of is not None:
        return CategoricalFeature(feature.history_of)
    return feature


@torch.no_grad()
def score(model: nn.Module, inputs: Inputs, device: torch.device | str = "cpu") -> torch.Tensor:
    """Switch a model or its export to evaluation mode, and return any number of rows' outputs."""
    model.eval()
    outputs = [torch.empty(0)]
    for start in range(0, len(inputs), SCORING_BATCH_SIZE):
        rows = slice(start, start + SCORING_BATCH_SIZE)
        ids, numbers = inputs[rows].tensors()
        outputs.append(model(ids, numbers.to(device)).cpu())
    return torch.cat(outputs)
