"""What autograd knows about a tensor, and about the backward pass that is running."""

import operator
import warnings
from collections.abc import Callable
from typing import Any

import torch

from . import getter, optional


def _assume_it_runs(node: object) -> bool:
    warnings.warn(
        "this version of torch does not tell which leaves a backward pass updates, so "
        "torch.autograd.grad() and backward(inputs=...) record the gradients of tables too",
        stacklevel=1,
    )
    return True


# Raises RuntimeError for a leaf whose gradient `torch.autograd.grad` returns.
will_run_node = optional("torch._C:_will_engine_execute_node", _assume_it_runs)
is_under_torch_func = optional("torch._C:_are_functorch_transforms_active")
is_vmapped = optional("torch._C._functorch:is_batchedtensor", lambda tensor: False)

# The tensor that a view looks into, or None. Where torch does not say, a caller who modifies an
# op's output in place may get torch's error about views.
base_of: Callable[[Any], Any]
base_of = operator.attrgetter("_base") if optional("torch:Tensor._base") else lambda tensor: None
# Counts a tensor's changes in place.
version_of = getter("torch:Tensor._version", "tracing")
HAS_VERSIONS = optional("torch:Tensor._version") is not None
backward_hooks_of = getter("torch:Tensor._backward_hooks", "tracing")


def fast_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its support for torch.func, which costs as much as a small op."""
    direct = is_under_torch_func and getattr(
        super(torch.autograd.Function, function), "apply", None
    )
    return direct or function.apply
