"""Checks a batch against a worker's limits. Kernels trust every index that passes."""

import dataclasses
import operator

import numpy as np

from onward_protocol.arrays import I32
from onward_protocol.bounds import BatchGroup, check_limit, check_range
from onward_protocol.control import WorkerInfo
from onward_protocol.errors import ProtocolError
from onward_protocol.forward import PADDING_BLOCK, PENDING, BatchMeta, ForwardInput
from onward_protocol.multimodal import check_position_offsets

_fields_of = operator.attrgetter(*(field.name for field in dataclasses.fields(ForwardInput)))


def validate(batch: ForwardInput, limits: WorkerInfo) -> None:
    """Raise ProtocolError, naming the field, unless the batch is consistent and within limits."""
    _check_lengths(batch, limits)
    _check_tokens(batch, limits)
    for value in _fields_of(batch):
        if isinstance(value, BatchGroup):
            value.check(batch, limits)
    lengths = batch.attention.query_lens + batch.attention.cached_lens
    _check_blocks(batch, batch.speculation.reach if batch.speculation else lengths, limits)


def _check_lengths(batch: ForwardInput, limits: WorkerInfo) -> None:
    attention, sequences = batch.attention, batch.meta.num_sequences
    check_limit("sequences", sequences, limits.max_num_seqs)
    check_range("query_lens", attention.query_lens, sequences, 0, limits.max_model_len)
    check_range("cached_lens", attention.cached_lens, sequences, 0, limits.max_model_len)
    check_range("logit_rows", batch.logit_rows, sequences, 0, limits.max_model_len)
    described = BatchMeta.describe(batch.meta.batch_id, attention)
    if batch.meta != described:
        raise ProtocolError(f"meta disagrees with the lengths, which give {described}")
    check_limit("tokens in one sequence", described.max_kv_len, limits.max_model_len)
    # A stopped sequence may ask for one row, and gets zeros.
    if np.count_nonzero(batch.logit_rows > np.maximum(attention.query_lens, 1)):
        raise ProtocolError("logit_rows exceeds a sequence's query length")
    check_limit("logit rows", int(batch.logit_rows.sum()), limits.max_logit_rows)


def _check_tokens(batch: ForwardInput, limits: WorkerInfo) -> None:
    query_lens = batch.attention.query_lens
    tokens = int(query_lens.sum())
    check_limit("tokens", tokens, limits.max_num_batched_tokens)
    check_range("positions", batch.positions, tokens, 0, limits.max_model_len - 1)
    lowest = 0 if batch.logits_only else PENDING
    check_range("token_ids", batch.token_ids, tokens, lowest, limits.vocab_size - 1)
    if batch.meta.max_query_len > 1:
        pending = batch.token_ids == PENDING
        pending[(query_lens.cumsum() - query_lens)[query_lens > 0]] = False
        if np.count_nonzero(pending):
            raise ProtocolError("token_ids may be pending (-1) only at the start of a sequence")
    if batch.position_offsets is not None:
        check_position_offsets(batch.position_offsets, batch.positions, limits)


def _check_blocks(batch: ForwardInput, lengths: I32, limits: WorkerInfo) -> None:
    tables = batch.attention.block_tables
    check_range("block_tables", tables, batch.meta.num_sequences, 0, limits.num_blocks - 1)
    longest = lengths.item(lengths.argmax()) if len(lengths) else 0
    if tables.shape[1] * limits.block_size < longest:
        raise ProtocolError(f"block_tables is too narrow for {longest} tokens")
    check_limit("block_tables columns", tables.shape[1], limits.max_model_len)
    padding = tables == PADDING_BLOCK
    if np.count_nonzero(padding):
        first = padding.argmax(axis=1)
        short = first * limits.block_size < lengths
        if np.count_nonzero(short & padding[np.arange(len(first)), first]):
            raise ProtocolError("block_tables puts a sequence's tokens in the padding block, 0")
