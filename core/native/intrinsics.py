"""Machine operations that numba lacks, for kernels and routines.

Addresses and words are all int64, because numba turns a mix of int64 and uint64 into floats.
Nothing here checks an address: a kernel's Python caller does that.
"""

from collections.abc import Callable
from typing import Any, cast

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .emitting import I1, I8, I32, I64, builder, call, emitted, pointer, raw, splat, word

# Every routine takes this many words, and ignores those that it has no name for.
ROUTINE_TYPE = ir.FunctionType(I64, [I64] * 10)


def signed(number: int) -> int:
    """The int64 with the same 64 bits."""
    return (number + 2**63) % 2**64 - 2**63


@emitted
def load_word(address: int) -> int:
    return word(builder().load(pointer(address, I64), align=1))


@emitted
def store_word(address: int, value: int) -> None:
    builder().store(raw(value), pointer(address, I64))


@emitted
def field(address: int, number: int) -> int:
    """A word of the array at `address`."""
    return load_word(address + 8 * number)


@emitted
def set_field(address: int, number: int, value: int) -> None:
    store_word(address + 8 * number, value)


@emitted
def load_byte(address: int) -> int:
    return word(builder().load(pointer(address, I8)))


@emitted
def load_u32(address: int) -> int:
    return word(builder().load(pointer(address, I32), align=1))


@emitted
def store_u32(address: int, value: int) -> None:
    builder().store(builder().trunc(raw(value), I32), pointer(address, I32))


@emitted
def acquire_word(address: int) -> int:
    return word(builder().load_atomic(pointer(address, I64), "acquire", 8))


@emitted
def release_word(address: int, value: int) -> None:
    builder().store_atomic(raw(value), pointer(address, I64), "release", 8)


@emitted
def acquire_u32(address: int) -> int:
    return word(builder().load_atomic(pointer(address, I32), "acquire", 4))


@emitted
def release_u32(address: int, value: int) -> None:
    builder().store_atomic(builder().trunc(raw(value), I32), pointer(address, I32), "release", 4)


@emitted
def fetch_add(address: int, amount: int) -> int:
    return word(builder().atomic_rmw("add", pointer(address, I64), raw(amount), "seq_cst"))


@emitted
def acquire_fence() -> None:
    builder().fence("acquire")


@emitted
def release_fence() -> None:
    builder().fence("release")


@emitted
def prefetch(address: int) -> None:
    """Start loading a cache line. Never faults, whatever the address.

    It goes to the second cache, which can wait for about three times as many lines as the first.
    """
    read, second_cache, data = I32(0), I32(2), I32(1)
    call("llvm.prefetch.p0", ir.VoidType(), pointer(address, I8), read, second_cache, data)


@emitted
def prefetch_near(address: int) -> None:
    """Into the first cache, for a line that is needed within a few hundred cycles."""
    call("llvm.prefetch.p0", ir.VoidType(), pointer(address, I8), I32(0), I32(3), I32(1))


@emitted
def shift_right(number: int, bits: int) -> int:
    """Shift in zeros, by fewer than 64 bits."""
    return word(builder().lshr(raw(number), raw(bits)))


@emitted
def highest_bit(nonzero: int) -> int:
    return word(builder().ctlz(raw(nonzero), I1(1))) ^ 63


@emitted
def lowest_bit(nonzero: int) -> int:
    return word(builder().cttz(raw(nonzero), I1(1)))


@emitted
def equal_words(line: int, number: int) -> int:
    """Bit i is set if word i of the 64-byte-aligned line equals `number`."""
    words = builder().load(pointer(line, ir.VectorType(I64, 8)), align=64)
    return word(builder().bitcast(builder().icmp_unsigned("==", words, splat(raw(number), 8)), I8))


@emitted
def zero_bytes(address: int, count: int) -> None:
    cgutils.memset(builder(), pointer(address, I8), raw(count), 0)


@emitted
def copy_bytes(target: int, source: int, count: int) -> None:
    cgutils.raw_memcpy(builder(), pointer(target, I8), pointer(source, I8), raw(count), 1)


@emitted
def malloc(size: int) -> int:
    """Gives 0 if there is no memory."""
    return word(builder().ptrtoint(call("malloc", I8.as_pointer(), raw(size + 1)), I64))


@emitted
def free(address: int) -> None:
    call("free", ir.VoidType(), pointer(address, I8))


STACK_WORDS = 256


@emitted
def stack_words() -> int:
    """Room for `STACK_WORDS` words, which lasts until the kernel returns."""
    room = cgutils.alloca_once(builder(), I64, size=STACK_WORDS)
    return word(builder().ptrtoint(room, I64))


@emitted
def system_call(number: int, a: int, b: int, c: int, d: int, e: int) -> int:
    """Linux only."""
    kind = ir.FunctionType(I64, [I64], var_arg=True)
    function = cgutils.get_or_insert_function(builder().module, kind, "syscall")
    return word(builder().call(function, [raw(each) for each in (number, a, b, c, d, e)]))


def _typed_by(typer: Callable[..., Any]) -> Callable[..., Any]:
    return cast(Callable[..., Any], intrinsic(typer))


@_typed_by
def run(typing_context: Any, routine: Any, *arguments: Any) -> Any:
    """Call the routine at an address."""

    def generate(context: Any, new: Any, signature: Any, values: Any) -> Any:
        words = cgutils.unpack_tuple(new, values[1])
        words += [I64(ir.Undefined)] * (len(ROUTINE_TYPE.args) - len(words))
        return new.call(new.inttoptr(values[0], ROUTINE_TYPE.as_pointer()), words)

    return types.int64(types.int64, types.StarArgUniTuple(types.int64, len(arguments))), generate


@_typed_by
def address_of(typing_context: Any, array: Any) -> Any:
    def generate(context: Any, new: Any, signature: Any, values: Any) -> Any:
        return new.ptrtoint(context.make_array(array)(context, new, values[0]).data, I64)

    return types.int64(array), generate


@_typed_by
def keep_alive(typing_context: Any, array: Any) -> Any:
    """numba frees an array after its last use by name; this counts as one."""
    return types.void(array), lambda context, *_: context.get_dummy_value()


@_typed_by
def items_like(typing_context: Any, array: Any, address: Any) -> Any:
    """A pointer to items of the array's dtype."""

    def generate(context: Any, new: Any, signature: Any, values: Any) -> Any:
        return new.inttoptr(values[1], context.get_data_type(array.dtype).as_pointer())

    return types.CPointer(array.dtype)(array, types.int64), generate
