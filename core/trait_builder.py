"""What `op_trait` returns: one method for each rule that an op may declare."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, Self, TypeVar

import torch

from .checks import check_choice
from .effects import Effects
from .errors import InvalidArgumentError
from .older_names import OlderNames, declare
from .op_def import OpDef
from .tensor_spec import TensorSpec
from .torch_signature import TorchSignature

Op = TypeVar("Op", bound=OpDef)
_Values = tuple[Any, ...]


class TraitBuilder(Generic[Op]):
    """Declares an op's rules, in any order.

    Each method returns the builder, raises `InvalidArgumentError` for a rule that cannot be called,
    and warns if the op has that rule already.
    """

    def __init__(self, op_class: type[Op], update: Callable[..., None]) -> None:
        """`update(method, **fields)` sets fields of the op's `Trait`."""
        self._op_class, self._update = op_class, update

    def apply_on_physical_tensor(self, rule: Callable[..., Sequence[torch.Tensor]]) -> Self:
        """`rule(op, *tensors)` computes the outputs, and leaves its inputs unchanged."""
        return self._declare("apply_on_physical_tensor", eager_rule=rule)

    def as_torch_function(self, rule: Callable[[Op], Callable[..., Any]]) -> Self:
        """`rule(op)` returns the eager rule as a function of tensors, which a graph makes once.

        It must call only torch, so that autograd follows it with no backward rule.
        """
        return self._declare(
            "as_torch_function", function_rule=rule, eager_rule=lambda op, *x: rule(op)(*x)
        )

    def when_serving(self, rule: Callable[[Op], Callable[..., Any]]) -> Self:
        """`rule(op)` returns a quicker function of tensors that has the eager rule's results.

        A loaded export makes it once, and calls it without gradients.
        """
        return self._declare("when_serving", serving_rule=rule)

    def as_onnx(self, rule: Callable[..., Sequence[torch.Tensor]]) -> Self:
        """`rule(op, *tensors)` computes the outputs in a way that torch's ONNX exporter can follow.

        It may call torch, and `apply` other ops. The tensors have symbolic sizes and no values.
        """
        return self._declare("as_onnx", onnx_rule=rule)

    def when_disabled(self, rule: Callable[..., Sequence[Any]]) -> Self:
        """`rule(op, *values)` gives the outputs while a node's `disable` is set."""
        return self._declare("when_disabled", disabled_rule=rule)

    def infer_output_attrs(self, rule: Callable[..., Sequence[TensorSpec]]) -> Self:
        """`rule(op, *specs)` returns the spec of each output."""
        return self._declare("infer_output_attrs", inference_rule=rule)

    def apply_on_var_node(self, rule: Callable[..., Sequence[Any]]) -> Self:
        """`rule(op, *values)` lowers the op, calling only `apply` and `emit`."""
        return self._declare("apply_on_var_node", lowering_rule=rule)

    def make_from_op_node(self, rule: Callable[[Any], Op]) -> Self:
        """`rule(node)` returns the op that was lowered to `node`."""
        return self._declare("make_from_op_node", from_node_rule=rule)

    def effects(self, rule: Callable[[Op], Effects]) -> Self:
        """`rule(op)` names the resources that the op reads and writes."""
        return self._declare("effects", effects_rule=rule)

    def table_fields(self, *names: str) -> Self:
        """Name the fields that hold the op's tables: each a table's name, a tuple of them, or None.

        A graph file and an export list those tables, and bind them anew at load.
        """
        for name in names:
            check_choice("a table field", name, self._op_class.__dataclass_fields__)
        return self._declare("table_fields", table_fields=names)

    def backward(
        self,
        rule: Callable[[Op, _Values, _Values, _Values], Sequence[Any]],
        *,
        saves: Callable[[Op, _Values, _Values], Iterable[Any]] | None = None,
        anchored: bool = False,
        skips_unused: bool = False,
    ) -> Self:
        """`rule(op, inputs, outputs, grads)` returns a gradient or None for each input.

        It calls only `apply`, so that it also serves graph values. `grads` holds None for an
        integer output, and zeros for a floating one that the loss did not use, or with
        `skips_unused` None.

        `saves(op, inputs, outputs)` returns the tensors that the rule reads; by default, all. The
        others reach it as `TensorSpec`s, so they may be freed or modified in place meanwhile.

        `anchored` says that the first input is an empty stand-in for state whose gradient the rule
        records itself. It reaches the rule as None in a pass that accumulates nothing into it,
        such as `torch.autograd.grad`.
        """
        how = {"anchored": anchored, "skips_unused": skips_unused}
        return self._declare("backward", backward_rule=rule, saves_rule=saves, **how)

    def torch_op(self, name: str, *arguments: str, returns: str = "Tensor") -> Self:
        """Offer the op as `torch.ops.sparseloom.NAME`, with `arguments` in positional order.

        A field's name is an attribute, any other name is a tensor input, and `"*name"` is a list
        of the remaining inputs. `returns` is "Tensor", "()", "(Tensor, Tensor)" or "Tensor[]".
        """
        return self._declare(
            "torch_op", torch_signature=TorchSignature(self._op_class, name, arguments, returns)
        )

    def bound_at_load(
        self, unbind: Callable[[Op, dict[Any, Any]], Op], bind: Callable[[Op, dict[Any, Any]], Op]
    ) -> Self:
        """`unbind(op, memo)` drops what holds only in this job, and `bind` supplies it at load.

        `memo` is one dict for all the ops of a file.
        """
        return self._declare("bound_at_load", unbind_rule=unbind, bind_rule=bind)

    def belongs_to_rank(self, rule: Callable[[Op], bool]) -> Self:
        """`rule(op)` tells whether a file with the op loads only on the rank that saved it.

        By default that is so if the op has a field named `rank`.
        """
        return self._declare("belongs_to_rank", rank_rule=rule)

    def older_names(
        self,
        *names: str,
        inputs: Sequence[str] = (),
        outputs: Sequence[str] = (),
        fields: Mapping[str, str] | None = None,
    ) -> Self:
        """Declare an earlier spelling, which the loader translates. Call it once for each.

        `names` were the op's own. `inputs` and `outputs` name its tensors, in today's order, and
        `fields` maps each older name of a field to today's.
        """
        if isinstance(inputs, str) or isinstance(outputs, str):
            raise InvalidArgumentError("inputs and outputs are lists of names, such as ['X']")
        sides = tuple(inputs), tuple(outputs)
        declare(OlderNames(self._op_class, names, *sides, dict(fields or {})))
        return self

    def fallback(self) -> Self:
        """Derive the rules that were left out.

        A lowering gives eager execution, inference and the gradient. An eager rule and an
        inference rule give a one-node lowering. Either gives `make_from_op_node`.
        """
        return self._declare("fallback", has_fallback=True)

    def _declare(self, method: str, **fields: object) -> Self:
        for name, rule in fields.items():
            if name.endswith("_rule") and rule is not None and not callable(rule):
                raise InvalidArgumentError(
                    f"{rule!r} cannot be a rule of {self._op_class.__name__}; pass a function"
                )
        self._update(method, **fields)
        return self
