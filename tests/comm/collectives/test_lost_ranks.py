"""Ranks and servers that die, fail or finish, with no launcher to end the survivors."""

import atexit
import ctypes
import gc
import os
import signal
import sys
import time

import pytest
import torch
from namespaces import linked_hosts
from ranks import BACKENDS, Ranks, Uncaught, telling_when_it_waits
from servers import eventually, in_background, thread_states

import sparseloom as sl
from sparseloom.comm.rpc.server_process import start_server

PROMPT_SECONDS = 10


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def fail():
    raise Uncaught("out of ideas")


def reduce_steps(steps):
    for step in range(steps):
        total = sl.all_reduce_sum(torch.full((100_000,), step))
        assert total.unique().tolist() == [step * sl.get_world_size()]


def reduce_until_lost():
    """When and why the step failed. The next call must fail too."""
    with pytest.raises(sl.PeerLostError) as caught:
        sl.all_reduce_sum(torch.ones(100_000))
    failed_at = time.monotonic()  # which counts alike in all processes
    with pytest.raises(sl.PeerLostError):
        sl.group_barrier()
    return failed_at, str(caught.value)


def wait_until_lost():
    with telling_when_it_waits():
        return reduce_until_lost()


def assert_told(ranks, survivors, cause, since):
    for failed_at, message in ranks.results(survivors):
        assert cause in message
        assert 0 < failed_at - since < PROMPT_SECONDS


def assert_exit_cleanly(ranks, survivors):
    assert ranks.finish(survivors) == [0] * len(survivors)
    assert [ranks.output(rank) for rank in survivors] == [""] * len(survivors)


def leave_waiting(ranks, survivors):
    """All take the first steps together; then the survivors wait in the next."""
    ranks.run(reduce_steps, 3)
    ranks.start_waiting(wait_until_lost, on=survivors)
    return time.monotonic()


def test_a_killed_rank_is_named(backend):
    with Ranks(3, backend) as ranks:
        since = leave_waiting(ranks, [1, 2])
        ranks.start(die, on=[0])
        assert_told(ranks, [1, 2], "rank 0 died", since)
        assert_exit_cleanly(ranks, [1, 2])
        assert ranks.finish([0]) == [-signal.SIGKILL]


def test_an_uncaught_exception_reaches_the_others(backend):
    with Ranks(2, backend) as ranks:
        since = leave_waiting(ranks, [0])
        ranks.start(fail, on=[1])
        assert_told(ranks, [0], "rank 1 failed: ranks.Uncaught: out of ideas", since)
        assert_exit_cleanly(ranks, [0])
        assert ranks.finish([1]) == [1]


def test_a_killed_server_is_named(backend):
    with Ranks(2, backend) as ranks:
        since = leave_waiting(ranks, [0])
        os.kill(ranks.server.pid, signal.SIGKILL)
        assert_told(ranks, [0], ranks.server.address, since)
        ((_, message),) = ranks.run(reduce_until_lost, on=[1])
        assert ranks.server.address in message
        assert_exit_cleanly(ranks, [0, 1])


def carry_on_without_rank_1():
    group = sl.new_group([0, 2])
    assert sl.all_gather(torch.tensor(sl.get_rank()), group).tolist() == [0, 2]
    if sl.get_rank() == 0:
        sl.remote_send(torch.tensor(7), 2)
    else:
        assert sl.remote_recv(0) == 7
    with pytest.raises(sl.PeerLostError, match="rank 1 .*finished"):
        sl.remote_recv(1)
    with pytest.raises(sl.PeerLostError, match="rank 1 .*finished"):
        sl.group_barrier(sl.new_group([2, 1, 0]))
    assert sl.all_reduce_sum(torch.tensor(1), group) == 2


def test_a_rank_that_returns_early_fails_only_what_needs_it(backend):
    with Ranks(3, backend) as ranks:
        since = leave_waiting(ranks, [0, 2])
        assert ranks.finish([1]) == [0]
        assert_told(ranks, [0, 2], "rank 1 finished", since)
        ranks.run(carry_on_without_rank_1, on=[0, 2])
        assert_exit_cleanly(ranks, [0, 2])


def serve_group(host, port):
    start_server("comm.group.server", host=host, port=port)


def test_each_side_of_a_cut_cable_is_told():
    with linked_hosts() as (near, far):
        address = f"{near.ip}:29600"
        with Ranks(2, None, prefixes=[near.prefix, far.prefix], group=address) as ranks:
            ranks.run(serve_group, near.ip, 29600, on=[0])
            ranks.rejoin()
            since = leave_waiting(ranks, [0])
            far.configure("link set wire down")
            ranks.start(reduce_until_lost, on=[1])
            assert_told(ranks, [0], "rank 1 died, froze or was cut off", since)
            assert address in ranks.results([1])[0][1]
            assert ranks.finish() == [0, 0]


def abandon_a_call_and_hold_the_gil_at_exit(peer, fifo):
    with pytest.raises(sl.WaitTimeoutError):
        sl.group_barrier(timeout=0.1)
    sl.shutdown()
    gc.collect()
    # No Python runs after these, so gloo's thread still waits for the GIL when Python ends.
    libc = ctypes.PyDLL(None)
    atexit._clear()
    atexit.register(libc.read, os.open(fifo, os.O_RDWR), ctypes.create_string_buffer(1), 1)
    atexit.register(libc.kill, peer, int(signal.SIGKILL))  # last in, first out
    sys.setswitchinterval(60)


@pytest.mark.real_start
def test_an_abandoned_gloo_call_that_ends_during_exit_does_not_abort(tmp_path):
    os.mkfifo(fifo := tmp_path / "go on")
    with Ranks(2, "gloo") as ranks:
        exiting, peer = ranks.processes
        ranks.run(abandon_a_call_and_hold_the_gil_at_exit, peer.pid, fifo, on=[0])
        exit_codes = in_background(ranks.finish, [0])
        assert peer.wait(60) == -signal.SIGKILL
        eventually(lambda: thread_states(exiting.pid) == {"S"}, 60)
        fifo.write_bytes(b"x")
        assert exit_codes.result() == [0]
