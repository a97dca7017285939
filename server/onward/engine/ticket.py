"""One sequence as the server knows it: enough to resume it on any replica."""

import asyncio
import time
from array import array
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from onward.errors import DeadlineError
from onward_protocol.forward import ForwardOutput
from onward_protocol.requests import Submit


@dataclass(frozen=True, slots=True)
class Caller:
    tenant: str = ""
    priority: int = 0
    """Within a tenant, the lowest goes first."""
    timeout: float | None = None
    """Seconds for the whole session, queueing included."""
    cache_salt: str = ""
    """Divides a tenant's prefix cache further."""
    spent: float = 0
    """Seconds of the timeout that went on preparing the request."""

    def missed_deadline(self) -> DeadlineError:
        return DeadlineError(f"the request's timeout of {self.timeout:g} s has passed")

    @asynccontextmanager
    async def in_time(self) -> AsyncIterator[None]:
        """For a wait before the session opens. Raises DeadlineError."""
        try:
            async with asyncio.timeout(self.timeout and self.timeout - self.spent):
                yield
        except TimeoutError:
            raise self.missed_deadline() from None


class SequenceState:
    def __init__(self, job: Submit) -> None:
        self.job, self.created = job, time.monotonic()
        self.cached_tokens: int | None = None
        """Of the prompt. Known before the first row arrives."""
        self.rows = 0
        self.tokens = array("i")
        """Of each row so far, if it samples."""
        self.request_id: int | None = None
        """While a replica has it."""
        self.chunk_start: int | None = None
        """Where that replica last went on reading its prompt. None while it is queued."""

    @property
    def is_reading(self) -> bool:
        """Whether rows of its prompt are still to come."""
        return self.job.first_row + self.rows < len(self.job.prompt)

    def remainder(self, request_id: int, caller: Caller, cache_scope: str) -> Submit:
        """What is left to do. Noise depends on seed and position, so the answer stays the same."""
        job = self.job
        generated = self.tokens[len(job.prompt) - 1 - job.first_row :]
        sampling = job.sampling
        if sampling is not None and generated:
            sampling = replace(sampling, max_tokens=sampling.max_tokens - len(generated))
        return replace(
            job,
            prompt=np.append(job.prompt, np.array(generated, np.int32)),
            first_row=job.first_row + self.rows,
            sampling=sampling,
            request_id=request_id,
            tenant=caller.tenant,
            priority=caller.priority,
            cache_scope=cache_scope,
        )


class Rows(NamedTuple):
    """One ticket's share of a step."""

    ticket: SequenceState
    output: ForwardOutput
    span: range
    finish: int
