"""The reply to a completion or chat request, whole or as server-sent events."""

import time
import uuid
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from functools import partial

from pydantic_core import to_json

from onward.endpoints.base import DONE, EVENTS, Stream, json_stream
from onward.endpoints.formats import ChoiceWriter
from onward.endpoints.requests import GenerationRequest, StreamOptions
from onward.endpoints.schema import Json
from onward.engine.budget import Reservation
from onward.engine.request import Usage
from onward.generation.answer import Answer
from onward.generation.generation import Delta, Generation
from onward.generation.packing import PackedChoice


class Reply:
    """Read it once: with `stream`, or as the deltas of `answer`."""

    def __init__(
        self,
        body: GenerationRequest,
        answer: Answer,
        new_format: Callable[[Generation], ChoiceWriter],
        extras: Json | None = None,
    ) -> None:
        """`extras` are further fields of the reply, or of its first chunk."""
        self.answer, self.usage, self._extras = answer, answer.usage, extras or {}
        self._stream_options = body.stream_options if body.stream else None
        self.formats = [
            new_format(g) for g in answer.plan.generations for _ in range(answer.plan.n)
        ]
        self._id, self._created = uuid.uuid4().hex, int(time.time())

    def stream(self, reservation: Reservation) -> Stream:
        if options := self._stream_options:
            return Stream(self._events(options, reservation), EVENTS)
        return json_stream(0, partial(self._whole, reservation), reservation)

    async def _whole(self, reservation: Reservation) -> Json:
        packed, formats = await self.answer.packed(reservation), self.formats
        extras = self._extras | formats[0].reply_fields(packed[0].whole())
        deltas = map(PackedChoice.whole, packed)
        return self._opening(formats[0].whole_object, extras) | {
            "choices": (formats[delta.choice].whole(delta) for delta in deltas),
            "usage": _describe_usage(self.usage),
        }

    async def _events(
        self, options: StreamOptions, reservation: Reservation
    ) -> AsyncGenerator[bytes]:
        """All the events that are ready, joined. As in `Answer.stream`, the first may be empty."""
        formats, is_first = self.formats, True
        head, later_head = self._head(self._extras), self._head({})
        tail = b'],"usage":null}' if options.include_usage else b"]}"
        openers = [(i, 0, opener) for i, f in enumerate(formats) if (opener := f.opener(i))]

        def write(deltas: list[Delta]) -> bytes:
            nonlocal head, tail, openers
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
            deltas.clear()  # Or they would last for as long as the client does not read.
            return b"".join(events)

        async with aclosing(self.answer.stream(reservation)) as batches:
            async for deltas in batches:
                if (events := write(deltas)) or is_first:
                    is_first = False
                    yield events
        usage = b"%b%b\n\n" % (head, _usage_tail(_describe_usage(self.usage)))
        yield usage + DONE if options.include_usage else DONE

    def _opening(self, kind: str, extras: Json) -> Json:
        return {
            "id": f"{self.formats[0].id_prefix}-{self._id}",
            "object": kind,
            "created": self._created,
            "model": self.answer.model.name,
            **extras,
        }

    def _head(self, extras: Json) -> bytes:
        """An event up to its choice, written once however many follow."""
        fields: Json = self._opening(self.formats[0].chunk_object, extras) | {"choices": []}
        return b"data: " + to_json(fields).removesuffix(b"]}")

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
