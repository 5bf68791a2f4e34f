import pytest
from helpers import assert_close
from recipe import STEPS, by_norm, by_value, plain_training


@pytest.mark.parametrize(("combined", "clip"), [(True, "norm"), (False, "value")])
def test_accumulation_clipping_and_saved_state(run_program, combined, clip):
    # The first run saves empty tables.
    stops = (STEPS // 2, STEPS) if combined else (0, STEPS // 2, STEPS)
    found = run_program("with_accelerate", stops, launcher="torchrun", combined=combined, clip=clip)
    assert_close(found, plain_training(accumulate=2, clip=by_norm if clip == "norm" else by_value))
