"""From a model's files and a catalogue to a runner that recommends."""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

from onward_protocol.errors import OnwardError
from onward_protocol.hub.file_watch import FileWatch
from onward_protocol.limits import Recommender, WorkerInfo
from onward_protocol.recommendation import MAX_BEAMS
from onward_worker.loader.model_loader import ModelLoader
from onward_worker.loader.sizing import Sizing
from onward_worker.models.config import DecoderConfig, ModelConfig
from onward_worker.runner.base import Runner
from onward_worker.tasks.recommendation.catalogue import load_catalogue
from onward_worker.tasks.recommendation.runner import RecommendationRunner

_ACCELERATOR_BEAM_TOKENS = 8192
"""The beams of a round, times the tokens of the longest item. The cache keeps room for them."""
_ACCELERATOR_BEAMS = 2048


def load_recommender(loader: ModelLoader, watch: FileWatch) -> Runner:
    config, platform = loader.worker, loader.platform
    assert config.catalogue is not None
    whole = _context(loader.config)
    if (path := Path(config.catalogue_copy or config.catalogue)).is_file():
        watch.add("the catalogue", path)
    catalogue = load_catalogue(config.catalogue, loader.config.vocab_size, config.catalogue_copy)
    # Here --max-model-len, like the limit that is reported, counts the prompt alone.
    if (asked := config.max_model_len) and asked > whole:
        raise OnwardError(f"--max-model-len {asked} is more than a search's context, {whole}")
    if asked or whole < loader.config.max_position_embeddings:
        config = replace(config, max_model_len=min((asked or whole) + catalogue.depth, whole))
    sizing = Sizing(config, loader.config, platform)
    model = loader.build(sizing, loader.bits)
    allocate_cache = partial(loader.allocate_cache, model)
    beams = MAX_BEAMS
    if platform.is_accelerator:
        beams = min(max(_ACCELERATOR_BEAM_TOKENS // catalogue.depth, beams), _ACCELERATOR_BEAMS)

    def start(limits: WorkerInfo) -> Runner:
        if (longest := limits.max_model_len - catalogue.depth) < 1:
            raise OnwardError(
                f"an item of {catalogue.depth} tokens leaves no room for a prompt in a context of "
                f"{limits.max_model_len}"
            )
        recommender = Recommender(len(catalogue))
        limits = replace(
            limits, max_model_len=longest, max_logit_rows=beams, recommender=recommender
        )
        if model.config.decoder_start is not None:
            limits = sizing.with_whole_prompts(limits)
        return RecommendationRunner(model, catalogue, allocate_cache, limits, platform, config)

    return start(sizing.choose_limits(loader.block_bytes(model), 0, start))


def _context(model: ModelConfig) -> int:
    """Beams see their whole prompt, so it must fit in any window."""
    if model.decoder_start is not None:
        return model.max_position_embeddings
    if not isinstance(model, DecoderConfig) or model.state_shape[0]:
        raise OnwardError(
            f"--catalogue cannot be honoured with {model.architecture}: it needs T5, or a decoder "
            "of onward's own families that has no recurrent layers"
        )
    windows = (model.attention(layer).window for layer in range(model.num_hidden_layers))
    context = min(filter(None, (model.max_position_embeddings, *windows)))
    if context < model.max_position_embeddings:
        print(f"onward: the sliding window limits a search to {context} tokens", file=sys.stderr)
    return context
