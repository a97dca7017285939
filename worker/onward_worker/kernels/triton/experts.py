"""A mixture of experts: routing, sorting by expert, the grouped matmuls and their sum.

Tiles have one size in every batch, so that a token's result does not depend on the others.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from onward_worker.kernels import ops
from onward_worker.kernels.operands import RULED_OUT, Shard, Weight
from onward_worker.kernels.ops import ELSEWHERE, Routes, Routing, SortedRoutes, most_tiles
from onward_worker.kernels.triton.compiler import inline, kernel, pipeline_stages, program
from onward_worker.kernels.triton.dequantize import INPUT_TILES, dequantize
from onward_worker.kernels.triton.weights import QuantizedWeight

_HEIGHT = 64
_CHUNK = 1024
_LEAST = tl.constexpr(RULED_OUT)
_ELSEWHERE = tl.constexpr(ELSEWHERE)
_OUTPUT_TILE = 64
_INPUT_TILE_BYTES = 128
_COMBINED = 1024
_REORDERED = 64


def route(logits: Tensor, correction: Tensor, routing: Routing) -> Routes:
    shape, size = (len(logits), routing.choices), len(correction) // routing.groups
    routes = Routes(logits.new_empty(shape, dtype=torch.int32), logits.new_empty(shape))
    scoring = (routing.scale, routing.sigmoid, routing.normalised)
    sizes = (routing.groups, size, routing.choices)
    tiles = map(triton.next_power_of_2, sizes)
    operands = (logits.contiguous(), correction, *routes)
    _route[(len(logits),)](*operands, *scoring, routing.kept_groups, *sizes, *tiles, num_warps=1)
    return routes


@kernel
def _route(
    logits: tl.tensor,
    correction: tl.tensor,
    experts: tl.tensor,
    shares: tl.tensor,
    scale: float,
    SIGMOID: tl.constexpr,
    NORMALISED: tl.constexpr,
    KEPT_GROUPS: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    CHOICES: tl.constexpr,
    GROUP_TILE: tl.constexpr,
    SIZE_TILE: tl.constexpr,
    CHOICE_TILE: tl.constexpr,
) -> None:
    token, never = program(0), -float("inf")
    group, member = tl.arange(0, GROUP_TILE), tl.arange(0, SIZE_TILE)[None, :]
    expert, live = group[:, None] * SIZE + member, (group[:, None] < GROUPS) & (member < SIZE)
    x = tl.load(logits + token * GROUPS * SIZE + expert, live, other=never)
    if SIGMOID:
        scores = 1 / (1 + tl.exp(-x))
    else:
        scores = tl.exp(x - tl.max(x))
        scores /= tl.sum(scores)
    keys = scores + tl.load(correction + expert, live, other=0.0)
    keys = tl.where(live, tl.where(keys > _LEAST, keys, _LEAST), never)  # NaN has no order.
    if KEPT_GROUPS < GROUPS:
        others = tl.where(member == tl.argmax(keys, 1)[:, None], never, keys)
        merits = tl.max(keys, 1) + tl.max(others, 1)
        tied = (merits[None, :] == merits[:, None]) & (group[None, :] < group[:, None])
        ranks = tl.sum(((merits[None, :] > merits[:, None]) | tied).to(tl.int32), 1)
        keys = tl.where(ranks[:, None] < KEPT_GROUPS, keys, never)

    choice, kept = tl.arange(0, CHOICE_TILE), tl.zeros([CHOICE_TILE], tl.float32)
    for turn in range(CHOICES):
        best = tl.min(tl.where(keys == tl.max(keys), expert, GROUPS * SIZE))
        tl.store(experts + token * CHOICES + turn, best)
        taken = live & (expert == best)
        kept = tl.where(choice == turn, tl.sum(tl.where(taken, scores, 0.0)), kept)
        keys = tl.where(taken, never, keys)
    if NORMALISED:
        kept /= tl.sum(kept) + 1e-20
    tl.store(shares + token * CHOICES + choice, kept * scale, choice < CHOICES)


def sort_routes(experts: Tensor, load: Tensor, held: Shard) -> SortedRoutes:
    rows, count = experts.numel(), len(load)
    places, tokens = (experts.new_empty(experts.shape) for _ in range(2))
    tiles = experts.new_zeros(most_tiles(rows, held.size, _HEIGHT), 3)
    sizes = (experts.shape[1], max(triton.next_power_of_2(count), 64), _HEIGHT, _CHUNK)
    operands = (experts.contiguous(), load, places, tokens, tiles)
    _sort_routes[(count,)](*operands, rows, held.start, held.stop, *sizes)
    return SortedRoutes(places, tokens, tiles, _HEIGHT)


@kernel
def _sort_routes(
    experts: tl.tensor,
    load: tl.tensor,
    places: tl.tensor,
    tokens: tl.tensor,
    tiles: tl.tensor,
    rows: int,
    first_held: int,
    end_held: int,
    CHOICES: tl.constexpr,
    BINS: tl.constexpr,
    HEIGHT: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """One expert's rows and tiles. Each program counts for all, so that none waits for another."""
    expert, bins, lanes = tl.program_id(0), tl.arange(0, BINS), tl.arange(0, CHUNK)
    counts = tl.zeros([BINS], tl.int32)
    for done in range(0, rows, CHUNK):
        live = done + lanes < rows
        counts += tl.histogram(tl.load(experts + done + lanes, live, other=0), BINS, live)
    before = tl.where((first_held <= bins) & (bins < expert), counts, 0)
    first, count = tl.sum(before), tl.sum(tl.where(bins == expert, counts, 0))
    tl.store(load + expert, tl.sum(tl.load(load + bins, bins == expert, other=0)) + count)

    held = (first_held <= expert) & (expert < end_held)
    tile = tiles + 3 * tl.sum(tl.cdiv(before, HEIGHT))
    for done in range(0, tl.where(held, count, 0), HEIGHT):
        tl.store(tile, expert - first_held)
        tl.store(tile + 1, first + done)
        tl.store(tile + 2, tl.minimum(count - done, HEIGHT))
        tile += 3
    for done in range(0, rows, CHUNK):
        cell = done + lanes
        own = tl.load(experts + cell, cell < rows, other=-1) == expert
        place = first + tl.cumsum(own.to(tl.int32), 0) - 1
        tl.store(places + cell, tl.where(held, place, _ELSEWHERE), own)
        tl.store(tokens + place, cell // CHOICES, own & held)
        first += tl.sum(own.to(tl.int32))


def expert_linear(x: Tensor, weight: Weight, routes: SortedRoutes) -> Tensor:
    return ops.activate(multiply_experts(x, weight, routes), weight)


def multiply_experts(x: Tensor, weight: Weight, routes: SortedRoutes) -> Tensor:
    matrices: object = weight.matrix
    layout, step, stages = None, _INPUT_TILE_BYTES // x.itemsize, 4
    if isinstance(weight, QuantizedWeight):
        matrices, layout, step, stages = weight.tensors, weight.layout, INPUT_TILES[x.itemsize], 3
        x = x if weight.order is None else _in_order(x, weight.order, routes)
    outputs, inputs = weight.matrix.shape[1], x.shape[-1]
    out = x.new_empty(*routes.places.shape, outputs)
    operands = (*_sorted_rows(x, routes), matrices, out, layout, outputs, inputs)
    grid = (len(routes.tiles) * triton.cdiv(outputs, _OUTPUT_TILE),)
    tile = (routes.height, _OUTPUT_TILE, step)
    _multiply_experts[grid](*operands, *tile, num_stages=pipeline_stages(stages))
    return out


def _sorted_rows(x: Tensor, routes: SortedRoutes) -> tuple[Tensor, Tensor | None, Tensor]:
    return x.contiguous(), routes.tokens if x.ndim == 2 else None, routes.tiles


@inline
def _tile_rows(tile: tl.tensor, tokens: tl.tensor, ROW_TILE: tl.constexpr) -> tl.tuple:
    """The sorted rows, their rows of `x`, and which of them exist."""
    offset = tl.arange(0, ROW_TILE)[:, None]
    row, filled = tl.load(tile + 1).to(tl.int64) + offset, offset < tl.load(tile + 2)
    source = row if tokens is None else tl.load(tokens + row, filled, other=0).to(tl.int64)
    return row, source, filled


def _in_order(x: Tensor, order: Tensor, routes: SortedRoutes) -> Tensor:
    """The sorted rows, each with its columns in its expert's order."""
    inputs = x.shape[-1]
    out = x.new_empty(*routes.places.shape, inputs)
    grid = (len(routes.tiles), triton.cdiv(inputs, _REORDERED))
    _reorder[grid](*_sorted_rows(x, routes), order, out, inputs, routes.height, _REORDERED)
    return out


@kernel
def _reorder(
    x: tl.tensor,
    tokens: tl.tensor,
    tiles: tl.tensor,
    order: tl.tensor,
    out: tl.tensor,
    INPUTS: tl.constexpr,
    ROW_TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr,
) -> None:
    tile = tiles + 3 * program(0)
    row, source, filled = _tile_rows(tile, tokens, ROW_TILE)
    column = (program(1) * INPUT_TILE + tl.arange(0, INPUT_TILE))[None, :]
    wanted = tl.load(order + tl.load(tile).to(tl.int64) * INPUTS + column, column < INPUTS, other=0)
    live = filled & (column < INPUTS)
    tl.store(out + row * INPUTS + column, tl.load(x + source * INPUTS + wanted, live), live)


@kernel
def _multiply_experts(
    x: tl.tensor,
    tokens: tl.tensor,
    tiles: tl.tensor,
    matrices: tl.tensor,
    out: tl.tensor,
    LAYOUT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROW_TILE: tl.constexpr,
    OUTPUT_TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr,
) -> None:
    """With a `LAYOUT`, the `matrices` are a quantized weight's tensors."""
    across = tl.cdiv(OUTPUTS, OUTPUT_TILE)
    tile = tiles + 3 * (program(0) // across)
    if tl.load(tile + 2) == 0:
        return
    row, source, filled = _tile_rows(tile, tokens, ROW_TILE)
    outputs = program(0) % across * OUTPUT_TILE + tl.arange(0, OUTPUT_TILE)
    output, expert = outputs[None, :], tl.load(tile).to(tl.int64)
    total = tl.zeros([ROW_TILE, OUTPUT_TILE], tl.float32)
    for first in range(0, INPUTS, INPUT_TILE):
        column = first + tl.arange(0, INPUT_TILE)
        live = column < INPUTS
        left = tl.load(x + source * INPUTS + column[None, :], filled & live[None, :], other=0.0)
        if LAYOUT is None:
            at = (expert * OUTPUTS + output) * INPUTS + column[:, None]
            right = tl.load(matrices + at, (output < OUTPUTS) & live[:, None], other=0.0)
        else:
            weights = dequantize(matrices, expert, outputs[:, None], first, LAYOUT, INPUT_TILE)
            right = weights.to(left.dtype).T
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
