import itertools
from types import SimpleNamespace

import numba

from sparseloom.cli.trainer import loop, speed


def test_steps_that_compile_or_trace_do_not_count(train, clicks_file, monkeypatch):
    """On a clock by which a step takes a second, and compiling or tracing an hour."""
    clock, make_step, calls = SimpleNamespace(now=0), loop.make_step, itertools.count()
    monkeypatch.setattr(speed, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def make_timed_step(*arguments):
        def step(*batch):
            loss = traced(*batch)
            is_slow, step.trace_count = traced.trace_count > step.trace_count, traced.trace_count
            if next(calls) == 7:
                is_slow = numba.njit(lambda: True)()
            clock.now += 3600 if is_slow else 1
            return loss

        traced, step.trace_count = make_step(*arguments), 0
        return step

    monkeypatch.setattr(loop, "make_step", make_timed_step)
    metrics = train(clicks_file, "--label=clicked", "--epochs=1", "--batch-size=50")
    assert metrics["samples_per_second"] == 50
    assert metrics["epochs"][0]["train_seconds"] > 7200
