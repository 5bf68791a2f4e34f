"""A process's handle on a table, and the references by which ops name it."""

import itertools
import secrets
import weakref
from collections import deque
from typing import Any, Self

from ..core.errors import InvalidArgumentError
from ..core.process.locks import fork_safe_lock
from .arrivals import Arrival, take_in
from .backend import TableBackend
from .commit.pending import sent, settle_steps
from .gradients import GradientBuffer
from .names import REFERENCE_MARK
from .remembered import forget_all

# A reference that has strayed into another process must find nothing there, not some other table.
_PROCESS = secrets.token_hex(3) + "-"
_numbers = itertools.count()
_alive: "weakref.WeakValueDictionary[str, TableHandle]" = weakref.WeakValueDictionary()


class TableHandle:
    """The table, and the gradient that this process has recorded for it. `lock` guards that."""

    def __init__(self, table: TableBackend, *, is_private: bool = False) -> None:
        # A module's own table is in no store, until a job moves it to its servers.
        self.is_private = is_private
        # What its optimizer divides the sum of the ranks' gradients by, if not their number.
        self.divisor: float | None = None
        # Whether that optimizer's steps wait for the other ranks.
        self.is_synchronous = False
        self.name, self.dim = table.name, table.dim
        self.key = f"{REFERENCE_MARK}{_PROCESS}{next(_numbers)}:{table.name}"
        self.lock = fork_safe_lock()
        # Read `gradient`, unless what is still on its way from a GPU does not matter.
        self.buffer = GradientBuffer(table.dim, table.is_counted)
        self.arrivals: deque[tuple[Arrival, int]] = deque()
        # Counts backward passes, to warn if nothing trains it. None once it has an optimizer.
        self.unclaimed_passes: int | None = 0
        # Its cache of rows on each GPU.
        self.caches: dict[int, Any] = {}
        # What `prefetch` has sent to a GPU for the lookups that begin with this table.
        self.lookups_ahead: list[Any] = []
        self._table: TableBackend | None = table
        # Its steps are known by this, whichever connection leads to the table.
        self.uid = table.uid
        _alive[self.key] = self

    @property
    def gradient(self) -> GradientBuffer:
        if self.arrivals:
            with self.lock:
                take_in([self])
        return self.buffer

    @property
    def has_gradient(self) -> bool:
        """Never waits for a GPU."""
        return bool(self.arrivals) or self.buffer.recorded

    def settled(self) -> TableBackend:
        """The table, once the steps that this process has sent to it have arrived."""
        if sent:
            settle_steps((self.uid,))
        table = self._table
        return self.backend if table is None else table

    @property
    def backend(self) -> TableBackend:
        table = self._table
        if table is None:
            raise InvalidArgumentError(
                f"table {self.name!r} was dropped, or its store was closed; create it again"
            )
        return table

    @property
    def is_served(self) -> bool:
        return self._table is not None and self._table.is_served

    def move_to(self, table: TableBackend) -> None:
        forget_all()
        old, self._table, self.uid, self.is_private = self.backend, table, table.uid, False
        forget_all()
        old.release()

    def release(self) -> None:
        forget_all()
        old, self._table, self.caches = self._table, None, {}
        forget_all()
        if old is not None:
            old.release()


class TableReference(str):
    """Names one table whatever the current store is, and keeps it alive."""

    handle: TableHandle

    def __new__(cls, handle: TableHandle) -> Self:
        reference = super().__new__(cls, handle.key)
        reference.handle = handle
        return reference

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (self.handle.key,)


def handle_by_key(key: str) -> TableHandle:
    """For a reference that has been through something that keeps only plain strings."""
    handle = _alive.get(key)
    if handle is None:
        raise InvalidArgumentError(
            f"the table {key!r} does not exist in this process; keep its Table or module alive"
        )
    return handle
