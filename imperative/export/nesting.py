"""How an export's arguments and results nest around their tensors, as JSON.

"tensor"                                   the next tensor
{"tuple": [layout, ...]}, {"list": [...]}  {"dict": [[key, layout], ...]}
{"value": null, a boolean, an integer or a string}, {"float": "0.5"}
{"keyed": [keys, whether it has weights]}  the next two or three tensors, as `keyed.py` describes
{"ordered": layout}                        a dict or a keyed batch that must keep its keys' order
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from ...core.errors import InvalidArgumentError
from ..nn.inputs import is_keyed
from .keyed import keyed_tensors

Layout = Any

_JSON_VALUES = (type(None), bool, int, str)


def layout_of(nested: Any, label: str, ordered: Sequence[Any] = ()) -> Layout:
    """`ordered` holds the containers in it that must keep their keys' order."""
    if any(nested is each for each in ordered):
        return {"ordered": layout_of(nested, label, [e for e in ordered if e is not nested])}
    if isinstance(nested, torch.Tensor):
        return "tensor"
    if type(nested) in _JSON_VALUES:
        return {"value": nested}
    if is_keyed(nested):
        return {"keyed": [list(nested.keys()), nested.weights_or_none() is not None]}
    if isinstance(nested, float):
        return {"float": repr(float(nested))}
    if isinstance(nested, (tuple, list)):
        items = [layout_of(e, f"{label}[{index}]", ordered) for index, e in enumerate(nested)]
        return {"list" if isinstance(nested, list) else "tuple": items}
    if isinstance(nested, dict) and all(type(key) in _JSON_VALUES for key in nested):
        return {"dict": [[k, layout_of(nested[k], f"{label}[{k!r}]", ordered)] for k in nested]}
    raise InvalidArgumentError(
        f"{label} is {nested!r:.100}, which an export cannot hold; use tensors, numbers, strings "
        "and None, alone or in tuples, lists and dicts with string or integer keys"
    )


def assemble(layout: Layout, tensors: Iterator[Any]) -> Any:
    """Raises `ValueError`, `TypeError` or `AttributeError` for a malformed layout."""
    if layout == "tensor":
        return next(tensors)
    ((kind, content),) = layout.items()
    if kind in ("tuple", "list"):
        items = [assemble(item, tensors) for item in content]
        return items if kind == "list" else tuple(items)
    if kind == "dict":
        return {key: assemble(item, tensors) for key, item in content}
    if kind == "keyed":
        _, is_weighted = content
        return [next(tensors) for _ in range(2 + bool(is_weighted))]
    if kind == "ordered" and content.keys() <= {"dict", "keyed"}:
        return assemble(content, tensors)
    if kind == "float":
        return float(content)
    if kind == "value" and type(content) in _JSON_VALUES:
        return content
    raise ValueError(f"{layout!r:.100} is not a layout")


def take_apart(layout: Layout, nested: Any, label: str) -> Iterator[tuple[str, torch.Tensor]]:
    """Each tensor and where it stood. A list may stand for a tuple."""
    if layout == "tensor":
        if not isinstance(nested, torch.Tensor):
            raise _mismatch(label, nested, "a tensor")
        yield label, nested
        return
    ((kind, content),) = layout.items()
    if kind in ("tuple", "list"):
        if not isinstance(nested, (tuple, list)) or len(nested) != len(content):
            raise _mismatch(label, nested, f"a {kind} of {len(content)}")
        for index, item in enumerate(content):
            yield from take_apart(item, nested[index], f"{label}[{index}]")
    elif kind == "dict":
        keys = [key for key, _ in content]
        if not isinstance(nested, Mapping) or set(nested) != set(keys):
            raise _mismatch(label, nested, f"a dict with the keys {keys}")
        for key, item in content:
            yield from take_apart(item, nested[key], f"{label}[{key!r}]")
    elif kind == "keyed":
        keys, is_weighted = content
        if (
            not is_keyed(nested)
            or sorted(nested.keys()) != sorted(keys)
            or (nested.weights_or_none() is not None) != is_weighted
        ):
            raise _mismatch(label, nested, _keyed_in_words(keys, is_weighted))
        yield from keyed_tensors(nested, keys, label).items()
    elif kind == "ordered":
        yield from take_apart(content, nested, label)
        keys = content["keyed"][0] if "keyed" in content else [key for key, _ in content["dict"]]
        if list(nested.keys()) != keys:
            raise _mismatch(label, nested, f"them in the order {keys}, which the model depends on")
    elif repr(nested) != (wanted := repr(assemble(layout, iter(())))):
        raise _mismatch(label, nested, f"{wanted}, as when it was exported")


def _keyed_in_words(keys: list[str], is_weighted: bool) -> str:
    return f"a KeyedJaggedTensor with the keys {keys} and {'' if is_weighted else 'no '}weights"


def _mismatch(label: str, nested: Any, wanted: str) -> InvalidArgumentError:
    found = f"{nested!r:.100}"
    if is_keyed(nested):
        found = _keyed_in_words(*layout_of(nested, label)["keyed"])
    elif isinstance(nested, (tuple, list)):
        found = f"a {type(nested).__name__} of {len(nested)}"
    elif isinstance(nested, Mapping):
        found = f"a dict with the keys {list(nested)!r:.300}"
    elif isinstance(nested, torch.Tensor):
        found = "a tensor"
    return InvalidArgumentError(f"{label} is {found}; pass {wanted}")
