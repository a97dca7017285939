"""Loading a model, and keeping it full."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from contextlib import asynccontextmanager, nullcontext
from typing import Any, TypeVar

from onward.generation.served_model import ServedModel
from onward.generation.startup import start_model
from onward.options import ModelOptions
from onward.replicas.supervisor import Supervisor

Item = TypeVar("Item")


@asynccontextmanager
async def loaded_model(
    options: ModelOptions, started: Supervisor | None = None
) -> AsyncIterator[ServedModel]:
    with nullcontext(started) if started else Supervisor(options.replica_config()) as supervisor:
        async with start_model(supervisor, options) as running:
            # Requests raise the cause if it ends, so asyncio need not log it as well.
            running.task.add_done_callback(lambda task: task.cancelled() or task.exception())
            await running.loaded()
            yield running.model


async def for_each(
    model: ServedModel, items: Iterable[Item], work: Callable[[Item], Coroutine[Any, Any, None]]
) -> None:
    """Works on enough items to fill a step and to refill it. A failure cancels the rest."""
    room = asyncio.Semaphore(2 * model.engine.limits().max_num_seqs)
    try:
        async with asyncio.TaskGroup() as group:
            for item in items:
                await room.acquire()
                group.create_task(work(item)).add_done_callback(lambda _: room.release())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
