"""Makes floats of a tile of packed codes, in registers. Every reader of such weights calls this."""

import triton
import triton.language as tl
from torch import Tensor

from onward_worker.kernels.triton.compiler import inline, kernel, program
from onward_worker.kernels.triton.weights import QuantizedWeight

INPUT_TILES = {2: 128, 4: 32}
"""Columns of a matmul's tile, by an activation's bytes. 128 of 4 bits make a 64-byte read."""
_EXPANDED_TILE = (32, 256)
_UNIT = tl.constexpr(2.0**22)
"""Taken from the levels and given to the scales: no float32 scales a subnormal up to 1."""


def expand(
    weight: QuantizedWeight, out: Tensor, rows: Tensor | None = None, scale: float = 1.0
) -> Tensor:
    """Into `out`: some `rows` of one matrix, or all. The columns stay in the weight's `order`."""
    layout, (height, width) = weight.layout, _EXPANDED_TILE
    height = height if rows is None else 1
    grid = (triton.cdiv(len(out), height), triton.cdiv(layout.inputs, width))
    _expand[grid](weight.tensors, rows, out, scale, layout, height, width)
    return out


@kernel
def _expand(
    weight: tl.tuple,
    rows: tl.tensor,
    out: tl.tensor,
    scale: float,
    LAYOUT: tl.constexpr,
    ROW_TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr,
) -> None:
    row, first = program(0) * ROW_TILE + tl.arange(0, ROW_TILE), tl.program_id(1) * INPUT_TILE
    output = (row if rows is None else tl.load(rows + row).to(tl.int64))[:, None]
    values = dequantize(weight, 0, output, first, LAYOUT, INPUT_TILE) * scale
    column = first + tl.arange(0, INPUT_TILE)[None, :]
    live = (output < LAYOUT.outputs) & (column < LAYOUT.inputs)
    tl.store(out + row[:, None] * LAYOUT.inputs + column, values, live)


@inline
def dequantize(
    weight: tl.tuple,
    matrix: tl.tensor,
    output: tl.tensor,
    first: tl.tensor,
    LAYOUT: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Float32 [outputs, COLUMNS] of one matrix of a stack. It is finite beyond the edges."""
    levels = _load_levels(weight, matrix, output, first, LAYOUT, COLUMNS)
    RUN: tl.constexpr = min(LAYOUT.run, COLUMNS)
    place = (matrix, output, first + RUN * tl.arange(0, COLUMNS // RUN)[None, :])
    scales = _load_groups(weight.scales, place, LAYOUT, 0)
    if weight.scale_factors is not None:
        scales *= _load_groups(weight.scale_factors, place, LAYOUT, 1)
    scales *= _UNIT
    values = levels * _spread(scales, RUN)
    if weight.offsets is not None:
        offsets = _load_groups(weight.offsets, place, LAYOUT, 2)
        if weight.offset_factors is not None:
            offsets *= _load_groups(weight.offset_factors, place, LAYOUT, 3)
        values += _spread(offsets, RUN)
    return values


@inline
def _load_levels(
    weight: tl.tuple,
    matrix: tl.tensor,
    output: tl.tensor,
    first: tl.tensor,
    LAYOUT: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    EACH: tl.constexpr = 4 if LAYOUT.bits == 8 else 8
    word = tl.multiple_of(first // EACH, COLUMNS // EACH) + tl.arange(0, COLUMNS // EACH)[None, :]
    at = (matrix * LAYOUT.outputs + output) * LAYOUT.words + word
    live = (output < LAYOUT.outputs) & (word < LAYOUT.words)
    words = tl.load(weight.words + at, live, other=0)
    high_bits = None
    if weight.high_bits is not None:
        high_bits = tl.load(weight.high_bits + at, live, other=0).to(tl.int32)
    return _unpack(words, high_bits, LAYOUT, EACH, 0, 1)


@inline
def _unpack(
    words: tl.tensor,
    high_bits: tl.tensor,
    LAYOUT: tl.constexpr,
    EACH: tl.constexpr,
    FIRST: tl.constexpr,
    STRIDE: tl.constexpr,
) -> tl.tensor:
    """Fields `FIRST::STRIDE` of each word. Interleaving leaves them in the thread that has it."""
    if STRIDE == EACH:
        levels = _level(words, high_bits, LAYOUT, 32 // EACH, FIRST)
    else:
        even = _unpack(words, high_bits, LAYOUT, EACH, FIRST, 2 * STRIDE)
        odd = _unpack(words, high_bits, LAYOUT, EACH, FIRST + STRIDE, 2 * STRIDE)
        levels = tl.interleave(even, odd)
    return levels


@inline
def _level(
    words: tl.tensor,
    high_bits: tl.tensor,
    LAYOUT: tl.constexpr,
    WIDTH: tl.constexpr,
    FIELD: tl.constexpr,
) -> tl.tensor:
    """The level of one field of each word, over `_UNIT`."""
    if LAYOUT.floats is not None:  # Bit by bit, since Triton has no e4m3 before sm_89.
        GAP: tl.constexpr = 8 - LAYOUT.floats[0]
        aligned = words << (32 - (FIELD + 1) * WIDTH) >> GAP
        bits = aligned & (-(2**31) | (2 ** (WIDTH - 1) - 1) << (32 - WIDTH - GAP))
        level = bits.to(tl.float32, bitcast=True) * (2.0 ** (127 - LAYOUT.floats[1]) / _UNIT)
    elif LAYOUT.levels is not None:
        codes = words >> FIELD * WIDTH
        lower = tl.where(codes & 4 == 0, LAYOUT.levels[0], LAYOUT.levels[1])
        upper = tl.where(codes & 4 == 0, LAYOUT.levels[2], LAYOUT.levels[3])
        four = tl.where(codes & 8 == 0, lower, upper)
        level = _as_float((four >> (codes & 3) * 8) & 255, 0, LAYOUT.zero)
    else:
        PLACE: tl.constexpr = FIELD * WIDTH % 16
        codes = (words >> (FIELD * WIDTH - PLACE)) & ((2**WIDTH - 1) << PLACE)
        if high_bits is not None:
            REST: tl.constexpr = LAYOUT.bits - WIDTH
            codes |= ((high_bits >> FIELD * REST) & (2**REST - 1)) << (PLACE + WIDTH)
        level = _as_float(codes, PLACE, LAYOUT.zero)
    return level


@inline
def _as_float(codes: tl.tensor, PLACE: tl.constexpr, ZERO: tl.constexpr) -> tl.tensor:
    """`(codes >> PLACE) - ZERO`, over `_UNIT`. A small integer's bits are a subnormal float.

    This is one instruction. Shifting and converting would take a GPU several times as long.
    """
    return codes.to(tl.float32, bitcast=True) * (2.0 ** (149 - PLACE) / _UNIT) - ZERO / _UNIT


@inline
def _load_groups(
    values: tl.tensor, place: tl.tuple, LAYOUT: tl.constexpr, INDEX: tl.constexpr
) -> tl.tensor:
    matrix, output, column = place
    SIZE: tl.constexpr = LAYOUT.group_sizes[INDEX]
    group = matrix * ((LAYOUT.inputs + SIZE - 1) // SIZE) + column // SIZE
    live = (output < LAYOUT.outputs) & (column < LAYOUT.inputs)
    return tl.load(values + group * LAYOUT.outputs + output, live, other=0).to(tl.float32)


@inline
def _spread(values: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    ROWS: tl.constexpr = values.shape[0]
    RUNS: tl.constexpr = values.shape[1]
    return values[:, :, None].broadcast_to(ROWS, RUNS, RUN).reshape(ROWS, RUNS * RUN)
