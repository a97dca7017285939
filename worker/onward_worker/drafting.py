"""Chooses and loads the model that drafts for another."""

import copy
from dataclasses import dataclass, replace

from onward_protocol.control import Quantization, WorkerConfig
from onward_protocol.errors import OnwardError
from onward_worker.discovery import classes_in
from onward_worker.kernels.platforms import Platform
from onward_worker.layers import formats
from onward_worker.models.base import Model
from onward_worker.runner.step import TextStep
from onward_worker.runner.text import TextRunner
from onward_worker.sizing import Sizing
from onward_worker.source import Source, choose_bits
from onward_worker.speculation import drafters
from onward_worker.speculation.drafters.base import Drafter, Means
from onward_worker.speculation.history import History
from onward_worker.speculation.speculator import Speculator

_COPY_ROWS = 16


@dataclass(frozen=True)
class Draft:
    model: Model
    source: Source | None
    """Of its own cache. A coarse copy has none: it shares the target's."""

    @property
    def block_bytes(self) -> int:
        return self.source.allocate_cache(self.model.config, 1).nbytes if self.source else 0

    def start(self, target: TextStep, platform: Platform, config: WorkerConfig) -> TextRunner:
        if self.source:
            step = self.source.make_step(self.model, target.limits)
        else:
            states = copy.copy(target.states)
            states.settles = False
            # It never reads a prompt, so its buffers can be small.
            rows = min(target.limits.max_num_batched_tokens, _COPY_ROWS)
            limits = replace(target.limits, max_num_batched_tokens=rows, max_logit_rows=rows)
            step = TextStep(self.model, target.cache, states, limits)
        if self.model.lookahead and platform.is_accelerator:
            config = replace(config, enforce_eager=True)  # No graph takes input embeddings.
        return TextRunner(step, platform, config)


def speculate(
    target: TextRunner, draft: Draft | None, platform: Platform, config: WorkerConfig
) -> Speculator:
    means = Means(History(target.limits))
    if draft:
        runner = draft.start(target.step, platform, config)
        means = Means(means.history, runner, shares_cache=draft.source is None)
    created = (kind.create(means) for kind in classes_in(drafters.__name__, Drafter))
    end_tokens = target.step.model.config.end_tokens
    return Speculator(
        target, means.history, list(filter(None, created)), config.draft_length, end_tokens
    )


def named_source(config: WorkerConfig, platform: Platform, target: Source) -> Source | None:
    if not config.draft_model:
        return None
    source = Source(
        replace(config, model=config.draft_model, revision=None), platform, target.ranks
    )
    if source.config.vocab_size != target.config.vocab_size:
        raise OnwardError(f"{config.draft_model} and {config.model} differ in vocabulary size")
    if source.config.kv_layers < source.config.num_hidden_layers:
        raise OnwardError(f"{config.draft_model} has recurrent layers, and so cannot draft")
    return source


def load(
    config: WorkerConfig,
    platform: Platform,
    sizing: Sizing,
    target: Source,
    model: Model,
    named: Source | None,
) -> Draft | None:
    """The named model, or else the checkpoint's prediction layer, or else a coarse copy."""
    bits = choose_bits(config, platform)
    if named:
        return Draft(named.build(sizing, bits, drafts=True), named)
    if predictor := model.load_predictor(target.checkpoint):
        model.shows_hidden = True
        return Draft(predictor, target)
    # Reading weights bounds a CPU's decoding, so there a coarse copy is a cheap drafter.
    pays = platform.recorded and model.replayable and config.quantization != Quantization.INT4
    if pays and sizing.has_room_for(target.elements):
        coarse = formats.DRAFT._replace(embedding=bits.embedding)  # So that it is shared.
        return Draft(target.build(sizing, coarse, "Making the draft copy", drafts=True), None)
    return None
