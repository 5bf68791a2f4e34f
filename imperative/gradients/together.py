"""What all ranks do together with their tables' gradients, also under torch's `Join`.

There a rank that has run out of data repeats what `DistributedDataParallel` does in a forward and
backward pass. It cannot know how often the others clip and step between two of those. So they
announce each such call, and it answers them from a thread until all ranks have run out.
"""

import weakref
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from dataclasses import fields
from typing import Any, Protocol

import torch
from torch.distributed.algorithms.join import Join, JoinHook

from ...comm.job import current_job
from ...core.dispatch import apply
from ...core.torch_private.training import is_under_join, leads_join
from ...ops.optim.clipping import ClampGradients, SharedGradientNorm
from ...store.catalog import resolve
from ...store.threads import in_background
from ..distributed.agreement import gather_values
from ..distributed.collectives import all_reduce_max
from ..table import Table, private_table, table_for
from ..tracing.context import run_eagerly

_OPS = {kind.__name__: kind for kind in (SharedGradientNorm, ClampGradients)}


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


def announce(tables: Iterable[Table], *call: Any) -> None:
    given = {_joinables[table]() for table in tables if table in _joinables} if _joinables else ()
    if joinables := [each for each in given if each is not None and is_under_join(each)]:
        run_eagerly("steps or clips tables under Join, where ranks announce that to each other")
        for each in filter(leads_join, joinables):
            Join.notify_join_context(each)
        _exchange(call)


def apply_on_all(op: SharedGradientNorm | ClampGradients) -> tuple[Any, ...]:
    settings = {each.name: getattr(op, each.name) for each in fields(op)}
    handles = [resolve(table) for table in settings.pop("tables")]
    described = [(handle.uid, handle.dim) for handle in handles]
    announce(map(table_for, handles), type(op).__name__, described, settings)
    return apply(op)


def largest(tables: Iterable[Table], number: torch.Tensor) -> torch.Tensor:
    """The largest of the ranks' float32 scalars, which are at least 0."""
    announce(tables, "largest")
    return all_reduce_max(number.cpu())


def _exchange(call: tuple[Any, ...] | None) -> list[Any]:
    """The calls of the ranks that still have data."""
    calls = [each for each in gather_values(call) if each is not None]
    for member in _over_active:
        member._average_over(len(calls) or current_job().size)
    return calls


def _answer(kind: str, *details: Any) -> None:
    if kind == "step":
        _members[details[0]]._step_without_data(details[1])
    elif kind == "largest":
        all_reduce_max(torch.zeros((), dtype=torch.float32, device="cpu"))
    else:
        known = {table._handle.uid: table for table in _joinables}
        # This rank has no gradient, so an empty table does for one that it does not know.
        tables = [known.get(uid) or private_table("", dim, seed=0) for uid, dim in details[0]]
        apply(_OPS[kind](tuple(table._reference for table in tables), **details[1]))


def _start_answering() -> Future[None]:
    outcome: Future[None] = Future()

    def answer_all() -> None:
        try:
            while calls := _exchange(None):
                _answer(*calls[0])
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
