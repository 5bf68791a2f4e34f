"""How often ids that have no row yet were seen. `kernels/admission.py` has the layout."""

import numpy as np
from numpy.typing import NDArray

from ..core.arrays import Words, address
from ..core.headroom import require_memory
from ..core.memory import allocate
from .kernels import admission

_ENTRY = np.dtype([("id", "i8"), ("count", "u4"), ("seen", "u4")])


class Sightings:
    """An update's kernel counts them, at `address`."""

    def __init__(self) -> None:
        require_memory(admission.SIGHTINGS_BYTES, "counting sightings")
        self._entries = allocate(admission.SIGHTINGS_BYTES).view(_ENTRY)
        self.address = address(self._entries)

    def since(self, first_step: int | None, steps: int) -> tuple[Words, NDArray[np.uint32]]:
        """The ids seen from `first_step` on, each with its count, step and place in its bucket."""
        count, seen = self._entries["count"], self._entries["seen"]
        if first_step is None:
            places = np.flatnonzero(count)
        else:
            # A count of 0 is a change too: the id got its row.
            is_recent = seen - np.uint32(first_step & 0xFFFFFFFF) < min(steps - first_step, 2**31)
            places = np.flatnonzero(is_recent & ((count | seen) != 0))
        columns = [count[places], seen[places], places % admission.BUCKET_ENTRIES]
        return self._entries["id"][places], np.stack(columns, axis=1).astype(np.uint32)

    def restore(self, ids: Words, sightings: NDArray[np.uint32], steps: int, exact: bool) -> None:
        """With `exact`, each takes its old place, which needs the same number of shards."""
        admission.restore(self.address, steps, address(ids), address(sightings), len(ids), exact)
