"""The stream of pieces, as checkpoints, deepcopy, export and the move into a job use it."""

import contextlib
import copy
import pickle
import random
import tempfile
from unittest import mock

import numpy as np
import pytest
import torch
from checkpointed import NO_MODEL, base_of, churn, contents, load, save
from helpers import assert_equal
from table_servers import on_every_store, on_stores

import sparseloom as sl
from sparseloom.store.embedded import EmbeddedTable
from sparseloom.store.local import frozen
from sparseloom.store.transfer import copier
from sparseloom.store.transfer.copier import copy_out
from sparseloom.store.transfer.loader import Loader, copy_table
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


def disturb(table, chance):
    """One write of any kind."""
    ids = torch.tensor([chance.randrange(-150, 150) * (2**55 + 1) for _ in range(25)])
    rows = torch.full((len(ids), table.dim), chance.random())
    writes = {
        lambda: table.update(ids, rows): 12,
        lambda: table.put(ids[:6], rows[:6]): 4,
        lambda: table.put(ids[:2], rows[:2], pin=True): 1,
        lambda: table.erase(ids[:8]): 5,
        lambda: table.record(ids[:3], torch.ones(3), torch.zeros(3)): 2,
        lambda: table.shrink(decay=0.5, max_idle_steps=40): 1,
    }
    chance.choices(list(writes), list(writes.values()))[0]()


@contextlib.contextmanager
def writing_meanwhile(write):
    """Before each of a copy's pieces, which are small. Yields a list with an entry for each."""
    ask, writes = copier.ask, []

    def write_and_ask(shard, op, fields):
        if op == "pieces":
            with mock.patch.object(copier, "ask", ask):
                writes.append(write())
            fields = {**fields, "size": 128}
        return ask(shard, op, fields)

    with mock.patch.object(copier, "ask", write_and_ask):
        yield writes


@on_every_store
@pytest.mark.parametrize("options", [*OPTIONS, {"count": True, "max_rows": 90, "admit_after": 2}])
def test_a_checkpoint_of_a_changing_table_is_its_state_at_the_call(store, options, tmp_path):
    chance, pieces, bases = random.Random(0), 0, set()
    for run in range(4):
        table, copied, expected = (store.create_table(f"{n}{run}", 3, **options) for n in "abc")
        churn(table, run, steps=20 + 10 * run)
        save(folder := tmp_path / str(run), table)
        for incremental in (True, False):
            for _ in range(run):
                disturb(table, chance)
            copy_table(table._handle.settled(), expected._handle.settled())
            with writing_meanwhile(lambda: disturb(table, chance)) as writes:  # noqa: B023
                bases.add(base_of(save(folder, table, incremental=incremental)))
            pieces += len(writes)
            load(folder, copied)
            assert_equal(contents(copied), contents(expected))
            for each in (copied, expected):  # which shows the admission counts
                churn(each, 99, steps=8)
            assert_equal(contents(copied), contents(expected))
    assert pieces > 60 and len(bases) > 1


@on_every_store
@pytest.mark.parametrize("incremental", [False, True])
def test_a_copy_outlasts_new_optimizer_state_a_load_and_the_table_itself(
    store, incremental, tmp_path
):
    module = sl.Embedding(3, table=store.create_table("table", 3, optimizer="rowwise_adagrad"))
    table, copied = module.table, store.create_table("copied", 3)
    churn(table, 0, steps=30)
    save(tmp_path, table)
    churn(table, 1, steps=3)
    expected = contents(table)
    writes = [
        lambda: (sl.SparseAdam(module, reset_state=True), churn(table, 2)),
        lambda: (module.load_state_dict(sl.Embedding(3).state_dict()), store.drop_table("table")),
    ]
    with writing_meanwhile(lambda: writes and writes.pop(0)()):
        version = save(tmp_path, table, incremental=incremental)
    assert not writes and (base_of(version) is not None) == incremental
    load(tmp_path, copied)
    assert_equal(contents(copied), expected)


@on_every_store
def test_a_copy_has_no_admission_counts_from_after_a_state_dicts_load(store, tmp_path):
    module = sl.Embedding(3, table=store.create_table("table", 3, admit_after=2))
    table, copied = module.table, store.create_table("copied", 3, admit_after=2)
    table.update([1], torch.ones(1, 3))

    def write():
        module.load_state_dict(module.state_dict())
        table.update([1, 2], torch.ones(2, 3))

    writes = [write]
    with writing_meanwhile(lambda: writes and writes.pop()()):
        save(tmp_path, table)
    assert table.items()[0].tolist() == [1]
    load(tmp_path, copied)
    copied.update([1, 2], torch.ones(2, 3))
    assert copied.items()[0].tolist() == [1]


@on_every_store
def test_sorted_rows_are_those_from_before_any_write(store):
    table, chance = store.create_table("table", 3), random.Random(0)
    churn(table, 0, steps=30)
    expected = table.items()
    with tempfile.TemporaryFile() as scratch:
        with writing_meanwhile(lambda: disturb(table, chance)) as writes:
            copy_out({"": table._handle.backend}, copied := SortedRows(scratch), weights_only=True)
        assert_equal(tuple(map(torch.from_numpy, copied.items("")[:2])), expected)
    assert len(writes) > 10


def test_a_write_never_fails_for_a_copys_sake(store, tmp_path):
    table, ids = store.create_table("table", 3), torch.arange(100)
    table.put(ids, torch.zeros(100, 3))

    def write_without_memory():
        with mock.patch.object(frozen, "Batch", side_effect=MemoryError("injected")):
            table.put(ids, torch.ones(100, 3))

    refusal = pytest.raises(sl.CheckpointError, match="could not be kept: injected")
    with writing_meanwhile(write_without_memory), refusal:
        save(tmp_path, table)
    assert table.lookup(ids).eq(1).all() and not frozen.frozen_now
    assert sl.load_checkpoint(tmp_path, NO_MODEL, missing_ok=True) is None


def test_a_copy_that_has_missed_an_eviction_fails(store, tmp_path):
    table = store.create_table("table", 3, max_rows=50)
    table.put(torch.arange(50), torch.zeros(50, 3))

    def interrupted_write():
        interrupting = mock.patch.object(
            frozen.freezing, "list_freed", side_effect=KeyboardInterrupt
        )
        with interrupting, pytest.raises(KeyboardInterrupt):
            table.update([99], torch.ones(1, 3))

    writes, refusal = [interrupted_write], pytest.raises(sl.CheckpointError, match="interrupted")
    with writing_meanwhile(lambda: writes and writes.pop()()), refusal:
        save(tmp_path, table)


@on_stores("embedded", "disk:embedded")
def test_a_copy_outlasts_one_interrupt_in_a_step_that_evicts(store, tmp_path):
    table = store.create_table("table", 3, max_rows=50)
    table.put(torch.arange(50), torch.randn(50, 3))
    expected, list_freed, interrupts = contents(table), frozen.freezing.list_freed, [1]

    def interrupt_once(*arguments):
        if interrupts and interrupts.pop():
            raise KeyboardInterrupt
        list_freed(*arguments)

    def write():
        interrupting = mock.patch.object(frozen.freezing, "list_freed", interrupt_once)
        with interrupting, pytest.raises(KeyboardInterrupt):
            table.update([98, 99], torch.ones(2, 3))
        table.update([100, 101], torch.ones(2, 3))

    writes = [write]
    with writing_meanwhile(lambda: writes and writes.pop()()):
        save(tmp_path, table)
    assert_equal(contents(sl.read_table(tmp_path, "@0")), expected)


@on_every_store
def test_a_copy_ends_though_the_table_grows_faster_than_it_is_read(store, tmp_path):
    table, blocks = store.create_table("table", 3), list(torch.arange(1000, 9000).view(-1, 40))
    table.put(torch.arange(30), torch.randn(30, 3))
    expected = contents(table)
    with writing_meanwhile(lambda: blocks and table.update(blocks.pop(), torch.ones(40, 3))):
        save(tmp_path, table)
    assert len(blocks) > 100
    assert_equal(contents(sl.read_table(tmp_path, "@0")), expected)


def test_a_copy_may_start_while_a_finished_one_is_closed_without_the_lock(store):
    table = store.create_table("table", 3)
    table.put(torch.arange(5), torch.zeros(5, 3))
    storage = table._handle.backend.storage
    first, second = (frozen.FrozenRows(storage, None, False) for _ in range(2))
    first.start()
    first.read_on()
    assert first.is_finished

    class StartsTheSecond(tuple):
        """As another thread would, just after the first has looked at the listeners."""

        def __contains__(self, each):
            return each in list(self)

        def __iter__(self):
            second.start()
            return super().__iter__()

    storage.frozen = StartsTheSecond()
    first.close()
    with contextlib.closing(second):
        table.put([0], torch.ones(1, 3))
        second.read_on()
        batch = second.take_batch()
    assert len(batch) == 5 and not batch.weights[:5].any()


def test_only_the_rows_that_change_are_kept_and_each_once(store):
    table, ids = store.create_table("table", 64), torch.arange(20_000)
    table.put(ids, torch.zeros(len(ids), 64))
    with contextlib.closing(copier.Copy({"": table._handle.backend})) as copy:
        copy.freeze()
        for _ in range(3):
            table.update(ids[::100], torch.ones(200, 64))
            table.put(-1 - ids[:50], torch.ones(50, 64))
        (rows,) = frozen.frozen_now
        assert sum(map(len, rows._batches)) == 200
    assert not frozen.frozen_now and not table._handle.backend.storage.frozen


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
