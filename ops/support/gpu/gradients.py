"""Sums a lookup's gradient on the device, and starts the distinct rows' sums on their way down.

Equal ids are brought together by a stable sort, and each run is added up in order. Atomics, which
torch's own backward passes may use, would give other bits on each run.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from ....core.device.transfers import Download, Upload
from ....core.profiling import profiled
from ....store.arrivals import Arrival, announce
from ....store.bags import Bags, sharing_of
from ....store.distinct_ids import MOST_KEPT_IDS, DistinctIds
from ....store.kernels.bags import MAX, SQRTN, SUM
from ....store.table_set import TableSet
from .rows import DeviceRows, places_in

# One thread of the device adds up a run. Among more terms than this, long runs are cut up.
_FEW_TERMS, _TERMS_PER_PIECE = 8192, 256
# Max pooling sorts a key for each value, which takes some 60 bytes.
_MOST_KEYS = 1 << 20


class Placed(NamedTuple):
    """What a lookup leaves on the device for its backward pass."""

    places: torch.Tensor
    offsets: torch.Tensor | None


def leave_for_backward(tables: TableSet, bags: Bags, found: DeviceRows) -> None:
    if bags.size <= MOST_KEPT_IDS:
        found.distinct.on_device = Placed(
            found.places, None if bags.offsets is None else found.more[0]
        )
        tables.handles[0].buffer.expected.add(found.distinct)


def divisors(bags: Bags, placed: Placed, padding: int) -> torch.Tensor:
    """What each bag's sum is divided by, as a column. `padding` is the place of padding."""
    assert placed.offsets is not None
    ends = placed.offsets
    if bags.padding_id is not None:
        ends = F.pad((placed.places != padding).cumsum(0), (1, 0)).index_select(0, ends)
    members = ends.diff().clamp_(min=1).float()
    return (members.sqrt_() if bags.mode == SQRTN else members)[:, None]


@profiled("sum gradients")
def record_on_device(
    tables: TableSet, bags: Bags, grad: torch.Tensor, winners: torch.Tensor | None
) -> None:
    """`grad` and `winners` are [batch, features, dim]."""
    sharing, device = sharing_of(tables.handles), grad.device
    distinct = tables.handles[0].buffer.expected.take(bags, sharing) or DistinctIds(bags, sharing)
    placed, distinct.on_device = distinct.on_device, None
    if placed is None or placed.places.device != device:
        with Upload(device) as upload:
            offsets = [] if bags.offsets is None else [bags.offsets.astype(np.int32)]
            places, *more = upload.send(places_in(upload, distinct, bags), *offsets)
        placed = Placed(places, more[0] if more else None)
    starts, occurrences = distinct.starts(), None
    count = starts[-1]
    if any(handle.buffer.is_counted for handle in tables.distinct):
        occurrences = np.bincount(distinct.places(bags), minlength=count)
    if count:
        sums = _sums(bags, placed, count + 1, grad.detach(), winners)
        sums[count].fill_(torch.linalg.vector_norm(sums[:count]))
    else:
        sums = grad.new_zeros(1, grad.shape[2])
    download = Download(device)
    arrival = Arrival(distinct, starts, download.start_lasting(sums), occurrences, download.wait)
    with tables.locks.held():
        announce(arrival, tables.distinct)


def _sums(
    bags: Bags, placed: Placed, rows: int, grad: torch.Tensor, winners: torch.Tensor | None
) -> torch.Tensor:
    """The last row is that of padding."""
    (places, offsets), dim = placed, grad.shape[2]
    if offsets is None:
        keys, order = places.sort(stable=True)
        return _sum_runs(keys, rows, order, grad.reshape(-1, dim))
    by_bag = grad.transpose(0, 1).reshape(-1, dim)
    if bags.mode == MAX:
        assert winners is not None
        return _sums_of_maxima(
            places, offsets, rows, by_bag, winners.transpose(0, 1).reshape(-1, dim)
        )
    if bags.mode != SUM:
        by_bag = by_bag * divisors(bags, placed, rows - 1).reciprocal_()
    keys, order = places.sort(stable=True)
    weights = None
    if bags.weights is not None:
        with Upload(grad.device) as upload:
            weights = upload.send(bags.weights.copy())[0].index_select(0, order)
    return _sum_runs(
        keys, rows, torch.searchsorted(offsets[1:], order, right=True), by_bag, weights
    )


def _sums_of_maxima(
    places: torch.Tensor,
    offsets: torch.Tensor,
    rows: int,
    grad: torch.Tensor,
    winners: torch.Tensor,
) -> torch.Tensor:
    """Each value of a bag's gradient goes to one value of one row, or for an empty bag nowhere."""
    sums, width = grad.new_empty(rows, grad.shape[1]), max(_MOST_KEYS // max(rows, len(grad)), 1)
    for own, *columns in zip(
        *(each.split(width, 1) for each in (sums, grad, winners)), strict=True
    ):
        own.copy_(_sum_columns(places, offsets, rows, *columns))
    return sums


def _sum_columns(
    places: torch.Tensor,
    offsets: torch.Tensor,
    rows: int,
    grad: torch.Tensor,
    winners: torch.Tensor,
) -> torch.Tensor:
    dim, chosen = grad.shape[1], offsets[:-1, None].long() + winners
    has_winner = (winners >= 0) & (chosen < offsets[1:, None])
    targets = places.take(chosen.where(has_winner, 0)).long().where(has_winner, rows - 1)
    keys, order = (
        (targets * dim + torch.arange(dim, device=grad.device)).reshape(-1).sort(stable=True)
    )
    return _sum_runs(keys, rows * dim, order, grad.reshape(-1, 1)).view(rows, dim)


def _sum_runs(
    keys: torch.Tensor,
    count: int,
    terms: torch.Tensor,
    values: torch.Tensor,
    weights: torch.Tensor | None = None,
) -> torch.Tensor:
    """For each key below `count`, the sum of the rows of `values` that its `terms` name."""
    device, numbers = keys.device, torch.arange(count, dtype=keys.dtype, device=keys.device)
    starts = torch.searchsorted(keys, numbers)
    if len(keys) <= _FEW_TERMS:
        return F.embedding_bag(terms, values, starts, mode="sum", per_sample_weights=weights)
    cuts = torch.arange(0, len(keys), _TERMS_PER_PIECE, device=device)
    pieces = torch.cat([starts, cuts]).sort().values
    sums = F.embedding_bag(terms, values, pieces, mode="sum", per_sample_weights=weights)
    # Before a run's first piece come those of the earlier runs, and one for each earlier cut.
    firsts = torch.searchsorted(cuts, starts).add_(numbers)
    return F.embedding_bag(torch.arange(len(pieces), device=device), sums, firsts, mode="sum")
