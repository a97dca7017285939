"""A mixture of experts: a router sends each token through a few of many gated MLPs."""

import numpy as np
import torch
from torch import Tensor, nn

from onward_protocol.arrays import I32
from onward_protocol.errors import ProtocolError
from onward_worker.distributed.groups import DPMetadata
from onward_worker.kernels import ops
from onward_worker.kernels.operands import Shard
from onward_worker.kernels.ops import Routes
from onward_worker.layers.dense import GatedMLP, Product, read_vector
from onward_worker.layers.expert_weights import ExpertReader, ExpertStyle, Stacks
from onward_worker.weights.checkpoint import Checkpoint

_LOTS = 60
"""Tokens are dealt into this many, which up to six copies of an expert can share evenly."""


class Router(nn.Module):
    """In float32 whatever the model's precision, because one changed choice is a large error."""

    def __init__(
        self, checkpoint: Checkpoint, name: str, style: ExpertStyle, corrected: bool = False
    ) -> None:
        super().__init__()
        if (key := (name, None)) not in checkpoint.packed:
            matrix = checkpoint.read(f"{name}.weight", style.experts, style.width).clone()
            checkpoint.packed[key] = ops.pack_weight(matrix, None, False, torch.float32)
        self._logits, self._routing = Product(checkpoint.packed[key]), style.routing
        self._correction = (
            read_vector(checkpoint, f"{name}.e_score_correction_bias", style.experts)
            if corrected
            else torch.zeros(style.experts, device=checkpoint.device)
        )

    def forward(self, x: Tensor) -> Routes:
        exact = x if x.dtype == torch.float32 else x.float()  # A recording allows no conversion.
        return ops.route(self._logits(exact), self._correction, self._routing)


class Experts(nn.Module):
    """Each rank has a part of every expert, or else the whole experts in a run of the places."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        name: str,
        style: ExpertStyle,
        router: Router,
        load: Tensor,
        shared: GatedMLP | None = None,
        stacks: tuple[str, str] = ("gate_up_proj", "down_proj"),
    ) -> None:
        super().__init__()
        self._router, self._load, self._ranks = router, load, checkpoint.ranks
        # Without its own all-reduce: this layer's serves both.
        self._shared = nn.Sequential(
            *(Product(part.weight) for part in shared or () if isinstance(part, Product))
        )
        layout, self._held = checkpoint.ranks.layout, Shard.of(len(load))
        if layout.expert_parallel:
            self._held = Shard(len(load), *layout.place_bounds(len(load))[layout.index :][:2])
        self._placement = layout.first_placement(style.experts)
        reader = ExpertReader(checkpoint, name, style, stacks)
        self.stacks = reader.pack(self._own(self._placement))
        self._reader = self._copies = None
        if layout.balances_experts:
            self._reader, self._copies = reader, _deal(self._placement).to(checkpoint.device)

    def forward(self, x: Tensor, dp_metadata: DPMetadata) -> Tensor:
        tensor, data = self._ranks.tensor, self._ranks.data
        rows = data.gather_rows(x, dp_metadata)
        chosen, shares = self._router(rows)
        if self._copies is not None:
            chosen = ops.choose_copies(chosen, self._copies)
        routes = ops.sort_routes(chosen, self._load, self._held)
        for stack in self.stacks:
            rows = ops.expert_linear(rows, stack, routes)
        shared = self._shared(x) if self._shared else None
        if data.size == 1:
            return tensor.all_reduce(ops.combine_experts(rows, routes.places, shares, shared))
        parts = ops.combine_experts(rows, routes.places, shares, None)
        return tensor.all_reduce(data.return_rows(parts, dp_metadata, x, shared))

    def check(self, placement: I32) -> None:
        if self._reader is None:
            raise ProtocolError("experts move only with --enable-eplb")
        if len(placement) != len(self._placement) or set(placement) != set(self._placement):
            raise ProtocolError("a placement must fill every place, and have every expert")

    def preload(self, placement: I32) -> dict[int, Stacks]:
        """What this rank lacks for a placement. It may run beside steps, but not `activate`."""
        assert self._reader is not None
        changes = enumerate(zip(self._own(self._placement), self._own(placement), strict=True))
        # One at a time, because on a CPU a step waits for the threads that pack.
        return {index: self._reader.pack_again(new) for index, (old, new) in changes if new != old}

    def activate(self, placement: I32, preloaded: dict[int, Stacks]) -> None:
        """In place, so that recordings and graphs follow."""
        assert self._copies is not None
        for index, incoming in preloaded.items():
            for stack, matrix in zip(self.stacks, incoming, strict=True):
                ops.replace_expert(stack, index, matrix)
        self._placement = placement
        self._copies.copy_(_deal(placement))

    def _own(self, placement: I32) -> list[int]:
        experts: list[int] = placement[self._held.start : self._held.stop].tolist()
        return experts


def _deal(placement: I32) -> Tensor:
    """By expert and lot: the place of the copy that takes it."""
    places = [np.flatnonzero(placement == expert) for expert in range(placement.max() + 1)]
    return torch.from_numpy(np.array([np.resize(own, _LOTS) for own in places], np.int32))
