"""`capture`: runs a `Capture` as often as it takes, and points a failure at the user's line."""

import functools
import traceback
from collections.abc import Callable, Sequence

import torch

from ...core.errors import SparseloomError, TraceError
from ...graph.user_code import blame
from .arguments import Call
from .capture import Capture
from .captured import Captured
from .context import capture_lock
from .python_state.fallback import EagerFallback


def capture(
    call: Call,
    tensors: Sequence[torch.Tensor],
    state: Sequence[object],
    *,
    force: bool = False,
    for_export: bool = False,
    fall_back: bool = False,
) -> Captured:
    """Record `call(tensors)` without its effects, or raise `EagerFallback` if it must run eagerly.

    With `fall_back`, a call that cannot be traced raises that too. With `force`, the capture goes
    on, and the result has the reason to run eagerly. An export is never traced again, so with
    `for_export` a first axis of size 1 counts as a batch, and a batch may later be 0 or 1.
    """
    # Inference tensors have no version counter, which the capture needs.
    with_gradients = torch.is_grad_enabled()
    with capture_lock, torch.inference_mode(False), torch.set_grad_enabled(with_gradients):
        start = functools.partial(Capture, call, force, for_export)
        attempt = functools.partial(_attempt, start, tensors, state, fall_back)
        captured = attempt()
        if captured.generators:
            _refuse_seeding(captured.generators, attempt)
        if not for_export:
            captured.adopt()
        return captured


def _refuse_seeding(generators: dict[int, torch.Generator], again: Callable[[], Captured]) -> None:
    """Capture a second time, which is the only way to see a generator being made or seeded."""
    states = [(each, each.get_state()) for each in generators.values()]
    try:
        for each, _ in states:
            torch.rand(1, generator=each, device=each.device)
        moved = [(each, each.get_state()) for each, _ in states]
        if again().generators.keys() != generators.keys() or not all(
            torch.equal(each.get_state(), state) for each, state in moved
        ):
            raise TraceError("cannot trace: the function makes or seeds a generator; do so outside")
    finally:
        for each, state in states:
            each.set_state(state)


def _attempt(
    start: Callable[[], Capture],
    tensors: Sequence[torch.Tensor],
    state: Sequence[object],
    fall_back: bool,
) -> Captured:
    current = start()
    try:
        try:
            return current.run(tensors, state, dynamic=True)
        except (RuntimeError, TypeError, ValueError):
            # Some operators cannot take symbolic sizes, and no class of error marks that case. So
            # try with fixed sizes: an error with another cause comes again.
            if current.for_export or not current.recorder.has_symbolic_sizes():
                raise
        current = start()
        return current.run(tensors, state, dynamic=False)
    except Exception as error:
        refusal = _pointing_at_user(error)
        if fall_back:
            reason = f"cannot be captured in its present state ({refusal})"
            # Any other error may be that of a bad argument, which the eager call will raise too.
            is_permanent = isinstance(error, TraceError)
            raise (current.fallback_for if is_permanent else EagerFallback)(reason) from error
        if isinstance(error, SparseloomError) and not isinstance(error, TraceError):
            raise
        raise refusal from error


def _pointing_at_user(error: Exception) -> TraceError:
    step, layer = blame(reversed(list(traceback.walk_tb(error.__traceback__))))
    cause = str(error).strip().split("\n")[0]
    if not isinstance(error, TraceError):
        cause = f"{type(error).__name__}: {cause}"
    if step is None:
        return TraceError(f"cannot trace {layer}".rstrip() + f": {cause}")
    (frame,) = traceback.StackSummary.extract([step])
    inside = f" (in {layer})" if layer else ""
    return TraceError(
        f"cannot trace {frame.filename}:{frame.lineno}: {cause}{inside}\n    {frame.line}"
    )
