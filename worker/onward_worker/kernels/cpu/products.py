"""Linear layers: encode the rows, then multiply them by each panel of weights."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from onward_worker.kernels.cpu.compiler import inline
from onward_worker.kernels.cpu.encoding import copy_row, padded, rotate_row, round_row, words_for
from onward_worker.kernels.cpu.functions import activate
from onward_worker.kernels.cpu.launching import Constant, launch, output, task_rows
from onward_worker.kernels.cpu.primitive import LANES, Pointer
from onward_worker.kernels.cpu.tile_primitives import ROW_WORDS, UNIT
from onward_worker.kernels.cpu.tiles import (
    FEW_ROWS,
    TILE_ROWS,
    crossed_words,
    multiply,
    multiply_packed,
    tile_count,
    unpack,
)
from onward_worker.kernels.cpu.vectors import (
    bits_of,
    holds_floats,
    load,
    multiply_add,
    prefetch,
    recast,
    scratch,
    store,
    to_floats,
)
from onward_worker.kernels.cpu.weights import MAX_ACTIVATION, PackedWeight

_BLOCK_ROWS = 132
"""Rows that share one unpacking of the weights, and stay in the core's own cache."""
_ENCODE_ROWS = 8
_PREFETCH_BYTES = 6144


def linear(x: Tensor, weight: PackedWeight) -> Tensor:
    matrix, width = weight.matrix, x.shape[1]
    words = words_for(width, exact=matrix.dtype == torch.float32)
    # One more block than needed, for the extra row that `multiply_packed` may read.
    encoded = output(x, (-(-words // ROW_WORDS) + 1) * ROW_WORDS, dtype=matrix.dtype)
    scales, surplus = output(x), output(x, dtype=torch.int32)
    rows = (encoded, len(x) * ROW_WORDS, scales, surplus)
    launch(_encode, x, x, width, int(weight.max_input_norm), *rows, rows_per_task=_ENCODE_ROWS)

    out = output(x, weight.outputs)
    columns = (matrix, Constant(weight.bits), weight.scales, weight.surplus, weight.bias)
    arguments = (*rows, *columns, weight.gated, weight.activation, words, out, weight.outputs)
    strips = -(-weight.outputs // LANES)
    launch(_multiply, x, *arguments, rows_per_task=_BLOCK_ROWS, splits=strips, streams=matrix)
    return out


def _encode(
    task: int,
    rows: int,
    x: Pointer,
    width: int,
    max_norm: int,
    encoded: Pointer,
    block_stride: int,
    scales: Pointer,
    surplus: Pointer,
) -> None:
    rotated = scratch(x, padded(width))
    for row in task_rows(task, rows, _ENCODE_ROWS):
        source, into = x + row * width, encoded + row * ROW_WORDS
        if holds_floats(encoded):
            copy_row(source, width, into, block_stride)
            scales[row] = 1
        else:
            step = rotate_row(source, width, rotated, float(MAX_ACTIVATION), float(max_norm))
            scales[row], surplus[row] = round_row(rotated, width, step, into, block_stride)


def _multiply(
    task: int,
    rows: int,
    encoded: Pointer,
    block_stride: int,
    row_scales: Pointer,
    row_surplus: Pointer,
    matrix: Pointer,
    bits: int,
    scales: Pointer,
    surplus: Pointer,
    bias: Pointer,
    gated: int,
    activation: int,
    words: int,
    out: Pointer,
    outputs: int,
) -> None:
    """One block of rows by 32 outputs. The rows are shared evenly among the blocks."""
    block, strip = divmod(task, -(-outputs // LANES))
    blocks, parts = -(-rows // _BLOCK_ROWS), 1 + gated
    height = -(-rows // (TILE_ROWS * blocks)) * TILE_ROWS
    first = block * height
    count = min(height, rows - first)
    if count <= 0:
        return
    x = encoded + first * ROW_WORDS
    sums, unpacked = scratch(matrix, _BLOCK_ROWS * LANES), scratch(matrix, ROW_WORDS * LANES)
    for panel in range(strip * parts, (strip + 1) * parts):
        column, cell = strip * LANES, panel * LANES
        for i in range(cell, cell + LANES, LANES // 2):
            prefetch(scales + i)
            prefetch(surplus + i)
            prefetch(bias + i)
        stored = matrix + panel * words // UNIT * bits * LANES
        crossed = _multiply_panel(sums, x, block_stride, count, stored, words, bits, unpacked)

        scale, extra, offset = load(scales + cell), load(surplus + cell), load(bias + cell)
        for row in range(first, first + count):
            raw = load(sums + (row - first) * LANES)
            y = to_floats(bits_of(raw) - extra - row_surplus[row]) if crossed else to_floats(raw)
            y = multiply_add(y, scale * row_scales[row], offset)
            into = out + row * outputs + column
            if gated and panel % 2:
                y = y * load(into, outputs - column)
            elif gated or activation:
                y = activate(y, activation)
            store(into, y, outputs - column)


@inline
def _multiply_panel(
    sums: Pointer,
    x: Pointer,
    block_stride: int,
    rows: int,
    stored: Pointer,
    words: int,
    bits: Any,
    unpacked: Pointer,
) -> bool:
    """Returns whether the sums include Winograd's surplus."""
    # The next block streams in from memory at an even pace while this one is worked on.
    block_bytes = ROW_WORDS // UNIT * bits * LANES * 4
    pace = -(-block_bytes // (ROW_WORDS * tile_count(rows)))
    for first in range(0, words, ROW_WORDS):
        count, fresh = min(ROW_WORDS, words - first), first == 0
        ahead = recast(stored, np.uint8) + block_bytes
        pairs, packed = recast(x, np.int32), recast(stored, np.int32)
        if holds_floats(stored):
            multiply(sums, x, stored, rows, count, 0, fresh, ahead, pace)
        elif rows <= FEW_ROWS:
            ahead = recast(stored, np.uint8) + _PREFETCH_BYTES
            multiply_packed(recast(sums, np.int32), pairs, packed, rows, count, bits, fresh, ahead)
        else:
            unpack(recast(unpacked, np.int32), packed, count, bits)
            crossed = crossed_words(x, count)
            multiply(sums, x, unpacked, rows, count, crossed, fresh, ahead, pace)
        stored += count // UNIT * bits * LANES
        x += block_stride
    return not holds_floats(stored) and rows > FEW_ROWS
