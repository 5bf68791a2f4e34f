"""The ready-made models. Each maps a batch of ids and numbers to one logit per row."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from ... import EmbeddingCollection
from ..choices import ModelName
from ..columns.features import Feature, ListFeature, NumericFeature
from ..columns.inputs import Ids, Inputs

DIM = 16
HIDDEN_SIZES = (128, 64)
CROSS_LAYERS = 2
CROSS_RANK = 32
DLRM_GAIN = 4.0
INIT_SCALE = 0.01
SCORING_BATCH_SIZE = 4096


# With Adagrad's state, and what a table on disk notes for each row in memory.
_BYTES_PER_VECTOR = 8 * DIM + 16


class Budget(NamedTuple):
    """The memory for the ids' vectors, and where the others go."""

    bytes: int
    folder: Path


class TableSize(NamedTuple):
    rows: int
    bytes: int


class Model(nn.Module):
    """A logistic regression on the ids, plus one kind of interaction between their vectors.

    The regression finds each id's own effect within an epoch. That leaves the interaction with
    only the rest to learn, and makes one set of defaults work on small and large data.
    """

    def __init__(
        self, name: ModelName, features: int, numbers: int, has_lists: bool = False, **tier: Any
    ) -> None:
        super().__init__()
        # By position, because a column's name may be any text and may feed two features.
        table_names = [f"feature{index}" for index in range(features)]
        self.name = name
        self.dim = DIM
        # A long list's sum would outweigh the other features, and its mean would be near zero.
        mode = "sqrtn" if has_lists else "sum"
        self.weights = EmbeddingCollection(table_names, 1, mode=mode, init="zeros")
        self.vectors = EmbeddingCollection(
            table_names, DIM, mode=mode, init_scale=INIT_SCALE, **tier
        )
        self.bias = nn.Parameter(torch.zeros(()))
        self.interaction = _INTERACTIONS[name](features, numbers, DIM)

    @classmethod
    def for_features(
        cls, name: ModelName, features: Sequence[Feature], budget: Budget | None = None
    ) -> "Model":
        kinds, tier = list(map(type, features)), {}
        numbers = kinds.count(NumericFeature)
        if budget is not None:
            # A number's few buckets take next to nothing.
            rows = budget.bytes // (_BYTES_PER_VECTOR * max(len(features) - numbers, 1))
            tier = {"disk": budget.folder, "memory_rows": min(max(rows, 1), 2**31 - 1)}
        return cls(name, len(features), numbers, ListFeature in kinds, **tier)

    def forward(
        self, ids: Ids, numbers: torch.Tensor, mask: torch.Tensor | None = None
    ) -> torch.Tensor:
        """In training, `mask` is a batch's feature dropout."""
        vectors = self.vectors(ids)
        if mask is not None:
            vectors = vectors * mask
        linear = self.weights(ids).sum(dim=(1, 2)) + self.bias
        logits: torch.Tensor = linear + self.interaction(vectors, numbers)
        return logits

    def table_sizes(self) -> list[TableSize]:
        """Return each feature's count of ids, and the memory of its weights and vectors."""
        return [
            TableSize(len(vectors), int(weights.stats()["bytes"]) + int(vectors.stats()["bytes"]))
            for weights, vectors in zip(
                self.weights.tables.values(), self.vectors.tables.values(), strict=True
            )
        ]


@torch.no_grad()
def score(model: nn.Module, inputs: Inputs, device: torch.device | str = "cpu") -> torch.Tensor:
    """Switch a `Model` or its export to evaluation mode, and return any number of rows' logits."""
    model.eval()
    logits = torch.empty(len(inputs))
    for start in range(0, len(inputs), SCORING_BATCH_SIZE):
        rows = slice(start, start + SCORING_BATCH_SIZE)
        ids, numbers = inputs[rows].tensors()
        logits[rows] = model(ids, numbers.to(device))
    return logits


class FactorizationMachine(nn.Module):
    """The sum of the dot products of all pairs of vectors (Rendle, 2010)."""

    def __init__(self, features: int, numbers: int, dim: int) -> None:
        super().__init__()

    def forward(self, vectors: torch.Tensor, numbers: torch.Tensor) -> torch.Tensor:
        return _sum_of_pair_products(vectors)


class DeepFM(nn.Module):
    """A factorization machine beside a perceptron over the same vectors (Guo et al., 2017)."""

    def __init__(self, features: int, numbers: int, dim: int) -> None:
        super().__init__()
        self.deep = _perceptron(features * dim + numbers, *HIDDEN_SIZES, 1)

    def forward(self, vectors: torch.Tensor, numbers: torch.Tensor) -> torch.Tensor:
        deep: torch.Tensor = self.deep(torch.cat([vectors.flatten(1), numbers], dim=1))
        return _sum_of_pair_products(vectors) + deep.squeeze(1)


class DLRM(nn.Module):
    """A perceptron over each pair's dot product; numbers make one more vector (Naumov, 2019)."""

    pairs: torch.Tensor

    def __init__(self, features: int, numbers: int, dim: int) -> None:
        super().__init__()
        # One constant input, so that the bottom network also exists for data without numbers.
        self.bottom = _perceptron(numbers + 1, HIDDEN_SIZES[-1], dim)
        rows, columns = torch.triu_indices(features + 1, features + 1, offset=1)
        self.register_buffer("pairs", rows * (features + 1) + columns, persistent=False)
        self.top = _perceptron(len(self.pairs) + dim, *HIDDEN_SIZES, 1)

    def forward(self, vectors: torch.Tensor, numbers: torch.Tensor) -> torch.Tensor:
        dense = self.bottom(nn.functional.pad(numbers, (0, 1), value=1.0))
        # Products of vectors this close to zero would give the top network almost no gradient.
        vectors = torch.cat([vectors * DLRM_GAIN, dense.unsqueeze(1)], dim=1)
        products = torch.bmm(vectors, vectors.mT).flatten(1).index_select(1, self.pairs)
        top: torch.Tensor = self.top(torch.cat([products, dense], dim=1))
        return top.squeeze(1)


class DeepAndCross(nn.Module):
    """Low-rank cross layers beside a perceptron: DCN-V2 (Wang et al., 2021)."""

    def __init__(self, features: int, numbers: int, dim: int) -> None:
        super().__init__()
        width = features * dim + numbers
        self.crosses = nn.ModuleList(
            nn.Sequential(nn.Linear(width, CROSS_RANK, bias=False), nn.Linear(CROSS_RANK, width))
            for _ in range(CROSS_LAYERS)
        )
        self.cross_head = nn.Linear(width, 1, bias=False)
        self.deep = _perceptron(width, *HIDDEN_SIZES, 1)

    def forward(self, vectors: torch.Tensor, numbers: torch.Tensor) -> torch.Tensor:
        crossed = inputs = torch.cat([vectors.flatten(1), numbers], dim=1)
        for cross in self.crosses:
            crossed = torch.addcmul(crossed, inputs, cross(crossed))
        logits: torch.Tensor = self.cross_head(crossed) + self.deep(inputs)
        return logits.squeeze(1)


_INTERACTIONS: dict[ModelName, Callable[[int, int, int], nn.Module]] = {
    ModelName.FM: FactorizationMachine,
    ModelName.DEEPFM: DeepFM,
    ModelName.DLRM: DLRM,
    ModelName.DCN: DeepAndCross,
}


def _sum_of_pair_products(vectors: torch.Tensor) -> torch.Tensor:
    return (vectors.sum(dim=1).square().sum(dim=1) - vectors.square().sum(dim=(1, 2))) / 2


def _perceptron(*sizes: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(sizes):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers[:-1])
