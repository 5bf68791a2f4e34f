"""`trace`: a function that runs as a graph, and is captured again whenever that would be wrong."""

import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, ValuesView
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from ...core.errors import InvalidArgumentError, TraceError
from ...core.torch_private import pytree, unsupported
from ...core.torch_private.autocast import DEVICE_TYPES, is_any_autocast_enabled
from ...graph.graph import Graph
from .arguments import Call, describe
from .captured import Captured
from .context import capture_lock, current_capture
from .python_state.fallback import EagerFallback, StatefulReason
from .python_state.guard import Guard
from .variant import Variant

_MOST_IN_A_ROW = 12
# A capture takes as long as hundreds of steps. It costs one credit, which replays earn back.
_MOST_CREDIT = 64
_CREDIT_OF_A_REPLAY = 1 / 500
_FIRST_RETRY = 256
_KEPT_VARIANTS = 32

Modes = tuple[bool, torch.dtype, Any]


def load_capture() -> Callable[..., Captured]:
    """`attempts.capture`, imported at first use because it loads sympy and torch._dynamo."""
    try:
        with capture_lock:
            from .attempts import capture
    except (ImportError, AttributeError) as error:
        raise unsupported("tracing", error) from error
    return capture


class CaptureBudget:
    """Stops a function from being captured again and again."""

    def __init__(self) -> None:
        self._in_a_row, self._credit = 0, float(_MOST_CREDIT)
        self._denied, self._retry_at = 0, _FIRST_RETRY

    def note_replay(self) -> None:
        self._in_a_row = 0
        if self._credit < _MOST_CREDIT:
            self._credit += _CREDIT_OF_A_REPLAY

    def spend(self) -> bool:
        """Whether to capture now. Once the budget is spent, retries back off exponentially."""
        if self._in_a_row < _MOST_IN_A_ROW and self._credit >= 1:
            self._in_a_row, self._credit = self._in_a_row + 1, self._credit - 1
            return True
        self._denied += 1
        if self._denied < self._retry_at:
            return False
        self._retry_at *= 2
        return True


def current_modes() -> Modes:
    casting = is_any_autocast_enabled() and tuple(
        torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in DEVICE_TYPES
    )
    return torch.is_grad_enabled(), torch.get_default_dtype(), casting


@contextmanager
def _under(modes: Modes) -> Iterator[None]:
    with_gradients, _, casting = modes
    with torch.set_grad_enabled(with_gradients), ExitStack() as stack:
        for kind, dtype in zip(DEVICE_TYPES, casting or (None, None), strict=True):
            if dtype or torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, dtype or None, enabled=bool(dtype)))
        yield


class Traced:
    """What `trace` returns. Call it like the function.

    Attributes:
        trace_count: How many graphs have been captured.
    """

    def __init__(self, function: Callable[..., Any], state: list[object], optimize: bool) -> None:
        functools.update_wrapper(self, function, updated=())
        self.trace_count = 0
        self._function, self._state, self._optimize = function, state, optimize
        self._variants: list[tuple[object, Variant]] = []
        # The conditions under which a capture has found that the function must run eagerly.
        self._eager_cases: list[tuple[object, Guard]] = []
        self._budget = CaptureBudget()
        self._why_eager: str | None = None
        self._has_warned = False
        self._eager_call: tuple[Call, list[torch.Tensor], Modes] | None = None
        self._forced: Graph | None = None

    @property
    def graph(self) -> Graph:
        """The `Graph` of the latest call that had one.

        Raises:
            TraceError: There was no call yet, or the results depend on changing Python state.
        """
        if self._variants:
            return self._variants[0][1].graph
        if self._why_eager is None:
            raise TraceError("there is no graph before the first call; call the function")
        if self._forced is None:
            with capture_lock:
                self._forced = self._capture_forced()
        return self._forced

    def _capture_forced(self) -> Graph:
        """A graph of the tensors' work alone, for a function that runs eagerly."""
        reason = self._why_eager
        if self._eager_call is not None and not isinstance(reason, StatefulReason):
            call, tensors, modes = self._eager_call
            with _under(modes):
                captured = load_capture()(call, tensors, self._state_of(call), force=True)
            reason = captured.fallback.reason if captured.fallback else None
            if not isinstance(reason, StatefulReason):
                if reason is not None:
                    warnings.warn(
                        f"the function {reason}. Its graph does not: it always computes the same",
                        stacklevel=3,
                    )
                return Variant(captured, self._optimize).graph
        raise TraceError(f"there is no graph, because the function {reason}")

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if current_capture() is not None:
            return self._function(*arguments, **options)
        leaves: list[Any] = list(arguments)
        layout = None
        if options or not all(type(each) is torch.Tensor for each in arguments):
            leaves, layout = pytree.tree_flatten((arguments, options))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        repeats = None
        if len(set(map(id, tensors))) < len(tensors):
            # A tensor that is passed twice is one input, so that `is` finds what it would eagerly.
            indices = {id(each): index for index, each in enumerate(dict.fromkeys(tensors))}
            repeats = [indices[id(each)] for each in tensors]
            tensors = list(dict.fromkeys(tensors))
        key = (layout, repeats, current_modes(), *map(describe, leaves))
        variant = self._find(key, tensors)
        if variant is None and not self._is_eager_case(key):
            with capture_lock:
                variant = self._capture(key, Call(self._function, leaves, layout, repeats), tensors)
        if variant is None or not variant.can_replay(tensors):
            return self._function(*arguments, **options)
        for position, name in variant.popped:
            del (*arguments, *options.values())[position][name]
        return variant(tensors)

    def _find(self, key: object, tensors: list[torch.Tensor]) -> Variant | None:
        for index, (its_key, variant) in enumerate(self._variants):
            if its_key == key and variant.fits(tensors):
                self._budget.note_replay()
                if index:
                    self._variants.insert(0, self._variants.pop(index))
                return variant
        return None

    def _is_eager_case(self, key: object) -> bool:
        return any(its_key == key and guard.holds() for its_key, guard in self._eager_cases)

    def _capture(self, key: object, call: Call, tensors: list[torch.Tensor]) -> Variant | None:
        """The variant for this call, or None if the call must run eagerly."""
        if not self._budget.spend():
            if not self._has_warned:
                self._warn(self._why_recaptured(key))
            return None
        # A change of state must not turn a function that has been running into an error.
        fall_back = self._why_eager is not None or self._changed_variable(key) is not None
        self._eager_call = None if self._variants else (call, tensors, current_modes())
        self._forced = None
        try:
            captured = load_capture()(call, tensors, self._state_of(call), fall_back=fall_back)
        except EagerFallback as fallback:
            stopped = fallback.with_traceback(None)
        else:
            variant = Variant(captured, self._optimize)
            self.trace_count += 1
            if captured.fallback is None:
                self._eager_call = None
                self._variants = [(key, variant), *self._variants[: _KEPT_VARIANTS - 1]]
                return variant
            # Python's part of this call has happened, so the graph does the rest, this once.
            self._turn_eager(key, captured.fallback)
            if variant.can_replay(tensors):
                return variant
            captured.undo()
            return None
        self._turn_eager(key, stopped)
        return None

    def _state_of(self, call: Call) -> list[object]:
        objects = (torch.nn.Module, torch.optim.Optimizer)
        return [*self._state, *(leaf for leaf in call.leaves if isinstance(leaf, objects))]

    def _turn_eager(self, key: object, fallback: EagerFallback) -> None:
        self._why_eager = fallback.reason
        if fallback.guard is not None:
            self._eager_cases = [
                (key, fallback.guard),
                *self._eager_cases[: _KEPT_VARIANTS - 1],
            ]
        if not fallback.is_transient and not self._has_warned:
            self._warn(fallback.reason, depth=1)

    def _changed_variable(self, key: object) -> str | None:
        changed = (variant.changed_variable() for its, variant in self._variants if its == key)
        return next(changed, None)

    def _why_recaptured(self, key: object) -> str:
        if name := self._changed_variable(key):
            return f"uses `{name}`, which keeps changing; pass such a value as a tensor"
        return self._why_eager or (
            "meets new conditions on every call; pass numbers that change as tensors, and use "
            "x.shape[0] in place of len(x)"
        )

    def _warn(self, reason: str, depth: int = 0) -> None:
        self._has_warned, self._why_eager = True, reason
        name = getattr(self._function, "__name__", type(self._function).__name__)
        warnings.warn(
            f"the traced function {name!r} runs eagerly, because it {reason}", stacklevel=4 + depth
        )


def trace(
    function_or_module: Callable[..., Any], *, state: Iterable[object] = (), optimize: bool = True
) -> Traced:
    """Run a function, such as a whole training step, as a graph with the same results.

    The function is captured again when its arguments, or Python state that it reads, change in a
    way that matters. If it changes state that it also reads, or uses state that cannot be checked,
    such as an iterator or the clock, it runs eagerly, with one warning that names the variable. A
    call that no graph can reproduce, such as one that changes a strided view, runs eagerly too.

    Args:
        function_or_module: It takes and returns tensors and plain values, alone or in containers.
        state: The modules and optimizers that it trains.
        optimize: Whether to run the optimization passes on each graph.

    Returns:
        A callable with the attributes `graph` and `trace_count`. A call that cannot be captured
        for any other reason raises `TraceError`, before it has any effect.

    Raises:
        InvalidArgumentError: `function_or_module` is not callable.

    Example:
        >>> bag = sl.trace(sl.EmbeddingBag(4))
        >>> [len(bag(torch.randint(100, (batch, 3)))) for batch in (8, 5)], bag.trace_count
        ([8, 5], 1)
    """
    if not callable(function_or_module):
        raise InvalidArgumentError(
            f"trace needs a function or module, got {function_or_module!r:.100}"
        )
    listed = list(state) if isinstance(state, (list, tuple, set, Iterator, ValuesView)) else [state]
    owner = getattr(function_or_module, "__self__", function_or_module)
    if isinstance(owner, torch.nn.Module):
        listed.append(owner)
    return Traced(function_or_module, listed, bool(optimize))
