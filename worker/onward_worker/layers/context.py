"""The tensors of a step, and what else the layers of one forward pass share."""

from dataclasses import dataclass, field
from typing import Annotated

import torch
from torch import Tensor

from onward_worker.distributed.groups import DPMetadata
from onward_worker.kernels import ops
from onward_worker.kernels.operands import (
    AttentionMetadata,
    Packing,
    PerRow,
    PerSequence,
    PerToken,
    SamplingRows,
    StateRows,
)
from onward_worker.layers.rope import RotaryEmbedding


@dataclass(frozen=True)
class StepTensors:
    """`TextStep.arrays` gives the values of each tensor here, by its name."""

    token_ids: PerToken
    token_cells: PerToken
    sample_cells: PerRow
    sources: PerSequence
    destinations: PerSequence
    embed_indices: PerToken
    position_offsets: Annotated[Tensor, "axes of tokens", torch.int32]
    """Three for each token, end to end."""
    token_types: PerToken
    token_ranks: Annotated[Tensor, "tokens of all data ranks", torch.int32]
    packing: Packing
    attention: AttentionMetadata
    sampling: SamplingRows
    state_rows: StateRows


@dataclass(frozen=True)
class Context(StepTensors):
    """Any layer can read any tensor of the step."""

    caches: list[Tensor]
    """For each layer that keeps pages."""
    states: list[Tensor]
    """For each recurrent layer: float32, indexed by state id."""
    dp_metadata: DPMetadata
    lineage: Tensor | None = None
    """If each token is the newest of a beam, and its sequence is the prompt: see `ops.beams`."""
    _angles: dict[RotaryEmbedding, Tensor] = field(default_factory=dict)

    def angles(self, rope: RotaryEmbedding) -> Tensor:
        if rope not in self._angles:
            positions = (self.attention.positions, self.position_offsets)
            self._angles[rope] = ops.gather_angles(rope.table, *positions, rope.axes)
        return self._angles[rope]
