"""The tensors that stand for tables: a module's anchor, and an optimizer's stand-ins."""

import functools
import sys
import warnings
import weakref
from collections.abc import Iterable
from typing import Any, Self, cast

import torch

from ...core.torch_private.compiler import hidden_from_compile
from ...core.torch_private.training import use_foreach_with
from ...store.gradients import frozen
from ..distributed.processes import share_with_children
from ..distributed.sharded_tensors import is_sharded
from ..table import Table
from ..tracing.context import run_eagerly
from .callers import PROGRAMS, Caller, caller_in, refuse_checkpoint_helpers
from .links import Link
from .views import assign, view_of

_BLIND = (Caller.OPTIMIZER, Caller.LIBRARY, Caller.CHECKPOINT, Caller.CANNOT_TAKE_EMPTY)


class Anchored:
    """Makes an empty parameter's `.grad` the gradient of tables, for all but dense optimizers."""

    _link: Link

    @property
    @hidden_from_compile
    def grad(self: Any) -> torch.Tensor | None:
        own: torch.Tensor | None = super().grad  # type: ignore[misc]
        caller, link = caller_in(sys._getframe(1)), self._link
        if caller in _BLIND:
            if caller is Caller.OPTIMIZER:
                # torch's checkpoints expect optimizer state for every parameter that is trained.
                if own is None and link.is_sharded and self.requires_grad:
                    own = self.grad = torch.zeros_like(self)
                link.note_use(own)
            return None if caller is Caller.CANNOT_TAKE_EMPTY else own
        is_absent = own is None and not link.may_have_gradient(self)
        return None if is_absent else view_of(link, self, own, caller)

    @grad.setter
    @hidden_from_compile
    def grad(self: Any, value: torch.Tensor | None) -> None:
        self._set_grad(value, caller_in(sys._getframe(1)))

    @grad.deleter
    @hidden_from_compile
    def grad(self: Any) -> None:
        self._set_grad(None, caller_in(sys._getframe(1)))

    def _set_grad(self: Any, value: torch.Tensor | None, caller: Caller) -> None:
        if caller not in _BLIND:
            self._link.caller, self._link.own = caller, super().grad  # type: ignore[misc]
            value = assign(self._link, value)
        super(Anchored, type(self)).grad.__set__(self, value)  # type: ignore[misc]

    def register_hook(self: Any, hook: Any) -> Any:
        if caller_in(sys._getframe(1)) in PROGRAMS:
            remedy = "hook the module's output, or change the gradients after backward"
            self._link.fall_short("a hook on a parameter's gradient", remedy)
        return super().register_hook(hook)  # type: ignore[misc]

    def share_memory_(self: Any) -> Any:
        share_with_children(self._link.tables)
        return super().share_memory_()  # type: ignore[misc]


class Anchor(Anchored, torch.nn.Parameter):
    """Copies and pickles are plain parameters, which their own module adopts."""

    def __new__(cls, data: Any = None, requires_grad: bool = True) -> Any:
        """Tools that rebuild a parameter call its class."""
        return torch.nn.Parameter(data, requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        plain = torch.nn.Parameter(self.data, self.requires_grad)
        vars(plain).update({name: each for name, each in vars(self).items() if name != "_link"})
        return plain.__reduce_ex__(protocol)

    @property
    def data(self) -> torch.Tensor:
        """Writes through it count as the anchor's; see `nn/copies.py`."""
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        super(Anchor, type(self)).data.__set__(self, value)  # type: ignore[attr-defined]
        torch.autograd.graph.increment_version(self)


use_foreach_with(Anchor)


@functools.cache
def _anchored(kind: type) -> type:
    """For FSDP's `DTensor`."""
    anchored = type(kind.__name__, (Anchored, kind), {})
    use_foreach_with(anchored)
    return anchored


def adopt(anchor: torch.Tensor, tables: Iterable[Table]) -> None:
    """Changes its class, since torch and its optimizers know a parameter by its identity."""
    if type(anchor) is torch.nn.Parameter:
        anchor.__class__ = Anchor
    elif is_sharded(anchor) and not isinstance(anchor, Anchored):
        anchor.__class__ = _anchored(type(anchor))
    if isinstance(anchor, Anchored):
        tables = tuple(tables)
        if tables_of(anchor) != tables:
            anchor._link = Link(tables, is_strict=False, is_sharded=is_sharded(anchor))


def tables_of(tensor: torch.Tensor) -> tuple[Table, ...]:
    """Empty for an ordinary tensor."""
    link = vars(tensor).get("_link")
    return link.tables if isinstance(link, Link) else ()


class StandIn(torch.Tensor):
    """A table's entry in a sparse optimizer's `param_groups`."""

    _link: Link
    __torch_function__ = torch.nn.Parameter.__torch_function__

    @classmethod
    def of(cls, link: Link) -> Self:
        stand_in = torch.zeros(1, dtype=torch.float32, device="cpu").as_subclass(cls)
        stand_in._link, gradient = link, link.tables[0]._handle.buffer
        frozen.discard(gradient)
        weakref.finalize(link, frozen.discard, gradient).atexit = False
        return stand_in

    @property
    @hidden_from_compile
    def grad(self) -> torch.Tensor:
        caller = caller_in(sys._getframe(1))
        refuse_checkpoint_helpers(caller)
        return view_of(self._link, self, None, caller)

    @grad.setter
    @hidden_from_compile
    def grad(self, value: torch.Tensor | None) -> None:
        assign(self._link, value)

    @grad.deleter
    @hidden_from_compile
    def grad(self) -> None:
        assign(self._link, None)

    @property
    def requires_grad(self) -> bool:
        return self._link.tables[0]._handle.buffer not in frozen

    @requires_grad.setter
    @hidden_from_compile
    def requires_grad(self, value: bool) -> None:
        if not self._link.overflow.is_combined:
            if not value:
                warnings.warn(
                    "this does not freeze a sparse optimizer's tables, unless it is part of a "
                    "CombinedOptimizer; call requires_grad_(False) on their module",
                    RuntimeWarning,
                    stacklevel=2,
                )
            return
        run_eagerly("freezes or thaws a sparse optimizer's parameters; do that outside")
        (frozen.discard if value else frozen.add)(self._link.tables[0]._handle.buffer)

    def requires_grad_(self, mode: bool = True) -> Self:
        self.requires_grad = mode
        return self

    def __deepcopy__(self, memo: Any) -> Self:
        """A copied or unpickled optimizer makes its own."""
        return cast(Self, torch.zeros(1, dtype=torch.float32, device="cpu"))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)
