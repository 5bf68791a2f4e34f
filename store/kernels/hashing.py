"""The hashes: a mixer for ids, their shard, and XXH64 for strings."""

import numpy as np
from numpy.typing import NDArray

from ...core.native.emitting import emitted
from ...core.native.intrinsics import load_byte, load_u32, load_word, shift_right, signed
from ...core.native.jit import inlined, kernel

_MIX_1, _MIX_2 = signed(0xBF58476D1CE4E5B9), signed(0x94D049BB133111EB)
_PRIME_1, _PRIME_2 = signed(0x9E3779B185EBCA87), signed(0xC2B2AE3D27D4EB4F)
_PRIME_3, _PRIME_4 = signed(0x165667B19E3779F9), signed(0x85EBCA77C2B2AE63)
_PRIME_5 = signed(0x27D4EB2F165667C5)


@emitted
def wrapping_multiply(left: int, right: int) -> int:
    """numba's own `*` and `+` tell the compiler that they never overflow."""
    return left * right


@emitted
def wrapping_add(left: int, right: int) -> int:
    return left + right


@emitted
def mix(word: int) -> int:
    """SplitMix64's finaliser: a bijection in which every bit affects every other."""
    word = (word ^ shift_right(word, 30)) * _MIX_1
    word = (word ^ shift_right(word, 27)) * _MIX_2
    return word ^ shift_right(word, 31)


@emitted
def shard_hash(key: int) -> int:
    # Not the index's own hash, or a shard's ids would crowd into one part of its index.
    return mix(key + _PRIME_1)


@emitted
def shard_of(key: int, shards: int) -> int:
    return shift_right(shard_hash(key), 32) * shards >> 32


@kernel
def assign_shards(ids: int, shards: int, owners: NDArray[np.uint16]) -> None:
    for i in range(len(owners)):
        owners[i] = shard_of(load_word(ids + 8 * i), shards)


@emitted
def _turn(word: int, bits: int, factor: int, addend: int) -> int:
    return ((word << bits) | shift_right(word, 64 - bits)) * factor + addend


@emitted
def _absorb(lane: int, word: int) -> int:
    return _turn(lane + word * _PRIME_2, 31, _PRIME_1, 0)


@inlined
def _hash_stripes(start: int, stripes: int) -> int:
    a, b, c, d = wrapping_add(_PRIME_1, _PRIME_2), _PRIME_2, 0, -_PRIME_1
    for at in range(start, start + 32 * stripes, 32):
        a, b = _absorb(a, load_word(at)), _absorb(b, load_word(at + 8))
        c, d = _absorb(c, load_word(at + 16)), _absorb(d, load_word(at + 24))
    digest = _turn(a, 1, 1, _turn(b, 7, 1, _turn(c, 12, 1, _turn(d, 18, 1, 0))))
    for lane in (a, b, c, d):
        digest = wrapping_add(wrapping_multiply(digest ^ _absorb(0, lane), _PRIME_1), _PRIME_4)
    return digest


@inlined
def _xxh64(start: int, length: int) -> int:
    digest = wrapping_add(_hash_stripes(start, length >> 5) if length >= 32 else _PRIME_5, length)
    at, end = start + (length & -32), start + length
    while at + 8 <= end:
        digest = _turn(digest ^ _absorb(0, load_word(at)), 27, _PRIME_1, _PRIME_4)
        at += 8
    if at + 4 <= end:
        digest = _turn(digest ^ wrapping_multiply(load_u32(at), _PRIME_1), 23, _PRIME_2, _PRIME_3)
        at += 4
    while at < end:
        digest = _turn(digest ^ wrapping_multiply(load_byte(at), _PRIME_5), 11, _PRIME_1, 0)
        at += 1
    digest = wrapping_multiply(digest ^ shift_right(digest, 33), _PRIME_2)
    digest = wrapping_multiply(digest ^ shift_right(digest, 29), _PRIME_3)
    return digest ^ shift_right(digest, 32)


@kernel
def hash_strings(text: int, offsets: NDArray[np.int64], ids: NDArray[np.int64]) -> None:
    for i in range(len(ids)):
        ids[i] = _xxh64(text + offsets[i], offsets[i + 1] - offsets[i])
