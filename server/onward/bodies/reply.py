"""The reply to a completion or chat request, whole or as server-sent events."""

import time
import uuid
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import NamedTuple

from pydantic_core import to_json

from onward.answers.answer import Answer
from onward.answers.generation import Generation, Usage
from onward.bodies.formats import Format
from onward.bodies.requests import GenerationRequest, StreamOptions
from onward.bodies.schema import Json
from onward.offload import offload

DONE = b"data: [DONE]\n\n"
EVENTS = "text/event-stream"
_SHORT_TIMEOUT_SECONDS = 10
"""With such a timeout, a stream's status waits for its first event, so that it can be a 408."""


class Stream(NamedTuple):
    """A failure before its first chunk can still have a status of its own."""

    chunks: AsyncGenerator[bytes]
    media_type: str


class Reply:
    """Read it once: with `write`, or as the deltas of `answer`."""

    def __init__(
        self,
        body: GenerationRequest,
        answer: Answer,
        new_format: Callable[[Generation], Format],
        extras: Json | None = None,
    ) -> None:
        """`extras` are further fields of the reply, or of its first chunk."""
        self.answer, self.usage, self._extras = answer, answer.usage, extras or {}
        self._stream_options = body.stream_options if body.stream else None
        self._is_hurried = body.timeout is not None and body.timeout <= _SHORT_TIMEOUT_SECONDS
        self.formats = [
            new_format(g) for g in answer.plan.generations for _ in range(answer.plan.n)
        ]
        self._id, self._created = uuid.uuid4().hex, int(time.time())

    async def write(self) -> bytes | Stream:
        options = self._stream_options
        return Stream(self._events(options), EVENTS) if options else await self._whole()

    async def _whole(self) -> bytes:
        deltas = await self.answer.whole()

        def write() -> bytes:
            return b",".join(to_json(self.formats[delta.choice].whole(delta)) for delta in deltas)

        size = sum(len(d.text) + sum(1 + len(score.top) for score in d.scores) for d in deltas)
        head = self._head(self.formats[0].whole_object, self._extras)
        return head + await offload(size, write) + _usage_tail(_describe_usage(self.usage))

    async def _events(self, options: StreamOptions) -> AsyncGenerator[bytes]:
        """All the events that are ready, joined. As in `Answer.stream`, the first may be empty."""
        kind, formats = self.formats[0].chunk_object, self.formats
        head, later_head = (b"data: " + self._head(kind, extras) for extras in (self._extras, {}))
        tail = b'],"usage":null}' if options.include_usage else b"]}"
        may_be_empty = not self._is_hurried
        openers = [(i, 0, opener) for i, f in enumerate(formats) if (opener := f.opener(i))]
        async with aclosing(self.answer.stream()) as batches:
            async for deltas in batches:
                events, parts = [], []
                for delta in deltas:
                    if (part := formats[delta.choice].part(delta)) is not None:
                        parts.append((delta.choice, delta.generated_tokens, part))
                if parts and openers:  # No sooner, or they would pass for the first token.
                    parts, openers = openers + parts, []
                for choice, generated, part in parts:
                    if options.continuous_usage_stats:
                        tail = _usage_tail(self._usage_of_choice(choice, generated))
                    events.append(b"%b%b%b\n\n" % (head, to_json(part), tail))
                    head = later_head
                if events or may_be_empty:
                    may_be_empty = False
                    yield b"".join(events)
        usage = b"%b%b\n\n" % (head, _usage_tail(_describe_usage(self.usage)))
        yield usage + DONE if options.include_usage else DONE

    def _head(self, kind: str, extras: Json) -> bytes:
        """The reply's JSON up to its first choice, written once however many chunks follow."""
        fields = {
            "id": f"{self.formats[0].id_prefix}-{self._id}",
            "object": kind,
            "created": self._created,
            "model": self.answer.model.name,
            **extras,
            "choices": [],
        }
        return to_json(fields).removesuffix(b"]}")

    def _usage_of_choice(self, choice: int, generated: int) -> Json:
        plan = self.answer.plan
        prompt = plan.generations[choice // plan.n].prompt
        return _counts(len(prompt.token_ids), generated)


def _describe_usage(usage: Usage) -> Json:
    details = {"prompt_tokens_details": {"cached_tokens": usage.cached_tokens}}
    return _counts(usage.prompt_tokens, usage.completion_tokens) | details


def _counts(read: int, generated: int) -> Json:
    return {"prompt_tokens": read, "completion_tokens": generated, "total_tokens": read + generated}


def _usage_tail(usage: Json) -> bytes:
    return b'],"usage":%b}' % to_json(usage)
