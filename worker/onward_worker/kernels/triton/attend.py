"""Chooses the fastest way to run a batch's attention."""

import torch
import triton
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from onward_protocol.forward import ForwardType
from onward_worker.kernels.operands import BLOCK_SIZE, AttentionMetadata
from onward_worker.kernels.ops import AttentionSpec
from onward_worker.kernels.triton.paged import (
    KEYS_PER_SPLIT,
    MIN_TILE,
    choose_tiling,
    paged_attention,
)

LONG_PROMPT = 2048
"""From here on, torch's flash attention repays a copy of the keys and a launch per prompt."""

_MAX_SPLITS = 32
_MAX_PARTIALS = 16384
"""Tokens times splits. Keeps the splits' results below the memory that a full step needs anyway."""
# Rows in a tile, and programs that fill a large GPU. Decode waits on memory and needs many more.
_DECODE = (MIN_TILE, 1024)
_APPEND = (128, 256)


def attention(
    query: Tensor, cache: Tensor, metadata: AttentionMetadata, spec: AttentionSpec
) -> Tensor:
    meta = metadata.meta
    if meta.forward_type is ForwardType.PREFILL and _suits_flash(query, cache, metadata, spec):
        return _flash_attention(query, cache, metadata, spec)
    rows, enough = _DECODE if meta.forward_type is ForwardType.DECODE else _APPEND
    tiling = choose_tiling(query, cache, rows, _MAX_SPLITS)
    programs = max(tiling.row_tiles(query, metadata) * cache.shape[-2], 1)
    # A graph replays this choice at other lengths, where any number of splits is still right.
    splits = min(enough // programs, triton.cdiv(meta.max_kv_len, 2 * tiling.keys), _MAX_SPLITS)
    long_splits = 1
    if meta.forward_type in (ForwardType.DECODE, ForwardType.MIXED):
        wanted = triton.cdiv(min(meta.max_kv_len, spec.window or meta.max_kv_len), KEYS_PER_SPLIT)
        long_splits = min(wanted, _MAX_SPLITS, _MAX_PARTIALS // max(len(query), 1))
    return paged_attention(query, cache, metadata, spec, tiling, max(splits, 1), long_splits)


def _suits_flash(
    query: Tensor, cache: Tensor, metadata: AttentionMetadata, spec: AttentionSpec
) -> bool:
    meta = metadata.meta
    slides = spec.window and spec.window < meta.max_kv_len
    if len(query) < LONG_PROMPT * meta.num_sequences or slides or spec.bias is not None:
        return False
    queries, keys = _by_head(query), _by_head(query[:, : cache.shape[-2]])
    return query.is_cpu or can_use_flash_attention(
        SDPAParams(queries, keys, keys, None, 0.0, True, True)
    )


def _flash_attention(
    query: Tensor, cache: Tensor, metadata: AttentionMetadata, spec: AttentionSpec
) -> Tensor:
    outputs, first_page = [], 0
    # Left to choose, torch may take cuDNN, which compiles for every new length.
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        for prompt in filter(len, torch.split(query, metadata.host.query_lens.tolist())):
            pages = triton.cdiv(len(prompt), BLOCK_SIZE)
            blocks = metadata.indices[first_page : first_page + pages]
            keys, values = (half[blocks].flatten(0, 1)[: len(prompt)] for half in cache.unbind(1))
            operands = (_by_head(prompt), _by_head(keys), _by_head(values))
            output = functional.scaled_dot_product_attention(
                *operands, is_causal=spec.causal, scale=spec.scale, enable_gqa=True
            )
            outputs.append(output[0].transpose(0, 1).flatten(1))
            first_page += pages
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _by_head(tokens: Tensor) -> Tensor:
    return tokens.transpose(0, 1)[None]
