"""The answer to a completion or chat request, whole or as server-sent events."""

import time
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing

from fastapi import Response
from pydantic_core import to_json

from onward.api.formats import Format, Json, describe
from onward.api.responses import error_response
from onward.choice import Delta, Generation
from onward.offload import offload
from onward.served_model import ServedModel
from onward_protocol.errors import OnwardError
from onward_protocol.forward import NO_LOGPROBS


class Reply:
    def __init__(self, model: ServedModel, generations: list[Generation], form: Format) -> None:
        self._model, self._generations, self._form = model, generations, form
        self._with_logprobs = generations[0].sampling.num_logprobs != NO_LOGPROBS

    async def whole(self) -> Response:
        parts: list[list[Delta]] = [[] for _ in self._generations]
        async with aclosing(self._model.generate(self._generations)) as deltas:
            async for delta in deltas:
                parts[delta.choice].append(delta)
        usage = self._usage(sum(deltas[-1].generated_tokens for deltas in parts))
        scores = sum(1 + len(s.top) for deltas in parts for delta in deltas for s in delta.scores)
        choices = await offload(scores, lambda: b",".join(map(self._join, parts)))
        body = b'%b%b],"usage":%b}' % (self._head(self._form.whole_object), choices, usage)
        return Response(body, media_type="application/json")

    async def events(self, include_usage: bool) -> AsyncGenerator[bytes]:
        head = b"data: " + self._head(self._form.chunk_object)
        tail = b'],"usage":null}\n\n' if include_usage else b"]}\n\n"
        generated: dict[int, int] = {}
        ending = b""
        try:
            async with aclosing(self._model.generate(self._generations)) as deltas:
                async for delta in deltas:
                    content = self._form.part(delta.text, delta.choice not in generated)
                    choice = describe(self._form, delta, content, self._with_logprobs)
                    generated[delta.choice] = delta.generated_tokens
                    yield head + to_json(choice) + tail
            if include_usage:
                ending = b'%b],"usage":%b}\n\n' % (head, self._usage(sum(generated.values())))
        except OnwardError as error:
            ending = b"data: %b\n\n" % bytes(error_response(error).body)
        yield ending + b"data: [DONE]\n\n"

    def _head(self, kind: str) -> bytes:
        """The reply's JSON up to its first choice, written once however many chunks follow."""
        fields: Json = {
            "id": f"{self._form.id_prefix}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": self._model.name,
            "choices": [],
        }
        return to_json(fields).removesuffix(b"]}")

    def _join(self, deltas: list[Delta]) -> bytes:
        content = self._form.whole("".join(delta.text for delta in deltas))
        joined = deltas[-1]._replace(scores=[score for delta in deltas for score in delta.scores])
        return to_json(describe(self._form, joined, content, self._with_logprobs))

    def _usage(self, generated: int) -> bytes:
        read = sum(len(generation.prompt.token_ids) for generation in self._generations)
        counts = {"prompt_tokens": read, "completion_tokens": generated}
        return to_json(counts | {"total_tokens": read + generated})
