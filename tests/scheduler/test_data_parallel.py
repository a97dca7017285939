"""Data ranks that step together, and the balancing of their experts, with no sockets."""

from collections import deque
from dataclasses import replace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from onward_protocol.experts import NO_LAYER, ExpertLoad
from onward_protocol.limits import BatchingLimits
from onward_protocol.parallel import Rank
from onward_scheduler.dp_scheduler import DPScheduler
from onward_scheduler.eplb import PlacementPlanner, improve, rank_loads
from tests.scheduler.fake_worker import FakeWorker, Inbox, generate, limits, logits, undisturbed

LAYOUT = Rank(data_size=2, expert_parallel=True, balances_experts=True, redundant_experts=2)
LIKING = np.array([[2, 2, 90, 30, 2, 2], [0] * 6, [2, 2, 2, 20, 20, 20]])
"""By layer and expert: the choices that each token makes."""


class FakeExperts:
    """Takes three steps to preload a layer."""

    def __init__(self):
        self.placements = np.tile(LAYOUT.first_placement(6), (3, 1))
        self.load, self.preloads = np.zeros(self.placements.shape, np.int32), []

    def run(self, batch, output):
        tokens = batch.parallel.token_counts.sum()
        for load, liking, placement in zip(self.load, LIKING, self.placements, strict=True):
            shares, rest = np.divmod(tokens * liking, np.bincount(placement))
            load += shares[placement]
            load[np.unique(placement, return_index=True)[1]] += rest
        if (group := batch.experts) and group.collect_load:
            output, self.load = replace(output, expert_load=self.load), 0 * self.load
        if group and group.layer_to_preload != NO_LAYER:
            self.preloads.append((group.layer_to_preload, group.placement.tolist()))
        if group and (layer := group.layer_to_activate) != NO_LAYER:
            assert len(self.preloads) >= 3
            assert all(move == (layer, group.placement.tolist()) for move in self.preloads)
            self.placements[layer], self.preloads = group.placement, []
        return replace(output, preloaded=len(self.preloads) >= 3)


def test_ranks_step_together_while_their_experts_are_balanced():
    info = limits(has_experts=True, max_num_batched_tokens=8)
    scheduler, workers = DPScheduler(info, LAYOUT), [FakeWorker(info), FakeWorker(info)]
    experts, inbox, queue, loads, counts = FakeExperts(), Inbox(), deque(), [], []
    requests = [generate(0, [1, 2] * 9, 150), logits(1, [2, 1] * 9, 3), generate(2, [1], 20)]
    for request, rank in zip(requests, (1, 0, 0), strict=True):
        assert not scheduler.submit(replace(request, data_rank=rank))
    assert "data rank 2" in scheduler.submit(replace(requests[0], data_rank=2))[0].reason
    assert scheduler.stats().waiting == 3
    while True:
        while len(queue) < BatchingLimits().batches_in_flight and (batches := scheduler.schedule()):
            queue.append(batches)
        if not queue:
            break
        batches = queue.popleft()
        counts.append([len(batch.token_ids) for batch in batches])
        assert all(batch.parallel.token_counts.tolist() == counts[-1] for batch in batches)
        assert batches[0].experts is batches[1].experts
        first, second = (worker.run(batch) for worker, batch in zip(workers, batches, strict=True))
        inbox.take(reports := scheduler.complete([experts.run(batches[0], first), second]))
        loads += [report for report in reports if isinstance(report, ExpertLoad)]

    assert [inbox.outcome(request) for request in requests] == list(map(undisturbed, requests))
    assert [0, 1] in counts
    assert scheduler.stats().steps == len(counts)
    np.testing.assert_array_equal(sum(load.tokens for load in loads), np.sum(counts) * LIKING)
    first, last = (load.rank_tokens[::2] for load in (loads[0], loads[-2]))
    assert (first.max(1) / first.sum(1) > 0.6).all()
    assert (last.max(1) / last.sum(1) < 0.53).all()
    assert sum(bool(load.moves) for load in loads) == 2


@given(st.integers(2, 6), st.integers(6, 40), st.integers(0, 6), st.integers(0, 99))
def test_a_plan_has_every_expert_and_is_close_to_even(ranks, experts, redundant, seed):
    layout = Rank(tensor_size=ranks, redundant_experts=redundant)
    load, old = (
        np.random.default_rng(seed).exponential(size=experts),
        layout.first_placement(experts),
    )
    holders = np.arange(ranks).repeat(np.diff(layout.expert_bounds(len(old))))
    new = improve(load, old, holders)
    assert len(new) == len(old)
    assert set(new) == set(range(experts))
    totals = rank_loads(load, new, holders)
    assert totals.max() <= totals.mean() + (load / np.bincount(new)).max()
    np.testing.assert_array_equal(improve(load, new, holders), new)


def test_chance_moves_nothing():
    planner, rng = PlacementPlanner(Rank(tensor_size=4), 20, 32), np.random.default_rng(0)
    for _ in range(200):
        planner.observe(rng.poisson(8, (20, 32)).astype(np.int32))
        assert planner.propose() is None
