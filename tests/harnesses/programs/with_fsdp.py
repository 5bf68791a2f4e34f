import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from recipe import Net, arguments, batches, by_norm, combined, in_groups, leave_weights, loss_of
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import sparseloom as sl

folder, stop, options = arguments()
dist.init_process_group("gloo")
mesh, net, path, way = init_device_mesh("cpu", (2,)), Net(), folder / "saved", options["checkpoint"]
for module in [*net.children(), net] if options.get("nested") else [net]:
    fully_shard(module, mesh=mesh)
optimizer = combined(net)
dense, sparse = optimizer.optimizers
dense.param_groups[0]["foreach"] = way != "objects"  # as on a GPU
CLIPS = {
    "model": lambda: by_norm(net.parameters()),
    "groups": lambda: by_norm(in_groups(optimizer)),
    "ours": lambda: sl.clip_grad_norm_(net, 0.5),
}


def state_for(step):
    if way == "objects":
        return {"model": net, "optimizer": optimizer, "step": step}
    model, dense_state = get_state_dict(net, dense)
    return {"model": model, "dense": dense_state, "sparse": sparse, "step": step}


start = 0
if path.exists() and way == "ours":
    start = sl.load_checkpoint(path, net, optimizer)
elif path.exists():
    dcp.load(state := state_for(0), checkpoint_id=path, planner=sl.LoadPlanner())
    if way == "helpers":
        set_state_dict(net, dense, model_state_dict=state["model"], optim_state_dict=state["dense"])
    start = state["step"]
for ids in batches(dist.get_rank(), 2)[start:stop]:
    (loss_of(net, ids) * torch.nan).backward()
    net.zero_grad()
    loss_of(net, ids).backward()
    CLIPS[options["clip"]]()
    optimizer.step()
    optimizer.zero_grad()
if way == "ours":
    sl.save_checkpoint(path, net, optimizer, extra=stop)
else:
    dcp.save(state_for(stop), checkpoint_id=path)
leave_weights(net, folder)
dist.barrier()
dist.destroy_process_group()
