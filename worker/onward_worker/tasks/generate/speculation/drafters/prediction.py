"""Drafts with the checkpoint's own prediction layer (MTP).

At position p it reads the model's hidden state there and token p + 1. It keeps a KV cache of its
own, under the same block ids, so it reads along with every step of the model.
"""

import dataclasses
from typing import Self

import numpy as np

from onward_protocol.arrays import F32, BatchIndex, F32Matrix
from onward_protocol.embedding import EmbeddingInput, InputEmbeddings
from onward_protocol.forward import MAX_DRAFTS, ForwardInput
from onward_protocol.sampling import SAMPLE
from onward_worker.runner.base import Launched
from onward_worker.tasks.generate.runner import TextRunner
from onward_worker.tasks.generate.speculation.chains import Chain, Span, chunks
from onward_worker.tasks.generate.speculation.drafters.base import Means
from onward_worker.tasks.generate.speculation.drafters.model import ModelDrafter
from onward_worker.tasks.generate.speculation.history import History


class PredictionDrafter(ModelDrafter):
    needs_next_tokens = True

    def __init__(self, history: History, runner: TextRunner) -> None:
        super().__init__(history, runner, shares_cache=True)
        self._hidden: dict[int, dict[int, F32]] = {}
        """By slot and position: the latest states, the model's or else its own."""

    @classmethod
    def create(cls, means: Means) -> Self | None:
        runner = means.runner
        return cls(means.history, runner) if runner and runner.step.model.lookahead else None

    def chance(self, chain: Chain) -> float:
        return super().chance(chain) if self._can_extend(chain) else 0.0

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
        spans = [Span(chain, chain.end - 2, chain.end - 1, rows=1) for chain in chains]
        newest = np.array([self._history.tokens[c.slot, c.end - 1] for c in chains], np.int32)
        hidden = np.stack([self._hidden[chain.slot][chain.end - 2] for chain in chains])
        step = chunks(batch, self._history, spans)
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
