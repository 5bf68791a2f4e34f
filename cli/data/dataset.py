"""An index of the input's blocks, from which any training or held-out rows can be read."""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple, Self

import msgspec
import numpy as np

from ...core.native.arrays import Floats, Words
from ..columns.features import Feature, encode
from ..columns.inputs import Inputs
from ..columns.labels import NULL_WORD, POSITIVE, Kinds, LabelRule, LabelScale
from ..columns.numbers import parse_numbers
from ..reading.file import BlockReader
from ..reading.formats.delimited import DelimitedFile
from ..reading.opening import AnyFile
from ..reading.text_table import Span, TextTable
from .splits import TimeSplit, held_out

TRAIN, VALID, ALL = range(3)


@dataclass(frozen=True)
class Examples:
    inputs: Inputs
    labels: Floats

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: slice | Words) -> "Examples":
        return Examples(self.inputs[rows], self.labels[rows])

    @staticmethod
    def join(parts: Sequence["Examples"]) -> "Examples":
        labels = np.concatenate([part.labels for part in parts])
        return Examples(Inputs.join([part.inputs for part in parts]), labels)


class Block(NamedTuple):
    file: int
    span: Span
    rows: tuple[int, int]
    """How many are trained on, and how many held out."""
    positives: int
    """Among the rows to train on."""
    earlier: tuple[int, ...] | None
    """How many rows of each kind of label precede it, or None unless the split is drawn."""

    def rows_in(self, part: int) -> int:
        return sum(self.rows) if part == ALL else self.rows[part]


@dataclass(frozen=True)
class Dataset:
    files: tuple[AnyFile, ...]
    blocks: tuple[Block, ...]
    label: LabelRule
    null_words_are_negative: bool
    features: tuple[Feature, ...]
    seed: int
    positive_share: float
    row_bytes: int
    """About what an encoded row takes."""
    label_scale: LabelScale | None = None
    time_split: TimeSplit | None = None
    group: str | None = None
    """The column within whose values the held-out rows are also ranked."""

    def rows(self, part: int) -> int:
        return sum(block.rows_in(part) for block in self.blocks)

    def runs(self) -> list[list[Block]]:
        """The blocks, in groups that can only be read from first to last."""
        by_run = itertools.groupby(self.blocks, lambda block: (block.file, block.span.run))
        return [list(run) for _, run in by_run]

    def fingerprint(self) -> str:
        """A hash of the files' contents and of how they are read, but not of their paths."""
        reading = [
            (file.columns, file.decimal_marks(), isinstance(file, DelimitedFile) and file.layout)
            for file in self.files
        ]
        # Runs of version 1 resume only if what they did not have is left out.
        label = {name: getattr(self.label, name) for name in ("column", "positive", "threshold")}
        facts = [reading, self.blocks, label, self.features, self.seed]
        for file in self.files:
            facts += filter(None, [file.constants, file.date_orders, file.list_separators])
        facts += filter(None, [self.label_scale, self.time_split])
        return hashlib.sha256(msgspec.json.encode(facts, order="sorted")).hexdigest()

    def no_examples(self) -> Examples:
        table = TextTable.empty(feature.column for feature in self.features)
        return Examples(encode(table, self.features), np.empty(0, np.float32))


class ExampleReader:
    """Keeps one file open, so blocks that are asked for in order are read in one pass."""

    def __init__(self, dataset: Dataset, part: int, other_columns: Sequence[str] = ()) -> None:
        self._dataset, self._part, self._stack = dataset, part, ExitStack()
        self._wanted = {dataset.label.column, *(each.column for each in dataset.features)}
        self._wanted |= {
            *other_columns,
            *([dataset.time_split.column] if dataset.time_split else []),
        }
        self._open: tuple[int, BlockReader] | None = None
        self._latest: tuple[Block, Examples] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    def text(self, block: Block) -> tuple[TextTable, Kinds, Words]:
        """All of a block's rows, their labels, and which of them belong to this part."""
        dataset, file = self._dataset, self._dataset.files[block.file]
        if self._open is None or self._open[0] != block.file:
            self._stack.close()
            self._open = block.file, self._stack.enter_context(file.reader())
        table, is_held = file.respelled(self._open[1](block.span, self._wanted)), None
        if dataset.time_split is not None:
            table, is_held = dataset.time_split.dated(table)
        kinds = dataset.label.kinds(table.columns[dataset.label.column])
        if block.earlier is not None:
            is_held = held_out(kinds, block.earlier, dataset.seed)
        wanted = kinds < NULL_WORD + dataset.null_words_are_negative
        if is_held is not None and self._part != ALL:
            wanted &= is_held == (self._part == VALID)
        if wanted.sum() != block.rows_in(self._part):
            raise file.changed()
        return table, kinds, np.flatnonzero(wanted)

    def pieces(self, blocks: Sequence[Block], ends: Words, rows: range) -> Iterator[Examples]:
        """The range `rows` of the concatenated blocks. `ends` are the blocks' cumulative sizes."""
        start = rows.start
        while start < rows.stop:
            number = int(np.searchsorted(ends, start, side="right"))
            examples = self._examples(blocks[number])
            first = int(ends[number]) - len(examples)
            yield examples[start - first : rows.stop - first]
            start = int(ends[number])

    def encoded(self, table: TextTable, kinds: Kinds, rows: Words) -> Examples:
        """From the results of `text`."""
        dataset = self._dataset
        # Dropping rows of text is the slower way, unless most of them go.
        if 2 * len(rows) < len(table):
            inputs = encode(table.take(rows), dataset.features)
        else:
            inputs = encode(table, dataset.features)[rows]
        if dataset.label_scale is None:
            return Examples(inputs, (kinds[rows] == POSITIVE).astype(np.float32))
        labels = parse_numbers(table.columns[dataset.label.column].take(rows)).values
        return Examples(inputs, dataset.label_scale.targets(labels))

    def _examples(self, block: Block) -> Examples:
        # A block that two ranges share is read once: a compressed file cannot step back.
        if self._latest is None or self._latest[0] != block:
            self._latest = block, self.encoded(*self.text(block))
        return self._latest[1]
