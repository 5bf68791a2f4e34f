"""Runs a function on fake tensors and records each op as a node, so that it has no effects.

A real tensor that the function uses, such as a parameter, is lifted: it becomes a constant of the
graph, held by reference.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NoReturn

import torch

from ...core.dispatch import use_interpreter
from ...core.effects import Effects
from ...core.errors import TraceError
from ...core.op_def import ObjectReference, OpDef
from ...core.tensor_spec import TensorSpec
from ...core.torch_private import tracer
from ...core.torch_private.autograd import version_of
from ...core.torch_private.fake_tensors import FakeTensor, FakeTensorMode, new_shape_env
from ...core.torch_private.operators import schema_of
from ...core.torch_private.pytree import tree_map_only
from ...core.trait import trait_of
from ...graph.ir import Node, Program, Value, effects_of
from ...graph.user_code import current_place, users_line
from ...ops.aten.arguments import Source, Template, literal
from ...ops.aten.guards import RequireSizes
from ...ops.aten.op import LSTM_LAYER, Aten, call_operator, tensors_in
from ...store.catalog import current_catalog
from ...store.names import REFERENCE_MARK
from ..engine.autograd import Tensors, needs_gradient, record
from ..engine.torch_library import NAMESPACE, signature_of
from .python_state.fallback import EagerFallback
from .python_state.kinds import SYMBOLIC
from .sizes import is_true, named, template_of, without_symbols

DETACH = Aten("aten.detach.default", (("tensor", 0),))
aten = torch.ops.aten
_READS_VALUES = (tracer.ITEM_KERNEL, aten.item, aten.is_nonzero, aten.equal, aten.allclose)
READS_A_VALUE = (
    "the function reads a tensor's value in Python, to branch on it or as a number; "
    "use torch.where, or return the tensor and read it outside"
)
_EQUATED = (
    "values that give a ragged result the size of the tensor that the model combines it with "
    "(pad_packed_sequence does so with total_length)"
)


def _spec(tensor: torch.Tensor) -> TensorSpec:
    return TensorSpec([named(size) for size in tensor.shape], tensor.dtype, tensor.device)


def keeping_sizes_open(function: Any, *arguments: Any, **options: Any) -> Any:
    """Call it with torch's Python versions of composite operators, which take symbolic sizes."""
    with tracer.enable_python_dispatcher():
        return function(*arguments, **options)


class _PlacedGuards(list[Any]):
    """torch's list of what it has assumed about sizes, which also notes the code that asked."""

    def __init__(self) -> None:
        self.places: dict[Any, str] = {}

    def append(self, guard: Any) -> None:
        self.places.setdefault(guard.expr, current_place())
        super().append(guard)


class Recorder(tracer.TorchDispatchMode):  # type: ignore[misc]
    """Sees torch's operators as a dispatch mode, and ours as the current interpreter."""

    is_recording = True

    def __init__(self, before_each_op: Callable[[], None], for_export: bool) -> None:
        super().__init__()
        self._for_export = for_export
        self._before_each_op = before_each_op
        self.inputs: list[Value] = []
        self.ran_backward = False
        self.generators: dict[int, torch.Generator] = {}
        # The real tensors that the function has used, by id.
        self.lifted: dict[int, tuple[torch.Tensor, Any]] = {}
        self.on_lift: Any = lambda tensor: None
        self._sizes = new_shape_env(duck_shape=False)
        self._guards = self._sizes.guards = _PlacedGuards()
        self.condition_places: dict[Template, str] = {}  # for the conditions of the size check
        self._fake_mode = FakeTensorMode(shape_env=self._sizes, allow_fallback_kernels=False)
        self._nodes: list[Node] = []
        self._constants: dict[Value, torch.Tensor] = {}
        self._fixed: set[Value] = set()
        self._input_sizes: list[tuple[Value, int, Any]] = []
        self._symbols: dict[Any, tuple[Value, int]] = {}
        self._lowering: list[OpDef] = []
        self._array_copies: list[torch.Tensor] = []
        self._corners: list[tuple[torch.Tensor, int]] = []  # each one's source and its version
        self._refusal: TraceError | None = None
        self._catalog = current_catalog()
        self._count = 0

    @contextmanager
    def recording(self) -> Iterator[None]:
        # For a GPU, backward would run in another thread, which has its own interpreter.
        with self, use_interpreter(self), torch.autograd.set_multithreading_enabled(False):
            yield
        if self._refusal is not None:
            raise self._refusal
        if any(version_of(each) for each in self._array_copies):
            raise TraceError(
                "the function changes a numpy array through a tensor; clone() it first"
            )
        if any(version_of(source) != version for source, version in self._corners):
            raise TraceError(
                "the function changes a buffer that it has sliced on two axes by its inputs' "
                "sizes, which an export cannot follow; clone() the buffer first"
            )

    def refuse(self, message: str) -> NoReturn:
        """Ends the capture, even if the function catches the error and goes on."""
        self._refusal = TraceError(message)
        raise self._refusal

    @contextmanager
    def unrecorded(self) -> Iterator[None]:
        with tracer.disable_dispatch_modes(), use_interpreter(None):
            yield

    def add_input(self, like: torch.Tensor, dynamic: bool, any_size: bool) -> Any:
        """A fake input. Sizes 0 and 1 stay fixed, as torch needs; `any_size` frees a first axis."""
        if like.layout != torch.strided or like.is_nested:
            raise TraceError("a traced function takes only dense tensors")
        sizes: list[Any] = list(like.shape)
        if any_size and sizes and sizes[0] < 2:
            sizes[0] = 2
        for axis, size in enumerate(sizes):
            if dynamic and size > 1:
                name = f"input{len(self.inputs)}_{axis}"
                sizes[axis] = tracer.new_input_size(self._sizes, name, size)
        fake = self._new_fake(sizes, like.dtype, like.device).requires_grad_(like.requires_grad)
        self.inputs.append(self._define(fake))
        for axis, size in enumerate(sizes):
            expression = (
                tracer.original_expression(size) if isinstance(size, torch.SymInt) else size
            )
            self._input_sizes.append((self.inputs[-1], axis, expression))
        return fake

    def add_state_input(self, like: torch.Tensor) -> Any:
        """A fake tensor of fixed shape. It becomes an input if it is passed to `program`."""
        fake = self._new_fake(like.shape, like.dtype, like.device)
        fake._first_value = self._define(fake)
        return fake

    def has_symbolic_sizes(self) -> bool:
        return any(not isinstance(size, int) for _, _, size in self._input_sizes)

    def owns(self, tensor: object) -> bool:
        return isinstance(tensor, FakeTensor) and tensor.fake_mode is self._fake_mode

    def is_input(self, tensor: torch.Tensor) -> bool:
        return self._value(tensor) in self.inputs

    def size_function(self, size: Any) -> Callable[..., int]:
        """A number or a symbolic size, as a function of the call's tensors."""
        inputs, source = list(self.inputs), Source()
        template = self._template(size, inputs)
        if len(inputs) > len(self.inputs):
            raise EagerFallback("counts a size that depends on a tensor's values")
        return source.function(source.expression(template))

    def is_used(self, tensor: torch.Tensor) -> bool:
        value = tensor._first_value  # type: ignore[attr-defined]
        return any(value in node.inputs for node in self._nodes)

    def program(
        self,
        state_inputs: Sequence[torch.Tensor],
        results: Sequence[torch.Tensor],
        *,
        differentiable: bool,
        any_size: bool,
    ) -> Program:
        """With `any_size`, a size that was 2 or more is not required to be so."""
        outputs = tuple(map(self._value, results))
        nodes = [self._size_check(any_size), *self._nodes]
        if self._for_export:
            nodes += self._checks_of_equated_sizes()
        if not differentiable:
            nodes = _without_detach(nodes, outputs)
        inputs = (*self.inputs, *(each._first_value for each in state_inputs))  # type: ignore[attr-defined]
        return Program(inputs, self._constants, frozenset(self._fixed), tuple(nodes), outputs)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace in ("prim", "profiler"):
            return func(*args, **kwargs)
        if func.namespace == NAMESPACE:
            signature, lowers = signature_of(func)
            # A backward rule may be running under the `torch.ops` interpreter, so restore ours.
            with use_interpreter(self):
                outputs = (self.apply if lowers else self.emit)(*signature.parse_call(args))
            return signature.make_result(outputs)
        if "c10d" in func.namespace:
            raise TraceError("torch.distributed cannot be traced; use sparseloom's collectives")
        if func is aten.lift_fresh.default:
            return self._fresh_constant(args[0])
        if str(func) == LSTM_LAYER:
            args = (*args[:-1], torch.is_grad_enabled())
        self.ran_backward |= tracer.is_in_backward()
        fakes, fake_keywords = tree_map_only(torch.Tensor, self._fake, (args, kwargs))
        if func.overloadpacket in _READS_VALUES:
            self.refuse(READS_A_VALUE)
        inputs: list[Value] = []
        arguments = tuple(self._template(each, inputs) for each in args)
        keywords = tuple((key, self._template(each, inputs)) for key, each in kwargs.items())
        with self._fake_mode, tracer.enable_python_dispatcher():
            result = call_operator(func, *fakes, **fake_keywords)
        if self._for_export and func is aten.slice.Tensor and self._is_corner(result, *args[1:2]):
            # As a view, `mask[:n, :n]` is contiguous for just one n, and torch would tie the graph
            # to whether the example has that one. A copy is contiguous for all.
            self._corners.append((args[0], version_of(args[0])))
            return self.add_whole(aten.slice_copy.Tensor, args, [(result.shape, result)])[0]
        if tensors_in(result) or not schema_of(func).returns:
            self._add(Aten(str(func), arguments, keywords), inputs, tensors_in(result))
        return result

    def _is_corner(self, part: torch.Tensor, axis: int = 0) -> bool:
        """Whether it is a constant, cut to symbolic sizes on this axis and the one before."""
        sizes = part.shape[axis - 1 : axis + 1] if axis > 0 else ()
        return sum(isinstance(size, torch.SymInt) for size in sizes) == 2 and any(
            fake.untyped_storage() is part.untyped_storage() for _, fake in self.lifted.values()
        )

    def add_whole(
        self, operator: Any, arguments: Sequence[Any], likes: Sequence[tuple[Any, torch.Tensor]]
    ) -> list[Any]:
        """Record a composite operator as one node. Each result has a shape, and a tensor's type.

        In a shape, None is a size that depends on tensors' values.
        """
        inputs: list[Value] = []
        templates = tuple(self._template(each, inputs) for each in arguments)
        results = [
            self._new_fake([self._size(size, {}) for size in shape], like.dtype, like.device)
            for shape, like in likes
        ]
        self._add(Aten(str(operator), templates), inputs, results)
        return results

    def apply(self, op: OpDef, inputs: Tensors) -> Tensors:
        trait = trait_of(op)
        if not trait.derives_from_lowering:
            return self.emit(op, inputs)
        self._lowering.append(op)
        try:
            if trait.backward_rule is not None and needs_gradient(op, inputs):
                return record(trait, op, inputs, trait.lower, self)
            return trait.lower(op, inputs)
        finally:
            self._lowering.pop()

    def emit(self, op: OpDef, inputs: Tensors) -> Tensors:
        trait = trait_of(op)
        if isinstance(op, Aten):
            return trait.run(op, inputs)
        if needs_gradient(op, inputs):
            return record(trait, op, inputs, self._add_op, self)
        return self._add_op(op, inputs)

    def _add_op(self, op: OpDef, inputs: Tensors) -> Tensors:
        self.ran_backward |= tracer.is_in_backward()
        with tracer.disable_dispatch_modes():
            fakes = tuple(map(self._fake, inputs))
            by_name: dict[str, Any] = {}
            outputs = []
            for spec in trait_of(op).infer_node(op, tuple(map(TensorSpec.of, fakes))):
                if spec.is_open:
                    raise TraceError(
                        f"the shape that {op} receives is unknown; give it a placeholder"
                    )
                shape = [self._size(size, by_name) for size in spec.shape]
                outputs.append(self._new_fake(shape, spec.dtype, spec.device))
            self._add(without_symbols(op), list(map(self._value, fakes)), outputs)
        return tuple(outputs)

    def _size(self, size: Any, by_name: dict[str, Any]) -> Any:
        if size is not None and not isinstance(size, str):
            return size
        unknown = tracer.new_data_dependent_size(self._sizes)
        return unknown if size is None else by_name.setdefault(size, unknown)

    def _new_fake(self, shape: Sequence[Any], dtype: torch.dtype, device: Any) -> Any:
        with tracer.disable_dispatch_modes(), self._fake_mode, tracer.enable_python_dispatcher():
            return torch.empty(shape, dtype=dtype, device=device)

    def _fake(self, tensor: torch.Tensor) -> Any:
        if self.owns(tensor):
            return tensor
        if isinstance(tensor, FakeTensor) or tensor.layout != torch.strided or tensor.is_nested:
            raise TraceError(
                "the function uses a tensor that is sparse, or left from another trace"
            )
        if id(tensor) not in self.lifted:
            with tracer.disable_dispatch_modes(), self._fake_mode:
                fake = torch.empty_strided(
                    tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
                )
            self.lifted[id(tensor)] = tensor, fake
            self._constants[self._define(fake)] = tensor
            self.on_lift(tensor)
        return self.lifted[id(tensor)][1]

    def _fresh_constant(self, tensor: torch.Tensor) -> Any:
        """A tensor made from Python's numbers. Each run gets a copy, which it may change."""
        source = self._value(tensor)
        copy = self._new_fake(tensor.shape, tensor.dtype, tensor.device)
        if self.lifted.pop(id(tensor), None):
            if tensor.untyped_storage().resizable():
                self._fixed.add(source)
            else:  # the memory of an array, which its owner may refill
                self._array_copies.append(copy)
        self._add(Aten("aten.clone.default", (("tensor", 0),)), [source], [copy])
        return copy

    def _value(self, tensor: torch.Tensor) -> Value:
        value: Value | None = getattr(self._fake(tensor), "_graph_value", None)
        if value is None:
            raise TraceError("the function made a tensor in a way that cannot be followed")
        return value

    def _define(self, fake: Any) -> Value:
        value = fake._graph_value = Value(self._count, _spec(fake))
        self._count += 1
        for axis, size in enumerate(fake.shape):
            if (
                isinstance(size, torch.SymInt)
                and (own := tracer.original_expression(size)).is_Symbol
            ):
                self._symbols.setdefault(own, (value, axis))
        return value

    def _add(self, op: OpDef, inputs: list[Value], results: Sequence[torch.Tensor]) -> None:
        self._before_each_op()
        origins = tuple(origin for origin in self._lowering if origin is not op)
        if current_catalog() is not self._catalog and _finds_table_in_store(op):
            self.refuse(
                "the function looks for a table in a store that it chose itself, which a graph "
                "cannot repeat; pass the Table, or call use_store() outside"
            )
        outputs, effects = tuple(map(self._define, results)), effects_of(op, origins)
        self._nodes.append(Node(op, tuple(inputs), outputs, effects, users_line(), origins))

    def _template(self, argument: Any, inputs: list[Value]) -> Template:
        if isinstance(argument, torch.Tensor):
            value = self._value(argument)
            is_frozen = isinstance(argument, torch.nn.Parameter) and not argument.requires_grad
            if is_frozen or (argument.requires_grad and not torch.is_grad_enabled()):
                # A differentiable replay must stop gradients here too.
                value, attached = Value(self._count, value.spec), value
                self._count += 1
                self._nodes.append(Node(DETACH, (attached,), (value,), Effects(), users_line()))
            return ("tensor", _index_in(value, inputs))
        if isinstance(argument, (list, tuple)):
            return ("list", *[self._template(item, inputs) for item in argument])
        if isinstance(argument, SYMBOLIC):
            return self._size_template(argument.node.expr, inputs)
        if isinstance(argument, torch.Generator):
            self.generators[tracer.identity_of_generator(argument)] = argument
            return ("object", ObjectReference(argument))
        return literal(argument)

    def _size_template(self, expression: Any, inputs: list[Value]) -> Template:
        def locate(symbol: Any) -> Template:
            if symbol not in self._symbols:
                raise TraceError("a size depends on tensor values in a way that cannot be followed")
            value, axis = self._symbols[symbol]
            return ("size", _index_in(value, inputs), axis)

        return template_of(expression, locate)

    def _checks_of_equated_sizes(self) -> Iterator[Node]:
        """torch takes a size that depends on values for equal to any that it is broadcast with."""
        for symbol, (value, axis) in self._symbols.items():
            if value not in self.inputs and (known := self._sizes.replace(symbol)) != symbol:
                inputs = [value]
                condition = ("eq", ("size", 0, axis), self._size_template(known, inputs))
                op = RequireSizes(condition, _EQUATED)
                yield Node(op, tuple(inputs), (), trait_of(op).effects(op), users_line())

    def _size_check(self, any_size: bool) -> Node:
        inputs, conditions, words = list(self.inputs), [], []
        for value, axis, symbol in self._input_sizes:
            own = ("size", inputs.index(value), axis)
            known = symbol if isinstance(symbol, int) else self._sizes.replace(symbol)
            if isinstance(known, int) or known != symbol:
                wanted = known if isinstance(known, int) else self._size_template(known, inputs)
                conditions.append(("eq", own, wanted))
            elif not any_size:
                conditions.append(("ge", own, 2))
        for value in self.inputs:
            sizes = [
                s if isinstance(s, int) else self._sizes.replace(s)
                for v, _, s in self._input_sizes
                if v is value
            ]
            words.append(f"[{', '.join(map(str, sizes))}]")
        guards = list(dict.fromkeys(guard.expr for guard in self._sizes.guards))
        for guard in guards:
            conditions.append(self._size_template(guard, inputs))
            self.condition_places[conditions[-1]] = self._guards.places.get(guard, "")
        unproven = [f", {each}" for each in map(self._sizes.replace, guards) if not is_true(each)]
        op = RequireSizes(("all", *conditions), f"the shapes {', '.join(words)}{''.join(unproven)}")
        return Node(op, tuple(inputs), (), trait_of(op).effects(op), users_line())


def _without_detach(nodes: list[Node], outputs: tuple[Value, ...]) -> list[Node]:
    """With autograd off, `detach` matters only if some node changes a tensor's shape in place."""
    if any(isinstance(n.op, Aten) and torch.Tag.inplace_view in n.op.operator.tags for n in nodes):
        return nodes
    same: dict[Value, Value] = {}
    kept = []
    for node in nodes:
        inputs = tuple(same.get(value, value) for value in node.inputs)
        if node.op == DETACH and node.outputs[0] not in outputs:
            same[node.outputs[0]] = inputs[0]
        else:
            kept.append(replace(node, inputs=inputs))
    return kept


def _finds_table_in_store(op: OpDef) -> bool:
    """Whether the op gives a table by name, or as None, and not by reference."""
    fields = [getattr(op, name) for name in trait_of(op).fields_with_tables(op)]
    tables = (each for field in fields for each in (field if isinstance(field, tuple) else [field]))
    return not all(str(table).startswith(REFERENCE_MARK) for table in tables)


def _index_in(value: Value, inputs: list[Value]) -> int:
    if value not in inputs:
        inputs.append(value)
    return inputs.index(value)
