"""Random programs give the same bits eagerly, traced, optimised, and from a file."""

import random
import warnings
from pathlib import Path

import pytest
import random_programs
import torch
from helpers import assert_equal
from random_programs import (
    STEPS,
    UNREPEATABLE,
    observe,
    observe_with_changing_state,
    program,
    reads_of,
)

import sparseloom as sl

SEEDS = range(10)


@pytest.fixture
def job():
    sl.init()
    yield
    sl.shutdown()


def test_the_programs_use_every_step():
    assert {s for seed in SEEDS for s in random.Random(seed).choices(STEPS, k=30)} == set(STEPS)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_program_follows_python_state_that_changes_between_calls(job, seed):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        expected, _ = observe_with_changing_state(seed, lambda function: function)
        seen, traced = observe_with_changing_state(seed, sl.trace)
    assert_equal(seen, expected)
    is_eager = reads_of(seed)[-1] in UNREPEATABLE
    assert sum("runs eagerly" in str(each.message) for each in caught) == is_eager
    assert is_eager or 3 <= traced.trace_count <= 4


def check_in_this_process(seed, expected, folder):
    optimised = sl.trace(program(seed))

    def call_and_save(ids, rows):
        results = optimised(ids, rows)
        optimised.graph.save(folder / f"{seed}-{len(ids)}")
        return results

    assert_equal(observe(sl.trace(program(seed), optimize=False)), expected)
    assert_equal(observe(call_and_save), expected)


@pytest.mark.filterwarnings("ignore:table .* gets gradients", "error:the traced function")
def test_every_way_to_run_a_program_agrees(job, tmp_path, run_python):
    expected = [observe(program(seed)) for seed in SEEDS]

    for seed in SEEDS:
        check_in_this_process(seed, expected[seed], tmp_path)
    run_python(f"""
        import sys, torch, sparseloom as sl
        sys.path.append({str(Path(random_programs.__file__).parent)!r})
        from random_programs import observe
        torch.set_num_threads(1)
        sl.init()
        def loaded(seed):
            return lambda ids, rows: sl.Graph.load(f"{{seed}}-{{len(ids)}}")(ids, rows)
        torch.save([observe(loaded(seed)) for seed in {SEEDS}], "seen")
    """)
    assert_equal(torch.load(tmp_path / "seen"), expected)
