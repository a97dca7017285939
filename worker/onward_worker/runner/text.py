"""Runs steps of a text model."""

from onward_protocol.control import WorkerConfig
from onward_protocol.forward import ForwardInput, ForwardOutput
from onward_protocol.sampling import NO_LOGPROBS, Logprobs
from onward_worker.kernels.platforms import Platform
from onward_worker.runner import dummy_batches, graphs
from onward_worker.runner.base import Launched, Runner
from onward_worker.runner.executors import Executor, records
from onward_worker.runner.moves import ExpertMoves
from onward_worker.runner.selection import select
from onward_worker.runner.step import StepResult, TextStep
from onward_worker.runner.tensors import make_buffer


class TextRunner(Runner):
    def __init__(self, step: TextStep, platform: Platform, config: WorkerConfig) -> None:
        model, limits = step.model, step.limits
        self.step, self.limits, self._platform = step, limits, platform
        self.ranks = model.ranks.tensor
        self.overlaps = platform.is_accelerator
        """Whether `launch` returns while the step is still running."""
        self._buffer = make_buffer(limits, step.cache.device, platform, model.ranks.data.size)
        self._moves = ExpertMoves(model, platform)
        self.executor = Executor(step, self._buffer, records(model, platform, config))
        self.graphs = graphs.capture(step, self._buffer, platform, config)
        if platform.is_accelerator:
            for batch in dummy_batches.warm_up_batches(limits):
                self.execute(batch).logits.float()  # A reply's copy is part of the peak.
            platform.runtime.synchronize()
        elif not self.executor.recording:  # Which would have compiled the kernels.
            self.execute(dummy_batches.batch([1], [0], [1], limits.block_size))

    def launch(self, batch: ForwardInput) -> Launched:
        return self.report(batch, self.execute(batch))

    def execute(self, batch: ForwardInput) -> StepResult:
        """A batch with guidance has no tokens yet: `GuidedRunner` samples them."""
        step = self.step
        step.feed.load(batch, self._buffer)
        step.states.restore(batch)
        replayed = self.graphs.run(batch) if self.graphs else None
        result = replayed or self.executor.run(batch, step.arrays(batch))
        step.states.advance(batch)
        return result

    def report(self, batch: ForwardInput, result: StepResult) -> Launched:
        output, hidden = self._fetch(batch, result), None
        if result.hidden is not None:
            hidden = self._buffer.fetch(result.hidden.float(), len(batch.token_ids))
        if batch.experts is not None:
            output = self._moves.carry_out(batch.experts, output, self._buffer)
        return Launched.on(self._platform, output, hidden)

    def _fetch(self, batch: ForwardInput, result: StepResult) -> ForwardOutput:
        batch_id, fetch = batch.meta.batch_id, self._buffer.fetch
        if batch.sampling is None:
            rows = int(batch.logit_rows.sum())
            logits, group = result.logits[:rows].float(), batch.selection
            whole = fetch(logits, rows) if group is None or group.whole_rows else None
            selected = None if group is None else select(logits, group, self._buffer)
            return ForwardOutput(batch_id, whole, selected=selected)
        rows, logprobs = len(batch.sampling.targets), None
        if (width := batch.sampling.num_logprobs.max(initial=NO_LOGPROBS)) != NO_LOGPROBS:
            chosen, top_tokens, top_logprobs, ranks = (
                fetch(part, rows) for part in result.logprobs
            )
            logprobs = Logprobs(chosen, top_tokens[:, :width], top_logprobs[:, :width], ranks)
        return ForwardOutput(batch_id, tokens=fetch(result.tokens, rows), logprobs=logprobs)
