"""From a model's files to a runner that generates text."""

import math
from dataclasses import replace

from onward_protocol.hub.model_files import ModelFiles
from onward_protocol.limits import WorkerInfo
from onward_worker.loader.model_loader import ModelLoader
from onward_worker.loader.sizing import Sizing
from onward_worker.runner.base import Runner
from onward_worker.runner.step import TextStep
from onward_worker.tasks.generate.guidance.vocabulary import Vocabulary
from onward_worker.tasks.generate.runner import TextRunner
from onward_worker.tasks.generate.speculation.loading import DraftLoader


def load_text(source: ModelLoader, draft: ModelFiles | None) -> Runner:
    config, platform, shape = source.worker, source.platform, source.config
    drafting = DraftLoader(source, draft)
    sizing = Sizing(config, shape, platform, source.ranks.world)
    vocabulary = Vocabulary(source.files, shape.vocab_size, shape.end_tokens)
    drafting.fetch()
    model = source.build(sizing, source.bits)
    drafting.load(sizing, model)

    def start(limits: WorkerInfo) -> Runner:
        limits = replace(limits, takes_images=shape.takes_images, has_experts=bool(shape.experts))
        step = TextStep(model, source.allocate_cache(model, limits.num_blocks), limits)
        runner = drafting.wrap(TextRunner(step, platform, config, vocabulary))
        if model.expert_load is not None:
            model.expert_load.zero_()  # Of the dummy batches.
        return runner

    block_bytes = source.block_bytes(model) + drafting.block_bytes
    runner = start(sizing.choose_limits(block_bytes, 4 * math.prod(model.state_shape), start))
    vocabulary.tokenizer.result()
    return runner
