"""`capture`: runs a `Capture` as often as it takes, and points a failure at the user's line."""

import functools
import traceback
from collections.abc import Callable, Sequence

import torch

from ...core.errors import SparseloomError, TraceError
from ...graph.user_code import is_users
from .arguments import Call
from .capture import Capture, Captured
from .context import Unrepeatable, capture_lock


def capture(
    call: Call,
    tensors: Sequence[torch.Tensor],
    state: Sequence[object],
    *,
    insists: bool = False,
    for_export: bool = False,
    falls_back: bool = False,
) -> Captured:
    """Record `call(tensors)` without its effects, or raise `Unrepeatable` if it must run eagerly.

    With `falls_back`, a call that cannot be traced is such a call too. With `insists`, the reason
    to run eagerly is only noted. An export is never traced again, so there a first axis of size 1
    counts as a batch too, and a batch may later be 0 or 1.
    """
    # Inference tensors do not count their changes.
    with_gradients = torch.is_grad_enabled()
    with capture_lock, torch.inference_mode(False), torch.set_grad_enabled(with_gradients):
        start = functools.partial(Capture, call, insists, for_export)
        attempt = functools.partial(_attempt, start, tensors, state, falls_back)
        captured = attempt()
        if captured.generators:
            _refuse_seeding(captured.generators, attempt)
        if not for_export:
            captured.adopt()
        return captured


def _refuse_seeding(generators: dict[int, torch.Generator], again: Callable[[], Captured]) -> None:
    """A generator that the function makes or seeds shows only when that runs a second time."""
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
    falls_back: bool,
) -> Captured:
    current = start()
    try:
        try:
            return current.run(tensors, state, dynamic=True)
        except (RuntimeError, TypeError, ValueError) as error:
            # Some of torch's operators, and the fields of ours, cannot take symbolic sizes.
            if current.for_export or "sym" not in str(error).lower():
                raise
        current = start()
        return current.run(tensors, state, dynamic=False)
    except Exception as error:
        refusal = _pointing_at_user(error)
        if falls_back:
            reason = f"cannot be captured in its present state ({refusal})"
            # Any other error may be that of a bad argument, which the eager call will raise too.
            lasts = isinstance(error, TraceError)
            raise (current.unrepeatable if lasts else Unrepeatable)(reason) from error
        if isinstance(error, SparseloomError) and not isinstance(error, TraceError):
            raise
        raise refusal from error


def _pointing_at_user(error: Exception) -> TraceError:
    frames = [pair for pair in traceback.walk_tb(error.__traceback__) if is_users(pair[0])]
    cause = str(error).strip().split("\n")[0]
    if not isinstance(error, TraceError):
        cause = f"{type(error).__name__}: {cause}"
    if not frames:
        return TraceError(f"cannot trace: {cause}")
    (place,) = traceback.StackSummary.extract(frames[-1:])
    return TraceError(f"cannot trace {place.filename}:{place.lineno}: {cause}\n    {place.line}")
