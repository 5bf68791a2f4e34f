import gc
import importlib
import itertools
import os
import threading

import pytest
import table_servers
import torch
from helpers import assert_equal

import sparseloom as sl

IDS = torch.arange(4000)
prefetching = importlib.import_module("sparseloom.imperative.nn.prefetch")


@pytest.fixture
def tier(tmp_path):
    return {"disk": tmp_path, "memory_rows": 600}


def fill(*tables):
    for table in tables:
        table.put(IDS, torch.randn(len(IDS), table.dim))
        table.lookup(IDS[-600:])  # so that no earlier row is in memory
    return [table.stats()["disk"]["misses"] for table in tables]


def readers():
    return [each for each in threading.enumerate() if each.name == "sparseloom-prefetch"]


@table_servers.on_stores("embedded", "shm", "shards")
def test_a_data_loader_s_rows_are_in_memory_before_their_step(store, tier):
    tables = {name: store.create_table(name, 4, **tier) for name in "ab"}
    model = torch.nn.Sequential(sl.EmbeddingCollection(tables, 4))
    optimizer, before = sl.SparseSGD(model), fill(*tables.values())
    data = torch.utils.data.TensorDataset(IDS[:2000].view(-1, 2), IDS[:1000])
    loader, order = torch.utils.data.DataLoader(data, 20), []
    for ids, numbers in sl.prefetch(loader, model, ids=lambda batch: batch[0]):
        model(ids).sum().backward()
        optimizer.step()
        order += numbers.tolist()
    stats = [table.stats()["disk"] for table in tables.values()]
    assert order == list(range(1000)) and not readers()
    assert [(each["misses"], each["prefetched"] > 800) for each in stats] == [
        (n, True) for n in before
    ]


def test_every_form_of_input(tier):
    values, offsets = IDS[:6], torch.tensor([0, 2, 6])
    nested = torch.nested.nested_tensor_from_jagged(values, offsets)
    features = {"a": sl.Feature(2, table="t", **tier), "b": sl.Feature(2, table="t", mode=None)}
    for make, batch in [
        (lambda: sl.Embedding(2, **tier), values.view(2, 3)),
        (lambda: sl.Embedding(2, **tier), nested),
        (lambda: sl.Embedding(2, **tier), values.tolist()),
        (lambda: sl.EmbeddingBag(2, **tier), (values, offsets[:-1])),
        (lambda: sl.EmbeddingBag(2, **tier), [values, offsets[:-1], torch.ones(6)]),
        (lambda: sl.EmbeddingCollection({"a": "t", "b": "t"}, 2, **tier), (values, offsets)),
        (lambda: sl.EmbeddingDict(features), {"a": values[:2], "b": nested, "label": None}),
    ]:
        module = make()
        table = module.tables["a"] if hasattr(module, "tables") else module.table
        before = fill(table)
        assert next(sl.prefetch([batch], module)) is batch
        table.lookup(values)
        assert [table.stats()["disk"]["misses"]] == before


def test_it_takes_only_depth_batches_ahead_and_ends_with_its_loop(tier):
    module, taken = sl.Embedding(2, **tier), itertools.count()
    fill(module.table)
    endless = (IDS[next(taken) :][:9] for _ in itertools.count())
    for batch in sl.prefetch(endless, module, depth=3):
        if batch[0] == 5:
            break
    assert (next(taken), readers()) == (9, [])
    with pytest.raises(KeyError):
        for _ in sl.prefetch(endless, module):
            raise KeyError
    gc.collect()
    assert not readers()


def test_readers_leave_one_core_to_the_loop_and_the_loop_keeps_all(tier):
    module, cores = sl.Embedding(2, **tier), os.sched_getaffinity(0)
    fill(module.table)
    for _ in sl.prefetch([IDS[:9]], module):
        fewest = min(len(os.sched_getaffinity(each.native_id)) for each in readers())
    assert (fewest, os.sched_getaffinity(0)) == (max(len(cores) - 1, 1), cores)


def test_errors_come_after_the_batches_before_them(tier):
    def failing():
        yield from IDS[:3].split(1)
        raise KeyError("the source")

    module = sl.Embedding(2, **tier)
    for batches, error, message in [
        (failing(), KeyError, "the source"),
        ([*IDS[:3].split(1), "text", IDS], sl.InvalidArgumentError, "Pass ids="),
    ]:
        seen = []
        with pytest.raises(error, match=message):
            seen.extend(each.item() for each in sl.prefetch(batches, module))
        assert (seen, readers()) == ([0, 1, 2], [])


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
def test_a_loader_that_overwrites_its_batches_is_refused(tier, dtype):
    module, buffer = sl.Embedding(2, **tier), torch.zeros(3, dtype=dtype)
    with pytest.raises(sl.InvalidArgumentError, match="yield a copy of its buffer"):
        next(sl.prefetch((buffer.fill_(n) for n in range(9)), module))
    assert len(list(sl.prefetch([buffer] * 9, module))) == 9


@pytest.mark.parametrize("fresh", [0, 10])
@pytest.mark.parametrize("kind", [torch.clone, lambda each: each.numpy().copy()])
def test_so_is_one_that_overwrites_its_labels_or_begins_late(tier, kind, fresh):
    module, constant = sl.Embedding(2, **tier), kind(torch.tensor([0, torch.nan]))

    def batches(is_reused):
        labels = kind(torch.zeros(3))
        for number in range(20):
            labels = labels if is_reused and number >= fresh else kind(torch.zeros(3))
            labels[1] = number
            yield {"ids": torch.tensor([number]), "labels": labels, "constant": constant}

    assert len(list(sl.prefetch(batches(False), module, ids=lambda each: each["ids"]))) == 20
    with pytest.raises(sl.InvalidArgumentError, match="yield a copy of its buffer"):
        for batch in sl.prefetch(batches(True), module, ids=lambda each: each["ids"]):
            assert batch["labels"][1] == batch["ids"].item()


@pytest.mark.timeout(30)
def test_a_reader_s_own_fault_reaches_the_loop(tier, monkeypatch):
    monkeypatch.setattr(prefetching, "references", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        list(sl.prefetch(IDS[:9].split(1), sl.Embedding(2, **tier)))
    assert not readers()


@pytest.mark.timeout(30)
def test_it_can_be_collected_by_a_thread_that_holds_the_table_s_lock(tier, monkeypatch):
    module, is_reading, apply = sl.Embedding(2, **tier), threading.Event(), prefetching.apply
    monkeypatch.setattr(prefetching, "_JOIN_SECONDS", 0.01)
    # The first batch needs no lock, and the second waits for it.
    monkeypatch.setattr(
        prefetching, "apply", lambda op, ids: ids[0] and (is_reading.set() or apply(op, ids))
    )
    batches = sl.prefetch(IDS[:2].split(1), module)
    with module.table._handle.backend.lock:
        next(batches)
        is_reading.wait()
        del batches
        waiting = readers()
    for each in waiting:
        each.join()
    assert waiting and not readers()


def test_tables_in_memory_get_their_batches_one_at_a_time():
    taken = itertools.count()
    batches = sl.prefetch((IDS[next(taken)] for _ in range(3)), sl.Embedding(2))
    assert_equal(next(batches), IDS[0])
    assert (next(taken), readers()) == (1, [])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"module": torch.nn.Linear(1, 1)}, "Linear has 0"),
        ({"module": torch.nn.ModuleList([sl.Embedding(1), sl.Embedding(1)])}, "has 2; pass that"),
        ({"depth": -1}, "depth must be from 0"),
        ({"ids": 0}, "ids must be a function"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(arguments, message):
    with pytest.raises(sl.InvalidArgumentError, match=message):
        sl.prefetch([], **{"module": sl.Embedding(1), **arguments})
