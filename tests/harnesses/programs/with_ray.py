import os
import signal
import tempfile
import time

os.environ.update(RAY_USAGE_STATS_ENABLED="0", GLOO_SOCKET_IFNAME="lo")

import ray
from ray import train
from ray.train.torch import TorchTrainer, prepare_model
from recipe import Net, arguments, batches, combined, leave_weights, loss_of

import sparseloom as sl

folder, stop, _ = arguments()


def work():
    rank, start = train.get_context().get_world_rank(), 0
    net = Net()
    model = prepare_model(net)
    optimizer = combined(model)
    if checkpoint := train.get_checkpoint():
        with checkpoint.as_directory() as path:
            start = sl.load_checkpoint(path, model, optimizer)
    (folder / f"started-at-{start}").touch()
    for step, ids in list(enumerate(batches(rank, 2), 1))[start:stop]:
        optimizer.zero_grad()
        loss_of(model, ids).backward()
        if (step, start, rank) == (6, 0, 0):  # the rank that started the servers
            time.sleep(2)  # for Ray to take note of the checkpoint
            os.kill(os.getpid(), signal.SIGKILL)
        optimizer.step()
        if step == 4:
            version = sl.save_checkpoint(folder / "own", model, optimizer, extra=step)
            saved = train.Checkpoint.from_directory(version) if rank == 0 else None
            train.report({"step": step}, saved)
    leave_weights(net, folder)


# Ray's sockets need a short path.
with tempfile.TemporaryDirectory(prefix="ray") as scratch:
    resources = {"num_cpus": 2, "object_store_memory": 100 << 20}
    ray.init(include_dashboard=False, _temp_dir=scratch, _node_ip_address="127.0.0.1", **resources)
    try:
        TorchTrainer(
            work,
            scaling_config=train.ScalingConfig(num_workers=2),
            run_config=train.RunConfig(
                storage_path=str(folder / "ray"), failure_config=train.FailureConfig(1)
            ),
        ).fit()
    finally:
        ray.shutdown()
