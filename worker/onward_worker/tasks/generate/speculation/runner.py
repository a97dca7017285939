"""Wraps a text runner, and turns its decode steps into draft, verify and accept.

The target samples at every position as if there were no drafts, and drafts are kept while they
equal its samples. So speculation changes no token.
"""

import copy
import dataclasses
import time
from collections import deque

import numpy as np

from onward_protocol.arrays import I32
from onward_protocol.errors import ProtocolError
from onward_protocol.forward import (
    MAX_DRAFTS,
    PENDING,
    Acceptance,
    BatchMeta,
    ForwardInput,
    ForwardOutput,
)
from onward_protocol.sampling import SAMPLE
from onward_worker.runner.base import Launched, Runner
from onward_worker.tasks.generate.runner import TextRunner
from onward_worker.tasks.generate.speculation.drafts import (
    Chain,
    ChainSpan,
    Drafter,
    TokenHistory,
    batch_of_spans,
)
from onward_worker.tasks.generate.speculation.planner import AutoPlanner, DraftPlanner, StepCosts


class SpeculativeRunner(Runner):
    def __init__(
        self,
        runner: TextRunner,
        history: TokenHistory,
        drafters: list[Drafter],
        draft_length: int | None,
        end_tokens: frozenset[int],
    ) -> None:
        """Without a `draft_length`, it follows measured acceptance and cost."""
        self.limits = dataclasses.replace(
            runner.limits,
            max_drafts=draft_length or MAX_DRAFTS,
            needs_next_tokens=any(drafter.needs_next_tokens for drafter in drafters),
        )
        self._runner, self._history, self._end_tokens = runner, history, end_tokens
        self._drafters = drafters
        self._planner = DraftPlanner(self._drafters)
        if draft_length is None:
            self._planner = AutoPlanner(self._drafters, StepCosts.measure(runner))
        self._positions = np.zeros(self.limits.max_num_seqs, np.int32)
        """Per slot, where its next token goes."""
        self._newest = np.full(self.limits.max_num_seqs, PENDING, np.int32)
        """That token, if drafts have left a different one in the device's token table."""
        self._unrecorded: deque[tuple[ForwardInput, Launched]] = deque()

    def will_wait(self, batch: ForwardInput) -> bool:
        """Drafting needs the tokens of the steps before, on the host."""
        return _only_decodes(batch) and self._planner.may_draft(batch.meta.num_sequences)

    def launch(self, batch: ForwardInput) -> Launched:
        if batch.speculation is None or batch.sampling is None:
            return self._step(batch)
        slots, group = batch.sampling.slots, batch.speculation
        only_decodes = _only_decodes(batch)
        if only_decodes and self._planner.may_draft(len(slots)):
            return self._speculate(batch, slots, group.reach)
        for slot in slots[group.admitted].tolist():
            self._rewind(slot, 0)
            self._planner.admit(slot)
        if only_decodes:
            self._planner.skip(len(slots))
        batch = self._resolve(batch, slots, group.reach)
        launched = self._step(batch)
        # The batch's memory is the scheduler's again as soon as it is answered.
        self._unrecorded.append((batch if launched.is_done() else copy.deepcopy(batch), launched))
        self._record(wait=False)
        return launched

    def _speculate(self, batch: ForwardInput, slots: I32, reach: I32) -> Launched:
        self._record(wait=True)
        started = time.perf_counter()
        batch = self._resolve(batch, slots, reach)
        chains = self._start_chains(batch, slots, reach)
        self._draft(batch, chains)

        spans = [ChainSpan(c, c.position, c.end, rows=c.end - c.position) for c in chains]
        verify = batch_of_spans(batch, self._history, spans, is_draft=False)
        drafted_at = time.perf_counter()
        launched = self._step(verify)
        output = launched.wait()
        verifying = time.perf_counter() - drafted_at

        output, accepted = self._accept(chains, output)
        seconds = self._runner.ranks.least([time.perf_counter() - started, verifying])
        self._planner.observe(chains, accepted, *seconds.tolist())
        return launched._replace(output=output, draft_seconds=drafted_at - started)

    def _start_chains(self, batch: ForwardInput, slots: I32, reach: I32) -> list[Chain]:
        known = batch.token_ids != PENDING
        self._history.tokens[slots[known], batch.positions[known]] = batch.token_ids[known]
        for slot, position in zip(slots[known], batch.positions[known].tolist(), strict=True):
            self._rewind(slot, position)  # A deferred row comes again, behind what drafters saw.
        # The token after the last draft needs a place too: its step is already on its way.
        rooms = np.minimum(reach - batch.positions - 2, self.limits.max_drafts)
        fields = (range(len(slots)), slots.tolist(), batch.positions.tolist(), rooms.tolist())
        return [Chain(*values) for values in zip(*fields, strict=True)]

    def _draft(self, batch: ForwardInput, chains: list[Chain]) -> None:
        """Grows the chains a token at a time, for as long as the planner asks for more."""
        most_rows = min(self.limits.max_num_batched_tokens, self.limits.max_logit_rows)
        spare_rows = most_rows - len(chains)
        growing, tokens = chains, self._history.tokens
        for depth in range(self.limits.max_drafts):
            growing = [
                chain
                for chain in growing
                if len(chain.drafts) == depth < chain.room
                and tokens.item(chain.slot, chain.end - 1) not in self._end_tokens
            ][:spare_rows]
            if not growing:
                return
            for drafter, group in list(self._planner.assign(growing, chains)):
                drafter.extend(batch, group)
                spare_rows -= len(group)

    def _accept(
        self, chains: list[Chain], output: ForwardOutput
    ) -> tuple[ForwardOutput, list[int]]:
        """Advance each slot past its accepted drafts, and drop the rows after them."""
        assert output.tokens is not None
        samples, first, accepted = output.tokens.tolist(), 0, []
        kept: list[int] = []
        for chain in chains:
            count = chain.accept(samples[first : first + len(chain.drafts)])
            position, token = chain.position + count + 1, max(samples[first + count], 0)
            self._history.tokens[chain.slot, position] = self._newest[chain.slot] = token
            self._positions[chain.slot] = position
            self._rewind(chain.slot, position)
            accepted.append(count)
            kept += range(first, first + count + 1)
            first += len(chain.drafts) + 1
        if len(samples) > len(chains):
            counts = np.array([[len(chain.drafts) for chain in chains], accepted], np.int32)
            output = dataclasses.replace(output.take(kept), acceptance=Acceptance(*counts))
        return output, accepted

    def _step(self, batch: ForwardInput) -> Launched:
        launched = self._runner.launch(batch)
        for drafter in self._drafters:
            drafter.follow(batch, launched)
        return launched

    def _resolve(self, batch: ForwardInput, slots: I32, reach: I32) -> ForwardInput:
        """Move each pending token to its true position."""
        lens = batch.attention.query_lens
        if not lens.all():
            raise ProtocolError("a speculative batch cannot hold a stopped sequence")
        firsts = lens.cumsum() - lens
        pending = batch.token_ids[firsts] == PENDING
        if batch.speculation and np.count_nonzero(pending[batch.speculation.admitted]):
            raise ProtocolError("a sequence that is new to its slot has no pending token")
        cached = np.where(pending, self._positions[slots], batch.attention.cached_lens)
        if np.count_nonzero(cached + lens > reach):
            raise ProtocolError("a pending token lies beyond its sequence's reach")
        token_ids = batch.token_ids.copy()
        token_ids[firsts[pending]] = self._newest[slots[pending]]
        self._positions[slots], self._newest[slots] = cached + lens, PENDING
        attention = dataclasses.replace(batch.attention, cached_lens=cached)
        return dataclasses.replace(
            batch,
            token_ids=token_ids,
            positions=((cached - firsts).repeat(lens) + np.arange(len(token_ids))).astype(np.int32),
            meta=BatchMeta.describe(batch.meta.batch_id, attention),
            attention=attention,
        )

    def _record(self, *, wait: bool) -> None:
        """Adds the tokens of steps that ran without drafts to the history."""
        while self._unrecorded and (wait or self._unrecorded[0][1].is_done()):
            batch, launched = self._unrecorded.popleft()
            self._history.record(batch, launched.wait())

    def _rewind(self, slot: int, position: int) -> None:
        for drafter in self._drafters:
            drafter.rewind(slot, position)


def _only_decodes(batch: ForwardInput) -> bool:
    """Whether every sequence has run before, and now samples after one token."""
    if batch.speculation is None or batch.sampling is None or batch.block_copy is not None:
        return False
    sampled = np.count_nonzero(batch.sampling.targets == SAMPLE)
    one_each = 0 < len(batch.token_ids) == batch.meta.num_sequences == sampled
    started = batch.guidance is not None and batch.guidance.starts
    given = batch.embedding is not None and batch.embedding.inputs is not None
    return bool(one_each) and not (len(batch.speculation.admitted) or started or given)
