"""`Aten`: any of torch's own operators, as a node."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ...core.effects import Effects
from ...core.errors import InvalidArgumentError
from ...core.op_def import OpDef
from ...core.tensor_spec import Size, TensorSpec
from ...core.torch_private.fake_tensors import FakeTensorMode
from ...core.torch_private.operators import OpOverload, kernel_of, schema_of
from ...core.trait import op_trait
from ..support.effects import MEMORY, ORDER, RANDOM
from .arguments import Source, Template

# These change running statistics, though their schemas do not say so.
_WRITE_UNDECLARED = {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm", "instance_norm"}
LSTM_LAYER = "aten.mkldnn_rnn_layer.default"
# Their last argument says which gradients are wanted. The kernel and its fake version disagree on
# which of the others they give.
_MASKED = {"aten.native_batch_norm_backward.default", "aten.convolution_backward.default"}
_ATTENTION = "aten._scaled_dot_product_flash_attention_for_cpu.default"
_ATTENTION_BACKWARD = "aten._scaled_dot_product_flash_attention_for_cpu_backward.default"
_MULTI_HEAD = "aten._native_multi_head_attention.default"
_BATCH_NORMS = ("aten.native_batch_norm.default", "aten.cudnn_batch_norm.default")
_ENCODER_LAYER = "aten._transformer_encoder_layer_fwd.default"
# The two values tried for every symbolic size. They have many divisors, for views and splits.
_PROBE_SIZES = (720, 5040)


class Aten(OpDef):
    """Calls `torch.ops.<name>`, such as "aten.add.Tensor". `arguments.py` describes the arguments.

    Gives every tensor that the operator returns, in order.
    """

    name: str
    arguments: tuple[Template, ...] = ()
    keywords: tuple[tuple[str, Template], ...] = ()

    def _label(self) -> str:
        return self.name

    @property
    def operator(self) -> Any:
        return _operator(self.name)

    @property
    def schema(self) -> Any:
        return schema_of(self.operator)

    @property
    def is_view(self) -> bool:
        """Whether an output may share memory with an input."""
        return "unsafe_" in self.name or any(each.alias_info for each in self.schema.returns)


@functools.cache
def _operator(name: str) -> Any:
    parts = name.split(".") if isinstance(name, str) else []
    if len(parts) == 3 and all(part.isidentifier() for part in parts):
        packet = getattr(getattr(torch.ops, parts[0], None), parts[1], None)
        operator = getattr(packet, parts[2], None)
        if isinstance(operator, OpOverload):
            return operator
    raise InvalidArgumentError(
        f"torch has no operator {name!r:.100}; name one like 'aten.add.Tensor'"
    )


def tensors_in(result: Any) -> tuple[torch.Tensor, ...]:
    if isinstance(result, (tuple, list)):
        return tuple(tensor for item in result for tensor in tensors_in(item))
    return (result,) if isinstance(result, torch.Tensor) else ()


def call_operator(operator: Any, *arguments: Any, **keywords: Any) -> Any:
    """Call an operator so that it gives the same outputs for fake tensors as for real ones."""
    if str(operator) == _ENCODER_LAYER:  # torch 2.11 has no fake version of it
        return arguments[0].new_empty(arguments[0].shape)
    result = operator(*arguments, **keywords)
    if str(operator) == _MULTI_HEAD and not _weights_options(arguments)[0]:
        return result[0], None
    if str(operator) not in _MASKED:
        return result
    return tuple(
        each if wanted else None for each, wanted in zip(result, arguments[-1], strict=True)
    )


def _lstm_layer(*arguments: Any) -> list[torch.Tensor]:
    """The kernel makes the workspace that its backward needs only in grad mode, which is off while
    a graph runs its own backward pass. The last argument, which the kernel ignores, asks for it."""
    sequence, hidden, cell = arguments[0], *arguments[5:7]
    no_workspace = torch.empty(0, dtype=torch.uint8)
    if not sequence.numel():  # the kernel would divide by zero, and end the process
        output = sequence.new_empty(*sequence.shape[:2], hidden.shape[-1])
        return [output, hidden.clone(), cell.clone(), no_workspace]
    if not torch.is_grad_enabled():
        arguments = tuple(each.detach() if torch.is_tensor(each) else each for each in arguments)
    with torch.set_grad_enabled(torch.is_grad_enabled() or arguments[-1]):
        *results, workspace = _operator(LSTM_LAYER)(*arguments)
    return [*results, no_workspace if workspace is None else workspace]


def _attention(*arguments: Any, **options: Any) -> Any:
    """This kernel would divide by zero on empty tensors. Attending to no keys gives zeros."""
    query, key = arguments[:2]
    if query.numel() and key.numel():
        return _operator(_ATTENTION)(*arguments, **options)
    log_sums = query.new_zeros(query.shape[:-1], dtype=torch.result_type(query, torch.empty(1)))
    return torch.zeros_like(query), log_sums


def _attention_backward(*arguments: Any, **options: Any) -> Any:
    query, key, value = arguments[1:4]
    if query.numel() and key.numel():
        return _operator(_ATTENTION_BACKWARD)(*arguments, **options)
    return [torch.zeros_like(each) for each in (query, key, value)]


def _batch_norm(name: str, x: torch.Tensor, *arguments: Any) -> Any:
    """CUDA's kernels fail on an empty batch, which torch's own layers never pass them."""
    is_training = arguments[4]
    if x.numel() or is_training:
        return _operator(name)(x, *arguments)
    _, *statistics = _operator(name)(x.new_zeros([size or 1 for size in x.shape]), *arguments)
    return torch.empty_like(x), *statistics


def _weights_options(arguments: tuple[Any, ...]) -> tuple[bool, ...]:
    """Whether multi-head attention gives its weights, and whether as the mean over the heads."""
    return (*arguments[10:12], True, True)[:2]


def _multi_head(*arguments: Any) -> Any:
    """This kernel leaves out the weights of an empty batch, and a node always gives them."""
    output, weights = _operator(_MULTI_HEAD)(*arguments)
    is_wanted, is_averaged = _weights_options(arguments)
    if is_wanted and weights is None:
        query, key, _, _, heads = arguments[:5]
        per_head = [] if is_averaged else [heads]
        weights = query.new_empty(len(query), *per_head, query.shape[1], key.shape[1])
    return output, weights


_WRAPPED_KERNELS: dict[str, Callable[..., Any]] = {
    _MULTI_HEAD: _multi_head,
    LSTM_LAYER: _lstm_layer,
    _ATTENTION: _attention,
    _ATTENTION_BACKWARD: _attention_backward,
    **{name: functools.partial(_batch_norm, name) for name in _BATCH_NORMS},
}


def _prepare(op: Aten, function: Callable[..., Any] | None = None) -> Callable[..., Any]:
    source, operator = Source(), op.operator
    arguments = list(map(source.expression, op.arguments))
    if op.keywords:
        pairs = (
            f"{source.name(str(key))}: {source.expression(value)}" for key, value in op.keywords
        )
        arguments.append(f"**{{{', '.join(pairs)}}}")
    kernel = _WRAPPED_KERNELS.get(op.name, kernel_of(operator))
    if op.name in _MASKED:
        function = functools.partial(call_operator, operator)
    call = f"{source.name(function or kernel)}({', '.join(arguments)})"
    gives_one = [type(each.type) for each in op.schema.returns] == [torch.TensorType]
    return source.function(f"({call},)" if gives_one else f"{source.name(tensors_in)}({call})")


def _infer(op: Aten, *specs: TensorSpec) -> list[TensorSpec]:
    """Runs it on fake tensors, twice, to see which sizes follow the symbolic ones."""
    runs = []
    for probe in _PROBE_SIZES:
        with FakeTensorMode():
            shapes = [[s if isinstance(s, int) else probe for s in spec.shape] for spec in specs]
            fakes = [
                torch.empty(shape, dtype=spec.dtype, device=spec.device)
                for shape, spec in zip(shapes, specs, strict=True)
            ]
            try:
                runs.append(_prepare(op, op.operator)(*fakes))
            except (RuntimeError, IndexError, TypeError) as error:
                raise InvalidArgumentError(
                    f"{op.name} cannot take ({', '.join(map(str, specs))}): {error}"
                ) from error
    symbols = {size for spec in specs for size in spec.shape if not isinstance(size, int)}
    only: Size = symbols.pop() if len(symbols) == 1 else None

    def size_of(*sizes: int) -> Size:
        return sizes[0] if sizes[0] == sizes[1] else only if sizes == _PROBE_SIZES else None

    return [
        TensorSpec(list(map(size_of, first.shape, second.shape)), first.dtype, first.device)
        for first, second in zip(*runs, strict=True)
    ]


def _effects(op: Aten) -> Effects:
    namespace, name, _ = op.name.split(".")
    writes = [MEMORY] * (op.schema.is_mutable or name in _WRITE_UNDECLARED)
    writes += [RANDOM] * (torch.Tag.nondeterministic_seeded in op.operator.tags)
    # Assertions give nothing, and what another library's operator does is unknown.
    writes += [ORDER] * (not op.schema.returns or namespace != "aten")
    return Effects(writes=writes)


op_trait(Aten).as_torch_function(_prepare).infer_output_attrs(_infer).effects(_effects).fallback()
