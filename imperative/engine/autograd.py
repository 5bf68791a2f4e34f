"""Connects each trait's backward rule to torch's autograd."""

from collections.abc import Callable
from typing import Any

import torch

from ...core.dispatch import Interpreter, chosen_interpreter, is_recording, use_interpreter
from ...core.errors import InvalidArgumentError
from ...core.op_def import OpDef
from ...core.tensor_spec import TensorSpec
from ...core.torch_private.autograd import base_of, fast_apply, is_under_torch_func, will_run_node
from ...core.trait import Trait
from ...store.catalog import current_catalog, use_catalog

Tensors = tuple[torch.Tensor, ...]
Forward = Callable[[OpDef, Tensors], Tensors]


def needs_gradient(op: OpDef, inputs: tuple[Any, ...]) -> bool:
    """Check that the inputs are tensors, and tell whether autograd must record this call."""
    wanted = False
    for value in inputs:
        if not isinstance(value, torch.Tensor):
            raise InvalidArgumentError(
                f"{type(op).__name__} got {value!r:.100} of type {type(value).__name__} as an "
                "input; pass tensors, or graph values inside their own `with Graph()` block"
            )
        if value.requires_grad:
            wanted = True
    return wanted and torch.is_grad_enabled()


def record(
    trait: Trait, op: OpDef, inputs: Tensors, forward: Forward, interpreter: Interpreter | None
) -> Tensors:
    """Run `forward` as one autograd node, whose backward rule will run under `interpreter`."""
    if is_under_torch_func and is_under_torch_func():
        raise InvalidArgumentError(
            "Sparseloom ops cannot be differentiated under torch.func transforms; "
            "use Tensor.backward() or torch.autograd.grad()"
        )
    outputs: Tensors = _apply_function((trait, op, forward, interpreter), *inputs)
    return outputs


class SparseloomOp(torch.autograd.Function):
    """The autograd node of every op; its name shows in `grad_fn`."""

    @staticmethod
    def forward(
        ctx: Any, call: tuple[Trait, OpDef, Forward, Any], *inputs: torch.Tensor
    ) -> Tensors:
        trait, op, forward, _ = ctx.call = call
        ctx.catalog = current_catalog()
        outputs = forward(op, inputs)
        for output in outputs:
            if base_of(output) is not None:
                outputs = tuple(_detach_private_view(each, inputs) for each in outputs)
                break
        if len(outputs) > 1:
            ctx.set_materialize_grads(False)  # or torch allocates zeros for integer outputs too
        ctx.input_count = len(inputs)
        tensors = inputs + outputs
        if trait.saves_rule is None and trait.backward_rule is not None:
            ctx.specs = None
            ctx.save_for_backward(*tensors)
            return outputs
        wanted = trait.saves_rule(op, inputs, outputs) if trait.saves_rule else ()
        saved = set(map(id, wanted))
        ctx.specs = [None if id(each) in saved else TensorSpec.of(each) for each in tensors]
        if saved:
            ctx.save_for_backward(*[each for each in tensors if id(each) in saved])
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if ctx.catalog is not current_catalog():
            # A table's name must mean what it meant in the forward pass.
            with use_catalog(ctx.catalog):
                return SparseloomOp.backward(ctx, *grads)
        interpreter, values = ctx.call[3], ctx.saved_tensors
        if ctx.specs is not None:
            saved = iter(values)
            values = tuple([spec or next(saved) for spec in ctx.specs])
        inputs, outputs = values[: ctx.input_count], values[ctx.input_count :]
        if len(grads) > 1 and not ctx.call[0].skips_unused:
            grads = tuple(map(_gradient_or_zeros, grads, outputs))
        # On the CPU, backward runs in the caller's thread, which may be building a graph.
        if interpreter is chosen_interpreter():
            return _gradients(ctx, inputs, outputs, grads)
        with use_interpreter(interpreter):
            return _gradients(ctx, inputs, outputs, grads)


def _gradients(ctx: Any, inputs: Any, outputs: Any, grads: Any) -> tuple[torch.Tensor | None, ...]:
    trait, op, _, interpreter = ctx.call
    # torch's compilers trace every backward pass with `autograd.grad`, so they are exempt.
    if (
        trait.anchored
        and (interpreter is None or is_recording())
        and not _accumulates_into_anchor(ctx)
    ):
        anchor = inputs[0]
        others = trait.gradients(op, (None, *inputs[1:]), outputs, grads)[1:]
        return None, torch.empty(0, dtype=anchor.dtype, device=anchor.device), *others
    return (None, *trait.gradients(op, inputs, outputs, grads))


_apply_function = fast_apply(SparseloomOp)


def _accumulates_into_anchor(ctx: Any) -> bool:
    node = ctx.next_functions[0][0]
    try:
        return node is not None and will_run_node(node)
    except RuntimeError:  # `autograd.grad` was asked for the anchor's gradient
        return False


def _detach_private_view(output: torch.Tensor, inputs: Tensors) -> torch.Tensor:
    """Let callers modify a view of the rule's own buffer in place, which torch would forbid."""
    base = base_of(output)
    if base is None or any(base is each or base is base_of(each) for each in inputs):
        return output
    return output.detach()


def _gradient_or_zeros(grad: torch.Tensor | None, output: Any) -> torch.Tensor | None:
    if grad is None and (output.dtype.is_floating_point or output.dtype.is_complex):
        return torch.zeros(output.shape, dtype=output.dtype, device=output.device)
    return grad
