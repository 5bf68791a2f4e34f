import pytest
from helpers import assert_close
from recipe import Net, by_norm, combined, plain_training, weights

import sparseloom as sl


@pytest.mark.parametrize(
    "options",
    [
        {"launcher": "torchrun", "accumulate": 2},
        {"launcher": "torchrun", "uneven": True},
        {"start": "spawn", "find_unused_parameters": True, "gradient_as_bucket_view": True},
        {"start": "fork", "static_graph": True},
    ],
    ids=["no_sync", "join", "spawn", "fork"],
)
def test_distributed_data_parallel(run_program, options):
    expected = plain_training(accumulate=options.get("accumulate", 1), clip=by_norm)
    assert_close(run_program("with_ddp", **options), expected)


@pytest.mark.parametrize(
    ("checkpoint", "clip", "nested"),
    [("ours", "ours", False), ("objects", "groups", False), ("helpers", "model", True)],
)
def test_fsdp(run_program, checkpoint, clip, nested, tmp_path):
    options = {"checkpoint": checkpoint, "clip": clip, "nested": nested}
    found = run_program("with_fsdp", launcher="torchrun", **options)
    assert_close(found, plain_training(clip=by_norm))
    if checkpoint == "ours":
        net = Net()
        sl.load_checkpoint(tmp_path / "saved", net, combined(net))
        assert_close(weights(net), found)
