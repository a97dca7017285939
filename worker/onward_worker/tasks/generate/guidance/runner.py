"""A text runner that steers the logits of sequences with rules before it samples them.

The model runs first, as it would without rules. So on an accelerator its graphs still replay, and
the host works out the masks meanwhile.
"""

import time
from collections import defaultdict
from concurrent import futures
from dataclasses import fields, replace

import numpy as np
import torch

from onward_protocol.arrays import I32
from onward_protocol.control import WorkerConfig
from onward_protocol.errors import ProtocolError
from onward_protocol.forward import PENDING, ForwardInput
from onward_protocol.guidance import Guidance
from onward_protocol.sampling import DEFERRED, SAMPLE
from onward_worker.kernels.operands import SamplingRows
from onward_worker.kernels.platforms import Platform
from onward_worker.runner import dummy_batches
from onward_worker.runner.base import Launched
from onward_worker.runner.step import StepResult, TextStep
from onward_worker.runner.text import TextRunner
from onward_worker.tasks.generate.guidance.budget import Budget
from onward_worker.tasks.generate.guidance.guide import Guide
from onward_worker.tasks.generate.guidance.steering import Steering
from onward_worker.tasks.generate.guidance.vocabulary import Vocabulary

_PATIENCE_SECONDS = 0.003
"""How long a step waits for slow grammars, in all, before it defers their rows."""
_MASK_SECONDS = 0.03
"""How long a step spends on making one tenant's masks itself. The rest are made beside it."""
_LONE_PATIENCE_SECONDS, _LONE_MASK_SECONDS = 0.05, 0.2
"""For a step whose sequences all follow one grammar, and so hold up nobody else."""


class GuidedRunner(TextRunner):
    def __init__(
        self, vocabulary: Vocabulary, step: TextStep, platform: Platform, config: WorkerConfig
    ) -> None:
        super().__init__(step, platform, config)
        self._vocabulary = vocabulary
        self._guides: dict[int, Guide] = {}
        """By slot."""
        self._budgets = defaultdict[int, Budget](lambda: Budget(vocabulary))
        """By tenant."""
        self._unread: tuple[Launched, list[tuple[Guide, int]]] | None = None
        self._warm_up()

    def launch(self, batch: ForwardInput) -> Launched:
        if batch.guidance is None:
            return super().launch(batch)
        self._replace_guides(batch, batch.guidance)
        if not len(batch.guidance.sequences):
            return super().launch(replace(batch, guidance=None))
        assert batch.sampling is not None
        guides = self._find_guides(batch, batch.guidance, batch.sampling.slots)
        result = self.execute(batch)
        self._read_samples()
        started = time.perf_counter()
        steering, last_rows = self._steer(batch, batch.sampling.targets, guides)
        if np.count_nonzero(steering.targets == DEFERRED) == len(batch.token_ids):
            self._wait_for_a_mask()
        steering.agree(self.ranks)
        scores = bool(np.count_nonzero(batch.sampling.num_logprobs >= 0))
        launched = self.report(batch, self._sample(batch, result, steering, scores))
        self._unread = launched, last_rows
        if not self.overlaps:
            self._read_samples()  # The next step overwrites them.
        return launched._replace(guide_seconds=time.perf_counter() - started)

    def _replace_guides(self, batch: ForwardInput, group: Guidance) -> None:
        slots = batch.sampling.slots.tolist() if batch.sampling and group.starts else []
        starts = {slots[start.sequence]: start for start in group.starts}
        for slot in (*group.vacated.tolist(), *starts):
            if former := self._guides.pop(slot, None):
                former.close()
        for slot, start in starts.items():
            self._guides[slot] = Guide(start, self._vocabulary, self._budgets[start.tenant])
        # Only now, so that a grammar which has passed to a new sequence stays compiled.
        for slot in starts:
            self._guides[slot].prepare()
        for tenant, budget in list(self._budgets.items()):
            budget.settle()
            if budget.is_idle:
                del self._budgets[tenant]

    def _wait_for_a_mask(self) -> None:
        """Steps that only defer would take the cores from the threads that they wait for."""
        jobs = [job for budget in self._budgets.values() for job in [*budget.running.values()]]
        futures.wait(jobs, _LONE_PATIENCE_SECONDS, futures.FIRST_COMPLETED)

    def _find_guides(self, batch: ForwardInput, group: Guidance, slots: I32) -> dict[int, Guide]:
        """By sequence."""
        guides = {}
        for index in group.sequences.tolist():
            guide = self._guides.get(slots.item(index))
            if guide is None or guide.length < batch.attention.cached_lens.item(index):
                raise ProtocolError(f"guidance has not seen all of sequence {index}")
            guides[index] = guide
        return guides

    def _steer(
        self, batch: ForwardInput, targets: I32, guides: dict[int, Guide]
    ) -> tuple[Steering, list[tuple[Guide, int]]]:
        """Also returns the row of each guide's last sample."""
        grammars = {guide.grammar and guide.grammar.compiled for guide in guides.values()}
        alone = len(guides) == batch.meta.num_sequences and len(grammars) == 1
        for budget in self._budgets.values():
            budget.step_seconds = _LONE_MASK_SECONDS if alone else _MASK_SECONDS
        deadline = time.monotonic() + (_LONE_PATIENCE_SECONDS if alone else _PATIENCE_SECONDS)
        steering, last_rows, attention = Steering(targets), [], batch.attention
        token_ids, wanted = batch.token_ids.tolist(), targets.tolist()
        token_ends, row_ends = attention.query_lens.cumsum(), batch.logit_rows.cumsum()
        for index, guide in guides.items():
            position, end = attention.cached_lens.item(index), token_ends.item(index)
            tokens = token_ids[end - attention.query_lens.item(index) : end]
            if tokens[0] == PENDING:
                tokens[0] = max(guide.sampled, 0)
            row_end = row_ends.item(index)
            rows = range(row_end - batch.logit_rows.item(index), row_end)
            sampled = [row for row in rows if wanted[row] == SAMPLE]
            before = len(tokens) - len(sampled)
            guide.follow(position, tokens[:before])
            for row, token in zip(sampled, tokens[before:], strict=True):
                guide.follow(guide.length, [token])
                steering.add(row, guide, deadline)
            last_rows += [(guide, row) for row in sampled[-1:]]
        return steering, last_rows

    def _sample(
        self, batch: ForwardInput, result: StepResult, steering: Steering, scores: bool
    ) -> StepResult:
        """If any row `scores` its tokens, that is by the logits as they were."""
        if not (count := len(steering.targets)):
            return result
        raw, tensors = result.logits[:count], self._buffer.live(batch)
        logits = raw.to(torch.float32, copy=scores)
        steering.apply(logits, self._buffer.upload)
        rows = {f.name: getattr(tensors.sampling, f.name)[:count] for f in fields(SamplingRows)}
        sampling = SamplingRows(**rows | {"targets": self._buffer.upload(steering.targets)})
        chosen = self.step.choose(raw, logits, sampling, tensors.sample_cells[:count])
        return chosen._replace(hidden=result.hidden)

    def _read_samples(self) -> None:
        if self._unread is not None:
            (launched, last_rows), self._unread = self._unread, None
            tokens = launched.wait().tokens
            assert tokens is not None
            for guide, row in last_rows:
                guide.sampled = tokens.item(row)

    def _warm_up(self) -> None:
        """Compiles the kernels, and on an accelerator reaches the peak of memory."""
        batch = dummy_batches.batch([1], [0], [1], self.limits.block_size)
        if self.overlaps:
            batch = next(dummy_batches.warm_up_batches(self.limits))
        rows = batch.logit_rows.sum()
        steering = Steering(np.zeros(rows, np.int32))
        steering.masks = dict.fromkeys(range(rows), self._vocabulary.in_model)
        self._sample(batch, self.execute(batch), steering, scores=True)
