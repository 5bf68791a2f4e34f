"""The private sides of torch's optimizers, gradient scaler, modules and sparse tensors."""

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, Self, TypeVar

import torch

from . import optional

T = TypeVar("T", bound=torch.Tensor)

# What `GradScaler` calls on a list of gradients, with its flag for an overflow.
scaler_check = optional("torch:_amp_foreach_non_finite_check_and_unscale_")
# Gives the compilation under way, or None. In doubt there is one, which leads to a refusal.
compile_context = optional("torch._guards:CompileContext.try_get", lambda: True)

_NoDispatch = optional("torch._C:_DisableTorchDispatch", contextlib.nullcontext)
_foreach_types = [
    optional(f"torch.{module}:_foreach_supported_types", [])
    for module in ("optim.optimizer", "utils._foreach_utils")
]
_foreach_add = optional("torch:_foreach_add_")
_fused_adams = optional("torch:_fused_adam_"), optional("torch:_fused_adamw_")
_profiler_enabled = optional("torch._C._autograd:_profiler_enabled", lambda: True)
# A hook that cannot be looked for counts as present.
_global_pre_hooks = optional("torch.optim.optimizer:_global_optimizer_pre_hooks", True)
_global_post_hooks = optional("torch.optim.optimizer:_global_optimizer_post_hooks", True)


class LeanOptimizer(torch.optim.Optimizer):
    """`GradScaler` calls its `step` even after an overflow, with `found_inf` and `grad_scale` set
    on it. And it skips torch's wrapper of `step`, a tenth of a small step, unless that has work."""

    _step_supports_amp_scaling = True

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        wrapped = torch.optim.Optimizer.profile_hook_step(func)

        @functools.wraps(func)
        def step(self: torch.optim.Optimizer, *arguments: Any, **options: Any) -> Any:
            is_watched = (
                getattr(self, "_optimizer_step_pre_hooks", True)
                or getattr(self, "_optimizer_step_post_hooks", True)
                or _global_pre_hooks
                or _global_post_hooks
                or torch.compiler.is_compiling()
                or _profiler_enabled()
            )
            return (wrapped if is_watched else func)(self, *arguments, **options)

        return step


class CheckedOptimizer(LeanOptimizer):
    """`GradScaler` unscales its gradients, and leaves its step out after an overflow.

    It has a state dict of its own making, around which it runs the hooks that torch's would.
    """

    _step_supports_amp_scaling = False

    def _before_saving(self) -> None:
        for hook in self._optimizer_state_dict_pre_hooks.values():
            hook(self)

    def _after_saving(self, saved: dict[str, Any]) -> dict[str, Any]:
        for hook in self._optimizer_state_dict_post_hooks.values():
            saved = hook(self, saved) or saved
        return saved

    def _before_loading(self, saved: dict[str, Any]) -> dict[str, Any]:
        saved = dict(saved)
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            saved = hook(self, saved) or saved
        return saved

    def _after_loading(self) -> None:
        for hook in self._optimizer_load_state_dict_post_hooks.values():
            hook(self)


def is_under_join(joinable: Any) -> bool:
    """From the making of a `Join` on: torch does not say when its block ends."""
    return bool(joinable._join_config.enable)


def leads_join(joinable: Any) -> bool:
    return bool(joinable._join_config.is_first_joinable)


class _AnyName:
    def __getattr__(self, name: str) -> Self:
        if name.startswith("__") or name == "_fqn_modifiers":
            raise AttributeError(name)
        return self


class ModuleWithOwnKeys(torch.nn.Module):
    """A module whose state dict has keys that are no attributes of it.

    `torch.distributed.checkpoint` looks each key up as a path of attributes.
    """

    _own_keys: tuple[str, ...] = ()
    _any_name = _AnyName()

    def _fqn_modifiers(self) -> dict[str, str]:
        return dict.fromkeys(self._own_keys, "_any_name")

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._after_conversion()
        return self

    def _after_conversion(self) -> None:
        """After `to()` and the like, which may replace parameters without `__setattr__`."""


def use_foreach_with(kind: type) -> None:
    """torch takes its slow path for a whole list if one tensor in it is of an unknown class."""
    for types in _foreach_types:
        types.append(kind)


@functools.cache
def _zeros(size: int, dtype: torch.dtype) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.zeros(size, dtype=dtype, device="cpu")


def placeholder(kind: type[T], size: int, dtype: torch.dtype) -> T:
    """Of a subclass that never uses its memory, even while a tracer makes new tensors fake."""
    with _NoDispatch():
        return _zeros(size, dtype).as_subclass(kind)


def try_fused_adam(decoupled: bool, *lists: list[torch.Tensor], **settings: Any) -> bool:
    """torch's fused `adam` for tensors of one dtype and device, without sorting them by kind."""
    fused = _fused_adams[decoupled]
    if fused is None or _foreach_add is None:
        return False
    _foreach_add(lists[-1], 1)
    fused(*lists, **settings)
    return True


def metadata_of(state_dict: Any) -> dict[str, Any]:
    """Each module's version and notes, by its path. Changes to it reach the state dict."""
    metadata: dict[str, Any] = getattr(state_dict, "_metadata", {})
    return metadata


def with_metadata(entries: Mapping[str, Any], metadata: Any) -> dict[str, Any]:
    state_dict = OrderedDict(entries)
    vars(state_dict)["_metadata"] = metadata
    return state_dict


def uncompiled(module: torch.nn.Module) -> torch.nn.Module | None:
    """The module inside, if `torch.compile` made this one."""
    inner: torch.nn.Module | None = getattr(module, "_modules", {}).get("_orig_mod")
    return inner


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and values of a COO tensor. The public accessors need it coalesced first."""
    if hasattr(tensor, "_indices"):
        return tensor._indices(), tensor._values()
    tensor = tensor.coalesce()
    return tensor.indices(), tensor.values()


def has_call_hooks(module: torch.nn.Module) -> bool:
    kinds = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
    return any(getattr(module, kind) for kind in kinds)
