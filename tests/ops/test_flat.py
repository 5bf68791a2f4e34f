import math
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import assert_equal, refused, unchanged
from servers import freeze
from table_servers import on_every_store, on_stores

import sparseloom as sl
from sparseloom.store.protocol.shm_channel import ShmChannel

KEYS, GRADS = torch.tensor([3, -3, 3]), torch.ones(3, 2)
on_local_stores = on_stores("embedded", "shm", "shm-shards")


@pytest.fixture
def table(store):
    return store.create_table("table", 2, lr=0.5, init="zeros")


@on_local_stores
def test_update_then_lookup(store, table):
    store.create_table("wider", 3)
    sl.local_update_flat("table", KEYS, GRADS)
    for name in (None, "table", table):
        assert sl.local_lookup_flat(KEYS, 2, name).tolist() == [[-1, -1], [-0.5, -0.5], [-1, -1]]


@on_local_stores
def test_no_keys(table):
    with unchanged(table):
        sl.local_update_flat("table", KEYS[:0], GRADS[:0])
    assert_equal(sl.local_lookup_flat(KEYS[:0], 2), torch.empty(0, 2))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((KEYS.int(), 2, "table"), "keys must be torch.int64"),
        ((KEYS[None], 2, "table"), r"keys must have shape \[n\]"),
        (([1], 2, "table"), "pass tensors"),
        ((KEYS, 3, "table"), "has dim 2, but embedding_dim is 3"),
        ((KEYS, 0, "table"), "embedding_dim must be"),
        ((KEYS, 2, "other"), "no table 'other'"),
        ((KEYS, 2), "exactly one table of dim 2"),
        ((KEYS, 5), "exactly one table of dim 5"),
    ],
)
@on_stores("embedded", "shm")
def test_lookup_checks(store, table, arguments, message):
    store.create_table("second", 2)
    with refused(message):
        sl.local_lookup_flat(*arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("", KEYS, GRADS), "non-empty"),
        ((None, KEYS, GRADS), "non-empty"),
        (("other", KEYS, GRADS), "no table 'other'"),
        (("table", KEYS.int(), GRADS), "keys must be torch.int64"),
        (("table", KEYS[:, None], GRADS), "keys must have shape"),
        (("table", torch.arange(6)[::2], GRADS), "keys must be contiguous"),
        (("table", KEYS, GRADS.double()), "must be torch.float32"),
        (("table", KEYS, GRADS[:2]), r"shape \[3, 2\], got \[2, 2\]"),
        (("table", KEYS, torch.ones(2, 3).T), "grads must be contiguous"),
        (("table", KEYS, GRADS * math.inf), "NaN or infinite"),
    ],
)
@on_local_stores
def test_update_checks(table, arguments, message):
    with refused(message, table):
        sl.local_update_flat(*arguments)


def test_the_profile_is_of_this_threads_last_update(table):
    sl.local_update_flat("table", KEYS, GRADS)
    profile = sl.last_update_profile()
    embedded = {"total", "keys_stage", "grads_stage", "server_backend"}
    shared = {"stage_wait", "shm_call", "slot_acquire", "copy_enqueue", "wait", "server_queue_wait"}
    assert profile.keys() == embedded | shared
    assert profile["total"] >= profile["server_backend"] > 0
    assert not any(profile[phase] for phase in shared)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(sl.last_update_profile).result() == dict.fromkeys(profile, 0.0)
        pool.submit(sl.local_update_flat, table, KEYS, GRADS).result()
    assert sl.last_update_profile() == profile


@on_every_store
def test_a_flat_lookup_works_on_any_store(table):
    table.update(KEYS, GRADS)
    assert sl.local_lookup_flat(KEYS, 2).tolist() == [[-1, -1], [-0.5, -0.5], [-1, -1]]


@on_stores("tcp", "mixed")
def test_a_flat_update_is_refused_over_tcp(table):
    with refused("needs an embedded or shared-memory store", table):
        sl.local_update_flat("table", KEYS, GRADS)


@on_stores("shm", "shm-shards")
def test_every_phase_is_measured_on_shared_memory(table):
    sl.local_update_flat("table", torch.arange(5000), torch.ones(5000, 2))
    profile = sl.last_update_profile()
    # Only a copy from a GPU has to be waited for.
    assert profile.pop("stage_wait") == 0
    assert len(profile) == 9 and min(profile.values()) > 0
    call = profile["shm_call"]
    assert profile["slot_acquire"] + profile["copy_enqueue"] + profile["wait"] == pytest.approx(
        call
    )
    assert profile["keys_stage"] + profile["grads_stage"] + call < profile["total"]
    assert max(profile["server_queue_wait"], profile["server_backend"]) < call


@on_stores("shm")
def test_a_server_that_is_held_up_shows_as_queue_wait(table, three_servers, monkeypatch):
    sl.local_update_flat("table", KEYS, GRADS)
    pid, receive = three_servers[0].pid, ShmChannel.receive

    def hold_then_receive(*arguments, **options):
        time.sleep(0.3)  # the time to be measured; the request has been sent by now
        os.kill(pid, signal.SIGCONT)
        return receive(*arguments, **options)

    monkeypatch.setattr(ShmChannel, "receive", hold_then_receive)
    freeze(pid)
    sl.local_update_flat("table", KEYS, GRADS)
    profile = sl.last_update_profile()
    assert min(profile["wait"], profile["server_queue_wait"]) >= 300
    assert profile["server_queue_wait"] + profile["server_backend"] < profile["shm_call"]
