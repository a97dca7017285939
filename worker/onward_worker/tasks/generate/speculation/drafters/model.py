"""Drafts with a cheaper model."""

import bisect
import math
import time
from typing import Self

from onward_protocol.forward import ForwardInput
from onward_worker.runner.base import Launched
from onward_worker.tasks.generate.runner import TextRunner
from onward_worker.tasks.generate.speculation.chains import Chain, Span, chunks
from onward_worker.tasks.generate.speculation.costs import StepCosts
from onward_worker.tasks.generate.speculation.drafters.base import Drafter, Means
from onward_worker.tasks.generate.speculation.history import History
from onward_worker.tasks.generate.speculation.odds import Odds

_CONFIDENCE_EDGES = [math.log(p) for p in (0.15, 0.3, 0.45, 0.6, 0.75, 0.9, 0.97)]


class ModelDrafter(Drafter):
    """Runs a cheaper model with the request's own noise, so that it draws what the target would.

    A coarse copy of the target shares the target's KV cache: validation overwrites all that it
    writes. Another model has its own cache, under the same block ids, and fills it when first used.
    """

    def __init__(self, history: History, runner: TextRunner, *, shares_cache: bool) -> None:
        self._history, self._runner, self._shares_cache = history, runner, shares_cache
        self._costs = StepCosts.measure(runner)
        self._computed = [0] * runner.limits.max_num_seqs
        self._overall = Odds(0.8)
        self._by_confidence = [Odds(0.4 + 0.08 * i) for i in range(len(_CONFIDENCE_EDGES) + 1)]

    @classmethod
    def create(cls, means: Means) -> Self | None:
        if means.runner is None or means.runner.step.model.lookahead:
            return None
        return cls(means.history, means.runner, shares_cache=means.shares_cache)

    def chance(self, chain: Chain) -> float:
        return self._overall.chance

    def seconds(self, chains: list[Chain]) -> float:
        return self._costs.predict(len(chains), sum(chain.end for chain in chains))

    def preparation(self, chains: list[Chain]) -> float:
        missing = sum(max(chain.position - 1 - self._start(chain), 0) for chain in chains)
        return self._costs.predict(missing) if missing else 0.0

    def extend(self, batch: ForwardInput, chains: list[Chain]) -> None:
        """In one step. A chain that is still being read gets no draft yet."""
        spans, left = [], self._runner.limits.max_num_batched_tokens
        for chain in sorted(chains, key=lambda chain: chain.end - self._start(chain)):
            start = self._start(chain)
            stop = self._computed[chain.slot] = min(chain.end, start + left)
            spans.append(Span(chain, start, stop, rows=int(stop == chain.end)))
            if not (left := left - (stop - start)):
                break
        if spans:
            self._run(chunks(batch, self._history, spans), spans)

    def doubt(self) -> None:
        self._overall.doubt()

    def rewind(self, slot: int, position: int) -> None:
        self._computed[slot] = min(self._computed[slot], position)

    def _start(self, chain: Chain) -> int:
        return max(self._computed[chain.slot], chain.position if self._shares_cache else 0)

    def _run(self, step: ForwardInput, spans: list[Span]) -> Launched:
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
            chain.extend(self._history, max(token, 0), odds, self._overall)
        keys = sum(self._costs.keys(start, stop - start - 1) for _, start, stop, _ in spans)
        seconds = float(self._runner.ranks.least(time.perf_counter() - started))
        self._costs.learn(len(step.token_ids), keys, seconds)
        return launched
