"""Carries out a plan: runs its choices in one request stream, and counts what they use."""

from collections.abc import AsyncGenerator, Iterator
from contextlib import AsyncExitStack, aclosing
from dataclasses import replace

from onward.engine.budget import Reservation
from onward.engine.request import Usage
from onward.engine.stream import RequestStream
from onward.generation.beams import BeamSearch, BeamSearcher
from onward.generation.choice import Choice
from onward.generation.generation import Delta, Plan, submit_of
from onward.generation.lookahead import LookingChoice, create_choice
from onward.generation.packing import PackedChoice
from onward.generation.served_model import ServedModel
from onward.offload import offload
from onward_protocol.limits import Task
from onward_protocol.requests import Submit

_ECHOED_TOKEN_BYTES = 48


class Answer:
    """Read it once, with `whole`, `packed` or `stream`."""

    def __init__(self, model: ServedModel, plan: Plan) -> None:
        self.model, self.plan = model, plan
        self.usage = Usage(sum(len(g.prompt.token_ids) for g in plan.generations))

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
            stream = RequestStream(
                self.model.engine,
                plan.caller,
                Task.GENERATE,
                self.usage,
                outputs=len(plan.generations) * plan.n,
                reservation=reservation,
                nbytes=self.nbytes,
            )
            await stack.enter_async_context(stream)
            if plan.generations[0].prompt.media_bytes:
                plan = await self._admit_media(stack)
            echoed = plan.generations[0].text.echo * self.usage.prompt_tokens
            choices = await offload(echoed * plan.n, lambda: self._create_choices(plan))
            if plan.beams:
                steps = self._search(stream, choices, plan.beams)
            else:
                steps = self._sample(stream, choices)
            async with aclosing(steps):
                async for changed in steps:
                    yield [choice.take() for choice in changed]

    async def _admit_media(self, stack: AsyncExitStack) -> Plan:
        """They count against the budget until the stack closes."""
        plan, caller = self.plan, self.plan.caller
        sequences = plan.beams.width if plan.beams else plan.n
        decoded = self.model.pixels.decoded(
            [g.prompt for g in plan.generations], sequences, caller.tenant
        )
        async with caller.in_time():
            prompts = await stack.enter_async_context(decoded)
        generations = [replace(g, prompt=p) for g, p in zip(plan.generations, prompts, strict=True)]
        return replace(self.plan, generations=generations)

    def _create_choices(self, plan: Plan) -> list[Choice]:
        generations = [g for g in plan.generations for _ in range(plan.n)]
        return [create_choice(i, g, self.model.tokenizer) for i, g in enumerate(generations)]

    async def _sample(
        self, stream: RequestStream, choices: list[Choice]
    ) -> AsyncGenerator[list[Choice]]:
        changed: dict[Choice, None] = {}
        restarted: set[Choice] = set()

        def submits(some: list[Choice]) -> Iterator[tuple[int, Submit]]:
            for choice in some:
                if submit := choice.job(choice.index % self.plan.n):
                    yield choice.index, submit
                else:
                    choice.finish("length")
                    stream.metrics.finish("length")
                    changed[choice] = None

        await stream.submit(submits(choices))
        yield list(changed)
        changed.clear()
        async for batch in stream:
            for rows in batch:
                choice = choices[rows.sequence.index]
                before = choice.generated
                choice.advance(rows)
                stream.metrics.add_tokens(choice.index, choice.generated - before)
                changed[choice] = None
                starts_again = isinstance(choice, LookingChoice) and choice.starts_again
                if choice.finish_reason or starts_again:
                    stream.cancel(rows.sequence)
                    if choice.index % self.plan.n == 0 and choice not in restarted:
                        self.usage.cached_tokens += rows.sequence.cached_tokens
                if choice.finish_reason:
                    stream.metrics.finish(choice.finish_reason)
                if starts_again:
                    restarted.add(choice)
                    await stream.submit(submits([choice]))
            yield list(changed)
            changed.clear()
        if changed:
            yield list(changed)

    async def _search(
        self, stream: RequestStream, choices: list[Choice], options: BeamSearch
    ) -> AsyncGenerator[list[Choice]]:
        """One prompt at a time."""
        for first in range(0, len(choices), self.plan.n):
            group = choices[first : first + self.plan.n]
            generation = group[0].generation
            prompt = submit_of(generation.prompt, [], 0, generation.sampling)
            search = BeamSearcher(stream, prompt, options)
            await search.start()
            if not first:
                yield []
            for choice, beam in zip(group, await search.best(), strict=False):
                for token, score in zip(beam.tokens, beam.scores, strict=True):
                    choice.add(token, score)
                if not choice.finish_reason:
                    choice.finish("length")
                stream.metrics.add_tokens(choice.index, choice.generated)
                stream.metrics.finish(choice.finish_reason or "length")
                yield [choice]
            self.usage.cached_tokens += search.cached_tokens
