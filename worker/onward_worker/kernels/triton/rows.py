"""The kernels that treat each token alone: padding, lookups, norms and activations."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from onward_worker.kernels.operands import Activation, Packing, Weight
from onward_worker.kernels.triton.compiler import inline, kernel, program
from onward_worker.kernels.triton.dequantize import expand
from onward_worker.kernels.triton.weights import QuantizedWeight

_TILE = 1024
_GELU, _GELU_TANH = tl.constexpr(Activation.GELU.value), tl.constexpr(Activation.GELU_TANH.value)
_RELU = tl.constexpr(Activation.RELU.value)


def store_tokens(input_ids: Tensor, cells: Tensor, tokens: Tensor) -> None:
    _store_tokens[(triton.cdiv(len(cells), _TILE),)](input_ids, cells, tokens, len(cells), _TILE)


@kernel
def _store_tokens(
    input_ids: tl.tensor, cells: tl.tensor, tokens: tl.tensor, count: int, TILE: tl.constexpr
) -> None:
    index = program(0) * TILE + tl.arange(0, TILE)
    live = index < count
    token = tl.maximum(tl.load(tokens + index, live), 0)
    tl.store(input_ids + tl.load(cells + index, live), token, live)


def remove_padding(input_ids: Tensor, packing: Packing) -> Tensor:
    count = len(packing.batch_id_per_token)
    out = input_ids.new_empty(count)
    places = (packing.slots, packing.cu_seqlens_q, packing.batch_id_per_token)
    grid = (triton.cdiv(count, _TILE),)
    _remove_padding[grid](input_ids, *places, out, count, input_ids.stride(0), _TILE)
    return out


@kernel
def _remove_padding(
    input_ids: tl.tensor,
    slots: tl.tensor,
    starts: tl.tensor,
    sequences: tl.tensor,
    out: tl.tensor,
    count: int,
    width: int,
    TILE: tl.constexpr,
) -> None:
    token = program(0) * TILE + tl.arange(0, TILE)
    live = token < count
    sequence = tl.load(sequences + token, live)
    slot = tl.load(slots + sequence, live).to(tl.int64)
    column = token - tl.load(starts + sequence, live)
    tl.store(out + token, tl.load(input_ids + slot * width + column, live), live)


def rebuild_padding(hidden: Tensor, packing: Packing) -> Tensor:
    rows, width = len(packing.batch_id_per_row), hidden.shape[1]
    out = hidden.new_empty(rows, width)
    places = (packing.cu_seqlens_q, packing.cu_seqlens_q_output, packing.batch_id_per_row)
    grid = (rows, triton.cdiv(width, _TILE))
    _rebuild_padding[grid](hidden.contiguous(), *places, out, width, _TILE)
    return out


@kernel
def _rebuild_padding(
    hidden: tl.tensor,
    starts: tl.tensor,
    output_starts: tl.tensor,
    sequences: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, column = program(0), tl.program_id(1) * TILE + tl.arange(0, TILE)
    sequence = tl.load(sequences + row)
    source = row + tl.load(starts + sequence + 1) - tl.load(output_starts + sequence + 1)
    running = source >= tl.load(starts + sequence)
    values = tl.load(hidden + source * WIDTH + column, (column < WIDTH) & running, other=0.0)
    tl.store(out + row * WIDTH + column, values, column < WIDTH)


def embed(table: Weight, token_ids: Tensor, scale: float = 1.0) -> Tensor:
    if not isinstance(table, QuantizedWeight):
        return _look_up(table.matrix, token_ids, float(scale))
    rows = table.matrix.new_empty(len(token_ids), table.layout.inputs, dtype=torch.float32)
    expand(table, rows, token_ids, float(scale))
    return rows if table.order is None else rows.index_copy(1, table.order.long(), rows)


def gather_angles(
    table: Tensor, positions: Tensor, offsets: Tensor, axes: Tensor | None = None
) -> Tensor:
    return _look_up(table, positions, 1.0, None if axes is None else offsets, axes)


def _look_up(
    table: Tensor,
    indices: Tensor,
    scale: float,
    offsets: Tensor | None = None,
    axes: Tensor | None = None,
) -> Tensor:
    rows, width = len(indices), table.shape[1]
    out = table.new_empty(rows, width, dtype=torch.float32)
    tile = min(triton.next_power_of_2(width), _TILE)
    _gather[rows, triton.cdiv(width, tile)](table, indices, offsets, axes, out, scale, width, tile)
    return out


@kernel
def _gather(
    table: tl.tensor,
    indices: tl.tensor,
    offsets: tl.tensor,
    axes: tl.tensor,
    out: tl.tensor,
    scale: float,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, column = program(0), tl.program_id(1) * TILE + tl.arange(0, TILE)
    live, source = column < WIDTH, tl.load(indices + row).to(tl.int64)
    if axes is not None:
        source = source + tl.load(offsets + 3 * row + tl.load(axes + column, live, other=0))
    values = tl.load(table + source * WIDTH + column, live)
    tl.store(out + row * WIDTH + column, values.to(tl.float32) * scale, live)


def add_rms_norm(
    update: Tensor | None,
    residual: Tensor,
    weight: Tensor,
    eps: float,
    dtype: torch.dtype,
    scale: float = 1.0,
) -> Tensor:
    return _normalise(update, residual, weight, None, eps, dtype, float(scale), replaces=False)


def add_layer_norm(
    update: Tensor | None,
    residual: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    dtype: torch.dtype,
    replaces: bool = False,
) -> Tensor:
    return _normalise(update, residual, weight, bias, eps, dtype, 1.0, replaces)


def _normalise(
    update: Tensor | None,
    residual: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    dtype: torch.dtype,
    scale: float,
    replaces: bool,
) -> Tensor:
    rows, width = residual.shape
    out = residual.new_empty(rows, width, dtype=dtype)
    operands = (None if update is None else update.contiguous(), residual, weight, bias, out)
    tile = triton.next_power_of_2(width)
    warps = 8 if tile > 2048 else 4
    _add_norm[(rows,)](*operands, scale, eps, replaces, width, tile, num_warps=warps)
    return out


@kernel
def _add_norm(
    update: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    scale: float,
    eps: float,
    REPLACES: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A layer norm if there is a bias, and otherwise an RMS norm."""
    column = tl.arange(0, TILE)
    live, at = column < WIDTH, program(0) * WIDTH + column
    x = tl.load(residual + at, live, other=0.0).to(tl.float32)
    gain = tl.load(weight + column, live)
    if update is not None:
        x += tl.load(update + at, live, other=0.0).to(tl.float32) * scale
    y = x if bias is None else tl.where(live, x - tl.sum(x) / WIDTH, 0.0)
    y = y * tl.rsqrt(tl.sum(y * y) / WIDTH + eps) * gain
    if bias is not None:
        y += tl.load(bias + column, live)
    if REPLACES or update is not None:
        tl.debug_barrier()  # In a short row, several warps read the same element.
        tl.store(residual + at, y if REPLACES else x, live)
    tl.store(out + at, y, live)


def activate(x: Tensor, weight: Weight) -> Tensor:
    if not weight.gated and not weight.activation:
        return x
    gate, *value = x.contiguous().chunk(1 + weight.gated, dim=-1)
    return _apply(weight.activation, gate, value[0] if value else None, x.shape[-1])


def swiglu(x: Tensor, y: Tensor | None = None) -> Tensor:
    gate, value = x.contiguous().chunk(2, dim=-1) if y is None else (x.contiguous(), y.contiguous())
    return _apply(Activation.SILU, gate, value, x.shape[-1])


def _apply(function: Activation, x: Tensor, y: Tensor | None, stride: int) -> Tensor:
    out, width = x.new_empty(x.shape), x.shape[-1]
    grid = (x.shape[:-1].numel(), triton.cdiv(width, _TILE))
    _activate[grid](x, y, out, (function or Activation.SILU).value, stride, width, _TILE)
    return out


@kernel
def _activate(
    x: tl.tensor,
    y: tl.tensor,
    out: tl.tensor,
    FUNCTION: tl.constexpr,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, column = program(0), tl.program_id(1) * TILE + tl.arange(0, TILE)
    live = column < WIDTH
    result = activation(tl.load(x + row * STRIDE + column, live).to(tl.float32), FUNCTION)
    if y is not None:
        result *= tl.load(y + row * STRIDE + column, live).to(tl.float32)
    tl.store(out + row * WIDTH + column, result, live)


@inline
def activation(x: tl.tensor, FUNCTION: tl.constexpr) -> tl.tensor:
    """A GELU or ReLU, by its value in `Activation`, or else SiLU."""
    if FUNCTION == _GELU:
        result = x / 2 * (1 + tl.erf(x * 0.5**0.5))
    elif FUNCTION == _RELU:
        result = tl.where(x < 0, 0.0, x)
    else:
        # (1 + tanh z) / 2 is the sigmoid of 2z.
        z = 1.5957691216 * (x + 0.044715 * x * x * x) if FUNCTION == _GELU_TANH else x
        result = x / (1 + tl.exp(-z))
    return result
