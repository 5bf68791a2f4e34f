"""What a training step moves and when it waits, and that the double notices mistakes in that."""

import pytest
import torch
from fake_driver import real
from helpers import assert_equal, unchanged

import sparseloom as sl
from sparseloom.core.device import gpu, transfers
from sparseloom.store import distinct_ids, gathering

IDS = torch.arange(500) % 10
WAITS = "cuEventSynchronize", "cuStreamSynchronize"


@pytest.fixture
def module(device):
    return sl.Embedding(1000, init="zeros").to(device)


def rows_moved(driver, direction):
    return sum(size for way, size, _ in driver.copies if way == direction) // 4000


@pytest.mark.parametrize("ids_on_host", [False, True])
def test_backward_does_not_wait_and_only_distinct_rows_come_down(
    module, device, driver, ids_on_host
):
    optimizer, loss = (
        sl.SparseSGD(module, 1.0),
        module(IDS if ids_on_host else IDS.to(device)).sum(),
    )
    driver.reset()
    loss.backward()
    assert list(map(driver.count, WAITS)) == [0, 0]
    assert (rows_moved(driver, "to host"), rows_moved(driver, "to device")) == (10 + 1, 0)
    optimizer.step()
    assert list(map(driver.count, WAITS)) == [1, 0]
    assert_equal(module.table.items()[1], torch.full((10, 1000), -50.0))


@pytest.mark.parametrize("depth", [0, 2])
def test_the_host_deduplicates_once_a_step(module, monkeypatch, depth):
    made, make = [], distinct_ids.DistinctIds.__init__
    monkeypatch.setattr(distinct_ids.DistinctIds, "__init__", lambda *a: made.append(make(*a)))
    optimizer = sl.SparseSGD(module, 1.0)
    for ids in sl.prefetch([IDS + n for n in range(5)], module, depth=depth):
        module(ids).sum().backward()
        optimizer.step()
    assert len(made) == 5


def test_a_lookup_after_prefetch_sends_only_the_changed_rows(module, driver):
    module.table.put(torch.arange(8), torch.zeros(8, 1000))
    for ids in sl.prefetch([IDS], module):
        module.table.put([3, 4], torch.ones(2, 1000))
        driver.reset()
        found = module(ids)
        assert rows_moved(driver, "to device") == 2 and not any(map(driver.count, WAITS))
        assert found.sum().item() == 100 * 1000


def test_steps_give_their_pinned_buffers_back(module, driver):
    optimizer, pinned = sl.SparseSGD(module, 1.0), []
    for number, ids in enumerate(sl.prefetch([IDS] * 60, module)):
        module(ids).sum().backward()
        optimizer.step() if number % 2 else optimizer.zero_grad()
        pinned.append(len(driver.pinned) + len(driver.events))
    assert max(pinned) - pinned[0] < 15


def test_after_a_failed_copy_no_step_applies_the_rest(module, driver):
    optimizer = sl.SparseSGD(module, 1.0)
    for _ in range(2):
        module(IDS).sum().backward()
    failure = real.CUresult.CUDA_ERROR_LAUNCH_FAILED
    driver.fault = lambda name: name == "cuEventSynchronize" and failure
    with unchanged(module.table):
        with pytest.raises(sl.DeviceError, match="LAUNCH_FAILED"):
            optimizer.step()
        driver.fault = lambda name: None
        optimizer.step()
    module(IDS).sum().backward()
    optimizer.step()
    assert module.table.items()[1].unique().tolist() == [-50]


def test_ctrl_c_in_the_wait_leaves_a_whole_step(module, driver):
    def interrupt(name):
        if name == "cuEventSynchronize":
            driver.fault = lambda name: None
            raise KeyboardInterrupt

    optimizer = sl.SparseSGD(module, 1.0)
    for waiter in (lambda: sl.clip_grad_norm_(module, 1e9), optimizer.step):
        module(IDS).sum().backward()
        driver.fault = interrupt
        with pytest.raises(KeyboardInterrupt):
            waiter()
        optimizer.step()
    assert module.table.items()[1].unique().tolist() == [-100]


def test_the_double_shows_a_step_that_does_not_wait(module, monkeypatch):
    monkeypatch.setattr(transfers.Download, "wait", lambda self: None)
    monkeypatch.setattr(gpu.Gpu, "pinned", lambda self, size: self.pool._allocate(size))
    module(IDS).sum().backward()
    with pytest.raises(sl.CommitError, match="NaN"):
        sl.SparseSGD(module, 1.0).step()
    gpu._gpus.clear()


def test_the_double_shows_early_rows_that_nothing_waits_for(module, monkeypatch):
    order = transfers._Transfer._order
    monkeypatch.setattr(transfers._Transfer, "_order", lambda self, a, b: order(self, a, None))
    for ids in sl.prefetch([IDS], module):
        with pytest.raises(IndexError):  # the places have not arrived
            module(ids)


def test_the_double_shows_a_stale_row(module, monkeypatch):
    module.table.put([3], torch.zeros(1, 1000))
    monkeypatch.setattr(gathering.gathering, "find_changed", lambda *_: None)
    for ids in sl.prefetch([IDS], module):
        module.table.put([3], torch.ones(1, 1000))
        assert module(ids).sum().item() == 0  # where 50,000 is right


def test_the_benchmark_of_the_hosts_time_runs(device, driver, benchmarks, capsys):
    import gpu_host

    shapes = [gpu_host.Shape(4, bag, 8, rows=100, tables=2) for bag in (1, 3)]
    gpu_host.report(driver, device, shapes, rounds=1)
    assert capsys.readouterr().out.count("| dim 4") == 4
