"""The networks' dense layers. Each maps the features' vectors and numbers to one output a row."""

from collections.abc import Callable, Hashable, Sequence
from itertools import combinations, pairwise, product

import torch
from torch import nn

from ..choices import ModelName

DIM = 16
HIDDEN_SIZES = (128, 64)
CROSS_LAYERS = 2
CROSS_RANK = 32
DLRM_GAIN = 4.0

Keys = Sequence[Hashable]


class Interaction(nn.Module):
    def inputs(self, features: Keys, numbers: Keys) -> dict[str, tuple[int, Keys]]:
        """For each weight whose shape depends on the features: that axis, and a key for each place.

        With these, a network for other features can take over what this one has learnt.
        """
        return {}


class FactorizationMachine(Interaction):
    """The sum of the dot products of all pairs of vectors (Rendle, 2010)."""

    def __init__(self, features: int, numbers: int, dim: int) -> None:
        super().__init__()

    def forward(self, vectors: torch.Tensor, numbers: torch.Tensor) -> torch.Tensor:
        return _sum_of_pair_products(vectors)


class DeepFM(Interaction):
    """A factorization machine beside a perceptron over the same vectors (Guo et al., 2017)."""

    def __init__(self, features: int, numbers: int, dim: int) -> None:
        super().__init__()
        self.deep = _perceptron(features * dim + numbers, *HIDDEN_SIZES, 1)

    def forward(self, vectors: torch.Tensor, numbers: torch.Tensor) -> torch.Tensor:
        deep: torch.Tensor = self.deep(torch.cat([vectors.flatten(1), numbers], dim=1))
        return _sum_of_pair_products(vectors) + deep.squeeze(1)

    def inputs(self, features: Keys, numbers: Keys) -> dict[str, tuple[int, Keys]]:
        return {"deep.0.weight": (1, _flat_keys(features, numbers))}


class DLRM(Interaction):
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

    def inputs(self, features: Keys, numbers: Keys) -> dict[str, tuple[int, Keys]]:
        pairs = map(frozenset, combinations([*features, "numbers"], 2))
        return {"bottom.0.weight": (1, [*numbers, 1]), "top.0.weight": (1, [*pairs, *range(DIM)])}


class DeepAndCross(Interaction):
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

    def inputs(self, features: Keys, numbers: Keys) -> dict[str, tuple[int, Keys]]:
        axes = {"cross_head.weight": 1, "deep.0.weight": 1}
        for layer in range(CROSS_LAYERS):
            parts = {"0.weight": 1, "1.weight": 0, "1.bias": 0}
            axes |= {f"crosses.{layer}.{name}": axis for name, axis in parts.items()}
        return {name: (axis, _flat_keys(features, numbers)) for name, axis in axes.items()}


INTERACTIONS: dict[ModelName, Callable[[int, int, int], Interaction]] = {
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


def _flat_keys(features: Keys, numbers: Keys) -> Keys:
    return [*product(features, range(DIM)), *numbers]
