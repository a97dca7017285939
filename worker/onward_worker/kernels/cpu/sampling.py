"""Sampling and logprobs, a row to a task. Top-k and top-p are found by bisection, not sorting."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onward_protocol.sampling import DEFERRED, MAX_LOGPROBS, NOT_FINITE, SAMPLE
from onward_worker.kernels import noise
from onward_worker.kernels.cpu.compiler import inline, subroutine
from onward_worker.kernels.cpu.functions import LOG2_E, LOWEST, exp2, log, maximum
from onward_worker.kernels.cpu.launching import launch, output
from onward_worker.kernels.cpu.primitive import LANES, Pointer, Vector
from onward_worker.kernels.cpu.vectors import (
    any_lane,
    bits_of,
    lane_ids,
    largest,
    load,
    recast,
    scratch,
    splat,
    store,
    to_floats,
    total,
    where,
)
from onward_worker.kernels.operands import RULED_OUT, RowLogprobs, SamplingRows

_INFINITY_BITS = 0x7F800000


def mask_logits(logits: Tensor, rows: Tensor, masks: Tensor) -> None:
    launch(_mask_logits, rows, logits, logits.shape[1], rows, masks, masks.shape[1])


def _mask_logits(
    task: int, _: int, logits: Pointer, vocab: int, rows: Pointer, masks: Pointer, words: int
) -> None:
    logits += rows[task] * vocab
    for i in range(0, vocab, LANES):
        allowed = (splat(masks[task * words + i // LANES]) >> lane_ids()) & 1
        x = load(logits + i, vocab - i)
        store(logits + i, where(allowed == 1, x, x + RULED_OUT), vocab - i)


def sample(logits: Tensor, rows: SamplingRows) -> Tensor:
    tokens = output(logits, dtype=torch.int32)
    filters = (rows.temperature, rows.top_k, rows.top_p, rows.min_p)
    arguments = (rows.targets, *filters, rows.seed, rows.row_positions, tokens)
    launch(_sample, logits, logits, logits.shape[1], *arguments)
    return tokens


def _sample(
    row: int,
    _: int,
    logits: Pointer,
    vocab: int,
    targets: Pointer,
    temperature: Pointer,
    top_k: Pointer,
    top_p: Pointer,
    min_p: Pointer,
    seed: Pointer,
    positions: Pointer,
    tokens: Pointer,
) -> None:
    logits += row * vocab
    if targets[row] == DEFERRED:
        tokens[row] = DEFERRED
        return
    peak = _peak(logits, vocab)
    if not math.isfinite(peak):
        tokens[row] = NOT_FINITE
    elif targets[row] != SAMPLE:
        tokens[row] = targets[row]
    elif temperature[row] == 0:
        tokens[row] = _find(logits, vocab, peak)
    else:
        key = _mix(_mix(_mix(splat(seed[row])) + (seed[row] >> 32)) + positions[row])
        filters = (temperature[row], top_k[row], top_p[row], min_p[row])
        tokens[row] = _draw(logits, vocab, peak, filters, key)


@inline
def _load(logits: Pointer, first: int, vocab: int) -> Vector:
    return where(lane_ids() < vocab - first, load(logits + first, vocab - first), LOWEST)


@subroutine
def _peak(logits: Pointer, vocab: int) -> Any:
    """NaN if any logit is not finite."""
    top, poison = splat(LOWEST), splat(0.0)
    for i in range(0, vocab, LANES):
        x = _load(logits, i, vocab)
        top, poison = maximum(top, x), poison + (x - x)
    return largest(top) + total(poison)


@subroutine
def _find(values: Pointer, count: int, wanted: float) -> int:
    index = 0
    while index + LANES < count and not any_lane(load(values + index) == wanted):
        index += LANES
    while index + 1 < count and values[index] != wanted:
        index += 1
    return index


@inline
def _draw(logits: Pointer, vocab: int, peak: float, filters: Any, key: Vector) -> int:
    temperature, top_k, top_p, min_p = filters
    # The bits of a gap below the peak sort as the gap does.
    weights, gaps = scratch(logits, vocab + LANES), scratch(recast(logits, np.int32), vocab + LANES)
    slope = -LOG2_E / max(temperature, noise.MIN_TEMPERATURE)
    for i in range(0, vocab, LANES):
        gap = peak - _load(logits, i, vocab)
        store(gaps + i, bits_of(gap) & 0x7FFFFFFF)
        store(weights + i, where(lane_ids() < vocab - i, exp2(gap * slope), 0.0))
    widest = np.int64(_INFINITY_BITS)
    if 0 < top_k < vocab:
        widest = _narrowest(gaps, weights, vocab, widest, False, np.float32(top_k))
    if top_p < 1:
        widest = _nucleus(gaps, weights, vocab, widest, top_p)
    best = splat(0.0)
    for i in range(0, vocab, LANES):
        weight, score = load(weights + i), splat(0.0)
        kept = (load(gaps + i) <= widest) & (min_p <= weight)
        if any_lane(kept):
            bits = _mix(key + (lane_ids() + i) * noise.TOKEN_STRIDE) >> (32 - noise.UNIFORM_BITS)
            uniform = (to_floats(bits) + 0.5) * 2.0**-noise.UNIFORM_BITS
            score = where(kept, weight / (0.0 - log(uniform)), 0.0)
        store(weights + i, score)
        best = maximum(best, score)
    return _find(weights, vocab, largest(best))


@subroutine
def _nucleus(gaps: Pointer, weights: Pointer, vocab: int, widest: Any, top_p: Any) -> Any:
    """Top-p's gap. It is sought among few tokens: the others together weigh too little to count."""
    mass = _within(gaps, weights, vocab, widest, True)
    least, count = mass * (1 - top_p) / (2 * vocab), 0
    near, heavy = scratch(gaps, vocab + LANES), scratch(weights, vocab + LANES)
    for first in range(0, vocab, LANES):
        if any_lane(load(weights + first) > least):
            for token in range(first, first + LANES):
                near[count], heavy[count] = gaps[token], weights[token]
                count += weights[token] > least
    store(near + count, splat(0))
    store(heavy + count, splat(0.0))
    return _narrowest(near, heavy, count, widest, True, top_p * mass)


@inline
def _narrowest(
    gaps: Pointer, weights: Pointer, vocab: int, high: Any, weighted: bool, needed: Any
) -> Any:
    """The least gap that takes in the needed count, or weight, of tokens."""
    low = 0
    while low < high:
        middle = (low + high) // 2
        if _within(gaps, weights, vocab, middle, weighted) >= needed:
            high = middle
        else:
            low = middle + 1
    return high


@subroutine
def _within(gaps: Pointer, weights: Pointer, vocab: int, widest: Any, weighted: bool) -> Any:
    sums = splat(0.0)
    for i in range(0, vocab, LANES):
        sums += where(load(gaps + i) <= widest, load(weights + i) if weighted else splat(1.0), 0.0)
    return total(sums)


@inline
def _mix(bits: Vector) -> Vector:
    bits = (bits ^ (bits >> 16)) * noise.MULTIPLIERS[0]
    bits = (bits ^ (bits >> 15)) * noise.MULTIPLIERS[1]
    return bits ^ (bits >> 15)


def logprobs(logits: Tensor, tokens: Tensor, num_logprobs: Tensor) -> RowLogprobs:
    result = RowLogprobs(
        output(logits),
        output(logits, MAX_LOGPROBS, dtype=torch.int32),
        output(logits, MAX_LOGPROBS),
        output(logits, dtype=torch.int32),
    )
    launch(_logprobs, logits, logits, logits.shape[1], tokens, num_logprobs, *result)
    return result


def _logprobs(
    row: int,
    _: int,
    logits: Pointer,
    vocab: int,
    tokens: Pointer,
    num_logprobs: Pointer,
    chosen: Pointer,
    top_tokens: Pointer,
    top_logprobs: Pointer,
    ranks: Pointer,
) -> None:
    logits += row * vocab
    ids, values = top_tokens + row * MAX_LOGPROBS, top_logprobs + row * MAX_LOGPROBS
    chosen[row], ranks[row] = 0, 0
    for rank in range(MAX_LOGPROBS):
        ids[rank], values[rank] = 0, 0
    if num_logprobs[row] < 0 or tokens[row] < 0:
        return
    peak, own = _peak(logits, vocab), logits[tokens[row]]
    mass, likelier = splat(0.0), splat(0.0)
    for i in range(0, vocab, LANES):
        x = _load(logits, i, vocab)
        mass += exp2((x - peak) * LOG2_E)
        likelier += where(x > own, splat(1.0), 0.0)
    normaliser = peak + math.log(np.float64(total(mass)))
    chosen[row], ranks[row] = own - normaliser, 1 + int(total(likelier))
    count = min(num_logprobs[row], vocab)
    if count:
        _find_top(logits, vocab, count, ids, values)
    for rank in range(count):
        values[rank] -= normaliser


@inline
def _find_top(logits: Pointer, vocab: int, count: int, ids: Pointer, values: Pointer) -> None:
    """An insertion sort, which skips vectors that hold nothing above its last entry."""
    for rank in range(count):
        values[rank] = LOWEST
    for first in range(0, vocab, LANES):
        if not any_lane(_load(logits, first, vocab) > values[count - 1]):
            continue
        for token in range(first, min(first + LANES, vocab)):
            rank = count
            while rank > 0 and logits[token] > values[rank - 1]:
                rank -= 1
                if rank + 1 < count:
                    ids[rank + 1], values[rank + 1] = ids[rank], values[rank]
            if rank < count:
                ids[rank], values[rank] = token, logits[token]
