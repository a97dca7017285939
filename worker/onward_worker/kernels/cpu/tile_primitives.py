"""A tile is a tuple of vectors, one per row, held in registers. These unroll over its rows.

A word is one float32 or two int16. Rows of the left operand lie ROW_WORDS apart, so that their
offsets are constants.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba import types

from onward_worker.kernels.cpu.isa import CROSSING_PERIOD, ISA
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
PARTNER = 1 if CROSSING_PERIOD == 2 else LANES
"""How far apart two crossed words lie."""
UNIT = 16
"""Packed weights come in units of this many words, stored in `bits` vectors: every 16-bit half of
a lane is a stream of 16 weights, first one highest. `bits` is a compile-time constant."""
_PIECE = LANES if ISA.lanes == 16 else ISA.lanes
"""Lanes worked on at a time. With few registers, whole vectors of operands would not fit."""

Rows = list[Value]


def _first(kind: Any, *_: Any) -> Any:
    return kind


def split(b: Builder, vector: Value, lanes: int) -> list[Value]:
    firsts = range(0, vector.type.count, lanes)
    return [b.pick(vector, vector, range(first, first + lanes)) for first in firsts]


def join(b: Builder, parts: Sequence[Value]) -> Value:
    while len(parts) > 1:
        joined = range(2 * parts[0].type.count)
        parts = [b.pick(parts[i], parts[i + 1], joined) for i in range(0, len(parts), 2)]
    return parts[0]


def _dot(b: Builder, sums: Value, x: Value, y: Value) -> Value:
    lanes = sums.type.count
    if sums.type.element == F32:
        return b.intrinsic(f"llvm.fmuladd.v{lanes}f32", sums.type, x, y, sums)
    if ISA.pair_product is None:
        products = b.mul(*(b.sext(b.pairs(v), ir.VectorType(I32, 2 * lanes)) for v in (x, y)))
        halves = (b.pick(products, products, range(half, 2 * lanes, 2)) for half in (0, 1))
        return b.add(sums, b.add(*halves))
    registers = zip(*(split(b, v, ISA.lanes) for v in (sums, x, y)), strict=True)
    return join(b, [_native_dot(b, *operands) for operands in registers])


def _native_dot(b: Builder, sums: Value, x: Value, y: Value) -> Value:
    name = f"llvm.x86.{ISA.pair_product}"
    if "vpdpwssd" in name:
        return b.intrinsic(name, sums.type, sums, x, y)
    return b.add(sums, b.intrinsic(name, sums.type, b.pairs(x), b.pairs(y)))


def _map_pieces(
    b: Builder, tile: Value, change: Callable[[int, Rows], Rows], lanes: int = _PIECE
) -> Value:
    """`change` takes a piece's first lane, and that piece of every row."""
    rows = [split(b, b.extract_value(tile, row), lanes) for row in range(tile.type.count)]
    pieces = [change(i * lanes, list(piece)) for i, piece in enumerate(zip(*rows, strict=True))]
    for row, parts in enumerate(zip(*pieces, strict=True)):
        tile = b.insert_value(tile, join(b, parts), row)
    return tile


def _word(b: Builder, x: Value, index: int, like: Value) -> Value:
    return b.spread(b.load(b.gep(x, [I64(index)])), like.type)


def address(b: Builder, words: Value, index: int, kind: Any) -> Value:
    return b.bitcast(b.gep(words, [I64(index)]), kind.as_pointer())


def _load(b: Builder, words: Value, index: int, kind: Any) -> Value:
    return b.load(address(b, words, index, kind), align=4)


def _add_word(b: Builder, rows: Rows, x: Value, k: int, w: Value) -> Rows:
    return [_dot(b, s, _word(b, x, row * ROW_WORDS + k, w), w) for row, s in enumerate(rows)]


def unpacked(
    b: Builder, unit: Value, bits: int, lane: int, lanes: int, signed: bool = True
) -> Iterator[Value]:
    halves, shift = ir.VectorType(I16, 2 * lanes), b.ashr if signed else b.lshr
    for first in range(0, UNIT * bits, bits):
        high, low = (
            _load(b, unit, bit // 16 * LANES + lane, halves) for bit in (first, first + bits - 1)
        )
        if first % 16 + bits > 16:
            name = f"llvm.fshl.v{halves.count}i16"
            joined = b.intrinsic(name, halves, high, low, halves(first % 16))
        else:
            joined = b.shl(high, halves(first % 16))
        yield b.bitcast(shift(joined, halves(16 - bits)), ir.VectorType(I32, lanes))


def add_words(
    b: Builder,
    tile: Value,
    x: Value,
    weights: Callable[[int, int], Iterator[Value]],
    wanted: range,
    ahead: Value,
    lines: int,
) -> Value:
    """For the `wanted` words of a unit, which `weights` gives from a first lane and a count.

    Over a whole unit, `lines` from `ahead` on are prefetched, evenly: a burst would stall the sums.
    """
    lanes = LANES if tile.type.count <= ISA.tile_rows else 2 * ISA.lanes
    turns = UNIT * LANES // lanes

    def add(lane: int, rows: Rows) -> Rows:
        for k, w in itertools.islice(enumerate(weights(lane, lanes)), wanted.start, wanted.stop):
            turn = lane // lanes * UNIT + k
            for line in range(turn * lines // turns, (turn + 1) * lines // turns):
                prefetch_once(b, b.gep(ahead, [I64(64 * line)]))
            rows = _add_word(b, rows, x, k, w)
            if _PIECE < LANES:
                # Or LLVM would bunch the prefetches, and spill operands that it could load again.
                b.fence("seq_cst", "singlethread")
        return rows

    return _map_pieces(b, tile, add, lanes)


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
    for row in range(tile.type.count):
        tile = b.insert_value(tile, _load(b, sums, row * LANES, tile.type.element), row)
    return tile


@primitive(types.void)
def store_tile(b: Builder, sums: Value, tile: Value) -> None:
    for row in range(tile.type.count):
        b.store(
            b.extract_value(tile, row), address(b, sums, row * LANES, tile.type.element), align=4
        )


@primitive(_first)
def add_product(b: Builder, tile: Value, x: Value, w: Value) -> Value:
    """Each row gains its word of `x` times the vector at `w`."""
    return _map_pieces(
        b, tile, lambda lane, rows: _add_word(b, rows, x, 0, _load(b, w, lane, rows[0].type))
    )


@primitive(_first)
def add_packed_product(
    b: Builder, tile: Value, x: Value, unit: Value, bits: Value, ahead: Value
) -> Value:
    """`add_product` for each word of a unit, unpacked in registers."""
    weights = functools.partial(unpacked, b, unit, bits.constant)
    return add_words(b, tile, x, weights, range(UNIT), ahead, 2 * bits.constant)


@primitive(types.void)
def unpack_unit(b: Builder, out: Value, unit: Value, bits: Value) -> None:
    for k, w in enumerate(unpacked(b, unit, bits.constant, 0, LANES)):
        b.store(w, address(b, out, k * LANES, w.type), align=4)


@primitive(_first)
def add_crossed_product(b: Builder, tile: Value, x: Value, w: Value) -> Value:
    """Each row gains (x0 + w1) * (x1 + w0), on int16 pairs. Word 1 is word 0's PARTNER."""

    def crossed(index: int, weights: Value) -> Value:
        word = _word(b, x, index, weights)
        return b.bitcast(b.add(b.pairs(word), b.pairs(weights)), weights.type)

    def add(lane: int, rows: Rows) -> Rows:
        w0, w1 = (_load(b, w, k * LANES + lane, rows[0].type) for k in (0, PARTNER))
        return [
            _dot(b, sums, crossed(row * ROW_WORDS, w1), crossed(row * ROW_WORDS + PARTNER, w0))
            for row, sums in enumerate(rows)
        ]

    return _map_pieces(b, tile, add)
