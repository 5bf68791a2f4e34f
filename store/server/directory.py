"""Which tables a shard has. A table is known by a random id that is the same on every shard."""

import dataclasses
import itertools
import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec

from ...comm.rpc.wire import Fields
from ...core.checks import check_int
from ...core.errors import InvalidArgumentError
from ...core.limits import MAX_NAME_LENGTH, MAX_SHARDS
from ...core.memory.allocator import Allocator
from ..embedded import EmbeddedTable
from ..names import check_table_name, refuse_existing
from ..options import TableOptions, flat_options, options_from, require_same_options
from ..protocol.messages import Request, parse
from ..protocol.sharding import Placement

_log = logging.getLogger(__name__)


@dataclass
class Entry:
    uid: str
    table: EmbeddedTable
    placement: str
    # A module's table cannot be found by name, and lasts as long as some client holds it.
    holders: set[str] | None
    # Pieces of a load that each client has sent so far.
    staged: dict[str, list[Any]] = field(default_factory=dict)
    # Its epoch when it came back from a snapshot, if it did.
    restored_epoch: int | None = None
    # It is on disk in the server's own folder, which clients know only as True.
    is_on_own_disk: bool = False
    # Tells apart tables of one name in metrics. Unlike a uid, it is used again.
    number: int = 0

    def options(self) -> dict[str, Any]:
        own = flat_options(self.table.options, self.table.optimizer)
        return own | {"disk": True} if self.is_on_own_disk else own

    def describe(self) -> Fields:
        table = self.table
        with table.lock:
            return {
                "uid": self.uid,
                "name": table.name,
                "placement": self.placement,
                "options": self.options(),
                "epoch": table.epoch,
                "optimizer_steps": table.optimizer_steps,
                "stats": table.stats(),
                "is_named": self.holders is None,
                "is_restored": self.restored_epoch == table.epoch,
            }


class OfTable(msgspec.Struct):
    uid: str
    owner: str = ""


class _Open(msgspec.Struct):
    name: str


class _Create(_Open):
    uid: Annotated[str, msgspec.Meta(min_length=1, max_length=2 * MAX_NAME_LENGTH)]
    options: dict[str, Any]
    placement: str
    shards: Annotated[int, msgspec.Meta(ge=1, le=MAX_SHARDS)] = 1
    shard: int = 0
    holder: str = ""
    follows: bool = False  # shard 0 has accepted the name already
    exist_ok: bool = False

    def __post_init__(self) -> None:
        check_table_name(self.name)
        check_int("shard", self.shard, 0, self.shards - 1)
        Placement.parse(self.placement)


class Directory:
    def __init__(self, memory: Allocator) -> None:
        self.memory = memory
        # Where tables on disk may go. A client's word alone opens no folder.
        self.disk_folder: str | None = None
        self.owners_folders: set[str] | None = None
        self._lock = threading.RLock()
        self._entries: dict[str, Entry] = {}
        self._named: dict[str, Entry] = {}
        self._numbers_in_use: set[tuple[str, int]] = set()
        self._placement: str | None = None
        self.handlers: dict[str, Callable[[Request], None]] = {
            "create": self._create,
            "open": self._open,
            "list": self._list,
            "drop": self._drop,
            "hold": self._hold,
            "release": self._release,
        }

    @property
    def placement(self) -> str | None:
        """The place in a list of shards under which the tables were made, if there are any."""
        return self._placement if self._entries else None

    def entry(self, uid: str) -> Entry:
        entry = self._entries.get(uid)
        if entry is None:
            raise InvalidArgumentError(f"the table {uid.partition(':')[2]!r:.100} was dropped")
        return entry

    def with_folder(self, options: TableOptions, is_moved: bool) -> TableOptions:
        """A module's table `is_moved` here from a rank, whose folder it leaves behind."""
        if options.disk is None or options.disk in (self.owners_folders or ()):
            return options
        if self.disk_folder is None:
            raise InvalidArgumentError(
                "in a job's own store, disk must name a folder"
                if self.owners_folders is not None
                else "this server keeps no tables on disk; start it with --disk-dir"
            )
        if options.disk is not True and not is_moved:
            raise InvalidArgumentError(
                "a server opens no folder that a client names; pass disk=True for its --disk-dir"
            )
        return dataclasses.replace(options, disk=self.disk_folder)

    def entries(self) -> list[Entry]:
        with self._lock:
            return list(self._entries.values())

    def named(self) -> list[Entry]:
        with self._lock:
            return list(self._named.values())

    def add(self, entry: Entry) -> None:
        name = entry.table.name
        with self._lock:
            entry.number = next(
                n for n in itertools.count() if (name, n) not in self._numbers_in_use
            )
            self._numbers_in_use.add((name, entry.number))
            self._entries[entry.uid], self._placement = entry, entry.placement
            if entry.holders is None:
                self._named[name] = entry
        _log.debug("table %r was added", name)

    def lose(self, owner: str) -> None:
        for entry in self.entries():
            self._let_go(entry, owner)

    def _create(self, request: Request) -> None:
        asked = parse(request, _Create)
        name, uid, placement, holder = asked.name, asked.uid, asked.placement, asked.holder
        options = options_from(asked.options)
        folder, allowed = options[0].disk, self.owners_folders
        if isinstance(folder, str) and allowed is not None and folder not in allowed:
            return request.reply()  # the client asks again, since the owner may yet name it
        with self._lock:
            if self.placement not in (None, placement):
                raise InvalidArgumentError("this server has become a shard of another list")
            entry = self._entries.get(uid)
            same_name = None if holder else self._named.get(name)
            if entry is None and same_name is not None and asked.follows:
                self._remove(same_name)  # shard 0 has dropped it
            elif entry is None and same_name is not None:
                refuse_existing(name, asked.exist_ok)
                require_same_options(name, same_name.options(), flat_options(*options))
                entry = same_name
            if entry is None:
                own, place = self.with_folder(options[0], bool(holder)), (asked.shard, asked.shards)
                table = EmbeddedTable(name, own, options[1], self.memory, place)
                entry = Entry(uid, table, placement, {holder} if holder else None)
                entry.is_on_own_disk = own is not options[0]
                self.add(entry)
        request.reply(entry.describe())

    def _open(self, request: Request) -> None:
        entry = self._named.get(parse(request, _Open).name)
        request.reply(entry.describe() if entry else {})

    def _list(self, request: Request) -> None:
        with self._lock:
            request.reply({"dims": {name: entry.table.dim for name, entry in self._named.items()}})

    def _drop(self, request: Request) -> None:
        with self._lock:
            if entry := self._entries.get(parse(request, OfTable).uid):
                self._remove(entry)
        request.reply()

    def _hold(self, request: Request) -> None:
        asked = parse(request, OfTable)
        with self._lock:
            entry = self.entry(asked.uid)
            if entry.holders is not None:
                entry.holders.add(asked.owner)
        request.reply(entry.describe())

    def _release(self, request: Request) -> None:
        asked = parse(request, OfTable)
        if entry := self._entries.get(asked.uid):
            self._let_go(entry, asked.owner)
        request.reply()

    def _let_go(self, entry: Entry, owner: str) -> None:
        with self._lock:
            entry.staged.pop(owner, None)
            if entry.holders is not None:
                entry.holders.discard(owner)
                if not entry.holders and entry.uid in self._entries:
                    self._remove(entry)

    def _remove(self, entry: Entry) -> None:
        del self._entries[entry.uid]
        self._numbers_in_use.remove((entry.table.name, entry.number))
        if entry.holders is None:
            del self._named[entry.table.name]
        with entry.table.lock:
            entry.table.storage.abandon()
        _log.debug("table %r was dropped", entry.table.name)
