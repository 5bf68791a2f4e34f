"""Rows that `prefetch` has sent ahead give the results of those that are read in their turn."""

import copy
import random
import threading

import pytest
import table_servers
import torch
from helpers import assert_equal, random_offsets
from table_servers import on_every_store

import sparseloom as sl
from sparseloom.ops.support.gpu import rows as device_rows


@pytest.fixture
def taken(monkeypatch):
    """Gets an item for each lookup that used what was sent ahead."""
    calls, patched = [], device_rows._patched
    monkeypatch.setattr(device_rows, "_patched", lambda *a: calls.append(1) or patched(*a))
    return calls


def trained(model, batches, look_up=lambda model, batch: model(batch)):
    optimizer, results = sl.SparseAdagrad(model, 0.5), []
    for batch in batches:
        found = look_up(model, batch)
        found.square().sum().backward()
        optimizer.step()
        results.append(found.detach().cpu())
    return results, model.state_dict()


def bags(count):
    offsets = random_offsets(count, 4)
    return torch.randint(30, (int(offsets[-1]),)), offsets


def mixed():
    features = {
        "a": sl.Feature(4),
        "b": sl.Feature(4, table="a", mode=None),
        "c": sl.Feature(2, mode="max"),
    }
    return sl.EmbeddingDict(features)


MODULES = {
    "embedding": (lambda: sl.Embedding(4, padding_id=0), lambda: torch.randint(30, (5, 2))),
    "bounded": (lambda: sl.Embedding(4, max_rows=12), lambda: torch.randint(30, (8,))),
    "half": (lambda: sl.Embedding(4, dtype="bfloat16"), lambda: torch.randint(30, (8,))),
    "cached": (lambda: sl.Embedding(4, cache_rows=16), lambda: torch.randint(30, (8,))),
    "growing": (lambda: sl.Embedding(4), lambda: torch.randint(9000, (3000,))),
    "bags": (lambda: sl.EmbeddingCollection(["a", "b"], 4, mode="mean"), lambda: bags(10)),
}


@pytest.mark.parametrize("kind", MODULES)
def test_training_has_the_same_bits(device, taken, kind):
    make, draw = MODULES[kind]
    plain, batches = make().to(device), [draw() for _ in range(10)]
    ahead = copy.deepcopy(plain)
    assert_equal(trained(ahead, sl.prefetch(batches, ahead)), trained(plain, batches))
    assert len(taken) == 10


def test_tables_on_disk(device, taken, tmp_path):
    plain, ahead = (
        sl.Embedding(4, seed=1, **options).to(device)
        for options in ({}, {"disk": tmp_path, "memory_rows": 10})
    )
    batches = [torch.randint(60, (8,)) for _ in range(12)]
    assert_equal(trained(ahead, sl.prefetch(batches, ahead))[0], trained(plain, batches)[0])
    assert len(taken) == 12


def test_mixed_features(device, taken):
    def look_up(model, batch):
        return torch.cat([each.flatten() for each in model(batch).values()])

    plain = mixed().to(device)
    ahead = copy.deepcopy(plain)
    batches = [{"a": bags(5), "b": torch.randint(30, (5, 3)), "c": bags(5)} for _ in range(6)]
    expected = trained(plain, batches, look_up)
    assert_equal(trained(ahead, sl.prefetch(batches, ahead), look_up), expected)
    assert len(taken) == 6 * 3


@pytest.mark.parametrize("is_traced", [False, True])
def test_one_prefetch_inside_another_serves_both_modules(device, taken, is_traced):
    def look_up(model, batch):
        return model[0](batch[0]) * model[1](batch[1])

    plain = torch.nn.ModuleList(sl.Embedding(4, init_scale=1) for _ in range(2)).to(device)
    ahead, batches = copy.deepcopy(plain), [list(torch.randint(9, (2, 6))) for _ in range(8)]
    inner = sl.prefetch(batches, ahead[0], ids=lambda each: each[0])
    outer = sl.prefetch(inner, ahead[1], ids=lambda each: each[1])
    run = sl.trace(lambda batch: look_up(ahead, batch), state=[ahead]) if is_traced else None
    with torch.no_grad():
        for batch in outer:
            found = run(batch) if run else look_up(ahead, batch)
            assert_equal(found.cpu(), look_up(plain, batch).cpu())
    assert len(taken) >= 12


@on_every_store
def test_no_write_of_any_client_leaves_a_stale_row(store, device, taken, request, tmp_path):
    table = writer = store.create_table("t", 4, seed=1)
    if (kind := request.node.callspec.params["store"]) in ("shm", "tcp", "shards", "shm-shards"):
        other = table_servers.connect(request.getfixturevalue("three_servers"), kind)
        request.addfinalizer(other.close)
        writer = other.table("t")
    module, owner = sl.Embedding(4, table=table).to(device), sl.Embedding(4, table=writer)
    table.put(torch.arange(20), torch.randn(20, 4))
    sl.save_checkpoint(tmp_path, owner)
    writes = [
        lambda ids: writer.update(ids, torch.ones(len(ids), 4)),
        lambda ids: writer.put(ids, torch.randn(len(ids), 4)),
        lambda ids: writer.erase(ids),
        lambda ids: (writer.erase(ids), writer.put(ids + 1, torch.randn(len(ids), 4))),
        lambda ids: writer.put(torch.randint(2**40, (600,)), torch.ones(600, 4)),
        lambda ids: sl.load_checkpoint(tmp_path, owner),
    ]
    choose = random.Random(0).choice
    for ids in sl.prefetch([torch.randint(40, (15,)) for _ in range(60)], module):
        choose(writes)(ids[:5].unique())
        assert_equal(module(ids).detach().cpu(), table.lookup(ids))
    assert len(taken) == 60


def test_a_writer_that_never_pauses(device):
    module, ids = sl.Embedding(32, init="zeros").to(device), torch.arange(3000)
    stop = threading.Event()

    def write():
        while not stop.is_set():
            module.table.update(ids, -torch.ones(3000, 32), lr=1.0)

    writer = threading.Thread(target=write)
    writer.start()
    try:
        for batch in sl.prefetch([ids] * 40, module):
            before = module.table.lookup(ids[:1])[0, 0]
            (found,) = module(batch).detach().cpu().unique()
            assert found >= before
    finally:
        stop.set()
        writer.join()


def test_a_batch_that_was_changed_or_skipped_is_looked_up_as_it_is(device, taken):
    module = sl.Embedding(4).to(device)
    for number, ids in enumerate(sl.prefetch([torch.arange(5) + n for n in range(30)], module)):
        if number % 3:
            ids.numpy()[2] += 100 * (number % 3 == 1)
            assert_equal(module(ids).detach().cpu(), module.table.lookup(ids))
    assert len(taken) == 10 and not module.table._handle.lookups_ahead


def test_ids_on_the_device_are_looked_up_in_their_turn(device, taken):
    module = sl.Embedding(4).to(device)
    for ids in sl.prefetch([torch.arange(n).to(device) for n in range(6)], module):
        assert_equal(module(ids).detach().cpu(), module.table.lookup(ids.cpu()))
    assert not taken
