"""One shard's structure for sampling at one power. The table's lock is held for every call.

It is built at the first use, and afterwards told which ids may have changed. So it always has the
present counts, and a draw depends on nothing but the table's contents.
"""

from itertools import accumulate

import numpy as np

from ...core.errors import InvalidArgumentError
from ...core.memory.allocator import allocate
from ...core.memory.headroom import require_memory
from ...core.native.arrays import Words, address, packed
from ..kernels import layout, sampling
from ..kernels.sampling import FAN, PART_HOMES
from ..local.row_access import find
from ..local.storage import Storage, Touched
from ..remembered import forget_all

_FIRST_LOAD, _HIGHEST_LOAD = 0.65, 0.85
_KNOWN_COUNTS, _KEPT_POWERS = 4096, 2


class Sampler(Touched):
    def __init__(self, storage: Storage, power: float, shards: int, spare: int) -> None:
        super().__init__(storage.erasures)
        self._power, self._known = power, np.zeros(_KNOWN_COUNTS, np.int64)
        self._homes = int(len(storage) / _FIRST_LOAD) + 64
        self._slots, self._taken = FAN * _groups(self._homes + spare), len(storage)
        nodes = [_groups(self._slots // FAN)]
        while nodes[0] > 1:
            nodes.insert(0, _groups(nodes[0]))
        *levels, slots = accumulate((layout.LINE_BYTES * each for each in nodes), initial=0)
        require_memory(slots + 16 * self._slots, f"sampling from {len(storage):,} rows")
        self._memory = allocate(slots + 16 * self._slots)
        start = address(self._memory)
        sizes = self._slots, self._homes, shards, len(levels)
        self._tree = packed([start + slots, *sizes, *(start + each for each in levels)])

    @property
    def total(self) -> int:
        return int(self._memory.view(np.int64)[FAN - 1])

    def fill(self, storage: Storage) -> bool:
        tree, view, weights = self._tree.address, storage.view.address, (self._power, self._known)
        sizes = np.zeros(self._homes // PART_HOMES + 1, np.int64)
        sampling.deal(tree, view, sizes, True, *weights)
        places = sizes.cumsum() - sizes + (self._slots - len(storage))
        sampling.deal(tree, view, places, False, *weights)
        scratch = np.empty(2 * PART_HOMES + 3 * sizes.max(), np.int64)
        if not sampling.arrange(tree, places, sizes, scratch):
            return False
        sampling.add_up(tree)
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
            taken = sampling.set_weights(self._tree.address, ids, self.weights(storage, ids))
            if taken < 0:
                return False
            self._taken += taken
            self.ids, self.count, self.erasures = [], 0, storage.erasures
        return self._taken <= _HIGHEST_LOAD * self._homes

    def weights(self, storage: Storage, ids: Words) -> Words:
        found = find(storage.view, ids)
        sampling.weigh(storage.view.address, found, self._power, self._known)
        return found

    def draw(self, places: Words) -> tuple[Words, Words]:
        """The ids at these places, which lie from 0 to below `total`. Their weights take the
        places' memory."""
        ids = np.empty(len(places), np.int64)
        sampling.draw(self._tree.address, len(places), address(places), address(ids))
        return ids, places


def _groups(count: int) -> int:
    return -(-count // FAN)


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
