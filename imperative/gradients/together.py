"""What all ranks do together with their tables' gradients, also under torch's `Join`.

There a rank that has run out of data repeats what `DistributedDataParallel` does in a forward and
backward pass. It cannot know how often the others clip and step between two of those. So they
announce each such call, and it answers them from a thread until all ranks have run out.
"""

import weakref
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import Any, Protocol

import torch
from torch.distributed.algorithms.join import Join, JoinHook

from ...comm.job import current_job
from ...core.dispatch import apply
from ...core.torch_private.training import is_under_join, leads_join
from ...ops.optim.clipping import ClampGradients, SharedGradientNorm
from ...ops.optim.sparse_step import DiscardGradients
from ...store.threads import in_background
from ..distributed.agreement import gather_values
from ..distributed.collectives import all_reduce_max
from ..table import Table, private_table, references
from ..tracing.context import run_eagerly


class Member(Protocol):
    """A sparse optimizer."""

    @property
    def _session(self) -> str | None: ...
    def _all_tables(self) -> Iterable[Table]: ...
    def _step_without_data(self, rates: list[float]) -> None: ...
    def _average_over(self, ranks: int) -> None: ...


# What a `Join` was given for each table: its optimizer, or a `CombinedOptimizer` that holds that.
_joinables: "weakref.WeakKeyDictionary[Table, weakref.ref[Any]]" = weakref.WeakKeyDictionary()
_members: "weakref.WeakValueDictionary[str | None, Member]" = weakref.WeakValueDictionary()
# These divide by the number of ranks that still have data.
_over_active: "weakref.WeakSet[Member]" = weakref.WeakSet()
_answering: list[Future[None]] = []


def withdraw(table: Table) -> None:
    """It has a new optimizer."""
    _joinables.pop(table, None)


def announce(tables: Iterable[Table], *call: Any) -> tuple[int, ...]:
    """Returns the ranks that still have data."""
    given = {_joinables[table]() for table in tables if table in _joinables} if _joinables else ()
    joinables = [each for each in given if each is not None and is_under_join(each)]
    if not joinables:
        return tuple(range(current_job().size))
    run_eagerly("steps or clips tables under Join, where ranks announce that to each other")
    for each in filter(leads_join, joinables):
        Join.notify_join_context(each)
    return tuple(_exchange(call))


def norms(tables: Sequence[Table], norm_type: float, each: bool) -> torch.Tensor:
    announce(tables, "norms", _described(tables), norm_type, each)
    result: torch.Tensor = apply(SharedGradientNorm(references(tables), norm_type, each))[0]
    return result


def clamp(tables: Sequence[Table], low: float | None, high: float | None) -> None:
    # A rank without data owns no gradient, since it would not hear of a `zero_grad`.
    owners = announce(tables, "clamp", _described(tables), low, high)
    apply(ClampGradients(references(tables), low, high, owners))


def largest(tables: Iterable[Table], number: torch.Tensor) -> torch.Tensor:
    """The largest of the ranks' float32 scalars, which are at least 0."""
    announce(tables, "largest")
    return all_reduce_max(number.cpu())


def _described(tables: Sequence[Table]) -> list[tuple[str, int]]:
    return [(table._handle.uid, table.dim) for table in tables]


def _exchange(call: tuple[Any, ...] | None) -> dict[int, Any]:
    """The call of each rank that still has data."""
    calls = {rank: each for rank, each in enumerate(gather_values(call)) if each is not None}
    for member in _over_active:
        member._average_over(len(calls) or current_job().size)
    return calls


def _answer(calls: dict[int, Any]) -> None:
    kind, *details = calls[min(calls)]
    if kind == "step":
        _members[details[0]]._step_without_data(details[1])
    elif kind == "largest":
        all_reduce_max(torch.zeros((), dtype=torch.float32, device="cpu"))
    else:
        known = {table._handle.uid: table for table in _joinables}
        # This rank adds no gradient, so an empty table does for one that it does not know.
        found = [known.get(uid) or private_table("", dim, seed=0) for uid, dim in details[0]]
        tables, first, second = references(found), details[1], details[2]
        apply(DiscardGradients(tables))
        if kind == "norms":
            apply(SharedGradientNorm(tables, first, second))
        else:
            apply(ClampGradients(tables, first, second, tuple(calls)))


def _start_answering() -> Future[None]:
    outcome: Future[None] = Future()

    def answer_all() -> None:
        try:
            while calls := _exchange(None):
                _answer(calls)
            outcome.set_result(None)
        except BaseException as error:
            outcome.set_exception(error)

    in_background(answer_all)
    return outcome


class AnsweringHook(JoinHook):
    """The hooks of several optimizers share one thread."""

    def __init__(
        self, joinable: object, members: Sequence[Member], divide_by_initial_world_size: bool
    ) -> None:
        _answering.clear()
        for member in members if current_job().size > 1 else ():
            _members[member._session] = member
            _joinables.update(dict.fromkeys(member._all_tables(), weakref.ref(joinable)))
            (_over_active.discard if divide_by_initial_world_size else _over_active.add)(member)

    def main_hook(self) -> None:
        if not _answering:
            _answering.append(_start_answering())
        elif _answering[0].done():
            _answering.pop().result()

    def post_hook(self, is_last_joiner: bool) -> None:
        if _answering:
            _answering.pop().result()
        else:
            _exchange(None)
