"""The keys of a `KVStore` and its optimizer, kept in the store so that every client sees them.

A key's rows are in the table `kv:3` or `kv:'name'`. Whoever creates that table fills it, and then
publishes the key by putting its shape into the table `kv:keys`, under the new table's random seed.
That row is the number of dimensions, then each size as three digits of 21 bits, lowest first.
The optimizer of `kv:keys` is the one for all keys, and is in force once that table has the row -1.
"""

import contextlib
import secrets
import time
from collections.abc import Mapping

import torch

from ...core.dispatch import apply
from ...core.errors import InvalidArgumentError, SparseloomError, WaitTimeoutError
from ...core.limits import MAX_DIM, MAX_TENSOR_DIMS
from ...ops.support.tensors import to_array
from ...ops.table.contents import TableReplace
from ...store.gradients import merged
from ...store.names import check_table_name
from ...store.options import OptimizerSettings
from ..store import Store
from ..table import Table, table_for
from .kvstore_values import Rows, Shape, row_count, row_width

Key = int | str

_PREFIX = "kv:"
_INDEX = _PREFIX + "keys"
_HAS_OPTIMIZER = -1
# float32 holds 24 bits exactly.
_DIGIT_BITS, _DIGITS = 21, 3
_INDEX_DIM = 1 + _DIGITS * MAX_TENSOR_DIMS
_INIT_TIMEOUT_SECONDS, _POLL_SECONDS = 300.0, 0.01


def table_layout(shape: Shape) -> tuple[int, int]:
    """How many of a table's rows hold one row of this shape, and the table's dim."""
    width = max(row_width(shape), 1)
    pieces = -(-width // MAX_DIM)
    return pieces, -(-width // pieces)


class Entry:
    """Rows that the table lacks read zeros, so only those that were given take memory."""

    def __init__(self, table: Table, shape: Shape) -> None:
        self.table, self.shape = table, shape
        self._pieces, self._width = table_layout(shape)[0], row_width(shape)
        self._has_updated = False

    def read(self, ids: torch.Tensor) -> Rows:
        return self._joined(ids, self.table.lookup(self._piece_ids(ids)))

    def read_stored(self) -> Rows:
        ids, pieces = self.table.items()
        if self._pieces == 1:
            return self._joined(ids, pieces)
        # Beside a writer, some of a row's pieces may have been missed.
        return self.read((ids // self._pieces).unique())

    def assign(self, rows: Rows) -> None:
        if len(rows.ids) == row_count(self.shape):
            self.table.put(*self._split(rows))
            return
        # A client sends one load at a time.
        with self.table._handle.settled().lock:
            apply(TableReplace(self.table._reference, self.table.seed), *self._split(rows))

    def check_gradient(self, rows: Rows) -> None:
        ids, grads = map(to_array, self._split(rows))
        with merged(ids, grads) as gradient:
            gradient.require_finite(self.table.name)

    def update(self, rows: Rows) -> None:
        if not self._has_updated:
            # To a server, another client's `assign` was a load, which makes gradients stale.
            self.table._handle.settled().accept_load()
        self.table.update(*self._split(rows))
        self._has_updated = True

    def _piece_ids(self, ids: torch.Tensor) -> torch.Tensor:
        return (ids[:, None] * self._pieces + torch.arange(self._pieces, device="cpu")).flatten()

    def _split(self, rows: Rows) -> tuple[torch.Tensor, torch.Tensor]:
        padding = self._pieces * self.table.dim - self._width
        values = torch.nn.functional.pad(rows.values, (0, padding)) if padding else rows.values
        return self._piece_ids(rows.ids), values.reshape(-1, self.table.dim)

    def _joined(self, ids: torch.Tensor, pieces: torch.Tensor) -> Rows:
        return Rows(ids, pieces.reshape(len(ids), self._pieces * self.table.dim)[:, : self._width])


class Directory:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._entries: dict[Key, Entry] = {}

    def entry(self, key: Key) -> Entry:
        entry = self.find(key)
        if entry is None:
            names = [name.removeprefix(_PREFIX) for name in self._key_tables()]
            raise InvalidArgumentError(
                f"there is no key {key!r:.100}; the store has [{', '.join(names):.300}]. "
                "Create it with init()"
            )
        return entry

    def find(self, key: Key) -> Entry | None:
        """Waits for a key that another client is still filling."""
        name, deadline = _table_name(key), time.monotonic() + _INIT_TIMEOUT_SECONDS
        while (entry := self._published(key)) is None and name in self._store.table_names():
            if time.monotonic() > deadline:
                raise WaitTimeoutError(
                    f"key {key!r:.100} is still not initialised after {_INIT_TIMEOUT_SECONDS:g} s; "
                    f"if its client died, call drop_table({name!r:.120}) and init it again"
                )
            time.sleep(_POLL_SECONDS)
        return entry

    def create(self, values: Mapping[Key, tuple[Shape, Rows]]) -> None:
        """Make all of these keys or none, passing over those that another client makes first."""
        index, made = self._index(), []
        try:
            for key, (shape, rows) in values.items():
                if table := self._claim(_table_name(key), table_layout(shape)[1]):
                    made.append(Entry(table, shape))
                    made[-1].assign(rows)
                    _follow_optimizer(table, index)
            index.put([each.table.seed for each in made], [_encode(each.shape) for each in made])
        except BaseException:
            for entry in made:
                with contextlib.suppress(SparseloomError):
                    self._store.drop_table(entry.table.name)
            raise

    def has_optimizer(self) -> bool:
        return bool(self._table(_INDEX).contains([_HAS_OPTIMIZER]))

    def set_optimizer(self, settings: OptimizerSettings) -> None:
        index = self._index()
        _configure(index, settings)
        for name in self._key_tables():
            # A table that is not on every shard yet follows the index when it is.
            with contextlib.suppress(InvalidArgumentError):
                _configure(self._store.table(name), settings)
        index.put([_HAS_OPTIMIZER], [[0.0] * _INDEX_DIM])

    def _published(self, key: Key) -> Entry | None:
        try:
            table = self._table(_table_name(key))
        except InvalidArgumentError:
            return None
        known = self._entries.get(key)
        if known is None or known.table is not table:
            index, seed = self._table(_INDEX), table.seed
            if not index.contains([seed]):
                return None
            known = self._entries[key] = Entry(table, _decode(index.lookup([seed])[0].tolist()))
        return known

    def _claim(self, name: str, dim: int) -> Table | None:
        try:
            return self._store.create_table(name, dim, init="zeros", seed=secrets.randbits(63))
        except InvalidArgumentError:
            if name not in self._store.table_names():
                raise
        return None

    def _index(self) -> Table:
        try:
            return self._store.create_table(_INDEX, _INDEX_DIM, init="zeros", exist_ok=True)
        except InvalidArgumentError:
            # `exist_ok` refuses it once it has an optimizer.
            if _INDEX not in self._store.table_names():
                raise
        return self._store.table(_INDEX)

    def _table(self, name: str) -> Table:
        """Unlike `Store.table`, this asks no server about a table that is known."""
        return table_for(self._store._catalog.get(name))

    def _key_tables(self) -> list[str]:
        names = self._store.table_names()
        return [name for name in names if name.startswith(_PREFIX) and name != _INDEX]


def _table_name(key: Key) -> str:
    return check_table_name(_PREFIX + ascii(key))


def _encode(shape: Shape) -> list[int]:
    shifts = range(0, _DIGITS * _DIGIT_BITS, _DIGIT_BITS)
    row = [len(shape), *((size >> shift) % 2**_DIGIT_BITS for size in shape for shift in shifts)]
    return row + [0] * (_INDEX_DIM - len(row))


def _decode(row: list[float]) -> Shape:
    return tuple(
        sum(int(row[start + digit]) << digit * _DIGIT_BITS for digit in range(_DIGITS))
        for start in range(1, 1 + _DIGITS * int(row[0]), _DIGITS)
    )


def _optimizer_of(table: Table) -> OptimizerSettings:
    table.stats()  # learns of another client's change
    return table._handle.settled().optimizer


def _configure(table: Table, settings: OptimizerSettings) -> None:
    try:
        table._handle.settled().configure(settings)
    except InvalidArgumentError:  # it was trained by another kind
        table._handle.settled().configure(settings, reset_state=True)


def _follow_optimizer(table: Table, index: Table) -> None:
    # A loop, since another client may set an optimizer meanwhile.
    while (settings := _optimizer_of(index)) != _optimizer_of(table):
        _configure(table, settings)
