"""Each rank's share of the shuffled batches, read ahead and in bounded memory.

An epoch takes the blocks in a seeded order and cuts their rows into windows. Each rank reads one
range of a window. A batch is a seeded draw from the whole window, of which each rank takes the rows
that it holds. So the batches depend neither on the number of ranks nor on what was read before,
and an epoch and a step are enough to resume from.
"""

import math
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from operator import itemgetter
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from ...core.errors import InvalidArgumentError
from ...core.native.arrays import Floats, Words
from ..columns.inputs import Ids
from .dataset import TRAIN, VALID, Block, Dataset, ExampleReader, Examples

WINDOW_BYTES = 96 << 20
MOST_WINDOW_ROWS = 1 << 20
FEATURE_DROPOUT = 0.2

T = TypeVar("T")
_BLOCK_ORDER, _ROW_ORDER, _DROPOUT = range(3)


class Batch(NamedTuple):
    ids: Ids
    numbers: torch.Tensor
    mask: torch.Tensor
    labels: torch.Tensor


@dataclass(frozen=True)
class Position:
    """A reader's next epoch and step. `stream` identifies the data and how it is batched."""

    epoch: int
    step: int
    stream: str


def own_share(rows: range, rank: int, ranks: int) -> range:
    return rows[len(rows) * rank // ranks : len(rows) * (rank + 1) // ranks]


def window_rows(dataset: Dataset, shuffle_rows: int | None) -> int:
    """A window has at most so many rows, rounded up to whole batches."""
    return shuffle_rows or min(max(WINDOW_BYTES // dataset.row_bytes, 1), MOST_WINDOW_ROWS)


def feature_dropout_mask(rows: int, features: int, rng: np.random.Generator) -> Floats:
    """Hiding whole features keeps the interaction from memorising rows by their rare ids."""
    keep = 1 - FEATURE_DROPOUT
    return (rng.random((rows, features, 1), np.float32) < keep) * np.float32(1 / keep)


class BatchReader:
    def __init__(
        self,
        dataset: Dataset,
        batch_size: int,
        shuffle_rows: int | None = None,
        rank: int = 0,
        ranks: int = 1,
        part: int = TRAIN,
    ) -> None:
        self._dataset, self._batch_size, self._place = dataset, batch_size, (rank, ranks)
        self._part, self._rows = part, dataset.rows(part)
        self._most_rows = window_rows(dataset, shuffle_rows)
        self.steps = math.ceil(self._rows / batch_size)
        windows = math.ceil(self._rows / self._most_rows)
        self._window_steps = math.ceil(self.steps / windows)
        self._stream = f"{dataset.fingerprint()}/{batch_size}/{self._window_steps}"
        self._stream += "" if part == TRAIN else f"/{part}"
        self._epoch, self._step = 1, 0
        # Data that fits into one window is read only once.
        self._whole: Examples | None = None
        self._held_out: list[Examples] | None = None

    @property
    def position(self) -> Position:
        return Position(self._epoch, self._step, self._stream)

    def restore(self, position: Position) -> None:
        """Takes a position from a reader with any number of ranks."""
        if position.stream != self._stream:
            raise InvalidArgumentError(
                "the saved position is in other data, or in batches that were made with another "
                "--batch-size, --shuffle-rows, --seed, label or column roles"
            )
        if position.epoch < 1 or not 0 <= position.step <= self.steps:
            raise InvalidArgumentError(
                f"the saved position, step {position.step} of epoch {position.epoch}, does not "
                f"exist: epochs count from 1 and have {self.steps} steps"
            )
        self._epoch, self._step = position.epoch, position.step

    def next_epoch(self) -> None:
        self._epoch, self._step = self._epoch + 1, 0

    def rest_of_epoch(self) -> Generator[tuple[Batch, int], None, None]:
        """This rank's part of each batch, which may be empty, and the batch's rows on all ranks."""
        if self._step == self.steps:
            return
        size, features = self._batch_size, len(self._dataset.features)
        with closing(_prefetched(self.windows(self._step // self._window_steps))) as windows:
            for order, examples in windows:
                for start in range(self._step % self._window_steps * size, len(order), size):
                    rows = order[start : start + size]
                    is_own = (rows >= 0) & (rows < len(examples))
                    rng = self._rng(_DROPOUT, self._step)
                    mask = feature_dropout_mask(len(rows), features, rng)
                    own = examples[rows[is_own]]
                    tensors = (torch.from_numpy(each) for each in (mask[is_own], own.labels))
                    self._step += 1
                    yield Batch(*own.inputs.tensors(), *tensors), len(rows)

    def held_out(self) -> Generator[Examples, None, None]:
        """This rank's share of the held-out rows."""
        if self._held_out is None and self._dataset.rows(VALID) <= self._most_rows:
            self._held_out = list(self._read_held_out())
        yield from _prefetched(self._read_held_out()) if self._held_out is None else self._held_out

    def _read_held_out(self) -> Generator[Examples, None, None]:
        blocks = self._dataset.blocks
        ends = np.cumsum([block.rows[VALID] for block in blocks])
        with ExampleReader(self._dataset, VALID) as reader:
            yield from reader.pieces(blocks, ends, own_share(range(ends[-1]), *self._place))

    def windows(self, first: int) -> Generator[tuple[Words, Examples], None, None]:
        """Each window's shuffled row numbers, relative to this rank's rows, and those rows."""
        size = self._window_steps * self._batch_size
        is_whole = size >= self._rows
        blocks = self._dataset.blocks if is_whole else self._shuffled_blocks()
        ends = np.cumsum([block.rows_in(self._part) for block in blocks])
        with ExampleReader(self._dataset, self._part) as reader:
            for number in range(first, math.ceil(self._rows / size)):
                window = range(self._rows)[number * size : (number + 1) * size]
                own = own_share(window, *self._place)
                if (examples := self._whole) is None:
                    pieces = reader.pieces(blocks, ends, own)
                    examples = Examples.join([self._dataset.no_examples(), *pieces])
                self._whole = examples if is_whole else None
                order = self._rng(_ROW_ORDER, number).permutation(len(window))
                yield order - (own.start - window.start), examples

    def _shuffled_blocks(self) -> list[Block]:
        runs = self._dataset.runs()
        order = self._rng(_BLOCK_ORDER, 0).permutation(len(runs))
        return [block for number in order for block in runs[number]]

    def _rng(self, purpose: int, number: int) -> np.random.Generator:
        return np.random.default_rng([self._dataset.seed, self._epoch, purpose, number])


def whole_windows(dataset: Dataset, part: int) -> Generator[Examples, None, None]:
    """All rows of a part, in windows of the usual size, as one rank would read them in an epoch."""
    with closing(_prefetched(BatchReader(dataset, 1, part=part).windows(0))) as windows:
        yield from map(itemgetter(1), windows)


def _prefetched(items: Generator[T, None, None]) -> Generator[T, None, None]:
    """Makes the next item on another thread while the caller uses this one."""
    with closing(items), ThreadPoolExecutor(1, "sparseloom-reader") as thread:
        coming = thread.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = thread.submit(next, items, None)
            yield item
