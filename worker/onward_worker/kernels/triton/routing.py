"""Chooses each token's experts, and sorts the choices by expert."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from onward_worker.kernels.operands import RULED_OUT, Shard
from onward_worker.kernels.ops import ELSEWHERE, Routes, Routing, SortedRoutes, most_tiles
from onward_worker.kernels.triton.compiler import kernel, program

_HEIGHT = 64
_CHUNK = 1024
_LEAST = tl.constexpr(RULED_OUT)
_ELSEWHERE = tl.constexpr(ELSEWHERE)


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
