"""The table server: one set of handlers behind ZeroMQ and behind shared-memory channels."""

import functools
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from ...comm.hosts import host_identity
from ...comm.kernels.counters import SUPPORTED
from ...comm.metrics import Metric, counter, gauge
from ...comm.rpc import service
from ...comm.rpc.connection import Connection
from ...comm.rpc.wire import Fields
from ...core.errors import InvalidArgumentError, SparseloomError
from ...core.limits import MAX_TABLE_FRAME_BYTES
from ...core.memory.allocator import allocate
from ...core.memory.recycling import result_bytes
from ..commit.sessions import Sessions
from ..disk.files import RowFile, reclaim
from ..disk.requests import prefetch_handlers
from ..protocol.messages import SERVICE, Frames, Request
from ..protocol.sharding import Placement
from ..retrieval.requests import retrieval_handlers
from ..transfer.requests import CopyRequests
from .arenas import Arenas
from .directory import Directory
from .row_requests import RowRequests
from .shm_channels import ShmServer
from .snapshots import Snapshots
from .step_record import StepRecord
from .table_metrics import table_metrics
from .traffic import Traffic

_log = logging.getLogger(__name__)


class _NetworkRequest:
    """Lets any thread answer, though only the service's own may touch its socket."""

    def __init__(self, request: service.Request, loop: service.Service) -> None:
        self.fields, self.frames = request.fields, request.frames
        self._request, self._loop, self._thread = request, loop, threading.get_ident()

    @property
    def is_open(self) -> bool:
        return self._request.is_open

    def reply(self, fields: Fields | None = None, frames: Frames = ()) -> None:
        self._on_loop(functools.partial(self._request.reply, fields, frames))

    def fail(self, error: BaseException) -> None:
        self._on_loop(functools.partial(self._request.fail, error))

    def _on_loop(self, answer: Callable[[], None]) -> None:
        if threading.get_ident() == self._thread:
            answer()
        else:
            self._loop.call_soon_threadsafe(answer)


class TableServer:
    metrics_port_offset = 0

    def __init__(self, host: str = "127.0.0.1", port: int = 0, token: str | None = None) -> None:
        self.service = service.Service(
            SERVICE, host, port, token, MAX_TABLE_FRAME_BYTES, lambda size: result_bytes(size).data
        )
        self._token, self._traffic = token, Traffic()
        self._snapshots: Snapshots | None = None
        # The clients that have joined. Each keeps that connection open for as long as it runs.
        self._owners: set[str] = set()
        self._joins, self._steps = 0, StepRecord()
        arenas = Arenas() if SUPPORTED else None
        self._directory = Directory(arenas.allocate if arenas else allocate)
        self._sessions = Sessions(
            lambda uid: self._directory.entry(uid).table, self._ask_coordinator, self._steps
        )
        self._copies = CopyRequests(lambda uid: self._directory.entry(uid).table)
        self._channels = ShmServer(self.service, self._dispatch, arenas) if arenas else None
        self._handlers = {
            **self._directory.handlers,
            **RowRequests(self._directory, arenas).handlers,
            **self._sessions.handlers,
            **self._copies.handlers,
            **retrieval_handlers(lambda uid: self._directory.entry(uid).table),
            **prefetch_handlers(lambda uid: self._directory.entry(uid).table, in_thread=True),
        }
        for op in self._handlers:
            self.service.handlers[op] = functools.partial(self._from_network, op)
        self.service.handlers.update(join=self._join, status=self._status)
        self.service.on_client_lost.append(self._lose)

    def use_disk(self, folder: Path) -> None:
        """Before the service runs: tables with disk=True keep their files in `folder`."""
        self._directory.disk_folder = os.path.abspath(folder)
        reclaim(self._directory.disk_folder)
        RowFile(self._directory.disk_folder)  # so that a bad folder shows now

    def keep_snapshots(self, folder: Path, seconds: float) -> None:
        """Before the service runs: takes the tables from `folder`, and saves them there."""
        self._snapshots = Snapshots(folder, seconds, self._directory)
        self._snapshots.start()

    def finish(self) -> None:
        """After the service has closed: ends all writes, so that the last snapshot holds them."""
        if self._channels:
            self._channels.close()
        if self._snapshots:
            self._snapshots.finish()

    def in_use(self) -> bool:
        return bool(self._owners)

    def metrics(self) -> Iterator[Metric]:
        """Any thread may call this."""
        yield from table_metrics(self._directory.entries())
        yield from self._traffic.metrics()
        yield gauge("clients", "Connected stores.", len(self._owners))
        yield counter("client_connections", "Stores that have connected.", self._joins)
        yield gauge("slots", "Shared-memory slots in use.", ShmServer.channels_in_use())
        yield gauge("sessions", "Open commit sessions.", len(self._sessions.describe()))
        yield from self._steps.metrics(self._sessions.open_steps())
        if self._snapshots:
            yield from self._snapshots.metrics()

    def _from_network(self, op: str, request: service.Request) -> None:
        self._dispatch(op, _NetworkRequest(request, self.service))

    def _dispatch(self, op: str, request: Request) -> None:
        if op not in self._handlers:
            return request.fail(InvalidArgumentError(f"a table server has no request {op!r:.100}"))
        began, has_failed = time.monotonic(), False
        try:
            self._handlers[op](request)
        except Exception as error:
            if not isinstance(error, SparseloomError):
                _log.exception("the handler of %r failed", op)
            else:
                _log.debug("a request to %s was refused: %s", op, error)
            has_failed = True
            request.fail(error)
        self._traffic.record(op, began, has_failed)

    def _join(self, request: service.Request) -> None:
        self._owners.add(request.client.hex())
        self._joins += 1
        _log.info("client %.16s has connected", request.client.hex())
        greeting: Fields = {"owner": request.client.hex(), "placement": self._directory.placement}
        # Unlike the instance, the identity lasts as long as the tables do.
        snapshots = self._snapshots
        greeting["identity"] = snapshots.identity if snapshots else self.service.instance.hex()
        if self._channels:
            channels = self._channels
            greeting.update(
                host=host_identity(), socket=channels.socket_name, ticket=channels.ticket
            )
        request.reply(greeting)

    def _lose(self, client: bytes) -> None:
        if client.hex() in self._owners:
            self._owners.remove(client.hex())
            ranks = self._sessions.lose(client.hex())
            self._copies.lose(client.hex())
            self._directory.lose(client.hex())
            roles = "".join(f"; it was rank {n} of session {name!r}" for name, n in ranks.items())
            _log.info("client %.16s has disconnected or was lost%s", client.hex(), roles)

    def _ask_coordinator(
        self, address: str, abort: Fields, follow: Callable[[Fields], None]
    ) -> None:
        def ask() -> None:
            try:
                with Connection(address, self._token, SERVICE) as coordinator:
                    follow(coordinator.request("abort", abort)[0])
            except SparseloomError as error:
                # A guess could apply the step in part. A rank may still bring the verdict.
                _log.warning("session %r stays in doubt: %s", abort["session"], error)

        threading.Thread(target=ask, name="sparseloom-in-doubt", daemon=True).start()

    def _status(self, request: service.Request) -> None:
        placement = self._directory.placement
        tables = [entry.describe() for entry in self._directory.entries()]
        request.reply(
            {
                "address": self.service.address,
                "uptime_seconds": time.monotonic() - self._traffic.started,
                "shard": Placement.parse(placement).position if placement else None,
                "memory_bytes": _resident_bytes(),
                "clients": len(self._owners),
                "slots": ShmServer.channels_in_use(),
                "tables": [
                    {"name": each["name"], **each["stats"], "uid": each["uid"]} for each in tables
                ],
                "sessions": self._sessions.describe(),
                "snapshots": self._snapshots.describe() if self._snapshots else None,
                "requests": self._traffic.describe(),
            }
        )


def _resident_bytes() -> int | None:
    try:
        lines = Path("/proc/self/status").read_text().splitlines()
    except OSError:
        return None
    return next((1024 * int(line.split()[1]) for line in lines if line.startswith("VmRSS")), None)


class _OwnedServer(TableServer):
    """A job's server, whose folders are those that the rank that started it names."""

    def __init__(self, host: str, port: int, token: str | None) -> None:
        super().__init__(host, port, token)
        self._folders = self._directory.owners_folders = set()

    def hear_owner(self, folder: str) -> None:
        self._folders.add(folder)


make_service = _OwnedServer
