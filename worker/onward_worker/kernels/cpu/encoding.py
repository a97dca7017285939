"""Turns a row of activations or weights into the words that the matmul takes.

Float32 words are the row itself. For integer words, the columns are equalized, and each 64 values
pass through a Hadamard transform, which spreads outliers and leaves dot products as they were. They
are then rounded with one scale for the whole row.
"""

import math
from typing import Any

import numpy as np

from onward_worker.kernels.cpu.compiler import inline, subroutine
from onward_worker.kernels.cpu.functions import magnitude, maximum, to_int16
from onward_worker.kernels.cpu.primitive import LANES, Pointer, Vector
from onward_worker.kernels.cpu.tile_primitives import ROW_WORDS
from onward_worker.kernels.cpu.tiles import surplus
from onward_worker.kernels.cpu.vectors import (
    lane_ids,
    largest,
    load,
    multiply_add,
    recast,
    splat,
    store,
    swap_lanes,
    total,
    where,
)

GROUP = 2 * LANES
GAIN = math.sqrt(GROUP)
"""The transform lengthens a row by this factor."""


def words_for(width: int, exact: bool) -> int:
    return -(-width // GROUP) * (GROUP if exact else GROUP // 2)


@inline
def padded(width: int) -> int:
    return (width + GROUP - 1) // GROUP * GROUP


@inline
def copy_row(row: Pointer, width: int, out: Pointer, block_stride: int) -> None:
    """Write float32 words, with `block_stride` between each ROW_WORDS and the next."""
    for i in range(0, padded(width), LANES):
        store(out + i // ROW_WORDS * block_stride + i % ROW_WORDS, load(row + i, width - i))


@subroutine
def rotate_row(
    row: Pointer, factors: Pointer, width: int, rotated: Pointer, max_value: Any, max_norm: Any
) -> Any:
    """Transform the row times the `factors`, and return `step_size` for the result."""
    peak = squares = splat(0.0)
    for i in range(0, padded(width), GROUP):
        j = i + LANES
        low = load(row + i, width - i) * load(factors + i, width - i)
        high = load(row + j, width - j) * load(factors + j, width - j)
        low, high = hadamard(low, high)
        store(rotated + i, low)
        store(rotated + j, high)
        peak = maximum(peak, maximum(magnitude(low), magnitude(high)))
        squares = squares + multiply_add(low, low, high * high)
    return step_size(peak, squares, max_value, max_norm)


@subroutine
def round_row(
    rotated: Pointer, width: int, step: Any, out: Pointer, block_stride: int
) -> tuple[Any, Any]:
    """Write integer words, laid out as by `copy_row`. Returns their scale and their surplus."""
    extra = 0
    for first in range(0, padded(width), 2 * ROW_WORDS):
        count = min(2 * ROW_WORDS, padded(width) - first)
        for i in range(0, count, LANES):
            store(recast(out, np.int16) + i, to_int16(load(rotated + first + i), 1 / step))
        extra += surplus(out, count // 2)
        out += block_stride
    return np.float32(step / GAIN), np.int32(extra)


@inline
def step_size(peak: Vector, squares: Vector, max_value: float, max_norm: float) -> Any:
    """The finest rounding step within both limits. NaN if any value is not finite."""
    norm = math.sqrt(total(squares))
    return np.float32(max(largest(peak) / max_value, norm / max_norm, 1e-30) + 0 * norm)


@inline
def hadamard(low: Vector, high: Vector) -> tuple[Vector, Vector]:
    """Of one GROUP. Apart from its GAIN, the transform is its own inverse."""
    low, high = _hadamard(low), _hadamard(high)
    return low + high, low - high


@inline
def _hadamard(x: Vector) -> Vector:
    x = multiply_add(x, _signs(1), swap_lanes(x, 1))
    x = multiply_add(x, _signs(2), swap_lanes(x, 2))
    x = multiply_add(x, _signs(4), swap_lanes(x, 4))
    x = multiply_add(x, _signs(8), swap_lanes(x, 8))
    return multiply_add(x, _signs(16), swap_lanes(x, 16))


@inline
def _signs(distance: int) -> Vector:
    return where(lane_ids() & distance == 0, splat(1.0), -1.0)
