"""One shard's structure for sampling at one power. The table's lock is held for every call.

It is built at the first use, and afterwards told which ids may have changed. So it always has the
present counts, and a draw depends on nothing but the table's contents.
"""

import numpy as np

from ...core.errors import InvalidArgumentError
from ...core.memory.allocator import allocate
from ...core.memory.headroom import require_memory
from ...core.native.arrays import Words
from ..kernels import layout, sampling
from ..kernels.sampling import FAN
from ..local.row_access import counts_of, find, live_rows
from ..local.storage import Storage, Touched
from ..remembered import forget_all

_FIRST_LOAD, _HIGHEST_LOAD = 0.65, 0.85
_ROWS_AT_ONCE, _KNOWN_COUNTS, _KEPT_POWERS = 1 << 16, 4096, 2
_NO_LEVELS = np.empty(0, np.int64)


class Sampler(Touched):
    def __init__(self, storage: Storage, power: float, shards: int, spare: int) -> None:
        super().__init__(storage.erasures)
        self._power, self._shards = power, shards
        self._known = np.zeros(_KNOWN_COUNTS, np.int64)
        self._homes = int(len(storage) / _FIRST_LOAD) + 64
        sizes = [_whole_nodes(self._homes + spare)]
        while len(sizes) < 2 or sizes[0] > FAN:
            sizes.insert(0, _whole_nodes(sizes[0] // FAN))
        *levels, slots = [FAN, *sizes]
        require_memory(8 * sum(levels) + 16 * slots, f"sampling from {len(storage):,} rows")
        self._slots = allocate(16 * slots).view(np.int64).reshape(slots, 2)
        self._sums = allocate(8 * sum(levels)).view(np.int64)
        self._starts = np.cumsum([0, *levels[:-1]])
        self._taken = 0

    @property
    def total(self) -> int:
        return int(self._sums[0])

    def fill(self, storage: Storage) -> bool:
        start = 0
        while len((found := live_rows(storage.view, start, _ROWS_AT_ONCE))[0]):
            ids, rows = found
            if not self._set(ids, self.weights(storage, rows), _NO_LEVELS):
                return False
            start = int(rows[-1]) + 1
        sampling.add_up(self._slots, self._sums, self._starts)
        if self.total >= sampling.MOST_WEIGHT:
            raise InvalidArgumentError(
                f"the counts to the power {self._power:g} add up to more than 2**41; lower it"
            )
        return True

    def catch_up(self, storage: Storage) -> bool:
        """False if it must be built again."""
        if self.erasures != storage.erasures:
            return False
        if self.ids:
            ids = np.concatenate(self.ids)
            # Should this be cut short, the next call finds that it must start again.
            self.erasures = -1
            if not self._set(ids, self.weights(storage, find(storage.view, ids)), self._starts):
                return False
            self.ids, self.count, self.erasures = [], 0, storage.erasures
        return self._taken <= _HIGHEST_LOAD * self._homes

    def weights(self, storage: Storage, rows: Words) -> Words:
        if self._power == 0:
            return np.where(rows == layout.ABSENT, 0, sampling.UNIT)
        counts = counts_of(storage.view, rows)
        sampling.weigh(counts, self._power, self._known)
        return counts

    def draw(self, places: Words) -> tuple[Words, Words]:
        """The ids at these places, which lie from 0 to below `total`, and their weights."""
        ids, weights = np.empty(len(places), np.int64), places.copy()
        sampling.draw(self._slots, self._sums, self._starts, weights, ids)
        return ids, weights

    def _set(self, ids: Words, weights: Words, starts: Words) -> bool:
        arrays = self._slots, self._sums, starts
        taken = sampling.set_weights(*arrays, self._shards, self._homes, ids, weights)
        self._taken += taken
        return taken >= 0


def _whole_nodes(count: int) -> int:
    return count + -count % FAN


def sampler_for(storage: Storage, power: float, shards: int) -> Sampler:
    known = storage.samplers.get(power)
    if isinstance(known, Sampler) and known.catch_up(storage):
        return known
    del known
    storage.samplers.pop(power, None)
    while len(storage.samplers) >= _KEPT_POWERS:
        del storage.samplers[next(iter(storage.samplers))]
    spare = 256  # slots after the last home
    while not (sampler := Sampler(storage, power, shards, spare)).fill(storage):
        spare *= 8
    forget_all()  # so that updates tell it of their ids
    storage.samplers[power] = sampler
    return sampler
