"""`train` on one rank of a job. All ranks train; rank 0 also checks the input, prints and saves."""

import os
import sys
from collections.abc import Callable
from pathlib import Path

import msgspec
import numpy as np
import torch

from ... import broadcast, get_rank, group_barrier, init, shutdown
from ..failures import EXPECTED_ERRORS, print_error
from .loop import fit
from .stopping import Stopped
from .task import Task, train_and_save

# Large files take longer than a collective's usual timeout. A dead rank is still noticed at once.
_READING_SECONDS = 7 * 24 * 3600
# A rank may have to unpack much of a compressed file to reach its share, while the others wait.
_STEP_SECONDS = 3600


def encode_task(task: Task | None) -> bytes:
    return msgspec.msgpack.encode(task, enc_hook=os.fsencode)


def decode_task(message: bytes) -> Task | None:
    decoder = msgspec.msgpack.Decoder(Task | None, dec_hook=lambda _, raw: Path(os.fsdecode(raw)))
    task: Task | None = decoder.decode(message)
    return task


def train_in_job(make_task: Callable[[], Task | None]) -> None:
    """Join the job, and train. Only rank 0 calls `make_task`, so bad input gives one message."""
    # So that a rerun has the same bits on any GPUs. Its dense layers are too small to lose by it.
    init(timeout=_STEP_SECONDS, backend="ordered")
    task = None
    if get_rank() == 0:
        try:
            task = make_task()
        except EXPECTED_ERRORS as error:
            # Printed now, since a launcher may stop all ranks as soon as one has exited.
            print_error(error)
    group_barrier(timeout=_READING_SECONDS)
    message = torch.from_numpy(np.frombuffer(encode_task(task), np.uint8).copy())
    task = decode_task(broadcast(message if get_rank() == 0 else None).numpy().tobytes())
    if task is None:
        sys.exit(1)
    try:
        if get_rank() == 0:
            train_and_save(task)
        elif not task.record.finished:
            fit(task.dataset, task.settings, task.checkpoints)
    except Stopped:
        group_barrier()  # or a launcher may end rank 0 before it has printed how to resume
        shutdown()
        raise
    shutdown()
