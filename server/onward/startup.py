"""From a supervisor whose replica is loading to a model that is served."""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass

from onward.engine import Engine
from onward.options import ModelOptions
from onward.served_model import ServedModel
from onward.supervisor import Supervisor
from onward.text.chat_template import ChatTemplateError
from onward.text.tokenizer import Tokenizer
from onward_protocol.errors import OnwardError
from onward_protocol.model_files import ModelFiles

VERDICT_SECONDS = 15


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
    engine = Engine(supervisor, options.name, options.enable_prefix_caching, max_queued)
    task = asyncio.create_task(engine.run())
    try:
        worker = supervisor.config.worker
        try:
            tokenizer = Tokenizer(ModelFiles(worker.model, worker.revision), options.chat_template)
        except ChatTemplateError:
            raise
        except OnwardError:
            # The worker's account of the same fault says more, such as that the model is unknown.
            await _loaded(engine, task, VERDICT_SECONDS)
            raise
        model = ServedModel(options.name, engine, tokenizer, options.tool_call_parser)
        with closing(model.grammars):
            yield Running(model, task)
    finally:
        task.cancel()
        await asyncio.wait([task])


async def _loaded(engine: Engine, task: asyncio.Task[None], timeout: float | None = None) -> None:
    ready = asyncio.create_task(engine.ready.wait())
    try:
        await asyncio.wait([ready, task], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
    finally:
        ready.cancel()
    if task.done():
        task.result()
