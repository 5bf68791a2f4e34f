"""How the launchers of a job find each other: trivially on one host, as in torchrun on several."""

import re
import secrets
import select
import socket
from dataclasses import dataclass
from math import ceil
from typing import Any

from torch.distributed import HashStore, TCPStore  # type: ignore[attr-defined]
from torch.distributed.elastic.rendezvous import (
    RendezvousHandler,
    RendezvousInfo,
    RendezvousParameters,
    RendezvousStoreInfo,
)
from torch.distributed.elastic.rendezvous.registry import get_rendezvous_handler
from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint

from ...core.checks import check_int
from ...core.errors import InvalidArgumentError
from ...core.limits import MAX_WORLD_SIZE
from ..hosts import format_address

UNNAMED = "none"
_LOOPBACK = "127.0.0.1"
_C10D_PORT = 29400


@dataclass(frozen=True)
class Hosts:
    """torchrun's multi-host flags, with its defaults."""

    nnodes: str = "1"
    node_rank: int = 0
    master_addr: str = _LOOPBACK
    master_port: int = 29500
    rdzv_backend: str = "static"
    rdzv_endpoint: str = ""
    rdzv_id: str = UNNAMED
    local_addr: str | None = None

    @property
    def endpoint(self) -> str:
        return self.rdzv_endpoint or format_address(self.master_addr.strip("[]"), self.master_port)

    @property
    def is_static(self) -> bool:
        return self.rdzv_backend == "static"

    def bounds(self) -> tuple[int, int]:
        """The fewest and the most hosts."""
        match = re.fullmatch(r"([0-9]{1,9})(?::([0-9]{1,9}))?", self.nnodes)
        if match is None:
            raise InvalidArgumentError(
                f"--nnodes must be a number or a range such as 2:4, got {self.nnodes!r:.100}"
            )
        fewest = check_int("--nnodes", int(match[1]), 1, MAX_WORLD_SIZE)
        most = check_int("the end of --nnodes", int(match[2] or fewest), fewest, MAX_WORLD_SIZE)
        check_int(f"--node-rank, with --nnodes {self.nnodes},", self.node_rank, 0, most - 1)
        return fewest, most

    def check_rendezvous(self) -> None:
        """Refuses flags with which several hosts could never meet."""
        fewest, most = self.bounds()
        if self.is_static and fewest != most:
            raise InvalidArgumentError(
                f"--nnodes {self.nnodes} is a range, which needs --rdzv-backend c10d"
            )
        if not self.is_static and not self.rdzv_endpoint:
            raise InvalidArgumentError(
                f"--rdzv-backend {self.rdzv_backend} needs --rdzv-endpoint HOST:PORT"
            )
        self.store_address()

    def store_address(self) -> tuple[str, int] | None:
        """Of the TCPStore in which the hosts meet, if the backend has one."""
        if self.rdzv_backend not in ("static", "c10d"):
            return None
        try:
            host, port = parse_rendezvous_endpoint(self.endpoint, -1)
        except ValueError as error:
            raise self._unusable(error) from error
        if port == -1 and self.is_static:
            raise self._unusable("it has no port")
        return host, _C10D_PORT if port == -1 else port

    def dynamic_rendezvous(self, timeout: float) -> RendezvousHandler:
        """torch's handler, for any backend but the static one."""
        job = self.rdzv_backend, self.endpoint, self.rdzv_id, *self.bounds(), self.local_addr
        options: dict[str, Any] = {"join_timeout": ceil(timeout)}
        # torch asks only whether the endpoint is the address of this host's name.
        if (address := self.store_address()) and _can_listen_at(address):
            options["is_host"] = True
        try:
            return get_rendezvous_handler(RendezvousParameters(*job, **options))
        except (ValueError, ImportError) as error:
            raise self._unusable(error) from error

    def _unusable(self, reason: object) -> InvalidArgumentError:
        return InvalidArgumentError(
            f"cannot use --rdzv-backend {self.rdzv_backend} (usually static or c10d) at "
            f"{self.endpoint!r}: {reason}"
        )


def _can_listen_at(address: tuple[str, int]) -> bool:
    family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
    try:
        socket.create_server(address, family=family).close()
    except (OSError, UnicodeError):
        return False
    return True


class OneHost(RendezvousHandler):
    """Needs no network. It serves MASTER_PORT, on loopback, for raw `init_process_group`.

    That store starts at its first client: starting costs a DNS query, and a warning when offline.
    """

    def __init__(self) -> None:
        self._run_id = secrets.token_hex(8)
        self._listener: socket.socket | None = None
        self._master: TCPStore | None = None

    @property
    def use_agent_store(self) -> bool:
        return True

    def next_rendezvous(self) -> RendezvousInfo:
        self.set_closed()
        # Given only a port, a TCPStore would listen on every interface.
        self._listener = socket.create_server((_LOOPBACK, 0), backlog=MAX_WORLD_SIZE)
        master = RendezvousStoreInfo(*self._listener.getsockname())
        return RendezvousInfo(HashStore(), 0, 1, master)

    def num_nodes_waiting(self) -> int:
        """The agent asks this many times a second, so it is also the place to look for clients."""
        if (listener := self._listener) is not None:
            poller = select.poll()
            poller.register(listener, select.POLLIN)
            if poller.poll(0):
                self._listener, (host, port) = None, listener.getsockname()
                fd = listener.detach()
                self._master = TCPStore(
                    host, port, is_master=True, wait_for_workers=False, master_listen_fd=fd
                )
        return 0

    def get_backend(self) -> str:
        return "one-host"

    def get_run_id(self) -> str:
        return self._run_id

    def is_closed(self) -> bool:
        return self._listener is None and self._master is None

    def set_closed(self) -> None:
        if self._listener is not None:
            self._listener.close()
        self._listener = self._master = None

    def shutdown(self) -> bool:
        self.set_closed()
        return True
