"""From a `WorkerConfig` to a runner that is ready for its first step."""

import sys
import time

import torch
from tqdm import tqdm

from onward_protocol.control import WorkerConfig
from onward_protocol.errors import OnwardError
from onward_protocol.model_files import ModelFiles
from onward_worker import host, sizing
from onward_worker.kernels import dispatch, ops, platforms
from onward_worker.kernels.operands import CacheShape
from onward_worker.layers.checkpoint import Checkpoint
from onward_worker.models.families import identify
from onward_worker.runner.text import TextRunner

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def load_runner(config: WorkerConfig) -> TextRunner:
    started = time.monotonic()
    platform = platforms.detect(config.device)
    dispatch.use_platform(platform)
    device = torch.device(platform.device_type)
    files = ModelFiles(config.model, config.revision)
    family, model_config = identify(files)
    context = sizing.context_length(config, model_config)
    dtype = _choose_dtype(config.dtype, model_config.dtype)

    checkpoint = Checkpoint(files, device, dtype)
    needed, free = checkpoint.elements * dtype.itemsize, host.available_memory()
    if needed > free:
        raise OnwardError(
            f"too little memory: loading {config.model} needs about {sizing.megabytes(needed)}, "
            f"and {sizing.megabytes(free)} is free"
        )
    with tqdm(total=checkpoint.elements, desc="Loading weights", unit="", unit_scale=True) as bar:
        checkpoint.on_read = lambda count: bar.update(min(count, bar.total - bar.n))
        model = family.build(model_config, checkpoint, context)

    layers, heads = model_config.num_hidden_layers, model_config.kv_heads
    shape = CacheShape(layers, heads, model_config.head_size, dtype)
    block_bytes = ops.allocate_cache(shape, 1, device).nbytes
    limits = sizing.choose_limits(config, model_config, block_bytes, host.available_memory())
    runner = TextRunner(
        model, ops.allocate_cache(shape, limits.num_blocks, device), limits, platform
    )
    print(
        f"onward: loaded {config.model} on {platform.name} in {time.monotonic() - started:.1f} s; "
        f"the KV cache holds {(limits.num_blocks - 1) * limits.block_size:,} tokens",
        file=sys.stderr,
    )
    return runner


def _choose_dtype(wanted: str, stored: str | None) -> torch.dtype:
    if wanted == "auto":
        return torch.float16 if stored == "float16" else torch.bfloat16
    if wanted not in _DTYPES:
        raise OnwardError(
            f"unknown dtype {wanted!r}; the supported ones are auto, {', '.join(_DTYPES)}"
        )
    return _DTYPES[wanted]
