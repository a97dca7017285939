"""Packs a weight matrix into panels of 32 outputs, as float32 or as integers of a few bits."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onward_worker.kernels.cpu import memory
from onward_worker.kernels.cpu.compiler import inline
from onward_worker.kernels.cpu.encoding import copy_row, padded, rotate_row, round_row, words_for
from onward_worker.kernels.cpu.functions import clamp, nearest
from onward_worker.kernels.cpu.launching import launch
from onward_worker.kernels.cpu.primitive import LANES, Pointer
from onward_worker.kernels.cpu.tile_primitives import ROW_WORDS, UNIT, dot
from onward_worker.kernels.cpu.vectors import (
    holds_floats,
    load,
    multiply_add,
    recast,
    scratch,
    splat,
    store,
    total,
)
from onward_worker.kernels.operands import Activation, ScaledWeight, Weight

DEFAULT_BITS = 10
MAX_ACTIVATION = 2**15 - 2**12
"""Leaves room in an int16 for an activation plus a weight of up to 12 bits."""
_MAX_WEIGHT_NORM = 46_000.0
"""Its square fits an int32. Only rows of some 90,000 inputs are that long."""
_ROUNDS = 3
_SAMPLED_ROWS = 256
"""For every round of equalization but the last."""
_BLOCKS = 4
"""Whatever the number of threads, so that it cannot change a sum."""


@dataclass(frozen=True)
class PackedWeight(ScaledWeight):
    """`matrix` is [panels, vectors, 32]. A gated layer's panels alternate, gate first.

    Of a stack of matrices, each has `outputs`, in panels of its own, and its own row of
    `input_scales`. In float32 every scale is 1.
    """

    bits: int
    """Vectors stored for each UNIT of words; for float32 that is UNIT."""
    surplus: Tensor
    max_input_norm: float
    """By Cauchy-Schwarz, no sum can overflow with an encoded input row no longer than this."""

    @property
    def words(self) -> int:
        return words_for(self.inputs, exact=self.matrix.dtype == torch.float32)


def pack_weight(
    matrix: Tensor,
    bias: Tensor | None,
    gated: bool,
    dtype: torch.dtype,
    bits: int | None = None,
    activation: Activation = Activation.NONE,
    input_sizes: Tensor | None = None,
) -> Weight:
    exact, parts = dtype == torch.float32 and bits is None, 2 if gated else 1
    bits = UNIT if exact else bits or DEFAULT_BITS
    outputs, width = matrix.shape[-2] // parts, matrix.shape[-1]
    panels = matrix.shape[:-2].numel() * -(-outputs // LANES) * parts
    words = words_for(width, exact)
    shape = (panels, words // UNIT * bits, LANES)
    packed = memory.permanent(shape, torch.float32 if exact else torch.int32)
    # Small lasting tensors on the heap would keep the large passing ones from being reused.
    scales, biases = memory.permanent((2, panels, LANES), torch.float32)
    surplus, squares = (
        memory.permanent((panels, LANES), torch.int32),
        torch.zeros(panels, LANES, dtype=torch.int32),
    )
    source = (matrix if matrix.dtype == torch.bfloat16 else matrix.float()).contiguous()
    source = source.view(-1, *matrix.shape[-2:])
    row_sizes, input_scales = (
        memory.permanent((len(source), size), torch.float32).fill_(1) for size in source.shape[1:]
    )
    if not exact:
        row_sizes[:], input_scales[:] = _equalize(source, input_sizes)
    given = (source, 1 / input_scales.where(input_scales > 0, 1), width, outputs, parts)
    launch(_pack, packed, *given, packed, words, bits, scales, surplus, squares)
    pack_bias(bias, parts, biases)
    # Rounding lengthens an input row by half a step in each direction at most.
    norm = 0.999 * 2**31 / math.sqrt(max(int(squares.max()), 1)) - math.sqrt(2 * words) / 2
    layout = (width, outputs, input_scales, scales, row_sizes, bits, surplus, norm)
    return PackedWeight(packed, biases, gated, *layout, activation=activation)


def pack_bias(bias: Tensor | None, parts: int, out: Tensor) -> None:
    """Into zeros of [panels, 32]."""
    if bias is not None:
        filled = torch.nn.functional.pad(bias.view(parts, -1), (0, -len(bias) // parts % LANES))
        out[:] = filled.view(parts, -1, LANES).transpose(0, 1).flatten(0, 1)


def _pack(
    panel: int,
    _: int,
    matrix: Pointer,
    inverse_scales: Pointer,
    width: int,
    outputs: int,
    parts: int,
    packed: Pointer,
    words: int,
    bits: int,
    scales: Pointer,
    surplus: Pointer,
    squares: Pointer,
) -> None:
    rows, rotated = scratch(packed, LANES * words), scratch(scales, 2 * words)
    layer, strip = divmod(panel // parts, -(-outputs // LANES))
    for lane in range(LANES):
        # A last panel is filled up by repeating the last output.
        output = (layer * parts + panel % parts) * outputs + min(strip * LANES + lane, outputs - 1)
        source, into, cell = matrix + output * width, rows + lane * words, panel * LANES + lane
        if holds_floats(packed):
            copy_row(source, width, into, ROW_WORDS)
            scales[cell] = 1
            continue
        largest = 2.0 ** (bits - 1) - 1
        factors = inverse_scales + layer * width
        step = rotate_row(source, factors, width, rotated, largest, _MAX_WEIGHT_NORM)
        if bits < 8:
            step = _clip(rotated, padded(width), step, largest)
        scales[cell], surplus[cell] = round_row(rotated, width, step, into, ROW_WORDS)

    unit, norms = scratch(packed, UNIT * LANES), splat(0)
    for first in range(0, words, UNIT):
        stored = packed + (panel * words + first) // UNIT * bits * LANES
        if holds_floats(packed):
            unit = stored
        for lane in range(LANES):
            for k in range(UNIT):
                unit[k * LANES + lane] = rows[lane * words + first + k]
        if not holds_floats(packed):
            pairs = recast(unit, np.int32)
            for k in range(UNIT):
                norms = dot(norms, load(pairs + k * LANES), load(pairs + k * LANES))
            squeeze(pairs, bits, recast(stored, np.int32))
    store(squares + panel * LANES, norms)


@inline
def _clip(row: Pointer, width: int, step: Any, largest: float) -> Any:
    """With few bits, a finer step is worth cutting off the largest weights. Returns that step."""
    least = np.float32(np.inf)
    while True:
        finer, errors = np.float32(step * 0.88), splat(0.0)
        for i in range(0, width, LANES):
            x = load(row + i) * (1 / finer)
            miss = x - nearest(clamp(x, -largest - 1, largest))
            errors = multiply_add(miss, miss, errors)
        error = total(errors) * finer * finer
        if not error < least:
            break
        least, step = error, finer
    for i in range(0, width, LANES):
        store(row + i, clamp(load(row + i), (-largest - 1) * step, largest * step))
    return step


@inline
def squeeze(unit: Pointer, bits: int, out: Pointer) -> None:
    pending, filled = splat(0), 0
    for k in range(UNIT):
        pairs, left = load(unit + k * LANES), bits
        while left:
            taken = min(left, 16 - filled)
            left -= taken
            filled += taken
            pending ^= ((pairs >> left) & ((1 << taken) - 1) * 0x10001) << (16 - filled)
            if filled == 16:
                store(out, pending)
                out += LANES
                pending, filled = splat(0), 0


def _equalize(matrices: Tensor, input_sizes: Tensor | None) -> tuple[Tensor, Tensor]:
    """The sizes of the rows and columns of each of [count, rows, width], by Sinkhorn's iteration.

    A row of integers has one scale, so large columns would leave few bits for the others. Packing
    divides each column by its size, and a matmul multiplies its input by the same. An input then
    counts for as much as it adds to the outputs, however a checkpoint shares that between the two.

    One round would not do: a few large columns skew the rows' sizes, and the other way round.
    """
    count, rows, width = matrices.shape
    row_sizes, column_sizes = torch.empty(count, rows), torch.zeros(count, width)
    for stride in [max(rows // _SAMPLED_ROWS, 1)] * (_ROUNDS - 1) + [1]:
        squares = torch.zeros(count, _BLOCKS, width)
        # A column that was all zeros in a sample may not be in the other rows.
        given = (matrices, rows, width, stride, 1 / column_sizes.where(column_sizes > 0, 1))
        launch(_measure, matrices, *given, row_sizes, squares, splits=_BLOCKS)
        column_sizes = (squares.cumsum(1)[:, -1] * stride / rows).sqrt()
    if input_sizes is not None:
        # Where a large column meets a large input, enlarging the input costs more than it gains.
        usual = (column_sizes * input_sizes).nanmedian(1, keepdim=True).values
        column_sizes = column_sizes.fmin(usual.where(usual > 0, math.inf) / input_sizes)
    return row_sizes, column_sizes


def _measure(
    task: int,
    _: int,
    matrices: Pointer,
    rows: int,
    width: int,
    stride: int,
    inverse_sizes: Pointer,
    row_sizes: Pointer,
    squares: Pointer,
) -> None:
    """Without `multiply_add`, which rounds differently on a processor that cannot fuse it."""
    matrix, block = divmod(task, _BLOCKS)
    factors, sums = inverse_sizes + matrix * width, squares + task * width
    first = matrix * rows
    for row in range(block * rows // _BLOCKS, (block + 1) * rows // _BLOCKS, stride):
        source, own = matrices + (first + row) * width, splat(0.0)
        for i in range(0, width, LANES):
            x = load(source + i, width - i) * load(factors + i, width - i)
            own = own + x * x
        row_sizes[first + row] = size = math.sqrt(total(own) / width)
        if not 0 < size < math.inf:  # A damaged row must not spoil the others.
            continue
        for i in range(0, width, LANES):
            x = load(source + i, width - i) * (1 / size)
            store(sums + i, load(sums + i, width - i) + x * x, width - i)
