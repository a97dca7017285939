"""A model with no server around it: loading it, keeping it full, and blocking on it."""

import asyncio
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Generator, Iterable
from concurrent.futures import CancelledError, Future
from contextlib import AsyncExitStack, asynccontextmanager, closing, nullcontext, suppress
from typing import Any, TypeVar
from weakref import WeakSet

from onward.errors import UnavailableError
from onward.generation.served_model import ServedModel
from onward.generation.startup import start_model
from onward.options import ModelOptions
from onward.replicas.supervisor import Supervisor

_CLOSED = "this LLM is closed"

Item = TypeVar("Item")
Result = TypeVar("Result")
Work = Callable[[], Coroutine[Any, Any, Result]]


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


class BackgroundModel:
    """A model on an event loop in a thread of its own, which any other thread may call.

    The constructor returns once the model has loaded.
    """

    def __init__(self, options: ModelOptions, started: Supervisor | None = None) -> None:
        self._loop, self._cleanup = asyncio.new_event_loop(), AsyncExitStack()
        self._closed, self._lock = False, threading.RLock()
        self._streams = WeakSet[AsyncGenerator[object]]()
        # Python waits for any other kind of thread before it runs the finalizer that closes us.
        self._thread = threading.Thread(target=self._run, name="onward", daemon=True)
        self._thread.start()
        loading = loaded_model(options, started)
        try:
            self.model = self.call(lambda: self._cleanup.enter_async_context(loading))
        except BaseException:
            self.close()
            raise

    def call(self, work: Work[Result]) -> Result:
        """An exception in the caller's thread, such as Ctrl-C, cancels the work."""
        future = self._submit(work)
        try:
            return future.result()
        except CancelledError:
            raise UnavailableError(_CLOSED) from None
        finally:
            future.cancel()

    def iterate(self, batches: AsyncGenerator[list[Result]]) -> Generator[Result, None, None]:
        turn = asyncio.Lock()  # A cancelled step must unwind before the generator can close.

        async def step() -> list[Result] | None:
            self._streams.add(batches)
            async with turn:
                return await anext(batches, None)

        async def end() -> None:
            async with turn:
                await batches.aclose()

        try:
            while (batch := self.call(step)) is not None:
                yield from batch
        finally:
            with suppress(UnavailableError):
                self._submit(end)  # With no wait: the collector can get here on the loop's thread.

    def close(self) -> None:
        with self._lock:
            if not self._closed:
                self._closed = True
                self._loop.call_soon_threadsafe(self._loop.stop)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _submit(self, work: Work[Result]) -> Future[Result]:
        with self._lock:  # So that whatever is submitted reaches the loop before it stops.
            if self._closed:
                raise UnavailableError(_CLOSED)
            if not self._thread.is_alive():
                raise UnavailableError("an LLM cannot be used in a forked process")
            return asyncio.run_coroutine_threadsafe(work(), self._loop)

    def _run(self) -> None:
        with closing(self._loop):
            self._loop.run_forever()
            self._loop.run_until_complete(self._shut_down())

    async def _shut_down(self) -> None:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        # From the outside in. The loop would close nested generators in any order.
        for stream in list(self._streams):
            await stream.aclose()
        await self._cleanup.aclose()
        await self._loop.shutdown_asyncgens()
