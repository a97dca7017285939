"""Writes the KV cache. A layer's is [blocks, keys or values, PAGE, kv_heads, head_dim]."""

import triton
import triton.language as tl
from torch import Tensor

from onward_worker.kernels.operands import BLOCK_SIZE, AttentionMetadata
from onward_worker.kernels.triton.compiler import kernel, program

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
    qkv: Tensor, cos_sin: Tensor, cache: Tensor, metadata: AttentionMetadata
) -> Tensor:
    kv_heads, head_dim = cache.shape[-2:]
    all_heads = qkv.shape[1] // head_dim
    query = qkv.new_empty(len(qkv), all_heads - 2 * kv_heads, head_dim)
    _rotate_and_cache[len(qkv), triton.cdiv(all_heads, _HEAD_TILE)](
        qkv.contiguous(),
        cos_sin,
        metadata.cache_slots,
        cache,
        query,
        BLOCK_STRIDE=cache.stride(0),
        HEADS=query.shape[1],
        KV_HEADS=kv_heads,
        HEAD_DIM=head_dim,
        HEAD_TILE=_HEAD_TILE,
        HALF_TILE=triton.next_power_of_2(head_dim // 2),
    )
    return query


@kernel
def _rotate_and_cache(
    qkv: tl.tensor,
    cos_sin: tl.tensor,
    slots: tl.tensor,
    cache: tl.tensor,
    query: tl.tensor,
    BLOCK_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    HALF_TILE: tl.constexpr,
) -> None:
    HALF: tl.constexpr = HEAD_DIM // 2
    token, dim = program(0), tl.arange(0, HALF_TILE)[None, :]
    head = tl.program_id(1) * HEAD_TILE + tl.arange(0, HEAD_TILE)[:, None]
    live = (head < HEADS + 2 * KV_HEADS) & (dim < HALF)
    is_value = head >= HEADS + KV_HEADS

    source = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * HEAD_DIM + dim
    x, y = tl.load(source, live).to(tl.float32), tl.load(source + HALF, live).to(tl.float32)
    angles = cos_sin + token * HEAD_DIM + dim
    cos, sin = tl.load(angles, dim < HALF), tl.load(angles + HALF, dim < HALF)
    low, high = tl.where(is_value, x, x * cos - y * sin), tl.where(is_value, y, y * cos + x * sin)

    into = query + (token * HEADS + head) * HEAD_DIM + dim
    tl.store(into, low, live & (head < HEADS))
    tl.store(into + HALF, high, live & (head < HEADS))

    slot = tl.load(slots + token).to(tl.int64)
    # Values lie a page of keys further on, and their heads are numbered after the keys'.
    row = slot % PAGE * KV_HEADS + head - HEADS + tl.where(is_value, (PAGE - 1) * KV_HEADS, 0)
    into = cache + slot // PAGE * BLOCK_STRIDE + row * HEAD_DIM + dim
    tl.store(into, low, live & (head >= HEADS))
    tl.store(into + HALF, high, live & (head >= HEADS))
