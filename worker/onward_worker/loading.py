"""From a `WorkerConfig` to a runner that is ready for its first step."""

import math
import sys
import time

from onward_protocol.control import RunnerKind, WorkerConfig, WorkerInfo
from onward_protocol.errors import OnwardError
from onward_worker import drafting
from onward_worker.guidance.grammar import Vocabulary
from onward_worker.guidance.runner import GuidedRunner
from onward_worker.kernels import dispatch, platforms
from onward_worker.models.encoder import EncoderConfig
from onward_worker.pooling.loading import load_pooling
from onward_worker.pooling.recipe import MODULES
from onward_worker.pooling.runner import PoolingRunner
from onward_worker.runner.text import TextRunner
from onward_worker.sizing import OUT_OF_MEMORY, Sizing, is_out_of_memory
from onward_worker.source import Source, choose_bits
from onward_worker.speculation.speculator import Speculator

_GENERATORS = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")

Runner = TextRunner | Speculator | PoolingRunner


def load_runner(config: WorkerConfig) -> Runner:
    started = time.monotonic()
    platform = platforms.detect(config.device)
    if platform.is_accelerator and config.rank.local_count > 1:
        platform.take_device(config.rank.local_index, config.rank.local_count)
    dispatch.use_platform(platform, config.deterministic)
    try:
        runner = _load(config, platform)
    except (RuntimeError, MemoryError, OSError, OnwardError) as error:
        if is_out_of_memory(error):
            raise OnwardError(OUT_OF_MEMORY) from error
        raise
    if platform.recorded:
        from onward_worker.kernels.cpu import kernel_cache  # Only this platform needs Numba.

        kernel_cache.dismiss_compiler()
    if config.rank.index:
        return runner
    print(
        f"onward: loaded {config.model} on {platform.name} in {time.monotonic() - started:.1f} s; "
        + _describe(runner.limits),
        file=sys.stderr,
    )
    return runner


def _describe(limits: WorkerInfo) -> str:
    if limits.pooling is None:
        return f"the KV cache holds {(limits.num_blocks - 1) * limits.block_size:,} tokens"
    work = "scores pairs" if limits.pooling.scores_pairs else "embeds texts"
    return f"it {work} of up to {limits.max_model_len:,} tokens"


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


def _load(config: WorkerConfig, platform: platforms.Platform) -> Runner:
    speculates = _speculates(config)
    target = Source(config, platform)
    architecture, is_encoder = target.config.architecture, isinstance(target.config, EncoderConfig)
    generates = architecture.endswith(_GENERATORS) and not is_encoder
    if config.runner == RunnerKind.AUTO:
        pools = not generates or target.files.find(MODULES) is not None
    else:
        pools = config.runner == RunnerKind.POOLING
    if pools and config.rank.size > 1:
        raise OnwardError("a pooling model runs on one rank: use --data-parallel-size alone")
    if pools:
        return load_pooling(config, platform, target)
    if not generates:
        raise OnwardError(f"{architecture} generates no text: leave out --runner generate")
    sizing = Sizing(config, target.config, platform, target.ranks.world)
    vocabulary = Vocabulary(target.files, target.config.vocab_size, target.config.end_tokens)
    named = drafting.named_source(config, platform, target) if speculates else None
    model = target.build(sizing, choose_bits(config, platform))
    draft = drafting.load(config, platform, sizing, target, model, named) if speculates else None

    def start(limits: WorkerInfo) -> Runner:
        memory = target.allocate(model, limits)
        runner: Runner
        runner = text = GuidedRunner(vocabulary, model, memory, limits, platform, config)
        if speculates:
            drafters = [draft.start(memory, limits, platform, config)] if draft else []
            runner = Speculator(text, drafters, config.draft_length, model.config.end_tokens)
        if model.expert_load is not None:
            model.expert_load.zero_()  # Of the trial steps.
        return runner

    block_bytes = target.allocate_cache(model.config, 1).nbytes
    block_bytes += draft.block_bytes if draft else 0
    runner = start(sizing.choose_limits(block_bytes, 4 * math.prod(model.state_shape), start))
    vocabulary.tokenizer.result()
    return runner
