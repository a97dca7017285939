"""Linear layers. torch multiplies floats, and a kernel those weights that stay quantized."""

from weakref import WeakValueDictionary

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from onward_worker.kernels.operands import Weight
from onward_worker.kernels.triton import fp8
from onward_worker.kernels.triton.compiler import all_registers, kernel, pipeline_stages, program
from onward_worker.kernels.triton.dequantize import INPUT_TILES, dequantize, expand
from onward_worker.kernels.triton.rows import activate, activation
from onward_worker.kernels.triton.weights import QuantizedWeight

_FEW_ROWS, _MANY_ROWS = 16, 64
"""The two heights of a tile."""
_OUTPUT_TILE = 64
_MAX_ROWS = 512
"""With more, expanding the weights once for torch costs less than once for each tile of rows."""
_PROGRAMS = 512
"""About four for each multiprocessor of an H100, so that enough loads are in flight."""
_MIN_SPLIT_STEPS = 4
_SUMMED_TILE = 512

_compiled: WeakValueDictionary[int, QuantizedWeight] = WeakValueDictionary()


def linear(x: Tensor, weight: Weight) -> Tensor:
    if not isinstance(weight, QuantizedWeight):
        return activate(functional.linear(x, weight.matrix, weight.bias), weight)
    x = _as_input(x, weight)
    if weight.fits_scaled_mm:
        product = fp8.scaled_mm(x, weight.matrix, weight.tensors.scales, weight.bias)
        return activate(product, weight)
    if id(weight) not in _compiled:
        _compile(x[:0], weight)
    if len(x) > _MAX_ROWS:
        matrix = expand(weight, x.new_empty(weight.layout.outputs, weight.layout.inputs))
        return activate(functional.linear(x, matrix, weight.bias), weight)
    height = _FEW_ROWS if len(x) <= _FEW_ROWS else _MANY_ROWS
    return _multiply(x, weight, height, _choose_splits(x, weight, height), torch.float32)


def invariant_linear(x: Tensor, weight: QuantizedWeight) -> Tensor:
    """With the same tiles, and so the same sums, for any number of rows."""
    return _multiply(_as_input(x, weight), weight, _MANY_ROWS, 1, weight.dtype)


def _compile(no_rows: Tensor, weight: QuantizedWeight) -> None:
    """Every way at once, because a warm-up does not bring each layer every number of rows."""
    _compiled[id(weight)] = weight
    expand(weight, no_rows)
    activate(no_rows.new_empty(0, weight.layout.outputs), weight)
    for height in (_FEW_ROWS, _MANY_ROWS):
        _multiply(no_rows, weight, height, 1, torch.float32)


def _as_input(x: Tensor, weight: QuantizedWeight) -> Tensor:
    """Callers that go by the type of `weight.matrix` give float32."""
    x = x.to(weight.dtype)
    return x.contiguous() if weight.order is None else x.index_select(1, weight.order)


def _choose_splits(x: Tensor, weight: QuantizedWeight, height: int) -> int:
    """Of the inputs, where the tiles of the result are too few to fill the device."""
    tiles = triton.cdiv(len(x), height) * triton.cdiv(weight.layout.outputs, _OUTPUT_TILE)
    most = weight.layout.inputs // (INPUT_TILES[x.itemsize] * _MIN_SPLIT_STEPS)
    return max(min(_PROGRAMS // max(int(tiles), 1), most), 1)


def _multiply(
    x: Tensor, weight: QuantizedWeight, height: int, splits: int, sum_dtype: torch.dtype
) -> Tensor:
    rows, layout = len(x), weight.layout
    sums = x.new_empty(splits, rows, layout.outputs, dtype=sum_dtype)
    tile = (height, _OUTPUT_TILE, INPUT_TILES[x.itemsize])
    grid = (triton.cdiv(rows, height), triton.cdiv(layout.outputs, _OUTPUT_TILE), splits)
    operands = (x, weight.tensors, sums, rows, layout)
    limit = all_registers() if height == _MANY_ROWS else {}  # Its shared memory allows few blocks.
    _multiply_quantized[grid](*operands, *tile, num_stages=pipeline_stages(3), **limit)

    width = layout.outputs // (1 + weight.gated)
    out, function = x.new_empty(rows, width), (weight.gated, weight.activation.value)
    _sum_splits[rows, triton.cdiv(width, _SUMMED_TILE)](
        sums, weight.bias, out, splits, *function, width, _SUMMED_TILE
    )
    return out


@kernel
def _multiply_quantized(
    x: tl.tensor,
    weight: tl.tuple,
    sums: tl.tensor,
    rows: int,
    LAYOUT: tl.constexpr,
    ROW_TILE: tl.constexpr,
    OUTPUT_TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr,
) -> None:
    row = (program(0) * ROW_TILE + tl.arange(0, ROW_TILE))[:, None]
    output = program(1) * OUTPUT_TILE + tl.arange(0, OUTPUT_TILE)
    total = tl.zeros([ROW_TILE, OUTPUT_TILE], tl.float32)
    for step in range(tl.program_id(2), tl.cdiv(LAYOUT.inputs, INPUT_TILE), tl.num_programs(2)):
        column = step * INPUT_TILE + tl.arange(0, INPUT_TILE)[None, :]
        live = (row < rows) & (column < LAYOUT.inputs)
        left = tl.load(x + row * LAYOUT.inputs + column, live, other=0.0)
        right = dequantize(weight, 0, output[:, None], step * INPUT_TILE, LAYOUT, INPUT_TILE)
        total = tl.dot(left, right.to(left.dtype).T, total, input_precision="ieee")
    at = (program(2) * rows + row) * LAYOUT.outputs + output[None, :]
    tl.store(sums + at, total, (row < rows) & (output[None, :] < LAYOUT.outputs))


@kernel
def _sum_splits(
    sums: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    splits: int,
    GATED: tl.constexpr,
    FUNCTION: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """It also adds the bias and applies the activation, which saves a launch."""
    PARTS: tl.constexpr = 2 if GATED else 1
    row, column = program(0), tl.program_id(1) * TILE + tl.arange(0, TILE)
    part, live = tl.arange(0, PARTS)[:, None], column < WIDTH
    output, total = part * WIDTH + column[None, :], tl.zeros([PARTS, TILE], tl.float32)
    for split in range(splits):
        at = (split * tl.num_programs(0) + row) * PARTS * WIDTH + output
        total += tl.load(sums + at, live[None, :]).to(tl.float32)
    if bias is not None:
        total += tl.load(bias + output, live[None, :]).to(tl.float32)
    if GATED:
        gate, value = total.T.split()
        result = activation(gate, FUNCTION) * value
    else:
        result = total.reshape(TILE)
        if FUNCTION:
            result = activation(result, FUNCTION)
    tl.store(out + row * WIDTH + column, result, live)
