"""No request harms the server, its other clients or a table that it does not name."""

import contextlib
import math
import random

import msgspec
import numpy as np
import pytest
import torch
from helpers import assert_equal, unchanged
from servers import TOKEN, eventually
from table_servers import connect, needs_shared_memory, started, status

import sparseloom as sl
from sparseloom.comm import shared_memory
from sparseloom.comm.kernels.counters import ring
from sparseloom.comm.rpc.connection import Connection
from sparseloom.store.client.links import ShmLink, has_hung_up
from sparseloom.store.protocol import safetensors_codec as tensor_bytes
from sparseloom.store.server.table_server import TableServer

pytestmark = [needs_shared_memory, pytest.mark.timeout(120)]

IDS = torch.arange(50)
OPTIONS = {"dim": 2, "seed": 1, "optimizer": "adam", "lr": 0.1, "betas": [0.5, 0.5]}
OPTIONS.update(dtype="float16", admit_after=1, max_rows=2, evict="lfu", count=True, max_norm=9.0)
LOADS = [{"seed": 1}, {"steps": 1}]
EARLIER = {"load": ["stage"], "restore_piece": ["restore"], "pieces": ["freeze"]}
EARLIER.update(restored=["restore", "restore_piece"], install=["restore", "restored"])
NUMBERS = [-(2**63), -1, 0, 1, 2, 3, 4, 2**31, 2**32 - 256, 2**62, 2**64 - 1]
JUNK = [
    *NUMBERS,
    *(None, True, False, 0.5, -1.0, math.nan, math.inf, "", "x", "\0", "é" * 3000, b"", b"x"),
    *([], [[]], [None], [-1], [2**62, -(2**62)], [0.5], ["x"], ["x"] * 3, {}, {"x": 1}, {b"x": 1}),
]


@pytest.fixture(scope="module")
def server():
    """Its own, since requests that happen to be valid leave tables and sessions behind."""
    with started(1) as (server,):
        yield server


@pytest.fixture
def bystander(server):
    """A table that is the same afterwards, and whose client goes on."""
    with connect([server], "shm") as store:
        table = store.create_table("bystander", 2, lr=1.0)
        table.put(IDS, IDS[:, None].expand(-1, 2).float())
        with unchanged(table):
            yield table
        table.update(IDS, torch.ones(50, 2))
        assert_equal(table.lookup(IDS)[:, 1], IDS - 1.0)
        store.drop_table("bystander")


def new_channel(table):
    greeting = table._handle.settled().shards[0]._greeting
    return contextlib.closing(ShmLink("the server", greeting["socket"], greeting["ticket"], 20))


def placement_of(table):
    return str(table._handle.backend.source.placements[0])


def copy_requests(table):
    facts = {"options": OPTIONS, "rows": 3, "steps": 2, "optimizer_steps": 2, "shards": 1}
    facts.update(has_lives=True, has_counts=True)
    ids, words = np.arange(3), np.ones((3, 3), np.uint32)
    piece = {"erased": ids, "sighted": ids, "sightings": words, "ids": ids}
    piece.update(rows=np.ones((3, 2), np.float16), state=np.ones((3, 4), np.float32))
    piece.update(last_steps=words[0], uses=words[0], counts=np.ones((3, 2), np.float32))
    piece.update(occurrences=ids)
    return {
        "freeze": ({"copy": "mine", "owner": "me", "uids": [table["uid"]]}, []),
        "pieces": ({"copy": "mine", "since": [None], "size": 99}, []),
        "thaw": ({"copy": "mine"}, []),
        "restore": ({**table, "facts": facts}, []),
        "restore_piece": (table, [bytes(part) for part in tensor_bytes.encode(piece)]),
        "restored": (table, []),
        **dict.fromkeys(["install", "forget"], ({**table, "uids": [table["uid"]]}, [])),
    }


def good_requests(placement, session, load=LOADS[0]):
    ids, rows = np.arange(3).tobytes(), np.ones((3, 2), np.float32).tobytes()
    width = 2 if "seed" in load else 4
    table = {"uid": "1:target", "owner": "me", "load": "mine"}
    step = {"session": session, "step": 0, "rank": 0, "world": 1}
    terms = {"tables": ["1:target"], "rates": [0.1], "counts": [3], "epochs": [0], "divisor": 1.0}
    new = {"name": "target", "options": OPTIONS, "placement": placement, "exist_ok": True}
    return {
        "create": ({**table, **new, "holder": "", "follows": False, "shard": 0, "shards": 1}, []),
        "open": ({"name": "target"}, []),
        **dict.fromkeys(["list", "drop", "hold", "release", "describe", "view"], (table, [])),
        "lookup": ({"uids": ["1:target"] * 2, "counts": [1, 2]}, [ids]),
        **dict.fromkeys(["contains", "erase"], (table, [ids])),
        "update": ({**table, "epoch": 0, "lr": 0.1}, [ids, rows]),
        "put": ({**table, "pin": True}, [ids, rows]),
        "record": (table, [ids, rows]),
        "shrink": ({**table, "decay": 0.5, "min_score": None, "max_idle_steps": 1}, []),
        "scan": ({**table, "start": 0, "size": 2, "part": "state"}, []),
        "configure": ({**table, "options": OPTIONS, "reset_state": True}, []),
        "stage": ({**table, "width": width, "is_first": True}, [ids, rows * (width // 2)]),
        "load": ({**table, **load}, []),
        "contribute": (
            {**step, **terms, "skip": False, "digest": 0, "fault": ""},
            [ids, rows, ids],
        ),
        "abort": ({**step, "class": "PeerLostError", "message": "", "committed": 0}, []),
        **dict.fromkeys(["commit", "leave", "progress"], (step, [])),
        **copy_requests(table),
        "counts": (table, [ids]),
        "set_counts": (table, [ids, ids]),
        "weights": ({**table, "power": 0.5}, [ids]),
        "draw": ({**table, "power": 0.0, "total": 3}, [ids]),
        "prefetch": ({"uids": [table["uid"]], "counts": [3]}, [ids]),
        "topk": (
            {**table, "k": 2, "metric": "l2", "queries": 3},
            [rows, ids, np.arange(4).tobytes()],
        ),
        "arena": ({"number": -1}, []),
        **dict.fromkeys(["join", "status", "reply", ""], ({}, [])),
    }


def spoil_value(chance, value):
    if isinstance(value, dict) and value and chance.random() < 0.9:
        key = chance.choice(list(value))
        if chance.random() < 0.15:
            return {name: each for name, each in value.items() if name != key}
        return {**value, key: spoil_value(chance, value[key])}
    if isinstance(value, list) and value and chance.random() < 0.5:
        return [spoil_value(chance, value[0]), *value[1:]]
    return chance.choice(NUMBERS if type(value) is int and chance.random() < 0.6 else JUNK)


def spoil(chance, fields, frames):
    if chance.random() < (0.5 if frames else 0.9):
        spoiled = spoil_value(chance, fields)
        return spoiled if isinstance(spoiled, dict) else {}, frames
    noise = chance.choice([b"\xff" * 24, chance.randbytes(chance.choice([0, 1, 8, 23, 24, 4096]))])
    place = chance.randrange(len(frames) + 1)
    options = [frames[:place], frames[::-1], [*frames[:place], noise, *frames[place + 1 :]]]
    return fields, chance.choice(options)


def outcome(link, op, fields, frames):
    link.send(op, fields, [memoryview(frame) for frame in frames])
    try:
        link.receive(timeout=0.1 if op in ("contribute", "commit", "progress") else 20)
    except sl.SparseloomError as error:
        assert link.is_idle or isinstance(error, sl.WaitTimeoutError), "the server hung up"
        return error
    return None


def test_the_requests_below_are_all_that_a_server_has():
    server = TableServer()
    server.service.close()
    server._channels._listener.close()
    assert server._handlers.keys() <= good_requests("", "").keys()


@pytest.mark.parametrize("way", ["tcp", "channel"])
def test_spoiled_requests_of_every_kind(server, bystander, way):
    def new_link():
        if way == "channel":
            return stack.enter_context(new_channel(bystander))
        return stack.enter_context(Connection(server.address, TOKEN, "table", 20))

    chance, placement = random.Random(way), placement_of(bystander)
    accepted, refused, unexpected = set(), set(), {}
    with contextlib.ExitStack() as stack:
        link = new_link()
        for number in range(60):
            good = good_requests(placement, f"{way}-{number}", LOADS[number % 2])
            for op, request in good.items():
                for name in ("drop", "create", "put", *EARLIER.get(op, ())):
                    outcome(link, name, *good[name])
                fields, frames = spoil(chance, *request)
                error = outcome(link, op, fields, frames)
                (refused if error else accepted).add(op)
                if isinstance(error, sl.WaitTimeoutError):  # it is valid, and waits for a rank
                    assert op in ("contribute", "commit", "progress")
                    link.close()
                    link = new_link()
                # The bare base class stands for an exception that no check foresaw.
                elif type(error) is sl.SparseloomError and op != "abort":
                    unexpected[op, str(error)] = fields
                elif op == "create" and not error:
                    outcome(link, "drop", {"uid": fields["uid"]}, [])
    assert unexpected == {}
    assert refused >= good.keys() - {"list", "join", "status"}
    assert accepted >= {"create", "update", "put", "scan", "load", "configure", "contribute"}
    assert accepted >= {"record", "shrink", "freeze", "pieces", "restore"}
    eventually(lambda: status(server)["slots"] == 1)


def test_copy_requests_with_true_marks_in_any_order(server, bystander):
    """Made-up marks are never looked at closely, and a load has states of its own."""
    chance, placement = random.Random(0), placement_of(bystander)
    good, installs = good_requests(placement, ""), 0
    requests = copy_requests(good["drop"][0])
    with Connection(server.address, TOKEN, "table", 20) as link:
        for name in ("drop", "create", "put"):
            outcome(link, name, *good[name])
        for _ in range(900):
            (moments,) = link.request("freeze", requests["freeze"][0])[1]
            odd = msgspec.msgpack.decode(moments)[0]["mark"]
            odd[chance.randrange(3)] = chance.choice(NUMBERS)
            fields, frames = requests[op := chance.choice([*requests, "restored", "install"])]
            fields = {**fields, "since": [odd]}
            if chance.random() < 0.2:
                fields, frames = spoil(chance, fields, frames)
            error = outcome(link, op, fields, frames)
            refusals = sl.InvalidArgumentError, sl.CheckpointError, MemoryError
            assert error is None or isinstance(error, refusals)
            installs += op == "install" and error is None
        assert installs > 3
        for op in EARLIER["install"]:
            assert outcome(link, op, *requests[op]) is None
        twice = {"owner": "me", "load": "mine", "uids": ["1:target"] * 2}
        assert "only once" in str(outcome(link, "install", twice, []))
        assert outcome(link, "drop", *good["drop"]) is None


def test_a_scribbled_slot_is_hung_up_on(server, bystander):
    chance = random.Random(0)
    for _ in range(100):
        with new_channel(bystander) as link:
            channel = link.channel
            assert outcome(link, "list", {}, []) is None
            channel._data[:4096] = chance.randbytes(4096)
            for word in chance.sample([1, 8, 9, 16, 17, 18], 3):
                channel._words[word] = chance.choice([*NUMBERS[:7], 64, 4096, 2**40, 2**62])
            channel._words[1] = 1  # or the bell would not wake the server
            ring(channel._own)
            eventually(lambda link=link: has_hung_up(link._socket))
    eventually(lambda: status(server)["slots"] == 1)


def test_a_counter_that_runs_ahead_does_not_keep_the_server_busy(server, bystander):
    with new_channel(bystander) as link:
        assert outcome(link, "list", {}, []) is None
        link.channel._words[0] = 2**60
        ring(link.channel._own)
        eventually(lambda: has_hung_up(link._socket))


@pytest.mark.parametrize("ticket", [b"x", bytes(16), bytes(5000)])
def test_no_slot_without_the_ticket(server, bystander, ticket):
    name = bystander._handle.settled().shards[0]._greeting["socket"]
    with shared_memory.connect(name) as connection:
        connection.settimeout(10)
        connection.send(ticket)
        assert connection.recv(1) == b""
