"""The stream of pieces, as deepcopy, export and the move into a job use it."""

import contextlib
import copy
import pickle
import tempfile

import numpy as np
import pytest
import torch
from checkpointed import churn, contents
from helpers import assert_equal
from table_servers import on_every_store

import sparseloom as sl
from sparseloom.store.embedded import EmbeddedTable
from sparseloom.store.transfer.copier import copy_out
from sparseloom.store.transfer.loader import Loader
from sparseloom.store.transfer.sorted_rows import SortedRows

OPTIONS = [
    {"optimizer": "adam"},
    {"optimizer": "rowwise_adagrad", "dtype": "bfloat16", "admit_after": 2},
    {"optimizer": "ftrl", "max_rows": 60, "evict": "lfu"},
]


@on_every_store
@pytest.mark.parametrize("options", OPTIONS)
def test_a_deep_copy_goes_on_as_a_pickled_one_does(store, options):
    table = store.create_table("table", 3, **options)
    churn(table, 0, steps=10)
    deep, pickled = copy.deepcopy(table), pickle.loads(pickle.dumps(table))
    for each in (deep, pickled):
        churn(each, 1)
        each.shrink(max_idle_steps=6)
    assert_equal(contents(deep), contents(pickled))


def disturbed(sink, table):
    """Writes to the table after each of the first round's pieces, which are small."""
    add, begin, rounds, seeds = sink.add, sink.begin, [], list(range(12))

    def add_and_write(*arguments):
        add(*arguments)
        if seeds and len(rounds) == 1:
            churn(table, seeds.pop(), steps=1)

    sink.begin = lambda *arguments: rounds.append(begin(*arguments))
    sink.add, sink.piece_bytes = add_and_write, 256
    return seeds


@on_every_store
@pytest.mark.parametrize("options", OPTIONS)
def test_a_copy_of_a_changing_table_is_its_last_state(store, options):
    table = store.create_table("table", 3, **options)
    churn(table, 0, steps=30)
    twin = sl.Store().create_table("table", 3, **options)
    with contextlib.closing(Loader({"": twin._handle.backend})) as loader:
        writes_left = disturbed(loader, table)
        copy_out({"": table._handle.backend}, loader)
        loader.finish("")
        loader.install()
    assert len(writes_left) < 10
    assert_equal(contents(twin), contents(table))
    assert twin.shrink(max_idle_steps=5) == table.shrink(max_idle_steps=5) > 0


@on_every_store
def test_sorted_rows_leave_out_what_was_erased_or_replaced_meanwhile(store):
    table = store.create_table("table", 3)
    churn(table, 0, steps=30)
    with tempfile.TemporaryFile() as scratch:
        writes_left = disturbed(copied := SortedRows(scratch), table)
        copy_out({"": table._handle.backend}, copied, weights_only=True)
        assert_equal(tuple(map(torch.from_numpy, copied.items("")[:2])), table.items())
    assert len(writes_left) < 10


@on_every_store
def test_two_loads_of_one_table_by_one_client_do_not_mix(store):
    table = store.create_table("table", 1)
    backend, loaders = table._handle.backend, []
    for key in (1, 2):
        source = EmbeddedTable("source", backend.read_options(), backend.optimizer)
        source.put(np.array([key]), np.ones((1, 1), np.float32))
        loaders.append(Loader({"": backend}))
        copy_out({"": source}, loaders[-1])
    for key, loader in enumerate(loaders, 1):
        loader.finish("")
        loader.install()
        assert table.items()[0].tolist() == [key]
