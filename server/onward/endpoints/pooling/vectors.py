"""Runs the jobs of one request, and gathers a vector for each."""

from collections import deque
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from onward.engine.metrics import RequestMetrics
from onward.engine.ticket import Caller, SequenceState
from onward.generation.generation import Usage
from onward.generation.served_model import ServedModel
from onward_protocol.arrays import F32Matrix
from onward_protocol.errors import WorkerError
from onward_protocol.limits import Task
from onward_protocol.requests import Submit

_STEPS_AHEAD = 4
"""Enough to keep the worker busy. Other requests wait behind no more of this one than that."""


@dataclass(frozen=True)
class Vectors:
    model: ServedModel
    jobs: list[Submit]
    caller: Caller

    @cached_property
    def usage(self) -> Usage:
        return Usage(sum(len(job.prompt) for job in self.jobs))

    async def compute(self) -> F32Matrix:
        engine = self.model.engine
        tally = RequestMetrics(engine.metrics, len(self.jobs), self.usage.prompt_tokens)
        limits, waiting = engine.limits(), deque(enumerate(self.jobs))
        step_tokens = limits.batching.whole_prompts_up_to
        assert limits.pooling is not None
        assert step_tokens is not None
        vectors = np.empty((len(self.jobs), limits.pooling.size), np.float32)
        running: dict[SequenceState, int] = {}
        room, slots = _STEPS_AHEAD * step_tokens * engine.width, limits.max_num_seqs // engine.width

        def cost(job: Submit) -> int:
            """Its share of a step, which limits sequences as well as tokens."""
            return min(max(len(job.prompt), step_tokens // slots), step_tokens)

        with engine.session(self.caller, Task.POOL) as session, tally:
            while waiting or running:
                while waiting and room > 0:
                    index, job = waiting.popleft()
                    running[session.submit(job)] = index
                    room -= cost(job)
                for rows in await session.receive():
                    assert rows.output.logits is not None
                    vectors[running.pop(rows.ticket)] = rows.output.logits[rows.span.start]
                    tally.finish()
                    room += cost(rows.ticket.job)
        if not np.isfinite(vectors).all():
            raise WorkerError("the model produced a vector that is NaN or infinite")
        return vectors


def normalize(vectors: F32Matrix) -> F32Matrix:
    lengths = np.linalg.norm(vectors.astype(np.float64), axis=1, keepdims=True)
    unit: F32Matrix = (vectors / np.maximum(lengths, 1e-12)).astype(np.float32)
    return unit
