"""Packs a weight matrix into panels of 32 outputs, and unpacks them for the product.

An integer panel stores, for each 16 words of its rows, `bits` vectors: every 16-bit half of a
lane is a stream of 16 weights of `bits` bits each.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from onward_worker.kernels.cpu import memory
from onward_worker.kernels.cpu.compiler import inline, subroutine
from onward_worker.kernels.cpu.encoding import encode_row, words_for
from onward_worker.kernels.cpu.launching import launch
from onward_worker.kernels.cpu.primitive import LANES, Pointer
from onward_worker.kernels.cpu.tile_primitives import ROW_WORDS, dot
from onward_worker.kernels.cpu.vectors import (
    holds_floats,
    load,
    prefetch,
    recast,
    scratch,
    shift_pairs,
    splat,
    store,
)
from onward_worker.kernels.operands import Weight

BITS = 10
MAX_ACTIVATION = 2**15 - 2**BITS
"""Leaves room in an int16 for an activation plus a weight."""
_UNIT = 16
_MAX_WEIGHT_NORM = 46_000
"""Its square fits an int32. Only rows of some 90,000 inputs are that long."""


@dataclass(frozen=True)
class PackedWeight(Weight):
    """`matrix` is [panels, vectors, 32]. A gated layer's panels alternate, gate first."""

    outputs: int
    scales: Tensor
    surplus: Tensor
    max_input_norm: float
    """By Cauchy-Schwarz, no sum can overflow with an encoded input row no longer than this."""


def pack_weight(matrix: Tensor, bias: Tensor | None, gated: bool, dtype: torch.dtype) -> Weight:
    exact, parts = dtype == torch.float32, 2 if gated else 1
    outputs, width = len(matrix) // parts, matrix.shape[1]
    panels, words = -(-outputs // LANES) * parts, words_for(width, exact)
    shape = (panels, words if exact else words * BITS // _UNIT, LANES)
    packed = memory.permanent(shape, torch.float32 if exact else torch.int32)
    scales, biases = torch.zeros(2, panels, LANES)
    surplus, squares = torch.zeros(2, panels, LANES, dtype=torch.int32)
    source = matrix.contiguous() if matrix.dtype == torch.bfloat16 else matrix.float().contiguous()
    arguments = (source, width, outputs, parts, packed, words, scales, surplus, squares)
    launch(_pack, packed, *arguments)
    if bias is not None:
        padded = torch.nn.functional.pad(bias.view(parts, -1), (0, -outputs % LANES))
        biases[:] = padded.view(parts, -1, LANES).transpose(0, 1).flatten(0, 1)
    # Rounding lengthens an input row by half a step in each direction at most.
    norm = 0.999 * 2**31 / math.sqrt(max(int(squares.max()), 1)) - math.sqrt(2 * words) / 2
    return PackedWeight(packed, biases, gated, outputs, scales, surplus, norm)


def _pack(
    panel: int,
    _: int,
    matrix: Pointer,
    width: int,
    outputs: int,
    parts: int,
    packed: Pointer,
    words: int,
    scales: Pointer,
    surplus: Pointer,
    squares: Pointer,
) -> None:
    rows, rotated = scratch(packed, LANES * words), scratch(scales, 2 * words)
    for lane in range(LANES):
        output, cell = panel // parts * LANES + lane, panel * LANES + lane
        source = matrix + (panel % parts * outputs + output) * width
        into = rows + lane * words
        if output < outputs:
            scales[cell], surplus[cell] = encode_row(
                source, width, rotated, into, ROW_WORDS, 2.0 ** (BITS - 1) - 1, _MAX_WEIGHT_NORM
            )
        else:
            for k in range(words):
                into[k] = 0
    unit, norms = scratch(packed, _UNIT * LANES), splat(0)
    for first in range(0, words, _UNIT):
        if holds_floats(packed):
            unit = packed + (panel * words + first) * LANES
        for lane in range(LANES):
            for k in range(_UNIT):
                unit[k * LANES + lane] = rows[lane * words + first + k]
        if not holds_floats(packed):
            pairs = recast(unit, np.int32)
            for k in range(_UNIT):
                norms = dot(norms, load(pairs + k * LANES), load(pairs + k * LANES))
            into = packed + (panel * words + first) // _UNIT * BITS * LANES
            _squeeze(pairs, recast(into, np.int32))
    store(squares + panel * LANES, norms)


@inline
def _squeeze(unit: Pointer, out: Pointer) -> None:
    pending, filled = splat(0), 0
    for k in range(_UNIT):
        pairs, left = load(unit + k * LANES), BITS
        while left:
            taken = min(left, 16 - filled)
            left -= taken
            filled += taken
            pending ^= ((pairs >> left) & ((1 << taken) - 1) * 0x10001) << (16 - filled)
            if filled == 16:
                store(out, pending)
                out += LANES
                pending, filled = splat(0), 0


@inline
def panel_vectors(packed: Pointer, words: int) -> int:
    """How many stored vectors hold this many words of each row."""
    return words if holds_floats(packed) else words // _UNIT * BITS


@subroutine
def unpack(packed: Pointer, words: int, out: Pointer, ahead: Pointer, pace: int) -> None:
    """Widen integer weights to out[words, 32], prefetching as `multiply` does."""
    for _ in range(words // _UNIT):
        for k in range(_UNIT):
            high = load(packed + k * BITS // 16 * LANES)
            low = load(packed + ((k + 1) * BITS - 1) // 16 * LANES)
            store(out + k * LANES, shift_pairs(high, low, k * BITS % 16, 16 - BITS))
            prefetch(ahead + k * pace)
        packed += BITS * LANES
        out += _UNIT * LANES
        ahead += _UNIT * pace
