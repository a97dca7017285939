"""Replaces a replica that has died or frozen."""

import asyncio
import logging
from dataclasses import replace
from typing import NoReturn, Protocol, Self

from onward.replica import Replica, ReplicaConfig, ReplicaLost
from onward.watchdog import Watchdog
from onward_protocol.control import WorkerInfo
from onward_protocol.errors import OnwardError
from onward_protocol.requests import FromScheduler

_BACKOFF_SECONDS = (0, 0.5, 1, 2, 4)
"""By the number of starts in a row that have failed. One more failure is final."""

_log = logging.getLogger("onward")


class Listener(Protocol):
    def is_busy(self) -> bool: ...

    def on_ready(self, replica: Replica, limits: WorkerInfo) -> None: ...

    def on_message(self, message: FromScheduler) -> None: ...

    def on_loss(self, cause: ReplicaLost) -> None: ...


class Supervisor:
    """The first replica starts loading at once, before any event loop exists to `run` it."""

    def __init__(self, config: ReplicaConfig) -> None:
        self.config = config
        self._replica: Replica | None = Replica(config)
        self._is_ready = self._was_ever_ready = False

    async def run(self, listener: Listener) -> NoReturn:
        failed_starts = 0
        while True:
            self._is_ready = False
            cause = await self._follow(listener)
            if cause.explained and not self._was_ever_ready:
                raise cause  # A wrong model or flag does not mend itself.
            listener.on_loss(cause)
            failed_starts = 0 if self._is_ready else failed_starts + 1
            if failed_starts == len(_BACKOFF_SECONDS):
                raise OnwardError(f"the model failed to start {failed_starts} times: {cause}")
            _log.warning("%s; starting another", cause)
            await asyncio.sleep(_BACKOFF_SECONDS[failed_starts])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._replica:
            self._replica.close()

    async def _follow(self, listener: Listener) -> ReplicaLost:
        """Pass on the replica's messages until it is lost, and its processes are gone."""
        try:
            replica = self._replica = self._replica or Replica(self.config)
        except (OSError, OnwardError) as error:
            return ReplicaLost(f"cannot start a process: {error}")
        watchdog = Watchdog(replica.processes, listener.is_busy)

        def on_message(message: FromScheduler) -> None:
            watchdog.observe(message)
            listener.on_message(message)
            if isinstance(message, WorkerInfo):
                self._is_ready = self._was_ever_ready = True
                # Open requests were checked against this context, so a successor must have it.
                worker = replace(self.config.worker, max_model_len=message.max_model_len)
                self.config = replace(self.config, worker=worker)
                listener.on_ready(replica, message)

        cause = await replica.follow(on_message, watchdog.check)
        self._replica = None
        return cause
