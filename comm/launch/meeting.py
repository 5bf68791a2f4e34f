"""Brings the launchers of several hosts together before each start, and waits for missing ones."""

import contextlib
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Self, TypeVar

from torch.distributed import DistError
from torch.distributed.elastic.rendezvous import (
    RendezvousConnectionError,
    RendezvousError,
    RendezvousHandler,
    RendezvousInfo,
)

from ...core.errors import WaitTimeoutError
from ...core.torch_private.elastic_agent import (
    forget_master,
    silence_native_warnings,
    stop_heartbeats,
)
from ..blocking import interruptibly, within
from ..environment import HOST_TIMEOUT_VARIABLE, host_timeout
from .liveness import HEARTBEAT_SECONDS, LAST_CALL_SECONDS, LOST_SECONDS, StallTimer, StoreMonitor
from .rendezvous import Hosts
from .static_rendezvous import StaticRendezvous

# A wait that lasts this long is mentioned.
_QUIET_SECONDS = 15.0
_MOST_HOSTS_NAMED = 8

_Result = TypeVar("_Result")


class BrokenMeeting(Exception):
    """A host was lost before any rank started, so the others meet again and count no restart."""


class Meeting(RendezvousHandler):
    """The agent's rendezvous. Unlike the one that it wraps, it outlives the store."""

    def __init__(self, hosts: Hosts) -> None:
        self.timeout = host_timeout()
        self.monitor = StoreMonitor(None)
        # Whether the user has been told that the next meeting waits for a host.
        self.is_wait_announced = False
        # While the ranks run, whether to look for hosts that want to join.
        self.admits_hosts: Callable[[], bool] = lambda: False
        self._hosts = hosts
        self._rendezvous: StaticRendezvous | RendezvousHandler | None = None
        self._waited = StallTimer()

    def __enter__(self) -> Self:
        silence_native_warnings()
        return self

    def __exit__(self, *_: object) -> None:
        self._disconnect()

    def hold(self, meet: Callable[[], None]) -> None:
        """Repeats `meet` until it succeeds. It must use the store only through `call`."""
        self._waited = StallTimer()
        if self._hosts.is_static or self.monitor.loss():
            self._disconnect()
        while True:
            try:
                if self._rendezvous is None:
                    self._connect()
                meet()
            except (BrokenMeeting, DistError, RendezvousConnectionError):
                self._check_time()
                self._disconnect()
                time.sleep(HEARTBEAT_SECONDS)
            else:
                self.is_wait_announced = False
                return

    def call(self, function: Callable[[], _Result]) -> _Result:
        """Gives up on `function` if the store is lost, or the time to meet is over."""

        def check() -> None:
            self._check_store()
            self._check_time()

        return self._call(function, check)

    def next_rendezvous(self) -> RendezvousInfo:
        rendezvous = self._rendezvous
        assert rendezvous is not None
        forget_master(rendezvous)
        return rendezvous.next_rendezvous()

    def num_nodes_waiting(self) -> int:
        """A lost store is left to the agent, which knows whether it matters."""
        if isinstance(self._rendezvous, RendezvousHandler) and self.admits_hosts():
            with contextlib.suppress(BrokenMeeting, RendezvousError):
                self._check_store()
                return self._call(self._rendezvous.num_nodes_waiting, self._check_store)
        return 0

    def shutdown(self) -> bool:
        # The store's own launcher may have ended first, which changes nothing now.
        if isinstance(self._rendezvous, RendezvousHandler) and not self.monitor.loss():
            with contextlib.suppress(TimeoutError):
                within(
                    LOST_SECONDS,
                    self._rendezvous.shutdown,
                    TimeoutError(),
                    self.monitor.start_client,
                )
        return True

    @property
    def use_agent_store(self) -> bool:
        rendezvous = self._rendezvous
        return not isinstance(rendezvous, RendezvousHandler) or rendezvous.use_agent_store

    def get_backend(self) -> str:
        return self._hosts.rdzv_backend

    def get_run_id(self) -> str:
        return self._hosts.rdzv_id

    def is_closed(self) -> bool:
        return self._rendezvous is None

    def set_closed(self) -> None:
        self._disconnect()

    def _connect(self) -> None:
        hosts = self._hosts
        self.monitor = StoreMonitor(hosts.store_address())
        if hosts.is_static:
            place = hosts.node_rank, hosts.bounds()[1], hosts.rdzv_id
            self._rendezvous = StaticRendezvous(self.monitor, *place)
            return
        if self.monitor.address is not None:
            self.monitor.start_pings()
        # torch's own limit must not come first, since its error names nobody.
        self._rendezvous = self.call(lambda: hosts.dynamic_rendezvous(2 * self.timeout))

    def _disconnect(self) -> None:
        self.monitor.close()
        if isinstance(self._rendezvous, StaticRendezvous):
            self._rendezvous.close()
        elif self._rendezvous is not None:
            # Only now, since a call that was given up may have started them.
            stop = partial(stop_heartbeats, self._rendezvous)
            self.monitor.start_client(stop, "sparseloom-rendezvous").join(LAST_CALL_SECONDS)
        self._rendezvous = None

    def _call(self, function: Callable[[], _Result], check: Callable[[], None]) -> _Result:
        return interruptibly(function, check, self.monitor.start_client)

    def _check_store(self) -> None:
        if self.monitor.loss():
            raise BrokenMeeting

    def _check_time(self) -> None:
        waited = self._waited.seconds(0)
        if waited > self.timeout:
            reason = (
                f"{self._absentee()} did not come within {self.timeout:g} s; check that each host "
                f"runs the same command and can reach {self._hosts.endpoint}, or raise "
                f"{HOST_TIMEOUT_VARIABLE}"
            )
            if isinstance(self._rendezvous, StaticRendezvous):
                self._rendezvous.give_up(reason)
            raise WaitTimeoutError(reason)
        if waited > _QUIET_SECONDS and not self.is_wait_announced:
            self.is_wait_announced = True
            line = f"{self._absentee()} is missing; waiting up to {self.timeout:g} s for it"
            print(line, file=sys.stderr, flush=True)

    def _absentee(self) -> str:
        if self.monitor.address and (self.monitor.loss() or not self.monitor.has_answered):
            return self.monitor.place
        if isinstance(self._rendezvous, StaticRendezvous) and (hosts := self._rendezvous.missing):
            more = ", ..." if hosts[_MOST_HOSTS_NAMED:] else ""
            return f"the launcher of host {', '.join(map(str, hosts[:_MOST_HOSTS_NAMED]))}{more}"
        return f"one of the job's {self._hosts.nnodes} hosts"
