import contextlib
import os

import torch
import torch.distributed as dist
from recipe import Net, arguments, batches, by_norm, combined, leave_weights, loss_of
from torch.distributed.algorithms import Join


def train(rank, folder, stop, options):
    if rank is None:
        dist.init_process_group("gloo")
    else:
        dist.init_process_group("gloo", f"file://{folder}/meet-{stop}", rank=rank, world_size=2)
    rank, every = dist.get_rank(), options.pop("accumulate", 1)
    is_uneven = options.pop("uneven", False)
    net = Net()
    wrapped, start = torch.nn.parallel.DistributedDataParallel(net, **options), 0
    optimizer = combined(wrapped)
    if (folder / "saved.pt").exists():
        saved = torch.load(folder / "saved.pt")
        net.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        start = saved["step"]
    own = batches(rank, 2)[start:stop]
    if is_uneven:  # rank 1 takes the whole of the last two batches
        own = own[:-2] + (batches()[stop - 2 : stop] if rank else [])
    joining = Join([wrapped, optimizer], is_uneven, divide_by_initial_world_size=False)
    with joining:
        for number, ids in enumerate(own, 1):
            with wrapped.no_sync() if number % every else contextlib.nullcontext():
                (loss_of(wrapped, ids) / every).backward()
            if number % every == 0:
                by_norm(wrapped.parameters())
                optimizer.step()
                wrapped.zero_grad()
    if rank == 1:  # whose dense optimizer has taken every step
        saved = {"model": net.state_dict(), "optimizer": optimizer.state_dict(), "step": stop}
        torch.save(saved, folder / "saved.pt")
    leave_weights(net, folder)
    dist.destroy_process_group()


if __name__ == "__main__":
    folder, stop, options = arguments()
    if "RANK" in os.environ:
        train(None, folder, stop, options)
    else:
        start = options.pop("start")
        torch.multiprocessing.start_processes(train, (folder, stop, options), 2, start_method=start)
