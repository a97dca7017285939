"""Runs steps that prefill whole texts, and answers each text with one vector."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from onward_protocol.arrays import I32
from onward_protocol.control import WorkerConfig
from onward_protocol.errors import ProtocolError
from onward_protocol.forward import ForwardInput, ForwardOutput
from onward_protocol.limits import WorkerInfo
from onward_worker.kernels.platforms import Platform
from onward_worker.runner import dummy_batches
from onward_worker.runner.base import Launched, Runner
from onward_worker.runner.buffers import StepExecutor, is_recorded, make_buffer
from onward_worker.runner.step import TextStep
from onward_worker.tasks.pooling.config import Mode, PoolerConfig
from onward_worker.tasks.pooling.head import PoolerHead


class PoolingRunner(Runner):
    def __init__(
        self,
        step: TextStep,
        pooler: PoolerConfig,
        head: PoolerHead,
        platform: Platform,
        config: WorkerConfig,
    ) -> None:
        model, limits = step.model, step.limits
        self._step, self.limits, self._platform = step, limits, platform
        self._pooler, self._head = pooler, head
        # Where one row of each text is wanted, the last layer finishes only those.
        self._reads_all_rows = model.shows_hidden = pooler.modes not in (["cls"], ["lasttoken"])
        self._buffer = make_buffer(limits, step.cache.device, platform)
        self._executor = StepExecutor(
            step.hidden_states, self._buffer, is_recorded(model, platform, config)
        )
        for lens in _warm_up_lengths(limits) if platform.is_accelerator else [[1]]:
            self.run(dummy_batches.batch(lens, [0] * len(lens), [1] * len(lens), limits.block_size))

    @property
    def summary(self) -> str:
        work = "embeds texts" if self._pooler.score_activation is None else "scores pairs"
        return f"it {work} of up to {self.limits.max_model_len:,} tokens"

    def launch(self, batch: ForwardInput) -> Launched:
        _check(batch)
        arrays, count = self._step.arrays(batch), batch.meta.num_sequences
        starts, skipped = arrays["cu_seqlens_q"][:-1], np.zeros(count, np.int32)
        if self._pooler.score_activation is None:
            # Its second text is what follows a prompt, and has the same type.
            arrays["token_types"] = np.zeros_like(batch.token_ids)
            if batch.embedding is not None and batch.embedding.second_texts is not None:
                skipped = np.minimum(batch.embedding.second_texts, batch.attention.query_lens - 1)
        if self._reads_all_rows:
            hidden = self._executor.run(batch, arrays)[: len(batch.token_ids)].float()
            parts = [self._pool(hidden, batch, starts, skipped, m) for m in self._pooler.modes]
            pooled = torch.cat(parts, dim=1)
        else:
            # `rebuild_padding` counts back from each sequence's end by these bounds.
            chosen = self._choose(batch, starts, skipped, self._pooler.modes[0])
            arrays["cu_seqlens_q_output"][1:] += batch.attention.query_lens - 1 - chosen
            pooled = self._executor.run(batch, arrays)[:count].float()
        vectors = self._buffer.fetch(self._head(pooled), count)
        return Launched.on(self._platform, ForwardOutput(batch.meta.batch_id, vectors))

    def _choose(self, batch: ForwardInput, starts: I32, skipped: I32, mode: Mode) -> I32:
        """The one token of each text that stands for it."""
        if mode == "cls":
            return skipped
        if self._pooler.padding is None:
            return batch.attention.query_lens - 1
        real = _columns(batch, starts) * (batch.token_ids != self._pooler.padding)
        return np.maximum.reduceat(real, starts)

    def _pool(
        self, hidden: Tensor, batch: ForwardInput, starts: I32, skipped: I32, mode: Mode
    ) -> Tensor:
        """Each text is a bag of rows, which `embedding_bag` goes through in order."""
        upload, lens = self._buffer.upload, batch.attention.query_lens
        if mode in ("cls", "lasttoken"):
            return hidden[upload(starts + self._choose(batch, starts, skipped, mode))]
        columns, counts = _columns(batch, starts), lens - skipped
        rows = np.flatnonzero(columns >= skipped.repeat(lens))
        bags = (upload(rows), hidden, upload(counts.cumsum() - counts))
        if mode in ("max", "mean"):
            return functional.embedding_bag(*bags, mode=mode)
        if mode == "weightedmean":
            weights = (columns[rows] + 1) / (counts * (skipped + 1.0 + lens) / 2).repeat(counts)
        else:
            weights = (counts**-0.5).repeat(counts)
        shares = upload(weights.astype(np.float32))
        return functional.embedding_bag(*bags, mode="sum", per_sample_weights=shares)


def _warm_up_lengths(limits: WorkerInfo) -> list[list[int]]:
    """The largest step, for the peak of memory; then sizes that double, to compile kernels."""
    context = limits.max_model_len
    fullest = min(limits.max_num_batched_tokens // context, limits.max_num_seqs)
    return [[context] * fullest, *([2**power] for power in range(context.bit_length()))]


def _columns(batch: ForwardInput, starts: I32) -> I32:
    """Each token's index in its text."""
    lens = batch.attention.query_lens
    return np.arange(len(batch.token_ids), dtype=np.int32) - starts.repeat(lens)


def _check(batch: ForwardInput) -> None:
    attention, group = batch.attention, batch.embedding
    if attention.cached_lens.any() or not attention.query_lens.all():
        raise ProtocolError("this model keeps no cache: each sequence must be whole in its step")
    extras = (batch.sampling, batch.selection, batch.block_copy, group and group.inputs)
    if any(extras) or np.count_nonzero(batch.logit_rows != 1):
        raise ProtocolError("this model only answers each sequence's tokens with one row")
