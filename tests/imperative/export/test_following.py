"""A loaded model that is called while it changes, and in the places where services put it."""

import gc
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import assert_equal
from served_models import IDS, Scorer, deltas_of, flip_byte
from servers import eventually

import sparseloom as sl
from sparseloom.imperative.export.serving.version import Version

both_ways = pytest.mark.parametrize("mmap", [False, True])


def following_threads():
    return [each for each in threading.enumerate() if each.name == "sparseloom-follow"]


class TwoStages(Scorer):
    """Its second lookup needs the first, so a version could slip in between them."""

    def forward(self, ids):
        first = super().forward(ids)
        return first + super().forward(ids + (first[:, None] > 0))


@both_ways
def test_every_answer_is_that_of_exactly_one_version(tmp_path, mmap, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    model, is_done = TwoStages(), threading.Event()
    published = {model.publish(tmp_path).numpy().tobytes(): 1}
    loaded = sl.load_model(tmp_path, mmap=mmap)

    def call():
        answers = []
        while not is_done.wait(0.0002):
            answers.append(loaded(IDS).numpy().tobytes())
        return answers

    with ThreadPoolExecutor(3) as pool:
        callers = [pool.submit(call) for _ in range(3)]
        try:
            for number in range(2, 302):
                published[model.change().publish(tmp_path).numpy().tobytes()] = number
                assert loaded.refresh()
        finally:
            is_done.set()
    assert len(published) == 301
    for caller in callers:
        versions = [published.get(answer, 0) for answer in caller.result()]
        assert min(versions) > 0 and versions == sorted(versions) and len(set(versions)) > 20


def test_loads_and_refreshes_keep_up_with_an_exporter_that_never_rests(tmp_path):
    model, is_done = Scorer(), threading.Event()
    published = [model.publish(tmp_path)]
    loaded, seen = sl.load_model(tmp_path, mmap=True), []

    def read():
        while not is_done.is_set():
            loaded.refresh()
            seen.extend((each.version, each(IDS)) for each in (loaded, sl.load_model(tmp_path)))

    with ThreadPoolExecutor(1) as pool:
        reader = pool.submit(read)
        try:
            published += [model.change(100).publish(tmp_path) for _ in range(40)]
        finally:
            is_done.set()
        reader.result()
    assert seen
    for version, answer in seen:
        assert_equal(answer, published[version - 1])


def test_a_follower_logs_a_damaged_delta_once_and_goes_on_from_the_next_base(tmp_path, caplog):
    model = Scorer()
    good = model.publish(tmp_path)
    loaded = sl.load_model(tmp_path, follow=0.002)
    with loaded._follower.lock:
        model.change().publish(tmp_path)
        flip_byte(path := tmp_path / deltas_of(tmp_path)[0], -1)
    eventually(lambda: "staying at version 1" in caplog.text)
    assert path.name in str(loaded.refresh_error)
    assert_equal(loaded(IDS), good)
    os.utime(path, (0, 0))  # the damage may fall into the clock tick of the write
    expected = model.change().publish(tmp_path)
    eventually(lambda: loaded.version == 3 and loaded.refresh_error is None)
    assert_equal(loaded(IDS), expected)
    (record,) = [each for each in caplog.records if each.name == "sparseloom.serving"]
    assert path.name in record.getMessage()
    loaded.stop_following()
    assert not following_threads()


@pytest.mark.skipif(sys.platform != "linux", reason="only there has a thread its own priority")
def test_the_following_thread_alone_gives_way(tmp_path):
    Scorer().publish(tmp_path)
    before, others = os.nice(0), following_threads()
    loaded = sl.load_model(tmp_path, follow=0.002)
    (thread,) = set(following_threads()) - set(others)
    eventually(lambda: os.getpriority(os.PRIO_PROCESS, thread.native_id) == min(before + 10, 19))
    assert os.nice(0) == before
    loaded.stop_following()


@pytest.mark.parametrize("during", ["call", "refresh"])
def test_a_signal_handler_cannot_refresh_in_the_middle(tmp_path, monkeypatch, during):
    model = Scorer()
    model.publish(tmp_path)
    loaded = sl.load_model(tmp_path, mmap=True)
    expected = model.change().publish(tmp_path)
    usual = signal.signal(signal.SIGUSR1, lambda *_: loaded.refresh())
    try:
        with monkeypatch.context() as patch, pytest.raises(sl.InvalidArgumentError, match="signal"):
            name = "__call__" if during == "call" else "_check_layouts"
            patch.setattr(Version, name, lambda *_: signal.raise_signal(signal.SIGUSR1))
            loaded(IDS) if during == "call" else loaded.refresh()
        assert loaded.version == 1
        signal.raise_signal(signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, usual)
    assert_equal(loaded(IDS), expected)


def test_the_thread_ends_with_its_model(tmp_path):
    Scorer().publish(tmp_path)
    loaded = sl.load_model(tmp_path, follow=0.002)
    assert len(following_threads()) == 1
    del loaded
    gc.collect()
    eventually(lambda: not following_threads())


def test_a_forked_worker_follows_too_and_both_exit(run_python):
    printed = run_python("""
        import os, signal, time, torch
        import sparseloom as sl

        model, ids = sl.Embedding(1, init="zeros"), torch.tensor([1, 2])
        sl.export(model, ids, "export", incremental=True)
        loaded = sl.load_model("export", mmap=True, follow=0.002)
        os.chdir("/")
        if child := os.fork():
            model.table.put([1], [[5.0]])
            sl.export(model, ids, loaded._follower.path, incremental=True)
            print(os.waitpid(child, 0)[1])
        else:
            signal.alarm(100)
            while loaded(ids)[0] != 5:
                time.sleep(0.002)
    """)
    assert printed == "0"


@both_ways
def test_a_traced_function_moves_to_the_new_version_whole(tmp_path, mmap):
    model = Scorer()
    expected = model.publish(tmp_path)
    loaded = sl.load_model(tmp_path, mmap=mmap)
    traced = sl.trace(lambda ids: loaded(ids) * 2)
    for _ in range(3):
        assert_equal(traced(IDS), expected * 2)
        old, before = traced.graph, expected
        expected = model.change().publish(tmp_path)
        loaded.refresh()
        assert_equal(old(IDS), (before * 2,))
    assert traced.trace_count == 3


def test_any_tensor_and_mode_gives_the_same_answer(tmp_path):
    expected = Scorer().publish(tmp_path)
    with torch.inference_mode():
        loaded = sl.load_model(tmp_path, mmap=True)
        assert_equal(loaded(IDS), expected)
    assert_equal(loaded(IDS.T.contiguous().T), expected)
    assert_equal(torch.compile(loaded, backend="eager")(IDS), expected)
    with sl.profile() as profile:
        assert_equal(loaded(IDS), expected)
    assert "PooledLookup" in str(profile)
    loaded.graph = loaded.graph.optimized()
    assert_equal(loaded(IDS), expected)
    emptied = IDS.clone()
    emptied.untyped_storage().resize_(0)
    with pytest.raises(sl.InvalidArgumentError, match="lost its storage"):
        loaded(emptied)


class Counting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, rows):
        return rows + self.calls.add_(1)


def test_a_buffer_that_was_loaded_in_inference_mode_can_be_written_outside(tmp_path):
    sl.export(Counting(), torch.zeros(2), tmp_path)
    with torch.inference_mode():
        loaded = sl.load_model(tmp_path)
    assert [loaded(torch.zeros(1)).item() for _ in range(2)] == [1, 2]


@pytest.mark.parametrize("follow", [0, -1, True, "1", float("nan")])
def test_a_period_must_be_a_positive_number(tmp_path, follow):
    with pytest.raises(sl.InvalidArgumentError, match="follow must be"):
        sl.load_model(tmp_path, follow=follow)
