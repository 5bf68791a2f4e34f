import io
import os
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
import torch
from servers import eventually, is_running
from torch.distributed.elastic.agent.server.api import SimpleElasticAgent

import sparseloom as sl
from sparseloom.comm.launch.failures import Failure, job_error, silent_failure
from sparseloom.comm.launch.launcher import run_ranks
from sparseloom.comm.launch.output import Relay, SharedStream


class Answer(NamedTuple):
    rank: int
    size: int
    tensor: torch.Tensor


def answer(tensor):
    sl.group_barrier()
    rank = sl.get_rank()
    if rank == 0:
        time.sleep(2.5)  # longer than a rank may outlive one that failed
    print("done")
    return Answer(rank, sl.get_world_size(), tensor.add_(rank))


def refuse_on_rank_one():
    pids = sl.all_gather(torch.tensor([os.getpid()])).tolist()
    if sl.get_rank() == 1:
        try:
            raise sl.CheckpointError("step 7 is damaged")
        finally:
            # Rank 0 gets to fail first.
            sl.shutdown()
            eventually(lambda: not is_running(pids[0]))
    sl.group_barrier()


def process_state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    return dict(os.environ), handlers


@pytest.fixture(autouse=True)
def leaves_no_files(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("temporary")
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    yield
    assert list(folder.glob("sparseloom*")) == []


@pytest.mark.real_start
def test_results_come_by_value_in_rank_order_also_on_another_thread(capsys):
    tensor = torch.zeros(1 << 22)
    with ThreadPoolExecutor() as pool:
        results = pool.submit(sl.launch, answer, 2, (tensor,)).result()
    assert [(each.rank, each.size) for each in results] == [(0, 2), (1, 2)]
    assert [each.tensor.unique().tolist() for each in results] == [[0], [1]]
    assert not tensor.any()
    assert sorted(capsys.readouterr().out.splitlines()) == ["[rank 0] done", "[rank 1] done"]


def test_the_cause_comes_first_with_its_class_and_the_caller_is_unchanged(capfd):
    before = process_state()
    with pytest.raises(sl.CheckpointError) as caught:
        sl.launch(refuse_on_rank_one, 2)
    first, traceback, others = str(caught.value).split("\n\n")
    assert first == "rank 1 failed: CheckpointError: step 7 is damaged"
    assert "in refuse_on_rank_one" in traceback
    assert others.startswith("then rank 0 failed: PeerLostError")
    assert capfd.readouterr() == ("", "")
    assert process_state() == before


def test_the_servers_are_logged_and_not_printed(caplog, capfd):
    with caplog.at_level("INFO", "sparseloom"):
        sl.launch(sl.get_rank, 2)
    (record,) = (each for each in caplog.records if "sparseloom status 127.0.0.1:" in each.message)
    assert record.levelname == "INFO" and capfd.readouterr() == ("", "")


def test_a_script_sends_its_own_function_and_class_but_needs_a_guard(tmp_path, run_python):
    (tmp_path / "script.py").write_text(
        "import dataclasses, sparseloom as sl\n"
        "@dataclasses.dataclass\n"
        "class Point:\n"
        "    x: int\n"
        "def double(point):\n"
        "    return Point(2 * point.x)\n"
        "if __name__ == '__main__':\n"
        "    print(sl.launch(double, 1, (Point(21),)) == [Point(42)])\n"
        "    open('unguarded', 'w').close()\n"
        "import os\n"
        "if os.path.exists('unguarded'):\n"
        "    sl.launch(double, 1, (Point(1),))\n"
    )
    lines = run_python("""
        import subprocess, sys
        subprocess.run([sys.executable, "-u", "script.py"], stderr=subprocess.STDOUT)
    """).splitlines()
    assert lines[0] == "True"
    assert 'put the call under `if __name__ == "__main__":`' in lines[-1]


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((lambda: 0, 2), {}, "<lambda>.*top level of a module"),
        ((print, 2, (sys.__stdout__,)), {}, "only values that can be pickled"),
        ((3, 2), {}, "function must be callable, got 3"),
        ((print, 0), {}, "world_size must be from 1 to 4,096, got 0"),
        ((print, 2, "ab"), {}, "args must be a tuple.*'ab'"),
        ((print, 2), {"backend": "mpi"}, "backend must be one of .*'mpi'"),
        ((print, 2), {"timeout": -1}, "timeout must be .*-1"),
    ],
)
def test_bad_arguments_are_refused_before_any_rank_starts(arguments, options, message):
    with pytest.raises(sl.InvalidArgumentError, match=message):
        sl.launch(*arguments, **options)


def test_output_can_pass_through_unprefixed(tmp_path, capfd, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    script = tmp_path / "script.py"
    script.write_text("import os; print(os.environ['OMP_NUM_THREADS'], end='')")
    run_ranks([str(script)], 2, prefix_output=False)
    assert capfd.readouterr() == ("77", "")


def test_a_launch_leaves_no_descriptors_open(tmp_path):
    script = tmp_path / "empty.py"
    script.touch()
    run_ranks([str(script)], 2)  # torch and ZeroMQ keep a few from their first use
    before = len(os.listdir("/dev/fd"))
    run_ranks([str(script)], 2)
    assert len(os.listdir("/dev/fd")) <= before


def test_a_torch_whose_agent_has_changed_is_refused_before_any_rank_starts(tmp_path, monkeypatch):
    monkeypatch.delattr(SimpleElasticAgent, "_restart_workers")
    (tmp_path / "script.py").write_text(f"open({str(tmp_path / 'started')!r}, 'w')")
    with pytest.raises(sl.SparseloomError, match="launching ranks .*_restart_workers"):
        run_ranks([str(tmp_path / "script.py")], 1)
    assert not (tmp_path / "started").exists()


def test_failures_are_told_by_cause_then_time():
    lost = [Failure(rank, 1.0, "PeerLostError: a\nb", secondary=True) for rank in range(2, 12)]
    error = job_error([*lost, Failure(0, 3.0, "OSError"), silent_failure(1, -11, 2.0)])
    lines = str(error).splitlines()
    assert type(error) is sl.SparseloomError
    assert lines[:4] == [
        "rank 1 failed: killed by SIGSEGV",
        "",
        "then rank 0 failed: OSError",
        "then rank 2 failed: PeerLostError: a",
    ]
    assert lines[-1] == "and 3 more"


def test_lines_of_different_ranks_never_mix():
    text = io.StringIO()
    stream = SharedStream(text)
    for prefix, piece in ["a1", "a2", ("b", "3\r4\r\n"), ("a", "5\n\n")]:
        stream.write(prefix, piece)
    assert text.getvalue() == "a12\nb3\rb4\r\na5\na\n"


def test_an_unfinished_line_and_stray_bytes_are_shown_without_waiting_for_the_end():
    text = io.StringIO()
    relay = Relay(SharedStream(text), "> ")
    with open(relay.path, "wb", buffering=0) as pipe:
        pipe.write("é".encode() + b"\xff...")
        eventually(text.getvalue)
        assert text.getvalue() == "> é\\xff..."
        relay.close()
    assert text.getvalue() == "> é\\xff...\n"
