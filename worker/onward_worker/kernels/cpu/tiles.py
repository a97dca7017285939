"""The inner loop of every matmul, in linear layers and in attention alike.

Winograd's identity, x0*w0 + x1*w1 = (x0 + w1)*(x1 + w0) - x0*x1 - w0*w1, trades a multiplication
for two additions. Its last two terms, the surplus, belong to one row or one column and are
subtracted once. The share of words that are crossed keeps adders and multipliers equally busy.
Integer sums are exact, so the result is the same with it and without.
"""

from typing import Any

import numpy as np

from onward_worker.kernels.cpu.compiler import inline, subroutine
from onward_worker.kernels.cpu.isa import CROSSING_PERIOD, ISA
from onward_worker.kernels.cpu.primitive import LANES, Pointer
from onward_worker.kernels.cpu.tile_primitives import (
    PARTNER,
    ROW_WORDS,
    UNIT,
    add_crossed_product,
    add_packed_product,
    add_product,
    dot,
    load_tile,
    store_tile,
    unpack_unit,
    zero_tile,
)
from onward_worker.kernels.cpu.vectors import (
    holds_floats,
    lane_ids,
    load,
    prefetch,
    prefetch_once,
    recast,
    splat,
    swap_lanes,
    total,
    where,
)

TILE_ROWS = ISA.tile_rows
_EIGHT, _FOUR, _TWO = (min(rows, TILE_ROWS) for rows in (8, 4, 2))
FEW_ROWS = min(8, 2 * TILE_ROWS)
_QUARTER, _HALF, _THREE_QUARTERS = (max(FEW_ROWS * n // 4, 1) for n in (1, 2, 3))
_PERIOD_WORDS = max(CROSSING_PERIOD * PARTNER, LANES)


@inline
def crossed_words(x: Pointer, words: int) -> int:
    """How many of a row's leading words go through Winograd's identity."""
    return words - words % _PERIOD_WORDS if CROSSING_PERIOD and not holds_floats(x) else 0


@inline
def surplus(x: Pointer, words: int) -> Any:
    """What crossing adds to the sums of one row of `x`."""
    pairs, sums = recast(x, np.int32), splat(0)
    for first in range(0, crossed_words(x, words), _PERIOD_WORDS):
        if PARTNER == 1:
            both = load(pairs + first)
            sums = dot(sums, where(lane_ids() & 1 == 0, both, 0), swap_lanes(both, 1))
        else:
            sums = dot(sums, load(pairs + first), load(pairs + first + PARTNER))
    return total(sums)


@inline
def tile_count(rows: int) -> int:
    """How many passes `multiply` makes over the panel."""
    passes = 0
    for height in (TILE_ROWS, _EIGHT, _FOUR, _TWO, 1):
        passes += rows // height
        rows %= height
    return passes


@subroutine
def multiply(
    sums: Pointer,
    x: Pointer,
    panel: Pointer,
    rows: int,
    words: int,
    crossed: int,
    fresh: bool,
    ahead: Pointer,
    pace: int,
) -> None:
    """sums[rows, 32] += x[rows, words] @ panel[words, 32], starting from zeros if `fresh`.

    Meanwhile it prefetches from `ahead` on, `pace` bytes for each word of each pass.
    """
    operands = (sums, x, panel, rows, words, crossed, fresh, pace)
    row, ahead = _sweep(zero_tile(x, TILE_ROWS), np.int64(0), ahead, operands)
    row, ahead = _sweep(zero_tile(x, _EIGHT), row, ahead, operands)
    row, ahead = _sweep(zero_tile(x, _FOUR), row, ahead, operands)
    row, ahead = _sweep(zero_tile(x, _TWO), row, ahead, operands)
    _sweep(zero_tile(x, 1), row, ahead, operands)


@inline
def _sweep(zeros: Any, row: Any, ahead: Pointer, operands: Any) -> tuple[int, Pointer]:
    """Take as many tiles of this height as fit."""
    sums, x, panel, rows, words, crossed, fresh, pace = operands
    while row + len(zeros) <= rows:
        tile = zeros if fresh else load_tile(zeros, sums + row * LANES)
        left = x + row * ROW_WORDS
        if CROSSING_PERIOD and not holds_floats(x):
            for first in range(0, crossed, CROSSING_PERIOD * PARTNER):
                for k in range(first, first + PARTNER):
                    tile = add_crossed_product(tile, left + k, panel + k * LANES)
                    if CROSSING_PERIOD == 3:
                        third = k + 2 * PARTNER
                        tile = add_product(tile, left + third, panel + third * LANES)
                    prefetch_once(ahead)
                    prefetch_once(ahead + 64)
                    ahead += CROSSING_PERIOD * pace
        for k in range(crossed, words):
            tile = add_product(tile, left + k, panel + k * LANES)
            prefetch(ahead)
            prefetch(ahead + 64)
            ahead += pace
        store_tile(sums + row * LANES, tile)
        row += len(zeros)
    return row, ahead


@inline
def multiply_packed(
    sums: Pointer,
    x: Pointer,
    packed: Pointer,
    rows: int,
    words: int,
    bits: Any,
    fresh: bool,
    ahead: Pointer,
) -> None:
    """`multiply` for up to FEW_ROWS, in one pass that unpacks the weights in registers.

    It may read and write one row more than asked for.
    """
    operands = (sums, x, packed, words, fresh, ahead)
    if rows == 1:
        _sweep_packed(zero_tile(x, 1), bits, operands)
    elif rows <= _QUARTER:
        _sweep_packed(zero_tile(x, _QUARTER), bits, operands)
    elif rows <= _HALF:
        _sweep_packed(zero_tile(x, _HALF), bits, operands)
    elif rows <= _THREE_QUARTERS:
        _sweep_packed(zero_tile(x, _THREE_QUARTERS), bits, operands)
    else:
        _sweep_packed(zero_tile(x, FEW_ROWS), bits, operands)


@inline
def _sweep_packed(zeros: Any, bits: Any, operands: Any) -> None:
    sums, x, packed, words, fresh, ahead = operands
    tile = zeros if fresh else load_tile(zeros, sums)
    for unit in range(words // UNIT):
        first = unit * bits * LANES
        tile = add_packed_product(tile, x + unit * UNIT, packed + first, bits, ahead + 4 * first)
    store_tile(sums, tile)


@inline
def unpack(out: Pointer, packed: Pointer, words: int, bits: Any) -> None:
    for unit in range(words // UNIT):
        unpack_unit(out + unit * UNIT * LANES, packed + unit * bits * LANES, bits)
