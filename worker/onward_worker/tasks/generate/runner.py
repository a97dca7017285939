"""Runs a text model's steps, and fetches the tokens or logits that each batch asks for."""

import time
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from onward_protocol.control import WorkerConfig
from onward_protocol.forward import ForwardInput, ForwardOutput
from onward_protocol.sampling import NO_LOGPROBS, Logprobs
from onward_protocol.selection import Selected, Selection
from onward_worker.kernels import ops
from onward_worker.kernels.platforms import Platform
from onward_worker.runner import dummy_batches, graphs
from onward_worker.runner.base import Launched, Runner
from onward_worker.runner.buffers import StepBuffer, StepExecutor, is_recorded, make_buffer
from onward_worker.runner.step import StepResult, TextStep
from onward_worker.tasks.generate.guidance.sampler import GuidedSampler
from onward_worker.tasks.generate.guidance.vocabulary import Vocabulary
from onward_worker.tasks.generate.rebalancing import ExpertRebalancer


class TextRunner(Runner):
    def __init__(
        self,
        step: TextStep,
        platform: Platform,
        config: WorkerConfig,
        vocabulary: Vocabulary | None = None,
    ) -> None:
        """Without a `vocabulary`, as for a draft model, it applies no logits processors."""
        model, limits = step.model, step.limits
        self.step, self.limits, self._platform = step, limits, platform
        self.ranks = model.ranks.tensor
        self.overlaps = platform.is_accelerator
        """Whether `launch` returns while the step is still running."""
        self._buffer = make_buffer(limits, step.cache.device, platform, model.ranks.data.size)
        self._rebalancer = ExpertRebalancer(model, platform)
        self._guided = GuidedSampler(vocabulary, step, self._buffer) if vocabulary else None
        self.executor = StepExecutor(step, self._buffer, is_recorded(model, platform, config))
        self.graphs = graphs.capture(step, self._buffer, platform, config)
        self._warm_up()

    def launch(self, batch: ForwardInput) -> Launched:
        if batch.guidance is not None:
            return self._launch_guided(batch)
        return self._report(batch, self._execute(batch))

    def _launch_guided(self, batch: ForwardInput) -> Launched:
        """The step leaves the sampling until the logits processors have run.

        So on an accelerator its graphs still replay, and the host works out the masks meanwhile.
        """
        assert self._guided is not None
        if not (states := self._guided.admit(batch)):
            return self.launch(replace(batch, guidance=None))
        result = self._execute(batch)
        self._guided.read_samples()
        started = time.perf_counter()
        launched = self._report(batch, self._guided.sample(batch, result, states))
        self._guided.unread = launched
        if not self.overlaps:
            self._guided.read_samples()  # The next step overwrites them.
        return launched._replace(guidance_seconds=time.perf_counter() - started)

    def _execute(self, batch: ForwardInput) -> StepResult:
        step, embed_indices, result = self.step, None, None
        if batch.multimodal or (batch.embedding and batch.embedding.inputs):
            embed_indices = step.input_embeds.load(batch, self._buffer)
        if step.states:
            step.states.restore(batch)
        if self.graphs and (embed_indices is None or not len(embed_indices)):
            result = self.graphs.run(batch)
        result = result or self.executor.run(batch, step.arrays(batch, embed_indices))
        if step.states:
            step.states.advance(batch)
        return result

    def _report(self, batch: ForwardInput, result: StepResult) -> Launched:
        output, hidden = self._fetch(batch, result), None
        if result.hidden is not None:
            hidden = self._buffer.fetch(result.hidden.float(), len(batch.token_ids))
        if batch.experts is not None:
            output = self._rebalancer.carry_out(batch.experts, output, self._buffer)
        return Launched.on(self._platform, output, hidden)

    def _fetch(self, batch: ForwardInput, result: StepResult) -> ForwardOutput:
        batch_id, fetch = batch.meta.batch_id, self._buffer.fetch
        if batch.sampling is None:
            rows = int(batch.logit_rows.sum())
            logits, group = result.logits[:rows].float(), batch.selection
            whole = fetch(logits, rows) if group is None or group.whole_rows else None
            selected = None if group is None else _select(logits, group, self._buffer)
            return ForwardOutput(batch_id, whole, selected=selected)
        rows, logprobs = len(batch.sampling.targets), None
        if (width := batch.sampling.num_logprobs.max(initial=NO_LOGPROBS)) != NO_LOGPROBS:
            chosen, top_tokens, top_logprobs, ranks = (
                fetch(part, rows) for part in result.logprobs
            )
            logprobs = Logprobs(chosen, top_tokens[:, :width], top_logprobs[:, :width], ranks)
        return ForwardOutput(batch_id, tokens=fetch(result.tokens, rows), logprobs=logprobs)

    def _warm_up(self) -> None:
        """Compiles the kernels, and on an accelerator reaches the peak of memory."""
        largest = dummy_batches.batch([1], [0], [1], self.limits.block_size)
        if self._platform.is_accelerator:
            largest = dummy_batches.largest_batch(self.limits)
            for batch in dummy_batches.warm_up_batches(self.limits):
                self._execute(batch).logits.float()  # A reply's copy is part of the peak.
            self._platform.runtime.synchronize()
        elif not self.executor.recording:  # Which would have compiled the kernels.
            self._execute(largest)
        if self._guided:
            self._guided.warm_up(largest, self._execute(largest))


def _select(logits: Tensor, group: Selection, buffer: StepBuffer) -> Selected:
    """Reduces rows of logits, where they lie, to the few values that were asked for."""
    shape = (len(logits), int(group.top_k.max(initial=0)))
    top_logits, top_tokens = logits.new_zeros(shape), logits.new_zeros(shape, dtype=torch.int32)
    # Each k apart: which of several equal logits it takes must not depend on the neighbours' k.
    for k in np.unique(group.top_k[group.top_k > 0]).tolist():
        rows = buffer.upload(np.flatnonzero(group.top_k == k))
        values, tokens = (logits if len(rows) == len(logits) else logits[rows]).topk(k)
        top_logits[rows, :k], top_tokens[rows, :k] = values, tokens.int()
    picked = logits.gather(1, buffer.upload(group.picks.astype(np.int64)))
    peaks, likeliest = logits.max(1)
    no_others = torch.zeros_like(likeliest, dtype=torch.int32)
    log_sum_exp = peaks - ops.logprobs(logits, likeliest.int(), no_others).chosen
    parts = (top_tokens, top_logits, picked, log_sum_exp)
    return Selected(*(buffer.fetch(part, len(logits)) for part in parts))
