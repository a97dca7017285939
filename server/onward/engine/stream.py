"""The one way to submit sequences and read their rows, with back-pressure, budget and metrics."""

import asyncio
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Self

from onward.engine.budget import Reservation
from onward.engine.engine import Engine
from onward.engine.metrics import RequestMetrics
from onward.engine.request import Caller, RequestState, Rows, SequenceState, Usage
from onward_protocol.limits import Task
from onward_protocol.requests import Submit

MAX_OPEN_MEDIA_BYTES = 128 << 20
"""Each open sequence takes a copy of its media."""
_MAX_OPEN_BYTES = 8 << 20
"""Without media, it takes a copy of its prompt and its logits processors."""
_MAX_POOLING_STEPS = 4
"""Enough to keep the worker busy. Other requests wait behind no more of this one than that."""
_MAX_BATCH_ROWS = 256
"""Logprobs take far more room as objects and as JSON, so a backlog is read bit by bit."""


class RequestStream:
    """The sequences of one request.

        async with RequestStream(...) as stream:
            await stream.submit(enumerate(submits))
            async for batch in stream:
                for rows in batch:
                    ...
                    stream.metrics.finish()

    Only a window of the sequences is open at once, and reading moves it on. If the reader falls
    behind, they leave the scheduler until it has caught up. Leaving the block cancels the rest.
    """

    def __init__(
        self,
        engine: Engine,
        caller: Caller,
        task: Task,
        usage: Usage,
        *,
        outputs: int,
        reservation: Reservation | None,
        nbytes: int,
        max_batch_rows: int = _MAX_BATCH_ROWS,
    ) -> None:
        """`nbytes` is what the reply is sure to hold. Unread rows are charged on top of it."""
        reservation = reservation or Reservation()
        self.metrics = RequestMetrics(engine.metrics, usage, outputs)
        self._engine, self._dispatcher, self._task = engine, engine.dispatcher, task
        self._request = RequestState(caller, engine.cache_scope(caller), reservation)
        self._reservation, self._nbytes, self._max_batch_rows = reservation, nbytes, max_batch_rows
        self._waiting: list[Iterator[tuple[int, Submit]]] = []
        self._open: dict[SequenceState, int] = {}
        """With its cost, each that has rows still to be read."""
        self._open_cost, self._window = 0, _MAX_OPEN_BYTES
        self._is_admitted = False
        self._deadline: asyncio.TimerHandle | None = None

    async def __aenter__(self) -> Self:
        """Waits for the reply's memory."""
        loop, caller = asyncio.get_running_loop(), self._request.caller
        received = loop.time() - caller.spent
        await self._reservation.reserve(self._nbytes)
        if caller.timeout is not None:
            fail = partial(self._dispatcher.fail, self._request, caller.missed_deadline())
            self._deadline = loop.call_at(received + caller.timeout, fail)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._dispatcher.close_request(self._request)
        if self._deadline:
            self._deadline.cancel()
        if self._is_admitted:
            self.metrics.abort_unfinished()

    async def submit(self, sequences: Iterable[tuple[int, Submit]]) -> None:
        """Each with an index for its rows. They are taken lazily, ahead of any that still wait.

        The first call may refuse the request. After it, none is refused for lack of room.
        """
        if not self._is_admitted:
            self._engine.check_room(self._request.caller.tenant, self._task)
            self._is_admitted = True
            self.metrics.admit()
        self._waiting.append(iter(sequences))
        await self._fill_window()

    def cancel(self, sequence: SequenceState) -> None:
        """No more of its rows are read, even from the batch at hand."""
        sequence.is_cancelled = True
        self._dispatcher.close(sequence)
        self._open_cost -= self._open.pop(sequence, 0)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Iterator[Rows]:
        """The rows that have arrived, in order, until all that was submitted has been read.

        A failure is raised after the rows that came before it.
        """
        if self._waiting:
            await self._fill_window()
        if not self._open:
            raise StopAsyncIteration
        request = self._request
        while not request.unread:
            if request.failure:
                raise request.failure
            if request.paused:
                self._dispatcher.resume(request)
            await request.expect()
        batch = request.take(self._max_batch_rows)
        for rows in batch:
            if rows.finish:
                self._open_cost -= self._open.pop(rows.sequence, 0)
        return (rows for rows in batch if not rows.sequence.is_cancelled)

    async def _fill_window(self) -> None:
        while self._waiting and self._open_cost < self._window:
            if (item := next(self._waiting[-1], None)) is None:
                self._waiting.pop()
                continue
            sequence = SequenceState(*item)
            cost, self._window = self._measure(sequence.submit)
            self._open[sequence] = cost
            self._open_cost += cost
            if not self._request.failure:
                self._dispatcher.open(sequence, self._request)
            if _has_media(sequence.submit):
                await asyncio.sleep(0)  # Copying them held the event loop.

    def _measure(self, submit: Submit) -> tuple[int, int]:
        """Its cost, and the window for sequences of its kind."""
        if self._task is not Task.POOL:
            return submit.nbytes, MAX_OPEN_MEDIA_BYTES if _has_media(submit) else _MAX_OPEN_BYTES
        limits, width = self._engine.limits(), self._engine.width
        step_tokens = limits.batching.whole_prompts_up_to
        assert step_tokens is not None
        # Its share of a step, which limits sequences as well as tokens.
        min_cost = step_tokens // (limits.max_num_seqs // width)
        cost = min(max(len(submit.prompt), min_cost), step_tokens)
        return cost, _MAX_POOLING_STEPS * step_tokens * width


def _has_media(submit: Submit) -> bool:
    diffusion = submit.diffusion
    return bool(submit.media) or (diffusion is not None and diffusion.original is not None)
