"""A mixture of experts: routing, sorting by expert, the grouped matmuls and their sum.

The inner kernel is the dense layers'.
"""

import ctypes
import math
import mmap
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onward_worker.kernels.cpu.blocks import BLOCK_ROWS, block_height
from onward_worker.kernels.cpu.coded_matmul import multiply_expert_codes
from onward_worker.kernels.cpu.coded_weights import CodedWeight
from onward_worker.kernels.cpu.compiler import inline
from onward_worker.kernels.cpu.encoding import padded
from onward_worker.kernels.cpu.launching import launch, live_rows, output, task_rows
from onward_worker.kernels.cpu.matmul import (
    EncodedRows,
    encode_row,
    multiply_rows,
)
from onward_worker.kernels.cpu.primitive import LANES, Pointer
from onward_worker.kernels.cpu.vectors import load, multiply_add, scratch, splat, store
from onward_worker.kernels.cpu.weights import PackedWeight
from onward_worker.kernels.operands import RULED_OUT, ScaledWeight, Shard
from onward_worker.kernels.ops import ELSEWHERE, Routes, Routing, SortedRoutes

_ROWS = 16
_ONCE = torch.tensor(1)
_TOKENS = 4


@dataclass(frozen=True)
class CountedRoutes(SortedRoutes):
    tile_count: Tensor
    """Only this many tiles are filled in, and none of those is empty."""


def route(logits: Tensor, correction: Tensor, routing: Routing) -> Routes:
    choices = routing.choices
    routes = Routes(output(logits, choices, dtype=torch.int32), output(logits, choices))
    scoring = (logits, correction, len(correction), routing.sigmoid)
    choosing = (routing.groups, routing.kept_groups, choices, routing.normalised)
    launch(_route, logits, *scoring, *choosing, float(routing.scale), *routes, rows_per_task=_ROWS)
    return routes


def _route(
    task: int,
    tokens: int,
    logits: Pointer,
    correction: Pointer,
    count: int,
    sigmoid: int,
    groups: int,
    kept_groups: int,
    choices: int,
    normalised: int,
    scale: Pointer,
    experts: Pointer,
    shares: Pointer,
) -> None:
    scores, keys, merits = scratch(logits, count), scratch(logits, count), scratch(logits, groups)
    for token in task_rows(task, tokens, _ROWS):
        _score(logits + token * count, count, sigmoid, scores)
        for expert in range(count):
            key = scores[expert] + correction[expert]
            keys[expert] = key if key > RULED_OUT else RULED_OUT  # Not NaN, which has no order.
        if kept_groups < groups:
            _keep_groups(keys, count // groups, groups, kept_groups, merits)
        cells, mass = range(token * choices, (token + 1) * choices), 1e-20
        for cell in cells:
            experts[cell] = best = _best(keys, count)
            keys[best] = -np.inf
            mass += scores[best]
        for cell in cells:
            shares[cell] = scores[experts[cell]] * scale[0] / (mass if normalised else 1.0)


@inline
def _score(logits: Pointer, count: int, sigmoid: int, scores: Pointer) -> None:
    if sigmoid:
        for i in range(count):
            scores[i] = 1 / (1 + math.exp(-logits[i]))
        return
    peak, mass = logits[_best(logits, count)], 0.0
    for i in range(count):
        scores[i] = math.exp(logits[i] - peak)
        mass += scores[i]
    for i in range(count):
        scores[i] /= mass


@inline
def _keep_groups(keys: Pointer, size: int, groups: int, kept: int, merits: Pointer) -> None:
    for group in range(groups):
        first = second = np.float32(RULED_OUT)
        for i in range(group * size, (group + 1) * size):
            first, second = max(first, keys[i]), max(second, min(first, keys[i]))
        merits[group] = first + second
    for _ in range(kept):
        merits[_best(merits, groups)] = -np.inf
    for i in range(groups * size):
        if merits[i // size] > -np.inf:
            keys[i] = -np.inf


@inline
def _best(values: Pointer, count: int) -> Any:
    best, peak = 0, values[0]
    for i in range(1, count):
        if values[i] > peak:
            best, peak = i, values[i]
    return best


def choose_copies(experts: Tensor, copies: Tensor) -> Tensor:
    out = output(experts, experts.shape[1], dtype=torch.int32)
    given = (experts, experts.shape[1], copies, copies.shape[1])
    launch(_choose_copies, experts, *given, out, rows_per_task=BLOCK_ROWS)
    return out


def _choose_copies(
    task: int,
    tokens: int,
    experts: Pointer,
    choices: int,
    copies: Pointer,
    columns: int,
    out: Pointer,
) -> None:
    for token in task_rows(task, tokens, BLOCK_ROWS):
        cells, lot = range(token * choices, (token + 1) * choices), 0
        for cell in cells:
            lot += experts[cell]
        for cell in cells:
            out[cell] = copies[experts[cell] * columns + lot % columns]


def sort_routes(experts: Tensor, load: Tensor, held: Shard) -> SortedRoutes:
    choices = experts.shape[1]
    places, tokens, tiles = (output(experts, n * choices, dtype=torch.int32) for n in (1, 1, 3))
    count = torch.from_numpy(np.zeros((), np.int64))
    given = (live_rows(experts), experts, choices, load, *held)
    # Even without tokens, or the last step's count would stand.
    launch(_sort_routes, _ONCE, *given, places, tokens, tiles, count)
    return CountedRoutes(places, tokens, tiles.view(-1, 3), BLOCK_ROWS, count)


def _sort_routes(
    _: int,
    _rows: int,
    token_count: Pointer,
    experts: Pointer,
    choices: int,
    load: Pointer,
    count: int,
    first_held: int,
    end_held: int,
    places: Pointer,
    tokens: Pointer,
    tiles: Pointer,
    tile_count: Pointer,
) -> None:
    cursors = scratch(load, count)
    for expert in range(count):
        cursors[expert] = 0
    for cell in range(token_count[0] * choices):
        cursors[experts[cell]] += 1
    start = tile_count[0] = 0
    for expert in range(count):
        rows, cursors[expert] = cursors[expert], start
        load[expert] += rows
        if not first_held <= expert < end_held:
            cursors[expert] = ELSEWHERE
            continue
        height = block_height(max(rows, 1))
        for done in range(0, rows, height):
            tile = tiles + 3 * tile_count[0]
            tile[0], tile[1], tile[2] = expert - first_held, start + done, min(height, rows - done)
            tile_count[0] += 1
        start += rows
    for cell in range(token_count[0] * choices):
        places[cell] = place = cursors[experts[cell]]
        if place != ELSEWHERE:
            tokens[place] = cell // choices
            cursors[experts[cell]] += 1


def expert_linear(x: Tensor, weight: PackedWeight | CodedWeight, routes: CountedRoutes) -> Tensor:
    if isinstance(weight, CodedWeight):
        return multiply_expert_codes(x, weight, routes.tokens, routes.tiles, routes.tile_count)
    choices = routes.places.shape[1]
    rows = EncodedRows.allocate(x, weight, choices)
    source = (x, weight.input_scales, weight.inputs, _max_input_norm(weight), x.ndim == 2)
    launch(_encode_tile, routes.tile_count, *source, routes.tokens, routes.tiles, *rows)
    out = output(x, choices, weight.outputs)
    multiply_rows(rows, weight, out, routes.tiles, routes.tile_count)
    return out


def _max_input_norm(weight: PackedWeight) -> int:
    """Safe for any weights of this format, since a recording outlives the experts in a stack."""
    length = math.sqrt(2 * weight.words)
    return int(0.999 * 2**31 / (2 ** (weight.bits - 1) * length) - length / 2)


def _encode_tile(
    task: int,
    _: int,
    x: Pointer,
    input_scales: Pointer,
    width: int,
    max_norm: int,
    by_token: int,
    tokens: Pointer,
    tiles: Pointer,
    encoded: Pointer,
    block_stride: int,
    scales: Pointer,
    surplus: Pointer,
) -> None:
    """Each expert has input scales of its own, so a token is encoded for each of its choices."""
    rotated, into = scratch(x, padded(width)), (encoded, block_stride, scales, surplus)
    tile = tiles + 3 * task
    factors = input_scales + tile[0] * width
    for place in range(tile[1], tile[1] + tile[2]):
        row = tokens[place] if by_token else place
        encode_row(x + row * width, factors, width, max_norm, rotated, into, place)


def combine_experts(rows: Tensor, places: Tensor, shares: Tensor, shared: Tensor | None) -> Tensor:
    _, choices, width = rows.shape
    out, addend = output(rows, width), (rows, False) if shared is None else (shared, True)
    launch(_combine, out, rows, places, shares, choices, width, *addend, out, rows_per_task=_TOKENS)
    return out


def _combine(
    task: int,
    tokens: int,
    rows: Pointer,
    places: Pointer,
    shares: Pointer,
    choices: int,
    width: int,
    shared: Pointer,
    has_shared: int,
    out: Pointer,
) -> None:
    for token in task_rows(task, tokens, _TOKENS):
        for i in range(0, width, LANES):
            at, left = token * width + i, width - i
            sums = load(shared + at, left) if has_shared else splat(0.0)
            for cell in range(token * choices, (token + 1) * choices):
                if places[cell] != ELSEWHERE:
                    row = load(rows + places[cell] * width + i, left)
                    sums = multiply_add(row, shares[cell], sums)
            store(out + at, sums, left)


def replace_expert(stack: ScaledWeight, index: int, incoming: ScaledWeight) -> None:
    for name, new in vars(incoming).items():
        if isinstance(new, Tensor) and new.ndim > 1:  # By panel, or by matrix.
            getattr(stack, name)[index * len(new) : (index + 1) * len(new)] = new
    # Weights lie end to end in memory that is never freed piecemeal, so give its pages back.
    start = incoming.matrix.data_ptr()
    first, end = -(-start // mmap.PAGESIZE), (start + incoming.matrix.nbytes) // mmap.PAGESIZE
    region = (ctypes.c_size_t(pages * mmap.PAGESIZE) for pages in (first, max(end - first, 0)))
    ctypes.CDLL(None).madvise(*region, mmap.MADV_DONTNEED)
