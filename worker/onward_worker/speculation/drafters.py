"""Sources of draft tokens."""

import bisect
import math
import time
from abc import ABC, abstractmethod

from onward_protocol.forward import ForwardInput
from onward_worker.runner.base import Launched
from onward_worker.runner.text import TextRunner
from onward_worker.speculation.chains import Chain, Span, chunks
from onward_worker.speculation.costs import StepCosts
from onward_worker.speculation.history import History
from onward_worker.speculation.odds import Odds


class Drafter(ABC):
    @abstractmethod
    def chance(self, chain: Chain) -> float:
        """That its next draft for this chain would be accepted."""

    def seconds(self, chains: list[Chain]) -> float:
        """The time to draft one more token for each chain."""
        return 0.0

    def preparation(self, chains: list[Chain]) -> float:
        """The time that it needs once, beforehand."""
        return 0.0

    @abstractmethod
    def extend(self, batch: ForwardInput, history: History, chains: list[Chain]) -> None:
        """Add one draft to each chain that it has one for."""

    def follow(self, batch: ForwardInput, launched: Launched) -> None:  # noqa: B027
        """The model has been given this step."""

    def rewind(self, slot: int, position: int) -> None:  # noqa: B027
        """The slot's tokens from here on are not those that it saw."""

    @abstractmethod
    def doubt(self) -> None:
        """Its chance has not been tested lately."""


class TextDrafter(Drafter):
    """Expects a phrase that the request already holds to go on as it did then."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._odds = {1: Odds(0.15), 2: Odds(0.35), 3: Odds(0.5), 5: Odds(0.7), 8: Odds(0.85)}
        """By the length of the phrase."""

    def chance(self, chain: Chain) -> float:
        guess = self._guess(chain)
        return guess[1].chance if guess else 0.0

    def extend(self, batch: ForwardInput, history: History, chains: list[Chain]) -> None:
        for chain in chains:
            if guess := self._guess(chain):
                chain.extend(history, *guess)

    def doubt(self) -> None:
        for odds in self._odds.values():
            odds.doubt()

    def _guess(self, chain: Chain) -> tuple[int, Odds] | None:
        best = None
        for length, odds in self._odds.items():
            token = self._history.after_last_repeat(chain.slot, chain.end, length)
            if token is None:
                break
            best = token, odds
        return best


_CONFIDENCE_EDGES = [math.log(p) for p in (0.15, 0.3, 0.45, 0.6, 0.75, 0.9, 0.97)]


class ModelDrafter(Drafter):
    """Runs a cheaper model with the request's own noise, so that it draws what the target would.

    A coarse copy of the target shares the target's KV cache: validation overwrites all that it
    writes. Another model has its own cache, under the same block ids, and fills it when first used.
    """

    def __init__(self, runner: TextRunner, *, shares_cache: bool) -> None:
        self._runner, self._shares_cache = runner, shares_cache
        self._costs = StepCosts.measure(runner)
        self._computed = [0] * runner.limits.max_num_seqs
        self._overall = Odds(0.8)
        self._by_confidence = [Odds(0.4 + 0.08 * i) for i in range(len(_CONFIDENCE_EDGES) + 1)]

    def chance(self, chain: Chain) -> float:
        return self._overall.chance

    def seconds(self, chains: list[Chain]) -> float:
        return self._costs.predict(len(chains), sum(chain.end for chain in chains))

    def preparation(self, chains: list[Chain]) -> float:
        missing = sum(max(chain.position - 1 - self._start(chain), 0) for chain in chains)
        return self._costs.predict(missing) if missing else 0.0

    def extend(self, batch: ForwardInput, history: History, chains: list[Chain]) -> None:
        """In one step. A chain that is still being read gets no draft yet."""
        spans, left = [], self._runner.limits.max_num_batched_tokens
        for chain in sorted(chains, key=lambda chain: chain.end - self._start(chain)):
            start = self._start(chain)
            stop = self._computed[chain.slot] = min(chain.end, start + left)
            spans.append(Span(chain, start, stop, rows=int(stop == chain.end)))
            if not (left := left - (stop - start)):
                break
        if spans:
            self._run(chunks(batch, history, spans), history, spans)

    def doubt(self) -> None:
        self._overall.doubt()

    def rewind(self, slot: int, position: int) -> None:
        self._computed[slot] = min(self._computed[slot], position)

    def _start(self, chain: Chain) -> int:
        return max(self._computed[chain.slot], chain.position if self._shares_cache else 0)

    def _run(self, step: ForwardInput, history: History, spans: list[Span]) -> Launched:
        started = time.perf_counter()
        assert step.sampling is not None
        step.sampling.num_logprobs[:] = 0  # Its own confidence foretells acceptance.
        launched = self._runner.launch(step)
        output = launched.wait()
        assert output.tokens is not None
        assert output.logprobs is not None
        drafted = [span.chain for span in spans if span.rows]
        draws = zip(output.tokens.tolist(), output.logprobs.chosen.tolist(), strict=True)
        for chain, (token, logprob) in zip(drafted, draws, strict=True):
            odds = self._by_confidence[bisect.bisect(_CONFIDENCE_EDGES, logprob)]
            chain.extend(history, max(token, 0), odds, self._overall)
        keys = sum(self._costs.keys(start, stop - start - 1) for _, start, stop, _ in spans)
        seconds = float(self._runner.ranks.least(time.perf_counter() - started))
        self._costs.learn(len(step.token_ids), keys, seconds)
        return launched
