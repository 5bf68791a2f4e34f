"""Mappings that can have huge pages, which Linux seldom gives shared memory by itself.

A table is read at random, so on small pages most of its time goes into translating addresses.
"""

import ctypes
import mmap
import os

import numpy as np

from ..native.arrays import Block, address
from .allocator import HUGE_PAGE, libc

_MAP_FIXED, _MADV_COLLAPSE = 0x10, 25

libc.mmap.restype = ctypes.c_void_p
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]


def map_aligned(descriptor: int, protection: int) -> Block:
    """Map all of a file but its last `HUGE_PAGE` bytes, at an address aligned for huge pages."""
    # Python cannot choose the address. Its mapping reserves the range, and unmaps ours with it.
    place = np.frombuffer(mmap.mmap(descriptor, 0, prot=protection), np.uint8)
    return _map_over(place, len(place) - HUGE_PAGE, descriptor, protection)


def map_file(descriptor: int) -> Block:
    """Map a whole file to read it. Unlike Python's mapping, this keeps no descriptor open."""
    size = os.fstat(descriptor).st_size
    place = mmap.mmap(-1, size + HUGE_PAGE, mmap.MAP_PRIVATE, mmap.PROT_READ)
    return _map_over(np.frombuffer(place, np.uint8), size, descriptor, mmap.PROT_READ)


def _map_over(place: Block, size: int, descriptor: int, protection: int) -> Block:
    block = place[-address(place) % HUGE_PAGE :][:size]
    flags = mmap.MAP_SHARED | _MAP_FIXED
    if size and libc.mmap(address(block), size, protection, flags, descriptor, 0) != address(block):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return block


def collapse(block: Block) -> None:
    """Put a part of an aligned mapping on huge pages, which Linux does from version 6.1 on."""
    if not len(block):
        return
    # It refuses a huge page of which no byte was ever touched.
    block.take([*range(0, len(block), HUGE_PAGE), -1])
    start = address(block) // HUGE_PAGE * HUGE_PAGE
    size = address(block) + len(block) - start
    libc.madvise(start, size + -size % HUGE_PAGE, _MADV_COLLAPSE)
