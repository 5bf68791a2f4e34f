"""A running group on the server: its barriers, its events, and deadlocks among its ranks."""

import reprlib
import time
from collections import Counter
from collections.abc import Iterator, Mapping

from msgspec.structs import asdict, astuple

from ...core.errors import InvalidArgumentError, PeerLostError, WaitTimeoutError
from ...core.text import name_ranks
from ..rpc import wire
from ..rpc.service import Request
from ..rpc.wire import Fields
from .key_values import KeyValues
from .messages import Abandon, Barrier, Stall, WaitReport

# Both keep a reply's header under its limit.
_EVENTS_PER_REPLY = 32
_DESCRIPTION_LENGTH = 240
# A rank that waits in a collective or a step reports that every 2 s.
_REPORT_HOLDS_SECONDS = 5.0

# Barriers of one name among different ranks are different barriers.
BarrierId = tuple[str, tuple[int, ...]]


class GroupState:
    """The methods named in `OPS` handle the request of that name from the member `rank`."""

    OPS = ("barrier", "watch", "abandon", "report_wait")

    def __init__(self, key: str, size: int) -> None:
        self.key = key
        self.size = size
        self.present = set(range(size))
        self.key_values = KeyValues()
        self._failure: str | None = None
        self._barriers: dict[BarrierId, dict[int, tuple[Request, bytes]]] = {}
        self._events: list[Fields] = []
        self._watchers: dict[int, Request] = {}
        self._abandoned: set[str] = set()
        self._reports: dict[int, WaitReport] = {}
        self._reported_at: dict[int, float] = {}

    def barrier(self, rank: int, request: Request) -> None:
        (name, ranks, timeout), (value,) = astuple(request.parse(Barrier)), request.values(1)
        self._check_ranks("ranks", ranks)
        if rank not in ranks:
            raise InvalidArgumentError(
                f"rank {rank} entered barrier {name!r}, which is among {name_ranks(ranks)}; "
                "call it only on those"
            )
        barrier = (name, tuple(sorted(ranks)))
        arrivals = self._barriers.setdefault(barrier, {})
        if rank in arrivals:
            arrivals[rank][0].fail(
                InvalidArgumentError(
                    f"rank {rank} entered barrier {name!r} again while it waited there; "
                    "give each thread's barrier a name of its own"
                )
            )
        arrivals[rank] = (request, value)

        def withdraw() -> None:
            del arrivals[rank]
            if not arrivals:
                del self._barriers[barrier]

        def expire() -> None:
            missing = [peer for peer in barrier[1] if peer not in arrivals]
            withdraw()
            request.fail(
                WaitTimeoutError(
                    f"{name_ranks(missing)} did not reach barrier {name!r} within {timeout:g} s; "
                    "check that every rank makes the same calls, or raise the timeout"
                )
            )

        request.on_abandoned = withdraw
        request.expire_after(timeout, expire)
        self._settle(barrier)

    def watch(self, rank: int, request: Request) -> None:
        """Answers with the events after those seen, as soon as there are any."""
        seen = max(wire.read_field(request.fields, "seen", int), 0)
        if events := self._events[seen : seen + _EVENTS_PER_REPLY]:
            request.reply({"events": events})
        else:
            self._watchers[rank] = request

    def abandon(self, rank: int, request: Request) -> None:
        channel, class_name, message = astuple(request.parse(Abandon))
        if channel not in self._abandoned:
            self._abandoned.add(channel)
            cause = {"class": class_name, "message": wire.shorten(message)}
            self._announce({"abandoned": channel, **cause})
            # Waits on it end with that error, so they are no part of a deadlock any more.
            for report in self._reports.values():
                report.sole_thread &= report.channel != channel
        request.reply()

    def report_wait(self, rank: int, request: Request) -> None:
        reports, report = self._reports, request.parse(WaitReport)
        self._check_ranks("peers", report.peers)
        report.description = wire.shorten(report.description, _DESCRIPTION_LENGTH)
        reports[rank], self._reported_at[rank] = report, time.monotonic()
        cycle = [(member, reports[member].description) for member in _find_cycle(rank, reports)]
        request.reply(asdict(Stall(list(_awaited_by(rank, reports)), cycle)))

    def waiters(self) -> Counter[int]:
        """For each rank, how many others have lately waited for it. Any thread may call this."""
        reported_at, reports = self._reported_at.copy(), self._reports.copy()
        since = time.monotonic() - _REPORT_HOLDS_SECONDS
        waiting = [rank for rank, at in reported_at.items() if at > since]
        return Counter(peer for rank in waiting for peer in _awaited_by(rank, reports))

    def remove(self, rank: int, failure: str | None) -> None:
        """A member has finished or, with a `failure` that names it, has failed."""
        self.present.remove(rank)
        if rank in self._reports:
            self._reports[rank].sole_thread = False
        if watcher := self._watchers.pop(rank, None):
            watcher.reply({"events": []})
        if failure is None:
            self._announce({"finished": rank})
        elif self._failure is None:
            self._failure = failure
            self._announce({"failure": failure})
        for barrier in list(self._barriers):
            self._settle(barrier)
        if self._failure:
            self.key_values.fail_waiters(PeerLostError(self._failure))
        elif len(self.present) <= 1:
            finished = [peer for peer in range(self.size) if peer not in self.present]
            self.key_values.fail_waiters(_finished_error(finished, "setting an awaited key"))

    def _check_ranks(self, field: str, ranks: list[int]) -> None:
        if len(set(ranks)) != len(ranks) or not all(0 <= rank < self.size for rank in ranks):
            raise InvalidArgumentError(
                f"{field} must be distinct and from 0 to {self.size - 1}, got {reprlib.repr(ranks)}"
            )

    def _settle(self, barrier: BarrierId) -> None:
        """Ends a barrier that is complete or never can be."""
        name, ranks = barrier
        arrivals = self._barriers[barrier]
        finished = []
        if len(self.present) < self.size:
            finished = [rank for rank in ranks if rank not in self.present and rank not in arrivals]
        if self._failure:
            for request, _ in self._barriers.pop(barrier).values():
                request.fail(PeerLostError(self._failure))
        elif finished:
            for request, _ in self._barriers.pop(barrier).values():
                request.fail(_finished_error(finished, f"reaching barrier {name!r}"))
        elif len(arrivals) == len(ranks):
            fields, frames = wire.join_values([arrivals[rank][1] for rank in ranks])
            for request, _ in self._barriers.pop(barrier).values():
                request.reply(fields, frames)

    def _announce(self, event: Fields) -> None:
        self._events.append(event)
        for watcher in self._watchers.values():
            watcher.reply({"events": [event]})
        self._watchers.clear()


def _finished_error(ranks: list[int], action: str) -> PeerLostError:
    return PeerLostError(
        f"{name_ranks(ranks)} finished without {action}; make the same calls on every rank"
    )


def _awaited_by(rank: int, reports: Mapping[int, WaitReport]) -> Iterator[int]:
    report = reports[rank]
    for peer in report.peers:
        entered = reports[peer].entered.get(report.channel) if peer in reports else None
        if peer != rank and (entered is None or entered < report.number):
            yield peer


def _find_cycle(start: int, reports: Mapping[int, WaitReport]) -> list[int]:
    # A rank with other threads may yet enter the call, so no deadlock runs through it.
    unvisited = {rank for rank, report in reports.items() if report.sole_thread}
    if start not in unvisited:
        return []
    unvisited.remove(start)
    # Depth first, without recursion: a chain may be as long as the world is large.
    path = {start: _awaited_by(start, reports)}
    while path:
        peer = next(path[next(reversed(path))], None)
        if peer is None:
            path.popitem()
        elif peer in path:
            ranks = list(path)
            return ranks[ranks.index(peer) :]
        elif peer in unvisited:
            unvisited.remove(peer)
            path[peer] = _awaited_by(peer, reports)
    return []
