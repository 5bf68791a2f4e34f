"""The result of a capture: a program, and all else that a replay must check and do."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import Optimizer

from ...core.torch_private import pytree
from ...graph.ir import Program
from ...ops.aten.arguments import Template
from .python_state.fallback import EagerFallback
from .python_state.places import Contents, Place, Watched

OptimizerState = tuple[Optimizer, torch.Tensor, dict[str, Any]]  # of one parameter


@dataclass
class GradientUse:
    """What a call does with the `.grad` of parameters."""

    tracked: set[torch.Tensor] = field(default_factory=set)
    # The parameters whose gradient is an input of the graph.
    taken: list[torch.Tensor] = field(default_factory=list)
    # Those that must have a gradient, or must not, for the graph to hold.
    required: list[tuple[torch.Tensor, bool]] = field(default_factory=list)
    # What the call leaves in `.grad`, where it changes that.
    results: dict[torch.Tensor, torch.Tensor | None] = field(default_factory=dict)


@dataclass
class Captured:
    """The program takes the call's tensors and then the gradients of `gradients.taken`. It gives
    the result's tensors, then the new gradients of parameters, then those of the arguments."""

    program: Program
    condition_places: dict[Template, str]  # the code that led to each condition of the size check
    result: list[Any]  # the leaves, with a tensor's place marked by `torch.Tensor`
    result_layout: pytree.TreeSpec
    is_differentiable: bool
    gradients: GradientUse
    argument_gradients: list[int]
    shares_arguments: bool  # it changes one in place, or returns a view of one
    marks_arguments: bool  # it changes whether one needs a gradient
    ran_backward: bool
    attached: list[int]  # the leaves that needed a gradient, which a replay cannot give them
    generators: dict[int, torch.Generator]
    tensors: list[torch.Tensor]  # those that the function found outside its arguments
    watched: list[Watched]
    popped: list[tuple[int, Any]]  # as in `Call`
    first_time_only: str | None  # a variable that makes the graph valid for this call only
    # If set, the graph holds for this call at most, and the call's changes were not undone.
    fallback: EagerFallback | None
    undo: Callable[[], None]
    counts: list[tuple[Place, Callable[..., int], bool]]  # the amount, and whether it comes first
    before: list[Callable[[], object]]  # Python's side effects, which each replay repeats
    after: list[Callable[[], object]]
    optimizer_states: list[OptimizerState]

    def adopt(self) -> None:
        """Give optimizers the state that the graph uses. Call it once the capture cannot fail."""
        for optimizer, weight, entries in self.optimizer_states:
            optimizer.state[weight].update(entries)
        states = {id(each.state): each.state for each, _, _ in self.optimizer_states}
        for state in [*states.values(), *(o.state[w] for o, w, _ in self.optimizer_states)]:
            contents = Contents("an optimizer's state", state, dict)
            contents.before = contents.now()
            self.watched.append(contents)
