"""Graphs have fixed sizes: reshapes a batch into the decode step of one of them."""

import numpy as np

from onward_protocol.arrays import BatchIndex
from onward_protocol.forward import (
    BatchMeta,
    ForwardInput,
    ForwardType,
)
from onward_protocol.limits import WorkerInfo

_LARGEST = 512
"""Beyond this the device is busy for longer than Python takes to launch the step."""
_VALIDATION_ROWS = 64
"""Graphs reach this far however few the sequences, because each draft is a row."""
_LONGEST_CHUNK = 16
"""As decode rows, a chunk reads its context once for each of its tokens."""


def most_sequences(limits: WorkerInfo) -> int:
    """In any step, counting the one-token sequences that `as_decode` makes."""
    rows = min(limits.max_logit_rows, limits.max_num_batched_tokens, _VALIDATION_ROWS)
    return max(limits.max_num_seqs, rows)


def sizes(limits: WorkerInfo, exact: bool) -> list[int]:
    largest = min(most_sequences(limits), limits.max_num_batched_tokens, _LARGEST)
    smaller = range(1, largest) if exact else [1, 2, 4, 8, *range(16, largest, 16)]
    return [*(size for size in smaller if size < largest), largest]


def can_decode(batch: ForwardInput) -> bool:
    """Whether every sequence has a few tokens, all of which need logits."""
    lens = batch.attention.query_lens
    short = 0 < batch.meta.max_query_len <= _LONGEST_CHUNK
    return short and bool(lens.all()) and np.array_equal(lens, batch.logit_rows)


def decode_meta(batch_id: int, size: int, max_kv_len: int) -> BatchMeta:
    return BatchMeta(batch_id, ForwardType.DECODE, size, 1, max_kv_len)


def as_decode(batch: ForwardInput, size: int, first_spare_slot: int) -> ForwardInput:
    """Each token as a sequence of its own, followed by one-token sequences in the padding block."""
    lens, count = batch.attention.query_lens, len(batch.token_ids)
    firsts = lens.cumsum() - lens
    tokens = np.minimum(np.arange(size), count - 1)
    sequences = np.arange(len(lens)).repeat(lens)[tokens]
    cached = ((batch.attention.cached_lens - firsts)[sequences] + tokens).astype(np.int32)
    cached[count:] = 0
    ones = np.ones(size, np.int32)
    slots = np.arange(first_spare_slot, first_spare_slot + size, dtype=np.int32)
    if batch.sampling is not None:
        slots[firsts] = batch.sampling.slots  # Only a first token can be pending.
    return batch.take(
        BatchIndex(sequences, tokens, rows=tokens, padding=size - count),
        meta=decode_meta(batch.meta.batch_id, size, batch.meta.max_kv_len),
        query_lens=ones,
        cached_lens=cached,
        logit_rows=ones,
        slots=slots,
    )
