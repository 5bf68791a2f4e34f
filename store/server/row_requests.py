"""The requests that read and write one shard's rows. Every argument is checked again here."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from ...core.checks import check_float, check_int
from ...core.errors import InvalidArgumentError
from ...core.limits import MAX_ROWS_PER_TABLE, MAX_TABLE_FRAME_BYTES
from ...core.native.arrays import Floats, Words
from ..bags import check_id_count
from ..commit.shard_step import occurrences_in
from ..contents import OptimizerState
from ..kernels import layout
from ..lookups import new_floats, read_lists
from ..options import check_shrink, options_from
from ..protocol.messages import Count, Request, array_in, frame, parse
from .arenas import Arenas
from .directory import Directory, Entry, OfTable


class _Lookup(msgspec.Struct):
    uids: list[str]
    counts: list[Count]


class _Update(msgspec.Struct):
    epoch: int
    lr: float | None = None


class _Put(msgspec.Struct):
    pin: bool = False
    keep_state: bool = False


class _Scan(msgspec.Struct):
    start: Annotated[int, msgspec.Meta(ge=0, le=MAX_ROWS_PER_TABLE)]
    size: Annotated[int, msgspec.Meta(ge=1, le=MAX_ROWS_PER_TABLE)]
    part: Literal["rows", "state"] = "rows"


class _Configure(msgspec.Struct):
    options: dict[str, Any]
    reset_state: bool = False


class _Stage(msgspec.Struct):
    owner: str
    width: int
    is_first: bool


class _Load(msgspec.Struct):
    """Rows come with a `seed`, and an optimizer's state with its `steps`."""

    owner: str
    seed: int | None = None
    steps: Count | None = None


def _ids(request: Request) -> Words:
    ids: Words = array_in(request.frames, 0, np.int64)
    check_id_count(len(ids))
    return ids


def _ids_and_rows(request: Request, width: int) -> tuple[Words, Floats]:
    ids = _ids(request)
    return ids, array_in(request.frames, 1, np.float32, len(ids), width)


def _check_reply_size(rows: int, width: int) -> None:
    check_int("the bytes of one shard's reply", 4 * rows * width, 0, MAX_TABLE_FRAME_BYTES)


class RowRequests:
    def __init__(self, directory: Directory, arenas: Arenas | None) -> None:
        self._directory, self._arenas = directory, arenas
        ops = ("describe", "view", "contains", "update", "put", "erase", "scan", "configure")
        self.handlers: dict[str, Callable[[Request], None]] = {
            op: self._on_entry(getattr(self, f"_{op}"))
            for op in (*ops, "stage", "load", "record", "shrink")
        }
        self.handlers["lookup"] = self._lookup

    def _on_entry(self, handler: Callable[[Request, Entry], None]) -> Callable[[Request], None]:
        return lambda request: handler(request, self._directory.entry(parse(request, OfTable).uid))

    def _describe(self, request: Request, entry: Entry) -> None:
        request.reply(entry.describe())

    def _view(self, request: Request, entry: Entry) -> None:
        if self._arenas is None:
            raise InvalidArgumentError("this server has no shared memory; use transport='tcp'")
        if entry.table.is_tiered:
            raise InvalidArgumentError("a table on disk cannot be mapped; send lookups")
        with entry.table.lock:
            view, epoch = entry.table.view, entry.table.epoch
        words, places = view.words.copy(), []
        for word, block in view.blocks_for_readers().items():
            arena = self._arenas.holding(block)
            words[word] -= arena.base
            places.append([word, arena.number])
        request.reply({"places": places, "epoch": epoch}, [frame(words)])

    def _lookup(self, request: Request) -> None:
        asked, ids = parse(request, _Lookup), _ids(request)
        tables, counts = [self._directory.entry(uid).table for uid in asked.uids], asked.counts
        fits = len(counts) == len(tables) and sum(counts) == len(ids)
        if not fits or not tables:
            raise InvalidArgumentError("a lookup needs tables, and a count of ids for each")
        floats = sum(count * table.dim for count, table in zip(counts, tables, strict=True))
        _check_reply_size(floats, 1)
        epochs, rows = [table.epoch for table in tables], new_floats(floats)
        read_lists(tables, counts, ids, rows)
        request.reply({"epochs": epochs}, [frame(rows)])

    def _contains(self, request: Request, entry: Entry) -> None:
        request.reply({}, [frame(entry.table.contains(_ids(request)))])

    def _update(self, request: Request, entry: Entry) -> None:
        table, asked = entry.table, parse(request, _Update)
        ids, gradients = _ids_and_rows(request, table.dim)
        lr = None if asked.lr is None else check_float("lr", asked.lr)
        counts = occurrences_in(request.frames, len(ids)) if len(request.frames) > 2 else None
        with table.lock:
            if asked.epoch != table.epoch:
                return request.reply({"epoch": table.epoch})
            request.reply(table.update(ids, gradients, lr, counts))

    def _put(self, request: Request, entry: Entry) -> None:
        asked = parse(request, _Put)
        entry.table.put(*_ids_and_rows(request, entry.table.dim), asked.pin, asked.keep_state)
        request.reply()

    def _erase(self, request: Request, entry: Entry) -> None:
        request.reply({"erased": entry.table.erase(_ids(request))})

    def _record(self, request: Request, entry: Entry) -> None:
        entry.table.record(*_ids_and_rows(request, 2))
        request.reply()

    def _shrink(self, request: Request, entry: Entry) -> None:
        given = map(request.fields.get, ("decay", "min_score", "max_idle_steps"))
        request.reply({"erased": entry.table.shrink(**check_shrink(*given))})

    def _scan(self, request: Request, entry: Entry) -> None:
        table, asked = entry.table, parse(request, _Scan)
        plane = layout.WEIGHTS if asked.part == "rows" else layout.STATE
        _check_reply_size(asked.size, table.dim if asked.part == "rows" else table.view.state_width)
        ids, rows, following = table.scan(asked.start, asked.size, plane)
        request.reply({"next": following}, [frame(ids), frame(rows)])

    def _configure(self, request: Request, entry: Entry) -> None:
        asked = parse(request, _Configure)
        entry.table.configure(options_from(asked.options)[1], asked.reset_state)
        request.reply()

    def _stage(self, request: Request, entry: Entry) -> None:
        """A state dict comes in parts, and changes nothing until all are here."""
        asked, view = parse(request, _Stage), entry.table.view
        width = check_int("width", asked.width, 0, max(view.dim, view.state_width))
        part = _ids_and_rows(request, width)
        if asked.is_first:
            entry.staged[asked.owner] = []
        entry.staged.setdefault(asked.owner, []).append(part)
        request.reply()

    def _load(self, request: Request, entry: Entry) -> None:
        asked = parse(request, _Load)
        parts = entry.staged.pop(asked.owner, [])
        if len({rows.shape[1] for _, rows in parts}) != 1:
            raise InvalidArgumentError("a load needs staged parts of one width")
        ids, rows = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
        parts.clear()
        if asked.seed is not None:
            entry.table.replace(ids, rows, asked.seed)
        elif asked.steps is not None:
            entry.table.load_optimizer_state(OptimizerState(ids, rows, asked.steps))
        else:
            raise InvalidArgumentError("a load needs a seed or a number of steps")
        request.reply({"epoch": entry.table.epoch})
