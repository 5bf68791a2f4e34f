"""Traits: the rules that give each op its behaviour, and the registry that holds them."""

import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from . import profiling
from .device.timing import timed_op
from .dispatch import emit, use_interpreter
from .effects import Effects
from .errors import InvalidArgumentError, MissingRuleError
from .op_def import OpDef, full_name
from .tensor_spec import TensorSpec
from .torch_signature import TorchSignature
from .trait_builder import Op, TraitBuilder

Rule = Callable[..., Any]
Values = tuple[Any, ...]


class OpNode(Protocol):
    """What a `make_from_op_node` rule may read from a graph node."""

    @property
    def op(self) -> OpDef:
        """The op that the node runs."""

    @property
    def origins(self) -> tuple[OpDef, ...]:
        """The ops whose lowerings made the node, outermost first."""


@dataclass
class Trait:
    """An op's declared rules. The engines call the methods, which derive what `fallback()` can."""

    op_class: type[OpDef]
    eager_rule: Rule | None = None
    function_rule: Rule | None = None
    serving_rule: Rule | None = None
    onnx_rule: Rule | None = None
    disabled_rule: Rule | None = None
    inference_rule: Rule | None = None
    lowering_rule: Rule | None = None
    from_node_rule: Rule | None = None
    effects_rule: Rule | None = None
    backward_rule: Rule | None = None
    saves_rule: Rule | None = None
    unbind_rule: Rule | None = None
    bind_rule: Rule | None = None
    rank_rule: Rule | None = None
    torch_signature: TorchSignature | None = None
    table_fields: tuple[str, ...] | None = None
    anchored: bool = False
    skips_unused: bool = False
    has_fallback: bool = False

    @property
    def derives_from_lowering(self) -> bool:
        """Whether the lowering stands in for absent eager, inference and backward rules."""
        return self.has_fallback and self.lowering_rule is not None

    def run(self, op: OpDef, inputs: Values) -> tuple[torch.Tensor, ...]:
        """Run the declared eager rule."""
        if self.eager_rule is None:
            raise self.missing("apply_on_physical_tensor")
        if (recording := profiling.recording) is None:
            outputs = self.eager_rule(op, *inputs)
        else:
            with timed_op(recording, op._label(), inputs):
                outputs = self.eager_rule(op, *inputs)
        return self._outputs(outputs, torch.Tensor, "apply_on_physical_tensor")

    def prepared(self, op: OpDef) -> Rule:
        """Return the eager rule as a function of the tensors alone."""
        if self.function_rule is None:
            return lambda *inputs: self.run(op, inputs)
        function: Rule = self.function_rule(op)
        return function

    def run_for_onnx(self, op: OpDef, inputs: Values) -> tuple[torch.Tensor, ...]:
        """Run the declared ONNX rule."""
        if self.onnx_rule is None:
            raise self.missing("as_onnx")
        return self._outputs(self.onnx_rule(op, *inputs), torch.Tensor, "as_onnx")

    def run_disabled(self, op: OpDef, inputs: Values) -> Values:
        """Run what stands in for a node that is switched off."""
        if self.disabled_rule is None:
            raise self.missing("when_disabled")
        return self._outputs(self.disabled_rule(op, *inputs), object, "when_disabled")

    def infer(self, op: OpDef, specs: tuple[TensorSpec, ...]) -> tuple[TensorSpec, ...]:
        """Return the specs of the outputs."""
        if self.inference_rule is None and self.derives_from_lowering:
            with use_interpreter(_SpecInterpreter()):
                return self.lower(op, specs)
        return self.infer_node(op, specs)

    def infer_node(self, op: OpDef, specs: tuple[TensorSpec, ...]) -> tuple[TensorSpec, ...]:
        """Run the declared inference rule, which an op needs in order to be a node itself."""
        if self.inference_rule is None:
            raise self.missing("infer_output_attrs")
        return self._outputs(self.inference_rule(op, *specs), TensorSpec, "infer_output_attrs")

    def lower(self, op: OpDef, values: Values) -> Values:
        """Express the op through the current interpreter."""
        if self.lowering_rule is not None:
            return self._outputs(self.lowering_rule(op, *values), object, "apply_on_var_node")
        if not self.has_fallback:
            raise self.missing("apply_on_var_node")
        if self.eager_rule is None:
            raise self.missing("apply_on_physical_tensor")
        return emit(op, *values)

    def make_from_op_node(self, node: OpNode) -> OpDef:
        """Return the op of this trait that was lowered to `node`."""
        if self.from_node_rule is not None:
            made: OpDef = self.from_node_rule(node)
            return made
        if not self.has_fallback:
            raise self.missing("make_from_op_node")
        for op in (*node.origins, node.op):
            if type(op) is self.op_class:
                return op
        raise InvalidArgumentError(
            f"the node of {node.op!r} did not come from {self.op_class.__name__}; "
            "ask the trait of its own op, or of one of its origins"
        )

    def effects(self, op: OpDef) -> Effects:
        """Return the declared effects; none if there is no rule."""
        effects = Effects() if self.effects_rule is None else self.effects_rule(op)
        if not isinstance(effects, Effects):
            raise self._bad_result("effects", effects, "Effects(reads=..., writes=...)")
        return effects

    def gradients(self, op: OpDef, inputs: Values, outputs: Values, grads: Values) -> Values:
        """Run the declared backward rule: one gradient or None for each input."""
        if self.backward_rule is None:
            raise self.missing("backward")
        result = self.backward_rule(op, inputs, outputs, grads)
        if not isinstance(result, (tuple, list)) or len(result) != len(inputs):
            expected = f"a tuple with a gradient or None for each of the {len(inputs)} inputs"
            raise self._bad_result("backward", result, expected)
        return tuple(result)

    def unbound(self, op: OpDef, memo: dict[Any, Any]) -> OpDef:
        """Return the op as a file holds it."""
        return op if self.unbind_rule is None else self.unbind_rule(op, memo)

    def bound(self, op: OpDef, memo: dict[Any, Any]) -> OpDef:
        """Return an op from a file as this process runs it."""
        return op if self.bind_rule is None else self.bind_rule(op, memo)

    def fields_with_tables(self, op: OpDef) -> tuple[str, ...]:
        """Return the fields that name the op's tables."""
        if self.table_fields is not None:
            return self.table_fields
        # Ops written before `table_fields` existed said so by their effects and these two names.
        effects = self.effects(op)
        resources = effects.reads | effects.writes

        def names_one(value: object) -> bool:
            if isinstance(value, tuple):
                return any(map(names_one, value))
            return not resources.isdisjoint((f"table:{value}", f"gradient:{value}"))

        return tuple(name for name in ("table", "tables") if names_one(vars(op).get(name)))

    def belongs_to_rank(self, op: OpDef) -> bool:
        """Tell whether only the rank that made the op may run it."""
        if self.rank_rule is None:
            return "rank" in op.__dataclass_fields__
        return bool(self.rank_rule(op))

    def missing(self, rule: str) -> MissingRuleError:
        """Return the error for an absent rule, naming the call that would supply it."""
        name = self.op_class.__name__
        hint = "" if self.has_fallback else ", or end the trait with .fallback() if it is derivable"
        return MissingRuleError(
            f"{name} has no {rule} rule; add one with op_trait({name}).{rule}(rule){hint}"
        )

    def _outputs(self, result: object, kind: type, rule: str) -> Values:
        if isinstance(result, (tuple, list)):
            for output in result:
                if not isinstance(output, kind):
                    break
            else:
                return tuple(result)
        raise self._bad_result(rule, result, f"a tuple with one {kind.__name__} for each output")

    def _bad_result(self, rule: str, result: object, expected: str) -> InvalidArgumentError:
        return InvalidArgumentError(
            f"the {rule} rule of {self.op_class.__name__} returned {result!r:.200}; "
            f"return {expected}"
        )


class _SpecInterpreter:
    """Runs a lowering on specs, which derives the inference rule."""

    def apply(self, op: OpDef, inputs: Values) -> Values:
        return trait_of(op).infer(op, _as_specs(inputs))

    def emit(self, op: OpDef, inputs: Values) -> Values:
        return trait_of(op).infer_node(op, _as_specs(inputs))


def _as_specs(values: Values) -> tuple[TensorSpec, ...]:
    # A lowering may bring constant tensors of its own.
    return tuple(TensorSpec.of(v) if isinstance(v, torch.Tensor) else v for v in values)


_traits: dict[type, Trait] = {}
_watchers: list[Callable[[Trait], None]] = []


def op_trait(op_class: type[Op]) -> TraitBuilder[Op]:
    """Start or continue declaring the rules of an `OpDef` subclass.

    Args:
        op_class: The subclass.

    Returns:
        A `TraitBuilder`, which has a method for each rule.

    Raises:
        InvalidArgumentError: It is no subclass of `OpDef`.

    Example:
        >>> class Scale(sl.OpDef):
        ...     factor: float
        >>> rules = sl.op_trait(Scale).apply_on_physical_tensor(lambda op, x: (x * op.factor,))
        >>> rules = rules.infer_output_attrs(lambda op, x: (x,)).fallback()
        >>> sl.apply(Scale(2.0), torch.ones(2))
        (tensor([2., 2.]),)
    """
    if not (isinstance(op_class, type) and issubclass(op_class, OpDef)) or op_class is OpDef:
        raise InvalidArgumentError(f"op_trait got {op_class!r}; pass a subclass of OpDef")
    _traits.setdefault(op_class, Trait(op_class))
    return TraitBuilder(op_class, functools.partial(update_trait, op_class))


def update_trait(op_class: type[OpDef], method: str, **fields: Any) -> None:
    """Set the fields that a method of `TraitBuilder` declares, and tell the watchers."""
    trait = _traits[op_class]
    if method != "fallback" and any(getattr(trait, name) not in (None, False) for name in fields):
        warnings.warn(
            f"op_trait({op_class.__name__}).{method} replaces a rule that the op has already; "
            "declare each rule once",
            stacklevel=4,
        )
    if signature := fields.get("torch_signature"):
        _claim_torch_name(op_class, signature.name)
    vars(trait).update(fields)
    for watcher in _watchers:
        watcher(trait)


def _claim_torch_name(op_class: type[OpDef], name: str) -> None:
    for other in _traits.values():
        if other.torch_signature is None or other.torch_signature.name != name:
            continue
        if full_name(other.op_class) != full_name(op_class):
            raise InvalidArgumentError(
                f"torch.ops.sparseloom.{name} already belongs to {full_name(other.op_class)}; "
                "choose another name"
            )
        other.torch_signature = None  # the class was defined again, and the new one takes over


def trait_of(op: OpDef) -> Trait:
    """Return the trait of an op."""
    trait = _traits.get(type(op))
    if trait is not None:
        return trait
    if not isinstance(op, OpDef):
        raise InvalidArgumentError(
            f"{op!r:.200} is not an op; pass an instance of an OpDef subclass, then its inputs"
        )
    name = type(op).__name__
    raise MissingRuleError(f"{name} has no rules; declare them with op_trait({name})")


def registered_ops() -> tuple[type[OpDef], ...]:
    """Return every op class that has a trait, in the order of declaration."""
    return tuple(trait.op_class for trait in _traits.values())


def watch_traits(watcher: Callable[[Trait], None]) -> None:
    """Call `watcher` with each trait now, and again whenever one gains a rule."""
    _watchers.append(watcher)
    for trait in list(_traits.values()):
        watcher(trait)
