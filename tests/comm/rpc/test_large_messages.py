"""Large requests and replies: on slow and broken links, under Ctrl-C, and in a server's queues."""

import contextlib
import itertools
import math
import queue
import random
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from servers import (
    TOKEN,
    Relay,
    SlowLink,
    eventually,
    in_both_modes,
    members,
    memory_of,
    python_process,
    raw_dealer,
    running,
)

from sparseloom.comm.group.server import GroupServer
from sparseloom.comm.hosts import parse_address
from sparseloom.comm.rpc import connection as connection_module
from sparseloom.comm.rpc import large_messages as pieces
from sparseloom.comm.rpc import wire
from sparseloom.comm.rpc.connection import Connection
from sparseloom.comm.rpc.service import Service
from sparseloom.core.errors import InvalidArgumentError

pytestmark = pytest.mark.timeout(180)
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

MIB = 2**20
DATA = random.Random(0).randbytes(MIB)


def echo_service():
    service = Service("echo", token=TOKEN, max_frame_bytes=2**30)
    service.handled = []

    def echo(request):
        service.handled.append(request.fields.get("n"))
        request.reply(request.fields, request.frames)

    service.handlers["echo"] = echo
    return service


@pytest.fixture
def service():
    with running(echo_service()) as service:
        yield service


def connect(address):
    return Connection(address, TOKEN, "echo", 60)


def echoes(connection, *frames, **fields):
    answer, returned = connection.request("echo", fields, frames)
    return answer == fields and list(map(bytes, returned)) == list(map(bytes, frames))


def test_an_error_for_which_there_is_no_memory_is_sent_later(service, monkeypatch):
    encode, faults = wire.encode_header, [MemoryError(), MemoryError()]

    def encode_or_fail(header):
        if header.op == wire.ERROR and faults:
            raise faults.pop()
        return encode(header)

    monkeypatch.setattr(wire, "encode_header", encode_or_fail)
    with connect(service.address) as connection:
        with pytest.raises(InvalidArgumentError, match="has no request 'other'"):
            connection.request("other")
        assert not faults and echoes(connection, DATA)


@in_both_modes
def test_frames_of_any_sizes_arrive_as_sent(service):
    chance = random.Random(0)
    sizes = [0, 1, pieces.SMALLEST_PIECE_BYTES, pieces.SMALLEST_PIECE_BYTES + 1, 100_003, MIB]
    for _ in range(10):
        with connect(service.address) as connection:
            for _ in range(3):
                frames = [chance.randbytes(size) for size in chance.choices(sizes, k=5)]
                assert echoes(connection, *frames, memoryview(DATA).cast("f", (2**10, 2**8)))


def test_clients_share_a_slow_link_and_nobody_is_cut_off(service):
    """Whole, each frame would wait 5 s behind the others, and so would the idle one's pings."""
    with SlowLink(service.address, MIB) as link, contextlib.ExitStack() as stack:
        idle, *busy = [stack.enter_context(connect(link.address)) for _ in range(6)]
        with ThreadPoolExecutor(len(busy)) as pool:
            assert all(pool.map(echoes, busy, [DATA] * len(busy)))
        assert echoes(idle)
        assert link.connections == 6
        assert link.bytes_moved < 10.5 * MIB


def test_a_group_value_that_takes_longer_than_the_heartbeat_timeout():
    with (
        running(GroupServer(token=TOKEN).service) as service,
        SlowLink(service.address, MIB // 5) as link,
        members(link.address, 2, timeout=60) as (first, second),
    ):
        first.set_values(["large"], [DATA])
        assert second.get_values(["large"]) == [DATA]
        assert (first.failure, link.connections) == (None, 4)


def test_a_link_that_collapses_under_a_reply_costs_a_reconnection_and_no_second_handling(service):
    with SlowLink(service.address, math.inf) as link, connect(link.address) as connection:
        # How fast the link looked must not depend on this machine's load.
        connection._speed.note(8 * MIB, 0.01)
        service._clients[connection.client].speed.note(8 * MIB, 0.01)
        echo = service.handlers["echo"]
        service.handlers["echo"] = lambda request: (setattr(link, "rate", MIB // 8), echo(request))
        connection.send("echo", {"n": 1}, [DATA])
        eventually(lambda: connection.check_alive() or link.connections > 1, 60)
        link.rate = MIB
        assert connection.receive() == ({"n": 1}, [DATA])
        assert service.handled == [1]


def test_a_client_whose_pings_wait_behind_its_own_request_stays_connected(service):
    """The request goes whole, so no receipt comes either, and it takes over 6 s."""
    service.handlers["take"] = lambda request: request.reply()
    with SlowLink(service.address, math.inf) as link, connect(link.address) as connection:
        connection._speed.note(8 * MIB, 0.01)
        link.rate = 160 << 10
        assert connection.request("take", {}, [DATA]) == ({}, [])
        assert link.connections == 1


@in_both_modes
def test_a_transfer_goes_on_where_its_connection_was_cut(service):
    with (
        SlowLink(service.address, 8 * MIB) as link,
        contextlib.closing(Relay(link.address)) as relay,
        connect(relay.address) as connection,
        ThreadPoolExecutor(1) as pool,
    ):
        echoed = pool.submit(echoes, connection, DATA * 8, n=1)
        for moved in (2, 4, 6, 10, 12, 14):
            eventually(lambda moved=moved: link.bytes_moved > moved * MIB or echoed.done(), 60)
            relay.cut()
        assert echoed.result()
        assert service.handled == [1]
        assert link.connections > 2


def test_a_large_payload_gives_a_new_connection_more_time(service, monkeypatch):
    monkeypatch.setattr(connection_module, "_RECONNECT_SECONDS", 0.2)
    with (
        contextlib.closing(Relay(service.address)) as relay,
        connect(relay.address) as connection,
    ):
        relay.swallows_replies, relay.handshake_seconds = True, 1
        connection.send("echo", {"n": 1}, [DATA])
        eventually(lambda: service._clients[connection.client].has_payload, 60)
        relay.cut()
        assert connection.receive() == ({"n": 1}, [DATA])
        assert service.handled == [1]


def test_a_request_is_delivered_though_nobody_waits_for_its_reply(service):
    with connect(service.address) as connection:
        connection.send("echo", {"n": 1}, [DATA * 3])
        eventually(lambda: service.handled == [1], 60)
        assert connection.receive()[1] == [DATA * 3]


def test_long_replies_from_several_servers_come_side_by_side(service):
    service.handlers["long"] = lambda request: request.reply({}, [DATA * 4])
    with connect(service.address) as first, connect(service.address) as second:
        first.send("long")
        second.send("long")
        assert first.receive()[1][0].nbytes == 4 * MIB
        eventually(lambda: second.is_idle, 60)
        assert bytes(second.receive()[1][0]) == DATA * 4


def test_an_abandoned_request_is_never_handled_in_part(service):
    is_busy, may_go_on = threading.Event(), threading.Event()
    with connect(service.address) as connection:
        service.call_soon_threadsafe(lambda: is_busy.set() or may_go_on.wait(60))
        assert is_busy.wait(60)
        connection.send("echo", {"n": 1}, [DATA])
        connection.send("echo", {"n": 2}, [DATA[::-1]])
        may_go_on.set()
        assert connection.receive() == ({"n": 2}, [DATA[::-1]])
        assert service.handled == [2]


@contextlib.contextmanager
def ctrl_c_before_bytecode(number):
    """Counts only the bytecodes of `comm`, and swallows the interrupt. Yields whether it came."""
    left, came = itertools.count(number, -1), []
    folder = connection_module.__file__.rpartition("/")[0]

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(folder):
            return None
        frame.f_trace_opcodes = True
        if event == "opcode" and next(left) == 0:
            came.append(True)
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys._getframe().f_trace_opcodes = True  # from Python 3.12 on, needed before `settrace`
    sys.settrace(trace)
    try:
        yield came
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(before)


# An interrupt inside a generator that is being closed is lost, and Python says so.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(("size", "stride"), [(8, 5), (150_000, 17)])
def test_ctrl_c_anywhere_loses_no_answer_and_repeats_no_request(service, size, stride):
    data, interrupts = DATA[:size], 0
    for n in itertools.count():
        with connect(service.address) as connection:
            with ctrl_c_before_bytecode(n * stride) as came:
                connection.send("echo", {"n": n}, [data])
                connection.receive()
            if n % 2:
                try:
                    assert connection.receive() == ({"n": n}, [data])
                except InvalidArgumentError as error:
                    assert "call send first" in str(error)
            else:
                connection.abandon()
            assert echoes(connection, data[::-1])
        assert service.handled.count(n) <= 1
        if not came:
            break
        interrupts += 1
    assert interrupts > 100


def test_a_client_of_the_first_protocol_is_told_so(service):
    with raw_dealer(service.address, linger=0, rcvtimeo=60_000) as old:
        old.send_multipart([wire.msgpack.packb({"version": 1, "op": "hello", "number": 1}), b""])
        refusal = wire.decode_header(old.recv_multipart()[0])
    assert "version 1 and the other 3; install the same" in refusal.fields["message"]


SERVER = f"""
    import sys
    from sparseloom.comm.rpc.service import Service
    service = Service("echo", token={TOKEN!r}, max_frame_bytes=2**30)
    service.handlers["echo"] = lambda request: request.reply(request.fields, request.frames)
    service.handlers["make"] = lambda request: request.reply({{}}, [b"x" * 2**23])
    service.handlers["pause"] = lambda request: (request.reply(), sys.stdin.readline())
    print(service.address, flush=True)
    service.run()
"""


@pytest.fixture
def server():
    with python_process(SERVER) as server:
        server.address = server.stdout.readline().strip()
        yield server


@linux_only
def test_an_unauthenticated_sender_that_never_ends_its_message_is_disconnected(server):
    greeting = b"\xff" + bytes(8) + b"\x7f\x03\x01" + b"NULL".ljust(52, b"\0")
    ready = b"\x05READY\x0bSocket-Type\0\0\0\x06DEALER"
    more_follows = b"\x03" + MIB.to_bytes(8) + DATA
    with (
        connect(server.address) as member,
        socket.create_connection(parse_address(server.address), 60) as outsider,
    ):
        outsider.sendall(greeting + bytes([4, len(ready)]) + ready)
        with pytest.raises(ConnectionError):
            for _ in range(1_000):
                outsider.sendall(more_follows)
        # One who has shown the token may send any amount.
        dealer = member._dealer
        assert all(echoes(member, DATA * 8) for _ in range(10))
        assert member._dealer is dealer


@in_both_modes
def test_replies_do_not_pile_up_for_a_client_that_does_not_read(server):
    with (
        SlowLink(server.address, math.inf) as link,
        connect(link.address) as connection,
    ):
        for _ in range(3):
            connection.request("make")
        before = link.bytes_moved
        for _ in range(40):
            connection.send("make")
        assert connection.receive()[1][0].nbytes == 8 * MIB
        assert link.bytes_moved - before < 17 * MIB


@linux_only
def test_requests_do_not_pile_up_in_a_busy_server(server):
    large = DATA * 200
    with connect(server.address) as connection, connect(server.address) as other:
        assert echoes(connection, DATA * 8)
        before = memory_of(server.pid, "VmRSS")
        other.request("pause")
        for _ in range(3):
            with pytest.raises(TimeoutError):
                connection.request("echo", {}, [large], timeout=0.3)
        assert memory_of(server.pid, "VmRSS") - before < 32 * MIB
        print(file=server.stdin, flush=True)
        assert echoes(connection, DATA)


def test_requests_that_fit_only_one_at_a_time_are_not_all_let_in(monkeypatch):
    def require_memory(size, purpose):
        if size > 3 * MIB:
            raise MemoryError

    monkeypatch.setattr("sparseloom.comm.rpc.service.require_memory", require_memory)
    with running(echo_service()) as service:
        parked = queue.Queue()
        service.handlers["park"] = parked.put
        with connect(service.address) as first, connect(service.address) as second:
            first._send("park", {}, [DATA * 2])  # without the thread that would send the rest
            eventually(lambda: service._clients[first.client].arriving)
            with pytest.raises(MemoryError, match=f"{service.address} has no memory for"):
                second.request("park", {}, [DATA * 2])
            first.check_alive()
            assert parked.get(timeout=60).frames == [DATA * 2]
