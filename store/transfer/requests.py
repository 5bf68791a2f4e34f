"""The requests by which a shard's tables are copied out and replaced. Any thread may send them."""

from collections.abc import Callable
from typing import Annotated

import msgspec

from ...core.errors import InvalidArgumentError
from ...core.limits import MAX_TABLE_FRAME_BYTES
from ...core.process.locks import locked
from ..commit.shard_step import FindTable
from ..local.journal import Mark
from ..local.table import ShardTable
from ..protocol import safetensors_codec as tensor_bytes
from ..protocol.messages import Count, Request, parse
from ..protocol.safetensors_codec import Tensors
from .copy_in import Restoration
from .copy_out import changed_rows, facts_of, other_changes
from .pieces import TableFacts

MOST_INLINE_BYTES = MAX_TABLE_FRAME_BYTES // 2
_Size = Annotated[int, msgspec.Meta(ge=0, le=MOST_INLINE_BYTES)]


class Changes(msgspec.Struct):
    """A table on one shard at one moment."""

    mark: Mark
    facts: TableFacts
    edits: int
    bytes: int
    # The changes since the mark that was asked for are not known, so these are all the rows.
    is_full: bool
    # Otherwise its rows are left to `changed_rows` requests.
    has_rows: bool = False


class _AskChanges(msgspec.Struct):
    uids: list[str]
    since: list[Mark | None]
    size: _Size
    weights_only: bool = False

    def __post_init__(self) -> None:
        if not len(set(self.uids)) == len(self.uids) == len(self.since):
            raise ValueError("each table must be named once, and have a mark or nil")


class _AskRows(msgspec.Struct):
    uid: str
    marks: tuple[Mark, Mark | None]
    start: Count
    size: _Size
    weights_only: bool = False


class _OfLoad(msgspec.Struct):
    owner: str
    load: str


class _OfTable(_OfLoad):
    uid: str


class _Restore(_OfTable):
    facts: TableFacts
    is_full: bool


class _Install(_OfLoad):
    uids: list[str]

    def __post_init__(self) -> None:
        if len(set(self.uids)) != len(self.uids):
            raise ValueError("each table may be named only once")


class CopyRequests:
    def __init__(self, find: FindTable) -> None:
        self._find = find
        # By owner and load, and then by uid.
        self._loads: dict[tuple[str, str], dict[str, Restoration]] = {}
        ops = ("changes", "changed_rows", "restore", "restore_piece", "restored", "install")
        self.handlers: dict[str, Callable[[Request], None]] = {
            op: getattr(self, f"_{op}") for op in (*ops, "forget")
        }

    def lose(self, owner: str) -> None:
        for load in list(self._loads):
            if load[0] == owner:
                self._loads.pop(load, None)

    def _changes(self, request: Request) -> None:
        """Marks all tables at one moment, and sends their changes if they fit into `size`."""
        asked = parse(request, _AskChanges)
        tables, room = [self._find(uid) for uid in asked.uids], asked.size
        changes: list[Changes] = []
        pieces: dict[int, Tensors] = {}
        with locked(tables):
            for number, (table, mark) in enumerate(zip(tables, asked.since, strict=True)):
                since, storage = _known(table, mark), table.storage
                size = len(storage) * table.view.row_bytes
                own = Changes(storage.mark(), facts_of(table), table.edits, size, not since)
                pieces[number] = other_changes(table, since, asked.weights_only)
                rows, following = changed_rows(table, own.mark, since, 0, room, asked.weights_only)
                own.has_rows = following is None
                pieces[number].update(rows if own.has_rows else {})
                room = max(room - tensor_bytes.size_of(rows), 0)
                changes.append(own)
        joined = b"".join(tensor_bytes.encode(tensor_bytes.nest(pieces)))
        request.reply({}, [memoryview(msgspec.msgpack.encode(changes)), memoryview(joined)])

    def _changed_rows(self, request: Request) -> None:
        asked = parse(request, _AskRows)
        table, (current, since) = self._find(asked.uid), asked.marks
        with table.lock:
            if _known(table, current) is None:  # it was replaced, and the next round starts again
                return request.reply({"next": None}, tensor_bytes.encode({}))
            wanted = asked.start, asked.size, asked.weights_only
            piece, following = changed_rows(table, current, since, *wanted)
        request.reply({"next": following}, tensor_bytes.encode(piece))

    def _restore(self, request: Request) -> None:
        asked = parse(request, _Restore)
        if asked.is_full:
            restoration = Restoration(self._find(asked.uid), asked.facts)
            self._loads.setdefault((asked.owner, asked.load), {})[asked.uid] = restoration
        else:
            self._begun(asked, asked.uid).advance(asked.facts)
        request.reply()

    def _restore_piece(self, request: Request) -> None:
        asked = parse(request, _OfTable)
        self._begun(asked, asked.uid).add(tensor_bytes.decode(request.frames))
        request.reply()

    def _restored(self, request: Request) -> None:
        asked = parse(request, _OfTable)
        rows, mark = self._begun(asked, asked.uid).finish()
        request.reply({"rows": rows, "mark": list(mark)})

    def _install(self, request: Request) -> None:
        asked = parse(request, _Install)
        restorations = [self._begun(asked, uid) for uid in asked.uids]
        if not all(each.is_finished for each in restorations):
            raise InvalidArgumentError("a table cannot be installed before all its pieces are here")
        with locked([self._find(uid) for uid in asked.uids]):
            for restoration in restorations:
                restoration.install()
        self._forget(request)

    def _forget(self, request: Request) -> None:
        asked = parse(request, _OfLoad)
        self._loads.pop((asked.owner, asked.load), None)
        request.reply()

    def _begun(self, asked: _OfLoad, uid: str) -> Restoration:
        restoration = self._loads.get((asked.owner, asked.load), {}).get(uid)
        if restoration is None:
            raise InvalidArgumentError(f"no load of the table {uid!r:.100} has begun")
        return restoration


def _known(table: ShardTable, mark: Mark | None) -> Mark | None:
    storage = table.storage
    return mark if mark and storage.journal.reaches(mark, storage.sequence) else None
