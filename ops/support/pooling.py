"""Where a lookup pools its rows: on the host, or on the GPU that the result is for."""

from collections.abc import Sequence

import torch

from ...core.device.driver import is_staged
from ...store.bags import Bags
from ...store.distinct_ids import Expected
from ...store.handles import TableHandle
from ...store.lookups import lookup, pool, pool_distinct_rows, pool_together
from ...store.table_set import TableSet
from .gpu.gradients import record_on_device
from .gpu.pooling import pool_on_device
from .tensors import check_has_data, to_array, to_ids, to_tensor

# A tensor on the result's device, each feature's table, the bags, and whether a gradient follows.
PoolRequest = tuple[torch.Tensor, TableSet, Bags, bool]


def pools_on_gpu(beside: torch.Tensor) -> bool:
    return not beside.is_cpu and is_staged(beside.device)


def _expected(tables: TableSet, trains: bool) -> Expected | None:
    return tables.handles[0].buffer.expected if trains else None


def pool_beside(
    beside: torch.Tensor,
    tables: TableSet,
    bags: Bags,
    with_rows: bool = False,
    trains: bool = False,
) -> list[torch.Tensor]:
    """[batch, features, dim], then max pooling's winners. `with_rows` adds the distinct rows, and
    each id's place among them. `trains` says that a gradient will follow."""
    if pools_on_gpu(beside):
        return pool_on_device(tables, bags, beside.device, with_rows, trains)
    readers = tables.readers()
    expected = _expected(tables, trains)
    arrays = pool_distinct_rows(readers, bags) if with_rows else pool(readers, bags, expected)
    return [to_tensor(array, beside) for array in arrays if array is not None]


def pool_each(requests: Sequence[PoolRequest]) -> list[torch.Tensor]:
    """The pooled rows of several lookups. On the host they share their requests to servers."""
    if all(pools_on_gpu(beside) for beside, *_ in requests):
        return [pool_beside(*each[:3], trains=each[3])[0] for each in requests]
    arrays = pool_together(
        [
            (tables.readers(), bags, _expected(tables, trains))
            for _, tables, bags, trains in requests
        ]
    )
    return [
        to_tensor(array, request[0]) for (array, _), request in zip(arrays, requests, strict=True)
    ]


def pool_by_feature(
    beside: torch.Tensor,
    requests: Sequence[tuple[TableSet, Bags, Sequence[Sequence[int]]]],
    trains: bool,
) -> list[list[list[torch.Tensor]]]:
    """For each feature of each request, its rows in the given shape, and then any winners."""
    if pools_on_gpu(beside):
        return [
            [[each[n].view(shape) for each in whole] for n, shape in enumerate(shapes)]
            for tables, bags, shapes in requests
            for whole in [list(map(_by_feature, pool_beside(beside, tables, bags, trains=trains)))]
        ]
    asked = [(tables.readers(), bags, _expected(tables, trains)) for tables, bags, _ in requests]
    return [
        [
            [to_tensor(each[n].reshape(shape), beside) for each in whole if each is not None]
            for n, shape in enumerate(shapes)
        ]
        for whole, (_, _, shapes) in zip(pool_together(asked, True), requests, strict=True)
    ]


def _by_feature(pooled: torch.Tensor) -> list[torch.Tensor]:
    """Copies, which autograd lets a model change in place."""
    return torch.unbind_copy(pooled, 1)  # type: ignore[func-returns-value,return-value]


def record_gradient(
    tables: TableSet, bags: Bags, grad: torch.Tensor, winners: torch.Tensor | None = None
) -> None:
    """Adds a [batch, features, dim] gradient to the tables'."""
    if pools_on_gpu(grad):
        check_has_data(grad)
        record_on_device(
            tables, bags, grad, winners if winners is None else winners.to(grad.device)
        )
        return
    best = None if winners is None else to_array(winners)
    with tables.locks.held():
        tables.gradients.add(bags, to_array(grad, contiguous=False), best)


def lookup_beside(handle: TableHandle, ids: torch.Tensor) -> torch.Tensor:
    """Each id's row, on the ids' device."""
    if pools_on_gpu(ids):
        return pool_beside(ids, TableSet([handle]), Bags(to_ids(ids)))[0].view(
            *ids.shape, handle.dim
        )
    return to_tensor(lookup(handle.settled(), to_ids(ids)), ids)
