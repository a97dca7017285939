"""Checks a batch against a worker's limits. Kernels trust every index that passes."""

import numpy as np

from onward_protocol.arrays import I32
from onward_protocol.bounds import check_limit, check_range
from onward_protocol.control import WorkerInfo
from onward_protocol.embedding_validation import (
    check_embedding,
    check_images,
    check_position_offsets,
)
from onward_protocol.errors import ProtocolError
from onward_protocol.forward import (
    MAX_LOGPROBS,
    MAX_SELECTED,
    NO_LAYER,
    NO_LOGPROBS,
    PADDING_BLOCK,
    PENDING,
    SAMPLE,
    BatchMeta,
    BlockCopy,
    Experts,
    ForwardInput,
    Sampling,
    Selection,
    Speculation,
)
from onward_protocol.guidance import MAX_GRAMMAR_BYTES, Guidance, Rules

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_STRONGEST_RULE = 1000.0
"""Stronger penalties or biases could outweigh the masks of a grammar."""


def validate(batch: ForwardInput, limits: WorkerInfo) -> None:
    """Raise ProtocolError, naming the field, unless the batch is consistent and within limits."""
    _check_lengths(batch, limits)
    _check_tokens(batch, limits)
    lengths = batch.attention.query_lens + batch.attention.cached_lens
    if batch.speculation is not None:
        _check_speculation(batch, batch.speculation, lengths, limits)
        lengths = batch.speculation.reach
    _check_blocks(batch, lengths, limits)
    rows = int(batch.logit_rows.sum())
    check_limit("logit rows", rows, limits.max_logit_rows)
    if batch.sampling is not None:
        _check_sampling(batch, batch.sampling, rows, limits)
    if batch.block_copy is not None:
        _check_block_copy(batch.block_copy, limits)
    if batch.guidance is not None:
        _check_guidance(batch, batch.guidance, limits)
    if batch.selection is not None:
        if not batch.logits_only:
            raise ProtocolError("selection needs a logits-only batch")
        check_selection(batch.selection, rows, limits)
    if batch.embedding is not None:
        check_embedding(batch, batch.embedding, limits)
    if batch.multimodal is not None:
        check_images(batch, batch.multimodal, limits)
    if batch.position_offsets is not None:
        check_position_offsets(batch.position_offsets, batch.positions, limits)
    if batch.parallel is not None:
        counts = batch.parallel.token_counts
        check_range("token_counts", counts, len(counts), 0, limits.max_num_batched_tokens)
    if batch.experts is not None:
        _check_experts(batch.experts, limits)


def check_rules(rules: Rules, limits: WorkerInfo) -> None:
    counts = np.array([rules.prompt_length, rules.min_tokens], float)
    check_range("prompt_length or min_tokens", counts, 2, 0, limits.max_model_len)
    penalties = np.array([rules.presence_penalty, rules.frequency_penalty])
    check_range("a penalty", penalties, 2, -_STRONGEST_RULE, _STRONGEST_RULE)
    repetition = np.array([rules.repetition_penalty])
    check_range("repetition_penalty", repetition, 1, 1 / _STRONGEST_RULE, _STRONGEST_RULE)
    check_range("biases", rules.biases, len(rules.bias_tokens), -_STRONGEST_RULE, _STRONGEST_RULE)
    for name, tokens in (("bias_tokens", rules.bias_tokens), ("stop_tokens", rules.stop_tokens)):
        check_range(name, tokens, min(len(tokens), limits.vocab_size), 0, limits.vocab_size - 1)
    if rules.grammar is not None:
        check_limit("bytes in a grammar", len(rules.grammar), MAX_GRAMMAR_BYTES)


def check_selection(group: Selection, rows: int, limits: WorkerInfo) -> None:
    check_range("top_k", group.top_k, rows, 0, min(MAX_SELECTED, limits.vocab_size))
    check_range("picks", group.picks, rows, 0, limits.vocab_size - 1)
    check_limit("picks in a row", group.picks.shape[1], MAX_SELECTED)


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


def _check_speculation(
    batch: ForwardInput, group: Speculation, lengths: I32, limits: WorkerInfo
) -> None:
    sequences = batch.meta.num_sequences
    if batch.logits_only or not limits.max_drafts:
        raise ProtocolError("speculation needs a sampled batch and a worker that speculates")
    check_range("reach", group.reach, sequences, 1, limits.max_model_len)
    if np.count_nonzero(group.reach < lengths):
        raise ProtocolError("reach is less than a sequence's length")
    check_range("admitted", group.admitted, min(len(group.admitted), sequences), 0, sequences - 1)
    cached = int(batch.attention.cached_lens[group.admitted].sum()) if len(group.admitted) else 0
    check_range("prefix_ids", group.prefix_ids, cached, 0, limits.vocab_size - 1)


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


def _check_sampling(batch: ForwardInput, group: Sampling, rows: int, limits: WorkerInfo) -> None:
    sequences = batch.meta.num_sequences
    check_range("targets", group.targets, rows, SAMPLE, limits.vocab_size - 1)
    check_range("slots", group.slots, sequences, 0, limits.max_num_seqs - 1)
    check_range("temperature", group.temperature, sequences, 0, _FLOAT32_MAX)
    check_range("top_k", group.top_k, sequences, 0, 2**31 - 1)
    check_range("top_p", group.top_p, sequences, 0, 1)
    check_range("min_p", group.min_p, sequences, 0, 1)
    check_range("seed", group.seed, sequences, -(2**63), 2**63 - 1)
    check_range("num_logprobs", group.num_logprobs, sequences, NO_LOGPROBS, MAX_LOGPROBS)
    if np.count_nonzero(np.bincount(group.slots)) < sequences:
        raise ProtocolError("slots names one slot twice")
    if batch.meta.max_query_len > 1:
        sampled = group.targets == SAMPLE
        sampled[(batch.logit_rows.cumsum() - 1)[batch.logit_rows > 0]] = False
        if np.count_nonzero(sampled):
            raise ProtocolError("targets may ask for a sample (-1) only in a sequence's last row")


def _check_block_copy(group: BlockCopy, limits: WorkerInfo) -> None:
    copies = len(group.sources)
    check_limit("block copies", copies, limits.max_num_seqs)
    check_range("sources", group.sources, copies, 1, limits.num_blocks - 1)
    check_range("destinations", group.destinations, copies, 1, limits.num_blocks - 1)
    if len(set(group.destinations.tolist()) - set(group.sources.tolist())) < copies:
        raise ProtocolError("destinations repeats a block, or overlaps sources")


def _check_experts(group: Experts, limits: WorkerInfo) -> None:
    """The layer itself checks a placement."""
    if not limits.has_experts:
        raise ProtocolError("this model has no experts")
    layers = (group.layer_to_preload != NO_LAYER) + (group.layer_to_activate != NO_LAYER)
    if layers != (group.placement is not None):
        raise ProtocolError("a placement goes with one layer, to preload or to activate")


def _check_guidance(batch: ForwardInput, group: Guidance, limits: WorkerInfo) -> None:
    sequences, guided = batch.meta.num_sequences, group.sequences
    if batch.logits_only:
        raise ProtocolError("guidance needs a sampled batch")
    check_range("guidance.sequences", guided, min(len(guided), sequences), 0, sequences - 1)
    if np.count_nonzero(guided[1:] <= guided[:-1]) or not batch.attention.query_lens[guided].all():
        raise ProtocolError("guidance.sequences must rise, and name no stopped sequence")
    for start in group.starts:
        if not 0 <= start.sequence < sequences:
            raise ProtocolError(f"guidance starts sequence {start.sequence}, of {sequences}")
        cached = batch.attention.cached_lens.item(start.sequence)
        check_range("prefix_ids", start.prefix_ids, cached, 0, limits.vocab_size - 1)
        check_rules(start.rules, limits)
