"""The tables and batches that every table benchmark uses."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

import sparseloom as sl

TABLES = 26
ROWS = 150_000
LR = 0.01
EPS = 1e-8
FEATURES = [f"feature{number}" for number in range(TABLES)]


@dataclass(frozen=True)
class Shape:
    dim: int
    bag: int = 1
    batch: int = 4096
    ids: str = "zipf"  # or "uniform", or "new": every id is one that was never seen
    rows: int = ROWS
    tables: int = TABLES

    def __str__(self) -> str:
        return f"dim {self.dim}, {self.bag} per bag, batch {self.batch}, {self.ids} ids"


def random_ids(generator: np.random.Generator, *shape: int) -> torch.Tensor:
    return torch.from_numpy(generator.integers(-(2**63), 2**63 - 1, shape))


def raw_ids_of(shape: Shape) -> torch.Tensor:
    """The id of each row of each table."""
    return random_ids(np.random.default_rng(1), shape.tables, shape.rows)


def row_numbers(shape: Shape, count: int, seed: int) -> list[torch.Tensor]:
    """Batches of [tables, batch * bag]. A row's popularity is unrelated to its place."""
    generator, size = np.random.default_rng(seed), (count, shape.tables, shape.batch * shape.bag)
    if shape.ids != "zipf":
        return list(torch.from_numpy(generator.integers(shape.rows, size=size)))
    popularity = np.arange(1, shape.rows + 1) ** -1.05
    ranks = generator.choice(shape.rows, size, p=popularity / popularity.sum())
    return list(torch.from_numpy(np.random.default_rng(0).permutation(shape.rows)[ranks]))


def batches_and_gradient(
    shape: Shape, count: int, seed: int = 2
) -> tuple[list[torch.Tensor], torch.Tensor]:
    # Copies, since a pickled view would take all batches along.
    batches = [each.clone() for each in row_numbers(shape, count, seed)]
    return batches, torch.randn(shape.batch, shape.tables, shape.dim)


def module_inputs(shape: Shape, ids: list[torch.Tensor]) -> list[Any]:
    """What an `EmbeddingCollection` takes, for batches of [tables, batch * bag] raw ids."""
    offsets = torch.arange(shape.tables * shape.batch + 1) * shape.bag
    return [each.T.contiguous() if shape.bag == 1 else (each.flatten(), offsets) for each in ids]


def initial_rows(dim: int, rows: int = ROWS) -> torch.Tensor:
    return torch.randn(rows, dim, generator=torch.Generator().manual_seed(0)) * 0.01


def filled_collection(dim: int, raw_ids: torch.Tensor, **options: Any) -> sl.EmbeddingCollection:
    features = [f"feature{number}" for number in range(len(raw_ids))]
    collection = sl.EmbeddingCollection(features, dim, seed=0, **options)
    rows = initial_rows(dim, raw_ids.shape[1])
    for table, ids in zip(collection.tables.values(), raw_ids, strict=True):
        table.put(ids, rows)
    return collection


def bytes_of_a_step(shape: Shape, batch: torch.Tensor, value: int = 4, state: int = 4) -> int:
    """What any implementation must move: the ids twice, the output and its gradient, and each
    distinct row three times, with its state twice. `value` and `state` are sizes in a row."""
    distinct = sum(len(rows.unique()) for rows in batch)
    pooled = 4 * shape.tables * shape.batch * shape.dim
    return 2 * 8 * batch.numel() + 2 * pooled + distinct * (3 * value * shape.dim + 2 * state)
