"""The sources of draft tokens: n-gram lookup, a draft model or self-draft, and an MTP layer."""

import bisect
import dataclasses
import math
import time

import numpy as np

from onward_protocol.arrays import F32, BatchIndex, F32Matrix
from onward_protocol.embedding import EmbeddingInput, InputEmbeddings
from onward_protocol.forward import MAX_DRAFTS, ForwardInput
from onward_protocol.sampling import SAMPLE
from onward_worker.runner.base import Launched
from onward_worker.tasks.generate.runner import TextRunner
from onward_worker.tasks.generate.speculation.drafts import (
    AcceptanceRate,
    Chain,
    ChainSpan,
    Drafter,
    TokenHistory,
    batch_of_spans,
)
from onward_worker.tasks.generate.speculation.planner import StepCosts

_CONFIDENCE_EDGES = [math.log(p) for p in (0.15, 0.3, 0.45, 0.6, 0.75, 0.9, 0.97)]


class NgramDrafter(Drafter):
    """Expects an n-gram that the request already holds to go on as it did then."""

    def __init__(self, history: TokenHistory) -> None:
        self._history = history
        self._rates = {
            1: AcceptanceRate(0.15),
            2: AcceptanceRate(0.35),
            3: AcceptanceRate(0.5),
            5: AcceptanceRate(0.7),
            8: AcceptanceRate(0.85),
        }
        """By the length of the n-gram."""

    def acceptance(self, chain: Chain) -> float:
        guess = self._guess(chain)
        return guess[1].value if guess else 0.0

    def extend(self, batch: ForwardInput, chains: list[Chain]) -> None:
        for chain in chains:
            if guess := self._guess(chain):
                chain.extend(self._history, *guess)

    def discount_past(self) -> None:
        for rate in self._rates.values():
            rate.discount_past()

    def _guess(self, chain: Chain) -> tuple[int, AcceptanceRate] | None:
        best = None
        for length, rate in self._rates.items():
            token = self._history.after_last_repeat(chain.slot, chain.end, length)
            if token is None:
                break
            best = token, rate
        return best


class ModelDrafter(Drafter):
    """Runs a cheaper model with the request's own noise, so that it draws what the target would.

    A self-draft, which is the target at fewer bits, shares the target's KV cache: verifying
    overwrites all that it writes. Another model has its own cache, under the same block ids, and
    prefills it when first used.
    """

    def __init__(self, history: TokenHistory, runner: TextRunner, *, shares_cache: bool) -> None:
        self._history, self._runner, self._shares_cache = history, runner, shares_cache
        self._costs = StepCosts.measure(runner)
        self._computed = [0] * runner.limits.max_num_seqs
        self._overall = AcceptanceRate(0.8)
        self._by_confidence = [
            AcceptanceRate(0.4 + 0.08 * i) for i in range(len(_CONFIDENCE_EDGES) + 1)
        ]

    def acceptance(self, chain: Chain) -> float:
        return self._overall.value

    def seconds(self, chains: list[Chain]) -> float:
        return self._costs.predict(len(chains), sum(chain.end for chain in chains))

    def prefill_seconds(self, chains: list[Chain]) -> float:
        missing = sum(max(chain.position - 1 - self._start(chain), 0) for chain in chains)
        return self._costs.predict(missing) if missing else 0.0

    def extend(self, batch: ForwardInput, chains: list[Chain]) -> None:
        """In one step. A chain that is still being prefilled gets no draft yet."""
        spans, left = [], self._runner.limits.max_num_batched_tokens
        for chain in sorted(chains, key=lambda chain: chain.end - self._start(chain)):
            start = self._start(chain)
            stop = self._computed[chain.slot] = min(chain.end, start + left)
            spans.append(ChainSpan(chain, start, stop, rows=int(stop == chain.end)))
            if not (left := left - (stop - start)):
                break
        if spans:
            self._run(batch_of_spans(batch, self._history, spans), spans)

    def discount_past(self) -> None:
        self._overall.discount_past()

    def rewind(self, slot: int, position: int) -> None:
        self._computed[slot] = min(self._computed[slot], position)

    def _start(self, chain: Chain) -> int:
        return max(self._computed[chain.slot], chain.position if self._shares_cache else 0)

    def _run(self, step: ForwardInput, spans: list[ChainSpan]) -> Launched:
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
            rate = self._by_confidence[bisect.bisect(_CONFIDENCE_EDGES, logprob)]
            chain.extend(self._history, max(token, 0), rate, self._overall)
        keys = sum(self._costs.keys(start, stop - start - 1) for _, start, stop, _ in spans)
        seconds = float(self._runner.ranks.least(time.perf_counter() - started))
        self._costs.learn(len(step.token_ids), keys, seconds)
        return launched


class MTPDrafter(ModelDrafter):
    """Runs the checkpoint's own multi-token prediction layer.

    At position p it reads the target's hidden state there and token p + 1. It keeps a KV cache of
    its own, under the same block ids, so it follows every step of the target.
    """

    needs_next_tokens = True

    def __init__(self, history: TokenHistory, runner: TextRunner) -> None:
        super().__init__(history, runner, shares_cache=True)
        self._hidden: dict[int, dict[int, F32]] = {}
        """By slot and position: the latest states, the target's or else its own."""

    def acceptance(self, chain: Chain) -> float:
        return super().acceptance(chain) if self._can_extend(chain) else 0.0

    def follow(self, batch: ForwardInput, launched: Launched) -> None:
        output, hidden, lens = launched.wait(), launched.hidden, batch.attention.query_lens
        assert hidden is not None
        if not (len(hidden) and lens.all()):
            return
        ends, following = lens.cumsum(), np.roll(batch.token_ids, -1)
        if batch.embedding is not None and batch.embedding.next_tokens is not None:
            following[ends - 1] = batch.embedding.next_tokens
        if batch.sampling is not None and output.tokens is not None:
            rows, sampled = batch.logit_rows, batch.sampling.targets == SAMPLE
            tokens = (ends - rows.cumsum()).repeat(rows) + np.arange(len(sampled))
            following[tokens[sampled]] = output.tokens[sampled]
            for slot, end, count in zip(batch.sampling.slots.tolist(), ends, rows, strict=True):
                kept = range(end - min(count, MAX_DRAFTS + 1), end)
                self._hidden[slot] = {batch.positions.item(i): hidden[i].copy() for i in kept}
        everything = np.arange(len(hidden))
        prefill = batch.take(
            BatchIndex(np.arange(len(lens)), everything, rows=everything[:0], is_draft=True),
            token_ids=following.clip(0),
            embedding=_as_embeddings(hidden),
            meta=batch.meta,
            attention=batch.attention,
            logit_rows=np.zeros_like(lens),
            sampling=None,
            selection=None,
            guidance=None,
            block_copy=batch.block_copy,  # Its own cache needs the same copies.
        )
        self._runner.launch(prefill)

    def extend(self, batch: ForwardInput, chains: list[Chain]) -> None:
        if not (chains := list(filter(self._can_extend, chains))):
            return
        spans = [ChainSpan(chain, chain.end - 2, chain.end - 1, rows=1) for chain in chains]
        newest = np.array([self._history.tokens[c.slot, c.end - 1] for c in chains], np.int32)
        hidden = np.stack([self._hidden[chain.slot][chain.end - 2] for chain in chains])
        step = batch_of_spans(batch, self._history, spans)
        step = dataclasses.replace(step, token_ids=newest, embedding=_as_embeddings(hidden))
        own = self._run(step, spans).hidden
        assert own is not None
        for span, row in zip(spans, own, strict=True):
            self._hidden[span.chain.slot] = {span.stop: row.copy()}

    def rewind(self, slot: int, position: int) -> None:
        states = self._hidden.get(slot, {})
        self._hidden[slot] = {at: row for at, row in states.items() if at < position}

    def _can_extend(self, chain: Chain) -> bool:
        """Not after another drafter's token, which has no hidden state before it."""
        return chain.end - 2 in self._hidden.get(chain.slot, ())


def _as_embeddings(hidden: F32Matrix) -> EmbeddingInput:
    return EmbeddingInput(InputEmbeddings(np.arange(len(hidden), dtype=np.int32), hidden))
