"""What `LLM` returns, under the names that vLLM uses."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass

from onward.endpoints.formats import CompletionWriter
from onward.endpoints.logits import LogitsReply
from onward.endpoints.reply import Reply
from onward.endpoints.schema import Json
from onward.generation.generation import Delta, ScoredToken
from onward.generation.logprobs import Candidates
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


async def whole_output(reply: Reply) -> RequestOutput:
    answer = reply.answer
    deltas = await answer.whole()
    outputs = [_output(d, reply.formats[d.choice].whole(d)) for d in deltas]
    prompt = answer.plan.generations[0].prompt
    text = prompt.text if isinstance(reply.formats[0], CompletionWriter) else None
    cached, scored = answer.usage.cached_tokens, deltas[0].prompt_logprobs
    return RequestOutput(text, prompt.token_ids, outputs, cached, list(scored) if scored else None)


async def streamed_outputs(reply: Reply) -> AsyncGenerator[list[CompletionOutput]]:
    async with aclosing(reply.answer.stream()) as batches:
        async for deltas in batches:
            yield [_output(d, reply.formats[d.choice].part(d) or {}) for d in deltas]


def _output(delta: Delta, choice: Json) -> CompletionOutput:
    message = choice.get("message") or choice.get("delta") or {}
    return CompletionOutput(
        index=delta.choice,
        text=choice.get("text") or message.get("content") or "",
        token_ids=delta.token_ids,
        logprobs=list(delta.scores),
        finish_reason=choice.get("finish_reason"),
        reasoning=message.get("reasoning") or "",
        tool_calls=message.get("tool_calls") or [],
    )
