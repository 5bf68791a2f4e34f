"""Remembers the bags that a lookup has fetched from a GPU, so that backward need not wait again."""

import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch

from ....core.torch_private.autograd import HAS_VERSIONS, version_of
from ....store.bags import Bags
from ....store.handles import TableHandle
from ....store.table_set import TableSet

# A backward pass may never come.
_MOST_KEPT = 4
# By a lookup's first table. The tensors are held, so that no others can take their addresses.
_kept: "weakref.WeakKeyDictionary[TableHandle, deque[tuple[Any, Any, Bags]]]"
_kept = weakref.WeakKeyDictionary()


def remember_download(
    tables: TableSet, op: Any, inputs: Sequence[torch.Tensor], bags: Bags
) -> None:
    if (key := _key(op, inputs)) is not None:
        downloaded_bags(tables, op, inputs)  # an earlier one may have had other ids there
        held = [each.detach() for each in inputs]
        _kept.setdefault(tables.handles[0], deque(maxlen=_MOST_KEPT)).appendleft((key, held, bags))


def downloaded_bags(tables: TableSet, op: Any, inputs: Sequence[torch.Tensor]) -> Bags | None:
    kept, key = _kept.get(tables.handles[0]), _key(op, inputs)
    for place, (its_key, _, bags) in enumerate(list(kept or ())):
        if kept and its_key == key:
            del kept[place]
            return bags
    return None


def _key(op: Any, inputs: Sequence[torch.Tensor]) -> object:
    """None if there is nothing to wait for, or if a change of a tensor would not show."""
    if all(each.is_cpu for each in inputs) or any(map(torch.Tensor.is_inference, inputs)):
        return None
    tensors = [(each.data_ptr(), each.shape, each.stride(), version_of(each)) for each in inputs]
    return (len(op.tables), op.mode, op.padding_id, tensors) if HAS_VERSIONS else None
