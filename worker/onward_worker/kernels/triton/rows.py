"""The kernels that treat each token alone: the embedding, the norm and the gate."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from onward_worker.kernels.operands import Weight
from onward_worker.kernels.triton.compiler import kernel, program

_TILE = 1024


def embed(table: Weight, token_ids: Tensor) -> Tensor:
    rows, width = len(token_ids), table.matrix.shape[1]
    out = table.matrix.new_empty(rows, width, dtype=torch.float32)
    _embed[rows, triton.cdiv(width, _TILE)](table.matrix, token_ids, out, width, _TILE)
    return out


@kernel
def _embed(
    table: tl.tensor, token_ids: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr
) -> None:
    row, column = program(0), tl.program_id(1) * TILE + tl.arange(0, TILE)
    token = tl.load(token_ids + row).to(tl.int64)
    values = tl.load(table + token * WIDTH + column, column < WIDTH)
    tl.store(out + row * WIDTH + column, values.to(tl.float32), column < WIDTH)


def add_rms_norm(
    update: Tensor | None, residual: Tensor, weight: Tensor, eps: float, dtype: torch.dtype
) -> Tensor:
    rows, width = residual.shape
    out = residual.new_empty(rows, width, dtype=dtype)
    addend = None if update is None else update.contiguous()
    tile = triton.next_power_of_2(width)
    warps = 8 if tile > 2048 else 4
    _add_rms_norm[(rows,)](addend, residual, weight, out, eps, width, tile, num_warps=warps)
    return out


@kernel
def _add_rms_norm(
    update: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    column = tl.arange(0, TILE)
    live, at = column < WIDTH, program(0) * WIDTH + column
    x = tl.load(residual + at, live, other=0.0)
    gain = tl.load(weight + column, live)
    if update is not None:
        x += tl.load(update + at, live, other=0.0).to(tl.float32)
        tl.debug_barrier()  # In a short row, several warps read the same element.
        tl.store(residual + at, x, live)
    tl.store(out + at, x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * gain, live)


def swiglu(x: Tensor, y: Tensor | None = None) -> Tensor:
    if y is None:
        stride = x.shape[-1]
        x, y = x.contiguous().chunk(2, dim=-1)
    else:
        stride, x, y = x.shape[-1], x.contiguous(), y.contiguous()
    out, width = x.new_empty(x.shape), x.shape[-1]
    _swiglu[x.shape[:-1].numel(), triton.cdiv(width, _TILE)](x, y, out, stride, width, _TILE)
    return out


@kernel
def _swiglu(
    x: tl.tensor,
    y: tl.tensor,
    out: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, column = program(0), tl.program_id(1) * TILE + tl.arange(0, TILE)
    live = column < WIDTH
    gate = tl.load(x + row * STRIDE + column, live).to(tl.float32)
    value = tl.load(y + row * STRIDE + column, live).to(tl.float32)
    tl.store(out + row * WIDTH + column, gate / (1 + tl.exp(-gate)) * value, live)
