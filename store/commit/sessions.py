"""The commit protocol as one shard runs it. docs/protocol.md tells the whole of it.

It is a two-phase commit with shard 0 as the coordinator. A shard prepares a step once every rank
has contributed. A lone shard applies the step at once. One of several waits for `commit`, which
ranks send to shard 0 first: shard 0's count of committed steps decides, and every `abort` that
another shard gets carries that count.
"""

import time
from array import array
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from ...comm.rpc import wire
from ...comm.rpc.wire import Fields
from ...core.errors import (
    CommitError,
    CommitPeerLostError,
    InvalidArgumentError,
    SparseloomError,
    as_commit_error,
)
from ...core.limits import MAX_OPEN_SESSIONS
from ...core.process.locks import fork_safe_lock
from ..protocol.messages import Request, parse
from .shard_step import AtStep, Contribution, FindTable, FromRank, InSession, Offer, Step, Workspace

# The outcomes of this many ended sessions are kept, for ranks whose requests come late.
_REMEMBERED_ENDS = 4096
# A session can tell a repeat of this many of its latest contributions from something new.
_REMEMBERED_CONTRIBUTIONS = 1024
_CLOSED = "the session was closed; start one with a new name"

# Sends an `abort` to shard 0 at an address, and later hands its answer to the callback.
AskCoordinator = Callable[[str, Fields, Callable[[Fields], None]], None]


class Observer(Protocol):
    """Is called under the sessions' lock."""

    def step_applied(self, step: Step) -> None: ...
    def session_ended(self, session: "Session", cause: BaseException) -> None:
        """If it still has a step, that is discarded."""


class _Abort(InSession):
    committed: int | None = None  # shard 0's count of steps, if the sender has learnt it


class History:
    """Fingerprints of the contributions to a session's latest steps, in order of step and rank."""

    def __init__(self, world: int) -> None:
        self._world, self._fingerprints = world, array("q")
        self._last_was_skipped = False

    def add(self, step: Step) -> None:
        parts = step.contributions
        self._fingerprints.extend([_fingerprint(parts[rank]) for rank in range(self._world)])
        self._last_was_skipped = _is_skipped(step)
        if len(self._fingerprints) > max(_REMEMBERED_CONTRIBUTIONS, 2 * self._world):
            del self._fingerprints[: self._world]

    def answer(self, part: Contribution, steps_ago: int) -> Fields:
        """For a contribution to a step that is over. Only the one that was applied is accepted."""
        start = len(self._fingerprints) - steps_ago * self._world
        if start < 0:
            return {"refused": "that step is too long over to tell whether this repeats it"}
        if part.rank >= self._world or self._fingerprints[start + part.rank] != _fingerprint(part):
            return {
                "refused": f"rank {part.rank} has contributed something else, which was applied"
            }
        return {"skipped": steps_ago == 1 and self._last_was_skipped}


def _fingerprint(part: Contribution) -> int:
    terms = part.terms
    return hash(
        (part.digest, terms.world, terms.divisor, *terms.tables, *terms.rates, *part.counts)
    )


def _is_skipped(step: Step) -> bool:
    return any(each.skip for each in step.contributions.values())


def _prepared(step: Step) -> Fields:
    return {"digest": step.digest, "skipped": _is_skipped(step)}


class End(NamedTuple):
    committed: int
    cause: Fields
    owners: frozenset[str]  # the clients that had not left, and so may still repeat themselves
    history: History

    def as_fields(self) -> Fields:
        return {"committed": self.committed, **self.cause}


@dataclass
class Session:
    name: str
    world: int
    coordinator: str = ""  # shard 0's address, on any other shard
    committed: int = 0
    step: Step | None = None
    owners: dict[int, str] = field(default_factory=dict)
    left: set[int] = field(default_factory=set)
    workspace: Workspace = field(default_factory=Workspace)
    history: History = field(init=False)

    def __post_init__(self) -> None:
        self.history = History(self.world)


class Sessions:
    """Any thread may call any method."""

    def __init__(
        self,
        find: FindTable,
        ask_coordinator: AskCoordinator | None = None,
        observer: Observer | None = None,
    ) -> None:
        self._find, self._ask_coordinator, self._observer = find, ask_coordinator, observer
        self._lock = fork_safe_lock()
        self._open: dict[str, Session] = {}
        self._ended: OrderedDict[str, End] = OrderedDict()
        self.handlers = {
            "contribute": self._handler(Offer, self._contribute),
            "commit": self._handler(AtStep, self._commit),
            "abort": self._handler(_Abort, self._abort),
            "leave": self._handler(FromRank, self._leave),
            "progress": self._handler(AtStep, self._progress),
        }

    def lose(self, owner: str) -> dict[str, int]:
        """A client has disconnected, so its sessions end. Returns its rank in each."""
        ranks = {}
        with self._lock:
            for session in list(self._open.values()):
                for rank in [rank for rank, its in session.owners.items() if its == owner][:1]:
                    cause = CommitPeerLostError(f"rank {rank} died or lost its connection")
                    self._give_up(session, cause)
                    ranks[session.name] = rank
        return ranks

    def describe(self) -> list[dict[str, Any]]:
        with self._lock:
            return [
                {
                    "session": session.name,
                    "world": session.world,
                    "committed": session.committed,
                    "open_step": session.committed if session.step else None,
                    "waiting_for": session.step.missing if session.step else [],
                }
                for session in self._open.values()
            ]

    def open_steps(self) -> list[tuple[float, list[int]]]:
        """For each, the seconds since its first contribution, and the ranks that it waits for."""
        with self._lock:
            steps = [session.step for session in self._open.values() if session.step]
            return [(time.monotonic() - step.first.arrived, step.missing) for step in steps]

    def _handler(
        self, kind: type[wire.T], answer: Callable[[Request, wire.T], None]
    ) -> Callable[[Request], None]:
        def handle(request: Request) -> None:
            asked = parse(request, kind)
            with self._lock:
                answer(request, asked)

        return handle

    def _committed(self, name: str) -> int:
        known = self._open.get(name) or self._ended.get(name)
        return known.committed if known else 0

    def _raise_if_ended(self, name: str) -> None:
        if name in self._ended:
            raise wire.error_from(self._ended[name].cause)

    def _session(self, asked: FromRank) -> Session:
        name = asked.session
        if name not in self._open:
            if len(self._open) >= MAX_OPEN_SESSIONS:
                raise CommitError(f"{MAX_OPEN_SESSIONS:,} sessions are open; close some")
            self._open[name] = Session(name, asked.world, asked.coordinator)
        return self._open[name]

    def _contribute(self, request: Request, offer: Offer) -> None:
        name, number, owner, is_sharded = offer.session, offer.step, offer.owner, offer.sharded
        expected = self._committed(name)
        if number < expected:
            if name in self._ended and owner not in self._ended[name].owners:
                # Another client has chosen the same name, and may well send the same gradient.
                return request.reply({"refused": _CLOSED})
            history = (self._open.get(name) or self._ended[name]).history
            part = Contribution(offer, request.frames, self._find)
            return request.reply(history.answer(part, expected - number))
        self._raise_if_ended(name)
        if number > expected:
            return request.reply({"refused": f"step {expected} comes next; steps are consecutive"})
        part = Contribution(offer, request.frames, self._find)
        session = self._session(offer)
        step = session.step = session.step or Step(part, session.workspace)
        earlier = step.contributions.get(part.rank)
        if earlier is not None and not part.repeats(earlier):
            return request.reply({"refused": f"rank {part.rank} has contributed something else"})
        if step.is_prepared:
            refusal = {"refused": f"the world is {session.world}"}
            return request.reply(_prepared(step) if earlier else refusal)
        if earlier is not None:  # only repeats could make the list grow without end
            step.waiters = [waiter for waiter in step.waiters if waiter.is_open]
        step.waiters.append(request)
        try:
            if earlier is None:
                self._admit(session, step, part)
                session.owners[part.rank] = owner
            if len(step.contributions) == session.world:
                step.prepare(reserve=is_sharded)
                self._answer(step) if is_sharded else self._apply(session, step)
        except Exception as error:
            self._give_up(session, error)

    @staticmethod
    def _admit(session: Session, step: Step, part: Contribution) -> None:
        if session.left:
            raise CommitPeerLostError(f"rank {min(session.left)} has left the session")
        if part.terms != step.first.terms:
            first, second = step.first.terms.difference(part.terms)
            raise CommitError(f"rank {step.first.rank} gave {first}, but rank {part.rank} {second}")
        if part.terms.world != session.world:
            raise CommitError(f"the world was {session.world}, but rank {part.rank} gave another")
        step.contributions[part.rank] = part

    def _commit(self, request: Request, asked: AtStep) -> None:
        name, number = asked.session, asked.step
        if number >= self._committed(name):
            self._raise_if_ended(name)
            session = self._open.get(name)
            step = session.step if session and session.committed == number else None
            if session is None or step is None or not step.is_prepared:
                raise InvalidArgumentError(f"step {number} cannot be committed: it is not prepared")
            self._apply(session, step)
        request.reply()

    def _abort(self, request: Request, asked: _Abort) -> None:
        name = asked.session
        cause, session = wire.error_from(request.fields), self._open.get(name)
        if session and session.coordinator and asked.committed is None:
            self._give_up(session, cause)
        else:
            self._end(name, cause, asked.committed or 0)
        request.reply(self._ended[name].as_fields() if name in self._ended else {})

    def _leave(self, request: Request, asked: FromRank) -> None:
        name, rank, world, last = asked.session, asked.rank, asked.world, asked.step
        committed = self._committed(name)
        if name in self._ended:
            return request.reply()
        known = self._open.get(name)
        if last != committed - 1 or (known and known.step and rank in known.step.contributions):
            state = "is still open" if known and known.step else "comes next"
            raise CommitError(
                f"rank {rank} cannot leave after step {last}: step {committed} {state}. "
                "Wait for your last step and name it, or abort"
            )
        if known and known.world != world:
            raise CommitError(f"the session's world is {known.world}, not {world}")
        session = self._session(asked)
        session.left.add(rank)
        session.owners.pop(rank, None)
        if len(session.left) == world:
            self._end(name, CommitError(_CLOSED))
        elif session.step or not session.owners:  # with no owner, nothing else might ever end it
            self._give_up(session, CommitPeerLostError(f"rank {rank} has left the session"))
        request.reply()

    def _progress(self, request: Request, asked: AtStep) -> None:
        name = asked.session
        session = self._open.get(name)
        if session and session.step and not session.step.is_prepared:
            try:
                for table in session.step.first.terms.tables:
                    self._find(table)
            except SparseloomError as error:  # it was dropped, so the missing ranks cannot come
                self._give_up(session, error)
        if asked.step >= self._committed(name):
            self._raise_if_ended(name)
        missing = session.step.missing if session and session.step else []
        request.reply({"missing": missing, "committed": self._committed(name)})

    def _apply(self, session: Session, step: Step) -> None:
        step.apply()
        session.history.add(step)
        session.committed, session.step = session.committed + 1, None
        step.release()
        if self._observer:
            self._observer.step_applied(step)
        self._answer(step)

    @staticmethod
    def _answer(step: Step) -> None:
        answer = _prepared(step)
        while step.waiters:
            step.waiters.pop().reply(answer)

    def _give_up(self, session: Session, cause: BaseException) -> None:
        """End the session. With a prepared step, only the coordinator can say how it ends."""
        name, in_doubt = session.name, session.step is not None and session.step.is_prepared
        if not (session.coordinator and in_doubt):
            self._end(name, cause)
        if session.coordinator and self._ask_coordinator:

            def follow(verdict: Fields) -> None:
                with self._lock:
                    self._end(name, wire.error_from(verdict), verdict["committed"])

            self._ask_coordinator(
                session.coordinator, {"session": name, **wire.error_fields(cause)}, follow
            )

    def _end(self, name: str, cause: BaseException, committed: int = 0) -> None:
        if name in self._ended:
            return
        session = self._open.get(name) or Session(name, 0)
        if session.step and session.step.is_prepared and session.committed < committed:
            self._apply(session, session.step)
        if self._open.pop(name, None) and self._observer:
            self._observer.session_ended(session, cause)
        owners = frozenset(session.owners.values())
        fields = wire.error_fields(as_commit_error(cause))
        self._ended[name] = End(session.committed, fields, owners, session.history)
        if len(self._ended) > _REMEMBERED_ENDS:
            self._ended.popitem(last=False)
        if session.step:
            session.step.release()
            for waiter in session.step.waiters:
                waiter.fail(wire.error_from(self._ended[name].cause))
