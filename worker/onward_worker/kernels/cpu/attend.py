"""Paged attention, as two products around a running softmax.

Keys are taken in spans fixed by absolute position, and a span that a row cannot see leaves it
untouched. So a row's result does not depend on how its sequence was chunked or batched.
"""

import math
from typing import Any

import numpy as np
from torch import Tensor

from onward_worker.kernels.cpu.cache import (
    MAX_KEY,
    MAX_VALUE,
    encode_head,
    key_words,
    page_parts,
    per_word,
)
from onward_worker.kernels.cpu.compiler import inline, subroutine
from onward_worker.kernels.cpu.functions import LOG2_E, LOWEST, exp2, maximum, to_int16
from onward_worker.kernels.cpu.launching import launch, output
from onward_worker.kernels.cpu.primitive import LANES, Pointer
from onward_worker.kernels.cpu.tile_primitives import ROW_WORDS
from onward_worker.kernels.cpu.tiles import multiply, tile_count
from onward_worker.kernels.cpu.vectors import (
    holds_floats,
    lane_ids,
    largest,
    load,
    multiply_add,
    recast,
    scratch,
    splat,
    store,
    to_floats,
    total,
    where,
)
from onward_worker.kernels.operands import AttentionMetadata

_ROWS = 48
"""Query heads, of neighbouring tokens, that share one pass over their keys."""
_MAX_WEIGHT = 32767.0
_MAX_WEIGHT_SUM = 0.999 * 2**31 / MAX_VALUE - ROW_WORDS
"""With weights that add up to this, plus rounding, a span's values fit an int32."""


def attention(
    query: Tensor, cache: Tensor, metadata: AttentionMetadata, window: int | None = None
) -> Tensor:
    (_, heads, head_dim), kv_heads = query.shape, cache.shape[1]
    group = heads // kv_heads
    out = output(query, heads * head_dim)
    lengths = (metadata.batch_id_per_token, metadata.cu_seqlens_q, metadata.cu_seqlens_kv)
    pages = (metadata.indptr, metadata.indices, cache, cache.stride(0), cache.stride(1))
    arguments = (query, *lengths, *pages, heads, group, head_dim, window or 2**30, out)
    launch(_attend, query, *arguments, splits=kv_heads)
    return out


def _attend(
    task: int,
    tokens: int,
    query: Pointer,
    sequences: Pointer,
    query_starts: Pointer,
    kv_starts: Pointer,
    indptr: Pointer,
    indices: Pointer,
    cache: Pointer,
    block_stride: int,
    head_stride: int,
    heads: int,
    group: int,
    head_dim: int,
    window: int,
    out: Pointer,
) -> None:
    """One token and KV head. A token that begins a run does the work of the whole run."""
    token, kv_head = divmod(task, heads // group)
    sequence, run = sequences[token], max(1, _ROWS // group)
    if (token - query_starts[sequence]) % run:
        return
    remaining = query_starts[sequence + 1] - token
    count = min(run, remaining)
    visible = kv_starts[sequence + 1] - kv_starts[sequence] - remaining + 1
    pages = (cache + kv_head * head_stride, indices + indptr[sequence], block_stride)

    next_head = (kv_head + 1) % (heads // group)
    following = sequence if next_head or token + count == tokens else sequences[token + count]
    upcoming = (cache + next_head * head_stride, indices + indptr[following], block_stride)
    next_pages = (upcoming, indptr[following + 1] - indptr[following])

    first = (token * heads + kv_head * group) * head_dim
    shape = (count, heads, group, head_dim, window)
    _attend_run(query + first, out + first, shape, visible, pages, next_pages)


@inline
def _page(pages: Any, position: int) -> Pointer:
    cache, table, block_stride = pages
    return cache + table[position // LANES] * block_stride


@subroutine
def _attend_run(
    query: Pointer, out: Pointer, shape: Any, visible: int, pages: Any, next_pages: Any
) -> None:
    """Consecutive tokens of one sequence, the first of which sees `visible` keys.

    While a span's keys are used its values are prefetched, and then the next span's keys.
    """
    (tokens, heads, group, head_dim, window), cache = shape, pages[0]
    rows, words, span = tokens * group, key_words(cache, head_dim), ROW_WORDS * per_word(cache)
    dims, page_words = words * per_word(cache), LANES // per_word(cache)
    queries, weights = scratch(cache, rows * ROW_WORDS), scratch(cache, rows * ROW_WORDS)
    scores, sums = scratch(cache, rows * span), scratch(cache, rows * dims)
    results, scales = scratch(query, rows * dims), scratch(query, 3 * span)
    query_scales, peaks, masses = scratch(query, rows), scratch(query, rows), scratch(query, rows)
    decays, steps = scratch(query, rows), scratch(query, rows)

    for row in range(rows):
        head = query + (row // group * heads + row % group) * head_dim
        scale = encode_head(head, head_dim, queries + row * ROW_WORDS, MAX_KEY)
        query_scales[row], peaks[row], masses[row] = (
            scale * LOG2_E / math.sqrt(head_dim),
            LOWEST / 2,
            0,
        )
        for i in range(0, dims, LANES):
            store(results + row * dims + i, splat(0.0))

    kv_len, pace = visible + tokens - 1, 4 * LANES // tile_count(rows)
    for start in range(max(visible - window, 0) // span * span, kv_len, span):
        keys = min(span, kv_len - start)
        for first in range(0, keys, LANES):
            page = _page(pages, start + first)
            values, key_scales, value_scales = page_parts(page, words)
            ahead = recast(values, np.uint8)
            multiply(scores + first * rows, queries, page, rows, words, 0, True, ahead, pace)
            store(scales + first, load(key_scales))
            store(scales + span + first, load(value_scales))

        for row in range(rows):
            end = visible + row // group - start
            seen = (end - window, end)
            state = (query_scales[row], peaks[row], masses[row])
            peaks[row], masses[row], decays[row], steps[row] = _weigh(
                scores + row * LANES,
                rows,
                seen,
                keys,
                scales,
                span,
                state,
                weights + row * ROW_WORDS,
            )

        for first in range(0, keys, LANES):
            values = page_parts(_page(pages, start + first), words)[0]
            if start + span < kv_len:
                following = _page(pages, min(start + span + first, kv_len - 1))
            else:
                following = _page(next_pages[0], min(first, next_pages[1] * LANES - 1))
            count = -(-min(LANES, keys - first) // per_word(cache))
            x = weights + first // per_word(cache)
            for i in range(0, dims, LANES):
                ahead = recast(following + i * page_words, np.uint8)
                panel = values + i * page_words
                multiply(sums + i * rows, x, panel, rows, count, 0, first == 0, ahead, pace)

        for row in range(rows):
            for i in range(0, dims, LANES):
                added = to_floats(load(sums + i * rows + row * LANES)) * steps[row]
                cell = results + row * dims + i
                store(cell, multiply_add(load(cell), decays[row], added))

    for row in range(rows):
        into = out + (row // group * heads + row % group) * head_dim
        for i in range(0, head_dim, LANES):
            store(into + i, load(results + row * dims + i) * (1 / masses[row]), head_dim - i)


@inline
def _weigh(
    scores: Pointer,
    rows: int,
    seen: tuple[int, int],
    keys: int,
    scales: Pointer,
    span: int,
    state: Any,
    weights: Pointer,
) -> tuple[Any, Any, Any, Any]:
    """Turn one row's scores for a span into the weights of its values.

    Returns the new peak and softmax mass, the factor on earlier spans, and the weights' scale.
    """
    query_scale, old_peak, old_mass = state
    work, top = scales + 2 * span, splat(LOWEST)
    for i in range(0, keys, LANES):
        score = to_floats(load(scores + i * rows)) * (load(scales + i) * query_scale)
        if i < seen[0] or i + LANES > seen[1]:
            score = where((seen[0] - i <= lane_ids()) & (lane_ids() < seen[1] - i), score, LOWEST)
        store(work + i, score)
        top = maximum(top, score)
    peak = max(old_peak, largest(top))

    mass = heaviest = weight_sum = splat(0.0)
    for i in range(0, keys, LANES):
        share = exp2(load(work + i) - peak)
        weight = where(share > 0.0, share * load(scales + span + i), 0.0)
        store(work + i, weight)
        mass, heaviest, weight_sum = mass + share, maximum(heaviest, weight), weight_sum + weight

    step = np.float32(1)
    if holds_floats(weights):
        for i in range(0, keys, LANES):
            store(weights + i, load(work + i))
    else:
        least = total(weight_sum) * np.float32(1 / _MAX_WEIGHT_SUM) + np.float32(1e-36)
        step = max(least, largest(heaviest) * np.float32(1 / _MAX_WEIGHT))
        for i in range(0, keys, LANES):
            store(recast(weights, np.int16) + i, to_int16(load(work + i), np.float32(1) / step))
    decay = largest(exp2(splat(old_peak - peak)))
    return peak, old_mass * decay + total(mass), decay, step
