"""Attention over the paged KV cache."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from onward_protocol.arrays import ceil_div
from onward_protocol.forward import ForwardType
from onward_worker.kernels.dispatch import Operation
from onward_worker.kernels.operands import BLOCK_SIZE, AttentionMetadata

_MAX_GATHERED_KEYS = 512 * 1024
"""Enough for every graph. A larger decode step goes one sequence at a time, to bound memory."""


@dataclass(frozen=True)
class AttentionSpec:
    """Which keys a layer's queries see, and how they score them.

    Every field needs a default: a kernel that lacks the field still serves layers that keep it.
    """

    window: int | None = None
    """A causal query sees only this many keys, its own included."""
    scale: float | None = None
    """Of the scores. Without one, it is `head_dim ** -0.5`."""
    causal: bool = True
    """Otherwise a query sees all of its sequence's keys."""
    bias: Tensor | None = None
    """Float32, [heads, distances]. Each score gets the entry for the key's position less the
    query's, with 0 in the middle."""

    def scale_for(self, head_dim: int) -> float:
        return self.scale or float(head_dim**-0.5)


@Operation
def attention(
    query: Tensor, cache: Tensor, metadata: AttentionMetadata, spec: AttentionSpec
) -> Tensor:
    """Attention over one layer's cache. Returns [tokens, heads * head_dim]."""
    host = metadata.host
    gathered = len(query) * metadata.meta.max_kv_len
    decoding = metadata.meta.forward_type is ForwardType.DECODE and host.query_lens.all()
    if decoding and spec.bias is None and gathered <= _MAX_GATHERED_KEYS:
        return _decode_attention(query, cache, metadata, spec)
    output = torch.empty_like(query)
    first_token = first_page = 0
    for new, cached in zip(host.query_lens.tolist(), host.cached_lens.tolist(), strict=True):
        tokens, pages = slice(first_token, first_token + new), ceil_div(cached + new, BLOCK_SIZE)
        blocks = metadata.indices[first_page : first_page + pages]
        mask = _mask(spec, new, cached + new, query)
        keys, values = cache[blocks].transpose(0, 1).flatten(1, 2)[:, None, : cached + new]
        output[tokens] = _attend(query[None, tokens], keys, values, mask, spec.scale)[0]
        first_token, first_page = tokens.stop, first_page + pages
    return output.flatten(1)


def append_mask(query_len: int, kv_len: int, device: torch.device) -> Tensor:
    return torch.ones(query_len, kv_len, dtype=torch.bool, device=device).tril(kv_len - query_len)


def relative_bias(bias: Tensor, query_len: int, kv_len: int) -> Tensor:
    """[heads, queries, keys], where the queries are a sequence's last tokens."""
    positions = torch.arange(kv_len, device=bias.device)
    return bias[:, positions - positions[kv_len - query_len :, None] + bias.shape[1] // 2]


def _mask(spec: AttentionSpec, query_len: int, kv_len: int, query: Tensor) -> Tensor | None:
    """As torch takes it: which keys each query sees, or else what is added to each score."""
    visible = append_mask(query_len, kv_len, query.device) if spec.causal else None
    if visible is not None and spec.window is not None:
        visible = visible.triu(kv_len - query_len - spec.window + 1)
    if spec.bias is None:
        return visible
    bias = relative_bias(spec.bias, query_len, kv_len).to(query.dtype)
    return bias if visible is None else bias.masked_fill(~visible, -torch.inf)


def _decode_attention(
    query: Tensor, cache: Tensor, metadata: AttentionMetadata, spec: AttentionSpec
) -> Tensor:
    """Every sequence at once, padded to the longest."""
    first, end = metadata.indptr[:-1, None], metadata.indptr[1:, None]
    kv_lens = (end - first - 1) * BLOCK_SIZE + metadata.last_page_len[:, None]
    offsets = torch.arange(metadata.meta.max_kv_len, device=query.device)
    # Padding repeats the last token, because memory past it may hold NaN.
    held = torch.minimum(offsets, kv_lens - 1)
    blocks = metadata.indices[first + held // BLOCK_SIZE]
    keys, values = cache[blocks, :, held % BLOCK_SIZE].unbind(2)
    visible = offsets < kv_lens
    if spec.causal and spec.window is not None and spec.window < metadata.meta.max_kv_len:
        visible &= offsets >= kv_lens - spec.window
    return _attend(query[:, None], keys, values, visible[:, None, None], spec.scale).flatten(1)


def _attend(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float | None
) -> Tensor:
    query, keys, values = (tensor.transpose(1, 2) for tensor in (query, keys, values))
    output = functional.scaled_dot_product_attention(
        query, keys, values, mask, scale=scale, enable_gqa=True
    )
    return output.transpose(1, 2)
