"""The group server: forms groups by key, and follows their members until all are gone."""

import logging
import secrets
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from msgspec.structs import astuple

from ...core.errors import InvalidArgumentError, PeerLostError, WaitTimeoutError
from ...core.limits import MAX_GROUP_VALUE_BYTES
from ...core.text import name_ranks
from ..metrics import Metric, counter, gauge
from ..rpc import wire
from ..rpc.event_loop import Timer
from ..rpc.service import Request, Service
from .key_values import KeyValues
from .messages import ANY_RANK, SERVICE_NAME, Depart, Leave, Register
from .state import GroupState

_LOST = "died, froze or was cut off from the group server; look at its output for the cause"
# How long a group that could not form waits to tell its remaining ranks why.
_FAILED_GROUP_SECONDS = 300.0
# How long after a group's end a departure is taken to be that of one of its members.
_ENDED_GROUP_SECONDS = 60.0

_log = logging.getLogger(__name__)


class Registrant(NamedTuple):
    request: Request
    rank: int
    is_root: bool
    address: str


class PendingGroup:
    """A group for which not all ranks have registered yet."""

    def __init__(self, key: str, size: int) -> None:
        self.key = key
        self.size = size
        self.waiting: dict[bytes, Registrant] = {}
        self.failure: str | None = None
        self.failed_rank = ANY_RANK
        # After a failure: the ranks that have ended or been told. ANY_RANK may stand many times.
        self._accounted: list[int] = []

    def add(self, registrant: Registrant, size: int) -> None:
        """Raises if the registrant contradicts one that came before."""
        others = self.waiting.values()
        who = _name_rank(registrant.rank)
        if size != self.size:
            raise InvalidArgumentError(
                f"{who} gives group {self.key!r} size {size}, but another gave it {self.size}; "
                "use the same size on every rank"
            )
        if self.has_rank(registrant.rank):
            raise InvalidArgumentError(
                f"two processes registered as {who} of group {self.key!r}; "
                "give each a rank of its own, and each job a key of its own"
            )
        if registrant.is_root and (roots := [other for other in others if other.is_root]):
            raise InvalidArgumentError(
                f"{_name_rank(roots[0].rank)} and {who} both claim to be the root of group "
                f"{self.key!r}; set is_root on one rank only"
            )
        self.waiting[registrant.request.client] = registrant

    def has_rank(self, rank: int) -> bool:
        return rank != ANY_RANK and any(other.rank == rank for other in self.waiting.values())

    def complete(self) -> dict[bytes, int]:
        """Answers every registrant, and returns each client's rank."""
        free = iter(self._unclaimed_ranks())
        ranks = {
            client: next(free) if registrant.rank == ANY_RANK else registrant.rank
            for client, registrant in self.waiting.items()
        }
        members = [self.waiting[client] for client in sorted(ranks, key=ranks.__getitem__)]
        root = next((rank for rank, member in enumerate(members) if member.is_root), 0)
        fields, frames = wire.join_values([member.address.encode() for member in members])
        fields |= {"root": root, "group_hash": secrets.randbits(63)}
        for rank, member in enumerate(members):
            member.request.reply(fields | {"rank": rank}, frames)
        return ranks

    def expire(self, client: bytes, timeout: float) -> None:
        error = WaitTimeoutError(
            f"only {len(self.waiting)} of {self.size} ranks joined group {self.key!r} within "
            f"{timeout:g} s, and nobody came as {name_ranks(self._unclaimed_ranks())}; "
            "start every rank with the same key, or raise the timeout"
        )
        self.waiting.pop(client).request.fail(error)

    def fail(self, rank: int, failure: str) -> None:
        """`rank` will never be a member, so the group cannot form."""
        if self.failure is None:
            self.failure, self.failed_rank = failure, rank
        self.account_for(rank)
        self.refuse_all(PeerLostError(self.failure))

    def refuse_all(self, error: Exception) -> None:
        for registrant in self.waiting.values():
            registrant.request.fail(error)
            self.account_for(registrant.rank)
        self.waiting.clear()

    def account_for(self, rank: int) -> None:
        if rank == ANY_RANK or rank not in self._accounted:
            self._accounted.append(rank)

    def is_accounted_for(self) -> bool:
        return len(self._accounted) >= self.size

    def _unclaimed_ranks(self) -> list[int]:
        claimed = {registrant.rank for registrant in self.waiting.values()}
        return [rank for rank in range(self.size) if rank not in claimed]


class GroupServer:
    """A member is identified by the connection that registered it, and is lost when that ends."""

    metrics_port_offset = 1

    def __init__(self, host: str = "127.0.0.1", port: int = 0, token: str | None = None) -> None:
        self.service = Service(SERVICE_NAME, host, port, token, MAX_GROUP_VALUE_BYTES)
        self._pending: dict[str, PendingGroup] = {}
        self._groups: dict[str, GroupState] = {}
        self._members: dict[bytes, tuple[GroupState, int]] = {}
        self._recently_ended: dict[str, Timer] = {}
        self._groups_formed = self._ranks_lost = self._ranks_failed = 0
        handlers = self.service.handlers
        handlers.update(register=self._register, depart=self._depart, leave=self._leave)
        handlers.update({op: partial(self._pass_to_group, op) for op in GroupState.OPS})
        handlers.update({op: partial(self._pass_to_key_values, op) for op in KeyValues.OPS})
        self.service.on_client_lost.append(partial(self._remove_member, cause=_LOST))

    def in_use(self) -> bool:
        return bool(self._members) or any(each.waiting for each in self._pending.values())

    def metrics(self) -> Iterator[Metric]:
        """Any thread may call this, so it goes through copies."""
        groups = list(self._groups.values())
        joining = sum(len(each.waiting) for each in list(self._pending.values()))
        waiters = sum((group.waiters() for group in groups), Counter[int]())
        yield gauge("groups", "Running groups.", len(groups))
        yield counter("groups_formed", "Groups that all ranks have joined.", self._groups_formed)
        yield gauge("ranks", "Members of running groups.", len(self._members))
        yield gauge("ranks_joining", "Ranks whose group is not complete yet.", joining)
        yield counter("ranks_lost", "Members that died, froze or were cut off.", self._ranks_lost)
        yield counter("ranks_failed", "Members that left with an error.", self._ranks_failed)
        by_rank = {(str(rank),): count for rank, count in waiters.items()}
        yield gauge("rank_waiters", "Ranks that have waited 2 s for this one.", by_rank, "rank")

    def _register(self, request: Request) -> None:
        key, size, rank, is_root, address, timeout = astuple(request.parse(Register))
        self._check_can_register(request.client, key, size, rank)
        pending = self._pending.get(key)
        # If the rank that failed comes after all, the job has been started again.
        if not pending or (pending.failure and ANY_RANK != rank == pending.failed_rank):
            pending = self._pending[key] = PendingGroup(key, size)
        if pending.failure:
            pending.account_for(rank)
            self._drop_if_accounted_for(pending)
            raise PeerLostError(pending.failure)
        try:
            pending.add(Registrant(request, rank, is_root, address), size)
        except InvalidArgumentError as error:
            # Nobody can tell which side is right, so both get the error.
            pending.refuse_all(error)
            self._drop(pending)
            raise
        if len(pending.waiting) == size:
            self._form_group(pending)
        else:
            request.on_abandoned = partial(self._fail_pending, pending, rank, _LOST)
            request.expire_after(timeout, partial(self._expire, pending, request, timeout))

    def _check_can_register(self, client: bytes, key: str, size: int, rank: int) -> None:
        """A rank that has left may register for the key's next group while others linger."""
        if client in self._members:
            raise InvalidArgumentError("this connection has registered already; open another")
        group = self._groups.get(key)
        if group and (rank in group.present or len(group.present) == group.size):
            raise InvalidArgumentError(
                f"{_name_rank(rank)} of {size} cannot join group {key!r}, which is already "
                f"running with {group.size} ranks; give each job a key of its own"
            )

    def _form_group(self, pending: PendingGroup) -> None:
        self._drop(pending)
        group = self._groups[pending.key] = GroupState(pending.key, pending.size)
        for client, rank in pending.complete().items():
            self._members[client] = (group, rank)
        self._groups_formed += 1
        _log.info("group %r has formed with %d ranks", group.key, group.size)

    def _expire(self, pending: PendingGroup, request: Request, timeout: float) -> None:
        pending.expire(request.client, timeout)
        if not pending.waiting:
            self._drop(pending)

    def _depart(self, request: Request) -> None:
        key, size, rank, error = astuple(request.parse(Depart))
        cause = _describe_failure(error) or "finished; every rank has to join"
        pending = self._pending.get(key)
        if pending:
            did_register = key in self._groups or pending.has_rank(rank)
        else:
            did_register = key in self._groups or key in self._recently_ended
        if not did_register:
            pending = self._pending.setdefault(key, PendingGroup(key, size))
            self._fail_pending(pending, rank, cause)
        request.reply()

    def _fail_pending(self, pending: PendingGroup, rank: int, cause: str) -> None:
        if pending.failure is None:
            _log.info("group %r cannot form: %s %s", pending.key, _name_rank(rank), cause)
            self.service.call_later(_FAILED_GROUP_SECONDS, partial(self._drop, pending))
        pending.waiting = {
            client: each for client, each in pending.waiting.items() if each.request.is_open
        }
        pending.fail(rank, f"before group {pending.key!r} was complete, {_name_rank(rank)} {cause}")
        self._drop_if_accounted_for(pending)

    def _drop_if_accounted_for(self, pending: PendingGroup) -> None:
        if pending.is_accounted_for():
            self._drop(pending)
            self._note_end(pending.key)

    def _drop(self, pending: PendingGroup) -> None:
        if self._pending.get(pending.key) is pending:
            del self._pending[pending.key]

    def _note_end(self, key: str) -> None:
        if key in self._recently_ended:
            self._recently_ended[key].cancel()
        forget = partial(self._recently_ended.pop, key)
        self._recently_ended[key] = self.service.call_later(_ENDED_GROUP_SECONDS, forget)

    def _leave(self, request: Request) -> None:
        member, error = astuple(request.parse(Leave))
        self._remove_member(member, _describe_failure(error))
        request.reply()

    def _remove_member(self, client: bytes, cause: str | None) -> None:
        if client not in self._members:
            return
        group, rank = self._members.pop(client)
        if cause == _LOST:
            self._ranks_lost += 1
            _log.warning("rank %d of group %r %s", rank, group.key, cause)
        else:  # no warning for a failure, which the rank reports itself
            self._ranks_failed += cause is not None
            _log.info("rank %d of group %r %s", rank, group.key, cause or "has finished")
        group.remove(rank, cause and f"rank {rank} {cause}")
        if not group.present and self._groups.get(group.key) is group:
            del self._groups[group.key]
            self._note_end(group.key)

    def _pass_to_group(self, op: str, request: Request) -> None:
        group, rank = self._member_of(request)
        getattr(group, op)(rank, request)

    def _pass_to_key_values(self, op: str, request: Request) -> None:
        group, _ = self._member_of(request)
        getattr(group.key_values, op)(request)

    def _member_of(self, request: Request) -> tuple[GroupState, int]:
        member = self._members.get(wire.read_field(request.fields, "member", bytes))
        if member is None:
            raise PeerLostError(
                f"this process has left its group, or the group server at {self.service.address} "
                "gave it up while it was stopped or cut off; restart the job"
            )
        return member


make_service = GroupServer


def _name_rank(rank: int) -> str:
    return "a rank with no number yet" if rank == ANY_RANK else f"rank {rank}"


def _describe_failure(error: str | None) -> str | None:
    return None if error is None else f"failed: {wire.shorten(error)}"
