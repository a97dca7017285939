"""A tile is a tuple of vectors, one per row, held in registers. These unroll over its rows.

A word is one float32 or two int16. Rows of the left operand lie ROW_WORDS apart, so that their
offsets are constants.
"""

from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba import types

from onward_worker.kernels.cpu.isa import ISA
from onward_worker.kernels.cpu.primitive import (
    F32,
    FLOATS,
    I16,
    I32,
    I64,
    LANES,
    WORDS,
    Builder,
    Value,
    primitive,
)
from onward_worker.kernels.cpu.vectors import prefetch_once

ROW_WORDS = 192
UNIT = 16
"""Packed weights come in units of this many words, stored in `bits` vectors: every 16-bit half of
a lane is a stream of 16 weights, first one highest. `bits` is a compile-time constant."""


def _first(kind: Any, *_: Any) -> Any:
    return kind


def _dot(b: Builder, sums: Value, x: Value, y: Value) -> Value:
    if sums.type.element == F32:
        return b.intrinsic(f"llvm.fmuladd.v{LANES}f32", sums.type, x, y, sums)
    if ISA.pair_product is None:
        products = b.mul(*(b.sext(b.pairs(v), ir.VectorType(I32, 2 * LANES)) for v in (x, y)))
        halves = (b.pick(products, products, range(half, 2 * LANES, 2)) for half in (0, 1))
        return b.add(sums, b.add(*halves))
    parts = [
        _native_dot(b, *(b.pick(v, v, range(lane, lane + ISA.lanes)) for v in (sums, x, y)))
        for lane in range(0, LANES, ISA.lanes)
    ]
    while len(parts) > 1:
        joined = range(2 * parts[0].type.count)
        parts = [b.pick(parts[i], parts[i + 1], joined) for i in range(0, len(parts), 2)]
    return parts[0]


def _native_dot(b: Builder, sums: Value, x: Value, y: Value) -> Value:
    name = f"llvm.x86.{ISA.pair_product}"
    if "vpdpwssd" in name:
        return b.intrinsic(name, sums.type, sums, x, y)
    return b.add(sums, b.intrinsic(name, sums.type, b.pairs(x), b.pairs(y)))


def _map_rows(b: Builder, tile: Value, change: Callable[[int, Value], Value]) -> Value:
    for row in range(tile.type.count):
        tile = b.insert_value(tile, change(row, b.extract_value(tile, row)), row)
    return tile


def _word(b: Builder, x: Value, row: int, like: Value) -> Value:
    return b.spread(b.load(b.gep(x, [I64(row * ROW_WORDS)])), like.type)


def _row(b: Builder, sums: Value, row: int, like: Value) -> Value:
    return b.bitcast(b.gep(sums, [I64(row * LANES)]), like.type.as_pointer())


def _unpacked(b: Builder, unit: Value, bits: int) -> Iterator[Value]:
    halves = ir.VectorType(I16, 2 * LANES)
    for first in range(0, UNIT * bits, bits):
        high, low = (
            b.load(_row(b, unit, bit // 16, halves(None)), align=4)
            for bit in (first, first + bits - 1)
        )
        if first % 16 + bits > 16:
            joined = b.intrinsic(
                f"llvm.fshl.v{2 * LANES}i16", halves, high, low, halves(first % 16)
            )
        else:
            joined = b.shl(high, halves(first % 16))
        yield b.bitcast(b.ashr(joined, halves(16 - bits)), WORDS.llvm)


@primitive(_first)
def dot(b: Builder, sums: Value, x: Value, y: Value) -> Value:
    """Add the product of each lane's words. Integer sums wrap around."""
    return _dot(b, sums, x, y)


@primitive(
    lambda x, rows: types.UniTuple(WORDS if x.dtype == types.int32 else FLOATS, rows.literal_value)
)
def zero_tile(b: Builder, _like: Value, _rows: Value) -> Value:
    return b.result(None)


@primitive(_first)
def load_tile(b: Builder, tile: Value, sums: Value) -> Value:
    return _map_rows(b, tile, lambda row, old: b.load(_row(b, sums, row, old), align=4))


@primitive(types.void)
def store_tile(b: Builder, sums: Value, tile: Value) -> None:
    for row in range(tile.type.count):
        vector = b.extract_value(tile, row)
        b.store(vector, _row(b, sums, row, vector), align=4)


@primitive(_first)
def add_product(b: Builder, tile: Value, x: Value, w: Value) -> Value:
    """Each row gains its word of `x` times the vector `w`."""
    return _map_rows(b, tile, lambda row, sums: _dot(b, sums, _word(b, x, row, w), w))


@primitive(_first)
def add_packed_product(
    b: Builder, tile: Value, x: Value, unit: Value, bits: Value, ahead: Value
) -> Value:
    """`add_product` for each word of a unit, unpacked in registers.

    A unit's worth of bytes from `ahead` on is prefetched, evenly: a burst would stall the sums.
    """
    lines = 2 * bits.constant
    for k, w in enumerate(_unpacked(b, unit, bits.constant)):
        for line in range(k * lines // UNIT, (k + 1) * lines // UNIT):
            prefetch_once(b, b.gep(ahead, [I64(64 * line)]))
        tile = add_product(b, tile, b.gep(x, [I64(k)]), w)
    return tile


@primitive(types.void)
def unpack_unit(b: Builder, out: Value, unit: Value, bits: Value) -> None:
    for k, w in enumerate(_unpacked(b, unit, bits.constant)):
        b.store(w, _row(b, out, k, w), align=4)


@primitive(_first)
def add_crossed_product(
    b: Builder, tile: Value, x0: Value, w0: Value, x1: Value, w1: Value
) -> Value:
    """Each row gains (x0 + w1) * (x1 + w0), on int16 pairs."""

    def crossed(row: int, x: Value, w: Value) -> Value:
        return b.bitcast(b.add(b.pairs(_word(b, x, row, w)), b.pairs(w)), w.type)

    return _map_rows(
        b, tile, lambda row, sums: _dot(b, sums, crossed(row, x0, w1), crossed(row, x1, w0))
    )
