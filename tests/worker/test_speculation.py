"""The n-gram drafter, and `--speculate auto` on a simulated clock."""

import random
from types import SimpleNamespace

import pytest

from onward_worker.tasks.generate.speculation.drafters import NgramDrafter
from onward_worker.tasks.generate.speculation.drafts import AcceptanceRate, Chain, TokenHistory
from onward_worker.tasks.generate.speculation.planner import AutoPlanner, StepCosts


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        pytest.param([1, 2, 3, 4, 9, 2, 7, 1, 2], [3, 4, 9], id="the longest phrase wins"),
        pytest.param([5, 6, 5, 7, 5], [7, 5, 7], id="the latest of equals"),
        pytest.param([1, 2, 3], [], id="no repeat, and never another slot's"),
        pytest.param([1, 8, 256, 0, 1], [8, 256, 0], id="bytes that only look alike"),
    ],
)
def test_the_ngram_drafter(tokens, expected):
    history = TokenHistory(SimpleNamespace(max_num_seqs=2, max_model_len=16))
    history.tokens[0], history.tokens[1, : len(tokens)] = 3, tokens
    chain = Chain(0, slot=1, position=len(tokens) - 1, room=3)
    for _ in range(3):
        NgramDrafter(history).extend(None, [chain])
    assert [token for token, _ in chain.drafts] == expected


def step_seconds(rows):
    return 1 + 0.06 * (rows - 1)


class Simulation:
    """Also the drafter, which costs `price` steps a draft and has none for `barren` slots."""

    def __init__(self, price, barren=()):
        self.price, self.barren, self.rate = price, barren, AcceptanceRate(0.8)
        self.discount_past, self.random = self.rate.discount_past, random.Random(0)
        costs = StepCosts({rows: step_seconds(rows) for rows in (1, 16)}, 0.0, 0.0)
        self.planner = AutoPlanner([self], costs)

    def acceptance(self, chain):
        return 0 if chain.slot in self.barren else self.rate.value

    def seconds(self, chains):
        return self.price * step_seconds(len(chains))

    def prefill_seconds(self, chains):
        return 0

    def step(self, slots, acceptance):
        if not self.planner.may_draft(len(slots)):
            self.planner.skip(len(slots))
            return step_seconds(len(slots)), [0] * len(slots)
        chains, drafting = [Chain(i, slot, 100, 15) for i, slot in enumerate(slots)], 0
        for depth in range(15):
            growing = [chain for chain in chains if len(chain.drafts) == depth]
            for _, group in list(self.planner.assign(growing, chains)) if growing else []:
                drafting += self.seconds(group)
                for chain in (chain for chain in group if chain.slot not in self.barren):
                    chain.drafts.append((True, (self.rate,)))
                    chain.survival *= self.rate.value
        verifying = step_seconds(sum(1 + len(chain.drafts) for chain in chains))
        accepted = [c.accept([self.random.random() < acceptance for _ in c.drafts]) for c in chains]
        self.planner.observe(chains, accepted, drafting + verifying, verifying)
        return drafting + verifying, accepted

    def speedup(self, sequences, acceptance, tokens=1000):
        """Over no speculation, for a batch that is done when its last sequence is."""
        left, seconds = dict.fromkeys(range(sequences), tokens), 0
        while left:
            taken, accepted = self.step(list(left), acceptance)
            seconds += taken
            left = {
                slot: n - 1 - a
                for (slot, n), a in zip(left.items(), accepted, strict=True)
                if n > 1 + a
            }
        return tokens * step_seconds(sequences) / seconds


@pytest.mark.parametrize("sequences", [1, 2, 4, 16, 64])
@pytest.mark.parametrize("price", [0, 0.45, 1])
def test_auto_never_loses_three_percent(sequences, price):
    for acceptance in (0, 0.3, 0.6, 0.8):
        for barren in ((), (0,)):
            assert Simulation(price, barren).speedup(sequences, acceptance) > 0.97


@pytest.mark.parametrize(("sequences", "price", "least"), [(1, 0.45, 1.25), (1, 0, 3), (4, 0, 2)])
def test_auto_gains_when_drafts_are_good(sequences, price, least):
    assert Simulation(price).speedup(sequences, acceptance=0.88) > least


def test_auto_drafts_again_after_a_bad_spell():
    simulation = Simulation(price=0.45)
    simulation.speedup(1, acceptance=0.2)
    simulation.speedup(1, acceptance=0.88, tokens=500)
    assert simulation.speedup(1, acceptance=0.88) > 1.2
