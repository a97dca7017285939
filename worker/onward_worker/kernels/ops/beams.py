"""xattention: a request's beams share the pages of its prompt, and each has a few keys of its own.

A beam sees all of them, so a spec's `window` and `causal` have no say here.
"""

import math

import torch
from torch import Tensor

from onward_worker.kernels.dispatch import Operation
from onward_worker.kernels.operands import BLOCK_SIZE, Attended, AttentionMetadata
from onward_worker.kernels.ops.paged_attention import AttentionSpec, relative_bias

NO_SLOT = -1
_LN_2 = math.log(2)


@Operation.without_needing("window", "causal")
def shared_attention(
    query: Tensor, cache: Tensor, metadata: AttentionMetadata, spec: AttentionSpec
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
        scores = torch.einsum("thgd,khd->thgk", grouped, keys) * spec.scale_for(head_dim)
        if spec.bias is not None:
            bias = relative_bias(spec.bias, len(grouped), length)
            scores += bias.transpose(0, 1).reshape(scores.shape)
        output[own] = torch.einsum("thgk,khd->thgd", scores.softmax(-1), values).flatten(1, 2)
        masses[own] = scores.logsumexp(-1).flatten(1) / _LN_2
    return Attended(output.flatten(1), masses)


@Operation.without_needing("window", "causal")
def beam_attention(
    query: Tensor, cache: Tensor, lineage: Tensor, shared: Attended | None, spec: AttentionSpec
) -> Tensor:
    """Attention over each beam's own keys and, if given, over those that `shared` has seen.

    A beam's row of `lineage` has the cache slots of its tokens, newest first, and then NO_SLOT.
    """
    (_, heads, head_dim), depth = query.shape, lineage.shape[1]
    # Padding repeats the newest token, because other memory may hold NaN.
    slots = torch.where(lineage == NO_SLOT, lineage[:, :1], lineage)
    pairs = cache[slots // BLOCK_SIZE, :, slots % BLOCK_SIZE].float()
    keys, values = pairs.repeat_interleave(heads // cache.shape[-2], dim=3).unbind(2)
    scores = torch.einsum("thd,tkhd->thk", query.float(), keys) * spec.scale_for(head_dim)
    if (bias := spec.bias) is not None:
        scores += bias[:, bias.shape[1] // 2 - torch.arange(depth, device=query.device)]
    scores.masked_fill_(lineage[:, None] == NO_SLOT, -math.inf)
    output = torch.einsum("thk,tkhd->thd", scores.softmax(-1), values)
    if shared is not None:
        share = torch.sigmoid(shared.log2_masses * _LN_2 - scores.logsumexp(-1))
        output = output.lerp(shared.output.view_as(output).float(), share[..., None])
    return output.flatten(1).to(query.dtype)
