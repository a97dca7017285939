"""The groups of tensors that operations take. Indices are int32."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from onward_protocol.forward import AttentionInput, BatchMeta

BLOCK_SIZE = 32
RECENT_TOKENS = 40
"""A recurrent state keeps the inputs of this many tokens, each at its position modulo this."""
MAX_STATE_LAG = 32
"""So the inputs of the 8 tokens before those that a state lacks are always there too."""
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
class StateRows:
    """Per sequence. A state lags its tokens, so that those which are taken back leave no trace."""

    state_ids: Tensor
    held: Tensor
    """How many tokens the state has taken in. With 0, its memory may hold anything."""
    settled: Tensor
    """How many it must have taken in after this step: from `held` up to the KV length."""


@dataclass(frozen=True)
class HeadNorms:
    """RMS norms of each query head and each key head, before they are rotated."""

    query: Tensor
    key: Tensor
    eps: float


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


class Activation(IntEnum):
    NONE = 0
    SILU = 1
    GELU = 2
    GELU_TANH = 3


@dataclass(frozen=True)
class Weight:
    """A linear layer's parameters, in the form that the platform's `linear` reads."""

    matrix: Tensor
    bias: Tensor | None
    gated: bool
    """The first half of the outputs gates the second."""
    activation: Activation = field(default=Activation.NONE, kw_only=True)
    """Of the gate if there is one, and otherwise of every output."""


@dataclass(frozen=True)
class CacheShape:
    layers: int
    kv_heads: int
    head_dim: int
    dtype: torch.dtype
