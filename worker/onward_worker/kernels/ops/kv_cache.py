"""Allocates, copies and writes the paged KV cache, and applies RoPE on the way in."""

import torch
from torch import Tensor
from torch.nn import functional

from onward_worker.kernels.dispatch import Operation
from onward_worker.kernels.operands import (
    BLOCK_SIZE,
    AttentionMetadata,
    HeadNorms,
    KVCacheGroupSpec,
)


@Operation
def allocate_cache(shape: KVCacheGroupSpec, blocks: int, device: torch.device) -> Tensor:
    """A group's KV cache, indexed by block and then by layer. The rest is up to the platform."""
    size = (blocks, shape.layers, 2, BLOCK_SIZE, shape.kv_heads, shape.head_dim)
    return torch.empty(size, dtype=shape.dtype, device=device)


@Operation
def copy_blocks(cache: Tensor, sources: Tensor, destinations: Tensor) -> None:
    cache[destinations] = cache[sources]


@Operation
def gather_angles(
    table: Tensor, positions: Tensor, offsets: Tensor, axes: Tensor | None = None
) -> Tensor:
    """Each token's row of a RoPE table.

    With `axes`, each column adds that one of the token's three `offsets` to the position.
    """
    if axes is None:
        return table[positions]
    return table.gather(0, (positions[:, None] + offsets.view(-1, 3)[:, axes]).long())


@Operation
def rotate_and_cache(
    qkv: Tensor,
    cos_sin: Tensor | None,
    cache: Tensor,
    metadata: AttentionMetadata,
    head_dim: int | None = None,
    norms: HeadNorms | None = None,
) -> Tensor:
    """Rotate queries and keys, and write keys and values to one layer's cache.

    `cos_sin` has a row for each token. If it is narrower than a head, or absent, the head's other
    elements stay as they are, and `head_dim` is needed. Returns [tokens, heads, head_dim] queries,
    of which `qkv` may have none.
    """
    kv_heads = cache.shape[-2]
    heads = torch.unflatten(qkv, 1, (-1, head_dim or cache.shape[-1]))
    qk = heads[:, :-kv_heads].to(torch.float32, copy=True)
    if norms is not None:
        qk = functional.rms_norm(qk, norms.key.shape, eps=norms.eps)
        qk[:, :-kv_heads] *= norms.query
        qk[:, -kv_heads:] *= norms.key
    if cos_sin is not None:
        cos, sin = cos_sin[:, None].chunk(2, dim=-1)
        part = qk[..., : cos_sin.shape[1]]
        low, high = part.chunk(2, dim=-1)
        part[:] = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)
    qk = qk.to(qkv.dtype)
    block, offset = metadata.cache_slots // BLOCK_SIZE, metadata.cache_slots % BLOCK_SIZE
    cache[block, 0, offset] = qk[:, -kv_heads:]
    cache[block, 1, offset] = heads[:, -kv_heads:]
    return qk[:, :-kv_heads]
