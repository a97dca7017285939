"""A request for embeddings, in OpenAI's shape, and its reply."""

import base64
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from functools import partial
from typing import Literal

from pydantic import Field

from onward.endpoints import reply_schemas, unsupported_fields
from onward.endpoints.base import Endpoint, json_chunks
from onward.endpoints.pooling import MAX_INPUTS, PoolingReply, PoolingRequest, normalize
from onward.endpoints.schema import Items, Json, one_or_many
from onward.engine.budget import Reservation
from onward.errors import RequestError
from onward.generation.served_model import ServedModel
from onward.offload import offload
from onward_protocol.arrays import F32, F32Matrix
from onward_protocol.limits import Task


class EmbeddingRequest(PoolingRequest):
    unsupported = unsupported_fields.EMBEDDINGS

    input: Items[str | Items[int]] = Field(min_length=1, max_length=MAX_INPUTS)
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)
    prompt_name: str | None = None
    add_special_tokens: bool | None = None

    _list_inputs = one_or_many("input")


@dataclass(frozen=True)
class EmbeddingReply(PoolingReply):
    body: EmbeddingRequest

    async def embeddings(self, reservation: Reservation | None = None) -> F32Matrix:
        vectors, dimensions = await self._vectors(reservation), self.body.dimensions
        return vectors if dimensions is None else normalize(vectors[:, :dimensions])

    def chunks(self, reservation: Reservation) -> AsyncGenerator[bytes]:
        return json_chunks(partial(self._fields, reservation))

    async def _fields(self, reservation: Reservation) -> Json:
        data = (
            {"object": "embedding", "index": index, "embedding": self._encode(vector)}
            for index, vector in enumerate(await self.embeddings(reservation))
        )
        return {"object": "list", **self._describe(), "data": data}

    def _encode(self, vector: F32) -> object:
        if self.body.encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()


async def embedding_reply(
    model: ServedModel, body: EmbeddingRequest, tenant: str = ""
) -> EmbeddingReply:
    model.engine.check_room(tenant, Task.POOL)
    pooling = model.engine.limits().pooling
    assert pooling is not None
    if pooling.scores_pairs:
        raise RequestError("this model scores pairs, and gives no embeddings: use /v1/rerank")
    if (body.dimensions or 0) > pooling.size:
        raise RequestError(f"dimensions is more than this model's {pooling.size}", "dimensions")
    inputs = body.inputs(model)
    submits = await offload(
        sum(map(len, body.input)),
        lambda: inputs.singles(body.input, "input", body.prompt_name, body.add_special_tokens),
    )
    return EmbeddingReply(model, submits, body.caller(tenant), body)


EMBEDDINGS = Endpoint(
    "/v1/embeddings",
    EmbeddingRequest,
    embedding_reply,
    "A vector for each input",
    reply_schemas.EmbeddingResponse,
)
