"""A row's first value, a pure function of the seed and the id. docs/tables.md specifies it.

Only exactly rounded operations are used, so it is the same on every CPU. Stored models depend
on every bit of it.
"""

import math

from ...core.native.arrays import Words
from ...core.native.emitting import loop, smaller, when
from ...core.native.intrinsics import field
from ...core.native.routines import routine
from .hashing import mix
from .index import prefetch_for_write
from .lanes import Floats, parts, random_bits
from .layout import DIM, DTYPE, FLOAT32, INIT, INIT_SCALE, INITIALISE, NARROW, SEED, WIDEN
from .row_formats import Row, convert

INITS = ("normal", "uniform", "zeros")
# One value is a long chain of operations, so several rows are computed side by side.
_ROWS_AT_ONCE = 4


def _log(positive: Floats) -> Floats:
    bits = positive.bits()
    mantissa = ((bits & 0x007FFFFF) | 0x3F800000).reinterpreted()
    s = (mantissa - 1.0) / (mantissa + 1.0)
    z = s * s
    series = s * (2.0 + z * (2 / 3 + z * (2 / 5 + z * (2 / 7))))
    return ((bits >> 23).number() - 127.0) * math.log(2) + series


def _normal(centred: Floats) -> Floats:
    """The inverse normal distribution by Abramowitz and Stegun's formula 26.2.23."""
    t = (_log((1.0 - centred.abs()) * 0.5) * -2.0).sqrt()
    above = 2.515517 + t * (0.802853 + t * 0.010328)
    below = 1.0 + t * (1.432788 + t * (0.189269 + t * 0.001308))
    return (t - above / below).with_sign_of(centred)


@routine
def initialise(
    dim: int, dtype: int, init: str, /, view: int, count: int, ids: int, rows: int, inserts: int
) -> None:
    """Write each id's first value, as the table stores it. `rows` lists the addresses.

    If the caller `inserts` the ids next, their buckets are fetched while this computes.
    """
    seed, scale = field(view, SEED), Floats.load(view + 8 * INIT_SCALE)
    with loop(0, count, _ROWS_AT_ONCE) as first:
        places = [smaller(first + k, count - 1) for k in range(_ROWS_AT_ONCE)]
        with when(inserts):
            for place in places:
                prefetch_for_write(view, field(ids, place))
        streams = [mix(mix(field(ids, place)) ^ seed) for place in places]
        targets = [Row(field(rows, place), dtype) for place in places]
        for part in parts(dim):
            bits = random_bits(part, streams)
            # Uniform in (-1, 1), and never 0.
            centred = ((bits >> 8) | 1).number() * 2.0**-23 - 1.0
            if init == "zeros":
                values = Floats.of(0.0).spread(bits.lanes)
            else:
                values = (_normal(centred) if init == "normal" else centred) * scale
            for target, own in zip(targets, values.split(len(targets)), strict=True):
                target.store(part, own)


def describe_rows(view: Words, dim: int, dtype: int, init: str, scale: float, seed: int) -> None:
    view[[DIM, DTYPE, INIT, SEED]] = dim, dtype, INITS.index(init), seed
    view[INIT_SCALE:].view("float32")[0] = scale
    add_routines(view)


def add_routines(view: Words) -> None:
    """Complete a view with this process's routines for its rows."""
    dim, dtype, init = view[[DIM, DTYPE, INIT]].tolist()
    view[INITIALISE] = initialise(dim, dtype, INITS[init])
    view[WIDEN], view[NARROW] = convert(dim, FLOAT32, dtype), convert(dim, dtype, FLOAT32)
