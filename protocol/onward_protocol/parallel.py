"""Where a worker stands among those that run one model together."""

from dataclasses import dataclass

import numpy as np

from onward_protocol.arrays import I32


@dataclass(frozen=True, slots=True)
class Rank:
    """Ranks are numbered by data rank, and then by tensor rank."""

    index: int = 0
    tensor_size: int = 1
    data_size: int = 1
    """Counts only data ranks that share experts. Independent replicas know nothing of others."""
    expert_parallel: bool = False
    """Whether each rank has some of the experts, and not a part of each."""
    balances_experts: bool = False
    redundant_experts: int = 0
    """In each layer: extra physical experts, for replicas of the busiest ones."""
    rendezvous: str = ""
    """Where the ranks meet: a file's path, or tcp://HOST:PORT, on which rank 0 listens."""
    local_index: int = 0
    """Among the `local_count` workers that divide a host's devices, cores and memory."""
    local_count: int = 1

    @property
    def size(self) -> int:
        return self.tensor_size * self.data_size

    @property
    def tensor_rank(self) -> int:
        return self.index % self.tensor_size

    def first_placement(self, experts: int) -> I32:
        """The logical expert in each of a layer's physical ones, until it is balanced."""
        return np.arange(experts + self.redundant_experts, dtype=np.int32) % experts

    def expert_bounds(self, physical: int) -> list[int]:
        """With `expert_parallel`, rank `i` holds physical experts from entry `i` to the next."""
        return [physical * index // self.size for index in range(self.size + 1)]
