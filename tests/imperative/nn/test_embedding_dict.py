"""`EmbeddingDict`, beside one of torch's modules for each feature."""

import copy
import pickle
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close, assert_equal, random_ids, random_offsets, refused, weight_of
from table_servers import on_every_store, on_stores

import sparseloom as sl
from sparseloom.comm.rpc.connection import Connection

DIMS = {"user": 8, "item": 5, "tags": 20}
SETTINGS = {
    "user": ("user", {}),
    "item": ("item", {}),
    "clicked": ("item", {"mode": "mean", "padding_id": 0}),
    "best": ("tags", {"mode": "max"}),
    "worst": ("tags", {"mode": "max"}),
    "rated": ("tags", {"weighted": True}),
    "recent": ("item", {"mode": None, "padding_id": 1}),
    "all": ("user", {"mode": None}),
}


def module_in(store=None):
    tables = {
        name: (store or sl.Store()).create_table(name, dim, init_scale=0.5)
        for name, dim in DIMS.items()
    }
    return sl.EmbeddingDict(
        {n: sl.Feature(DIMS[t], table=tables[t], **own) for n, (t, own) in SETTINGS.items()}
    )


def ragged(size, weighted=False):
    offsets = random_offsets(size)
    values = random_ids(int(offsets[-1]))
    return (values, offsets, torch.rand(len(values))) if weighted else (values, offsets)


def batch_of(size):
    return {
        **{"user": random_ids(size), "item": random_ids(size, 2), "recent": random_ids(size, 3)},
        **{name: ragged(size) for name in ("best", "worst", "all")},
        **{name: ragged(size, weighted=True) for name in ("clicked", "rated")},
    }


def with_torch(weights, batch):
    def pool(table, values, offsets, **options):
        return F.embedding_bag(values, weights[table], offsets, include_last_offset=True, **options)

    *rated, factors = batch["rated"]
    return {
        "user": weights["user"][batch["user"]],
        "item": weights["item"][batch["item"]].sum(1),
        "clicked": pool("item", *batch["clicked"][:2], mode="mean", padding_idx=0),
        "best": pool("tags", *batch["best"], mode="max"),
        "worst": pool("tags", *batch["worst"], mode="max"),
        "rated": pool("tags", *rated, mode="sum", per_sample_weights=factors),
        "recent": weights["item"][batch["recent"]] * (batch["recent"] != 1)[..., None],
        "all": weights["user"][batch["all"][0]],
    }


def flat(found):
    return {name: each.values() if each.is_nested else each for name, each in found.items()}


def loss_of(found):
    return sum((each * number).sin().sum() for number, each in enumerate(found.values(), 1)) / 9


def tables_of(module):
    return {
        "user": module.tables["all"],
        "item": module.tables["item"],
        "tags": module.tables["best"],
    }


@pytest.mark.parametrize("learns_weights", [False, True])
@on_every_store
def test_it_trains_as_torchs_modules(store, learns_weights):
    module = module_in(store)
    weights = {name: weight_of(each).requires_grad_() for name, each in tables_of(module).items()}
    optimizers = sl.SparseSGD(module, 0.05), torch.optim.SGD(weights.values(), 0.05)
    for size in (6, 1, 0, 40):
        batch = batch_of(size)
        factors = batch["rated"][2].requires_grad_(learns_weights)
        results = []
        for found in (flat(module(batch)), with_torch(weights, batch)):
            factors.grad = None
            loss_of(found).backward()
            results.append((found, factors.grad))
        assert_close(*results)
        for each in optimizers:
            each.step()
            each.zero_grad()
    assert_close({name: weight_of(each) for name, each in tables_of(module).items()}, weights)


@on_stores("shards")
def test_all_features_take_one_request_to_each_shard(store):
    module, sent = module_in(store), []
    send = Connection.send

    def counting(self, op, *arguments, **options):
        sent.append(op)
        return send(self, op, *arguments, **options)

    with mock.patch.object(Connection, "send", counting):
        module(batch_of(50))
    assert sent == ["lookup"] * 3


WRAPS = {
    "trace": lambda step, state: sl.trace(step, state=state),
    "compile": lambda step, state: torch.compile(step, backend="aot_eager"),
}


@pytest.mark.parametrize(("wrap", "nests"), [("trace", False), ("trace", True), ("compile", True)])
def test_a_graph_trains_to_the_same_bits(wrap, nests, recwarn):
    torch.compiler.reset()
    batches, results = [batch_of(size) for size in (6, 6, 9)], []
    for batch in () if nests else batches:
        batch["all"] = batch["recent"]
    for wrapper in (lambda step, state: step, WRAPS[wrap]):
        module = module_in()
        optimizer = sl.SparseAdagrad(module, 0.1)

        def step(batch, module=module, optimizer=optimizer):
            found = flat(module(batch))
            del found["worst"]
            loss_of(found).backward()
            optimizer.step()
            return found

        step = wrapper(step, state=[module, optimizer])
        results.append(([step(batch) for batch in batches], module.state_dict()))
    assert_equal(*results)
    assert any("runs eagerly" in str(each.message) for each in recwarn) == (
        nests and wrap == "trace"
    )


def test_a_feature_that_the_loss_leaves_out_records_nothing():
    module = sl.EmbeddingDict({"a": sl.Feature(2), "b": sl.Feature(2)})
    module([[1, 2]])["a"].sum().backward()
    sl.SparseAdam(module).step()
    assert [len(each) for each in module.tables.values()] == [1, 0]


def test_every_form_of_input_gives_the_same():
    torchrec = pytest.importorskip("torchrec")
    module = sl.EmbeddingDict({"a": sl.Feature(2, weighted=True), "b": sl.Feature(3, mode=None)})
    values, weights = torch.arange(6), torch.rand(6)
    offsets = torch.tensor([0, 2, 2, 3, 6])
    nested = torch.nested.nested_tensor_from_jagged(values[2:], offsets[2:] - 2)
    by_name = {"a": (values[:2], offsets[:3], weights[:2]), "b": nested}
    expected = module(by_name)
    assert expected["b"].shape[:2] == nested.shape
    keyed = torchrec.KeyedJaggedTensor(["a", "b"], values, weights, lengths=offsets.diff().int())
    for batch in ((values, offsets, weights), keyed, keyed.permute([1, 0]), keyed.to_dict()):
        found = module(batch)
        assert_equal(flat(found), flat(expected))
        assert found["b"].offsets().tolist() == [0, 1, 4]


def test_labels_share_a_table_and_its_options():
    features = {
        "item": sl.Feature(4, max_rows=10, seed=1),
        "seen": sl.Feature(4, table="item", mode=None, count=True),
        "user": sl.Feature(4, seed=1),
    }
    module = sl.EmbeddingDict(features).double()
    assert module.tables["seen"] is module.tables["item"]
    found = module([[7, 7, 7]])
    assert found["item"].dtype == torch.float64 and not found["item"].equal(found["user"])
    sum(found.values()).sum().backward()
    sl.SparseSGD(module, 0.1).step()
    assert module.tables["item"].counts([7]).tolist() == [2]
    fresh = sl.EmbeddingDict(dict(reversed(features.items()))).double()
    fresh.load_state_dict(module.state_dict())
    batch = {name: [7] for name in features}
    for other in (fresh, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert_equal(other(batch), module(batch))
    assert "item: 4" in repr(module) and repr(features["user"]) == "Feature(4, seed=1)"


def test_frozen_and_on_the_meta_device():
    features = {"a": sl.Feature(2), "b": sl.Feature(3, mode=None)}
    batch = {"a": random_ids(4, 2), "b": random_ids(4, 5)}
    assert not sl.EmbeddingDict(features).requires_grad_(False)(batch)["a"].requires_grad
    found = sl.EmbeddingDict(features, device="meta")(batch)
    assert [(each.is_meta, *each.shape) for each in found.values()] == [(1, 4, 2), (1, 4, 5, 3)]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sl.Feature(0), "dim"),
        (lambda: sl.Feature(2, mode="avg"), "mode"),
        (lambda: sl.Feature(2, mode="mean", weighted=True), "weights need mode='sum'"),
        (lambda: sl.Feature(2, max_row=3), "max_row"),
        (lambda: sl.Feature(2, table=3), "a label or a Table"),
        (lambda: sl.Feature(2, table=sl.Embedding(3).table), "has dim 3"),
        (lambda: sl.Feature(2, table=sl.Embedding(2).table, count=True), "table that exists"),
        (lambda: sl.EmbeddingDict({}), "one or more names"),
        (lambda: sl.EmbeddingDict({"a": 4}), "to a Feature"),
        (
            lambda: sl.EmbeddingDict({"a": sl.Feature(2), "b": sl.Feature(3, table="a")}),
            "dim=2 and",
        ),
    ],
)
def test_bad_settings(make, message):
    with refused(message):
        make()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"user": random_ids(3)}, "same batch size"),
        ({"user": torch.rand(2)}, "integers"),
        ({"item": random_ids(2, 2, 2)}, "'item'"),
        ({"rated": random_ids(2)}, "no weights"),
        ({"rated": (random_ids(2), torch.tensor([0, 1, 2]), torch.rand(3))}, "'rated'"),
        ({"best": (random_ids(2), torch.tensor([0, 1, 3]))}, "'best'"),
        ({"all": (random_ids(2), torch.tensor([1, 0, 2]))}, "'all'"),
        ({"all": (random_ids(2), torch.tensor([0, 3, 2]))}, "offsets"),
        ({"best": (random_ids(2), torch.tensor([0, 3, 2]))}, "offsets"),
    ],
)
def test_bad_input(change, message):
    with refused(message):
        module_in()(batch_of(2) | change)
