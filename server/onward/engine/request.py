"""What the server knows of an open request and its sequences: enough to resume them anywhere."""

import asyncio
import time
from array import array
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import numpy as np

from onward.engine.budget import Reservation
from onward.engine.routing import Route
from onward.errors import DeadlineError
from onward_protocol.errors import OnwardError
from onward_protocol.forward import ForwardOutput
from onward_protocol.requests import Submit

_MAX_UNREAD_STEPS = 256
"""Past this, a request's sequences give up their slots until its client reads again."""
_ROWS_BYTES, _OUTPUT_BYTES = 200, 2048
"""Of the objects themselves."""


@dataclass(frozen=True, slots=True)
class Caller:
    tenant: str = ""
    priority: int = 0
    """Within a tenant, the lowest goes first."""
    timeout: float | None = None
    """Seconds for the whole request, queueing included."""
    cache_salt: str = ""
    """Divides a tenant's prefix cache further."""
    spent: float = 0
    """Seconds of the timeout that went on preparing the request."""

    def missed_deadline(self) -> DeadlineError:
        return DeadlineError(f"the request's timeout of {self.timeout:g} s has passed")

    @asynccontextmanager
    async def in_time(self) -> AsyncIterator[None]:
        """For a wait before the request is admitted. Raises DeadlineError."""
        try:
            async with asyncio.timeout(self.timeout and self.timeout - self.spent):
                yield
        except TimeoutError:
            raise self.missed_deadline() from None


@dataclass(slots=True)
class Usage:
    """A prompt counts once, however many choices answer it."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0


class SequenceState:
    def __init__(self, index: int, submit: Submit) -> None:
        self.index = index
        """Chosen by its request: a choice, a beam, an input or an image."""
        self.submit, self.created = submit, time.monotonic()
        self.has_started = self.is_cancelled = False
        self.cached_tokens = 0
        """Of the prompt. Known before the first row arrives."""
        self.rows = 0
        self.tokens = array("i")
        """Of each row so far, if it samples."""
        self.request_id: int | None = None
        """While a replica has it."""
        self.replica = 0
        """The last that had it."""
        self.chunk_start: int | None = None
        """Where its latest prefill chunk on that replica began. None while it is queued."""

    @property
    def is_prefilling(self) -> bool:
        return self.submit.first_row + self.rows < len(self.submit.prompt)

    def remainder(self, request_id: int, caller: Caller, cache_scope: str) -> Submit:
        """What is left to do. Noise depends on seed and position, so the answer stays the same."""
        submit = self.submit
        generated = self.tokens[len(submit.prompt) - 1 - submit.first_row :]
        sampling = submit.sampling
        if sampling is not None and generated:
            sampling = replace(sampling, max_tokens=sampling.max_tokens - len(generated))
        return replace(
            submit,
            prompt=np.append(submit.prompt, np.array(generated, np.int32)),
            first_row=submit.first_row + self.rows,
            sampling=sampling,
            request_id=request_id,
            tenant=caller.tenant,
            priority=caller.priority,
            cache_scope=cache_scope,
        )


class Rows(NamedTuple):
    """One sequence's share of a step."""

    sequence: SequenceState
    output: ForwardOutput
    span: range
    finish: int


class RequestState:
    """Between the dispatcher, which puts rows here, and the request's stream, which takes them."""

    def __init__(self, caller: Caller, cache_scope: str, reservation: Reservation) -> None:
        self.caller, self.cache_scope = caller, cache_scope
        self.sequences: dict[SequenceState, None] = {}
        """Those with rows still to come, oldest first."""
        self.route: Route | None = None
        """Of the sequence that was routed last."""
        self.paused = False
        """Whether its sequences have left their replicas until the reader catches up."""
        self.failure: OnwardError | None = None
        self.unread = deque[Rows]()
        self._unread_steps = 0
        self._reservation, self._charged = reservation, 0
        self._arrival: asyncio.Future[None] | None = None

    def put(self, rows: Rows) -> bool:
        """Returns whether the reader is too far behind."""
        is_behind = False
        if not self.unread or self.unread[-1].output is not rows.output:
            self._unread_steps += 1
            is_behind = self._unread_steps > _MAX_UNREAD_STEPS
            if not self._arrival:  # Otherwise it is about to be read.
                size = _step_bytes(rows.output) + _ROWS_BYTES * len(self.sequences)
                self._charged += size
                # An image's memory is reserved already, and a pause would waste its steps.
                if not (self._reservation.charge(size) or rows.sequence.submit.diffusion):
                    is_behind = True
        self.unread.append(rows)
        self.wake()
        return is_behind

    def take(self, max_rows: int) -> list[Rows]:
        """In order, up to the share of a step that reaches `max_rows`."""
        taken = []
        while self.unread and max_rows > 0:
            taken.append(rows := self.unread.popleft())
            max_rows -= len(rows.span)
        if not self.unread:
            if self._charged:
                self._reservation.release(self._charged)
            self._unread_steps = self._charged = 0
        self._arrival = None
        return taken

    def expect(self) -> asyncio.Future[None]:
        """Done when rows or a failure have come."""
        self._arrival = asyncio.get_running_loop().create_future()
        return self._arrival

    def wake(self) -> None:
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)


def _step_bytes(output: ForwardOutput) -> int:
    """Rows keep their whole step's output alive, other requests' rows included."""
    arrays = [output.tokens, output.logits]
    for group in (output.logprobs, output.selected):
        if group:
            arrays += [getattr(group, field.name) for field in fields(group)]
    return _OUTPUT_BYTES + sum(array.nbytes for array in arrays if array is not None)
