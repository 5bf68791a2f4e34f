"""Turns an optimizer's steps into commits."""

import os
import secrets
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Protocol

from ..comm.wire import Fields
from ..core.errors import GradientError, InvalidArgumentError, SparseloomError
from .client.cluster import Cluster
from .client.commits import Commit, Seat, TablePart
from .client.remote_table import RemoteTable
from .client.shards import LocalShard, Shard
from .embedded import EmbeddedTable
from .gradients import GradientBuffer
from .handles import TableHandle, handle_by_key
from .sessions import Sessions


def _embedded(key: str) -> EmbeddedTable:
    table = handle_by_key(key).backend
    if not isinstance(table, EmbeddedTable):
        raise InvalidArgumentError(
            f"table {table.name!r} has moved to a server; start a new session"
        )
    return table


_LOCAL = LocalShard(Sessions(_embedded).handlers)


def whereabouts(handle: TableHandle) -> tuple[tuple[Shard, ...], str, Sequence[int]]:
    table = handle.backend
    if isinstance(table, RemoteTable):
        table.remote.require_writable()
        return tuple(table.shards), table.uid, table.epochs
    return (_LOCAL,), handle.key, [_embedded(handle.key).epoch]


def fault_in(gradient: GradientBuffer, table: str) -> str:
    """A bad gradient is still reported to the shards, or the other ranks would wait for it."""
    try:
        gradient.require_finite(table)
    except GradientError as error:
        return str(error)
    return ""


class StepWatch(Protocol):
    """A job's knowledge of which ranks live."""

    def start(self, call: object, timeout: float) -> None: ...
    def check(self, missing: Sequence[int] | None = None) -> None: ...


class Committer:
    """An optimizer's session with one store. After a failed step it starts a new one.

    Its place follows from the last commit that was started, so Ctrl-C cannot put the two at odds.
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
        self._name = name or secrets.token_hex(6)
        self._seat = Seat(tuple(cluster.shards), f"{self._name}.0", rank, world)
        # The last commit that was started, then perhaps one that was not.
        self._commits: list[Commit] = []
        # Tells a shard this sender's commits from any other's, and from each other.
        self._digest = secrets.randbits(56)
        weakref.finalize(self, _leave, cluster, self._commits, os.getpid()).atexit = False

    def begin(self) -> None:
        """Wait for the last step, whichever thread has sent it."""
        self._cluster.do_chores()
        self._commits[:] = _last_started(self._commits)
        for commit in self._commits:
            commit.finish()
        if self._watch is not None:
            self._watch.start("a sparse optimizer's step", self._cluster.shards[0].timeout)

    def commit(self, rates: Mapping[TableHandle, float], details: Fields) -> Commit:
        """The next commit, with a copy of the recorded gradients. It counts once it is started."""
        parts, is_void = [], details["skip"] or details["fault"]
        for handle, rate in rates.items():
            (_, uid, epochs), gradient = whereabouts(handle), handle.gradient
            used = gradient.recorded and not is_void
            sent = (gradient.ids, gradient.sums) if used else (None, None)
            parts.append(TablePart(uid, epochs, rate, *sent))
        self._digest += 1
        return self._next_commit(parts, {**details, "digest": self._digest})

    def failed_commit(self, failure: SparseloomError) -> Commit:
        """In place of `commit`: one that ends the session for all ranks."""
        commit = self._next_commit([], {})
        commit.failure = failure
        return commit

    def was_skipped(self) -> bool:
        for commit in _last_started(self._commits):
            commit.finish()
            return commit.was_skipped
        return False

    def _next_commit(self, parts: Sequence[TablePart], details: Fields) -> Commit:
        seat, step = self._seat, 0
        for last in _last_started(self._commits):
            seat, step = last.seat, last.step + 1
            if last.error is not None:
                # A step fails on all ranks or on none, so they all move on to the same session.
                attempt = int(seat.session.rpartition(".")[2]) + 1
                seat, step = replace(seat, session=f"{self._name}.{attempt}"), 0
        watch = None if self._watch is None else self._watch.check
        commit = Commit(seat, step, parts, details, watch=watch)
        self._commits.append(commit)
        return commit


def _last_started(commits: list[Commit]) -> list[Commit]:
    return [commit for commit in commits if commit.is_started][-1:]


def _leave(cluster: Cluster, commits: list[Commit], pid: int) -> None:
    if os.getpid() == pid:  # a forked child would end its parent's session
        for last in _last_started(commits):
            cluster.chores.append(("leave", {**last.seat.fields(0), "step": last.step}))
