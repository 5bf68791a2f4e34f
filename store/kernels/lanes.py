"""Vectors for routines, and how a row is cut into them.

The order of each sum is fixed by this file instead of by the CPU, and no operation is fused.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeAlias, TypeVar

import numpy as np
from llvmlite import ir

from ...core.native.emitting import (
    F32,
    F64,
    I8,
    I32,
    Variable,
    builder,
    call,
    is_set,
    loop,
    pointer,
    raw,
    splat,
    word,
)

Operand: TypeAlias = "Floats | float"
V = TypeVar("V")

# The sums of a block stay in registers, of which AVX2 has 16 with 8 lanes each.
_BLOCK_LANES, _PART_LANES = 64, 16
# Rows of more blocks than this get a loop.
_MOST_UNROLLED = 2


def _operator(instruction: str, *, reflected: bool = False) -> Callable[[V, Any], V]:
    def operate(self: Any, other: Any) -> Any:
        operands = self.aligned(self, other)
        emit = getattr(builder(), instruction)
        return type(self)(emit(*(operands[::-1] if reflected else operands)))

    return operate


def _pick(left: Any, right: Any, lanes: Sequence[int]) -> Any:
    picks = ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes))
    return builder().shuffle_vector(left, right, picks)


@dataclass
class _Vector:
    """One of a single lane combines with any other, as a scalar does."""

    value: Any

    @property
    def lanes(self) -> int:
        return int(self.value.type.count)

    @staticmethod
    def _constant(number: Any) -> Any:
        raise NotImplementedError

    @classmethod
    def of(cls, number: float) -> Self:
        return cls(splat(cls._constant(number), 1))

    @classmethod
    def aligned(cls, *operands: Any) -> list[Any]:
        vectors = [each if isinstance(each, _Vector) else cls.of(each) for each in operands]
        lanes = max(each.lanes for each in vectors)
        return [each.spread(lanes).value for each in vectors]

    def spread(self, lanes: int) -> Self:
        is_done = self.lanes == lanes
        return self if is_done else type(self)(_pick(self.value, self.value, [0] * lanes))

    @classmethod
    def joined(cls, vectors: Sequence[Self]) -> Self:
        """Of equal sizes, and a power of two of them."""
        if len(vectors) == 1:
            return vectors[0]
        low, high = (
            cls.joined(vectors[: len(vectors) // 2]),
            cls.joined(vectors[len(vectors) // 2 :]),
        )
        return cls(_pick(low.value, high.value, range(2 * low.lanes)))

    def split(self, count: int) -> list[Self]:
        size = self.lanes // count
        starts = range(0, self.lanes, size)
        return [type(self)(_pick(self.value, self.value, range(n, n + size))) for n in starts]

    def where(self, condition: Any, otherwise: Any) -> Self:
        """`condition` is a word, or LLVM's vector of truth values."""
        test = condition if isinstance(condition, ir.Value) else is_set(condition)
        return type(self)(builder().select(test, *self.aligned(self, otherwise)))

    def store(self, address: int) -> None:
        builder().store(self.value, pointer(address, self.value.type), align=4)


class Floats(_Vector):
    """A vector of float32."""

    __add__ = __radd__ = _operator("fadd")
    __mul__ = __rmul__ = _operator("fmul")
    __sub__, __rsub__ = _operator("fsub"), _operator("fsub", reflected=True)
    __truediv__ = _operator("fdiv")

    @staticmethod
    def _constant(number: float) -> Any:
        return F32(float(np.float32(number)))

    @classmethod
    def load(cls, address: int, lanes: int = 1) -> Floats:
        return cls(builder().load(pointer(address, ir.VectorType(F32, lanes)), align=4))

    @classmethod
    def load_int8(cls, address: int, lanes: int) -> Floats:
        numbers = builder().load(pointer(address, ir.VectorType(I8, lanes)), align=1)
        return cls(builder().sitofp(numbers, ir.VectorType(F32, lanes)))

    def stream(self, address: int) -> None:
        """Store whole cache lines past the cache."""
        store = builder().store(self.value, pointer(address, self.value.type), align=64)
        store.set_metadata("nontemporal", builder().module.add_metadata([I32(1)]))

    def _call(self, name: str, *others: Floats) -> Floats:
        values = self.aligned(self, *others)
        kind = values[0].type
        return Floats(call(f"llvm.{name}.v{kind.count}f32", kind, *values))

    def sqrt(self) -> Floats:
        return self._call("sqrt")

    def abs(self) -> Floats:
        return self._call("fabs")

    def with_sign_of(self, other: Floats) -> Floats:
        return self._call("copysign", other)

    def exceeds(self, other: Operand) -> Any:
        return builder().fcmp_ordered(">", *self.aligned(self, other))

    def at_most(self, limit: float) -> Floats:
        return (self - limit).if_positive(limit, self)

    def if_positive(self, then: Operand, otherwise: Operand) -> Floats:
        own, first, second = map(Floats, self.aligned(self, then, otherwise))
        return first.where(own.exceeds(0.0), second)

    def total(self) -> Floats:
        if self.lanes == 1:
            return self
        low, high = self.split(2)
        return (low + high).total()

    def bits(self) -> Bits:
        return Bits(builder().bitcast(self.value, ir.VectorType(I32, self.lanes)))


class Bits(_Vector):
    """A vector of uint32, with wrapping arithmetic."""

    __add__, __mul__, __rshift__ = _operator("add"), _operator("mul"), _operator("lshr")
    __lshift__ = _operator("shl")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")

    _constant = staticmethod(I32)

    @classmethod
    def low_half(cls, number: int) -> Bits:
        return cls(splat(builder().trunc(raw(number), I32), 1))

    @classmethod
    def load_halves(cls, address: int, lanes: int) -> Bits:
        halves = builder().load(pointer(address, ir.VectorType(ir.IntType(16), lanes)), align=2)
        return cls(builder().zext(halves, ir.VectorType(I32, lanes)))

    def store_halves(self, address: int) -> None:
        kind = ir.VectorType(ir.IntType(16), self.lanes)
        builder().store(builder().trunc(self.value, kind), pointer(address, kind), align=2)

    def equals(self, other: Bits) -> Any:
        return builder().icmp_unsigned("==", *self.aligned(self, other))

    def larger(self, other: Bits) -> Bits:
        own, others = self.aligned(self, other)
        return Bits(builder().select(builder().icmp_unsigned(">", own, others), own, others))

    def largest(self) -> int:
        return word(call(f"llvm.vector.reduce.umax.v{self.lanes}i32", I32, self.value))

    def number(self) -> Floats:
        """The value, which must be under 2**31."""
        return Floats(builder().sitofp(self.value, ir.VectorType(F32, self.lanes)))

    def reinterpreted(self) -> Floats:
        return Floats(builder().bitcast(self.value, ir.VectorType(F32, self.lanes)))


@dataclass
class Double:
    """One float64."""

    value: Any

    __add__ = __radd__ = _operator("fadd")
    __mul__ = __rmul__ = _operator("fmul")
    __sub__, __rsub__ = _operator("fsub"), _operator("fsub", reflected=True)
    __truediv__ = _operator("fdiv")

    @staticmethod
    def aligned(*operands: Double | float) -> list[Any]:
        return [each.value if isinstance(each, Double) else F64(float(each)) for each in operands]

    @classmethod
    def load(cls, address: int) -> Double:
        return cls(builder().load(pointer(address, F64)))

    @classmethod
    def of_word(cls, number: int) -> Double:
        return cls(builder().sitofp(raw(number), F64))

    def __pow__(self, exponent: Double) -> Double:
        return Double(call("llvm.pow.f64", F64, self.value, exponent.value))

    def sqrt(self) -> Double:
        return Double(call("llvm.sqrt.f64", F64, self.value))

    def single(self) -> Floats:
        return Floats(splat(builder().fptrunc(self.value, F32), 1))


class Part(NamedTuple):
    """The columns that one vector covers."""

    first: int
    lanes: int

    def columns(self) -> Bits:
        steps = ir.Constant(ir.VectorType(I32, self.lanes), list(range(self.lanes)))
        return Bits(steps) + Bits.low_half(self.first)


def _cut(first: int, count: int, widths: Sequence[int]) -> list[Part]:
    found, done = [], 0
    for lanes in widths:
        while done + lanes <= count:
            found.append(Part(first + done, lanes))
            done += lanes
    return found


def blocks(dim: int, widths: Sequence[int] = (_PART_LANES, 8, 4, 2, 1)) -> Iterator[list[Part]]:
    """A row's parts, in groups that fit the registers. Go through all: it may emit a loop."""
    whole = dim - dim % _BLOCK_LANES
    if whole > _MOST_UNROLLED * _BLOCK_LANES:
        with loop(0, whole, _BLOCK_LANES) as first:
            yield _cut(first, _BLOCK_LANES, widths)
    else:
        for first in range(0, whole, _BLOCK_LANES):
            yield _cut(first, _BLOCK_LANES, widths)
    if dim > whole:
        yield _cut(whole, dim - whole, widths)


def parts(dim: int) -> Iterator[Part]:
    for block in blocks(dim):
        yield from block


def row_sum(dim: int, term: Callable[[Part], Floats]) -> Floats:
    """Parts of 16 lanes, of 4 and of 1 are summed apart. Equal bits depend on this order."""
    widths = [lanes for lanes, rest in ((16, dim), (4, dim % 16), (1, dim % 4)) if rest >= lanes]
    # Adding to -0.0 changes no number, so the compiler leaves it out.
    totals = {lanes: Variable(Floats.of(-0.0).spread(lanes)) for lanes in widths}
    for block in blocks(dim, widths):
        for part in block:
            totals[part.lanes].set(totals[part.lanes].get() + term(part))
    return sum((each.get().total() for each in totals.values()), Floats.of(-0.0))


class Peak:
    """The largest magnitude among many floats, compared by their bits so that NaN is largest."""

    def __init__(self) -> None:
        self._by_lanes = {n: Variable(Bits.of(0).spread(n)) for n in (_PART_LANES, 8, 4, 2, 1)}

    def add(self, values: Floats) -> None:
        peak = self._by_lanes[values.lanes]
        peak.set(values.abs().bits().larger(peak.get()))

    def reaches(self, limit: float) -> int:
        least = int(np.float32(limit).view(np.uint32))
        return sum(each.get().largest() >= least for each in self._by_lanes.values())


def _scramble(bits: Bits) -> Bits:
    """MurmurHash3's 32-bit finaliser."""
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


def random_bits(part: Part, streams: Sequence[int]) -> Bits:
    """For each 64-bit stream, one after another, a function of it and of each column."""
    low, high = (
        Bits.joined([Bits.low_half(each >> shift).spread(part.lanes) for each in streams])
        for shift in (0, 32)
    )
    columns = Bits.joined([part.columns()] * len(streams))
    return _scramble(_scramble(columns * 0x9E3779B9 + low) ^ high)
