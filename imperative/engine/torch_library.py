"""Generates `torch.ops.sparseloom.*` from the traits, for torch.compile and torch.export."""

import json
from collections.abc import Sequence
from typing import Any

import torch

from ...core.dispatch import apply, emit, use_interpreter
from ...core.op_def import OpDef
from ...core.tensor_spec import TensorSpec
from ...core.torch_private import unsupported
from ...core.torch_private.compiler import (
    below_autograd,
    destroy_library,
    keep_ordered_ops_out_of_cuda_graphs,
    register_fake,
    set_ordered,
)
from ...core.torch_signature import TorchSignature
from ...core.trait import Trait, trait_of, watch_traits
from .autograd import Tensors, needs_gradient, record

NAMESPACE = "sparseloom"


class _AnyOpSignature:
    """Passes any op as JSON, since rules may apply ops that have no `torch.ops` name."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.schema = f"{name}(str op, Tensor[] inputs) -> Tensor[]"

    def parse_call(self, values: Sequence[Any]) -> tuple[OpDef, Tensors]:
        return OpDef.from_dict(json.loads(values[0])), tuple(values[1])

    def make_result(self, outputs: Sequence[torch.Tensor]) -> Any:
        return list(outputs)


_Signature = TorchSignature | _AnyOpSignature


class _Registration:
    """One `torch.ops` entry. It looks rules up on each call, so they may be declared later."""

    def __init__(self, signature: _Signature, *, lowers: bool) -> None:
        self.signature, self.lowers = signature, lowers
        self._qualified_name = f"{NAMESPACE}::{signature.name}"
        self.library = torch.library.Library(NAMESPACE, "FRAGMENT")
        # A CUDA graph would not replay the work on the host, so the compiler leaves these ops out.
        tags = torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe
        self.library.define(signature.schema, tags=tags)
        self.library.impl(signature.name, self._kernel, "CompositeExplicitAutograd")
        self.library.impl(signature.name, self._autograd_kernel, "Autograd")
        self.overload = getattr(getattr(torch.ops, NAMESPACE), signature.name).default
        register_fake(self.library, self._qualified_name, self._fake_kernel)
        self._is_safe_to_compile = True

    def set_ordered(self, ordered: bool) -> None:
        self._is_safe_to_compile = set_ordered(self._qualified_name, ordered)

    def _kernel(self, *values: Any) -> Any:
        op, inputs = self.signature.parse_call(values)
        with use_interpreter(None), torch.no_grad():
            outputs = (apply if self.lowers else emit)(op, *inputs)
        return self.signature.make_result(_fresh_and_contiguous(outputs, inputs))

    def _fake_kernel(self, *values: Any) -> Any:
        if not self._is_safe_to_compile:
            raise unsupported("compiling an op with effects", "it cannot keep such calls in order")
        keep_ordered_ops_out_of_cuda_graphs()
        op, inputs = self.signature.parse_call(values)
        specs = trait_of(op).infer(op, tuple(map(TensorSpec.of, inputs)))
        named_sizes: dict[str, torch.SymInt] = {}
        return self.signature.make_result([_fake_tensor(spec, named_sizes) for spec in specs])

    def _autograd_kernel(self, *values: Any) -> Any:
        op, inputs = self.signature.parse_call(values)
        trait = trait_of(op)

        def run_below_autograd(op: OpDef, inputs: Tensors) -> Tensors:
            with below_autograd():
                return TorchSignature.parse_result(self.overload(*values))

        if self.lowers and _must_lower(trait):
            with use_interpreter(TORCH_OPS):
                outputs = trait.lower(op, inputs)
        elif needs_gradient(op, inputs):
            outputs = record(trait, op, inputs, run_below_autograd, TORCH_OPS)
        else:
            outputs = run_below_autograd(op, inputs)
        return self.signature.make_result(outputs)


class _TorchOpsInterpreter:
    """Sends the ops of lowerings and backward rules through torch, so that its tracers see them."""

    def apply(self, op: OpDef, inputs: Tensors) -> Tensors:
        trait = trait_of(op)
        if _must_lower(trait):
            with use_interpreter(self):
                return trait.lower(op, inputs)
        return self._call(_APPLY_ORDERED if _may_have_effects(trait) else _APPLY, op, inputs)

    def emit(self, op: OpDef, inputs: Tensors) -> Tensors:
        return self._call(_EMIT_ORDERED, op, inputs)

    @staticmethod
    def _call(entry: _Registration, op: OpDef, inputs: Tensors) -> Tensors:
        return TorchSignature.parse_result(entry.overload(json.dumps(op.to_dict()), list(inputs)))


def _must_lower(trait: Trait) -> bool:
    return trait.derives_from_lowering and trait.backward_rule is None


def _may_have_effects(trait: Trait) -> bool:
    # The effects of a lowering are known only once it has run.
    return trait.effects_rule is not None or trait.lowering_rule is not None


def _fake_tensor(spec: TensorSpec, named_sizes: dict[str, torch.SymInt]) -> torch.Tensor:
    """Make an output for the compiler. Sizes that no input fixes are known only at run time."""
    shape: list[int | torch.SymInt] = []
    for size in spec.shape:
        if size is None:
            shape.append(torch.library.get_ctx().new_dynamic_size())
        elif isinstance(size, str):
            if size not in named_sizes:
                named_sizes[size] = torch.library.get_ctx().new_dynamic_size()
            shape.append(named_sizes[size])
        else:
            shape.append(size)
    return torch.empty(shape, dtype=spec.dtype, device=spec.device)


def _fresh_and_contiguous(outputs: Tensors, inputs: Tensors) -> list[torch.Tensor]:
    """Copy the outputs that break what the schema promises: no aliases, and dense strides."""
    results: list[torch.Tensor] = []
    for output in outputs:
        address = output.untyped_storage().data_ptr()
        shared = any(address == x.untyped_storage().data_ptr() for x in (*inputs, *results))
        if shared or output.storage_offset() or not output.is_contiguous():
            output = output.clone(memory_format=torch.contiguous_format)
        results.append(output)
    return results


def _register(trait: Trait) -> None:
    signature = trait.torch_signature
    if signature is None:
        return
    registration = _registrations.get(signature.name)
    if registration is None or registration.signature is not signature:
        if registration is not None and isinstance(registration.signature, TorchSignature):
            destroy_library(registration.library)  # the op was defined again
        registration = _registrations[signature.name] = _Registration(signature, lowers=True)
    registration.set_ordered(_may_have_effects(trait))


def signature_of(operator: Any) -> tuple[_Signature, bool]:
    """How to read the calls of a `torch.ops.sparseloom` entry, and whether it lowers its op."""
    registration = _registrations[operator.overloadpacket.__name__]
    return registration.signature, registration.lowers


def _register_generic(name: str, *, lowers: bool, ordered: bool) -> _Registration:
    registration = _registrations[name] = _Registration(_AnyOpSignature(name), lowers=lowers)
    registration.set_ordered(ordered)
    return registration


TORCH_OPS = _TorchOpsInterpreter()
_registrations: dict[str, _Registration] = {}
_APPLY = _register_generic("_apply", lowers=True, ordered=False)
_APPLY_ORDERED = _register_generic("_apply_ordered", lowers=True, ordered=True)
_EMIT_ORDERED = _register_generic("_emit_ordered", lowers=False, ordered=True)
watch_traits(_register)
