"""What `--deterministic` replaces, so that a token's result does not depend on its batch.

Each operation here runs one compiled kernel for every batch, and sums in an order that only the
model and the token's position decide. The other kernels already do.
"""

import triton
import triton.language as tl
from torch import Tensor

from onward_worker.kernels.operands import AttentionMetadata, Weight
from onward_worker.kernels.ops import AttentionSpec, register
from onward_worker.kernels.triton.compiler import kernel, pipeline_stages
from onward_worker.kernels.triton.matmul import invariant_linear
from onward_worker.kernels.triton.paged import choose_tiling, paged_attention
from onward_worker.kernels.triton.rows import activate
from onward_worker.kernels.triton.weights import QuantizedWeight

_ATTENTION_ROWS = 64
_SPLITS = 8
# Rows, outputs and inputs of a matmul's tile, by bytes per element. Few outputs give a decode
# step more programs to stream the weights with.
_MATMUL_TILES = {2: (128, 64, 64), 4: (32, 64, 32)}
_BAND = tl.constexpr(8)
"""Tiles of rows that run together, and so share the weights while those are in the L2 cache."""


def attention(
    query: Tensor, cache: Tensor, metadata: AttentionMetadata, spec: AttentionSpec
) -> Tensor:
    tiling = choose_tiling(query, cache, _ATTENTION_ROWS, _SPLITS)
    return paged_attention(query, cache, metadata, spec, tiling, _SPLITS)


def linear(x: Tensor, weight: Weight) -> Tensor:
    if isinstance(weight, QuantizedWeight):
        return invariant_linear(x, weight)
    outputs, inputs = weight.matrix.shape
    out = x.new_empty(len(x), outputs)
    tile = _MATMUL_TILES[x.itemsize]
    grid = (triton.cdiv(len(x), tile[0]) * triton.cdiv(outputs, tile[1]),)
    operands = (x.contiguous(), weight.matrix.contiguous(), weight.bias, out)
    _multiply[grid](*operands, len(x), outputs, inputs, *tile, num_stages=pipeline_stages(4))
    return activate(out, weight)


@kernel
def _multiply(
    x: tl.tensor,
    matrix: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: int,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROW_TILE: tl.constexpr,
    OUTPUT_TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr,
) -> None:
    tile, across = tl.program_id(0), tl.cdiv(OUTPUTS, OUTPUT_TILE)
    i, j = tl.swizzle2d(tile // across, tile % across, tl.cdiv(rows, ROW_TILE), across, _BAND)
    row = (i.to(tl.int64) * ROW_TILE + tl.arange(0, ROW_TILE))[:, None]
    output = (j.to(tl.int64) * OUTPUT_TILE + tl.arange(0, OUTPUT_TILE))[None, :]
    total = tl.zeros([ROW_TILE, OUTPUT_TILE], tl.float32)
    for first in range(0, INPUTS, INPUT_TILE):
        column = first + tl.arange(0, INPUT_TILE)
        live = column < INPUTS
        left = tl.load(x + row * INPUTS + column[None, :], (row < rows) & live[None, :], other=0.0)
        right = tl.load(
            matrix + output * INPUTS + column[:, None],
            (output < OUTPUTS) & live[:, None],
            other=0.0,
        )
        total = tl.dot(left, right, total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + output, output < OUTPUTS).to(tl.float32)
    tl.store(out + row * OUTPUTS + output, total, (row < rows) & (output < OUTPUTS))


register(__name__, attention, linear)
