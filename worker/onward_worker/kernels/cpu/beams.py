"""Attention over the few keys that a beam has of its own, which lie anywhere in the cache."""

import math

import numpy as np
from torch import Tensor

from onward_worker.kernels.cpu.cache import read_token
from onward_worker.kernels.cpu.functions import LOG2_E
from onward_worker.kernels.cpu.launching import launch, output
from onward_worker.kernels.cpu.primitive import LANES, Pointer
from onward_worker.kernels.cpu.softmax import NO_PEAK
from onward_worker.kernels.cpu.vectors import load, multiply_add, scratch, splat, store, total
from onward_worker.kernels.ops import NO_SLOT, Attended, AttentionSpec


def beam_attention(
    query: Tensor, cache: Tensor, lineage: Tensor, shared: Attended | None, spec: AttentionSpec
) -> Tensor:
    (_, heads, head_dim), kv_heads = query.shape, cache.shape[1]
    out = output(query, heads * head_dim)
    places = (cache, cache.stride(0), cache.stride(1), lineage, lineage.shape[1])
    sizes = (heads, heads // kv_heads, head_dim, spec.scale_for(head_dim))
    biases = (query, 0) if spec.bias is None else (spec.bias, spec.bias.shape[1])
    earlier = (query, query, False) if shared is None else (*shared, True)
    launch(_attend_beam, query, query, *places, *sizes, *biases, *earlier, out, splits=kv_heads)
    return out


def _attend_beam(
    task: int,
    _: int,
    query: Pointer,
    cache: Pointer,
    block_stride: int,
    head_stride: int,
    lineage: Pointer,
    depth: int,
    heads: int,
    group: int,
    head_dim: int,
    scale: Pointer,
    bias: Pointer,
    distances: int,
    shared: Pointer,
    log2_masses: Pointer,
    merges: int,
    out: Pointer,
) -> None:
    """One beam and KV head: a running softmax, which goes on from the shared part."""
    beam, kv_head = divmod(task, heads // group)
    first = beam * heads + kv_head * group
    key, value = scratch(query, head_dim), scratch(query, head_dim)
    peaks, masses = scratch(query, group), scratch(query, group)
    for row in range(group):
        peaks[row], masses[row] = log2_masses[first + row] / LOG2_E if merges else NO_PEAK, merges
        for i in range(0, head_dim, LANES):
            at, left = (first + row) * head_dim + i, head_dim - i
            store(out + at, load(shared + at, left) if merges else splat(0.0), left)

    for back in range(depth):
        slot = lineage[beam * depth + back]
        if slot == NO_SLOT:
            break
        page = cache + slot // LANES * block_stride + kv_head * head_stride
        read_token(page, slot % LANES, head_dim, key, value)
        for row in range(group):
            at, products = (first + row) * head_dim, splat(0.0)
            for i in range(0, head_dim, LANES):
                left = head_dim - i
                products = multiply_add(load(query + at + i, left), load(key + i, left), products)
            score = total(products) * scale[0]
            if distances:
                score += bias[(kv_head * group + row) * distances + distances // 2 - back]
            peak = max(peaks[row], score)
            weight = math.exp(score - peak)
            peaks[row], masses[row] = peak, masses[row] * math.exp(peaks[row] - peak) + weight
            share = np.float32(weight / masses[row])
            for i in range(0, head_dim, LANES):
                cell, left = out + at + i, head_dim - i
                mean = load(cell, left)
                store(cell, multiply_add(load(value + i, left) - mean, share, mean), left)
