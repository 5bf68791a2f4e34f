"""How a rank finds its group server: it is told, or rank 0 starts one and tells the others."""

import functools
import json
import os
import secrets
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from ...core.checks import check_int
from ...core.errors import (
    AuthenticationError,
    InvalidArgumentError,
    PeerLostError,
    SparseloomError,
    WaitTimeoutError,
)
from ...core.limits import MAX_WORLD_SIZE
from ...core.text import name_ranks
from .. import shared_memory
from ..blocking import within
from ..environment import GROUP_VARIABLE, job_key
from ..hosts import (
    address_towards,
    format_address,
    host_identity,
    is_loopback,
    parse_address,
    resolve,
)
from ..kernels.counters import SUPPORTED
from ..rpc.encryption import ENCRYPT_VARIABLE, is_encryption_on
from ..rpc.server_process import ServerProcess, start_server
from ..rpc.wire import TOKEN_VARIABLE

# torch's own error, which says more, gets this long to come first.
_STORE_SLACK_SECONDS = 3.0
_LOOPBACK = "127.0.0.1"
_LATE_IN_GROUP = (
    "{} of torch's process group did not join within {:g} s. Its ranks share their tables, so each "
    "must make the sparse optimizer, or call init()"
)
_LATE_IN_JOB = "{} did not join within {:g} s; check that every rank runs and calls init()"

T = TypeVar("T")


class Server(NamedTuple):
    address: str
    token: str | None
    store: Any = None  # torch's, which must stay open for the ranks that have not read it yet
    process: ServerProcess | None = None  # on the rank that started it


# The server serves this process's later jobs too.
_found: list[Server] = []


def _int_variable(name: str, default: int, low: int, high: int) -> int:
    text = os.environ.get(name, str(default))
    value = int(text) if text.removeprefix("-").isdecimal() else text
    return check_int(f"the environment variable {name}", value, low, high)


def world_size_in_environment() -> int:
    return _int_variable("WORLD_SIZE", 1, 1, MAX_WORLD_SIZE)


def rank_in_environment() -> int:
    """-1 lets the group server choose."""
    return _int_variable("RANK", -1, -1, world_size_in_environment() - 1)


def find_server(rank: int, size: int, timeout: float) -> Server:
    token = os.environ.get(TOKEN_VARIABLE) or None
    if address := os.environ.get(GROUP_VARIABLE):
        return Server(address, token)
    if rank < 0 or not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        raise InvalidArgumentError(
            f"WORLD_SIZE is {size}, but RANK, MASTER_ADDR and MASTER_PORT are not all set; start "
            "the job with `sparseloom run` or torchrun, or name a group server in SPARSELOOM_GROUP"
        )
    master = os.environ["MASTER_ADDR"]
    one_host = is_loopback(master) or os.environ.get("LOCAL_WORLD_SIZE") == str(size)
    if token is None and not (one_host and SUPPORTED):
        raise _no_token()
    if not _found:
        try:
            _found.append(_ask_master(rank, size, None if one_host else master, token, timeout))
        except dist.DistError as error:
            raise WaitTimeoutError(
                f"rank {rank} did not meet rank 0 at {master}: {str(error).splitlines()[0]}"
            ) from error
    return _found[0]


def server_for_group(group: dist.ProcessGroup, timeout: float) -> Server:
    """A new server for the ranks of a process group, which meet through that group's own store."""
    token, rank, size = os.environ.get(TOKEN_VARIABLE) or None, group.rank(), group.size()
    store = group.get_group_store()
    try:
        # A store may outlive a job, and even its processes.
        prefix = f"sparseloom/{job_key(os.environ)}"
        prefix += f"/{_answer(timeout, lambda: store.add(f'{prefix}/joins/{rank}', 1))}"
        met = _meet(store, prefix, rank, size, timeout, _LATE_IN_GROUP)
        hosts, have_tokens = zip(*met, strict=True)
        one_host = SUPPORTED and len(set(hosts)) == 1
        if not one_host and not all(have_tokens):
            raise _no_token()
        master = None if one_host else _first_host(store, prefix, rank, timeout)
        return _share_server(store, f"{prefix}/server", rank, size, master, token, timeout)
    except RuntimeError as error:
        if isinstance(error, SparseloomError):
            raise
        raise PeerLostError(
            f"rank {rank} lost the store of torch's process group: {str(error).splitlines()[0]}"
        ) from error


def _meet(
    store: Any, prefix: str, rank: int, size: int, timeout: float, if_late: str
) -> list[tuple[str, bool]]:
    """Each rank's host, and whether it has a token. All or none must encrypt."""
    keys = [f"{prefix}/rank/{each}" for each in range(size)]
    own = json.dumps([host_identity(), bool(os.environ.get(TOKEN_VARIABLE)), is_encryption_on()])
    _answer(timeout, lambda: store.set(keys[rank], own))
    deadline = time.monotonic() + timeout
    while not _answer(timeout, lambda: store.check(keys)):
        if time.monotonic() > deadline:
            late = _answer(timeout, lambda: [n for n in range(size) if not store.check([keys[n]])])
            raise WaitTimeoutError(if_late.format(name_ranks(late), timeout))
        time.sleep(0.02)
    met = [json.loads(each) for each in _answer(timeout, lambda: store.multi_get(keys))]
    # The group server would refuse only some ranks, and leave the others waiting for them.
    in_clear = [number for number, (_, _, encrypts) in enumerate(met) if not encrypts]
    if 0 < len(in_clear) < size:
        raise AuthenticationError(
            f"some ranks encrypt their traffic, but not {name_ranks(in_clear)}; "
            f"set {ENCRYPT_VARIABLE}=1 on every host of a job"
        )
    return [(host, has_token) for host, has_token, _ in met]


def _first_host(store: Any, prefix: str, rank: int, timeout: float) -> str:
    """An address of rank 0's host that this rank can reach."""
    inner = store
    while isinstance(inner, dist.PrefixStore):  # type: ignore[attr-defined]
        inner = inner.underlying_store
    meeting_point = getattr(inner, "host", os.environ.get("MASTER_ADDR"))
    if not rank:
        own = address_towards(resolve(meeting_point or socket.gethostname()))
        _answer(timeout, lambda: store.set(f"{prefix}/address", own))
    address: str = _answer(timeout, lambda: store.get(f"{prefix}/address")).decode()
    # A host may know its own name only as a loopback address.
    return meeting_point if is_loopback(address) and meeting_point else address


def _no_token() -> AuthenticationError:
    return AuthenticationError(
        "this job cannot hand a token to its ranks safely; set SPARSELOOM_TOKEN to the same "
        "secret on every host"
    )


def _answer(timeout: float, ask: Callable[[], T]) -> T:
    """A store's own timeout does not end a call if the store's host has vanished or frozen."""
    no_answer = dist.DistStoreError(f"no answer within {timeout:g} s; check that its host runs")
    return within(timeout + _STORE_SLACK_SECONDS, ask, no_answer)


def _ask_master(
    rank: int, size: int, master: str | None, token: str | None, timeout: float
) -> Server:
    stores = rendezvous("env://", rank, size, timeout=timedelta(seconds=timeout))
    store = _answer(timeout, lambda: next(stores)[0])
    key = f"sparseloom/{job_key(os.environ)}"
    if master is not None:
        _meet(store, key, rank, size, timeout, _LATE_IN_JOB)
    return _share_server(store, key, rank, size, master, token, timeout)


def _share_server(
    store: Any,
    key: str,
    rank: int,
    size: int,
    master: str | None,
    token: str | None,
    timeout: float,
) -> Server:
    """Rank 0 starts it. `master` is that rank's host, or None if all ranks are on one."""
    check = functools.partial(_check_deadline, time.monotonic() + timeout)
    host = master or _LOOPBACK
    if rank:
        port, _, socket_name = _answer(timeout, lambda: store.get(key)).decode().partition(" ")
        if socket_name:
            token = shared_memory.take(socket_name, "rank 0", check)[0].decode()
        return Server(format_address(host, int(port)), token, store)
    secret = token or secrets.token_hex(32)
    server, address = start_group_server(master, secret)
    port = address.rpartition(":")[2]
    if token:
        store.set(key, port)
    else:
        # Not through torch's store, which anyone can read.
        listener, socket_name = shared_memory.listen()
        with listener:
            store.set(key, f"{port} {socket_name}")
            shared_memory.hand_out(listener, size - 1, secret.encode(), [], check)
    return Server(address, secret, store, server)


def start_group_server(master: str | None, token: str) -> tuple[ServerProcess, str]:
    """The server and its address. `master` is this host's name, if other hosts must reach it."""
    bound = _LOOPBACK if master is None else "::" if ":" in master else "0.0.0.0"
    server = start_server("comm.group.server", host=bound, token=token)
    return server, format_address(master or _LOOPBACK, parse_address(server.address)[1])


def _check_deadline(deadline: float) -> None:
    if time.monotonic() > deadline:
        raise WaitTimeoutError("not every rank called init() within its timeout")
