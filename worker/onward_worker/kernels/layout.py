"""Works out, on the host, where a step's tokens lie: packed end to end, and in the KV cache."""

import dataclasses
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from onward_protocol.arrays import I32
from onward_protocol.forward import AttentionInput, BatchMeta
from onward_worker.kernels.operands import BLOCK_SIZE, AttentionMetadata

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


def attention_metadata(host: AttentionInput, device: torch.device) -> AttentionMetadata:
    """For work outside a step, whose tensors need no fixed place."""
    arrays = packing(host.query_lens, host.query_lens)
    arrays |= paged_layout(host, arrays, BLOCK_SIZE)
    arrays["positions"] = host.cached_lens.repeat(host.query_lens) + columns(arrays)
    tensors = {
        field.name: torch.tensor(arrays[field.name], dtype=torch.int32, device=device)
        for field in dataclasses.fields(AttentionMetadata)
        if field.name in arrays
    }
    return AttentionMetadata(BatchMeta.describe(0, host), host, **tensors)
