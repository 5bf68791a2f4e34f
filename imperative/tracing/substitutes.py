"""What an export records in place of library code that ties a graph to sizes, values or FBGEMM.

Each substitute takes the original function and then its arguments.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ...core.torch_private.tracer import CAUSAL_MASK_CHECK, PADDING_MASK_CHECK, rnn_functions
from ..nn.inputs import offsets_from
from .recorder import Recorder, keeping_sizes_open

_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_PACKS = (
    "an export cannot pack sequences; run the layer on the padded batch, and take each sequence's "
    "last output by its length"
)


def substitutes_for_export(recorder: Recorder) -> Iterator[tuple[Any, str, Callable[..., Any]]]:
    """Each function's owner, its name and its substitute."""
    for name in _RECURRENT:
        yield rnn_functions, name, functools.partial(_recurrent, recorder, name)
        yield rnn_functions, f"{name}_cell", functools.partial(_cell, recorder, f"{name}_cell")
    yield torch.nn.utils.rnn.PackedSequence, "__new__", lambda *_, **__: recorder.refuse(_PACKS)
    yield torch.nn.TransformerEncoder, "forward", _encode
    yield *PADDING_MASK_CHECK, lambda *_: False
    # The mask is applied either way. Knowing that it is causal only allows a faster kernel.
    yield *CAUSAL_MASK_CHECK, lambda _, mask, is_causal=None, size=None: is_causal is True
    if "fbgemm_gpu" in sys.modules:
        yield torch.ops.fbgemm, "asynchronous_complete_cumsum", _offsets
        yield torch.ops.fbgemm, "jagged_to_padded_dense", _padded


def _recurrent(
    recorder: Recorder, name: str, original: Any, sequence: torch.Tensor, state: Any, *rest: Any
) -> Any:
    """One node for the whole layer. torch would unroll it, for one length and one batch size."""
    if torch.is_autocast_enabled(sequence.device.type):  # which casts between the steps' kernels
        return keeping_sizes_open(original, sequence, state, *rest)
    *settings, is_bidirectional, is_batch_first = rest
    states = list(state) if name == "lstm" else [state]
    # Time comes first in the node, because only then is the kernel's output contiguous.
    steps = sequence.transpose(0, 1) if is_batch_first else sequence
    shape = (*steps.shape[:2], states[0].shape[2] * (1 + is_bidirectional))
    output, *last = recorder.add_whole(
        getattr(torch.ops.aten, name).input,
        (steps, state, *settings, is_bidirectional, False),
        [(shape, steps), *((each.shape, each) for each in states)],
    )
    return output.transpose(0, 1) if is_batch_first else output, *last


def _cell(
    recorder: Recorder, name: str, original: Any, step: torch.Tensor, state: Any, *rest: Any
) -> Any:
    if torch.is_autocast_enabled(step.device.type):
        return keeping_sizes_open(original, step, state, *rest)
    states = list(state) if name == "lstm_cell" else [state]
    operator = getattr(torch.ops.aten, name).default
    found = recorder.add_whole(operator, (step, state, *rest), [(e.shape, e) for e in states])
    return tuple(found) if name == "lstm_cell" else found[0]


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
    bounds = offsets[0].long()
    places = bounds[:-1, None] + torch.arange(max_lengths[0], device=bounds.device)
    filled = torch.cat([values.new_full((1, *values.shape[1:]), padding_value), values])
    return filled[torch.where(places < bounds[1:, None], places + 1, 0)]
