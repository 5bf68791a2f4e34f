"""Two ranks with their models on a device. Collectives pass through the host, as without NCCL."""

from pathlib import Path

from sparseloom.comm.launch.launcher import run_ranks

SCRIPT = """
import sys
sys.path.insert(0, {support!r})
import fake_device, helpers
import sparseloom as sl

device = fake_device.stand_in_for_cuda()[1]
sl.init()
helpers.assert_collectives_as_on_the_cpu(device)
helpers.assert_ranks_train_as_on_the_cpu(device)
sl.shutdown()
"""


def test_two_ranks_train_as_on_the_cpu(tmp_path):
    script = tmp_path / "rank.py"
    script.write_text(SCRIPT.format(support=str(Path(__file__).parents[1] / "support")))
    run_ranks([str(script)], 2)
