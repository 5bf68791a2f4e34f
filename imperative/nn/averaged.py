"""`AveragedModel`: a running average of a model's weights, its rows included."""

import copy
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.optim import swa_utils

from ...core.dispatch import apply
from ...core.errors import InvalidArgumentError
from ...ops.table.retrieval import TableSetCounts
from ...store.embedded import EmbeddedTable
from ...store.handles import TableHandle
from ...store.options import OptimizerSettings
from ..distributed.shared_tables import change_together
from ..table import Table, table_for
from ..tracing.context import refuse_in_trace
from .state_dicts import empty_table
from .table_module import TableModule, tables_in

_CHUNK_FLOATS = 1 << 22


class AveragedModel(swa_utils.AveragedModel):
    """torch's `AveragedModel`, for a model with tables.

    Each row is averaged as a row of `nn.Embedding` would be, in float32. That takes a second copy
    of the rows, on each rank, and every update reads the whole tables.

    Args:
        model, device, avg_fn, multi_avg_fn, use_buffers: As in torch.
        average_rows: If False, use the model's own tables with their latest rows, at no cost.

    Example:
        >>> model = sl.Embedding(1)
        >>> averaged = sl.AveragedModel(model)
        >>> for value in (1.0, 3.0):
        ...     model.table.put([7], [[value]])
        ...     averaged.update_parameters(model)
        >>> averaged([7]).item()
        2.0
    """

    def __init__(
        self,
        model: torch.nn.Module,
        device: Any = None,
        avg_fn: Callable[..., torch.Tensor] | None = None,
        multi_avg_fn: Callable[..., None] | None = None,
        use_buffers: bool = False,
        *,
        average_rows: bool = True,
    ) -> None:
        tables = {each: _new_average(each) if average_rows else each for each in tables_in(model)}
        copied = copy.deepcopy(model, {id(table): own for table, own in tables.items()})
        # torch would copy the tables once more.
        super().__init__(torch.nn.Module(), device, avg_fn, multi_avg_fn, use_buffers)
        self.averages_rows = bool(average_rows)
        self.module = copied if device is None else copied.to(device)
        if average_rows:
            for each in self.module.modules():
                if isinstance(each, TableModule) and each._watch is not None:
                    each._watch.stop()
            for table, own in tables.items():
                _copy_rows(own, table)

    def update_parameters(self, model: torch.nn.Module) -> None:
        """Take the model's present weights and rows into the average.

        Args:
            model: The one that this was made from, wrapped or not.

        Raises:
            InvalidArgumentError: It has other tables.
        """
        refuse_in_trace("averaging a model")
        ours, theirs = list(tables_in(self.module)), list(tables_in(model))
        if [table.dim for table in ours] != [table.dim for table in theirs]:
            raise InvalidArgumentError("this model's tables are not those that are being averaged")
        for own, table in zip(ours, theirs, strict=True):
            if own is not table:
                update = self._update_rows if self.averages_rows and self.n_averaged else _copy_rows
                change_together([own], functools.partial(update, own, table))
        super().update_parameters(model)

    @torch.no_grad()
    def _update_rows(self, own: Table, table: Table) -> None:
        count, size = self.n_averaged.cpu(), _chunk_rows(table)
        # A row that was evicted or erased starts again from its initial value, as in the model.
        for ids, _ in own.chunks(size):
            own.erase(ids[~table.contains(ids)])
        for ids, rows in table.chunks(size):
            averages = own.lookup(ids)
            if self.multi_avg_fn is not None:
                self.multi_avg_fn([averages], [rows], count)
            else:
                averages = (self.avg_fn or swa_utils.get_swa_avg_fn())(averages, rows, count)
            _put(own, table, ids, averages)


def _chunk_rows(table: Table) -> int:
    return max(_CHUNK_FLOATS // table.dim, 1)


def _new_average(table: Table) -> Table:
    """Without the limit on rows, which it follows anyway, and without an optimizer's state."""
    options = table._handle.settled().read_options()
    options = options.in_memory() if options.disk is True else options
    options = replace(options, dtype="float32", max_rows=None, evict="lru")
    average = EmbeddedTable(table.name, options, OptimizerSettings())
    return table_for(TableHandle(average, is_private=True))


def _copy_rows(own: Table, table: Table) -> None:
    empty_table(own, table.seed)  # which a job or a load may have changed
    for ids, rows in table.chunks(_chunk_rows(table)):
        _put(own, table, ids, rows)


def _put(own: Table, table: Table, ids: torch.Tensor, rows: torch.Tensor) -> None:
    """With the model's latest counts."""
    own.put(ids, rows)
    if own._handle.buffer.is_counted:
        apply(TableSetCounts(own._reference), ids, table.counts(ids))
