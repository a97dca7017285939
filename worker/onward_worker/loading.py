"""From a `WorkerConfig` to a runner that is ready for its first step."""

import functools
import sys
import time
from dataclasses import replace

import torch
from torch import nn
from tqdm import tqdm

from onward_protocol.control import LoadFormat, Quantization, WorkerConfig, WorkerInfo
from onward_protocol.errors import OnwardError
from onward_protocol.model_files import ModelFiles
from onward_worker.guidance.grammar import Vocabulary
from onward_worker.guidance.runner import GuidedRunner
from onward_worker.kernels import dispatch, ops, platforms
from onward_worker.kernels.operands import CacheShape
from onward_worker.layers import formats
from onward_worker.layers.checkpoint import (
    Checkpoint,
    RandomCheckpoint,
    StoredCheckpoint,
)
from onward_worker.models.families import identify
from onward_worker.runner.text import TextRunner
from onward_worker.sizing import OUT_OF_MEMORY, Sizing, is_out_of_memory
from onward_worker.speculation.drafters import Drafter, ModelDrafter
from onward_worker.speculation.speculator import Speculator

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_DTYPES |= {"float": torch.float32, "half": torch.float16}
_COPY_ROWS = 16

Runner = TextRunner | Speculator


def load_runner(config: WorkerConfig) -> Runner:
    started = time.monotonic()
    platform = platforms.detect(config.device)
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
    capacity = (runner.limits.num_blocks - 1) * runner.limits.block_size
    print(
        f"onward: loaded {config.model} on {platform.name} in {time.monotonic() - started:.1f} s; "
        f"the KV cache holds {capacity:,} tokens",
        file=sys.stderr,
    )
    return runner


def _load(config: WorkerConfig, platform: platforms.Platform) -> Runner:
    target = _Source(config, platform)
    sizing = Sizing(config, target.config, platform)
    vocabulary = Vocabulary(target.files, target.config.vocab_size, target.config.end_tokens)
    speculates = config.draft_length != 0 and not config.standalone
    sources = [target]
    if speculates and config.draft_model:
        sources.append(_Source(replace(config, model=config.draft_model, revision=None), platform))
        if sources[1].config.vocab_size != target.config.vocab_size:
            raise OnwardError(f"{config.draft_model} and {config.model} differ in vocabulary size")
    bits = _choose_bits(config, platform)
    models = [source.build(sizing, bits) for source in sources]
    # Reading weights bounds a CPU's decoding, so there a coarse copy is a cheap drafter.
    has_coarser = config.quantization != Quantization.INT4
    coarse = speculates and platform.recorded and len(models) == 1 and has_coarser
    if coarse and sizing.has_room_for(target.checkpoint.elements):
        draft_bits = formats.DRAFT._replace(embedding=bits.embedding)  # So that it is shared.
        models.append(target.build(sizing, draft_bits, "Making the draft copy"))

    def start(limits: WorkerInfo) -> Runner:
        caches = [source.allocate_cache(limits.num_blocks) for source in sources]
        runner = GuidedRunner(vocabulary, models[0], caches[0], limits, platform, config)
        if not speculates:
            return runner
        own = limits
        if coarse:  # It never reads a prompt, so its buffers can be small.
            rows = min(limits.max_num_batched_tokens, _COPY_ROWS)
            own = replace(limits, max_num_batched_tokens=rows, max_logit_rows=rows)
        drafters: list[Drafter] = [
            ModelDrafter(TextRunner(model, caches[-1], own, platform, config), shares_cache=coarse)
            for model in models[1:]
        ]
        return Speculator(runner, drafters, config.draft_length, target.config.end_tokens)

    block_bytes = sum(source.allocate_cache(1).nbytes for source in sources)
    runner = start(sizing.choose_limits(block_bytes, start))
    vocabulary.tokenizer.result()
    return runner


class _Source:
    """One model's files, from which it can be built at several precisions."""

    def __init__(self, config: WorkerConfig, platform: platforms.Platform) -> None:
        self._worker, self._device = config, torch.device(platform.device_type)
        self.files = ModelFiles(config.model, config.revision)
        self._family, self.config = identify(self.files)
        self._dtype = choose_dtype(config.dtype, self.config.dtype)

    @functools.cached_property
    def checkpoint(self) -> Checkpoint:
        """Downloads the weights, so it waits until the settings have been checked."""
        if self._worker.load_format == LoadFormat.DUMMY:
            return RandomCheckpoint(self._device, self._dtype)
        return StoredCheckpoint(self.files, self._device, self._dtype)

    def build(
        self, sizing: Sizing, bits: formats.WeightBits, task: str = "Loading weights"
    ) -> nn.Module:
        checkpoint = self.checkpoint
        element_bytes = bits.down / 8 if bits.down else self._dtype.itemsize
        sizing.check_weights(checkpoint.elements * element_bytes)
        with tqdm(total=checkpoint.elements, desc=task, unit="", unit_scale=True) as bar:

            def on_read(count: int) -> None:
                # A tied tensor is read twice, and random ones have no total to check beforehand.
                bar.update(min(count, bar.total - bar.n) if bar.total else count)
                sizing.check_weights(bar.n * element_bytes)

            checkpoint.on_read, checkpoint.bits = on_read, bits
            return self._family.build(self.config, checkpoint, sizing.context)

    def allocate_cache(self, blocks: int) -> torch.Tensor:
        config = self.config
        shape = CacheShape(config.num_hidden_layers, config.kv_heads, config.head_size, self._dtype)
        return ops.allocate_cache(shape, blocks, self._device)


def _choose_bits(config: WorkerConfig, platform: platforms.Platform) -> formats.WeightBits:
    if config.quantization:
        return formats.QUANTIZED[config.quantization]
    if platform.recorded and choose_dtype(config.dtype) != torch.float32:
        return formats.CPU_DEFAULT
    return formats.WeightBits()


def choose_dtype(wanted: str, stored: str | None = None) -> torch.dtype:
    if wanted == "auto":
        return torch.float16 if stored == "float16" else torch.bfloat16
    if wanted not in _DTYPES:
        raise OnwardError(
            f"unknown dtype {wanted!r}; the supported ones are auto, {', '.join(_DTYPES)}"
        )
    return _DTYPES[wanted]
