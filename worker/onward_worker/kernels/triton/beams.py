"""xattention. Neither kernel's sums depend on the batch, so they serve `--deterministic` too."""

import math
from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from onward_worker.kernels.operands import AttentionMetadata
from onward_worker.kernels.ops import Attended, AttentionSpec
from onward_worker.kernels.triton.cache import PAGE
from onward_worker.kernels.triton.compiler import kernel, program
from onward_worker.kernels.triton.paged import LOG2_E, choose_tiling, paged_attention

_ROWS = 64


def shared_attention(
    query: Tensor, cache: Tensor, metadata: AttentionMetadata, spec: AttentionSpec
) -> Attended:
    spec, tiling = replace(spec, causal=False), choose_tiling(query, cache, _ROWS, 1)
    masses = query.new_empty(query.shape[:2], dtype=torch.float32)
    return Attended(paged_attention(query, cache, metadata, spec, tiling, 1, 1, masses), masses)


def beam_attention(
    query: Tensor, cache: Tensor, lineage: Tensor, shared: Attended | None, spec: AttentionSpec
) -> Tensor:
    beams, heads, head_dim = query.shape
    out = query.new_empty(beams, heads * head_dim)
    _attend_beam[beams, heads](
        query.contiguous(),
        cache,
        lineage,
        *(shared or (None, None)),
        spec.bias,
        out,
        lineage.shape[1],
        0 if spec.bias is None else spec.bias.shape[1],
        SCALE=math.log2(math.e) * spec.scale_for(head_dim),
        BLOCK_STRIDE=cache.stride(0),
        HEADS=heads,
        KV_HEADS=cache.shape[-2],
        HEAD_DIM=head_dim,
        DIMS=triton.next_power_of_2(head_dim),
        num_warps=1,
    )
    return out


@kernel
def _attend_beam(
    query: tl.tensor,
    cache: tl.tensor,
    lineage: tl.tensor,
    shared: tl.tensor,
    log2_masses: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    depth: int,
    distances: int,
    SCALE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    """One beam and head: a running softmax, which goes on from the shared part."""
    beam, head, dim = program(0), tl.program_id(1), tl.arange(0, DIMS)
    live, row = dim < HEAD_DIM, beam * HEADS + head
    queries = tl.load(query + row * HEAD_DIM + dim, live, other=0.0).to(tl.float32)
    peak, mass = tl.full([], -1e30, tl.float32), tl.full([], 0.0, tl.float32)
    total = tl.zeros([DIMS], tl.float32)
    if shared is not None:
        peak, mass = tl.load(log2_masses + row), mass + 1
        total = tl.load(shared + row * HEAD_DIM + dim, live, other=0.0).to(tl.float32)
    for back in range(depth):
        slot = tl.load(lineage + beam * depth + back).to(tl.int64)
        if slot >= 0:
            within = (slot % PAGE * KV_HEADS + head // (HEADS // KV_HEADS)) * HEAD_DIM + dim
            at = cache + slot // PAGE * BLOCK_STRIDE + within
            score = tl.sum(queries * tl.load(at, live, other=0.0).to(tl.float32)) * SCALE
            if bias is not None:
                score += tl.load(bias + head * distances + distances // 2 - back) * LOG2_E
            values = tl.load(at + PAGE * KV_HEADS * HEAD_DIM, live, other=0.0).to(tl.float32)
            new_peak = tl.maximum(peak, score)
            weight, decay = tl.exp2(score - new_peak), tl.exp2(peak - new_peak)
            peak, mass, total = new_peak, mass * decay + weight, total * decay + values * weight
    tl.store(out + row * HEAD_DIM + dim, total / mass, live)
