"""One meeting of hosts that know their numbers, in a store that host 0 makes for it.

torch's static rendezvous meets only once, so a launcher that is started again cannot get back in.
Here every start of the ranks has a new store on the same port. A restart, a new host 0 and a cable
that was mended are then the same to the others, and no key of an earlier start is left to mislead.
"""

import json
import secrets
import socket
import time
from datetime import timedelta

from torch.distributed import (  # type: ignore[attr-defined]
    DistError,
    PrefixStore,
    Store,
    TCPStore,
)
from torch.distributed.elastic.rendezvous import RendezvousInfo, RendezvousStoreInfo

from ...core.errors import InvalidArgumentError, PeerLostError, WaitTimeoutError
from .liveness import CONNECT_SECONDS, HEARTBEAT_SECONDS, StoreMonitor
from .round import count_heartbeats

_PREFIX = "sparseloom/launchers"
_FLAGS, _MEMBERS, _GIVEN_UP = "flags", "members", "given up"
_POLL_SECONDS = HEARTBEAT_SECONDS / 2
# A launcher that has lost the store may still have one or two on the way.
_BEATS_OF_A_LIVE_HOST = 10


class StaticRendezvous:
    def __init__(self, monitor: StoreMonitor, host: int, hosts: int, job: str) -> None:
        assert monitor.address is not None
        self._monitor, self._address = monitor, monitor.address
        self._host, self._hosts = host, hosts
        self._flags = f"--nnodes {hosts} --rdzv-id {job}"
        # The hosts that were absent at the latest look.
        self.missing: list[int] = []
        self._server: TCPStore | None = None
        if host == 0:
            monitor.address = "127.0.0.1", self._address[1]  # which needs no working network
            self._server = _serve(*monitor.address)

    def next_rendezvous(self) -> RendezvousInfo:
        store = PrefixStore(_PREFIX, self._monitor.connect())
        if self._host == 0:
            store.set(_FLAGS, self._flags)
        elif (flags := store.get(_FLAGS).decode()) != self._flags:
            raise InvalidArgumentError(
                f"this host has {self._flags}, but {self._monitor.place} has {flags}; give each "
                "host of a job the same, and each job a --master-port of its own"
            )
        own = f"{socket.gethostname()} {secrets.token_hex(8)}"
        store.set(f"waiting/{self._host}", own)
        if (member := self._await_members(store)[self._host]) != own:
            self._await_end(store, member.rpartition(" ")[0])
        return RendezvousInfo(store, self._host, self._hosts, RendezvousStoreInfo(*self._address))

    def give_up(self, reason: str) -> None:
        """Host 0 tells the others, who would else take it for the missing one."""
        if self._server is not None:
            PrefixStore(_PREFIX, self._server).set(_GIVEN_UP, reason)
            time.sleep(5 * _POLL_SECONDS)

    def close(self) -> None:
        self._server = None  # the only reference, so the port is free at once

    def _await_members(self, store: Store) -> list[str]:
        keys = [f"waiting/{host}" for host in range(self._hosts)]
        self.missing = list(range(self._hosts))
        while not store.check([_MEMBERS]):
            self.missing = [host for host in self.missing if not store.check([keys[host]])]
            self._monitor.note_answer()
            if store.check([_GIVEN_UP]):
                raise WaitTimeoutError(store.get(_GIVEN_UP).decode())
            if self._host == 0 and not self.missing:
                store.set(_MEMBERS, json.dumps([each.decode() for each in store.multi_get(keys)]))
            else:
                time.sleep(_POLL_SECONDS)
        self.missing = []
        members: list[str] = json.loads(store.get(_MEMBERS))
        return members

    def _await_end(self, store: Store, rival: str) -> None:
        """The hosts have met without this launcher. If it replaces one, they will meet again."""
        before = count_heartbeats(store, self._host)
        while count_heartbeats(store, self._host) < before + _BEATS_OF_A_LIVE_HOST:
            self._monitor.note_answer()
            time.sleep(_POLL_SECONDS)
        raise InvalidArgumentError(
            f"host {self._host} of this job is running already, on {rival}; give each host a "
            "--node-rank of its own"
        )


def _serve(host: str, port: int) -> TCPStore:
    """It listens on every interface."""
    timeout = timedelta(seconds=CONNECT_SECONDS)
    try:
        return TCPStore(host, port, is_master=True, timeout=timeout, wait_for_workers=False)
    except DistError as error:
        reason = str(error).partition("\n")[0]
        raise PeerLostError(
            f"host 0 cannot listen on port {port} ({reason}); end the launcher that still runs "
            "here, or give every host another --master-port"
        ) from error
