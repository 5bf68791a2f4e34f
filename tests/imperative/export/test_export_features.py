"""Models that take features by name, and models that search their tables."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import sparseloom as sl


class Using(nn.Module):
    def __init__(self, layer, run):
        super().__init__()
        self.layer, self.run = layer, run

    def forward(self, *arguments):
        return self.run(self.layer, *arguments)


@pytest.fixture
def torchrec():
    return pytest.importorskip("torchrec")


def ids(*shape):
    return torch.randint(50, shape)


def bags(rows):
    offsets = nn.functional.pad(torch.randint(1, 4, (rows,)).cumsum(0), (1, 0))
    return ids(int(offsets[-1])), offsets, torch.rand(int(offsets[-1]))


def keyed(torchrec, rows, weighted=False):
    lengths = torch.randint(4, (2 * rows,), dtype=torch.int32)
    values = ids(int(lengths.sum()))
    weights = torch.rand(len(values)) if weighted else None
    return torchrec.KeyedJaggedTensor(["a", "b"], values, weights, lengths)


def features(**options):
    first, second = sl.Feature(4, init_scale=1, **options), sl.Feature(6, mode="max", init_scale=1)
    return sl.EmbeddingDict({"a": first, "b": second})


def check_export(model, arguments, folder, sizes=(1, 2, 7, 0)):
    sl.export(model, arguments(3), folder)
    loaded = sl.load_model(folder)
    for given in map(arguments, sizes):
        torch.manual_seed(0)
        expected = model(*given)
        torch.manual_seed(0)
        torch.testing.assert_close(loaded(*given), expected)
    return loaded


@pytest.mark.parametrize(
    ("options", "batch"),
    [
        ({}, lambda rows: {"a": ids(rows), "b": ids(rows, rows + 2)}),
        ({"weighted": True}, lambda rows: {"a": bags(rows), "b": bags(rows)[:2]}),
        ({"mode": None}, lambda rows: {"a": ids(rows, rows + 2), "b": bags(rows)[:2]}),
        ({}, lambda rows: bags(2 * rows)[:2]),
    ],
)
def test_an_embedding_dict_takes_any_batch(options, batch, tmp_path):
    check_export(features(**options), lambda rows: (batch(rows),), tmp_path)


def test_an_unpooled_ragged_feature_is_padded_in_the_graph(tmp_path):
    def run(layer, batch):
        rows = layer(batch)["a"]
        cut = rows.to_padded_tensor(0.0, (rows.size(0), 2, 4))
        padded = torch.nested.to_padded_tensor(rows, -1.0, (rows.size(0), 5, 4))
        return cut, padded, rows.values(), rows.offsets()

    model = Using(features(mode=None), run)
    check_export(model, lambda rows: ({"a": bags(rows)[:2], "b": ids(rows)},), tmp_path)


@pytest.mark.parametrize(
    "use", [lambda e: e, lambda e: e.sum(1), torch.relu, lambda e: e.to_padded_tensor(0.0)]
)
def test_another_use_of_a_jagged_result_is_refused(use, tmp_path):
    model = Using(features(mode=None), lambda layer, batch: use(layer(batch)["a"]))
    with pytest.raises(sl.TraceError, match=r"unpooled Feature; .* pad the ids"):
        sl.export(model, {"a": bags(3)[:2], "b": ids(3)}, tmp_path)


def test_one_ragged_row_is_refused_if_the_model_treats_it_apart(tmp_path):
    def run(layer, batch):
        rows = layer(batch)["a"]
        return rows - rows.mean(0) if rows.shape[0] > 1 else rows

    def arguments(rows):
        return ({"a": bags(rows), "b": ids(rows)},)

    with pytest.warns(UserWarning, match="does something else"):
        loaded = check_export(Using(features(), run), arguments, tmp_path, sizes=(2, 7))
    with pytest.raises(sl.SparseloomError, match="except where"):
        loaded(*arguments(1))


def test_searches_counts_and_samples_are_exported(tmp_path):
    def run(layer, seen):
        table = layer.table
        best = table.topk(layer(seen).sum(1), 3, exclude=seen)
        return best, table.counts(seen), table.log_probabilities(seen), table.sample(seen.shape[0])

    items = sl.Embedding(4, count=True, init_scale=1)
    optimizer = sl.SparseSGD(items, lr=0.1)
    items(ids(200)).sum().backward()
    optimizer.step()
    check_export(Using(items, run), lambda rows: (ids(rows, rows + 2),), tmp_path)


def test_a_keyed_batch_may_have_another_order_or_only_offsets(torchrec, tmp_path):
    model = features(weighted=True)
    loaded = check_export(model, lambda rows: (keyed(torchrec, rows, True),), tmp_path)
    batch = keyed(torchrec, 5, True)
    torch.testing.assert_close(loaded(batch.permute([1, 0])), model(batch))
    parts = batch.keys(), batch.values(), batch.offsets().long(), batch.weights()
    torch.testing.assert_close(loaded(type(batch).from_offsets_sync(*parts)), model(batch))


@pytest.mark.parametrize("weighted", [False, True])
def test_a_keyed_batch_may_have_inverse_indices(torchrec, weighted, tmp_path):
    batch = torchrec.KeyedJaggedTensor(
        ["b", "a"],
        ids(6),
        torch.rand(6) if weighted else None,
        torch.tensor([1, 2, 0, 2, 1]),
        stride_per_key_per_rank=[[2], [3]],
        inverse_indices=(["a", "b"], torch.tensor([[0, 2, 2, 1], [1, 1, 0, 1]])),
    )
    model, plain = features(weighted=weighted), keyed(torchrec, 3, weighted)
    for example, other in ((batch, plain), (plain, batch)):
        sl.export(model, example, tmp_path)
        torch.testing.assert_close(sl.load_model(tmp_path)(other), model(other))


def test_a_keyed_batch_that_does_not_fit_is_refused(torchrec, tmp_path):
    sl.export(features(), keyed(torchrec, 1), tmp_path)
    loaded, one = sl.load_model(tmp_path), torch.ones(2, dtype=torch.int64)
    make = torchrec.KeyedJaggedTensor
    for batch, message in (
        (keyed(torchrec, 2, True), "and no weights"),
        (
            make(["a", "c"], ids(2), lengths=one),
            r"pass a KeyedJaggedTensor with the keys \['a', 'b",
        ),
        (make(["a", "b"], ids(3), lengths=one), "add up to 2"),
        (
            make(["a", "b"], ids(2), lengths=one, inverse_indices=(["a", "b"], one[:, None])),
            "inverse_indices of 'a' must be from 0 to below",
        ),
        ({"a": ids(2), "b": ids(2)}, "pass a KeyedJaggedTensor"),
    ):
        with pytest.raises(sl.InvalidArgumentError, match=message):
            loaded(batch)


def test_torchrecs_sequences_are_padded_in_the_graph(torchrec, tmp_path):
    def run(layer, batch):
        found = layer(batch)
        return found["a"].to_padded_dense(2), found["b"].offsets(), batch["b"].to_padded_dense(4, 9)

    tables = [torchrec.EmbeddingConfig(50, 4, "shared", feature_names=["a", "b"])]
    model = Using(sl.from_torchrec(torchrec.EmbeddingCollection(tables)), run)
    check_export(model, lambda rows: (keyed(torchrec, rows),), tmp_path)
    with pytest.raises(sl.InvalidArgumentError, match="result holds a JaggedTensor"):
        sl.export(model.layer, keyed(torchrec, 3), tmp_path)


SERVE = """
import sys, types, torch, sparseloom as sl

dense, values, lengths, expected = torch.load(sys.argv[2])
answers = dict(keys=["a", "b"], values=values, lengths=lengths, lengths_or_none=lengths)
answers |= dict.fromkeys(["weights_or_none", "inverse_indices_or_none", "offset_per_key"])
answers |= dict(variable_stride_per_key=False)
batch = types.SimpleNamespace(**{name: lambda v=v: v for name, v in answers.items()})
torch.testing.assert_close(sl.load_model(sys.argv[1])(dense, batch), expected)
assert not {"torchrec", "fbgemm_gpu"} & set(sys.modules)
"""


def test_a_converted_dlrm_is_served_without_torchrec(torchrec, tmp_path):
    def arguments(rows):
        return torch.rand(rows, 3), keyed(torchrec, rows)

    tables = [torchrec.EmbeddingBagConfig(50, 4, name, feature_names=[name]) for name in "ab"]
    dlrm = pytest.importorskip("torchrec.models.dlrm").DLRM
    model = sl.from_torchrec(dlrm(torchrec.EmbeddingBagCollection(tables), 3, [4], [5, 1]))
    check_export(model, arguments, tmp_path / "model", sizes=(1, 7))
    dense, batch = arguments(4)
    torch.save((dense, batch.values(), batch.lengths(), model(dense, batch)), tmp_path / "call")
    command = [sys.executable, "-P", "-c", SERVE, tmp_path / "model", tmp_path / "call"]
    subprocess.run(command, check=True, timeout=120)
