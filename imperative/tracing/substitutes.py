"""What an export records in place of library code that ties a graph to sizes, values or FBGEMM.

Each substitute takes the original function and then its arguments.
"""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ...core.torch_private.tracer import CAUSAL_MASK_CHECK, PADDING_MASK_CHECK
from ..nn import embedding_dict
from ..nn.inputs import offsets_from
from .recorder import Recorder
from .recurrent import recurrent_substitutes
from .stand_in import StandIn


def substitutes_for_export(recorder: Recorder) -> Iterator[tuple[Any, str, Callable[..., Any]]]:
    """Each function's owner, its name and its substitute."""
    yield from recurrent_substitutes(recorder)
    yield torch.nn.TransformerEncoder, "forward", _encode
    yield *PADDING_MASK_CHECK, lambda *_: False
    # The mask is applied either way. Knowing that it is causal only allows a faster kernel.
    yield *CAUSAL_MASK_CHECK, lambda _, mask, is_causal=None, size=None: is_causal is True
    yield embedding_dict, "as_nested", lambda _, *parts: _Jagged(recorder, *parts[:2])
    yield torch.nested, "to_padded_tensor", _to_padded_tensor
    if "fbgemm_gpu" in sys.modules:
        yield torch.ops.fbgemm, "asynchronous_complete_cumsum", _offsets
        yield torch.ops.fbgemm, "jagged_to_padded_dense", _padded


def _encode(
    original: Any,
    encoder: torch.nn.TransformerEncoder,
    src: torch.Tensor,
    mask: torch.Tensor | None = None,
    src_key_padding_mask: torch.Tensor | None = None,
    is_causal: bool | None = None,
) -> Any:
    """Where torch would drop the padding by nesting the batch, give its result without nesting.

    It nests only if all padding is at the ends, and then has zeros there before the last norm.
    """
    may_nest = (
        torch.backends.mha.get_fastpath_enabled()
        and getattr(encoder, "use_nested_tensor", False)
        and not (encoder.layers[0].training or torch.is_grad_enabled())
        and not (torch.is_autocast_enabled() or torch.overrides.has_torch_function((src,)))
    )
    if not may_nest or src.ndim != 3 or mask is not None or src_key_padding_mask is None:
        return original(encoder, src, mask, src_key_padding_mask, is_causal)
    padding = src_key_padding_mask != 0
    dropped = torch.arange(src.shape[1], device=src.device) >= (~padding).sum(1, keepdim=True)
    if getattr(encoder, "mask_check", True):
        dropped = dropped & (dropped == padding).all()
    else:
        src_key_padding_mask = dropped
    for layer in encoder.layers:
        src = layer(src, src_key_padding_mask=src_key_padding_mask, is_causal=is_causal is True)
    src = src.masked_fill(dropped[:, :, None], 0)
    return src if encoder.norm is None else encoder.norm(src)


class _Jagged(StandIn):
    """The jagged nested tensor that an unpooled feature gives for ragged ids."""

    refusal = (
        "an export cannot hold the jagged nested tensor of an unpooled Feature; take only its "
        "values(), offsets() or to_padded_tensor(padding, (batch, length, dim)), or pad the ids "
        "to [batch, length]"
    )
    is_nested = True

    def __init__(self, recorder: Recorder, values: torch.Tensor, offsets: torch.Tensor) -> None:
        super().__init__(recorder)
        self._values, self._offsets = values, offsets

    def values(self) -> torch.Tensor:
        return self._values

    def offsets(self) -> torch.Tensor:
        return self._offsets

    def size(self, axis: int | None = None) -> int:
        if axis not in (0, 2, -1):
            self.refuse()
        return self._values.shape[1] if axis else self._offsets.shape[0] - 1

    def to_padded_tensor(self, padding: float, output_size: Any = None) -> torch.Tensor:
        # Without a size, torch's length depends on what it happens to have cached.
        if output_size is None:
            self.refuse()
        return _pad(self._values, self._offsets, output_size[1], padding)


def _to_padded_tensor(original: Any, input: Any, *arguments: Any, **options: Any) -> Any:
    return input.to_padded_tensor(*arguments, **options)


def _offsets(original: Any, lengths: torch.Tensor) -> Any:
    return offsets_from(lengths).to(lengths.dtype) if lengths.ndim == 1 else original(lengths)


def _padded(
    original: Any,
    values: torch.Tensor,
    offsets: list[torch.Tensor],
    max_lengths: list[int],
    padding_value: float = 0.0,
) -> Any:
    if len(offsets) != 1:
        return original(values, offsets, max_lengths, padding_value)
    return _pad(values, offsets[0].long(), max_lengths[0], padding_value)


def _pad(values: torch.Tensor, bounds: torch.Tensor, length: int, padding: float) -> torch.Tensor:
    places = bounds[:-1, None] + torch.arange(length, device=bounds.device)
    filled = torch.cat([values.new_full((1, *values.shape[1:]), padding), values])
    return filled[torch.where(places < bounds[1:, None], places + 1, 0)]
