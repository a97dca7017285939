"""`/v1/embeddings` and `/v1/rerank`."""

from fastapi import Request, Response

from onward.api.reading import read_request
from onward.api.responses import while_connected
from onward.bodies.embeddings import EmbeddingReply, EmbeddingRequest, embedding_reply
from onward.bodies.rerank import RerankReply, RerankRequest, rerank_reply


async def embed(request: Request) -> Response:
    model, body = await read_request(request, EmbeddingRequest)
    return await _respond(request, await embedding_reply(model, body, request.state.tenant))


async def rerank(request: Request) -> Response:
    model, body = await read_request(request, RerankRequest)
    return await _respond(request, await rerank_reply(model, body, request.state.tenant))


async def _respond(request: Request, reply: EmbeddingReply | RerankReply) -> Response:
    request.state.record.usage = reply.vectors.usage
    content = await while_connected(request.receive, reply.whole())
    return Response(content, media_type="application/json")
