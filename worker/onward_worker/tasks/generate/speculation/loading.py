"""Chooses and loads the model that drafts for another."""

from dataclasses import replace

from onward_protocol.control import Quantization, WorkerConfig
from onward_protocol.errors import OnwardError
from onward_protocol.hub.model_files import ModelFiles
from onward_worker.loader.model_loader import ModelLoader
from onward_worker.loader.sizing import Sizing
from onward_worker.models.base import Model
from onward_worker.runner.base import Runner
from onward_worker.runner.step import TextStep
from onward_worker.tasks.generate.runner import TextRunner
from onward_worker.tasks.generate.speculation.drafters import ModelDrafter, MTPDrafter, NgramDrafter
from onward_worker.tasks.generate.speculation.drafts import Drafter, TokenHistory
from onward_worker.tasks.generate.speculation.runner import SpeculativeRunner
from onward_worker.weights import formats

_COPY_ROWS = 16


class DraftLoader:
    """Made before any weights are loaded, so that a wrong flag is refused at once."""

    def __init__(self, target: ModelLoader, files: ModelFiles | None) -> None:
        self._target, self._is_wanted = target, _speculates(target.worker)
        self._model: Model | None = None
        self._source = _named_source(target, files) if files and self._is_wanted else None
        """Of that model's own cache. A coarse copy has none: it shares the target's."""

    def fetch(self) -> None:
        """So that a fault in the named model's weights is found before the target's have loaded."""
        if self._source:
            _ = self._source.checkpoint

    def load(self, sizing: Sizing, model: Model) -> None:
        """The named model, or else the checkpoint's prediction layer, or else a coarse copy."""
        if not self._is_wanted:
            return
        target = self._target
        # Reading weights bounds a CPU's decoding, so there a coarse copy is a cheap drafter.
        is_finer = model.replayable and target.worker.quantization != Quantization.INT4
        elements = model.weights.elements
        if self._source:
            self._model = self._source.build(sizing, target.bits, drafts=True)
        elif predictor := target.build_predictor(model):
            self._model, self._source, model.shows_hidden = predictor, target, True
        elif target.platform.packs_weights and is_finer and sizing.has_room_for(elements):
            coarse = formats.DRAFT._replace(embedding=target.bits.embedding)  # So it is shared.
            self._model = target.build(sizing, coarse, "Making the draft copy", drafts=True)

    @property
    def block_bytes(self) -> int:
        return self._source.block_bytes(self._model) if self._source and self._model else 0

    def wrap(self, runner: TextRunner) -> Runner:
        if not self._is_wanted:
            return runner
        history = TokenHistory(runner.limits)
        drafters: list[Drafter] = [NgramDrafter(history)]
        if self._model:
            draft = self._start(self._model, runner.step)
            if self._model.lookahead:
                drafters.append(MTPDrafter(history, draft))
            else:
                drafters.append(ModelDrafter(history, draft, shares_cache=self._source is None))
        length, end_tokens = self._target.worker.draft_length, self._target.config.end_tokens
        return SpeculativeRunner(runner, history, drafters, length, end_tokens)

    def _start(self, model: Model, target: TextStep) -> TextRunner:
        platform, config = self._target.platform, self._target.worker
        if self._source:
            cache = self._source.allocate_cache(model, target.limits.num_blocks)
            step = TextStep(model, cache, target.limits)
        else:
            states = target.states.for_drafts() if target.states else None
            # It never reads a prompt, so its buffers can be small.
            rows = min(target.limits.max_num_batched_tokens, _COPY_ROWS)
            limits = replace(target.limits, max_num_batched_tokens=rows, max_logit_rows=rows)
            step = TextStep(model, target.cache, limits, states)
        if model.lookahead and platform.is_accelerator:
            config = replace(config, enforce_eager=True)  # No graph takes input embeddings.
        return TextRunner(step, platform, config)


def _speculates(config: WorkerConfig) -> bool:
    """Data ranks that share experts cannot: the scheduler must know each step's tokens."""
    return config.draft_length != 0 and not config.standalone and config.rank.data_size == 1


def _named_source(target: ModelLoader, files: ModelFiles) -> ModelLoader:
    config = target.worker
    source = ModelLoader(config, target.platform, files)
    source.ranks = target.ranks
    if source.config.vocab_size != target.config.vocab_size:
        raise OnwardError(f"{config.draft_model} and {config.model} differ in vocabulary size")
    if source.config.kv_layers < source.config.num_hidden_layers:
        raise OnwardError(f"{config.draft_model} has recurrent layers, and so cannot draft")
    return source
