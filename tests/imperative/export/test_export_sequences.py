"""Stock sequence layers, at other batch sizes and lengths than the example's."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import sparseloom as sl


class Reading(nn.Module):
    def __init__(self, layer, run):
        super().__init__()
        self.table, self.layer, self.run = sl.Embedding(8, padding_id=0, init_scale=1), layer, run

    def forward(self, ids):
        return self.run(self.layer, self.table(ids), ids == 0)


def histories(rows, length):
    is_used = torch.arange(length) < torch.randint(1, length + 1, (rows, 1))
    return torch.randint(1, 99, (rows, length)) * is_used


def causal(x):
    return torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)


def by_time(x):
    return x.transpose(0, 1)


def encoder(**options):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    return nn.TransformerEncoder(layer, 2, nn.LayerNorm(8), **options)


def attend(layer, x, padding):
    heads = x.unflatten(2, (2, 4)).transpose(1, 2)
    allowed = ~padding[:, None, None] & ~causal(x)
    return nn.functional.scaled_dot_product_attention(heads, heads, heads, allowed)


def packed(x, padding):
    return pack_padded_sequence(x, (~padding).sum(1), batch_first=True, enforce_sorted=False)


def exported(model, folder):
    sl.export(model.eval(), histories(3, 5), folder)
    return sl.load_model(folder)


def assert_same(loaded, model, *arguments):
    with torch.no_grad():
        torch.testing.assert_close(loaded(*arguments), model(*arguments), atol=1e-4, rtol=1e-4)


LAYERS = {
    "gru": (lambda: nn.GRU(8, 6, batch_first=True), lambda f, x, _: f(x)[0].flatten(1)),
    "stacked gru": (lambda: nn.GRU(8, 6, 2, bidirectional=True), lambda f, x, _: f(by_time(x))),
    "lstm": (lambda: nn.LSTM(8, 6, batch_first=True), lambda f, x, _: f(x, f(x)[1])),
    "projecting lstm": (lambda: nn.LSTM(8, 6, proj_size=3), lambda f, x, _: f(by_time(x))),
    "rnn": (lambda: nn.RNN(8, 6, nonlinearity="relu", bias=False), lambda f, x, _: f(by_time(x))),
    "packed gru": (lambda: nn.GRU(8, 6), lambda f, x, p: f(packed(x, p), x[None, :, 0, :6])[1]),
    "packed lstm to the longest": (
        lambda: nn.LSTM(8, 6, 2, bidirectional=True, proj_size=3),
        lambda f, x, p: pad_packed_sequence(f(packed(x, p))[0]),
    ),
    "packed rnn to the full length": (
        lambda: nn.RNN(8, 8),
        lambda f, x, p: x + pad_packed_sequence(f(packed(x, p))[0], True, -1.0, x.shape[1])[0],
    ),
    "gru cell": (lambda: nn.GRUCell(8, 6), lambda f, x, _: f(x[:, 0])),
    "lstm cell": (lambda: nn.LSTMCell(8, 6), lambda f, x, _: f(x[:, 0])),
    "attention": (
        lambda: nn.MultiheadAttention(8, 2, batch_first=True),
        lambda f, x, padding: f(x, x, x, padding, average_attn_weights=False),
    ),
    "attention without weights": (
        lambda: nn.MultiheadAttention(8, 2, batch_first=True),
        lambda f, x, padding: f(x, x, x, padding, False, causal(x)),
    ),
    "attention by time": (
        lambda: nn.MultiheadAttention(8, 2),
        lambda f, x, padding: f(by_time(x[:, :1]), by_time(x), by_time(x), padding),
    ),
    "dot product": (lambda: None, attend),
    "causal encoder": (encoder, lambda f, x, padding: f(x, causal(x), padding)),
    "transformer": (
        lambda: nn.Transformer(8, 2, 1, 1, 16, batch_first=True),
        lambda f, x, padding: f(x, x, tgt_mask=causal(x), src_key_padding_mask=padding),
    ),
}


@pytest.mark.filterwarnings("ignore:.*(nested tensors|oneDNN)")
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_takes_any_batch_size_and_length(name, tmp_path):
    make, run = LAYERS[name]
    model = Reading(make(), run)
    loaded = exported(model, tmp_path)
    for shape in ((1, 5), (7, 9), (2, 1), (1, 1)):
        assert_same(loaded, model, histories(*shape))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("options", [{}, {"mask_check": False}, {"enable_nested_tensor": False}])
def test_an_encoder_gives_torchs_values_at_padded_places(options, tmp_path):
    model = Reading(encoder(**options), lambda f, x, padding: f(x, src_key_padding_mask=padding))
    loaded = exported(model, tmp_path)
    for ids in ([[1, 2, 0], [3, 0, 0]], [[1, 2, 0], [3, 0, 4]], [[0, 1, 2], [3, 4, 0]]):
        assert_same(loaded, model, torch.tensor(ids))


@pytest.mark.parametrize("limit", [5, 8])
def test_a_mask_cut_from_a_buffer_takes_every_length_up_to_its_own(limit, tmp_path):
    model = Reading(
        encoder(), lambda f, x, padding: f(x, f.mask[: x.shape[1], : x.shape[1]], padding)
    )
    model.layer.register_buffer("mask", causal(torch.empty(1, limit)))
    loaded = exported(model, tmp_path)
    for length in range(1, limit + 1):
        assert_same(loaded, model, histories(2, length))
    with pytest.raises(sl.SparseloomError, match=f"axis 1 of .* <= {limit}"):
        loaded(histories(2, limit + 1))


@pytest.mark.parametrize("through_the_cut", [False, True])
def test_writing_to_a_buffer_that_was_cut_is_refused(through_the_cut, tmp_path):
    def run(layer, x, padding):
        corner = layer.seen[: x.shape[1], : x.shape[1]]
        (corner if through_the_cut else layer.seen).add_(1)
        return corner @ x

    model = Reading(nn.Module(), run)
    model.layer.register_buffer("seen", torch.zeros(8, 8))
    with pytest.raises(sl.TraceError, match="changes a buffer"):
        exported(model, tmp_path)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.GRU(8, 6), "recurrent layer under autocast"),
        (lambda: nn.LSTM(8, 6), "recurrent layer under autocast"),
        (encoder, "the example itself .* under autocast"),
    ],
)
def test_autocast_is_named_where_it_is_the_cause(make, message, tmp_path):
    def run(layer, x, padding):
        with torch.autocast("cpu", torch.bfloat16):
            return layer(x)

    with pytest.raises(sl.TraceError, match=message):
        exported(Reading(make(), run), tmp_path)


def test_a_recurrent_layer_with_autocast_off_is_exported_under_it(tmp_path):
    def run(layer, x, padding):
        with torch.autocast("cpu", torch.bfloat16):
            with torch.autocast("cpu", enabled=False):
                steps = layer(x)[0]
            return steps @ layer.weight_hh_l0.T

    model, ids = Reading(nn.GRU(8, 6, batch_first=True), run), histories(7, 9)
    torch.testing.assert_close(exported(model, tmp_path)(ids), model(ids))


def test_an_initial_state_with_its_layers_first_is_refused_with_the_remedy(tmp_path):
    with pytest.raises(sl.TraceError, match=r"take it as \[batch, layers, size\]"):
        sl.export(nn.GRU(8, 6), (torch.rand(5, 3, 8), torch.rand(1, 3, 6)), tmp_path)


def test_a_length_that_the_model_treats_apart_is_refused(tmp_path):
    model = Reading(None, lambda _, x, padding: x.sum(1) if x.shape[1] > 1 else -x.sum(1))
    with pytest.warns(UserWarning, match=r"something else where axis 1 of arguments\[0\] is 1"):
        loaded = exported(model, tmp_path)
    assert_same(loaded, model, histories(1, 2))
    with pytest.raises(sl.SparseloomError, match="except where axis 1"):
        loaded(histories(4, 1))


def test_a_batch_of_one_is_checked_beside_a_mask_of_another_size(tmp_path):
    class Masked(nn.Module):
        def forward(self, x, mask):
            return x @ mask if x.shape[0] > 1 else x

    with pytest.warns(UserWarning, match=r"axis 0 of arguments\[0\] is 1"):
        sl.export(Masked(), (torch.rand(3, 5), torch.rand(5, 5)), tmp_path)
    with pytest.raises(sl.SparseloomError, match="except where axis 0"):
        sl.load_model(tmp_path)(torch.rand(1, 5), torch.rand(5, 5))


@pytest.mark.parametrize(
    "use",
    [lambda p: p, lambda p: list(p.batch_sizes), lambda p: p.data * (p.batch_sizes.size(0) > 2)],
)
def test_reading_packed_batch_sizes_is_refused(use, tmp_path):
    with pytest.raises(sl.TraceError, match="batch_sizes of a packed sequence"):
        exported(Reading(None, lambda _, x, padding: use(packed(x, padding))), tmp_path)


def test_the_longest_sequence_is_not_taken_for_the_padded_length(tmp_path):
    def run(layer, x, padding):
        steps = pad_packed_sequence(packed(x, padding), batch_first=True)[0]
        return (steps * x).sum(1) / steps.shape[1]

    model, full = Reading(None, run), torch.tensor([[1, 2, 3], [4, 0, 0]])
    sl.export(model, full, tmp_path)
    loaded = sl.load_model(tmp_path)
    assert_same(loaded, model, full)
    with pytest.raises(sl.SparseloomError, match="total_length"):
        loaded(torch.tensor([[1, 0, 0], [4, 0, 0]]))


def test_a_tie_to_the_batch_size_names_the_line_or_the_layer(tmp_path):
    def run(layer, x, padding):
        return x.reshape(len(x), -1)

    line = run.__code__.co_firstlineno + 1
    with pytest.raises(sl.TraceError, match=rf"batch size, .* at \S+sequences.py:{line}:"):
        exported(Reading(None, run), tmp_path)
    with pytest.raises(sl.TraceError, match=r"batch size, .* at Unflatten:"):
        exported(nn.Sequential(sl.Embedding(8), nn.Unflatten(0, (3, 1))), tmp_path)


def test_a_traced_attention_layer_gives_no_weights_unless_asked():
    make, run = LAYERS["attention without weights"]
    model = Reading(make(), run).eval()
    with torch.no_grad():
        assert_same(sl.trace(model), model, histories(3, 5))
