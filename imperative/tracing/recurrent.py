"""Recurrent layers and packed sequences in an export: one node each, for any batch and length.

torch would unroll a layer for the example's length, and read a packed batch's sizes in Python.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.utils.rnn import pad_packed_sequence

from ...core.torch_private.tracer import PACK, UNPACK, rnn_functions
from .recorder import Recorder, keeping_sizes_open
from .stand_in import StandIn

_KINDS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_READS_BATCH_SIZES = (
    "an export cannot read, make or return the batch_sizes of a packed sequence; pack with "
    "pack_padded_sequence, and pass the result only to nn.GRU, nn.LSTM, nn.RNN and "
    "pad_packed_sequence"
)


def recurrent_substitutes(recorder: Recorder) -> Iterator[tuple[Any, str, Callable[..., Any]]]:
    for name in _KINDS:
        yield rnn_functions, name, functools.partial(_layer, recorder, name)
        yield rnn_functions, f"{name}_cell", functools.partial(_cell, recorder, f"{name}_cell")
    yield rnn_functions, PACK, functools.partial(_pack, recorder)
    yield rnn_functions, UNPACK, functools.partial(_unpack, recorder)
    yield torch.nn.RNNBase, "get_expected_hidden_size", _state_size
    yield torch.nn.LSTM, "get_expected_cell_size", _state_size
    yield torch.nn.RNNBase, "check_hidden_size", functools.partial(_check_state, recorder)


class _Longest:
    """The longest sequence's length. The graph compares it with a `total_length` when it runs."""

    def __gt__(self, total_length: Any) -> bool:
        return False


class _BatchSizes(StandIn):
    """A packed sequence's `batch_sizes`, which answers only what torch's layers ask."""

    refusal = _READS_BATCH_SIZES
    device = torch.device("cpu")

    def __init__(self, recorder: Recorder, tensor: torch.Tensor, rows: int) -> None:
        super().__init__(recorder)
        self.tensor, self.rows = tensor, rows

    def __getitem__(self, step: Any) -> int:
        return self.rows if type(step) is int and step == 0 else self.refuse()

    def size(self, axis: int | None = None) -> _Longest:
        caller = sys._getframe(1).f_code
        return _Longest() if caller is pad_packed_sequence.__code__ else self.refuse()


def _pack(
    recorder: Recorder, original: Any, padded: torch.Tensor, lengths: Any, is_batch_first: bool
) -> Any:
    rows = padded.shape[0 if is_batch_first else 1]
    data, batch_sizes = recorder.add_whole(
        getattr(torch.ops.aten, PACK).default,
        (padded, lengths, is_batch_first),
        [((None, *padded.shape[2:]), padded), ((None,), lengths)],
    )
    return data, _BatchSizes(recorder, batch_sizes, rows)


def _unpack(
    recorder: Recorder,
    original: Any,
    data: torch.Tensor,
    sizes: Any,
    is_batch_first: bool,
    padding: float,
    length: Any,
) -> Any:
    if not isinstance(sizes, _BatchSizes):
        recorder.refuse(_READS_BATCH_SIZES)
    if isinstance(length, _Longest):
        length = sizes.tensor.shape[0]
    # Time comes first in the node, because only then is the kernel's output contiguous.
    padded, lengths = recorder.add_whole(
        getattr(torch.ops.aten, UNPACK).default,
        (data, sizes.tensor, False, padding, length),
        [((length, sizes.rows, *data.shape[1:]), data), ((sizes.rows,), sizes.tensor)],
    )
    return padded.transpose(0, 1) if is_batch_first else padded, lengths


def _state_size(original: Any, layer: Any, sequence: torch.Tensor, sizes: Any) -> Any:
    if not isinstance(sizes, _BatchSizes):
        return original(layer, sequence, sizes)
    layers, _, width = original(layer, sequence, [0])
    return layers, sizes.rows, width


def _check_state(recorder: Recorder, original: Any, layer: Any, state: Any, *rest: Any) -> None:
    if recorder.is_input(state):
        recorder.refuse(
            "an export takes each argument's first axis for the batch, and this initial state has "
            "its layers there; take it as [batch, layers, size], and transpose it in the model"
        )
    original(layer, state, *rest)


def _layer(recorder: Recorder, name: str, original: Any, sequence: torch.Tensor, *rest: Any) -> Any:
    if torch.is_autocast_enabled(sequence.device.type):
        recorder.refuse(_under_autocast(sequence))
    operator = getattr(torch.ops.aten, name)
    if sequence.ndim == 2:
        sizes, state, *settings, is_bidirectional = rest
        if not isinstance(sizes, _BatchSizes):
            recorder.refuse(_READS_BATCH_SIZES)
        operator, steps, is_batch_first = operator.data, sequence, False
        arguments = (steps, sizes.tensor, state, *settings, is_bidirectional)
    else:
        state, *settings, is_bidirectional, is_batch_first = rest
        # Time comes first in the node, because only then is the kernel's output contiguous.
        operator, steps = operator.input, sequence.transpose(0, 1) if is_batch_first else sequence
        arguments = (steps, state, *settings, is_bidirectional, False)
    states = list(state) if name == "lstm" else [state]
    shape = (*steps.shape[:-1], states[0].shape[2] * (1 + is_bidirectional))
    output, *last = recorder.add_whole(
        operator, arguments, [(shape, steps), *((each.shape, each) for each in states)]
    )
    return output.transpose(0, 1) if is_batch_first else output, *last


def _under_autocast(sequence: torch.Tensor) -> str:
    return (
        "an export cannot hold a recurrent layer under autocast, which casts between its steps; "
        f"run the layer in torch.autocast({sequence.device.type!r}, enabled=False), on an input "
        "of its own dtype"
    )


def _cell(
    recorder: Recorder, name: str, original: Any, step: torch.Tensor, state: Any, *rest: Any
) -> Any:
    if torch.is_autocast_enabled(step.device.type):
        return keeping_sizes_open(original, step, state, *rest)
    states = list(state) if name == "lstm_cell" else [state]
    operator = getattr(torch.ops.aten, name).default
    found = recorder.add_whole(operator, (step, state, *rest), [(e.shape, e) for e in states])
    return tuple(found) if name == "lstm_cell" else found[0]
