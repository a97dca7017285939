"""Paged attention, as two matmuls around a running softmax.

Keys are taken in spans fixed by absolute position, and a span that a row cannot see leaves it
untouched. So a row's result does not depend on how its sequence was chunked or batched.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from onward_worker.kernels.cpu.cache import (
    MAX_KEY,
    encode_head,
    key_words,
    page_parts,
    per_word,
)
from onward_worker.kernels.cpu.compiler import inline, subroutine
from onward_worker.kernels.cpu.functions import LOG2_E
from onward_worker.kernels.cpu.launching import launch, output
from onward_worker.kernels.cpu.primitive import LANES, Pointer
from onward_worker.kernels.cpu.softmax import NO_PEAK, Bias, KeySpan, QueryRows, weigh
from onward_worker.kernels.cpu.tile_primitives import ROW_WORDS
from onward_worker.kernels.cpu.tiles import multiply, tile_count
from onward_worker.kernels.cpu.vectors import (
    holds_floats,
    load,
    multiply_add,
    prefetch,
    recast,
    scratch,
    splat,
    store,
    to_floats,
)
from onward_worker.kernels.operands import AttentionMetadata
from onward_worker.kernels.ops import Attended, AttentionSpec

_ROWS = 48
"""Query heads, of neighbouring tokens, that share one pass over their keys."""


class _Keys(NamedTuple):
    """One KV head of one sequence, from position `start` up to `end`."""

    cache: Pointer
    table: Pointer
    block_stride: int
    start: int
    end: int


class _TokenRun(NamedTuple):
    """Consecutive tokens of one sequence."""

    tokens: int
    heads: int
    group: int
    head_dim: int
    window: int
    scale: Any
    causal: int


def attention(
    query: Tensor, cache: Tensor, metadata: AttentionMetadata, spec: AttentionSpec
) -> Tensor:
    return _launch(query, cache, metadata, spec, masses=None)


def shared_attention(
    query: Tensor, cache: Tensor, metadata: AttentionMetadata, spec: AttentionSpec
) -> Attended:
    masses = output(query, query.shape[1])
    unmasked = replace(spec, window=None, causal=False)
    return Attended(_launch(query, cache, metadata, unmasked, masses), masses)


def _launch(
    query: Tensor,
    cache: Tensor,
    metadata: AttentionMetadata,
    spec: AttentionSpec,
    masses: Tensor | None,
) -> Tensor:
    (_, heads, head_dim), kv_heads = query.shape, cache.shape[1]
    group = heads // kv_heads
    out = output(query, heads * head_dim)
    lengths = (metadata.batch_id_per_token, metadata.cu_seqlens_q, metadata.cu_seqlens_kv)
    pages = (metadata.indptr, metadata.indices, cache, cache.stride(0), cache.stride(1))
    scoring = (spec.window or 2**30, LOG2_E * spec.scale_for(head_dim), spec.causal)
    biases = (query, 0) if spec.bias is None else (spec.bias, spec.bias.shape[1])
    results = (out, out, False) if masses is None else (out, masses, True)
    arguments = (query, *lengths, *pages, heads, group, head_dim, *scoring, *biases, *results)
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
    scale: Pointer,
    causal: int,
    bias: Pointer,
    distances: int,
    out: Pointer,
    log2_masses: Pointer,
    keeps_masses: int,
) -> None:
    """One token and KV head. A token that begins a run does the work of the whole run."""
    token, kv_head = divmod(task, heads // group)
    sequence, run = sequences[token], max(1, _ROWS // group)
    if (token - query_starts[sequence]) % run:
        return
    remaining = query_starts[sequence + 1] - token
    count = min(run, remaining)
    end = kv_starts[sequence + 1] - kv_starts[sequence] - (remaining - count) * causal
    start = max(end - count + 1 - window, 0)
    keys = _Keys(
        cache + kv_head * head_stride, indices + indptr[sequence], block_stride, start, end
    )

    # What the next task will read, to prefetch it.
    head = (kv_head + 1) % (heads // group)
    other = sequence if head or token + count == tokens else sequences[token + count]
    table, length = indices + indptr[other], kv_starts[other + 1] - kv_starts[other]
    upcoming = _Keys(cache + head * head_stride, table, block_stride, 0, length)

    position = kv_starts[sequence + 1] - kv_starts[sequence] - remaining
    entry = bias + (kv_head * group * distances + distances // 2 - position)
    biases = Bias(entry, distances, group)
    shape = _TokenRun(count, heads, group, head_dim, window, scale[0], causal)
    first = token * heads + kv_head * group
    outputs = (out + first * head_dim, log2_masses + first, keeps_masses)
    _attend_run(query + first * head_dim, outputs, shape, biases, keys, upcoming)


@inline
def _page(keys: _Keys, offset: int) -> Pointer:
    """The page that lies `offset` positions from the start, or else the last one."""
    position = min(keys.start + offset, keys.end - 1)
    return keys.cache + keys.table[position // LANES] * keys.block_stride


@inline
def _from(keys: _Keys, start: int) -> _Keys:
    return _Keys(keys.cache, keys.table, keys.block_stride, start, keys.end)


@subroutine
def _attend_run(
    query: Pointer, outputs: Any, run: _TokenRun, bias: Bias, keys: _Keys, upcoming: _Keys
) -> None:
    (tokens, heads, group, head_dim, window, score_scale, causal), cache = run, keys.cache
    count, words, span = tokens * group, key_words(cache, head_dim), ROW_WORDS * per_word(cache)
    dims = words * per_word(cache)
    queries, weights = scratch(cache, count * ROW_WORDS), scratch(cache, count * ROW_WORDS)
    scores, sums = scratch(cache, count * span), scratch(cache, count * dims)
    results, scales = scratch(query, count * dims), scratch(query, 2 * span)
    state = scratch(query, 5 * count)
    rows = QueryRows(state, state + count, state + 2 * count, state + 3 * count, state + 4 * count)

    for row in range(count):
        head = query + _offset(row, heads, group) * head_dim
        scale = encode_head(head, head_dim, queries + row * ROW_WORDS, MAX_KEY)
        rows.query_scale[row] = scale * score_scale
        rows.peak[row], rows.mass[row] = NO_PEAK, 0
        for i in range(0, dims, LANES):
            store(results + row * dims + i, splat(0.0))

    first_end, rows_per_key = (keys.end - tokens + 1, group) if causal else (keys.end, count)
    for start in range(keys.start // span * span, keys.end, span):
        here, tile = _from(keys, start), KeySpan(min(span, keys.end - start), scales, scales + span)
        _score(scores, queries, count, words, here, tile)
        visible = (first_end - start, rows_per_key, window)
        shifted = Bias(bias.table + start, bias.distances, group)
        weigh(scores, count, rows, tile, visible, shifted, weights)
        following = _from(keys, start + span) if start + span < keys.end else upcoming
        _gather(sums, weights, count, words, here, tile, following)
        for row in range(count):
            for i in range(0, dims, LANES):
                added = to_floats(load(sums + i * count + row * LANES)) * rows.step[row]
                cell = results + row * dims + i
                store(cell, multiply_add(load(cell), rows.decay[row], added))

    out, log2_masses, keeps_masses = outputs
    for row in range(count):
        offset = _offset(row, heads, group)
        if keeps_masses:
            log2_masses[offset] = rows.peak[row] + math.log2(rows.mass[row])
        into, inverse = out + offset * head_dim, np.float32(1) / rows.mass[row]
        for i in range(0, head_dim, LANES):
            store(into + i, load(results + row * dims + i) * inverse, head_dim - i)


@inline
def _offset(row: int, heads: int, group: int) -> int:
    """From a run's first query head to this row's."""
    token, head = divmod(np.uint32(row), np.uint32(group))
    return int(token * heads + head)


@inline
def _score(
    scores: Pointer, queries: Pointer, rows: int, words: int, keys: _Keys, span: KeySpan
) -> None:
    """Queries times a span's keys, while its values are prefetched."""
    pace = 4 * LANES // tile_count(rows)
    for first in range(0, span.keys, LANES):
        page = _page(keys, first)
        values, key_scales, value_scales = page_parts(page, words)
        ahead = recast(values, np.uint8)
        multiply(scores + first * rows, queries, page, rows, words, 0, True, ahead, pace)
        store(span.key_scales + first, load(key_scales))
        store(span.value_scales + first, load(value_scales))


@inline
def _gather(
    sums: Pointer,
    weights: Pointer,
    rows: int,
    words: int,
    keys: _Keys,
    span: KeySpan,
    following: _Keys,
) -> None:
    """Weights times a span's values, while the keys of `following` are prefetched."""
    pace, per = 4 * LANES // tile_count(rows), per_word(sums)
    for first in range(0, span.keys, LANES):
        values = page_parts(_page(keys, first), words)[0]
        upcoming = _page(following, first)
        for line in range(0, 2 * LANES, LANES // 2):
            prefetch(page_parts(upcoming, words)[1] + line)
        # Integer words past the last key meet weights of zero. Floats there could be NaN.
        count = min(LANES, span.keys - first) if holds_floats(sums) else LANES // per
        for i in range(0, words * per, LANES):
            x, offset = weights + first // per, i * LANES // per
            ahead = recast(upcoming + offset, np.uint8)
            multiply(sums + i * rows, x, values + offset, rows, count, 0, first == 0, ahead, pace)
