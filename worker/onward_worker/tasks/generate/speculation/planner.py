"""Decides, token by token, which drafts are worth their time."""

from collections.abc import Iterator

from onward_worker.tasks.generate.speculation.account import Account
from onward_worker.tasks.generate.speculation.chains import Chain
from onward_worker.tasks.generate.speculation.costs import StepCosts
from onward_worker.tasks.generate.speculation.drafters.base import Drafter

Assignment = tuple[Drafter, list[Chain]]

_PROBE_SHARE = 0.01
"""Of the time, spent on drafts that do not seem to pay, in case that has changed."""
_PREPARED_TOKENS = 64
"""A drafter's preparation is expected to serve this many."""


class Planner:
    """Fills every chain, by the drafter with the best chance, and learns nothing."""

    def __init__(self, drafters: list[Drafter]) -> None:
        self._drafters = drafters

    def may_draft(self, sequences: int) -> bool:
        return True

    def assign(self, growing: list[Chain], chains: list[Chain]) -> Iterator[Assignment]:
        """Who adds one more draft to which of the `growing` chains."""
        best = [max(self._drafters, key=lambda d: d.chance(chain)) for chain in growing]
        for drafter in self._drafters:
            yield drafter, [chain for chain, d in zip(growing, best, strict=True) if d is drafter]

    def review(
        self, chains: list[Chain], accepted: list[int], seconds: float, validating: float
    ) -> None:
        """A step took `seconds`, of which the target model took `validating`."""

    def skip(self, sequences: int) -> None:
        """A decode step has run without asking for drafts."""

    def admit(self, slot: int) -> None:
        """The slot has a new sequence."""


class AutoPlanner(Planner):
    """A draft is made when the time that it is expected to save exceeds the time that it takes.

    Estimates can be wrong, so while a load's account is overdrawn, nothing is drafted at that load.
    """

    def __init__(self, drafters: list[Drafter], costs: StepCosts) -> None:
        super().__init__(drafters)
        self._costs = costs
        self._accounts: dict[int, Account] = {}
        self._leads: dict[int, int] = {}
        """By slot: accepted drafts that have not yet spared a step."""
        self._probe_savings = 0.0

    def may_draft(self, sequences: int) -> bool:
        return self._account(sequences).balance > 0

    def assign(self, growing: list[Chain], chains: list[Chain]) -> Iterator[Assignment]:
        account, (rows, keys) = self._account(len(chains)), self._shape(chains)
        more_keys = keys + self._costs.draft_key_share * sum(chain.position for chain in growing)
        longer = self._costs.predict(rows + len(growing), more_keys)
        row_cost = (longer - self._costs.predict(rows, keys)) / len(growing)
        own, shared = self._plain_seconds(chains)
        token_worth = (own + shared / len(chains) * account.evenness) / account.speedup

        prices = [self._price(d, growing, account) / len(growing) for d in self._drafters]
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
            if group and gain > self._price(drafter, group, account):
                yield drafter, group
        if rows == len(chains) and not any(groups):
            yield from self._probe(growing[0], row_cost)

    def review(
        self, chains: list[Chain], accepted: list[int], seconds: float, validating: float
    ) -> None:
        leads = [self._leads.get(c.slot, 0) + n for c, n in zip(chains, accepted, strict=True)]
        spared = min(leads)
        self._leads = {c.slot: lead - spared for c, lead in zip(chains, leads, strict=True)}

        (rows, keys), (own, shared) = self._shape(chains), self._plain_seconds(chains)
        earned = own * (len(chains) + sum(accepted)) + shared * (1 + spared)
        # As a share of the measured step, which cancels drift in the machine's speed.
        earned *= validating / self._costs.predict(rows, keys)
        spent = seconds + self._costs.stall
        self._account(len(chains)).book(earned, spent, sum(accepted), spared * len(chains))
        self._costs.learn(rows, keys, validating)
        self.skip(len(chains))

    def skip(self, sequences: int) -> None:
        seconds = self._costs.predict(sequences)
        self._account(sequences).earn(seconds)
        self._probe_savings += _PROBE_SHARE * seconds

    def admit(self, slot: int) -> None:
        self._leads.pop(slot, None)

    def _account(self, sequences: int) -> Account:
        """One for each doubling of the load."""
        level = 1 << (sequences - 1).bit_length()
        if level not in self._accounts:
            self._accounts[level] = Account(level, self._costs.predict(1))
        return self._accounts[level]

    def _shape(self, chains: list[Chain]) -> tuple[int, float]:
        rows = sum(1 + len(chain.drafts) for chain in chains)
        return rows, sum(self._costs.keys(chain.position, len(chain.drafts)) for chain in chains)

    def _plain_seconds(self, chains: list[Chain]) -> tuple[float, float]:
        """A step without drafts: each sequence's own part, and the part that they share."""
        whole = self._costs.predict(len(chains), sum(chain.position for chain in chains))
        shared = min(self._costs.predict(1), whole)
        return (whole - shared) / len(chains), shared

    def _price(self, drafter: Drafter, chains: list[Chain], account: Account) -> float:
        preparation = drafter.preparation(chains)
        if preparation > account.balance:
            return float("inf")
        return drafter.seconds(chains) + preparation / _PREPARED_TOKENS

    def _probe(self, chain: Chain, row_cost: float) -> Iterator[Assignment]:
        drafter = max(self._drafters, key=lambda drafter: drafter.seconds([chain]))
        cost = drafter.seconds([chain]) + drafter.preparation([chain]) + row_cost
        if cost < self._probe_savings:
            self._probe_savings = 0.0
            drafter.doubt()
            yield drafter, [chain]
