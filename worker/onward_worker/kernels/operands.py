"""Operands that several operations share: a step's tensors, and weights."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Annotated, ClassVar, NamedTuple, Self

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

# What a step's tensor has an entry for, and its type. The runner makes room for it by these.
PerSequence = Annotated[Tensor, "sequences", torch.int32]
Bounds = Annotated[Tensor, "bounds", torch.int32]
PerToken = Annotated[Tensor, "tokens", torch.int32]
PerRow = Annotated[Tensor, "rows", torch.int32]
FloatPerRow = Annotated[Tensor, "rows", torch.float32]


@dataclass(frozen=True)
class Packing:
    """Where each sequence lies in the slot table, among the packed tokens and among logit rows."""

    slots: PerSequence
    cu_seqlens_q: Bounds
    batch_id_per_token: PerToken
    cu_seqlens_q_output: Bounds
    batch_id_per_row: PerRow


@dataclass(frozen=True)
class AttentionMetadata:
    meta: BatchMeta
    host: AttentionInput
    """For choices made in Python, so that they need no read from the device."""
    positions: PerToken
    cache_slots: PerToken
    cu_seqlens_q: Bounds
    cu_seqlens_kv: Bounds
    batch_id_per_token: PerToken
    indptr: Bounds
    """With `indices` and `last_page_len`, FlashInfer's paged layout."""
    indices: Annotated[Tensor, "pages", torch.int32]
    last_page_len: PerSequence


@dataclass(frozen=True)
class StateRows:
    """Per sequence. A state lags its tokens, so that those which are taken back leave no trace."""

    state_ids: PerSequence
    held: PerSequence
    """How many tokens the state has taken in. With 0, its memory may hold anything."""
    settled: PerSequence
    """How many it must have taken in after this step: from `held` up to the KV length."""


@dataclass(frozen=True)
class SamplingRows:
    """The sampling group with one entry per logit row."""

    targets: PerRow
    temperature: FloatPerRow
    top_k: PerRow
    top_p: FloatPerRow
    min_p: FloatPerRow
    seed: Annotated[Tensor, "rows", torch.int64]
    row_positions: PerRow
    num_logprobs: PerRow


class RowLogprobs(NamedTuple):
    chosen: Tensor
    top_tokens: Tensor
    top_logprobs: Tensor
    ranks: Tensor


@dataclass(frozen=True)
class KVCacheSpec:
    """What one layer caches of each token, on this rank."""

    kv_heads: int
    head_dim: int
    dtype: torch.dtype


@dataclass(frozen=True)
class KVCacheGroupSpec(KVCacheSpec):
    """Layers with equal specs share a tensor, so that one launch copies a block of them all."""

    layers: int = field(kw_only=True)


@dataclass(frozen=True)
class HeadNorms:
    """RMS norms of each query head and each key head, before they are rotated."""

    query: Tensor
    key: Tensor
    eps: float


class Attended(NamedTuple):
    """Attention over some of the keys, and what is needed to merge it with that over the rest."""

    output: Tensor
    log2_masses: Tensor
    """[tokens, heads]: the float32 log-sum-exp of the scores, in base 2."""


class Activation(IntEnum):
    NONE = 0
    SILU = 1
    GELU = 2
    GELU_TANH = 3
    RELU = 4


def _is_swiglu(weight: "Weight") -> bool:
    return weight.gated and weight.activation == Activation.SILU


@dataclass(frozen=True)
class Weight:
    """A linear layer's parameters, in the form that the platform's `linear` reads."""

    is_as_stored: ClassVar[bool] = False
    """Whether it holds a `QuantizedMatrix`'s own codes."""

    matrix: Tensor
    bias: Tensor | None
    gated: bool
    """The first half of the outputs gates the second."""
    activation: Activation = field(
        default=Activation.NONE, kw_only=True, metadata={"is_implied": _is_swiglu}
    )
    """Of the gate, where the default is SiLU, or of every output if there is no gate."""

    @property
    def format(self) -> Hashable:
        """Equal for two stacks if the experts of one can replace those of the other."""
        return type(self), self.matrix.dtype, *self.matrix.shape[1:]


@dataclass(frozen=True)
class ScaledWeight(Weight):
    """Computes `(x * input_scales) @ matrix.T * scales + bias`. The last two may be padded."""

    inputs: int
    outputs: int
    input_scales: Tensor
    scales: Tensor
    row_sizes: Tensor
    """The root mean square of each row, less its `input_scales`, before it was rounded."""

    def output_sizes(self) -> Tensor:
        """About what inputs of 1 or -1 would give. Only for one matrix, with no gate."""
        assert self.bias is not None
        lengths: Tensor = self.row_sizes[0] * self.input_scales.median() * self.inputs**0.5
        return lengths.hypot(self.bias.flatten()[: self.outputs])

    def scale_outputs(self, factors: Tensor) -> Self:
        """A weight that shares this one's matrix."""
        assert self.bias is not None
        padding = (0, self.scales.numel() - self.outputs)
        padded = torch.nn.functional.pad(factors, padding).view_as(self.scales)
        scales, bias = self.scales * padded, self.bias * padded
        return replace(self, scales=scales, bias=bias, row_sizes=self.row_sizes * factors)


class Shard(NamedTuple):
    """What one rank has of a dimension."""

    total: int
    start: int
    stop: int

    @classmethod
    def of(cls, size: "int | Shard") -> "Shard":
        return size if isinstance(size, Shard) else cls(size, 0, size)

    @property
    def size(self) -> int:
        return self.stop - self.start

    def times(self, factor: int) -> "Shard":
        return Shard(*(factor * value for value in self))
