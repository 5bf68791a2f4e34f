import contextlib
import queue

import numpy as np
import pytest
from servers import TOKEN, Relay, eventually, in_both_modes, running

from sparseloom.comm.hosts import parse_address
from sparseloom.comm.rpc.connection import Connection
from sparseloom.comm.rpc.service import Service
from sparseloom.comm.rpc.sockets import MonitoredSocket
from sparseloom.core.errors import InvalidArgumentError, PeerLostError, WaitTimeoutError


def echo_service(port=0):
    service = Service("echo", port=port, token=TOKEN, max_frame_bytes=2**20)
    service.handlers["echo"] = lambda request: request.reply(request.fields, request.frames)
    return service


@pytest.fixture
def service():
    with running(echo_service()) as service:
        yield service


@pytest.fixture
def connection(service):
    with Connection(service.address, TOKEN, "echo", 10) as connection:
        yield connection


@in_both_modes
def test_fields_and_frames_arrive_as_sent(service, connection):
    rows = np.arange(2**17, dtype=np.float32).reshape(-1, 8)
    fields, frames = connection.request("echo", {"a": [1, "b"]}, [rows.data, b""])
    assert fields == {"a": [1, "b"]}
    assert [bytes(frame) for frame in frames] == [rows.tobytes(), b""]
    assert connection.instance == service.instance


def test_what_the_server_would_hang_up_on_is_refused_before_sending(connection):
    with pytest.raises(InvalidArgumentError, match="1,048,577"):
        connection.request("echo", {}, [bytes(2**20 + 1)])
    with pytest.raises(InvalidArgumentError, match="contiguous"):
        connection.request("echo", {}, [memoryview(b"abcd")[::2]])
    with pytest.raises(InvalidArgumentError, match="call send first"):
        connection.receive()
    assert connection.request("echo") == ({}, [])


def test_another_kind_of_server_is_refused(service):
    with pytest.raises(InvalidArgumentError, match="echo server; give the address of a group"):
        Connection(service.address, TOKEN, "group")


def test_a_late_reply_is_not_taken_for_the_next(service, connection):
    parked = queue.Queue()
    service.handlers["park"] = parked.put
    with pytest.raises(WaitTimeoutError, match=f"{service.address} did not answer 'park'"):
        connection.request("park", timeout=0.01)
    with pytest.raises(ZeroDivisionError):
        connection.receive(check=lambda: 1 / 0)
    request, answered = parked.get(timeout=10), queue.Queue()
    service.call_soon_threadsafe(lambda: answered.put(request.reply({"late": True})))
    answered.get(timeout=10)
    assert connection.request("echo", {"late": False})[0] == {"late": False}


@in_both_modes
def test_a_reply_lost_with_its_connection_is_fetched_again_but_not_redone(service):
    handled = queue.Queue()

    def count(request):
        request.reply({"n": request.fields["n"]})
        handled.put(request.fields["n"])

    service.handlers["count"] = count
    with (
        contextlib.closing(Relay(service.address)) as relay,
        Connection(relay.address, TOKEN, "echo", 10) as connection,
    ):
        for n in range(3):
            relay.swallows_replies = True
            connection.send("count", {"n": n})
            assert handled.get(timeout=10) == n
            relay.cut()
            assert connection.receive()[0] == {"n": n}
    assert handled.empty()


def test_an_interrupted_send_does_not_spoil_the_next(connection, monkeypatch):
    socket_type, sent = type(connection._dealer.socket), []
    send = socket_type.send

    def interrupt_third_frame(socket, *args, **kwargs):
        if socket is connection._dealer.socket:
            sent.append(args)
            if len(sent) == 3:
                raise KeyboardInterrupt
        return send(socket, *args, **kwargs)

    monkeypatch.setattr(socket_type, "send", interrupt_third_frame)
    with pytest.raises(KeyboardInterrupt):
        connection.send("echo", {}, [b"first"])
    assert connection.request("echo", {}, [b"second"])[1] == [b"second"]


@in_both_modes
def test_a_restarted_server_is_noticed():
    with running(echo_service()) as service:
        connection = Connection(service.address, TOKEN, "echo", 10)
    with running(echo_service(parse_address(service.address)[1])):
        for _ in range(2):
            with pytest.raises(PeerLostError, match=f"{service.address} was restarted"):
                connection.request("echo")


@in_both_modes
@pytest.mark.parametrize("comes_back", [False, True])
def test_a_lost_server_is_noticed_without_a_request(comes_back):
    with contextlib.ExitStack() as stack:
        with running(echo_service()) as service:
            connection = stack.enter_context(Connection(service.address, TOKEN, "echo", 10))
            connection.check_alive()
        if comes_back:
            stack.enter_context(running(echo_service(parse_address(service.address)[1])))
        with pytest.raises(PeerLostError, match="was restarted" if comes_back else "died"):
            eventually(connection.check_alive, 30)


def test_checking_on_the_server_keeps_the_answer_to_an_open_request(connection):
    connection.send("no such op")
    eventually(lambda: connection.check_alive() or connection.is_idle)
    with pytest.raises(InvalidArgumentError, match="no such op"):
        connection.receive()


def test_a_connection_that_libzmq_has_given_up_is_made_anew(three_servers, monkeypatch):
    made = []

    def first_takes_no_large_frame(*arguments):
        """To libzmq that is the same as a frame that it has no memory for."""
        made.append(MonitoredSocket(*arguments))
        made[-1].socket.maxmsgsize = 2000 if len(made) == 1 else -1
        return made[-1]

    monkeypatch.setattr(
        "sparseloom.comm.rpc.connection.MonitoredSocket", first_takes_no_large_frame
    )
    with Connection(three_servers[0].address, TOKEN, "table", 60) as connection:
        long = {"session": "given up", "class": "CommitError", "message": "x" * 3000}
        assert connection.request("abort", long)[0]["message"] == long["message"]
    assert len(made) == 2
