"""Expert load balancing (EPLB): collects the experts' load, and moves them, a layer at a time.

A placement names the logical expert in each of a layer's physical experts. A layer takes as long as
its busiest rank, and the replicas of an expert share its tokens evenly.
"""

import math
from collections import deque
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from onward_protocol.arrays import I32, I32Matrix
from onward_protocol.experts import NO_LAYER, ExpertInput, ExpertLoad
from onward_protocol.forward import ForwardOutput
from onward_protocol.parallel import Rank

Load = NDArray[np.float64]

_STEPS_PER_COLLECTION = 32
_DECAY = 0.97
"""What remains of the earlier load at each collection: about the last thousand steps count."""
_MIN_GAIN = 0.02
"""Of the busiest rank's load. Less is not worth reading experts for."""
_DEVIATIONS = 4
"""Nor is a gain that chance could explain."""
_MIN_SWAP_GAIN = 0.002


class ExpertBalancer:
    """Fills the expert group. Each `next_group` is owed one call of `complete`, in order."""

    def __init__(self, layout: Rank) -> None:
        self.uncollected_steps = 0
        self._layout = layout
        self._planner: PlacementPlanner | None = None
        """The first load shows how many layers and physical experts there are."""
        self._move: ExpertInput | None = None
        """What the next step should do towards it."""
        self._in_flight: deque[ExpertInput | None] = deque()

    def next_group(self, *, collect: bool) -> ExpertInput | None:
        group = self._move
        self.uncollected_steps += 1
        if group and group.layer_to_activate != NO_LAYER:
            # A physical expert's load must be taken before it holds another.
            self._move, collect = None, True
        if collect or self.uncollected_steps == _STEPS_PER_COLLECTION:
            group = replace(group, collect_load=True) if group else ExpertInput(collect_load=True)
            self.uncollected_steps = 0
        self._in_flight.append(group)
        return group

    def complete(self, output: ForwardOutput) -> ExpertLoad | None:
        group = self._in_flight.popleft()
        if output.preloaded and (move := self._move) and move.layer_to_preload != NO_LAYER:
            layer = move.layer_to_preload
            self._move = replace(move, layer_to_preload=NO_LAYER, layer_to_activate=layer)
        if group is None or (by_physical := output.expert_load) is None:
            return None
        if not self._layout.expert_parallel:
            return ExpertLoad(by_physical)
        starts = self._layout.expert_bounds(by_physical.shape[1])[:-1]
        by_rank = np.add.reduceat(by_physical, starts, axis=1, dtype=np.int32)
        if not self._layout.balances_experts:
            return ExpertLoad(by_physical, by_rank)
        by_expert, moves = self._balance(group, by_physical)
        return ExpertLoad(by_expert, by_rank, moves)

    def _balance(self, done: ExpertInput, by_physical: I32Matrix) -> tuple[I32Matrix, int]:
        """Returns the load by expert, and how many physical experts the step has changed."""
        if (planner := self._planner) is None:
            planner = self._planner = PlacementPlanner(self._layout, *by_physical.shape)
        by_expert, moves = planner.observe(by_physical), 0
        if done.layer_to_activate != NO_LAYER and done.placement is not None:
            moves = planner.adopt(done.layer_to_activate, done.placement)
        moving = any(group and group.placement is not None for group in self._in_flight)
        if not (moving or self._move) and (proposal := planner.propose()):
            layer, placement = proposal
            self._move = ExpertInput(False, layer_to_preload=layer, placement=placement)
        return by_expert, moves


class PlacementPlanner:
    """Places each layer's experts so that no rank has much more to do than the others."""

    def __init__(self, layout: Rank, layers: int, physical: int) -> None:
        experts = physical - layout.redundant_experts
        self._placements = np.tile(layout.first_placement(experts), (layers, 1))
        self._load = np.zeros((layers, experts))
        self._ranks = np.arange(layout.size).repeat(np.diff(layout.expert_bounds(physical)))
        self._next_layer = 0

    def observe(self, by_physical: I32Matrix) -> I32Matrix:
        """Takes in a collected load, and returns it by expert."""
        by_expert = np.zeros(self._load.shape, np.int32)
        np.add.at(by_expert, (np.arange(len(by_physical))[:, None], self._placements), by_physical)
        self._load = _DECAY * self._load + by_expert
        return by_expert

    def propose(self) -> tuple[int, I32] | None:
        """A layer and a better placement. Layers take turns, and each call plans at most one."""
        for layer in np.roll(range(len(self._load)), -self._next_layer).tolist():
            load, placement = self._load[layer], self._placements[layer]
            now = rank_loads(load, placement, self._ranks)
            goal = now.max() - max(_MIN_GAIN * now.max(), _DEVIATIONS * math.sqrt(now.max()))
            if now.mean() < goal:
                self._next_layer = layer + 1
                better = improve(load, placement, self._ranks)
                gains = rank_loads(load, better, self._ranks).max() < goal
                return (layer, better) if gains else None
        return None

    def adopt(self, layer: int, placement: I32) -> int:
        """Returns how many physical experts have changed."""
        moves = int(np.count_nonzero(self._placements[layer] != placement))
        self._placements[layer] = placement
        return moves


def rank_loads(load: Load, placement: I32, ranks: NDArray[np.int64]) -> Load:
    """`ranks` names each physical expert's rank."""
    return np.bincount(ranks, (load / np.bincount(placement))[placement]).astype(float)


def improve(load: Load, placement: I32, ranks: NDArray[np.int64]) -> I32:
    """Starts from `placement`, so that few experts have to move."""
    replicas = _count_replicas(load, len(placement), max_replicas=ranks[-1] + 1)
    placement, missing, spare = placement.copy(), replicas.copy(), []
    for index, expert in enumerate(placement.tolist()):
        if missing[expert]:
            missing[expert] -= 1
        else:
            spare.append(index)
    placement[spare] = np.arange(len(load)).repeat(missing)

    for _ in placement:
        shares = (load / replicas)[placement]
        totals = np.bincount(ranks, shares)
        own = np.flatnonzero(ranks == totals.argmax())
        # What the busier of the two ranks would have, for each swap with the busiest.
        shifted = shares[own, None] - shares
        peaks = np.maximum(totals.max() - shifted, totals[ranks] + shifted)
        if peaks.min() >= totals.max() * (1 - _MIN_SWAP_GAIN):
            break
        row, other = np.unravel_index(peaks.argmin(), peaks.shape)
        placement[[own[row], other]] = placement[[other, own[row]]]
    return placement


def _count_replicas(load: Load, physical: int, max_replicas: int) -> NDArray[np.int64]:
    """Each redundant expert replicates the one whose replicas are the busiest so far."""
    replicas = np.ones(len(load), np.int64)
    for _ in range(physical - len(load)):
        replicas[np.where(replicas < max_replicas, load / replicas, -1).argmax()] += 1
    return replicas
