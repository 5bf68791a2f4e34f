"""The `.grad` of an anchor or a stand-in: what torch's functions do to it, they do to tables."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...core.dispatch import is_recording
from ...core.torch_private.compiler import hidden_from_compile
from ...core.torch_private.pytree import tree_leaves, tree_map_only
from ...core.torch_private.training import placeholder, scaler_check, use_foreach_with
from ..tracing.context import run_eagerly
from . import links as on_tables
from .callers import PROGRAMS, Caller
from .links import Link
from .overflow import unscale

Function = Callable[..., Any]

_DESCRIBING = {
    *(
        "__get__",
        "__set__",
        "__hash__",
        "__len__",
        "__repr__",
        "__format__",
        "dim",
        "size",
        "stride",
        "numel",
    ),
    *("nelement", "element_size", "is_floating_point", "is_complex", "is_contiguous", "data_ptr"),
    *("get_device", "is_inference", "zeros_like", "ones_like", "empty_like", "randn_like"),
}
# These give the same values in the same memory, whatever their arguments.
_ALIASING = {
    *("detach", "detach_", "requires_grad_", "contiguous"),
    *("flatten", "ravel", "view", "view_as", "reshape"),
}
_CONVERTING = {"to", "cpu", "cuda", "float", "double", "half", "bfloat16", "type_as"}
_NORMS = {"norm", "linalg_norm", "linalg_vector_norm"}
# The steps by which a program measures gradients itself.
_MAPPING = {
    *("abs", "neg", "pow", "square", "mul", "div", "true_divide", "clone", "cat", "concat"),
    *("isfinite", "isnan", "isinf", "invert", "logical_not", "or", "logical_or", "and"),
    *("eq", "ne", "gt", "ge", "lt", "le", "clamp", "clip", *_CONVERTING),
}
_REDUCING = {"sum", "mean", "max", "amax", "min", "amin", "all", "any", "count_nonzero"}
_REDUCING |= {"dot", "matmul", "inner"}
# A rank's own part answers these well enough, as it does for a dense gradient.
_FINITENESS = {"isfinite", "isnan", "isinf"}
# With a tensor of the anchor's shape, these are a dense update or keep its state.
_UPDATING = {"add", "sub", "addcmul", "addcdiv", "lerp", "radd", "rsub"}
_SYNONYMS = {"imul": "mul_", "idiv": "div_", "itruediv": "div_", "truediv": "div", "rmul": "mul"}
_REMEDY = "its gradient can be measured, multiplied by a number, clamped and zeroed"


class _Standing(torch.Tensor):
    """Any function that knows nothing of tables gets `_plain` in its place."""

    _link: Link
    _plain: torch.Tensor

    @property
    def data(self) -> Any:
        return self

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if value is not self:
            _before_writing("data =", [self])

    @classmethod
    def __torch_function__(
        cls, func: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _call(func, args, kwargs or {})


class GradientView(_Standing):
    _owner: torch.Tensor
    _own: torch.Tensor | None

    @property
    def _plain(self) -> torch.Tensor:  # type: ignore[override]
        if self._own is None:
            self._own = torch.zeros_like(self._owner)
        return self._own


class _Reading(_Standing):
    """Computed from an anchor's gradient. It has the shape that follows from the empty anchor, so
    that a program can put it beside dense tensors, and `_measured` for when it is reduced."""

    _measured: torch.Tensor | None
    # Does to the tables what made this, should it be assigned to the `.grad` that it came from.
    _edit: Callable[[], object] | None = None


use_foreach_with(GradientView)


def view_of(
    link: Link, owner: torch.Tensor, own: torch.Tensor | None, caller: Caller
) -> torch.Tensor:
    link.caller, link.own = caller, own
    view = placeholder(GradientView, int(link.is_strict), owner.dtype)
    view._link, view._owner, view._own = link, owner, own
    return view


def assign(link: Link, value: torch.Tensor | None) -> torch.Tensor | None:
    """Sets `.grad`. Returns what becomes the anchor's own gradient."""
    if isinstance(value, GradientView) and value._link is link:
        return link.own
    if value is None or (link.is_strict and value.shape == (1,) and not value.any()):
        link.clear()
    elif isinstance(value, _Reading) and value._link is link and value._edit is not None:
        value._edit()
    elif link.is_strict or link.caller in PROGRAMS:
        _note_overwriting(link, "assigning to .grad")
    return value._plain if isinstance(value, _Standing) else value


def _note_overwriting(link: Link, what: str) -> None:
    """In a job, programs write all gradients back after averaging them in one flat tensor."""
    if link.is_strict or not any(map(on_tables.is_joint, link.tables)):
        link.fall_short(what, _REMEDY + " in place")


def _name_of(func: Function) -> str:
    name: str = getattr(func, "__name__", "")
    if name in _DESCRIBING or not name.startswith("__"):
        return name.removeprefix("_foreach_")
    name = name.strip("_")
    is_in_place = name in ("setitem", "iadd", "isub", "ipow")
    return _SYNONYMS.get(name, name + "_" * is_in_place)


def _on(part: Callable[[Any], Any], func: Function, args: Any, kwargs: Any) -> Any:
    args, kwargs = tree_map_only(_Standing, part, (args, kwargs))
    return func(*args, **kwargs)


def _on_plain(func: Function, args: Any, kwargs: Any) -> Any:
    return _on(lambda each: each._plain, func, args, kwargs)


@hidden_from_compile
def _call(func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    name = _name_of(func)
    first: Any = args[0] if args else None
    if name in _DESCRIBING:
        return _on_plain(func, args, kwargs)
    is_list = func is scaler_check or getattr(func, "__name__", "").startswith("_foreach_")
    targets = list(first) if is_list else [first]
    links = [each._link for each in targets if isinstance(each, GradientView)]
    others = [each for each in targets if not isinstance(each, GradientView)]
    if links and func is scaler_check:
        if others:
            _on_plain(func, (others, *args[1:]), kwargs)
        return unscale(links, *args[1:])
    if links and name in _NORMS and (order := _order(*args[1:], **kwargs)):
        found = iter(on_tables.norms(links, order, not is_list))
        rest = iter(_on_plain(func, (others, *args[1:]), kwargs) if others else ())
        norms = [
            next(found).to(each._plain.device, kwargs.get("dtype") or each._plain.dtype)
            if isinstance(each, GradientView)
            else next(rest)
            for each in targets
        ]
        return norms if is_list else norms[0]
    if links and (edit := _edit(name, links, args[1:], kwargs)):
        edit()
        if others:
            _on_plain(func, (others, *args[1:]), kwargs)
        return first
    if isinstance(first, _Standing) and name in _ALIASING | _CONVERTING:
        plain = first._plain
        result = plain if name in ("detach_", "requires_grad_") else _on_plain(func, args, kwargs)
        is_alike = (result.shape, result.dtype) == (plain.shape, plain.dtype)
        if result is plain or (is_alike and name in _ALIASING):
            return first
    if name.endswith("_") or "out" in kwargs:
        _before_writing(name, tree_leaves(kwargs["out"]) if "out" in kwargs else targets)
    return _read(name, func, args, kwargs)


def _order(*args: Any, **options: Any) -> float | None:
    """The order of a norm over all values, if that is what these arguments ask for."""
    order = args[0] if args else options.get("p", options.get("ord"))
    if len(args) > 1 or options.get("dim") is not None or options.get("keepdim"):
        return None
    order = 2.0 if order in (None, "fro") else float(order)
    return order if order > 0 else None


def _is_number(value: Any) -> bool:
    is_tensor = isinstance(value, torch.Tensor) and not isinstance(value, _Standing)
    return isinstance(value, (int, float)) or (is_tensor and value.numel() == 1)


def _edit(
    name: str, links: Sequence[Link], args: Sequence[Any], options: dict[str, Any]
) -> Callable[[], object] | None:
    """Does this in-place function to the tables, or is None if they cannot take it."""
    if name == "zero_" or (name == "fill_" and _is_number(args[0]) and args[0] == 0):
        return lambda: on_tables.clear(links)
    is_by_number = len(args) == 1 and _is_number(args[0]) and not options.get("rounding_mode")
    if name in ("mul_", "div_", "true_divide_") and is_by_number:
        return lambda: on_tables.scale(links, args[0] if name == "mul_" else _inverse(args[0]))
    if name == "copy_" and isinstance(args[0], _Reading) and [args[0]._link] == list(links):
        return args[0]._edit
    if name == "nan_to_num_":  # which changes no usable gradient; the step refuses any other
        return _nothing
    if name == "neg_":
        return lambda: on_tables.scale(links, -1.0)
    if name in ("clamp_", "clip_", "clamp_min_", "clamp_max_"):
        given = dict(zip(("max",) if name == "clamp_max_" else ("min", "max"), args, strict=False))
        bounds = [{**given, **options}.get(key) for key in ("min", "max")]
        if all(each is None or _is_number(each) for each in bounds):
            return lambda: on_tables.clamp(links, *[b if b is None else float(b) for b in bounds])
    return None


def _inverse(number: Any) -> Any:
    return 1 / number if isinstance(number, torch.Tensor) or number else math.inf


def _before_writing(name: str, targets: Sequence[Any]) -> None:
    for each in targets:
        if isinstance(each, _Reading):
            each._measured, each._edit = each._plain, None
        elif isinstance(each, GradientView) and name == "copy_":
            _note_overwriting(each._link, "`copy_`")
        elif isinstance(each, GradientView):
            each._link.fall_short(f"`{name}`", _REMEDY)


def _read(name: str, func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    leaves = tree_leaves((args, kwargs))
    read = [each for each in leaves if isinstance(each, _Standing)]
    others = [e for e in leaves if isinstance(e, torch.Tensor) and not isinstance(e, _Standing)]
    if any(each._link.is_strict for each in read) or name in _REDUCING | _NORMS:
        run_eagerly(f"computes `{name}` of a table's gradient; only its norm can be traced")
        if values := _values_for(name, read, others):
            return _on(lambda each: values[id(each)], func, args, kwargs)
        remedy = "take norm() of each gradient in the optimizer's groups, in a job on every rank"
        read[0]._link.fall_short(f"this use of `{name}`", remedy)
    result = _on_plain(func, args, kwargs)
    is_own = bool(args) and isinstance(args[0], GradientView) and name.endswith("_")
    if name.removesuffix("_") in _UPDATING and not is_own and not all(e.numel() for e in others):
        for each in read:
            each._link.note_update_by_hand()
    if name not in _MAPPING or not isinstance(result, torch.Tensor):
        return result
    reading = _reading(result, read[0], name, args, kwargs)
    if not is_recording() and (values := _values_for(name, read, others)):
        reading._measured = _on(lambda each: values[id(each)], func, args, kwargs)
    return reading


def _values_for(name: str, read: list[_Standing], others: list[torch.Tensor]) -> dict[int, Any]:
    """Empty unless they line up: two gradients have different ids, and other tensors have none."""
    is_joining = name in ("cat", "concat", "stack")
    views = {each._link if isinstance(each, GradientView) else id(each) for each in read}
    if not is_joining and (len(views) > 1 or any(each.numel() != 1 for each in others)):
        return {}
    values = {id(each): _values_of(each, name in _FINITENESS) for each in read}
    return values if all(each is not None for each in values.values()) else {}


def _values_of(tensor: _Standing, may_be_part: bool) -> torch.Tensor | None:
    if isinstance(tensor, _Reading):
        return tensor._measured
    values = tensor._link.values(may_be_part)
    return None if values is None else values.to(tensor._plain.device, tensor._plain.dtype)


def _reading(plain: torch.Tensor, source: _Standing, name: str, args: Any, kwargs: Any) -> _Reading:
    if plain.numel():
        run_eagerly("joins the gradients of tables with dense ones; use sl.average_gradients")
        reading = plain.as_subclass(_Reading)
    else:
        reading = placeholder(_Reading, 0, plain.dtype)
    reading._link, reading._plain, reading._measured = source._link, plain, None
    if args and args[0] is source:
        earlier = source._edit if isinstance(source, _Reading) else _nothing
        is_copy = name == "clone" or name in _CONVERTING
        own = _nothing if is_copy else _edit(f"{name}_", [source._link], args[1:], kwargs)
        if earlier is not None and own is not None:
            reading._edit = lambda: (earlier(), own())
    return reading


def _nothing() -> None:
    """An edit that changes no value."""
