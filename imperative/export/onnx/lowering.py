"""Turns a graph into an ONNX model, through each op's rule and torch's exporter.

A rule is a function of torch's tensors. One that writes its own ONNX nodes leaves a stub for the
exporter, and those nodes then take the stub's place. So no row passes through the exporter.
"""

import functools
import logging
import re
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from onnx import ModelProto, NodeProto
from onnxscript import ir

from ....core.dispatch import chosen_interpreter, use_interpreter
from ....core.errors import MissingRuleError, SparseloomError, TraceError
from ....core.op_def import OpDef
from ....core.tensor_spec import TensorSpec
from ....core.torch_private.sizes import assume
from ....core.trait import Values, op_trait, trait_of
from ....graph.ir import Node, Program
from .builder import Builder, Value
from .repairs import repaired
from .rows import LARGEST_INLINE_BYTES, Rows

OPSET, _STUBS = 18, "sparseloom"

Write = Callable[..., Sequence[Value]]  # takes the `Rows`, and then a value for each tensor
Like = tuple[Sequence[Any], torch.dtype]  # a shape and a dtype


class Lowering:
    """The interpreter while torch's exporter runs the graph."""

    is_recording = True

    def __init__(self) -> None:
        self.writers: list[Write] = []
        self.checks: list[torch.Tensor] = []
        self._lowered: list[OpDef] = []

    def apply(self, op: OpDef, inputs: Values) -> Values:
        trait = trait_of(op)
        if trait.onnx_rule is not None:
            return trait.run_for_onnx(op, inputs)
        if trait.function_rule is not None:
            return tuple(trait.function_rule(op)(*inputs))
        if trait.lowering_rule is None or op in self._lowered:
            raise _no_rule(op)
        self._lowered.append(op)
        try:
            return trait.lower(op, inputs)
        finally:
            self._lowered.pop()

    emit = apply


def _no_rule(op: OpDef, where: str = "") -> MissingRuleError:
    name = type(op).__name__
    return MissingRuleError(
        f"{where}{name} has no rule for ONNX; leave it out of the model, export without "
        f"format='onnx', or add one with op_trait({name}).as_onnx(rule)"
    )


def require_rules(program: Program) -> None:
    for node in program.nodes:
        trait = trait_of(node.op)
        if not (node.disable or trait.onnx_rule or trait.function_rule or trait.lowering_rule):
            raise _no_rule(node.op, f"at {node.source}: ")


def _current() -> Lowering:
    lowering = chosen_interpreter()
    assert isinstance(lowering, Lowering)
    return lowering


def stub(write: Write, inputs: Sequence[torch.Tensor], likes: Sequence[Like]) -> list[torch.Tensor]:
    """Tensors that `write` will compute. In a shape, None is a size that depends on values."""
    writers = _current().writers
    writers.append(write)

    def add(kind: str, own: Sequence[Like], **fields: int) -> Any:
        return torch.onnx.ops.symbolic_multi_out(
            f"{_STUBS}::{kind}",
            inputs,
            {"number": len(writers) - 1, **fields},
            dtypes=[dtype for _, dtype in own],
            shapes=[shape for shape, _ in own],
            version=1,
        )

    def unknown(output: int, axis: int) -> Any:
        size = add("Size", [((), torch.int64)], output=output, axis=axis)[0].item()
        assume(size >= 0)
        return size

    sized = [
        ([unknown(n, axis) if size is None else size for axis, size in enumerate(shape)], dtype)
        for n, (shape, dtype) in enumerate(likes)
    ]
    return list(add("Outputs", sized))


def require(check: Callable[..., Value], inputs: Sequence[torch.Tensor]) -> tuple[()]:
    """`check` is a `Write` that ends in `Builder.refuse`. Every output will wait for it."""
    _current().checks += stub(lambda *given: [check(*given)], inputs, [((), torch.int64)])
    return ()


def writes(
    op_class: type[OpDef], outputs: Callable[[Any], int] | None = None
) -> Callable[[Write], Write]:
    """Declares `write(op, rows, *values)` as an op's rule, perhaps for only its first outputs."""

    def declare(write: Write) -> Write:
        def rule(op: OpDef, *inputs: torch.Tensor) -> list[torch.Tensor]:
            specs = trait_of(op).infer_node(op, tuple(map(TensorSpec.of, inputs)))
            likes = [(each.shape, each.dtype) for each in specs[: outputs and outputs(op)]]
            return stub(functools.partial(write, op), inputs, likes)

        op_trait(op_class).as_onnx(rule)
        return write

    return declare


class _Replay(torch.nn.Module):
    def __init__(self, program: Program, lowering: Lowering) -> None:
        super().__init__()
        # In a function, since torch would look through an attribute for tensors.
        self._parts: Callable[[], tuple[Program, Lowering]] = lambda: (program, lowering)
        for value, tensor in program.constants.items():
            self.register_buffer(f"constant_{value.index}", tensor.detach())

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        program, lowering = self._parts()
        # Copies, since the model may change its arguments.
        known = dict(zip(program.inputs, map(torch.clone, inputs), strict=True))
        known |= {value: getattr(self, f"constant_{value.index}") for value in program.constants}
        with use_interpreter(lowering):
            for node in program.nodes:
                run = trait_of(node.op).run_disabled if node.disable else lowering.apply
                try:
                    results = run(node.op, tuple(known[each] for each in node.inputs))
                except MissingRuleError as error:
                    raise MissingRuleError(f"at {node.source}: {error}") from error
                except Exception as error:
                    raise _cannot(error, [node]) from error
                # A rule may leave out the last outputs, which only backward reads.
                known.update(zip(node.outputs, results, strict=False))
        return *(known[each].clone() for each in program.outputs), *lowering.checks


def _cannot(error: BaseException, nodes: Sequence[Node]) -> TraceError:
    while error.__cause__ is not None:
        error = error.__cause__
    what = f"{nodes[0].op._label()} at {nodes[0].source}" if nodes else "the model"
    cause = str(error).strip().partition("\n")[0]
    return TraceError(
        f"{what} cannot be converted to ONNX ({cause:.300}); compute it in another way, or "
        "export without format='onnx'"
    )


@contextmanager
def _quietly() -> Iterator[None]:
    names = "torch.onnx", "torch.fx.experimental.symbolic_shapes", "onnxscript", "onnx_ir"
    loggers = list(map(logging.getLogger, names))
    levels = [each.level for each in loggers]
    try:
        for each in loggers:
            each.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for each, level in zip(loggers, levels, strict=True):
            each.setLevel(level)


def _through_torch(program: Program, example: Sequence[torch.Tensor], lowering: Lowering) -> Any:
    # torch would take a size of 0 or 1 for fixed. It reads no values.
    inputs = tuple(e.new_empty([max(len(e), 2), *e.shape[1:]] if e.ndim else []) for e in example)
    free = tuple(
        {axis: torch.export.Dim.AUTO for axis, size in enumerate(each.shape) if size > 1}
        for each in inputs
    )
    try:
        with _quietly(), torch.inference_mode(False), torch.no_grad():
            replay = _Replay(program, lowering).eval()
            traced = torch.export.export(replay, inputs, dynamic_shapes=(free,), strict=False)
            done: Any = torch.onnx.export(traced, dynamo=True, opset_version=OPSET, verbose=False)
    except SparseloomError:
        raise
    except Exception as error:
        text = "".join(traceback.format_exception(error))
        # torch names the operator that failed, perhaps as its `prims` namesake.
        named = {f"aten.{name}" for name in re.findall(r"target=torch\.ops\.\w+\.(\w+)", text)}
        blamed = [node for node in program.nodes if node.op._label().rpartition(".")[0] in named]
        raise _cannot(error, blamed) from error
    if done.exported_program.graph_signature.buffers_to_mutate:
        raise TraceError(
            "the model changes a buffer on each call, which an ONNX model cannot; do that only "
            "while self.training"
        )
    return done.model


def lower(program: Program, example: Sequence[torch.Tensor], rows: Rows) -> ModelProto:
    """The model's own outputs are followed by its checks. The nodes are left in the builder."""
    g, lowering = rows.g, Lowering()
    converted = _through_torch(program, example, lowering)
    for name, value in converted.graph.initializers.items():
        if (tensor := value.const_value).nbytes > LARGEST_INLINE_BYTES:
            where = rows.file_name, rows.append(tensor.tobytes()), tensor.nbytes
            value.const_value = ir.ExternalTensor(
                *where, tensor.dtype, shape=tensor.shape, name=name
            )
    model: ModelProto = ir.serde.serialize_model(converted)
    known = _typed_values(g, model)

    written: dict[int, Sequence[Value]] = {}
    for node in model.graph.node:
        inputs = [known.get(name) or Value(g, name) for name in node.input]
        if node.domain == _STUBS:
            fields = {each.name: each.i for each in node.attribute}
            if (number := fields["number"]) not in written:
                written[number] = lowering.writers[number](rows, *inputs)
            results = written[number]
            if node.op_type == "Size":
                results = [results[fields["output"]].size(fields["axis"]).reshape()]
        elif (result := repaired(g, node, inputs)) is not None:
            results = [result]
        else:
            g.nodes.append(_without_notes(node))
            continue
        for result, name in zip(results, node.output, strict=True):
            if name:
                g.rename(result, name)
    imports = [each for each in model.opset_import if not each.domain]
    model.ClearField("opset_import")
    model.opset_import.extend(imports)
    return model


def _typed_values(g: Builder, model: ModelProto) -> dict[str, Value]:
    graph = model.graph
    known = {e.name: Value(g, e.name, tuple(e.dims), e.data_type) for e in graph.initializer}
    for each in (*graph.input, *graph.value_info, *graph.output):
        kind = each.type.tensor_type
        shape = tuple(
            size.dim_value if size.HasField("dim_value") else size.dim_param or g.fresh().name
            for size in kind.shape.dim
        )
        known[each.name] = Value(g, each.name, shape, kind.elem_type)
    return known


def _without_notes(node: NodeProto) -> NodeProto:
    """torch notes stack traces, which have local paths."""
    node.ClearField("metadata_props")
    node.ClearField("doc_string")
    for attribute in node.attribute:
        for inner in attribute.g.node:
            _without_notes(inner)
    return node
