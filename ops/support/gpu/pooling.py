"""Pools rows on a GPU, to which it sends each distinct row once."""

import math

import numpy as np
import torch
import torch.nn.functional as F

from ....core.native.arrays import Words
from ....store.bags import Bags
from ....store.kernels.bags import MAX, SUM
from ....store.table_set import TableSet
from .gradients import Placed, divisors, leave_for_backward
from .rows import DeviceRows, rows_on_device

_PIECE_FLOATS = 1 << 24
_NO_PLACE = 2**30


def pool_on_device(
    tables: TableSet, bags: Bags, device: torch.device, with_rows: bool, trains: bool
) -> list[torch.Tensor]:
    """See `pool_beside`."""
    shape = bags.batch, bags.features, tables.handles[0].dim
    more: list[np.ndarray] = []
    if bags.offsets is not None:
        more.append(bags.offsets.astype(np.int32))
        more += _members(bags, bags.offsets) if bags.mode == MAX else []
        more += [] if bags.weights is None else [bags.weights.copy()]
    found = rows_on_device(tables, bags, device, *more)
    if bags.offsets is None:
        results = [found.rows.index_select(0, found.places).view(shape)]
    elif bags.mode == MAX:
        results = [_by_sample(each, shape) for each in _maxima(found)]
    else:
        results = [_by_sample(_sums(bags, found), shape)]
    if trains:
        leave_for_backward(tables, bags, found)
    return [*results, found.rows, found.places] if with_rows else results


def _sums(bags: Bags, found: DeviceRows) -> torch.Tensor:
    _, rows, places, (offsets, *weights) = found
    if not bags.size:
        return rows.new_zeros(len(offsets) - 1, rows.shape[1])
    factors = weights[0] if weights else None
    pooled = F.embedding_bag(
        places, rows, offsets, mode="sum", per_sample_weights=factors, include_last_offset=True
    )
    if bags.mode != SUM:
        pooled /= divisors(bags, Placed(places, offsets), len(rows) - 1)
    return pooled


def _members(bags: Bags, offsets: Words) -> list[np.ndarray]:
    """For each id that is no padding: its place among the ids, its bag, and its place in that."""
    is_member = (
        np.ones(bags.size, np.bool_) if bags.padding_id is None else bags.ids != bags.padding_id
    )
    members = np.flatnonzero(is_member)
    bag_of = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))[members]
    return [members, bag_of, (members - offsets[bag_of]).astype(np.int32)]


def _by_sample(by_feature: torch.Tensor, shape: tuple[int, int, int]) -> torch.Tensor:
    return by_feature.view(shape[1], shape[0], shape[2]).transpose(0, 1).contiguous()


def _maxima(found: DeviceRows) -> tuple[torch.Tensor, torch.Tensor]:
    """Each bag's maxima, and the first place in the bag that has each."""
    _, rows, places, (offsets, chosen, bag, place) = found
    count = len(offsets) - 1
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
