"""torch's own operators. Its exporter takes most as they are; the others are rewritten here."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.functional import gelu, layer_norm, linear

from .....core.trait import op_trait
from .....ops.aten.arguments import SIZE_OPERATIONS, Source, Template
from .....ops.aten.op import Aten, tensors_in
from .recurrent import RECURRENT

Tensor = torch.Tensor

# Python's own would fix a symbolic size at the example's.
_ON_SYMBOLS: dict[str, Callable[..., Any]] = {
    **SIZE_OPERATIONS,
    "max": lambda *sizes: functools.reduce(torch.sym_max, sizes),
    "min": lambda *sizes: functools.reduce(torch.sym_min, sizes),
    "all": lambda *conditions: functools.reduce(operator.and_, conditions, True),
    "any": lambda *conditions: functools.reduce(operator.or_, conditions, False),
    "pow": lambda base, power: torch.sym_float(base) ** power,
    "not_": torch.sym_not,
    "to_int": torch.sym_int,
    "to_float": torch.sym_float,
    "list": lambda *items: list(items),
}


def evaluate(template: Template, inputs: Sequence[Tensor]) -> Any:
    if isinstance(template, tuple) and template[0] in _ON_SYMBOLS:
        return _ON_SYMBOLS[template[0]](*(evaluate(each, inputs) for each in template[1:]))
    source = Source()
    return source.function(source.expression(template))(*inputs)


def _safe_softmax(scores: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """A query that may attend to nothing gets zeros."""
    is_blind = scores.amax(dim % scores.ndim, keepdim=True) == -math.inf
    return scores.softmax(dim, dtype).masked_fill(is_blind, 0.0)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float = 0.0,
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    if query.shape[1] != key.shape[1]:  # several heads share their keys
        key, value = (e.repeat_interleave(query.shape[1] // e.shape[1], 1) for e in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        asking, asked = (torch.arange(size, device=key.device) for size in scores.shape[-2:])
        scores = scores.masked_fill(asking[:, None] < asked, -math.inf)
    return _safe_softmax(scores if attn_mask is None else scores + attn_mask, -1) @ value


def _multi_head(query: Tensor, key: Tensor, value: Tensor, dim: int, heads: int, *rest: Any) -> Any:
    weight, bias, out_weight, out_bias, *options = rest
    mask, gives_weights, averages, mask_type = options + [None, True, True, None][len(options) :]
    query, key, value = (
        linear(*each).unflatten(2, (heads, dim // heads)).transpose(1, 2)
        for each in zip((query, key, value), weight.chunk(3), bias.chunk(3), strict=True)
    )
    scores = query @ key.mT * (dim // heads) ** -0.5
    if mask is not None:
        mask = mask[:, None, None] if mask.ndim == 2 and mask_type == 1 else mask
        scores = scores.masked_fill(mask.bool(), -math.inf)
    weights = scores.softmax(3)
    result = linear((weights @ value).transpose(1, 2).flatten(2), out_weight, out_bias)
    return result, (weights.mean(1) if averages else weights) if gives_weights else None


def _encoder_layer(x: Tensor, dim: int, heads: int, *rest: Any) -> Tensor:
    (uses_gelu, norms_first, eps), (mask, mask_type) = rest[4:7], (*rest[15:], None, None)[:2]

    def attend(x: Tensor) -> Any:
        return _multi_head(x, x, x, dim, heads, *rest[:4], mask, False, False, mask_type)[0]

    def feed(x: Tensor) -> Tensor:
        return linear((gelu if uses_gelu else torch.relu)(linear(x, *rest[11:13])), *rest[13:15])

    for block, (weight, bias) in ((attend, rest[7:9]), (feed, rest[9:11])):
        norm = functools.partial(layer_norm, normalized_shape=[dim], weight=weight, bias=bias)
        x = x + block(norm(x, eps=eps)) if norms_first else norm(x + block(x), eps=eps)
    return x


_REWRITTEN: dict[str, Callable[..., Any]] = {
    # A rewritten operator may give other strides.
    "aten.view.default": torch.reshape,
    "aten._unsafe_view.default": torch.reshape,
    "aten._safe_softmax.default": _safe_softmax,
    "aten._scaled_dot_product_flash_attention_for_cpu.default": _attention,
    "aten._native_multi_head_attention.default": _multi_head,
    "aten._transformer_encoder_layer_fwd.default": _encoder_layer,
    **RECURRENT,
}


def _rule(op: Aten, *inputs: Tensor) -> tuple[Tensor, ...]:
    arguments = [evaluate(each, inputs) for each in op.arguments]
    keywords = {name: evaluate(each, inputs) for name, each in op.keywords}
    return tensors_in(_REWRITTEN.get(op.name, op.operator)(*arguments, **keywords))


op_trait(Aten).as_onnx(_rule)
