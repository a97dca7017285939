"""Fills the expert group: collects the experts' load, and moves them, one layer at a time."""

from collections import deque
from dataclasses import replace

import numpy as np

from onward_protocol.arrays import I32Matrix
from onward_protocol.experts import NO_LAYER, ExpertInput, ExpertLoad
from onward_protocol.forward import ForwardOutput
from onward_protocol.parallel import Rank
from onward_scheduler.balancing import Balancer

_STEPS_PER_COLLECTION = 32


class ExpertKeeper:
    """Each `next_group` is owed one call of `complete`, in order."""

    def __init__(self, layout: Rank) -> None:
        self.uncollected_steps = 0
        self._layout = layout
        self._balancer: Balancer | None = None
        """The first load shows how many layers and places there are."""
        self._move: ExpertInput | None = None
        """What the next step should do towards it."""
        self._in_flight: deque[ExpertInput | None] = deque()

    def next_group(self, *, collect: bool) -> ExpertInput | None:
        group = self._move
        self.uncollected_steps += 1
        if group and group.layer_to_activate != NO_LAYER:
            # A place's load must be taken before the place means another expert.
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
        if group is None or (by_place := output.expert_load) is None:
            return None
        if not self._layout.expert_parallel:
            return ExpertLoad(by_place)
        starts = self._layout.place_bounds(by_place.shape[1])[:-1]
        by_rank = np.add.reduceat(by_place, starts, axis=1, dtype=np.int32)
        if not self._layout.balances_experts:
            return ExpertLoad(by_place, by_rank)
        by_expert, moves = self._balance(group, by_place)
        return ExpertLoad(by_expert, by_rank, moves)

    def _balance(self, done: ExpertInput, by_place: I32Matrix) -> tuple[I32Matrix, int]:
        """Returns the load by expert, and how many places the step has changed."""
        balancer = self._balancer = self._balancer or Balancer(self._layout, *by_place.shape)
        by_expert, moves = balancer.observe(by_place), 0
        if done.layer_to_activate != NO_LAYER and done.placement is not None:
            moves = balancer.adopt(done.layer_to_activate, done.placement)
        moving = any(group and group.placement is not None for group in self._in_flight)
        if not (moving or self._move) and (proposal := balancer.propose()):
            layer, placement = proposal
            self._move = ExpertInput(False, layer_to_preload=layer, placement=placement)
        return by_expert, moves
