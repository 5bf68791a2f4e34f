"""The hot-row cache is never stale, and knows when it is of no use."""

import random
from types import SimpleNamespace

import pytest
import table_servers
import torch
from helpers import assert_equal
from table_servers import on_stores

import sparseloom as sl
from sparseloom.ops.support.gpu import rows as device_rows
from sparseloom.ops.support.gpu.cache import Referee

JUDGED = Referee.is_active


@pytest.fixture(autouse=True)
def whatever_the_timings(monkeypatch):
    monkeypatch.setattr(Referee, "is_active", True)


def zipf(count):
    return (1000 ** torch.rand(count)).long() ** 2 % 1000 * (2**53 + 1)


def filled(store, name="t", **options):
    table = store.create_table(name, 4, **options)
    table.put(torch.arange(1000) * (2**53 + 1), torch.randn(1000, 4))
    return table


@on_stores("embedded", "shm", "shm-shards")
@pytest.mark.parametrize("options", [{"cache_rows": 3}, {"cache_rows": 64, "dtype": "float16"}])
def test_no_write_of_any_client_leaves_it_stale(store, device, options, request, tmp_path):
    tables = {"a": filled(store, **options), "b": filled(store, "plain")}
    module = sl.EmbeddingCollection({**tables, "c": tables["a"]}, 4, padding_id=0).to(device)
    writer, kind = tables["a"], request.node.callspec.params["store"]
    if kind != "embedded":
        other = table_servers.connect(request.getfixturevalue("three_servers"), kind)
        request.addfinalizer(other.close)
        writer = other.table("t")
    owner, choose = sl.Embedding(4, table=writer), random.Random(0).choice
    sl.save_checkpoint(tmp_path, owner)
    writes = [
        lambda ids: writer.lookup(ids),
        lambda ids: writer.update(ids, torch.ones(len(ids), 4)),
        lambda ids: writer.put(ids, torch.randn(len(ids), 4)),
        lambda ids: writer.erase(ids),
        lambda ids: writer.put(torch.randint(2**40, (300,)), torch.ones(300, 4)),
        lambda ids: sl.load_checkpoint(tmp_path, owner),
    ]
    for _ in range(25):
        ids = zipf(30).view(10, 3)
        for _ in range(3):
            module(ids.to(device))
            expected = [tables[name].lookup(ids[:, n]) for n, name in enumerate("aba")]
            expected = torch.stack(expected, 1) * (ids != 0)[..., None]
            assert_equal(module(ids.to(device)).detach().cpu(), expected)
            choose(writes)(ids[:3, 0].contiguous())
    assert tables["a"].stats()["cache"]["hits"] > 0
    assert "cache" not in tables["b"].stats()


def test_hot_rows_stay_and_the_hit_rate_is_reported(store, device):
    table, hot = filled(store, cache_rows=128), torch.arange(40) * (2**53 + 1)
    with torch.inference_mode():
        table.lookup(hot.to(device))
    for _ in range(40):
        ids = torch.cat([hot, torch.randint(40, 1000, (40,)) * (2**53 + 1)])
        assert_equal(table.lookup(ids.to(device)).cpu(), table.lookup(ids))
    cache = table.stats()["cache"]
    assert cache["is_active"] and 40 <= cache["rows"] <= 128
    assert 0.48 < cache["hit_rate"] == cache["hits"] / (cache["hits"] + cache["misses"]) < 0.6


def test_tables_of_one_lookup_and_of_several_share_a_cache(store, device):
    tables = {name: filled(store, name, cache_rows=64) for name in "abc"}
    modules = [
        sl.EmbeddingCollection({name: tables[name] for name in names}, 4).to(device)
        for names in ("ab", "c", "ba", "bc")
    ]
    for module in modules * 3:
        ids = zipf(20 * len(module.tables)).view(20, -1)
        expected = [each.lookup(ids[:, n]) for n, each in enumerate(module.tables.values())]
        assert_equal(module(ids).detach().cpu(), torch.stack(expected, 1))
    assert all(each.stats()["cache"]["hits"] for each in tables.values())


def test_a_write_during_a_lookup_does_not_mix_old_hits_with_new_rows(store, device, monkeypatch):
    table, ids = store.create_table("t", 4, init="zeros", cache_rows=64), torch.arange(6)
    table.lookup(ids[:3].to(device))
    fetch = device_rows.fetch_rows

    def write_and_fetch(*arguments):
        table.put(ids, torch.ones(6, 4))
        fetch(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(device_rows, "fetch_rows", write_and_fetch)
        assert_equal(table.lookup(ids.to(device)).cpu(), torch.ones(6, 4))
    assert_equal(table.lookup(ids.to(device)).cpu(), torch.ones(6, 4))


def test_it_steps_aside_while_it_is_the_slower_and_comes_back(store, device, monkeypatch):
    """By a clock on which a lookup takes 10, a miss adds a tenth, and a hit saves one."""
    table, ids = filled(store, cache_rows=512), torch.arange(50) * (2**53 + 1)
    readings = []

    def clock():
        stats = table.stats()["cache"]
        readings.append(10 * len(readings) + stats["misses"] / 10 - stats["hits"] / 10)
        return readings[-1]

    monkeypatch.setattr(device_rows, "time", SimpleNamespace(perf_counter=clock))
    monkeypatch.setattr(Referee, "is_active", JUDGED)
    for _ in range(30):
        table.lookup(ids.to(device))
        table.update(ids, torch.ones(50, 4))
    trained = table.stats()["cache"]
    assert (trained["hits"], trained["is_active"]) == (0, False) and trained["bypassed"] > 0
    for _ in range(120):
        assert_equal(table.lookup(ids.to(device)).cpu(), table.lookup(ids))
    assert table.stats()["cache"]["is_active"] and table.stats()["cache"]["hits"] > 50 * 50


def share_with_the_cache(referee, lookups, seconds_with, is_filling=False):
    used = 0
    for _ in range(lookups):
        used += (is_active := JUDGED.fget(referee))
        referee.note(seconds_with if is_active else 1.0, is_filling)
    return used / lookups


def test_the_referee_follows_what_is_faster():
    referee = Referee()
    assert share_with_the_cache(referee, 200, 3.0, is_filling=True) == 1
    assert share_with_the_cache(referee, 20_000, 1.1) < 0.01
    assert share_with_the_cache(referee, 5000, 0.9) > 0.15
    assert share_with_the_cache(referee, 20_000, 0.9) > 0.99


@on_stores("tcp")
def test_over_tcp_nothing_is_cached(store, device):
    table, ids = filled(store, cache_rows=64), zipf(20)
    for _ in range(2):
        assert_equal(table.lookup(ids.to(device)).cpu(), table.lookup(ids))
    assert not table.stats()["cache"]["is_active"]
