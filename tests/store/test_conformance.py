"""What `TableBackend` promises, asked of every kind of table. A new kind joins `KINDS`."""

import copy
import pickle
from unittest import mock

import numpy as np
import pytest
import table_servers
import torch
from checkpointed import load, save
from helpers import assert_equal, refused

import sparseloom as sl
from sparseloom.imperative.table import table_for
from sparseloom.store.backend import TableBackend
from sparseloom.store.contents import OptimizerState
from sparseloom.store.embedded import EmbeddedTable
from sparseloom.store.handles import TableHandle
from sparseloom.store.kernels import layout
from sparseloom.store.local.row_access import find
from sparseloom.store.options import OptimizerSettings, parse_options
from sparseloom.store.protocol import exchange
from sparseloom.store.transfer.loader import copy_table

IDS = [-(2**63), -1, 0, 7, 2**63 - 1]
ROWS = torch.arange(10.0).view(5, 2)
OPTIONS = {"init": "zeros", "lr": 0.5, "seed": 3}


class Unviewable(EmbeddedTable):
    """A kind that the package does not know. It hands out rows on request."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.source = self

    def readable_view(self):
        return None

    def check_alive(self):
        pass

    def fetch(self, wanted, out):
        ids = np.concatenate([ids for _, ids in wanted])
        with self.lock:
            out[:] = self.storage.gather(layout.WEIGHTS, find(self.view, ids)).ravel()


KINDS = ["embedded", "unviewable", *table_servers.KINDS, "disk", "disk:shm", "disk:mixed"]


def opened(request, kind, **options):
    if kind in table_servers.KINDS:
        return table_servers.connect(request.getfixturevalue("three_servers"), kind, **options)
    return sl.Store()


@pytest.fixture(params=KINDS)
def make(request, tmp_path_factory):
    def make(name="table", **options):
        if request.param.startswith("disk"):
            options.update(disk=tmp_path_factory.mktemp("disk"), memory_rows=1)
        if request.param == "unviewable":
            backend = Unviewable(name, *parse_options(2, **OPTIONS | options))
            table = table_for(TableHandle(backend))
        else:
            table = store.create_table(name, 2, **OPTIONS | options)
        table.put(IDS, ROWS)
        return table

    with opened(request, request.param.removeprefix("disk:")) as store:
        yield make


def test_every_kind_in_the_package_is_tested_here():
    kinds = {kind.__name__ for kind in TableBackend.__subclasses__()}
    assert kinds == {"EmbeddedTable", "MappedTable", "RemoteTable"}


def test_a_kind_that_lacks_an_operation_cannot_be_made():
    with pytest.raises(TypeError, match="add_to_step"):
        type("Incomplete", (TableBackend,), {})()


def check_reads(table):
    assert_equal(table.lookup([[7, 8]]), torch.tensor([[[6.0, 7.0], [0.0, 0.0]]]))
    assert table.contains([8, -1]).tolist() == [False, True]
    assert_equal(table.items(), (torch.tensor(IDS), ROWS))
    assert sorted(each for ids, _ in table.chunks(2) for each in ids.tolist()) == IDS
    assert (len(table), table.seed, table.stats()["optimizer"]) == (5, 3, "sgd")
    bags = sl.EmbeddingBag(2, table=table, mode="max")
    assert bags([-1, 7, 0], [0, 2]).tolist() == [[6, 7], [4, 5]]


def test_reads(make):
    check_reads(make())


def test_writes(make):
    table = make()
    table.update([7, 7, 9], torch.ones(3, 2))
    assert table.erase([0, 1]) == 1
    table.record([7, 9], 1.0, [1.0, 0.0])
    assert table.shrink(min_score=0.05) == 3
    assert_equal(table.items(), (torch.tensor([7, 9]), torch.tensor([[5, 6], [-0.5, -0.5]])))
    with refused("NaN", table, error=sl.SparseloomError):
        table.update([7], torch.full((1, 2), torch.nan))


def by_an_optimizer(table, other):
    model = sl.EmbeddingCollection({"a": table, "b": other}, 2)
    optimizer = sl.SparseSGD(model, lr=0.5)
    model([[7, 7]]).sum().backward()
    optimizer.step()


def by_a_traced_step(table, other):
    model = sl.EmbeddingCollection({"a": table, "b": other}, 2)
    optimizer = sl.SparseSGD(model, lr=0.25)

    @sl.trace
    def step(ids):
        model(ids).sum().backward()
        optimizer.step()

    for _ in range(2):
        step(torch.tensor([[7, 7]]))


def by_a_push(table, other):
    sl.push_gpups_sparse([table, other], [[[7]]] * 2, [torch.ones(1, 2)] * 2, [2, 2])


def by_hand(table, other):
    for each in (table, other):
        terms = {"session": "s", "step": 0, "rank": 0, "world": 1, "lr": 0.5, "divisor": 1.0}
        handle = sl.sparse_gradient_commit_async(each, [7], torch.ones(1, 2), **terms)
        sl.sparse_gradient_commit_wait(handle)
        sl.sparse_gradient_commit_close(each, dim=2, **terms)


STEPS = [by_an_optimizer, by_a_traced_step, by_a_push, by_hand]


@pytest.fixture
def embedded():
    table = sl.Store().create_table("embedded", 2, **OPTIONS)
    table.put(IDS, ROWS)
    return table


@pytest.mark.parametrize("step", STEPS)
def test_a_gradient_arrives_beside_an_embedded_table_s(make, embedded, step):
    step(table := make(), embedded)
    assert table.lookup([7]).tolist() == embedded.lookup([7]).tolist() == [[5.5, 6.5]]


def test_state_dicts_load(make):
    backend = (table := make(optimizer="adagrad"))._handle.backend
    state = OptimizerState(np.array([7, 8]), np.full((2, 2), 3, np.float32), 4)
    backend.load_optimizer_state(state)
    backend.replace(np.array([7]), np.ones((1, 2), np.float32), 9)
    table.update([7], torch.ones(1, 2))
    assert (table.items()[1].tolist(), table.seed) == ([[0.75, 0.75]], 9)
    ids, values, steps = backend.optimizer_state()
    assert (ids.tolist(), values.tolist(), steps) == ([7], [[4, 4]], 5)
    with refused("trained with adagrad", table):
        backend.check_configurable("adam")
    backend.configure(OptimizerSettings("adam"), reset_state=True)
    assert backend.optimizer_state().values.tolist() == [[0, 0, 0, 0]]


def copies_of(table, folder):
    save(folder / "checkpoint", table)
    loaded = sl.Store().create_table("loaded", 2, **OPTIONS)
    load(folder / "checkpoint", loaded)
    sl.export(sl.Embedding(2, table=table), torch.tensor([1, 2]), folder / "export")
    (exported,) = sl.load_model(folder / "export").tables.values()
    return [loaded, exported, copy.deepcopy(table), pickle.loads(pickle.dumps(table))]


def test_it_can_be_copied_out(make, tmp_path):
    for each in copies_of(make(), tmp_path):
        check_reads(each)


def test_it_can_be_copied_into(make, embedded):
    embedded.update([8], torch.ones(1, 2))
    copy_table(embedded._handle.backend, (table := make())._handle.backend)
    for each in (table, embedded):
        each.update([8], torch.ones(1, 2))
    assert_equal(table.items(), embedded.items())
    assert table.stats()["steps"] == 2


def test_no_attribute_sends_a_request(make):
    handle = make()._handle
    with mock.patch.object(exchange.Exchange, "__init__", side_effect=AssertionError):
        for owner in (handle, handle.backend, *handle.backend.shards):
            assert [getattr(owner, name) for name in dir(owner) if name[0] != "_"]


@pytest.fixture
def mapped(embedded, tmp_path):
    """Some of its rows are the base's, some a delta's, and one of the base's is erased."""
    model = sl.Embedding(2, table=embedded)
    embedded.erase([0])
    embedded.put([7, 8], torch.ones(2, 2))
    sl.export(model, torch.tensor([1, 2]), tmp_path, incremental=True)
    embedded.erase([8])
    embedded.put([0, 7], ROWS[2:4])
    sl.export(model, torch.tensor([1, 2]), tmp_path, incremental=True)
    return sl.load_model(tmp_path, mmap=True).tables["embedded"]


def test_a_mapped_table_is_read_and_refuses_all_else(mapped, embedded, tmp_path):
    check_reads(mapped)
    for change in (
        *(lambda step=step: step(mapped, embedded) for step in STEPS),
        lambda: mapped.put([1], torch.ones(1, 2)),
        lambda: mapped.erase([7]),
        lambda: mapped.shrink(max_idle_steps=0),
        lambda: copy.deepcopy(mapped),
        lambda: pickle.dumps(mapped),
        lambda: save(tmp_path / "checkpoint", mapped),
    ):
        with refused("is mapped from an export", mapped, embedded):
            change()


@pytest.fixture(params=["shm", "shards"])
def read_only(request):
    with opened(request, request.param) as store:
        store.create_table("table", 2, **OPTIONS).put(IDS, ROWS)
    with opened(request, request.param, read_only=True) as store:
        yield store.table("table")


def test_a_read_only_table_is_read_and_copied(read_only, tmp_path):
    for each in (read_only, *copies_of(read_only, tmp_path)):
        check_reads(each)


@pytest.mark.parametrize("step", STEPS)
def test_a_read_only_table_refuses_a_step_before_any_table_changes(read_only, embedded, step):
    with refused("read_only", read_only, embedded):
        step(read_only, embedded)
