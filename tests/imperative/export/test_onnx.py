"""ONNX exports, run in onnxruntime. Each export takes seconds, so a model holds many cases."""

import json
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from table_servers import on_stores
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves

import sparseloom as sl
from sparseloom.store.transfer import sorted_rows

EDGES = torch.tensor([0, -1, 1, 2**63 - 1, 2**63 - 2, -(2**63), 1 - 2**63, 2**31, 2**53 + 1, 2**53])
IDS = torch.cat([EDGES, torch.randint(-(2**63), 2**63 - 1, (90,), generator=torch.Generator())])


class Using(nn.Module):
    def __init__(self, run, *layers):
        super().__init__()
        self.run, self.layers = run, nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.run(self.layers, *inputs)


def ids(*shape):
    return IDS[torch.randint(len(IDS), shape)]


def bags(count, longest=4):
    offsets = nn.functional.pad(torch.randint(longest + 1, (count,)).cumsum(0), (1, 0))
    return ids(int(offsets[-1])), offsets, torch.rand(int(offsets[-1]))


def example_bags(count):
    return (
        ids(2 * count + 1),
        torch.tensor([0, *range(3, 2 * count + 2, 2)]),
        torch.rand(2 * count + 1),
    )


def fill(*tables):
    """Each gets rows for another half of the ids."""
    for table in tables:
        table.put(IDS[torch.randperm(len(IDS))[:50]], torch.randn(50, table.dim))


def exported(model, example, folder, **options):
    sl.export(model.eval(), example, folder, format="onnx", **options)
    return onnxruntime.InferenceSession(folder / "model.onnx")


def run(session, *arguments):
    pairs = zip(session.get_inputs(), tree_leaves(arguments), strict=True)
    return list(map(torch.from_numpy, session.run(None, {a.name: b.numpy() for a, b in pairs})))


def assert_same(session, model, *arguments, tolerance=1e-5):
    with torch.no_grad():
        expected = tree_leaves(model(*arguments))
    torch.testing.assert_close(run(session, *arguments), expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("dtype", [None, "float16", "bfloat16", "int8"])
def test_rows_have_the_bits_of_an_ordinary_export(store, tmp_path, dtype):
    kinds = [(5, "float32", "normal"), (5, "float32", "normal"), (5, "float32", "normal")]
    kinds += [(33, "float16", "normal"), (4, "bfloat16", "uniform"), (1, "float32", "zeros")]
    tables = [
        store.create_table(f"t{n}", dim, dtype=own, init=init, init_scale=n + 0.3, seed=-n)
        for n, (dim, own, init) in enumerate(kinds)
    ]
    fill(tables[0], *tables[2:])
    tables[0].put(torch.arange(5000) << 32, torch.randn(5000, 5))
    model = Using(lambda _, x: [(table.lookup(x), table.contains(x)) for table in tables])
    session = exported(model, ids(3), tmp_path / "onnx", dtype=dtype)
    sl.export(model, ids(3), tmp_path / "plain", dtype=dtype)
    loaded = sl.load_model(tmp_path / "plain")
    for given in (IDS, torch.arange(-9000, 9000) << 32, IDS[:1], IDS[:0]):
        assert_same(session, loaded, given, tolerance=0)
    size = {None: 4, "int8": 1}.get(dtype, 2)
    weights = onnx.load(tmp_path / "onnx" / "model.onnx").graph.initializer
    (bank,) = (each for each in weights if each.dims[1:] == [5])
    assert len(bank.raw_data) == (sum(map(len, tables[:3])) + 1) * 5 * size


def test_every_pooling_matches_and_bad_bags_are_refused(store, tmp_path, capfd):
    modes = ("sum", "mean", "max", "sqrtn")
    layers = [
        sl.EmbeddingBag(3, mode=m, padding_id=p, init_scale=1) for m in modes for p in (None, -1)
    ]
    pooled = [*(each.table for each in layers), store.create_table("half", 3, dtype="float16")]
    fill(*pooled, store.create_table("whole", 3), flat := store.create_table("flat", 7))
    features = sl.EmbeddingDict(
        {
            "a": sl.Feature(3, table=pooled[0], weighted=True),
            "b": sl.Feature(3, table=pooled[1], weighted=True),
            "c": sl.Feature(6, mode="max", padding_id=0),
            "d": sl.Feature(3, table=pooled[0], mode=None, padding_id=2**63 - 1),
            "e": sl.Feature(3, table=pooled[-1]),
        }
    )

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers, self.features = nn.ModuleList(layers), features
            self.top = nn.Linear(3, 400)

        def forward(self, grid, first, batch):
            ragged, names = (first[0], first[1]), ["whole", "half"]
            both, anchor = sl.ops.PooledLookup(names), torch.empty(0)
            return {
                "ragged": [each(first[0], first[1][:-1]) for each in layers],
                "grid": [self.top(each(grid)) for each in layers],
                "dict": features({"a": first, "c": ragged, "d": grid, "e": grid[:, 0], **batch}),
                "mixed": sl.apply(both, anchor, torch.stack([grid[:, 0], grid[:, -1]], 1)),
                "flat": sl.local_lookup_flat(first[0], 7),
                "slots": sl.pull_gpups_sparse([flat, pooled[0]], [grid[..., None]] * 2, [7, 3]),
            }

    model = Model()
    session = exported(model, (ids(3, 5), example_bags(3), {"b": example_bags(3)}), tmp_path / "m")
    assert capfd.readouterr() == ("", "")
    for rows, length, longest in ((1, 1, 4), (40, 9, 6), (0, 2, 1), (2, 3, 0)):
        assert_same(session, model, ids(rows, length), bags(rows, longest), {"b": bags(rows)})

    names = [each.name for each in session.get_inputs()]
    assert names == ["grid", *(f"{e}.{n}" for e in ("first", "batch.b") for n in range(3))]
    assert "output.dict.a" in [each.name for each in session.get_outputs()]
    values, offsets, weights = good = example_bags(3)
    for bad in ([1, 3, 5, 7], [0, 5, 3, 7], [0, 3, 5, 6], [0, 3, 5, 2**62], [0, -2, 5, 7]):
        with pytest.raises(Exception, match="offsets.* must be batch"):
            run(session, ids(3, 5), good, (values, torch.tensor(bad), weights))
    for bad in ((values, offsets, weights[:1]), example_bags(1), (values, offsets[:0], weights)):
        with pytest.raises(Exception, match="ONNXRuntimeError"):
            run(session, ids(3, 5), good, bad)

    path = tmp_path / "m" / "model.onnx"
    onnx.checker.check_model(path, full_check=True)
    assert [each.domain for each in onnx.load(path).opset_import] == [""]
    assert b".py" not in path.read_bytes() and str(tmp_path).encode() not in path.read_bytes()


def test_arithmetic_on_ids_is_exact_or_refused(tmp_path):
    def compute(_, x, small):
        each = x.clamp(-5, 2**31), x % 1000, x.fmod(7), x.sign(), x // 7, x * 1000003 ^ x >> 3
        return each, x.sum(-1), x.amax(1), x.amin(1), x.maximum(x.flip(1)), x.argmax(-1), small**5

    model, small = Using(compute), torch.arange(-9, 9)
    session = exported(model, (ids(18, 4), small), tmp_path)
    for given in (ids(500, 9), EDGES[torch.randint(10, (500, 2))], torch.randint(2**32, (500, 9))):
        assert_same(session, model, given, small, tolerance=0)
    with pytest.raises(Exception, match="Pow on int64 is exact only"):
        run(session, ids(2, 4), small + 9000)


def test_a_keyed_batch_comes_as_torchrec_has_it(tmp_path):
    torchrec = pytest.importorskip("torchrec")

    def keyed(values, offsets, weights):
        return torchrec.KeyedJaggedTensor(["b", "a"], values, weights, offsets.diff())

    features = sl.EmbeddingDict({"a": sl.Feature(4, weighted=True), "b": sl.Feature(2, mode="max")})
    collection = sl.EmbeddingCollection(["b", "a"], 3, init_scale=1)
    fill(*features.tables.values(), *collection.tables.values())
    model = Using(lambda layers, batch: [each(batch) for each in layers], features, collection)
    session = exported(model, keyed(*example_bags(6)), tmp_path)
    assert json.loads(session.get_modelmeta().custom_metadata_map["inputs.0.keys"]) == ["b", "a"]
    for rows in (1, 9, 0):
        batch = keyed(*bags(2 * rows))
        found = run(session, batch.values(), batch.lengths(), batch.weights())
        torch.testing.assert_close(found, tree_leaves(model(batch)))
    with pytest.raises(Exception, match="offsets"):
        run(session, ids(3), torch.tensor([1, 1]), torch.ones(3))


def test_the_nodes_do_not_grow_with_the_tables(tmp_path):
    model = sl.EmbeddingCollection([f"f{n}" for n in range(26)], 4)
    fill(*model.tables.values())
    assert_same(exported(model, ids(1, 26), tmp_path), model, ids(50, 26), tolerance=0)
    assert len(onnx.load(tmp_path / "model.onnx").graph.node) < 60


@on_stores("shards")
def test_retrieval_is_exact_with_ties_to_the_lower_id(store, tmp_path):
    before = store.create_table("before", 4)
    before.put([5], torch.ones(1, 4))
    table = store.create_table("items", 4, count=True)
    table.update(ids(300), torch.zeros(300, 4))
    keys = torch.cat([IDS, torch.arange(5, 9000)])
    table.put(keys, torch.randint(-2, 3, (len(keys), 4)).float())

    def search(_, queries, seen):
        best = [table.topk(queries, 7, metric=m, exclude=seen) for m in ("dot", "cosine", "l2")]
        other = before.topk(queries, 1)
        return best, other, table.counts(seen), table.log_probabilities(seen - 1)

    model = Using(search)
    session = exported(model, (torch.randn(3, 4), ids(3, 2)), tmp_path)
    for rows in (1, 300, 0):
        queries = torch.randint(-2, 3, (rows, 4)).float()
        seen = torch.cat([ids(rows, 5), table.topk(queries, 2)[1]], 1)
        assert_same(session, model, queries, seen)
    with pytest.raises(Exception, match="must be finite"):
        run(session, torch.full((1, 4), torch.inf), ids(1, 2))
    with pytest.raises(Exception, match="lower k"):
        run(session, torch.ones(1, 4), keys[None, 3:])


def test_ties_go_to_the_lower_id_in_a_large_table_on_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(sorted_rows, "_MOST_SORTED_BYTES", 0)
    table = sl.Store().create_table("items", 4, disk=tmp_path / "rows", memory_rows=5)
    table.put(torch.arange(300).flip(0), torch.ones(300, 4))
    model = Using(lambda _, queries: table.topk(queries, 3))
    session = exported(model, (torch.randn(3, 4),), tmp_path / "model")
    assert_same(session, model, torch.ones(2, 4))


def histories(rows, length):
    is_used = torch.arange(length) < torch.randint(1, length + 1, (rows, 1))
    return torch.randint(1, 99, (rows, length)) * is_used


def recur(layers, history):
    table, gru, lstm, rnn, cell = layers
    x, lengths = table(history), (history != 0).sum(1)
    packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    output, state = lstm(packed)
    full = x + pad_packed_sequence(rnn(packed)[0], True, -1.0, x.shape[1])[0]
    return gru(x), pad_packed_sequence(output), state, full, cell(x[:, 0])


def attend(layers, history):
    table, attention, encoder, decoder = layers
    x, padding = table(history), history == 0
    causal = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
    heads = x.unflatten(2, (2, 4)).transpose(1, 2)
    return (
        attention(x, x, x, padding, average_attn_weights=False),
        nn.functional.scaled_dot_product_attention(heads, heads, heads, padding[:, None, None]),
        nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True),
        decoder(x, encoder(x, src_key_padding_mask=padding), causal),
    )


SEQUENCES = {
    recur: lambda: [
        nn.GRU(8, 6, 2, batch_first=True, bidirectional=True),
        nn.LSTM(8, 6, bidirectional=True, proj_size=3),
        nn.RNN(8, 8, nonlinearity="relu", bias=False),
        nn.LSTMCell(8, 6),
    ],
    attend: lambda: [
        nn.MultiheadAttention(8, 2, batch_first=True),
        nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1),
        nn.TransformerDecoderLayer(8, 2, 16, batch_first=True),
    ],
}


@pytest.mark.filterwarnings("ignore:.*(nested tensors|oneDNN)")
@pytest.mark.parametrize("use", SEQUENCES)
def test_sequence_layers_take_any_batch_size_and_length(use, tmp_path):
    model = Using(use, sl.Embedding(8, padding_id=0, init_scale=1), *SEQUENCES[use]())
    session = exported(model, histories(3, 5), tmp_path)
    for shape in ((1, 5), (7, 9), (2, 1), (1, 1)):
        assert_same(session, model, histories(*shape), tolerance=1e-4)
    if use is recur:
        with pytest.raises(Exception, match="lengths of a packed sequence"):
            run(session, torch.tensor([[1, 2], [0, 0]]))


class Doubled(sl.OpDef):
    table: str


class Halved(sl.OpDef):
    pass


class Opaque(sl.OpDef):
    pass


class Mistaken(sl.OpDef):
    pass


def doubled(op, keys):
    return (2 * sl.apply(sl.ops.TableLookup(op.table), keys)[0],)


sl.op_trait(Doubled).apply_on_physical_tensor(doubled).as_onnx(doubled).table_fields(
    "table"
).infer_output_attrs(lambda op, x: (sl.TensorSpec((*x.shape, 2), torch.float32),)).fallback()
sl.op_trait(Halved).as_torch_function(lambda op: lambda x: (x / 2,))
for kind in (Opaque, Mistaken):
    sl.op_trait(kind).apply_on_physical_tensor(lambda op, x: (torch.from_numpy(np.sin(x.numpy())),))
for kind in (Halved, Opaque, Mistaken):
    sl.op_trait(kind).infer_output_attrs(lambda op, x: (x,)).fallback()
sl.op_trait(Mistaken).as_onnx(lambda op, x: (x.cos(),))


def test_own_ops_guards_and_the_folder(store, tmp_path):
    fill(store.create_table("own", 2))
    positions = torch.randn(6, 2)

    def compute(_, keys):
        (rows,) = sl.apply(Halved(), *sl.apply(Doubled("own"), keys))
        sums = rows.new_zeros(3, 2).index_add(0, keys.flatten() % 3, rows.flatten(0, 1))
        return rows + positions[: keys.shape[1]], sums

    model, folder = Using(compute), tmp_path / "m"
    sl.export(model, ids(3, 4), folder, incremental=True)
    session = exported(model, ids(3, 4), folder)
    assert_same(session, model, ids(500, 6), tolerance=1e-3)
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        run(session, ids(2, 7))
    files = {each.name: each.read_bytes() for each in folder.iterdir()}
    assert set(files) == {"manifest.json", "model.onnx", "model.onnx.data"}
    with pytest.raises(sl.CheckpointError, match="holds an ONNX model"):
        sl.load_model(folder)
    command = [sys.executable, "-m", "sparseloom", "inspect", str(folder), "--json", "--verify"]
    assert json.loads(subprocess.check_output(command, timeout=100))["export"]["version"] == 2

    with pytest.raises(sl.TraceError, match="gives another output.0 than the model"):
        exported(Using(lambda _, x: sl.apply(Mistaken(), x)), torch.rand(3), folder)
    assert files == {each.name: each.read_bytes() for each in folder.iterdir()}
    assert list(tmp_path.iterdir()) == [folder]


def test_a_size_that_the_model_treats_apart_is_refused_at_run_time(tmp_path):
    model = Using(lambda _, x: x + 1 if x.shape[1] > 3 else x - 1)
    session = exported(model, torch.rand(2, 5), tmp_path)
    assert_same(session, model, torch.rand(1, 4))
    with pytest.raises(Exception, match="this model needs inputs with .* > 3"):
        run(session, torch.rand(2, 3))


def test_what_cannot_be_right_is_refused_by_name(store, tmp_path):
    fill(table := store.create_table("t", 2))
    calls = torch.zeros(())
    for compute, error, message in (
        (lambda _, x: sl.apply(Opaque(), x), sl.MissingRuleError, r"test_onnx.py:\d+: Opaque"),
        (lambda _, x: table.sample(2, power=0), sl.MissingRuleError, "TableSample has no rule"),
        (lambda _, x: x.digamma(), sl.TraceError, r"aten.digamma.default at test_onnx.py:\d+"),
        (lambda _, x: x + calls.add_(1), sl.TraceError, "changes a buffer"),
    ):
        with pytest.raises(error, match=message):
            exported(Using(compute), torch.rand(3), tmp_path / "m")
    with pytest.raises(sl.InvalidArgumentError, match="incremental"):
        exported(sl.Embedding(2), ids(3), tmp_path / "m", incremental=True)
    with pytest.raises(sl.InvalidArgumentError, match="format"):
        sl.export(sl.Embedding(2), ids(3), tmp_path / "m", format="ONNX")
    assert not list(tmp_path.iterdir())


def test_only_this_format_needs_the_extra(tmp_path):
    program = """
import sys, torch, sparseloom as sl
model = sl.Embedding(2)
assert not {"onnx", "onnxruntime", "onnxscript"} & set(sys.modules)
sys.modules["onnx"] = None
sl.export(model, torch.arange(3), "m", format="onnx")
"""
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, timeout=100
    )
    assert 'pip install ".[onnx]"' in done.stderr.splitlines()[-1]
