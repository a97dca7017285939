"""Runs steps of a text model."""

import dataclasses
from typing import Any, NamedTuple

from onward_protocol.arrays import F32Matrix
from onward_protocol.control import WorkerConfig, WorkerInfo
from onward_protocol.forward import NO_LOGPROBS, ForwardInput, ForwardOutput, Logprobs
from onward_worker.kernels.platforms import Platform
from onward_worker.models.base import Model
from onward_worker.runner import trials
from onward_worker.runner.executors import Recorded, choose_executor
from onward_worker.runner.moves import ExpertMoves
from onward_worker.runner.selection import select
from onward_worker.runner.step import Memory, StepResult, TextStep
from onward_worker.runner.tensors import StagedBuffer, StepBuffer


class Launched(NamedTuple):
    output: ForwardOutput
    """Its arrays are filled once `finished` has passed."""
    finished: Any
    """An event of the platform's runtime."""
    hidden: F32Matrix | None = None
    """A row for each token, if the model shows them."""
    draft_seconds: float = 0.0
    guide_seconds: float = 0.0

    def is_done(self) -> bool:
        return bool(self.finished.query())

    def wait(self) -> ForwardOutput:
        self.finished.synchronize()
        return self.output


class TextRunner:
    def __init__(
        self,
        model: Model,
        memory: Memory,
        limits: WorkerInfo,
        platform: Platform,
        config: WorkerConfig,
    ) -> None:
        cache = self.cache = memory.cache
        self.limits, self._runtime = limits, platform.runtime
        self.ranks = model.ranks.tensor
        self.overlaps = platform.is_accelerator
        """Whether `launch` returns while the step is still running."""
        data_size = model.ranks.data.size
        if platform.is_accelerator:
            self.buffer: StepBuffer = StagedBuffer(limits, cache.device, self._runtime, data_size)
        else:
            self.buffer = StepBuffer(limits, cache.device, data_size)
        self._moves = ExpertMoves(model, platform)
        self.step = TextStep(model, memory, limits)
        self.executor = choose_executor(self.step, self.buffer, platform, config)
        if platform.is_accelerator:
            for batch in trials.warm_up_batches(limits):
                self.execute(batch).logits.float()  # A reply's copy is part of the peak.
            platform.runtime.synchronize()
        elif not isinstance(self.executor, Recorded):  # Which would have compiled the kernels.
            self.execute(trials.batch([1], [0], [1], limits.block_size))

    def will_wait(self, batch: ForwardInput) -> bool:
        return False

    def run(self, batch: ForwardInput) -> ForwardOutput:
        """The batch must be valid. On a CPU, the next step overwrites the output's arrays."""
        return self.launch(batch).wait()

    def launch(self, batch: ForwardInput) -> Launched:
        """Like `run`, but an accelerator only queues the step behind those before it."""
        return self.report(batch, self.execute(batch))

    def execute(self, batch: ForwardInput) -> StepResult:
        step = self.step
        step.feed.load(batch, self.buffer)
        step.states.restore(batch)
        result = self.executor.run(batch)
        step.states.advance(batch)
        return result

    def report(self, batch: ForwardInput, result: StepResult) -> Launched:
        output, hidden, load = self._fetch(batch, result), None, self.step.model.expert_load
        if result.hidden is not None:
            hidden = self.buffer.fetch(result.hidden.float(), len(batch.token_ids))
        if batch.experts is not None and batch.experts.collect_load and load is not None:
            counts = self.buffer.fetch(load.clone(), len(load))
            output = dataclasses.replace(output, expert_load=counts)
            load.zero_()
        if batch.experts is not None and batch.experts.placement is not None:
            ready = self._moves.follow(batch.experts, batch.experts.placement)
            output = dataclasses.replace(output, preloaded=ready)
        finished = self._runtime.Event()
        finished.record()
        return Launched(output, finished, hidden)

    def _fetch(self, batch: ForwardInput, result: StepResult) -> ForwardOutput:
        batch_id, fetch = batch.meta.batch_id, self.buffer.fetch
        if batch.sampling is None:
            rows = int(batch.logit_rows.sum())
            logits, group = result.logits[:rows].float(), batch.selection
            whole = fetch(logits, rows) if group is None or group.whole_rows else None
            selected = None if group is None else select(logits, group, self.buffer)
            return ForwardOutput(batch_id, whole, selected=selected)
        rows, logprobs = len(batch.sampling.targets), None
        if (width := batch.sampling.num_logprobs.max(initial=NO_LOGPROBS)) != NO_LOGPROBS:
            chosen, top_tokens, top_logprobs = (fetch(tensor, rows) for tensor in result.logprobs)
            logprobs = Logprobs(chosen, top_tokens[:, :width], top_logprobs[:, :width])
        return ForwardOutput(batch_id, tokens=fetch(result.tokens, rows), logprobs=logprobs)
