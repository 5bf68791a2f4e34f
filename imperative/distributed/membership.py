"""Joining a job, and its groups of ranks."""

from collections.abc import Iterable
from functools import partial
from typing import NoReturn

import torch.distributed as dist

from ...comm import job as jobs
from ...comm.collectives.communicator import Communicator
from ...comm.collectives.setup import BACKENDS
from ...comm.rpc.connection import DEFAULT_TIMEOUT
from ...core.checks import check_choice, check_int, check_seconds
from ...core.dispatch import apply
from ...core.errors import InvalidArgumentError
from ...ops.distributed.groups import GroupBarrier
from ...store.checkpoints.background import (
    GRACE_SECONDS,
    break_off_saves,
    settle_saves,
    wait_for_saves,
)
from ..tracing.context import current_capture
from .job_store import open_job_store


class Group:
    """Some of a job's ranks, from `new_group`. It can be copied, but not pickled.

    Attributes:
        ranks: The members' ranks in the job. Within the group they count from 0, in this order.
    """

    def __init__(self, ranks: tuple[int, ...], communicator: Communicator | None) -> None:
        self.ranks, self._communicator = ranks, communicator

    def __repr__(self) -> str:
        return f"Group({list(self.ranks)})"

    def __copy__(self) -> "Group":
        return self

    def __deepcopy__(self, memo: object) -> "Group":
        return self

    def __getstate__(self) -> NoReturn:
        raise InvalidArgumentError(
            f"{self} cannot be pickled; keep its ranks, and call new_group() with them again"
        )


def init(*, timeout: float = DEFAULT_TIMEOUT, backend: str = "auto") -> None:
    """Joins the job that `sparseloom run`, `launch` or torchrun started, or makes a job of one.

    If torch's default process group exists, its ranks are the job, whoever made it. Otherwise this
    makes that group. It also sets up the ranks' store. A second call does nothing.

    Args:
        timeout: The seconds that an operation waits for a rank which is alive.
        backend: "auto", "shm", "gloo", "nccl" or "ordered", the same on every rank. "ordered" is
            "auto" with CUDA tensors summed in rank order too, instead of by NCCL's all-reduce.

    Raises:
        InvalidArgumentError: An argument, or a variable such as `WORLD_SIZE`, is invalid.
        AuthenticationError: `SPARSELOOM_TOKEN` is wrong, or unset in a job on several hosts,
            or only some hosts encrypt.
        CollectiveMismatchError: The ranks ask for different backends.
        PeerLostError: A rank has failed, or did not join within `timeout`.

    Example:
        >>> sl.init()
        >>> sl.get_rank(), sl.get_world_size()
        (0, 1)
        >>> sl.shutdown()
    """
    timeout, backend = check_seconds("timeout", timeout), check_choice("backend", backend, BACKENDS)
    if backend == "nccl" and not jobs.has_nccl():
        raise InvalidArgumentError("backend='nccl' needs a GPU and a CUDA build of torch")
    if (job := jobs.joined_job()) is not None and jobs.is_outdated(job):
        jobs.leave(None)
    if jobs.joined_job() is None:
        job = jobs.enter(timeout, backend, open_job_store)
        job.on_leaving.append(partial(_end_saves, job.size))


def _end_saves(ranks: int, normally: bool) -> None:
    if normally or ranks == 1:
        wait_for_saves()
    else:
        break_off_saves(GRACE_SECONDS)


def job_of_all_ranks() -> jobs.Job:
    """For a call that every rank makes, and that therefore can join torch's process group."""
    job = jobs.joined_job()
    if jobs.torch_ranks() > 1 if job is None else jobs.is_outdated(job):
        init()
    return jobs.current_job()


def shutdown() -> None:
    """Leaves the job, without waiting for the other ranks to leave. This also happens at exit.

    Raises:
        CommitError: A sparse step that was still in flight has failed.
        CheckpointError: A background save has failed.
    """
    jobs.leave(None)
    settle_saves()


def communicator(group: Group | None) -> Communicator:
    job = jobs.joined_job() or job_of_all_ranks()
    if group is None:
        return job.groups[jobs.WORLD]
    if not isinstance(group, Group):
        raise InvalidArgumentError(f"group must be None or from new_group(), got {group!r:.100}")
    found = group._communicator
    if found is None:
        raise InvalidArgumentError(f"rank {job.rank} is not in {group}; only members may use it")
    if job.groups.get(found.key) is not found:
        raise InvalidArgumentError(f"{group} belongs to an earlier job; make it again")
    return found


def _rank_and_size() -> tuple[int, int]:
    """Any one rank may ask, so this joins nothing."""
    job = jobs.joined_job()
    if dist.is_initialized() and (job is None or job.is_replaced()):
        return dist.get_rank(), dist.get_world_size()
    job = jobs.current_job()
    return job.rank, job.size


def get_rank(group: Group | None = None) -> int:
    """Returns this process's rank, counted from 0.

    Args:
        group: The group to count within. By default the whole job.

    Raises:
        InvalidArgumentError: This rank is not in `group`, or is one of several and has no job yet.
    """
    if capture := current_capture():
        capture.uses_rank = True
        capture.watch_value(_rank_and_size)
    return _rank_and_size()[0] if group is None else communicator(group).rank


def get_world_size(group: Group | None = None) -> int:
    """Returns the number of ranks, which is 1 in a process that no launcher started.

    Args:
        group: The group to count, which need not include this rank. By default the whole job.

    Raises:
        InvalidArgumentError: This rank is one of several, and has neither called `init` nor
            made a process group.
    """
    if capture := current_capture():
        capture.watch_value(_rank_and_size)
    if group is None:
        return _rank_and_size()[1]
    return len(group.ranks) if isinstance(group, Group) else communicator(group).size


def new_group(ranks: Iterable[int]) -> Group:
    """Returns a `Group`. Each member must call this; other ranks may, but cannot use the result.

    Args:
        ranks: The members' ranks in the job, in the same order on each.

    Raises:
        InvalidArgumentError: `ranks` is empty, repeats a rank or names one that does not exist.
    """
    job = job_of_all_ranks()
    listed = list(ranks) if isinstance(ranks, Iterable) else []
    members = tuple(check_int("each rank", rank, 0, job.size - 1) for rank in listed)
    if not members or len(set(members)) < len(members):
        raise InvalidArgumentError(f"a group needs a list of distinct ranks, got {ranks!r:.200}")
    return Group(members, job.new_group(members) if job.rank in members else None)


def group_barrier(group: Group | None = None, timeout: float | None = None) -> None:
    """Waits until every rank of the group has called this.

    Args:
        group: The ranks to wait for. By default all.
        timeout: In seconds. By default that of `init`.

    Raises:
        CollectiveMismatchError: Another rank of the group is in a different call.
        PeerLostError: A rank has died or left, or did not come within the timeout.
    """
    key = communicator(group).key
    apply(GroupBarrier(key, None if timeout is None else check_seconds("timeout", timeout)))
