"""From a supervisor whose replica is loading to a model that is served."""

import asyncio
import math
import threading
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass

from onward.engine.engine import Engine
from onward.generation.served_model import ServedModel
from onward.inputs.images.processors import find_image_processor
from onward.inputs.images.sources import Sources
from onward.inputs.pixel_budget import PixelBudget
from onward.inputs.prompt_images import ImageReader
from onward.inputs.tokenizer import Tokenizer
from onward.options import ModelOptions
from onward.replicas.supervisor import Supervisor
from onward_protocol.errors import OnwardError
from onward_protocol.hub.model_files import ModelFiles, read_json

VERDICT_SECONDS = 120
"""The worker finds such faults before any weights, so this only bounds the wait for a cluster."""
_FOR_CHATS = ("chat_template", "tool_call_parser", "allowed_media_domains")


@dataclass(frozen=True)
class Running:
    model: ServedModel
    task: asyncio.Task[None]
    """Ends, with the cause, only if no replica can start. Cancelling it fails open requests."""

    async def loaded(self) -> None:
        """Waits for the model, or raises why it cannot be served."""
        await _loaded(self.model.engine, self.task)


@asynccontextmanager
async def start_model(
    supervisor: Supervisor, options: ModelOptions, max_queued: float = math.inf
) -> AsyncIterator[Running]:
    """The block begins once the tokenizer has loaded, which may be before the weights have."""
    sources = Sources(options.allowed_media_domains or ())
    engine = Engine(supervisor, options.name, options.enable_prefix_caching, max_queued)
    task = asyncio.create_task(engine.run())
    try:
        try:
            files = await _find_files(supervisor)
            if reads_text := _reads_text(files, options):
                files.require("config.json")
                files.require("tokenizer.json")
        except OnwardError:
            # The worker looks for them too, and may know the cause: an adapter or an unknown model.
            await _loaded(engine, task, VERDICT_SECONDS)
            raise
        tokenizer = processor = None
        if reads_text:
            processor = find_image_processor(files)
            template = options.chat_template or (processor_template(files) if processor else None)
            tokenizer = Tokenizer(files, template)
        for name in () if tokenizer else _FOR_CHATS:
            if getattr(options, name):
                raise OnwardError(f"--{name.replace('_', '-')} has no use: this model has no chats")
        images = ImageReader(processor, tokenizer, sources) if processor and tokenizer else None
        pixels = PixelBudget(may_refuse=max_queued < math.inf)
        model = ServedModel(
            options.name, engine, tokenizer, options.tool_call_parser, images, pixels
        )
        with closing(model.grammars):
            yield Running(model, task)
    finally:
        task.cancel()
        await asyncio.wait([task])


async def _find_files(supervisor: Supervisor) -> ModelFiles:
    """A GGUF file is downloaded whole for its tokenizer, and a signal must not wait for that."""
    worker, found = supervisor.config.worker, Future[ModelFiles]()

    def find() -> None:
        try:
            found.set_result(ModelFiles(worker.model, worker.revision, watch=supervisor.watch))
        except Exception as error:
            found.set_exception(error)

    found.set_running_or_notify_cancel()
    threading.Thread(target=find, daemon=True).start()  # A pool's thread would hold up the exit.
    return await asyncio.wrap_future(found)


def _reads_text(files: ModelFiles, options: ModelOptions) -> bool:
    """A pipeline's worker tokenizes for itself, and a recommender may know only token ids."""
    if options.catalogue:
        return files.find("tokenizer.json") is not None
    return not files.is_pipeline


def processor_template(files: ModelFiles) -> str | None:
    """The one in tokenizer_config.json may know nothing of images."""
    path = files.find("chat_template.json", "chat_template.jinja")
    if path and path.suffix == ".json":
        return str(read_json(path).get("chat_template") or "") or None
    return str(path) if path else None


async def _loaded(engine: Engine, task: asyncio.Task[None], timeout: float | None = None) -> None:
    ready = asyncio.create_task(engine.ready.wait())
    try:
        await asyncio.wait([ready, task], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
    finally:
        ready.cancel()
    if task.done():
        task.result()
