"""A few moments of the chaos benchmark, on two hosts."""

import subprocess
import sys
from pathlib import Path

from namespaces import linked_hosts

CHAOS = Path(__file__).parents[3] / "benchmarks" / "chaos.py"


def test_a_job_with_tables_on_disk_ends_identical_after_losing_host_0_in_a_background_save():
    with linked_hosts():  # or the test is skipped
        flags = ["--fork", "--only=1", "--kills=4", "--parallel=2", "--seed=32585"]
        done = subprocess.run([sys.executable, CHAOS, *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "on disk: identical after host 0 at sync of rows-" in done.stdout
    for moment in ("background save", "load"):
        assert f"{moment}, another host" in done.stdout
