"""One step of a text model: the arrays that the host derives, and all that runs on the device."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from onward_protocol.arrays import I32
from onward_protocol.errors import ProtocolError
from onward_protocol.forward import PENDING, BlockCopy, ForwardInput
from onward_protocol.limits import WorkerInfo
from onward_protocol.sampling import DEFERRED, SAMPLE, SETTINGS
from onward_worker.distributed.groups import DPMetadata
from onward_worker.kernels import layout, ops
from onward_worker.kernels.layout import Arrays
from onward_worker.kernels.operands import RowLogprobs, SamplingRows
from onward_worker.layers.context import Context, StepTensors
from onward_worker.layers.kv_cache import KVCache
from onward_worker.models.base import Model
from onward_worker.runner.buckets import most_sequences
from onward_worker.runner.dummy_batches import idle_sampling
from onward_worker.runner.input_embeds import InputEmbeds
from onward_worker.runner.recurrent_states import NO_STATE_ROWS, RecurrentStates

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
    def __init__(
        self,
        model: Model,
        cache: KVCache,
        limits: WorkerInfo,
        states: RecurrentStates | None = None,
    ) -> None:
        """A model with recurrent layers gets `states` of its own, unless it is given another's."""
        if states is None and model.state_shape[0]:
            states = RecurrentStates(limits.num_states, model.state_shape, cache.device)
        self.model, self.cache, self.limits, self.states = model, cache, limits, states
        self.tokens = TokenTable(limits, cache.device)
        self.input_embeds = InputEmbeds(model, limits.max_num_batched_tokens, cache.device)
        self._states = list(states.memory.unbind(1)) if states else []
        self._token_counts = torch.zeros(model.ranks.data.size, dtype=torch.int32, device="cpu")

    def arrays(self, batch: ForwardInput, embed_indices: I32 | None = None) -> Arrays:
        """The values of `StepTensors`. The tokens at `embed_indices` take the input embeds."""
        packed = layout.packing(batch.attention.query_lens, batch.logit_rows)
        copies = batch.block_copy or _NO_COPIES
        return {
            "token_ids": batch.token_ids,
            "positions": batch.positions,
            "sources": copies.sources,
            "destinations": copies.destinations,
            "embed_indices": _NONE if embed_indices is None else embed_indices,
            "token_ranks": self._token_ranks(batch),
            **packed,
            **(self.states.rows(batch) if self.states else NO_STATE_ROWS),
            **_token_rows(batch, packed),
            **self.tokens.cells(batch, packed),
            **layout.paged_layout(batch.attention, packed, self.limits.block_size),
            **_sampling_rows(batch, packed, self.model.lookahead),
        }

    def __call__(self, tensors: StepTensors) -> StepResult:
        self.copy_blocks(tensors)
        return self.forward(tensors)

    def copy_blocks(self, tensors: StepTensors) -> None:
        self.cache.copy_blocks(tensors.sources, tensors.destinations)

    def forward(self, tensors: StepTensors) -> StepResult:
        hidden, shown = self.hidden_states(tensors), self.model.shows_hidden
        logits = self.model.head(ops.rebuild_padding(hidden, tensors.packing) if shown else hidden)
        result = self.sample(logits, logits, tensors.sampling, tensors.sample_cells)
        return result._replace(hidden=hidden) if shown else result

    def hidden_states(self, tensors: StepTensors) -> Tensor:
        ops.store_tokens(self.tokens.input_ids, tensors.token_cells, tensors.token_ids)
        residual = self.model.embed(ops.remove_padding(self.tokens.input_ids, tensors.packing))
        ops.place_rows(residual, tensors.embed_indices, self.input_embeds.rows)
        dp = DPMetadata(self._token_counts, tensors.token_ranks)
        context = Context(
            **vars(tensors), caches=self.cache.layers, states=self._states, dp_metadata=dp
        )
        hidden: Tensor = self.model(residual, context)
        return hidden

    def sample(self, raw: Tensor, logits: Tensor, rows: SamplingRows, cells: Tensor) -> StepResult:
        """Samples from `logits`, keeps the tokens for the next step, and scores them by `raw`."""
        tokens = ops.sample(logits, rows)
        ops.store_tokens(self.tokens.input_ids, cells, tokens)
        return StepResult(raw, tokens, ops.logprobs(raw, tokens, rows.num_logprobs))

    def _token_ranks(self, batch: ForwardInput) -> I32:
        """A dummy batch has no parallel group, so every data rank must run one of its size."""
        ranks, own = self.model.ranks.data, len(batch.token_ids)
        if ranks.size == 1:
            return _NONE
        counts = batch.parallel.token_counts if batch.parallel else np.full(ranks.size, own)
        if len(counts) != ranks.size or counts[ranks.rank] != own:
            raise ProtocolError("token_counts does not fit this rank's batch")
        self._token_counts.numpy()[:] = counts
        return np.arange(ranks.size, dtype=np.int32).repeat(counts)


class TokenTable:
    """Each running sequence's tokens for this step, on the device, in the row of its slot.

    A sampled token stays there until its sequence's next step, so the scheduler can build that step
    without knowing it.
    """

    def __init__(self, limits: WorkerInfo, device: torch.device) -> None:
        self.first_spare = limits.max_num_seqs
        """Rows from here on serve sequences that keep nothing between steps."""
        self._width = limits.max_num_batched_tokens
        shape = (self.first_spare + most_sequences(limits) + 1, self._width)
        self.input_ids = torch.empty(shape, dtype=torch.int32, device=device)
        self.input_ids[:, 0] = 0
        self.nowhere = self.input_ids.numel() - 1
        """The cell that takes unwanted writes."""

    def cells(self, batch: ForwardInput, packed: Arrays) -> Arrays:
        """Each sequence's slot, and where the known tokens and its last row's sample go."""
        rows = packed["batch_id_per_row"]
        if batch.sampling is None:
            slots = self.first_spare + np.arange(batch.meta.num_sequences, dtype=np.int32)
            kept = np.zeros(len(rows), bool)
        else:
            slots, kept = batch.sampling.slots, batch.sampling.targets == SAMPLE
            if batch.meta.max_query_len > 1:
                kept &= _later_rows(packed) == 0
        starts = slots * self._width
        known = starts[packed["batch_id_per_token"]] + layout.columns(packed)
        return {
            "slots": slots,
            "token_cells": np.where(batch.token_ids == PENDING, self.nowhere, known),
            "sample_cells": np.where(kept, starts[rows], self.nowhere),
        }


def _token_rows(batch: ForwardInput, packed: Arrays) -> Arrays:
    """Each token's RoPE offsets and type."""
    tokens, offsets = len(batch.token_ids), batch.position_offsets
    zeros = np.zeros(3 * tokens, np.int32)
    types = zeros[:tokens]
    if batch.embedding is not None and (starts := batch.embedding.second_texts) is not None:
        start = starts[packed["batch_id_per_token"]]
        types = ((start > 0) & (start <= batch.positions)).astype(np.int32)
    return {"position_offsets": zeros if offsets is None else offsets.ravel(), "token_types": types}


def _sampling_rows(batch: ForwardInput, packed: Arrays, lookahead: int) -> Arrays:
    sequence = packed["batch_id_per_row"]
    group = batch.sampling or idle_sampling(batch.meta.num_sequences, len(sequence))
    # The position of the token that a row predicts.
    positions = (batch.attention.cached_lens + batch.attention.query_lens)[sequence]
    if batch.meta.max_query_len > 1:
        positions -= _later_rows(packed)
    # Logits processors run after the step, so it leaves every row to be sampled then.
    targets = group.targets if batch.guidance is None else np.full_like(group.targets, DEFERRED)
    settings = {name: getattr(group, name)[sequence] for name in SETTINGS}
    return {**settings, "targets": targets, "row_positions": positions + lookahead}


def _later_rows(packed: Arrays) -> NDArray[Any]:
    """How many logit rows of the same sequence follow each one."""
    sequence = packed["batch_id_per_row"]
    ends = packed["cu_seqlens_q_output"][1:][sequence]
    later: NDArray[Any] = ends - 1 - np.arange(len(sequence))
    return later
