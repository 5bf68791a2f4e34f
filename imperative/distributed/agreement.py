"""How ranks agree: on small values, and on whether an action succeeded."""

import itertools
import json
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from ...comm.job import current_job
from ...comm.rpc import wire
from ...comm.rpc.encryption import is_encryption_on
from ...core.errors import CollectiveMismatchError
from ...core.limits import MAX_GROUP_VALUE_BYTES
from ...store.commit.pending import finish_steps
from .collectives import all_gather, all_reduce_max
from .membership import Group, communicator

T = TypeVar("T")


def gather_values(value: Any, group: Group | None = None) -> list[Any]:
    """Every rank's value, as JSON carries it."""
    text = bytearray(json.dumps(value).encode())
    longest = int(all_reduce_max(torch.tensor(len(text), device="cpu"), group))
    member, among = current_job().member, communicator(group)
    if member is not None and is_encryption_on():
        # gloo would carry names in clear. The collective above has checked that all ranks are here.
        name, most = f"values {among.key}", MAX_GROUP_VALUE_BYTES
        rounds = [
            member.client.barrier(name, among.ranks, bytes(text[start : start + most]))
            for start in range(0, longest, most)
        ]
        return [json.loads(b"".join(pieces)) for pieces in zip(*rounds, strict=True)]
    everyone = all_gather(torch.frombuffer(text.ljust(longest), dtype=torch.uint8)[None], group)
    return [json.loads(row.tobytes()) for row in everyone.numpy()]


def require_same(what: str, lines: Sequence[str], group: Group | None = None) -> None:
    """Raises on every rank if the ranks' lines differ, and shows the first that does."""
    first, *others = gather_values(list(lines), group)
    ranks = communicator(group).ranks
    for rank, other in zip(ranks[1:], others, strict=True):
        for ours, theirs in itertools.zip_longest(first, other, fillvalue="nothing more"):
            if ours != theirs:
                raise CollectiveMismatchError(
                    f"ranks disagree about {what}: rank {ranks[0]} has {ours}, but rank {rank} "
                    f"has {theirs}. Build the same model on every rank"
                )


def on_first_rank(action: Callable[[], Any]) -> Any:
    """Runs `action` on rank 0 once all ranks are here. All get its result or its error."""
    job = current_job()
    finish_steps()
    if job.size == 1:
        return action()
    gather_values(None)
    outcome: dict[str, Any] = {}
    if job.rank == 0:
        try:
            outcome = {"result": action()}
        except Exception as error:
            gather_values(wire.error_fields(error))
            raise
    outcome = gather_values(outcome)[0]
    if "result" not in outcome:
        raise wire.error_from(outcome)
    return outcome["result"]


def on_every_rank(action: Callable[[], T]) -> T:
    """Runs `action` on each rank, which gets its own result. If any fails, all raise."""
    if current_job().size == 1:
        return action()
    try:
        result = action()
    except Exception as error:
        gather_values(wire.error_fields(error))
        raise
    for rank, failure in enumerate(gather_values(None)):
        if failure is not None:
            raise wire.make_error(failure["class"], f"on rank {rank}, {failure['message']}")
    return result
