"""A request for the best items of the catalogue, and its reply."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from pydantic import Field
from pydantic_core import from_json, to_json

from onward.endpoints import reply_schemas
from onward.endpoints.base import Endpoint, json_chunks
from onward.endpoints.schema import JSON, Items, Json, ScoringRequest
from onward.engine.budget import Reservation
from onward.engine.request import Caller, Usage
from onward.engine.stream import RequestStream
from onward.errors import RequestError
from onward.generation.served_model import ServedModel
from onward_protocol.errors import WorkerError
from onward_protocol.limits import Task
from onward_protocol.recommendation import MAX_BEAMS, MAX_EXCLUDED_BYTES, CatalogueSearch
from onward_protocol.requests import Submit

MAX_EXCLUDED = 1 << 16
_MAX_ID_BITS = 4096
"""No catalogue has a longer number. `LLM` may be given one that the worker could not parse."""


class RecommendationRequest(ScoringRequest):
    prompt: str | Items[int]
    add_special_tokens: bool = True
    n: int = Field(10, ge=1, le=MAX_BEAMS)
    beam_width: int | None = Field(None, ge=1, le=MAX_BEAMS)
    exclude: Items[str | int] = Field([], max_length=MAX_EXCLUDED)

    def search(self) -> CatalogueSearch:
        if (width := self.beam_width or self.n) < self.n:
            raise RequestError(f"beam_width must be at least n, which is {self.n}", "beam_width")
        ids = [i for i in self.exclude if isinstance(i, str) or i.bit_length() <= _MAX_ID_BITS]
        if len(excluded := to_json(ids)) > MAX_EXCLUDED_BYTES:
            raise RequestError(f"exclude is over {MAX_EXCLUDED_BYTES >> 20} MiB", "exclude")
        return CatalogueSearch(width, self.n, excluded)


class RecommendedItem(NamedTuple):
    id: str | int
    score: float
    """The sum of the logprobs of its tokens."""


@dataclass(frozen=True)
class RecommendationReply:
    media_type = JSON

    model: ServedModel
    submit: Submit
    caller: Caller
    usage: Usage

    async def items(self, reservation: Reservation | None = None) -> list[RecommendedItem]:
        """Best first."""
        async with RequestStream(
            self.model.engine,
            self.caller,
            Task.RECOMMEND,
            self.usage,
            outputs=1,
            reservation=reservation,
            nbytes=self.submit.nbytes,
        ) as stream:
            await stream.submit([(0, self.submit)])
            [(sequence, output, [row], _)] = await anext(stream)
            self.usage.cached_tokens = sequence.cached_tokens
            items = output.recommendations[row]
            if not np.isfinite(items.scores).all():
                raise WorkerError("the model produced a logprob that is NaN or infinite")
            stream.metrics.finish()
        return list(map(RecommendedItem, from_json(items.ids), items.scores.tolist()))

    def chunks(self, reservation: Reservation) -> AsyncGenerator[bytes]:
        return json_chunks(partial(self._fields, reservation))

    async def _fields(self, reservation: Reservation) -> Json:
        return {
            "object": "list",
            "data": [item._asdict() for item in await self.items(reservation)],
            "model": self.model.name,
            "usage": dict.fromkeys(("prompt_tokens", "total_tokens"), self.usage.prompt_tokens),
        }


async def recommendation_reply(
    model: ServedModel, body: RecommendationRequest, tenant: str = ""
) -> RecommendationReply:
    model.engine.check_room(tenant, Task.RECOMMEND)
    search = body.search()
    [prompt] = await model.encode([body.prompt], add_special_tokens=body.add_special_tokens)
    tokens = np.array(prompt.token_ids, np.int32)
    submit = Submit(tokens, len(tokens) - 1, search=search)
    return RecommendationReply(model, submit, body.caller(tenant), Usage(len(tokens)))


RECOMMENDATIONS = Endpoint(
    "/v1/recommendations",
    RecommendationRequest,
    recommendation_reply,
    "The catalogue's likeliest items",
    reply_schemas.RecommendationResponse,
)
