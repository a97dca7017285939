"""Tokens in, rows out: submits requests to a replica and routes its answers back."""

import asyncio
import itertools
from typing import NamedTuple, Self

import numpy as np

from onward.errors import UnavailableError
from onward.replica import Message, Replica
from onward_protocol.control import WorkerInfo
from onward_protocol.errors import OnwardError, WorkerError
from onward_protocol.forward import ForwardOutput
from onward_protocol.requests import (
    Cancel,
    Finish,
    Progress,
    RequestFailure,
    SamplingParams,
    SchedulerStats,
    Submit,
)


class Rows(NamedTuple):
    """One request's share of a step."""

    request_id: int
    output: ForwardOutput
    span: range
    finish: int


Inbox = asyncio.Queue[Rows | OnwardError]


class Engine:
    def __init__(self, replica: Replica) -> None:
        self.stats = SchedulerStats()
        self.caches_prefixes = replica.config.enable_prefix_caching
        self.failure: OnwardError | None = None
        self.started = asyncio.Event()
        """Set when loading is over, whether or not it succeeded."""
        self.stopped = asyncio.Event()
        self._replica = replica
        self._limits: WorkerInfo | None = None
        self._request_ids = itertools.count()
        self._inboxes: dict[int, Inbox] = {}
        replica.listen(self._receive, self.stop)

    def limits(self) -> WorkerInfo:
        """Raises UnavailableError unless requests can be served."""
        if self.failure or not self._limits:
            raise UnavailableError(str(self.failure or "the model is loading"))
        return self._limits

    def submit(
        self, prompt: list[int], first_row: int, sampling: SamplingParams | None, inbox: Inbox
    ) -> int:
        self.limits()
        request_id = next(self._request_ids)
        self._replica.send(Submit(request_id, np.array(prompt, np.int32), first_row, sampling))
        self._inboxes[request_id] = inbox
        return request_id

    def cancel(self, request_id: int) -> None:
        """Does nothing to a request that has ended."""
        if self._inboxes.pop(request_id, None):
            self._replica.send(Cancel(request_id))

    def stop(self, cause: OnwardError) -> None:
        """Fail every open request, and refuse new ones."""
        self.failure = self.failure or cause
        for inbox in self._inboxes.values():
            inbox.put_nowait(UnavailableError(str(cause)))
        self._inboxes.clear()
        self.started.set()
        self.stopped.set()

    def _receive(self, message: Message) -> None:
        match message:
            case Progress():
                self._distribute(message)
            case SchedulerStats():
                self.stats = message
            case RequestFailure(request_id, reason):
                if inbox := self._inboxes.pop(request_id, None):
                    inbox.put_nowait(WorkerError(reason))
            case WorkerInfo():
                self._limits = message
                self.started.set()

    def _distribute(self, step: Progress) -> None:
        end = 0
        for request_id, count, finish in zip(
            step.request_ids.tolist(), step.row_counts.tolist(), step.finish.tolist(), strict=True
        ):
            start, end = end, end + count
            if inbox := self._inboxes.get(request_id):
                inbox.put_nowait(Rows(request_id, step.output, range(start, end), finish))
                if finish != Finish.RUNNING:
                    del self._inboxes[request_id]


class Session:
    """Requests that one caller reads together. Leaving the block cancels those still running."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._inbox = Inbox()
        self._request_ids: list[int] = []

    def submit(self, prompt: list[int], first_row: int, sampling: SamplingParams | None) -> int:
        self._request_ids.append(self._engine.submit(prompt, first_row, sampling, self._inbox))
        return self._request_ids[-1]

    async def receive(self) -> Rows:
        rows = await self._inbox.get()
        if isinstance(rows, OnwardError):
            raise rows
        return rows

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for request_id in self._request_ids:
            self._engine.cancel(request_id)
