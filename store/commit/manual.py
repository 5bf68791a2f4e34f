"""Single contributions to commits, which users make by hand and wait for by handle."""

import hashlib
import itertools
import os
import threading
import weakref
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, Protocol

from ...core.errors import CommitError, InvalidArgumentError
from ...core.native.arrays import Floats, Words
from ..gradients import merged
from ..handles import TableHandle
from ..protocol.messages import frame
from .rank_side import Commit, Participant, TablePart, fault_in


def participant_at(handle: TableHandle, session: str, rank: int, world: int) -> Participant:
    """A session that a user names belongs to one table."""
    table = handle.backend
    table.require_writable()
    return Participant(table.shards, f"{session} on {table.uid}", rank, world)


class ContributionTerms(NamedTuple):
    """All of a contribution but its gradient, as things stood when it was made."""

    name: str
    uid: str
    is_counted: bool
    epochs: Sequence[int]
    participant: Participant
    step: int
    lr: float
    divisor: float

    @classmethod
    def of(
        cls, handle: TableHandle, participant: Participant, step: int, lr: float, divisor: float
    ) -> "ContributionTerms":
        epochs = list(handle.backend.seen_epochs())
        is_counted = handle.buffer.is_counted
        return cls(handle.name, handle.uid, is_counted, epochs, participant, step, lr, divisor)


class Copies(Protocol):
    def wait(self) -> None: ...
    def close(self) -> None: ...


class Contributions:
    """Contributions that have not been waited for yet."""

    def __init__(self) -> None:
        self._numbers = itertools.count(1)
        self.reset()

    def reset(self) -> None:
        """A forked child can neither complete its parent's commits nor wait for them."""
        self._lock = threading.Lock()
        self._commits: dict[int, Commit | CommitError | Future[Commit | CommitError]] = {}
        self._waiter = ThreadPoolExecutor(1, "sparseloom-copies")
        self._last_late: Future[Commit | CommitError] | None = None
        self._latest: weakref.WeakValueDictionary[tuple[Participant, int], Commit]
        self._latest = weakref.WeakValueDictionary()

    def start(self, terms: ContributionTerms, ids: Words, grads: Floats) -> int:
        self.settle()
        return self._number(self._contribute(terms, ids, grads))

    def start_later(
        self, terms: ContributionTerms, ids: Words, grads: Floats, copies: Copies
    ) -> int:
        """For arrays that are still being filled. Another thread waits for them, in order."""

        def contribute() -> Commit | CommitError:
            try:
                copies.wait()
                return self._contribute(terms, ids, grads)
            except Exception as error:
                # The other ranks would wait for this one until their timeout.
                terms.participant.abort(
                    CommitError(f"rank {terms.participant.rank} failed: {error}")
                )
                raise
            finally:
                copies.close()

        with self._lock:
            self._last_late = late = self._waiter.submit(contribute)
        return self._number(late)

    def settle(self) -> None:
        """Returns once every contribution so far is on its way, so that none is overtaken."""
        if (late := self._last_late) is not None:
            late.exception()

    def _number(self, commit: Commit | CommitError | Future[Commit | CommitError]) -> int:
        with self._lock:
            number = next(self._numbers)
            self._commits[number] = commit
        return number

    def _contribute(
        self, terms: ContributionTerms, ids: Words, grads: Floats
    ) -> Commit | CommitError:
        name, uid, is_counted, epochs, participant, step, lr, divisor = terms
        with merged(ids, grads, is_counted) as gradient:
            digest = hashlib.blake2b(frame(gradient.ids), digest_size=7)
            digest.update(frame(gradient.sums))
            details = {"divisor": divisor, "fault": fault_in(gradient, name)}
            details["digest"] = int.from_bytes(digest.digest())
            part = TablePart(uid, epochs, lr, gradient.ids, gradient.sums, gradient.occurrences)
            original = self._pending(participant, step)
            commit: Commit | CommitError
            if original is not None and original.content != (details, [lr]):
                # Sent off, it could overtake the original and have that refused in its place.
                commit = CommitError(
                    f"step {step} of session {participant.session!r} was refused: "
                    f"rank {participant.rank} has contributed something else"
                )
            else:
                commit = Commit(
                    participant, step, [part], details, self._pending(participant, step - 1)
                )
                _start(commit)
                self._latest[participant, step] = original or commit
        return commit

    def wait(self, number: int) -> None:
        commit = self._commits.pop(number, None)
        if commit is None:
            raise InvalidArgumentError(f"{number} is no commit's handle, or was waited for already")
        if isinstance(commit, Future):
            commit = commit.result()
        if isinstance(commit, CommitError):
            raise commit
        try:
            commit.wait()
        except BaseException as error:
            if not commit.is_done:  # its handle is used up, so nobody could learn how it ends
                commit.participant.abort(
                    CommitError(f"rank {commit.participant.rank} broke off with {error!r}")
                )
            raise

    def _pending(self, participant: Participant, step: int) -> Commit | None:
        commit = self._latest.get((participant, step))
        return None if commit is None or commit.is_done else commit


def _start(commit: Commit) -> None:
    try:
        commit.start()
    except BaseException:
        commit.start()  # after Ctrl-C, some shards may have the contribution and others not
        raise


contributions = Contributions()
os.register_at_fork(after_in_child=contributions.reset)
