"""How NCCL groups are made. These need a CUDA build of torch, but no GPU.

Without a driver, torch aborts when it destroys such a group. So they are made on ranks, which are
killed at the end.
"""

from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import Ranks

import sparseloom as sl
from sparseloom.comm import job as jobs

if not dist.is_nccl_available():
    pytest.skip("needs a CUDA build of torch", allow_module_level=True)

# The older class looks for a GPU as soon as it has taken its arguments.
NEEDS_A_GPU = dist.ProcessGroupNCCL.__name__ != "ProcessGroupNCCL2"


def make_a_group_of_our_own():
    links = jobs.current_job().new_group((1, 0))._links
    links.waiting.start("a call", 60)
    gpu = torch.device("cuda", 5)
    if NEEDS_A_GPU and not torch.cuda.is_available():
        with pytest.raises(ValueError, match="no GPUs found"):
            links.device_transport(gpu)
        return
    backend = links.device_transport(gpu)._backend
    assert (backend.rank(), backend.size()) == (1 - sl.get_rank(), 2)
    assert backend.options._timeout == timedelta(days=7)
    assert NEEDS_A_GPU or backend.bound_device_id == gpu


def test_our_own_group_is_made_for_the_given_gpu_and_outwaits_our_watch():
    with Ranks(2) as ranks:
        ranks.run(make_a_group_of_our_own)


def use_the_cpu_beside_one_gpu():
    with (
        mock.patch.object(jobs, "has_nccl", return_value=True),
        mock.patch.object(torch.cuda, "device_count", return_value=1),
    ):
        sl.init(timeout=60)
    assert dist.get_backend() == "cpu:gloo,cuda:nccl"
    dist.all_reduce(total := torch.ones(1))
    dist.barrier()
    dist.all_gather_object(numbers := [None, None], sl.get_rank())
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    model(torch.tensor([[sl.get_rank() + 1.0]])).sum().backward()
    return total.item(), numbers, model.module.weight.grad.item()


@pytest.mark.skipif(
    not (torch.cuda.is_available() or hasattr(dist.ProcessGroupNCCL.Options, "lazy_init")),
    reason="needs a GPU, or torch 2.15",
)
def test_a_cpu_job_may_have_more_ranks_than_gpus():
    with Ranks(2, None) as ranks:
        assert ranks.run(use_the_cpu_beside_one_gpu) == [(2, [0, 1], 1.5)] * 2
