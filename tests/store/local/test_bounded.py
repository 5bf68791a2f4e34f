"""Admission, eviction and shrinking, where the dict model does not reach."""

import copy
import math
import pickle
import tracemalloc

import pytest
import torch
from helpers import OPTIMIZERS, assert_equal, refused, unchanged
from table_servers import on_every_store, on_servers, on_stores

import sparseloom as sl
from sparseloom.core.memory import headroom
from sparseloom.imperative.distributed.shared_tables import copy_to
from sparseloom.store.local import storage


def touch(table, ids):
    ids = torch.as_tensor(ids)
    table.update(ids, torch.ones(len(ids), table.dim))


def ids_in(table):
    return table.items()[0].tolist()


def train(module, optimizer, ids):
    optimizer.zero_grad()
    module(torch.as_tensor(ids)).sum().backward()
    optimizer.step()


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_reused_row_starts_fresh(store, optimizer):
    reused = store.create_table("reused", 3, seed=1, optimizer=optimizer, max_rows=1)
    fresh = store.create_table("fresh", 3, seed=1, optimizer=optimizer)
    for table in (reused, fresh):
        touch(table, [1])
        table.record([1], 100, 100)
        touch(table, [2])
    size = reused.stats()["bytes"]
    for table in (reused, fresh):
        touch(table, [3])
    assert reused.stats()["bytes"] == size
    assert_equal(reused.items(), (torch.tensor([3]), fresh.lookup([3])))
    assert reused.shrink(min_score=0.01) == 1


def test_a_reused_row_is_not_pinned(store):
    table = store.create_table("table", 1)
    table.put([1], [[1.0]], pin=True)
    table.erase([1])
    touch(table, [2])
    touch(table, [3])
    assert table.shrink(max_idle_steps=0) == 1


@on_every_store
@pytest.mark.parametrize("evict", ["lru", "lfu"])
def test_evaluation_changes_nothing(store, evict):
    table = store.create_table("table", 2, max_rows=30, evict=evict, admit_after=2)
    touch(table, range(200))
    touch(table, range(200))
    module, before = sl.Embedding(2, table=table), table.stats()
    lives = table.__getstate__()["lives"]
    assert before["rows"] == 30
    with unchanged(table):
        for _ in range(3):
            module(torch.arange(500))
    assert table.stats() | {"disk": None} == before | {"disk": None}
    assert_equal(table.__getstate__()["lives"], lives)
    touch(table, range(200, 500))
    assert max(ids_in(table)) < 200


@on_every_store
def test_idleness_counts_from_before_the_first_shrink(store):
    table = store.create_table("table", 1)
    for step in range(10):
        touch(table, [step])
        table.put([100 + step] * 2, [[1.0]] * 2)
        table.erase([-1])
    assert table.shrink(max_idle_steps=3) == 12
    assert ids_in(table) == [6, 7, 8, 9, 106, 107, 108, 109]


def test_puts_between_steps_cost_no_memory_and_keep_idleness_exact(store):
    table, last_steps = store.create_table("table", 1), {}
    touch(table, range(1000))
    last_steps.update(dict.fromkeys(range(1000), 1))
    size = table.stats()["bytes"]
    table.erase([999])
    del last_steps[999]
    for step, (updated, put) in enumerate(torch.randint(999, (2500, 2)).tolist(), 2):
        touch(table, [updated])
        last_steps[updated] = step
        if step % 7:
            table.put([put], [[1.0]])
            last_steps[put] = step
    assert table.stats()["bytes"] == size
    assert len(table._handle.settled().storage._edit_spans) <= storage._MOST_EDIT_SPANS
    for idle in range(2500, -1, -50):
        table.shrink(max_idle_steps=idle)
        assert ids_in(table) == sorted(key for key in last_steps if step - last_steps[key] <= idle)


@on_stores("embedded", "shm", "tcp", "shards")
@pytest.mark.parametrize(("dtype", "width"), [("float32", 4), ("float16", 2), ("bfloat16", 2)])
def test_the_bytes_of_a_row(store, dtype, width):
    table = store.create_table("table", 24, dtype=dtype)
    touch(table, range(600))
    shards = len(getattr(table._handle.settled(), "shards", [None]))
    index = 64 * (256 if shards == 1 else 3 * 64)
    assert table.stats()["bytes"] == 600 * (width * 24 + 16) + index
    table.record([1], 1, 0)
    assert table.stats()["bytes"] == 600 * (width * 24 + 32) + index


def test_ids_that_never_get_in_take_bounded_memory(store):
    table, size = store.create_table("table", 1, admit_after=2), 50_000
    touch(table, torch.arange(size))
    before = table.stats()
    tracemalloc.start()
    try:
        # More than twice as many as the sightings hold.
        for start in range(size, 45 * size, size):
            touch(table, torch.arange(start, start + size))
        kept = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert kept < 2 << 20
    assert table.stats() == {**before, "rows": 0, "steps": 45, "absent_ids": 45 * size}
    touch(table, torch.arange(start, start + size))
    assert len(table) > 0.999 * size
    table.erase(table.items()[0])
    touch(table, torch.arange(size))
    assert len(table) < 0.1 * size


@on_every_store
@pytest.mark.parametrize("evict", ["lru", "lfu"])
def test_optimizers_and_commits_bound_a_table_as_updates_do(store, evict):
    options = {"seed": 1, "optimizer": "adam", "lr": 0.5, "admit_after": 2, "max_rows": 12}
    updated, stepped, committed = (
        store.create_table(name, 2, evict=evict, **options) for name in "abc"
    )
    module = sl.Embedding(2, table=stepped)
    optimizer = sl.SparseAdam(module, lr=0.5)
    for step in range(30):
        ids = torch.randint(40, (2 if step % 3 else 20,))
        touch(updated, ids)
        train(module, optimizer, ids)
        # An id that both ranks have is one sighting.
        handles = [
            sl.sparse_gradient_commit_async(
                "c", ids, torch.ones(len(ids), 2), "session", step, rank, 2, 0.5, 2.0
            )
            for rank in range(2)
        ]
        for handle in handles:
            sl.sparse_gradient_commit_wait(handle)
        assert_equal(stepped.items(), updated.items())
        assert_equal(committed.items(), updated.items())
    assert len(updated) == 12
    dropped = [table.shrink(max_idle_steps=1) for table in (updated, stepped, committed)]
    assert dropped == [dropped[0]] * 3 and dropped[0] > 0


@on_every_store
@pytest.mark.parametrize("order", [(0, 1), (1, 0)], ids=["rows-first", "state-first"])
def test_a_full_table_goes_back_to_a_checkpoint(store, order):
    module = sl.Embedding(2, table=store.create_table("table", 2, max_rows=9))
    optimizer = sl.SparseAdagrad(module, lr=1.0)
    parts = module, optimizer
    train(module, optimizer, range(50))
    saved = copy.deepcopy([part.state_dict() for part in parts])
    train(module, optimizer, range(100, 150))
    for place in order:
        parts[place].load_state_dict(saved[place])
    assert_equal(module.state_dict(), saved[0])
    assert_equal(optimizer.state_dict()["state"], saved[1]["state"])


def test_the_state_of_rows_that_did_not_fit_evicts_no_loaded_row():
    large, small = sl.Embedding(2), sl.Embedding(2, max_rows=2)
    source, target = sl.SparseAdagrad(large), sl.SparseAdagrad(small)
    train(large, source, range(5))
    small.load_state_dict(large.state_dict())
    train(small, target, [4])
    with unchanged(small.table):
        target.load_state_dict(source.state_dict())


@on_stores("embedded", "shards")
def test_a_pickle_keeps_counts_pins_and_idleness(store):
    table = store.create_table("table", 1, max_rows=30)
    table.put([1], [[1.0]], pin=True)
    touch(table, [2])
    touch(table, [3, 4])
    table.record([2, 3], 10, 1)
    twin = pickle.loads(pickle.dumps(table))
    assert twin.shrink(min_score=1.0, max_idle_steps=0) == 2
    assert (ids_in(twin), ids_in(table)) == ([1, 3], [1, 2, 3, 4])


@on_servers
def test_the_move_into_a_jobs_store_keeps_counts_pins_and_idleness(store):
    table = sl.Embedding(1, max_rows=30, optimizer="adam").table
    table.put([1], [[1.0]], pin=True)
    touch(table, [2])
    touch(table, [3, 4])
    table.record([2, 3], 10, 1)
    before = table.__getstate__()
    table._handle.move_to(copy_to(store._catalog, "table", table))
    for part in ("items", "state", "lives"):
        assert_equal(table.__getstate__()[part], before[part])
    assert (table.shrink(min_score=1.0, max_idle_steps=0), ids_in(table)) == (2, [1, 3])


def test_a_full_table_goes_on_when_memory_is_short(store, monkeypatch):
    table = store.create_table("table", 1, max_rows=1000)
    touch(table, range(1010))
    monkeypatch.setattr(headroom, "available_bytes", lambda: 0)
    monkeypatch.setattr(headroom, "_WORTH_ASKING", 8000)
    table.put([2000], [[1.0]])
    touch(table, [2001])
    assert len(table) == 1000
    assert table.contains([10, 11, 12, 2000, 2001]).tolist() == [False, False, True, True, True]


@pytest.mark.parametrize(
    "option",
    [
        *({"admit_after": each} for each in (0, -1, 1.5, True, None, 2**32)),
        *({"max_rows": each} for each in (0, -1, 2.0, "9", 2**63)),
        *({"evict": each} for each in ("fifo", None)),
        *({"dtype": each} for each in ("int8", torch.float64, None)),
    ],
    ids=str,
)
def test_bad_options(store, option):
    with refused(next(iter(option))):
        store.create_table("table", 2, **option)
    assert store.table_names() == []


@on_stores("embedded", "shards")
def test_bad_counts_and_shrinkings(store):
    table, ids = store.create_table("table", 2), list(range(9))
    touch(table, ids)
    for bad in (-1, math.nan, math.inf, 1e39, [1] * 8 + [-1], [1, 2], "x", torch.tensor(1j)):
        for counts in ((bad, 0), (1, bad)):
            with refused("shows|clicks", table):
                table.record(ids, *counts)
    with refused("ever recorded", table):
        table.shrink(min_score=0.5)
    table.record(ids, 10, 0)
    for name, values in {
        "decay": (-0.1, 1.5, math.nan, None),
        "min_score": (-1, math.nan, "1"),
        "max_idle_steps": (-1, 0.5),
    }.items():
        for value in values:
            with refused(name, table):
                table.shrink(**{"decay": 0.5, name: value})
    assert [table.shrink(min_score=score) for score in (1.0, 1.01)] == [0, 9]


def test_a_policy_without_a_limit_is_refused(store):
    with pytest.raises(sl.InvalidArgumentError, match="needs max_rows"):
        store.create_table("table", 2, evict="lfu")


def test_one_count_serves_all_ids_in_a_graph(store):
    table = store.create_table("t", 2)
    table.put([1, 2, 3], torch.zeros(3, 2))
    with sl.Graph() as graph:
        ids = graph.input(sl.TensorSpec(("batch",), torch.int64))
        table.record(ids, shows=10, clicks=graph.input(sl.TensorSpec((), torch.float32)))
        graph.output(table.shrink(min_score=1.5))
    assert graph(torch.tensor([1, 3]), torch.tensor(1.0))[0] == 1
    assert table.items()[0].tolist() == [1, 3]
