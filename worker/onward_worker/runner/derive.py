"""Derives a step's arrays from its `ForwardInput`, on the host."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from onward_protocol.arrays import I32
from onward_protocol.forward import NO_LOGPROBS, AttentionInput, ForwardInput, Sampling

Arrays = dict[str, NDArray[Any]]


def running_sum(counts: I32) -> I32:
    sums = np.zeros(len(counts) + 1, np.int32)
    counts.cumsum(out=sums[1:])
    return sums


def packing(query_lens: I32, logit_rows: I32) -> Arrays:
    sequences = np.arange(len(query_lens), dtype=np.int32)
    return {
        "cu_seqlens_q": running_sum(query_lens),
        "batch_id_per_token": sequences.repeat(query_lens),
        "cu_seqlens_q_output": running_sum(logit_rows),
        "batch_id_per_row": sequences.repeat(logit_rows),
    }


def columns(packed: Arrays) -> NDArray[Any]:
    """Each token's index among its sequence's tokens in this step."""
    sequence = packed["batch_id_per_token"]
    indices: NDArray[Any] = np.arange(len(sequence)) - packed["cu_seqlens_q"][sequence]
    return indices


def later_rows(packed: Arrays) -> NDArray[Any]:
    """How many logit rows of the same sequence follow each one."""
    sequence = packed["batch_id_per_row"]
    counts: NDArray[Any] = (
        packed["cu_seqlens_q_output"][1:][sequence] - 1 - np.arange(len(sequence))
    )
    return counts


def paged_layout(attention: AttentionInput, packed: Arrays, block_size: int) -> Arrays:
    tables, sequence = attention.block_tables, packed["batch_id_per_token"]
    kv_lens = attention.cached_lens + attention.query_lens
    last_page, last_offset = np.divmod(kv_lens - 1, block_size)
    page, offset = np.divmod(attention.cached_lens[sequence] + columns(packed), block_size)
    return {
        "cache_slots": tables[sequence, page] * block_size + offset,
        "cu_seqlens_kv": running_sum(kv_lens),
        "indptr": running_sum(last_page + 1),
        "indices": tables[np.arange(tables.shape[1]) <= last_page[:, None]],
        "last_page_len": last_offset + 1,
    }


def sampling_rows(batch: ForwardInput, packed: Arrays) -> Arrays:
    sequence = packed["batch_id_per_row"]
    group = batch.sampling or idle_sampling(batch.meta.num_sequences, len(sequence))
    per_sequence = ("temperature", "top_k", "top_p", "min_p", "seed", "num_logprobs")
    rows = {name: getattr(group, name)[sequence] for name in per_sequence}
    # The position of the token that a row predicts.
    positions = (batch.attention.cached_lens + batch.attention.query_lens)[sequence]
    if batch.meta.max_query_len > 1:
        positions -= later_rows(packed)
    return {**rows, "targets": group.targets, "row_positions": positions}


def idle_sampling(sequences: int, rows: int) -> Sampling:
    """Scores token 0 and asks for nothing, so that a logits-only batch runs the same step."""
    ints, floats = np.zeros(sequences, np.int32), np.zeros(sequences, np.float32)
    return Sampling(
        targets=np.zeros(rows, np.int32),
        slots=np.arange(sequences, dtype=np.int32),
        temperature=floats,
        top_k=ints,
        top_p=floats,
        min_p=floats,
        seed=ints.astype(np.int64),
        num_logprobs=ints + NO_LOGPROBS,
    )
