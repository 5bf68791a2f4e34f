"""Counts, beside a `Counter`, and the two other ways in which retrieval treats rows."""

import copy
import math
import pickle
from collections import Counter

import pytest
import torch
from helpers import EXTREME_IDS, OPTIMIZERS, assert_close, assert_equal, random_ids, refused
from ranks import Ranks, on_every_rank
from table_servers import on_every_store

import sparseloom as sl

ALL = torch.arange(30)


@pytest.fixture(scope="module")
def ranks():
    with Ranks(2) as ranks:
        yield ranks


def tally(*batches):
    found = Counter(each for ids in batches for each in ids.flatten().tolist())
    return torch.tensor([found[each] for each in ALL.tolist()])


def trained(**options):
    module, ids = sl.Embedding(3, count=True, **options), random_ids(50)
    optimizer = sl.SparseAdagrad(module, 0.1)
    module(ids).sum().backward()
    optimizer.step()
    return module, optimizer, tally(ids)


@on_every_store
def test_every_occurrence_in_an_applied_step_counts(store):
    table = store.create_table("t", 3, count=True)
    features = sl.EmbeddingCollection({"a": table, "b": table}, 3, mode="max", padding_id=0)
    sequence = sl.EmbeddingDict({"a": sl.Feature(3, table=table, mode=None)})
    optimizer, batches = sl.SparseAdam(table), [random_ids(40, 2) + 1 for _ in range(4)]
    for ids in batches[:2]:
        features({"a": ids, "b": torch.zeros_like(ids)}).sum().backward()
    sequence({"a": batches[2]})["a"].sum().backward()
    assert not table.counts(ALL).any()
    optimizer.step()
    table.update(batches[3], torch.zeros(40, 2, 3))
    assert_equal(table.counts(ALL.view(5, 6)), tally(*batches).view(5, 6))


@on_every_store
def test_what_is_not_applied_does_not_count(store):
    module = sl.Embedding(2, table=store.create_table("t", 2, count=True))
    optimizer = sl.SparseSGD(module, 0.1)
    module([1, 1]).sum().backward()
    optimizer.zero_grad()
    (module([1]).sum() * math.nan).backward()
    with pytest.raises(sl.SparseloomError, match="NaN"):
        optimizer.step()
        optimizer.wait()
    module([1, *EXTREME_IDS]).sum().backward()
    torch.nn.utils.clip_grad_value_(module.parameters(), 0.5)
    optimizer.step()
    module.table.put([1, 5], torch.ones(2, 2))
    assert module.table.counts([1, 5, 6, *EXTREME_IDS]).tolist() == [1, 0, 0, 1, 1, 1, 1, 1]


@on_every_store
def test_a_count_ends_with_its_row(store):
    table = store.create_table("t", 1, count=True, max_rows=30)
    for start in range(0, 600, 10):
        table.update(torch.arange(start, start + 10).repeat(2), torch.ones(20, 1))
    ids = torch.arange(600)
    assert_equal(table.counts(ids), 2 * table.contains(ids))
    table.erase(ids)
    table.update([599], torch.ones(1, 1))
    assert table.counts(ids).sum() == 1


def test_counting_starts_at_admission():
    table = sl.Store().create_table("t", 1, count=True, admit_after=2)
    for _ in range(3):
        table.update([4, 4], torch.ones(2, 1))
    assert table.counts([4]).tolist() == [4]


@pytest.mark.parametrize("traced", [False, True])
@on_every_rank
def test_the_ranks_counts_are_summed(traced):
    features = {"a": sl.Feature(2), "b": sl.Feature(3, count=True), "c": sl.Feature(5, count=True)}
    module = sl.EmbeddingDict(features)
    optimizer = sl.SparseSGD(module, 0.1)

    def step(ids):
        sum(each.sum() for each in module(ids).values()).backward()
        optimizer.step()

    step = sl.trace(step, state=[module, optimizer]) if traced else step
    batches = torch.randint(30, (3, 2, 20, 3), generator=torch.Generator().manual_seed(0))
    for ids in batches:
        step(ids[sl.get_rank()])
    for column, name in ((1, "b"), (2, "c")):
        assert_equal(module.tables[name].counts(ALL), tally(batches[..., column]))
    sl.group_barrier()


@on_every_rank
def test_counts_from_before_a_job_come_along():
    module = sl.Embedding(2, count=True)
    module.table.update([3, 3], torch.ones(2, 2))
    sl.SparseSGD(module, 0.1)
    assert module.table.counts([3]).tolist() == [2]


def through_state_dict(module):
    other = sl.Embedding(3, count=True)
    other.table.update(ALL, torch.ones(30, 3))
    other.load_state_dict(module.state_dict())
    return other


def through_an_average(module):
    averaged = sl.AveragedModel(module)
    for _ in range(2):
        averaged.update_parameters(module)
    return through_state_dict(averaged.module)


@pytest.mark.parametrize(
    "remake",
    [
        through_an_average,
        copy.deepcopy,
        lambda each: pickle.loads(pickle.dumps(each)),
        through_state_dict,
    ],
)
def test_counts_travel_with_copies(remake):
    module, _, expected = trained()
    assert_equal(remake(module).table.counts(ALL), expected)


@on_every_store
def test_counts_travel_through_full_and_incremental_checkpoints(store, tmp_path):
    module, optimizer, expected = trained(dtype="bfloat16")
    sl.save_checkpoint(tmp_path, module, optimizer)
    module([7, 7]).sum().backward()
    optimizer.step()
    sl.save_checkpoint(tmp_path, module, optimizer, incremental=True)
    other = sl.Embedding(3, table=store.create_table("t", 3, count=True, dtype="bfloat16"))
    sl.load_checkpoint(tmp_path, other, sl.SparseAdagrad(other))
    assert_equal(other.table.counts(ALL), expected + 2 * (ALL == 7))


def test_counts_outlive_a_change_of_optimizer():
    module, _, expected = trained()
    optimizer = sl.SparseAdam(module, reset_state=True)
    module([7]).sum().backward()
    optimizer.step()
    assert_equal(module.table.counts(ALL), expected + (ALL == 7))


@on_every_store
def test_bad_options_and_a_table_that_does_not_count(store):
    for options in ({"count": 3}, {"max_norm": 0}, {"max_norm": math.nan}, {"max_norm": -1}):
        with refused(next(iter(options))):
            store.create_table("t", 2, **options)
    with refused("make it with count=True"):
        store.create_table("t", 2).counts([1])
    with refused("exists with count=False"):
        store.create_table("t", 2, count=True, exist_ok=True)


@pytest.mark.parametrize("dim", [3, 16, 70])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_max_norm_is_a_renorm_after_each_update_that_keeps_the_state(name, dim):
    store, options = sl.Store(), {"optimizer": name, "lr": 0.5, "seed": 1}
    limited = store.create_table("limited", dim, max_norm=0.8, **options)
    by_hand = store.create_table("by hand", dim, **options)
    for _ in range(4):
        ids, grads = random_ids(20), torch.randn(20, dim) * torch.rand(20, 1) ** 4
        for table in (limited, by_hand):
            table.update(ids, grads)
        by_hand.put(ids, by_hand.lookup(ids).renorm(2, 0, 0.8), keep_state=True)
    assert_close(limited.items(), by_hand.items())


@on_every_store
def test_put_keeps_the_state_only_when_asked(store):
    table = store.create_table("t", 1, optimizer="adagrad", lr=1.0, eps=1e-30)
    table.update([1, 2], [[3.0], [3.0]])
    table.put([1, 3], torch.zeros(2, 1), keep_state=True)
    table.put([2], torch.zeros(1, 1))
    table.update([1, 2, 3], torch.full((3, 1), 4.0))
    assert_close(table.items()[1], torch.tensor([[-0.8], [-1], [-1]]))


@pytest.mark.parametrize("counts", [False, True])
def test_a_strict_load_neither_drops_nor_empties_counts(counts, tmp_path):
    sl.save_checkpoint(tmp_path, sl.Embedding(2, count=counts))
    with refused("the counts of", error=sl.CheckpointError):
        sl.load_checkpoint(tmp_path, sl.Embedding(2, count=not counts))


def test_a_buffer_cannot_take_the_key_of_the_counts():
    class Own(sl.Embedding):
        pass

    module = Own(2, count=True)
    module.register_buffer("counts", torch.ones(1))
    with refused("rename the module's own"):
        module.state_dict()
