"""Prefills prompts, and then runs every round of the beam searches whose prompts have ended.

The beams' own keys lie in blocks past the scheduler's. Each round writes the next free slots, and
a beam takes over its parent's list of slots, so no key is ever copied.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from onward_protocol.arrays import F32, I32, I32Matrix, ceil_div
from onward_protocol.control import WorkerConfig
from onward_protocol.errors import ProtocolError
from onward_protocol.forward import ForwardInput, ForwardOutput
from onward_protocol.limits import WorkerInfo
from onward_worker.distributed.groups import DPMetadata
from onward_worker.kernels import layout, ops
from onward_worker.kernels.ops import NO_SLOT
from onward_worker.kernels.platforms import Platform
from onward_worker.layers.context import Context, StepTensors
from onward_worker.layers.kv_cache import KVCache
from onward_worker.models.base import Model
from onward_worker.runner import dummy_batches
from onward_worker.runner.base import Launched, Runner
from onward_worker.runner.buffers import StepBuffer, StepExecutor, is_recorded, make_buffer
from onward_worker.tasks.recommendation.catalogue import Catalogue
from onward_worker.tasks.recommendation.search import Beams

_NONE = np.zeros(0, np.int32)

Searches = dict[int, Beams]
"""By sequence, in order."""

_ENDED = np.zeros(0, np.int32), np.zeros(0, np.int32)


class BeamLogits(NamedTuple):
    """On the device, until the step runs again."""

    logits: Tensor
    anchors: Tensor
    """Each row's logprob of token 0, from which its others follow."""

    def logprobs(self, rows: NDArray[np.integer], tokens: I32, buffer: StepBuffer) -> F32:
        rows_there, tokens_there = buffer.upload(np.stack([rows, tokens], dtype=np.int64))
        gaps = self.logits[rows_there, tokens_there].float() - self.logits[rows_there, 0].float()
        return (gaps + self.anchors[rows_there]).cpu().numpy()


class SearchSteps:
    """All that a search runs on the device: one step that prefills, and one for each round."""

    def __init__(
        self,
        model: Model,
        cache: KVCache,
        limits: WorkerInfo,
        lineage: Tensor,
        platform: Platform,
        config: WorkerConfig,
    ) -> None:
        """`lineage` is room for that of the largest round."""
        self._model, self._cache, self._lineage = model, cache, lineage
        self._layers, self._block_size = cache.layers, limits.block_size
        tokens = max(limits.max_num_batched_tokens, len(lineage))
        rows = max(limits.max_num_seqs, len(lineage))
        roomy = replace(limits, max_num_batched_tokens=tokens, max_logit_rows=rows)
        self.buffer = make_buffer(roomy, cache.device, platform)
        self._recorded = is_recorded(model, platform, config)
        self._run_prefill = StepExecutor(self._prefill_step, self.buffer, self._recorded).run
        self._run_decode = StepExecutor(self._decode_step, self.buffer, self._recorded).run

    def prefill(self, batch: ForwardInput) -> BeamLogits | None:
        """An encoder scores nothing."""
        self._batch, packed = batch, layout.packing(batch.attention.query_lens, batch.logit_rows)
        self._pages = layout.paged_layout(batch.attention, packed, self._block_size)
        if (copies := batch.block_copy) is not None:
            packed |= {"sources": copies.sources, "destinations": copies.destinations}
        return self._run_prefill(batch, self._arrays(batch.token_ids, batch.positions, packed))

    def decode(self, beams: I32, tokens: I32, lineage: I32Matrix, age: int) -> BeamLogits:
        """Each sequence of the last prefill has so many `beams`, which had `age` tokens so far."""
        attention, packed = self._batch.attention, layout.packing(beams, beams)
        positions = (attention.cached_lens + attention.query_lens + age).repeat(beams)
        self._lineage[: len(tokens)] = self.buffer.upload(lineage)
        packed["cache_slots"] = lineage[:, 0]
        return self._run_decode(self._batch, self._arrays(tokens, positions, packed))

    def _arrays(self, tokens: I32, positions: I32, packed: layout.Arrays) -> layout.Arrays:
        zeros = np.zeros_like(packed["batch_id_per_row"])
        arrays: layout.Arrays = defaultdict(lambda: _NONE, self._pages | packed)
        arrays.update(token_ids=tokens, positions=positions, targets=zeros, num_logprobs=zeros)
        arrays["position_offsets"] = np.zeros(3 * len(tokens), np.int32)
        return arrays

    def _prefill_step(self, tensors: StepTensors) -> BeamLogits | None:
        self._cache.copy_blocks(tensors.sources, tensors.destinations)
        residual, context = self._model.embed(tensors.token_ids), self._context(tensors)
        if self._model.config.decoder_start is not None:
            self._model.encode(residual, context)
            return None
        return self._score(self._model(residual, context), tensors)

    def _decode_step(self, tensors: StepTensors) -> BeamLogits:
        lineage = self._lineage if self._recorded else self._lineage[: len(tensors.token_ids)]
        context = replace(self._context(tensors), lineage=lineage)
        return self._score(self._model(self._model.embed(tensors.token_ids), context), tensors)

    def _context(self, tensors: StepTensors) -> Context:
        alone = DPMetadata(tensors.token_ranks, tensors.token_ranks)
        return Context(**vars(tensors), caches=self._layers, states=[], dp_metadata=alone)

    def _score(self, hidden: Tensor, tensors: StepTensors) -> BeamLogits:
        logits, rows = self._model.head(hidden), tensors.sampling
        return BeamLogits(logits, ops.logprobs(logits, rows.targets, rows.num_logprobs).chosen)


class RecommendationRunner(Runner):
    def __init__(
        self,
        model: Model,
        catalogue: Catalogue,
        allocate_cache: Callable[[int], KVCache],
        limits: WorkerInfo,
        platform: Platform,
        config: WorkerConfig,
    ) -> None:
        """A round has up to `limits.max_logit_rows` beams, which the widest search must fit."""
        self.limits, self._catalogue, self._platform = limits, catalogue, platform
        self._start = model.config.decoder_start
        rows, depth = limits.max_logit_rows, catalogue.depth
        cache = allocate_cache(limits.num_blocks + ceil_div(rows * depth, limits.block_size))
        lineage = torch.zeros(rows, depth, dtype=torch.int32, device=cache.device)
        self._steps = steps = SearchSteps(model, cache, limits, lineage, platform, config)
        # To compile the kernels, and on an accelerator to reach the peak of memory.
        for batch in dummy_batches.warm_up_batches(limits) if platform.is_accelerator else ():
            steps.prefill(batch)
        steps.prefill(dummy_batches.batch([1], [0], [1], limits.block_size))
        padding = np.zeros((rows if platform.is_accelerator else 1, depth), np.int32)
        steps.decode(np.array([len(padding)], np.int32), padding[:, 0], padding, 0)

    @property
    def summary(self) -> str:
        items, context = len(self._catalogue), self.limits.max_model_len
        return f"it recommends among {items:,} items, for prompts of up to {context:,} tokens"

    def will_wait(self, batch: ForwardInput) -> bool:
        return batch.recommendation is not None

    def launch(self, batch: ForwardInput) -> Launched:
        self._check(batch)
        wanted = batch.recommendation.searches if batch.recommendation else ()
        sequences = np.flatnonzero(batch.logit_rows).tolist()
        searches = {s: Beams(self._catalogue, w) for s, w in zip(sequences, wanted, strict=True)}
        logits = self._steps.prefill(batch)
        first: dict[int, I32] = {}
        if logits is None:
            first = {s: np.full(len(beams), self._start, np.int32) for s, beams in searches.items()}
        elif searches:
            choices = self._advance(searches, logits, np.arange(len(searches), dtype=np.int32))
            first = {s: tokens for s, (_, tokens) in zip(searches, choices, strict=True)}
        widths = [search.width for search in wanted]
        for group in _groups(sequences, widths, self.limits.max_logit_rows):
            tokens = np.concatenate([first[sequence] for sequence in group])
            self._search({s: searches[s] for s in group}, tokens, batch.meta.num_sequences)
        found = tuple(beams.found() for beams in searches.values())
        return Launched.on(
            self._platform, ForwardOutput(batch.meta.batch_id, recommendations=found)
        )

    def _search(self, searches: Searches, tokens: I32, sequences: int) -> None:
        """From each beam's first token to the end."""
        free, age = self.limits.num_blocks * self.limits.block_size, 0
        lineage = np.full((len(tokens), self._catalogue.depth), NO_SLOT, np.int32)
        while len(tokens):
            slots = np.arange(free, free + len(tokens), dtype=np.int32)
            lineage = np.column_stack([slots, lineage[:, :-1]])
            counts = np.zeros(sequences, np.int32)
            counts[list(searches)] = [len(beams) for beams in searches.values()]
            logits = self._steps.decode(counts, tokens, lineage, age)
            choices = self._advance(searches, logits, (counts.cumsum() - counts)[list(searches)])
            parents, tokens = map(np.concatenate, zip(*choices, strict=True))
            lineage, free, age = lineage[parents], free + len(slots), age + 1

    def _advance(
        self, searches: Searches, logits: BeamLogits, starts: I32
    ) -> list[tuple[I32, I32]]:
        """Given each search's first row, returns its new beams' parents' rows, and their tokens."""
        rows, tokens = zip(*(beams.candidates() for beams in searches.values()), strict=True)
        counts = np.array([len(own) for own in rows])
        every_row = np.concatenate(rows) + starts.repeat(counts)
        logprobs = logits.logprobs(every_row, np.concatenate(tokens), self._steps.buffer)
        parts = zip(searches.values(), np.split(logprobs, counts.cumsum()[:-1]), strict=True)
        choices = (beams.advance(own) if beams else _ENDED for beams, own in parts)
        return [(p + start, new) for (p, new), start in zip(choices, starts, strict=True)]

    def _check(self, batch: ForwardInput) -> None:
        inputs = batch.embedding and batch.embedding.inputs
        unanswered = batch.recommendation is None and batch.logit_rows.any()
        if unanswered or any((batch.sampling, batch.selection, inputs)):
            raise ProtocolError("this worker only answers prompts of tokens with recommendations")
        if not self.limits.batching.caches_prefixes and batch.attention.cached_lens.any():
            raise ProtocolError("this model's encoder needs each prompt whole in its step")


def _groups(sequences: list[int], widths: list[int], most: int) -> Iterator[list[int]]:
    """Runs of the searches whose beams fit in one round."""
    first = total = 0
    for index, width in enumerate(widths):
        if (total := total + width) > most:
            yield sequences[first:index]
            first, total = index, width
    if sequences:
        yield sequences[first:]
