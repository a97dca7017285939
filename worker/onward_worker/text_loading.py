"""From a model's files to a runner that generates text."""

import math

from onward_protocol.control import WorkerConfig, WorkerInfo
from onward_protocol.errors import OnwardError
from onward_worker import drafting
from onward_worker.guidance.grammar import Vocabulary
from onward_worker.guidance.runner import GuidedRunner
from onward_worker.kernels.platforms import Platform
from onward_worker.runner.base import Runner
from onward_worker.sizing import Sizing
from onward_worker.source import Source, choose_bits


def load_text(config: WorkerConfig, platform: Platform, target: Source) -> Runner:
    speculates = _speculates(config)
    sizing = Sizing(config, target.config, platform, target.ranks.world)
    vocabulary = Vocabulary(target.files, target.config.vocab_size, target.config.end_tokens)
    named = drafting.named_source(config, platform, target) if speculates else None
    model = target.build(sizing, choose_bits(config, platform))
    draft = drafting.load(config, platform, sizing, target, model, named) if speculates else None

    def start(limits: WorkerInfo) -> Runner:
        text = GuidedRunner(vocabulary, target.make_step(model, limits), platform, config)
        runner = drafting.speculate(text, draft, platform, config) if speculates else text
        if model.expert_load is not None:
            model.expert_load.zero_()  # Of the trial steps.
        return runner

    block_bytes = target.allocate_cache(model.config, 1).nbytes
    block_bytes += draft.block_bytes if draft else 0
    runner = start(sizing.choose_limits(block_bytes, 4 * math.prod(model.state_shape), start))
    vocabulary.tokenizer.result()
    return runner


def _speculates(config: WorkerConfig) -> bool:
    """Data ranks that share experts cannot: the scheduler must know each step's tokens."""
    if config.rank.data_size == 1:
        return config.draft_length != 0 and not config.standalone
    if config.draft_length or config.draft_model:
        raise OnwardError(
            f"{'--draft-model' if config.draft_model else '--speculate'} cannot be honoured with "
            "both --data-parallel-size and --enable-expert-parallel"
        )
    return False
