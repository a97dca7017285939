"""The paged KV cache, laid out as the panels that attention multiplies.

A page holds one head's 32 tokens: keys as [words of a key, 32 tokens]; values, for each 32
dimensions, as [words of 32 tokens, 32 dimensions]; then a scale for each key and each value.
Words are float32, or else pairs of int16. A block's pages are contiguous, so the memory touched
grows with the blocks used.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from onward_protocol.errors import OnwardError
from onward_worker.kernels.cpu import memory
from onward_worker.kernels.cpu.compiler import inline
from onward_worker.kernels.cpu.encoding import step_size
from onward_worker.kernels.cpu.functions import magnitude, maximum, to_int16
from onward_worker.kernels.cpu.launching import launch, output, task_rows
from onward_worker.kernels.cpu.norms import rms_norm
from onward_worker.kernels.cpu.primitive import LANES, Pointer
from onward_worker.kernels.cpu.tile_primitives import ROW_WORDS
from onward_worker.kernels.cpu.vectors import (
    copy,
    holds_floats,
    load,
    multiply_add,
    recast,
    scratch,
    splat,
    store,
)
from onward_worker.kernels.operands import BLOCK_SIZE, AttentionMetadata
from onward_worker.kernels.ops import HeadNorms, KVCacheGroupSpec

assert BLOCK_SIZE == LANES, "a page's keys are one panel"

MAX_VALUE = 8191.0
MAX_KEY = 32767.0
_MAX_NORM = 46_000.0
"""A query and a key this long, plus rounding, have a dot product that fits an int32."""
_TOKENS = 4


def allocate_cache(shape: KVCacheGroupSpec, blocks: int, device: torch.device) -> Tensor:
    exact = shape.dtype == torch.float32
    words = -(-shape.head_dim // LANES) * LANES // (1 if exact else 2)
    if words > ROW_WORDS:
        raise OnwardError(f"head_dim {shape.head_dim} is too large for the CPU kernels")
    size = (blocks, shape.layers, shape.kv_heads, 2 * words + 2, LANES)
    region = memory.reserve(torch.Size(size).numel() * 4)
    return memory.as_tensor(region, size, torch.float32 if exact else torch.int32)


def copy_blocks(cache: Tensor, sources: Tensor, destinations: Tensor) -> None:
    launch(_copy_blocks, sources, cache, cache.stride(0), sources, destinations)


def _copy_blocks(
    pair: int, _: int, cache: Pointer, words: int, sources: Pointer, destinations: Pointer
) -> None:
    copy(cache + destinations[pair] * words, cache + sources[pair] * words, 4 * words)


@inline
def per_word(cache: Pointer) -> int:
    return 1 if holds_floats(cache) else 2


@inline
def key_words(cache: Pointer, head_dim: int) -> int:
    return (head_dim + LANES - 1) // LANES * LANES // per_word(cache)


@inline
def page_parts(page: Pointer, words: int) -> tuple[Pointer, Pointer, Pointer]:
    """Past the keys: the values, the keys' scales and the values' scales."""
    scales = recast(page + 2 * words * LANES, np.float32)
    return page + words * LANES, scales, scales + LANES


@inline
def encode_head(head: Pointer, head_dim: int, out: Pointer, max_value: float) -> np.float32:
    """Write a query, key or value as words, padded with zeros; returns its scale."""
    if holds_floats(out):
        for i in range(0, head_dim, LANES):
            store(out + i, load(head + i, head_dim - i))
        return np.float32(1)
    peak = squares = splat(0.0)
    for i in range(0, head_dim, LANES):
        x = load(head + i, head_dim - i)
        peak, squares = maximum(peak, magnitude(x)), multiply_add(x, x, squares)
    step: np.float32 = step_size(peak, squares, max_value, _MAX_NORM)
    for i in range(0, head_dim, LANES):
        store(recast(out, np.int16) + i, to_int16(load(head + i, head_dim - i), 1 / step))
    return step


def rotate_and_cache(
    qkv: Tensor,
    cos_sin: Tensor | None,
    cache: Tensor,
    metadata: AttentionMetadata,
    head_dim: int | None = None,
    norms: HeadNorms | None = None,
) -> Tensor:
    angles = (qkv, 0) if cos_sin is None else (cos_sin, cos_sin.shape[1])
    gains = (qkv, qkv, 0.0) if norms is None else (norms.query, norms.key, norms.eps)
    kv_heads, head_dim = cache.shape[1], head_dim or angles[1]
    heads = qkv.shape[1] // head_dim - 2 * kv_heads
    query = output(qkv, heads, head_dim)
    places = (metadata.cache_slots, cache, cache.stride(0), cache.stride(1))
    arguments = (qkv, *angles, *gains, *places, heads, kv_heads, head_dim, query)
    launch(_rotate_and_cache, qkv, *arguments, rows_per_task=_TOKENS, splits=kv_heads)
    return query


def _rotate_and_cache(
    task: int,
    tokens: int,
    qkv: Pointer,
    cos_sin: Pointer,
    rotated: int,
    query_gain: Pointer,
    key_gain: Pointer,
    eps: Pointer,
    cache_slots: Pointer,
    cache: Pointer,
    block_stride: int,
    head_stride: int,
    heads: int,
    kv_heads: int,
    head_dim: int,
    query: Pointer,
) -> None:
    key, encoded = scratch(qkv, head_dim), scratch(cache, ROW_WORDS)
    kv_head, group, words = task % kv_heads, heads // kv_heads, key_words(cache, head_dim)
    for token in task_rows(task // kv_heads, tokens, _TOKENS):
        row = qkv + token * (heads + 2 * kv_heads) * head_dim
        rope = (cos_sin + token * rotated, rotated, eps[0])
        for head in range(kv_head * group, (kv_head + 1) * group):
            into = query + (token * heads + head) * head_dim
            _rotate(row + head * head_dim, head_dim, query_gain, rope, into)
        _rotate(row + (heads + kv_head) * head_dim, head_dim, key_gain, rope, key)

        block, lane = divmod(cache_slots[token], BLOCK_SIZE)
        page = cache + block * block_stride + kv_head * head_stride
        values, key_scales, value_scales = page_parts(page, words)
        key_scales[lane] = encode_head(key, head_dim, encoded, MAX_KEY)
        for k in range(words):
            page[k * LANES + lane] = encoded[k]
        value = row + (heads + kv_heads + kv_head) * head_dim
        value_scales[lane] = encode_head(value, head_dim, encoded, MAX_VALUE)
        _write_value(values, lane, encoded, words * per_word(cache))


@inline
def _rotate(head: Pointer, head_dim: int, gain: Pointer, rope: Any, out: Pointer) -> None:
    """An `eps` of 0 means that there is no norm."""
    cos_sin, rotated, eps = rope
    if eps:
        rms_norm(head, gain, head_dim, eps, out)
        head = out
    else:
        for i in range(rotated, head_dim, LANES):
            store(out + i, load(head + i, head_dim - i), head_dim - i)
    half = rotated // 2
    for i in range(0, half, LANES):
        cos, sin = load(cos_sin + i, half - i), load(cos_sin + half + i, half - i)
        low, high = load(head + i, half - i), load(head + half + i, half - i)
        store(out + i, low * cos - high * sin, half - i)
        store(out + half + i, high * cos + low * sin, half - i)


@inline
def _write_value(values: Pointer, token: int, encoded: Pointer, dims: int) -> None:
    for first in range(0, dims, LANES):
        if holds_floats(values):
            store(values + (first + token) * LANES, load(encoded + first))
        else:
            halves = recast(values + (first + token) // 2 * LANES, np.int16) + token % 2
            for i in range(LANES):
                halves[2 * i] = recast(encoded, np.int16)[first + i]


@inline
def read_token(page: Pointer, token: int, head_dim: int, key: Pointer, value: Pointer) -> None:
    """One of a page's keys, and its value, as floats."""
    values, key_scales, value_scales = page_parts(page, key_words(page, head_dim))
    key_scale, value_scale = key_scales[token], value_scales[token]
    for first in range(0, head_dim, LANES):
        dims = range(min(LANES, head_dim - first))
        if holds_floats(page):
            for i in dims:
                key[first + i] = page[(first + i) * LANES + token]
                value[first + i] = values[(first + token) * LANES + i]
        else:
            keys = recast(page + first // 2 * LANES + token, np.int16)
            halves = recast(values + (first + token) // 2 * LANES, np.int16) + token % 2
            for i in dims:
                key[first + i] = np.float32(keys[i // 2 * 2 * LANES + i % 2]) * key_scale
                value[first + i] = np.float32(halves[2 * i]) * value_scale
