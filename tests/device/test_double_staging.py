"""What the driver is asked, what happens when it fails, and that the double notices mistakes."""

import contextlib
import gc
import itertools
import re
from pathlib import Path

import pytest
import torch
from fake_driver import check_signature, has_real_driver, real
from helpers import assert_equal, unchanged
from table_servers import on_stores

import sparseloom as sl
from sparseloom.core.device import driver as our_driver
from sparseloom.core.device import gpu, transfers

FAILURE = real.CUresult.CUDA_ERROR_LAUNCH_FAILED
KEYS, GRADS = torch.tensor([4, 4, 9]), torch.ones(3, 2)


@pytest.fixture
def table(store):
    return store.create_table("t", 2, init="zeros", lr=1.0)


def test_a_flat_update_waits_once_and_uses_pinned_memory(table, device, driver):
    sl.local_update_flat(table, KEYS.to(device), GRADS.to(device))
    assert [size for _, size, pinned in driver.copies if pinned] == [24, 24]
    assert (driver.count("cuEventSynchronize"), driver.count("cuStreamSynchronize")) == (1, 0)


def test_tensors_on_different_devices_are_copied_one_by_one(table, device, driver):
    sl.local_update_flat(table, KEYS.to(device), GRADS)
    assert driver.copies == [("to host", 24, driver.copies[0][2])]
    assert table.items()[1].tolist() == [[-2, -2], [-1, -1]]


@pytest.mark.parametrize(("cache_rows", "sent"), [(0, 11), (64, 0)])
def test_a_lookup_sends_each_row_once_and_no_cached_one(store, device, driver, cache_rows, sent):
    module = sl.Embedding.from_pretrained(torch.randn(10, 1000), cache_rows=cache_rows).to(device)
    for _ in range(2):
        driver.reset()
        module(torch.arange(500) % 10)
    assert sum(size for _, size, _ in driver.copies) // 4000 == sent
    assert driver.count("cuEventSynchronize") == 0


@on_stores("shm")
def test_the_region_is_pinned_once_used_directly_and_let_go(store, table, device, driver):
    assert [sl.warmup_local_lookup_flat_cuda_region() for _ in range(2)] == [True, True]
    assert driver.count("cuMemHostRegister") == 1
    region = store._catalog.cluster.region.memory.ctypes.data
    sl.local_update_flat(table, KEYS.to(device), GRADS.to(device))
    assert [pinned for _, _, pinned in driver.copies] == [region, region]
    assert table.items()[1].tolist() == [[-2, -2], [-1, -1]]
    store.close()
    gc.collect()
    assert region not in driver.pinned


def test_a_commit_returns_before_its_copies_and_waits_on_another_thread(table, device, driver):
    driver.may_finish.clear()
    handle = sl.sparse_gradient_commit_async(
        "t", KEYS.to(device), GRADS.to(device), "s", 0, 0, 1, 1, 1
    )
    gc.collect()
    assert len(table) == 0
    driver.may_finish.set()
    sl.sparse_gradient_commit_wait(handle)
    assert table.items()[1].tolist() == [[-2, -2], [-1, -1]]
    assert ("cuEventSynchronize", "MainThread") not in driver.calls


def test_a_failed_copy_ends_the_session_for_the_other_ranks(table, device, driver):
    first = sl.sparse_gradient_commit_async("t", KEYS, GRADS, "s", 0, 0, 2, 1, 1)
    driver.fault = lambda name: name == "cuEventSynchronize" and FAILURE
    second = sl.sparse_gradient_commit_async(
        "t", KEYS.to(device), GRADS.to(device), "s", 0, 1, 2, 1, 1
    )
    with pytest.raises(sl.DeviceError, match="LAUNCH_FAILED"):
        sl.sparse_gradient_commit_wait(second)
    with pytest.raises(sl.CommitError, match="rank 1 failed"):
        sl.sparse_gradient_commit_wait(first)
    assert len(table) == 0


def test_the_pool_and_the_events_stay_bounded(table, device, driver, pinned_megabytes):
    pinned_megabytes(1)
    before, events = sum(map(len, driver.pinned.values())), len(driver.events)
    for size in [100, 9000, 30_000, 200, 70_000] * 5:
        table.contains(torch.arange(size).to(device))
        assert sum(map(len, driver.pinned.values())) - before <= 1 << 20
    assert driver.count("cuMemFreeHost") > 0
    assert len(driver.events) - events <= 16


def test_when_nothing_can_be_pinned_ordinary_memory_serves(table, device, driver, pinned_megabytes):
    pinned_megabytes(8)
    driver.fault = lambda name: name == "cuMemHostAlloc" and real.CUresult.CUDA_ERROR_OUT_OF_MEMORY
    table.update(KEYS.to(device), GRADS.to(device))
    assert table.lookup(KEYS.to(device)).cpu()[:, 0].tolist() == [-2, -2, -1]


@on_stores("embedded", "shm")
@pytest.mark.parametrize("action", ["update", "lookup"])
@pytest.mark.parametrize("is_lasting", [False, True])
def test_a_failure_of_any_call_is_raised_and_changes_nothing(
    store, device, driver, action, is_lasting
):
    table = store.create_table("t", 2, init="zeros", lr=1.0, cache_rows=8)
    keys, grads, failures = KEYS.to(device), GRADS.to(device), 0
    for place in itertools.count():
        sl.warmup_local_lookup_flat_cuda_region()
        table.update(KEYS, GRADS)
        before, numbers, failed = table.lookup(KEYS), itertools.count(), []

        def fault(name, numbers=numbers, place=place, failed=failed):
            # A failed pop leaves the context in place, which the double would never forget.
            if name != "cuCtxPopCurrent" and (next(numbers) == place or (failed and is_lasting)):
                failed.append(name)
                return FAILURE

        driver.fault = fault
        try:
            table.lookup(keys) if action == "lookup" else sl.local_update_flat(table, keys, grads)
        except sl.DeviceError as error:
            assert "CUDA_ERROR_LAUNCH_FAILED" in str(error)
            assert_equal(table.lookup(KEYS), before)
            failures += 1
        else:
            assert not failed or failed[0] in ("cuEventDestroy", "cuCtxPushCurrent")
        driver.fault = lambda name: None
        assert_equal(table.lookup(keys).cpu(), table.lookup(KEYS))
        if not failed:
            break
    assert failures > 10


def test_a_driver_that_lacks_a_function_is_named(table, device, driver):
    def fault(name):
        if name == "cuEventElapsedTime":
            raise RuntimeError('Function "cuEventElapsedTime_v2" not found')

    driver.fault = fault
    with pytest.raises(sl.DeviceError, match="has no cuEventElapsedTime"), sl.profile():
        table.lookup(KEYS.to(device))


@pytest.mark.parametrize(
    ("code", "advice"), [("NOT_INITIALIZED", "spawn"), ("STREAM_CAPTURE_ISOLATION", "CUDA graph")]
)
def test_a_fork_and_a_capture_are_named(table, device, driver, code, advice):
    failure = getattr(real.CUresult, f"CUDA_ERROR_{code}")
    driver.fault = lambda name: name == "cuStreamWaitEvent" and failure
    with pytest.raises(sl.DeviceError, match=advice):
        table.lookup(KEYS.to(device))


def test_a_capture_is_refused_before_anything_is_copied(table, device, driver, monkeypatch):
    keys, called = KEYS.to(device), []
    monkeypatch.setattr(our_driver.torch_module(), "is_current_stream_capturing", lambda: True)
    driver.fault = called.append
    with pytest.raises(sl.DeviceError, match="out of a CUDA graph"):
        table.lookup(keys)
    assert not called


def test_a_lookup_starts_no_context_on_the_threads_own_gpu(table, device, driver):
    keys = KEYS.to(device)
    with our_driver.torch_module().device(1):
        table.lookup(keys)
    assert driver.active_devices == {0}


def test_grad_scaler_waits_for_a_gpu_that_has_only_dense_layers(device, driver, monkeypatch):
    embedding, scaler = sl.Embedding(2).to(device), torch.amp.GradScaler(device.type)
    optimizer = sl.SparseSGD(embedding, 1.0)
    scaler.scale(embedding(KEYS).sum()).backward()
    cuda, asked, driver.active_devices = our_driver.torch_module(), [], {0, 2}
    stream = cuda.current_stream()
    monkeypatch.setattr(cuda, "device_count", lambda: 4)
    monkeypatch.setattr(cuda, "current_stream", lambda index=None: asked.append(index) or stream)
    scaler.unscale_(optimizer)
    assert set(asked) - {None} == {0, 2}


def test_what_is_too_large_to_pin_waits_for_nothing_and_is_not_copied(
    device, driver, pinned_megabytes
):
    pinned_megabytes(3)
    arrays, tensors = [torch.rand(size).numpy() for size in (10, 600_000)], []  # 4 MiB to pin
    for array in arrays:
        with transfers.Upload(device) as upload:
            tensors += upload.send(array)
    assert driver.count("cuEventSynchronize") == 0
    assert gpu.gpu_of(device)._uploads[-1][2][0] is arrays[1]
    assert_equal([each.cpu() for each in tensors], list(map(torch.from_numpy, arrays)))


def test_the_double_shows_a_missing_wait(table, device, monkeypatch):
    monkeypatch.setattr(transfers.Download, "wait", lambda self: None)
    with unchanged(table), pytest.raises(sl.CommitError, match="NaN"):
        gpu._gpus.clear()  # so that the buffers are new
        table.update(KEYS.to(device), GRADS.to(device))


@pytest.mark.parametrize("waiter", ["to_host", "user"])
def test_the_double_shows_a_missing_order(table, device, monkeypatch, waiter):
    table.update(KEYS, GRADS)
    order, stream = (
        transfers._Transfer._order,
        getattr(gpu.gpu_of(device), waiter, real.CU_STREAM_LEGACY),
    )
    monkeypatch.setattr(
        transfers._Transfer, "_order", lambda self, a, b: order(self, a, None if b == stream else b)
    )
    found = table.contains(torch.tensor([4, 77]).to(device)).cpu()
    assert found.tolist() == [waiter == "user"] * 2  # where [True, False] is right


@pytest.mark.parametrize("is_early", [False, True])
def test_the_double_shows_a_buffer_that_is_reused_early(device, monkeypatch, is_early):
    if is_early:
        monkeypatch.setattr(our_driver.Driver, "is_complete", lambda self, event: True)
    gpu._gpus.clear()
    tensors = []
    for value in (1, 2):
        with transfers.Upload(device) as upload:
            tensors += upload.send(torch.tensor([value]).numpy())
    assert [each.item() for each in tensors] == ([2, 2] if is_early else [1, 2])


def test_a_profile_has_the_devices_times(table, device, driver, tmp_path):
    events = len(driver.events)
    with sl.profile() as profile:
        sl.local_update_flat(table, KEYS.to(device), GRADS.to(device))
    rows = {row["phase"]: row for row in profile.rows()}
    assert rows[""]["calls"] == 1 and rows[""]["gpu_ms"] > 0
    assert rows["copy to the host"]["calls"] == 2 and rows["wait for copies"]["cpu_ms"] > 0
    assert len(driver.events) <= events
    profile.export_chrome_trace(tmp_path / "trace.json")
    assert "GPU 0: copy to the host" in (tmp_path / "trace.json").read_text()


def test_an_op_may_outlive_the_profile(table, device, driver):
    """As when another thread ends it."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(sl.profile())
        driver.fault = lambda name: name == "cuEventRecord" and stack.close()
        table.update(KEYS.to(device), GRADS.to(device))
    assert table.items()[1].tolist() == [[-2, -2], [-1, -1]]


def test_every_call_in_the_source_has_met_the_real_signature(table, device, driver):
    """Stands last: the tests above have made the calls."""
    sources = Path(our_driver.__file__).parent.glob("*.py")
    named = {name for path in sources for name in re.findall(r"\bcu[A-Z]\w+", path.read_text())}
    assert named == {name for name, *_ in driver.checked}
    if has_real_driver():
        pytest.skip("signatures are checked only where no NVIDIA driver is installed")
    with pytest.raises(TypeError):
        check_signature("cuMemcpyDtoHAsync", (0, 0, "8", 0))
