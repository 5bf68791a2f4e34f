"""A piece of a table: arrays that say what to erase and what to set. See docs/formats.md."""

from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from ...core.errors import InvalidArgumentError
from ...core.limits import MAX_SHARDS
from ..contents import ROW_DTYPES
from ..options import TableOptions
from ..protocol.messages import Count
from ..protocol.safetensors_codec import Tensors
from ..protocol.sharding import Places, split_by_shard

# For each array, the one that holds its ids.
_IDS_OF = {
    "erased": "erased",
    **dict.fromkeys(("ids", "rows", "state", "last_steps", "counts", "uses"), "ids"),
    "occurrences": "ids",
    **dict.fromkeys(("sighted", "sightings"), "sighted"),
}


class TableFacts(msgspec.Struct, kw_only=True):
    """All that a table holds beside its pieces."""

    options: dict[str, Any]
    rows: Count
    steps: Count
    optimizer_steps: Count
    has_usage: bool = msgspec.field(name="has_lives")
    has_counts: bool
    shards: Annotated[int, msgspec.Meta(ge=1, le=MAX_SHARDS)]


def check_piece(piece: Tensors, options: TableOptions, state_width: int) -> None:
    """Kernels take these arrays by address, so they must be exactly as expected."""
    kinds: dict[str, tuple[Any, ...]] = {}
    if "erased" in piece:
        kinds.update(erased=(np.int64,))
    if "sighted" in piece:
        kinds.update(sighted=(np.int64,), sightings=(np.uint32, 3))
    if "ids" in piece:
        kinds.update(
            ids=(np.int64,), rows=(ROW_DTYPES[options.dtype], options.dim), last_steps=(np.uint32,)
        )
        kinds.update(state=(np.float32, state_width))
        kinds.update({"occurrences": (np.int64,)} if options.count else {})
        kinds.update({"counts": (np.float32, 2), "uses": (np.uint32,)} if "uses" in piece else {})
    wanted = {
        name: (np.dtype(kind), (piece[_IDS_OF[name]].size, *shape))
        for name, (kind, *shape) in kinds.items()
    }
    found = {name: (array.dtype, array.shape) for name, array in piece.items()}
    if found != wanted:
        raise InvalidArgumentError(f"a piece must hold {wanted}, and this one has {found!s:.500}")
    if "occurrences" in piece and piece["occurrences"].min(initial=0) < 0:
        raise InvalidArgumentError("a piece has a count below 0")


def split_piece(piece: Tensors, shards: int) -> list[Tensors]:
    """Each shard's part of a checked piece."""
    places = {ids: split_by_shard(piece[ids], shards) for ids in {_IDS_OF[name] for name in piece}}

    def part(array: NDArray[Any], own: Places) -> NDArray[Any]:
        return array if isinstance(own, slice) or len(own) == len(array) else array[own]

    return [
        {name: part(array, places[_IDS_OF[name]][shard]) for name, array in piece.items()}
        for shard in range(shards)
    ]
