"""One step of a text model: the arrays that it needs, and all that runs on the device."""

from typing import NamedTuple

import numpy as np
from torch import Tensor, nn

from onward_protocol.control import WorkerInfo
from onward_protocol.forward import BlockCopy, ForwardInput
from onward_worker.kernels import ops
from onward_worker.kernels.operands import RowLogprobs, SamplingRows
from onward_worker.runner import derive
from onward_worker.runner.slots import SlotTable
from onward_worker.runner.tensors import StepTensors

_NO_COPIES = BlockCopy(np.zeros(0, np.int32), np.zeros(0, np.int32))


class StepResult(NamedTuple):
    """On the device. Rows past the batch's own mean nothing."""

    logits: Tensor
    tokens: Tensor
    logprobs: RowLogprobs


class TextStep:
    def __init__(self, model: nn.Module, cache: Tensor, limits: WorkerInfo) -> None:
        self.limits = limits
        self.slots = SlotTable(limits, cache.device)
        self._model, self._cache, self._layer_caches = model, cache, list(cache.unbind(1))

    def arrays(self, batch: ForwardInput) -> derive.Arrays:
        packed = derive.packing(batch.attention.query_lens, batch.logit_rows)
        copies = batch.block_copy or _NO_COPIES
        return {
            "token_ids": batch.token_ids,
            "positions": batch.positions,
            "sources": copies.sources,
            "destinations": copies.destinations,
            **packed,
            **self.slots.cells(batch, packed),
            **derive.paged_layout(batch.attention, packed, self.limits.block_size),
            **derive.sampling_rows(batch, packed),
        }

    def __call__(self, tensors: StepTensors) -> StepResult:
        self.copy_blocks(tensors)
        return self.forward(tensors)

    def copy_blocks(self, tensors: StepTensors) -> None:
        ops.copy_blocks(self._cache, tensors.sources, tensors.destinations)

    def forward(self, tensors: StepTensors) -> StepResult:
        input_ids, packing = self.slots.input_ids, tensors.packing
        ops.store_tokens(input_ids, tensors.token_cells, tensors.token_ids)
        token_ids = ops.remove_padding(input_ids, packing)
        logits = self._model(token_ids, self._layer_caches, tensors.attention, packing)
        return self.choose(logits, logits, tensors.sampling, tensors.sample_cells)

    def choose(self, raw: Tensor, steered: Tensor, rows: SamplingRows, cells: Tensor) -> StepResult:
        """Sample from `steered`, keep the tokens for the next step, and score them by `raw`."""
        tokens = ops.sample(steered, rows)
        ops.store_tokens(self.slots.input_ids, cells, tokens)
        return StepResult(raw, tokens, ops.logprobs(raw, tokens, rows.num_logprobs))
