"""Runs xattention on any platform's kernels, and works out plainly what it should give."""

import dataclasses

import numpy as np
import torch

from onward_worker.kernels.operands import BLOCK_SIZE
from onward_worker.kernels.ops import NO_SLOT, AttentionSpec, KVCacheGroupSpec
from tests.worker.batches import block_tables, metadata_of, packing_of

SHAPES = [(4, 2, 16), (3, 3, 24), (6, 2, 80)]
"""Heads, KV heads and head size."""
_WRITTEN = 40


class Case:
    """Prompts of these lengths, and a last sequence whose tokens stand for the beams' own."""

    def __init__(self, lens, shape, dtype, allocate_cache, rotate_and_cache, device="cpu"):
        """Kernels get activations of `dtype`, unless they keep a cache format of their own."""
        torch.manual_seed(0)
        (self.heads, kv_heads, self.size), self.device = shape, device
        self.lens = lens = [*lens, _WRITTEN]
        self.tables = block_tables(lens)
        form = KVCacheGroupSpec(kv_heads, self.size, dtype, layers=2)
        self.cache = allocate_cache(form, 1 + self.tables.max(), torch.device(device))[:, 1]
        self.cache.fill_(torch.nan if self.cache.is_floating_point() else -1)
        self.dtype = self.cache.dtype if self.cache.is_floating_point() else torch.float32
        pairs = self.random(sum(lens), 2, kv_heads, self.size)
        written = metadata_of(lens, [0] * len(lens), self.tables, device)
        rotate_and_cache(pairs.flatten(1), None, self.cache, written, self.size)
        self.pairs = pairs.float().repeat_interleave(self.heads // kv_heads, 2).split(lens)

    def random(self, *shape):
        return torch.randn(shape).to(self.device, self.dtype)

    def metadata(self, queries):
        packed = packing_of([*queries, 0], [*queries, 0], device=self.device)
        return dataclasses.replace(
            metadata_of([0] * len(self.lens), self.lens, self.tables, self.device),
            cu_seqlens_q=packed.cu_seqlens_q,
            batch_id_per_token=packed.batch_id_per_token,
        )

    def beams(self, kernels, counts, with_prompts):
        """What the kernels give, and attention over each beam's keys laid end to end."""
        random, sequences = np.random.default_rng(0), np.arange(len(counts)).repeat(counts)
        own = [random.integers(_WRITTEN, size=random.integers(1, 5)) for _ in sequences]
        slots = np.full((len(own), 4), NO_SLOT, np.int32)
        for row, tokens in zip(slots, own, strict=True):
            pages, offsets = np.divmod(tokens, BLOCK_SIZE)
            row[: len(tokens)] = self.tables[-1, pages] * BLOCK_SIZE + offsets
        query, shared, bias = self.random(len(own), self.heads, self.size), None, None
        if with_prompts:
            shared = kernels.shared_attention(query, self.cache, self.metadata(counts), _spec())
        else:
            bias = self.random(self.heads, 9).float()
        lineage = torch.from_numpy(slots).to(self.device)
        expected = []
        for row, sequence, tokens in zip(query, sequences, own, strict=True):
            pairs = self.pairs[-1][tokens[::-1].copy()]
            if with_prompts:
                expected.append(_attend(row, torch.cat([self.pairs[sequence], pairs]), 0))
            else:
                expected.append(_attend(row, pairs, bias[:, 5 - len(tokens) : 5]))
        actual = kernels.beam_attention(query, self.cache, lineage, shared, _spec(bias))
        return actual, torch.stack(expected)

    def encoder(self, kernels):
        """Likewise, for every token of each prompt, with a bias."""
        lens, reach = self.lens[:-1], max(self.lens)
        query = self.random(sum(lens), self.heads, self.size)
        bias = self.random(self.heads, 2 * reach + 1).float()
        expected = [
            _attend(row, pairs, bias[:, reach - position :][:, : len(pairs)])
            for rows, pairs in zip(query.split(lens), self.pairs, strict=False)
            for position, row in enumerate(rows)
        ]
        actual = kernels.shared_attention(query, self.cache, self.metadata(lens), _spec(bias))
        return actual.output, torch.stack(expected)


def _spec(bias=None):
    return AttentionSpec(scale=0.2, bias=bias)


def _attend(query, pairs, bias):
    keys, values = pairs.unbind(1)
    scores = (query.float() * keys).sum(2).T * 0.2 + bias
    return (scores.softmax(1).T[:, :, None] * values).sum(0).flatten()
