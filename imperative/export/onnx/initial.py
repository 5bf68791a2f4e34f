"""The rows of unseen ids: `store/kernels/initial.py` in ONNX, with the same bits."""

import math

import numpy as np
from onnx import TensorProto

from ....core.native.intrinsics import signed
from .builder import DOUBLE, FLOAT, INT64, UINT64, Builder, Value

_LOW = 0xFFFFFFFF
_HALVES = {
    "float16": (TensorProto.FLOAT16, 65504.0),
    "bfloat16": (TensorProto.BFLOAT16, float.fromhex("0x1.fep127")),
}


def shift_right(g: Builder, words: Value, bits: int | Value) -> Value:
    """ONNX shifts only unsigned integers, and older runtimes multiply only signed ones."""
    count = bits if isinstance(bits, Value) else np.uint64(bits)
    return g.BitShift(words.to(UINT64), count, direction="RIGHT").to(INT64)


def rounded(g: Builder, rows: Value, dtype: str) -> Value:
    """Float32 rows as a table of this dtype would hold them."""
    if dtype not in _HALVES:
        return rows
    kind, largest = _HALVES[dtype]
    return g.Clip(rows, -largest, largest).to(kind).to(FLOAT)


def initial_rows(g: Builder, ids: Value, seeds: Value, scales: Value, dim: int, init: str) -> Value:
    """From three columns of [n, 1], float32 [n, dim]."""
    if init == "zeros":
        return g.full(0.0, ids.size(), dim)
    stream = _mix(g, g.BitwiseXor(_mix(g, ids), seeds))
    bits = _scramble(g, g.BitwiseAnd(stream + np.arange(dim) * 0x9E3779B9, _LOW))
    bits = _scramble(g, g.BitwiseXor(bits, shift_right(g, stream, 32)))
    centred = g.BitwiseOr(shift_right(g, bits, 8), 1).to(FLOAT) * 2.0**-23 - 1.0
    return (_normal(g, centred) if init == "normal" else centred) * scales


def _fold(g: Builder, words: Value, bits: int) -> Value:
    return g.BitwiseXor(words, shift_right(g, words, bits))


def _mix(g: Builder, words: Value) -> Value:
    words = _fold(g, words, 30) * signed(0xBF58476D1CE4E5B9)
    return _fold(g, _fold(g, words, 27) * signed(0x94D049BB133111EB), 31)


def _scramble(g: Builder, words: Value) -> Value:
    words = g.BitwiseAnd(_fold(g, words, 16) * 0x85EBCA6B, _LOW)
    return _fold(g, g.BitwiseAnd(_fold(g, words, 13) * 0xC2B2AE35, _LOW), 16)


def _log(g: Builder, positive: Value) -> Value:
    """For odd multiples of 2**-24. ONNX cannot read a float's bits, so this finds its exponent."""
    above = positive.to(DOUBLE) + np.float64(2.0**-25)
    exponent = g.Floor(g.Log(above) / np.float64(math.log(2))).to(FLOAT)
    powers = 2 ** np.arange(25, dtype=np.float32)
    mantissa = positive * g.Gather(powers, g.Neg(exponent).to(INT64))
    s = (mantissa - 1.0) / (mantissa + 1.0)
    z = s * s
    return exponent * math.log(2) + s * (z * (z * (z * (2 / 7) + 2 / 5) + 2 / 3) + 2.0)


def _normal(g: Builder, centred: Value) -> Value:
    t = g.Sqrt(_log(g, (1.0 - g.Abs(centred)) * 0.5) * -2.0)
    above = t * (t * 0.010328 + 0.802853) + 2.515517
    below = t * (t * (t * 0.001308 + 0.189269) + 1.432788) + 1.0
    return g.Abs(t - above / below) * g.Sign(centred)
