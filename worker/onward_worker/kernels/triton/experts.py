"""The products of a mixture of experts, and their sum.

Tiles have one size in every batch, so that a token's result does not depend on the others.
"""

import triton
import triton.language as tl
from torch import Tensor

from onward_worker.kernels import ops
from onward_worker.kernels.operands import Weight
from onward_worker.kernels.ops import SortedRoutes
from onward_worker.kernels.triton.compiler import kernel, pipeline_stages, program

_OUTPUT_TILE = 64
_INPUT_TILE_BYTES = 128
_COMBINED = 1024


def expert_linear(x: Tensor, weight: Weight, routes: SortedRoutes) -> Tensor:
    return ops.activate(multiply_experts(x, weight.matrix, routes), weight)


def multiply_experts(x: Tensor, matrices: Tensor, routes: SortedRoutes) -> Tensor:
    _, outputs, inputs = matrices.shape
    out = x.new_empty(*routes.places.shape, outputs)
    tokens = routes.tokens if x.ndim == 2 else None
    operands = (x.contiguous(), tokens, matrices, routes.tiles, out)
    tile = (routes.height, _OUTPUT_TILE, _INPUT_TILE_BYTES // x.itemsize)
    grid = (len(routes.tiles) * triton.cdiv(outputs, _OUTPUT_TILE),)
    _multiply_experts[grid](*operands, outputs, inputs, *tile, num_stages=pipeline_stages(4))
    return out


@kernel
def _multiply_experts(
    x: tl.tensor,
    tokens: tl.tensor,
    matrices: tl.tensor,
    tiles: tl.tensor,
    out: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROW_TILE: tl.constexpr,
    OUTPUT_TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr,
) -> None:
    across = tl.cdiv(OUTPUTS, OUTPUT_TILE)
    tile = tiles + 3 * (program(0) // across)
    count = tl.load(tile + 2)
    if count == 0:
        return
    offset = tl.arange(0, ROW_TILE)[:, None]
    row, filled = tl.load(tile + 1).to(tl.int64) + offset, offset < count
    source = row if tokens is None else tl.load(tokens + row, filled, other=0).to(tl.int64)
    output = (program(0) % across * OUTPUT_TILE + tl.arange(0, OUTPUT_TILE))[None, :]
    weights = matrices + (tl.load(tile).to(tl.int64) * OUTPUTS + output) * INPUTS
    total = tl.zeros([ROW_TILE, OUTPUT_TILE], tl.float32)
    for first in range(0, INPUTS, INPUT_TILE):
        column = first + tl.arange(0, INPUT_TILE)
        live = column < INPUTS
        left = tl.load(x + source * INPUTS + column[None, :], filled & live[None, :], other=0.0)
        right = tl.load(weights + column[:, None], (output < OUTPUTS) & live[:, None], other=0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
    tl.store(out + row * OUTPUTS + output, total, filled & (output < OUTPUTS))


def combine_experts(rows: Tensor, places: Tensor, shares: Tensor, shared: Tensor | None) -> Tensor:
    tokens, choices, width = rows.shape
    out = rows.new_empty(tokens, width)
    operands = (rows.contiguous(), places, shares, None if shared is None else shared.contiguous())
    _combine[tokens, triton.cdiv(width, _COMBINED)](*operands, out, choices, width, _COMBINED)
    return out


@kernel
def _combine(
    rows: tl.tensor,
    places: tl.tensor,
    shares: tl.tensor,
    shared: tl.tensor,
    out: tl.tensor,
    CHOICES: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    token, column = program(0), tl.program_id(1) * TILE + tl.arange(0, TILE)
    live, sums = column < WIDTH, tl.zeros([TILE], tl.float32)
    for choice in tl.static_range(CHOICES):
        place = tl.load(places + token * CHOICES + choice).to(tl.int64)
        row = tl.load(rows + place * WIDTH + column, live & (place >= 0), other=0.0)
        sums += row.to(tl.float32) * tl.load(shares + token * CHOICES + choice)
    if shared is not None:
        sums += tl.load(shared + token * WIDTH + column, live).to(tl.float32)
    tl.store(out + token * WIDTH + column, sums, live)
