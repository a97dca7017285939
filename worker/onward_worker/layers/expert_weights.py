"""Reads any of a layer's experts from a checkpoint, while loading or while serving."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from onward_worker.kernels import ops
from onward_worker.kernels.operands import Shard, Weight
from onward_worker.kernels.ops import Routing
from onward_worker.layers.dense import ACTIVATIONS, ActivationName
from onward_worker.weights.checkpoint import Checkpoint


class ExpertStyle(NamedTuple):
    experts: int
    width: int
    inner: int
    activation: ActivationName
    routing: Routing


class Stacks(NamedTuple):
    """Each has a matrix for each expert."""

    gate_up: Weight
    down: Weight


class ExpertReader:
    def __init__(
        self, checkpoint: Checkpoint, name: str, style: ExpertStyle, stacks: tuple[str, str]
    ) -> None:
        """A checkpoint has either the `stacks`, or tensors for each expert under its number."""
        self._checkpoint, self._name, self._style = checkpoint, name, style
        self._stacks = [f"{name}.{stack}" for stack in stacks]
        self._bits, ranks = checkpoint.bits, checkpoint.ranks
        whole = ranks.layout.expert_parallel
        self._inner = Shard.of(style.inner) if whole else ranks.tensor.part(style.inner)

    def pack(self, experts: Sequence[int]) -> Stacks:
        dtype, activation = self._checkpoint.dtype, ACTIVATIONS[self._style.activation]
        return Stacks(
            ops.pack_weight(
                self._gate_up(experts), None, True, dtype, self._bits.gated, activation
            ),
            ops.pack_weight(self._down(experts), None, False, dtype, self._bits.down),
        )

    def pack_again(self, expert: int) -> Stacks:
        """While serving, when the files may have been overwritten."""
        with self._checkpoint.unchanged():
            return self.pack([expert])

    def _gate_up(self, experts: Sequence[int]) -> Tensor:
        read, inner, width = self._checkpoint.read, self._inner, self._style.width
        if self._stacks[0] not in self._checkpoint:
            names = [f"{self._name}.{e}.{p}_proj.weight" for e in experts for p in ("gate", "up")]
            return torch.cat([read(n, inner, width) for n in names]).view(len(experts), -1, width)
        total, start, stop = inner
        if inner.size == total:
            return self._read_stack(0, experts, 2 * total, width)
        halves = [Shard(2 * total, start + skip, stop + skip) for skip in (0, total)]
        return torch.cat([self._read_stack(0, experts, half, width) for half in halves], dim=1)

    def _down(self, experts: Sequence[int]) -> Tensor:
        read, shape = self._checkpoint.read, (self._style.width, self._inner)
        if self._stacks[1] in self._checkpoint:
            return self._read_stack(1, experts, *shape)
        return torch.stack([read(f"{self._name}.{e}.down_proj.weight", *shape) for e in experts])

    def _read_stack(self, which: int, experts: Sequence[int], *shape: int | Shard) -> Tensor:
        parts = []
        for _, pairs in itertools.groupby(enumerate(experts), lambda pair: pair[1] - pair[0]):
            run = [expert for _, expert in pairs]
            own = Shard(self._style.experts, run[0], run[-1] + 1)
            parts.append(self._checkpoint.read(self._stacks[which], own, *shape))
        # Integer weights are a new copy, so what they are packed from need not last.
        return parts[0] if self._bits.down and len(parts) == 1 else torch.cat(parts)


def expert_elements(checkpoint: Checkpoint, experts: int) -> int:
    """Those of the checkpoint's that belong to routed experts."""
    return sum(
        math.prod(shape)
        for name, shape in checkpoint.shapes.items()
        if ".experts." in name or (len(shape) == 3 and shape[0] == experts)
    )
