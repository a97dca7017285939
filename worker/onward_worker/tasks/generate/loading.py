"""From a model's files to a runner that generates text, with the model that drafts for it."""

import math
from dataclasses import replace

from onward_protocol.control import Quantization, WorkerConfig
from onward_protocol.errors import OnwardError
from onward_protocol.hub.model_files import ModelFiles
from onward_protocol.limits import WorkerInfo
from onward_worker.loader.model_loader import ModelLoader
from onward_worker.loader.sizing import Sizing
from onward_worker.models.base import Model
from onward_worker.runner.base import Runner
from onward_worker.runner.step import TextStep
from onward_worker.tasks.generate.guidance.vocabulary import Vocabulary
from onward_worker.tasks.generate.runner import TextRunner
from onward_worker.tasks.generate.speculation.drafters import ModelDrafter, MTPDrafter, NgramDrafter
from onward_worker.tasks.generate.speculation.drafts import Drafter, TokenHistory
from onward_worker.tasks.generate.speculation.runner import SpeculativeRunner
from onward_worker.weights import formats

_SELF_DRAFT_ROWS = 16


def load_text(loader: ModelLoader, draft: ModelFiles | None) -> Runner:
    config, platform, shape = loader.worker, loader.platform, loader.config
    draft_loader = DraftLoader(loader, draft)
    sizing = Sizing(config, shape, platform, loader.ranks.world)
    vocabulary = Vocabulary(loader.files, shape.vocab_size, shape.end_tokens)
    draft_loader.fetch()
    model = loader.build(sizing, loader.bits)
    draft_loader.load(sizing, model)

    def start(limits: WorkerInfo) -> Runner:
        limits = replace(limits, takes_images=shape.takes_images, has_experts=bool(shape.experts))
        step = TextStep(model, loader.allocate_cache(model, limits.num_blocks), limits)
        runner = draft_loader.wrap(TextRunner(step, platform, config, vocabulary))
        if model.expert_load is not None:
            model.expert_load.zero_()  # Of the dummy batches.
        return runner

    block_bytes = loader.block_bytes(model) + draft_loader.block_bytes
    runner = start(sizing.choose_limits(block_bytes, 4 * math.prod(model.state_shape), start))
    vocabulary.tokenizer.result()
    return runner


class DraftLoader:
    """Chooses and loads the model that drafts for another.

    It is made before any weights are loaded, so that a wrong flag is refused at once.
    """

    def __init__(self, target: ModelLoader, files: ModelFiles | None) -> None:
        self._target, self._is_wanted = target, _speculates(target.worker)
        self._model: Model | None = None
        self._loader = _draft_model_loader(target, files) if files and self._is_wanted else None
        """For a model with its own KV cache. A self-draft has none: it shares the target's."""

    def fetch(self) -> None:
        """So that a fault in the named model's weights is found before the target's have loaded."""
        if self._loader:
            _ = self._loader.checkpoint

    def load(self, sizing: Sizing, model: Model) -> None:
        """The named model, or else the checkpoint's MTP layer, or else a self-draft."""
        if not self._is_wanted:
            return
        target = self._target
        # Reading weights bounds a CPU's decoding, so there the target at fewer bits drafts cheaply.
        # Of quantized weights nothing much cheaper is left, and transformers' code is too slow.
        is_small = target.worker.quantization == Quantization.INT4 or target.checkpoint.has_codes
        can_shrink = model.replayable and not is_small
        elements = model.weights.elements
        if self._loader:
            self._model = self._loader.build(sizing, target.bits, drafts=True)
        elif predictor := target.build_predictor(model):
            self._model, self._loader, model.shows_hidden = predictor, target, True
        elif target.platform.packs_weights and can_shrink and sizing.has_room_for(elements):
            bits = formats.DRAFT._replace(embedding=target.bits.embedding)  # So it is shared.
            self._model = target.build(sizing, bits, "Making the self-draft", drafts=True)

    @property
    def block_bytes(self) -> int:
        return self._loader.block_bytes(self._model) if self._loader and self._model else 0

    def wrap(self, runner: TextRunner) -> Runner:
        if not self._is_wanted:
            return runner
        history = TokenHistory(runner.limits)
        drafters: list[Drafter] = [NgramDrafter(history)]
        if self._model:
            draft = self._make_runner(self._model, runner.step)
            if self._model.lookahead:
                drafters.append(MTPDrafter(history, draft))
            else:
                drafters.append(ModelDrafter(history, draft, shares_cache=self._loader is None))
        length, end_tokens = self._target.worker.draft_length, self._target.config.end_tokens
        return SpeculativeRunner(runner, history, drafters, length, end_tokens)

    def _make_runner(self, model: Model, target: TextStep) -> TextRunner:
        platform, config = self._target.platform, self._target.worker
        if self._loader:
            cache = self._loader.allocate_cache(model, target.limits.num_blocks)
            step = TextStep(model, cache, target.limits)
        else:
            states = target.states.for_drafts() if target.states else None
            # It never prefills, so its buffers can be small.
            rows = min(target.limits.max_num_batched_tokens, _SELF_DRAFT_ROWS)
            limits = replace(target.limits, max_num_batched_tokens=rows, max_logit_rows=rows)
            step = TextStep(model, target.cache, limits, states)
        if model.lookahead and platform.is_accelerator:
            config = replace(config, enforce_eager=True)  # No graph takes input embeddings.
        return TextRunner(step, platform, config)


def _speculates(config: WorkerConfig) -> bool:
    """Data ranks that share experts cannot: the scheduler must know each step's tokens."""
    return config.draft_length != 0 and not config.standalone and config.rank.data_size == 1


def _draft_model_loader(target: ModelLoader, files: ModelFiles) -> ModelLoader:
    config = target.worker
    loader = ModelLoader(config, target.platform, files)
    loader.ranks = target.ranks
    if loader.config.vocab_size != target.config.vocab_size:
        raise OnwardError(f"{config.draft_model} and {config.model} differ in vocabulary size")
    if loader.config.kv_layers < loader.config.num_hidden_layers:
        raise OnwardError(f"{config.draft_model} has recurrent layers, and so cannot draft")
    return loader
