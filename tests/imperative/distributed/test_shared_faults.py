"""Ranks and table servers that die, leave or go astray around a commit."""

import contextlib
import io
import os
import signal
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers import assert_equal
from ranks import TOKEN, Ranks
from servers import eventually, freeze, is_running

import sparseloom as sl
from sparseloom.comm.rpc.connection import Connection
from sparseloom.comm.rpc.server_process import start_server
from sparseloom.store.commit import rank_side as commits
from sparseloom.store.protocol import sharding

pytestmark = pytest.mark.timeout(180)

PROMPT_SECONDS = 10
IDS = torch.arange(20)
kept = {}


@contextlib.contextmanager
def table_server():
    server = start_server("store.server.table_server", token=TOKEN)
    try:
        yield server
    finally:
        server.stop()


@pytest.fixture(scope="module")
def servers():
    with table_server() as first, table_server() as second:
        yield first, second


@pytest.fixture(scope="module")
def pair():
    with Ranks(2, None) as ranks:
        yield ranks


def status(address):
    with Connection(address, TOKEN, "table") as connection:
        return connection.request("status")[0]


def join_and_step(addresses, table=None):
    """Each step moves every row by -1."""
    sl.shutdown()
    os.environ["SPARSELOOM_STORE"] = ",".join(addresses)
    sl.init(timeout=30)
    if table is None:
        module = sl.Embedding(2, init="zeros")
    else:
        table = sl.current_store().create_table(table, 2, init="zeros", exist_ok=True)
        module = sl.Embedding(2, table=table)
    kept.update(module=module, optimizer=sl.SparseSGD(module, 1.0))
    assert step_and_wait() is None


def step():
    kept["module"](IDS).sum().backward()
    kept["optimizer"].step()


def error_of(action):
    started = time.monotonic()
    try:
        action()
    except sl.SparseloomError as error:
        assert time.monotonic() - started < PROMPT_SECONDS
        return error
    return None


def wait():
    return error_of(kept["optimizer"].wait)


def step_and_wait():
    return error_of(step) or wait()


def rows():
    return kept["module"].table.lookup(IDS).unique().tolist()


def has_contributed(address):
    sessions = status(address)["sessions"]
    return any(each["open_step"] == 1 and 1 not in each["waiting_for"] for each in sessions)


def step_and_kill(pid, moment):
    """Kill at a moment of this rank's commit. Returns the error, if this rank lives to see it."""
    fired, ask_all, exchange = [], commits.ask_all, commits.Exchange

    def kill_at(now):
        if now == moment and not fired:
            fired.append(now)
            os.kill(pid, signal.SIGKILL)
            eventually(lambda: not is_running(pid))

    def contribute(messages):
        kill_at("before")
        if moment == "between shards" and messages[0][1][0] == "contribute":
            kept["half"] = exchange(messages[:1])
            address = messages[0][0].address
            eventually(lambda: has_contributed(address))
            kill_at("between shards")
        return exchange(messages)

    def commit(shards, op, fields):
        if op == "commit":
            kill_at("prepared")
        replies = ask_all(shards, op, fields)
        if op == "commit":
            kill_at("decided")
        return replies

    commits.ask_all, commits.Exchange = commit, contribute
    try:
        error = step_and_wait()
        kill_at("after")
        return error
    finally:
        commits.ask_all, commits.Exchange = ask_all, exchange
        assert fired == [moment]


def step_but_leave_the_second_phase_to_others():
    ask_all = commits.ask_all

    def commit(shards, op, fields):
        if op == "commit":
            eventually(lambda: not status(shards[0].address)["sessions"])
        return ask_all(shards, op, fields)

    commits.ask_all = commit
    try:
        return step_and_wait()
    finally:
        commits.ask_all = ask_all


@pytest.mark.parametrize("moment", ["before", "between shards", "prepared", "decided", "after"])
def test_a_killed_rank_is_named_and_its_step_is_on_all_shards_or_none(servers, moment):
    addresses, applied = [server.address for server in servers], moment in ("decided", "after")
    with Ranks(2, None) as ranks:
        ranks.run(join_and_step, addresses, moment)
        ranks.start(step_and_kill, ranks.processes[1].pid, moment, on=[1])
        in_doubt = moment in ("prepared", "decided")
        survivor = step_but_leave_the_second_phase_to_others if in_doubt else step_and_wait
        (error,) = ranks.run(survivor, on=[0])
        assert ranks.processes[1].wait(PROMPT_SECONDS) == -signal.SIGKILL
        if applied:
            assert error is None
            (error,) = ranks.run(step_and_wait, on=[0])
        assert isinstance(error, sl.PeerLostError)
        assert "rank 1" in str(error)
        assert ranks.run(rows, on=[0]) == [[-1.0 - applied]]
        assert ranks.finish([0]) == [0]
    eventually(lambda: not any(status(address)["sessions"] for address in addresses))


@pytest.mark.parametrize(
    ("victim", "moment"), [(0, "before"), (1, "before"), (0, "prepared"), (1, "after")]
)
def test_a_killed_server_is_named_on_every_rank(pair, victim, moment):
    with table_server() as first, table_server() as second:
        doomed, survivor = (second, first) if victim else (first, second)
        pair.run(join_and_step, [first.address, second.address])
        if moment == "prepared":
            pair.run(step, on=[1])
            eventually(lambda: status(first.address)["sessions"][0]["waiting_for"] == [0])
            freeze(pair.processes[1].pid)  # or it would finish the step
            errors = pair.run(step_and_kill, doomed.pid, moment, on=[0])
            os.kill(pair.processes[1].pid, signal.SIGCONT)
            errors += pair.run(wait, on=[1])
        elif moment == "before":
            pair.run(step, on=[1])
            errors = pair.run(step_and_kill, doomed.pid, moment, on=[0]) + pair.run(wait, on=[1])
        else:
            assert pair.run(step_and_wait) == [None, None]
            os.kill(doomed.pid, signal.SIGKILL)
            eventually(lambda: not is_running(doomed.pid))
            errors = pair.run(step_and_wait)
        for error in errors:
            assert isinstance(error, sl.PeerLostError)
            assert doomed.address in str(error)
        assert status(survivor.address)["tables"][0]["steps"] == 1 + (moment == "after")


def leave():
    sl.shutdown()


def test_a_rank_that_returns_early_is_named(pair, servers):
    pair.run(join_and_step, [server.address for server in servers])
    pair.run(leave, on=[1])
    (error,) = pair.run(step_and_wait, on=[0])
    assert isinstance(error, sl.PeerLostError)
    assert "rank 1 finished" in str(error)
    assert pair.run(rows) == [[-1.0]] * 2


def step_or_reduce():
    return error_of(lambda: sl.all_reduce_sum(IDS)) if sl.get_rank() else step_and_wait()


def test_a_rank_that_calls_a_collective_instead_of_step_is_an_error_on_both(pair, servers):
    pair.run(join_and_step, [server.address for server in servers])
    for error in pair.run(step_or_reduce):
        assert "rank 0 is in a sparse optimizer's step" in str(error)
        assert "rank 1 is in all_reduce_sum" in str(error)
    assert pair.run(rows) == [[-1.0]] * 2


def step_badly_and_leave():
    step_badly()
    return error_of(sl.shutdown)


def test_shutdown_raises_the_error_of_the_last_step(pair, servers):
    pair.run(join_and_step, [server.address for server in servers])
    for error in pair.run(step_badly_and_leave):
        assert "on rank 1, the gradient" in str(error)
    assert pair.run(rows) == [[-1.0]] * 2


def step_without_memory_on_rank_1():
    result_bytes = sharding.result_bytes

    def allocate(size):
        if size and sl.get_rank() == 1:
            raise MemoryError
        return result_bytes(size)

    kept["module"](IDS).sum().backward()
    with mock.patch.object(sharding, "result_bytes", allocate):
        return error_of(kept["optimizer"].step) or wait()


def test_a_step_that_one_rank_has_no_memory_to_send_fails_on_all(pair, servers):
    pair.run(join_and_step, [server.address for server in servers])
    for error in pair.run(step_without_memory_on_rank_1):
        assert isinstance(error, sl.OutOfMemoryError) and isinstance(error, sl.CommitError)
    assert pair.run(step_and_wait) == [None, None]
    assert pair.run(rows) == [[-2.0]] * 2


def step_in_a_fork():
    if not (pid := os.fork()):
        os._exit(7 if "forked process cannot step" in str(error_of(step)) else 1)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def test_a_fork_cannot_step_in_the_place_of_its_rank(pair, servers):
    pair.run(join_and_step, [server.address for server in servers])
    assert pair.run(step_in_a_fork) == [7, 7]
    assert pair.run(step_and_wait) == [None, None]
    assert pair.run(rows) == [[-2.0]] * 2


def step_badly():
    (kept["module"](IDS) * (torch.nan if sl.get_rank() else 1)).sum().backward()
    kept["optimizer"].step()


def test_a_job_whose_last_step_failed_exits_with_an_error(servers):
    with Ranks(2, None) as ranks:
        ranks.run(join_and_step, [server.address for server in servers])
        ranks.run(step_badly)
        assert ranks.finish() == [1, 1]
        assert "on rank 1, the gradient" in ranks.output(0) + ranks.output(1)


def save_after_shutdown():
    step()
    sl.shutdown()
    torch.save([each.state_dict() for each in kept.values()], saved := io.BytesIO())
    return saved.getvalue()


def children_of(pid):
    def parent(path):
        with contextlib.suppress(OSError):
            return int(path.read_text().rpartition(") ")[2].split()[1])

    stats = Path("/proc").glob("[0-9]*/stat")
    return [int(path.parent.name) for path in stats if parent(path) == pid]


def test_the_jobs_own_server_serves_after_shutdown_and_ends_with_the_last_rank():
    with Ranks(2, None) as ranks:
        ranks.run(join_and_step, [])
        (server,) = children_of(ranks.processes[0].pid)
        for saved in ranks.run(save_after_shutdown):
            model, optimizer = torch.load(io.BytesIO(saved))
            assert_equal(model["rows"], torch.full((20, 2), -2.0))
            assert optimizer["state"][0]["steps"] == 2
        assert ranks.finish([0]) == [0]
        assert ranks.run(rows, on=[1]) == [[-2.0]]
        ranks.processes[1].kill()
        eventually(lambda: not is_running(server))
