"""`Embedding` and `EmbeddingBag`: modules over one table."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import torch

from ...core.errors import InvalidArgumentError
from ...ops.support.tensors import expect
from ..conversion import (
    Data,
    as_floats,
    as_ids,
    as_nested,
    as_weights,
    even_offsets,
    is_nested,
    unnested,
)
from ..table import Table, private_table
from .table_module import OneDimModule


class OneTableModule(OneDimModule):
    def __init__(
        self,
        dim: int,
        mode: str,
        table: Table | str | None,
        padding_id: int | None,
        device: Any,
        table_options: dict[str, Any],
    ) -> None:
        super().__init__(dim, mode, padding_id, device)
        self._made = {"": table_options.get("seed") is None} if table is None else {}
        if table is None:
            self.table = private_table(type(self).__name__, dim, **table_options)
        elif table_options:
            raise InvalidArgumentError(
                f"{', '.join(table_options)} cannot be set for a table that exists; "
                "give them to create_table()"
            )
        else:
            self.table = self._existing(table)

    @classmethod
    def from_pretrained(
        cls, weights: Data, ids: Data | None = None, freeze: bool = True, **options: Any
    ) -> Self:
        """Make a module whose table holds given rows.

        Args:
            weights: `[n, dim]`.
            ids: Their ids; by default 0 to n - 1.
            freeze: Do not train them.
            **options: The constructor's other arguments.

        Returns:
            The module.

        Raises:
            InvalidArgumentError: A shape is wrong, or a weight is not finite.
        """
        weights = as_floats(weights, "weights")
        expect("weights", weights, torch.float32, ("n", "dim"))
        module = cls(weights.shape[1], **options)
        module.table.put(torch.arange(len(weights)) if ids is None else ids, weights)
        module._made = {}  # so that resetting a whole model keeps them
        return module.requires_grad_(not freeze)

    def _tables_by_prefix(self) -> Mapping[str, Table]:
        return {"": self.table}

    def _tables_of(self, features: Iterable[Any]) -> tuple[Table, ...]:
        return (self.table,)

    def _arguments_in(self, given: Any) -> Sequence[Any]:
        """Several come as a tuple, or as a list that a DataLoader has made of one."""
        are_several = isinstance(given, tuple | list) and given and torch.is_tensor(given[0])
        return given if are_several and given[0].ndim else (given,)

    def _ids_in(self, given: Any) -> Iterable[tuple[Table, torch.Tensor]]:
        given = self._arguments_in(given)[0]
        return [(self.table, as_ids(unnested(given)[0] if is_nested(given) else given))]


class Embedding(OneTableModule):
    """Maps ids to rows, with no vocabulary to size. A sparse optimizer trains it.

    Args:
        dim: The number of values in a row.
        table: A `Table`, or a name in the current store. By default it owns a new one.
        padding_id: An id that reads zeros and is never updated.
        device: Where the output goes, as after `to(device)`. The rows stay in host memory.
        **table_options: For a new table, those of `Store.create_table`.

    Raises:
        InvalidArgumentError: An option is wrong, or `table` has another dim.

    Example:
        >>> users = sl.Embedding(16)
        >>> users(torch.tensor([[3, 2**62]])).shape
        torch.Size([1, 2, 16])
    """

    def __init__(
        self,
        dim: int,
        *,
        table: Table | str | None = None,
        padding_id: int | None = None,
        device: Any = None,
        **table_options: Any,
    ) -> None:
        super().__init__(dim, "sum", table, padding_id, device, table_options)

    def forward(self, ids: Data) -> torch.Tensor:
        """Look ids up.

        Args:
            ids: Integers of any shape, or a nested tensor of them.

        Returns:
            `[*ids.shape, dim]`, nested if they are.
        """
        if is_nested(ids):
            values, offsets = unnested(ids)
            return as_nested(self._rows(as_ids(values)), offsets, ids)
        return self._rows(as_ids(ids))

    def _rows(self, ids: torch.Tensor) -> torch.Tensor:
        return self._pool((), "sum", self.padding_id, ids.reshape(-1, 1)).view(*ids.shape, self.dim)

    def extra_repr(self) -> str:
        return self._describe()


class EmbeddingBag(OneTableModule):
    """Pools bags of ids, as `torch.nn.EmbeddingBag` does. An empty bag gives zeros.

    Args:
        dim, table, device, **table_options: As for `Embedding`.
        mode: sum, mean, max or sqrtn (the sum over the root of the count).
        padding_id: An id that does not count.
        include_last_offset: `offsets` also has the end of the last bag.

    Raises:
        InvalidArgumentError: As for `Embedding`.

    Example:
        >>> history = sl.EmbeddingBag(8, mode="sum")
        >>> history(torch.tensor([5, 6, 7]), offsets=torch.tensor([0, 1])).shape
        torch.Size([2, 8])
    """

    def __init__(
        self,
        dim: int,
        *,
        mode: str = "mean",
        table: Table | str | None = None,
        padding_id: int | None = None,
        include_last_offset: bool = False,
        device: Any = None,
        **table_options: Any,
    ) -> None:
        super().__init__(dim, mode, table, padding_id, device, table_options)
        self.include_last_offset = include_last_offset

    def forward(
        self, ids: Data, offsets: Data | None = None, per_sample_weights: Data | None = None
    ) -> torch.Tensor:
        """Pool each bag.

        Args:
            ids: `[bags, length]`, a nested tensor, or `[n]` with `offsets`.
            offsets: Where each bag starts.
            per_sample_weights: A factor for each id, with `mode="sum"`.

        Returns:
            `[bags, dim]`.

        Raises:
            InvalidArgumentError: A shape is wrong, or the offsets do not rise from 0.
        """
        has_last_offset = self.include_last_offset
        if is_nested(ids):
            if offsets is not None:
                raise InvalidArgumentError("a nested tensor has its own offsets; pass no others")
            (ids, offsets), has_last_offset = unnested(ids), True
            if is_nested(per_sample_weights):
                per_sample_weights, own = unnested(per_sample_weights)
                if own is not offsets and not own.equal(offsets):
                    raise InvalidArgumentError(
                        "per_sample_weights must have the offsets of the ids"
                    )
        ids = as_ids(ids)
        if offsets is None:
            expect("ids without offsets", ids, torch.int64, ("bags", "length"))
            offsets = even_offsets(ids)
        else:
            offsets = as_ids(offsets, "offsets")
            expect("ids with offsets", ids, torch.int64, ("n",))
            expect("offsets", offsets, torch.int64, ("bags",))
            if not has_last_offset:
                offsets = torch.cat([offsets, offsets.new_full((1,), ids.shape[0])])
        bags = [ids.flatten(), offsets]
        if per_sample_weights is not None:
            weights = as_weights(per_sample_weights, "per_sample_weights")
            expect("per_sample_weights", weights, torch.float32, ids.shape)
            bags.append(weights.flatten())
        return self._pool((), self.mode, self.padding_id, *bags).squeeze(1)

    def extra_repr(self) -> str:
        return self._describe(f"mode={self.mode!r}")
