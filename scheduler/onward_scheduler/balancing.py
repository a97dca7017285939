"""Places each layer's experts so that no rank has much more to do than the others (EPLB).

A layer takes as long as its busiest rank. Copies of an expert share its tokens evenly.
"""

import math

import numpy as np
from numpy.typing import NDArray

from onward_protocol.arrays import I32, I32Matrix
from onward_protocol.parallel import Rank

Load = NDArray[np.float64]

_MEMORY = 0.97
"""What remains of the earlier load at each collection: about the last thousand steps count."""
_LEAST_GAIN = 0.02
"""Of the busiest rank's load. Less is not worth reading experts for."""
_DEVIATIONS = 4
"""Nor is a gain that chance could explain."""
_LEAST_SWAP_GAIN = 0.002


class Balancer:
    def __init__(self, layout: Rank, layers: int, places: int) -> None:
        experts = places - layout.redundant_experts
        self._placements = np.tile(layout.first_placement(experts), (layers, 1))
        self._load = np.zeros((layers, experts))
        self._holders = np.arange(layout.size).repeat(np.diff(layout.place_bounds(places)))
        self._next_layer = 0

    def observe(self, by_place: I32Matrix) -> I32Matrix:
        """Takes in a collected load, and returns it by expert."""
        by_expert = np.zeros(self._load.shape, np.int32)
        np.add.at(by_expert, (np.arange(len(by_place))[:, None], self._placements), by_place)
        self._load = _MEMORY * self._load + by_expert
        return by_expert

    def propose(self) -> tuple[int, I32] | None:
        """A layer and a better placement. Layers take turns, and each call plans at most one."""
        for layer in np.roll(range(len(self._load)), -self._next_layer).tolist():
            load, placement = self._load[layer], self._placements[layer]
            now = rank_loads(load, placement, self._holders)
            goal = now.max() - max(_LEAST_GAIN * now.max(), _DEVIATIONS * math.sqrt(now.max()))
            if now.mean() < goal:
                self._next_layer = layer + 1
                better = improve(load, placement, self._holders)
                gains = rank_loads(load, better, self._holders).max() < goal
                return (layer, better) if gains else None
        return None

    def adopt(self, layer: int, placement: I32) -> int:
        """Returns how many places have changed."""
        moves = int(np.count_nonzero(self._placements[layer] != placement))
        self._placements[layer] = placement
        return moves


def rank_loads(load: Load, placement: I32, holders: NDArray[np.int64]) -> Load:
    """`holders` names each place's rank."""
    return np.bincount(holders, (load / np.bincount(placement))[placement]).astype(float)


def improve(load: Load, placement: I32, holders: NDArray[np.int64]) -> I32:
    """Starts from `placement`, so that few experts have to move."""
    copies = _count_copies(load, len(placement), most=holders[-1] + 1)
    placement, missing, spare = placement.copy(), copies.copy(), []
    for place, expert in enumerate(placement.tolist()):
        if missing[expert]:
            missing[expert] -= 1
        else:
            spare.append(place)
    placement[spare] = np.arange(len(load)).repeat(missing)

    for _ in placement:
        shares = (load / copies)[placement]
        totals = np.bincount(holders, shares)
        own = np.flatnonzero(holders == totals.argmax())
        # What the busier of the two ranks would have, for each swap with the busiest.
        shifted = shares[own, None] - shares
        peaks = np.maximum(totals.max() - shifted, totals[holders] + shifted)
        if peaks.min() >= totals.max() * (1 - _LEAST_SWAP_GAIN):
            break
        row, other = np.unravel_index(peaks.argmin(), peaks.shape)
        placement[[own[row], other]] = placement[[other, own[row]]]
    return placement


def _count_copies(load: Load, places: int, most: int) -> NDArray[np.int64]:
    """Each redundant place goes to the expert whose copies are the busiest so far."""
    copies = np.ones(len(load), np.int64)
    for _ in range(places - len(load)):
        copies[np.where(copies < most, load / copies, -1).argmax()] += 1
    return copies
