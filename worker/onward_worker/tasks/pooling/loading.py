"""From a model's files to a pooling runner."""

import math
import sys
from dataclasses import replace
from functools import partial

from onward_protocol.arrays import ceil_div
from onward_protocol.errors import OnwardError
from onward_protocol.limits import Pooling, WorkerInfo
from onward_worker.layers.kv_cache import KVCache
from onward_worker.loader.model_loader import ModelLoader
from onward_worker.loader.sizing import OUT_OF_MEMORY, Sizing
from onward_worker.models.config import ModelConfig
from onward_worker.runner.step import TextStep
from onward_worker.tasks.pooling.config import read_pooler_config
from onward_worker.tasks.pooling.head import load_head, open_modules
from onward_worker.tasks.pooling.runner import PoolingRunner

_CPU_STEP_OPERATIONS = 1e13
"""A minute or two on two cores. Every other request waits for a step, and the watchdog times it."""
_MIN_CONTEXT = 512


def load_pooling(loader: ModelLoader) -> PoolingRunner:
    config, platform, bits = loader.worker, loader.platform, loader.bits
    pooler = read_pooler_config(loader.files, loader.config)
    context = config.max_model_len or _default_context(pooler.context, loader)
    config = replace(config, max_model_len=context)
    sizing = Sizing(config, loader.config, platform)
    if not config.quantization:  # Arithmetic bounds a step, so the widest format costs no time.
        bits = bits._replace(attention=bits.down, gated=bits.down)
    modules = open_modules(pooler, loader.checkpoint, loader.files)
    model = loader.build(sizing, bits, with_head=False)
    head = load_head(pooler, model, loader.checkpoint, modules)

    # A text is whole in its step, so one layer's pages serve every layer in turn.
    shape = model.config
    allocate = partial(KVCache, model.kv_cache_specs, device=loader.checkpoint.device, scratch=True)
    pooling = Pooling(head.size, pooler.score_activation is not None, pooler.text)
    limits = replace(_limits(sizing, shape, allocate(1).nbytes), pooling=pooling)
    if not platform.is_accelerator:
        stretch = max(_operations(loader, context) / _CPU_STEP_OPERATIONS, 1)
        limits = replace(limits, longest_step=limits.longest_step * stretch)
    cache = allocate(limits.num_blocks)
    return PoolingRunner(TextStep(model, cache, limits), pooler, head, platform, config)


def _limits(sizing: Sizing, shape: ModelConfig, block_bytes: int) -> WorkerInfo:
    """Nothing is kept between steps, so the cache need only hold the two that are in flight."""
    if state_bytes := 4 * math.prod(shape.state_shape):
        sizing.make_room_for_states(sizing.free_bytes() // 4 // state_bytes)
    limits = sizing.with_whole_prompts(sizing.limits(sizing.context, usable=0))
    sequences = limits.max_num_seqs
    usable = 2 * (ceil_div(limits.max_num_batched_tokens, limits.block_size) + sequences)
    if usable * block_bytes > sizing.free_bytes():
        raise OnwardError(OUT_OF_MEMORY)
    return replace(limits, num_blocks=usable + 1, resident_blocks=usable, max_logit_rows=sequences)


def _default_context(whole: int, loader: ModelLoader) -> int:
    if loader.platform.is_accelerator:
        return whole
    context = whole
    while context > _MIN_CONTEXT and _operations(loader, context) > _CPU_STEP_OPERATIONS:
        context = max(context // 2, _MIN_CONTEXT)
    if context < whole:
        print(
            f"onward: a text is prefilled in one step, so on a CPU the context is {context} "
            f"tokens; --max-model-len can raise it to {whole}",
            file=sys.stderr,
        )
    return context


def _operations(loader: ModelLoader, tokens: int) -> int:
    """Roughly, for one text: the matmuls with weights, and causal attention."""
    model = loader.config
    weights = max(loader.checkpoint.elements - model.vocab_size * model.hidden_size, 0)
    attention = model.kv_layers * model.num_attention_heads * model.head_size
    return 2 * tokens * (weights + attention * tokens)
