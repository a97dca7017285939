"""From a pipeline's files to a runner that generates images."""

from dataclasses import replace
from importlib.util import find_spec

from onward_protocol.control import Quantization, WorkerConfig
from onward_protocol.errors import OnwardError
from onward_protocol.hub.model_files import ModelFiles
from onward_protocol.limits import (
    MAX_AREA,
    MAX_DENOISING_STEPS,
    TOKEN_PIXELS,
    BatchingLimits,
    WorkerInfo,
)
from onward_worker import host
from onward_worker.kernels.platforms import Platform
from onward_worker.runner.base import Runner

_CPU_STEP_TOKENS = 8192
_ACCELERATOR_STEP_TOKENS = 32768
_CPU_SLOWEST = 1e10
_ACCELERATOR_SLOWEST = 5e12
"""Operations a second. A step that is slower still is taken to be stuck."""


def load_diffusion(config: WorkerConfig, platform: Platform, files: ModelFiles) -> Runner:
    _check_flags(config, platform)
    if find_spec("diffusers") is None:
        raise OnwardError(f"{files.name} is a diffusion pipeline: pip install 'onward[diffusion]'")
    # No other worker pays for importing diffusers.
    from onward_worker.tasks.diffusion.components import Components
    from onward_worker.tasks.diffusion.flux import Flux
    from onward_worker.tasks.diffusion.pixart import PixArt
    from onward_worker.tasks.diffusion.runner import DiffusionRunner

    components = Components(files, config, platform)
    families = {name: family for family in (Flux, PixArt) for name in family.PIPELINES}
    if components.pipeline not in families:
        known = ", ".join(families)
        raise OnwardError(f"{components.pipeline} is not supported; these pipelines are: {known}")
    family = families[components.pipeline](components)

    host.return_freed_memory()
    max_area = min(MAX_AREA, components.free_bytes() // family.bytes_per_pixel)
    least = family.info.default_side if family.info.resizes else family.info.size_multiple
    if max_area < least**2:
        raise OnwardError(f"too little memory is left to generate {least}x{least} pixels")
    usual = _ACCELERATOR_STEP_TOKENS if platform.is_accelerator else _CPU_STEP_TOKENS
    tokens = config.max_num_batched_tokens or usual
    # The last image to join may overfill a step.
    operations = 2 * components.elements * (tokens + 2 * max_area // TOKEN_PIXELS)
    slowest = _ACCELERATOR_SLOWEST if platform.is_accelerator else _CPU_SLOWEST
    limits = WorkerInfo(
        vocab_size=1,
        max_model_len=MAX_DENOISING_STEPS,
        block_size=MAX_DENOISING_STEPS,
        num_blocks=config.max_num_seqs + 1,
        resident_blocks=config.max_num_seqs,
        max_num_seqs=config.max_num_seqs,
        max_num_batched_tokens=config.max_num_seqs,
        max_logit_rows=tokens,
        longest_step=600 + operations / slowest,
        batching=BatchingLimits(caches_prefixes=False, longest_chunk=1, batches_in_flight=1),
        diffusion=replace(family.info, max_area=max_area),
    )
    return DiffusionRunner(family, limits, platform, config)


def _check_flags(config: WorkerConfig, platform: Platform) -> None:
    unusable = {
        "--kv-cache-memory-bytes": config.kv_cache_memory_bytes,
        "--exact-graph-sizes": config.exact_graph_sizes,
        "--quantization int4": config.quantization == Quantization.INT4,
        f"--quantization on {platform.name}": config.quantization and not platform.packs_weights,
    }
    for flag in filter(unusable.get, unusable):
        raise OnwardError(f"{flag} is not supported with a diffusion pipeline")
