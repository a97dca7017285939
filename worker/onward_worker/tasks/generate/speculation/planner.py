"""Decides, token by token, which drafts are worth their time."""

import bisect
import dataclasses
import time
from collections.abc import Iterator

import numpy as np
import torch

from onward_protocol.hub import disk_cache
from onward_worker.runner import dummy_batches
from onward_worker.tasks.generate.runner import TextRunner
from onward_worker.tasks.generate.speculation.drafts import Chain, Drafter

_COST_LEARNING_RATE = 0.05
_LARGEST_SURPRISE = 0.3
"""Of a prediction. More is usually another program taking the core."""
_KEYS_UNIT = 2000

_ALLOWANCE = 0.01
"""The share of decoding time that drafts may lose."""
_STARTING_STEPS, _MAX_STEPS = 10, 100
"""The balance at the start and at most, in steps of one row."""
_BUDGET_LEARNING_RATE, _FORGETTING_RATE = 0.02, 0.002

_PROBE_SHARE = 0.01
"""Of the time, spent on drafts that do not seem to pay, in case that has changed."""
_TOKENS_PER_PREFILL = 64
"""A draft model's prefill is expected to serve this many."""

Assignment = tuple[Drafter, list[Chain]]


class StepCosts:
    """How long a runner's steps take: timed at the start, then corrected by every step.

    It is piecewise linear in a step's rows, plus a term for the keys that it reads.
    """

    def __init__(self, seconds: dict[int, float], stall: float, draft_key_share: float) -> None:
        self._rows, self._seconds = list(seconds), list(seconds.values())
        self._key_seconds = 0.0
        self.stall = stall
        """How long the device idles when a step is launched only after the last has ended."""
        self.draft_key_share = draft_key_share
        """How much of its sequence's keys a draft row has to fetch again."""

    @classmethod
    def measure(cls, runner: TextRunner) -> "StepCosts":
        limits, on_device = runner.limits, runner.overlaps
        sizes = (1, 16, 128, 512) if on_device else (1, 4, 8, 16, 32)
        most = min(limits.max_num_batched_tokens, limits.max_logit_rows, limits.max_model_len)
        counts = sorted({min(size, most) for size in sizes})
        timings = dict(zip(counts, _timings(runner, counts), strict=True))
        seconds = {rows: whole for rows, (whole, _) in timings.items()}
        return cls(seconds, timings[1][1], 1.0) if on_device else cls(seconds, 0.0, 0.25)

    def keys(self, position: int, drafts: int) -> float:
        return position * (1 + self.draft_key_share * drafts)

    def predict(self, rows: int, keys: float = 0.0) -> float:
        low, high, share = self._between(rows)
        # More rows never take less time, whatever noise suggests.
        rise = max(self._seconds[high] - self._seconds[low], 0.0)
        return self._seconds[low] + share * rise + self._key_seconds * keys / _KEYS_UNIT

    def learn(self, rows: int, keys: float, seconds: float) -> None:
        predicted = self.predict(rows, keys)
        bound = _LARGEST_SURPRISE * predicted
        error = min(max(seconds - predicted, -bound), bound)
        (low, high, share), load = self._between(rows), keys / _KEYS_UNIT
        share = min(share, 1.0)
        step = _COST_LEARNING_RATE * error / ((1 - share) ** 2 + share**2 + load**2)
        self._seconds[low] += step * (1 - share)
        self._seconds[high] += step * share
        self._key_seconds = max(self._key_seconds + step * load, 0.0)

    def _between(self, rows: int) -> tuple[int, int, float]:
        high = min(bisect.bisect_right(self._rows, rows), len(self._rows) - 1)
        low = max(high - 1, 0)
        return low, high, (rows - self._rows[low]) / max(self._rows[high] - self._rows[low], 1)


def _timings(runner: TextRunner, counts: list[int]) -> list[list[float]]:
    """`_time` for each count of rows. Cached weights keep theirs, which the steps then correct."""
    weights, is_recorded = runner.step.model.weights.cache_key, bool(runner.executor.recording)
    key = disk_cache.key_of(weights, counts, torch.get_num_threads(), is_recorded)
    timings = (disk_cache.recall(key) if weights else None) or []
    if not runner.ranks.least(len(timings)):  # A step needs every rank.
        timings = [min(_time(runner, rows) for _ in range(3)) for rows in counts]
        if weights:
            disk_cache.remember(key, timings)
    agreed: list[list[float]] = runner.ranks.least(np.ravel(timings)).reshape(-1, 2).tolist()
    return agreed


def _time(runner: TextRunner, rows: int) -> tuple[float, float]:
    """Of a whole step, and of the host's part. An accelerator verifies in decode rows."""
    sequences = min(rows, runner.limits.max_num_seqs) if runner.overlaps else 1
    lens = [(rows + index) // sequences for index in range(sequences)]
    batch = dummy_batches.batch(lens, [0] * sequences, lens, runner.limits.block_size)
    group = dummy_batches.idle_sampling(sequences, rows)  # Or whole rows of logits would come back.
    # Equal tokens would all choose the same experts.
    tokens = np.linspace(0, runner.limits.vocab_size, rows, endpoint=False, dtype=np.int32)
    batch = dataclasses.replace(batch, token_ids=tokens, sampling=group)
    started = time.perf_counter()
    launched = runner.launch(batch)
    queued = time.perf_counter()
    launched.wait()
    return time.perf_counter() - started, queued - started


class DraftBudget:
    """The time that drafts have really saved at one level of load, and so may lose again."""

    def __init__(self, sequences: int, step_seconds: float) -> None:
        """The starting balance is shared out, since all the sequences bear a loss."""
        self.balance: float = _STARTING_STEPS * step_seconds / sequences**0.5
        self._ceiling = _MAX_STEPS * step_seconds
        self.speedup = 1.0
        self.useful_share = self._expected_share = min(1.0, 4 / sequences)
        """The share of accepted drafts that spare the batch a step. A step is spared only when
        every sequence is ahead."""

    def record(self, earned: float, spent: float, accepted: int, spared: int) -> None:
        """`spared` counts the accepted drafts that were part of a spared step."""
        self.balance = min(self.balance + earned - spent, self._ceiling)
        self.speedup += _BUDGET_LEARNING_RATE * (earned / spent - self.speedup)
        self.speedup = max(self.speedup, 1.0)
        surprise = (spared - self.useful_share * accepted) / max(accepted, spared, 1)
        self.useful_share = min(self.useful_share + 2 * _BUDGET_LEARNING_RATE * surprise, 1.0)

    def earn(self, seconds: float) -> None:
        """A decode step has run, with or without drafts."""
        self.balance += _ALLOWANCE * seconds
        self.useful_share += _FORGETTING_RATE * max(self._expected_share - self.useful_share, 0.0)


class DraftPlanner:
    """For `--speculate N`: fills every chain, by the likeliest drafter, and learns nothing."""

    def __init__(self, drafters: list[Drafter]) -> None:
        self._drafters = drafters

    def may_draft(self, sequences: int) -> bool:
        return True

    def assign(self, growing: list[Chain], chains: list[Chain]) -> Iterator[Assignment]:
        """Who adds one more draft to which of the `growing` chains."""
        best = [max(self._drafters, key=lambda d: d.acceptance(chain)) for chain in growing]
        for drafter in self._drafters:
            yield drafter, [chain for chain, d in zip(growing, best, strict=True) if d is drafter]

    def observe(
        self, chains: list[Chain], accepted: list[int], seconds: float, verifying: float
    ) -> None:
        """A step took `seconds`, of which the target model took `verifying`."""

    def skip(self, sequences: int) -> None:
        """A decode step has run without asking for drafts."""

    def admit(self, slot: int) -> None:
        """The slot has a new sequence."""


class AutoPlanner(DraftPlanner):
    """For `--speculate auto`: a draft is made when it is expected to save more time than it takes.

    Estimates can be wrong, so while a load's budget is overdrawn, nothing is drafted at that load.
    """

    def __init__(self, drafters: list[Drafter], costs: StepCosts) -> None:
        super().__init__(drafters)
        self._costs = costs
        self._budgets: dict[int, DraftBudget] = {}
        self._leads: dict[int, int] = {}
        """By slot: accepted drafts that have not yet spared a step."""
        self._probe_seconds = 0.0

    def may_draft(self, sequences: int) -> bool:
        return self._budget(sequences).balance > 0

    def assign(self, growing: list[Chain], chains: list[Chain]) -> Iterator[Assignment]:
        budget, (rows, keys) = self._budget(len(chains)), self._shape(chains)
        more_keys = keys + self._costs.draft_key_share * sum(chain.position for chain in growing)
        longer = self._costs.predict(rows + len(growing), more_keys)
        row_cost = (longer - self._costs.predict(rows, keys)) / len(growing)
        own, shared = self._plain_seconds(chains)
        token_worth = (own + shared / len(chains) * budget.useful_share) / budget.speedup

        prices = [self._price(d, growing, budget) / len(growing) for d in self._drafters]
        groups: list[list[Chain]] = [[] for _ in self._drafters]
        gains = [0.0] * len(groups)
        for chain in growing:
            worth = chain.survival * token_worth
            values = [worth * drafter.acceptance(chain) - row_cost for drafter in self._drafters]
            best = max(range(len(values)), key=lambda i: values[i] - prices[i])
            if values[best] > prices[best]:
                groups[best].append(chain)
                gains[best] += values[best]
        for drafter, group, gain in zip(self._drafters, groups, gains, strict=True):
            if group and gain > self._price(drafter, group, budget):
                yield drafter, group
        if rows == len(chains) and not any(groups):
            yield from self._probe(growing[0], row_cost)

    def observe(
        self, chains: list[Chain], accepted: list[int], seconds: float, verifying: float
    ) -> None:
        leads = [self._leads.get(c.slot, 0) + n for c, n in zip(chains, accepted, strict=True)]
        spared = min(leads)
        self._leads = {c.slot: lead - spared for c, lead in zip(chains, leads, strict=True)}

        (rows, keys), (own, shared) = self._shape(chains), self._plain_seconds(chains)
        earned = own * (len(chains) + sum(accepted)) + shared * (1 + spared)
        # As a share of the measured step, which cancels drift in the machine's speed.
        earned *= verifying / self._costs.predict(rows, keys)
        spent = seconds + self._costs.stall  # On a GPU it had to wait for the last step's tokens.
        self._budget(len(chains)).record(earned, spent, sum(accepted), spared * len(chains))
        self._costs.learn(rows, keys, verifying)
        self.skip(len(chains))

    def skip(self, sequences: int) -> None:
        seconds = self._costs.predict(sequences)
        self._budget(sequences).earn(seconds)
        self._probe_seconds += _PROBE_SHARE * seconds

    def admit(self, slot: int) -> None:
        self._leads.pop(slot, None)

    def _budget(self, sequences: int) -> DraftBudget:
        """One for each doubling of the number of sequences."""
        level = 1 << (sequences - 1).bit_length()
        if level not in self._budgets:
            self._budgets[level] = DraftBudget(level, self._costs.predict(1))
        return self._budgets[level]

    def _shape(self, chains: list[Chain]) -> tuple[int, float]:
        rows = sum(1 + len(chain.drafts) for chain in chains)
        return rows, sum(self._costs.keys(chain.position, len(chain.drafts)) for chain in chains)

    def _plain_seconds(self, chains: list[Chain]) -> tuple[float, float]:
        """A step without drafts: each sequence's own part, and the part that they share."""
        whole = self._costs.predict(len(chains), sum(chain.position for chain in chains))
        shared = min(self._costs.predict(1), whole)
        return (whole - shared) / len(chains), shared

    def _price(self, drafter: Drafter, chains: list[Chain], budget: DraftBudget) -> float:
        prefill = drafter.prefill_seconds(chains)
        if prefill > budget.balance:
            return float("inf")
        return drafter.seconds(chains) + prefill / _TOKENS_PER_PREFILL

    def _probe(self, chain: Chain, row_cost: float) -> Iterator[Assignment]:
        drafter = max(self._drafters, key=lambda drafter: drafter.seconds([chain]))
        cost = drafter.seconds([chain]) + drafter.prefill_seconds([chain]) + row_cost
        if cost < self._probe_seconds:
            self._probe_seconds = 0.0
            drafter.discount_past()
            yield drafter, [chain]
