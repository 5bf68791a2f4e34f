"""A user's own training script, for the chaos benchmark."""

import argparse
from pathlib import Path

import torch
from safetensors.torch import save_file

import sparseloom as sl

# Of some 4,000, so that nearly every step moves rows to the disk and back.
MEMORY_ROWS = 96

# chaos_faults.py passes this in.
on_step = globals().get("on_step") or (lambda step: None)


def main(out: Path, steps: int, checkpoint_every: int | None, background: bool, disk: bool) -> None:
    sl.init()
    torch.manual_seed(sl.get_rank())
    table = sl.Embedding(8, **({"disk": out / "rows", "memory_rows": MEMORY_ROWS} if disk else {}))
    model = torch.nn.Sequential(table, torch.nn.Dropout(0.2), torch.nn.Linear(8, 1))
    sl.broadcast_parameters(model)
    optimizers = [sl.SparseAdam(model, lr=0.01), torch.optim.Adam(model[2].parameters())]
    folder = out / "checkpoints"
    done = sl.load_checkpoint(folder, model, optimizers, missing_ok=True) or 0
    for step in range(done + 1, steps + 1):
        on_step(step)
        ids = torch.randint(5000, (16,))  # from the random state, which a checkpoint restores
        (model(ids)[:, 0] - ids % 2).square().mean().backward()
        sl.average_gradients(model)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        if checkpoint_every and step % checkpoint_every == 0:
            sl.save_checkpoint(
                folder, model, optimizers, extra=step, incremental=True, background=background
            )
    if sl.get_rank() == 0:
        assert not disk or table.table.stats()["disk"]["rows_on_disk"] > 10 * MEMORY_ROWS
        out.mkdir(exist_ok=True)
        save_file(model.state_dict(), out / "weights.safetensors")
    sl.shutdown()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("steps", type=int)
    parser.add_argument("--checkpoint-every", type=int)
    parser.add_argument("--background", action="store_true")
    parser.add_argument("--disk", action="store_true")
    main(**vars(parser.parse_args()))
