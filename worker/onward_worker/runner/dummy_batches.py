"""Dummy batches, which compile kernels and reach the peak of memory before any request does."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from onward_protocol.arrays import ceil_div
from onward_protocol.embedding import PADDING_STATE, EmbeddingInput, States
from onward_protocol.forward import (
    PADDING_BLOCK,
    AttentionInput,
    BatchMeta,
    BlockCopy,
    ForwardInput,
)
from onward_protocol.limits import WorkerInfo
from onward_protocol.sampling import SETTINGS, SamplerSettings, Sampling

IDLE = SamplerSettings(max_tokens=0, seed=0)
"""The settings of a sequence that asks for nothing."""


def batch(
    query_lens: Sequence[int], cached_lens: Sequence[int], rows: Sequence[int], block_size: int
) -> ForwardInput:
    """Every page is the padding block, so it runs on a cache of any size and harms none."""
    new, cached = np.array(query_lens, np.int32), np.array(cached_lens, np.int32)
    pages = ceil_div(int((new + cached).max()), block_size)
    attention = AttentionInput(new, cached, np.full((len(new), pages), PADDING_BLOCK, np.int32))
    zeros = np.zeros(new.sum(), np.int32)
    meta = BatchMeta.describe(0, attention)
    group = EmbeddingInput(states=States(np.full(len(new), PADDING_STATE, np.int32)))
    return ForwardInput(zeros, zeros, np.array(rows, np.int32), meta, attention, embedding=group)


def idle_sampling(sequences: int, rows: int) -> Sampling:
    """Scores token 0 and asks for nothing, so that a logits-only batch runs the same step."""
    idle = {
        name: np.full(sequences, getattr(IDLE, name), kind) for name, (kind, *_) in SETTINGS.items()
    }
    return Sampling(
        targets=np.zeros(rows, np.int32), slots=np.arange(sequences, dtype=np.int32), **idle
    )


def warm_up_batches(limits: WorkerInfo) -> Iterator[ForwardInput]:
    """The largest step first; then each kind of step, at sizes that double."""
    yield largest_batch(limits)
    context, budget = limits.max_model_len, limits.max_num_batched_tokens
    for count in (2**power for power in range(min(context - 1, budget).bit_length())):
        # A sequence that asks for no logits keeps its batch away from the graphs.
        shapes = [([count], [0], [1]), ([count], [1], [0])]
        if count < budget and limits.max_num_seqs > 1:
            shapes.append(([1, count], [count, 0], [1, 0]))
        if count <= limits.max_num_seqs:
            shapes.append(([1] * count, [count] * count, [1] * (count - 1) + [0]))
        yield from (batch(*shape, limits.block_size) for shape in shapes)
    padding = np.array([PADDING_BLOCK], np.int32)
    copy = BlockCopy(sources=padding + 1, destinations=padding)
    yield dataclasses.replace(batch([1], [0], [0], limits.block_size), block_copy=copy)


def largest_batch(limits: WorkerInfo) -> ForwardInput:
    """The whole budget of tokens and of logit rows, in chunks at the end of the context."""
    context = limits.max_model_len
    tokens = min(limits.max_num_batched_tokens, limits.max_num_seqs * context)
    starts = np.arange(0, tokens, context)
    lens = np.minimum(tokens - starts, context)
    rows = np.clip(limits.max_logit_rows - starts, 0, lens)
    return batch(lens.tolist(), (context - lens).tolist(), rows.tolist(), limits.block_size)
