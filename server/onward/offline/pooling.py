"""From Python's values to requests for embeddings and scores."""

from typing import Any

from onward.bodies.embeddings import EmbeddingReply, EmbeddingRequest, embedding_reply
from onward.bodies.rerank import RerankReply, RerankRequest, rerank_reply
from onward.bodies.schema import Json, validate
from onward.errors import RequestError
from onward.served_model import ServedModel

_NOT_FIELDS = {"encoding_format", "top_n", "return_documents", "input", "query", "documents"}
"""They shape a reply over HTTP, or are arguments of their own."""


async def prepare_embedding(model: ServedModel, prompt: Any, fields: Json) -> EmbeddingReply:
    request = validate(EmbeddingRequest, _checked(fields) | {"input": [prompt]})
    model.check_name(request.model)
    return await embedding_reply(model, request)


async def prepare_scores(model: ServedModel, texts: Json, fields: Json) -> RerankReply:
    request = validate(RerankRequest, _checked(fields) | texts)
    model.check_name(request.model)
    return await rerank_reply(model, request)


def _checked(fields: Json) -> Json:
    if refused := fields.keys() & _NOT_FIELDS:
        raise RequestError(f"{min(refused)} is a field only over HTTP", min(refused))
    return fields
