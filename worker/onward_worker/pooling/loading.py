"""From a model's files to a pooling runner."""

from dataclasses import replace
from functools import partial

from onward_protocol.control import WorkerConfig
from onward_protocol.errors import OnwardError
from onward_protocol.pooling import Pooling
from onward_worker.kernels import ops
from onward_worker.kernels.operands import CacheShape
from onward_worker.kernels.platforms import Platform
from onward_worker.pooling.head import Head
from onward_worker.pooling.recipe import read_recipe
from onward_worker.pooling.runner import PoolingRunner
from onward_worker.runner.states import StateTable
from onward_worker.runner.step import Memory
from onward_worker.sizing import Sizing
from onward_worker.source import Source, choose_bits


def load_pooling(config: WorkerConfig, platform: Platform, source: Source) -> PoolingRunner:
    useless = {
        "--draft-model": config.draft_model,
        "--speculate": config.draft_length,
        "--kv-cache-memory-bytes": config.kv_cache_memory_bytes,
    }
    for flag in filter(useless.get, useless):
        raise OnwardError(f"{flag} has no use with a model that generates no text")
    recipe = read_recipe(source.files, source.config)
    config = replace(config, max_model_len=config.max_model_len or recipe.context)
    sizing = Sizing(config, source.config, platform)
    bits = choose_bits(config, platform)
    if not config.quantization:  # Arithmetic bounds a step, so the widest format costs no time.
        bits = bits._replace(attention=bits.down, gated=bits.down)
    model = source.build(sizing, bits, with_head=False)
    head = Head(recipe, model, source.checkpoint, source.files)

    # A text is whole in its step, so one layer's pages serve every layer in turn.
    shape = model.config
    one_layer = CacheShape(1, shape.kv_heads, shape.head_size, source.checkpoint.dtype)
    allocate = partial(ops.allocate_cache, one_layer, device=source.checkpoint.device)
    pooling = Pooling(
        head.size, sizing.step_tokens, recipe.score_activation is not None, recipe.text
    )
    limits = sizing.pooling_limits(allocate(1).nbytes, pooling)
    pages = allocate(limits.num_blocks)
    cache = pages.expand(-1, shape.kv_layers, *pages.shape[2:])
    memory = Memory(cache, StateTable(limits.num_states, shape.state_shape, cache.device))
    return PoolingRunner(model, recipe, head, memory, limits, platform, config)
