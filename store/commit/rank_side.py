"""One rank's side of a commit. `store/commit/sessions.py` has a shard's side."""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...comm.pace import pace
from ...comm.rpc import wire
from ...comm.rpc.wire import Fields
from ...core.errors import (
    CommitError,
    CommitPeerLostError,
    GradientError,
    PeerLostError,
    SparseloomError,
    WaitTimeoutError,
    as_commit_error,
)
from ...core.native.arrays import Block, Floats, Words
from ...core.profiling import profiled
from ..gradients import GradientBuffer
from ..protocol.exchange import Exchange, Message, Shard, ask, ask_all
from ..protocol.sharding import Deal
from ..threads import in_background
from .shard_step import ABSENT

_CHECK_SECONDS = 0.05
_POLL_SECONDS = 0.25
_CHILD_POLL_SECONDS = 0.002
# For an abort, after a shard has let one whole timeout pass already.
_SECONDS_AFTER_TIMEOUT = 3.0
_NO_IDS, _NO_SUMS = np.empty(0, np.int64), np.empty((0, 0), np.float32)

_log = logging.getLogger(__name__)

# Called while a rank waits, with the ranks that have not contributed. It raises to abort.
Watch = Callable[[Sequence[int]], None]


def fault_in(gradient: GradientBuffer, table: str) -> str:
    """A bad gradient is still reported to the shards, or the other ranks would wait for it."""
    try:
        gradient.require_finite(table)
    except GradientError as error:
        return str(error)
    return ""


class TablePart(NamedTuple):
    """A rank's gradient for one table, with distinct ids; None if it did not use the table."""

    uid: str
    epochs: Sequence[int]
    lr: float
    ids: Words | None
    sums: Floats | None
    occurrences: Words | None = None


@dataclass(frozen=True)
class Participant:
    """A rank in a session of two-phase commits, whose coordinator is shard 0."""

    shards: tuple[Shard, ...]
    name: str
    rank: int
    world: int
    # A session ends at a failed step, so an optimizer then goes on in a new one.
    attempt: int = 0

    @property
    def session(self) -> str:
        return f"{self.name}.{self.attempt}" if self.attempt else self.name

    def fields(self, number: int) -> Fields:
        coordinator = self.shards[0].address if number else ""
        return {
            "session": self.session,
            "rank": self.rank,
            "world": self.world,
            "coordinator": coordinator,
        }

    def leave(self, last_step: int) -> None:
        # One by one, so that a refusal from shard 0 changes nothing.
        for number, shard in enumerate(self.shards):
            ask(shard, "leave", {**self.fields(number), "step": last_step})

    def abort(
        self, cause: BaseException, seconds: float = math.inf
    ) -> tuple[int | None, SparseloomError]:
        """End the session. Returns shard 0's count of steps, if any came, and the first cause."""
        verdict = {"session": self.session, **wire.error_fields(as_commit_error(cause))}
        for shard in self.shards:
            # Without shard 0's count, a prepared shard stays in doubt instead of guessing.
            with contextlib.suppress(SparseloomError, MemoryError, OSError):
                ((answer, _),) = Exchange([(shard, ("abort", verdict, ()))]).replies(seconds)
                if shard is self.shards[0]:
                    verdict.update(answer)
        return verdict.get("committed"), wire.error_from(verdict)


@profiled("pack gradients")
def _messages(
    participant: Participant, header: Fields, parts: Sequence[TablePart]
) -> list[tuple[Shard, Message]]:
    """These hold copies of the gradients."""
    shards = len(participant.shards)
    ids = [_NO_IDS if part.ids is None else part.ids for part in parts]
    deal = Deal(ids, [_NO_SUMS if part.sums is None else part.sums for part in parts], shards)
    frames: list[tuple[Block, ...]] = [*deal.ids_and_rows()]
    counted = [(own, part.occurrences) for own, part in zip(ids, parts, strict=True)]
    if pairs := [
        (own, each[:, None].view(np.float32)) for own, each in counted if each is not None
    ]:
        dealt = Deal([own for own, _ in pairs], [each for _, each in pairs], shards).ids_and_rows()
        frames = [(*own, more) for own, (_, more) in zip(frames, dealt, strict=True)]
    for number in [number for number, part in enumerate(parts) if part.ids is None]:
        for counts in deal.counts:
            counts[number] = ABSENT
    header = {**header, "tables": [part.uid for part in parts], "sharded": shards > 1}
    header["rates"] = [part.lr for part in parts]
    messages: list[tuple[Shard, Message]] = []
    for number, shard in enumerate(participant.shards):
        fields = {
            **header,
            **participant.fields(number),
            "owner": shard.owner(),
            "counts": deal.counts[number],
        }
        fields["epochs"] = [part.epochs[number] for part in parts]
        messages.append((shard, ("contribute", fields, [each.data for each in frames[number]])))
    return messages


class Commit:
    """Once started, completes on a thread of its own, after the commit `after` if given.

    Any thread may call any method, and may call it again after Ctrl-C: a shard knows a
    contribution that comes twice.
    """

    def __init__(
        self,
        participant: Participant,
        step: int,
        parts: Sequence[TablePart],
        details: Fields,
        after: "Commit | None" = None,
        watch: Watch | None = None,
    ) -> None:
        self.participant, self.step = participant, step
        self.content = details, [part.lr for part in parts]
        self.is_started = self.was_skipped = False
        # Why the contribution could not be sent.
        self.failure: BaseException | None = None
        self._after, self._watch = after, watch
        self._messages = _messages(participant, {**details, "step": step}, parts)
        self._exchange: Exchange | None = None
        self._has_thread = False
        self._outcomes: list[SparseloomError | None] = []  # the first holds
        # Plain locks, since Ctrl-C can leave the lock inside an Event taken.
        self._running, self._unfinished = threading.Lock(), threading.Lock()
        self._unfinished.acquire()

    @property
    def is_done(self) -> bool:
        return bool(self._outcomes)

    @property
    def error(self) -> SparseloomError | None:
        return self._outcomes[0] if self._outcomes else None

    def start(self) -> None:
        if self._has_thread or self._outcomes:
            return
        is_first, self.is_started = not self.is_started, True
        if is_first and self._after is None and self.failure is None:
            # From this thread, so that the shards can begin while the other wakes up.
            try:
                self._exchange = Exchange(self._messages)
            except (SparseloomError, MemoryError, OSError) as error:
                self.failure = error.with_traceback(None)
        try:
            in_background(self._run)
            self._has_thread = True
        except RuntimeError as error:  # no thread can be made
            self._end(error)

    def wait(self) -> None:
        """Return once the step is visible on every shard, or raise why it is on none."""
        self.finish()
        if self.error is not None:
            raise self.error

    @profiled("wait for the commit")
    def finish(self) -> None:
        """`wait`, but the error is left in `error`."""
        self.start()
        started = polled = time.monotonic()
        missing: Sequence[int] = ()
        while not self._is_done_within(_CHECK_SECONDS):
            try:
                if time.monotonic() - polled > _POLL_SECONDS:
                    missing, polled = self._missing(), time.monotonic()
            except SparseloomError as error:
                return self._end_for_shard(error)
            try:
                if self._watch is not None:
                    self._watch(missing)
                elif (waited := time.monotonic() - started) > self.participant.shards[0].timeout:
                    raise WaitTimeoutError(
                        f"ranks {list(missing)} did not contribute within {waited:.0f} s"
                    )
            except SparseloomError as error:
                return self._end(error)

    def finish_in_child(self) -> None:
        """`finish` for a forked process, in which nothing completes the commit but its parent."""
        deadline = time.monotonic() + self.participant.shards[0].timeout
        with contextlib.suppress(CommitError):
            while not self.is_done and min(r["committed"] for r in self._progress()) <= self.step:
                if time.monotonic() > deadline:
                    raise WaitTimeoutError(
                        f"{self._describe()}, which the parent process sent before it forked, "
                        "has not completed; call the optimizer's wait() before forking"
                    )
                time.sleep(_CHILD_POLL_SECONDS)
        self._outcomes.append(None)

    def _is_done_within(self, seconds: float) -> bool:
        if not self._outcomes and self._unfinished.acquire(timeout=seconds):
            self._unfinished.release()
        return bool(self._outcomes)

    def _progress(self) -> list[Fields]:
        """Raises if the session has ended, or a shard is lost."""
        fields = {"session": self.participant.session, "step": self.step}
        return ask_all(self.participant.shards, "progress", fields)

    def _missing(self) -> list[int]:
        return sorted({rank for reply in self._progress() for rank in reply["missing"]})

    def _run(self) -> None:
        if not self._running.acquire(blocking=False):
            return
        try:
            while self._after is not None and not self._after._is_done_within(1):
                pass
            if self.failure is None:
                self._outcomes.append(self._complete())
            else:
                self._end_for_shard(self.failure)
        except BaseException as error:
            self._end_for_shard(error)
        finally:
            self._after, self._exchange, self._messages = None, None, []
            self._unfinished.release()

    @profiled("commit")
    def _complete(self) -> CommitError | None:
        shards = self.participant.shards
        replies = (self._exchange or Exchange(self._messages)).replies(patient=True)
        if self._watch is not None:
            pace.note_all_arrived()
        for fields, _ in replies:
            if "refused" in fields:
                return CommitError(f"{self._describe()} was refused: {fields['refused']}")
        self.was_skipped = bool(replies[0][0].get("skipped"))
        if len(shards) > 1:
            if len({fields["digest"] for fields, _ in replies if "digest" in fields}) > 1:
                raise CommitError("the shards got different contributions in the name of one rank")
            for some in (shards[:1], shards[1:]):
                ask_all(some, "commit", {"session": self.participant.session, "step": self.step})
        return None

    def _end_for_shard(self, error: BaseException) -> None:
        is_silent = type(error) is WaitTimeoutError
        self._end(error, _SECONDS_AFTER_TIMEOUT if is_silent else math.inf)

    def _end(self, error: BaseException, seconds: float = math.inf) -> None:
        committed, cause = self.participant.abort(error, seconds)
        outcome = None
        if committed is None:
            outcome = type(cause)(f"{self._describe()} may or may not have been applied: {cause}")
        elif committed <= self.step:
            outcome = type(cause)(f"{self._describe()} was discarded: {cause}")
        else:
            try:
                if min(reply["committed"] for reply in self._progress()) <= self.step:
                    raise PeerLostError("a shard could not be told so")
            except (SparseloomError, MemoryError, OSError) as lost:
                outcome = CommitPeerLostError(f"{self._describe()} was committed, but then {lost}")
        self._outcomes.append(outcome)
        if outcome is not None:  # no warning, since it is raised too
            _log.info("%s", outcome)

    def _describe(self) -> str:
        return f"step {self.step} of session {self.participant.session!r}"
