"""A request to rank documents for a query, in the shape of Jina and Cohere, and its reply."""

import uuid
from collections.abc import AsyncGenerator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from pydantic import Field

from onward.endpoints import reply_schemas, unsupported_fields
from onward.endpoints.base import Endpoint, json_chunks
from onward.endpoints.pooling import MAX_INPUTS, PoolingReply, PoolingRequest, normalize
from onward.endpoints.schema import Items, Json, Schema
from onward.engine.budget import Reservation
from onward.generation.served_model import ServedModel
from onward.offload import offload
from onward_protocol.arrays import F32
from onward_protocol.limits import Task
from onward_protocol.requests import Submit

_DOCUMENT_PROMPTS = ("document", "passage", "corpus")


class Document(Schema):
    unsupported = unsupported_fields.never("image", "image_url", "video", "content")

    text: str


class RerankRequest(PoolingRequest):
    unsupported = unsupported_fields.RERANK

    query: str
    documents: Items[str | Document] = Field(min_length=1, max_length=MAX_INPUTS)
    top_n: int = Field(0, ge=0)
    """0 asks for all."""
    return_documents: bool = True


@dataclass(frozen=True)
class RerankReply(PoolingReply):
    """It has a vector for each pair, or else the query's and then each document's."""

    body: RerankRequest
    texts: list[str]

    async def scores(self, reservation: Reservation | None = None) -> F32:
        vectors = await self._vectors(reservation, sum(map(len, self.texts)))
        if len(vectors) == len(self.texts):
            return vectors[:, 0]
        unit = normalize(vectors)
        cosines: F32 = (unit[1:] * unit[0]).sum(axis=1)
        return cosines

    def chunks(self, reservation: Reservation) -> AsyncGenerator[bytes]:
        return json_chunks(partial(self._fields, reservation))

    async def _fields(self, reservation: Reservation) -> Json:
        scores = await self.scores(reservation)
        results: list[Json] = []
        for index in np.argsort(-scores, kind="stable")[: self.body.top_n or None].tolist():
            results.append({"index": index, "relevance_score": scores.item(index)})
            if self.body.return_documents:
                results[-1]["document"] = {"text": self.texts[index]}
        return {"id": f"rerank-{uuid.uuid4().hex}", **self._describe(), "results": iter(results)}


async def rerank_reply(model: ServedModel, body: RerankRequest, tenant: str = "") -> RerankReply:
    model.engine.check_room(tenant, Task.POOL)
    pooling, inputs = model.engine.limits().pooling, body.inputs(model)
    texts = [entry if isinstance(entry, str) else entry.text for entry in body.documents]

    def prepare() -> list[Submit]:
        if pooling and pooling.scores_pairs:
            return inputs.pairs(body.query, texts)
        query = "query" if "query" in inputs.prompts else None
        document = next((name for name in _DOCUMENT_PROMPTS if name in inputs.prompts), None)
        submits = inputs.singles([body.query], "query", query)
        return submits + inputs.singles(texts, "documents", document)

    submits = await offload(len(body.query) * len(texts) + sum(map(len, texts)), prepare)
    return RerankReply(model, submits, body.caller(tenant), body, texts)


RERANK = Endpoint(
    "/v1/rerank",
    RerankRequest,
    rerank_reply,
    "Documents by relevance to a query",
    reply_schemas.RerankResponse,
)
COHERE_RERANK = replace(RERANK, path="/v2/rerank")  # Where Cohere's newer client looks.
