import os
import queue
import random
import threading

import msgpack
import pytest
import zmq
from servers import TOKEN, in_both_modes, members, raw_dealer, running

from sparseloom.comm import hosts
from sparseloom.comm.group.server import GroupServer
from sparseloom.comm.rpc import wire
from sparseloom.comm.rpc.connection import Connection
from sparseloom.comm.rpc.service import Service
from sparseloom.core.errors import AuthenticationError, InvalidArgumentError, SparseloomError
from sparseloom.core.limits import MAX_FRAMES, MAX_GROUP_VALUE_BYTES, MAX_HEADER_BYTES


class RawClient:
    """Sends what a `Connection` would not."""

    def __init__(self, service):
        self.service = service
        self.id = os.urandom(8).hex().encode()
        self.socket = raw_dealer(service.address, routing_id=self.id, linger=0, rcvtimeo=10_000)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.socket.close()

    def message(self, op, number, fields=None, frames=(), token=TOKEN, **changes):
        content = {
            "version": wire.PROTOCOL_VERSION,
            "op": op,
            "number": number,
            "instance": self.service.instance,
            "sizes": wire.frame_sizes(frames),
            "fields": fields or {},
        }
        header = msgpack.packb(content | changes)
        key = wire.signing_key(token, self.service.instance, self.id)
        return [header, wire.sign(key, header), *frames]

    def ask(self, message):
        self.socket.send_multipart(message)
        while (parts := self.socket.recv_multipart()) == [wire.FILLER]:
            pass
        return wire.decode_header(parts[0])


@pytest.fixture
def service():
    with running(Service("test", token=TOKEN, max_frame_bytes=100)) as service:
        yield service


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "somewhere"])
def test_only_loopback_is_served_without_a_token(host, monkeypatch):
    monkeypatch.delenv("SPARSELOOM_TOKEN", raising=False)
    with pytest.raises(AuthenticationError, match="SPARSELOOM_TOKEN"):
        Service("test", host)


def test_a_taken_port_is_a_clear_error(service):
    with pytest.raises(InvalidArgumentError, match=f"cannot listen on {service.address}"):
        Service("test", port=hosts.parse_address(service.address)[1], token=TOKEN)


def test_the_token_is_checked_and_may_come_from_the_environment(service, monkeypatch):
    monkeypatch.delenv("SPARSELOOM_TOKEN", raising=False)
    for token in (None, "wrong"):
        with pytest.raises(AuthenticationError) as caught:
            Connection(service.address, token, "test")
        assert TOKEN not in str(caught.value)
    monkeypatch.setenv("SPARSELOOM_TOKEN", TOKEN)
    Connection(service.address, None, "test").close()


@in_both_modes
def test_a_signature_is_good_for_one_client_only(service):
    with RawClient(service) as first, RawClient(service) as second:
        assert second.ask(first.message("attach", 1)).fields["class"] == "AuthenticationError"


def test_a_failing_handler_harms_nothing(service):
    service.handlers["divide"] = lambda request: request.reply({"x": 1 / request.fields["by"]})
    with Connection(service.address, TOKEN, "test") as connection:
        with pytest.raises(SparseloomError, match="ZeroDivisionError"):
            connection.request("divide", {"by": 0})
        with pytest.raises(InvalidArgumentError, match="no request 'absent'"):
            connection.request("absent")
        with pytest.raises(InvalidArgumentError, match="cannot be read"):
            connection.request("divide", {1: 2})
        assert connection.request("divide", {"by": 2}) == ({"x": 0.5}, [])


def test_a_repeated_number_is_not_handled_again(service):
    handled = queue.Queue()
    service.handlers["park"] = handled.put
    with RawClient(service) as client:
        assert client.ask(client.message("park", 1)).op == wire.DROPPED
        client.ask(client.message("attach", 1))
        for _ in range(3):
            client.socket.send_multipart(client.message("park", 2))
        assert client.ask(client.message("hello", 9)).number == 9
        request = handled.get_nowait()
        service.call_soon_threadsafe(lambda: request.reply({"answer": 42}))
        for _ in range(2):
            assert client.ask(client.message("park", 2)).fields == {"answer": 42}
        assert handled.empty()


@in_both_modes
def test_a_lost_client_is_reported_and_its_request_abandoned(service):
    events = queue.Queue()
    service.on_client_lost.append(events.put)

    def park(request):
        request.on_abandoned = lambda: events.put("abandoned")
        events.put("parked")

    service.handlers["park"] = park
    with Connection(service.address, TOKEN, "test") as connection:
        connection.send("park")
        assert events.get(timeout=10) == "parked"
    assert [events.get(timeout=10), events.get(timeout=10)] == ["abandoned", connection.client]


def test_timers_and_watched_descriptors(service):
    calls, done = [], threading.Event()
    reader, writer = os.pipe()

    def on_readable():
        calls.append("readable")
        service.unwatch(reader)
        service.call_later(0.02, done.set)
        service.call_later(0, lambda: calls.append("timer"))
        for _ in range(1_000):
            service.call_later(0, lambda: calls.append("cancelled")).cancel()

    service.call_soon_threadsafe(lambda: service.watch(reader, on_readable))
    os.write(writer, b"x")
    assert done.wait(10)
    os.close(reader)
    os.close(writer)
    assert calls == ["readable", "timer"]


JUNK = [None, True, -1, 2**64 - 1, 1.5, float("nan"), "", "x" * 2_000, b"\xff", [[]], {"a": []}]
GOOD_FIELDS = {
    **{"key": "other", "size": 1, "rank": 0, "is_root": False, "address": "", "timeout": 0},
    **{"name": "b", "ranks": [0], "keys": ["k"], "lengths": [1], "amount": 1, "seen": 0},
    **{"channel": "c", "class": "E", "message": "m", "number": 1, "description": "d"},
    **{"peers": [0], "entered": {"c": 1}, "sole_thread": True},
}


def damaged_message(client, number, rng):
    header, signature, frame = client.message("set", number, GOOD_FIELDS, [b"v"])
    part = rng.choice(["version", "op", "number", "instance", "sizes"])
    return rng.choice(
        [
            lambda: [header[: rng.randrange(len(header))], signature, frame],
            lambda: [header, signature[: rng.randrange(len(signature))], frame],
            lambda: [header, signature, frame][: rng.randrange(1, 3)],
            lambda: [header, signature, frame + b"more"],
            lambda: [rng.randbytes(rng.randrange(1, 200)), signature],
            lambda: [header + bytes(MAX_HEADER_BYTES), signature, frame],
            lambda: client.message("ping", number, frames=[b""] * (MAX_FRAMES + 1)),
            lambda: client.message("ping", number, token=rng.choice(["", "wrong"])),
            lambda: [msgpack.packb(msgpack.unpackb(header) | {part: rng.choice(JUNK[4:6])}), b""],
        ]
    )()


@in_both_modes
@pytest.mark.parametrize("seed", range(3))
def test_bad_messages_are_refused_and_the_server_serves_on(seed, caplog):
    rng = random.Random(seed)
    server = GroupServer(token=TOKEN)
    ops = sorted(set(server.service.handlers) - {"watch", "leave"})
    with (
        running(server.service) as service,
        members(service.address, 1) as (bystander,),
        RawClient(service) as client,
    ):
        bystander.set_values(["k"], [b"kept"])
        client.ask(client.message("attach", 1))
        assert client.ask(client.message("register", 2, GOOD_FIELDS)).op == wire.REPLY
        for number in range(3, 400):
            assert client.ask(damaged_message(client, number, rng)).op == wire.ERROR
            fields = GOOD_FIELDS | {"member": client.id}
            fields |= {name: rng.choice(JUNK) for name in rng.sample(sorted(GOOD_FIELDS), 4)}
            message = client.message(rng.choice(ops), number, fields | {"timeout": 0}, [b"v"])
            # The base class would mean that a handler met something it had not checked.
            assert client.ask(message).fields.get("class") != "SparseloomError"

        with client.socket.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
            client.socket.send_multipart([b"", b"", bytes(MAX_GROUP_VALUE_BYTES + 1)])
            assert monitor.poll(10_000)
            client.socket.disable_monitor()
        assert bystander.get_values(["k"]) == [b"kept"]
        assert bystander.failure is None
    assert caplog.records == []
