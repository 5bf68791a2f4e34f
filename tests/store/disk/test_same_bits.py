"""A table on disk gives the bits of one in memory, whatever is done to both."""

import copy
import itertools
import os
import pickle
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import table_servers
import torch
from checkpointed import load, save
from helpers import EXTREME_IDS, OPTIMIZERS, assert_equal
from step_model import fault_at, raising, takes_signals
from training_job import Model, own_batches

import sparseloom as sl
from sparseloom.store.commit import shard_step
from sparseloom.store.disk import fetching, files, reads
from sparseloom.store.options import OptimizerSettings
from sparseloom.store.transfer import sorted_rows


class Twins:
    """Each call goes to a module on disk and to one in memory, and their results must be equal."""

    def __init__(self, seed, folder, make=None, budgets=(1, 7, 150)):
        self.random = choose = random.Random(seed)
        self.dim, self.folder = choose.choice([1, 3, 16, 70]), folder
        options = {"seed": seed, "count": True, "dtype": choose.choice(["float32", "bfloat16"])}
        options |= choose.choice(
            [{}, {"max_rows": 400}, {"max_rows": 300, "evict": "lfu", "admit_after": 2}]
        )
        tier = {"disk": folder, "memory_rows": choose.choice(budgets)}
        make = make or sl.Store().create_table
        tables = make("disk", self.dim, **options, **tier), make("memory", self.dim, **options)
        self.modules = [sl.EmbeddingBag(self.dim, table=each, mode="mean") for each in tables]
        self.choose_optimizer(list(OPTIMIZERS.values())[seed % len(OPTIMIZERS)])

    def choose_optimizer(self, kind=None):
        kind = kind or self.random.choice(list(OPTIMIZERS.values()))
        self.optimizers = [kind(each, lr=0.1, reset_state=True) for each in self.modules]

    def both(self, call):
        assert_equal(*(call(each.table) for each in self.modules))

    def ids(self):
        some = torch.randint(self.random.choice([30, 900]), (self.random.choice([0, 4, 200]),))
        return torch.cat([some, torch.tensor(EXTREME_IDS[: self.random.choice([2, 4])])])

    def train(self):
        batches = [self.ids().view(-1, 2) for _ in range(5)]
        results = []
        for module, optimizer in zip(self.modules, self.optimizers, strict=True):
            results.append([])
            for batch in sl.prefetch(batches, module, depth=self.random.choice([0, 1, 3])):
                results[-1].append(module(batch))
                results[-1][-1].square().sum().backward()
                optimizer.step()
        assert_equal(*results)

    def edit(self):
        ids, pin, keep = self.ids(), self.random.random() < 0.1, self.random.random() < 0.5
        rows, gone = torch.randn(len(ids), self.dim), self.ids()
        self.both(lambda table: table.put(ids, rows, pin=pin, keep_state=keep) or table.erase(gone))

    def shrink(self):
        ids, idle = self.ids(), self.random.choice([10, 40])
        self.both(lambda table: table.record(ids, 1.0, 0.0) or table.shrink(max_idle_steps=idle))

    def read(self):
        ids, queries = self.ids(), torch.randn(3, self.dim)
        self.both(lambda table: (table.lookup(ids), table.contains(ids), table.counts(ids)))
        if len(self.modules[0].table) >= 2:
            self.both(lambda table: table.topk(queries, 2))
            self.both(lambda table: table.sample(9, power=0, generator=torch.Generator()))

    def exchange_checkpoints(self):
        for number, module in enumerate(self.modules):
            save(self.folder / f"saved-{number}", module.table, incremental=True)
        for number, module in enumerate(self.modules):
            own = number if self.random.random() < 0.7 else 1 - number
            load(self.folder / f"saved-{own}", module.table)

    def reload_state_dicts(self):
        for pair in (self.modules, self.optimizers):
            states = [each.state_dict() for each in pair]
            for each, state in zip(pair, states, strict=True):
                each.load_state_dict(state)

    def run(self, steps):
        often = [self.train] * 6 + [self.edit, self.read] * 3 + [self.shrink]
        seldom = [self.choose_optimizer, self.exchange_checkpoints, self.reload_state_dicts]
        for _ in range(steps):
            self.random.choice(often + seldom)()
            self.both(lambda table: table.items())
        self.both(lambda table: torch.from_numpy(table._handle.settled().optimizer_state().values))
        self.both(lambda table: pickle.loads(pickle.dumps(copy.deepcopy(table))).items())
        chunks = list(self.modules[0].table.chunks(50))
        assert sum(len(ids) for ids, _ in chunks) == len(self.modules[1].table)


@pytest.mark.parametrize("seed", range(15))
def test_any_sequence_of_calls(tmp_path, seed):
    Twins(seed, tmp_path).run(40)


@pytest.mark.parametrize("seed", range(15, 25))
def test_a_table_that_fits_for_a_while(tmp_path, seed):
    Twins(seed, tmp_path, budgets=(350, 600, 800, 5000)).run(40)


@table_servers.on_stores("shm", "mixed")
@pytest.mark.parametrize("seed", range(3))
def test_any_sequence_of_calls_to_servers(tmp_path, store, seed):
    Twins(seed, tmp_path, store.create_table).run(20)


@pytest.mark.parametrize("lacking", ["direct I/O", "asynchronous I/O", "room for a batch"])
def test_it_works_on_a_system_without(tmp_path, monkeypatch, lacking):
    if lacking == "direct I/O":
        monkeypatch.setattr(files, "can_read_directly", lambda: False)
    elif lacking == "asynchronous I/O":
        monkeypatch.setattr(reads, "_idle_contexts", [12345])  # Linux refuses each request
    else:
        monkeypatch.setattr(reads, "_BATCH_BYTES", 20_000)
        monkeypatch.setattr(fetching, "_ROWS_AT_ONCE", 7)
    twins = Twins(7, tmp_path)
    twins.run(20)
    assert twins.modules[0].table.stats()["disk"]["rows_on_disk"] > 0


def test_mixed_features_traced_with_tables_of_both_kinds(tmp_path):
    def trained(**tier):
        torch.manual_seed(0)
        model = sl.EmbeddingDict(
            {
                "user": sl.Feature(4, max_norm=0.05, **tier),
                "item": sl.Feature(4, table="items", mode="max", padding_id=3),
                "seen": sl.Feature(8, mode=None, dtype="float16", **tier),
            }
        )
        optimizer = sl.SparseAdam(model, lr=0.1)

        @sl.trace
        def step(batch):
            sum(each.square().sum() for each in model(batch).values()).backward()
            optimizer.step()

        batches = [
            {name: torch.randint(500, (20, 3)) for name in model.features} for _ in range(30)
        ]
        for batch in sl.prefetch(batches, model):
            step(batch)
        assert step.trace_count == 1
        return model.state_dict(), optimizer.state_dict()["state"]

    assert_equal(trained(disk=tmp_path, memory_rows=30), trained())


def test_threads_that_read_train_and_save_beside_compaction(tmp_path):
    """Every row's values stay equal to each other, and end as the number of its updates."""
    table = sl.Store().create_table("t", 16, init="zeros", lr=1.0, disk=tmp_path, memory_rows=200)
    is_done, torn = threading.Event(), []

    def read():
        while not is_done.is_set():
            for ids in sl.prefetch([torch.randint(3000, (100,)) for _ in range(5)], table):
                torn.append(bool(table.lookup(ids).diff().any()))
            torn.append(bool(copy.deepcopy(table).items()[1].diff().any()))

    reader, counts = threading.Thread(target=read), torch.zeros(3000)
    reader.start()
    try:
        for _ in range(300):
            ids = torch.randint(3000, (150,))
            table.update(ids, -torch.ones(150, 16))
            counts += ids.bincount(minlength=3000)
    finally:
        is_done.set()
        reader.join()
    assert torn and not any(torn)
    assert_equal(table.lookup(torch.arange(3000))[:, 0], counts)


def test_a_table_cannot_grow_under_a_commit_that_is_finding_its_rows(tmp_path, monkeypatch):
    store, ids, run_tasks = sl.Store(), torch.arange(200_000), shard_step.run_tasks
    table = store.create_table("t", 1, init="zeros", disk=tmp_path, memory_rows=9)
    table.put([0], [[0.0]])
    lock, tries = table._handle.backend.lock, []

    def grow_unless_locked():
        if lock.acquire(blocking=False):
            table.put(ids, torch.zeros(len(ids), 1))
            lock.release()

    def run_after_a_writer(*work):
        with ThreadPoolExecutor(1) as pool:
            tries.append(pool.submit(grow_unless_locked).result())
        return run_tasks(*work)

    monkeypatch.setattr(shard_step, "run_tasks", run_after_a_writer)
    with sl.use_store(store):
        step = "t", ids[-5:], torch.ones(5, 1), "s", 0, 0, 1, 1.0, 1.0
        sl.sparse_gradient_commit_wait(sl.sparse_gradient_commit_async(*step))
    assert tries and table.lookup(ids[-5:]).sum() == -5


def test_ctrl_c_anywhere_in_a_change_of_optimizer_keeps_the_rows(tmp_path):
    ids, rows = torch.arange(100), torch.randn(100, 16)
    for place in itertools.count():
        table = sl.Store().create_table("t", 16, optimizer="adam", disk=tmp_path, memory_rows=9)
        backend = table._handle.backend
        table.update(ids, rows)
        before = table.items()
        try:
            with fault_at(place, takes_signals, raising(KeyboardInterrupt)):
                backend.configure(OptimizerSettings("adagrad"), reset_state=True)
            break
        except KeyboardInterrupt:
            state = backend.optimizer_state().values
            assert state.all() or not state.any()
            table.put(*before, keep_state=True)
            assert_equal(table.items(), before)
            assert (backend.optimizer_state().values == state).all()
    assert place > 20


def test_ctrl_c_anywhere_in_the_write_that_outgrows_memory_keeps_rows_and_state(tmp_path):
    ids, rows = torch.arange(100), torch.randn(100, 4)
    for place in itertools.count():
        options = {"optimizer": "rowwise_adagrad", "disk": tmp_path, "memory_rows": 40}
        table = sl.Store().create_table("t", 4, **options)
        backend = table._handle.backend
        table.update(ids[:40], rows[:40])
        table.erase(ids[30:35])
        before, state = table.lookup(ids[:30]), backend.optimizer_state().values[:30]
        assert not backend.storage.is_tiered
        try:
            with fault_at(place, takes_signals, raising(KeyboardInterrupt)):
                backend.storage.reserve(60)
            break
        except KeyboardInterrupt:
            for some in ids[30:].split(10):
                table.put(some, rows[some])
            assert table.stats()["disk"]["rows_on_disk"] == 60
            assert_equal(table.lookup(ids), torch.cat([before, rows[30:]]))
            assert (backend.optimizer_state().values[:30] == state).all()
    assert place > 20


@pytest.mark.parametrize("dtype", [None, "int8"])
def test_exports_stream_in_the_order_of_the_disk(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(sorted_rows, "_MOST_SORTED_BYTES", 0)
    monkeypatch.setattr(sorted_rows, "_PART_BYTES", 1000)
    tiers = {"disk": {"disk": tmp_path, "memory_rows": 50}, "memory": {}}
    for name, tier in tiers.items():
        torch.manual_seed(0)
        model = sl.Embedding(8, count=True, **tier)
        for size in (3000, 200, 200):
            model.table.update(torch.randint(3000, (size,)), torch.randn(size, 8))
            model.table.erase(torch.randint(3000, (20,)))
            sl.export(model, torch.arange(2), tmp_path / name, dtype=dtype, incremental=True)
    assert len(list((tmp_path / "disk").glob("delta-*"))) == 2
    ids = torch.arange(3100)
    for mmap in (False, True):
        loaded = [sl.load_model(tmp_path / name, mmap=mmap) for name in tiers]
        assert_equal(*((each(ids), each.tables["Embedding"].counts(ids)) for each in loaded))


def train_until_killed(folder, tier, kill_at):
    torch.manual_seed(0)
    model = Model()
    model.tables = sl.EmbeddingCollection(["user", "item"], dim=512, **tier)
    model.head = torch.nn.Linear(1024, 1)
    sl.broadcast_parameters(model)
    optimizers = [torch.optim.Adam(model.parameters()), sl.SparseAdagrad(model, lr=0.05)]
    first = sl.load_checkpoint(folder, model, optimizers, missing_ok=True) or 0
    batches = sl.prefetch(own_batches(12 - first, first), model, ids=lambda batch: batch[0])
    for step, (ids, labels) in enumerate(batches, first + 1):
        model.zero_grad()
        (model(ids) - labels).square().mean().backward()
        sl.average_gradients(model)
        for each in optimizers:
            each.step()
        if step == kill_at and sl.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        if step % 4 == 0:
            sl.save_checkpoint(folder, model, optimizers, extra=step, incremental=True)
    return first, model.state_dict(), model.tables.tables["user"].stats().get("disk")


def test_a_killed_job_of_two_ranks_resumes_to_the_bit(tmp_path):
    tier = {"disk": tmp_path / "rows", "memory_rows": 2}
    with pytest.raises(sl.SparseloomError):
        sl.launch(train_until_killed, 2, (tmp_path / "killed", tier, 10))
    first, state, stats = sl.launch(train_until_killed, 2, (tmp_path / "killed", tier, None))[0]
    assert (first, stats["rows_on_disk"] > 0) == (8, True)
    assert_equal(state, sl.launch(train_until_killed, 2, (tmp_path / "whole", {}, None))[0][1])
