"""Models under torch.compile and torch.export."""

import copy

import pytest
import torch

import sparseloom as sl

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def quick_inductor():
    """Scalar code, since trying out each set of vector instructions takes most of a minute."""
    from torch._inductor import config

    with config.patch({"cpp.vec_isa_ok": False, "compile_threads": 1}):
        yield


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.features = sl.EmbeddingCollection(["user", "item"], 4, init_scale=1)
        self.history = sl.EmbeddingBag(4, mode="max", table=self.features.tables["item"])
        self.head = torch.nn.Linear(12, 1)

    def forward(self, ids):
        return self.head(torch.cat([self.features(ids).flatten(1), self.history(ids)], 1))


class Counter(torch.nn.Module):
    """Reads around writes whose results nothing uses."""

    def __init__(self, table):
        super().__init__()
        self.table = table

    def forward(self, ids):
        before = self.table.lookup(ids)
        self.table.update(ids, -torch.ones_like(before))
        between = sl.local_lookup_flat(ids, 1, self.table)
        self.table.put(ids, between * 10)
        return torch.cat([before, between, self.table.lookup(ids)], 1)


def exported(model, ids):
    return torch.export.export(model, (ids,), dynamic_shapes=({0: torch.export.Dim.AUTO},)).module()


COMPILERS = {
    "inductor": lambda model, ids: torch.compile(model, fullgraph=isinstance(model, Model)),
    "export": exported,
}


@pytest.mark.parametrize("compiler", COMPILERS)
def test_training_equals_eager(compiler):
    eager = Model()
    model = copy.deepcopy(eager)
    batches = [torch.randint(9, (size, 2)) for size in (6, 6, 4)]
    for own, run in ((eager, eager), (model, COMPILERS[compiler](model, batches[0]))):
        optimizer = sl.SparseAdam(own, lr=0.1)
        for ids in batches:
            run(ids).square().sum().backward()
            optimizer.step()
    assert len(model.history.table) > 0
    torch.testing.assert_close(model.state_dict(), eager.state_dict())


@pytest.mark.parametrize("compiler", COMPILERS)
def test_writes_keep_their_place(compiler, store):
    ids, table = torch.tensor([1, 2]), store.create_table("t", 1, init="zeros", lr=1)
    run = COMPILERS[compiler](Counter(table), ids)
    assert [run(ids)[0].tolist() for _ in range(2)] == [[0, 1, 10], [10, 11, 110]]


def test_a_compiled_step_applies_each_update_once():
    embedding = sl.Embedding(1, init="zeros")
    optimizer = sl.SparseSGD(embedding, lr=1)

    @torch.compile(backend="aot_eager")
    def step(ids):
        optimizer.zero_grad()
        rows = embedding(ids)
        rows.sum().backward()
        optimizer.step()
        return rows

    assert [step(torch.tensor([5])).item() for _ in range(3)] == [0, -1, -2]


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("use", ["dropped", "returned", "times zero"])
def test_an_unused_feature_is_trained_exactly_when_torchs_own_embedding_is(use, is_compiled):
    ours = sl.EmbeddingDict({name: sl.Feature(2, count=True) for name in "ab"})
    theirs, ids = torch.nn.Embedding(3, 2, sparse=True), torch.tensor([1])
    optimizer = sl.SparseAdam(ours, lr=0.1)
    ours.tables["a"].put(ids, torch.ones(1, 2))

    def forward(ids):
        found, own = ours({"a": ids, "b": ids}), theirs(ids)
        # Were this to break the graph, the dropped feature would be one of its outputs.
        loss = found["a"].sum() + ours.tables["a"].sample(2, power=0)[1].sum()
        return (loss,) if use == "dropped" else (loss, found["b"], own)

    loss, *rest = (torch.compile(forward, backend="aot_eager") if is_compiled else forward)(ids)
    (loss + 0 * sum(rest).sum() if use == "times zero" else loss).backward()
    optimizer.step()
    has_gradient = theirs.weight.grad is not None
    assert ours.tables["b"].counts(ids).item() == len(ours.tables["b"]) == has_gradient
    if use != "returned" or not is_compiled:  # where torch makes up a gradient of zeros
        assert has_gradient == (use == "times zero")


def test_inductor_would_leave_our_ops_and_their_results_out_of_a_cuda_graph():
    from torch._inductor import config, utils

    module, verdicts = sl.EmbeddingCollection(["a", "b"], 4), []

    def look(nodes):
        verdicts.extend(utils.is_cudagraph_unsafe_op(x.node) for x in nodes if x.is_extern())
        return nodes

    with config.patch(_pre_fusion_custom_pass=look, fx_graph_cache=False):
        torch.compile(lambda ids: module(ids))(torch.tensor([[1, 2]])).sum().backward()
    assert len(verdicts) >= 4 and all(verdicts)
