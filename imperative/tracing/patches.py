"""Patches, during a capture, the functions whose effects the recorder would not see."""

import builtins
import functools
import inspect
import random
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ...core.dispatch import is_recording
from ...core.errors import TraceError
from ..optim.base import JoinableOptimizer, SparseOptimizer
from ..store import Store
from .context import current_capture
from .optimizers import record_step
from .param_groups import WatchedGroups, parameters_of
from .python_state.kinds import mark_as_patch
from .recorder import READS_A_VALUE, keeping_sizes_open
from .session import Behavior, CaptureSession
from .substitutes import substitutes_for_export

_MISSING = object()
_NESTS = (
    "the function makes a jagged nested tensor, which a graph cannot hold; pad the ids to "
    "[batch, length]"
)

# Calls that a graph cannot repeat: their owner, their names and the error.
_REFUSED: list[tuple[Any, Sequence[str], str]] = [
    (torch.Tensor, ("tolist", "numpy"), READS_A_VALUE),
    (torch.nested, ("nested_tensor_from_jagged",), _NESTS),
    (Store, ("create_table", "drop_table"), "the function makes or drops a table; do that outside"),
    *(
        (owner, ("manual_seed", "seed"), "the function seeds torch's generator; do that outside")
        for owner in (torch, torch.random)
    ),
    *(
        (
            owner,
            [name for name in owner.__all__ if inspect.isroutine(getattr(owner, name))],
            "a number from Python's or numpy's generator would be drawn only once; use torch.rand",
        )
        for owner in (random, np.random)
    ),
]

# torch 2.11 multiplies batches of matrices in a way that ties a graph to one batch size.
_PRODUCTS: list[tuple[Any, str]] = [
    *((torch.Tensor, name) for name in ("matmul", "__matmul__", "__rmatmul__")),
    *((torch.nn.functional, name) for name in ("linear", "scaled_dot_product_attention")),
    (torch, "matmul"),
]


def _with_subclasses(root: type) -> Iterator[type]:
    yield root
    children: list[type] = root.__subclasses__()
    for child in children:
        yield from _with_subclasses(child)


@contextmanager
def _replaced(owner: Any, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    earlier = vars(owner).get(name, _MISSING)
    setattr(owner, name, wrap(getattr(owner, name)))
    try:
        yield
    finally:
        delattr(owner, name) if earlier is _MISSING else setattr(owner, name, earlier)


@contextmanager
def intercepting(capture: CaptureSession, optimizers: list[Optimizer]) -> Iterator[None]:
    """Install the patches for the block. The caller holds `capture_lock`."""
    thread = threading.get_ident()

    def instead(action: Callable[..., Any]) -> Callable[[Any], Any]:
        def wrap(original: Any) -> Any:
            @mark_as_patch
            @functools.wraps(original)
            def call(*arguments: Any, **options: Any) -> Any:
                if current_capture() is not capture:
                    return original(*arguments, **options)
                return action(original, *arguments, **options)

            return call

        return wrap

    def step(optimizer: Optimizer, original: Any, *arguments: Any, **options: Any) -> None:
        record_step(capture, optimizer, *arguments, **options)

    def zero_grad(original: Any, owner: Any, set_to_none: bool = True) -> None:
        capture.gradients.note_zero_grad(parameters_of(owner), set_to_none)
        original(owner, set_to_none)

    def refuse(message: str, original: Any, *arguments: Any, **options: Any) -> Any:
        if is_recording():
            capture.recorder.refuse(message)
        return original(*arguments, **options)

    def noting(behavior: Behavior) -> Callable[[Any], Any]:
        def note(original: Any, *arguments: Any, **options: Any) -> Any:
            capture.behaviors.add(behavior)
            return original(*arguments, **options)

        return instead(note)

    def access_grad(original: Any, tensor: torch.Tensor, *value: Any) -> Any:
        capture.gradients.note_access(tensor)
        return original(tensor, *value)

    def watched_grad(plain: Any) -> property:
        return property(
            *map(instead(access_grad), (plain.__get__, plain.__set__, plain.__delete__))
        )

    def guarded_data(plain: Any) -> property:
        message = "the function assigns to a tensor's .data; use copy_() under torch.no_grad()"
        return property(plain.__get__, instead(functools.partial(refuse, message))(plain.__set__))

    def last_rates(original: Any, scheduler: LRScheduler) -> Any:
        capture.note_setting(scheduler.optimizer, "lr")
        return original(scheduler)

    @mark_as_patch
    def refuse_others(optimizer: Optimizer, *_: object) -> None:
        if threading.get_ident() == thread and not isinstance(optimizer, JoinableOptimizer):
            raise TraceError(f"the function steps a {type(optimizer).__name__}; add it to `state`")

    def patch(owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
        stack.enter_context(_replaced(owner, name, wrap))

    with ExitStack() as stack:
        for optimizer in optimizers:
            on_read = functools.partial(capture.note_setting, optimizer)
            watched = functools.partial(WatchedGroups, on_read=on_read)
            patch(optimizer, "param_groups", watched)
            if isinstance(optimizer, SparseOptimizer):
                continue
            patch(optimizer, "step", instead(functools.partial(step, optimizer)))
        for kind in {kind for kind in _with_subclasses(LRScheduler) if "step" in vars(kind)}:
            patch(kind, "step", instead(capture.defer_schedule))
        for owner in (Optimizer, torch.nn.Module):
            patch(owner, "zero_grad", instead(zero_grad))
        patch(LRScheduler, "get_last_lr", instead(last_rates))
        for holder, names, message in _REFUSED:
            refusal = instead(functools.partial(refuse, message))
            for name in names:
                patch(holder, name, refusal)
        for holder in (torch, torch.random):
            patch(holder, "set_rng_state", noting("restores_rng"))
        for name in ("register_hook", "retain_grad"):
            patch(torch.Tensor, name, noting("hooks_gradients"))
        if torch.__version__ < "2.13":
            for holder, name in _PRODUCTS:
                patch(holder, name, instead(keeping_sizes_open))
        if capture.for_export:
            for holder, name, substitute in substitutes_for_export(capture.recorder):
                patch(holder, name, instead(substitute))
        patch(torch.Tensor, "grad", watched_grad)
        patch(torch.Tensor, "data", guarded_data)
        patch(builtins, "print", instead(capture.defer_print))
        stack.callback(register_optimizer_step_pre_hook(refuse_others).remove)
        yield
