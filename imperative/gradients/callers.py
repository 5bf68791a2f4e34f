"""Who reads or sets the `.grad` of a tensor that stands for tables.

A dense optimizer holds the same anchor as its model, and must leave the tables to their own
optimizer, while `Module.zero_grad` and clipping must reach them. All of these only use `.grad`, and
torch has no hook that tells them apart. So this module, and no other, looks at the calling frame.
"""

import enum
import math
from types import CodeType, FrameType

import torch

from ...core.errors import InvalidArgumentError


class Caller(enum.Enum):
    PROGRAM = enum.auto()
    CLIPPING = enum.auto()  # torch's, which every rank calls
    CLIPPING_PROGRAM = enum.auto()  # such as accelerate's, which measures and scales in two calls
    SCALER = enum.auto()
    ZERO_GRAD = enum.auto()  # a module's
    OPTIMIZER = enum.auto()
    CHECKPOINT = enum.auto()
    CANNOT_TAKE_EMPTY = enum.auto()
    LIBRARY = enum.auto()  # the rest of torch, and Sparseloom


PROGRAMS = (Caller.PROGRAM, Caller.CLIPPING_PROGRAM)
CLIPPERS = (Caller.CLIPPING, Caller.CLIPPING_PROGRAM)

_PACKAGE = __name__.partition(".")[0]
_MODULES = {
    "torch.nn.utils.clip_grad": Caller.CLIPPING,
    "torch.amp.grad_scaler": Caller.SCALER,
    "torch.distributed.fsdp.sharded_grad_scaler": Caller.SCALER,
    "torch.distributed.checkpoint.state_dict": Caller.CHECKPOINT,
    f"{_PACKAGE}.imperative.tracing.optimizers": Caller.OPTIMIZER,
}
_FAIL_ON_EMPTY = ("torch.distributed.fsdp.", "torch.optim._adafactor")
_LIBRARIES = ("torch", _PACKAGE)
_INLINE = ("<listcomp>", "<genexpr>", "<setcomp>", "<dictcomp>")
_MOST_KNOWN, _MOST_HELPERS = 4096, 3

# By the code's id, since hashing code is slow, and fails for what `torch.compile` generates.
_known: dict[int, tuple[Caller, CodeType]] = {}


def caller_in(frame: FrameType) -> Caller:
    while frame.f_code.co_name in _INLINE and frame.f_back is not None:
        frame = frame.f_back
    caller = _known_caller(frame)
    # With no limit it only measures, which one rank may do alone.
    if caller in CLIPPERS and frame.f_locals.get("max_norm") == math.inf:
        return Caller.PROGRAM
    return Caller.OPTIMIZER if caller is Caller.PROGRAM and _helps_optimizer(frame) else caller


def _helps_optimizer(frame: FrameType) -> bool:
    """Whether an optimizer has called it, and not as a part of its closure."""
    for _ in range(_MOST_HELPERS):
        called, outer = frame, frame.f_back
        if outer is None or (caller := _known_caller(frame := outer)) is Caller.LIBRARY:
            return False
        if caller is Caller.OPTIMIZER:
            closure = frame.f_locals.get("closure")
            is_closure = getattr(closure, "__code__", called.f_code) is called.f_code
            is_beside = called.f_globals is frame.f_globals
            return closure is None or (is_beside and not is_closure)
    return False


def _known_caller(frame: FrameType) -> Caller:
    known = _known.get(id(frame.f_code))
    if known is None:
        if len(_known) > _MOST_KNOWN:
            _known.clear()
        known = _known[id(frame.f_code)] = _classify(frame), frame.f_code
    return known[0]


def _classify(frame: FrameType) -> Caller:
    code, module = frame.f_code, frame.f_globals.get("__name__") or ""
    # `torch.compile` goes on in a function with more arguments, and a longer name.
    is_method = "self" in code.co_varnames[: code.co_argcount]
    owner = frame.f_locals.get("self") if is_method else None
    if module.startswith(_FAIL_ON_EMPTY) and module not in _MODULES:
        return Caller.CANNOT_TAKE_EMPTY
    if isinstance(owner, torch.optim.Optimizer):
        return Caller.OPTIMIZER
    if isinstance(owner, torch.nn.Module) and "zero_grad" in code.co_name:
        return Caller.ZERO_GRAD
    if module.partition(".")[0] in _LIBRARIES:
        return _MODULES.get(module, Caller.LIBRARY)
    clips = "clip_grads_with_norm_" in code.co_names
    return Caller.CLIPPING_PROGRAM if clips else Caller.PROGRAM


def refuse_checkpoint_helpers(caller: Caller) -> None:
    if caller is Caller.CHECKPOINT:
        raise InvalidArgumentError(
            "get_state_dict and set_state_dict of torch.distributed.checkpoint name an optimizer's "
            "state after parameters, which tables are not. Put this optimizer itself into the dict "
            "that you save and load, and load with planner=sl.LoadPlanner()"
        )


def joinables_around(frame: FrameType | None) -> list[object]:
    """The list of the `Join` that is being made, which does not tell its members of each other."""
    while frame is not None and frame.f_code.co_name in _INLINE:
        frame = frame.f_back
    return [] if frame is None else list(frame.f_locals.get("joinables", ()))
