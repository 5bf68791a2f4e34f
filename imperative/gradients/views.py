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
from .callers import Caller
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
_REDUCING = {"sum", "mean", "max", "amax", "min", "amin", "all", "any", "count_nonzero", "dot"}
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
    elif link.is_strict:
        link.fall_short("assigning to .grad", _REMEDY + " in place")
    return value._plain if isinstance(value, _Standing) else value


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
    if name == "nan_to_num_":  # which changes no usable gradient; the step refuses any other
        return lambda: None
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
        # Programs copy all gradients back after averaging them in one flat tensor.
        elif isinstance(each, GradientView) and (each._link.is_strict or name != "copy_"):
            each._link.fall_short(f"`{name}`", _REMEDY)


def _read(name: str, func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    read = [each for each in tree_leaves((args, kwargs)) if isinstance(each, _Standing)]
    is_strict = any(each._link.is_strict for each in read)
    if is_strict or name in _REDUCING | _NORMS:
        run_eagerly(f"computes `{name}` of a table's gradient; only its norm can be traced")
        values = {id(each): _values_of(each) for each in read}
        for each in read:
            if values[id(each)] is None:
                values[id(each)] = each._plain
                remedy = "on every rank, take norm() of the gradients in the optimizer's groups"
                each._link.fall_short(f"in a job, `{name}`", remedy)
        return _on(lambda each: values[id(each)], func, args, kwargs)
    result = _on_plain(func, args, kwargs)
    if name not in _MAPPING or not isinstance(result, torch.Tensor):
        for each in read:
            each._link.note_use(each._link.own)
        return result
    return _reading(result, read, name, func, args, kwargs)


def _values_of(tensor: _Standing) -> torch.Tensor | None:
    if isinstance(tensor, _Reading):
        return tensor._measured
    values = tensor._link.values()
    return None if values is None else values.to(tensor._plain.device, tensor._plain.dtype)


def _reading(
    plain: torch.Tensor, read: list[_Standing], name: str, func: Function, args: Any, kwargs: Any
) -> torch.Tensor:
    if plain.numel():
        run_eagerly("joins the gradients of tables with dense ones; use sl.average_gradients")
    reading = (
        plain.as_subclass(_Reading) if plain.numel() else placeholder(_Reading, 0, plain.dtype)
    )
    reading._link, reading._plain, reading._measured = read[0]._link, plain, None
    if args and isinstance(args[0], GradientView):
        reading._edit = _edit(f"{name}_", [args[0]._link], args[1:], kwargs)
    is_joining = name in ("cat", "concat")
    if not is_joining and any(_is_other_empty(each) for each in tree_leaves((args, kwargs))):
        return plain  # such as a product with the anchor, which has no values for the rows
    if not is_recording():
        values = {id(each): _values_of(each) for each in read}
        if all(each is not None for each in values.values()):
            reading._measured = _on(lambda each: values[id(each)], func, args, kwargs)
    return reading


def _is_other_empty(value: Any) -> bool:
    is_other = isinstance(value, torch.Tensor) and not isinstance(value, _Standing)
    return is_other and value.numel() != 1
