"""The counters of `stats()`, and `store.addresses`."""

import copy

import pytest
import table_servers
import torch
from servers import TOKEN
from table_servers import on_every_store

import sparseloom as sl


def touch(table, ids):
    table.update(ids, torch.ones(len(ids), table.dim))


def counters(table):
    stats = table.stats()
    return stats["absent_ids"], stats["admissions"], stats["evictions"]


@on_every_store
@pytest.mark.parametrize("options", [{}, {"admit_after": 2}, {"admit_after": 2, "max_rows": 60}])
def test_the_counters_follow_the_rows(store, options):
    table = store.create_table("table", 2, **options)
    module = sl.Embedding(2, table=table, padding_id=0)
    optimizer, needed = sl.SparseSGD(module), options.get("admit_after", 1)
    sightings, absent, admitted = torch.zeros(300, dtype=torch.int64), 0, 0
    for step in range(12):
        ids = torch.randint(1, 300, (150,))
        new = ids.unique()[~table.contains(ids.unique())]
        sightings[new] += 1
        absent, admitted = absent + len(new), admitted + int((sightings[new] % needed == 0).sum())
        if step % 2:
            touch(table, ids)
        else:
            for some in (ids[:100], torch.cat([ids[50:], torch.tensor([0])])):
                module(some).sum().backward()
            optimizer.step()
        table.lookup(torch.arange(1000))
        assert counters(table) == (absent, admitted, admitted - len(table))
    assert (counters(table)[2] > 0) == ("max_rows" in options)


def test_threads_that_share_a_step_count_each_id_once(store, set_threads):
    set_threads(4)
    table = store.create_table("table", 16, max_rows=50_000)
    touch(table, torch.arange(40_000))
    touch(table, torch.arange(20_000, 80_000))
    assert counters(table) == (80_000, 80_000, 30_000)


@on_every_store
def test_of_other_calls_only_a_put_that_evicts_counts(store):
    table = store.create_table("table", 1, max_rows=30)
    table.put(torch.arange(300), torch.ones(300, 1))
    assert counters(table) == (0, 0, 270)
    table.erase(table.items()[0][:5])
    with pytest.raises(sl.CommitError):
        table.update([1000], [[torch.nan]])
    touch(table, table.items()[0][:5])
    assert table.shrink(max_idle_steps=0) == 20
    assert counters(table) == (0, 0, 270)


@on_every_store
def test_loads_leave_the_counters_alone_and_a_copy_starts_from_zero(store, tmp_path):
    def trained(name, count, **options):
        module = sl.Embedding(1, table=store.create_table(name, 1, **options))
        optimizer = sl.SparseAdagrad(module)
        module(torch.arange(count)).sum().backward()
        optimizer.step()
        return module, optimizer

    larger, (module, optimizer) = trained("larger", 500), trained("bounded", 200, max_rows=30)
    sl.save_checkpoint(tmp_path, larger[0])
    for load in (
        lambda: sl.load_checkpoint(tmp_path, module),
        lambda: module.load_state_dict(larger[0].state_dict()),
        lambda: optimizer.load_state_dict(larger[1].state_dict()),
    ):
        load()
        assert (len(module.table), counters(module.table)) == (30, (200, 200, 170))
    assert counters(copy.deepcopy(module.table)) == (0, 0, 0)
    touch(module.table, [-1])
    assert counters(module.table) == (201, 201, 171)


def test_a_mapped_table_has_the_same_keys(tmp_path):
    module = sl.Embedding(2)
    touch(module.table, [1, 2])
    sl.export(module, torch.tensor([1, 2]), tmp_path / "model")
    (mapped,) = sl.load_model(tmp_path / "model", mmap=True).tables.values()
    assert mapped.stats().keys() == module.table.stats().keys()
    assert counters(mapped) == (0, 0, 0)


def test_a_store_s_addresses_lead_to_it(three_servers):
    assert sl.Store().addresses == []
    with table_servers.connect(three_servers[::-1], "shards") as store:
        assert store.addresses == [server.address for server in three_servers[::-1]]
        store.create_table("table", 1).put([7], [[1.0]])
        with sl.connect(store.addresses, token=TOKEN) as again:
            assert again.table("table").lookup([7]).tolist() == [[1.0]]
