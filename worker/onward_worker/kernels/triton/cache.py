"""Writes the KV cache. A layer's is [blocks, keys or values, PAGE, kv_heads, head_dim]."""

import triton
import triton.language as tl
from torch import Tensor

from onward_worker.kernels.operands import BLOCK_SIZE, AttentionMetadata
from onward_worker.kernels.ops import HeadNorms
from onward_worker.kernels.triton.compiler import inline, kernel, program

PAGE = tl.constexpr(BLOCK_SIZE)

_HEAD_TILE = 16
_COPY_TILE = 4096
_PROGRAMS_PER_COPY = 32


def copy_blocks(cache: Tensor, sources: Tensor, destinations: Tensor) -> None:
    size = cache.shape[1:].numel()
    grid = (len(sources), min(triton.cdiv(size, _COPY_TILE), _PROGRAMS_PER_COPY))
    _copy_blocks[grid](cache, sources, destinations, size, _COPY_TILE)


@kernel
def _copy_blocks(
    cache: tl.tensor,
    sources: tl.tensor,
    destinations: tl.tensor,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    source = tl.load(sources + program(0)).to(tl.int64)
    destination = tl.load(destinations + program(0)).to(tl.int64)
    if source != destination:  # Padding copies block 0 onto itself.
        for tile in range(tl.program_id(1), tl.cdiv(SIZE, TILE), tl.num_programs(1)):
            at = tile * TILE + tl.arange(0, TILE)
            values = tl.load(cache + source * SIZE + at, at < SIZE)
            tl.store(cache + destination * SIZE + at, values, at < SIZE)


def rotate_and_cache(
    qkv: Tensor,
    cos_sin: Tensor | None,
    cache: Tensor,
    metadata: AttentionMetadata,
    head_dim: int | None = None,
    norms: HeadNorms | None = None,
) -> Tensor:
    kv_heads, head_dim = cache.shape[-2:]
    all_heads = qkv.shape[1] // head_dim
    query = qkv.new_empty(len(qkv), all_heads - 2 * kv_heads, head_dim)
    gains = (None, None, 0.0) if norms is None else (norms.query, norms.key, norms.eps)
    _rotate_and_cache[len(qkv), triton.cdiv(all_heads, _HEAD_TILE)](
        qkv.contiguous(),
        None if cos_sin is None else cos_sin.contiguous(),
        metadata.cache_slots,
        cache,
        query,
        *gains,
        BLOCK_STRIDE=cache.stride(0),
        HEADS=query.shape[1],
        KV_HEADS=kv_heads,
        HEAD_DIM=head_dim,
        HALF=0 if cos_sin is None else cos_sin.shape[1] // 2,
        HEAD_TILE=_HEAD_TILE,
        DIMS=triton.next_power_of_2(head_dim),
    )
    return query


@kernel
def _rotate_and_cache(
    qkv: tl.tensor,
    cos_sin: tl.tensor,
    slots: tl.tensor,
    cache: tl.tensor,
    query: tl.tensor,
    query_gain: tl.tensor,
    key_gain: tl.tensor,
    eps: float,
    BLOCK_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HALF: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    """`HALF` is half of the elements of a head that are rotated."""
    token, dim = program(0), tl.arange(0, DIMS)[None, :]
    head = tl.program_id(1) * HEAD_TILE + tl.arange(0, HEAD_TILE)[:, None]
    live = (head < HEADS + 2 * KV_HEADS) & (dim < HEAD_DIM)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS

    source = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * HEAD_DIM
    x = tl.load(source + dim, live, other=0.0).to(tl.float32)
    if query_gain is not None:
        factor = tl.rsqrt(tl.sum(x * x, 1) / HEAD_DIM + eps)[:, None]
        gain = _gain(query_gain, key_gain, dim, dim < HEAD_DIM, is_query)
        x = tl.where(is_value, x, x * factor * gain)
    if cos_sin is not None:
        in_rope, partner = dim < 2 * HALF, dim + tl.where(dim < HALF, HALF, -HALF)
        y = tl.load(source + partner, live & in_rope & ~is_value).to(tl.float32)
        if query_gain is not None:
            y = y * factor * _gain(query_gain, key_gain, partner, in_rope, is_query)
        angles = cos_sin + token * 2 * HALF + dim - tl.where(dim < HALF, 0, HALF)
        cos, sin = tl.load(angles, in_rope), tl.load(angles + HALF, in_rope)
        x = tl.where(in_rope & ~is_value, x * cos + y * tl.where(dim < HALF, -sin, sin), x)

    tl.store(query + (token * HEADS + head) * HEAD_DIM + dim, x, live & is_query)
    slot = tl.load(slots + token).to(tl.int64)
    # Values lie a page of keys further on, and their heads are numbered after the keys'.
    row = slot % PAGE * KV_HEADS + head - HEADS + tl.where(is_value, (PAGE - 1) * KV_HEADS, 0)
    tl.store(cache + slot // PAGE * BLOCK_STRIDE + row * HEAD_DIM + dim, x, live & ~is_query)


@inline
def _gain(
    query_gain: tl.tensor, key_gain: tl.tensor, dim: tl.tensor, live: tl.tensor, is_query: tl.tensor
) -> tl.tensor:
    return tl.where(is_query, tl.load(query_gain + dim, live), tl.load(key_gain + dim, live))
