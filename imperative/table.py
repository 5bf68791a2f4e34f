"""`Table`: rows keyed by 64-bit ids."""

import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ..core.checks import check_float, check_int
from ..core.dispatch import apply
from ..core.errors import CheckpointError, InvalidArgumentError, PeerLostError
from ..core.limits import MAX_IDS_PER_CALL
from ..core.process.locks import fork_safe_lock, locked
from ..core.torch_private.compiler import hidden_from_compile
from ..ops import TableContains, TableErase, TableLookup, TablePut, TableUpdate
from ..ops.support.gpu.cache import cache_stats
from ..ops.support.tensors import expect
from ..ops.table.contents import TableItems, TableLoadState, TableScan, TableState
from ..ops.table.retention import TableLives, TableLoadLives, TableRecord, TableShrink
from ..ops.table.retrieval import (
    TableCounts,
    TableLogProbabilities,
    TableSample,
    TableSetCounts,
    TableTopK,
)
from ..store.embedded import EmbeddedTable, as_embedded, embedded_copy
from ..store.handles import TableHandle, TableReference
from ..store.options import OptimizerSettings, TableOptions, check_shrink, parse_options
from .conversion import Data, as_counts, as_floats, as_ids, as_int, as_lists
from .tracing.context import refuse_in_trace

_PICKLE_VERSION = 1

# One `Table` for each table, so that copying and pickling keep what is shared shared.
_tables: "weakref.WeakValueDictionary[TableHandle, Table]" = weakref.WeakValueDictionary()
_tables_lock = fork_safe_lock()


class Table:
    """Rows keyed by 64-bit ids. Get one from `Store.create_table` or from a module's `.table`.

    Ids are integer tensors, arrays or lists, of any shape. Threads may share a table. Any method
    raises `InvalidArgumentError` for a wrong dtype or shape or a dropped table, `OutOfMemoryError`
    when memory is short, and `PeerLostError` when a server is lost.

    Example:
        >>> table = sl.Store().create_table("users", 2, init="zeros", lr=0.5)
        >>> table.update([7, 7, -1], torch.ones(3, 2))
        >>> table.lookup([7, 8])
        tensor([[-1., -1.],
                [ 0.,  0.]])
        >>> len(table)
        2
    """

    _handle: TableHandle
    _reference: TableReference
    # Of a deep copy, until the program itself writes to it: see `nn/copies.py`.
    _original: "weakref.ref[Table] | None" = None
    _before_reading: "weakref.WeakMethod[Any] | None" = None

    def __init__(self, *arguments: object, **options: object) -> None:
        raise InvalidArgumentError("make a table with Store().create_table(name, dim)")

    @property
    def name(self) -> str:
        """Its name in its store, or for a module's own table a label."""
        return self._handle.name

    @property
    def dim(self) -> int:
        """The number of values in a row."""
        return self._handle.dim

    @property
    def seed(self) -> int:
        """With an id, this decides the row's initial value.

        A table on servers asks them, since another client's load may have changed it.
        """
        return self._handle.backend.read_options().seed

    def lookup(self, ids: Data) -> torch.Tensor:
        """Read rows. An id with no row reads its initial value, and gets no row.

        Args:
            ids: Of any shape.

        Returns:
            float32 `[*ids.shape, dim]`, on the ids' device.
        """
        rows: torch.Tensor = apply(TableLookup(self._reference), as_ids(ids))[0]
        return rows

    def contains(self, ids: Data) -> torch.Tensor:
        """Tell which ids have a row.

        Args:
            ids: Of any shape.

        Returns:
            A bool tensor of that shape.
        """
        found: torch.Tensor = apply(TableContains(self._reference), as_ids(ids))[0]
        return found

    @torch.no_grad()
    def update(self, ids: Data, grads: Data, lr: float | None = None) -> None:
        """Sum the gradients of equal ids, then run the table's optimizer once on each row.

        Args:
            ids: Of any shape.
            grads: `[*ids.shape, dim]`.
            lr: The learning rate; by default the table's own.

        Raises:
            CommitError: A sum is NaN or infinite. No row has changed.
        """
        op = TableUpdate(self._reference, None if lr is None else check_float("lr", lr))
        apply(op, as_ids(ids), self._as_rows(grads, "grads"))
        self._forget_original()

    @torch.no_grad()
    def put(self, ids: Data, rows: Data, *, pin: bool = False, keep_state: bool = False) -> None:
        """Set rows, admitted or not, and reset their optimizer state.

        Args:
            ids: Of any shape. Of equal ids the last holds.
            rows: `[*ids.shape, dim]`.
            pin: Never evict or shrink away these rows, until they are put without it.
            keep_state: Leave the optimizer's state of the rows that exist.

        Raises:
            InvalidArgumentError: A value is NaN or infinite. No row has changed.
        """
        op = TablePut(self._reference, bool(pin), bool(keep_state))
        apply(op, as_ids(ids), self._as_rows(rows, "rows"))
        self._forget_original()

    @torch.no_grad()
    def record(self, ids: Data, shows: Data, clicks: Data) -> None:
        """Add to the counts that `shrink` goes by.

        Args:
            ids: An id with no row is passed over, so record after the step that may create it.
            shows, clicks: One number for each id, or one for all.

        Raises:
            InvalidArgumentError: A count is negative or not finite.
        """
        counts = (as_counts(shows, "shows"), as_counts(clicks, "clicks"))
        apply(TableRecord(self._reference), as_ids(ids), *counts)

    def shrink(
        self,
        *,
        decay: float = 1.0,
        min_score: float | None = None,
        max_idle_steps: int | None = None,
    ) -> int:
        """Decay the counts, and drop the rows that fail either test.

        Args:
            decay: Multiplies every row's shows and clicks, from 0 to 1.
            min_score: The lowest `0.1 * (shows - clicks) + clicks` that stays.
            max_idle_steps: The most steps since a row was last updated or put.

        Returns:
            The number of rows dropped.

        Raises:
            InvalidArgumentError: `min_score` is given, and nothing was ever recorded.
        """
        op = TableShrink(self._reference, **check_shrink(decay, min_score, max_idle_steps))
        dropped: int = as_int(apply(op)[0])
        return dropped

    def erase(self, ids: Data) -> int:
        """Remove rows, so that their ids read initial values again.

        Args:
            ids: Of any shape.

        Returns:
            The number of rows removed.
        """
        (count,) = apply(TableErase(self._reference), as_ids(ids))
        erased: int = as_int(count)
        return erased

    def counts(self, ids: Data) -> torch.Tensor:
        """Tell how often ids have come in the steps that were applied, on all ranks together.

        Args:
            ids: Of any shape.

        Returns:
            int64 of that shape; 0 for an id with no row.

        Raises:
            InvalidArgumentError: The table was made without `count=True`.
        """
        counts: torch.Tensor = apply(TableCounts(self._reference), as_ids(ids))[0]
        return counts

    def sample(
        self, n: int, *, power: float = 0.75, generator: torch.Generator | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Draw ids with replacement, in proportion to their present count to a power.

        Equal seeds draw equal ids from equal tables, at any number of shards.

        Args:
            n: How many.
            power: 0 is uniform over the rows, and needs no counts.
            generator: By default torch's own for the CPU. The results are on its device. With
                one, `torch.compile` must break its graph.

        Returns:
            The ids, and the logarithm of each one's probability in a single draw.

        Raises:
            InvalidArgumentError: The table has no rows, or `power` is above 0 and it has no counts.

        Example:
            >>> items = sl.Store().create_table("items", 2, count=True)
            >>> items.update([7, 7], torch.ones(2, 2))
            >>> items.sample(2)
            (tensor([7, 7]), tensor([0., 0.]))
        """
        power = check_float("power", power)
        n = n if isinstance(n, torch.SymInt) else check_int("n", n, 0, MAX_IDS_PER_CALL)
        if generator is None and torch.compiler.is_dynamo_compiling():
            # Not `rand`, to which Inductor gives 24 bits: too few to reach each of millions of ids.
            fractions = torch.randint(2**53, (n,), device="cpu").double() / 2**53
            ids, logarithms = torch.ops.sparseloom.table_sample(self._handle.key, fractions, power)
            return ids, logarithms
        if generator is None:
            fractions = torch.rand(n, dtype=torch.float64, device="cpu")
        else:
            fractions = _generator_needs_a_graph_break(n, generator)
        ids, logarithms = apply(TableSample(self._reference, power), fractions)
        return ids, logarithms

    def log_probabilities(self, ids: Data, *, power: float = 0.75) -> torch.Tensor:
        """Give what `sample` would give beside these ids.

        Args:
            ids: Of any shape.
            power: As for `sample`.

        Returns:
            float32 of that shape; -inf for an id that cannot be drawn.

        Raises:
            InvalidArgumentError: `power` is above 0, and the table does not count.
        """
        power, ids = check_float("power", power), as_ids(ids)
        found: torch.Tensor = (
            torch.ops.sparseloom.table_log_probabilities(self._handle.key, ids, power)
            if torch.compiler.is_dynamo_compiling()
            else apply(TableLogProbabilities(self._reference, power), ids)[0]
        )
        return found

    def topk(
        self, queries: Data, k: int, *, metric: str = "dot", exclude: Data = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Find the rows that score best with each query, exactly. Ties go to the lower id.

        Args:
            queries: `[queries, dim]`. They get no gradient.
            k: How many for each.
            metric: dot or cosine, highest first; or l2, the Euclidean distance, lowest first.
            exclude: Ids to leave out for each query: `[queries, length]`, padded with any id that
                has no row; a jagged nested tensor; `(values, offsets)`; or a list of lists.

        Returns:
            The scores and the ids, each `[queries, k]`.

        Raises:
            InvalidArgumentError: A query is not finite, or has fewer than `k` rows to choose from.

        Example:
            >>> items = sl.Store().create_table("items", 1)
            >>> items.put([5, 6, 7], [[1.0], [3.0], [2.0]])
            >>> items.topk([[1.0]], 2, exclude=[[6]])
            (tensor([[2., 1.]]), tensor([[7, 5]]))
        """
        op, queries = TableTopK(self._reference, k, metric), as_floats(queries, "queries")
        expect("queries", queries, torch.float32, ("queries", self.dim))
        if exclude is None:
            exclude = torch.empty(queries.shape[0], 0, dtype=torch.int64, device="cpu")
        scores, ids = apply(op, queries.detach(), *as_lists(exclude, "exclude", queries.shape[0]))
        return scores, ids

    def items(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Copy the whole table.

        Returns:
            All ids, sorted as signed int64, and their float32 rows.
        """
        self._bring_up_to_date()
        ids, rows = apply(TableItems(self._reference))
        return ids, rows

    def chunks(self, size: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Stream the table, which may change meanwhile. A row that stays comes exactly once.

        Args:
            size: The most rows in one chunk.

        Returns:
            An iterator of `(ids, rows)`, in any order.
        """
        self._bring_up_to_date()
        return _scan(TableScan(self._reference, check_int("size", size, 1, 2**63 - 1)))

    def stats(self) -> dict[str, Any]:
        """Describe the table.

        Returns:
            `rows`, `dim`, `bytes` (rows, state and index), `optimizer`, and `steps` taken.
            `absent_ids` counts the distinct ids that each step found without a row, `admissions`
            those that then got one, and `evictions` the rows that `max_rows` pushed out. Lookups
            and loads change none of these three. With `cache_rows` also `cache`, which has the
            `hit_rate` in this process and its counts.
        """
        refuse_in_trace("reading a table's statistics")
        table = self._handle.settled()
        return table.stats() | ({"cache": cache_stats(self._handle)} if table.cache_rows else {})

    def __len__(self) -> int:
        refuse_in_trace("counting a table's rows")
        self._bring_up_to_date()
        return len(self._handle.settled())

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        try:
            stats = self.stats()
        except (InvalidArgumentError, PeerLostError) as error:
            state = "lost" if isinstance(error, PeerLostError) else "dropped"
            return f"Table({self.name!r}, dim={self.dim}, {state})"
        details = f"rows={stats['rows']}, optimizer={stats['optimizer']!r}"
        return f"Table({self.name!r}, dim={self.dim}, {details})"

    def __copy__(self) -> "Table":
        return self

    def __deepcopy__(self, memo: Any) -> "Table":
        refuse_in_trace("copying a table")
        self._bring_up_to_date()
        copy = embedded_copy(self._handle.settled(), as_new=True)
        table = table_for(TableHandle(copy, is_private=True))
        table._original = weakref.ref(self)
        return table

    def __getstate__(self) -> dict[str, Any]:
        self._bring_up_to_date()
        table = as_embedded(self._handle.settled())
        own = TableReference(TableHandle(table))
        with locked([table]):
            items = apply(TableItems(own))
            counts = {"counts": apply(TableCounts(own), items[0])[0]} if table.is_counted else {}
            return counts | {
                "version": _PICKLE_VERSION,
                "name": self.name,
                "options": table.options.as_dict(),
                "optimizer": (table.optimizer.name, table.optimizer.lr, table.optimizer.options),
                "items": items,
                "state": apply(TableState(own)),
                "lives": apply(TableLives(own)),
            }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.get("version") != _PICKLE_VERSION:
            raise CheckpointError(
                f"this table was pickled in version {state.get('version')!r}, and this release "
                f"reads version {_PICKLE_VERSION}; upgrade sparseloom"
            )
        options = TableOptions(**state["options"]), OptimizerSettings(*state["optimizer"])
        self._bind(TableHandle(EmbeddedTable(state["name"], *options), is_private=True))
        # Pinned at first, so that none is evicted before its own record is back.
        self.put(*state["items"], pin=len(state["lives"][0]) > 0)
        apply(TableLoadState(self._reference), *state["state"])
        apply(TableLoadLives(self._reference), *state["lives"])
        if "counts" in state:
            apply(TableSetCounts(self._reference), state["items"][0], state["counts"])

    def _bind(self, handle: TableHandle) -> None:
        self._handle, self._reference = handle, TableReference(handle)
        _tables[handle] = self

    def _bring_up_to_date(self) -> None:
        """Not for a lookup, with which a program may be averaging the rows itself."""
        if self._before_reading is not None and (check := self._before_reading()):
            check()

    def _forget_original(self) -> None:
        if self._original is not None:
            self._original = None

    def _as_rows(self, data: Data, name: str) -> torch.Tensor:
        if isinstance(data, list) and not data:
            return torch.empty(0, self.dim, dtype=torch.float32)
        return as_floats(data, name)


def _scan(op: TableScan) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    position = torch.tensor(0, device="cpu")
    while True:
        ids, rows, position = apply(op, position)
        if len(ids) == 0:
            return
        yield ids, rows


def reference_to(table: "str | Table") -> str:
    return table._reference if isinstance(table, Table) else table


def references(tables: Iterable[Table]) -> tuple[str, ...]:
    return tuple([table._reference for table in tables])


def table_for(handle: TableHandle) -> Table:
    with _tables_lock:
        table = _tables.get(handle)
        if table is None:
            table = Table.__new__(Table)
            table._bind(handle)
        return table


def draw_seed() -> int:
    return int(torch.randint(-(2**63), 2**63 - 1, (), device="cpu"))


@hidden_from_compile
def _generator_needs_a_graph_break(n: Any, generator: torch.Generator) -> torch.Tensor:
    """Draws n numbers below 1. With `fullgraph=True`, torch's error shows this function's name."""
    return torch.rand(n, dtype=torch.float64, device=generator.device, generator=generator)


def private_table(name: str, dim: int, **options: Any) -> Table:
    """A table in no store, which lasts as long as something holds it."""
    if options.get("seed") is None:
        options["seed"] = draw_seed()
    return table_for(
        TableHandle(EmbeddedTable(name, *parse_options(dim, **options)), is_private=True)
    )
