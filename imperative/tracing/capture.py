"""Captures one call of a function: a graph, and the conditions under which it holds."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from ...core.errors import TraceError
from ...core.torch_private import pytree
from ...core.torch_private.autograd import version_of
from ...core.torch_private.tracer import custom_function_of
from ...ops.support.effects import RANDOM
from ..engine.autograd import SparseloomOp
from ..optim.base import SparseOptimizer
from ..optim.combined import members_of
from .captured import Captured
from .context import capturing
from .param_groups import parameters_of
from .patches import intercepting
from .python_state.changes import Changes
from .python_state.deferred import DeferredCode
from .python_state.fallback import EagerFallback, StatefulReason, most_serious
from .python_state.guard import Guard
from .python_state.kinds import PLAIN, is_watched_lazily, specialized
from .python_state.observer import PROFILED
from .session import CaptureSession
from .stand_in import StandIn


class Capture(CaptureSession):
    """One attempt to record a call."""

    _changes: Changes | None = None

    def fallback_for(self, reason: str) -> EagerFallback:
        if self._changes is None or reason == PROFILED:
            return EagerFallback(reason)
        return EagerFallback(reason, Guard(self._changes.stable_state()))

    def run(
        self, tensors: Sequence[torch.Tensor], state: Sequence[object], *, dynamic: bool
    ) -> Captured:
        fakes = [self.recorder.add_input(each, dynamic, self.for_export) for each in tensors]
        try:
            leaves, layout = pytree.tree_flatten(self._observe(fakes, state))
            changes = self._changes
            assert changes is not None
            if changes.error is not None:
                raise changes.error
            self._check_deferred_code()
            fallback = self._plan_changes(changes)
            results = list(map(_returnable, leaves))
            return self._finish(tensors, fakes, results, layout, changes, fallback)
        except BaseException as error:
            if self._changes is None:
                raise
            self._changes.undo()
            if isinstance(error, EagerFallback) and error.is_transient:
                raise
            # The function may have failed only because it was stopped, or met a fake tensor.
            reason = error.reason if isinstance(error, EagerFallback) else self.observer.reason
            reason = reason or (None if self._changes.error else self._changes.eager_reason)
            if reason and isinstance(error, (Exception, EagerFallback)) and not self._force:
                raise self.fallback_for(reason) from None
            raise

    def _observe(self, fakes: list[Any], state: Sequence[object]) -> Any:
        state = members_of(state)
        optimizers = list({each: None for each in state if isinstance(each, Optimizer)})
        for thing in state:
            if isinstance(thing, (torch.nn.Module, Optimizer)):
                self.gradients.track(parameters_of(thing))
            elif isinstance(thing, torch.Tensor):
                self.gradients.track([thing])
        # A container in `state` counts only where the function uses it.
        roots = [self._call.function, *(e for e in state if is_watched_lazily(e))]
        dense = [each for each in optimizers if not isinstance(each, SparseOptimizer)]
        roots += [w for each in dense for w in parameters_of(each)]
        # Autocast's copies of the weights must neither enter the graph nor outlive it.
        torch.clear_autocast_cache()
        try:
            with intercepting(self, optimizers), capturing(self), self.recorder.recording():
                try:
                    return self.observer.run(functools.partial(self._call, fakes), roots)
                finally:
                    self._changes = Changes(
                        self.watch, self.observer.has_formatted, self.observer.writes
                    )
        finally:
            torch.clear_autocast_cache()
            self.gradients.finish()
            self._undo_freezing()

    def _check_deferred_code(self) -> None:
        for stepper in self.observer.deferred.values():
            code = DeferredCode(stepper)
            names = list(code.changed_state(self.watch))
            # A scheduler steps only once the whole graph has run.
            if self._computes_after_schedule and not isinstance(stepper, Optimizer):
                names += code.changed_tensors(self.watch)
            if names:
                owner = self.watch.name_of(stepper) or type(stepper).__name__
                self.observer.stop(
                    StatefulReason(f"uses `{names[0]}`, which stepping `{owner}` may change")
                )

    def _plan_changes(self, changes: Changes) -> EagerFallback | None:
        """Undo the changes to Python state and have each replay repeat them, or say why not."""
        if self._force:
            changes.undo()
            reason = most_serious(self.observer.reason, changes.eager_reason)
            return EagerFallback(reason) if reason else None
        if self._call.changes_containers:
            raise EagerFallback("changes a list or dict among its arguments; change a copy")
        if changes.eager_reason is not None:
            # Undoing is avoided where it can be, since another thread may have made the change.
            if changes.has_leaked_fakes or self._defers_steps or self.recorder.generators:
                raise EagerFallback(changes.eager_reason)
            return self.fallback_for(changes.eager_reason)
        if changes.fills_cache is not None:
            raise EagerFallback(f"stores a tensor in `{changes.fills_cache}`", is_transient=True)
        changes.undo()
        # A scheduler's or an optimizer's own code may read what the function set before its step.
        early = self.observer.changed_early
        for changed, action in changes.assignments():
            self._before.insert(0, action) if changed in early else self._after.append(action)
        for counter, amount in changes.counts().items():
            self._counts.append((counter, self.recorder.size_function(amount), counter in early))
        return None

    def _undo_freezing(self) -> None:
        for weight, was_trained in self.watch.tensors:
            if weight.is_leaf and weight.requires_grad != was_trained:
                self.behaviors.add("sets_requires_grad")
                self._after.append(functools.partial(weight.requires_grad_, not was_trained))
                weight.requires_grad_(was_trained)

    def _finish(
        self,
        tensors: Sequence[torch.Tensor],
        fakes: list[Any],
        leaves: list[Any],
        layout: pytree.TreeSpec,
        changes: Changes,
        fallback: EagerFallback | None,
    ) -> Captured:
        recorder, gradients = self.recorder, self.gradients.use
        results = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        is_differentiable = not recorder.ran_backward and any(r.requires_grad for r in results)
        if is_differentiable:
            _refuse_custom_gradients(results)
            if self.behaviors & {"hooks_gradients", "sets_requires_grad"}:
                raise TraceError(
                    "the function hooks a gradient or sets requires_grad, which a traced forward "
                    "pass would lose; trace the whole step, backward() included"
                )
        returned = {each.untyped_storage() for each in results}
        attached = [
            index
            for index, leaf in enumerate(leaves)
            if isinstance(leaf, torch.Tensor) and leaf.grad_fn and not is_differentiable
        ]
        with_gradient = [index for index, fake in enumerate(fakes) if fake.grad is not None]
        results += [grad for grad in gradients.results.values() if grad is not None]
        results += [fakes[index].grad for index in with_gradient]
        program = recorder.program(
            self.gradients.input_placeholders(),
            results,
            differentiable=is_differentiable,
            any_size=self.for_export,
        )
        if "restores_rng" in self.behaviors and program.writes(RANDOM):
            raise TraceError(
                "the function draws random numbers and rewinds torch's generator, as fork_rng and "
                "checkpoint do; move the random part out of that block"
            )
        return Captured(
            program=dataclasses.replace(program, uses_rank=self.uses_rank),
            condition_places=recorder.condition_places,
            result=[torch.Tensor if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves],
            result_layout=layout,
            is_differentiable=is_differentiable,
            gradients=gradients,
            argument_gradients=with_gradient,
            shares_arguments=any(
                version_of(fake) or fake.untyped_storage() in returned for fake in fakes
            ),
            marks_arguments=any(
                fake.requires_grad != real.requires_grad
                for fake, real in zip(fakes, tensors, strict=True)
            ),
            ran_backward=recorder.ran_backward,
            attached=attached,
            generators=recorder.generators,
            tensors=list({t: None for t, _ in (*recorder.lifted.values(), *self.watch.tensors)}),
            watched=changes.guarded,
            popped=self._call.popped,
            first_time_only=changes.first_time_only,
            fallback=fallback,
            undo=changes.undo,
            counts=self._counts,
            before=self._before,
            after=self._after,
            optimizer_states=list(self.optimizer_states.values()),
        )


def _returnable(leaf: Any) -> Any:
    if isinstance(leaf, StandIn):
        raise TraceError(leaf.refusal)
    leaf = specialized(leaf)
    if not isinstance(leaf, (torch.Tensor, *PLAIN)):
        raise TraceError(
            f"the function returns a {type(leaf).__name__}; return tensors and plain values, "
            "alone or in tuples, lists and dicts"
        )
    return leaf


def _refuse_custom_gradients(results: list[torch.Tensor]) -> None:
    """A replay is differentiated op by op, which would pass over a Function's own backward."""
    waiting, seen = [each.grad_fn for each in results], set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            if (function := custom_function_of(node)) not in (None, SparseloomOp):
                raise TraceError(
                    f"{function.__name__} has a backward of its own, which a traced forward pass "
                    "would lose; trace the whole step, backward() included"
                )
            waiting += [following for following, _ in node.next_functions]
