"""A request for embeddings, in OpenAI's shape, and its reply."""

import base64
from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from onward.endpoints.pooling.inputs import Inputs
from onward.endpoints.pooling.vectors import Vectors, normalize
from onward.endpoints.schema import Items, Json, TruncatingRequest, one_or_many
from onward.endpoints.unsupported_fields import EMBEDDINGS, POOLING
from onward.errors import RequestError
from onward.generation.generation import Usage
from onward.generation.served_model import ServedModel
from onward.offload import offload
from onward_protocol.arrays import F32, F32Matrix
from onward_protocol.limits import Task

MAX_INPUTS = 2048


class PoolingRequest(TruncatingRequest):
    unsupported = POOLING

    def inputs(self, model: ServedModel) -> Inputs:
        return Inputs(model, self.most_prompt_tokens(model.engine.limits().max_model_len))


class EmbeddingRequest(PoolingRequest):
    unsupported = EMBEDDINGS

    input: Items[str | Items[int]] = Field(min_length=1, max_length=MAX_INPUTS)
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)
    prompt_name: str | None = None
    add_special_tokens: bool | None = None

    _list_inputs = one_or_many("input")


@dataclass(frozen=True)
class PoolingReply:
    vectors: Vectors

    @property
    def usage(self) -> Usage:
        return self.vectors.usage

    @property
    def nbytes(self) -> int:
        """What it holds until it has been read."""
        pooling = self.vectors.model.engine.limits().pooling
        assert pooling is not None
        return 4 * (pooling.size * len(self.vectors.jobs) + self.usage.prompt_tokens)

    def _describe(self) -> Json:
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), self.usage.prompt_tokens)
        return {"model": self.vectors.model.name, "usage": usage}


@dataclass(frozen=True)
class EmbeddingReply(PoolingReply):
    body: EmbeddingRequest

    async def embeddings(self) -> F32Matrix:
        vectors, dimensions = await self.vectors.compute(), self.body.dimensions
        return vectors if dimensions is None else normalize(vectors[:, :dimensions])

    async def fields(self) -> Json:
        data = (
            {"object": "embedding", "index": index, "embedding": self._encode(vector)}
            for index, vector in enumerate(await self.embeddings())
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
    jobs = await offload(
        sum(map(len, body.input)),
        lambda: inputs.singles(body.input, "input", body.prompt_name, body.add_special_tokens),
    )
    return EmbeddingReply(Vectors(model, jobs, body.caller(tenant)), body)
