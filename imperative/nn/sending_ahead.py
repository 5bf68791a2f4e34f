"""Finds out what a module on a GPU will look up for a batch, so that it can be sent early."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from ...core.dispatch import apply, emit, use_interpreter
from ...core.errors import SparseloomError
from ...core.op_def import OpDef
from ...ops.embedding.features import FeatureLookups
from ...ops.embedding.lookup import PooledLookup
from ...ops.support.gpu.rows import Ahead
from ...ops.support.pooling import pools_on_gpu
from .table_module import TableModule


class _Reached(Exception):
    """Ends a forward pass at its lookup, and carries that op and its inputs."""


class _UpToLookup:
    def apply(self, op: OpDef, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        if isinstance(op, PooledLookup | FeatureLookups):
            raise _Reached(op, *inputs)
        with use_interpreter(None):
            return apply(op, *inputs)

    def emit(self, op: OpDef, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        with use_interpreter(None):
            return emit(op, *inputs)


def sends_ahead(module: TableModule) -> bool:
    return pools_on_gpu(module.anchor)


def sender(module: TableModule, given: Any) -> Callable[[], list[Ahead]] | None:
    """What a thread must do to send the rows. None if the input does not tell which they are."""
    # Our own `forward`, since that of a subclass may draw random numbers or count its calls.
    kind: Any = next(each for each in type(module).__mro__ if _has_our_forward(each))
    try:
        with suppress(SparseloomError, TypeError), use_interpreter(_UpToLookup()):
            kind.forward(module, *module._arguments_in(given))
        return None
    except _Reached as reached:
        op, anchor, *inputs = reached.args
    # Ids on a GPU may not have been computed yet, and another thread cannot wait for that stream.
    if not pools_on_gpu(anchor) or not all(each.is_cpu for each in inputs):
        return None

    def send() -> list[Ahead]:
        with suppress(torch.OutOfMemoryError, MemoryError):
            requests = op.requests([each.detach().clone() for each in inputs])
            return [Ahead(tables, bags, anchor.device) for tables, bags in requests]
        return []

    return send


def _has_our_forward(kind: type) -> bool:
    return (
        "forward" in vars(kind) and kind.__module__.partition(".")[0] == __name__.partition(".")[0]
    )
