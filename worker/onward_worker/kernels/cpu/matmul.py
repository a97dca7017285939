"""Linear layers: encode the rows, then multiply them by each panel of weights."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from onward_worker.kernels.cpu.blocks import (
    BLOCK_ROWS,
    ENCODE_ROWS,
    PREFETCH_BYTES,
    find_block,
    store_outputs,
)
from onward_worker.kernels.cpu.coded_matmul import multiply_codes
from onward_worker.kernels.cpu.coded_weights import CodedWeight
from onward_worker.kernels.cpu.compiler import inline
from onward_worker.kernels.cpu.encoding import copy_row, padded, rotate_row, round_row
from onward_worker.kernels.cpu.launching import Constant, launch, output, task_rows
from onward_worker.kernels.cpu.primitive import LANES, Pointer
from onward_worker.kernels.cpu.tile_primitives import ROW_WORDS, UNIT
from onward_worker.kernels.cpu.tiles import (
    FEW_ROWS,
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
    to_floats,
)
from onward_worker.kernels.cpu.weights import MAX_ACTIVATION, PackedWeight


class EncodedRows(NamedTuple):
    words: Tensor
    block_stride: int
    scales: Tensor
    surplus: Tensor

    @classmethod
    def allocate(cls, like: Tensor, weight: PackedWeight, copies: int = 1) -> "EncodedRows":
        # One more block than needed, for the extra row that `multiply_packed` may read.
        blocks, stride = -(-weight.words // ROW_WORDS) + 1, copies * ROW_WORDS
        words = output(like, blocks * stride, dtype=weight.matrix.dtype)
        scales, surplus = output(like, copies), output(like, copies, dtype=torch.int32)
        return cls(words, len(like) * stride, scales, surplus)


def linear(x: Tensor, weight: PackedWeight | CodedWeight) -> Tensor:
    if isinstance(weight, CodedWeight):
        return multiply_codes(x, weight)
    rows, norm = EncodedRows.allocate(x, weight), int(weight.max_input_norm)
    launch(_encode, x, x, weight.input_scales, x.shape[1], norm, *rows, rows_per_task=ENCODE_ROWS)
    out = output(x, weight.outputs)
    multiply_rows(rows, weight, out)
    return out


def multiply_rows(
    rows: EncodedRows,
    weight: PackedWeight,
    out: Tensor,
    tiles: Tensor | None = None,
    tile_count: Tensor | None = None,
) -> None:
    """A stack of matrices has `tiles`."""
    matrix, strips = weight.matrix, -(-weight.outputs // LANES)
    columns = (matrix, Constant(weight.bits), weight.scales, weight.surplus, weight.bias)
    operands = (*rows, *columns, weight.gated, weight.activation, weight.words, out, weight.outputs)
    if tile_count is None:
        dense = (*operands, rows.surplus, False)
        launch(_multiply, out, *dense, rows_per_task=BLOCK_ROWS, splits=strips, streams=matrix)
    else:
        launch(_multiply, tile_count, *operands, tiles, True, splits=strips)


def _encode(
    task: int,
    rows: int,
    x: Pointer,
    input_scales: Pointer,
    width: int,
    max_norm: int,
    encoded: Pointer,
    block_stride: int,
    scales: Pointer,
    surplus: Pointer,
) -> None:
    rotated, into = scratch(x, padded(width)), (encoded, block_stride, scales, surplus)
    for row in task_rows(task, rows, ENCODE_ROWS):
        encode_row(x + row * width, input_scales, width, max_norm, rotated, into, row)


@inline
def encode_row(
    x: Pointer, factors: Pointer, width: int, max_norm: int, rotated: Pointer, into: Any, row: int
) -> None:
    encoded, block_stride, scales, surplus = into
    words = encoded + row * ROW_WORDS
    if holds_floats(encoded):
        copy_row(x, width, words, block_stride)
        scales[row] = 1
    else:
        step = rotate_row(x, factors, width, rotated, float(MAX_ACTIVATION), float(max_norm))
        scales[row], surplus[row] = round_row(rotated, width, step, words, block_stride)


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
    tiles: Pointer,
    stacked: int,
) -> None:
    parts, panel_size = 1 + gated, words // UNIT * bits * LANES
    block = find_block(task, rows, outputs, tiles, stacked, matrix, parts * panel_size)
    strip, column, first, count = block
    if count <= 0:
        return
    x = encoded + first * ROW_WORDS
    sums, unpacked = scratch(matrix, BLOCK_ROWS * LANES), scratch(matrix, ROW_WORDS * LANES)
    for panel in range(strip * parts, (strip + 1) * parts):
        cell = panel * LANES
        for i in range(cell, cell + LANES, LANES // 2):
            prefetch(scales + i)
            prefetch(surplus + i)
            prefetch(bias + i)
        stored = matrix + panel * panel_size
        crossed = _multiply_panel(sums, x, block_stride, count, stored, words, bits, unpacked)

        scale, extra, offset = load(scales + cell), load(surplus + cell), load(bias + cell)
        for row in range(first, first + count):
            raw = load(sums + (row - first) * LANES)
            y = to_floats(bits_of(raw) - extra - row_surplus[row]) if crossed else to_floats(raw)
            y = multiply_add(y, scale * row_scales[row], offset)
            into = out + row * outputs + column
            store_outputs(into, y, outputs - column, panel, gated, activation)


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
            ahead = recast(stored, np.uint8) + PREFETCH_BYTES
            multiply_packed(recast(sums, np.int32), pairs, packed, rows, count, bits, fresh, ahead)
        else:
            unpack(recast(unpacked, np.int32), packed, count, bits)
            crossed = crossed_words(x, count)
            multiply(sums, x, unpacked, rows, count, crossed, fresh, ahead, pace)
        stored += count // UNIT * bits * LANES
        x += block_stride
    return not holds_floats(stored) and rows > FEW_ROWS
