"""An optimizer's session with one store's servers."""

import os
import secrets
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from ...comm.rpc.wire import Fields
from ...core.errors import SparseloomError
from ..backend import ServedUpdate
from ..client.cluster import Cluster
from .rank_side import Commit, Participant, TablePart


class StepWatch(Protocol):
    """A job's knowledge of which ranks live."""

    def start(self, call: object, timeout: float) -> None: ...
    def check(self, missing: Sequence[int] | None = None) -> None: ...


class Committer:
    """Numbers the optimizer's commits, and after a failed one moves on to a new session.

    The next number follows from the last commit that was started. A separate counter could be left
    out of step with it by Ctrl-C.
    """

    def __init__(
        self,
        cluster: Cluster,
        name: str | None = None,
        rank: int = 0,
        world: int = 1,
        watch: StepWatch | None = None,
    ) -> None:
        self._cluster, self._watch = cluster, watch
        self._first = Participant(tuple(cluster.shards), name or secrets.token_hex(6), rank, world)
        # The last commit that was started, then perhaps one that was not.
        self._commits: list[Commit] = []
        # Tells a shard this sender's commits from any other's, and from each other.
        self._digest = secrets.randbits(56)
        weakref.finalize(self, _leave, cluster, self._commits, os.getpid()).atexit = False

    def begin(self) -> None:
        """Wait for the last step, whichever thread has sent it."""
        self._cluster.send_deferred()
        last = _last_started(self._commits)
        self._commits[:] = [last] if last else []
        if last:
            last.finish()
        if self._watch is not None:
            self._watch.start("a sparse optimizer's step", self._cluster.shards[0].timeout)

    def commit(self, updates: Sequence[ServedUpdate], details: Fields) -> Commit:
        """The next commit, with a copy of the recorded gradients. It counts once it is started."""
        parts, is_void = [], details["skip"] or details["fault"]
        for table, gradient, lr in updates:
            used = gradient.recorded and not is_void
            sent = (gradient.ids, gradient.sums, gradient.occurrences) if used else (None, None)
            parts.append(TablePart(table.uid, table.seen_epochs(), lr, *sent))
        self._digest += 1
        return self._next_commit(parts, {**details, "digest": self._digest})

    def failed_commit(self, failure: SparseloomError) -> Commit:
        """In place of `commit`: one that ends the session for all ranks."""
        commit = self._next_commit([], {})
        commit.failure = failure
        return commit

    def was_skipped(self) -> bool:
        last = _last_started(self._commits)
        if last is not None:
            last.finish()
        return last is not None and last.was_skipped

    def _next_commit(self, parts: Sequence[TablePart], details: Fields) -> Commit:
        participant, step = self._first, 0
        if last := _last_started(self._commits):
            participant, step = last.participant, last.step + 1
            if last.error is not None:
                # A step fails on all ranks or on none, so they all move on to the same session.
                participant, step = replace(participant, attempt=participant.attempt + 1), 0
        watch = None if self._watch is None else self._watch.check
        commit = Commit(participant, step, parts, details, watch=watch)
        self._commits.append(commit)
        return commit


def _last_started(commits: list[Commit]) -> Commit | None:
    return next((commit for commit in reversed(commits) if commit.is_started), None)


def _leave(cluster: Cluster, commits: list[Commit], pid: int) -> None:
    # Not in a forked child, which would end its parent's session.
    if os.getpid() == pid and (last := _last_started(commits)):
        cluster.deferred.append(("leave", {**last.participant.fields(0), "step": last.step}))
