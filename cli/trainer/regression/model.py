"""The regression as a module, and how it is fitted to any number of rows.

Rows come in windows, and each window's estimates are the prior of the next (Chapelle, Manavoglu
and Rosales, 2014). So one window is solved exactly, and yesterday's model is just an earlier one.
"""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import nn

from .... import EmbeddingCollection
from ...columns.features import Feature
from ...columns.inputs import Ids
from ...data.dataset import Examples
from .design import design, strongest, usual_strengths, without_ageing
from .solver import Penalties, solve

# The variance of the targets of a numeric label.
_FIRST_NOISE = 4.0


class Regression(nn.Module):
    """An id's row is its weight, and that weight's precision. No optimizer changes them."""

    bias: torch.Tensor

    def __init__(self, table_names: Sequence[str], mode: str) -> None:
        super().__init__()
        self.estimates = EmbeddingCollection(table_names, 2, mode=mode, init="zeros")
        self.register_buffer("bias", torch.zeros(()))

    def forward(self, ids: Ids, numbers: torch.Tensor) -> torch.Tensor:
        weights: torch.Tensor = self.estimates(ids)[:, :, 0]
        return weights.sum(dim=1) + self.bias

    def fit(
        self, windows: Iterable[Examples], features: Sequence[Feature], is_numeric: bool
    ) -> Iterator[int]:
        """Goes on from the present estimates, and yields each window's rows once they are learnt.

        The first window decides the penalties.
        """
        tables = list(self.estimates.tables.values())
        penalties = Penalties(usual_strengths(features), _FIRST_NOISE if is_numeric else None)
        for number, examples in enumerate(windows):
            window = design(examples, features, tables)
            solution = solve(window.problem, penalties, None if number else strongest(features))
            window.store(solution, tables)
            self.bias.fill_(solution.bias)
            penalties = Penalties(
                without_ageing(solution.penalties.strengths), solution.penalties.noise
            )
            yield len(examples)
