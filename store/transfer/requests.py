"""The requests by which a shard's tables are copied out and replaced. Any thread may send them."""

from collections.abc import Callable
from typing import Annotated

import msgspec

from ...core.errors import CheckpointError, InvalidArgumentError
from ...core.limits import MAX_TABLE_FRAME_BYTES
from ...core.memory.headroom import reports_out_of_memory
from ...core.process.locks import locked
from ..commit.shard_step import FindTable
from ..local.journal import Mark
from ..protocol import safetensors_codec as tensor_bytes
from ..protocol.messages import Request, parse
from .copy_in import Restoration
from .copy_out import FrozenTables
from .pieces import TableFacts

# Beyond this, small arrays are joined.
_MOST_FRAMES = 16


class _OfCopy(msgspec.Struct):
    copy: str


class _Freeze(_OfCopy):
    owner: str
    uids: list[str]
    weights_only: bool = False

    def __post_init__(self) -> None:
        _require_distinct(self.uids)


class _AskPieces(_OfCopy):
    size: Annotated[int, msgspec.Meta(ge=1, le=MAX_TABLE_FRAME_BYTES // 4)]
    since: list[Mark | None] | None = None


class _OfLoad(msgspec.Struct):
    load: str


class _OfTable(_OfLoad):
    uid: str


class _Restore(_OfTable):
    owner: str
    facts: TableFacts


class _Install(_OfLoad):
    uids: list[str]

    def __post_init__(self) -> None:
        _require_distinct(self.uids)


def _require_distinct(uids: list[str]) -> None:
    if len(set(uids)) != len(uids):
        raise ValueError("each table may be named only once")


class CopyRequests:
    """The client that begins a copy or a load owns it. Any client that knows its name may help."""

    def __init__(self, find: FindTable) -> None:
        self._find = find
        # By name, each with its owner. A load's tables are by uid.
        self._copies: dict[str, tuple[str, FrozenTables]] = {}
        self._loads: dict[str, tuple[str, dict[str, Restoration]]] = {}
        ops = ("freeze", "pieces", "thaw", "restore", "restore_piece", "restored", "install")
        self.handlers: dict[str, Callable[[Request], None]] = {
            op: getattr(self, f"_{op}") for op in (*ops, "forget")
        }

    def lose(self, owner: str) -> None:
        for name, (its_owner, _) in list(self._copies.items()):
            if its_owner == owner:
                self._end_copy(name)
        for name, (its_owner, _) in list(self._loads.items()):
            if its_owner == owner:
                self._loads.pop(name, None)

    @reports_out_of_memory
    def _freeze(self, request: Request) -> None:
        asked = parse(request, _Freeze)
        tables, frozen = [self._find(uid) for uid in asked.uids], FrozenTables()
        self._end_copy(asked.copy)
        self._copies[asked.copy] = asked.owner, frozen
        moments = frozen.start(tables, asked.weights_only)
        request.reply({}, [memoryview(msgspec.msgpack.encode(moments))])

    @reports_out_of_memory
    def _pieces(self, request: Request) -> None:
        asked = parse(request, _AskPieces)
        _, frozen = self._copies.get(asked.copy, ("", None))
        if frozen is None:
            raise CheckpointError("the process that began this copy of the tables has ended it")
        try:
            if asked.since is not None:
                frozen.choose(asked.since)
            pieces = frozen.read(asked.size)
            parts = tensor_bytes.encode(tensor_bytes.nest(dict(enumerate(e for _, e in pieces))))
            frames = parts if len(parts) <= _MOST_FRAMES else [memoryview(b"".join(parts))]
        except BaseException:
            self._end_copy(asked.copy)  # no later read may go on without these pieces
            raise
        progress = {"more": frozen.has_more, "locked": frozen.seconds_locked, "steps": frozen.steps}
        request.reply({"tables": [number for number, _ in pieces], **progress}, frames)

    def _thaw(self, request: Request) -> None:
        self._end_copy(parse(request, _OfCopy).copy)
        request.reply()

    def _end_copy(self, name: str) -> None:
        if found := self._copies.get(name):
            found[1].close()
            self._copies.pop(name, None)

    def _restore(self, request: Request) -> None:
        asked = parse(request, _Restore)
        restoration = Restoration(self._find(asked.uid), asked.facts)
        self._loads.setdefault(asked.load, (asked.owner, {}))[1][asked.uid] = restoration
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
        self._loads.pop(asked.load, None)
        request.reply()

    def _begun(self, asked: _OfLoad, uid: str) -> Restoration:
        restoration = self._loads.get(asked.load, ("", {}))[1].get(uid)
        if restoration is None:
            raise InvalidArgumentError(f"no load of the table {uid!r:.100} has begun")
        return restoration
