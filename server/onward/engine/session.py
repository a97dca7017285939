"""The sequences of one request, and the rows that wait for its reader."""

import asyncio
import math
from collections import deque
from dataclasses import fields
from typing import TYPE_CHECKING, Self

from onward.engine.budget import Reservation
from onward.engine.routing import Route
from onward.engine.ticket import Caller, Rows, SequenceState
from onward_protocol.errors import OnwardError
from onward_protocol.forward import ForwardOutput
from onward_protocol.requests import Submit

if TYPE_CHECKING:
    from onward.engine.dispatcher import Dispatcher

_MOST_UNREAD_STEPS = 256
_ROWS_BYTES, _OUTPUT_BYTES = 200, 2048
"""Of the objects themselves."""


class RequestStream:
    """Leaving the block cancels whatever is still running.

    If the reader falls behind, its sequences leave the scheduler until it has caught up.
    """

    def __init__(
        self,
        dispatcher: "Dispatcher",
        caller: Caller,
        cache_scope: str,
        reservation: Reservation | None,
    ) -> None:
        """Rows that wait count against the `reservation`."""
        self.caller, self.cache_scope = caller, cache_scope
        self.tickets: dict[SequenceState, None] = {}
        """Those still open, oldest first."""
        self.paused = False
        self.route: Route | None = None
        """Of the ticket that was sent last."""
        self._dispatcher, self._loop = dispatcher, asyncio.get_running_loop()
        self._unread = deque[Rows]()
        self._unread_steps = 0
        self._reservation, self._charged = reservation, 0
        self._failure: OnwardError | None = None
        self._arrival: asyncio.Future[None] | None = None
        self._deadline = None
        if caller.timeout is not None:
            missed = caller.missed_deadline()
            self._deadline = self._loop.call_later(caller.timeout - caller.spent, self.fail, missed)

    def submit(self, job: Submit) -> SequenceState:
        ticket = SequenceState(job)
        if not self._failure:
            self._dispatcher.open(ticket, self)
        return ticket

    def cancel(self, ticket: SequenceState) -> None:
        """Does nothing to one that has ended. Rows that had arrived are still received."""
        self._dispatcher.close(ticket)

    async def receive(self, most_rows: float = math.inf) -> list[Rows]:
        """What has arrived, in order, up to the share of a step that reaches `most_rows`.

        Any failure is raised once all have been read.
        """
        while not self._unread:
            if self._failure:
                raise self._failure
            if self.paused:
                self.paused = False
                for ticket in self.tickets:
                    self._dispatcher.send(ticket)
            self._arrival = self._loop.create_future()
            await self._arrival
            self._arrival = None
        taken = []
        while self._unread and most_rows > 0:
            taken.append(rows := self._unread.popleft())
            most_rows -= len(rows.span)
        if not self._unread:
            if self._reservation and self._charged:
                self._reservation.release(self._charged)
            self._unread_steps = self._charged = 0
        return taken

    def put(self, rows: Rows) -> None:
        is_behind = False
        if not self._unread or self._unread[-1].output is not rows.output:
            self._unread_steps += 1
            is_behind = self._unread_steps > _MOST_UNREAD_STEPS
            if self._reservation and not self._arrival:  # Otherwise it is about to be read.
                size = _step_bytes(rows.output) + _ROWS_BYTES * len(self.tickets)
                self._charged += size
                is_behind |= not self._reservation.charge(size)
        self._unread.append(rows)
        self._wake()
        if is_behind:
            self.paused = True
            for ticket in self.tickets:
                self._dispatcher.withdraw(ticket)

    def fail(self, cause: OnwardError) -> None:
        self._failure = self._failure or cause
        self._close_tickets()
        self._wake()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close_tickets()
        if self._deadline:
            self._deadline.cancel()

    def _close_tickets(self) -> None:
        for ticket in list(self.tickets):
            self._dispatcher.close(ticket)

    def _wake(self) -> None:
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)


def _step_bytes(output: ForwardOutput) -> int:
    """Rows keep their whole step's output alive, other requests' rows included."""
    arrays = [output.tokens, output.logits]
    for group in (output.logprobs, output.selected):
        if group:
            arrays += [getattr(group, field.name) for field in fields(group)]
    return _OUTPUT_BYTES + sum(array.nbytes for array in arrays if array is not None)
