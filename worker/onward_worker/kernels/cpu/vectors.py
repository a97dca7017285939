"""Vectors of 32 float32 or int32 lanes, and pointers, for Numba kernels.

Arithmetic, bitwise and comparison operators work on vectors, and spread a scalar operand.
`pointer + n` advances by elements. A uint16 pointer holds bfloat16.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types

from onward_worker.kernels.cpu.isa import BYPASS_CACHES
from onward_worker.kernels.cpu.primitive import (
    F32,
    FLOATS,
    I8,
    I16,
    I32,
    I64,
    LANES,
    MASK,
    WORDS,
    Builder,
    Value,
    VectorType,
    declare,
    primitive,
)

_FLOATS, _WORDS = FLOATS.llvm, WORDS.llvm
_LANE_IDS = _WORDS(list(range(LANES)))


def _widest(*kinds: Any) -> Any:
    return next(kind for kind in kinds if isinstance(kind, VectorType))


def _declare_operator(names: list[Any], result: Any, emit: Callable[..., Value]) -> None:
    def emit_spread(b: Builder, left: Value, right: Value) -> Value:
        kind = left.type if isinstance(left.type, ir.VectorType) else right.type
        return emit(b, kind == _FLOATS, b.spread(left, kind), b.spread(right, kind))

    for name in names:
        for pattern in (VectorType,) * 2, (VectorType, types.Number), (types.Number, VectorType):
            declare(name, pattern, result, emit_spread)


def _arithmetic(name: str, on_floats: str, on_words: str) -> None:
    _declare_operator(
        [getattr(operator, f"__{name}__"), getattr(operator, f"__i{name}__")],
        _widest,
        lambda b, floats, x, y: getattr(b, on_floats if floats else on_words)(x, y),
    )


def _comparison(name: Any, symbol: str) -> None:
    _declare_operator(
        [name],
        MASK,
        lambda b, floats, x, y: (b.fcmp_ordered if floats else b.icmp_signed)(symbol, x, y),
    )


_arithmetic("add", "fadd", "add")
_arithmetic("sub", "fsub", "sub")
_arithmetic("mul", "fmul", "mul")
_arithmetic("truediv", "fdiv", "")
_arithmetic("and", "", "and_")
_arithmetic("xor", "", "xor")
_arithmetic("lshift", "", "shl")
_arithmetic("rshift", "", "lshr")
_comparison(operator.lt, "<")
_comparison(operator.le, "<=")
_comparison(operator.gt, ">")
_comparison(operator.eq, "==")
for _add in (operator.add, operator.iadd):
    declare(_add, (types.CPointer, types.Integer), lambda p, _: p, lambda b, p, n: b.gep(p, [n]))


@primitive(lambda _, kind: types.CPointer(kind.instance_type))
def recast(b: Builder, pointer: Value, _: Value) -> Value:
    """The same address, or an integer, as a pointer to another NumPy scalar type."""
    return (b.inttoptr if pointer.type == I64 else b.bitcast)(pointer, b.result)


@primitive(types.boolean)
def holds_floats(b: Builder, pointer: Value) -> Value:
    """Known when compiling, so a branch on it costs nothing."""
    return b.result(pointer.type.pointee == F32)


@primitive(lambda like, _: like)
def scratch(b: Builder, like: Value, count: Value) -> Value:
    """Aligned memory on this thread's stack, of the same type as `like`. Not for use in loops."""
    memory = b.alloca(like.type.pointee, count)
    memory.align = 64
    return memory


@primitive(types.void)
def prefetch(b: Builder, pointer: Value, locality: int = 2) -> None:
    address = b.bitcast(pointer, I8.as_pointer())
    b.intrinsic("llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(locality), I32(1))


@primitive(types.void)
def prefetch_once(b: Builder, pointer: Value) -> None:
    """For memory that is about to be read once, and need not displace anything in the caches."""
    prefetch(b, pointer, 0 if BYPASS_CACHES else 2)


@primitive(types.void)
def copy(b: Builder, destination: Value, source: Value, size: Value) -> None:
    """Copy `size` bytes."""
    pointers = [b.bitcast(pointer, I8.as_pointer()) for pointer in (destination, source)]
    b.intrinsic("llvm.memcpy.p0.p0.i64", ir.VoidType(), *pointers, size, ir.IntType(1)(0))


def _access(b: Builder, pointer: Value, count: Value | None, stored: Value | None) -> Value:
    """Load or store a vector, or with a `count` only its first lanes."""
    kind = ir.VectorType(pointer.type.pointee, LANES)
    pointer = b.bitcast(pointer, kind.as_pointer())

    def whole() -> Value:
        return b.load(pointer, align=2) if stored is None else b.store(stored, pointer, align=2)

    if count is None:
        return whole()
    suffix = f"v{LANES}{kind.element.intrinsic_name}.p0"
    with b.if_else(b.icmp_signed(">=", count, I64(LANES)), likely=True) as (full, partial):
        with full:
            first = whole(), b.block
        with partial:
            place = pointer, I32(2), b.icmp_signed("<", _LANE_IDS, b.spread(count, _WORDS))
            if stored is not None:
                b.intrinsic(f"llvm.masked.store.{suffix}", ir.VoidType(), stored, *place)
                return None
            second = b.intrinsic(f"llvm.masked.load.{suffix}", kind, *place, kind(None)), b.block
    loaded = b.phi(kind)
    loaded.add_incoming(*first)
    loaded.add_incoming(*second)
    return loaded


@primitive(lambda pointer, *_: WORDS if pointer.dtype == types.int32 else FLOATS)
def load(b: Builder, pointer: Value, count: Value | None = None) -> Value:
    """Lanes from `count` on are zeros, and their memory is not read."""
    loaded = _access(b, pointer, count, None)
    if loaded.type.element == I16:
        return b.bitcast(b.shl(b.zext(loaded, _WORDS), _WORDS(16)), _FLOATS)
    return loaded


@primitive(types.void)
def store(b: Builder, pointer: Value, vector: Value, count: Value | None = None) -> None:
    """Through an int16 pointer, each lane's low half is stored."""
    kind = ir.VectorType(pointer.type.pointee, LANES)
    narrow = b.trunc if kind.element == I16 else b.bitcast
    _access(b, pointer, count, narrow(vector, kind))


@primitive(lambda scalar: FLOATS if isinstance(scalar, types.Float) else WORDS)
def splat(b: Builder, scalar: Value) -> Value:
    return b.spread(scalar, b.result)


@primitive(WORDS)
def lane_ids(_: Builder) -> Value:
    return _LANE_IDS


@primitive(FLOATS)
def to_floats(b: Builder, vector: Value) -> Value:
    return vector if vector.type == _FLOATS else b.sitofp(vector, _FLOATS)


@primitive(WORDS)
def bits_of(b: Builder, vector: Value) -> Value:
    return b.bitcast(vector, _WORDS)


@primitive(FLOATS)
def from_bits(b: Builder, vector: Value) -> Value:
    return b.bitcast(vector, _FLOATS)


@primitive(FLOATS)
def multiply_add(b: Builder, *operands: Value) -> Value:
    spread = [b.spread(operand, _FLOATS) for operand in operands]
    return b.intrinsic(f"llvm.fmuladd.v{LANES}f32", _FLOATS, *spread)


@primitive(lambda _, *choices: _widest(*choices))
def where(b: Builder, mask: Value, chosen: Value, otherwise: Value) -> Value:
    return b.select(mask, b.spread(chosen, b.result), b.spread(otherwise, b.result))


@primitive(types.boolean)
def any_lane(b: Builder, mask: Value) -> Value:
    return b.icmp_unsigned("!=", b.bitcast(mask, I32), I32(0))


@primitive(lambda vector, _: vector)
def swap_lanes(b: Builder, vector: Value, distance: Value) -> Value:
    """Exchange lanes `i` and `i ^ distance`, a constant."""
    return b.pick(vector, vector, (lane ^ distance.constant for lane in range(LANES)))


def _reduce(b: Builder, vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """In one fixed order, so that float results do not depend on the compiler."""
    while (half := vector.type.count // 2) > 0:
        halves = (b.pick(vector, vector, range(start, start + half)) for start in (0, half))
        vector = combine(*halves)
    return b.extract_element(vector, I32(0))


@primitive(lambda vector: types.float32 if vector == FLOATS else types.int32)
def total(b: Builder, vector: Value) -> Value:
    return _reduce(b, vector, b.fadd if vector.type == _FLOATS else b.add)


@primitive(types.float32)
def largest(b: Builder, vector: Value) -> Value:
    return _reduce(b, vector, lambda x, y: b.select(b.fcmp_ordered(">", x, y), x, y))
