"""A server that dies or is restarted, and a network that drops connections."""

import contextlib
import itertools
import os
import signal
import threading
import time
from functools import partial

import pytest
import torch
from helpers import assert_equal, refused
from servers import TOKEN, Relay, eventually, freeze, in_background, open_files
from table_servers import connect, kill, needs_shared_memory, start, started, status

import sparseloom as sl
from sparseloom.store.kernels import layout

pytestmark = pytest.mark.timeout(120)
IDS, ONES = torch.arange(30), torch.ones(30, 2)
CALLS = {
    "lookup": lambda table: table.lookup(IDS),
    "update": lambda table: table.update(IDS, ONES),
    "len": len,
}


def make(store):
    return store.create_table("table", 2, lr=1.0, init="zeros", exist_ok=True)


def open_table(stack, servers, kind):
    table = make(stack.enter_context(connect(servers, kind)))
    table.lookup(IDS)
    return table


def time_of_loss(call, address):
    with pytest.raises(sl.PeerLostError, match=address):
        call()
    return time.monotonic()


def forever(call):
    while True:
        call()


@needs_shared_memory
def test_a_dead_server_is_an_error_within_ten_seconds(record_property):
    with started(1) as (server,), contextlib.ExitStack() as stack:

        def calls(kind):
            """Each gets a client of its own, so that none learns of the loss from another."""
            return {
                f"{kind} {name}": partial(call, open_table(stack, [server], kind))
                for name, call in CALLS.items()
            }

        busy, idle = calls("shm") | calls("tcp"), calls("shm") | calls("tcp")
        watch = open_table(stack, [server], "tcp")
        losses = {
            f"during {name}": in_background(time_of_loss, partial(forever, call), server.address)
            for name, call in busy.items()
        }
        eventually(lambda: watch.stats()["steps"] > 20, 60)
        died = time.monotonic()
        kill(server)
        for name, call in idle.items():
            losses[f"before {name}"] = in_background(time_of_loss, call, server.address)
        seconds = {name: loss.result(30) - died for name, loss in losses.items()}
        record_property("seconds", seconds)
        assert all(0 < each < 10 for each in seconds.values()), seconds
        # It is final, and so needs no more waiting.
        again = time.monotonic()
        assert max(time_of_loss(call, server.address) for call in idle.values()) < again + 1


@needs_shared_memory
def test_a_reader_that_waits_for_a_row_notices_that_the_writer_has_died():
    with started(1) as (server,), connect([server], "shm") as store:
        table = make(store)
        table.put([5], [[1, 2]])
        view = table._handle.settled().readable_view()
        (arena,) = view._arenas.values()
        words, base = view._words.tolist(), arena.ctypes.data
        links = open_files(server.pid).items()
        rows = next(link for link, name in links if "sparseloom-rows" in name)
        # What a server leaves that stops in the middle of a write to its first row.
        with open(rows, "r+b", buffering=0) as memory:
            for place in (words[layout.HEADER], words[layout.TAGS + 1] + layout.TAG_VERSION):
                os.pwrite(memory.fileno(), b"\x63", place - base)
        assert table.lookup(6).tolist() == [0, 0]
        loss = in_background(time_of_loss, lambda: table.lookup(5), server.address)
        eventually(lambda: "list" in str(status(server)["requests"]))  # it asks if the server lives
        assert not loss.done()
        died = time.monotonic()
        kill(server)
        assert loss.result(10) > died


@needs_shared_memory
def test_a_frozen_server_is_lost_and_not_merely_slow():
    def step(table):
        module = sl.Embedding(2, table=table)
        optimizer = sl.SparseSGD(module, 1.0)
        module(IDS).sum().backward()
        optimizer.step()
        module(IDS).sum().backward()
        return lambda: (optimizer.step(), optimizer.wait())

    with started(1) as (server,), contextlib.ExitStack() as stack:
        calls = [step(open_table(stack, [server], kind)) for kind in ("shm", "tcp")]
        calls.append(partial(CALLS["update"], open_table(stack, [server], "shm")))
        freeze(server.pid)
        stack.callback(os.kill, server.pid, signal.SIGCONT)
        for call in [in_background(call) for call in calls]:
            error = call.exception(100)
            assert isinstance(error, sl.PeerLostError) and server.address in str(error)
            assert not isinstance(error, sl.WaitTimeoutError)


def test_several_dead_shards_take_no_longer_than_one(record_property):
    with started(3) as servers, connect(servers, "shards") as store:
        table = make(store)
        died = time.monotonic()
        for server in servers:
            os.kill(server.pid, signal.SIGKILL)
        seconds = time_of_loss(lambda: table.lookup(IDS), servers[0].address) - died
        record_property("seconds", seconds)
        assert seconds < 5


@needs_shared_memory
def test_a_restarted_shard(three_servers):
    with started(1) as (last,), contextlib.ExitStack() as stack:
        servers = [*three_servers[:2], last]
        tables = [open_table(stack, servers, kind) for kind in ("shards", "shm-shards")]
        kill(last)
        successor = start(int(last.address.rpartition(":")[2]))
        stack.callback(successor.stop)
        for table in tables:
            with pytest.raises(sl.PeerLostError, match=f"{last.address}.*restarted"):
                table.lookup(IDS)
            with pytest.raises(sl.PeerLostError, match=last.address):
                table.update(IDS, ONES)
            assert repr(table) == "Table('table', dim=2, lost)"
            assert repr(sl.Embedding(2, table=table)) == "Embedding(dim=2, rows=lost)"
        with refused("one of the shards was restarted"):
            connect(servers, "shards")
        assert [status(each)["tables"][0]["rows"] for each in servers[:2]] == [0, 0]
        assert status(successor)["tables"] == []


def test_a_dropped_connection_never_applies_an_update_twice(three_servers):
    with (
        contextlib.closing(Relay(three_servers[0].address)) as relay,
        sl.connect(relay.address, token=TOKEN, transport="tcp", timeout=60) as store,
        connect(three_servers, "tcp") as direct,
    ):
        table, seen, done = make(store), make(direct), threading.Event()

        for step in (1, 2):
            # The update is applied, and its reply is lost.
            relay.swallows_replies = True
            update = in_background(table.update, IDS, -ONES)
            eventually(lambda step=step: seen.stats()["steps"] == step)
            assert not update.done()
            relay.cut()
            update.result(30)

        def update_until_done():
            for count in itertools.count():
                if done.is_set():
                    return count
                table.update(ids, -torch.ones(len(ids), 2))

        # Now the cuts fall anywhere, also inside a request.
        ids = torch.arange(100_000)
        updates = in_background(update_until_done)
        try:
            eventually(lambda: seen.stats()["steps"] > 2)
            for _ in range(3):
                relay.cut()
                # The update that was cut, and one on the new connection.
                goal = seen.stats()["steps"] + 2
                eventually(lambda goal=goal: seen.stats()["steps"] >= goal, 60)
        finally:
            done.set()
        count = updates.result(30)
        assert seen.stats()["steps"] == 2 + count
        assert_equal(seen.lookup(ids)[:, 0], count + 2.0 * (ids < 30))
