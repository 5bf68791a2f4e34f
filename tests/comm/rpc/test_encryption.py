"""`SPARSELOOM_ENCRYPT=1` on one connection: its settings, refusals, and what must not be one."""

import contextlib
import os
import select
import socket
import sys

import pytest
import zmq
from servers import (
    TOKEN,
    Relay,
    eventually,
    freeze,
    in_background,
    in_both_modes,
    python_process,
    running,
)

from sparseloom.comm.hosts import parse_address
from sparseloom.comm.rpc import connection as connection_module
from sparseloom.comm.rpc import wire
from sparseloom.comm.rpc.connection import Connection
from sparseloom.comm.rpc.encryption import derive_key
from sparseloom.comm.rpc.service import Service
from sparseloom.comm.rpc.sockets import MonitoredSocket
from sparseloom.core.errors import AuthenticationError, InvalidArgumentError, PeerLostError
from sparseloom.core.limits import MAX_HEADER_BYTES, MAX_UNAUTHENTICATED_BYTES

pytestmark = pytest.mark.timeout(120)

MIB = 2**20
OTHER_TOKEN = "another token for tests"
SIGNATURE = b"\xff" + bytes(8) + b"\x7f"


@pytest.fixture(autouse=True)
def encrypt(monkeypatch):
    """On, until a test calls this or asks for both modes."""
    monkeypatch.delenv("SPARSELOOM_TOKEN", raising=False)
    monkeypatch.setenv("SPARSELOOM_ENCRYPT", "1")
    return lambda value: monkeypatch.setenv("SPARSELOOM_ENCRYPT", value)


@pytest.fixture
def patient(monkeypatch):
    """Clients never give a server up, so that no error can be the result of a wait."""
    monkeypatch.setattr(connection_module, "_CONNECT_SECONDS", 1_000)
    monkeypatch.setattr(connection_module, "_RECONNECT_SECONDS", 1_000)


def echo_service(port=0, token=TOKEN, max_frame_bytes=MIB):
    service = Service("echo", port=port, token=token, max_frame_bytes=max_frame_bytes)
    service.handled = []

    def echo(request):
        service.handled.append(request.fields)
        request.reply(request.fields, request.frames)

    service.handlers["echo"] = echo
    return service


def connect(address, token=TOKEN):
    return Connection(address, token, "echo", 1_000)


@pytest.fixture
def both_ends():
    """Each starts a server or a client with the token that it is given."""
    with running(echo_service()) as service:
        yield lambda token: echo_service(token=token), lambda token: connect(service.address, token)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def test_keys_come_from_hkdf():
    """RFC 5869's first example, and a key that later releases must derive too."""
    assert derive_key("\x0b" * 22, bytes(range(0xF0, 0xFA)), bytes(range(13))).hex() == (
        "3cb25f25faacd57a90434f64d0362f2a2d2d0a90cf1a5a4c5db02d56ecc4c5bf"
    )
    assert derive_key(TOKEN, b"server").hex() == (
        "cbe5d73704f5fcd7b5f6c7566a95c57e309c2623823f8ca6a1b531afb57ced49"
    )


@pytest.mark.parametrize("value", ["yes", "true", "", " 1", "2", "off"])
def test_an_unclear_setting_is_refused(both_ends, encrypt, value):
    encrypt(value)
    for start in both_ends:
        with pytest.raises(InvalidArgumentError, match=f"ENCRYPT is {value!r}; set it to 1 to"):
            start(TOKEN)


@pytest.mark.parametrize(("token", "fault"), [(None, "there is none"), ("x" * 15, "is shorter")])
def test_encryption_needs_a_long_token(both_ends, token, fault):
    for start in both_ends:
        with pytest.raises(AuthenticationError, match=f"16 or more .*{fault}.*SPARSELOOM_TOKEN"):
            start(token)


def test_a_libzmq_without_curve_is_refused(both_ends, monkeypatch):
    monkeypatch.setattr(zmq, "has", lambda capability: capability != "curve")
    for start in both_ends:
        with pytest.raises(InvalidArgumentError, match="built without CURVE; install"):
            start(TOKEN)


@pytest.mark.parametrize(
    ("server", "client", "token", "message"),
    [
        ("1", "1", OTHER_TOKEN, "has another token; set SPARSELOOM_TOKEN to the token"),
        ("1", "0", TOKEN, "encrypts its traffic and this process does not; set SPARSELOOM_ENCRYPT"),
        ("1", "0", None, "encrypts its traffic and this process does not"),
        ("0", "1", TOKEN, "does not encrypt its traffic .*; set that for the server too"),
    ],
    ids=["token", "clear client", "no token", "clear server"],
)
def test_a_mismatch_is_named_without_a_wait(encrypt, patient, server, client, token, message):
    encrypt(server)
    with (
        running(echo_service()) as service,
        connect(service.address) as bystander,
        contextlib.closing(Relay(service.address, records=True)) as relay,
    ):
        encrypt(client)
        # Which end hangs up first differs from one try to the next.
        for address in [service.address] * 30 + [relay.address] * 3:
            with pytest.raises(AuthenticationError, match=f"server at {address} .*{message}"):
                connect(address, token)
        assert bystander.request("echo", {"n": 1})[0] == {"n": 1}
    assert relay.capture
    assert not any(wire.HELLO.encode() in each for each in relay.capture.values())


@in_both_modes
def test_a_server_that_is_not_up_yet_is_waited_for(patient):
    """Its proxy hangs up on each handshake, just as a server with another token does."""
    port = free_port()
    with contextlib.closing(Relay(f"127.0.0.1:{port}")) as relay:
        connecting = in_background(connect, relay.address)
        eventually(lambda: relay.connections > 6 or connecting.done())
        with running(echo_service(port)), connecting.result() as connection:
            assert connection.request("echo") == ({}, [])


@pytest.mark.parametrize("broken", [1, 2, 4])
def test_broken_handshakes_are_not_taken_for_another_token(patient, broken):
    with running(echo_service()) as service, contextlib.closing(Relay(service.address)) as relay:
        cuts = []

        def cut_at_hello(data, is_reply):
            if b"\x05HELLO" in data and len(cuts) < broken:
                cuts.append(in_background(relay.cut))
                return b""
            return data

        relay.alter = cut_at_hello
        with connect(relay.address) as connection:
            assert connection.request("echo") == ({}, [])
        assert len(cuts) == broken


def test_a_server_that_is_busy_is_waited_for(patient):
    service = echo_service()
    with contextlib.closing(Relay(service.address, records=True)) as relay:
        connecting = in_background(connect, relay.address)
        eventually(lambda: any(b"\x07MESSAGE" in each for each in [*relay.capture.values()]))
        assert not connecting.done()
        with running(service), connecting.result() as connection:
            assert connection.request("echo") == ({}, [])


@pytest.mark.parametrize(("value", "token"), [("1", OTHER_TOKEN), ("0", TOKEN)])
def test_a_server_replaced_by_one_with_other_settings_is_lost(encrypt, value, token):
    with running(echo_service()) as service:
        connection = connect(service.address)
    encrypt(value)
    with running(echo_service(parse_address(service.address)[1], token)) as successor:
        with pytest.raises(PeerLostError, match="died or cannot be reached"):
            connection.request("echo")
        assert successor.handled == []


@pytest.mark.parametrize("version", [b"\x00", b"\x01"], ids=["ZMTP 1", "ZMTP 2"])
def test_a_protocol_that_predates_encryption_gets_nothing(version):
    """Its greeting names no mechanism, so libzmq could only speak it in clear."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        connecting = in_background(Connection, address, TOKEN, "echo", 1)
        with listener.accept()[0] as old_server:
            old_server.sendall(SIGNATURE + version + bytes([zmq.ROUTER]) + bytes(2))
            assert len(read_to_end(old_server)) <= 12
        with pytest.raises(PeerLostError):
            connecting.result()
    with (
        running(echo_service()) as service,
        socket.create_connection(parse_address(service.address), 60) as old_client,
    ):
        old_client.sendall(SIGNATURE + version + bytes([zmq.DEALER]) + bytes(2))
        assert len(read_to_end(old_client)) <= 12


def read_to_end(connection):
    data = b""
    with contextlib.suppress(ConnectionResetError):
        while chunk := connection.recv(4096):
            data += chunk
    return data


@pytest.mark.parametrize("in_reply", [False, True])
def test_a_changed_byte_costs_a_reconnection_and_changes_nothing(in_reply):
    data, changed = os.urandom(20_000), []

    def change_once(chunk, is_reply):
        if changed or is_reply != in_reply or len(chunk) < 5_000:
            return chunk
        changed.append(True)
        return chunk[:4_000] + bytes([chunk[4_000] ^ 1]) + chunk[4_001:]

    with (
        running(echo_service()) as service,
        contextlib.closing(Relay(service.address)) as relay,
        connect(relay.address) as connection,
    ):
        relay.alter = change_once
        assert connection.request("echo", {"n": 1}, [data]) == ({"n": 1}, [data])
        assert changed and relay.connections > 1
        assert service.handled == [{"n": 1}]


@in_both_modes
def test_the_frame_limit_is_the_same_to_the_byte():
    with running(echo_service()) as service, connect(service.address) as connection:
        dealer = connection._dealer
        dealer.send([bytes(MAX_HEADER_BYTES), b""])
        assert dealer.socket.poll(60_000)
        assert wire.decode_header(dealer.receive()[0]).op == wire.ERROR
        assert dealer.take_events() == []
        dealer.send([bytes(MAX_HEADER_BYTES + 1), b""])
        assert dealer.monitor.poll(60_000)
        assert dealer.take_events()[0][0] == zmq.EVENT_DISCONNECTED


def test_libzmq_is_given_no_large_frame_to_copy(monkeypatch):
    sizes, send = [], MonitoredSocket.send

    def note_and_send(self, parts):
        sizes.extend(memoryview(part).nbytes for part in parts)
        send(self, parts)

    monkeypatch.setattr(MonitoredSocket, "send", note_and_send)
    data = os.urandom(8 * MIB)
    with (
        running(echo_service(max_frame_bytes=2**30)) as service,
        connect(service.address) as connection,
    ):
        for speed in (connection._speed, service._clients[connection.client].speed):
            speed.note(100 * MIB, 0.01)
        assert bytes(connection.request("echo", {}, [data])[1][0]) == data
    assert max(sizes) == MIB


@pytest.mark.skipif(sys.platform != "linux", reason="the bound needs Linux")
def test_handshakes_that_never_end_are_bounded_together():
    size = MAX_UNAUTHENTICATED_BYTES * 3 // 4
    greeting = SIGNATURE + b"\x03\x01" + b"CURVE".ljust(52, b"\0")
    unfinished = greeting + b"\x06" + (size + 1).to_bytes(8) + bytes(size)
    with contextlib.ExitStack() as stack:
        service = stack.enter_context(running(echo_service(max_frame_bytes=2**30)))
        member = stack.enter_context(connect(service.address))
        outsiders = [
            stack.enter_context(socket.create_connection(parse_address(service.address), 60))
            for _ in range(2)
        ]
        hangups = select.poll()
        for each in outsiders:
            hangups.register(each, select.POLLRDHUP)
            with contextlib.suppress(ConnectionError):
                each.sendall(unfinished)
        # libzmq's own limit for a handshake, of 30 s, would end both.
        assert len(hangups.poll(20_000)) == 1
        dealer = member._dealer
        assert all(member.request("echo", {}, [bytes(size)]) for _ in range(2))
        assert member._dealer is dealer and dealer.take_events() == []
        assert len(hangups.poll(0)) == 1


SERVER = f"""
    from sparseloom.comm.rpc.service import Service
    service = Service("echo", token={TOKEN!r})
    print(service.address, flush=True)
    service.run()
"""


def test_heartbeats_notice_a_frozen_server_and_keep_an_idle_one():
    with (
        python_process(SERVER) as server,
        running(echo_service()) as service,
        connect(service.address) as idle,
        connect(server.stdout.readline().strip()) as lost,
    ):
        freeze(server.pid)
        with pytest.raises(PeerLostError, match="died or cannot be reached"):
            lost.request(wire.PING, timeout=10)
        assert idle._dealer.take_events() == []
        assert idle.request("echo") == ({}, [])


def test_forked_children_use_temporary_keys_of_their_own():
    source = f"""
        import os
        from sparseloom.comm.rpc.connection import Connection
        def connect():
            return Connection(sys.argv[1], {TOKEN!r}, "echo")
        parent = connect()
        for n in range(2):
            if not (child := os.fork()):
                connect().request("echo", dict(n=n))
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
        parent.request("echo", dict(n=2))
    """
    with (
        running(echo_service()) as service,
        contextlib.closing(Relay(service.address, records=True)) as relay,
        python_process(source, relay.address) as process,
    ):
        assert process.wait(100) == 0, process.stderr.read()
    assert service.handled == [{"n": n} for n in range(3)]
    hellos = [each.partition(b"\x05HELLO")[2] for each in relay.capture.values()]
    assert len({bytes(each[74:106]) for each in hellos if each}) == 3
