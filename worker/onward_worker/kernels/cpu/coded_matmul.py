"""Linear layers on a quantized checkpoint's own codes.

Each row of inputs is rounded to 16 bits. A group's products add up exactly, as integers, and the
groups then add up as floats in their order, so a row's result does not depend on its batch.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from onward_protocol.arrays import ceil_div
from onward_worker.kernels.cpu.blocks import (
    BLOCK_ROWS,
    ENCODE_ROWS,
    PREFETCH_BYTES,
    find_block,
    store_outputs,
)
from onward_worker.kernels.cpu.code_primitives import (
    UNIT_INPUTS,
    CodeLayout,
    add_code_product,
    add_scaled,
    group_scales,
    layout_sizes,
    unpack_codes,
)
from onward_worker.kernels.cpu.coded_weights import MAX_SPAN, CodedWeight
from onward_worker.kernels.cpu.compiler import inline
from onward_worker.kernels.cpu.functions import magnitude, maximum, to_int16
from onward_worker.kernels.cpu.launching import Constant, launch, output, task_rows
from onward_worker.kernels.cpu.primitive import LANES, Pointer
from onward_worker.kernels.cpu.tile_primitives import ROW_WORDS, UNIT, add_product, zero_tile
from onward_worker.kernels.cpu.tiles import TILE_ROWS
from onward_worker.kernels.cpu.vectors import (
    largest,
    load,
    multiply_add,
    prefetch,
    prefetch_once,
    recast,
    scratch,
    splat,
    store,
    total,
)

_SUMS = MAX_SPAN // 2
"""Encoded rows come in chunks of MAX_SPAN inputs. From this word on, each has its groups' sums."""
_MAX_GROUPS = MAX_SPAN // UNIT
_MAX_INPUT = 32_766.0
_FEW_ROWS = min(4, TILE_ROWS)
"""Up to this many, the codes are unpacked in registers."""
_TWO, _THREE = (min(rows, TILE_ROWS) for rows in (2, 3))


def multiply_codes(x: Tensor, weight: CodedWeight) -> Tensor:
    rows, out = _allocate(x, weight, 1), output(x, weight.outputs)
    launch(_encode_inputs, x, x, *_encoding(weight), *rows, rows_per_task=ENCODE_ROWS)
    operands, strips = _operands(rows, weight, out), ceil_div(weight.outputs, LANES)
    given = (*operands, weight.levels, False)
    launch(
        _multiply_codes, out, *given, rows_per_task=BLOCK_ROWS, splits=strips, streams=weight.matrix
    )
    return out


def multiply_expert_codes(
    x: Tensor, weight: CodedWeight, tokens: Tensor, tiles: Tensor, tile_count: Tensor
) -> Tensor:
    """`tokens` is [tokens, choices]: the token of each sorted row."""
    rows, out = _allocate(x, weight, tokens.shape[1]), output(x, tokens.shape[1], weight.outputs)
    launch(
        _encode_expert_inputs, tile_count, x, *_encoding(weight), *rows, x.ndim == 2, tokens, tiles
    )
    strips = ceil_div(weight.outputs, LANES)
    launch(_multiply_codes, tile_count, *_operands(rows, weight, out), tiles, True, splits=strips)
    return out


def _allocate(like: Tensor, weight: CodedWeight, copies: int) -> tuple[Tensor, int, Tensor]:
    """The encoded words, the stride of their chunks, and each row's scale."""
    stride = copies * ROW_WORDS
    words = output(like, ceil_div(weight.inputs, MAX_SPAN) * stride, dtype=torch.int32)
    return words, len(like) * stride, output(like, copies)


def _encoding(weight: CodedWeight) -> tuple[Any, ...]:
    group = Constant(CodeLayout.of(weight.layout).group)
    return weight.input_scales, *weight.input_order, weight.inputs, weight.padded_inputs, group


def _operands(rows: tuple[Any, ...], weight: CodedWeight, out: Tensor) -> tuple[Any, ...]:
    codes = (weight.matrix, Constant(weight.layout), weight.levels, weight.padded_inputs)
    return (
        *rows,
        *codes,
        weight.scales,
        weight.bias,
        weight.gated,
        weight.activation,
        out,
        weight.outputs,
    )


def _encode_inputs(
    task: int,
    rows: int,
    x: Pointer,
    factors: Pointer,
    order: Pointer,
    has_order: int,
    width: int,
    padded: int,
    group: int,
    encoded: Pointer,
    chunk_stride: int,
    scales: Pointer,
) -> None:
    spare, shape = scratch(x, padded), (has_order, width, padded, group, chunk_stride)
    for row in task_rows(task, rows, ENCODE_ROWS):
        into = encoded + row * ROW_WORDS
        scales[row] = _encode_row(x + row * width, factors, order, shape, spare, into)


def _encode_expert_inputs(
    task: int,
    _: int,
    x: Pointer,
    factors: Pointer,
    order: Pointer,
    has_order: int,
    width: int,
    padded: int,
    group: int,
    encoded: Pointer,
    chunk_stride: int,
    scales: Pointer,
    by_token: int,
    tokens: Pointer,
    tiles: Pointer,
) -> None:
    spare, shape = scratch(x, padded), (has_order, width, padded, group, chunk_stride)
    tile = tiles + 3 * task
    own = tile[0] * width
    for place in range(tile[1], tile[1] + tile[2]):
        row, into = x + (tokens[place] if by_token else place) * width, encoded + place * ROW_WORDS
        scales[place] = _encode_row(row, factors + own, order + own, shape, spare, into)


@inline
def _encode_row(
    x: Pointer, factors: Pointer, order: Pointer, shape: Any, spare: Pointer, out: Pointer
) -> Any:
    """Returns the row's scale, which is NaN if any value is not finite."""
    has_order, width, padded, group, chunk_stride = shape
    for i in range(0, padded, LANES):
        store(spare + i, load(x + i, width - i) * load(factors + i, width - i))
    if has_order:
        for i in range(width):
            spare[i] = x[order[i]] * factors[order[i]]
    peak = nans = splat(0.0)
    for i in range(0, padded, LANES):
        peak, nans = maximum(peak, magnitude(load(spare + i))), nans + load(spare + i) * 0
    step = np.float32(max(largest(peak) / _MAX_INPUT, 1e-30) + total(nans))
    for first in range(0, padded, MAX_SPAN):
        count, halves = min(MAX_SPAN, padded - first), recast(out, np.int16)
        for i in range(0, count, LANES):
            store(halves + i, to_int16(load(spare + first + i), 1 / step))
        for index in range(count // group):
            inputs = np.int32(0)
            for i in range(group):
                inputs = np.int32(inputs + halves[index * group + i])
            recast(out + _SUMS, np.float32)[index] = inputs
        out += chunk_stride
    return step


def _multiply_codes(
    task: int,
    rows: int,
    encoded: Pointer,
    chunk_stride: int,
    row_scales: Pointer,
    matrix: Pointer,
    layout: int,
    levels: Pointer,
    inputs: int,
    scales: Pointer,
    bias: Pointer,
    gated: int,
    activation: int,
    out: Pointer,
    outputs: int,
    tiles: Pointer,
    stacked: int,
) -> None:
    _, span, span_bytes = layout_sizes(layout)
    parts, panel_words = 1 + gated, inputs // span * span_bytes // 4
    block = find_block(task, rows, outputs, tiles, stacked, matrix, parts * panel_words)
    strip, column, first, count = block
    if count <= 0:
        return
    x, sums = encoded + first * ROW_WORDS, scratch(out, BLOCK_ROWS * LANES)
    spare = scratch(matrix, _SUMS * LANES), scratch(out, 2 * _MAX_GROUPS * LANES)
    for panel in range(strip * parts, (strip + 1) * parts):
        cell = panel * LANES
        for i in range(cell, cell + LANES, LANES // 2):
            prefetch(scales + i)
            prefetch(bias + i)
        for row in range(count):
            store(sums + row * LANES, splat(0.0))
        stored = recast(matrix + panel * panel_words, np.uint8)
        operands = (sums, x, chunk_stride, stored, inputs, levels)
        if count == 1:
            _sweep_codes(zero_tile(x, 1), layout, operands)
        elif count > _FEW_ROWS:
            _multiply_unpacked(count, layout, operands, spare)
        elif count == 2:
            _sweep_codes(zero_tile(x, _TWO), layout, operands)
        elif count == 3:
            _sweep_codes(zero_tile(x, _THREE), layout, operands)
        else:
            _sweep_codes(zero_tile(x, _FEW_ROWS), layout, operands)

        scale, offset = load(scales + cell), load(bias + cell)
        for row in range(first, first + count):
            y = multiply_add(load(sums + (row - first) * LANES), scale * row_scales[row], offset)
            store_outputs(
                out + row * outputs + column, y, outputs - column, panel, gated, activation
            )


@inline
def _sweep_codes(zeros: Any, layout: Any, operands: Any) -> None:
    """One pass over a panel, for as many rows as the tile has."""
    sums, encoded, chunk_stride, stored, inputs, levels = operands
    group, span, span_bytes = layout_sizes(layout)
    units = max(group // UNIT_INPUTS, 1)
    for start in range(0, inputs, span):
        chunk, before = encoded + start // MAX_SPAN * chunk_stride, start % MAX_SPAN
        x, input_sums = chunk + before // 2, chunk + _SUMS + before // group
        for first in range(0, span // UNIT_INPUTS, units):
            tile, index = zeros, first * UNIT_INPUTS // group
            for unit in range(first, first + units):
                ahead = stored + PREFETCH_BYTES + unit * (span_bytes * UNIT_INPUTS // span)
                tile = add_code_product(
                    tile, x + unit * UNIT, stored, unit, levels, layout, 0, ahead
                )
            scale, offset = group_scales(stored, index, layout)
            add_scaled(sums, tile, scale, offset, input_sums + index, layout)
            if group < UNIT_INPUTS:
                tile = add_code_product(
                    zeros, x + first * UNIT, stored, first, levels, layout, 1, ahead
                )
                scale, offset = group_scales(stored, index + 1, layout)
                add_scaled(sums, tile, scale, offset, input_sums + index + 1, layout)
        stored += span_bytes


@inline
def _multiply_unpacked(rows: int, layout: Any, operands: Any, spare: Any) -> None:
    """Each chunk of the panel is unpacked once, for all the rows."""
    sums, x, chunk_stride, stored, inputs, levels = operands
    (group, span, span_bytes), (words, scales) = layout_sizes(layout), spare
    # The next chunk streams in from memory at an even pace while this one is worked on.
    pace = -(-MAX_SPAN // span * span_bytes // (_SUMS * -(-rows // TILE_ROWS)))
    for first in range(0, inputs, MAX_SPAN):
        count = min(MAX_SPAN, inputs - first)
        for start in range(0, count, span):
            for unit in range(span // UNIT_INPUTS):
                unpack_codes(
                    words + (start // 2 + unit * UNIT) * LANES, stored, unit, levels, layout
                )
            for index in range(span // group):
                scale, offset = group_scales(stored, index, layout)
                store(scales + 2 * (start // group + index) * LANES, scale)
                store(scales + (2 * (start // group + index) + 1) * LANES, offset)
            stored += span_bytes
        chunk = (sums, x, words, scales, rows, count, pace)
        row, ahead = _sweep_groups(zero_tile(x, TILE_ROWS), layout, np.int64(0), stored, chunk)
        row, ahead = _sweep_groups(zero_tile(x, _FEW_ROWS), layout, row, ahead, chunk)
        row, ahead = _sweep_groups(zero_tile(x, _TWO), layout, row, ahead, chunk)
        _sweep_groups(zero_tile(x, 1), layout, row, ahead, chunk)
        x += chunk_stride


@inline
def _sweep_groups(zeros: Any, layout: Any, row: Any, ahead: Pointer, chunk: Any) -> Any:
    """Take as many tiles of this height as fit."""
    sums, x, words, scales, rows, count, pace = chunk
    group, _, _ = layout_sizes(layout)
    while row + len(zeros) <= rows:
        left = x + row * ROW_WORDS
        for index in range(count // group):
            tile = zeros
            for k in range(index * group // 2, (index + 1) * group // 2):
                tile = add_product(tile, left + k, words + k * LANES)
                prefetch_once(ahead)
                ahead += pace
            scale, offset = load(scales + 2 * index * LANES), load(scales + (2 * index + 1) * LANES)
            add_scaled(sums + row * LANES, tile, scale, offset, left + _SUMS + index, layout)
        row += len(zeros)
    return row, ahead
