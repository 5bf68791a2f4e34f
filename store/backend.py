"""The interface of every kind of table, wherever its rows are.

Code outside a kind's own files goes through this interface only. A new kind implements it, and
joins the list in tests/store/test_conformance.py.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..core.native.arrays import Floats, Words
from .client.cluster import Cluster
from .contents import OptimizerState
from .gradients import GradientBuffer
from .local.updates import Writable
from .lookups import ReadableView, RowSource
from .options import OptimizerSettings, TableOptions
from .protocol.exchange import Shard


class ServedUpdate(NamedTuple):
    table: "TableBackend"
    gradient: GradientBuffer
    lr: float


class StepPlan:
    """The tables of a step with their gradients' buffers, sorted by who applies them.

    It serves for any number of steps, so it also has those without a recorded gradient.
    """

    def __init__(self) -> None:
        # One kernel call applies these in this process.
        self.local: list[tuple[Writable, GradientBuffer]] = []
        # Each store's servers get one commit.
        self.served: dict[Cluster, list[tuple[TableBackend, GradientBuffer]]] = {}


class TableBackend(ABC):
    """Any thread may call any method. Callers pass contiguous arrays of checked shapes.

    Reading an attribute never waits. A table that cannot be written raises from every method that
    would change it, and from `require_writable`.
    """

    name: str
    dim: int
    cache_rows: int
    is_counted: bool
    # As last seen: another client may have changed it since, which `stats` notices.
    optimizer: OptimizerSettings
    # Held by this process's writers, unless the table `is_served`.
    lock: "threading.RLock"
    # Supplies the rows for a lookup that cannot read them in place.
    source: RowSource
    # These answer the requests of commits, copies and retrieval, and know the table by its `uid`.
    shards: tuple[Shard, ...]
    uid: str
    # Servers hold the rows, so other processes can read and write them too.
    is_served = False
    # Some rows lie on disk, so only the holder of the writer's lock can read any.
    is_tiered = False
    # No request for it crosses a network.
    is_on_this_host = True

    @abstractmethod
    def read_options(self) -> TableOptions:
        """A load may have changed the seed."""

    @abstractmethod
    def stats(self) -> dict[str, Any]:
        """`rows`, `dim`, `bytes`, `optimizer` and `steps`."""

    def __len__(self) -> int:
        return int(self.stats()["rows"])

    @abstractmethod
    def readable_view(self) -> ReadableView | None:
        """None unless all rows lie in one piece of memory that this process can read."""

    def shard_views(self) -> list[ReadableView]:
        """One view for each shard, or none if some rows are out of reach."""
        view = None if self.is_tiered else self.readable_view()
        return [view] if view else []

    @abstractmethod
    def contains(self, ids: Words) -> NDArray[np.bool_]: ...

    @abstractmethod
    def items(self) -> tuple[Words, Floats]:
        """All ids, sorted, and their rows."""

    @abstractmethod
    def scan(self, start: int, size: int) -> tuple[Words, Floats, int]:
        """Up to `size` rows from position `start` on, and the position to go on from."""

    @abstractmethod
    def optimizer_state(self) -> OptimizerState: ...

    @abstractmethod
    def require_writable(self) -> None: ...

    @abstractmethod
    def add_to_step(self, plan: StepPlan, gradient: GradientBuffer) -> None:
        """Put the table into the plan, or raise. It changes no row yet."""

    @abstractmethod
    def update(
        self,
        ids: Words,
        gradients: Floats,
        lr: float | None = None,
        occurrences: Words | None = None,
    ) -> dict[str, float]:
        """Counts as a step even without ids. Returns the seconds that its phases took.

        Each id counts once, or as often as `occurrences` say.
        """

    def update_in_region(
        self, count: int, fill: Callable[[Words, Floats], None]
    ) -> dict[str, float] | None:
        """An update that `fill` writes into pinned memory. None if the table has no such room."""
        return None

    @abstractmethod
    def put(
        self, ids: Words, rows: Floats, pin: bool = False, keep_state: bool = False
    ) -> None: ...

    @abstractmethod
    def erase(self, ids: Words) -> int: ...

    @abstractmethod
    def record(self, ids: Words, counts: Floats) -> None:
        """Add [n, 2] shows and clicks."""

    @abstractmethod
    def shrink(self, decay: float, min_score: float | None, max_idle_steps: int | None) -> int: ...

    @abstractmethod
    def configure(self, optimizer: OptimizerSettings, reset_state: bool = False) -> None: ...

    @abstractmethod
    def check_configurable(self, optimizer: str) -> None:
        """Raise if `configure` would refuse this optimizer without `reset_state`."""

    @abstractmethod
    def replace(self, ids: Words, rows: Floats, seed: int) -> None:
        """Load a model's state dict: keep exactly these rows, with all else that they have."""

    @abstractmethod
    def load_optimizer_state(self, state: OptimizerState) -> None:
        """Load an optimizer's state dict: other rows get fresh state, and an absent id a row."""

    @abstractmethod
    def seen_epochs(self) -> Sequence[int]:
        """For each shard, how many loads it had had when this process last read from it.

        A shard refuses gradients from before its latest load.
        """

    @abstractmethod
    def accept_load(self) -> None:
        """From now on, this process's gradients count as made from the rows that were loaded."""

    @abstractmethod
    def release(self) -> None:
        """Its handle has let go of it, since it was dropped or has moved."""
