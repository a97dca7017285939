"""xattention: a request's beams share the pages of its prompt, and each has a few keys of its own.

A `bias` is float32, [heads, distances]. It adds to each score its entry for the key's position
less the query's, with 0 in the middle.
"""

import math

import torch
from torch import Tensor

from onward_worker.kernels.dispatch import Operation
from onward_worker.kernels.operands import BLOCK_SIZE, Attended, AttentionMetadata

NO_SLOT = -1
_LN_2 = math.log(2)


@Operation
def shared_attention(
    query: Tensor,
    cache: Tensor,
    metadata: AttentionMetadata,
    scale: float | None = None,
    bias: Tensor | None = None,
) -> Attended:
    """A sequence's queries, however many, see all its keys. Only the metadata's tensors count.

    For the bias, they are the sequence's last tokens.
    """
    (tokens, heads, head_dim), kv_heads = query.shape, cache.shape[-2]
    output, masses = torch.empty_like(query), query.new_empty(tokens, heads, dtype=torch.float32)
    bounds = (metadata.cu_seqlens_q, metadata.cu_seqlens_kv, metadata.indptr)
    starts, kv_starts, pages = (bound.tolist() for bound in bounds)
    for sequence in range(len(starts) - 1):
        own, length = slice(*starts[sequence:][:2]), kv_starts[sequence + 1] - kv_starts[sequence]
        blocks = metadata.indices[pages[sequence] : pages[sequence + 1]]
        keys, values = cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length].float()
        grouped = torch.unflatten(query[own].float(), 1, (kv_heads, -1))
        scores = torch.einsum("thgd,khd->thgk", grouped, keys) * (scale or head_dim**-0.5)
        if bias is not None:
            positions = torch.arange(length, device=query.device)
            distances = positions - positions[length - len(grouped) :, None]
            scores += bias[:, distances + bias.shape[1] // 2].transpose(0, 1).reshape(scores.shape)
        output[own] = torch.einsum("thgk,khd->thgd", scores.softmax(-1), values).flatten(1, 2)
        masses[own] = scores.logsumexp(-1).flatten(1) / _LN_2
    return Attended(output.flatten(1), masses)


@Operation
def beam_attention(
    query: Tensor,
    cache: Tensor,
    lineage: Tensor,
    shared: Attended | None,
    scale: float | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Attention over each beam's own keys and, if given, over those that `shared` has seen.

    A beam's row of `lineage` has the cache slots of its tokens, newest first, and then NO_SLOT.
    """
    (_, heads, head_dim), depth = query.shape, lineage.shape[1]
    # Padding repeats the newest token, because other memory may hold NaN.
    slots = torch.where(lineage == NO_SLOT, lineage[:, :1], lineage)
    pairs = cache[slots // BLOCK_SIZE, :, slots % BLOCK_SIZE].float()
    keys, values = pairs.repeat_interleave(heads // cache.shape[-2], dim=3).unbind(2)
    scores = torch.einsum("thd,tkhd->thk", query.float(), keys) * (scale or head_dim**-0.5)
    if bias is not None:
        scores += bias[:, bias.shape[1] // 2 - torch.arange(depth, device=query.device)]
    scores.masked_fill_(lineage[:, None] == NO_SLOT, -math.inf)
    output = torch.einsum("thk,tkhd->thd", scores.softmax(-1), values)
    if shared is not None:
        share = torch.sigmoid(shared.log2_masses * _LN_2 - scores.logsumexp(-1))
        output = output.lerp(shared.output.view_as(output).float(), share[..., None])
    return output.flatten(1).to(query.dtype)
