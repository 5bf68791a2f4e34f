"""`device` is a GPU, or the double in the process that `test_on_the_double.py` starts."""

import gc
import os
from pathlib import Path

import pytest
import torch

from sparseloom.core.device import driver as our_driver
from sparseloom.core.device import gpu

ON_DOUBLE = bool(os.environ.get("SPARSELOOM_TEST_DOUBLE"))
# These ask the double what it saw, or make it fail.
collect_ignore_glob = [] if ON_DOUBLE else ["test_double_*.py"]

if ON_DOUBLE:
    import fake_device

    _driver, _device = fake_device.stand_in_for_cuda()


@pytest.fixture
def driver():
    _driver.reset()
    yield _driver
    _driver.fault = lambda name: None
    _driver.may_finish.set()
    _driver.finish_all()
    assert not _driver.breaches


@pytest.fixture(params=["double" if ON_DOUBLE else pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    if ON_DOUBLE:
        request.getfixturevalue("driver")
        return _device
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return torch.device("cuda", 0)


@pytest.fixture
def benchmarks(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")


@pytest.fixture
def pinned_megabytes(device, monkeypatch):
    """Starts again with a pool of that size."""

    def forget():
        our_driver.torch_module().synchronize()
        gpu._gpus.clear()
        gc.collect()

    def limit(megabytes):
        monkeypatch.setenv("SPARSELOOM_PINNED_MB", str(megabytes))
        forget()

    yield limit
    forget()
