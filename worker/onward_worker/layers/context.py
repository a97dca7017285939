"""What the layers of one forward pass share."""

from dataclasses import dataclass, field

from torch import Tensor

from onward_worker.kernels import ops
from onward_worker.kernels.collectives import Crowd
from onward_worker.kernels.operands import AttentionMetadata, Packing, StateRows
from onward_worker.layers.rotary import Rotation


@dataclass(frozen=True)
class Context:
    packing: Packing
    attention: AttentionMetadata
    state_rows: StateRows
    position_offsets: Tensor
    """Three for each token, end to end."""
    token_types: Tensor
    crowd: Crowd
    caches: list[Tensor]
    """For each layer that keeps pages."""
    states: list[Tensor]
    """For each recurrent layer: float32, indexed by state id."""
    lineage: Tensor | None = None
    """If each token is the newest of a beam, and its sequence is the prompt: see `beam_ops`."""
    _angles: dict[Rotation, Tensor] = field(default_factory=dict)

    def angles(self, rotation: Rotation) -> Tensor:
        if rotation not in self._angles:
            places = (self.attention.positions, self.position_offsets)
            self._angles[rotation] = ops.gather_angles(rotation.table, *places, rotation.axes)
        return self._angles[rotation]
