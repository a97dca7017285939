"""Chooses each token's experts, and sorts the choices by expert."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onward_worker.kernels.cpu.compiler import inline
from onward_worker.kernels.cpu.launching import launch, live_rows, output, task_rows
from onward_worker.kernels.cpu.matmul import BLOCK_ROWS, block_height
from onward_worker.kernels.cpu.primitive import Pointer
from onward_worker.kernels.cpu.vectors import scratch
from onward_worker.kernels.operands import RULED_OUT, Shard
from onward_worker.kernels.ops import ELSEWHERE, Routes, Routing, SortedRoutes

_ROWS = 16
_ONCE = torch.tensor(1)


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
