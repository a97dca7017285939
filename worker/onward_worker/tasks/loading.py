"""From a `WorkerConfig` to a runner that is ready for its first step."""

import hashlib
import sys
import time
from dataclasses import replace

from onward_protocol.control import LoadFormat, RunnerKind, WorkerConfig
from onward_protocol.errors import OnwardError
from onward_protocol.hub.file_watch import FileWatch
from onward_protocol.hub.image_settings import read_image_settings
from onward_protocol.hub.model_files import MODULES, ModelFiles
from onward_protocol.limits import Pins, Task
from onward_worker.distributed import rendezvous
from onward_worker.distributed.groups import Ranks
from onward_worker.kernels import dispatch, platforms
from onward_worker.loader.model_loader import ModelLoader
from onward_worker.loader.sizing import OUT_OF_MEMORY, is_out_of_memory
from onward_worker.loader.tokenizer_check import check_tokenizer
from onward_worker.runner.base import Runner
from onward_worker.tasks.diffusion.loading import load_diffusion
from onward_worker.tasks.generate.loading import load_text
from onward_worker.tasks.pooling.loading import load_pooling
from onward_worker.tasks.recommendation.loading import load_recommender

_FOR_TEXT = ("--draft-model", "--speculate")


def load_runner(config: WorkerConfig) -> Runner:
    started = time.monotonic()
    platform = platforms.detect(config.device)
    if platform.is_accelerator and config.rank.local_count > 1:
        platform.take_device(config.rank.local_index, config.rank.local_count)
    dispatch.use_platform(platform, config.deterministic)
    watch = FileWatch()
    try:
        runner, pins = _load(config, platform, watch)
    except (RuntimeError, MemoryError, OSError, OnwardError) as error:
        if is_out_of_memory(error):
            raise OnwardError(OUT_OF_MEMORY) from error
        raise
    runner.limits = replace(runner.limits, pins=pins, files=watch.digests())
    if platform.uses_numba:
        from onward_worker.kernels.cpu import kernel_cache

        kernel_cache.dismiss_compiler()
    if config.rank.index:
        return runner
    print(
        f"onward: loaded {config.model} on {platform.name} in {time.monotonic() - started:.1f} s; "
        f"{runner.summary}",
        file=sys.stderr,
    )
    return runner


def _load(
    config: WorkerConfig, platform: platforms.Platform, watch: FileWatch
) -> tuple[Runner, Pins]:
    """Whatever can be refused without the weights is refused before they are fetched."""
    files = ModelFiles(config.model, config.revision, pin=config.pins.model, watch=watch)
    files.refuse_adapter()
    pins = Pins(files.pin)
    if files.is_pipeline:
        _refuse(config, "a diffusion pipeline", *_FOR_TEXT, "--catalogue", "--runner")
        return load_diffusion(config, platform, files), pins
    if config.catalogue is not None:
        _refuse(config, "--catalogue", *_FOR_TEXT, "--runner")
    loader = ModelLoader(config, platform, files)
    rendezvous.check_experts(config, loader.config.architecture, loader.config.experts)
    task = _choose_task(loader)
    if config.checks_tokenizer and not files.gguf:  # A GGUF file was checked when it was opened.
        # Not watched: the server keeps what it has read, so a later edit need not stop a successor.
        unwatched = ModelFiles(config.model, pin=files.pin)
        check_tokenizer(unwatched, loader.config.vocab_size, needed=task != Task.RECOMMEND)
    if loader.config.takes_images:
        read_image_settings(files)  # The model reads them only after the download.
    draft = None
    if name := config.draft_model:
        draft = ModelFiles(name, pin=config.pins.draft_model, watch=watch, role="the draft model")
        draft.refuse_adapter()
        pins = Pins(files.pin, draft.pin)
    loader.ranks = join_ranks(loader, draft)
    if task == Task.RECOMMEND:
        return load_recommender(loader, watch), pins
    return load_pooling(loader) if task == Task.POOL else load_text(loader, draft), pins


def join_ranks(loader: ModelLoader, draft: ModelFiles | None) -> Ranks:
    config = loader.worker
    if config.rank.size == 1:
        return Ranks(layout=config.rank)
    # Once they have met, ranks no longer wait as long as a download may take.
    if draft and not draft.gguf and config.load_format != LoadFormat.DUMMY:
        draft.shards()
    # Samples catch most mistakes before the load. After it, the scheduler compares every byte.
    facts = {
        "config.json": hashlib.sha256(loader.files.require("config.json").read_bytes()).hexdigest(),
        "weights": loader.checkpoint.fingerprint(),
    }
    return rendezvous.join(config, loader.platform, facts)


def _choose_task(loader: ModelLoader) -> Task:
    config, model = loader.worker, loader.config
    if config.catalogue is not None:
        return Task.RECOMMEND
    if model.decoder_start is not None:
        raise OnwardError(f"{model.architecture} only recommends items: add --catalogue")
    pools = not model.generates or loader.files.find(MODULES) is not None
    if config.runner == RunnerKind.POOLING or (pools and config.runner == RunnerKind.AUTO):
        _refuse(config, "a model that generates no text", *_FOR_TEXT, "--kv-cache-memory-bytes")
        return Task.POOL
    if not model.generates:
        raise OnwardError(f"{model.architecture} generates no text: leave out --runner generate")
    return Task.GENERATE


def _refuse(config: WorkerConfig, what: str, *flags: str) -> None:
    if config.rank.size > 1:
        raise OnwardError(f"with {what}, a replica has one rank: use --data-parallel-size alone")
    given = {
        "--draft-model": config.draft_model,
        "--speculate": config.draft_length,
        "--catalogue": config.catalogue,
        "--runner": config.runner != RunnerKind.AUTO,
        "--kv-cache-memory-bytes": config.kv_cache_memory_bytes,
    }
    for flag in filter(given.get, flags):
        raise OnwardError(f"{flag} has no use with {what}")
