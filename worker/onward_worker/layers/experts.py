"""A mixture of experts: a router sends each token through a few of many gated MLPs."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from onward_protocol.arrays import I32
from onward_protocol.errors import OnwardError, ProtocolError
from onward_worker.distributed.groups import DPMetadata
from onward_worker.kernels import ops
from onward_worker.kernels.operands import Shard, Weight
from onward_worker.kernels.ops import Routes, Routing
from onward_worker.layers.dense import ACTIVATIONS, ActivationName, GatedMLP, Linear
from onward_worker.weights.checkpoint import Extent, TensorSlice
from onward_worker.weights.params import ExpertsParam, TensorParam, WeightRegistry

_BUCKETS = 60
"""Tokens fall into this many, which up to six copies of an expert can share evenly."""

Preloaded = dict[int, list[Weight]]
"""An expert's packed matrices, by the index that it will have among this rank's."""


class ExpertStyle(NamedTuple):
    experts: int
    width: int
    inner: int
    activation: ActivationName
    routing: Routing


class ExpertRouter(nn.Module):
    """In float32 whatever the model's precision, because one changed choice is a large error."""

    def __init__(
        self, weights: WeightRegistry, name: str, style: ExpertStyle, corrected: bool = False
    ) -> None:
        super().__init__()
        self._logits = Linear(weights, style.width, {name: style.experts}, "float32")
        self._routing = style.routing
        self._correction: TensorParam | None = None
        self._zeros = torch.zeros(style.experts, device=weights.device)
        if corrected:
            self._correction = weights.tensor(f"{name}.e_score_correction_bias", style.experts)

    def forward(self, x: Tensor) -> Routes:
        exact = x if x.dtype == torch.float32 else x.float()  # A recording allows no conversion.
        correction = self._correction.value if self._correction else self._zeros
        return ops.route(self._logits(exact), correction, self._routing)


class Experts(nn.Module):
    """Each rank has a shard of every expert, or else a range of whole physical experts."""

    def __init__(
        self,
        weights: WeightRegistry,
        name: str,
        style: ExpertStyle,
        router: ExpertRouter,
        load: Tensor,
        shared: GatedMLP | None = None,
        stacks: tuple[str, str] = ("gate_up_proj", "down_proj"),
    ) -> None:
        """A checkpoint has either the `stacks`, or tensors for each expert under its number."""
        super().__init__()
        self._weights, self._name, self._style = weights, name, style
        self._stack_names = [f"{name}.{stack}" for stack in stacks]
        self._router, self._load, self._shared, self._ranks = router, load, shared, weights.ranks
        layout, physical = weights.ranks.layout, len(load)
        if layout.expert_parallel:
            self._held = Shard(physical, *layout.expert_bounds(physical)[layout.index :][:2])
            self._inner = Shard.of(style.inner)
        else:
            self._held, self._inner = Shard.of(physical), weights.ranks.tensor.part(style.inner)
        self._placement = layout.first_placement(style.experts)
        self.stacks = [weights.add(stack) for stack in self._declare(self._own(self._placement))]
        self._copies = None
        if layout.balances_experts:
            self._copies = _copies_by_bucket(self._placement).to(weights.device)

    def forward(self, x: Tensor, dp_metadata: DPMetadata) -> Tensor:
        tensor, data = self._ranks.tensor, self._ranks.data
        rows = data.gather_rows(x, dp_metadata)
        chosen, shares = self._router(rows)
        if self._copies is not None:
            chosen = ops.choose_copies(chosen, self._copies)
        routes = ops.sort_routes(chosen, self._load, self._held)
        for stack in self.stacks:
            rows = ops.expert_linear(rows, stack.value, routes)
        shared = self._shared.unreduced(x) if self._shared else None
        if data.size == 1:
            return tensor.all_reduce(ops.combine_experts(rows, routes.places, shares, shared))
        parts = ops.combine_experts(rows, routes.places, shares, None)
        return tensor.all_reduce(data.return_rows(parts, dp_metadata, x, shared))

    def check(self, placement: I32) -> None:
        if self._copies is None:
            raise ProtocolError("experts move only with --enable-eplb")
        if len(placement) != len(self._placement) or set(placement) != set(self._placement):
            raise ProtocolError("a placement must fill every slot, and have every expert")

    def preload(self, placement: I32) -> Preloaded:
        """What this rank lacks for a placement. It may run beside steps, but not `activate`."""
        weights = self._weights
        changes = enumerate(zip(self._own(self._placement), self._own(placement), strict=True))
        # One at a time, because on a CPU a step waits for the threads that pack.
        preloaded = {
            index: [weights.pack_again(weights.resolve(one)) for one in self._declare([new])]
            for index, (old, new) in changes
            if new != old
        }
        formats = [stack.value.format for stack in self.stacks]
        if any([matrix.format for matrix in own] != formats for own in preloaded.values()):
            raise OnwardError(f"the experts of {self._name} are quantized in different formats")
        return preloaded

    def activate(self, placement: I32, preloaded: Preloaded) -> None:
        """In place, so that recordings and graphs follow."""
        assert self._copies is not None
        for index, incoming in preloaded.items():
            for stack, matrix in zip(self.stacks, incoming, strict=True):
                ops.replace_expert(stack.value, index, matrix)
        # Another load must put each expert where it is now.
        for stack, moved in zip(self.stacks, self._declare(self._own(placement)), strict=True):
            stack.parts = self._weights.resolve(moved).parts
        self._placement = placement
        self._copies.copy_(_copies_by_bucket(placement))

    def _declare(self, experts: Sequence[int]) -> tuple[ExpertsParam, ExpertsParam]:
        style, inner, count = self._style, self._inner, len(experts)
        total, start, stop = inner
        halves: Extent = 2 * total
        if inner.size < total:
            halves = tuple(Shard(2 * total, start + skip, stop + skip) for skip in (0, total))
        gate_up = self._stacked(0, experts, halves, style.width)
        gate_up = gate_up or self._separate(("gate", "up"), experts, inner, style.width)
        down = self._stacked(1, experts, style.width, inner)
        down = down or self._separate(("down",), experts, style.width, inner)
        activation = ACTIVATIONS[style.activation]
        return (
            ExpertsParam(gate_up, "gated", gated=True, activation=activation, count=count),
            ExpertsParam(down, "down", count=count),
        )

    def _stacked(
        self, which: int, experts: Sequence[int], *shape: Extent
    ) -> tuple[TensorSlice, ...]:
        """Nothing, if the checkpoint has no such stack."""
        if (name := self._stack_names[which]) not in self._weights:
            return ()
        groups = itertools.groupby(enumerate(experts), lambda pair: pair[1] - pair[0])
        runs = ([expert for _, expert in pairs] for _, pairs in groups)
        own = tuple(Shard(self._style.experts, run[0], run[-1] + 1) for run in runs)
        return (TensorSlice.of(name, own, *shape),)

    def _separate(
        self, kinds: Sequence[str], experts: Sequence[int], *shape: Extent
    ) -> tuple[TensorSlice, ...]:
        names = (f"{self._name}.{e}.{kind}_proj.weight" for e in experts for kind in kinds)
        return tuple(TensorSlice.of(name, *shape) for name in names)

    def _own(self, placement: I32) -> list[int]:
        experts: list[int] = placement[self._held.start : self._held.stop].tolist()
        return experts


def _copies_by_bucket(placement: I32) -> Tensor:
    """For each expert and bucket of tokens, the physical expert that takes them."""
    copies = [np.flatnonzero(placement == expert) for expert in range(placement.max() + 1)]
    return torch.from_numpy(np.array([np.resize(own, _BUCKETS) for own in copies], np.int32))
