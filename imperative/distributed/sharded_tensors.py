"""FSDP's sharded tensors in our checkpoints, which hold whole ones to fit any number of ranks."""

import sys
from collections.abc import Mapping
from typing import Any

import torch


def is_sharded(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # which takes long to import
    return module is not None and isinstance(value, module.DTensor)


def gathered(tree: Any) -> Any:
    """Every rank calls this. Containers that hold nothing sharded stay as they are."""
    if is_sharded(tree):
        return tree.full_tensor()
    if not isinstance(tree, (Mapping, list)):
        return tree
    before = dict(tree) if isinstance(tree, Mapping) else dict(enumerate(tree))
    after = {key: gathered(each) for key, each in before.items()}
    if all(after[key] is each for key, each in before.items()):
        return tree
    return after if isinstance(tree, Mapping) else list(after.values())


def shard_like(value: Any, like: Any) -> Any:
    """This rank's part of a whole tensor, if `like` is sharded and has its shape."""
    is_whole = isinstance(value, torch.Tensor) and not is_sharded(value)
    if not (is_whole and is_sharded(like) and value.shape == like.shape):
        return value
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, like.device_mesh, like.placements, src_data_rank=None)


def shard_state(optimizer: torch.optim.Optimizer) -> None:
    """After it has loaded whole tensors."""
    for weight, state in optimizer.state.items():
        if is_sharded(weight):
            state.update({name: shard_like(each, weight) for name, each in state.items()})
