"""Runs this folder against the driver's double, each file in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__)
NAMES = sorted(each.name for each in HERE.parent.glob("test_*.py") if each != HERE)


@pytest.mark.skipif(sys.platform != "linux", reason="needs cuda-bindings")
@pytest.mark.parametrize("name", NAMES)
def test_the_cuda_path_on_the_double(name):
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", str(HERE.with_name(name)), "-p", "no:cacheprovider"],
        env=os.environ | {"SPARSELOOM_TEST_DOUBLE": "1", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert done.returncode == 0, done.stdout + done.stderr
