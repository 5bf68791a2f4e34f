"""Moves the ranks' own states to and from rank 0, which alone touches the folder.

Rank 0's file is whole. Each other rank's has only the arrays that differ from rank 0's.
"""

import hashlib

import numpy as np
import torch

from ...comm.job import current_job
from ...store.protocol import safetensors_codec as tensor_bytes
from ...store.protocol.messages import frame
from ...store.protocol.safetensors_codec import Tensors
from ..distributed.agreement import gather_values
from ..distributed.collectives import broadcast, remote_recv, remote_send


def rank_file(rank: int) -> str:
    return f"rank-{rank}.safetensors"


def collect(own: Tensors) -> list[Tensors]:
    """On rank 0, the content of every rank's file."""
    if current_job().size == 1:
        return [own]
    digests = {name: _digest(array) for name, array in own.items()}
    first = gather_values(digests if current_job().rank == 0 else None)[0]
    if current_job().rank == 0:
        return [own, *(_unpack(remote_recv(rank)) for rank in range(1, current_job().size))]
    remote_send(_pack({name: own[name] for name in own if digests[name] != first.get(name)}), 0)
    return []


def hand_out(files: list[Tensors], saved_ranks: int) -> tuple[Tensors, Tensors | None]:
    """From rank 0's `files`: its arrays, and this rank's if one of this number was saved."""
    rank, size = current_job().rank, current_job().size
    if rank == 0:
        if size > 1:
            broadcast(_pack(files[0]))
        for other in range(1, min(size, saved_ranks)):
            remote_send(_pack(files[other]), other)
        return files[0], files[0]
    first = _unpack(broadcast(None))
    return first, {**first, **_unpack(remote_recv(0))} if rank < saved_ranks else None


def _digest(array: np.ndarray) -> str:
    digest = hashlib.sha256(f"{array.dtype}{array.shape}".encode())
    digest.update(frame(np.ascontiguousarray(array)))
    return digest.hexdigest()[:32]


def _pack(tensors: Tensors) -> torch.Tensor:
    return torch.frombuffer(bytearray().join(tensor_bytes.encode(tensors)), dtype=torch.uint8)


def _unpack(data: torch.Tensor) -> Tensors:
    return tensor_bytes.decode([data.detach().numpy().data])
