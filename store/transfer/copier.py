"""Reads tables as they were at one moment, while others may go on writing to them.

It works in rounds, as the live migration of a virtual machine does. A round marks the moment on
each shard and then streams the rows, which may therefore be newer than the mark. The next round
sends what has changed meanwhile. The last round is one whose changes fit into the reply that marks
it, and that finds every shard at the same step.
"""

import itertools
import time
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol
from weakref import WeakKeyDictionary

import msgspec

from ...core.errors import CheckpointError
from ..backend import TableBackend
from ..local.journal import Mark
from ..protocol import safetensors_codec as tensor_bytes
from ..protocol.exchange import Exchange, Shard, ask
from ..protocol.safetensors_codec import Tensors
from .pieces import TableFacts
from .requests import MOST_INLINE_BYTES, Changes

Marks = list[Mark]  # one for each shard

SMALLEST_PIECE_BYTES = 1 << 20
_PIECES_PER_COPY, _LARGEST_PIECE_BYTES = 64, 32 << 20
_MOST_ROUNDS, _REMEMBERED_VERSIONS = 64, 8
# Shards whose counters differ for this long are not in the middle of a step: one missed a write.
_SETTLING_SECONDS = 1.0


class Sink(Protocol):
    """Takes tables' pieces, in the order in which they apply."""

    # The copy raises it to suit the tables' size.
    piece_bytes: int

    def begin(self, key: str, facts: TableFacts, is_full: bool) -> None:
        """A round of this table follows. If `is_full`, it replaces all its earlier pieces."""

    def add(self, key: str, piece: Tensors) -> None: ...


class Copied(NamedTuple):
    facts: TableFacts
    is_full: bool
    marks: Marks


class KnownMarks:
    """For each table, its key and its marks in the last few stored versions that it was in."""

    def __init__(self) -> None:
        self._known: WeakKeyDictionary[TableBackend, dict[Hashable, tuple[str, Marks]]]
        self._known = WeakKeyDictionary()

    def remember(self, table: TableBackend, key: str, version: Hashable, marks: Marks) -> None:
        """Note that the table equals a version at these marks, so that a delta can follow."""
        known = self._known.setdefault(table, {})
        known[version] = key, marks
        if len(known) > _REMEMBERED_VERSIONS:
            del known[next(iter(known))]

    def forget(self, version: Hashable) -> None:
        for known in list(self._known.values()):
            known.pop(version, None)

    def of(self, tables: Mapping[str, TableBackend], version: Hashable) -> dict[str, Marks]:
        """For those that the version has under the same keys."""
        found = {key: self._known.get(table, {}).get(version) for key, table in tables.items()}
        return {key: each[1] for key, each in found.items() if each and each[0] == key}


def by_shards(tables: Mapping[str, TableBackend]) -> dict[tuple[Shard, ...], dict[str, str]]:
    """For each list of shards, the keys and uids of the tables that it holds."""
    groups: dict[tuple[Shard, ...], dict[str, str]] = {}
    for key, table in tables.items():
        groups.setdefault(table.shards, {})[key] = table.uid
    return groups


def copy_out(
    tables: Mapping[str, TableBackend],
    sink: Sink,
    bases: Mapping[str, Marks] | None = None,
    *,
    weights_only: bool = False,
) -> dict[str, Copied]:
    """Give the sink the changes since `bases`, and all rows of the tables that have no base.

    The tables of one store are copied at one step.
    """
    copied: dict[str, Copied] = {}
    for shards, uids in by_shards(tables).items():
        copied |= _Copy(shards, uids, bases or {}, sink, weights_only).run()
    return copied


@dataclass
class _Progress:
    uid: str
    marks: Marks | None
    is_full: bool
    latest: list[Changes] = field(default_factory=list)  # from each shard

    def facts(self) -> TableFacts:
        return msgspec.structs.replace(
            self.latest[0].facts,
            rows=sum(each.facts.rows for each in self.latest),
            has_usage=any(each.facts.has_usage for each in self.latest),
        )


class _Copy:
    def __init__(
        self,
        shards: tuple[Shard, ...],
        uids: Mapping[str, str],
        bases: Mapping[str, Marks],
        sink: Sink,
        weights_only: bool,
    ) -> None:
        self._shards, self._sink, self._fields = shards, sink, {"weights_only": weights_only}
        self._tables = {key: _Progress(uids[key], bases.get(key), key not in bases) for key in uids}
        self._inline_bytes = sink.piece_bytes

    def run(self) -> dict[str, Copied]:
        counters, counted_at = None, 0.0
        for number in itertools.count():
            is_complete = self._round()
            if counters != (counters := self._counters()):
                counted_at = time.monotonic()
            # Only steps are promised to be atomic, so after many rounds edits may stay uneven.
            compared = slice(1 if number > _MOST_ROUNDS else 2)
            is_level = all(len({shard[compared] for shard in each}) == 1 for each in counters)
            if is_complete and (is_level or time.monotonic() - counted_at > _SETTLING_SECONDS):
                break
            if not is_complete:
                self._inline_bytes = min(2 * self._inline_bytes, MOST_INLINE_BYTES)
            elif counted_at < time.monotonic() - 0.01:
                time.sleep(0.05)
            if number > 8 * _MOST_ROUNDS or (number > _MOST_ROUNDS and not is_complete):
                raise CheckpointError(
                    "the tables keep changing, and their shards were never found at the same "
                    "step; pause the other writers while saving"
                )
        return {
            key: Copied(each.facts(), each.is_full, each.marks or [])
            for key, each in self._tables.items()
        }

    def _counters(self) -> list[list[tuple[int, int]]]:
        return [
            [(each.facts.steps, each.edits) for each in table.latest]
            for table in self._tables.values()
        ]

    def _round(self) -> bool:
        """Returns whether the pieces so far give exactly the state at this round's marks."""
        changes, pieces = self._ask_for_changes()
        total = sum(each.bytes for own in changes for each in own)
        wanted = min(total // _PIECES_PER_COPY, _LARGEST_PIECE_BYTES)
        self._sink.piece_bytes = max(self._sink.piece_bytes, wanted)
        is_complete = True
        for number, (key, table) in enumerate(self._tables.items()):
            table.latest = [own[number] for own in changes]
            if is_full := any(each.is_full for each in table.latest):
                table.is_full, table.marks = True, None
                if not all(each.is_full for each in table.latest):
                    is_complete = False  # the other shards sent only their changes
                    continue
            # No row of this round is newer than the most advanced shard.
            steps = max(each.facts.steps for each in table.latest)
            self._sink.begin(key, msgspec.structs.replace(table.facts(), steps=steps), is_full)
            for place, (shard, own) in enumerate(zip(self._shards, table.latest, strict=True)):
                self._add(key, pieces[place].pop(number, {}))
                if not own.has_rows:
                    is_complete = False
                    self._stream(shard, key, [own.mark, table.marks and table.marks[place]])
            table.marks = [each.mark for each in table.latest]
        return is_complete

    def _ask_for_changes(self) -> tuple[list[list[Changes]], list[dict[int, Tensors]]]:
        """For each shard, each table's changes and piece."""
        uids = [table.uid for table in self._tables.values()]
        fields = {**self._fields, "uids": uids, "size": self._inline_bytes}
        messages = []
        for place, shard in enumerate(self._shards):
            since = [each.marks and each.marks[place] for each in self._tables.values()]
            messages.append((shard, ("changes", {**fields, "since": since}, ())))
        replies = [frames for _, frames in Exchange(messages).replies()]
        return (
            [msgspec.msgpack.decode(frames[0], type=list[Changes]) for frames in replies],
            [tensor_bytes.unnest(tensor_bytes.decode(frames[1:])) for frames in replies],
        )

    def _stream(self, shard: Shard, key: str, marks: list[object]) -> None:
        request = {"uid": self._tables[key].uid, "marks": marks, "size": self._sink.piece_bytes}
        start = 0
        while start is not None:
            fields, frames = ask(shard, "changed_rows", {**self._fields, **request, "start": start})
            self._add(key, tensor_bytes.decode(frames))
            start = fields["next"]

    def _add(self, key: str, piece: Tensors) -> None:
        if piece:
            self._sink.add(key, piece)
