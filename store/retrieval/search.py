"""Exact top-k over one shard's rows. The table's lock is held."""

import threading
from collections.abc import Iterator
from typing import Protocol

import numpy as np

from ...core.memory.headroom import require_memory
from ...core.native.arrays import Floats, Words
from ..kernels import ranking
from ..local.storage import Storage

# A block of rows, and its products with so many queries, stay in the second cache.
_BLOCK_FLOATS, _MOST_ROWS, _QUERIES_AT_ONCE = 1 << 16, 512, 256


class Searchable(Protocol):
    """One shard's rows, as retrieval needs them."""

    name: str
    dim: int
    is_counted: bool
    lock: "threading.RLock"
    shard: tuple[int, int]

    def __len__(self) -> int: ...
    def blocks(self, size: int) -> Iterator[tuple[Words, Floats]]: ...
    def counts(self, ids: Words) -> Words: ...
    def storage_to_sample(self) -> Storage: ...


def search(
    table: Searchable, queries: Floats, k: int, metric: int, excluded: Words, offsets: Words
) -> tuple[Floats, Words]:
    """Each query's best k in any order, higher scores being better. Those it lacks score -inf.

    A query's ids in `excluded` are sorted, and begin at its offset.
    """
    count = len(queries)
    require_memory(12 * count * k, f"the best {k:,} rows of {count:,} queries")
    scores, ids = np.full((count, k), -np.inf, np.float32), np.zeros((count, k), np.int64)
    bars, (probes, lengths) = np.full(count, -np.inf, np.float32), _probes(queries, metric)
    size = max(min(_BLOCK_FLOATS // table.dim, _MOST_ROWS), 1)
    room = np.empty(size * _QUERIES_AT_ONCE, np.float32)
    parts = [slice(start, start + _QUERIES_AT_ONCE) for start in range(0, count, _QUERIES_AT_ONCE)]
    columns = [np.ascontiguousarray(probes[part].T) for part in parts]
    with np.errstate(all="ignore"):
        for keys, rows in table.blocks(size) if parts else ():
            squares = np.einsum("ij,ij->i", rows, rows)
            for part, own in zip(parts, columns, strict=True):
                products = room[: len(keys) * own.shape[1]].reshape(len(keys), -1)
                np.matmul(rows, own, out=products)
                asked = queries[part], lengths[part], excluded, offsets[part.start :]
                best = bars[part], scores[part], ids[part]
                ranking.keep_best(metric, *asked, rows, keys, squares, products, *best)
    return scores, ids


def _probes(queries: Floats, metric: int) -> tuple[Floats, Floats]:
    """What the rows are multiplied with, and its lengths."""
    wide = queries.astype(np.float64)
    if metric == ranking.COSINE:
        wide /= np.maximum(np.linalg.norm(wide, axis=1, keepdims=True), ranking.SHORTEST)
    with np.errstate(over="ignore"):
        return wide.astype(np.float32), np.linalg.norm(wide, axis=1).astype(np.float32)
