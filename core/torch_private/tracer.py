"""The names that only a capture needs. This module and `switches` load at the first capture.

None of them has a public equivalent, so a missing one fails that import, and `trace` says which.
"""

import operator
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher as enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils import _python_dispatch
from torch.utils._sympy import functions

TorchDispatchMode: Any = _python_dispatch.TorchDispatchMode
disable_dispatch_modes = _python_dispatch._disable_current_modes
size_functions = functions  # torch's additions to sympy's classes
rnn_functions: Any = torch._VF  # where the recurrent layers look up their kernels
PACK, UNPACK = "_pack_padded_sequence", "_pad_packed_sequence"  # there, and in ATen
# Where transformers read a mask's values to choose a faster way: an owner and a function's name.
CAUSAL_MASK_CHECK = torch.nn.modules.transformer, "_detect_is_causal_mask"
PADDING_MASK_CHECK = torch, "_nested_tensor_from_mask_left_aligned"
ITEM_KERNEL = torch.ops.aten._local_scalar_dense
OPERATOR_TYPES = (torch._ops.OpOverloadPacket, torch._ops.OperatorBase)
FAKE_TENSOR_PACKAGES = ("torch._subclasses.", "torch.fx.experimental.")
GLOBAL_PRE_STEP_HOOKS = _global_optimizer_pre_hooks
GLOBAL_POST_STEP_HOOKS = _global_optimizer_post_hooks
GLOBAL_MODULE_HOOKS = {
    name: hooks
    for name, hooks in vars(torch.nn.modules.module).items()
    if name.startswith("_global_")
    and name.endswith(("forward_hooks", "pre_hooks", "backward_hooks"))
}

MODULE_REGISTRIES = ("_parameters", "_buffers", "_modules")
TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
STEP_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
# Beside public ones, the attributes through which a scheduler's step reaches the user's code.
SCHEDULER_CALLBACKS = ("_get_closed_form_lr", "_schedulers", "_scale_fn_custom")
# The capture reads these with a default, so without this check it would miss their removal.
operator.attrgetter(*MODULE_REGISTRIES)(torch.nn.Module())
operator.attrgetter(*TENSOR_HOOKS)(torch.Tensor)
operator.attrgetter("_backward_cls._forward_cls")(torch.autograd.Function)

step_hooks_of = operator.attrgetter(*STEP_HOOKS)
# Equal for two Python objects that wrap one generator.
identity_of_generator = operator.attrgetter("_cdata")
# A symbolic size's expression, before anything that was learnt later is substituted into it.
original_expression = operator.attrgetter("node._expr")


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def custom_function_of(node: object) -> Any:
    """The `autograd.Function` that made an autograd node, or None for torch's own operators."""
    return getattr(node, "_forward_cls", None)


def mark_as_stepped(optimizer: Any) -> None:
    """Without this, a scheduler warns that it stepped before its optimizer."""
    optimizer._opt_called = True


def new_input_size(shape_env: Any, name: str, example: int) -> Any:
    source = ConstantSource(name)
    symbol = shape_env.create_symbol(example, source, DimDynamic.DYNAMIC)
    return shape_env.create_symintnode(symbol, hint=example, source=source)


def new_data_dependent_size(shape_env: Any) -> Any:
    size = shape_env.create_unbacked_symint()
    torch._check(size >= 0)
    shape_env.pending_fresh_unbacked_symbols.clear()
    return size
