"""The `.grad` of each parameter before and after a traced call."""

from collections.abc import Iterable
from typing import Any

import torch

from ..gradients.anchors import StandIn
from .captured import GradientUse
from .recorder import Recorder

# The descriptor itself, taken before a capture patches it.
_GRAD: Any = torch.Tensor.grad


class Gradients:
    """Puts a placeholder in each `.grad`, so that gradients are the graph's inputs and outputs."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._real: dict[torch.Tensor, torch.Tensor | None] = {}
        self._placeholders: dict[torch.Tensor, Any] = {}
        self._cleared_first: set[torch.Tensor] = set()
        self._looked_at: set[torch.Tensor] = set()
        self._is_over = False
        self.has_stepped = False
        self.use = GradientUse()

    def track(self, weights: Iterable[torch.Tensor]) -> None:
        for weight in weights:
            if (
                self._is_over
                or weight in self._real
                or isinstance(weight, StandIn)  # whose gradient only ops reach
                or not (weight.is_leaf and weight.requires_grad)
            ):
                continue
            self._real[weight] = grad = _GRAD.__get__(weight)
            # An anchor's gradient is empty, so whether it had one makes no difference.
            has_one = grad is not None and grad.numel() > 0
            self._placeholders[weight] = self._recorder.add_state_input(weight) if has_one else None
            _GRAD.__set__(weight, self._placeholders[weight])

    def note_access(self, weight: torch.Tensor) -> None:
        """The function reads or sets `weight.grad`, and may act on whether there is one."""
        if not self._recorder.owns(weight):
            self.track([weight])
            if weight not in self._cleared_first:
                self._looked_at.add(weight)

    def note_zero_grad(self, weights: list[torch.Tensor], set_to_none: bool) -> None:
        self.track(weights)
        if set_to_none and not self._recorder.ran_backward and not self.has_stepped:
            self._cleared_first.update(weights)

    def finish(self) -> None:
        """Note what the function has left, and restore the real gradients."""
        self._is_over = True
        self.use.tracked.update(self._real)
        matters = self._recorder.ran_backward or self.has_stepped
        for weight, grad in self._real.items():
            placeholder, left = self._placeholders[weight], weight.grad
            weight.grad = grad
            is_used = placeholder is not None and self._recorder.is_used(placeholder)
            if is_used:
                self.use.taken.append(weight)
            is_seen = weight in self._looked_at or (matters and weight not in self._cleared_first)
            if is_used or (is_seen and weight.numel()):
                self.use.required.append((weight, placeholder is not None))
            if left is not placeholder or weight in self._cleared_first:
                self.use.results[weight] = left

    def input_placeholders(self) -> list[torch.Tensor]:
        return [self._placeholders[weight] for weight in self.use.taken]
