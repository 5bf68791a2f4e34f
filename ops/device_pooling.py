"""Expands and pools rows on the device. `store/kernels/pooling.py` does the same on the host."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F

from ..core.arrays import Words
from ..core.device.driver import is_staged
from ..store.bags import Bags
from ..store.handles import TableHandle
from ..store.kernels.bags import MAX, SQRTN, SUM
from .device_rows import rows_on_device
from .tensors import to_ids, to_tensor

_PIECE_FLOATS = 1 << 24
_NO_PLACE = 2**30


def lookup_beside(handle: TableHandle, ids: torch.Tensor) -> torch.Tensor:
    """Each id's row, on the ids' device."""
    if ids.is_cpu or not is_staged(ids.device):
        return to_tensor(handle.table.lookup(to_ids(ids)), ids)
    (rows,) = pool_on_device([handle], Bags(to_ids(ids)), ids.device)
    return rows.view(*ids.shape, handle.dim)


def pool_on_device(
    handles: Sequence[TableHandle], bags: Bags, device: torch.device, with_rows: bool = False
) -> list[torch.Tensor]:
    """[batch, features, dim], then max pooling's winners. `with_rows` adds the distinct rows, and
    each id's place among them."""
    shape = bags.batch, bags.features, handles[0].dim
    if bags.offsets is None:
        rows, places = rows_on_device(handles, bags, device)
        return [rows.index_select(0, places).view(shape)]
    if bags.mode == MAX:
        return [_by_sample(each, shape) for each in _maxima(handles, bags, bags.offsets, device)]
    more: list[np.ndarray] = [bags.offsets.astype(np.int32)]
    if bags.weights is not None:
        more.append(bags.weights.copy())
    elif bags.mode != SUM:
        members = np.maximum(np.diff(np.append(0, _is_member(bags).cumsum())[bags.offsets]), 1)
        more.append((np.sqrt(members) if bags.mode == SQRTN else members).astype(np.float32))
    rows, places, offsets, *factors = rows_on_device(handles, bags, device, *more)
    if bags.ids.size:
        weights = None if bags.weights is None else factors[0]
        pooled = F.embedding_bag(
            places, rows, offsets, mode="sum", per_sample_weights=weights, include_last_offset=True
        )
    else:
        pooled = rows.new_zeros(len(offsets) - 1, shape[2])
    if bags.mode != SUM:
        pooled /= factors[0][:, None]
    return [_by_sample(pooled, shape), *([rows, places] if with_rows else [])]


def _is_member(bags: Bags) -> np.ndarray:
    if bags.padding_id is None:
        return np.ones(bags.ids.size, np.bool_)
    return np.asarray(bags.ids != bags.padding_id)


def _by_sample(by_feature: torch.Tensor, shape: tuple[int, int, int]) -> torch.Tensor:
    return by_feature.view(shape[1], shape[0], shape[2]).transpose(0, 1).contiguous()


def _maxima(
    handles: Sequence[TableHandle], bags: Bags, offsets: Words, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each bag's maxima, and the first place in the bag that has each."""
    members, count = np.flatnonzero(_is_member(bags)), len(offsets) - 1
    bag_of = np.repeat(np.arange(count), np.diff(offsets))[members]
    more = members, bag_of, (members - offsets[bag_of]).astype(np.int32)
    rows, places, chosen, bag, place = rows_on_device(handles, bags, device, *more)
    # In pieces, so that no tensor has a row for every id.
    piece = max(_PIECE_FLOATS // rows.shape[1], 1)
    pieces = list(zip(*(each.split(piece) for each in (chosen, bag, place)), strict=True))
    best = rows.new_zeros(count, rows.shape[1]).index_fill_(0, bag, -math.inf)
    for some, own_bag, _ in pieces:
        own = rows.index_select(0, places.index_select(0, some))
        best.scatter_reduce_(0, own_bag[:, None].expand_as(own), own, "amax")
    winners = torch.zeros_like(best, dtype=torch.int32).index_fill_(0, bag, _NO_PLACE)
    for some, own_bag, own_place in pieces:
        own = rows.index_select(0, places.index_select(0, some))
        lost = own != best.index_select(0, own_bag)
        candidates = own_place[:, None].expand_as(own).masked_fill(lost, _NO_PLACE)
        winners.scatter_reduce_(0, own_bag[:, None].expand_as(own), candidates, "amin")
    return best, winners
