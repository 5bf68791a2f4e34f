"""Mixed features, sequences and loaded exports give on a device what they give on the CPU."""

import copy

import pytest
import torch
from helpers import assert_close, random_offsets
from table_servers import on_stores

import sparseloom as sl


def features(store=None):
    item = {"table": store.create_table("item", 4, seed=1)} if store else {"table": "item"}
    return {
        "item": sl.Feature(4, **item),
        "history": sl.Feature(4, mode=None, padding_id=0, **item),
        "tags": sl.Feature(2, mode="mean", seed=1),
        "best": sl.Feature(2, mode="max", seed=2),
        "priced": sl.Feature(3, weighted=True, seed=3),
    }


def batch_of(size, is_ragged=False):
    def bags():
        offsets = random_offsets(size, 3)
        return torch.randint(9, (int(offsets[-1]),)), offsets

    priced = bags()
    return {
        "item": torch.randint(9, (size,)),
        "history": bags() if is_ragged else torch.randint(9, (size, 3)),
        "tags": bags(),
        "best": bags(),
        "priced": (*priced, torch.rand(len(priced[0]))),
    }


def moved(batch, device):
    return torch.utils._pytree.tree_map(lambda each: each.to(device), batch)


class Scorer(torch.nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.tables, self.head = tables, torch.nn.Linear(15, 1)

    def forward(self, batch):
        found = self.tables(batch)
        found["history"] = found["history"].square().sum(1)
        return self.head(torch.cat(list(found.values()), 1))


@pytest.mark.parametrize("is_traced", [False, True])
@pytest.mark.parametrize("ids_on_host", [False, True])
def test_mixed_features_train(device, ids_on_host, is_traced):
    here, batches = Scorer(sl.EmbeddingDict(features())), [batch_of(6) for _ in range(4)]
    there = copy.deepcopy(here).to(device)
    for model, place in ((here, "cpu"), (there, "cpu" if ids_on_host else device)):
        optimizer = sl.SparseSGD(model, 0.5)

        def step(batch, model=model, optimizer=optimizer):
            model(batch).sum().backward()
            optimizer.step()

        run = sl.trace(step, state=[model, optimizer]) if is_traced else step
        for batch in batches:
            run(moved(batch, place))
    assert_close(moved(there.state_dict(), "cpu"), here.state_dict())


@on_stores("embedded", "shards")
@pytest.mark.parametrize("ids_on_host", [False, True])
def test_ragged_sequences_and_their_gradient(store, device, ids_on_host):
    module, batch = sl.EmbeddingDict(features(store)).to(device), batch_of(5, is_ragged=True)
    table, (ids, offsets) = module.tables["history"], batch["history"]
    before = table.lookup(ids) * (ids != 0)[:, None]
    found = module(batch if ids_on_host else moved(batch, device))["history"]
    assert found.is_nested and found.device == found.offsets().device == device
    assert_close([found.values().detach().cpu(), found.offsets().cpu()], [before, offsets])
    found.values().sum().backward()
    sl.SparseSGD(module, 1.0).step()
    repeats = torch.bincount(ids)[ids, None]
    assert_close(table.lookup(ids)[ids != 0], (before - repeats)[ids != 0])
    assert len(module.tables["tags"]) == 0


def test_weights_get_their_gradient(device):
    here, batch, grads = sl.EmbeddingDict(features()), batch_of(6), []
    for module, place in ((here, "cpu"), (copy.deepcopy(here).to(device), device)):
        own = moved(batch, place)
        weights = own["priced"][2].clone().requires_grad_()
        module({**own, "priced": (*own["priced"][:2], weights)})["priced"].square().sum().backward()
        grads.append(weights.grad.cpu())
    assert_close(*grads)


@pytest.mark.parametrize("ids_on_host", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_a_mapped_export_serves_and_follows_deltas(device, tmp_path, dtype, ids_on_host):
    model = Scorer(sl.EmbeddingDict(features())).to(device)
    optimizer, loaded = sl.SparseSGD(model, 0.5), None
    for size in (6, 4, 9):
        batch = moved(batch_of(size), "cpu" if ids_on_host else device)
        model(batch).sum().backward()
        optimizer.step()
        sl.export(model, batch, tmp_path / "model", dtype=dtype, incremental=True)
        loaded = loaded or sl.load_model(tmp_path / "model", mmap=True)
        loaded.refresh()
        found = loaded(batch)
        assert found.device == device
        assert_close(found.cpu(), sl.load_model(tmp_path / "model")(batch).cpu())
        if dtype == "float32":
            assert_close(found.cpu(), model(batch).detach().cpu())
