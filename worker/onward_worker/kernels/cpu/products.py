"""Linear layers: encode the rows, then multiply them by each panel of weights."""

import numpy as np
import torch
from torch import Tensor

from onward_worker.kernels.cpu.compiler import inline
from onward_worker.kernels.cpu.encoding import encode_row, words_for
from onward_worker.kernels.cpu.functions import silu
from onward_worker.kernels.cpu.launching import launch, output, task_rows
from onward_worker.kernels.cpu.primitive import LANES, Pointer
from onward_worker.kernels.cpu.tile_primitives import ROW_WORDS
from onward_worker.kernels.cpu.tiles import crossed_words, multiply, tile_count
from onward_worker.kernels.cpu.vectors import (
    bits_of,
    holds_floats,
    load,
    multiply_add,
    recast,
    scratch,
    store,
    to_floats,
)
from onward_worker.kernels.cpu.weights import MAX_ACTIVATION, PackedWeight, panel_vectors, unpack

_BLOCK_ROWS = 256
"""Rows that share one unpacking of the weights, and stay in the core's own cache."""
_ENCODE_ROWS = 8
_PREFETCH_MARGIN = 2048


def linear(x: Tensor, weight: PackedWeight) -> Tensor:
    matrix, width = weight.matrix, x.shape[1]
    words = words_for(width, exact=matrix.dtype == torch.float32)
    encoded = output(x, -(-words // ROW_WORDS) * ROW_WORDS, dtype=matrix.dtype)
    scales, surplus = output(x), output(x, dtype=torch.int32)
    rows = (encoded, len(x) * ROW_WORDS, scales, surplus)
    launch(_encode, x, x, width, int(weight.max_input_norm), *rows, rows_per_task=_ENCODE_ROWS)

    out = output(x, weight.outputs)
    columns = (matrix, weight.scales, weight.surplus, weight.bias, weight.gated)
    arguments = (*rows, *columns, words, out, weight.outputs)
    launch(_multiply, x, *arguments, rows_per_task=_BLOCK_ROWS, splits=-(-weight.outputs // LANES))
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
    rotated = scratch(x, width + 2 * LANES)
    for row in task_rows(task, rows, _ENCODE_ROWS):
        into = encoded + row * ROW_WORDS
        scales[row], surplus[row] = encode_row(
            x + row * width, width, rotated, into, block_stride, float(MAX_ACTIVATION), max_norm
        )


def _multiply(
    task: int,
    rows: int,
    encoded: Pointer,
    block_stride: int,
    row_scales: Pointer,
    row_surplus: Pointer,
    matrix: Pointer,
    scales: Pointer,
    surplus: Pointer,
    bias: Pointer,
    gated: int,
    words: int,
    out: Pointer,
    outputs: int,
) -> None:
    """One block of rows by 32 outputs. The rows are shared evenly among the blocks."""
    block, strip = divmod(task, -(-outputs // LANES))
    blocks, parts = -(-rows // _BLOCK_ROWS), 1 + gated
    height = -(-rows // (4 * blocks)) * 4
    first = block * height
    count = min(height, rows - first)
    sums, unpacked = scratch(matrix, _BLOCK_ROWS * LANES), scratch(matrix, ROW_WORDS * LANES)
    for panel in range(strip * parts, (strip + 1) * parts):
        stored = matrix + panel * panel_vectors(matrix, words) * LANES
        _multiply_panel(
            sums, encoded + first * ROW_WORDS, block_stride, count, stored, words, unpacked
        )

        column, cell = strip * LANES, panel * LANES
        scale, extra, offset = load(scales + cell), load(surplus + cell), load(bias + cell)
        for row in range(first, first + count):
            raw = load(sums + (row - first) * LANES)
            if holds_floats(sums):
                y = to_floats(raw)
            else:
                y = to_floats(bits_of(raw) - extra - row_surplus[row])
            y = multiply_add(y, scale * row_scales[row], offset)
            into = out + row * outputs + column
            if gated:
                y = y * load(into, outputs - column) if panel % 2 else silu(y)
            store(into, y, outputs - column)


@inline
def _multiply_panel(
    sums: Pointer,
    x: Pointer,
    block_stride: int,
    rows: int,
    stored: Pointer,
    words: int,
    unpacked: Pointer,
) -> None:
    # The next block streams in from memory at an even pace while this one is worked on.
    block_bytes = panel_vectors(stored, ROW_WORDS) * LANES * 4
    pace = -(-block_bytes // (ROW_WORDS * (tile_count(rows) + (not holds_floats(stored)))))
    for first in range(0, words, ROW_WORDS):
        count = min(ROW_WORDS, words - first)
        ahead, panel = recast(stored, np.uint8) + block_bytes + _PREFETCH_MARGIN, stored
        if not holds_floats(stored):
            unpack(recast(stored, np.int32), count, recast(unpacked, np.int32), ahead, pace)
            ahead, panel = ahead + count * pace, unpacked
        multiply(sums, x, panel, rows, count, crossed_words(x, count), first == 0, ahead, pace)
        stored += panel_vectors(stored, count) * LANES
        x += block_stride
