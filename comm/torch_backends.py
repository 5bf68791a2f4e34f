"""Makes torch's gloo and NCCL backends, which differ between the supported versions of torch.

From 2.15 on, NCCL connects as soon as it is made, to a GPU that torch guesses from the rank. Two
ranks cannot connect through one GPU, so here it always waits for the first CUDA tensor.
"""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store

# Our own watch ends a wait first, and with a better message.
_CALL_TIMEOUT = timedelta(days=7)


def new_backend(kind: str, store: Store, rank: int, size: int, timeout: timedelta) -> Any:
    """A "gloo" or "nccl" backend of our own. `timeout` bounds gloo's connecting."""
    make: Any = getattr(dist, "ProcessGroupGloo" if kind == "gloo" else "ProcessGroupNCCL")
    if kind == "gloo":
        backend = make(store, rank, size, timeout)
    elif make.__name__ == "ProcessGroupNCCL2":  # what the name stands for from 2.16 on
        device = torch.device("cuda", torch.cuda.current_device())
        backend = make(store, rank, size, _nccl_options(timeout), device)
    else:
        backend = make(store, rank, size, _nccl_options(timeout))
    backend.set_timeout(_CALL_TIMEOUT)
    return backend


def init_default_group(
    store: Store, rank: int, size: int, timeout: timedelta, *, with_nccl: bool
) -> None:
    """Sets up torch's default group so that only CUDA tensors need a GPU."""
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if with_nccl else "gloo",
        store=store,
        rank=rank,
        world_size=size,
        timeout=timeout,
        pg_options=_nccl_options(timeout) if with_nccl else None,
    )
    # torch ties the group to the GPU that it guessed, and `dist.barrier()` would then use NCCL.
    dist.distributed_c10d._get_default_group().bound_device_id = None


def _nccl_options(timeout: timedelta) -> Any:
    options: Any = dist.distributed_c10d.ProcessGroupNCCL.Options()
    options._timeout = timeout
    if hasattr(options, "lazy_init"):
        options.lazy_init = True
    return options
