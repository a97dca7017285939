"""Graphs have fixed sizes: reshapes a batch into the decode step of one of them."""

import dataclasses

import numpy as np

from onward_protocol.embedding import PADDING_STATE, EmbeddingInput, States
from onward_protocol.forward import (
    PADDING_BLOCK,
    AttentionInput,
    BatchMeta,
    ForwardInput,
    ForwardType,
)
from onward_protocol.limits import WorkerInfo
from onward_protocol.sampling import SETTINGS, Sampling
from onward_worker.runner.dummy_batches import IDLE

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
    attention, tokens = batch.attention, len(batch.token_ids)
    sequence = np.arange(batch.meta.num_sequences).repeat(attention.query_lens)
    firsts = attention.query_lens.cumsum() - attention.query_lens

    def pad(values: np.ndarray, filler: int = 0) -> np.ndarray:
        padded = np.full((size, *values.shape[1:]), filler, values.dtype)
        padded[:tokens] = values
        return padded

    sampling = None
    if (group := batch.sampling) is not None:
        slots = first_spare_slot + np.arange(size, dtype=np.int32)
        slots[firsts] = group.slots  # Only a first token can be pending.
        own = {name: getattr(group, name)[sequence] for name in SETTINGS}
        settings = {name: pad(values, getattr(IDLE, name)) for name, values in own.items()}
        sampling = Sampling(targets=pad(group.targets), slots=slots, **settings)
    states = States(pad(batch.states.ids[sequence], PADDING_STATE))
    offsets = batch.position_offsets
    ones = np.ones(size, np.int32)
    cached = ((attention.cached_lens - firsts)[sequence] + np.arange(tokens)).astype(np.int32)
    tables = pad(attention.block_tables[sequence], PADDING_BLOCK)
    return dataclasses.replace(
        batch,
        token_ids=pad(batch.token_ids),
        positions=pad(batch.positions),
        logit_rows=ones,
        meta=decode_meta(batch.meta.batch_id, size, batch.meta.max_kv_len),
        attention=AttentionInput(ones, pad(cached), tables),
        sampling=sampling,
        embedding=EmbeddingInput(states=states),
        position_offsets=None if offsets is None else pad(offsets),
    )
