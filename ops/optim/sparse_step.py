"""The ops behind a sparse optimizer's `step`, `wait` and `zero_grad`."""

import contextlib
import secrets
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import torch

from ...comm.collectives.waiting import CallMonitor
from ...comm.job import WORLD, current_job
from ...core.checks import check_float
from ...core.dispatch import apply, use_interpreter
from ...core.effects import Effects
from ...core.errors import CollectiveMismatchError, GradientError, InvalidArgumentError
from ...core.op_def import ObjectReference, OpDef, target_of
from ...core.tensor_spec import TensorSpec
from ...core.trait import op_trait
from ...store.arrivals import arriving
from ...store.catalog import resolve, resolve_all
from ...store.commit.pending import sent, settle_steps
from ...store.commit.stepper import Stepper
from ...store.handles import TableReference
from ...store.table_set import TableSet
from ..distributed.collective_comm import CollectiveComm
from ..support.effects import ANY_COMMIT, ORDER, RANKS, gradients_of, rows_of, writes_gradients
from ..support.on_tables import OnTables
from ..support.tensors import Typed, expect

# Its keys are called before each step, whether that is eager or in a graph.
step_observers: dict[Callable[[], None], None] = {}


def job_stepper(average: bool, synchronous: bool, agree_on_session: Callable[[], str]) -> Stepper:
    """`agree_on_session` is collective, and is called only if ranks will step together."""
    job = current_job()
    divisor, member = float(job.size if average else 1), job.member
    if member is None or not synchronous:
        return Stepper(divisor=divisor)
    session = agree_on_session()
    watch = CallMonitor(
        member.client, member.call_log, f"steps/{session}", range(job.size), job.rank
    )
    return Stepper(session, job.rank, job.size, divisor, watch)


def describe_stepper(stepper: Stepper, number: int) -> str:
    reduction = "sum" if stepper.divisor == 1 else "average"
    return f"{number} {reduction} {'synchronous' if stepper.is_synchronous else 'alone'}"


def stepper_like(description: str) -> ObjectReference:
    """All ranks call this together."""
    _, reduction, manner = description.split(" ")
    average = ("sum", "average").index(reduction)
    synchronous = ("alone", "synchronous").index(manner)
    return ObjectReference(
        job_stepper(bool(average), bool(synchronous), lambda: _agree_on_session(average))
    )


def _agree_on_session(average: int) -> str:
    job = current_job()
    offer = torch.tensor([[secrets.randbits(48), average]], device="cpu")
    with use_interpreter(None):
        (offers,) = apply(CollectiveComm("all_gather", WORLD, job.size, job.rank), offer)
    if (offers[:, 1] != average).any():
        raise CollectiveMismatchError(
            "some ranks load a step that averages gradients, and others one that sums them; "
            "load the files of one job"
        )
    return f"{int(offers[0, 0]):012x}"


class ApplyGradients(OnTables):
    """One step of the tables that have a recorded gradient, all or none.

    Takes a float64 rate for each table, and perhaps a float32 factor for each table's gradient.
    `stepper` refers to an optimizer's `Stepper`, which has its settings and its session; by
    default this process steps alone. With `skip`, the step changes nothing on any rank. The
    gradients are used up either way, so that a bad one cannot spoil the next step.
    """

    stepper: str = ""
    skip: bool = False


class StartStep(ApplyGradients):
    """`ApplyGradients`, moved up by a pass. Its output carries what is left to `FinishStep`."""


class FinishStep(OpDef):
    """Stands where the step stood. It raises the step's error, or takes a step that had to wait."""


Step = TypeVar("Step", bound=ApplyGradients)
OUTCOME = TensorSpec((0,), torch.uint8)


class AwaitGradients(OpDef):
    """Waits for the steps that this process has sent to these tables, or by default to any.

    Raises a failed step's error. In the main thread that includes the steps of other threads.
    """

    tables: tuple[str, ...] = ()


class DiscardGradients(OnTables):
    """Forgets what backward has recorded for them."""


def _check_inputs(op: ApplyGradients, rates: Typed, factors: Typed | None = None) -> tuple[()]:
    expect("the rates", rates, torch.float64, (len(op.tables),))
    if factors is not None:
        expect("the factors", factors, torch.float32, (len(op.tables),))
    return ()


def _apply(
    op: ApplyGradients, given: torch.Tensor, factors: torch.Tensor | None = None
) -> tuple[()]:
    _check_inputs(op, given, factors)
    tables, rates = op.table_set(), given.tolist()
    for rate in set(rates):
        check_float("lr", rate)
    if arriving:
        try:
            tables.take_in_gradients()
        except BaseException:
            # Spoilt ones must go through a step too, which drops them and tells the other ranks.
            with contextlib.suppress(GradientError):
                _step(op, tables, rates, factors)
            raise
    _step(op, tables, rates, factors)
    return ()


def _step(
    op: ApplyGradients, tables: TableSet, rates: list[float], factors: torch.Tensor | None
) -> None:
    gradients = tables.gradients
    if step_observers:
        for observe in list(step_observers):
            observe()
    tables.settle()
    stepper = target_of(op.stepper) if op.stepper else Stepper()
    with tables.locks.held():
        stepper.configure_tables()
        try:
            try:
                if factors is not None:
                    for handle, factor in dict(
                        zip(tables.handles, factors.tolist(), strict=True)
                    ).items():
                        handle.gradient.scale(factor)
                stepper.step(tables, rates, op.skip)
            finally:
                gradients.clear()
        except BaseException:
            # Ctrl-C may have come before that, and the next step would apply them.
            gradients.clear()
            raise


def goes_to_servers(op: ApplyGradients) -> bool:
    """False where that is not known yet, since the op has only the tables' names."""
    return any(type(table) is TableReference and table.handle.is_served for table in op.tables)


def _infer_start(op: StartStep, *inputs: Typed) -> tuple[TensorSpec]:
    _check_inputs(op, *inputs)
    return (OUTCOME,)


def _start(op: StartStep, *inputs: torch.Tensor) -> tuple[torch.Tensor]:
    _check_inputs(op, *inputs)
    outcome = torch.empty(0, dtype=OUTCOME.dtype, device="cpu")
    if sent:  # an earlier step's error would be lost if the node after this one failed too
        vars(outcome)["postponed"] = op, *inputs
        return (outcome,)
    try:
        _apply(op, *inputs)
    except Exception as error:
        vars(outcome)["error"] = error
    return (outcome,)


def _finish(op: FinishStep, outcome: torch.Tensor) -> tuple[()]:
    if "error" in vars(outcome):
        raise vars(outcome).pop("error")
    return _apply(*vars(outcome).pop("postponed")) if "postponed" in vars(outcome) else ()


def _await(op: AwaitGradients) -> tuple[()]:
    uids = {handle.uid for handle in resolve_all(op.tables)} or None
    settle_steps(uids, of_any_thread=threading.current_thread() is threading.main_thread())
    return ()


def _discard(op: DiscardGradients) -> tuple[()]:
    tables = op.table_set()
    if not tables.gradients.is_clear():
        with tables.locks.held():
            tables.gradients.clear()
    return ()


def _unbind(op: Step, memo: dict[Any, Any]) -> Step:
    if not op.stepper:
        return op
    stepper = target_of(op.stepper)
    description = memo.setdefault(stepper, describe_stepper(stepper, len(memo)))
    kinds = [resolve(table).backend.optimizer.name for table in op.tables]
    return replace(op, stepper=";".join([description, *kinds]))


def _bind(op: Step, memo: dict[Any, Any]) -> Step:
    if not op.stepper:
        return op
    description, *kinds = op.stepper.split(";")
    handles, key = resolve_all(op.tables), (ApplyGradients, description)
    for handle, kind in zip(handles, kinds, strict=True):
        if (found := handle.backend.optimizer.name) != kind:
            raise InvalidArgumentError(
                f"it trains table {handle.name!r} with {kind!r:.50}, but that table has the "
                f"optimizer {found!r}; create the table with the same optimizer and settings"
            )
    if key not in memo:
        memo[key] = stepper_like(description)
    # The graph takes the tables on, as their optimizer did.
    for handle in handles:
        memo[key].target.take_on(handle)
    return replace(op, stepper=memo[key])


def _step_effects(op: ApplyGradients) -> Effects:
    return Effects(writes=[ANY_COMMIT, RANKS, *rows_of(*op.tables), *gradients_of(*op.tables)])


(
    op_trait(ApplyGradients)
    .table_fields("tables")
    .apply_on_physical_tensor(_apply)
    .infer_output_attrs(_check_inputs)
    .effects(_step_effects)
    .bound_at_load(_unbind, _bind)
    .fallback()
)
(
    op_trait(StartStep)
    .table_fields("tables")
    .apply_on_physical_tensor(_start)
    .infer_output_attrs(_infer_start)
    .effects(_step_effects)
    .bound_at_load(_unbind, _bind)
    .fallback()
)
(
    op_trait(FinishStep)
    .apply_on_physical_tensor(_finish)
    .infer_output_attrs(lambda op, outcome: ())
    .effects(lambda op: Effects(writes=[ORDER]))
    .fallback()
)
(
    op_trait(AwaitGradients)
    .table_fields("tables")
    .apply_on_physical_tensor(_await)
    .infer_output_attrs(lambda op: ())
    .effects(lambda op: Effects(reads=rows_of(*op.tables), writes=[ANY_COMMIT, RANKS]))
    .fallback()
)
(
    op_trait(DiscardGradients)
    .table_fields("tables")
    .apply_on_physical_tensor(_discard)
    .infer_output_attrs(lambda op: ())
    .effects(writes_gradients)
    .fallback()
)
