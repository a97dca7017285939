"""Applies the sequences' logits processors to a step's logits, and then samples every row."""

import time
from array import array
from collections import defaultdict
from collections.abc import Callable
from concurrent import futures
from dataclasses import fields
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from onward_protocol.arrays import I32
from onward_protocol.errors import ProtocolError
from onward_protocol.forward import PENDING, ForwardInput
from onward_protocol.guidance import Guidance
from onward_protocol.sampling import DEFERRED, SAMPLE
from onward_worker.distributed.groups import RankGroup
from onward_worker.kernels import ops
from onward_worker.kernels.operands import SamplingRows
from onward_worker.runner.base import Launched
from onward_worker.runner.buffers import StepBuffer
from onward_worker.runner.step import StepResult, TextStep
from onward_worker.tasks.generate.guidance.masks import GrammarBudget
from onward_worker.tasks.generate.guidance.processors import ProcessorState
from onward_worker.tasks.generate.guidance.vocabulary import Vocabulary

_PATIENCE_SECONDS = 0.003
"""How long a step waits for slow grammars, in all, before it defers their rows."""
_MASK_SECONDS = 0.03
"""How long a step spends on making one tenant's masks itself. The rest are made beside it."""
_LONE_PATIENCE_SECONDS, _LONE_MASK_SECONDS = 0.05, 0.2
"""For a step whose sequences all follow one grammar, and so hold up nobody else."""


class LogitsEdits:
    """What the logits processors of one step do to its rows."""

    def __init__(self, targets: I32) -> None:
        self.targets = targets.copy()
        """In place of the batch's."""
        self.masks: dict[int, I32] = {}
        """By row."""
        self._owners: dict[int, tuple[ProcessorState, int]] = {}
        """Of each mask: its sequence's state, and the length then."""
        self._changed_rows, self._tokens = array("i"), array("i")
        self._scales, self._shifts = array("f"), array("f")

    def add(self, row: int, state: ProcessorState, deadline: float) -> None:
        penalties = state.penalties
        self._changed_rows += array("i", [row]) * len(penalties.tokens)
        self._tokens += penalties.tokens
        self._scales += penalties.scales
        self._shifts += penalties.shifts
        if isinstance(mask := state.mask(deadline), int):
            self.targets[row] = mask  # A row's target comes back as its token.
        elif mask is not None:
            self.masks[row], self._owners[row] = mask, (state, state.length)

    def agree(self, ranks: RankGroup) -> None:
        """A row that one rank defers, all must."""
        self.targets = ranks.least(self.targets)
        for row, (state, length) in self._owners.items():
            if self.targets.item(row) == DEFERRED:
                state.defer(length)

    def apply(self, logits: Tensor, upload: Callable[[NDArray[Any]], Tensor]) -> None:
        """Changes the float32 logits in place."""
        if self._tokens:
            changes = (self._changed_rows, self._tokens, self._scales, self._shifts)
            rows, tokens, scales, shifts = (upload(np.asarray(values)) for values in changes)
            old = logits[rows, tokens]
            logits[rows, tokens] = torch.where(old > 0, old / scales, old * scales) + shifts
        if self.masks:
            masked_rows, masks = np.array([*self.masks], np.int32), np.stack([*self.masks.values()])
            ops.mask_logits(logits, upload(masked_rows), upload(masks))


class GuidedSampler:
    def __init__(self, vocabulary: Vocabulary, step: TextStep, buffer: StepBuffer) -> None:
        self._vocabulary, self._step, self._buffer = vocabulary, step, buffer
        self._states: dict[int, ProcessorState] = {}
        """By slot."""
        self._budgets = defaultdict[int, GrammarBudget](lambda: GrammarBudget(vocabulary))
        """By tenant."""
        self.unread: Launched | None = None
        """The step of the last `sample`, until `read_samples` has taken its tokens."""
        self._last_rows: list[tuple[ProcessorState, int]] = []
        """In that step, the row of each sequence's last sample."""

    def admit(self, batch: ForwardInput) -> dict[int, ProcessorState]:
        """Returns the state of each sequence that has logits processors, by its index."""
        assert batch.guidance is not None
        slots = batch.sampling.slots.tolist() if batch.sampling else []
        self._replace_states(batch.guidance, slots)
        states = {}
        for index in batch.guidance.sequences.tolist():
            state = self._states.get(slots[index])
            if state is None or state.length < batch.attention.cached_lens.item(index):
                raise ProtocolError(f"guidance has not seen all of sequence {index}")
            states[index] = state
        return states

    def sample(
        self, batch: ForwardInput, result: StepResult, states: dict[int, ProcessorState]
    ) -> StepResult:
        """The step has deferred every row, so this is the only time that they are sampled."""
        assert batch.sampling is not None
        edits = self._collect_edits(batch, batch.sampling.targets, states)
        if np.count_nonzero(edits.targets == DEFERRED) == len(batch.token_ids):
            self._wait_for_a_mask()
        edits.agree(self._step.model.ranks.tensor)
        wants_logprobs = bool(np.count_nonzero(batch.sampling.num_logprobs >= 0))
        return self._sample_edited(batch, result, edits, wants_logprobs)

    def read_samples(self) -> None:
        """Waits for the last step's tokens, for which the next step's PENDING ones stand."""
        if self.unread is not None:
            launched, self.unread = self.unread, None
            tokens, last_rows, self._last_rows = launched.wait().tokens, self._last_rows, []
            assert tokens is not None
            for state, row in last_rows:
                state.sampled = tokens.item(row)

    def warm_up(self, batch: ForwardInput, result: StepResult) -> None:
        rows = batch.logit_rows.sum()
        edits = LogitsEdits(np.zeros(rows, np.int32))
        edits.masks = dict.fromkeys(range(rows), self._vocabulary.in_model)
        self._sample_edited(batch, result, edits, wants_logprobs=True)

    def _replace_states(self, group: Guidance, slots: list[int]) -> None:
        starts = {slots[start.sequence]: start for start in group.starts}
        for slot in (*group.vacated.tolist(), *starts):
            if former := self._states.pop(slot, None):
                former.close()
        for slot, start in starts.items():
            budget = self._budgets[start.tenant]
            self._states[slot] = ProcessorState(start, self._vocabulary, budget)
        # Only now, so that a grammar which has passed to a new sequence stays compiled.
        for slot in starts:
            self._states[slot].prepare()
        for tenant, budget in list(self._budgets.items()):
            budget.settle()
            if budget.is_idle:
                del self._budgets[tenant]

    def _collect_edits(
        self, batch: ForwardInput, targets: I32, states: dict[int, ProcessorState]
    ) -> LogitsEdits:
        grammars = {state.grammar and state.grammar.compiled for state in states.values()}
        alone = len(states) == batch.meta.num_sequences and len(grammars) == 1
        for budget in self._budgets.values():
            budget.step_seconds = _LONE_MASK_SECONDS if alone else _MASK_SECONDS
        deadline = time.monotonic() + (_LONE_PATIENCE_SECONDS if alone else _PATIENCE_SECONDS)
        edits, attention, self._last_rows = LogitsEdits(targets), batch.attention, []
        token_ids, wanted = batch.token_ids.tolist(), targets.tolist()
        token_ends, row_ends = attention.query_lens.cumsum(), batch.logit_rows.cumsum()
        for index, state in states.items():
            position, end = attention.cached_lens.item(index), token_ends.item(index)
            tokens = token_ids[end - attention.query_lens.item(index) : end]
            if tokens[0] == PENDING:
                tokens[0] = max(state.sampled, 0)
            row_end = row_ends.item(index)
            rows = range(row_end - batch.logit_rows.item(index), row_end)
            sampled = [row for row in rows if wanted[row] == SAMPLE]
            before = len(tokens) - len(sampled)
            state.follow(position, tokens[:before])
            for row, token in zip(sampled, tokens[before:], strict=True):
                state.follow(state.length, [token])
                edits.add(row, state, deadline)
            self._last_rows += [(state, row) for row in sampled[-1:]]
        return edits

    def _wait_for_a_mask(self) -> None:
        """Steps that only defer would take the cores from the threads that they wait for."""
        jobs = [job for budget in self._budgets.values() for job in [*budget.running.values()]]
        futures.wait(jobs, _LONE_PATIENCE_SECONDS, futures.FIRST_COMPLETED)

    def _sample_edited(
        self, batch: ForwardInput, result: StepResult, edits: LogitsEdits, wants_logprobs: bool
    ) -> StepResult:
        """Logprobs are those of the logits as they were."""
        if not (count := len(edits.targets)):
            return result
        raw, tensors = result.logits[:count], self._buffer.live(batch)
        logits = raw.to(torch.float32, copy=wants_logprobs)
        edits.apply(logits, self._buffer.upload)
        rows = {f.name: getattr(tensors.sampling, f.name)[:count] for f in fields(SamplingRows)}
        sampling = SamplingRows(**rows | {"targets": self._buffer.upload(edits.targets)})
        sampled = self._step.sample(raw, logits, sampling, tensors.sample_cells[:count])
        return sampled._replace(hidden=result.hidden)
