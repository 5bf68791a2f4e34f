"""Gradients that a device has summed behave as those that the host has."""

import copy
import math

import pytest
import torch
from helpers import OPTIMIZERS, assert_close, assert_equal, random_offsets, unchanged
from table_servers import on_stores

import sparseloom as sl
from sparseloom.ops.support.gpu import gradients


def on_both(device, train, module):
    """The states of the module, trained here, and of its copy that was trained on the device."""
    there = copy.deepcopy(module).to(device)
    for own, place in ((module, "cpu"), (there, device)):
        torch.manual_seed(0)
        train(own, lambda found, place=place: (found * torch.randn(found.shape).to(place)).sum())
    assert_close(there.state_dict(), module.state_dict())
    return there


@pytest.mark.parametrize("passes", [1, 2, 7])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_passes_add_up_and_are_counted(device, kind, passes):
    def train(module, loss_of):
        optimizer = OPTIMIZERS[kind](module, lr=0.1)
        for step in range(3):
            for _ in range(passes if step == 1 else 1):
                loss_of(module(torch.randint(12, (9, 3)))).backward()
            optimizer.step()

    features = {"a": "one", "b": "two", "c": "one"}
    there = on_both(device, train, sl.EmbeddingCollection(features, 5, count=True, padding_id=0))
    assert there.tables["b"].counts(torch.arange(12)).sum() > 15


@pytest.mark.parametrize("mode", ["sum", "mean", "max", "sqrtn"])
def test_long_runs_of_one_id_are_summed_in_pieces(device, mode, monkeypatch):
    monkeypatch.setattr(gradients, "_MOST_KEYS", 6000)

    def train(module, loss_of):
        offsets = random_offsets(3000, 8)
        loss_of(module((300 ** torch.rand(int(offsets[-1]))).long(), offsets[:-1])).backward()
        sl.SparseSGD(module, 0.1).step()

    on_both(device, train, sl.EmbeddingBag(3, mode=mode, padding_id=2))


@pytest.mark.parametrize("options", [{"dtype": "float16"}, {"max_rows": 8}, {"max_norm": 0.1}])
def test_other_kinds_of_table(device, options):
    def train(module, loss_of):
        optimizer = sl.SparseSGD(module, 0.5)
        for _ in range(6):
            loss_of(module(torch.randperm(20)[:6])).backward()
            optimizer.step()

    on_both(device, train, sl.Embedding(4, **options))


def test_tables_that_modules_share_get_the_gradients_of_all(device):
    def train(modules, loss_of):
        optimizer = sl.SparseAdagrad(modules, 0.1)
        for _ in range(3):
            ids = torch.randint(9, (5, 2))
            (loss_of(modules[0](ids)) + loss_of(modules[1](ids))).backward()
            sl.clip_grad_norm_(modules, 0.5)
            optimizer.step()

    both = sl.EmbeddingCollection(["a", "b"], 4)
    on_both(device, train, torch.nn.ModuleList([both, sl.Embedding(4, table=both.tables["b"])]))


@pytest.mark.parametrize("passes", [2, 6])
@pytest.mark.parametrize("reader", ["clip", "optimizers", "another module"])
def test_tables_of_one_lookup_may_take_in_their_sums_one_by_one(device, reader, passes):
    def train(modules, loss_of):
        owners = modules[0].tables.values() if reader == "optimizers" else [modules]
        optimizers = [sl.SparseSGD(each, 1.0) for each in owners]
        for number in range(passes):
            loss_of(modules[0](torch.randint(6, (5, 3)) + 4 * number)).backward()
            if reader == "another module":
                loss_of(modules[1](torch.randint(6, (5,)))).backward()
        if reader == "clip":
            sl.clip_grad_norm_(modules, 2.0)
        for optimizer in optimizers:
            optimizer.step()

    all_three = sl.EmbeddingCollection(["a", "b", "c"], 4, count=True)
    modules = [all_three, sl.Embedding(4, table=all_three.tables["a"])]
    on_both(device, train, torch.nn.ModuleList(modules))


def test_backward_takes_the_ids_of_the_latest_lookup_from_a_buffer(device):
    module, ids = sl.Embedding(1, init="zeros").to(device), torch.tensor([1]).to(device)
    module(ids)
    ids.data.fill_(2)
    loss = module(ids).sum()
    for _ in range(2):
        loss.backward(retain_graph=True)
    sl.SparseSGD(module, 1.0).step()
    assert [each.tolist() for each in module.table.items()] == [[2], [[-2]]]


def test_a_gradient_on_its_way_can_be_dropped_clipped_or_frozen(device):
    def train(module, loss_of):
        optimizer = sl.SparseSGD(module, 1.0)
        for clear in (optimizer.zero_grad, module.zero_grad, optimizer.step):
            loss_of(module([1, 2, 2])).backward()
            clear()
            loss_of(module([2, 3])).backward()
            torch.nn.utils.clip_grad_value_(module.parameters(), 0.3)
            optimizer.step()
        combined = sl.CombinedOptimizer(optimizer)
        combined.param_groups[0]["params"][0].requires_grad_(False)
        loss_of(module([4])).backward()
        optimizer.step()

    assert len(on_both(device, train, sl.Embedding(4)).table) == 3


@on_stores("embedded", "shm")
@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("bad", [math.nan, math.inf, 1e17])
def test_an_unusable_gradient_is_named_and_changes_nothing(store, device, bad, passes):
    tables = {name: store.create_table(name, 2, init="zeros") for name in "ab"}
    module = sl.EmbeddingCollection(tables, 2, padding_id=0).to(device)
    optimizer, grad = sl.SparseSGD(module, 1.0), torch.ones(2, 2, 2)
    grad[1, 1, 0] = bad
    for _ in range(passes):
        module(torch.tensor([[1, 2], [3, 4]])).backward(grad.to(device))
    with unchanged(*tables.values()), pytest.raises(sl.CommitError, match=r"'b'.* id 4"):
        optimizer.step()
        len(tables["a"])  # a server's answer comes with the next call
    optimizer.zero_grad()
    module(torch.tensor([[1, 2], [3, 0]])).backward(grad.to(device))  # on padding it is nothing
    optimizer.step()
    assert tables["b"].items()[1].tolist() == [[-1, -1]]


def test_sums_that_are_large_together_but_not_alone_are_used(device):
    module = sl.Embedding(64, init="zeros").to(device)
    module(torch.arange(64)).backward(torch.full((64, 64), 2.0**55).to(device))
    sl.SparseSGD(module, 2.0**-55).step()
    assert_equal(module.table.items()[1], -torch.ones(64, 64))


@pytest.mark.parametrize("megabytes", [0, 1])
def test_sums_outlast_other_uses_of_a_small_pool(device, pinned_megabytes, megabytes):
    pinned_megabytes(megabytes)
    module, ids = sl.Embedding(17, init="zeros").to(device), torch.arange(2000)
    optimizer = sl.SparseSGD(module, 1.0)
    for _ in range(8):
        module(ids).sum().backward()
        sl.clip_grad_norm_(module, 1e9)
        module(ids + 5000)
        optimizer.step()
    assert_equal(module.table.items()[1], torch.full((2000, 17), -8.0))
