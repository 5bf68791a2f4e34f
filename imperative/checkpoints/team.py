"""Spreads a save or a load over a job's hosts, so that rows go between shard and folder directly.

Rank 0 leads. The ranks talk through the group server's key-value space, which any thread may use
while the program makes collective calls. Under a prefix of the team's own, the keys are:

    RANK/N         the rank's N-th order: a list of tasks, or at last the outcome
    RANK/N/reply   their results, or an error
    progress       a counter that rises while anybody works
"""

import contextlib
import hashlib
import itertools
import logging
import math
import secrets
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec

from ...comm.group.client import GroupClient
from ...comm.job import current_job, describe, uncaught_error
from ...comm.rpc import wire
from ...core.errors import CheckpointError, PeerLostError, SparseloomError, WaitTimeoutError
from ...store.backend import TableBackend
from ...store.checkpoints.background import GRACE_SECONDS, raise_if_broken_off
from ...store.checkpoints.team import Task, Team, Work
from ...store.transfer.copier import by_shards
from ..distributed.agreement import gather_values

_SECONDS_BETWEEN_REPORTS = 1.0

_log = logging.getLogger(__name__)


class JobTeam(Team):
    """Every rank makes one at the same point, and then calls `run`, in any thread."""

    def __init__(self, what: str, tables: Mapping[str, TableBackend]) -> None:
        job = current_job()
        self._what, self._rank, self._size, self._timeout = what, job.rank, job.size, job.timeout
        self._orders = dict.fromkeys(range(1, job.size), 0)
        self._pause = min(_SECONDS_BETWEEN_REPORTS, job.timeout / 4)
        self._reported, self._failed_at = time.monotonic(), math.inf
        if job.member is not None and job.size > 1:
            self._client: GroupClient = job.member.client
            self._choose_ranks(tables, job.member.hosts)

    def run(self, lead: Callable[[], Any], work: Work) -> Any:
        """Runs `lead` on rank 0, and `work` for the tasks that it shares. All get its outcome."""
        if self._size == 1:
            return lead()
        if self._rank:
            return self._follow(work)
        try:
            result = lead()
        except BaseException as error:
            with contextlib.suppress(SparseloomError):
                self._give(list(self._orders), _failure(0, error))
            raise
        self._give(list(self._orders), {"result": result})
        return result

    def share(self, tasks: Sequence[Task], work: Work) -> list[Any]:
        if self._size == 1:
            return super().share(tasks, work)
        shares: dict[int, list[int]] = {}
        for number, task in enumerate(tasks):
            ranks = self._ranks.get(task.key, [0])
            shares.setdefault(ranks[task.shard % len(ranks)], []).append(number)
        own = shares.pop(0, [])
        # One by one, since the tasks of many hosts might not fit into one request.
        keys = [
            self._give([r], {"tasks": [tasks[n].details for n in shares[r]]})[0] for r in shares
        ]
        results = {number: work(tasks[number].details) for number in own}
        for key, (rank, numbers) in zip(keys, shares.items(), strict=True):
            reply = self._take(f"{key}/reply", rank)
            if "results" not in reply:
                raise wire.error_from(reply)
            for number, result in zip(numbers, reply["results"], strict=True):
                if result is None:
                    _log.info("rank %d does not see the folder, so rank 0 does its share", rank)
                results[number] = work(tasks[number].details) if result is None else result
        return [results[number] for number in range(len(tasks))]

    def report_progress(self) -> None:
        if self._size > 1 and time.monotonic() > self._reported + self._pause:
            self._raise_if_failing()
            self._client.add(f"{self._prefix}/progress", 1)
            self._reported = time.monotonic()

    def _choose_ranks(self, tables: Mapping[str, TableBackend], hosts: Sequence[str]) -> None:
        """For each shard its host's first rank, or else the hosts' first ranks in turn."""
        stores = by_shards(tables)
        uids = hashlib.sha256(repr([list(e.items()) for e in stores.values()]).encode()).hexdigest()
        is_near = [[shard.is_mapped for shard in shards] for shards in stores]
        everyone = gather_values([uids, is_near, secrets.token_hex(8)])
        self._prefix = f"sparseloom/team/{everyone[0][2]}"
        # A rank that has other tables under these keys cannot help.
        able = [rank for rank, each in enumerate(everyone) if each[0] == everyone[0][0]]
        turns = itertools.cycle(sorted({hosts[rank]: rank for rank in reversed(able)}.values()))
        self._ranks: dict[str, list[int]] = {}
        for number, (shards, keys) in enumerate(stores.items() if self._rank == 0 else ()):
            near = [[r for r in able if everyone[r][1][number][n]] for n in range(len(shards))]
            chosen = [each[0] if each else next(turns) for each in near]
            self._ranks |= dict.fromkeys(keys, chosen)

    def _follow(self, work: Work) -> Any:
        for number in itertools.count():
            key = f"{self._prefix}/{self._rank}/{number}"
            order = self._take(key, 0)
            if "tasks" not in order:
                break
            try:
                self._put([f"{key}/reply"], {"results": list(map(work, order["tasks"]))})
            except BaseException as error:
                with contextlib.suppress(SparseloomError):
                    self._put([f"{key}/reply"], _failure(self._rank, error))
                if not isinstance(error, Exception):
                    raise
        # Each does so, since a rank that looks at the counter makes it anew.
        with contextlib.suppress(SparseloomError):
            self._client.delete_key(f"{self._prefix}/progress")
        if "result" not in order:
            raise wire.error_from(order)
        return order["result"]

    def _give(self, ranks: Sequence[int], order: Any) -> list[str]:
        """Returns each rank's key."""
        keys = [f"{self._prefix}/{rank}/{self._orders[rank]}" for rank in ranks]
        self._put(keys, order)
        for rank in ranks:
            self._orders[rank] += 1
        return keys

    def _put(self, keys: Sequence[str], value: Any) -> None:
        self._client.set_values(keys, [msgspec.msgpack.encode(value)] * len(keys))

    def _take(self, key: str, sender: int) -> Any:
        progress, moved_at = 0, time.monotonic()
        while True:
            with contextlib.suppress(WaitTimeoutError):
                (value,) = self._client.get_values([key], self._pause)
                self._client.delete_key(key)
                return msgspec.msgpack.decode(value)
            self._raise_if_failing()
            if progress != (progress := self._client.add(f"{self._prefix}/progress", 0)):
                moved_at = time.monotonic()
            elif time.monotonic() > moved_at + self._timeout:
                raise CheckpointError(
                    f"{self._what} made no progress for {self._timeout:g} s, while rank "
                    f"{self._rank} waited for rank {sender}; check the hosts' storage, or raise "
                    "the timeout of init()"
                )

    def _raise_if_failing(self) -> None:
        raise_if_broken_off()
        if self._client.failure is not None:
            raise PeerLostError(f"{self._what} cannot complete: {self._client.failure}")
        # The rank tells its peers only at exit, which waits for this thread.
        if not threading.main_thread().is_alive() and (error := uncaught_error()):
            self._failed_at = min(self._failed_at, time.monotonic())
            if time.monotonic() > self._failed_at + GRACE_SECONDS:
                raise CheckpointError(f"{self._what} was broken off by {error}")


def _failure(rank: int, error: BaseException) -> wire.Fields:
    if not isinstance(error, Exception):
        error = CheckpointError(f"it was broken off by {describe(error)}")
    fields = wire.error_fields(error)
    return fields | {"message": f"on rank {rank}, {fields['message']}"} if rank else fields
