"""Moves tokens and rows between the slot table, the packed batch and the logit rows."""

import triton
import triton.language as tl
from torch import Tensor

from onward_worker.kernels.operands import Packing
from onward_worker.kernels.triton.compiler import kernel, program

_TILE = 1024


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
