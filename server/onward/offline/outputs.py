"""What `LLM` returns, under the names that vLLM uses."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass

from PIL import Image

from onward.endpoints.chat import ChatReply, add_tool_call
from onward.endpoints.completions_base import ChoicesReply
from onward.endpoints.images import ImagesReply
from onward.endpoints.logits import LogitsReply
from onward.endpoints.schema import Json
from onward.engine.budget import Reservation
from onward.generation.events import ChoiceUpdate, ReasoningDelta, TextDelta
from onward.generation.logprobs import Candidates, ScoredToken
from onward_protocol.arrays import F32, F32Matrix, I32Matrix


@dataclass(frozen=True, slots=True)
class CompletionOutput:
    """One choice, or in a stream its next part."""

    index: int
    text: str
    token_ids: list[int]
    logprobs: list[ScoredToken]
    """Empty unless they were asked for."""
    finish_reason: str | None
    """In a stream, only a choice's last part has one."""
    reasoning: str
    tool_calls: list[Json]
    """As OpenAI's API writes them."""


@dataclass(frozen=True, slots=True)
class RequestOutput:
    prompt: str | None
    """None for token ids and for a chat."""
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    prompt_logprobs: list[Candidates] | None = None

    @property
    def text(self) -> str:
        """Of the first choice."""
        return self.outputs[0].text


@dataclass(frozen=True, slots=True, eq=False)
class LogitsOutput:
    """Row `i` predicts token `start + i + 1`. What was not asked for is None."""

    prompt_token_ids: list[int]
    start: int
    logits: F32Matrix | None = None
    top_logits: F32Matrix | None = None
    top_token_ids: I32Matrix | None = None
    picked_logits: F32Matrix | None = None
    log_sum_exp: F32 | None = None


async def whole_logits(reply: LogitsReply) -> LogitsOutput:
    rows = reply.rows
    return LogitsOutput(rows.token_ids, rows.positions.start, **await rows.whole())


async def whole_images(reply: ImagesReply) -> list[Image.Image]:
    images = {}
    async with aclosing(reply.steps()) as steps:
        async for step in steps:
            if step.pixels is not None:
                image = images[step.image] = Image.fromarray(step.pixels)
                image.info["seed"] = reply.seed(step.image)
    return [images[index] for index in sorted(images)]


async def whole_output(reply: ChoicesReply) -> RequestOutput:
    generation = reply.generation
    updates = list(await generation.whole(Reservation()))
    [prompt], finish = generation.prompts, updates[0].finish
    return RequestOutput(
        prompt=None if isinstance(reply, ChatReply) else prompt.text,
        prompt_token_ids=prompt.token_ids,
        outputs=[_output(update, streamed=False) for update in updates],
        num_cached_tokens=generation.usage.cached_tokens,
        prompt_logprobs=list(finish.prompt_logprobs) if finish and finish.prompt_logprobs else None,
    )


async def streamed_outputs(reply: ChoicesReply) -> AsyncGenerator[list[CompletionOutput]]:
    async with aclosing(reply.generation.stream(Reservation())) as batches:
        async for updates in batches:
            yield [_output(update, streamed=True) for update in updates]


def _output(update: ChoiceUpdate, *, streamed: bool) -> CompletionOutput:
    text, reasoning, tool_calls = "", "", list[Json]()
    for event in update.content:
        if isinstance(event, TextDelta):
            text = event.text
        elif isinstance(event, ReasoningDelta):
            reasoning = event.text
        else:
            add_tool_call(tool_calls, event, streamed=streamed)
    return CompletionOutput(
        index=update.choice,
        text=text,
        token_ids=update.token_ids,
        logprobs=list(update.logprobs),
        finish_reason=update.finish.reason if update.finish else None,
        reasoning=reasoning,
        tool_calls=tool_calls,
    )
