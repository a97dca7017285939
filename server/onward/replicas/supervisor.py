"""Replaces each replica that has died or frozen."""

import asyncio
import functools
import itertools
import logging
from contextlib import ExitStack
from dataclasses import replace
from typing import NoReturn, Protocol, Self

from onward.replicas.catalogue import keep_catalogue
from onward.replicas.replica import CHECK_SECONDS, Replica, ReplicaConfig, ReplicaLost
from onward.replicas.watchdog import Watchdog
from onward_protocol.errors import OnwardError
from onward_protocol.hub.file_watch import FileWatch, first_difference
from onward_protocol.limits import WorkerInfo
from onward_protocol.requests import FromScheduler

_BACKOFF_SECONDS = (0, 0.5, 1, 2, 4, 30)
"""By the number of starts in a row that have failed. The last goes on while others can serve."""
_HOPELESS = len(_BACKOFF_SECONDS) - 1
_VACANT_SECONDS = 10
"""Enough for a round of placement on a cluster, and for starting the processes there."""

_log = logging.getLogger("onward")


class _OtherFiles(ReplicaLost):
    """A replica has loaded files that are not those being served. Another would do the same."""


class Listener(Protocol):
    """Each call names a replica by its index, which its successors inherit."""

    def is_busy(self, index: int) -> bool: ...

    def on_ready(self, index: int, replica: Replica, limits: WorkerInfo) -> None: ...

    def on_message(self, index: int, message: FromScheduler) -> None: ...

    def on_loss(self, index: int, cause: ReplicaLost) -> None: ...

    def on_vacancy(self, index: int) -> None:
        """Called again and again while a successor is overdue. It may never come."""


class Supervisor:
    """The first replicas start loading at once, before any event loop exists to `run` them."""

    def __init__(self, config: ReplicaConfig) -> None:
        self._files = ExitStack()
        self.config = self._files.enter_context(keep_catalogue(config))
        self._replicas: dict[int, Replica] = {}
        self._failed_starts = [0] * config.count
        """In a row. A start counts as failed until it has succeeded."""
        self._hopeless: set[int] = set()
        self._context: int | None = None
        self._first: WorkerInfo | None = None
        """Of the first replica that loaded. All others must have read the same files."""
        self.watch = FileWatch()
        """For the model's files that this process reads, before `run`."""
        with ExitStack() as undo:
            undo.enter_context(self)
            for index in range(config.count):
                self._start(index)
            undo.pop_all()

    async def run(self, listener: Listener) -> None:
        """Ends only with an OnwardError, when no replica can start."""
        try:
            async with asyncio.TaskGroup() as group:
                for index in range(self.config.count):
                    group.create_task(self._keep_alive(index, listener))
                    group.create_task(self._report_vacancies(index, listener))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for replica in self._replicas.values():
            replica.close()
        self._files.close()

    async def _keep_alive(self, index: int, listener: Listener) -> NoReturn:
        name = f"replica {index}: " if self.config.count > 1 else ""
        attempts = itertools.count()
        while True:
            self._failed_starts[index] += 1
            cause = await self._follow(index, listener)
            failures, is_first = self._failed_starts[index], next(attempts) == 0
            if cause.explained and failures and (is_first or self._context is None):
                raise cause  # A wrong model or flag does not mend itself.
            listener.on_loss(index, cause)
            if isinstance(cause, _OtherFiles):
                failures = _HOPELESS
            if failures >= _HOPELESS:
                self._hopeless.add(index)
            if len(self._hopeless) == self.config.count:
                if isinstance(cause, _OtherFiles):
                    raise cause
                raise OnwardError(f"the model failed to start {failures} times: {cause}")
            _log.warning("%s%s; starting another", name, cause)
            if index in self._replicas:
                await self._replicas[index].make_way()
                del self._replicas[index]
            await asyncio.sleep(_BACKOFF_SECONDS[min(failures, _HOPELESS)])

    async def _report_vacancies(self, index: int, listener: Listener) -> NoReturn:
        """A successor has no processes while it waits for room, or for the old ones to exit."""
        checks = 0
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            replica = self._replicas.get(index)
            checks = 0 if replica and replica.processes else checks + 1
            if checks * CHECK_SECONDS > _VACANT_SECONDS:
                listener.on_vacancy(index)

    def _start(self, index: int) -> Replica:
        # Open requests were checked against the shortest context, so a successor must have it.
        context = self._context or self.config.worker.max_model_len
        worker = replace(self.config.worker, max_model_len=context, checks_tokenizer=True)
        if self._first:
            worker = replace(worker, pins=self._first.pins, checks_tokenizer=False)
        self._replicas[index] = Replica(replace(self.config, worker=worker, index=index))
        return self._replicas[index]

    async def _follow(self, index: int, listener: Listener) -> ReplicaLost:
        """Pass on the replica's messages until it is lost."""
        try:
            replica = self._replicas.get(index) or self._start(index)
        except (OSError, OnwardError) as error:
            return ReplicaLost(f"cannot start a process: {error}")
        watchdog = Watchdog(replica.processes, functools.partial(listener.is_busy, index))
        refusal: ReplicaLost | None = None

        def check() -> None:
            if refusal:
                raise refusal
            watchdog.check()

        def on_message(message: FromScheduler) -> None:
            nonlocal refusal
            watchdog.observe(message)
            if refusal or (isinstance(message, WorkerInfo) and (refusal := self._vet(message))):
                return
            if isinstance(message, WorkerInfo):
                self._first = self._first or message
                self._failed_starts[index] = 0
                self._hopeless.discard(index)
                self._context = min(self._context or message.context, message.context)
                listener.on_ready(index, replica, message)
            else:
                listener.on_message(index, message)

        return await replica.follow(on_message, check)

    def _vet(self, loaded: WorkerInfo) -> ReplicaLost | None:
        """Why this replica must not serve, if it would answer as another model."""
        try:
            if self._first:
                name = first_difference(self._first.files, loaded.files)
            else:
                own = {file.name: file for file in self.watch.digests()}
                name = next((f.name for f in loaded.files if own.get(f.name, f) != f), None)
        except OnwardError as error:
            return _OtherFiles(str(error), explained=True)
        if name is None:
            return None
        return _OtherFiles(
            f"{name} is not the same as when the server started, or differs between nodes: "
            "put the same files everywhere, and restart the server",
            explained=True,
        )
