"""All that a search runs on the device: one step that reads prompts, and one for each round."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from onward_protocol.arrays import F32, I32, I32Matrix
from onward_protocol.control import WorkerConfig
from onward_protocol.forward import ForwardInput
from onward_protocol.limits import WorkerInfo
from onward_worker.kernels import layout, ops
from onward_worker.kernels.collectives import DPMetadata
from onward_worker.kernels.platforms import Platform
from onward_worker.layers.context import Context, StepTensors
from onward_worker.models.base import Model
from onward_worker.runner.buffers import StepBuffer, StepExecutor, is_recorded, make_buffer

_NONE = np.zeros(0, np.int32)


class Scored(NamedTuple):
    """On the device, until the step runs again."""

    logits: Tensor
    anchors: Tensor
    """Each row's logprob of token 0, from which its others follow."""

    def logprobs(self, rows: NDArray[np.integer], tokens: I32, buffer: StepBuffer) -> F32:
        rows_there, tokens_there = buffer.upload(np.stack([rows, tokens], dtype=np.int64))
        gaps = self.logits[rows_there, tokens_there].float() - self.logits[rows_there, 0].float()
        return (gaps + self.anchors[rows_there]).cpu().numpy()


class Steps:
    def __init__(
        self,
        model: Model,
        cache: Tensor,
        limits: WorkerInfo,
        lineage: Tensor,
        platform: Platform,
        config: WorkerConfig,
    ) -> None:
        """`lineage` is room for that of the largest round."""
        self._model, self._cache, self._lineage = model, cache, lineage
        self._layers, self._block_size = list(cache.unbind(1)), limits.block_size
        tokens = max(limits.max_num_batched_tokens, len(lineage))
        rows = max(limits.max_num_seqs, len(lineage))
        roomy = replace(limits, max_num_batched_tokens=tokens, max_logit_rows=rows)
        self.buffer = make_buffer(roomy, cache.device, platform)
        self._recorded = is_recorded(model, platform, config)
        self._read = StepExecutor(self._prompts, self.buffer, self._recorded).run
        self._extend = StepExecutor(self._round, self.buffer, self._recorded).run

    def read(self, batch: ForwardInput) -> Scored | None:
        """An encoder scores nothing."""
        self._batch, packed = batch, layout.packing(batch.attention.query_lens, batch.logit_rows)
        self._pages = layout.paged_layout(batch.attention, packed, self._block_size)
        if (copies := batch.block_copy) is not None:
            packed |= {"sources": copies.sources, "destinations": copies.destinations}
        return self._read(batch, self._arrays(batch.token_ids, batch.positions, packed))

    def extend(self, beams: I32, tokens: I32, lineage: I32Matrix, age: int) -> Scored:
        """Each sequence that was last read has so many `beams`, which had `age` tokens so far."""
        attention, packed = self._batch.attention, layout.packing(beams, beams)
        positions = (attention.cached_lens + attention.query_lens + age).repeat(beams)
        self._lineage[: len(tokens)] = self.buffer.upload(lineage)
        packed["cache_slots"] = lineage[:, 0]
        return self._extend(self._batch, self._arrays(tokens, positions, packed))

    def _arrays(self, tokens: I32, positions: I32, packed: layout.Arrays) -> layout.Arrays:
        zeros = np.zeros_like(packed["batch_id_per_row"])
        arrays: layout.Arrays = defaultdict(lambda: _NONE, self._pages | packed)
        arrays.update(token_ids=tokens, positions=positions, targets=zeros, num_logprobs=zeros)
        arrays["position_offsets"] = np.zeros(3 * len(tokens), np.int32)
        return arrays

    def _prompts(self, tensors: StepTensors) -> Scored | None:
        ops.copy_blocks(self._cache, tensors.sources, tensors.destinations)
        residual, context = self._model.embed(tensors.token_ids), self._context(tensors)
        if self._model.config.decoder_start is not None:
            self._model.encode(residual, context)
            return None
        return self._score(self._model(residual, context), tensors)

    def _round(self, tensors: StepTensors) -> Scored:
        lineage = self._lineage if self._recorded else self._lineage[: len(tensors.token_ids)]
        context = replace(self._context(tensors), lineage=lineage)
        return self._score(self._model(self._model.embed(tensors.token_ids), context), tensors)

    def _context(self, tensors: StepTensors) -> Context:
        alone = DPMetadata(tensors.token_ranks, tensors.token_ranks)
        return Context(**vars(tensors), caches=self._layers, states=[], crowd=alone)

    def _score(self, hidden: Tensor, tensors: StepTensors) -> Scored:
        logits, rows = self._model.head(hidden), tensors.sampling
        return Scored(logits, ops.logprobs(logits, rows.targets, rows.num_logprobs).chosen)
