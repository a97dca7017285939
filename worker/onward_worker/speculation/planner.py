"""Decides, token by token, which drafts are worth their time."""

from collections.abc import Iterator

from onward_worker.runner.text import TextRunner
from onward_worker.speculation.chains import Chain
from onward_worker.speculation.costs import StepCosts, keys_read
from onward_worker.speculation.drafters import Drafter

Assignment = tuple[Drafter, list[Chain]]

_ALLOWANCE = 0.015
"""The share of decoding time that drafts may lose."""
_STARTING_STEPS, _MOST_STEPS = 10, 100
"""The balance at the start and at most, in plain steps."""
_PROBE_SHARE = 0.005
"""Of the time, spent on drafts that do not seem to pay, in case that has changed."""
_PREPARED_TOKENS = 64
"""A drafter's preparation is expected to serve this many."""


class FixedPlanner:
    """Every chain is filled, by the drafter with the best chance."""

    def __init__(self, drafters: list[Drafter]) -> None:
        self._drafters = drafters

    def may_draft(self) -> bool:
        return True

    def assign(self, growing: list[Chain], chains: list[Chain]) -> Iterator[Assignment]:
        best = [max(self._drafters, key=lambda d: d.chance(chain)) for chain in growing]
        for drafter in self._drafters:
            yield drafter, [chain for chain, d in zip(growing, best, strict=True) if d is drafter]

    def review(self, chains: list[Chain], tokens: int, seconds: float, validating: float) -> None:
        """It learns nothing."""

    def earn(self, sequences: int) -> None:
        """It keeps no account."""


class AutoPlanner:
    """A draft is made when the time that it is expected to save exceeds the time that it takes.

    Estimates can be wrong, so an account is kept of the time really saved. It earns a small
    allowance, and while it is overdrawn nothing is drafted: that bounds the loss at any load.
    """

    def __init__(self, drafters: list[Drafter], target: TextRunner) -> None:
        self._drafters, self._costs = drafters, StepCosts(target)
        self._balance = _STARTING_STEPS * self._costs.predict(1)
        self._probe_savings = 0.0
        self._speedup = 1.0

    def may_draft(self) -> bool:
        return self._balance > 0

    def assign(self, growing: list[Chain], chains: list[Chain]) -> Iterator[Assignment]:
        """Who adds one more draft to which of the `growing` chains."""
        rows, keys = _shape(chains)
        so_far = self._costs.predict(rows, keys)
        token_worth = self._plain_seconds(chains) / len(chains) / self._speedup
        more_keys = keys + sum(keys_read(c.position, 1) - c.position for c in growing)
        row_cost = (self._costs.predict(rows + len(growing), more_keys) - so_far) / len(growing)

        prices = [self._price(drafter, growing) / len(growing) for drafter in self._drafters]
        groups: list[list[Chain]] = [[] for _ in self._drafters]
        gains = [0.0] * len(groups)
        for chain in growing:
            worth = chain.survival * token_worth
            values = [worth * drafter.chance(chain) - row_cost for drafter in self._drafters]
            best = max(range(len(values)), key=lambda i: values[i] - prices[i])
            if values[best] > prices[best]:
                groups[best].append(chain)
                gains[best] += values[best]
        for drafter, group, gain in zip(self._drafters, groups, gains, strict=True):
            if group and gain > self._price(drafter, group):
                yield drafter, group
        if rows == len(chains) and not any(groups):
            yield from self._probe(growing[0], row_cost)

    def review(self, chains: list[Chain], tokens: int, seconds: float, validating: float) -> None:
        """A step gave `tokens` in `seconds`, of which the target model took `validating`."""
        rows, keys = _shape(chains)
        plain = self._plain_seconds(chains)
        # As a share of the measured step, which cancels drift in the machine's speed.
        without_drafts = validating * plain / self._costs.predict(rows, keys)
        earned, spent = without_drafts * tokens / len(chains), seconds + self._costs.stall
        self._balance = min(self._balance + earned - spent, _MOST_STEPS * plain)
        self._speedup = max(self._speedup + 0.02 * (earned - self._speedup * spent) / spent, 1.0)
        self._costs.learn(rows, keys, validating)
        self.earn(len(chains))

    def earn(self, sequences: int) -> None:
        """A decode step has run, with or without drafts."""
        seconds = self._costs.predict(sequences)
        self._balance += _ALLOWANCE * seconds
        self._probe_savings += _PROBE_SHARE * seconds

    def _plain_seconds(self, chains: list[Chain]) -> float:
        return self._costs.predict(len(chains), sum(chain.position for chain in chains))

    def _price(self, drafter: Drafter, chains: list[Chain]) -> float:
        preparation = drafter.preparation(chains)
        if preparation > self._balance:
            return float("inf")
        return drafter.seconds(chains) + preparation / _PREPARED_TOKENS

    def _probe(self, chain: Chain, row_cost: float) -> Iterator[Assignment]:
        drafter = max(self._drafters, key=lambda drafter: drafter.seconds([chain]))
        cost = drafter.seconds([chain]) + drafter.preparation([chain]) + row_cost
        if cost < self._probe_savings:
            self._probe_savings = 0.0
            yield drafter, [chain]


def _shape(chains: list[Chain]) -> tuple[int, float]:
    rows = sum(1 + len(chain.drafts) for chain in chains)
    return rows, sum(keys_read(chain.position, len(chain.drafts)) for chain in chains)
