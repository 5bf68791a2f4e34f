"""A capture in progress, as the patched functions and the optimizers see it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch.optim import Optimizer

from ...core.errors import TraceError
from ...core.torch_private.tracer import GLOBAL_POST_STEP_HOOKS, mark_as_stepped, step_hooks_of
from ..optim.base import JoinableOptimizer
from ..optim.combined import members_of
from .arguments import Call
from .captured import OptimizerState
from .param_groups import real_groups
from .parameter_grads import Gradients
from .python_state.kinds import PLAIN, users_classes
from .python_state.observer import Observer
from .python_state.places import Place
from .recorder import Recorder

Behavior = Literal["hooks_gradients", "sets_requires_grad", "restores_rng"]

_PRINTABLE = (*PLAIN, np.number, np.bool_)


class CaptureSession:
    def __init__(self, call: Call, force: bool, for_export: bool) -> None:
        self._call, self._force, self.for_export = call, force, for_export
        self.observer = Observer(call.function, force)
        self.recorder, self.watch = Recorder(self._before_each_op, for_export), self.observer.watch
        self.gradients = Gradients(self.recorder)
        self.recorder.on_lift = lambda tensor: self.gradients.track([tensor])
        self.optimizer_states: dict[tuple[int, int], OptimizerState] = {}
        self.uses_rank = False
        self.behaviors: set[Behavior] = set()
        self._before: list[Callable[[], object]] = []
        self._after: list[Callable[[], object]] = []
        self._scheduled: set[int] = set()
        self._counts: list[tuple[Place, Callable[..., int], bool]] = []
        self._defers_steps = False
        self._computes_after_schedule = False

    def _before_each_op(self) -> None:
        self.observer.check()
        self._computes_after_schedule |= bool(self._scheduled)

    def read_on_each_call(self, read: Callable[[], Sequence[float]]) -> torch.Tensor:
        """A float64 vector that holds what `read` gives at the start of each call."""
        with self.recorder.unrecorded():
            numbers = np.array([float(each) for each in read()], np.float64)
            self._before.append(lambda: numbers.__setitem__(..., read()))
            return torch.from_numpy(numbers)

    def watch_value(self, read: Callable[[], Any]) -> None:
        """Make the graph hold only while `read` gives what it gives now."""
        self.watch.add_probe("a setting of an optimizer or of the job", read)

    def run_eagerly(self, reason: str) -> None:
        self.observer.stop(reason)

    def note_setting(self, optimizer: Optimizer, name: str) -> None:
        """The function itself reads this setting, so the graph holds only for its present value."""
        if id(optimizer) in self._scheduled:
            raise TraceError(f"the function reads {name!r} after a scheduler's step; do so outside")
        if self.observer.is_deferred(optimizer) and users_classes(type(optimizer)):
            self.observer.stop(f"reads `{name}` after a step that may change it; do that outside")
        self.watch.add_probe(
            f"{self.watch.name_of(optimizer)}.param_groups[...][{name!r}]",
            lambda: [repr(group.get(name)) for group in real_groups(optimizer)],
        )

    def begin_step(self, optimizer: Optimizer) -> None:
        if id(optimizer) in self._scheduled:
            raise TraceError(
                "a scheduler steps before its optimizer; swap them, or step it outside"
            )
        self._before.append(functools.partial(mark_as_stepped, optimizer))
        if isinstance(optimizer, JoinableOptimizer):
            # Its hooks run now, as part of the function.
            for hooks in (*step_hooks_of(optimizer), GLOBAL_POST_STEP_HOOKS):
                self.watch.add_contents("an optimizer's hooks", hooks)
            self.watch.add_probe("an optimizer's groups", lambda: len(real_groups(optimizer)))
        else:
            self.gradients.has_stepped = True
            for group in optimizer.param_groups:
                self.watch.add_contents("an optimizer's parameters", group["params"])

    def defer_schedule(self, step: Any, scheduler: Any, *arguments: Any, **options: Any) -> None:
        if not all(isinstance(each, PLAIN) for each in (*arguments, *options.values())):
            raise TraceError("a scheduler's step takes a tensor; return that, and step it outside")
        self._scheduled.update(map(id, [scheduler.optimizer, *members_of([scheduler.optimizer])]))
        self.defer_step(scheduler)
        self._after.append(functools.partial(step, scheduler, *arguments, **options))

    def defer_print(self, original: Any, *values: Any, **options: Any) -> None:
        is_text = all(isinstance(each, _PRINTABLE) for each in (*values, *options.values()))
        if not self.observer.is_listening():
            original(*values, **options)
        elif is_text and not self.observer.has_formatted:
            self._after.append(functools.partial(original, *values, **options))
        else:
            self.observer.stop("calls `print` with a tensor, a size or another object")

    def defer_step(self, stepper: object) -> None:
        """Note that each replay, not the capture, calls this scheduler's or optimizer's step."""
        self._defers_steps = True
        self.observer.defer_step(stepper)
