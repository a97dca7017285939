"""Carries out a plan: runs its choices in one session, and counts what they use."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack, aclosing
from dataclasses import replace

from onward.engine.budget import Reservation
from onward.engine.metrics import RequestMetrics
from onward.engine.session import RequestStream
from onward.engine.ticket import SequenceState
from onward.generation.beams import Search
from onward.generation.choice import Choice
from onward.generation.generation import BeamSearch, Delta, Plan, Usage
from onward.generation.lookahead import LookingChoice, create_choice
from onward.generation.packing import PackedChoice
from onward.generation.served_model import ServedModel
from onward.inputs.prompt import MOST_OPEN_BYTES_WITH_MEDIA
from onward.offload import offload

_MOST_OPEN_BYTES = 8 << 20
"""Each job's prompt and rules are copied, so past this the other choices wait here."""
_MOST_BATCH_ROWS = 256
"""Logprobs take far more room as objects and as JSON, so a backlog is read bit by bit."""
_ECHOED_TOKEN_BYTES = 48


class Answer:
    """Read it once, with `whole`, `packed` or `stream`."""

    def __init__(self, model: ServedModel, plan: Plan) -> None:
        self.model, self.plan = model, plan
        self.usage = Usage(sum(len(g.prompt.token_ids) for g in plan.generations))
        self._tally = RequestMetrics(
            model.metrics, len(plan.generations) * plan.n, self.usage.prompt_tokens
        )
        self._last_token_times: dict[Choice, float] = {}

    @property
    def nbytes(self) -> int:
        """What it holds of its prompts. What it generates is counted as it comes."""
        text = self.plan.generations[0].text
        token_bytes = _ECHOED_TOKEN_BYTES * text.echo + 8 * (1 + text.num_prompt_logprobs)
        return token_bytes * self.usage.prompt_tokens * self.plan.n

    async def whole(self) -> list[Delta]:
        """Each choice as one delta, in order."""
        return [choice.whole() for choice in await self.packed(Reservation())]

    async def packed(self, reservation: Reservation) -> list[PackedChoice]:
        choices = [PackedChoice() for _ in range(len(self.plan.generations) * self.plan.n)]
        async with aclosing(self.stream(reservation)) as batches:
            async for deltas in batches:
                size = sum([choices[delta.choice].add(delta) for delta in deltas])
                deltas.clear()
                await reservation.grow(size)
        return choices

    async def stream(self, reservation: Reservation | None = None) -> AsyncGenerator[list[Delta]]:
        """What is new since the last batch. Closing the generator cancels the rest.

        The first batch, usually empty, comes as soon as the request has been accepted.
        """
        async with AsyncExitStack() as stack:
            plan = self.plan
            if plan.generations[0].prompt.media_bytes:
                plan = await self._admit_media(stack)
            echoed = plan.generations[0].text.echo * self.usage.prompt_tokens
            choices = await offload(echoed * plan.n, lambda: self._create_choices(plan))
            session = self.model.engine.session(plan.caller, reservation=reservation)
            stack.enter_context(session)
            if plan.beams:
                steps = self._search(session, choices, plan.beams)
            else:
                steps = self._sample(session, choices)
            stack.enter_context(self._tally)
            async with aclosing(steps):
                async for changed in steps:
                    yield [choice.take() for choice in changed]

    async def _admit_media(self, stack: AsyncExitStack) -> Plan:
        """They count against the budget until the stack closes."""
        plan, caller, started = self.plan, self.plan.caller, time.monotonic()
        sequences = plan.beams.width if plan.beams else plan.n
        decoded = self.model.pixels.decoded(
            [g.prompt for g in plan.generations], sequences, caller.tenant
        )
        async with caller.in_time():
            prompts = await stack.enter_async_context(decoded)
        generations = [replace(g, prompt=p) for g, p in zip(plan.generations, prompts, strict=True)]
        caller = replace(caller, spent=caller.spent + time.monotonic() - started)
        return replace(self.plan, generations=generations, caller=caller)

    def _create_choices(self, plan: Plan) -> list[Choice]:
        generations = [g for g in plan.generations for _ in range(plan.n)]
        return [create_choice(i, g, self.model.tokenizer) for i, g in enumerate(generations)]

    async def _sample(
        self, session: RequestStream, choices: list[Choice]
    ) -> AsyncGenerator[list[Choice]]:
        waiting, has_media = deque(choices), choices[0].generation.prompt.media
        room = MOST_OPEN_BYTES_WITH_MEDIA if has_media else _MOST_OPEN_BYTES
        running: dict[SequenceState, Choice] = {}
        changed: dict[Choice, None] = {}
        restarted: set[Choice] = set()
        while True:
            while waiting and room > 0:
                choice = waiting.popleft()
                if job := choice.job(choice.index % self.plan.n):
                    running[session.submit(job)] = choice
                    room -= job.nbytes
                    if job.media:
                        await asyncio.sleep(0)  # Copying them held the event loop.
                else:
                    choice.finish("length")
                    self._count(choice, 0)
                    changed[choice] = None
            yield list(changed)
            if not running:
                return
            changed.clear()
            for rows in await session.receive(_MOST_BATCH_ROWS):
                if (ticket := rows.ticket) not in running:
                    continue  # It ended at a stop string while these rows waited.
                choice = running[ticket]
                before = choice.generated
                choice.advance(rows)
                self._count(choice, choice.generated - before)
                changed[choice] = None
                starts_again = isinstance(choice, LookingChoice) and choice.starts_again
                if choice.finish_reason or starts_again:
                    del running[ticket]
                    session.cancel(ticket)
                    room += ticket.job.nbytes
                    if choice.index % self.plan.n == 0 and choice not in restarted:
                        self.usage.cached_tokens += ticket.cached_tokens or 0
                if starts_again:
                    waiting.appendleft(choice)
                    restarted.add(choice)

    async def _search(
        self, session: RequestStream, choices: list[Choice], options: BeamSearch
    ) -> AsyncGenerator[list[Choice]]:
        """One prompt at a time."""
        for first in range(0, len(choices), self.plan.n):
            group = choices[first : first + self.plan.n]
            search = Search(session, group[0].generation, options)
            if not first:
                yield []
            for choice, beam in zip(group, await search.best(), strict=False):
                for token, score in zip(beam.tokens, beam.scores, strict=True):
                    choice.add(token, score)
                if not choice.finish_reason:
                    choice.finish("length")
                self._count(choice, choice.generated)
                yield [choice]
            self.usage.cached_tokens += search.first_ticket.cached_tokens or 0

    def _count(self, choice: Choice, new_tokens: int) -> None:
        now, metrics = time.monotonic(), self.model.metrics
        if new_tokens:
            self.usage.completion_tokens += new_tokens
            metrics.generated_tokens.inc(new_tokens)
            if last := self._last_token_times.get(choice):
                for _ in range(new_tokens):
                    metrics.next_token.observe((now - last) / new_tokens)
            else:
                metrics.first_token.observe(now - self._tally.started)
            self._last_token_times[choice] = now
        if choice.finish_reason:
            self._tally.finish(choice.finish_reason)
