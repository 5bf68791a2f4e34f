"""Ranks with CUDA tensors, as far as one GPU can show."""

import math
import os
import signal
import time
from unittest import mock

import pytest
import torch
from helpers import (
    assert_close,
    assert_collectives_as_on_the_cpu,
    assert_equal,
    assert_ranks_train_as_on_the_cpu,
)
from ranks import Ranks, run_on_ranks

import sparseloom as sl
from sparseloom.comm.collectives.nccl_transport import NcclTransport
from sparseloom.comm.collectives.reduction import reduce_rows

pytestmark = pytest.mark.gpu
GPU = "cuda"


def nccl_ranks(size, backend="auto"):
    """NCCL lets ranks share a GPU if they seem to be on different hosts."""
    return Ranks(size, backend, prefixes=[["env", f"NCCL_HOSTID={n}"] for n in range(size)])


def assert_exit_cleanly(ranks, chosen):
    assert ranks.finish(chosen) == [0] * len(chosen), list(map(ranks.output, chosen))
    assert list(map(ranks.output, chosen)) == [""] * len(chosen)


@pytest.mark.parametrize("backend", ["shm", "gloo"])
def test_two_ranks_share_a_gpu_through_the_host(backend):
    with Ranks(2, backend) as ranks:
        ranks.run(assert_collectives_as_on_the_cpu, GPU)
        ranks.run(assert_ranks_train_as_on_the_cpu, GPU)
        assert_exit_cleanly(ranks, [0, 1])


def pass_along_on_a_busy_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(2):
            x = torch.ones(5, device=GPU)
            torch.cuda._sleep(100_000_000)
            assert sl.all_reduce_sum(x * 3).tolist() == [3 * sl.get_world_size()] * 5
    if sl.get_rank() == 0:
        sl.remote_send(torch.arange(3, device=GPU), 1)
    elif sl.get_rank() == 1:
        assert_equal(sl.remote_recv(0), torch.arange(3, device=GPU))
    sl.group_barrier()


def train_under_ddp():
    tables = sl.Embedding(4, init="zeros")
    model = torch.nn.Sequential(tables, torch.nn.Linear(4, 1)).to(GPU)
    sl.broadcast_parameters(model)
    wrapped, sparse = torch.nn.parallel.DistributedDataParallel(model), sl.SparseSGD(model, 1)
    for _ in range(2):
        wrapped(torch.tensor([7])).sum().backward()
        sparse.step()
    assert_close(tables([7]), -2 * model[1].weight)


def reduce_every_kind():
    """Returns whether torch's own all-reduce was called."""
    rank, size = sl.get_rank(), sl.get_world_size()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for name in ("float16", "bfloat16", "float64", "int8", "int16", "int64", "complex64"):
            x = torch.full((2, 3), rank + 1, dtype=getattr(torch, name), device=GPU)
            for own in (x, x.t(), x[0, 0], x[:0]):
                assert_equal(sl.all_reduce_sum(own), torch.full_like(own, size * (size + 1) // 2))
            assert sl.all_reduce_prod(x)[0, 0].item() == math.factorial(size)
            assert x[0, 0].item() == rank + 1
    for reduce in (sl.all_reduce_max, sl.all_reduce_min):
        assert reduce(torch.tensor([math.nan if rank == 1 else 0.0], device=GPU)).isnan().all()
    return any(each.name == "nccl:all_reduce" for each in profile.events())


@pytest.mark.parametrize("backend", ["auto", "ordered"])
def test_sums_are_nccls_own_unless_they_must_be_in_rank_order(backend):
    with nccl_ranks(3, backend) as ranks:
        assert ranks.run(reduce_every_kind) == [backend == "auto"] * 3


@pytest.mark.parametrize(("size", "backend"), [(2, "auto"), (3, "auto"), (3, "ordered")])
def test_nccl_gives_the_results_of_the_host(size, backend):
    with nccl_ranks(size, backend) as ranks:
        for width in (6, 50_001):
            ranks.run(assert_collectives_as_on_the_cpu, GPU, width, backend == "ordered")
        ranks.run(pass_along_on_a_busy_stream)
        ranks.run(assert_ranks_train_as_on_the_cpu, GPU)
        ranks.run(train_under_ddp)
        assert_exit_cleanly(ranks, list(range(size)))


def gather_on_the_gpu():
    sl.all_gather(torch.ones(10, device=GPU))


def lose_rank_1(name):
    """It dies once the ranks have agreed on the call, when only NCCL waits for it."""
    x = torch.ones(1 << 20, device=GPU)
    sl.group_barrier()
    if sl.get_rank() == 1:
        with mock.patch.object(
            NcclTransport, "finish", lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        ):
            getattr(sl, name)(x)
    start = time.monotonic()
    with pytest.raises(sl.PeerLostError, match="rank 1 died"):
        getattr(sl, name)(x)
    assert x.sum().item() == len(x)  # the GPU is free again
    seconds = time.monotonic() - start
    time.sleep(2)  # torch's watchdog would end the process now
    return seconds


@pytest.mark.parametrize(
    ("is_first", "name"),
    [(True, "all_gather"), (False, "all_gather"), (False, "all_to_all"), (True, "all_reduce_sum")],
)
def test_a_peer_that_dies_inside_a_call_is_named_and_the_survivor_goes_on(is_first, name):
    with nccl_ranks(2) as ranks:
        if not is_first:
            ranks.run(gather_on_the_gpu)
        ranks.start(lose_rank_1, name)
        assert ranks.results([0])[0] < 10
        assert ranks.finish([0]) == [0], ranks.output(0)


def finish_early_or_late():
    x = sl.broadcast(torch.ones(1 << 24, device=GPU))
    start = time.monotonic()
    if sl.get_rank() == 0:
        sl.shutdown()
    return x.sum().item(), time.monotonic() - start


def test_a_rank_may_leave_as_soon_as_it_has_sent():
    with nccl_ranks(2) as ranks:
        (_, seconds), (total, _) = ranks.run(finish_early_or_late)
        assert seconds < 10 and total == 1 << 24
        assert_exit_cleanly(ranks, [0])
        assert_exit_cleanly(ranks, [1])


def reduce_on_the_first_gpu():
    with pytest.raises(sl.SparseloomError) as caught:
        sl.all_reduce_sum(torch.ones(3, device=GPU))
    return str(caught.value), sl.all_reduce_sum(torch.ones(1)).item()


def test_nccl_refuses_two_ranks_on_one_gpu_by_name():
    for message, total in run_on_ranks(reduce_on_the_first_gpu, 2):
        assert "backend='shm'" in message and total == 2


def test_a_job_of_one_has_nccl_for_torchs_own_calls(run_python):
    source = """
        import torch, sparseloom as sl
        sl.init()
        tables = sl.Embedding(4, init="zeros")
        model = torch.nn.Sequential(tables, torch.nn.Linear(4, 1)).cuda()
        wrapped, sparse = torch.nn.parallel.DistributedDataParallel(model), sl.SparseSGD(model, 1)
        for _ in range(2):
            wrapped(torch.tensor([7])).sum().backward()
            sparse.step()
        torch.testing.assert_close(tables([7]), -2 * model[1].weight)
        print(torch.distributed.get_backend())
    """
    assert run_python(source).endswith("cpu:gloo,cuda:nccl")


@pytest.mark.parametrize("reduction", ["sum", "max", "min", "prod"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.int64])
def test_reductions_on_the_gpu_have_the_hosts_bits(reduction, dtype):
    rows, results = (torch.randn(5, 1000) * 3).to(dtype).view(torch.uint8), []
    for place in ("cpu", GPU):
        out = torch.empty(rows.shape[1], dtype=torch.uint8, device=place)
        reduce_rows(reduction, dtype, out, rows.to(place))
        results.append(out.cpu())
    assert_equal(results[1], results[0])
