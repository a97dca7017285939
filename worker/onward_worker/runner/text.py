"""Runs steps of a text model."""

from typing import NamedTuple

import numpy as np
from torch import Tensor, nn

from onward_protocol.control import WorkerInfo
from onward_protocol.forward import NO_LOGPROBS, BlockCopy, ForwardInput, ForwardOutput, Logprobs
from onward_worker.kernels import ops
from onward_worker.kernels.operands import RowLogprobs
from onward_worker.kernels.platforms import Platform
from onward_worker.runner import derive
from onward_worker.runner.executors import Eager, Recorded
from onward_worker.runner.slots import SlotTable
from onward_worker.runner.tensors import StepBuffer, StepTensors

_NO_COPIES = BlockCopy(np.zeros(0, np.int32), np.zeros(0, np.int32))


class StepResult(NamedTuple):
    logits: Tensor
    tokens: Tensor
    logprobs: RowLogprobs


class TextRunner:
    def __init__(
        self, model: nn.Module, cache: Tensor, limits: WorkerInfo, platform: Platform
    ) -> None:
        self.limits = limits
        self._model, self._cache, self._layer_caches = model, cache, list(cache.unbind(1))
        self._slots = SlotTable(limits, cache.device)
        self._buffer = StepBuffer(limits)
        executor = Recorded if platform.name == "cpu" else Eager
        self._executor: Eager[StepResult] | Recorded[StepResult] = executor(
            self._step, self._buffer
        )

    def run(self, batch: ForwardInput) -> ForwardOutput:
        """The batch must be valid. The output's arrays may be overwritten by the next step."""
        self._buffer.load(self._derive(batch))
        return self._report(batch, self._executor.run(batch))

    def _step(self, step: StepTensors) -> StepResult:
        """All that runs on the device."""
        input_ids = self._slots.input_ids
        ops.copy_blocks(self._cache, step.sources, step.destinations)
        ops.store_tokens(input_ids, step.token_cells, step.token_ids)
        token_ids = ops.remove_padding(input_ids, step.packing)
        logits = self._model(token_ids, self._layer_caches, step.attention, step.packing)
        tokens = ops.sample(logits, step.sampling)
        ops.store_tokens(input_ids, step.sample_cells, tokens)
        return StepResult(logits, tokens, ops.logprobs(logits, tokens, step.sampling.num_logprobs))

    def _derive(self, batch: ForwardInput) -> derive.Arrays:
        packed = derive.packing(batch.attention.query_lens, batch.logit_rows)
        copies = batch.block_copy or _NO_COPIES
        return {
            "token_ids": batch.token_ids,
            "positions": batch.positions,
            "sources": copies.sources,
            "destinations": copies.destinations,
            **packed,
            **self._slots.cells(batch, packed),
            **derive.paged_layout(batch.attention, packed, self.limits.block_size),
            **derive.sampling_rows(batch, packed),
        }

    def _report(self, batch: ForwardInput, result: StepResult) -> ForwardOutput:
        batch_id = batch.meta.batch_id
        if batch.sampling is None:
            return ForwardOutput(
                batch_id, logits=result.logits[: batch.logit_rows.sum()].float().numpy()
            )
        rows, logprobs = len(batch.sampling.targets), None
        if (width := batch.sampling.num_logprobs.max(initial=NO_LOGPROBS)) != NO_LOGPROBS:
            chosen, top_tokens, top_logprobs = (tensor.numpy()[:rows] for tensor in result.logprobs)
            logprobs = Logprobs(chosen, top_tokens[:, :width], top_logprobs[:, :width])
        return ForwardOutput(batch_id, tokens=result.tokens.numpy()[:rows], logprobs=logprobs)
