"""A model's paged KV cache, allocated from a spec for each layer."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from onward_worker.kernels import ops
from onward_worker.kernels.ops import KVCacheGroupSpec, KVCacheSpec


class KVCache:
    """Layers may differ in shape. A block's number means the same tokens in all of them."""

    def __init__(
        self, specs: Sequence[KVCacheSpec], blocks: int, device: torch.device, scratch: bool = False
    ) -> None:
        """A `scratch` cache keeps nothing for later steps, so like layers share their pages."""
        self.device = device
        self.groups: list[Tensor] = []
        """For each distinct spec: indexed by block, and then by layer."""
        views = {}
        for spec, count in Counter(specs).items():
            shape = KVCacheGroupSpec(**vars(spec), layers=1 if scratch else count)
            self.groups.append(group := ops.allocate_cache(shape, blocks, device))
            views[spec] = iter(group.expand(-1, count, *group.shape[2:]).unbind(1))
        self.layers = [next(views[spec]) for spec in specs]

    @property
    def nbytes(self) -> int:
        return sum(group.nbytes for group in self.groups)

    def copy_blocks(self, sources: Tensor, destinations: Tensor) -> None:
        for group in self.groups:
            ops.copy_blocks(group, sources, destinations)
