"""From a `WorkerConfig` to a runner that is ready for its first step."""

import sys
import time

import torch
from tqdm import tqdm

from onward_protocol.control import LoadFormat, WorkerConfig, WorkerInfo
from onward_protocol.errors import OnwardError
from onward_protocol.model_files import ModelFiles
from onward_worker.kernels import dispatch, ops, platforms
from onward_worker.kernels.operands import CacheShape
from onward_worker.layers.checkpoint import Checkpoint, RandomCheckpoint, StoredCheckpoint
from onward_worker.models.families import identify
from onward_worker.runner.text import TextRunner
from onward_worker.sizing import OUT_OF_MEMORY, Sizing, is_out_of_memory

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def load_runner(config: WorkerConfig) -> TextRunner:
    started = time.monotonic()
    platform = platforms.detect(config.device)
    dispatch.use_platform(platform, config.deterministic)
    try:
        runner = _load(config, platform)
    except (RuntimeError, OnwardError) as error:
        if is_out_of_memory(error):
            raise OnwardError(OUT_OF_MEMORY) from error
        raise
    capacity = (runner.limits.num_blocks - 1) * runner.limits.block_size
    print(
        f"onward: loaded {config.model} on {platform.name} in {time.monotonic() - started:.1f} s; "
        f"the KV cache holds {capacity:,} tokens",
        file=sys.stderr,
    )
    return runner


def _load(config: WorkerConfig, platform: platforms.Platform) -> TextRunner:
    device = torch.device(platform.device_type)
    files = ModelFiles(config.model, config.revision)
    family, model_config = identify(files)
    sizing = Sizing(config, model_config, platform)
    dtype = choose_dtype(config.dtype, model_config.dtype)

    if config.load_format == LoadFormat.DUMMY:
        checkpoint: Checkpoint = RandomCheckpoint(device, dtype)
    else:
        checkpoint = StoredCheckpoint(files, device, dtype)
    sizing.check_weights(checkpoint.elements * dtype.itemsize)
    with tqdm(total=checkpoint.elements, desc="Loading weights", unit="", unit_scale=True) as bar:

        def on_read(count: int) -> None:
            # A tied tensor is read twice, and random ones have no total to check beforehand.
            bar.update(min(count, bar.total - bar.n) if bar.total else count)
            sizing.check_weights(bar.n * dtype.itemsize)

        checkpoint.on_read = on_read
        model = family.build(model_config, checkpoint, sizing.context)

    layers, heads = model_config.num_hidden_layers, model_config.kv_heads
    shape = CacheShape(layers, heads, model_config.head_size, dtype)

    def start(limits: WorkerInfo) -> TextRunner:
        cache = ops.allocate_cache(shape, limits.num_blocks, device)
        return TextRunner(model, cache, limits, platform, config)

    return start(sizing.choose_limits(ops.allocate_cache(shape, 1, device).nbytes, start))


def choose_dtype(wanted: str, stored: str | None = None) -> torch.dtype:
    if wanted == "auto":
        return torch.float16 if stored == "float16" else torch.bfloat16
    if wanted not in _DTYPES:
        raise OnwardError(
            f"unknown dtype {wanted!r}; the supported ones are auto, {', '.join(_DTYPES)}"
        )
    return _DTYPES[wanted]
