"""Recurrent layers and packed sequences, at any length. torch's exporter would unroll them.

Each layer is a `Scan`, since ONNX's own recurrent ops have no projection.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.functional import linear

from ..builder import BOOL, INT64, Builder, Value
from ..lowering import stub
from ..rows import Rows

Tensor = torch.Tensor


def _step(g: Builder, kind: str, x: Value, own: Value, state: Sequence[Value]) -> list[Value]:
    """`x` and `own` are the input's and the state's shares of the gates."""
    if kind == "lstm":
        enter, forget, new, leave = g.several("Split", 4, x + own, axis=1, num_outputs=4)
        cell = g.Sigmoid(forget) * state[1] + g.Sigmoid(enter) * g.Tanh(new)
        return [g.Sigmoid(leave) * g.Tanh(cell), cell]
    if kind == "gru":
        a, b = (g.several("Split", 3, each, axis=1, num_outputs=3) for each in (x, own))
        new = g.Tanh(a[2] + g.Sigmoid(a[0] + b[0]) * b[2])
        return [new + g.Sigmoid(a[1] + b[1]) * (state[0] - new)]
    return [g.node("Tanh" if kind == "rnn_tanh" else "Relu", x + own)]


def _scan(
    kind: str, x: Tensor, used: Tensor, first: list[Tensor], weights: list[Any], backwards: bool
) -> list[Tensor]:
    """One direction of one layer: its last state, and then its output at each step."""
    for_input, for_state, input_bias, state_bias, *projection = weights
    state_bias = for_state.new_zeros(len(for_state)) if state_bias is None else state_bias

    def write(
        rows: Rows, gates: Value, used: Value, matrix: Value, bias: Value, *more: Value
    ) -> Any:
        g, count = rows.g, len(first)

        def body(*given: Value) -> list[Value]:
            *state, x, is_used = given
            new = _step(g, kind, x, g.MatMul(state[0], matrix) + bias, state)
            new[0] = g.MatMul(new[0], more[count]) if more[count:] else new[0]
            kept = [g.Where(is_used, *pair) for pair in zip(new, state, strict=True)]
            return [*kept, kept[0]]

        types = [gates.dtype] * (count + 1)
        return g.several(
            "Scan",
            count + 1,
            *more[:count],
            gates,
            used,
            body=g.subgraph(body, [*types, BOOL], types),
            num_scan_inputs=2,
            scan_input_directions=[int(backwards)] * 2,
            scan_output_directions=[int(backwards)],
        )

    inputs = [linear(x, for_input, input_bias), used, for_state.T, state_bias, *first]
    shapes = [*(each.shape for each in first), (x.shape[0], *first[0].shape)]
    return stub(write, inputs + [e.T for e in projection], [(e, x.dtype) for e in shapes])


def _layers(kind: str, x: Tensor, used: Tensor, state: Any, weights: list[Any], *rest: Any) -> Any:
    """`x` is [steps, batch, size], and `used` [steps, batch, 1]."""
    has_biases, layers, _, _, is_bidirectional = rest[:5]
    states, ways, last = state if kind == "lstm" else [state], 1 + is_bidirectional, []
    size = len(weights) // (layers * ways)
    for layer in range(layers):
        outputs = []
        for number in range(layer * ways, (layer + 1) * ways):
            own = weights[number * size :][:size]
            own = own if has_biases else [*own[:2], None, None, *own[2:]]
            first = [each[number] for each in states]
            *ends, output = _scan(kind, x, used, first, own, number % ways == 1)
            last.append(ends)
            outputs.append(output)
        x = torch.cat(outputs, 2)
    return x, *map(torch.stack, zip(*last, strict=True))


def _padded_layers(kind: str, x: Tensor, *rest: Any) -> Any:
    """A capture always puts time first."""
    return _layers(kind, x, x.new_ones(*x.shape[:2], 1, dtype=torch.bool), *rest)


def _used(g: Builder, sizes: Value, batch: Value) -> Value:
    """[steps, batch], from a packed sequence's `batch_sizes`."""
    return g.range(batch) < sizes.unsqueeze(1)


def _spread(g: Builder, data: Value, used: Value, padding: Value) -> Value:
    """Packed data in its places, among the padding."""
    padded = g.Expand(padding, g.join([g.Shape(used), g.Shape(data, start=1)]))
    return g.ScatterND(padded, g.Transpose(g.NonZero(used)), data)


def _packed(g: Builder, padded: Value, used: Value) -> Value:
    return g.GatherND(padded, g.Transpose(g.NonZero(used)))


def _packed_layers(kind: str, data: Tensor, sizes: Tensor, state: Any, *rest: Any) -> Any:
    batch = (state[0] if kind == "lstm" else state).shape[1]
    used = torch.arange(batch, device=data.device) < sizes.to(data.device)[:, None]
    (padded,) = stub(
        lambda rows, *given: [_spread(rows.g, *given)],
        [data, used, data.new_zeros(())],
        [((*used.shape, data.shape[1]), data.dtype)],
    )
    output, *last = _layers(kind, padded, used[..., None], state, *rest)
    like = (data.shape[0], output.shape[2]), data.dtype
    return *stub(lambda rows, *given: [_packed(rows.g, *given)], [output, used], [like]), *last


def _pack(padded: Tensor, lengths: Tensor, is_batch_first: bool) -> list[Tensor]:
    def write(rows: Rows, padded: Value, lengths: Value) -> list[Value]:
        g = rows.g
        bounds = g.join([padded.size(), lengths, [1]])
        is_wrong = g.any(bounds.cut(0, -1) < bounds.cut(1))
        is_wrong |= ~g.Equal(lengths.size(), padded.size(1))
        message = "the lengths of a packed sequence must be sorted, and from 1 to the padded length"
        lengths += g.refuse(is_wrong, message)
        used = g.range(lengths.cut(0, 1)).unsqueeze(1) < lengths
        return [_packed(g, padded, used), g.ReduceSum(used.to(INT64), [1], keepdims=0)]

    likes = [((None, *padded.shape[2:]), padded.dtype), ((None,), torch.int64)]
    return stub(write, [padded.transpose(0, 1) if is_batch_first else padded, lengths], likes)


def _unpack(data: Tensor, sizes: Tensor, _: bool, padding: float, length: Any) -> list[Tensor]:
    def write(rows: Rows, data: Value, sizes: Value, padding: Value, steps: Value) -> list[Value]:
        g, missing = rows.g, steps.size() - sizes.size()
        missing += g.refuse(missing < 0, "total_length is below the longest sequence's length")
        used = _used(g, g.join([sizes, g.full(0, missing)]), sizes.cut(0, 1))
        return [_spread(g, data, used, padding), g.ReduceSum(used.to(INT64), [0], keepdims=0)]

    inputs = [data, sizes, data.new_full((), padding), sizes.new_zeros(length)]
    likes = [((length, None, *data.shape[1:]), data.dtype), ((None,), torch.int64)]
    return stub(write, inputs, likes)


def _cell(kind: str, x: Tensor, state: Any, *weights: Any) -> list[Tensor]:
    used, own = x.new_ones(1, 1, 1, dtype=torch.bool), [*weights, None, None][:4]
    return _scan(kind, x[None], used, state if kind == "lstm" else [state], own, False)[:-1]


RECURRENT: dict[str, Callable[..., Any]] = {
    "aten._pack_padded_sequence.default": _pack,
    "aten._pad_packed_sequence.default": _unpack,
    **{
        f"aten.{kind}{form}": functools.partial(rule, kind)
        for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu")
        for form, rule in (
            (".input", _padded_layers),
            (".data", _packed_layers),
            ("_cell.default", _cell),
        )
    },
}
