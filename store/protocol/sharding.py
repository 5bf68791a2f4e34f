"""Which shard owns which id, and which server is which shard."""

import re
from collections.abc import Sequence
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...core.errors import InvalidArgumentError
from ...core.memory.recycling import result_bytes
from ...core.native.arrays import Block, Floats, Words, address, packed
from ..kernels import dealing
from ..kernels.hashing import assign_shards

Places = Words | slice


def split_by_shard(ids: Words, shards: int) -> list[Places]:
    """For each shard, the places of its ids in a vector, in order."""
    if shards == 1:
        return [slice(None)]
    owners = np.empty(len(ids), np.uint16)
    assign_shards(address(ids), shards, owners)
    ends = np.bincount(owners, minlength=shards).cumsum()
    return list(np.split(np.argsort(owners, kind="stable"), ends[:-1]))


class Deal:
    """Several tables' ids, cut by shard. Each has a row, which is sent or received.

    The arrays must be contiguous, and nobody else may change the ids meanwhile.
    """

    def __init__(self, ids: Sequence[Words], rows: Sequence[Floats], shards: int) -> None:
        self._ids, self._rows, self._shards = ids, rows, shards
        sizes = [4 * each.shape[1] for each in rows]
        columns = map(address, ids), map(len, ids), map(address, rows), sizes
        self._piles = packed(chain.from_iterable(zip(*columns, strict=True)))
        counts = np.zeros((shards, len(ids)), np.int64)
        if shards == 1:
            counts[0] = list(map(len, ids))
        else:
            dealing.count_by_shard(len(ids), self._piles.address, shards, address(counts))
        # For each shard, the number of each table's ids.
        self.counts: list[list[int]] = counts.tolist()
        self._row_bytes: list[int] = (counts @ np.array(sizes, np.int64)).tolist()

    def ids(self) -> list[Block]:
        """A copy of each shard's."""
        return self._copies([])

    def ids_and_rows(self) -> list[tuple[Block, Block]]:
        """A copy of each shard's."""
        blocks = self._copies(self._row_bytes)
        return list(zip(blocks[: self._shards], blocks[self._shards :], strict=True))

    def collect(self, answers: Sequence[Floats]) -> None:
        """Fill the rows from each shard's."""
        assert [each.nbytes for each in answers] == self._row_bytes
        self._move((), answers, True)

    def _copies(self, row_bytes: list[int]) -> list[Block]:
        sizes = [8 * sum(counts) for counts in self.counts] + row_bytes
        # From one block, which is large enough to be recycled where its parts are not.
        whole = result_bytes(sum(sizes))
        blocks = [whole[start:stop] for start, stop in pairwise(accumulate(sizes, initial=0))]
        if self._shards > 1:
            self._move(blocks[: self._shards], blocks[self._shards :], False)
        elif self._ids:
            np.concatenate(self._ids, out=blocks[0].view(np.int64))
            if row_bytes:
                np.concatenate(self._rows, axis=None, out=blocks[1].view(np.float32))
        return blocks

    def _move(self, ids: Sequence[Block], rows: Sequence[NDArray[Any]], collects: bool) -> None:
        places = [packed(map(address, each)) for each in (ids, rows)]
        cursors = [each.address if each else 0 for each in places]
        dealing.deal(
            len(self._ids), self._piles.address, self._shards, cursors[0], cursors[1], collects
        )


class Placement(NamedTuple):
    """A shard's place in the list of servers that its tables were made with."""

    shard: int
    shards: int
    servers: str  # a digest of their identities

    @classmethod
    def parse(cls, text: str) -> "Placement":
        """Reads what `str` gave. Snapshots hold that text, so its form must not change."""
        if not (match := re.fullmatch(r"([0-9]{1,9}) of ([0-9]{1,9}) in (.*)", text)):
            raise InvalidArgumentError(f"{text!r:.100} is not a shard's placement")
        return cls(int(match[1]), int(match[2]), match[3])

    @property
    def position(self) -> str:
        return f"{self.shard} of {self.shards}"

    def __str__(self) -> str:
        return f"{self.position} in {self.servers}"
