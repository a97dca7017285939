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
    encode_head,
    key_words,
    page_parts,
    per_word,
)
from onward_worker.kernels.cpu.compiler import inline, subroutine
from onward_worker.kernels.cpu.functions import LOG2_E
from onward_worker.kernels.cpu.launching import launch, output
from onward_worker.kernels.cpu.primitive import LANES, Pointer
from onward_worker.kernels.cpu.softmax import NO_PEAK, Rows, Span, weigh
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

_ROWS = 48
"""Query heads, of neighbouring tokens, that share one pass over their keys."""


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
    next_pages = (upcoming, np.int64(0), (indptr[following + 1] - indptr[following]) * LANES)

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
    """Consecutive tokens of one sequence, the first of which sees `visible` keys."""
    (tokens, heads, group, head_dim, window), cache = shape, pages[0]
    count, words, span = tokens * group, key_words(cache, head_dim), ROW_WORDS * per_word(cache)
    dims = words * per_word(cache)
    queries, weights = scratch(cache, count * ROW_WORDS), scratch(cache, count * ROW_WORDS)
    scores, sums = scratch(cache, count * span), scratch(cache, count * dims)
    results, scales = scratch(query, count * dims), scratch(query, 2 * span)
    state = scratch(query, 5 * count)
    rows = Rows(state, state + count, state + 2 * count, state + 3 * count, state + 4 * count)

    for row in range(count):
        head = query + _offset(row, heads, group) * head_dim
        scale = encode_head(head, head_dim, queries + row * ROW_WORDS, MAX_KEY)
        rows.query_scale[row] = scale * np.float32(LOG2_E / math.sqrt(head_dim))
        rows.peak[row], rows.mass[row] = NO_PEAK, 0
        for i in range(0, dims, LANES):
            store(results + row * dims + i, splat(0.0))

    kv_len = visible + tokens - 1
    for start in range(max(visible - window, 0) // span * span, kv_len, span):
        keys = Span(min(span, kv_len - start), scales, scales + span)
        _score(scores, queries, count, words, pages, start, keys)
        weigh(scores, count, rows, keys, (visible - start, group, window), weights)
        following = (pages, start + span, kv_len) if start + span < kv_len else next_pages
        _gather(sums, weights, count, words, pages, start, keys, following)
        for row in range(count):
            for i in range(0, dims, LANES):
                added = to_floats(load(sums + i * count + row * LANES)) * rows.step[row]
                cell = results + row * dims + i
                store(cell, multiply_add(load(cell), rows.decay[row], added))

    for row in range(count):
        into, inverse = out + _offset(row, heads, group) * head_dim, np.float32(1) / rows.mass[row]
        for i in range(0, head_dim, LANES):
            store(into + i, load(results + row * dims + i) * inverse, head_dim - i)


@inline
def _offset(row: int, heads: int, group: int) -> int:
    """From a run's first query head to this row's."""
    token, head = divmod(np.uint32(row), np.uint32(group))
    return int(token * heads + head)


@inline
def _score(
    scores: Pointer, queries: Pointer, rows: int, words: int, pages: Any, start: int, span: Span
) -> None:
    """Queries times a span's keys, while its values are prefetched."""
    pace = 4 * LANES // tile_count(rows)
    for first in range(0, span.keys, LANES):
        page = _page(pages, start + first)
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
    pages: Any,
    start: int,
    span: Span,
    following: Any,
) -> None:
    """Weights times a span's values, while the keys of `following` are prefetched."""
    next_pages, next_start, next_end = following
    pace, per = 4 * LANES // tile_count(rows), per_word(sums)
    for first in range(0, span.keys, LANES):
        values = page_parts(_page(pages, start + first), words)[0]
        upcoming = _page(next_pages, min(next_start + first, next_end - 1))
        for line in range(0, 2 * LANES, LANES // 2):
            prefetch(page_parts(upcoming, words)[1] + line)
        # Integer words past the last key meet weights of zero. Floats there could be NaN.
        count = min(LANES, span.keys - first) if holds_floats(sums) else LANES // per
        for i in range(0, words * per, LANES):
            x, offset = weights + first // per, i * LANES // per
            ahead = recast(upcoming + offset, np.uint8)
            multiply(sums + i * rows, x, values + offset, rows, count, 0, first == 0, ahead, pace)
