"""An update, with its admission and eviction, happens on all of its tables or on none."""

import itertools
import sys

import numpy as np
import pytest
from table_state import erased_since, new_table, state_of, touch

from sparseloom.core.memory.allocator import allocate
from sparseloom.store import distinct_ids
from sparseloom.store.bags import Bags
from sparseloom.store.gradients import GradientBuffer, Gradients
from sparseloom.store.local import updates, usage

pytestmark = pytest.mark.timeout(300)


def interrupted_at(opcode, function):
    """Raises KeyboardInterrupt after that many bytecodes of ours. Returns whether it did."""
    left = itertools.count(opcode, -1)

    def trace(frame, event, _):
        if not frame.f_globals.get("__name__", "").startswith("sparseloom"):
            return None
        frame.f_trace_opcodes = True
        if event == "opcode" and next(left) == 0:
            raise KeyboardInterrupt
        return trace

    sys._getframe().f_trace_opcodes = True  # Python 3.12 sends no such events otherwise
    sys.settrace(trace)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
        # Unlike a signal, this can strike between a `with` block and its exit. The lock is global.
        while allocate._lock._is_owned():
            allocate._lock.release()
    return False


class Job:
    """Two tables of which one must grow, and the other admits and evicts."""

    def __init__(self):
        self.tables = [
            new_table(optimizer="adam", dtype="bfloat16"),
            new_table(max_rows=6, evict="lfu", admit_after=2),
        ]
        for ids in (range(6), range(9)):
            for table in self.tables:
                touch(table, ids)
        self.mark = self.tables[1].storage.mark()
        self.gradients = [GradientBuffer(2), GradientBuffer(2)]
        ids = np.arange(4, 24).repeat(2)
        Gradients(self.gradients).add(Bags(ids, 2), np.ones((20, 2, 2), np.float32))
        for gradient in self.gradients:
            gradient.factor[0] = 0.5

    def step(self):
        updates.apply_updates(list(zip(self.tables, self.gradients, (0.1, 0.1), strict=True)))

    def state(self):
        return [state_of(table, with_admission=False) for table in self.tables]


@pytest.mark.parametrize(("threads", "stride"), [(3, 1), (1, 11)])
def test_ctrl_c_between_any_two_bytecodes(monkeypatch, threads, stride):
    monkeypatch.setattr(updates, "threads_for", lambda *_: threads)
    expected = Job()
    expected.step()
    after, evicted = expected.state(), erased_since(expected.tables[1], expected.mark)
    # Making and reading all 16 MiB of admission counts for each bytecode would take minutes.
    entries = expected.tables[1].retention.admission.entries
    places = np.flatnonzero(entries["count"] | entries["seen"])
    seen_after = entries[places].tolist()

    def reuse(size):
        entries[places] = 0
        return entries.view(np.uint8)

    monkeypatch.setattr(usage, "allocate", reuse)
    monkeypatch.setattr(usage, "require_memory", lambda *_: None)
    before, seen_before = Job().state(), entries[places].tolist()
    assert seen_before != seen_after
    assert evicted == [0, 1, 2]
    outcomes = []
    for opcode in itertools.count(0, stride):
        job = Job()
        if not interrupted_at(opcode, job.step):
            break
        outcomes.append(job.tables[0].storage.steps == 3)
        if not outcomes[-1]:
            assert (job.state(), entries[places].tolist()) == (before, seen_before)
            assert erased_since(job.tables[1], job.mark) == []
            job.step()
        assert (job.state(), entries[places].tolist()) == (after, seen_after)
        assert erased_since(job.tables[1], job.mark) in (evicted, None)
    assert outcomes.count(False) > 200 and outcomes.count(True) > 10


def test_ctrl_c_between_any_two_bytecodes_of_a_put():
    def prepared():
        table = new_table(max_rows=4)
        touch(table, range(6))
        touch(table, [2])
        return table, lambda: table.put(np.array([0, 9]), np.ones((2, 2), np.float32), pin=True)

    table, put = prepared()
    before = state_of(table)
    put()
    after = state_of(table)
    assert table.items()[0].tolist() == [0, 2, 5, 9]
    for opcode in itertools.count():
        table, put = prepared()
        if not interrupted_at(opcode, put):
            break
        assert state_of(table) in (before, after)
    assert opcode > 100


def test_ctrl_c_during_the_kernel_keeps_the_journal(monkeypatch):
    job, run_tasks = Job(), updates.run_tasks

    def run_then_interrupt(kernel, *arguments):
        run_tasks(kernel, *arguments)
        if kernel is updates.updating.update:
            raise KeyboardInterrupt

    monkeypatch.setattr(updates, "run_tasks", run_then_interrupt)
    with pytest.raises(KeyboardInterrupt):
        job.step()
    assert erased_since(job.tables[1], job.mark) == [0, 1, 2]


def test_many_tasks_share_a_table_of_halves(monkeypatch):
    alone, shared = (new_table(20, dtype="float16", optimizer="adagrad") for _ in range(2))
    for table, threads in ((alone, 1), (shared, 20)):
        monkeypatch.setattr(updates, "threads_for", lambda *_, threads=threads: threads)
        monkeypatch.setattr(distinct_ids, "_IDS_PER_TASK", 10)
        touch(table, range(2000))
        touch(table, range(1000, 3000))
    assert state_of(shared) == state_of(alone)
