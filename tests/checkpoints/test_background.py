"""Saves that run beside training."""

import concurrent.futures
import contextlib
import os
import subprocess
import sys
import textwrap
import threading
import time
from unittest import mock

import pytest
import torch
from checkpointed import NO_MODEL, Learner, base_of, churn, contents, load, save, saves_held
from helpers import assert_equal
from ranks import Ranks, Uncaught, on_every_rank
from servers import eventually, in_background
from table_servers import connect, kill, on_every_store, on_stores, started
from training_job import Training

import sparseloom as sl
from sparseloom.comm.job import current_job
from sparseloom.store.checkpoints import history
from sparseloom.store.checkpoints.draft import drafting
from sparseloom.store.checkpoints.reading import opened
from sparseloom.store.local.frozen import frozen_now
from sparseloom.store.local.updates import UpdatePlan
from sparseloom.store.protocol import safetensors_codec as tensor_bytes
from sparseloom.store.transfer import copier


@pytest.fixture(scope="module")
def ranks():
    with Ranks(2) as ranks:
        yield ranks


@on_every_store
def test_a_version_holds_the_step_of_the_call(store, tmp_path):
    learner, other = Learner(store), Learner(store, seed=1)
    for number in range(3):
        expected, extra = learner.step().state(), [number]
        with saves_held() as has_asked:
            saving = learner.save(tmp_path, extra=extra, incremental=True, background=True)
            extra.append("later")
            assert has_asked.wait(60)
            learner.step().step()
            assert isinstance(saving, concurrent.futures.Future)
            assert not saving.done() and not saving.cancel()
        assert saving.result() == tmp_path / f"checkpoint-{number + 1:06}"
        assert (base_of(saving.result()) is None) == (number == 0)
        with torch.random.fork_rng():
            assert other.load(tmp_path) == [number]
            assert_equal(other.state(), expected)
    assert not frozen_now


@on_stores("tcp")
@pytest.mark.parametrize("later", ["save", "load", "read_table", "shutdown", "close"])
def test_what_needs_a_save_waits_for_it(store, tmp_path, later):
    churn(table := store.create_table("t", 2), 0)
    calls = {
        "save": lambda: save(tmp_path, table),
        "load": lambda: load(tmp_path, table),
        "read_table": lambda: sl.read_table(tmp_path, "@0"),
        "shutdown": sl.shutdown,
        "close": store.close,
    }
    with saves_held() as has_asked:
        saving = save(tmp_path, table, background=True)
        assert has_asked.wait(60)
        call = in_background(lambda: (calls[later](), saving.done())[1])
        with pytest.raises(TimeoutError):
            call.result(0.2)
    assert call.result(60) and saving.result().name == "checkpoint-000001"


def test_others_may_read_the_folder_meanwhile_and_lose_no_file(store, tmp_path, monkeypatch):
    churn(table := store.create_table("t", 2), 0)
    first = save(tmp_path, table)
    with contextlib.ExitStack() as reading:
        with saves_held() as has_asked, monkeypatch.context() as patch:
            saving = save(tmp_path, table, keep=1, background=True)
            assert has_asked.wait(60)
            patch.setattr(history, "_LOCK_SECONDS", 0.2)
            checkpoint = reading.enter_context(opened(tmp_path))
            assert checkpoint.path == first
        eventually(lambda: len(history.versions_in(tmp_path)) == 2)
        checkpoint.verify()
        assert not saving.done()
    assert [saving.result()] == history.versions_in(tmp_path)


def test_no_other_saver_gets_in_meanwhile(store, tmp_path, monkeypatch):
    churn(table := store.create_table("t", 2), 0)
    with saves_held() as has_asked, monkeypatch.context() as patch:
        saving = save(tmp_path, table, background=True)
        assert has_asked.wait(60)
        patch.setattr(history, "_LOCK_SECONDS", 0.2)
        with pytest.raises(sl.CheckpointError, match="another process"), drafting(tmp_path):
            pass
    assert saving.result().name == "checkpoint-000001"


def test_the_folder_is_that_of_the_call(store, tmp_path, monkeypatch):
    churn(table := store.create_table("t", 2), 0)
    monkeypatch.chdir(tmp_path)
    with saves_held():
        saving = save("here", table, background=True)
        monkeypatch.chdir(tmp_path.parent)
    assert os.listdir(tmp_path / saving.result())


@pytest.mark.parametrize("later", ["result", "exception", "save", "load", "shutdown"])
def test_an_error_is_raised_once(store, tmp_path, later, caplog):
    table = store.create_table("t", 2)
    (tmp_path / "file").touch()
    saving = save(tmp_path / "file" / "run", table, background=True)
    calls = {
        "result": saving.result,
        "save": lambda: save(tmp_path / "good", table),
        "load": lambda: sl.load_checkpoint(tmp_path / "good", NO_MODEL, missing_ok=True),
        "shutdown": sl.shutdown,
    }
    if later == "exception":
        assert isinstance(saving.exception(), sl.CheckpointError)
    else:
        with pytest.raises(sl.CheckpointError, match="file/run.*Not a directory"):
            calls[later]()
    assert save(tmp_path / "good", table).name == "checkpoint-000001"
    assert "Not a directory" in caplog.text and not frozen_now


@pytest.mark.parametrize("later", ["result", "save", "shutdown"])
def test_a_signal_handler_within_a_step_is_refused_a_wait_without_end(store, tmp_path, later):
    churn(table := store.create_table("t", 2), 0)
    expected = contents(table)
    with saves_held():
        saving = save(tmp_path, table, background=True)
        calls = {"result": saving.result, "save": lambda: save(tmp_path, table)}
        in_step = mock.patch.object(
            UpdatePlan, "_keep_old_rows", side_effect=calls.get(later, sl.shutdown)
        )
        with in_step, pytest.raises(sl.InvalidArgumentError, match="set a flag there"):
            table.update([1], torch.ones(1, 2))
    assert_equal(contents(sl.read_table(saving.result(), "@0")), expected)


def test_ctrl_c_as_the_thread_starts_leaves_no_error_for_the_next_save(store, tmp_path):
    churn(table := store.create_table("t", 2), 0)

    def start_and_interrupt(thread, start=threading.Thread.start):
        start(thread)
        raise KeyboardInterrupt

    interrupting = mock.patch.object(threading.Thread, "start", start_and_interrupt)
    with saves_held(), interrupting, pytest.raises(KeyboardInterrupt):
        save(tmp_path, table, background=True)
    assert save(tmp_path, table).name == "checkpoint-000001" and not frozen_now


def test_bad_arguments_are_refused_by_the_call_itself(tmp_path):
    with pytest.raises(sl.InvalidArgumentError, match="extra must be JSON"):
        save(tmp_path, extra=object(), background=True)


ENDING = """
import multiprocessing, sys, threading, time
import torch
import sparseloom as sl
from sparseloom.store.transfer import copier

def ask_late(*request, ask=copier.ask):
    while threading.main_thread().is_alive() and not multiprocessing.util.is_exiting():
        time.sleep(0.01)
    return ask(*request)

def main():
    model = sl.Embedding(2)
    model.table.put([7], [[1.0, 2.0]])
    copier.ask = ask_late
    sl.save_checkpoint(sys.argv[1], model, background=True)
    model.table.put([7], [[0.0, 0.0]])
    if sys.argv[2] == "raises":
        raise ValueError("the program's own")

if sys.argv[2] == "worker":
    worker = multiprocessing.get_context("fork").Process(target=main)
    worker.start()
    worker.join()
    sys.exit(worker.exitcode)
main()
"""


@pytest.mark.parametrize("how", ["returns", "raises", "worker"])
def test_the_end_of_a_program_waits_and_reports(tmp_path, how):
    def run(folder):
        command = [sys.executable, "-c", textwrap.dedent(ENDING), folder, how]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200)

    done = run("good")
    assert done.returncode == (how == "raises"), done.stderr
    assert sl.read_table(tmp_path / "good", "table").lookup([7]).tolist() == [[1.0, 2.0]]
    (tmp_path / "file").touch()
    failed = run("file/run")
    assert failed.returncode == 1
    assert "CheckpointError: the background save to file/run failed" in failed.stderr


def test_a_forked_child_has_no_part_in_it(store, tmp_path):
    churn(table := store.create_table("t", 2), 0)
    expected = contents(table)
    with saves_held() as has_asked:
        saving = save(tmp_path / "parent", table, background=True)
        assert has_asked.wait(60)
        if (child := os.fork()) == 0:
            try:
                churn(table, 1)
                save(tmp_path / "child", table)
                os._exit(bool(frozen_now))
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
    assert_equal(contents(sl.read_table(saving.result(), "@0")), expected)


def test_a_lost_server_fails_it_and_leaves_no_version(tmp_path):
    with started(3) as servers, connect(servers, "shards") as store:
        churn(table := store.create_table("t", 2), 0)
        first = save(tmp_path, table)
        with saves_held():
            saving = save(tmp_path, table, background=True)
            kill(servers[1])
        with pytest.raises(sl.PeerLostError, match=servers[1].address):
            saving.result()
    assert sorted(os.listdir(tmp_path)) == [".lock", first.name]


@on_every_rank
def test_ranks_train_on_and_each_gets_its_state_back(tmp_path):
    training, keys = Training(sl.SparseAdam), current_job().member.client.list_keys
    optimizers = [training.dense, training.sparse]
    training.run(2)
    torch.manual_seed(sl.get_rank())
    with saves_held():
        saving = sl.save_checkpoint(tmp_path, training.model, optimizers, background=True)
        expected = torch.rand(3), training.run(3, 2)
        assert not saving.done()
        sl.group_barrier()
    assert saving.result() == tmp_path / "checkpoint-000001"
    resumed = Training(sl.SparseAdam, seed=1)
    sl.load_checkpoint(tmp_path, resumed.model, [resumed.dense, resumed.sparse])
    assert_equal((torch.rand(3), resumed.run(3, 2)), expected)
    eventually(lambda: not [key for key in keys() if "team" in key])
    sl.group_barrier()


@on_every_rank
def test_an_error_that_one_rank_has_not_seen_stops_the_next_save_of_all(tmp_path):
    model = Training().model
    (tmp_path / "file").touch()
    saving = sl.save_checkpoint(tmp_path / "file" / "run", model, background=True)
    if sl.get_rank() == 0:
        assert "Not a directory" in str(saving.exception())
    with pytest.raises(sl.CheckpointError, match="background save to .*Not a directory"):
        sl.save_checkpoint(tmp_path / "good", model)
    with pytest.raises(sl.CollectiveMismatchError, match="background="):
        sl.save_checkpoint(tmp_path / "good", model, background=sl.get_rank() == 0)
    assert sl.save_checkpoint(tmp_path / "good", model).name == "checkpoint-000001"


def raise_during_an_endless_save(folder):
    def give_nothing(shard, op, fields, ask=copier.ask):
        if op != "pieces":
            return ask(shard, op, fields)
        time.sleep(0.05)
        return {"tables": [], "more": True, "locked": 0, "steps": 0}, tensor_bytes.encode({})

    model, copier.ask = Training().model, give_nothing
    sl.save_checkpoint(folder, model, background=True)
    if sl.get_rank() == 1:
        raise Uncaught("the program's own")
    with pytest.raises(sl.PeerLostError, match="rank 1 .*the program's own"):
        sl.group_barrier()


def test_a_rank_that_raises_does_not_keep_its_peers_waiting_for_the_save(tmp_path):
    with Ranks(2) as ranks:
        ranks.start(raise_during_an_endless_save, tmp_path)
        ranks.results(on=[0])
        assert ranks.finish() == [1, 1]
    assert os.listdir(tmp_path) == [".lock"]


def test_a_save_from_an_exit_handler_is_not_lost(run_python, tmp_path):
    run_python("""
        import atexit, sparseloom as sl
        model = sl.Embedding(2)
        model.table.put([7], [[1.0, 2.0]])
        atexit.register(lambda: sl.save_checkpoint("plain", other))
        atexit.register(sl.load_checkpoint, "last", other := sl.Embedding(2))
        atexit.register(sl.save_checkpoint, "last", model, background=True)
    """)
    for folder in ("last", "plain"):
        assert sl.read_table(tmp_path / folder, "table").lookup([7]).tolist() == [[1.0, 2.0]]
