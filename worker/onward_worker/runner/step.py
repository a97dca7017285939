"""One step of a text model: the arrays that it needs, and all that runs on the device."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from onward_protocol.arrays import I32
from onward_protocol.errors import ProtocolError
from onward_protocol.forward import BlockCopy, ForwardInput
from onward_protocol.limits import WorkerInfo
from onward_worker.kernels import layout, ops
from onward_worker.kernels.collectives import DPMetadata
from onward_worker.kernels.operands import RowLogprobs, SamplingRows
from onward_worker.layers.context import Context, StepTensors
from onward_worker.models.base import Model
from onward_worker.runner import derive
from onward_worker.runner.input_embeds import InputEmbeds
from onward_worker.runner.slots import SlotTable
from onward_worker.runner.states import StateTable

_NONE = np.zeros(0, np.int32)
_NO_COPIES = BlockCopy(_NONE, _NONE)


class StepResult(NamedTuple):
    """On the device. Rows past the batch's own mean nothing."""

    logits: Tensor
    tokens: Tensor
    logprobs: RowLogprobs
    hidden: Tensor | None = None
    """A row for each token, if the model shows them."""


class TextStep:
    def __init__(self, model: Model, cache: Tensor, states: StateTable, limits: WorkerInfo) -> None:
        self.model, self.cache, self.states, self.limits = model, cache, states, limits
        self.slots = SlotTable(limits, cache.device)
        self.feed = InputEmbeds(model, limits.max_num_batched_tokens, cache.device)
        self._caches, self._states = list(cache.unbind(1)), list(states.memory.unbind(1))
        self._token_counts = torch.zeros(model.ranks.data.size, dtype=torch.int32, device="cpu")

    def arrays(self, batch: ForwardInput) -> layout.Arrays:
        packed = layout.packing(batch.attention.query_lens, batch.logit_rows)
        copies = batch.block_copy or _NO_COPIES
        return {
            "token_ids": batch.token_ids,
            "positions": batch.positions,
            "sources": copies.sources,
            "destinations": copies.destinations,
            "given_tokens": self.feed.token_indices,
            "token_ranks": self._count_tokens(batch),
            **packed,
            **self.states.rows(batch),
            **derive.token_rows(batch, packed),
            **self.slots.cells(batch, packed),
            **layout.paged_layout(batch.attention, packed, self.limits.block_size),
            **derive.sampling_rows(batch, packed, self.model.lookahead),
        }

    def __call__(self, tensors: StepTensors) -> StepResult:
        self.copy_blocks(tensors)
        return self.forward(tensors)

    def copy_blocks(self, tensors: StepTensors) -> None:
        ops.copy_blocks(self.cache, tensors.sources, tensors.destinations)

    def forward(self, tensors: StepTensors) -> StepResult:
        hidden, shown = self.read(tensors), self.model.shows_hidden
        logits = self.model.head(ops.rebuild_padding(hidden, tensors.packing) if shown else hidden)
        result = self.choose(logits, logits, tensors.sampling, tensors.sample_cells)
        return result._replace(hidden=hidden) if shown else result

    def read(self, tensors: StepTensors) -> Tensor:
        """From tokens to hidden states."""
        ops.store_tokens(self.slots.input_ids, tensors.token_cells, tensors.token_ids)
        residual = self.model.embed(ops.remove_padding(self.slots.input_ids, tensors.packing))
        ops.place_rows(residual, tensors.given_tokens, self.feed.rows)
        crowd = DPMetadata(self._token_counts, tensors.token_ranks)
        context = Context(**vars(tensors), caches=self._caches, states=self._states, crowd=crowd)
        hidden: Tensor = self.model(residual, context)
        return hidden

    def choose(self, raw: Tensor, steered: Tensor, rows: SamplingRows, cells: Tensor) -> StepResult:
        """Sample from `steered`, keep the tokens for the next step, and score them by `raw`."""
        tokens = ops.sample(steered, rows)
        ops.store_tokens(self.slots.input_ids, cells, tokens)
        return StepResult(raw, tokens, ops.logprobs(raw, tokens, rows.num_logprobs))

    def _count_tokens(self, batch: ForwardInput) -> I32:
        """Without the parallel group, as in a trial, every data rank must have a like batch."""
        ranks, own = self.model.ranks.data, len(batch.token_ids)
        if ranks.size == 1:
            return _NONE
        counts = batch.parallel.token_counts if batch.parallel else np.full(ranks.size, own)
        if len(counts) != ranks.size or counts[ranks.rank] != own:
            raise ProtocolError("token_counts does not fit this rank's batch")
        self._token_counts.numpy()[:] = counts
        return np.arange(ranks.size, dtype=np.int32).repeat(counts)
