"""Gradients waiting to be applied, kept as one summed row for each id."""

import functools
import math
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core.errors import GradientError, InvalidArgumentError
from ..core.memory.allocator import LINE_BYTES, allocate
from ..core.memory.headroom import reports_out_of_memory, require_memory
from ..core.native.arrays import Floats, Words, address, packed
from ..core.profiling import profiled
from .bags import Bags, check_id_count, sharing_of
from .distinct_ids import DistinctIds, Expected
from .kernels import distinct, merging, summing
from .kernels.bags import MAX
from .threads import run_tasks, threads_for

Winners = NDArray[np.int32]

_KEPT_BYTES = 64 << 20
# The sums of popular ids in this many tables still fit the second cache together.
_MOST_SIDE_BY_SIDE = 32
_NO_WORDS = np.empty(0, np.int64)


@dataclass
class Notes:
    """What torch's tools have done to a gradient, which they may reach through several tensors."""

    # Undoes a loss scale that the dense gradients are rid of, and that this one still has.
    unit: float = 1.0
    is_unscaled: bool = False
    # For each factor, how often it has come through each of those tensors.
    scalings: dict[float, Counter[int]] = field(default_factory=dict)
    measured_through: dict[bool, int] = field(default_factory=dict)


class GradientBuffer:
    """Not locked: its owner is.

    `factor` is a scale that the sums have not been given yet, and is NaN once a sum is unusable.
    Scaling it, or testing it, therefore does the same to the whole gradient.
    """

    _ids: Words
    _sums: Floats
    # The ids' row numbers, so that an update allocates nothing that grows with the gradient.
    rows: Words
    _occurrences: Words

    def __init__(self, dim: int, is_counted: bool = False) -> None:
        self.dim, self.is_counted = dim, is_counted
        self._words = np.zeros(merging.BUFFER_WORDS, np.int64)
        self.address = address(self._words)
        self.factor: Floats = self._words[merging.FACTOR :].view(np.float32)[:1]
        # A step reads these for each of its tables, and numpy's indexing is several times slower.
        self._fields: Any = self._words.data
        self._factor: Any = self.factor.data
        self.factor[0] = 1
        self.expected, self._notes = Expected(), Notes()
        self._no_sums = np.empty((0, dim), np.float32)
        self._drop_memory()

    def __len__(self) -> int:
        count: int = self._fields[distinct.COUNT]
        return count

    @property
    def ids(self) -> Words:
        return self._ids[: self._fields[distinct.COUNT]]

    @property
    def sums(self) -> Floats:
        return self._sums[: self._fields[distinct.COUNT]]

    @property
    def occurrences(self) -> Words | None:
        """How often each id has come, if its table counts that."""
        return self._occurrences[: len(self)] if self.is_counted else None

    @property
    def recorded(self) -> bool:
        """Whether a gradient has been added since `clear`, even one with no ids."""
        return bool(self._fields[merging.RECORDED])

    @property
    def absent_ids(self) -> int:
        """How many have no row, once an update has looked."""
        count: int = self._fields[distinct.ABSENT_IDS]
        return count

    @property
    def notes(self) -> Notes:
        """They last until the gradient is cleared."""
        if not self._fields[merging.NOTED]:
            self._notes, self._fields[merging.NOTED] = Notes(), 1
        return self._notes

    @property
    def true_factor(self) -> float:
        """What the sums must be multiplied by to compare with dense gradients."""
        return float(self.factor[0]) * self.notes.unit

    def replace(self, ids: Words, rows: Floats) -> None:
        """`rows` compare with dense gradients. If this raises, no step can use the gradient."""
        if len(ids) == 0 and not self.recorded:
            return
        self.make_room(len(ids))
        try:
            # Counts stay with the rank that made them.
            self._fields[distinct.FOUND_IN] = 0
            self._fields[distinct.COUNT] *= self.is_counted
            self._factor[0], self.sums[:] = 1.0, 0
            Gradients([self]).add(Bags(ids), rows[:, None], occurrences=np.zeros_like(ids))
            self.scale(1 / self.notes.unit)
        except BaseException:
            self._factor[0] = math.nan
            raise

    @property
    def may_borrow(self) -> bool:
        """Not if it has memory of its own, which it would then need again for the next sum."""
        return self._fields[merging.CAPACITY] < 0 and not self._fields[merging.RECORDED]

    def borrow(self, head: Words, ids: Words, rows: Words, sums: Floats, counts: Words) -> None:
        """Take a list and its sums as they lie, until the gradient is cleared or added to."""
        fields = self._fields
        self._ids, self.rows, self._sums, self._occurrences = ids, rows, sums, counts
        fields[merging.IS_LARGE], self._factor[0] = 1, 1.0
        fields[merging.SUMS] = address(sums)
        fields[merging.OCCURRENCES] = address(counts) if self.is_counted else 0
        self._words[: distinct.LIST_WORDS], fields[merging.RECORDED] = head, 1

    def clear(self) -> None:
        fields = self._fields
        fields[distinct.FOUND_IN] = fields[distinct.COUNT] = fields[merging.RECORDED] = 0
        self._factor[0], fields[merging.NOTED] = 1.0, 0
        if fields[merging.IS_LARGE]:
            self._drop_memory()

    def spoil(self) -> None:
        """No step can use the gradient, until it is cleared."""
        self._fields[merging.RECORDED], self._factor[0] = 1, math.nan

    def scale(self, factor: float) -> None:
        with np.errstate(all="ignore"):
            self.factor *= factor

    def make_room(self, incoming: int) -> None:
        """For so many more distinct ids."""
        needed = len(self) + incoming
        if needed <= self._fields[merging.CAPACITY]:
            return
        check_id_count(needed)
        capacity, row_bytes = needed + needed // 4, 4 * self.dim
        # One block: the rows that the kernels keep before the sums, the sums, and words for ids.
        sums_start = _whole_lines(summing.SPARE_ROWS * row_bytes)
        sums_stop, columns = sums_start + capacity * row_bytes, 2 + self.is_counted
        size = _whole_lines(sums_stop) + 8 * columns * capacity
        require_memory(size, f"the gradients of {needed:,} distinct ids")
        block = allocate(size)
        sums = block[sums_start:sums_stop].view(np.float32).reshape(capacity, self.dim)
        ids, rows, *more = (
            block[_whole_lines(sums_stop) :].view(np.int64).reshape(columns, capacity)
        )
        sums[: len(self)], ids[: len(self)] = self.sums, self.ids
        words = self._words.copy()
        words[[distinct.IDS, distinct.ROWS, distinct.FOUND_IN]] = address(ids), address(rows), 0
        words[[merging.CAPACITY, merging.SUMS]] = capacity, address(block) + sums_start
        words[merging.IS_LARGE] = size > _KEPT_BYTES
        counts = more[0] if more else self._occurrences
        if more:
            counts[: len(self)], words[merging.OCCURRENCES] = (
                self._occurrences[: len(self)],
                address(counts),
            )
        arrays = sums, ids, rows, counts
        self._words[:], (self._sums, self._ids, self.rows, self._occurrences) = words, arrays

    def settle(self) -> bool:
        """Give the sums their factor. Returns whether they are all usable."""
        if self._factor[0] != 1:
            merging.settle(self.address, self.dim, summing.scale(False))
        return bool(self._factor[0] == 1)

    def require_finite(self, table: str) -> int:
        """Returns the number of ids."""
        count: int = self._fields[distinct.COUNT]
        if self._factor[0] == 1 or self.settle():
            return count
        sizes = np.maximum(self.sums.max(axis=1), -self.sums.min(axis=1))
        bad = self.ids[~(sizes < summing.GRADIENT_LIMIT)]
        where = f"for id {bad[0]}" if len(bad) else "after scaling"
        raise GradientError(
            f"the gradient of table {table!r} is NaN or infinite {where}, or beyond "
            f"{summing.GRADIENT_LIMIT:.0e}; no row was changed. "
            "Check the loss and the inputs, or lower the learning rate"
        )

    def _drop_memory(self) -> None:
        # Below 0, since even a gradient with no ids needs the spare rows.
        self._fields[merging.CAPACITY], self._fields[merging.IS_LARGE] = -1, 0
        self._ids = self.rows = self._occurrences = _NO_WORDS
        self._sums = self._no_sums


def _whole_lines(size: int) -> int:
    return size + -size % LINE_BYTES


# These take no gradient, since their optimizer's parameters have been frozen.
frozen: set[GradientBuffer] = set()


class Gradients:
    """Each feature's buffer, ready for any number of steps. The caller holds the owners' locks."""

    def __init__(self, buffers: Sequence[GradientBuffer]) -> None:
        self._by_feature, self._sharing = buffers, sharing_of(buffers)
        self.buffers = self._sharing.distinct(buffers)
        self._listed = packed([buffer.address for buffer in self.buffers])
        self._address = self._listed.address
        self.is_clear()  # so that `clear` never has to compile

    def is_clear(self) -> bool:
        """Needs no lock."""
        return not merging.clear(len(self._listed), self._address, False)

    def clear(self) -> None:
        if merging.clear(len(self._listed), self._address, True):
            for buffer in self.buffers:
                buffer.clear()

    @profiled("merge gradients")
    @reports_out_of_memory
    def add(
        self,
        bags: Bags,
        gradients: Floats | list[Floats],
        winners: Winners | list[Winners] | None = None,
        occurrences: Words | None = None,
    ) -> None:
        """Add [batch, features, dim] gradients of any strides, or a list with each feature's: to
        all buffers, or if this raises, to none.

        Each id counts once, or as often as `occurrences` say.
        """
        buffers, sharing = self.buffers, self._sharing
        if frozen and not frozen.isdisjoint(buffers):
            if not frozen.issuperset(buffers):
                others = [GradientBuffer(b.dim) if b in frozen else b for b in self._by_feature]
                Gradients(others).add(bags, gradients, winners)
            return
        dim = buffers[0].dim
        source, kept = _source(bags, sharing.features, dim, gradients, winners)
        ids = buffers[0].expected.take(bags, sharing) or DistinctIds(bags, sharing)
        threads = min(threads_for(bags.size, dim), sharing.tables)
        batch = self._address, ids.lists, bags.address, sharing.address, ids.marks
        if bags.offsets is None:
            routine, per_task = (
                summing.add_single_ids(dim),
                _buffers_per_task(sharing.tables, threads),
            )
        else:
            routine, per_task = summing.add_bags(dim, bags.mode, bags.weights is not None), 1
        if needs := merging.needs(sharing.tables, self._address, ids.lists):
            for buffer, count in zip(buffers, ids.counts(), strict=True):
                buffer.make_room(count)
            if needs & merging.RENUMBERING:
                run_tasks(merging.renumber, threads, *batch)
        source = *source, address(occurrences)
        run_tasks(
            merging.add, threads, *batch, per_task, dim, *source, routine, summing.scale(False)
        )
        del kept


@profiled("merge gradients")
@reports_out_of_memory
def add_sums(
    buffers: Sequence[GradientBuffer],
    numbers: Sequence[int],
    ids: DistinctIds,
    starts: Sequence[int],
    sums: Floats,
    occurrences: Words | None,
) -> None:
    """Give each buffer the sums of one of the lists, and leave those to it.

    `sums` has a row for each id of all lists, and then one that is filled with their norm.
    """
    dim, tables = buffers[0].dim, len(buffers)
    if all(buffer.may_borrow for buffer in buffers):
        is_suspect = not sums[-1, 0] < summing.GRADIENT_LIMIT / 2
        for buffer, number, its_list in zip(buffers, numbers, ids.with_rows(numbers), strict=True):
            own = slice(starts[number], starts[number + 1])
            counted = _NO_WORDS if occurrences is None else occurrences[own]
            buffer.borrow(*its_list, sums[own], counted)
            if is_suspect and not (np.abs(sums[own]) < summing.GRADIENT_LIMIT).all():
                buffer.spoil()
        return
    counts = [starts[number + 1] - starts[number] for number in numbers]
    listed, lists = packed([each.address for each in buffers]), packed(map(ids.list_of, numbers))
    # These ids come once each and in order, so no hash table is needed to mark them.
    marks = _marks_in_order(max(counts).bit_length())
    own_marks, threads = [address(marks)] * tables, min(threads_for(sum(counts), dim), tables)
    if needs := merging.needs(tables, listed.address, lists.address):
        for buffer, count in zip(buffers, counts, strict=True):
            buffer.make_room(count)
    if needs & merging.RENUMBERING:
        marks, offsets = (
            np.concatenate([marks[:count] for count in counts]),
            np.cumsum([0, *counts]),
        )
        own_marks = (address(marks) + 4 * offsets[:-1]).tolist()
        bags, sharing = Bags(np.empty(len(marks), np.int64), tables, offsets), sharing_of(buffers)
        batch = listed.address, lists.address, bags.address, sharing.address, address(marks)
        run_tasks(merging.renumber, threads, *batch)
    jobs, first_sum, first_count = packed(), address(sums), address(occurrences)
    for number, count, marked in zip(numbers, counts, own_marks, strict=True):
        start = starts[number]
        jobs.extend((count, first_sum + 4 * dim * start, marked, first_count + 8 * start))
    work = tables, listed.address, lists.address, jobs.address, dim
    run_tasks(merging.add_sums, threads, *work, summing.add_single_ids(dim), summing.scale(False))


@functools.lru_cache(4)
def _marks_in_order(bits: int) -> NDArray[np.uint32]:
    first = 2 + distinct.FIRST
    return np.arange(first, first + 2 * 2**bits, 2, dtype=np.uint32)


def _source(
    bags: Bags, features: int, dim: int, gradients: Any, winners: Any
) -> tuple[tuple[int, ...], object]:
    """The words by which `merging.add` finds the gradients, and what must stay alive for them."""
    is_list = type(gradients) is list
    shape = (bags.batch, dim) if is_list else (bags.batch, features, dim)
    if not is_list:
        gradients, winners = [gradients], [winners]
    words: list[int] = []
    kept = []
    for own, best in zip(gradients, winners or [None] * len(gradients), strict=True):
        if own.shape != shape or bags.features != features or len(gradients) != features**is_list:
            raise InvalidArgumentError(f"the gradient must have shape {shape}, got {own.shape}")
        if bags.mode == MAX and (best is None or best.shape != shape):
            raise InvalidArgumentError(f"max pooling needs the winners of its lookup, as {shape}")
        if own.strides[-1] != 4 and dim > 1:
            own = np.ascontiguousarray(own)
        if not is_list:
            return (address(own), *own.strides[:2], address(best), 0), own
        kept.append(own)
        words += address(own), own.strides[0], address(best)
    listed = packed(words)
    return (0, 0, 0, 0, listed.address), (kept, listed)


@functools.cache
def _buffers_per_task(buffers: int, threads: int) -> int:
    """The same number of tasks for each thread, and as few as may be."""
    tasks = threads * math.ceil(buffers / (threads * _MOST_SIDE_BY_SIDE))
    return math.ceil(buffers / tasks)


_scratch = threading.local()


@contextmanager
def merged(
    ids: Words, gradients: Floats, is_counted: bool = False, occurrences: Words | None = None
) -> Iterator[GradientBuffer]:
    """The sums of [..., dim] gradients, in memory that this thread reuses after the block."""
    dim = gradients.shape[-1]
    spare: dict[str, GradientBuffer] = vars(_scratch)
    buffer = spare.pop(kind := f"{dim} {is_counted}", None)
    buffer = GradientBuffer(dim, is_counted) if buffer is None else buffer
    try:
        Gradients([buffer]).add(Bags(ids), gradients.reshape(-1, 1, dim), None, occurrences)
        yield buffer
    finally:
        buffer.clear()
        spare[kind] = buffer
