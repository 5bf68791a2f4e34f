"""Turns what users pass as ids and rows into the tensors that ops take."""

from typing import Any, TypeAlias

import numpy as np
import torch

from ..core.checks import check_word
from ..core.dispatch import is_recording
from ..core.errors import InvalidArgumentError
from ..graph.ir import Value
from ..ops.support.tensors import check_has_data, expect
from ..store.bags import check_id_count
from .tracing.context import run_eagerly

# A tensor, an array or a list. Inside `with Graph()`, a graph value passes through as it is.
Data: TypeAlias = Any

_NARROW = {torch.int32, torch.int16, torch.int8, torch.uint32, torch.uint16, torch.uint8}


def _not_integers(name: str, found: object) -> InvalidArgumentError:
    advice = "; floats cannot hold 64 bits, and strings go through hash_ids()" * (name == "ids")
    return InvalidArgumentError(f"{name} must be integers, got {found}{advice}")


def _rectangular(name: str, data: Data, dtype: Any = None) -> np.ndarray[Any, Any]:
    try:
        return np.asarray(data, dtype)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InvalidArgumentError(
            f"{name} must be a tensor, an array or a rectangular list of numbers, got {data!r:.100}"
        ) from error


def _cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if tensor.dtype == dtype:
        return tensor
    if not torch.compiler.is_compiling() and not is_recording():
        check_has_data(tensor)
    return tensor.to(dtype)


def as_ids(data: Data, name: str = "ids") -> torch.Tensor:
    """int64 with the same bits as a uint64, and the same value as any other integer."""
    if isinstance(data, torch.Tensor):
        if data.dtype == torch.int64:
            return data
        if data.dtype == torch.uint64:
            return data.view(torch.int64)
        if data.dtype in _NARROW:
            check_id_count(data.numel())
            return _cast(data, torch.int64)
        raise _not_integers(name, data.dtype)
    if isinstance(data, Value):
        return data  # type: ignore[return-value]
    if torch.compiler.is_dynamo_compiling():  # which cannot look into arrays
        if isinstance(data, np.ndarray):
            return as_ids(torch.as_tensor(data), name).clone()
        return torch.tensor(_words(name, data), dtype=torch.int64, device="cpu")
    array = _rectangular(name, data)
    if array.dtype.kind not in "iu":
        if hasattr(data, "dtype") and array.dtype != object:
            raise _not_integers(name, array.dtype)
        # numpy makes floats of a list that mixes negative ints with those above 2**63.
        items = _rectangular(name, data, object)
        for item in items.flat:
            if isinstance(item, bool) or not isinstance(item, (int, np.integer)):
                raise _not_integers(name, f"{item!r:.100}")
        array = np.array([check_word(name, item) for item in items.flat]).reshape(items.shape)
    check_id_count(array.size)
    # A copy: backward reads the ids again, and autograd cannot see that an array was refilled.
    return torch.from_numpy(array.astype(np.int64, order="C"))


def _words(name: str, data: Data) -> Any:
    if isinstance(data, (list, tuple, range)):
        return [_words(name, item) for item in data]
    if isinstance(data, bool) or not isinstance(data, int):
        raise _not_integers(name, type(data))
    return data - 2**64 if 2**63 <= data < 2**64 else data


def as_floats(data: Data, name: str) -> torch.Tensor:
    """float32. A tensor stays attached to autograd."""
    if isinstance(data, Value):
        return data  # type: ignore[return-value]
    if isinstance(data, torch.Tensor):
        if data.is_floating_point():
            return _cast(data, torch.float32)
        found: object = data.dtype
    elif torch.compiler.is_dynamo_compiling():
        dtype = None if isinstance(data, np.ndarray) else torch.float32
        return as_floats(torch.as_tensor(data, dtype=dtype, device="cpu"), name)
    else:
        array = _rectangular(name, data)
        if array.dtype.kind in ("f" if hasattr(data, "dtype") else "fiu"):
            with np.errstate(over="ignore"):
                return torch.from_numpy(np.require(array, np.float32, ["C", "A", "W"]))
        found = array.dtype
    raise InvalidArgumentError(f"{name} must be floating-point numbers, got {found}")


def as_weights(data: Data, name: str) -> torch.Tensor:
    """float32 that backward will read again, and so shares no memory with an array."""
    weights = as_floats(data, name)
    return weights if isinstance(data, (torch.Tensor, Value)) else weights.clone()


def as_int(scalar: Any) -> Any:
    """An int, except in a graph, where it stays a value that flows on."""
    return int(scalar) if isinstance(scalar, torch.Tensor) and not is_recording() else scalar


def as_counts(data: Data, name: str) -> torch.Tensor:
    """float32 from any numbers or bools."""
    if isinstance(data, Value):
        return data  # type: ignore[return-value]
    if not isinstance(data, torch.Tensor):
        array = _rectangular(name, data)
        data = as_floats(array.astype(np.float64) if array.dtype.kind in "biu" else array, name)
    elif data.is_complex():
        raise InvalidArgumentError(f"{name} must be real numbers, got {data.dtype}")
    return _cast(data, torch.float32)


def is_jagged_pair(data: Data) -> bool:
    """Whether it is `(values, offsets)`, perhaps with weights, and not a few lists of ids."""
    # A DataLoader turns a tuple of tensors into a list.
    if not isinstance(data, (tuple, list)) or len(data) not in (2, 3):
        return False
    if isinstance(data[0], (torch.Tensor, np.ndarray)):
        return data[0].ndim > 0
    return isinstance(data, tuple) and isinstance(data[0], list)


def is_nested(data: Data) -> bool:
    return isinstance(data, torch.Tensor) and data.is_nested


def unnested(nested: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """The values of a nested tensor, and one more offset than it has lists."""
    run_eagerly("takes a nested tensor; to trace it, pass (values, offsets)")
    if nested.layout != torch.jagged:
        nested = torch.nested.as_nested_tensor(list(nested.unbind()), layout=torch.jagged)
    if not torch.compiler.is_compiling() and not isinstance(nested.shape[1], torch.SymInt):
        raise InvalidArgumentError(
            f"a nested tensor must be ragged in its second axis, got the shape {nested.shape}"
        )
    if nested.lengths() is not None:  # it has gaps
        nested = nested.contiguous()
    return nested.values(), nested.offsets().long()


def even_offsets(ids: torch.Tensor) -> torch.Tensor:
    """For ids that are [lists, length]."""
    return torch.arange(ids.shape[0] + 1, device=ids.device) * ids.shape[1]


def _is_pair_for(data: Data, name: str, count: int) -> bool:
    """Two lists of ids can look like values and offsets, which a DataLoader puts into a list."""
    if not is_jagged_pair(data) or len(data) != 2 or np.shape(data[1]) != (count + 1,):
        return False
    if isinstance(data, tuple) or count != 2:
        return True
    if data[1][0] == 0 and 0 <= data[1][1] <= data[1][2] == len(data[0]):
        raise InvalidArgumentError(
            f"{name} may be two lists of ids, or values and offsets; pass a list of plain lists, "
            "or the tuple (values, offsets)"
        )
    return False


def as_lists(data: Data, name: str, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """`count` lists of ids, even or ragged, as their values and `count + 1` offsets."""
    if is_nested(data):
        values, offsets = unnested(data)
        return as_ids(values, name), offsets
    if _is_pair_for(data, name, count):
        return as_ids(data[0], name), as_ids(data[1], f"the offsets of {name}")
    kinds = list, tuple, set, torch.Tensor, np.ndarray
    if isinstance(data, (list, tuple)) and all(isinstance(each, kinds) for each in data):
        if len(data) != count:
            raise InvalidArgumentError(
                f"{name} must be {count} lists of ids, or values and {count + 1} offsets"
            )
        parts = [as_ids(list(e) if isinstance(e, set) else e, name).flatten() for e in data]
        offsets = torch.tensor([0, *map(len, parts)], device="cpu").cumsum(0)
        return torch.cat(parts) if parts else offsets[:0], offsets
    ids = as_ids(data, name)
    expect(name, ids, torch.int64, ("lists", "length"))
    return ids.flatten(), even_offsets(ids)


def as_nested(values: torch.Tensor, offsets: torch.Tensor, like: Any = None) -> torch.Tensor:
    """Given the nested tensor that they come from, it gets that one's layout and ragged size."""
    run_eagerly("makes a nested tensor; to trace it, pad the ids and set padding_id")
    if like is not None and like.layout == torch.jagged and like.lengths() is None:
        offsets = like.offsets()
    nested = torch.nested.nested_tensor_from_jagged(values, offsets.to(values.device))
    if like is not None and like.layout != torch.jagged:
        return torch.nested.as_nested_tensor(list(nested.unbind()), layout=like.layout)
    return nested
