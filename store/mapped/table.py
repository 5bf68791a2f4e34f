"""A table that reads an export's base and deltas where they lie. Only the overlay is private."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from ...core.errors import InvalidArgumentError
from ...core.memory.allocator import allocate
from ...core.memory.headroom import reports_out_of_memory, require_memory
from ...core.native.arrays import Floats, Words, address, packed
from ...core.process.locks import fork_safe_lock
from ..backend import TableBackend
from ..contents import OptimizerState
from ..embedded import register_local
from ..kernels import layers, layout
from ..kernels.initial import describe_rows
from ..kernels.row_formats import row_bytes
from ..local.storage import Storage
from ..local.table import ShardTable
from ..lookups import THIS_PROCESS, RowSource, lookup
from ..options import OptimizerSettings, TableOptions
from .layer import Entries, Index, Layer, Overlay
from .stored_rows import NO_IDS, StoredRows, dtype_of

# A scan's position has the number of changes above these bits.
_PLACE_BITS, _PLACES_AT_ONCE = 36, 1 << 16


class _View:
    is_layered = True

    def __init__(self, options: TableOptions, header: Words, base: Layer, overlay: Overlay) -> None:
        self.header, self.base, self.overlay = header, base, overlay
        self.dtype, rows = layout.DTYPES.index(options.dtype), base.entries.rows
        stored = layers.STORED_DTYPES.index(dtype_of(rows))
        restore = 0 if stored == self.dtype else layers.restore(options.dim, stored, self.dtype)
        self._layers = packed([*base.words, *overlay.words, rows.itemsize * options.dim, restore])
        self.words = words = np.zeros(layout.VIEW_WORDS, np.int64)
        describe_rows(
            words, options.dim, self.dtype, options.init, options.init_scale, options.seed
        )
        words[layout.HEADER], words[layout.LAYERS] = address(header), self._layers.address
        words[layout.VIEW_GENERATION] = header[layout.GENERATION] + 1
        words[layout.WEIGHTS] = row_bytes(options.dim, self.dtype)
        self.address = address(words)

    def locate(self, ids: Words) -> Words:
        places = np.empty(ids.size, np.int64)
        layers.locate(self.address, address(ids), places)
        return places

    def take(self, name: str, places: Words) -> Words:
        """Ids or counts. An absent id gives 0."""
        found, start = np.zeros(len(places), np.int64), 0
        for layer in (self.base, self.overlay):
            array = getattr(layer.entries, name)
            is_own = (start <= places) & (places < start + len(array))
            found[is_own], start = array[places[is_own] - start], start + len(array)
        return found


class MappedTable(TableBackend):
    """Only `prepare` changes it."""

    source: RowSource = THIS_PROCESS
    shard = 0, 1

    def __init__(self, name: str, options: TableOptions, base: StoredRows, index: Index) -> None:
        self.name, self.options, self.dim = name, options, options.dim
        self.cache_rows, self.is_counted = 0, options.count
        self.optimizer, self.lock = OptimizerSettings(), fork_safe_lock()
        header = np.zeros(layout.HEADER_WORDS, np.int64)
        entries = Entries(*base[:4])
        self._publish(_View(options, header, Layer(entries, index), Overlay.over(entries)))
        # The overlay has only the addresses of their rows.
        self._deltas: list[StoredRows] = []
        self._rows, self._changes = len(base.ids), 0
        # The ids and counts as an ordinary table, from the first draw on.
        self._sampled: ShardTable | None = None
        self.shards, self.uid = register_local(self)
        # Or the first call and the first refresh would load kernels, while other calls wait.
        self._view.locate(NO_IDS)
        lookup(self, NO_IDS)

    def prepare(self, deltas: Sequence[StoredRows]) -> Callable[[], None]:
        """Do the slow part of a change. The result makes it, and may be called again."""
        view = self._view
        if any(each.rows.dtype != view.base.entries.rows.dtype for each in deltas):
            raise InvalidArgumentError(f"a delta of table {self.name!r} has rows of another dtype")
        new = Entries.of_deltas(deltas)
        overlay = view.overlay.with_entries(new)
        stop, replaced = overlay.used + len(new.ids), view.locate(new.ids) != layout.ABSENT
        rows = self._rows + int(np.count_nonzero(new.rows)) - int(np.count_nonzero(replaced))
        if overlay is not view.overlay:
            view = _View(self.options, view.header, view.base, overlay)

        def change() -> None:
            with self.lock:
                self._changes += 1
                self._deltas += deltas
                sampled, self._sampled = self._sampled, None
                self._publish(view)
                layers.index_entries(overlay.words.address, overlay.used, stop, view.address)
                overlay.used, self._rows = stop, rows
                if sampled is not None:
                    for each in deltas:
                        _without_rows(each.ids, each.counts, each.erased).write_to(sampled)
                    self._sampled = sampled

        return change

    def _publish(self, view: _View) -> None:
        view.header[layout.GENERATION], self._view = view.words[layout.VIEW_GENERATION], view

    def readable_view(self) -> _View:
        return self._view

    def read_options(self) -> TableOptions:
        return self.options

    def __len__(self) -> int:
        return self._rows

    def stats(self) -> dict[str, Any]:
        view = self._view
        arrays = [a for each in (view.base, view.overlay) for a in (*each.entries, each.index)]
        arrays += [each.rows for each in self._deltas]
        size = sum(each.nbytes for each in arrays if each is not None)
        never_trained = {"optimizer": "sgd", "steps": 0, **dict.fromkeys(layout.COUNTERS, 0)}
        return {"rows": self._rows, "dim": self.dim, "bytes": size, **never_trained}

    @reports_out_of_memory
    def contains(self, ids: Words) -> NDArray[np.bool_]:
        with self.lock:
            found: NDArray[np.bool_] = self._view.locate(ids) != layout.ABSENT
        return found.reshape(ids.shape)

    def counts(self, ids: Words) -> Words:
        return self._view.take("counts", self._view.locate(ids))

    def storage_to_sample(self) -> Storage:
        if self._sampled is None:
            options = dataclasses.replace(self.options, dim=1)
            sampled = ShardTable(self.name, options, self.optimizer, allocate, self.shard)
            start = 0
            while len((found := self._newest(start, _PLACES_AT_ONCE))[0]):
                places, start = found
                counts = self._view.take("counts", places) if self.is_counted else None
                _without_rows(self._view.take("ids", places), counts).write_to(sampled)
            self._sampled = sampled
        return self._sampled.storage

    @reports_out_of_memory
    def items(self) -> tuple[Words, Floats]:
        with self.lock:
            places, _ = self._newest(0, 1 << _PLACE_BITS)
            ids = self._view.take("ids", places)
            order = np.argsort(ids)
            return ids[order], self._gather(places[order])

    @reports_out_of_memory
    def scan(self, start: int, size: int) -> tuple[Words, Floats, int]:
        with self.lock:
            changes, first = divmod(start, 1 << _PLACE_BITS)
            if start and changes != self._changes % (1 << 20):
                raise InvalidArgumentError(
                    f"table {self.name!r} was refreshed between two chunks; go through it again, "
                    "or load a model that does not follow"
                )
            places, following = self._newest(first, size)
            following += self._changes % (1 << 20) << _PLACE_BITS
            return self._view.take("ids", places), self._gather(places), following

    def blocks(self, size: int) -> Iterator[tuple[Words, Floats]]:
        start = 0
        while len((found := self.scan(start, size))[0]):
            ids, rows, start = found
            yield ids, rows

    def _newest(self, start: int, size: int) -> tuple[Words, int]:
        """Up to `size` places of present rows, none only at the end, and where to go on."""
        view, places = self._view, NO_IDS
        end = len(view.base.entries.ids) + view.overlay.used
        while 0 <= start < end and not len(places):
            is_newest = np.empty(min(size, end - start), np.bool_)
            layers.mark_newest(view.address, start, is_newest)
            places, start = start + np.flatnonzero(is_newest), start + len(is_newest)
        return places, start

    def _gather(self, places: Words) -> Floats:
        require_memory(4 * self.dim * len(places), f"a copy of {len(places):,} rows")
        out, spare = np.empty((len(places), self.dim), np.float32), np.empty(self.dim, np.float32)
        layers.gather(self._view.address, places, address(out), address(spare))
        return out

    def optimizer_state(self) -> OptimizerState:
        return OptimizerState(NO_IDS, np.empty((0, 0), np.float32), 0)

    def shard_views(self) -> list[Any]:
        """Its rows have no versions, which a cache would need."""
        return []

    def seen_epochs(self) -> Sequence[int]:
        return [0]

    def release(self) -> None:
        """Its files stay mapped for as long as a lookup reads them."""

    def require_writable(self, *_: Any, **__: Any) -> NoReturn:
        raise InvalidArgumentError(
            f"table {self.name!r} is mapped from an export, and cannot be changed, copied or "
            "saved; load it without mmap=True, or with read_table"
        )

    add_to_step = update = put = erase = record = shrink = replace = require_writable
    configure = check_configurable = load_optimizer_state = accept_load = require_writable


def _without_rows(ids: Words, counts: Words | None, erased: Words = NO_IDS) -> StoredRows:
    return StoredRows(ids, np.zeros((len(ids), 1), np.float32), None, counts, erased)
