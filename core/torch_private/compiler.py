"""What torch.compile must know about our functions and operators.

The public calls for this import torch._dynamo or search all loaded modules, which takes seconds.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from . import optional, required

Function = TypeVar("Function", bound=Callable[..., Any])

_set_strategy = optional("torch._C._dynamo.eval_frame:set_code_exec_strategy")
_Strategy = optional("torch._C._dynamo.eval_frame:_FrameExecStrategy")
_SKIP = optional("torch._C._dynamo.eval_frame:_FrameAction.SKIP")
_find_entry = optional("torch._library.simple_registry:singleton.find")
_ORDERED = optional("torch._library.effects:EffectType.ORDERED")

below_autograd = required("torch._C:_AutoDispatchBelowAutograd", "calling torch.ops.sparseloom")
destroy_library = required("torch.library:Library._destroy", "defining a torch_op again")


def hidden_from_compile(function: Function) -> Function:
    """Make torch.compile break its graph at `function`, and run it and its callees eagerly."""
    if None in (_set_strategy, _Strategy, _SKIP):
        return cast(Function, torch.compiler.disable(function))
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    _set_strategy(function.__code__, _Strategy(_SKIP, _SKIP))
    return function


def register_fake(library: torch.library.Library, name: str, kernel: Callable[..., Any]) -> None:
    """`torch.library.register_fake`. The kernel lasts until the library is destroyed."""
    try:
        register, handles = _find_entry(name).fake_impl.register, library._registration_handles
        handles.append(register(kernel, __file__, library))
    except (AttributeError, TypeError):
        torch.library.register_fake(name, kernel, lib=library)


def keep_ordered_ops_out_of_cuda_graphs() -> None:
    """Call it while compiling. Inductor sees only their wrapper, not the tag `cudagraph_unsafe`.

    Its list of ops to partition at would not do: it leaves the unpacking of results in the graph.
    """
    utils = optional("torch._inductor.utils")
    if hasattr(utils, "FORBIDDEN_CUDAGRAPH_OPS"):
        utils.FORBIDDEN_CUDAGRAPH_OPS |= {"with_effects"}


def set_ordered(name: str, ordered: bool) -> bool:
    """Forbid or allow compilers to drop and reorder calls. False if torch has no way to forbid."""
    effect = _find_entry and _ORDERED and getattr(_find_entry(name), "effect", None)
    if effect:
        effect.register(_ORDERED if ordered else None)
    return bool(effect) or not ordered
