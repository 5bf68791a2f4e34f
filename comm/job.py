"""This process's membership in a job, and its groups."""

import hashlib
import json
import os
import sys
import traceback
import weakref
from collections import Counter
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import HashStore  # type: ignore[attr-defined]

from ..core.errors import CollectiveMismatchError, InvalidArgumentError
from ..core.process.exit_status import at_exit, at_worker_exit
from ..core.torch_private.process_groups import all_process_groups
from .collectives.calls import Call
from .collectives.communicator import Communicator
from .collectives.modes import BARRIER
from .collectives.setup import BACKENDS_WITH_NCCL, GroupLinks, Membership, init_default_group
from .collectives.torch_transport import leak
from .environment import GROUP_VARIABLE, job_key
from .group.client import GroupClient
from .group.discovery import (
    Server,
    find_server,
    rank_in_environment,
    server_for_group,
    world_size_in_environment,
)
from .group.torch_store import GroupStore
from .hosts import host_identity, interface_towards, is_loopback, parse_address, resolve
from .rpc.connection import DEFAULT_TIMEOUT
from .rpc.wire import TOKEN_VARIABLE

WORLD = "world"


class Job:
    """In a job of one rank there is no group server, and `member` is None."""

    def __init__(self, timeout: float, backend: str) -> None:
        self.timeout, self.backend = timeout, backend
        self.rank, self.size = 0, 1
        self.server = Server("", None)
        self.host, self.port = "", 0
        # An address of the group server's host that other hosts can reach; loopback on one host.
        self.server_ip = "127.0.0.1"
        self.member: Membership | None = None
        # A group from `new_group` keep only as long as something refers to it.
        self._permanent = [Communicator(WORLD, (0,), 0, timeout, None)]
        self.groups = weakref.WeakValueDictionary({WORLD: self._permanent[0]})
        # Each is told whether the rank leaves normally.
        self.on_leaving: list[Callable[[bool], None]] = []
        self._uses: Counter[tuple[int, ...]] = Counter()
        # torch's default process group when this rank joined, which `_owns_torch_group` or found.
        self.torch_group: Callable[[], dist.ProcessGroup | None] = lambda: None
        self._owns_torch_group = False

    def join(self, server: Server, key: str, size: int, rank: int) -> None:
        self.server, (self.host, self.port) = server, parse_address(server.address)
        client = GroupClient(server.address, server.token, self.timeout)
        try:
            own = json.dumps([host_identity(), resolve(self.host), self.backend])
            registration = client.register(key, size, rank, address=own)
            hosts, routes, backends = zip(*map(json.loads, registration.addresses), strict=True)
            if len(set(backends)) > 1:
                raise CollectiveMismatchError(f"ranks ask for different backends: {list(backends)}")
            self.rank, self.size = registration.rank, size
            self.member = Membership(client, self.rank, hosts, self.backend, GroupStore(client))
            if len(set(hosts)) > 1:
                # The server's own host may know itself only by a loopback address.
                routes = (routes[self.rank], *routes)
                self.server_ip = next((ip for ip in routes if not is_loopback(ip)), routes[0])
            # Left alone, gloo listens on whatever the host's name resolves to.
            if interface := interface_towards(self.server_ip):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            self._add_group(WORLD, tuple(range(size))).run(Call(BARRIER), None)
        except BaseException as error:
            client.leave(describe(error))
            raise

    def start_torch_group(self) -> None:
        if dist.group.WORLD is not None:
            self.torch_group = weakref.ref(dist.group.WORLD)
            return
        with_nccl = self.backend in BACKENDS_WITH_NCCL and has_nccl()
        if self.member is None and (interface := interface_towards("127.0.0.1")):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        store = HashStore() if self.member is None else self.member.store
        timeout = timedelta(seconds=self.timeout)
        init_default_group(store, self.rank, self.size, timeout, with_nccl=with_nccl)
        self.torch_group, self._owns_torch_group = weakref.ref(dist.group.WORLD), True
        # Or a rank that ends at once could hang up on one that is still connecting.
        self.groups[WORLD].run(Call(BARRIER), None)

    def new_group(self, ranks: tuple[int, ...]) -> Communicator:
        """Its members call this in the same order; its first collective connects them."""
        self._uses[ranks] += 1
        names = ",".join(map(str, ranks))
        if len(names) > 64:
            names = hashlib.sha256(names.encode()).hexdigest()
        return self._add_group(f"{names}#{self._uses[ranks]}", ranks, keep=False)

    def pair_with(self, peer: int) -> Communicator:
        """Both directions share one group, so that two sends meet as a mismatch."""
        if not 0 <= peer < self.size or peer == self.rank:
            raise InvalidArgumentError(
                f"rank {self.rank} of {self.size} cannot exchange with rank {peer}; name a peer"
            )
        ranks = (min(peer, self.rank), max(peer, self.rank))
        key = f"{ranks[0]}~{ranks[1]}"
        return self.groups.get(key) or self._add_group(key, ranks)

    def leave(self, error: str | None) -> None:
        member = self.member
        try:
            while self.on_leaving:
                self.on_leaving.pop()(error is None)
        except BaseException as failure:
            error = error or describe(failure)
            raise
        finally:
            if member is not None:
                member.client.leave(error)
            for group in self.groups.values():
                group.close("this rank has left the job that the group belonged to")
            if self._owns_torch_group and dist.is_initialized() and not self.is_replaced():
                if error is not None or (member is not None and member.client.failure):
                    leak(all_process_groups())
                dist.destroy_process_group()

    def is_replaced(self) -> bool:
        """Whether the program has since made another default process group."""
        return dist.is_initialized() and dist.group.WORLD is not self.torch_group()

    def disown(self) -> None:
        """For a forked child, which must neither use nor close its parent's connections."""
        leak(self)
        for group in self.groups.values():
            group.close("a forked process cannot take part in its parent's job", release=False)

    def _add_group(self, key: str, ranks: tuple[int, ...], keep: bool = True) -> Communicator:
        member = self.member
        links = GroupLinks(member, key, ranks) if member and len(ranks) > 1 else None
        group = Communicator(key, ranks, ranks.index(self.rank), self.timeout, links)
        self.groups[key] = group
        if keep:
            self._permanent.append(group)
        return group


def has_nccl() -> bool:
    return torch.cuda.is_available() and dist.is_nccl_available()


def describe(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).strip()


_single_rank_job = Job(DEFAULT_TIMEOUT, "auto")
_current: Job | None = None
_jobs_joined = 0
# The groups that a `CollectiveComm` joined at its own `addr`, by address and key.
_external_jobs: dict[tuple[str, str], Job] = {}
_forked = False


def joined_job() -> Job | None:
    return _current


def current_job() -> Job:
    """A process that no launcher started is a job of one, with or without `init`."""
    if _current is not None:
        return _current
    if is_launched():
        raise InvalidArgumentError(
            f"this process is one of {world_size_in_environment()} ranks; call init() first"
        )
    return _single_rank_job


def is_launched() -> bool:
    """Whether a launcher has started this process as one of several ranks."""
    return world_size_in_environment() > 1 and (not dist.is_initialized() or torch_ranks() > 1)


def torch_ranks() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def is_outdated(job: Job) -> bool:
    """Whether a new process group has other ranks than the job, or takes over from a failed one."""
    if not job.is_replaced():
        return False
    has_failed = job.member is not None and job.member.client.failure is not None
    return has_failed or (job.rank, job.size) != (dist.get_rank(), dist.get_world_size())


def enter(timeout: float, backend: str, set_up: Callable[[Job], None]) -> Job:
    """A process group that exists says who the ranks are, whatever the environment holds."""
    global _current, _jobs_joined
    job, group = Job(timeout, backend), dist.group.WORLD
    size = world_size_in_environment() if group is None else group.size()
    rank = rank_in_environment() if group is None else group.rank()
    is_named = os.environ.get(GROUP_VARIABLE) and os.environ.get("WORLD_SIZE") == str(size)
    if size > 1 and (group is None or is_named):
        key = job_key(os.environ) + (f"/{_jobs_joined}" if _jobs_joined else "")
        job.join(find_server(rank, size, timeout), key, size, rank)
        _jobs_joined += 1
    elif size > 1 and group is not None:
        server = server_for_group(group, timeout)
        try:
            job.join(server, "job", size, rank)
        finally:
            if server.process is not None:
                server.process.release()  # it now lives for as long as it has members
        at_worker_exit(_leave_at_exit)
    _current = job
    _leave_first_at_exit()
    try:
        set_up(job)
        job.start_torch_group()
    except BaseException as error:
        leave(describe(error))
        raise
    return job


def external_group(address: str, key: str, size: int, rank: int, backend: str) -> Communicator:
    if (address, key) not in _external_jobs:
        job = Job(DEFAULT_TIMEOUT, backend)
        job.join(Server(address, os.environ.get(TOKEN_VARIABLE)), key, size, rank)
        _external_jobs[address, key] = job
        _leave_first_at_exit()
    return _external_jobs[address, key].groups[WORLD]


def leave(error: str | None) -> None:
    """Leaves every job. With an `error`, the other ranks see this rank as failed."""
    global _current
    if _forked:
        return
    try:
        if _current is not None:
            _current.leave(error)
    finally:
        _current = None
        while _external_jobs:
            _external_jobs.popitem()[1].leave(error)


def uncaught_error() -> str | None:
    """Once the program has ended: the exception that ended it."""
    uncaught = getattr(sys, "last_value", None)
    return None if uncaught is None or hasattr(sys, "ps1") else describe(uncaught)


def _leave_at_exit() -> None:
    leave(uncaught_error())


def _leave_first_at_exit() -> None:
    """Exit handlers run last in, first out, and this one needs the sockets that others close."""
    at_exit(_leave_at_exit)


def _after_fork() -> None:
    global _forked
    for job in (_current, *_external_jobs.values()):
        if job is not None and job.member is not None:
            _forked = True
            job.disown()


os.register_at_fork(after_in_child=_after_fork)
