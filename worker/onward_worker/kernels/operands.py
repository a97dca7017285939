"""The groups of tensors that operations take. Indices are int32."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from onward_protocol.forward import AttentionInput, BatchMeta

BLOCK_SIZE = 32
RULED_OUT = -1e30
"""Added to a logit. It is finite, because an infinite logit means that the model has failed."""


@dataclass(frozen=True)
class Packing:
    """Where each sequence lies in the slot table, among the packed tokens and among logit rows."""

    slots: Tensor
    cu_seqlens_q: Tensor
    batch_id_per_token: Tensor
    cu_seqlens_q_output: Tensor
    batch_id_per_row: Tensor


@dataclass(frozen=True)
class AttentionMetadata:
    meta: BatchMeta
    host: AttentionInput
    """For choices made in Python, so that they need no read from the device."""
    positions: Tensor
    cache_slots: Tensor
    cu_seqlens_q: Tensor
    cu_seqlens_kv: Tensor
    batch_id_per_token: Tensor
    indptr: Tensor
    """With `indices` and `last_page_len`, FlashInfer's paged layout."""
    indices: Tensor
    last_page_len: Tensor


@dataclass(frozen=True)
class SamplingRows:
    """The sampling group with one entry per logit row."""

    targets: Tensor
    temperature: Tensor
    top_k: Tensor
    top_p: Tensor
    min_p: Tensor
    seed: Tensor
    row_positions: Tensor
    num_logprobs: Tensor


class RowLogprobs(NamedTuple):
    chosen: Tensor
    top_tokens: Tensor
    top_logprobs: Tensor


@dataclass(frozen=True)
class Weight:
    """A linear layer's parameters, in the form that the platform's `linear` reads."""

    matrix: Tensor
    bias: Tensor | None
    gated: bool
    """The first half of the outputs gates the second, through `swiglu`."""


@dataclass(frozen=True)
class CacheShape:
    layers: int
    kv_heads: int
    head_dim: int
    dtype: torch.dtype
