"""Runs steps that read prompts, and then every round of the searches whose prompts they end.

The beams' own keys lie in blocks past the scheduler's. Each round writes the next free slots, and
a beam takes over its parent's list of slots, so no key is ever copied.
"""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from onward_protocol.arrays import I32, ceil_div
from onward_protocol.control import WorkerConfig
from onward_protocol.errors import ProtocolError
from onward_protocol.forward import ForwardInput, ForwardOutput
from onward_protocol.limits import WorkerInfo
from onward_worker.kernels.ops.beam_ops import NO_SLOT
from onward_worker.kernels.platforms import Platform
from onward_worker.models.base import Model
from onward_worker.runner import dummy_batches
from onward_worker.runner.base import Launched, Runner
from onward_worker.tasks.recommendation.catalogue import Catalogue
from onward_worker.tasks.recommendation.search import Beams
from onward_worker.tasks.recommendation.steps import Scored, Steps

Searches = dict[int, Beams]
"""By sequence, in order."""

_ENDED = np.zeros(0, np.int32), np.zeros(0, np.int32)


class RecommendationRunner(Runner):
    def __init__(
        self,
        model: Model,
        catalogue: Catalogue,
        allocate_cache: Callable[[int], Tensor],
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
        self._steps = steps = Steps(model, cache, limits, lineage, platform, config)
        # To compile the kernels, and on an accelerator to reach the peak of memory.
        for batch in dummy_batches.warm_up_batches(limits) if platform.is_accelerator else ():
            steps.read(batch)
        steps.read(dummy_batches.batch([1], [0], [1], limits.block_size))
        padding = np.zeros((rows if platform.is_accelerator else 1, depth), np.int32)
        steps.extend(np.array([len(padding)], np.int32), padding[:, 0], padding, 0)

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
        scored = self._steps.read(batch)
        first: dict[int, I32] = {}
        if scored is None:
            first = {s: np.full(len(beams), self._start, np.int32) for s, beams in searches.items()}
        elif searches:
            choices = self._advance(searches, scored, np.arange(len(searches), dtype=np.int32))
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
            scored = self._steps.extend(counts, tokens, lineage, age)
            choices = self._advance(searches, scored, (counts.cumsum() - counts)[list(searches)])
            parents, tokens = map(np.concatenate, zip(*choices, strict=True))
            lineage, free, age = lineage[parents], free + len(slots), age + 1

    def _advance(self, searches: Searches, scored: Scored, starts: I32) -> list[tuple[I32, I32]]:
        """Given each search's first row, returns its new beams' parents' rows, and their tokens."""
        rows, tokens = zip(*(beams.candidates() for beams in searches.values()), strict=True)
        counts = np.array([len(own) for own in rows])
        every_row = np.concatenate(rows) + starts.repeat(counts)
        logprobs = scored.logprobs(every_row, np.concatenate(tokens), self._steps.buffer)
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
